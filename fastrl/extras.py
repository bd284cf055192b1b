"""The libraries that only some commands need."""

import importlib
from typing import Any

from fastrl.errors import UsageError

# The extra in pyproject.toml that installs each.
_EXTRAS = {
    **dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "export"),
    **dict.fromkeys(("imageio_ffmpeg", "pygame"), "video"),
    **dict.fromkeys(("minari", "h5py", "PIL"), "datasets"),
    "optuna": "sweep",
    "ray": "ray",
}


def require(module: str) -> Any:
    """Imports one, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        extra = _EXTRAS[module.partition(".")[0]]
        raise UsageError(
            f"this needs {error.name}, which comes with fastrl's {extra} extra; "
            f"in a checkout: pip install '.[{extra}]'"
        ) from error
