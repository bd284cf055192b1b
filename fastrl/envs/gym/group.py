"""Steps Gymnasium environments one after another, in this process."""

import contextlib
import copy
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TimeLimit

from fastrl.envs.agents.pettingzoo import JointEnv
from fastrl.envs.agents.reader import JointReader
from fastrl.envs.batched.conventions import call_on
from fastrl.envs.families import family_of_env
from fastrl.envs.goals import OwnGoalReward
from fastrl.envs.gym.checks import (
    doubts_about,
    fault_in_reset,
    fault_in_step,
    layers_of,
    old_api_hint,
)
from fastrl.envs.gym.factories import Factory, GymEnv, cannot_start
from fastrl.envs.gym.own_streams import OwnStreams, mentions_random
from fastrl.envs.gym.reader import ObservationReader, flat_info, info_number, kept_info
from fastrl.envs.simulator import (
    SUCCESS_KEYS,
    BatchedEnvError,
    Cautions,
    GoalReward,
    Info,
    Outcome,
    Simulator,
    own_copy,
)
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import GOAL_KEYS, SOLE_KEY, Array, Observations
from fastrl.user_code import user_traceback

# The checks that are too slow for every step are made on the first few, and then on one
# environment now and then. The period is a prime, so as not to fall in with episodes' lengths.
_AUDITED_FIRST_STEPS = 8
_AUDIT_PERIOD = 251
# Looking these up in NumPy shows in the time of a small step.
_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)
_ARRAY, _SCALARS = np.ndarray, (np.generic, int)
_SOUND_RESULT: Any = None, 0.0, False, False, {}

# The open group that each unwrapped environment belongs to, by its `id`.
_owners: "weakref.WeakValueDictionary[int, GymGroup]" = weakref.WeakValueDictionary()


