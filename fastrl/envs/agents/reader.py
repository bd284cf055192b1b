"""Writes what a `JointEnv` observes into the rows of a batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from fastrl.envs.agents.joint import (
    DUE,
    MASKS_KEY,
    REWARDS_KEY,
    STATE_KEY,
    STATUS_KEY,
    TERMINATED,
    joint_spec,
)
from fastrl.envs.agents.pettingzoo import JointEnv, JointObservation
from fastrl.envs.gym.reader import ObservationReader, flat_info
from fastrl.envs.simulator import Cautions
from fastrl.envs.spaces import describe_field
from fastrl.errors import TrainingError
from fastrl.spec import MASK_KEY, Agents, Array, FieldSpec, Observations


class JointReader:
    """As `ObservationReader`, which reads each agent's part. An agent with no news is blank."""

    plain_shape = None

    def __init__(
        self, env: JointEnv, first: JointObservation, name: str, cautions: Cautions
    ) -> None:
        self._names, self._name, self._cautions = env.names, name, cautions
        self._last_masks: dict[int, Array] = {}
        agent: gymnasium.Env[Any, Any] = gymnasium.Env()
        agent.observation_space, agent.action_space = env.own_spaces
        due = next(each for each in first.news.values() if each.status == DUE)
        self._own = ObservationReader(agent, due.obs, due.info, name, cautions)
        own = self._own.spec
        agents = Agents(names=tuple(map(str, env.names)), spec=own, takes_turns=env.takes_turns)
        state = {key: _field_like(key, part) for key, part in _parts_of(first.state).items()}
        self.spec = joint_spec(agents, state)
        self._state_shapes = {key: field.shape for key, field in state.items()}
        self._keys = {key: key for key in own.fields} | (
            {MASK_KEY: MASKS_KEY} if own.masked else {}
        )
        self._blanks = self.spec.zeros()
        for key, field in self.spec.fields.items():
            if field.kind == "category":  # Its values need not include 0.
                self._blanks[key].flat[:] = field.starts

    def write(
        self, out: Observations, row: int, obs: JointObservation, info: object, ended: bool
    ) -> None:
        for key, blank in self._blanks.items():
            out[key][row] = blank
        rows = self._rows_of(out, row)
        statuses, rewards = out[STATUS_KEY][row], out[REWARDS_KEY][row]
        for place, news in obs.news.items():
            statuses[place], rewards[place] = news.status, news.reward
            try:
                if news.obs is not None:
                    self._own.write(rows, place, news.obs, news.info, ended=news.status != DUE)
                elif news.status != TERMINATED:
                    raise TrainingError("it has no observation")
            except TrainingError as error:
                raise TrainingError(f"for {self._names[place]!r}, {error}") from None
            if MASK_KEY in rows and news.status == DUE:
                self._last_masks[place] = rows[MASK_KEY][place].copy()
            elif MASK_KEY in rows and not rows[MASK_KEY][place].any():
                # Out of turn nothing is legal, yet a time limit needs a best action to bootstrap.
                rows[MASK_KEY][place] = self._last_masks.get(place, False)
        if obs.paid_while_out is not None:
            self._cautions.warn(
                "paid while out",
                f"{self._name} pays {obs.paid_while_out!r} while that is out of play, which counts "
                "for nothing. To pay an agent at the end, keep it in play until then.",
            )
        state = _parts_of(obs.state)
        if (shapes := {key: part.shape for key, part in state.items()}) != self._state_shapes:
            raise TrainingError(
                f"its state() had the shapes {self._state_shapes}, and now {shapes}"
            )
        for key, part in state.items():
            out[key][row] = part

    def audit(
        self, out: Observations, row: int, obs: JointObservation, info: object, ended: bool
    ) -> None:
        """Of the agent whose spaces it knows, since another's may have other bounds."""
        if (news := obs.news.get(0)) and news.status == DUE:
            self._own.audit(self._rows_of(out, row), 0, news.obs, news.info, ended=False)

    def _rows_of(self, out: Observations, row: int) -> Observations:
        return {own: out[key][row] for own, key in self._keys.items()}


def _parts_of(state: Any) -> dict[str, Array]:
    if state is None:
        return {}
    parts = (
        flat_info(state, f"{STATE_KEY}.") if isinstance(state, Mapping) else [(STATE_KEY, state)]
    )
    return {key: np.asarray(part) for key, part in parts}


def _field_like(key: str, part: Array) -> FieldSpec:
    """From the value, since many envs have no state_space, or one that their wrappers outdate."""
    if part.dtype.kind not in "biuf":
        raise TrainingError(
            "its state() must be an array of numbers, or a dict of them; "
            "--no-central-critic does without it"
        )
    field = describe_field(key, gymnasium.spaces.Box(0, 255, part.shape, np.uint8))
    if field.kind == "image" and part.dtype == np.uint8:
        return field
    return replace(field, kind="vector", dtype="float32", channels_last=False)
