"""Decides which environments a policy is evaluated on, and plays it there."""

import copy
import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Self, TypeAlias

from fastrl.collect.actor import Actor
from fastrl.collect.evaluation import Evaluation, play
from fastrl.config.base import RunConfig
from fastrl.datasets.dataset import Dataset
from fastrl.datasets.steps import roll_out
from fastrl.envs import Envs, EnvSource
from fastrl.envs.agents.joint import INDEX_KEY, seat_spec
from fastrl.envs.batched.conventions import is_batched
from fastrl.envs.batched.keeper import Keeper
from fastrl.envs.gym.resets import ResetOptions
from fastrl.envs.python_envs import takes_num_envs
from fastrl.envs.rendered import Viewer
from fastrl.envs.simulator import FALLBACK_EPISODE_LIMIT, Cautions
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.runs.job import Job
from fastrl.spec import EnvSpec
from fastrl.training.environments import is_pool, open_envs, seeded_as_for_training
from fastrl.training.seed_streams import SeedStream

MAX_EVALUATION_ENVS = 20

Evaluate: TypeAlias = Callable[[SeedStream], Evaluation]

logger = logging.getLogger(__name__)


class EvaluationEnvs:
    """Opens new ones each time, as EnvPool can only be seeded when it is made.

    A batched env is made once, stays with the `keeper`, and is seeded anew each time.
    """

    is_shared = False  # With training, whose episodes each evaluation then ends.

    def __init__(
        self,
        spec: EnvSpec,
        source: EnvSource,
        config: RunConfig,
        keeper: Keeper | None,
        *,
        like: Envs | None = None,
        reset_options: ResetOptions = (),
        cautions: Cautions | None = None,
    ) -> None:
        """Some are made and held against `spec`, unless open ones that are `like` them are given.

        With `reset_options`, one environment plays an episode for each, in order.
        """
        self._source, self.config = source, config
        self.episodes = len(reset_options) or config.eval_episodes
        # The user's own environment may be dear to make, or allow few instances.
        most = MAX_EVALUATION_ENVS if is_pool(source) else min(MAX_EVALUATION_ENVS, config.num_envs)
        self._most_envs = 1 if reset_options else most
        self._settings: dict[str, Any] = {
            "evaluation": True,
            "reset_options": reset_options,
            "cautions": cautions or Cautions(),
            "keeper": keeper,
            "agents": "own",
        }
        if is_pool(source) or is_batched(source) or takes_num_envs(source):
            self._settings["workers"] = 0  # The run may have had them for another environment.
        if like is None:
            count = self._num_envs if takes_num_envs(source) else 1
            seeded = nullcontext() if is_pool(source) else seeded_as_for_training(config)
            with seeded, open_envs(source, config, count, seed=0, **self._settings) as like:
                require_same_spec(spec, like.spec, like.name)
        self.spec, self.name, self.episode_limit = like.spec, like.name, like.episode_limit
        if not (like.episode_limit or like.batching):  # A batched simulator cuts them by itself.
            self._settings["max_episode_steps"] = FALLBACK_EPISODE_LIMIT

    @property
    def _num_envs(self) -> int:
        return min(self.episodes, self._most_envs)

    def for_share(self, seed: int, episodes: int) -> Self:
        """For one of several workers that share out the episodes."""
        share = copy.copy(self)
        share.config, share.episodes = replace(self.config, seed=seed), episodes
        return share

    def open(self, stream: SeedStream, viewer: Viewer | None = None) -> Envs:
        """For a `viewer`, the episodes follow one another in one environment."""
        seed, count = stream.seed(self.config.seed), 1 if viewer else self._num_envs
        return open_envs(
            self._source, self.config, count, seed=seed, viewer=viewer, **self._settings
        )


