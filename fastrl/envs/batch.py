"""The batched interface: the same checks, history and episode records over any simulator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fastrl import _core
from fastrl.envs.actions import converter_for
from fastrl.envs.episodes import Episode, EpisodeLog, Totals, means_of
from fastrl.envs.gym.workers import WorkerGroups
from fastrl.envs.history import History
from fastrl.envs.simulator import Cautions, GoalReward, Outcome, Simulator
from fastrl.errors import TrainingError
from fastrl.spec import MASK_KEY, Array, Observations


class Step(NamedTuple):
    """A row for each environment, in new arrays that later steps leave alone."""

    obs: Observations  # What the step led to: at an episode's end, its true final observation.
    reward: Array  # float32; 0 on reset rows.
    terminated: Array
    truncated: Array
    valid: Array  # False on the reset row that follows an episode's end.


OUTCOME_FIELDS = Step._fields[1:]  # All but the observations.


class Watcher(Protocol):
    """Sees each step, in the thread that takes it. It changes none of the arrays."""

    def on_send(self, envs: Array, actions: Array, extras: Mapping[str, Array]) -> None:
        """`actions` are as the environments get them, and `extras` are the actor's."""

    def on_step(self, envs: Array, step: Step, outcome: Outcome) -> None: ...

    def on_restart(self) -> None:
        """All envs have left their episodes for new ones."""


