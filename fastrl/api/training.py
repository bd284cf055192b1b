"""Starting a run, and continuing one."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from fastrl.api.stored import PathLike, named_in
from fastrl.checkpoint.initial_weights import network_settings_of
from fastrl.checkpoint.resume import require_same_run
from fastrl.config.base import CHANGEABLE, CriticSettings, RunConfig
from fastrl.config.layers import AUTO, Layers, layer_config, preset_for
from fastrl.config.registry import Algorithm, find_algorithm
from fastrl.config.run_spec import NO_FILE, ConfigFile, RunSpec, read_config_file
from fastrl.config.settings import NONE, NamedFunction, settings_of
from fastrl.engine.modes import usual_modes
from fastrl.envs import NO_ENV, EnvSource, canonical_name, env_family, runs_user_code
from fastrl.envs.simulator import GoalReward
from fastrl.errors import UsageError, not_named_again
from fastrl.launch import launch, new_training, resumed_training
from fastrl.nets.encoders import Encoder
from fastrl.runs.folder import RunFolder
from fastrl.runs.job import Job
from fastrl.runs.run import Callback, Run, overriding
from fastrl.training.trainer import Training
from fastrl.user_code import import_function, name_of

Opening: TypeAlias = AbstractContextManager[Training | Run]  # A run, if it has ended already.


@usual_modes()
def train(
    algo: str,
    env: EnvSource | None = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    config: RunConfig | PathLike | None = None,
    preset: str | None = None,
    encoder: Encoder | None = None,
    goal_reward: GoalReward | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Run:
    """Trains an algorithm on an env, and stores the run.

    Args:
        algo: The algorithm's name, such as "ppo".
        env: An env id, a batched env, or a function that makes an env of any kind. With a `dataset`
            it is only for evaluation, and may be left out.
        out: The run folder; by default a new one under `runs/`.
        resume: Whether to continue a run that is already in `out`.
        config: A TOML file, which overrides the preset, or a config object, which ignores the
            preset.
        preset: The name of a preset, or "none"; by default the env's own.
        encoder: A custom observation encoder: an `nn.Module`, or a function that builds one from
            the env's spec.
        goal_reward: For hindsight replay, computes rewards from achieved and desired goals.
        callbacks: `Callback` objects.
        **settings: Settings, named like the command-line flags. They override `config`. `eval_env`
            takes the same kinds of value as `env`, and `critic_encoder` as `encoder`.

    Returns:
        The run, with its `policy` and `summary`.

    Raises:
        UsageError: If the request is invalid. An error at startup leaves no run folder.
        TrainingError: If the run fails, as on a non-finite reward. The run is saved if possible.
    """
    job = make_job(algo, env, config, preset, encoder, goal_reward, settings, callbacks)
    run = launch(job, lambda job: _to_the_end(opened(job, out, resume=resume)))
    run.path = job.as_given(run.path, out)
    return run


@usual_modes()
def resume(
    run: PathLike,
    *,
    env: EnvSource | None = None,
    encoder: Encoder | None = None,
    goal_reward: GoalReward | None = None,
    callbacks: Sequence[Callback] = (),
    fresh_episodes: bool = False,
    **settings: Any,
) -> Run:
    """Continues a run from its last checkpoint. A sync run ends as if it had never stopped.

    Args:
        run: A run folder, or a `Run`.
        env, encoder, goal_reward: Pass custom ones again, since a run stores only their names.
        callbacks: `Callback` objects.
        fresh_episodes: Whether to start new episodes instead of replaying the logged actions to
            restore the envs. This is faster, but not an exact resume.
        **settings: Settings that may change on resuming, such as more `steps` for a finished run.
            Pass a custom `eval_env`, `critic_encoder` or schedule again here.

    Returns:
        The run, with its `policy` and `summary`.

    Raises:
        UsageError: If a setting that defines the run differs, or no checkpoint can be read.
        TrainingError: As `train`.
    """
    file, algo, env = named_in(run, "resume", env)
    job = make_job(algo, env, file, None, encoder, goal_reward, settings, callbacks)
    resumed = launch(
        job, lambda job: _to_the_end(_continued(job, RunFolder.existing(run), file, fresh_episodes))
    )
    resumed.path = job.as_given(resumed.path, run)
    return resumed


def start_or_resume(job: Job, out: PathLike | None, *, fresh_episodes: bool = False) -> Run:
    return _to_the_end(opened(job, out, resume=True, fresh_episodes=fresh_episodes))


def opened(
    job: Job, out: PathLike | None, *, resume: bool, fresh_episodes: bool = False
) -> Opening:
    if not resume:
        return new_training(job, out)
    if out is None:
        raise UsageError("resume needs the folder of the run, in --out or out=")
    folder = RunFolder(Path(out).expanduser())
    if not folder.config.is_file():
        return new_training(job, out)
    return _continued(job, folder, read_config_file(folder.config), fresh_episodes)


def _continued(job: Job, folder: RunFolder, file: ConfigFile, fresh_episodes: bool) -> Opening:
    job = as_it_began(job, file)
    require_same_job(job, folder, file)
    return resumed_training(job, folder, fresh_episodes=fresh_episodes)


def _to_the_end(opening: Opening) -> Run:
    with opening as training:
        if isinstance(training, Run):
            return training
        training.advance()
        return training.run


def as_it_began(job: Job, file: ConfigFile) -> Job:
    """What the user has left to a preset or the env stays as the stored run has it.

    So the line that began a run continues it, even after the presets have changed.
    """
    layers, name = job.layers, job.run_spec.env
    if layers is None or file.algo != layers.algo:
        return job
    preset = layers.asked_preset
    if preset == AUTO:  # Runs that do not say are from before there was a default preset.
        family = None if name == NO_ENV else env_family(name)
        preset = file.preset_used or preset_for(layers.algo, name, family, fallback=NONE)
    stored = {key: x for key, x in file.settings.items() if key not in (*CHANGEABLE, "env_option")}
    may_be_batched = name != NO_ENV and env_family(name) is None
    began = replace(job, layers=replace(layers, inherited=stored))
    num_envs = stored.get("num_envs") if may_be_batched else None
    began = began.layered(preset, num_envs=num_envs, actor_keys=stored.get("actor_keys"))
    if getattr(began.config, "self_play", None) == "auto":
        began = began.changed(self_play=stored.get("self_play", "auto"))
    return replace(began, run_spec=replace(began.run_spec, preset=file.preset_used))


def require_same_job(job: Job, folder: RunFolder, file: ConfigFile) -> RunConfig:
    """Gives the config that `file` stores, which `job` must be able to continue."""
    run_spec = job.run_spec
    if file.algo != run_spec.algorithm.name or not _may_be_same(file.env, run_spec.env):
        raise UsageError(
            f"{folder.path} is a run of {file.algo} on {file.env}, "
            f"not of {run_spec.algorithm.name} on {run_spec.env}"
        )
    for role in "encoder", "goal_reward":
        if (stored := getattr(file, role)) and not getattr(run_spec, role):
            raise not_named_again(role, stored)
        if getattr(run_spec, role) and not stored:
            raise UsageError(f"{folder.path} was trained with no {role}; leave it out")
    keywords: dict[str, Any] = {}
    for table, unsaved in file.unsaved_options.items():
        options = getattr(run_spec.config, table)
        keywords[table] = {name: options[name] for name in unsaved if name in options}
    is_now_the_runs = run_spec.config.eval_env == run_spec.env and file.eval_env != file.env
    if _may_be_same(file.eval_env, run_spec.config.eval_env or "") and not is_now_the_runs:
        keywords["eval_env"] = run_spec.config.eval_env
    if job.critic_encoder is not None and _critic_encoder_in(file):  # Its name may have changed.
        keywords["critic_encoder"] = run_spec.config.network_setting("critic_encoder")
    for name, given in vars(run_spec.config).items():  # And so may that of a schedule.
        if isinstance(given, NamedFunction) and ":" in str(file.settings.get(name)):
            keywords[name] = given
    before = layer_config(file.algo, run_spec.env, file=file, keywords=keywords)
    require_same_run(folder, before, run_spec.config)
    return before


def _critic_encoder_in(file: ConfigFile) -> str | None:
    name = file.settings.get("critic_encoder")
    return name if isinstance(name, str) and name.casefold() != NONE else None


def _may_be_same(stored: str | None, given: str) -> bool:
    """The user's function goes by another name once it is moved or run as a script."""
    return stored == given or (given.startswith("py:") and (stored or "").startswith("py:"))