def evaluation_envs(
    job: Job, spec: EnvSpec, training: Envs | None, closing: ExitStack
) -> EvaluationEnvs:
    """Those of a run. Only a batched env that may exist just once is shared with `training`."""
    config, cautions = job.config, training.cautions if training else None
    has_own = job.eval_env is not None or bool(config.eval_env_option)
    if has_own:
        inherited = config.env_option if job.eval_env is None else {}
        config = replace(config, env_option=inherited | config.eval_env_option)
    source = job.env if job.eval_env is None else job.eval_env
    kept = job.keeper.env if job.keeper else None
    if not has_own and (kept is None or training is None):
        return EvaluationEnvs(spec, source, config, job.keeper, like=training, cautions=cautions)

    has_tensors = training and training.batching and training.batching.device
    if has_own or not (kept is job.env or has_tensors):
        second = closing.enter_context(Keeper(beside=job.keeper))
        try:
            own = EvaluationEnvs(spec, source, config, second, cautions=cautions)
            if bool(own.spec.agents) != bool(training and training.spec.agents):
                raise UsageError(
                    f"either both {own.name} and the run's env have several agents, or neither"
                )
            return own
        except UsageError as error:
            if has_own:
                raise UsageError(f"for evaluation: {error}") from error
            cause = str(error).splitlines()[-1]
            logger.warning("Evaluating on the training env, for want of a second one (%s).", cause)
    shared = EvaluationEnvs(spec, source, config, job.keeper, like=training, cautions=cautions)
    shared.is_shared = True
    return shared


class Evaluator:
    def __init__(self, policy: Policy, envs: EvaluationEnvs, *, deterministic: bool = True) -> None:
        if not deterministic and policy.head.noise is None:
            raise UsageError(
                "sampled actions need a policy that draws them, as ppo's and sac's do; "
                "leave out --sample or deterministic=False"
            )
        policy.allow_recording(envs.config.compile)
        rng = None if deterministic else SeedStream.ACTOR.rng(envs.config.seed)
        self._actor, self._envs = Actor(policy, rng), envs
        self._has_warned = False

    def __call__(self, stream: SeedStream, viewer: Viewer | None = None) -> Evaluation:
        with self._envs.open(stream, viewer) as envs:
            evaluation = self.play(envs, stream)
        is_cut = not self._envs.episode_limit and FALLBACK_EPISODE_LIMIT in evaluation.lengths
        if is_cut and not self._has_warned:
            self._has_warned = True
            remedy = "Give it one" if envs.batching else "--max-episode-steps sets one"
            logger.warning(
                f"An evaluation episode was cut at {FALLBACK_EPISODE_LIMIT:,} steps, since "
                f"{envs.name} has no known time limit. {remedy}."
            )
        return evaluation

    def play(self, envs: Envs, stream: SeedStream) -> Evaluation:
        return play(self._actor, envs, self._envs.episodes)


def demonstrate(
    policy: Policy,
    env: EnvSource,
    config: RunConfig,
    episodes: int,
    keeper: Keeper | None,
    *,
    sample: bool = False,
) -> list[Dataset]:
    """In environments like those of an evaluation, but on seeds that none uses."""
    config = replace(config, eval_episodes=episodes, history=policy.spec.history)
    rng = SeedStream.ACTOR.rng(config.seed) if sample else None
    policy.allow_recording(config.compile)
    with EvaluationEnvs(policy.spec, env, config, keeper).open(SeedStream.ENVS) as envs:
        if envs.spec.agents:
            raise UsageError(f"a dataset holds one agent's episodes, and {envs.name} has several")
        return roll_out(policy, envs, episodes, rng)


def require_same_spec(trained: EnvSpec, shown: EnvSpec, env: str) -> None:
    """The env may show more than the policy reads."""
    if shown.agents:
        with_index = INDEX_KEY in trained.fields
        shown = seat_spec(shown, history=trained.history, with_index=with_index, with_state=False)
    if trained.is_dict == shown.is_dict and trained.fields.keys() <= shown.fields.keys():
        shown = shown.with_only(trained.fields)
    trained, given = trained.with_stacks_as_vectors(), shown.with_stacks_as_vectors()
    for part in "history", "actions", "action_parts", "fields":
        if (ours := getattr(trained, part)) != (theirs := getattr(given, part)):
            raise UsageError(f"the policy is for the {part} {ours}, but {env} has {theirs}")
