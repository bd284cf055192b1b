"""Steps EnvPool environments through the two private calls under its public `step`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from fastrl.envs.envpool.players import PlayerPool
from fastrl.envs.envpool.settings import (
    CHEAP_FAMILIES,
    family_of,
    has_players,
    open_pool,
    own_episode_limit,
    pool_settings,
    useful_threads,
)
from fastrl.envs.envpool.threads import NearbyThreads
from fastrl.envs.goals import envpool_goal_reward
from fastrl.envs.simulator import MASK_INFO_KEYS, SUCCESS_KEYS, GoalReward, Info, Outcome, Simulator
from fastrl.envs.spaces import describe, describe_field, with_mask
from fastrl.errors import UsageError, unknown_name
from fastrl.spec import MASK_KEY, SOLE_KEY, Array, DiscreteActions, Observations


class PoolSimulator(Simulator):
    """A pool, whose state is a list of new arrays, read here by position."""

    added_settings: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self,
        env_id: str,
        *,
        seeds: Sequence[int],
        batch_size: int,
        threads: int,
        options: Mapping[str, Any],
        max_episode_steps: int | None,
        history: int,
        info_keys: Sequence[str],
        evaluation: bool,
    ) -> None:
        self._env_id = env_id
        self._seeds = list(seeds)
        self._batch_size = batch_size
        self._steps_apart = batch_size < len(seeds)
        self.cores = useful_threads(env_id, len(seeds), threads)
        self._settings = pool_settings(env_id, options, max_episode_steps, history, evaluation)
        self._settings |= self.added_settings
        is_cheap = family_of(env_id) in CHEAP_FAMILIES and not self._steps_apart
        self._threads = NearbyThreads(lasts=not evaluation) if is_cheap else None
        self._pool = self._open_pool()
        self._ids = np.arange(len(seeds), dtype=np.int32)
        self._has_started = False
        self._in_flight = 0
        # A pool of several players gives only whole batches, as one whose envs step apart does.
        self._mixes_resets = self._steps_apart or has_players(env_id)
        # `_send` neither checks nor copies, so what each env was sent has to outlive its step.
        self._sent = np.empty(len(seeds) if self._mixes_resets else 1, object)

        pool_spec = self._pool.spec
        self._config = self._pool.config
        self._spec_class = type(pool_spec).__name__
        self._is_atari = family_of(env_id) == "atari"
        self._has_lives = self._is_atari and self._config["episodic_life"]
        self._joins_lives = self._has_lives and evaluation
        self.episode_limit = max_episode_steps or own_episode_limit(env_id, self._config)
        self._imposed_limit = max_episode_steps
        self._is_cut_short = np.zeros(len(seeds), bool)

        action = list(pool_spec.action_array_spec.values())[-1]
        self.blank_action = np.zeros([n for n in action.shape if n != -1], action.dtype)

        names = [name.replace(":", ".") for name in pool_spec._state_keys]
        self._at = {name: position for position, name in enumerate(names)}
        self._reward_at, self._done_at = self._at["reward"], self._at["done"]
        self._truncated_at, self._envs_at = self._at["trunc"], self._at["info.env_id"]
        self._describe(pool_spec)
        self._success_at = self._find(f"info.{key}" for key in SUCCESS_KEYS)
        for key in info_keys:
            if f"info.{key}" not in self._at:
                raise unknown_name("info key", key, self.info_names())
        self._info_at = {key: self._at[f"info.{key}"] for key in info_keys}
        self._whole_info_at: dict[str, int] | None = None
        self._final_info_at: dict[str, int] = {}

    def reset(self) -> Observations:
        # Steps in flight cannot be taken back. With episodic life, a reset would only go on to
        # the next life, and so split a game's score.
        if self._in_flight or (self._has_started and self._has_lives):
            self._seeds = [int(np.random.default_rng(s).integers(2**31)) for s in self._seeds]
            pool = self._open_pool()
            self._pool = self._joined(pool) if self.spec.agents else pool
        self._has_started = True
        self._is_cut_short[:] = False
        obs = self.spec.zeros(len(self._ids))
        self._in_flight = size = self._batch_size
        for start in range(0, len(self._ids), size):
            # Only whole batches arrive, so the last may have to reset some envs a second time.
            self._pool._reset(self._ids[: start + size][-size:])
            state = self._pool._recv()
            for key, rows in self._observations(state).items():
                obs[key][state[self._envs_at]] = rows
        self._in_flight = 0
        return obs

    def send(self, actions: Array, envs: Array | None) -> None:
        self._in_flight += len(actions)
        if self._threads:
            self._threads.follow()
        if envs is None and self._imposed_limit and self.spec.agents:
            envs = self._ids
        if envs is None:
            self._sent[0] = actions
            self._pool._send([self._ids, self._ids, actions])
            return
        ids = envs.astype(np.int32)
        if self._imposed_limit and (is_cut_short := self._is_cut_short[envs]).any():
            self._pool._reset(ids[is_cut_short])
            ids, actions = ids[~is_cut_short], actions[~is_cut_short]
        if ids.size:
            self._sent[envs] = {"ids": ids, "actions": actions}  # NumPy would unpack a tuple.
            self._pool._send([ids, ids, actions])

    def recv(self) -> Outcome:
        if self._threads:
            self._threads.let_run()
        state = self._pool._recv()
        if self._imposed_limit:
            self._impose_limit(state, self._imposed_limit)
        if self._joins_lives:
            self._begin_next_lives(state)
        self._in_flight -= self._batch_size
        truncated = state[self._truncated_at]
        return Outcome(
            state[self._envs_at].astype(np.int64) if self._steps_apart else None,
            self._observations(state),
            state[self._reward_at],
            state[self._done_at] > truncated,  # Done and not truncated, in one operation.
            truncated,
            None if self._success_at is None else state[self._success_at],
            {key: state[i] for key, i in self._info_at.items()} if self._info_at else {},
            state[self._at["info.reward"]] if self._is_atari else None,
            state[self._at["info.terminated"]].astype(bool) if self._is_atari else None,
            self._whole_info_at and {key: state[i] for key, i in self._whole_info_at.items()},
            self._final_info(state) if self._final_info_at else None,
        )

    def keep_final_info(self) -> None:
        self._final_info_at = {name: self._at[f"info.{name}"] for name in self.info_names()}

    def keep_info(self) -> None:
        self._whole_info_at = {name: self._at[f"info.{name}"] for name in self.info_names()}

    def info_names(self) -> list[str]:
        names = (name.removeprefix("info.") for name in self._at if name.startswith("info."))
        return [name for name in names if not name.endswith(("env_id", "players.id"))]

    def goal_reward(self) -> GoalReward | None:
        return envpool_goal_reward(self._spec_class, self._config)

    def close(self) -> None:
        self._pool = None  # Its own `close` frees nothing; dropping it stops the threads.

    def _open_pool(self) -> Any:
        with self._threads.adopting(self.cores) if self._threads else nullcontext():
            return open_pool(
                self._env_id, self._settings, self._seeds, self._batch_size, self.cores
            )

    def _final_info(self, state: list[Array]) -> dict[int, Info]:
        return {
            row: {key: state[at][row].copy() for key, at in self._final_info_at.items()}
            for row in state[self._done_at].nonzero()[0].tolist()
        }

    def _impose_limit(self, state: list[Array], limit: int) -> None:
        """Jumanji, Highway, PGX and others accept `max_episode_steps` and then run past it."""
        if not self._mixes_resets and (cut_short := self._ids[self._is_cut_short]).size:
            # A synchronous pool cannot step some envs and reset others in one batch.
            self._pool._reset(cut_short)
            for array, first in zip(state, self._pool._recv(), strict=True):
                array[cut_short] = first
        done = state[self._done_at]
        is_overdue = (state[self._at["elapsed_step"]] >= limit) > done
        self._is_cut_short[state[self._envs_at]] = is_overdue
        done[is_overdue] = state[self._truncated_at][is_overdue] = True

    def _begin_next_lives(self, state: list[Array]) -> None:
        """Makes a whole Atari game one episode, whose lives each begin as they do in training."""
        done = state[self._done_at]
        is_over = state[self._truncated_at] | state[self._at["info.terminated"]].astype(bool)
        (lost,) = np.nonzero(done > is_over)
        done[lost] = False
        # Envs that step apart cannot be waited for, and spend their next step on this reset.
        if lost.size and not self._steps_apart:
            ids, ignored = self._ids[lost], np.zeros(lost.size, self.blank_action.dtype)
            self._pool._send([ids, ids, ignored])  # `_reset` would begin a new game.
            frames = self._at["obs"]
            state[frames][lost] = self._pool._recv()[frames]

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

        if spec.is_dict and any(f"obs.{key}" not in self._at for key in spec.fields):
            raise UsageError(
                f"{self._env_id} packs its observation's keys into one array, "
                "which fastrl cannot read"
            )
        if spec.is_dict:
            positions = {key: self._at[f"obs.{key}"] for key in spec.fields}
        else:
            positions = {SOLE_KEY: next(i for n, i in self._at.items() if n.startswith("obs"))}
        mask_at = self._find([f"obs.{MASK_KEY}", *(f"info.{key}" for key in MASK_INFO_KEYS)])
        if mask_at is not None and isinstance(spec.actions, DiscreteActions):
            mask_shape = list(pool_spec.state_array_spec.values())[mask_at].shape
            spec = with_mask(spec, abs(int(np.prod(mask_shape))))
            positions[MASK_KEY] = mask_at

        if has_players(self._env_id):
            self._joined = partial(
                PlayerPool, own=spec, positions=positions, blank=self.blank_action
            )
            self._pool = self._joined(self._pool)
            spec, positions = self._pool.joint_spec, self._pool.positions
            self.blank_action = np.zeros(spec.actions.shape, spec.actions.dtype)

        self.spec = spec
        self._layout = [
            (key, positions[key], blank.dtype, blank.shape) for key, blank in spec.zeros().items()
        ]

    def _find(self, names: Iterable[str]) -> int | None:
        return next((self._at[name] for name in names if name in self._at), None)

    def _observations(self, state: list[Array]) -> Observations:
        obs = {}
        for key, position, dtype, shape in self._layout:
            rows = state[position]
            # Asking is quicker than a cast and a reshape that change nothing.
            fits = rows.dtype is dtype and rows.shape[1:] == shape
            obs[key] = rows if fits else rows.astype(dtype, copy=False).reshape(-1, *shape)
        return obs
