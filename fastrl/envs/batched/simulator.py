"""Steps a batched env of any convention, for `Envs`."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from fastrl.envs.batched.conventions import (
    FiveValues,
    RawStep,
    convention_of,
    episode_limit_of,
    first_leaf,
    is_tensor,
    layers_of_batch,
    size_of_batch,
)
from fastrl.envs.batched.infos import InfoTable, on_host
from fastrl.envs.batched.reader import BatchReader
from fastrl.envs.families import family_by_description, family_of_env
from fastrl.envs.goals import OwnGoalReward
from fastrl.envs.gym.checks import RUNNING_STATISTICS, doubt_about_statistics, doubts_about_wrappers
from fastrl.envs.gym.own_streams import OwnStreams
from fastrl.envs.gym.resets import ResetOptions
from fastrl.envs.simulator import (
    FALLBACK_EPISODE_LIMIT,
    SUCCESS_KEYS,
    Batching,
    Cautions,
    GoalReward,
    Outcome,
    Simulator,
)
from fastrl.errors import TrainingError, UsageError
from fastrl.spec import GOAL_KEYS, MASK_KEY, Array, Observations
from fastrl.user_code import user_traceback

if TYPE_CHECKING:
    from fastrl.envs.batched.tensors import TorchStream


class BatchedSimulator(Simulator):
    """A step that is sent is taken in `recv`. The env is closed only if this `owns` it.

    With `clips_rewards`, the learner gets each reward's sign, and scores stay whole. With
    `evaluation`, episodes are cut short where the env's own limit has not ended them.
    """

    batching: Batching

    def __init__(
        self,
        env: Any,
        *,
        name: str,
        seed: int,
        info_keys: Sequence[str],
        cautions: Cautions,
        owns: bool,
        takes_size: bool,
        evaluation: bool = False,
        clips_rewards: bool = False,
        reset_options: ResetOptions = (),
    ) -> None:
        self._env, self._name, self._cautions, self._owns = env, name, cautions, owns
        self._info_keys, self._clips_rewards = info_keys, clips_rewards
        self._scenarios = itertools.cycle(reset_options or [None])
        self._streams = OwnStreams(1)
        self._torch_stream: TorchStream | None = None
        if "torch" in sys.modules:  # An env that gives tensors has imported it.
            from fastrl.envs.batched import tensors

            self._torch_stream = tensors.TorchStream()
        self._keeps_info = self._keeps_final_info = False
        self._actions: Array | None = None
        self._early: Outcome | None = None  # A step that had to be taken before a call.
        self._latest_info: Any = {}
        try:
            self._start(seed, takes_size, one_by_one=bool(reset_options))
        except (TrainingError, UsageError) as error:
            self.close()
            raise UsageError(f"cannot start {name}: {error}") from error
        limit = max(FALLBACK_EPISODE_LIMIT, self.episode_limit or 0)
        self._cut_every = limit if evaluation else None

    def _start(self, seed: int, takes_size: bool, one_by_one: bool) -> None:
        env = self._env
        self.convention = convention = convention_of(env)
        count = size_of_batch(env)
        self._all = np.arange(count)
        self.reseed(seed)
        with self.running():
            obs, info = self._reset_env()
            self.reader = BatchReader(convention, count, obs, info, self._cautions)
            self._first_obs: Observations | None = self.reader.observations(obs, info)
        leaf = first_leaf(obs)
        self._device = leaf.device if is_tensor(leaf) else None
        if self._device is None:
            self._torch_stream = None
        self.spec = self.reader.spec
        self.blank_action = np.zeros(self.spec.actions.shape, self.spec.actions.dtype)
        self.episode_limit = episode_limit_of(env)
        with self.running():
            self._look_inside()
        self.batching = Batching(
            num_envs=count,
            takes_size=takes_size,
            resets_at_once=convention.resets_at_once,
            begins_midway=not convention.can_reset,
            episodes_per_reset=1 if one_by_one else count,
            device=None if self._device is None else str(self._device),
        )

    def _look_inside(self) -> None:
        """For its family, and what is doubtful about it."""
        convention, name = self.convention, self._name
        *wrappers, core = layers_of_batch(self._env)
        self._first_part = next(iter(getattr(core, "envs", ())), core)
        self.family = family_of_env(self._first_part, self.spec)
        doubts = list(doubts_about_wrappers(wrappers + layers_of_batch(self._first_part)[:-1]))
        if self._first_part is core and convention.parts_have("np_random"):  # In other processes.
            self.family = family_by_description(convention.call_parts("__str__", ())[0], self.spec)
            kept = (each for each in RUNNING_STATISTICS if convention.parts_have(each))
            doubts += (doubt_about_statistics("a normalising wrapper", each) for each in kept)
        if convention.is_assumed:
            doubts.append(
                "does not say when it resets, and is taken to spend the step after an episode on "
                'that. Set metadata["autoreset_mode"] to one of gymnasium.vector.AutoresetMode.'
            )
        for doubt in doubts:
            self._cautions.warn(doubt, f"{name} {doubt}")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the env's own code: it has its random streams, and its faults get its name."""
        try:
            self._streams.lend()
            if self._torch_stream:
                self._torch_stream.lend()
            yield
        except UsageError:
            raise
        except TrainingError as error:
            what = f"{self._name} breaks the convention of {self.convention.title}"
            raise TrainingError(f"{what}: {error}") from error
        except Exception as error:
            raise TrainingError(f"{self._name} failed:\n{user_traceback(error)}") from error
        finally:
            if self._torch_stream:
                self._torch_stream.take_back()
            self._streams.take_back()

    def reseed(self, seed: int) -> None:
        self._seed: int | None = seed % (2**31 - len(self._all))  # Env i may get seed + i.
        self._first_obs = None

    def reset(self) -> Observations:
        self._actions = self._early = None
        obs, self._first_obs = self._first_obs, None
        if obs is None:
            with self.running():
                obs = self.reader.observations(*self._reset_env())
        self._steps, self._acted_on = 0, obs
        self._has_ended = np.zeros(len(self._all), bool)
        return obs

    def send(self, actions: Array, envs: Array | None) -> None:
        self._actions = actions

    def recv(self) -> Outcome:
        self._step_if_sent()
        outcome, self._early = self._early, None
        assert outcome
        return outcome

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        self._step_if_sent()
        with self.running():
            return self.convention.call(method, arguments)

    def keep_info(self) -> None:
        self._keeps_info = True

    def keep_final_info(self) -> None:
        self._keeps_final_info = True

    def info_names(self) -> list[str]:
        return InfoTable(self._latest_info, len(self._all)).names()

    def goal_reward(self) -> GoalReward | None:
        layers = (*layers_of_batch(self._env), *layers_of_batch(self._first_part))
        owner = next((layer for layer in layers if hasattr(layer, "compute_reward")), None)
        if owner is None or not self.spec.has_goals:
            return None
        shape = self.spec.fields[GOAL_KEYS[0]].shape
        return OwnGoalReward(owner.compute_reward, shape, self._name, self._cautions)

    def render(self) -> Any:
        frames = self._env.render()
        frames = frames[0] if isinstance(frames, tuple | list) else on_host(frames)
        return frames[0] if np.ndim(frames) == 4 else frames

    def frame_rate(self) -> Any:
        return getattr(self._env, "metadata", {}).get("render_fps")

    def close(self) -> None:
        if self._owns and hasattr(self._env, "close"):
            self._env.close()

    def say_final_obs_is_lost(self) -> None:
        self._cautions.warn(
            "lost final obs",
            f"{self._name} resets at once, and gives no {self.convention.final_obs_place}. So a "
            "time limit bootstraps from the value of the step before it. In Isaac Lab, "
            "compute_final_obs=True gives it.",
        )

    def _reset_env(self) -> tuple[Any, Any]:
        seed, self._seed = self._seed, None
        if seed is not None:
            self._streams.seed(0, seed)
            if self._torch_stream:
                self._torch_stream.seed(seed)
        options = next(self._scenarios)
        return self.convention.reset(seed, None if options is None else dict(options))

    def _step_if_sent(self) -> None:
        actions, self._actions = self._actions, None
        if actions is None:
            return
        given = self.spec.nested_actions(actions.copy())  # The env may write to what it gets.
        if self._device is not None:
            from fastrl.envs.batched import tensors

            given = tensors.on_device(given, self._device)
        with self.running():
            self._early = self._outcome_of(self.convention.step(given))

    def _outcome_of(self, step: RawStep) -> Outcome:
        reader = self.reader
        reward = reader.column("reward", step.reward, np.float32)
        terminated = reader.column("terminated", step.terminated, bool)
        truncated = reader.column("truncated", step.truncated, bool)
        has_ended = terminated | truncated
        (ended,) = has_ended.nonzero()
        self._latest_info = step.info
        details = self._details(step, ended)  # Before a reset can write over them.
        first_obs = None
        if not self.batching.resets_at_once:
            obs = reader.observations(step.obs, step.info)
            self._require_rest(step, reward, has_ended)
        elif ended.size:
            obs, first_obs = self._around_resets(step, has_ended, ended, truncated > terminated)
        else:
            obs = reader.observations(step.obs, step.info)
        self._acted_on, self._has_ended = first_obs or obs, has_ended
        self._steps += 1
        if self._cut_every and not self._steps % self._cut_every:
            truncated = ~terminated
        score = reward if self._clips_rewards else None
        paid = np.sign(reward) if self._clips_rewards else reward
        return Outcome(
            None, obs, paid, terminated, truncated, **details, score=score, first_obs=first_obs
        )

    def _around_resets(
        self, step: RawStep, has_ended: Array, ended: Array, is_cut: Array
    ) -> tuple[Observations, Observations]:
        """What the step led to, and what the next actions are for."""
        reader, convention = self.reader, self.convention
        if isinstance(convention, FiveValues) and not convention.resets_itself:
            obs = reader.observations(step.obs, step.info)
            first, info = convention.reset_some(has_ended.copy())
            fresh = reader.observations(first, info)
            first_obs = {key: rows.copy() for key, rows in obs.items()}
            for key, rows in first_obs.items():
                rows[ended] = fresh[key][ended]
                if key != MASK_KEY and not np.array_equal(rows, fresh[key]):
                    self._cautions.warn(
                        "reset mask",
                        f"The reset of {self._name} changed the observations of other rows than "
                        'those in options["reset_mask"]. If it resets them too, this run will '
                        "learn and score wrongly.",
                    )
            return obs, first_obs
        first_obs = reader.observations(step.obs, step.info, (step.first_info, ended))
        final = reader.final_observations(step, ended)
        if not final and self._device is None and convention.keeps_final_obs:
            raise TrainingError(
                f"env {ended[0]} ended its episode, but there is no {convention.final_obs_place}"
            )
        if not final and is_cut.any():
            self.say_final_obs_is_lost()
        elif MASK_KEY in first_obs.keys() - final.keys() and is_cut.any():
            self._cautions.warn(
                "lost final mask",
                f"{self._name} resets before its final action mask can be read, so DQN bootstraps "
                'a time limit under the mask of the step before. obs["action_mask"] is kept.',
            )
        obs = {key: rows.copy() for key, rows in first_obs.items()}
        for key, rows in obs.items():
            rows[ended] = final[key] if key in final else self._acted_on[key][ended]
        return obs, first_obs

    def _require_rest(self, step: RawStep, reward: Array, has_ended: Array) -> None:
        """An env that resets at once, taken for one that waits a step, would learn wrongly."""
        remedy = 'If it resets in the step that ends an episode, set metadata["autoreset_mode"]'
        remedy += " to AutoresetMode.SAME_STEP"
        if step.final_obs is not None:
            raise TrainingError(f"it gave a final observation in its info. {remedy}")
        if (again := has_ended & self._has_ended).any():
            raise TrainingError(
                f"env {again.argmax()} ended again in the step that resets it. {remedy}"
            )
        if "paid reset" not in self._cautions and reward[self._has_ended].any():
            self._cautions.warn(
                "paid reset",
                f"{self._name} gave a reward in the step after an episode's end, which counts as "
                f"a reset and is not learned from. {remedy}.",
            )

    def _details(self, step: RawStep, ended: Array) -> dict[str, Any]:
        """The fields of an `Outcome` that come from `info`."""
        details: dict[str, Any] = {"success": None, "info": {}}
        count = len(self._all)
        final = InfoTable(step.final_info, count) if ended.size else None
        if final:
            success = details["success"] = np.full(count, np.nan)
            for key in reversed(SUCCESS_KEYS):
                shares = final.numbers(key, ended)
                success[ended] = np.where(np.isnan(shares), success[ended], shares >= 1)
            if self._keeps_final_info:
                details["final_info"] = dict(zip(ended.tolist(), final.rows(ended), strict=True))
        if self._info_keys or self._keeps_info:
            table = InfoTable(step.info, count)
            for key in self._info_keys:
                values = details["info"][key] = table.numbers(key, self._all)
                if final:
                    values[ended] = final.numbers(key, ended)
            if self._keeps_info:
                whole = details["whole_info"] = table.rows(self._all)
                for row, info in zip(ended, final.rows(ended) if final else (), strict=True):
                    whole[row] = info
        return details