class GymGroup(Simulator):
    """Like `SyncVectorEnv`, but gathers masks and only the chosen `info`, and says who failed.

    `first_env` is the number that messages give to the first environment. Steps that are sent
    are taken in `recv`. Without `is_random`, no time is spent on seeding what they never draw from.
    """

    def __init__(
        self,
        factory: Factory,
        *,
        name: str,
        seeds: Sequence[int],
        info_keys: Sequence[str],
        first_env: int = 0,
        cautions: Cautions | None = None,
        is_random: bool = True,
    ) -> None:
        self._cautions = cautions or Cautions()
        self._streams = OwnStreams(len(seeds))
        self._streams.is_needed = self._is_random = is_random
        self._audits, self._steps_to_audit = 0, 1
        self._goal_reward: OwnGoalReward | None = None
        self._name = name
        self._first_env = first_env
        self._info_keys = info_keys
        self._info_names: dict[str, Any] = {}
        self._keeps_info = self._keeps_final_info = False
        self._early: Outcome | None = None  # A step that had to be taken before a call.
        self._envs: list[GymEnv] = []
        self._readers: list[ObservationReader | JointReader] = []
        self._has_ended = [False] * len(seeds)
        self._sent: list[tuple[Array, Array | None]] = []
        self._closing = contextlib.ExitStack()
        try:
            if is_random:
                self._streams.lend()
            self._first_obs: Observations | None = self._start(factory, seeds)
        except Exception as error:
            self.close()
            if isinstance(error, BatchedEnvError):
                raise
            if isinstance(error, TrainingError):
                raise UsageError(f"cannot start {name}: {error}") from error
            failure = cannot_start(f"cannot start {name}", error)
            raise UsageError(f"{failure}{old_api_hint(error)}") from error
        finally:
            self._streams.take_back()
        self.blank_action = np.zeros(self.spec.actions.shape, self.spec.actions.dtype)
        self.family = family_of_env(self._envs[0], self.spec)
        self._nest = self.spec.nested_actions if self.spec.action_parts else None
        self.episode_limit = _episode_limit(self._envs[0])

    def reset(self) -> Observations:
        self._sent, self._early = [], None
        obs, self._first_obs = self._first_obs, None
        if obs is None:
            self._has_ended = [True] * len(self._envs)
            obs = self.step(np.zeros(len(self._envs)), None).obs
        return obs

    def send(self, actions: Array, envs: Array | None) -> None:
        self._sent.append((actions, envs))

    def recv(self) -> Outcome:
        if early := self._early:
            self._early = None
            return early
        sent, self._sent = self._sent, []
        if len(sent) == 1:
            return self.step(*sent[0])
        return self.step(*map(np.concatenate, zip(*sent, strict=True)))

    def step(self, actions: Array, envs: Array | None) -> Outcome:
        count = len(actions)
        obs, infos = {}, {}  # Comprehensions are calls, which show in the time of a small step.
        for key, shape, dtype in self._layout:
            obs[key] = np.empty((count, *shape), dtype)
        for key in self._info_keys:
            infos[key] = np.full(count, math.nan)
        rewards = np.zeros(count, _FLOAT32)
        terminated, truncated = np.zeros(count, _BOOL), np.zeros(count, _BOOL)
        plain_shape, nest = self._plain_shape, self._nest
        success = final = None
        whole: list[Info] | None = [] if self._keeps_info else None
        has_ended, readers = self._has_ended, self._readers
        self._steps_to_audit -= 1
        audited_row = -1 if self._steps_to_audit else self._begin_audit(count)
        streams, number, result = self._streams, 0, _SOUND_RESULT
        is_lent = streams.is_needed
        try:
            if is_lent:
                streams.lend()
            for row, number in enumerate(range(count) if envs is None else envs.tolist()):
                env = self._envs[number]
                if is_lent:
                    streams.switch(number)
                if is_reset := has_ended[number]:
                    if fault := fault_in_reset(first := env.reset()):
                        raise TrainingError(fault)
                    value, info = first
                    has_ended[number] = False
                else:
                    result = _SOUND_RESULT  # In case the environment itself raises.
                    result = env.step(nest(actions[row]) if nest else actions[row])
                    value, reward, is_terminal, is_cut, info = result
                    rewards[row] = reward if type(reward) is float else _number(reward)
                    if is_terminal or is_cut:
                        has_ended[number] = True
                        terminated[row], truncated[row] = bool(is_terminal), bool(is_cut)
                        success = np.full(count, math.nan) if success is None else success
                        success[row] = _success(info)
                        if self._keeps_final_info:
                            final = final or {}
                            final[row] = kept_info(info)
                    if infos:
                        self._write_info(infos, row, info)
                if type(value) is _ARRAY and value.shape == plain_shape:
                    obs[SOLE_KEY][row] = value
                else:
                    readers[number].write(obs, row, value, info, has_ended[number])
                if whole is not None:  # The environment may go on to change its own dict.
                    whole.append({key: copy.copy(entry) for key, entry in flat_info(info)})
                if row == audited_row:
                    readers[number].audit(obs, row, value, info, has_ended[number])
                    if self._goal_reward and not is_reset:
                        achieved, desired = (obs[key][row] for key in GOAL_KEYS)
                        self._goal_reward.audit(achieved, desired, rewards[row])
        except UsageError:
            raise
        except Exception as error:
            known = error if isinstance(error, TrainingError) else fault_in_step(result)
            why = f" {known}" if known else f"\n{user_traceback(error)}{old_api_hint(error)}"
            env_number = self._first_env + number
            raise TrainingError(f"env {env_number} of {self._name} failed:{why}") from error
        finally:
            if is_lent:
                streams.take_back()
        return Outcome(
            envs, obs, rewards, terminated, truncated, success, infos, None, None, whole, final
        )

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        if self._sent and self._sent[0][1] is None:  # A worker would have begun that step.
            self._early = self.recv()
        results: list[Any] = []
        try:
            if self._is_random:
                self._streams.lend()
            for number, env in enumerate(self._envs):
                self._streams.switch(number)
                results.append(call_on(env, method, own_copy(arguments)))
        except UsageError:
            raise
        except Exception as error:
            which = f"env {self._first_env + len(results)} of {self._name}"
            raise TrainingError(f"{which} failed in {method}:\n{user_traceback(error)}") from error
        finally:
            self._streams.take_back()
        return results

    def keep_final_info(self) -> None:
        self._keeps_final_info = True

    def keep_info(self) -> None:
        self._keeps_info = True

    def info_names(self) -> list[str]:
        return list(self._info_names)

    def goal_reward(self) -> GoalReward | None:
        env, fields = self._envs[0], self.spec.fields
        if set(GOAL_KEYS) <= fields.keys() and env.has_wrapper_attr("compute_reward"):
            compute_reward = env.get_wrapper_attr("compute_reward")
            shape = fields[GOAL_KEYS[0]].shape
            self._goal_reward = OwnGoalReward(compute_reward, shape, self._name, self._cautions)
        return self._goal_reward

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
            self._streams.seed(row, seed + 2**31)  # Environments' seeds are below that.
            env = factory()
            if _identity(env) in simulations:
                raise UsageError("the factory must return a new environment on every call")
            simulations.add(_identity(env))
            self._envs.append(env)
            self._adopt(env)

            # Again, or a constructor that seeds them itself would make all copies play alike.
            self._streams.seed(row, seed)
            if self._is_random:
                _seed_what_is_unseeded(env.unwrapped, seed)
            first = env.reset(seed=seed)
            if fault := fault_in_reset(first):
                raise TrainingError(fault)
            reader = self._reader_for(env, *first)
            self._readers.append(reader)
            if row == 0:
                self.spec, self._plain_shape = reader.spec, reader.plain_shape
                obs = self.spec.zeros(len(seeds))
                self._layout = [(key, rows.shape[1:], rows.dtype) for key, rows in obs.items()]
            elif reader.spec != self.spec:
                raise UsageError("the factory must give every environment the same spaces")
            reader.write(obs, row, *first, ended=False)
            if row == 0:
                reader.audit(obs, row, *first, ended=False)
        return obs

    def _reader_for(self, env: GymEnv, obs: Any, info: Info) -> ObservationReader | JointReader:
        if isinstance(core := env.unwrapped, JointEnv):
            return JointReader(core, obs, self._name, self._cautions)
        return ObservationReader(env, obs, info, self._name, self._cautions)

    def _begin_audit(self, count: int) -> int:
        """Gives the row whose turn it is."""
        self._audits += 1
        self._steps_to_audit = 1 if self._audits < _AUDITED_FIRST_STEPS else _AUDIT_PERIOD
        if self._is_random:
            self._streams.watch()
        if self._streams.drew_late:
            self._cautions.warn(
                "late draw",
                f"{self._name} first drew from np.random or random well into the run, too late to "
                "be seeded for certain, so this run may not repeat. Draw from self.np_random.",
            )
        return self._audits % count

    def _adopt(self, env: GymEnv) -> None:
        kinds: list[type] = [type(layer) for layer in (*layers_of(env), _simulation(env))]
        self._streams.is_expected |= any(map(mentions_random, kinds))
        for doubt in doubts_about(env):
            self._cautions.warn(doubt, f"{self._name} {doubt}")
        if _owners.setdefault(_identity(env), self) is self:
            self._closing.callback(_owners.pop, _identity(env), None)
            self._closing.callback(env.close)
        else:  # Its owner goes on to use it, and closes it.
            self._cautions.warn(
                "shared",
                f"{self._name} returned an env that is still in use, so evaluation resets and "
                "steps the training env in the middle of its episodes. Return a new env on every "
                "call, or evaluate only at the end, with eval_every=0.",
            )

    def _write_info(self, out: dict[str, Array], row: int, info: Mapping[str, Any]) -> None:
        for key, value in flat_info(info):
            self._info_names[key] = None
            if key in out:
                out[key][row] = info_number(key, value)


