"""Using a stored policy: loading, playing, adapting, exporting and recording it."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from fastrl.api.stored import PathLike, checked_scenarios, env_and_config
from fastrl.checkpoint.critic import Critic
from fastrl.checkpoint.files import open_checkpoint, open_file_or_run
from fastrl.collect.evaluation import Evaluation
from fastrl.config.agents import AgentSettings
from fastrl.config.layers import layer_config
from fastrl.config.meta import MAMLConfig
from fastrl.config.run_spec import read_config_file
from fastrl.datasets.dataset import Dataset, joined
from fastrl.datasets.minari_format import require_writable, write_minari
from fastrl.engine.modes import usual_modes
from fastrl.envs import EnvSource, canonical_name
from fastrl.envs.batched.keeper import Keeper
from fastrl.errors import UsageError, not_named_again
from fastrl.exporting.c_header import is_header, write_header
from fastrl.exporting.onnx_file import write_onnx
from fastrl.exporting.viewers import video_writer, window
from fastrl.files import UNFINISHED, require_folder_for
from fastrl.meta.evaluation import Adapter
from fastrl.nets.encoders import Encoder
from fastrl.nets.policy import Policy
from fastrl.runs.folder import CheckpointName, RunFolder
from fastrl.training.agents.evaluator import MatchEvaluator, TeamEvaluator
from fastrl.training.evaluator import EvaluationEnvs, Evaluator, demonstrate, require_same_spec
from fastrl.training.seed_streams import SeedStream

Opponent: TypeAlias = PathLike | Policy
RANDOM = "random"


@usual_modes()
def load_policy(
    run: PathLike, *, checkpoint: CheckpointName = "last", encoder: Encoder | None = None
) -> Policy:
    """The policy of a run folder. It needs no environment, and loading runs no stored code.

    Args:
        run: A run folder, or a `Run`.
        checkpoint: "last", or "best" for the policy at its best periodic evaluation.
        encoder: The custom encoder that the run was trained with, if any.

    Returns:
        The policy, on the CPU.

    Raises:
        UsageError: If the checkpoint is missing or damaged, or the encoder is missing.
    """
    return open_checkpoint(RunFolder.existing(run), checkpoint).policy(encoder)


@usual_modes()
def load_critic(
    run: PathLike, *, encoder: Encoder | None = None, critic_encoder: Encoder | None = None
) -> Critic:
    """The critic in a run's last checkpoint. It needs no env, and loading runs no stored code.

    Args:
        run: A run folder, or a `Run`.
        encoder: The custom encoder that the run was trained with, if any.
        critic_encoder: The custom critic encoder that the run was trained with, if any.

    Returns:
        A `Critic`. It gives V for PPO, A2C, A3C, VPG and TRPO, and Q for PQN and the off-policy
        learners.

    Raises:
        UsageError: If the run has no critic, an encoder is missing, or the files cannot be read.
    """
    folder = RunFolder.existing(run)
    file = read_config_file(folder.config)
    # The env's options, some of which a file may lack, play no part.
    config = layer_config(str(file.algo), "", file=replace(file, unsaved_options={}), keywords={})
    if named := config.network_setting("critic_encoder"):
        if critic_encoder is None:
            raise not_named_again("critic_encoder", named)
    elif critic_encoder is not None:
        raise UsageError("this critic was trained without a critic_encoder; leave that out")
    return Critic(open_checkpoint(folder, "last", with_state=True), config, encoder, critic_encoder)


@usual_modes()
def evaluate(
    run: PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    checkpoint: CheckpointName = "last",
    env: EnvSource | None = None,
    env_option: dict[str, Any] | None = None,
    encoder: Encoder | None = None,
    reset_options: Iterable[dict[str, Any] | None] | None = None,
    deterministic: bool = True,
    against: Opponent | None = None,
) -> Evaluation:
    """Evaluates a saved policy. By default it repeats the episodes behind the run's `eval_return`.

    Args:
        run: A run folder, or a `Run`.
        episodes, seed: By default the run's `eval_episodes` and `seed`.
        checkpoint: "last", or "best" for the policy at its best periodic evaluation.
        env, env_option: Override the run's env and its options. A custom env must be passed again.
            A different env inherits none of the run's options.
        encoder: The custom encoder that the run was trained with, if any.
        reset_options: A list of option dicts. A single env plays one episode per dict, in order,
            starting it with `reset(options=...)`.
        deterministic: If false, actions are sampled, with a generator derived from `seed`.
        against: The opponent in self-play: "random" (the default), a run, a checkpoint file or a
            loaded policy.

    Returns:
        An `Evaluation`. In self-play it also has the counts `wins`, `draws` and `losses`.

    Raises:
        UsageError: As `load_policy`, and if the env or the opponent does not fit the policy.
        TrainingError: If the env fails.
    """
    with Keeper() as keeper:
        return play_stored(
            run,
            keeper,
            episodes=episodes,
            seed=seed,
            checkpoint=checkpoint,
            env=env,
            env_option=env_option,
            encoder=encoder,
            reset_options=reset_options,
            deterministic=deterministic,
            against=against,
        )


@usual_modes()
def play_stored(
    run: PathLike,
    keeper: Keeper,
    *,
    episodes: int | None,
    seed: int | None,
    checkpoint: CheckpointName,
    env: EnvSource | None,
    env_option: dict[str, Any] | None,
    encoder: Encoder | None,
    reset_options: object,
    deterministic: bool,
    against: Opponent | None = None,
    in_window: bool = False,
) -> Evaluation:
    """As `evaluate`. If its window is closed, the result has the episodes so far, if any."""
    env, config = env_and_config(
        run, "eval", env, eval_episodes=episodes, seed=seed, env_option=env_option
    )
    scenarios = checked_scenarios(reset_options, config, episodes)
    policy = _player(run, checkpoint, encoder, against)
    if isinstance(config, MAMLConfig) and not in_window:
        if against is not None:
            raise UsageError("against is for envs with several agents, which maml does not play")
        if not deterministic:
            raise UsageError("maml is scored on deterministic actions, after it has adapted")
        return Adapter(policy, env, config).evaluate(SeedStream.FINAL_EVALUATION)
    with window(f"fastrl: {Path(run).resolve().name}") if in_window else nullcontext() as viewer:
        envs = EvaluationEnvs(policy.spec, env, config, keeper, reset_options=scenarios)
        evaluator = _evaluator(policy, envs, against, encoder, deterministic=deterministic)
        return evaluator(SeedStream.FINAL_EVALUATION, viewer)


def _evaluator(
    policy: Policy,
    envs: EvaluationEnvs,
    against: Opponent | None,
    encoder: Encoder | None,
    *,
    deterministic: bool = True,
) -> Evaluator:
    agents = envs.spec.agents
    if not (agents and AgentSettings.of(envs.config).self_play == "on"):
        if against is not None:
            why = (
                "this run trained its agents as a team" if agents else f"{envs.name} has one agent"
            )
            raise UsageError(f"against is for self-play, and {why}")
        return (TeamEvaluator if agents else Evaluator)(policy, envs, deterministic=deterministic)
    rival = None if against in (None, RANDOM) else _rival(against, encoder)
    if rival is not None:
        if rival.spec.history != policy.spec.history:
            raise UsageError(
                f"both players need the same history, not {policy.spec.history} and "
                f"{rival.spec.history}"
            )
        try:
            require_same_spec(rival.spec, envs.spec, envs.name)
        except UsageError as error:
            raise UsageError(f"the opponent does not fit: {error}") from None
    return MatchEvaluator(policy, envs, deterministic=deterministic, rival=rival)


def _rival(against: object, encoder: Encoder | None) -> Policy:
    if isinstance(against, Policy):
        return against
    if not isinstance(against, str | os.PathLike):
        raise UsageError(f'against takes "{RANDOM}", a run or a policy, not {against!r}')
    stored = open_file_or_run(against)
    try:
        return stored.policy(encoder if stored.encoder else None)
    except UsageError as error:
        raise UsageError(f"for the opponent: {error}") from error


def _player(
    run: PathLike, checkpoint: CheckpointName, encoder: Encoder | None, against: object
) -> Policy:
    """The encoder may be only its opponent's."""
    stored = open_checkpoint(RunFolder.existing(run), checkpoint)
    return stored.policy(encoder if stored.encoder or against in (None, RANDOM) else None)


