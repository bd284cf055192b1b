"""Turns the steps of many environments, in their order of arrival, into episodes."""

from collections.abc import Iterator

import numpy as np

from fastrl.collect.actor import Actor
from fastrl.collect.evaluation import shares_by_reset
from fastrl.datasets.dataset import Dataset
from fastrl.envs import Envs, Step
from fastrl.errors import UsageError
from fastrl.nets.action_mapping import ActionMapping
from fastrl.nets.policy import Policy
from fastrl.spec import MASK_KEY, Array, EnvSpec, Observations


class StepRows:
    """A row holds a step and the newest frame that it led to, or only an episode's first frame."""

    def __init__(self, spec: EnvSpec, *, with_log_prob: bool = False) -> None:
        self._spec = spec
        self._with_log_prob = with_log_prob
        self._log_stretch = ActionMapping(spec.actions).log_stretch
        self._frames = {key: f"obs/{key}" for key in spec.zeros()}
        frames = self._newest(spec.zeros(1))
        self.dtype = np.dtype(
            [
                ("env", "<i4"),
                ("is_start", "?"),
                ("terminated", "?"),
                ("reward", "<f4"),
                *([("log_prob", "<f4")] if with_log_prob else []),
                ("action", spec.actions.dtype, spec.actions.shape),
                *((self._frames[key], one.dtype, one.shape[1:]) for key, one in frames.items()),
            ]
        )

    def starts(self, envs: Array, obs: Observations) -> Array:
        rows = np.zeros(len(envs), self.dtype)
        rows["env"], rows["is_start"] = envs, True
        for key, frames in self._newest(obs).items():
            rows[self._frames[key]] = frames
        return rows

    def steps(self, envs: Array, actions: Array, log_prob: Array, step: Step) -> Array:
        """`actions` are as the environments got them, and `log_prob` as the policy gave it."""
        rows = self.starts(envs, step.obs)
        rows["is_start"], rows["action"] = ~step.valid, actions
        rows["reward"], rows["terminated"] = step.reward, step.terminated
        if self._with_log_prob:
            rows["log_prob"] = log_prob - self._log_stretch
        return rows

    def of_step(self, ids: Array, actions: Array, log_prob: Array, step: Step, envs: Envs) -> Array:
        """As `steps`, and then the first frames of those that have been reset at once."""
        rows = self.steps(ids, actions, log_prob, step)
        if not envs.resets_at_once:
            return rows
        begun = self.starts(ids, envs.latest_obs)[step.terminated | step.truncated]
        return np.concatenate([rows, begun])

    def episodes(self, rows: Array) -> Iterator[Dataset]:
        """In the order in which they began. Each env's first row must be a start."""
        by_env = np.argsort(rows["env"], kind="stable")
        parts = np.split(by_env, rows["is_start"][by_env].nonzero()[0])
        for part in sorted((part for part in parts if len(part) > 1), key=lambda part: part[0]):
            own = np.asarray(rows[part])
            yield Dataset(
                spec=self._spec,
                lengths=np.array([len(own) - 1]),
                obs={key: own[name].copy() for key, name in self._frames.items()},
                action=own["action"][1:].copy(),
                reward=own["reward"][1:].copy(),
                terminated=own["terminated"][1:].copy(),
                log_prob=own["log_prob"][1:].copy() if self._with_log_prob else None,
            )

    def _newest(self, obs: Observations) -> Observations:
        if self._spec.history == 1:
            return obs
        return {key: stack if key == MASK_KEY else stack[:, -1] for key, stack in obs.items()}


def roll_out(
    policy: Policy, envs: Envs, episodes: int, rng: np.random.Generator | None = None
) -> list[Dataset]:
    """With `rng` the actions are drawn, and otherwise they are deterministic."""
    if rng is not None and policy.head.noise is None:
        raise UsageError("sample needs a policy that draws its actions, as ppo's and sac's do")
    actor, mapping = Actor(policy, rng), policy.mapping
    table, ids = StepRows(envs.spec, with_log_prob=rng is not None), np.arange(envs.num_envs)
    kept = []
    for owed in shares_by_reset(envs, episodes):
        kept.append(table.starts(ids, envs.reset()))
        actor.reset(ids)
        while owed.any():
            action, extras = actor.act(ids, envs.latest_obs)
            step = envs.step(mapping.in_env_units(action))
            rows = table.of_step(ids, mapping.to_env(action), extras["log_prob"], step, envs)
            actor.reset_restarted(ids, step, envs)
            kept.append(rows[owed[rows["env"]] > 0])
            owed -= (owed > 0) & (step.terminated | step.truncated)
    return list(table.episodes(np.concatenate(kept)))
