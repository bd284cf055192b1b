"""Turns a plain PyTorch update into one compiled call. Every use of torch internals is here."""

from fastrl.engine.compiler import Around, Compiler, Update
from fastrl.engine.optimizers import Optimizer, minimize
from fastrl.engine.scalars import Knobs, Meter
from fastrl.engine.targets import Target

__all__ = ["Around", "Compiler", "Knobs", "Meter", "Optimizer", "Target", "Update", "minimize"]
