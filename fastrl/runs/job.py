"""All that a run is made from."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fastrl.algorithms.common.extension import Extensible
from fastrl.config.base import RunConfig
from fastrl.config.layers import Layers
from fastrl.config.run_spec import RunSpec
from fastrl.config.settings import NONE
from fastrl.envs import Envs, EnvSource
from fastrl.envs.batched.keeper import Keeper
from fastrl.envs.simulator import GoalReward
from fastrl.nets.encoders import Encoder
from fastrl.nets.policy import Policy
from fastrl.runs.run import Callback, Run
from fastrl.spec import EnvSpec
from fastrl.torch_state import HeldState


def _working_directory() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:  # It was deleted, which does not hinder a run with absolute paths.
        return Path()


@dataclass(frozen=True, kw_only=True)
class Job:
    """A `RunSpec`, together with the user's code, of which that holds only the names."""

    run_spec: RunSpec
    env: EnvSource
    encoder: Encoder | None = None
    critic_encoder: Encoder | None = None  # The one that the config names.
    goal_reward: GoalReward | None = None
    callbacks: Sequence[Callback] = ()
    eval_env: EnvSource | None = None  # The one that the config names.
    # What the config was put together from, for as long as the env may still call for another.
    layers: Layers | None = None
    keeper: Keeper | None = None  # Of a batched env, in this process and for this command.
    opened_envs: Envs | None = None  # Those that called for this config, and still suit it.
    keeps_final_info: bool = False  # Whether training episodes come with their `info`.
    stored_spec: EnvSpec | None = None  # Of the policy that is resumed.
    torch_state: HeldState | None = None  # What the run has changed of torch's, once it is open.
    ranks: int = 1  # How many torchrun has started to train it together.
    first_step: int = 0  # Where the count of new environments begins; above 0 after a resume.
    keeps_linear_q: bool = False  # See `Setup`.
    created: float = field(default_factory=time.perf_counter)
    directory: Path = field(default_factory=_working_directory)

    @property
    def config(self) -> RunConfig:
        return self.run_spec.config

    @property
    def has_encoder(self) -> bool:
        return self.encoder is not None or self.critic_encoder is not None

    @property
    def learner_type(self) -> type:
        """The class that launch.py has put in place of a name or None."""
        learner = self.run_spec.algorithm.learner
        assert isinstance(learner, type)
        return learner

    @property
    def has_shipped_learner(self) -> bool:
        return self.learner_type.__module__.startswith("fastrl.")

    @property
    def has_shipped_base(self) -> bool:
        """Whether the learner is one of fastrl's, or only adds to one."""
        return self.has_shipped_learner or issubclass(self.learner_type, Extensible)

    def run_in(self, path: Path, policy: Policy, **progress: Any) -> Run:
        algo, env = self.run_spec.algorithm.name, self.run_spec.env
        named: dict[str, Any] = {"algo": algo, "env": env, "preset": self.run_spec.preset}
        return Run(path=path, config=self.config, policy=policy, **named, **progress)

    def anchored(self, path: str | os.PathLike[str]) -> Path:
        """Where it led when the job was made. An env or a callback may change directory."""
        return self.directory / Path(path).expanduser()

    def as_given(self, anchored: Path, given: str | os.PathLike[str] | None) -> Path:
        """Relative again if the caller's path was, provided that it still leads there."""
        was_relative = not Path(given or "").expanduser().is_absolute()
        has_stayed = _working_directory() == self.directory
        if was_relative and has_stayed and anchored.is_relative_to(self.directory):
            return anchored.relative_to(self.directory)
        return anchored

    def changed(self, *, learner: type | None = None, **settings: Any) -> Self:
        run_spec = self.run_spec
        algorithm = replace(run_spec.algorithm, learner=learner or run_spec.algorithm.learner)
        config = replace(run_spec.config, **settings)
        run_spec = replace(run_spec, algorithm=algorithm, config=config)
        return replace(self, run_spec=run_spec, layers=None if settings else self.layers)

    def layered(self, preset: str, **found: Any) -> Self:
        """With its config put together for good, from this preset and what the env calls for."""
        assert self.layers
        config = self.layers.config(preset, **found)
        named = self.run_spec.preset if preset == NONE and self.layers.file.preset_used else preset
        return replace(
            self, run_spec=replace(self.run_spec, config=config, preset=named), layers=None
        )

    @contextmanager
    def with_keeper(self) -> Iterator[Self]:
        """A batched env that is made within the block is made once, and closed at its end."""
        with nullcontext(self.keeper) if self.keeper else Keeper() as keeper:
            yield replace(self, keeper=keeper)
