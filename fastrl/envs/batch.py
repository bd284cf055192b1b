"""The batched interface: the same checks, history and episode records over any simulator."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from fastrl import _core
from fastrl.envs.actions import BoxConverter, DiscreteConverter
from fastrl.envs.history import History
from fastrl.envs.simulator import GoalReward, Simulator
from fastrl.errors import TrainingError, unknown_name
from fastrl.spec import MASK_KEY, Array, DiscreteActions, Observations


class Step(NamedTuple):
    """A row for each environment, in new arrays that later steps leave alone."""

    obs: Observations  # What the step led to: at an episode's end, its true final observation.
    reward: Array  # float32; 0 on reset rows.
    terminated: Array
    truncated: Array
    valid: Array  # False on the reset row that follows an episode's end.


class Episode(NamedTuple):
    env: int
    score: float
    length: int
    success: bool | None  # None if the environment does not say.


class Envs:
    """Environments that step together. Made by `make_envs`.

    The step after an episode's end ignores that environment's action and resets it.
    """

    def __init__(
        self,
        simulator: Simulator,
        *,
        name: str,
        num_envs: int,
        history: int = 1,
        info_keys: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.num_envs = num_envs
        self.spec = simulator.spec
        self.episode_limit = simulator.episode_limit
        self.steps = 0  # Real transitions over all environments.

        self._history = None
        if history > self.spec.history:  # Atari's frames come stacked.
            self._history = History(self.spec.fields, history)
            self.spec = replace(self.spec, history=history)

        actions = self.spec.actions
        self._convert: DiscreteConverter | BoxConverter
        if isinstance(actions, DiscreteActions):
            self._convert = DiscreteConverter(actions, num_envs)
            self._choice_offsets = np.cumsum((0, *actions.sizes[:-1]))
        else:
            self._convert = BoxConverter(actions, num_envs)

        self._simulator = simulator
        self._float_keys = [k for k, f in self.spec.fields.items() if np.dtype(f.dtype).kind == "f"]
        self._tracker = _core.EpisodeTracker(num_envs)
        self._episodes: list[Episode] = []
        self._info_totals: dict[str, tuple[float, int]] = {}
        self._unconfirmed_info_keys = list(info_keys)
        self._is_ready = False
        self._is_closed = False

    def reset(self) -> Observations:
        """Begins a new episode everywhere. Random streams go on from where they were."""
        if self._is_closed:
            raise self._not_ready()
        self._is_ready = False
        obs = self._simulator.reset()
        self._collect_episodes()
        self._tracker.restart()
        self._check_finite(obs)
        if self.spec.masked:
            self._check_masks(obs[MASK_KEY], ended=np.zeros(self.num_envs, bool))
        self._is_ready = True
        return self._history.restart(obs) if self._history else obs

    def step(self, actions: Array) -> Step:
        """Takes [N, width]: indices counted from 0, or real numbers in the environment's units."""
        if not self._is_ready:
            raise self._not_ready()
        try:
            env_actions = self._convert(actions)
        except TrainingError as error:
            raise self._failure(str(error)) from None

        self._is_ready = False  # A step that is cut short leaves the environments out of line.
        outcome = self._simulator.step(env_actions)
        obs, reward, terminated, truncated, success, info, score, game_over = outcome
        valid, num_valid, num_finished = self._tracker.record(
            reward, terminated, truncated, score, game_over
        )
        self.steps += num_valid
        self._check_finite(obs)
        if MASK_KEY in obs:
            self._check_masks(obs[MASK_KEY], ended=terminated | truncated)
        if (env := _core.first_non_finite(reward)) >= 0:
            raise self._failure(f"env {env} gave a non-finite reward, {reward[env]}")
        if info:
            self._add_info(info, valid)
        if num_finished and success is not None:  # Otherwise they can wait in the tracker.
            self._collect_episodes(success)
        if num_finished and self._unconfirmed_info_keys:
            self._confirm_info_keys()
        if self._history:
            obs = self._history.push(obs, ~valid if num_valid < self.num_envs else None)
        self._is_ready = True
        return Step(obs, reward, terminated, truncated, valid)

    def pop_episodes(self) -> list[Episode]:
        """The episodes that finished since the last call. Atari's are whole games, unclipped."""
        self._collect_episodes()
        episodes, self._episodes = self._episodes, []
        return episodes

    def pop_info(self) -> dict[str, float]:
        """The mean of each chosen `info` value over the steps that gave it since the last call."""
        totals, self._info_totals = self._info_totals, {}
        return {key: total / count for key, (total, count) in totals.items() if count}

    def goal_reward(self) -> GoalReward | None:
        """What reaching `achieved` pays when `desired` is the goal, if that is known."""
        return self._simulator.goal_reward()

    def close(self) -> None:
        if not self._is_closed:
            self._is_ready, self._is_closed = False, True
            self._simulator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_finite(self, obs: Observations) -> None:
        for key in self._float_keys:
            if (bad := _core.first_non_finite(obs[key])) >= 0:
                env, element = divmod(bad, obs[key].size // self.num_envs)
                raise self._failure(
                    f"env {env} gave a non-finite observation, "
                    f"{obs[key].flat[bad]} in element {element} of {key!r}"
                )

    def _check_masks(self, masks: Array, ended: Array) -> None:
        is_fine = np.logical_or.reduceat(masks, self._choice_offsets, axis=1) | ended[:, None]
        if not is_fine.all():
            env = np.argwhere(~is_fine)[0, 0]
            raise self._failure(
                f"the mask of env {env} allows no action, though its episode has not ended"
            )

    def _add_info(self, info: dict[str, Array], valid: Array) -> None:
        for key, values in info.items():
            given = values[valid]
            given = given[~np.isnan(given)]
            total, count = self._info_totals.get(key, (0.0, 0))
            self._info_totals[key] = (total + float(given.sum(dtype=float)), count + given.size)

    def _collect_episodes(self, success: Array | None = None) -> None:
        for env, score, length in self._tracker.pop_finished():
            flag = math.nan if success is None else success.item(env)
            succeeded = None if math.isnan(flag) else bool(flag)
            self._episodes.append(Episode(env, score, length, succeeded))

    def _confirm_info_keys(self) -> None:
        """Gymnasium declares no `info` keys, and some appear only on an episode's last step."""
        known = self._simulator.info_names()
        for key in self._unconfirmed_info_keys:
            if key not in known:
                raise unknown_name("info key", key, known)
        self._unconfirmed_info_keys = []

    def _failure(self, what: str) -> TrainingError:
        return TrainingError(f"{self.name} at step {self.steps}: {what}")

    def _not_ready(self) -> TrainingError:
        return self._failure("it is closed" if self._is_closed else "call reset() before step()")
