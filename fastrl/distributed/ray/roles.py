"""What workers do: each runs the usual actor and collector over environments of its own."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastrl.collect.actor import empty_rollout
from fastrl.collect.evaluation import Evaluation
from fastrl.collect.exploration import ExploringActor
from fastrl.collect.memory import memory_extras
from fastrl.collect.synchronous import RolloutCollector, TransitionCollector
from fastrl.collect.weights import Weights, tensors_of
from fastrl.distributed.ray.launcher import WorkerContext
from fastrl.distributed.reports import Report, report_of
from fastrl.envs import Step
from fastrl.envs.gym.reader import portable_info
from fastrl.nets.normalizer import discounted_sums
from fastrl.spec import Array, Observations
from fastrl.training.evaluator import EvaluationEnvs, Evaluator, evaluation_envs
from fastrl.training.seed_streams import SeedStream
from fastrl.training.site import Site


class _Sampler:
    def __init__(self, context: WorkerContext, closing: ExitStack) -> None:
        self._context, self._site = context, Site(context.job, closing)
        self.envs = self._site.envs
        self._weights = Weights(tensors_of(context.policy, context.critics))

    def _report(self, steps_before: int) -> Report:
        return report_of(self.envs, self.envs.steps - steps_before, self._context.share.start)


class RolloutPart(NamedTuple):
    arrays: list[Array]  # Those of its rollout.
    last_obs: Observations
    open_sums: Array  # The discounted rewards of each env's episode before this rollout.
    report: Report


class RolloutSampler(_Sampler):
    def __init__(self, context: WorkerContext, closing: ExitStack) -> None:
        super().__init__(context, closing)
        envs, config = self.envs, context.config
        actor = self._site.actor_type(context.policy, self._site.rng, context.critics)
        self._rollout = empty_rollout(
            envs.spec,
            config.horizon,
            envs.num_envs,
            actor.extras | memory_extras(config.sequencing),
            with_final_obs=envs.resets_at_once,
        )
        self._collector = RolloutCollector(envs, actor)
        self._open_sums = np.zeros(envs.num_envs, np.float32)

    def __call__(self, weights: Array) -> RolloutPart:
        self._weights.load(weights)
        rollout, config, steps = self._rollout, self._context.config, self.envs.steps
        last_obs, open_sums = self._collector.collect(rollout), self._open_sums
        if getattr(config, "normalize_reward", False):
            ended = rollout["terminated"] | rollout["truncated"]
            _, self._open_sums = discounted_sums(rollout["reward"], ended, open_sums, config.gamma)
        return RolloutPart(rollout.arrays(), last_obs, open_sums, self._report(steps))


class TransitionPart(NamedTuple):
    """Rows in the order of time, then of envs."""

    obs: Observations
    action: Array
    # What row i led to is in row i + offset of `obs`, and of `action` if that is learned from.
    # Where each step starts from the one before, no observation need travel twice.
    offset: int
    fields: dict[str, Any]  # As `ReplayBuffer.add` takes them.
    is_first: bool  # Of this process, so any episodes of its envs before it were cut off.
    report: Report


class TransitionSampler(_Sampler):
    """Stands in for the replay buffer that its collector adds to."""

    def __init__(self, context: WorkerContext, closing: ExitStack) -> None:
        super().__init__(context, closing)
        self._collector: TransitionCollector | None = None
        self._added: list[dict[str, Any]] = []

    def add(self, **step: Any) -> None:
        self._added.append(step)

    def __call__(self, weights: Array, run_steps: int, earlier_episodes: int) -> TransitionPart:
        """Exploration follows `run_steps`. `earlier_episodes` are all that the learner knows of."""
        context, envs, limit = self._context, self.envs, self._context.config.worker_episodes
        self._weights.load(weights)
        envs.steps = run_steps
        is_first = self._collector is None
        if self._collector is None:  # It chooses an action at once, and so needs the weights.
            config, share, rng = context.config, context.share, self._site.rng
            actor = ExploringActor(
                context.policy, rng, config, lambda: envs.steps, share, context.critics
            )
            self._collector = TransitionCollector(envs, actor, config)
            envs.episodes = earlier_episodes
        self._collector.env_steps = run_steps
        for _ in range(context.config.sync_every):
            self._collector.collect(self)
            if limit and envs.episodes >= limit:
                break
        return self._pop_part(is_first, self._report(run_steps))

    def _pop_part(self, is_first: bool, report: Report) -> TransitionPart:
        steps, self._added = self._added, []
        last = steps if self.envs.resets_at_once else steps[-1:]
        chain = [step["obs"] for step in steps] + [step["next_obs"] for step in last]
        actions = [step["action"] for step in steps]
        actions += [step["next_extras"]["action"] for step in last if step["next_extras"]]
        fields: dict[str, Any] = {
            name: np.concatenate([step[name] for step in steps]) for name in Step._fields[1:]
        }
        if names := steps[0]["extras"]:
            fields["extras"] = {n: np.concatenate([s["extras"][n] for s in steps]) for n in names}
        return TransitionPart(
            obs={key: np.concatenate([each[key] for each in chain]) for key in chain[0]},
            action=np.concatenate(actions),
            offset=len(last) * self.envs.num_envs,
            fields=fields,
            is_first=is_first,
            report=report,
        )


class EvaluationSampler:
    """The seed comes with the task, so it does not matter which worker plays it."""

    def __init__(self, context: WorkerContext, closing: ExitStack) -> None:
        self._context, self._closing = context, closing
        self._envs: EvaluationEnvs | None = None
        self._weights = Weights(tensors_of(context.policy))

    def __call__(self, weights: Array, stream: SeedStream, seed: int, episodes: int) -> Evaluation:
        self._weights.load(weights)
        policy, job = self._context.policy, self._context.job
        if self._envs is None:
            self._envs = evaluation_envs(job, policy.spec, None, self._closing)
        evaluation = Evaluator(policy, self._envs.for_share(seed, episodes))(stream)
        return replace(evaluation, infos=list(map(portable_info, evaluation.infos)))
