"""The site for envs with several agents. To the learner, each agent that it plays is an env."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastrl.algorithms.common.learner import Learner
from fastrl.buffers import RolloutBuffer
from fastrl.buffers.memory import require_memory
from fastrl.collect.actor import Actor, empty_rollout
from fastrl.collect.agents.collectors import AgentRolloutCollector, AgentTransitionCollector
from fastrl.collect.agents.opponents import OpponentPool
from fastrl.collect.agents.router import Router, count_columns
from fastrl.collect.collector import Observe, RolloutSource, TransitionSource
from fastrl.collect.memory import memory_extras
from fastrl.config.agents import AgentSettings
from fastrl.config.base import MAX_ENVS, RunConfig
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.cuda.placement import Placement
from fastrl.envs.agents.joint import INDEX_KEY, is_state, seat_spec
from fastrl.envs.agents.seats import Seats
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.spec import EnvSpec
from fastrl.training.agents.evaluator import MatchEvaluator, TeamEvaluator
from fastrl.training.evaluator import Evaluate, EvaluationEnvs
from fastrl.training.normalizers import Normalizers
from fastrl.training.site import Site


class AgentSite(Site):
    def __init__(self, site: Site) -> None:
        """It takes over the envs that `site` has opened."""
        super().__init__(site.job, site.closing)
        self.envs, config = site.envs, site.job.config
        assert self.envs.spec.agents
        self.agents_per_env = len(self.envs.spec.agents.names)
        self._settings = settings = AgentSettings.of(config)
        self._has_pool = settings.self_play == "on" and settings.opponents > 0
        self._contested = round(settings.opponent_share * config.num_envs) if self._has_pool else 0
        self._pool: OpponentPool | None = None
        self._spec = seat_spec(
            self.envs.spec,
            history=config.history,
            with_index=settings.agent_index,
            with_state=config.has_central_critic,
        )

    @property
    def spec(self) -> EnvSpec:
        return self._spec

    def for_learner(self, config: RunConfig) -> Any:
        """With a column as each of its envs, and the state kept from its actor."""
        columns = count_columns(config.num_envs, self.agents_per_env, self._contested)
        if columns > MAX_ENVS:
            raise UsageError(
                f"num_envs {config.num_envs:,} of {self.envs.name} have {columns:,} agents to "
                f"learn from, and the limit is {MAX_ENVS:,}; lower num_envs"
            )
        own = self.spec.with_only([key for key in self.spec.fields if not is_state(key)])
        keys = own.keys_named(config.network_setting("actor_keys"), "actor_keys")
        keys = tuple(key for key in own.fields if key in (*keys, INDEX_KEY))
        chosen: dict[str, Any] = {} if keys == tuple(self.spec.fields) else {"actor_keys": keys}
        return replace(config, num_envs=columns, **chosen)

    def empty_rollout(
        self, config: RolloutConfig, spec: EnvSpec, place: Placement
    ) -> RolloutBuffer:
        if config.has_central_critic:
            what = "a rollout with the state for each agent, which --no-central-critic leaves out,"
            require_memory(config.horizon * config.num_envs * spec.nbytes, what)
        extras = Actor.extras | memory_extras(config.sequencing)
        return empty_rollout(spec, config.horizon, config.num_envs, extras)

    def rollouts(
        self, config: RolloutConfig, learner: Learner, normalizers: Normalizers
    ) -> RolloutSource:
        weights, refresh = self._weights_for_acting(learner)
        router = self._router_for(Actor(weights.policy, self.rng, weights.critics))
        extras = Actor.extras | memory_extras(config.sequencing)
        return AgentRolloutCollector(router, self._pool, extras, refresh)

    def _sync_transitions(
        self,
        actor: Actor,
        config: OffPolicyConfig,
        observe: Observe | None,
        refresh: Callable[[], None] | None,
    ) -> TransitionSource:
        router = self._router_for(actor)
        return AgentTransitionCollector(router, self._pool, config, observe, refresh)

    def evaluator(self, policy: Policy, envs: EvaluationEnvs) -> Evaluate:
        if self._settings.self_play == "on":
            return MatchEvaluator(policy, envs, pool=self._pool)
        return TeamEvaluator(policy, envs)

    def _router_for(self, actor: Actor) -> Router:
        seats = Seats(self.envs, self.spec)
        if not self._has_pool:
            return Router(seats, actor)
        self._pool = OpponentPool(actor.policy, self._settings, self.job.config.steps, self.rng)
        if self._contested:
            self._pool.actor.prepare(self.spec, self._contested * self.agents_per_env)
        return Router(seats, actor, self._pool.actor, self._contested)
