"""The settings that every algorithm has, and those of a critic of its own."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias

from fastrl.config.memory import MemorySettings, Sequencing
from fastrl.config.optimizer import (
    LearningRateSchedule,
    OptimizerConfig,
    OptimizerKind,
    check_schedule,
)
from fastrl.config.settings import schedule_setting, setting, settings_of, value_unless_redeclared
from fastrl.errors import UsageError

Activation: TypeAlias = Literal["tanh", "relu", "elu"]
Norm: TypeAlias = Literal["none", "layer", "batch"]
CompileMode: TypeAlias = Literal["auto", "native", "aot", "jit", "off"]
CPU_MODES = "native", "aot"
Precision: TypeAlias = Literal["fp32", "bf16"]

MAX_STEPS = 10**15
MAX_SEED = 10**15
MAX_EPISODES = 10**6
MAX_CODES = 256
MAX_LAYERS = 64
MAX_WIDTH = 65_536
MAX_ENVS = 65_536
MANY_ENVS = 512  # From this many on, the settings for a few envs no longer suit.

OPTION_TABLES = "env_option", "eval_env_option"

# The settings that may differ from one process of a run to the next. The rest define the run.
CHANGEABLE = (
    *("steps", "target_return", "time_limit"),
    *("eval_every", "log_every", "log_to", "checkpoint_every", "keep_checkpoints"),
    *("device", "threads", "compile", "env_threads", "env_workers"),
    *("workers", "eval_workers", "ray_address"),
)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    steps: int = setting(
        1_000_000,
        "Env steps to train for, over all envs; on a dataset, gradient steps.",
        low=1,
        high=MAX_STEPS,
    )
    seed: int = setting(
        0, "The seed from which every random stream of the run derives.", low=0, high=MAX_SEED
    )

    num_envs: int = setting(
        8, "Copies of the env that step together; in a batched env, its size.", low=1, high=MAX_ENVS
    )
    env_option: dict[str, Any] = setting({}, "Keyword arguments for making the env.")
    max_episode_steps: int | None = setting(
        None,
        "Truncate episodes after this many steps; none keeps the env's own limit.",
        low=1,
        high=2**31 - 1,
    )
    history: int = setting(1, "Show the policy the last k observations.", low=1, high=256)
    env_workers: int | None = setting(
        None,
        "Processes for Gymnasium envs. 0 steps the envs in the training process, which is the "
        "default in sync mode.",
        low=0,
        high=1024,
    )
    env_threads: int | None = setting(
        None, "EnvPool's threads. By default they are its share of the cores.", low=1, high=1024
    )
    env_batch: int | None = setting(
        None,
        "In async mode, act once this many envs are ready. The default is half of num_envs on "
        "EnvPool, and 1 otherwise.",
        low=1,
        high=65_536,
    )

    retry_seeds: float = setting(
        0.0, "Chance that an episode repeats the seed of one with a low return.", low=0, high=1
    )
    retry_below: float | None = setting(
        None, "The return below which a seed is retried; by default the lower quartile."
    )

    hidden: tuple[int, ...] = setting((64, 64), "Hidden layer widths.", low=1, high=MAX_WIDTH)
    activation: Activation = setting("tanh", "The activation function of the hidden layers.")
    norm: Norm = setting("none", "A normalisation layer before each hidden activation.")
    residual: bool = setting(False, "Add skip connections around hidden layers of equal width.")
    actor_keys: tuple[str, ...] | None = setting(
        None, "The keys of the observation that the policy reads; none means all."
    )
    one_hot: int | None = setting(
        None,
        "One-hot encode arrays of integers, whose values are below this number.",
        low=2,
        high=MAX_CODES,
    )
    normalize_obs: bool = setting(False, "Standardise vectors and pixels by running statistics.")
    normalizer_eps: float = setting(
        1e-8, "Added to the running variance of observations and returns.", low=1e-30
    )

    init_from: str | None = setting(None, "Start from the weights of this run or checkpoint.")
    init_optimizer: bool = setting(False, "With init_from, load the optimizer's state too.")

    gamma: float = setting(0.99, "Discount factor.", low=0, high=1)
    optimizer: OptimizerKind = setting("adam", "The optimizer.")
    lr: float = setting(3e-4, "Learning rate.", low=0)
    lr_schedule: LearningRateSchedule = schedule_setting(
        "constant",
        "How lr changes: linear and cosine end at 0; PPO's adaptive aims at desired_kl. "
        "Or module:name of a function from progress, 0 to 1, to a factor.",
    )
    optimizer_eps: float = setting(1e-8, "Added to Adam's and RMSprop's divisor.", above=0)
    momentum: float = setting(0.0, "The momentum of SGD and RMSprop.", low=0, high=1)
    weight_decay: float = setting(0.0, "L2 penalty; decoupled with adamw.", low=0)
    max_grad_norm: float | None = setting(None, "Clip the gradient's norm to this.", above=0)

    device: str = setting(
        "auto",
        "Where the learner runs: cpu, cuda, cuda:N, or auto to choose by the network's size.",
    )
    threads: int | None = setting(
        None,
        "Threads for torch and EnvPool; by default chosen by the size of the work.",
        low=1,
        high=1024,
    )
    precision: Precision = setting("fp32", "The precision of hidden layers' matmuls in updates.")
    compile: CompileMode = setting(
        "auto", "How updates run: auto is native (jit on a GPU), or off if that fails."
    )
    collect: Literal["sync", "async"] = setting(
        "sync",
        "sync alternates collecting and learning; async steps the envs while the learner updates.",
    )

    target_return: float | None = setting(
        None, "Stop once an evaluation's mean return reaches this."
    )
    time_limit: float | None = setting(
        None,
        "Stop training after this many seconds; for episodes, see max_episode_steps. "
        "Resuming restarts the clock.",
        above=0,
        high=1e9,
    )
    eval_every: int | None = setting(
        None, "Steps between evaluations, by default a tenth of the run; 0 turns them off.", low=0
    )
    eval_env: str | None = setting(
        None, "Evaluate on this env instead of the training env. It gets no env_option."
    )
    eval_env_option: dict[str, Any] = setting(
        {}, "Keyword arguments for the evaluation env. Without eval_env, they override env_option."
    )
    eval_episodes: int = setting(20, "Episodes in each evaluation.", low=1, high=MAX_EPISODES)
    checkpoint_every: int | None = setting(
        None,
        "Steps between checkpoints, by default a tenth of the run; 0 saves only at its end.",
        low=0,
    )
    keep_checkpoints: int = setting(3, "Checkpoints kept to resume from.", low=1, high=10**6)
    save_replay: bool = setting(True, "Checkpoints hold the replay buffer, where there is one.")
    exact_resume_steps: int = setting(
        5_000_000,
        "Log actions for this many steps, so that resuming can replay them exactly.",
        low=0,
    )
    log_every: int | None = setting(
        None, "Steps between rows of metrics; by default 1% of the run, at most 50,000.", low=1
    )
    log_info: tuple[str, ...] = setting((), "Keys of the env's info whose means are logged.")
    log_to: tuple[Literal["mlflow", "wandb"], ...] | None = setting(
        None, "Also send the config, metrics and summary to MLflow or Weights & Biases."
    )
    record_from: int | None = setting(
        None,
        "Record training episodes in RUN/dataset, from this episode on (0 is the first).",
        low=0,
    )

    adapts_lr: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, declared in settings_of(type(self)).items():
            object.__setattr__(self, name, declared.convert(getattr(self, name)))
            check_schedule(getattr(self, name))
        object.__setattr__(self, "device", self.device.lower())
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise UsageError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        self._check_networks()
        if self.collect == "async" and (self.env_batch or 1) > self.num_envs:
            raise UsageError(f"env_batch {self.env_batch} is above num_envs {self.num_envs}")
        if self.target_return is not None and self.eval_every == 0:
            raise UsageError("target_return is checked at evaluations, and eval_every 0 has none")
        if self.init_optimizer and self.init_from is None:
            raise UsageError("init_optimizer needs a run to take it from, in init_from")
        if not self.adapts_lr and any(each.schedule == "adaptive" for each in self.optimizers):
            raise UsageError("only ppo has the adaptive schedule; use constant, linear or cosine")

    def _check_networks(self) -> None:
        for name, widths in self.widths.items():
            if len(widths) > MAX_LAYERS:
                raise UsageError(f"{name} has {len(widths)} layers; the limit is {MAX_LAYERS}")
        for name in "actor_keys", "critic_keys":
            if self.network_setting(name) == ():
                raise UsageError(f"{name} must name at least one key, or be none for all")
        if self.network_setting("norm") == "batch":
            if self.sequencing:
                raise UsageError(
                    "norm batch would make the state depend on the batch; with memory, use layer"
                )
            if self.rows_per_update < 2:
                raise UsageError("norm batch needs at least 2 samples in each gradient step")

    def network_setting(self, name: str) -> Any:
        """One that a user's config may lack, or may have had first with another meaning."""
        owner = CriticSettings if name.startswith("critic_") else RunConfig
        return value_unless_redeclared(self, owner, name)

    @property
    def widths(self) -> dict[str, tuple[int, ...]]:
        """Of the hidden layers, by the setting that gives them."""
        own = self.network_setting("critic_hidden")
        return {"hidden": self.hidden} | ({} if own is None else {"critic_hidden": own})

    @property
    def sequencing(self) -> Sequencing | None:
        """None for a run without memory."""
        return None

    @property
    def has_central_critic(self) -> bool:
        """Whether the critic reads the state of an env with several agents."""
        return False

    @property
    def has_cnn_norm(self) -> bool:
        """Whether each layer of an image's CNN is followed by a LayerNorm."""
        return False

    def _has_skip(self, hidden: tuple[int, ...]) -> bool:
        """Whether `residual` adds anything up in a network of these widths."""
        if self.sequencing and len(hidden) > 1:
            if hidden[0] == self.sequencing.size:
                return True
            hidden = hidden[1:]
        return any(before == after for before, after in itertools.pairwise(hidden))

    def cautions(self) -> Iterator[str]:
        """Settings that are allowed, but probably not what was meant."""
        if self.network_setting("residual") and not any(map(self._has_skip, self.widths.values())):
            yield (
                "residual has no effect without two hidden layers of one width in a row"
                + (", where the cell counts as the second." if self.sequencing else ".")
            )
        for name in self.unused_memory_settings() if isinstance(self, MemorySettings) else ():
            yield f"{name} has no effect without memory; give --memory gru or lstm."
        has_layers = any(self.widths.values()) or self.has_cnn_norm
        if self.network_setting("norm") != "none" and not has_layers:
            yield "norm has no effect without a hidden layer."
        if self.momentum and all(each.kind.startswith("adam") for each in self.optimizers):
            yield "momentum has no effect on Adam; it is for sgd and rmsprop."
        if self.retry_below is not None and not self.retry_seeds:
            yield "retry_below has no effect while retry_seeds is 0."

    @property
    def is_offline(self) -> bool:
        """Whether the run learns from stored data, and takes no env steps."""
        return False

    @property
    def rows_per_update(self) -> int:
        """The samples in one gradient step."""
        raise NotImplementedError

    @property
    def main_optimizer(self) -> OptimizerConfig:
        return OptimizerConfig(
            kind=self.optimizer,
            lr=self.lr,
            schedule=self.lr_schedule,
            eps=self.optimizer_eps,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            max_grad_norm=self.max_grad_norm,
        )

    @property
    def optimizers(self) -> list[OptimizerConfig]:
        return [self.main_optimizer]


