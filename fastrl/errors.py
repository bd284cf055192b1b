"""The two ways in which a run goes wrong, and the errors that many modules raise alike."""

import importlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

# The extra in pyproject.toml that installs each optional library.
_EXTRAS = {
    **dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "export"),
    **dict.fromkeys(("imageio_ffmpeg", "pygame"), "video"),
    **dict.fromkeys(("minari", "h5py", "PIL"), "datasets"),
    "optuna": "sweep",
    "ray": "ray",
}


class UsageError(ValueError):
    """What was asked for cannot be done. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run that had started cannot go on."""


def unknown_name(kind: str, name: str, known: Iterable[str], hint: str = "") -> UsageError:
    """An error for a misspelt name that offers the nearest valid ones, or all of a short list.

    `hint` is what the name probably means, and is offered alone if it is valid.
    """
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = [hint] if hint in by_folded else get_close_matches(name[:200].casefold(), by_folded)
    message = f"unknown {kind} {name!r}"
    if nearest:
        message += f"; did you mean {' or '.join(by_folded[match] for match in nearest)}?"
    elif 0 < len(by_folded) <= 30:
        message += f"; choose from {', '.join(by_folded.values())}"
    return UsageError(message)


def not_named_again(keyword: str, name: str, command: str = "") -> UsageError:
    """An error for the user's code that a stored run or a config file can only name."""
    remedy = f"from Python with {keyword}="
    if not any(part in name for part in ("<", "__main__:", "torch.nn.")):  # No flag reaches those.
        remedy += f", or with: {command}--{keyword.replace('_', '-')} {name}"
    return UsageError(
        f"this run uses the {keyword} {name}, and stored runs never import code; "
        f"give it again {remedy}"
    )


def env_only_in_file(path: object, env: str, remedy: str) -> UsageError:
    """An error for the user's env that a file names, and the command line does not."""
    return UsageError(
        f"{path} uses the env {env}, and a file never imports code; name it again with: {remedy}"
    )


def require(module: str) -> Any:
    """Imports a library that only some commands need, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise lacking_extra(str(error.name), _EXTRAS[module.partition(".")[0]]) from error


def lacking_extra(library: str, extra: str) -> UsageError:
    return UsageError(
        f"this needs {library}, which comes with fastrl's {extra} extra; "
        f"in a checkout: pip install '.[{extra}]'"
    )


def first_line(error: Exception) -> str:
    """Torch's and CUDA's errors go on with general advice on debugging."""
    return str(error).strip().partition("\n")[0]
