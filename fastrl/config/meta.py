"""Settings of learning across tasks."""

from dataclasses import dataclass
from typing import Literal

from fastrl.config.base import MAX_EPISODES, RunConfig
from fastrl.config.policy_search import TrustRegionSettings
from fastrl.config.settings import setting, settings_of
from fastrl.config.workers import MAX_WORKERS, WorkerSettings
from fastrl.errors import UsageError

# They are about environments that last for the whole run.
_UNUSED: tuple[str, ...] = (
    "collect",
    "env_workers",
    "env_batch",
    "retry_seeds",
    "retry_below",
    "log_info",
)
_UNUSED += "eval_env", "eval_env_option"


@dataclass(frozen=True, kw_only=True)
class MAMLConfig(TrustRegionSettings, WorkerSettings, RunConfig):
    """Model-agnostic meta-learning, on a family of tasks."""

    tasks: int = setting(20, "Tasks drawn for each update.", low=1, high=10_000)
    episodes: int = setting(
        10, "Episodes on each task, before and after each adaptation step.", low=1, high=10_000
    )
    num_envs: int = setting(
        1, "Copies of each task's env. It must divide episodes.", low=1, high=10_000
    )
    workers: int = setting(
        0, "Ray workers that share out the tasks; 0 uses no Ray.", low=0, high=MAX_WORKERS
    )
    eval_episodes: int = setting(
        20,
        "Held-out tasks in each evaluation, each scored by one episode.",
        low=1,
        high=MAX_EPISODES,
    )

    inner_steps: int = setting(
        1, "Adaptation steps; 0 trains one policy on all tasks together.", low=0, high=100
    )
    eval_inner_steps: int | None = setting(
        None,
        "Adaptation steps in an evaluation; by default inner_steps, or 1 if that is 0.",
        low=0,
        high=1000,
    )
    inner_loss: Literal["vpg", "clipped"] = setting("vpg", "The loss of an adaptation step.")
    inner_lr: float = setting(0.1, "The size of an adaptation step.", low=0)
    learn_inner_lr: bool = setting(False, "Learn a rate for each weight, starting at inner_lr.")
    outer_step: Literal["vpg", "ppo", "trpo"] = setting("ppo", "The update of the initial weights.")
    epochs: int = setting(5, "Gradient steps in a ppo outer step.", low=1, high=10_000)
    clip: float = setting(0.2, "How far a clipped probability ratio may move from 1.", above=0)
    gae_lambda: float = setting(1.0, "GAE's lambda: 1 has the least bias.", low=0, high=1)
    initial_log_std: float = setting(
        0.0, "The first log standard deviation of continuous actions in -1 to 1.", low=-20, high=20
    )

    lr: float = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_workers(0)  # They share out tasks, each of which has `num_envs`.
        declared = settings_of(type(self))
        for name in _UNUSED:
            if getattr(self, name) != declared[name].default:
                raise UsageError(f"maml makes new envs for each task, and takes no {name}")
        if self.precision != "fp32":
            raise UsageError("maml needs precision fp32, to retrace its inner steps as taken")
        if self.episodes % self.num_envs:
            raise UsageError(f"num_envs {self.num_envs} must divide episodes {self.episodes}")
        if self.learn_inner_lr and not self.inner_steps:
            raise UsageError("learn_inner_lr has nothing to learn from while inner_steps is 0")
        if self.workers > self.tasks:
            raise UsageError(f"{self.workers} workers cannot share out {self.tasks} tasks")
        if self.eval_workers:
            raise UsageError("maml adapts to held-out tasks in the learner; leave out eval_workers")

    @property
    def rows_per_update(self) -> int:
        """A guess where the family decides how long an episode is."""
        return self.tasks * self.episodes * (self.max_episode_steps or 100)

    @property
    def adaptation_steps(self) -> int:
        """On a held-out task."""
        return max(1, self.inner_steps) if self.eval_inner_steps is None else self.eval_inner_steps
