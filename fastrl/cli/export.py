"""`fastrl export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from fastrl.cli.flags import named_function, parse


@dataclass(frozen=True)
class _Flags:
    """Write a stored policy as one ONNX file: raw observations in, the env's actions out."""

    run: Positional[Path]
    """The run folder."""
    out: Path
    """The file to write, such as policy.onnx."""
    checkpoint: Literal["last", "best"] = "last"
    """The policy at the end, or at its best periodic evaluation."""
    encoder: str | None = None
    """module:name of the encoder that the run was trained with."""


def export(arguments: list[str]) -> None:
    """Write a stored policy as ONNX."""
    flags: _Flags = parse(_Flags, arguments, "fastrl export")
    from fastrl.api import shipping

    encoder = named_function(flags.encoder, "encoder")
    shipping.export(flags.run, flags.out, checkpoint=flags.checkpoint, encoder=encoder)
    print(f"wrote {flags.out}, which acts in onnxruntime as the policy does")
