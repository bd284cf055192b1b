"""The Python side of the CUDA kernels. Its submodules import torch; this one only when asked."""

import importlib.util
from typing import TYPE_CHECKING, Any

from fastrl.errors import UsageError

if TYPE_CHECKING:
    from fastrl.cuda.devices import Device


def missing() -> list[str]:
    """What this machine lacks to run the kernels, each with its remedy. Empty if nothing."""
    lacks = []
    if importlib.util.find_spec("fastrl._cuda") is None:
        lacks.append(
            "fastrl was built without the CUDA toolkit "
            "(put nvcc 12.0 or later on PATH, and reinstall with FASTRL_CUDA=ON)"
        )
    try:
        import torch
    except ImportError:
        return [*lacks, "torch is not installed (install a CUDA build of it)"]
    if torch.version.cuda is None:
        lacks.append(f"torch {torch.__version__} has no CUDA support (install a CUDA build of it)")
    elif not torch.cuda.is_available():
        lacks.append("no GPU was found (check nvidia-smi and CUDA_VISIBLE_DEVICES)")
    return lacks


def is_cpu(device: Any) -> bool:
    return str(device) in ("cpu", "cpu:0")


def find_gpu(device: Any) -> "Device | None":
    """What runs kernels for a `device=`: None for the CPU. An `Emulator` stands for itself."""
    if is_cpu(device):
        return None
    if hasattr(device, "launch"):
        return device
    kind, colon, index = str(device).partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise UsageError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    if lacks := missing():
        raise UsageError(f"device is {device!r}, but {', and '.join(lacks)}")
    from fastrl.cuda.devices import open_gpu

    return open_gpu(int(index) if colon else None)
