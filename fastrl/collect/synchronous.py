"""The collectors that step all environments together, in the learner's thread."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastrl.buffers.rollout import RolloutBuffer
from fastrl.collect.actor import Actor, Extras
from fastrl.collect.collector import Observe, RolloutSource, TransitionSource, TransitionWriter
from fastrl.config.off_policy import OffPolicyConfig
from fastrl.envs import Envs, Step
from fastrl.saved import SavedKey
from fastrl.spec import Array, Observations

_LARGEST_HALF = float(np.finfo(np.float16).max)


class RolloutCollector(RolloutSource):
    """Steps all environments together. `refresh` updates the actor's weights, if a copy."""

    saved = ("_actor",)
    saved_with_episodes = ("_obs",)
    envs: Envs

    def __init__(self, envs: Envs, actor: Actor, refresh: Callable[[], None] | None = None) -> None:
        super().__init__()
        self.envs = envs
        self._actor = actor
        self._refresh = refresh
        actor.prepare(envs.spec, envs.num_envs)
        self._obs = envs.reset()

    @property
    def env_steps(self) -> int:
        return self.envs.steps

    def restart(self, seed: int) -> None:
        self._obs = self.envs.restart(seed)
        self._actor.reset(np.arange(self.envs.num_envs))

    def collect(self, out: RolloutBuffer) -> Observations:
        envs, actor, obs, lap = self.envs, self._actor, self._obs, self.stopwatch.lap
        if self._refresh:
            self._refresh()
            lap("update")
        actor.draw_ahead(out.horizon, out.num_envs)
        ids, observed, actions = np.arange(envs.num_envs), out["obs"].items(), out["action"]
        stored = {name: out[name] for name in out.names}
        final = out["final_obs"].items() if envs.resets_at_once else ()
        rewards, terminated, truncated, valid = (out[name] for name in Step._fields[1:])
        for time in range(out.horizon):
            action, extras = actor.act(ids, obs)
            lap("actor")
            envs.send(actor.in_env_units(action), None, extras)
            lap("env")
            actions[time] = action  # While the environments step.
            for key, storage in observed:
                storage[time] = obs[key]
            for name, values in extras.items():
                stored[name][time] = values
            lap("buffer")
            step = envs.recv()[1]
            lap("env")
            _, rewards[time], terminated[time], truncated[time], valid[time] = step
            obs = envs.latest_obs
            for key, storage in final:
                storage[time, step.truncated] = step.obs[key][step.truncated]
            actor.reset_restarted(ids, step, envs)
            lap("buffer")
        out.mark_full()
        self._obs = obs
        return obs


def shaped_reward(reward: Array, config: OffPolicyConfig) -> Array:
    if config.reward_clip is not None:
        reward = np.clip(reward, -config.reward_clip, config.reward_clip)
    return reward if config.reward_scale == 1 else reward * config.reward_scale


def add_step(
    buffer: TransitionWriter,
    config: OffPolicyConfig,
    obs: Observations,
    action: Array,
    step: Step,
    next_action: Array | None,
    envs: Array | None = None,
    extras: Extras | None = None,
) -> None:
    """`extras` are those of memory, whose state is stored in half the bytes."""
    if extras:
        state = extras["state"].clip(-_LARGEST_HALF, _LARGEST_HALF)
        extras = extras | {"state": state.astype(np.float16)}
    buffer.add(
        obs=obs,
        action=action,
        reward=shaped_reward(step.reward, config),
        next_obs=step.obs,
        terminated=step.terminated,
        truncated=step.truncated,
        valid=step.valid,
        extras=extras or None,
        next_extras={"action": next_action} if config.learns_next_action else None,
        env_ids=envs,
    )


def action_after(step: Step, chosen: Array, actor: Actor, envs: Envs) -> Array:
    """What SARSA bootstraps from. That is `chosen`, except where it begins a new episode."""
    if not (envs.resets_at_once and step.truncated.any()):
        return chosen
    at_the_end = actor.act(np.arange(envs.num_envs), step.obs)[0]
    return np.where(step.truncated[:, None], at_the_end, chosen)


class TransitionCollector(TransitionSource):
    """Chooses and sends each action as soon as its observation is there.

    So SARSA can store the two, and the environments step while the learner updates.
    """

    saved = ("_actor",)
    saved_with_episodes = (
        "env_steps",
        "_obs",
        "_action",
        SavedKey("extras", attribute="_extras", optional=True),
    )
    envs: Envs
    env_steps = 0

    def __init__(
        self,
        envs: Envs,
        actor: Actor,
        config: OffPolicyConfig,
        observe: Observe | None = None,
        refresh: Callable[[], None] | None = None,
    ) -> None:
        """`refresh` updates the actor's weights, if they are a copy."""
        super().__init__()
        self.env_steps = envs.steps
        self.envs = envs
        self._actor = actor
        self._config, self._is_sarsa = config, config.learns_next_action
        self._observe, self._refresh = observe, refresh
        actor.prepare(envs.spec, envs.num_envs)
        self._obs = envs.reset()
        self._action, self._extras = actor.act(np.arange(envs.num_envs), self._obs)
        self._has_sent = False  # Until the first step, a checkpoint may replace the action.

    def restart(self, seed: int) -> None:
        ids = np.arange(self.envs.num_envs)
        self._obs = self.envs.restart(seed)
        self._actor.reset(ids)
        self._action, self._extras = self._actor.act(ids, self._obs)
        self._has_sent = False

    def call_envs(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        if self.env_steps:  # An unbroken run would have this step in flight by now.
            self._send_unless_sent()
        return super().call_envs(method, arguments)

    def _send_unless_sent(self) -> None:
        if not self._has_sent:
            self._has_sent = True
            self.envs.send(self._actor.in_env_units(self._action))

    def collect(self, out: TransitionWriter) -> None:
        """Takes one step in every environment."""
        envs, actor, lap = self.envs, self._actor, self.stopwatch.lap
        obs, action, extras = self._obs, self._action, self._extras
        if self._refresh:
            self._refresh()
            lap("update")
        self._send_unless_sent()
        ids, step = envs.recv()
        lap("env")
        if envs.resets_at_once or envs.steps - self.env_steps < envs.num_envs:
            actor.reset_restarted(ids, step, envs)
        self.env_steps = envs.steps
        if self._observe:
            self._observe(obs, step.valid)
        self._obs = envs.latest_obs
        self._action, self._extras = actor.act(ids, self._obs)
        next_action = action_after(step, self._action, actor, envs) if self._is_sarsa else None
        lap("actor")
        envs.send(actor.in_env_units(self._action))
        lap("env")
        add_step(out, self._config, obs, action, step, next_action, None, extras)
        lap("buffer")
