"""Gives a pool of several players the joint form of envs/agents/joint.py."""

from typing import Any

import numpy as np

from fastrl.envs.actions import converter_for
from fastrl.envs.agents.joint import DUE, MASKS_KEY, REWARDS_KEY, STATUS_KEY, WAITING, joint_spec
from fastrl.spec import MASK_KEY, Agents, Array, DiscreteActions, EnvSpec


class PlayerPool:
    """Stands in for a pool whose envs step together. Its arrays have a row for each env, in order.

    The pool itself has a row for each player in some arrays, and all in the order that the envs
    finished. Its board games take one action for each env, and the others one for each player.
    """

    def __init__(self, pool: Any, own: EnvSpec, positions: dict[str, int], blank: Array) -> None:
        """`own`, `positions` in the state and the `blank` action are those of one player."""
        self._pool, self.render, self._reset = pool, pool.render, pool._reset
        self._count = count = pool.config["max_num_players"]
        self._convert = converter_for(own.actions, blank)
        self._move_dtype = np.int64 if isinstance(own.actions, DiscreteActions) else np.float32
        arrays = pool.spec.state_array_spec
        at = {name: position for position, name in enumerate(arrays)}
        self._by_player = [at[name] for name, each in arrays.items() if -1 in each.shape]
        self._envs_at, self._owners_at = at["info:env_id"], at["info:players.env_id"]
        self._reward_at, self._mask_at = at["reward"], positions.get(MASK_KEY)
        self._mover_at = at.get("info:current_player")
        self._movers = np.zeros(pool.config["num_envs"], np.int64)
        self._players = np.arange(count)

        names = tuple(f"player_{number}" for number in range(count))
        agents = Agents(names=names, spec=own, takes_turns=self._mover_at is not None)
        self.joint_spec = joint_spec(agents, {})
        added = [STATUS_KEY, REWARDS_KEY, *[MASKS_KEY] * own.masked]
        self.positions = positions | {key: len(arrays) + index for index, key in enumerate(added)}

    def _send(self, arrays: list[Array]) -> None:
        envs, _, joint = arrays
        if self._mover_at is None:
            owners, moves = envs.repeat(self._count), joint.reshape(-1, joint.shape[-1])
        else:
            owners, moves = envs, joint[np.arange(len(envs)), self._movers[envs]]
        self._sent = [envs, owners, self._convert(moves.astype(self._move_dtype), owners)]
        self._pool._send(self._sent)  # Which does not copy them.

    def _recv(self) -> list[Array]:
        state = self._pool._recv()
        envs = state[self._envs_at]
        for position in self._by_player:
            state[position] = state[position].reshape(len(envs), -1, *state[position].shape[1:])
        if (envs[1:] < envs[:-1]).any():
            # An env takes its place among the envs and among the players one after the other.
            by_env, by_owner = envs.argsort(), state[self._owners_at][:, 0].argsort()
            orders = (by_owner if at in self._by_player else by_env for at in range(len(state)))
            state = [array[order] for array, order in zip(state, orders, strict=True)]
        rewards = state[self._reward_at]
        state[self._reward_at] = rewards.sum(1) / self._count
        status = np.full(rewards.shape, DUE, np.int8)
        if self._mover_at is not None:
            self._movers[state[self._envs_at]] = movers = state[self._mover_at]
            status[movers[:, None] != self._players] = WAITING
        state += status, rewards
        if self._mask_at is not None:  # There is only that of the player whose turn it is.
            state.append(state[self._mask_at][:, None].repeat(self._count, axis=1))
        return state