def _simulation(env: GymEnv) -> object:
    core = env.unwrapped
    return core.env.unwrapped if isinstance(core, JointEnv) else core


def _identity(env: GymEnv) -> int:
    return id(_simulation(env))


def _seed_what_is_unseeded(env: GymEnv, seed: int) -> None:
    """Nothing else seeds a space's `sample`, nor `np_random` if `reset` drops the seed."""
    if env._np_random is None:
        env.np_random = np.random.default_rng(seed)
    for index, name in enumerate(("observation_space", "action_space"), 1):
        space = getattr(env, name, None)
        is_own = not hasattr(type(env), name)  # One of the class is shared with evaluation.
        if is_own and isinstance(space, gymnasium.Space) and space._np_random is None:
            space.seed(seed + index * 2**32)
    for index, space in enumerate(env.unseeded_spaces() if isinstance(env, JointEnv) else (), 1):
        space.seed(seed + index * 2**32)


def _number(reward: Any) -> float:
    """`item` accepts any shape with one element, and `float` refuses None."""
    return float(reward if isinstance(reward, _SCALARS) else np.asarray(reward).item())


def _success(info: Mapping[str, Any]) -> float:
    for key in SUCCESS_KEYS:
        if info.get(key) is not None:
            return bool(np.all(info[key]))
    return math.nan


def _episode_limit(env: GymEnv) -> int | None:
    limits = (each._max_episode_steps for each in layers_of(env) if isinstance(each, TimeLimit))
    return min(limits, default=None)