@usual_modes()
def adapt(
    run: PathLike,
    task: Any,
    *,
    steps: int | None = None,
    seed: int | None = None,
    checkpoint: CheckpointName = "last",
    env: EnvSource | None = None,
    env_option: dict[str, Any] | None = None,
    encoder: Encoder | None = None,
) -> Policy:
    """Adapts a MAML run's policy to a task. Each step collects the run's `episodes` episodes.

    Args:
        run: A run folder, or a `Run`.
        task: A task of the run's task family, such as a goal.
        steps, seed: The number of adaptation steps, and the seed. By default as in the run's
            evaluations.
        checkpoint: "last", or "best" for the policy at its best periodic evaluation.
        env, env_option: The task family and its options. A custom family must be passed again.
        encoder: The custom encoder that the run was trained with, if any.

    Returns:
        The adapted policy, as a new `Policy`.

    Raises:
        UsageError: As `load_policy`, and if the run is not a MAML run.
    """
    if (algo := read_config_file(RunFolder.existing(run).config).algo) != "maml":
        raise UsageError(f"adapt takes a run of maml, and this is one of {algo}")
    env, config = env_and_config(
        run, "eval", env, eval_inner_steps=steps, seed=seed, env_option=env_option
    )
    assert isinstance(config, MAMLConfig)
    policy = load_policy(run, checkpoint=checkpoint, encoder=encoder)
    return Adapter(policy, env, config).adapted(task)


