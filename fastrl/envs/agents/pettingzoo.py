"""Steps a PettingZoo env, parallel or turn-based, as one Gymnasium env."""

import math
import numbers
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from fastrl.envs.actions import converter_for
from fastrl.envs.agents.joint import DUE, TERMINATED, TRUNCATED, WAITING
from fastrl.envs.simulator import MASK_INFO_KEYS, SUCCESS_KEYS, Info, own_copy
from fastrl.envs.spaces import describe
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import Array, DiscreteActions, EnvSpec

_OLD_API = "Since PettingZoo 1.24, reset gives (observations, infos), and step five dicts"


class News(NamedTuple):
    """What a step has for one agent."""

    obs: Any
    info: Mapping[str, Any]
    reward: float  # Since its last news.
    status: int


class JointObservation(NamedTuple):
    news: dict[int, News]  # By the agent's place in `possible_agents`.
    state: Any  # None unless it is wanted, and the env has one.
    paid_while_out: Any = None  # An agent that the step has paid, though it is out of play.


def joint_env_type(env: Any) -> "type[JointEnv] | None":
    """None if it is no PettingZoo env."""
    bases = {
        each.__name__ for each in type(env).__mro__ if each.__module__.startswith("pettingzoo")
    }
    return TurnBased if "AECEnv" in bases else Simultaneous if "ParallelEnv" in bases else None


class JointEnv(gymnasium.Env[JointObservation, Array]):
    """It takes a row of actions for each agent. `JointReader` puts its observations in arrays."""

    takes_turns: bool

    def __init__(self, env: Any, limit: int | None, *, with_state: bool) -> None:
        """It keeps the time `limit` itself, since it has to tell each agent of that."""
        self.env, self.metadata = env, getattr(env, "metadata", {})
        self.names = list(getattr(env, "possible_agents", ()))
        if not self.names:
            raise UsageError("a PettingZoo env must list its agents in possible_agents")
        self.own_spaces, self._own = _shared_spaces(env, self.names)
        actions = self._own.actions
        self._convert = converter_for(actions, np.zeros(actions.shape, actions.dtype))
        self._move_dtype = np.int64 if isinstance(actions, DiscreteActions) else np.float32
        self._places = {name: place for place, name in enumerate(self.names)}
        self._all = np.arange(len(self.names))
        self._limit = limit or math.inf
        self._wants_state = self._has_state = with_state

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._steps, self._total = 0, 0.0
        self._playing: set[int] = set()
        self._took_part: set[int] = set()
        result = self.env.reset(seed=seed, **({} if options is None else {"options": options}))
        self._has_state &= callable(self.env.unwrapped.state)  # Some keep their own data there.
        observation = self._reset(result)
        self._follow(observation.news)
        if not self._playing:
            raise TrainingError("it has no agent in play after its reset")
        return observation, _merged([each.info for each in observation.news.values()])

    def step(self, action: Array) -> Any:
        self._steps += 1
        moves = self._convert(action.astype(self._move_dtype), self._all)
        observation = self._step(moves, is_last=self._steps >= self._limit)
        news = observation.news.values()
        self._follow(observation.news)
        is_over = not self._playing
        is_cut = is_over and any(each.status == TRUNCATED for each in news)
        reward = self._total / len(self._took_part) if is_over else 0.0
        return observation, reward, is_over > is_cut, is_cut, _merged([each.info for each in news])

    def unseeded_spaces(self) -> list[Any]:
        """Those of its agents, but for any that all copies of the env share."""
        shared = [vars(kind).values() for kind in type(self.env.unwrapped).__mro__]
        of_class = {id(x) for values in shared for each in values for x in _within(each)}
        getters = self.env.observation_space, self.env.action_space
        spaces = (get(name) for name in self.names for get in getters)
        return [each for each in spaces if each._np_random is None and id(each) not in of_class]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _reset(self, result: Any) -> JointObservation:
        raise NotImplementedError

    def _step(self, moves: Array, *, is_last: bool) -> JointObservation:
        raise NotImplementedError

    def _state(self) -> Any:
        if self._has_state:
            try:
                return own_copy(self.env.state())
            except NotImplementedError:
                self._has_state = False
        return None

    def _place_of(self, name: Any) -> int:
        if name not in self._places:
            raise TrainingError(f"its agent {name!r} is not among its possible_agents")
        return self._places[name]

    def _follow(self, news: dict[int, News]) -> None:
        for place, each in news.items():
            self._total += each.reward
            self._took_part.add(place)
            (self._playing.add if each.status <= DUE else self._playing.discard)(place)
        if gone := self._playing.difference(map(self._place_of, self.env.agents)):
            raise TrainingError(
                f"{self.names[min(gone)]!r} left its agents, and was neither terminated nor "
                "truncated"
            )


