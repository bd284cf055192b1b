"""Steps EnvPool environments through the two private calls under its public `step`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from fastrl.envs.goals import envpool_goal_reward
from fastrl.envs.pool_setup import family_of, open_pool, own_episode_limit, pool_settings
from fastrl.envs.simulator import MASK_INFO_KEYS, SUCCESS_KEYS, GoalReward, Outcome
from fastrl.envs.spaces import describe, describe_field, with_mask
from fastrl.errors import unknown_name
from fastrl.spec import MASK_KEY, SOLE_KEY, Array, DiscreteActions, Observations


class PoolSimulator:
    """A synchronous pool. Its state is a list of new arrays, read here by position."""

    def __init__(
        self,
        env_id: str,
        *,
        seeds: Sequence[int],
        threads: int,
        options: Mapping[str, Any],
        max_episode_steps: int | None,
        history: int,
        info_keys: Sequence[str],
        evaluation: bool,
    ) -> None:
        self._env_id = env_id
        self._seeds = list(seeds)
        self._threads = threads
        self._settings = pool_settings(env_id, options, max_episode_steps, history, evaluation)
        self._pool = open_pool(env_id, self._settings, self._seeds, threads)
        self._ids = np.arange(len(seeds), dtype=np.int32)
        self._has_started = False

        pool_spec = self._pool.spec
        self._config = self._pool.config
        self._spec_class = type(pool_spec).__name__
        self._is_atari = family_of(env_id) == "atari"
        self.episode_limit = max_episode_steps or own_episode_limit(env_id, self._config)
        self._imposed_limit = max_episode_steps
        self._cut_short = self._ids[:0]

        action = list(pool_spec.action_array_spec.values())[-1]
        self._action_dtype = np.dtype(action.dtype)
        self._action_shape = (len(seeds), *(n for n in action.shape if n != -1))

        names = [name.replace(":", ".") for name in pool_spec._state_keys]
        self._at = {name: position for position, name in enumerate(names)}
        self._describe(pool_spec)
        self._success_at = self._find(f"info.{key}" for key in SUCCESS_KEYS)
        for key in info_keys:
            if f"info.{key}" not in self._at:
                raise unknown_name("info key", key, self.info_names())
        self._info_at = {key: self._at[f"info.{key}"] for key in info_keys}

    def reset(self) -> Observations:
        if self._has_started and self._is_atari and self._config["episodic_life"]:
            # This pool's reset would only go on to the next life, and so split a game's score.
            self._seeds = [int(np.random.default_rng(s).integers(2**31)) for s in self._seeds]
            self._pool = open_pool(self._env_id, self._settings, self._seeds, self._threads)
        self._has_started = True
        self._cut_short = self._ids[:0]
        self._pool._reset(self._ids)
        return self._observations(self._pool._recv())

    def step(self, actions: Array) -> Outcome:
        # `_send` neither checks nor copies, so `actions` has to outlive `_recv`.
        actions = actions.astype(self._action_dtype, copy=False).reshape(self._action_shape)
        self._pool._send([self._ids, self._ids, actions])
        state = self._pool._recv()
        if self._imposed_limit:
            self._impose_limit(state, self._imposed_limit)
        at = self._at
        truncated = state[at["trunc"]]
        return Outcome(
            self._observations(state),
            state[at["reward"]],
            state[at["done"]] > truncated,  # Done and not truncated, in one operation.
            truncated,
            None if self._success_at is None else state[self._success_at],
            {key: state[i] for key, i in self._info_at.items()} if self._info_at else {},
            state[at["info.reward"]] if self._is_atari else None,
            state[at["info.terminated"]].astype(bool) if self._is_atari else None,
        )

    def info_names(self) -> list[str]:
        names = (name.removeprefix("info.") for name in self._at if name.startswith("info."))
        return [name for name in names if not name.endswith("env_id")]

    def goal_reward(self) -> GoalReward | None:
        return envpool_goal_reward(self._spec_class, self._config)

    def close(self) -> None:
        self._pool = None  # Its own `close` frees nothing; dropping it stops the threads.

    def _impose_limit(self, state: list[Array], limit: int) -> None:
        """Jumanji, Highway, PGX and others accept `max_episode_steps` and then run past it."""
        if self._cut_short.size:
            self._pool._reset(self._cut_short)
            for array, first in zip(state, self._pool._recv(), strict=True):
                array[self._cut_short] = first
        done = state[self._at["done"]]
        is_overdue = (state[self._at["elapsed_step"]] >= limit) > done
        self._cut_short = self._ids[is_overdue]
        if self._cut_short.size:
            done[is_overdue] = state[self._at["trunc"]][is_overdue] = True

    def _describe(self, pool_spec: Any) -> None:
        """Sets `spec`, and where in the state each array of an observation is."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # Of bounds that go unused.
            spec = describe(pool_spec.observation_space, pool_spec.action_space)
        if self._is_atari:
            size = (self._config["img_height"], self._config["img_width"])
            frame = Box(0, 255, size if self._config["gray_scale"] else (3, *size), np.uint8)
            fields = {SOLE_KEY: describe_field(SOLE_KEY, frame)}
            spec = replace(spec, fields=fields, history=self._config["stack_num"])

        if spec.is_dict:
            positions = {key: self._at[f"obs.{key}"] for key in spec.fields}
        else:
            positions = {SOLE_KEY: next(i for n, i in self._at.items() if n.startswith("obs"))}
        mask_at = self._find([f"obs.{MASK_KEY}", *(f"info.{key}" for key in MASK_INFO_KEYS)])
        if mask_at is not None and isinstance(spec.actions, DiscreteActions):
            mask_shape = list(pool_spec.state_array_spec.values())[mask_at].shape
            spec = with_mask(spec, abs(int(np.prod(mask_shape))))
            positions[MASK_KEY] = mask_at

        self.spec = spec
        self._layout = [
            (key, positions[key], blank.dtype, blank.shape)
            for key, blank in spec.zeros(len(self._ids)).items()
        ]

    def _find(self, names: Iterable[str]) -> int | None:
        return next((self._at[name] for name in names if name in self._at), None)

    def _observations(self, state: list[Array]) -> Observations:
        return {
            key: state[position].astype(dtype, copy=False).reshape(shape)
            for key, position, dtype, shape in self._layout
        }
