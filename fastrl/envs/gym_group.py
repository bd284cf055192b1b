"""Steps Gymnasium environments one after another, in this process."""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from fastrl.envs.factories import Factory, GymEnv, cannot_start
from fastrl.envs.goals import OwnGoalReward
from fastrl.envs.gym_reader import ObservationReader, flat_info, info_number
from fastrl.envs.simulator import SUCCESS_KEYS, GoalReward, Info, Outcome
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import GOAL_KEYS, Array, Observations
from fastrl.user_code import user_traceback


class GymGroup:
    """Like `SyncVectorEnv`, but gathers masks and only the chosen `info`, and says who failed.

    `first_env` is the number that messages give to the first environment. Steps that are sent
    are taken in `recv`.
    """

    cores = 1

    def __init__(
        self,
        factory: Factory,
        *,
        name: str,
        seeds: Sequence[int],
        info_keys: Sequence[str],
        first_env: int = 0,
    ) -> None:
        self._name = name
        self._first_env = first_env
        self._info_keys = info_keys
        self._info_names: dict[str, Any] = {}
        self._keeps_info = False
        self._envs: list[GymEnv] = []
        self._readers: list[ObservationReader] = []
        self._has_ended = [False] * len(seeds)
        self._sent: list[tuple[Array, Array | None]] = []
        self._closing = contextlib.ExitStack()
        try:
            self._first_obs: Observations | None = self._start(factory, seeds)
        except Exception as error:
            self.close()
            if isinstance(error, TrainingError):
                raise UsageError(f"cannot start {name}: {error}") from error
            raise cannot_start(f"cannot start {name}", error) from error
        self.blank_action = np.zeros(self.spec.actions.shape, self.spec.actions.dtype)
        self.episode_limit = _episode_limit(self._envs[0])

    def reset(self) -> Observations:
        self._sent.clear()
        obs, self._first_obs = self._first_obs, None
        if obs is None:
            self._has_ended = [True] * len(self._envs)
            obs = self.step(np.zeros(len(self._envs)), None).obs
        return obs

    def send(self, actions: Array, envs: Array | None) -> None:
        self._sent.append((actions, envs))

    def recv(self) -> Outcome:
        sent, self._sent = self._sent, []
        if len(sent) == 1:
            return self.step(*sent[0])
        return self.step(*map(np.concatenate, zip(*sent, strict=True)))

    def step(self, actions: Array, envs: Array | None) -> Outcome:
        count = len(actions)
        obs = {key: np.empty((count, *shape), dtype) for key, shape, dtype in self._layout}
        rewards = np.zeros(count, np.float32)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        infos = {key: np.full(count, math.nan) for key in self._info_keys}
        success = None
        whole: list[Info] | None = [] if self._keeps_info else None
        has_ended, readers = self._has_ended, self._readers
        number = 0
        try:
            for row, number in enumerate(range(count) if envs is None else envs.tolist()):
                env = self._envs[number]
                if has_ended[number]:
                    value, info = env.reset()
                    has_ended[number] = False
                else:
                    value, reward, is_terminal, is_cut, info = env.step(actions[row])
                    rewards[row] = reward if type(reward) is float else np.asarray(reward).item()
                    if is_terminal or is_cut:
                        has_ended[number] = True
                        terminated[row], truncated[row] = bool(is_terminal), bool(is_cut)
                        success = np.full(count, math.nan) if success is None else success
                        success[row] = _success(info)
                    if infos:
                        self._write_info(infos, row, info)
                readers[number].write(obs, row, value, info, has_ended[number])
                if whole is not None:  # The environment may go on to change its own dict.
                    whole.append({key: copy.copy(entry) for key, entry in flat_info(info)})
        except UsageError:
            raise
        except Exception as error:
            why = f" {error}" if isinstance(error, TrainingError) else f"\n{user_traceback(error)}"
            env_number = self._first_env + number
            raise TrainingError(f"env {env_number} of {self._name} failed:{why}") from error
        return Outcome(envs, obs, rewards, terminated, truncated, success, infos, whole_info=whole)

    def keep_info(self) -> None:
        self._keeps_info = True

    def info_names(self) -> list[str]:
        return list(self._info_names)

    def goal_reward(self) -> GoalReward | None:
        env, fields = self._envs[0], self.spec.fields
        if set(GOAL_KEYS) <= fields.keys() and env.has_wrapper_attr("compute_reward"):
            compute_reward = env.get_wrapper_attr("compute_reward")
            return OwnGoalReward(compute_reward, fields[GOAL_KEYS[0]].shape)
        return None

    def render(self) -> Any:
        return self._envs[0].render()

    def frame_rate(self) -> Any:
        return self._envs[0].metadata.get("render_fps")

    def close(self) -> None:
        self._closing.close()

    def _start(self, factory: Factory, seeds: Sequence[int]) -> Observations:
        """Makes and resets the environments: only a first observation shows if there is a mask."""
        simulations = set()
        for row, seed in enumerate(seeds):
            env = factory()
            if id(env.unwrapped) in simulations:
                raise UsageError("the factory must return a new environment on every call")
            simulations.add(id(env.unwrapped))
            self._envs.append(env)
            self._closing.callback(env.close)

            first = env.reset(seed=seed)
            if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
                raise TrainingError("its reset() must return (observation, info)")
            reader = ObservationReader(env, *first)
            self._readers.append(reader)
            if row == 0:
                self.spec = reader.spec
                obs = self.spec.zeros(len(seeds))
                self._layout = [(key, rows.shape[1:], rows.dtype) for key, rows in obs.items()]
            elif reader.spec != self.spec:
                raise UsageError("the factory must give every environment the same spaces")
            reader.write(obs, row, *first, ended=False)
        return obs

    def _write_info(self, out: dict[str, Array], row: int, info: Mapping[str, Any]) -> None:
        for key, value in flat_info(info):
            self._info_names[key] = None
            if key in out:
                out[key][row] = info_number(key, value)


def _success(info: Mapping[str, Any]) -> float:
    for key in SUCCESS_KEYS:
        if info.get(key) is not None:
            return bool(np.all(info[key]))
    return math.nan


def _episode_limit(env: GymEnv) -> int | None:
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)