@dataclass(frozen=True, kw_only=True)
class CriticSettings:
    """A mixin for algorithms whose critic may have a network and an optimizer of its own."""

    critic_hidden: tuple[int, ...] | None = setting(
        None, "The critic's hidden layer widths, if they differ from hidden.", low=1, high=MAX_WIDTH
    )
    critic_keys: tuple[str, ...] | None = setting(
        None, "The keys of the observation that the critic reads; none means all."
    )
    critic_encoder: str | None = setting(
        None, "module:name of the critic's own function from the env's spec to an nn.Module."
    )
    critic_optimizer: OptimizerKind | None = setting(
        None, "The critic's optimizer, if it differs from the actor's."
    )
    critic_lr: float | None = setting(
        None, "The critic's learning rate, if it differs from lr.", low=0
    )
    critic_lr_schedule: LearningRateSchedule | None = schedule_setting(
        None, "The critic's schedule, if it differs from lr_schedule."
    )
    critic_weight_decay: float | None = setting(
        None, "The critic's weight decay, if it differs from weight_decay.", low=0
    )
    critic_max_grad_norm: float | None = setting(
        None, "The critic's gradient clipping, if it differs from max_grad_norm.", above=0
    )

    def with_critics(self, main: OptimizerConfig) -> list[OptimizerConfig]:
        """The main optimizer, then the critic's if any of its settings is given."""
        own: dict[str, Any] = {
            "kind": self.critic_optimizer,
            "lr": self.critic_lr,
            "schedule": self.critic_lr_schedule,
            "weight_decay": self.critic_weight_decay,
            "max_grad_norm": self.critic_max_grad_norm,
        }
        given = {name: value for name, value in own.items() if value is not None}
        return [main, replace(main, **given)] if given else [main]
