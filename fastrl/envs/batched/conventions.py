"""Each library's way to reset and step a batched env, brought to one form. Nothing is copied."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from fastrl.errors import TrainingError, UsageError, unknown_name

_FINAL_OBS_KEYS = "final_obs", "final_observation"


class RawStep(NamedTuple):
    """Arrays or tensors as the env gave them. An info is a batched dict, or a dict for each row."""

    obs: Any  # Where the env resets at once, the first of the new episode.
    reward: Any
    terminated: Any
    truncated: Any
    info: Any
    # The rest only count for the rows that ended, in an env that resets at once.
    final_obs: Any = None  # Batched, or one for each row. None if it is lost.
    final_info: Any = None
    first_info: Any = None


def is_batched(env: Any) -> bool:
    """For an object, and not for a class or function that makes one."""
    if isinstance(env, VectorEnv):
        return True
    if isinstance(env, type | str):
        return False
    if not isinstance(env, gymnasium.Env):
        return hasattr(env, "num_envs") and hasattr(env, "step")
    # Isaac Lab's and ManiSkill's derive from Env, as do wrappers that make one env of a batch.
    count, single = (_attribute(env, name) for name in ("num_envs", "single_action_space"))
    if count is None or single is None:
        return False
    acted = getattr(env, "action_space", None)
    return acted is None or (acted != single and (count > 1 or acted.shape != single.shape))


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "device")


def first_leaf(value: Any) -> Any:
    while isinstance(value, tuple) or hasattr(value, "keys"):
        value = value[0] if isinstance(value, tuple) else value[next(iter(value.keys()))]
    return value


class Convention:
    title: str  # For messages.
    resets_at_once = True  # Otherwise the step after an episode's end does it.
    resets_itself = True
    can_reset = True
    is_assumed = False  # The env does not say when it resets.
    keeps_final_obs = True  # On arrays. Simulators on tensors may all lose it.
    final_obs_place = ""  # Where the convention has the final observation.

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        raise NotImplementedError

    def step(self, actions: Any) -> RawStep:
        raise NotImplementedError

    def spaces(self, obs: Any) -> tuple[Space[Any], Space[Any]]:
        """Of one env. Call it after the first reset, with what that gave."""
        observed, acted = (
            _attribute(self.env, f"single_{name}_space") for name in ("observation", "action")
        )
        if acted is None:
            raise UsageError("it must say what one env accepts, in single_action_space")
        if not isinstance(acted, Space):  # mjlab has a Box of its own.
            low, high = (np.broadcast_to(x, acted.shape) for x in (acted.low, acted.high))
            acted = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        return observed if isinstance(observed, Space) else _space_like(obs), acted

    def has(self, name: str) -> bool:
        return _attribute(self.env, name) is not None or self.parts_have(name)

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """One result, or one for each env where the batch is made of separate envs."""
        # Asking an env in another process for what it lacks would end that process.
        if _attribute(self.env, method) is None and self.parts_have(method):
            return self.call_parts(method, arguments)
        return [call_on(self.env, method, arguments)]

    def parts_have(self, name: str) -> bool:
        """Whether the batch is made of separate envs, which all have this attribute."""
        return False

    def call_parts(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        raise NotImplementedError


class FiveValues(Convention):
    """Gymnasium's vector envs and ALE's, and the tensors of Isaac Lab, mjlab and ManiSkill."""

    title = "a vector env"
    final_obs_place = 'info["final_obs"]'

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        core = getattr(env, "unwrapped", env)
        # Metadata is often one dict for the class, which the latest instance has overwritten.
        metadata = getattr(env, "metadata", {})
        mode = getattr(core, "autoreset_mode", None) or metadata.get("autoreset_mode")
        self._mode = None if mode is None else AutoresetMode(mode)
        self._parts = core if isinstance(core, SyncVectorEnv | AsyncVectorEnv) else None
        if type(core).__module__.startswith("mani_skill") and not _attribute(env, "auto_reset"):
            raise UsageError("wrap a ManiSkill env in ManiSkillVectorEnv, with auto_reset=True")

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        result = self.env.reset(seed=seed, **({} if options is None else {"options": options}))
        obs, info = _values("reset", result, "observations", "info")
        if self._mode is None and is_tensor(first_leaf(obs)):
            self._mode = AutoresetMode.SAME_STEP
        elif self._mode is None and not isinstance(self.env, VectorEnv):
            raise UsageError(
                'it must say how it resets: set metadata["autoreset_mode"] to one of '
                "gymnasium.vector.AutoresetMode"
            )
        self.is_assumed |= self._mode is None
        mode = self._mode = self._mode or AutoresetMode.NEXT_STEP
        self.title = f"a vector env in {mode.name} mode"
        self.resets_at_once = mode is not AutoresetMode.NEXT_STEP
        self.resets_itself = mode is not AutoresetMode.DISABLED
        return obs, info

    def step(self, actions: Any) -> RawStep:
        names = "observations", "rewards", "terminated", "truncated", "info"
        step = RawStep(*_values("step", self.env.step(actions), *names))
        if not isinstance(info := step.info, Mapping | list | tuple):
            raise TrainingError(f"its step() must return a dict as info, not {type(info).__name__}")
        final_obs = _final_obs(info)
        final_info = info.get("final_info", info) if isinstance(info, Mapping) else info
        return step._replace(final_obs=final_obs, final_info=final_info, first_info=info)

    def reset_some(self, ended: Any) -> tuple[Any, Any]:
        return _values("reset", self.env.reset(options={"reset_mask": ended}), "obs", "info")

    def parts_have(self, name: str) -> bool:
        return self._parts is not None and all(self._parts.call("has_wrapper_attr", name))

    def call_parts(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        assert self._parts is not None
        # Gymnasium would read an attribute, and drop the arguments in silence.
        if arguments and not callable(self._parts.call("get_wrapper_attr", method)[0]):
            raise _no_method(method)
        return list(self._parts.call(method, *arguments))


class Baselines(Convention):
    title = "a VecEnv of Stable-Baselines3"
    final_obs_place = 'info["terminal_observation"]'

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        if seed is not None:
            self.env.seed(seed)
        if options is not None:
            self.env.set_options(options)
        return self.env.reset(), self._first_info()

    def step(self, actions: Any) -> RawStep:
        names = "observations", "rewards", "dones", "infos"
        obs, reward, done, infos = _values("step", self.env.step(actions), *names)
        done = np.asarray(done, bool).ravel()
        if len(infos) != len(done):
            raise TrainingError(f"its step() gave {len(infos):,} infos for {len(done):,} dones")
        truncated, final_obs = np.zeros_like(done), [None] * len(done)
        for row in done.nonzero()[0]:
            truncated[row] = infos[row].get("TimeLimit.truncated", False)
            final_obs[row] = infos[row].get("terminal_observation")
        ends = done & ~truncated, truncated
        return RawStep(obs, reward, *ends, infos, final_obs, infos, self._first_info())

    def spaces(self, obs: Any) -> tuple[Space[Any], Space[Any]]:
        return self.env.observation_space, self.env.action_space

    def parts_have(self, name: str) -> bool:
        return self.env.has_attr(name)

    def call_parts(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        if callable(self.env.get_attr(method, [0])[0]):
            return list(self.env.env_method(method, *arguments))
        if arguments:
            raise _no_method(method)
        return list(self.env.get_attr(method))

    def _first_info(self) -> Any:
        # A wrapper's own list stays empty.
        lists = (vars(layer).get("reset_infos") for layer in reversed(layers_of_batch(self.env)))
        return next(filter(None, lists), {})


class FourValues(Convention):
    """What rsl_rl trains on, such as Genesis and the wrappers of Isaac Lab and mjlab."""

    title = "a VecEnv of rsl_rl"
    keeps_final_obs = False
    final_obs_place = 'extras["final_obs"]'

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.can_reset = hasattr(env, "reset")

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        if options is not None:
            raise UsageError("its reset takes no options; leave reset_options out")
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        obs = self.env.reset() if self.can_reset else None
        if hasattr(self.env, "get_observations"):
            obs = self.env.get_observations()
        return obs[0] if isinstance(obs, tuple) else obs, {}  # Before rsl_rl 3, with extras.

    def step(self, actions: Any) -> RawStep:
        names = "observations", "rewards", "dones", "extras"
        obs, reward, done, extras = _values("step", self.env.step(actions), *names)
        done = done != 0
        # Some simulators refresh their time_outs only in steps that end an episode.
        truncated = done & (
            extras["time_outs"].reshape(done.shape) != 0 if "time_outs" in extras else False
        )
        ends = done & ~truncated, truncated
        return RawStep(obs, reward, *ends, extras, _final_obs(extras), extras, extras)

    def spaces(self, obs: Any) -> tuple[Space[Any], Space[Any]]:
        # A wrapped env's own space may have bounds of 100 that only guard against wild actions.
        if hasattr(self.env, "single_action_space"):
            return _space_like(obs), super().spaces(obs)[1]
        return _space_like(obs), spaces.Box(-np.inf, np.inf, (self.env.num_actions,))


def convention_of(env: Any) -> Convention:
    if not isinstance(count := _attribute(env, "num_envs"), numbers.Integral) or int(count) < 1:
        raise UsageError(f"its num_envs must be a whole number, 1 or more, not {count!r}")
    if hasattr(env, "step_async") and hasattr(env, "env_method"):
        return Baselines(env)
    is_gymnasium = isinstance(env, VectorEnv | gymnasium.Env)
    return FourValues(env) if hasattr(env, "num_actions") and not is_gymnasium else FiveValues(env)


def layers_of_batch(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the batch itself."""
    layers = [env]
    while True:
        own = getattr(layers[-1], "__dict__", {})
        inner = next(
            (own[name] for name in ("env", "venv", "_env", "aec_env") if name in own), None
        )
        if not hasattr(inner, "step") or any(inner is layer for layer in layers):
            return layers
        layers.append(inner)