class Simultaneous(JointEnv):
    takes_turns = False

    def _reset(self, result: Any) -> JointObservation:
        obs, infos = _dicts("reset", result, 2)
        return self._observation(obs, {}, {}, {}, infos, is_last=False)

    def _step(self, moves: Array, *, is_last: bool) -> JointObservation:
        nested = self._own.nested_actions
        actions = {self.names[place]: nested(moves[place]) for place in sorted(self._playing)}
        return self._observation(*_dicts("step", self.env.step(actions), 5), is_last=is_last)

    def _observation(self, *dicts: Mapping[Any, Any], is_last: bool) -> JointObservation:
        obs, rewards, terminated, truncated, infos = dicts
        news, listed = {}, set(map(self._place_of, self.env.agents))
        for place in sorted(self._playing | listed):
            name = self.names[place]
            status = _status(terminated.get(name), truncated.get(name))
            if status == DUE and place not in listed:
                continue  # Which `_follow` refuses.
            if status == DUE and is_last:
                status = TRUNCATED
            if status == DUE or place in self._playing:
                reward = _reward(name, rewards.get(name, 0.0))
                news[place] = News(obs.get(name), infos.get(name, {}), reward, status)
        unseen = (name for name in rewards if self._places.get(name) not in news)
        paid_while_out = next((name for name in unseen if _reward(name, rewards[name])), None)
        return JointObservation(news, self._state(), paid_while_out)


class TurnBased(JointEnv):
    """An agent has news when it is selected, which is when `last` gives it its rewards."""

    takes_turns = True

    def _reset(self, result: Any) -> JointObservation:
        return self._observation(is_last=False)

    def _step(self, moves: Array, *, is_last: bool) -> JointObservation:
        self.env.step(self._own.nested_actions(moves[self._places[self.env.agent_selection]]))
        return self._observation(is_last=is_last)

    def _observation(self, *, is_last: bool) -> JointObservation:
        env, state = self.env, self._state()  # Before any agent is removed.
        news: dict[int, News] = {}
        while env.agents:
            place = self._place_of(name := env.agent_selection)
            if place in news:
                raise TrainingError(
                    f"it selects {name!r} again after that has ended; step(None) must remove it, "
                    "as _was_dead_step does"
                )
            obs, reward, terminated, truncated, info = env.last()
            status = _status(terminated, truncated or is_last)
            news[place] = News(own_copy(obs), own_copy(info), _reward(name, reward), status)
            if not (terminated or truncated):
                break
            env.step(None)
        if is_last or (self._wants_state and not self._has_state):
            others = (name for name in env.agents if self._place_of(name) not in news)
            news |= {self._places[name]: self._out_of_turn(name, is_last) for name in others}
        return JointObservation(news, state)

    def _out_of_turn(self, name: Any, is_last: bool) -> News:
        env = self.env
        obs, info = own_copy(env.observe(name)), env.infos[name]
        if not is_last:
            return News(obs, info, 0.0, WAITING)
        reward = _reward(name, env._cumulative_rewards[name])
        return News(obs, info, reward, _status(env.terminations[name], True))


def _within(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else [value]


def _status(terminated: Any, truncated: Any) -> int:
    return TERMINATED if terminated else TRUNCATED if truncated else DUE


def _reward(name: Any, reward: Any) -> float:
    try:
        return reward if type(reward) is float else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise TrainingError(f"the reward of {name!r} must be one number, not {reward!r}") from None


def _dicts(method: str, result: Any, count: int) -> Any:
    is_whole = isinstance(result, tuple | list) and len(result) == count
    if not is_whole or not all(isinstance(each, Mapping) for each in result):
        raise TrainingError(f"its {method}() must return {count} dicts by agent. {_OLD_API}")
    return result


def _shared_spaces(env: Any, names: Sequence[Any]) -> tuple[tuple[Any, Any], EnvSpec]:
    """Those of the first agent, and their spec. The bounds of observations may differ."""
    spaces = [(env.observation_space(name), env.action_space(name)) for name in names]
    first, *others = (describe(*each) for each in spaces)
    for place, other in enumerate(others, 1):
        if other != first:
            side = int(replace(other, fields=first.fields) != first)
            raise UsageError(
                f"all agents share one policy, so they need the same spaces, but {names[0]!r} has "
                f"the {('observation', 'action')[side]} space {spaces[0][side]}, and "
                f"{names[place]!r} has {spaces[place][side]}. Pad them to one size in the factory"
            )
    return spaces[0], first


def _merged(infos: Sequence[Mapping[str, Any]]) -> Info:
    """The mean of each number over the agents that give it. A success needs them all."""
    merged: Info = {}
    for key in dict.fromkeys(key for info in infos for key in info if key not in MASK_INFO_KEYS):
        values = [info[key] for info in infos if key in info]
        if all(isinstance(value, Mapping) for value in values):
            merged[key] = _merged(values)
        elif all(isinstance(value, numbers.Real | np.bool_) for value in values):
            merged[key] = all(values) if key in SUCCESS_KEYS else statistics.fmean(values)
        else:
            merged[key] = values
    return merged
