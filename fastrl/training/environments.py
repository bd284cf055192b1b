"""Opens a run's training environments, and fits its config to what they turn out to be."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fastrl.buffers.memory import available_memory, require_memory
from fastrl.checkpoint.files import open_file_or_run
from fastrl.config.agents import AgentSettings
from fastrl.config.base import RunConfig
from fastrl.config.meta import MAMLConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.config.settings import NONE
from fastrl.envs import NO_ENV, Envs, EnvSource, canonical_name, env_family, make_envs
from fastrl.envs.batched.conventions import is_batched
from fastrl.envs.names import SELF_PLAY, TEAM
from fastrl.envs.python_envs import takes_num_envs
from fastrl.envs.simulator import BatchedEnvError, Cautions
from fastrl.errors import UsageError
from fastrl.runs.job import Job
from fastrl.spec import EnvSpec
from fastrl.torch_state import seeded_globally
from fastrl.training.agents.zero_sum import MOST_STEPS, is_zero_sum
from fastrl.training.resources import env_cores
from fastrl.training.seed_streams import SeedStream

# Of EnvPool's families, the one with privileged keys, and those with several agents.
_FITTED_WHEN_MADE = "mujoco.playground", SELF_PLAY, TEAM
_FEW_ENVS = 128  # Fewer are made in seconds, and the buffers refuse soon enough by themselves.
_SAMPLE_SHARE = 16  # At most one in this many is made in order to be measured.
_MEASURABLE_BYTES = 4_000_000  # Less may just be the allocator's doing.


class RefitError(Exception):
    """The env has called for another preset or settings, so the run must begin with this job."""

    def __init__(self, job: Job) -> None:
        self.job = job


class NeedsSyncError(UsageError):
    """An async run was asked for what only a sync one can do."""


def open_training_envs(job: Job, config: RunConfig | None = None, *, describing: int = 0) -> Envs:
    """By `config`, if that is not the job's. With `describing`, only that many are made."""
    if job.opened_envs:
        return job.opened_envs
    source, config, cautions = job.env, config or job.config, Cautions()
    settings: dict[str, Any] = {
        "seed": SeedStream.ENVS.seed(config.seed, job.first_step),
        "info_keys": config.log_info,
        "retry_seeds": config.retry_seeds,
        "retry_below": config.retry_below,
        "final_info": job.keeps_final_info,
        "keeper": job.keeper,
        "cautions": cautions,
    }
    num_envs = describing or config.num_envs
    is_batch = is_batched(source) or takes_num_envs(source)
    if config.collect == "async" and not is_batch:
        # A pool waits for whole batches, so one steps while the policy acts on the other.
        # Workers hand over all that is ready, so they need not wait for any number.
        settings["batch_size"] = min(
            config.env_batch or (max(1, num_envs // 2) if is_pool(source) else 1), num_envs
        )
        if config.env_workers is None and not is_pool(source):
            settings["workers"] = env_cores(config)
    # The user's function may count its calls, and an env in a worker may need to be in one.
    has_workers = settings.get("workers", config.env_workers)
    if not (canonical_name(source).startswith("py:") or has_workers or is_batch):
        require_room(
            partial(open_envs, source, config, seed=0, cautions=cautions), config, num_envs
        )
    try:
        envs = open_envs(source, config, num_envs, **settings)
    except BatchedEnvError:
        if not settings.pop("workers", 0):  # Only those that nobody asked for give way.
            raise
        envs = open_envs(source, config, num_envs, **settings)
    envs.steps = job.first_step
    with ExitStack() as unless_fit:
        unless_fit.enter_context(envs)
        if envs.spec.agents:
            _require_fit_for_agents(job, envs)
        if fitted := (_fit_for_agents if envs.spec.agents else _better_fit)(job, envs):
            if not (describing or envs.spec.agents) and envs.num_envs == fitted.config.num_envs:
                unless_fit.pop_all()  # A factory that counts its calls is not asked again.
                fitted = replace(fitted, opened_envs=envs)
            raise RefitError(fitted)
        if not describing and envs.num_envs != num_envs:
            raise UsageError(
                f"{envs.name} is a batch of {envs.num_envs:,} envs, and the run needs {num_envs:,} "
                "in this process; leave num_envs out, or let a factory take it as a keyword"
            )
        unless_fit.pop_all()
    return envs


def _require_fit_for_agents(job: Job, envs: Envs) -> None:
    config, name = job.config, envs.name
    obstacles = {
        "learning from a dataset": config.is_offline,
        "Ray workers, as a3c has them": getattr(config, "workers", 0),
        "torchrun": job.ranks > 1,
        "her": getattr(config, "her", None),
    }
    for what in (what for what, applies in obstacles.items() if applies):
        raise UsageError(f"{name} has several agents, which rules out {what}")
    if config.collect == "async":
        raise NeedsSyncError(
            f"{name} has several agents, which rules out collect async; "
            "for more cores, give --env-workers or --env-threads"
        )


def _fit_for_agents(job: Job, envs: Envs) -> Job | None:
    """With `self_play` decided, and the preset that goes with that."""
    assert envs.spec.agents
    asked, fitted = AgentSettings.of(job.config).self_play, job
    if len(envs.spec.agents.names) < 2 and asked == "on":
        raise UsageError(f"self-play needs two agents or more, and {envs.name} has one")
    is_contest = asked == "on" or (asked == "auto" and _has_opponents(job, envs))
    if layers := job.layers:
        preset = layers.choose_preset(job.run_spec.env, SELF_PLAY if is_contest else TEAM)
        fitted = job.layered(preset, actor_keys=_deployable_keys(job, envs.spec.agents.spec))
    if asked == "auto":
        fitted = fitted.changed(self_play="on" if is_contest else "off")
    return fitted if fitted.run_spec != job.run_spec else None


def _has_opponents(job: Job, envs: Envs) -> bool:
    if is_pool(job.env):
        return env_family(envs.name) == SELF_PLAY
    limit = min(job.config.max_episode_steps or MOST_STEPS, MOST_STEPS)
    own: dict[str, Any] = {"seed": 0, "agents": "own", "cautions": envs.cautions}
    with open_envs(job.env, job.config, 1, max_episode_steps=limit, **own) as probed:
        return is_zero_sum(probed)


def _better_fit(job: Job, envs: Envs) -> Job | None:
    layers, batching = job.layers, envs.batching
    if layers is None:
        return None
    actor_keys = _deployable_keys(job, envs.spec)
    if is_pool(job.env) and not actor_keys:
        return None
    num_envs = None
    if batching and not batching.takes_size:
        num_envs = batching.num_envs * job.ranks * (getattr(job.config, "workers", 0) or 1)
    elif batching and job.keeper and job.keeper.env is not None:
        num_envs = job.config.num_envs  # It may not be possible to make it a second time.
    preset = layers.choose_preset(job.run_spec.env, envs.family or env_family(job.run_spec.env))
    if batching:
        preset = layers.preset_for_batch(preset, num_envs or job.config.num_envs)
    fitted = job.layered(preset, num_envs=num_envs, actor_keys=actor_keys)
    return fitted if fitted.run_spec != job.run_spec else None


def _deployable_keys(job: Job, spec: EnvSpec) -> tuple[str, ...] | None:
    """What any preset leaves to the actor, where the env has keys that are privileged."""
    layers, keys = job.layers, spec.unprivileged_keys()
    assert layers
    if not keys or layers.asked_preset == NONE or "actor_keys" in layers.given:
        return None
    if not type(job.config).__module__.startswith("fastrl."):  # Its own networks may read them.
        return None
    if "actor_keys" in layers.inherited:  # The weights that the run begins from decide.
        return layers.inherited["actor_keys"]
    return keys if job.encoder is None else None  # An encoder may be written for all keys.


def settled(job: Job) -> Job:
    """With the config that its env calls for, for work that cannot simply begin again."""
    layers, config = job.layers, job.config
    if layers is None or job.env == NO_ENV or isinstance(config, MAMLConfig):
        return replace(job, layers=None)
    if is_pool(job.env) and env_family(job.run_spec.env) not in _FITTED_WHEN_MADE:
        return replace(job, layers=None)
    if layers.asked_preset != NONE or "num_envs" not in layers.given:
        try:
            with job.with_keeper() as probed, seeded_as_for_training(config):
                # A batched env that is kept for the run must be made at its full size.
                is_kept = job.keeper is not None and takes_num_envs(job.env)
                open_training_envs(
                    probed, describing=config.num_envs // job.ranks if is_kept else 1
                ).close()
        except RefitError as refit:
            return replace(refit.job, keeper=job.keeper)
        except UsageError:  # Each run meets it and says so, unless a sweep's options mend it.
            pass
    return replace(job, layers=None)


def spec_to_learn(spec: EnvSpec, job: Job) -> EnvSpec:
    """What a run's policy is made for, given the env's spec.

    An env's own stack of images goes to the CNN. But the user's encoder gets it as it is, and a
    stored policy that takes it as a vector goes on doing so.
    """
    plain, stored, config = spec.with_stacks_as_vectors(), job.stored_spec, job.config
    if plain != spec and stored is None and config.init_from is not None:
        path = job.anchored(config.init_from)
        with suppress(UsageError):  # Taking its weights will say what is wrong.
            stored = open_file_or_run(path).spec
    return plain if job.encoder is not None or stored == plain else spec


def seeded_as_for_training(config: RunConfig) -> AbstractContextManager[None]:
    """A simulator may draw from torch's generator while it is made, as for its masses."""
    return seeded_globally(SeedStream.ENVS.seed(config.seed))


def is_pool(source: EnvSource) -> bool:
    return env_family(canonical_name(source)) is not None


def open_envs(source: EnvSource, config: RunConfig, num_envs: int, **more: Any) -> Envs:
    settings: dict[str, Any] = {
        "threads": config.env_threads or env_cores(config),
        "workers": config.env_workers or 0,
        "options": config.env_option,
        "history": config.history,
        "max_episode_steps": config.max_episode_steps,
        "agents": "global" if config.has_central_critic else "own",
    }
    return make_envs(source, num_envs=num_envs, **settings | more)


def require_room(make: Callable[[int], Envs], config: RunConfig, num_envs: int) -> None:
    """Refuses a run that cannot fit in memory before its environments are made, which takes long.

    `make` opens that many environments in this process.
    """
    if num_envs < _FEW_ENVS:
        return
    with ExitStack() as closing:
        first = closing.enter_context(make(1))  # It also loads what all of them share.
        if isinstance(config, RolloutConfig):
            step = first.spec.nbytes + first.spec.zero_actions().nbytes
            what = f"a rollout of horizon {config.horizon:,} with num_envs {num_envs:,}"
            require_memory(config.horizon * num_envs * step, what)
        size = 4
        samples: dict[int, int] = {}  # The bytes that a batch of each size took.
        while len(samples) < 2 and size * _SAMPLE_SHARE <= num_envs:
            before = available_memory()
            closing.enter_context(make(size))
            if (taken := before - available_memory()) >= _MEASURABLE_BYTES:
                samples[size] = taken
            size *= 2
    if len(samples) == 2:
        (few, less), (many, more) = samples.items()
        # The lower estimate, since a batch has costs of its own, and other threads take memory too.
        each = min(less // few, (more - less) // (many - few))
        require_memory(each * num_envs, f"num_envs {num_envs:,} of {first.name}")