def size_of_batch(env: Any) -> int:
    return int(_attribute(env, "num_envs"))


def episode_limit_of(env: Any) -> int | None:
    limits = [_attribute(env, name) for name in ("max_episode_length", "max_episode_steps")]
    limits.append(getattr(_attribute(env, "spec"), "max_episode_steps", None))
    return next((int(each) for each in limits if isinstance(each, int | float | np.number)), None)


def call_on(env: Any, method: str, arguments: Sequence[Any]) -> Any:
    """Calls a method of the outermost layer that has it. An attribute is only read."""
    layers = layers_of_batch(env)
    owner = next((layer for layer in layers if hasattr(layer, method)), None)
    if owner is None:
        known = (name for layer in layers for name in dir(layer) if name[0] != "_")
        raise unknown_name("method of the env", method, known)
    found = getattr(owner, method)
    if arguments and not callable(found):
        raise _no_method(method)
    return found(*arguments) if callable(found) else found


def _no_method(name: str) -> UsageError:
    return UsageError(f"the env's {name} is no method; to change it, give the env one")


def _attribute(env: Any, name: str) -> Any:
    found = (getattr(layer, name, None) for layer in layers_of_batch(env))
    return next((each for each in found if each is not None), None)


def _values(method: str, result: Any, *names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        given = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TrainingError(f"its {method}() must return ({', '.join(names)}), not {given}")
    return result


def _final_obs(info: Any) -> Any:
    if isinstance(info, Mapping):
        return next((info[key] for key in _FINAL_OBS_KEYS if key in info), None)
    found = [_final_obs(row) for row in info]
    return found if any(each is not None for each in found) else None


def _space_like(obs: Any) -> Space[Any]:
    if hasattr(obs, "keys"):  # A TensorDict iterates over its rows, not its keys.
        return spaces.Dict([(key, _space_like(obs[key])) for key in obs.keys()])  # noqa: SIM118
    if str(obs.dtype).endswith("uint8"):
        return spaces.Box(0, 255, tuple(obs.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(obs.shape[1:]))
