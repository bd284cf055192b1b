"""Evaluates a policy on envs with several agents: as all of them, or against an opponent."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from fastrl.collect.actor import Actor
from fastrl.collect.agents.matches import Game, Match, play_games
from fastrl.collect.agents.opponents import OpponentPool, RandomPlayer, VaryingActor, copy_of
from fastrl.collect.agents.router import Player, Router
from fastrl.collect.evaluation import Evaluation
from fastrl.envs import Envs
from fastrl.envs.agents.joint import seat_spec
from fastrl.envs.agents.seats import Seats
from fastrl.nets.policy import Policy
from fastrl.training.evaluator import EvaluationEnvs, Evaluator
from fastrl.training.seed_streams import SeedStream


class TeamEvaluator(Evaluator):
    """The policy plays every agent, and an episode's return is their mean."""

    def play(self, envs: Envs, stream: SeedStream) -> Evaluation:
        return Evaluation.of([game.episode for game in self._games(envs, self._actor, None)])

    def _games(
        self, envs: Envs, actor: Actor, opponent: Player | None, count: int | None = None
    ) -> list[Game]:
        actor.pad_batches()
        history = actor.policy.spec.history
        seats = Seats(
            envs, seat_spec(envs.spec, history=history, with_index=True, with_state=False)
        )
        router = Router(seats, actor, opponent, envs.num_envs if opponent else 0)
        return play_games(router, count or self._envs.episodes)


class MatchEvaluator(TeamEvaluator):
    """The policy takes each seat in turn, against `rival`, or else against a random player.

    It then plays as many games again against the snapshots of a `pool`.
    """

    def __init__(
        self,
        policy: Policy,
        envs: EvaluationEnvs,
        *,
        deterministic: bool = True,
        rival: Policy | None = None,
        pool: OpponentPool | None = None,
    ) -> None:
        super().__init__(policy, envs, deterministic=deterministic)
        self._policy, self._pool, self._rng = policy, pool, np.random.default_rng(0)
        self._varying = VaryingActor(policy, self._rng)
        self._pair: tuple[Actor, Player] = self._actor, RandomPlayer(policy.spec, self._rng)
        if rival is not None:
            rival.allow_recording(envs.config.compile)
            self._pair = self._varying, VaryingActor(rival, self._rng)

    def play(self, envs: Envs, stream: SeedStream) -> Evaluation:
        # So that an evaluation does not depend on how many this process has made before.
        self._rng.bit_generator.state = stream.rng(self._envs.config.seed).bit_generator.state
        match = Match.of_games(self._games(envs, *self._pair))
        if not self._pool:
            return match
        assert envs.spec.agents
        seats, games = len(envs.spec.agents.names), []
        each = math.ceil(self._envs.episodes / len(self._pool) / seats) * seats
        for index in range(len(self._pool)):
            self._pool.load(index, self._snapshot.policy)
            games += self._games(envs, self._varying, self._snapshot, each)
        return replace(match, against_snapshots=Match.of_games(games).metrics())

    @cached_property
    def _snapshot(self) -> Actor:
        return VaryingActor(copy_of(self._policy), self._rng)