def make_job(
    algo: str,
    env: EnvSource | None,
    config: RunConfig | ConfigFile | PathLike | None,
    preset: str | None,
    encoder: Encoder | None,
    goal_reward: GoalReward | None,
    settings: dict[str, Any],
    callbacks: Sequence[Callback] = (),
) -> Job:
    """Checks and layers the arguments of `train`."""
    algorithm, env = find_algorithm(algo), NO_ENV if env is None else env
    name = NO_ENV if env == NO_ENV else canonical_name(env)
    if not isinstance(callbacks, Sequence) or not all(isinstance(c, Callback) for c in callbacks):
        raise UsageError(f"callbacks must be a list of fastrl.Callback objects, not {callbacks!r}")
    file = _as_file(config, algorithm)
    for role, given in ("encoder", encoder), ("goal_reward", goal_reward):
        if (stored := getattr(file, role)) and given is None:
            raise not_named_again(role, stored)
    family = None if name == NO_ENV else env_family(name)
    eval_env = settings.get("eval_env")
    if "eval_env" not in settings and file.path and runs_user_code(file.eval_env or ""):
        raise not_named_again("eval_env", str(file.eval_env))
    if eval_env is not None and not isinstance(eval_env, str):
        settings = settings | {"eval_env": canonical_name(eval_env)}
    critic_encoder = settings.get("critic_encoder")
    if issubclass(algorithm.config, CriticSettings) and callable(critic_encoder):
        settings = settings | {"critic_encoder": name_of(critic_encoder)}
    settings = _with_schedules(algorithm, file, settings)
    layers = Layers(algo=algorithm.name, file=file, keywords=settings, preset=preset)
    if init_from := settings.get("init_from", file.settings.get("init_from")):
        layers = replace(layers, inherited=network_settings_of(init_from))
    is_tuned = layers.asked_preset != AUTO or preset_for(layers.algo, name, family, NONE) != NONE
    if encoder is not None and not is_tuned:  # It may need raw inputs, as an embedding does.
        layers = replace(layers, inherited={"normalize_obs": False, **layers.inherited})
    chosen = layers.choose_preset(name, family)
    if name.startswith("vec:"):  # The id's own preset may not even allow that many.
        chosen = layers.preset_for_batch(chosen, layers.config(NONE).num_envs)
    layered = layers.config(chosen)
    if eval_env is None or isinstance(eval_env, str):
        eval_env = layered.eval_env and canonical_name(layered.eval_env)
    if not (named := layered.network_setting("critic_encoder")):
        critic_encoder = None
    elif file.path and "critic_encoder" not in settings:
        raise not_named_again("critic_encoder", named)
    elif not callable(critic_encoder):
        critic_encoder = import_function(named, "critic encoder")
    if name == NO_ENV and (eval_env is not None or layered.eval_env_option):
        raise UsageError("a run that learns from a dataset evaluates on its env; name that instead")
    if name == NO_ENV and getattr(layered, "dataset", None) is None:
        data = ", or give a dataset" if hasattr(layered, "dataset") else ""
        raise UsageError(f"name an environment for {algo}, such as CartPole-v1{data}")
    if goal_reward is not None and not getattr(layered, "her", None):
        raise UsageError("goal_reward is only used by hindsight replay, such as --her future")
    address = getattr(layered, "ray_address", None)
    if address and file.path and "ray_address" not in settings:
        raise UsageError(
            f"{file.path} uses the Ray cluster at {address}, which could run code here, so a file "
            f"alone never joins it; give --ray-address {address} again, or none for a local Ray"
        )
    encoder_name, reward_name = (
        None if code is None else name_of(code) for code in (encoder, goal_reward)
    )
    preset_used = file.preset_used if chosen == NONE and file.preset_used else chosen
    return Job(
        run_spec=RunSpec(algorithm, name, layered, encoder_name, reward_name, preset=preset_used),
        env=env,
        eval_env=eval_env,
        encoder=encoder,
        critic_encoder=critic_encoder,
        goal_reward=goal_reward,
        callbacks=callbacks,
        layers=layers,
        keeps_final_info=bool(overriding(callbacks, "on_episode")),
    )


def _with_schedules(
    algorithm: Algorithm, file: ConfigFile, settings: dict[str, Any]
) -> dict[str, Any]:
    """Imports the schedules that the user has named. A file's must be named again."""
    settings = dict(settings)
    for name, declared in settings_of(algorithm.config).items():
        given = settings.get(name, file.settings.get(name))
        if not (declared.rule.takes_function and isinstance(given, str) and ":" in given):
            continue
        if name not in settings and file.path:
            raise not_named_again(name, given)
        if not isinstance(given, NamedFunction) or given.function is None:
            settings[name] = NamedFunction(given, import_function(given, "schedule"))
    return settings


def _as_file(config: RunConfig | ConfigFile | PathLike | None, algorithm: Algorithm) -> ConfigFile:
    if config is None or isinstance(config, ConfigFile):
        return config or NO_FILE
    if isinstance(config, str | os.PathLike):
        return read_config_file(Path(config).expanduser())
    if not isinstance(config, algorithm.config):
        raise UsageError(
            f"config must be the path of a TOML file or a {algorithm.config.__name__}, "
            f"not a {type(config).__name__}"
        )
    settings = {name: getattr(config, name) for name in settings_of(algorithm.config)}
    return ConfigFile(None, settings, is_complete=True)