@usual_modes()
def export(
    run: PathLike,
    out: PathLike,
    *,
    checkpoint: CheckpointName = "last",
    encoder: Encoder | None = None,
    float32: bool = False,
) -> None:
    """Writes a stored policy as ONNX or as a C header. It needs no environment.

    Args:
        run: A run folder, or a `Run`.
        out: The output file: a C header if it ends in `.h`, and otherwise ONNX, which is first
            checked against `Policy.act`.
        checkpoint: "last", or "best" for the policy at its best periodic evaluation.
        encoder: The custom encoder that the run was trained with, if any.
        float32: Whether the ONNX file uses float32 in place of float64.

    Raises:
        UsageError: As `load_policy`, and if the format cannot hold the network. No file is written
            then.
    """
    path, policy = _file_to_write(out), load_policy(run, checkpoint=checkpoint, encoder=encoder)
    if is_header(path):
        write_header(path, policy)
    else:
        write_onnx(path, policy, float32=float32)


@usual_modes()
def record_video(
    run: PathLike,
    out: PathLike,
    *,
    episodes: int = 1,
    seed: int | None = None,
    fps: float | None = None,
    checkpoint: CheckpointName = "last",
    env: EnvSource | None = None,
    env_option: dict[str, Any] | None = None,
    encoder: Encoder | None = None,
    against: Opponent | None = None,
) -> Evaluation:
    """Records a video of a saved policy.

    Args:
        run: A run folder, or a `Run`.
        out: An .mp4 or .gif file.
        fps: Frames per second; by default the env's own rate.
        episodes, seed, checkpoint, env, env_option, encoder, against: As for `evaluate`.

    Returns:
        An `Evaluation` of the recorded episodes.

    Raises:
        UsageError: As `evaluate`, and if the env cannot render.
    """
    env, config = env_and_config(
        run, "record", env, eval_episodes=episodes, seed=seed, env_option=env_option
    )
    policy = _player(run, checkpoint, encoder, against)
    with video_writer(_file_to_write(out), fps) as viewer:
        envs = EvaluationEnvs(policy.spec, env, config, None)
        return _evaluator(policy, envs, against, encoder)(SeedStream.FINAL_EVALUATION, viewer)


def _file_to_write(out: PathLike) -> Path:
    path = Path(out).expanduser().absolute()  # An env may change the working directory.
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file to write")
    require_folder_for(path)
    return path


@usual_modes()
def record_dataset(
    run: PathLike,
    dataset: PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    sample: bool = False,
    checkpoint: CheckpointName = "last",
    env: EnvSource | None = None,
    env_option: dict[str, Any] | None = None,
    encoder: Encoder | None = None,
) -> Dataset:
    """Plays a stored policy, and writes its episodes as a Minari dataset.

    Args:
        run: A run folder, or a `Run`.
        dataset: The output folder, which must be new.
        sample: Whether to sample actions, and store their log-probabilities.
        episodes, seed, checkpoint, env, env_option, encoder: As for `evaluate`.

    Returns:
        The episodes, as `load_dataset` gives them.

    Raises:
        UsageError: As `evaluate`, and if the folder is already in use or the env has several
            agents.
    """
    env, config = env_and_config(
        run, "record", env, eval_episodes=episodes, seed=seed, env_option=env_option
    )
    algo = str(read_config_file(RunFolder.existing(run).config).algo)
    policy = load_policy(run, checkpoint=checkpoint, encoder=encoder)
    require_writable(policy.spec)
    folder = _free(dataset)
    with Keeper() as keeper:
        played = demonstrate(policy, env, config, config.eval_episodes, keeper, sample=sample)
    try:
        write_minari(_free(folder), played[0].spec, played, algo=algo, env=canonical_name(env))
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror or error}") from error
    return joined(played)


def _free(path: PathLike) -> Path:
    folder = Path(path).expanduser().resolve()
    if folder.is_file() or any(not each.match(UNFINISHED) for each in folder.glob("*")):
        raise UsageError(f"{folder} already exists, and a dataset never overwrites it")
    return folder