class Envs:
    """Copies of one environment. Made by `make_envs`.

    `step` steps them all. `send` and `recv` are its two halves, and with a `batch_size` below
    `num_envs` they step whichever environments are ready. The step after an episode's end
    ignores that environment's action and resets it, unless `resets_at_once`. Either way,
    the next actions are for `latest_obs`.

    One thread at a time may step. Any thread may pop episodes and info.
    """

    saved = ("_log",)

    def __init__(
        self,
        simulator: Simulator,
        *,
        name: str,
        num_envs: int,
        batch_size: int,
        history: int = 1,
        info_keys: Sequence[str] = (),
        cautions: Cautions | None = None,
    ) -> None:
        self.name = name
        self.cautions = cautions or Cautions()
        self.num_envs = num_envs
        self.batch_size = batch_size
        self.cores = simulator.cores  # How many they can keep busy.
        self.spec = simulator.spec
        self.episode_limit = simulator.episode_limit
        self.family = simulator.family
        self.batching = simulator.batching
        self.resets_at_once = bool(self.batching and self.batching.resets_at_once)
        self.steps = 0  # Real transitions over all environments.
        self.episodes = 0  # Likewise, those that have finished.
        self.blank_action = simulator.blank_action
        self.latest_obs: Observations = {}  # From the last `reset` or `recv`.
        self.has_restarted = False
        self.watchers: list[Watcher] = []

        self._history = None
        if history > self.spec.history:  # Atari's frames come stacked.
            self._history = History(self.spec.fields, history)
            self.spec = replace(self.spec, history=history)

        self._convert = converter_for(self.spec.actions, simulator.blank_action)
        self._choice_offsets = self.spec.choices.offsets if self.spec.choices else np.zeros(0, int)

        self.simulator = simulator
        self._float_keys = [k for k, f in self.spec.fields.items() if np.dtype(f.dtype).kind == "f"]
        self._log = EpisodeLog(num_envs, resets_at_once=self.resets_at_once)
        self._category_ranges = [
            (key, np.array(field.starts, float), np.add(field.starts, field.sizes) - 1.0)
            for key, field in self.spec.fields.items()
            if field.kind == "category"
        ]
        self._info_keys = info_keys
        self._info_names: list[str] | None = None  # As of the first episode's end.
        self._all = np.arange(num_envs)
        self._all.flags.writeable = False
        self._id_range = np.zeros(1), np.full(1, num_envs - 1.0)
        self._in_flight = 0
        self._is_in_flight = np.zeros(num_envs, bool)  # Only kept up where envs step apart.
        self._is_ready = False
        self._is_closed = False

    def reset(self) -> Observations:
        """Begins a new episode everywhere, and drops any steps in flight."""
        if self._is_closed:
            raise self._not_ready()
        self._is_ready = False
        obs = self.simulator.reset()
        self._log.restart(midway=bool(self.batching and self.batching.begins_midway))
        self._in_flight = 0
        self._is_in_flight[:] = False
        self._check_first(obs)
        self._is_ready = True
        self.latest_obs = self._history.restart(obs) if self._history else obs
        return self.latest_obs

    def restart(self, seed: int) -> Observations:
        """As `reset`, for a batched env that something else has stepped meanwhile."""
        self.has_restarted = True
        self.simulator.reseed(seed)
        obs = self.reset()
        for watcher in self.watchers:
            watcher.on_restart()
        return obs

    def step(self, actions: Array) -> Step:
        """Takes [N, width]: indices counted from 0, or real numbers in the environment's units."""
        if self.batch_size < self.num_envs:
            raise self._failure("with a batch_size below num_envs, use send() and recv()")
        self.send(actions)
        return self.recv()[1]

    def send(
        self, actions: Array, envs: Array | None = None, extras: Mapping[str, Array] | None = None
    ) -> None:
        """Starts a step in each of `envs`, by default all. `extras` only go to the watchers."""
        if not self._is_ready:
            raise self._not_ready()
        envs = self._all if envs is None else self._checked_ids(envs)
        try:
            env_actions = self._convert(actions, envs)
        except TrainingError as error:
            raise self._failure(str(error)) from None
        steps_apart = self.batch_size < self.num_envs
        if steps_apart:
            self._mark_in_flight(envs)
        elif self._in_flight:
            raise self._failure("a step is still in flight; call recv() before the next send()")
        self._is_ready = False  # A call that is cut short leaves the environments out of line.
        self.simulator.send(env_actions, envs if steps_apart else None)
        self._in_flight += len(envs)
        self._is_ready = True
        for watcher in self.watchers:
            watcher.on_send(envs, env_actions, extras or {})

    def recv(self) -> tuple[Array, Step]:
        """Waits for at least `batch_size` steps. Gives whose each row is, and the rows."""
        if not self._is_ready:
            raise self._not_ready()
        if self._in_flight < self.batch_size:
            raise self._failure(
                f"recv() would wait for ever: it needs {self.batch_size} steps in flight, "
                f"and there are {self._in_flight}; call send() first"
            )
        self._is_ready = False
        outcome = self.simulator.recv()
        ids, obs = outcome.envs, outcome.obs
        terminated, truncated = outcome.terminated, outcome.truncated
        if ids is None:
            envs, self._in_flight = self._all, 0
        else:
            envs, self._is_in_flight[ids] = ids, False
            self._in_flight -= len(ids)
        steps_before = self.steps
        valid = self.count(outcome)
        self._check_values(obs, envs)
        if MASK_KEY in obs:
            self._check_masks(obs[MASK_KEY], envs, ended=terminated | truncated)
        if self._history:
            has_resets = self.steps - steps_before < len(envs)
            obs = self._history.push(obs, ids, ~valid if has_resets else None)
        self.latest_obs, step = obs, Step(obs, outcome.reward, terminated, truncated, valid)
        if first := outcome.first_obs:
            self._check_first(first)
            history = self._history
            self.latest_obs = (
                history.begin_anew(first, terminated | truncated) if history else first
            )
        self._is_ready = True
        for watcher in self.watchers:
            watcher.on_step(envs, step, outcome)
        return envs, step

    def count(self, outcome: Outcome) -> Array:
        """Adds a step to the counts and logs, and gives which of its rows are transitions."""
        valid, num_valid, num_finished = self._log.record(outcome)
        self.steps += num_valid
        self.episodes += num_finished
        if (row := _core.first_non_finite(outcome.reward)) >= 0:
            env = row if outcome.envs is None else outcome.envs[row]
            raise self._failure(f"env {env} gave a non-finite reward, {outcome.reward[row]}")
        if num_finished and self._info_keys and self._info_names is None:
            self._look_for_misspelt_info_keys()
        return valid

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Of each env, or of a batched env that is one object. It follows any step in flight."""
        if self._is_closed:
            raise self._not_ready()
        return self.simulator.call(method, arguments)

    def keep_info(self) -> None:
        """From now on, watchers are shown all of `info`."""
        self.simulator.keep_info()

    def pop_episodes(self) -> list[Episode]:
        """The episodes that finished since the last call. Atari's are whole games, unclipped."""
        return self._log.pop_episodes()

    def pop_info(self) -> dict[str, float]:
        """The mean of each chosen `info` value over the steps that gave it since the last call."""
        return means_of(self.pop_info_totals())

    def pop_info_totals(self) -> Totals:
        """As `pop_info`, in a form that adds up over processes."""
        return self._log.pop_info_totals()

    def goal_reward(self) -> GoalReward | None:
        """What reaching `achieved` pays when `desired` is the goal, if that is known."""
        return self.simulator.goal_reward()

    def require_alive(self) -> None:
        """Raises if a worker has died. Stepping finds that out by itself."""
        if isinstance(self.simulator, WorkerGroups):
            self.simulator.require_alive()

    def close(self) -> None:
        if not self._is_closed:
            self._is_ready, self._is_closed = False, True
            self.simulator.close()
            known = f" Its keys include {', '.join(self._info_names)}." if self._info_names else ""
            for key in self._absent_info_keys() if self._log.info_counts else ():
                self.cautions.warn(
                    f"absent {key}",
                    f"The info of {self.name} never had a value for {key!r}, so log_info logged "
                    f"none.{known}",
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked_ids(self, envs: Array) -> Array:
        """As a new int64 array. EnvPool dies of an id that it does not have."""
        ids = np.asarray(envs)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not ids.size:
            raise self._failure(f"envs must be a list of one or more env numbers; got {envs!r}")
        ids = ids.astype(np.int64)
        if _core.first_out_of_range(ids, *self._id_range) >= 0:
            raise self._failure(f"envs must be from 0 to {self.num_envs - 1}; got {ids}")
        if self.batch_size == self.num_envs and not np.array_equal(ids, self._all):
            raise self._failure(f"these envs step together, all and in order; got envs {ids}")
        return ids

    def _mark_in_flight(self, envs: Array) -> None:
        marked = self._is_in_flight.copy()
        marked[envs] = True
        if np.count_nonzero(marked) < self._in_flight + len(envs):
            twice = np.argmax(np.bincount(envs, minlength=self.num_envs) + self._is_in_flight)
            raise self._failure(f"env {twice} was sent a second action before recv() gave its step")
        self._is_in_flight = marked

    def _check_first(self, obs: Observations) -> None:
        self._check_values(obs, self._all)
        if self.spec.masked:
            self._check_masks(obs[MASK_KEY], self._all, ended=np.zeros(self.num_envs, bool))

    def _check_values(self, obs: Observations, envs: Array) -> None:
        for key in self._float_keys:
            if (bad := _core.first_non_finite(obs[key])) >= 0:
                row, element = divmod(bad, obs[key].size // len(envs))
                raise self._failure(
                    f"env {envs[row]} gave a non-finite observation, "
                    f"{obs[key].flat[bad]} in element {element} of {key!r}"
                )
        for key, low, high in self._category_ranges:
            if (bad := _core.first_out_of_range(obs[key], low, high)) >= 0:
                element = bad % len(low)
                self.cautions.warn(
                    f"bounds {key}",
                    f"{self.name} gave {obs[key].flat[bad]} in its observation {key!r}, whose "
                    f"space has {low[element]:.0f} to {high[element]:.0f}. The policy cannot tell "
                    "such values apart; widen the observation_space.",
                )

    def _check_masks(self, masks: Array, envs: Array, ended: Array) -> None:
        is_fine = np.logical_or.reduceat(masks, self._choice_offsets, axis=1) | ended[:, None]
        if not is_fine.all():
            env = envs[np.argwhere(~is_fine)[0, 0]]
            raise self._failure(
                f"the mask of env {env} allows no action, though its episode has not ended"
            )

    def _look_for_misspelt_info_keys(self) -> None:
        """Gymnasium declares no `info` keys, and a rare one may first appear at any time."""
        self._info_names = self.simulator.info_names()
        others = [name for name in self._info_names if name not in self._info_keys]
        for key in self._absent_info_keys():
            for nearest in get_close_matches(key, others, 1, cutoff=0.8):
                self.cautions.warn(
                    f"misspelt {key}",
                    f"The info of {self.name} has had no {key!r} so far; did you mean {nearest}?",
                )

    def _absent_info_keys(self) -> list[str]:
        return [key for key in self._info_keys if not self._log.info_counts[key]]

    def _failure(self, what: str) -> TrainingError:
        return TrainingError(f"{self.name} at step {self.steps}: {what}")

    def _not_ready(self) -> TrainingError:
        return self._failure("it is closed" if self._is_closed else "call reset() before step()")
