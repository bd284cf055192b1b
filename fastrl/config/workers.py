"""Settings that spread a run's environments over Ray workers."""

from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import urlsplit

from fastrl.config.settings import setting, settings_of
from fastrl.errors import UsageError, unknown_name

MAX_WORKERS = 1024
_EXPLORATION = "epsilon_", "parameter_noise", "gaussian_noise", "ou_"


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port and not parts.username:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(f"ray_address must be HOST:PORT, as `ray start` prints it, not {address!r}")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """A mixin for algorithms that can collect on Ray workers."""

    workers: int = setting(
        0,
        "Ray workers that share out num_envs; 0 uses no Ray. For local processes, see env_workers.",
        low=0,
        high=MAX_WORKERS,
    )
    ray_address: str | None = setting(
        None, "HOST:PORT of the Ray cluster for the workers; none starts one on this machine."
    )
    eval_workers: int = setting(
        0, "Ray workers that share out eval_episodes; 0 plays them here.", low=0, high=MAX_WORKERS
    )

    def check_workers(self, shared_envs: int) -> None:
        """For the config's `__post_init__`. The workers will share out `shared_envs`."""
        if self.ray_address is not None:
            host_and_port(self.ray_address)
        if not self.workers:
            self._require_unused("ray_address", "eval_workers")
        elif shared_envs % self.workers:
            raise UsageError(
                f"num_envs is the total over all workers, and {shared_envs} cannot be shared "
                f"equally among {self.workers}; make num_envs a multiple of workers"
            )

    def for_worker(self, index: int) -> Self:
        """The settings that are this worker's own. `num_envs` is still the total."""
        return self

    def _require_unused(self, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise UsageError(f"{name} is for a run with Ray workers; give --workers too")


@dataclass(frozen=True, kw_only=True)
class ReplayWorkerSettings(WorkerSettings):
    """The same mixin for algorithms with a replay buffer."""

    sync_every: int = setting(
        32,
        "Steps per env after which a worker sends its data and fetches new weights.",
        low=1,
        high=10**5,
    )
    worker_episodes: int | None = setting(
        None, "Each worker stops after this many episodes, and the run when all have.", low=1
    )
    worker_exploration: tuple[str, ...] = setting(
        (), "Exploration settings that workers take in turn, such as gaussian_noise=0.1,0.3."
    )

    def check_workers(self, shared_envs: int) -> None:
        super().check_workers(shared_envs)
        if not self.workers:
            self._require_unused("worker_episodes", "worker_exploration")
        for index in range(max(map(len, self._own_exploration().values()), default=0)):
            self.for_worker(index)  # Checks the values.

    def for_worker(self, index: int) -> Self:
        listed = self._own_exploration().items()
        own: dict[str, Any] = {name: values[index % len(values)] for name, values in listed}
        return replace(self, worker_exploration=(), **own)

    def _own_exploration(self) -> dict[str, list[str]]:
        listed = {}
        for entry in self.worker_exploration:
            name, equals, values = (part.strip() for part in entry.partition("="))
            known = [each for each in settings_of(type(self)) if each.startswith(_EXPLORATION)]
            if name not in known:
                raise unknown_name("exploration setting", name, known)
            if not equals or name in listed or values.count(",") >= self.workers:
                raise UsageError(
                    f"worker_exploration takes each name once, with 1 to {self.workers} values, "
                    f"such as {name}=0.1,0.3; not {entry!r}"
                )
            listed[name] = values.split(",")
        return listed
