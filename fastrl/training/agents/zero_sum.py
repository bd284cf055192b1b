"""Finds out by random play whether an env's agents are opponents, which PettingZoo does not say."""

import logging

import numpy as np

from fastrl.collect.agents.opponents import RandomPlayer
from fastrl.envs import Envs
from fastrl.envs.agents.joint import seat_spec
from fastrl.envs.agents.seats import Seats
from fastrl.spec import Array

MOST_STEPS = 2000
_ENOUGH_GAMES, _LEAST_GAMES = 20, 8
_TOLERANCE = 1e-5
_MOST_SHARED_VARIANCE = 0.1  # For agents that have nothing to do with each other, it is 1.

logger = logging.getLogger(__name__)


def is_zero_sum(envs: Envs) -> bool:
    """`envs` is one copy, whose episodes end within `MOST_STEPS`."""
    assert envs.spec.agents
    seats = Seats(envs, seat_spec(envs.spec, history=1, with_index=False, with_state=False))
    player = RandomPlayer(seats.spec, np.random.default_rng(0))
    seats.reset()
    returns, games, has_paid = seats.rewards.astype(np.float64), list[Array](), False
    while envs.steps < MOST_STEPS and sum(each.any() for each in games) < _ENOUGH_GAMES:
        rows = seats.due
        seats.require_choices(rows, obs := seats.observe(rows))
        seats.moves[rows] = player.in_env_units(player.act(rows, obs)[0])
        seats.step()
        returns += seats.rewards
        has_paid |= bool(returns.any())
        if envs.pop_episodes():
            games.append(returns.copy())
            returns[:] = 0
    if has_paid:  # Teammates may all lose what they have gained, as in Hanabi.
        return _are_opposed(np.reshape(games, (-1, seats.num_agents)))
    is_duel = seats.num_agents == 2 and envs.spec.agents.takes_turns
    logger.warning(
        "Random play earned no reward in %s, so it is a guess that its agents are %s.",
        envs.name,
        "opponents. If not, give --self-play off"
        if is_duel
        else "a team. If not, give --self-play on",
    )
    return is_duel


def _are_opposed(returns: Array) -> bool:
    """[games, agents]. A game may also pay 1 and 0, or take a little for each move."""
    sums = returns.sum(1)
    if (abs(sums) <= _TOLERANCE * abs(returns).sum(1)).all():
        return bool(returns.any())
    return (
        len(returns) >= _LEAST_GAMES and sums.var() < _MOST_SHARED_VARIANCE * returns.var(0).sum()
    )
