"""Finds the encoder that `--encoder module:name` names."""

from typing import Any


def import_encoder(name: str | None) -> Any:
    return None
