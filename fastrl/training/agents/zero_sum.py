"""Finds out by random play whether an env's agents are opponents, which PettingZoo does not say."""

import logging

import numpy as np

from fastrl.collect.agents.opponents import RandomPlayer
from fastrl.envs import Envs
from fastrl.envs.agents.joint import seat_spec
from fastrl.envs.agents.seats import Seats

MOST_STEPS = 2000
_ENOUGH_GAMES = 10
_TOLERANCE = 1e-5

logger = logging.getLogger(__name__)


def is_zero_sum(envs: Envs) -> bool:
    """`envs` is one copy, whose episodes end within `MOST_STEPS`."""
    assert envs.spec.agents
    seats = Seats(envs, seat_spec(envs.spec, history=1, with_index=False, with_state=False))
    player = RandomPlayer(seats.spec, np.random.default_rng(0))
    seats.reset()
    returns, decided, has_paid = seats.rewards.astype(np.float64), 0, False
    while envs.steps < MOST_STEPS and decided < _ENOUGH_GAMES:
        rows = seats.due
        seats.require_choices(rows, obs := seats.observe(rows))
        seats.moves[rows] = player.in_env_units(player.act(rows, obs)[0])
        seats.step()
        returns += seats.rewards
        has_paid |= bool(returns.any())
        if envs.pop_episodes():
            if abs(returns.sum()) > _TOLERANCE * abs(returns).sum():
                return False
            decided += bool(returns.any())
            returns[:] = 0
    if has_paid:  # Teammates may all lose what they have gained, as in Hanabi.
        return decided > 0
    is_duel = seats.num_agents == 2 and envs.spec.agents.takes_turns
    logger.warning(
        "Random play earned no reward in %s, so it is a guess that its agents are %s.",
        envs.name,
        "opponents. If not, give --self-play off"
        if is_duel
        else "a team. If not, give --self-play on",
    )
    return is_duel
