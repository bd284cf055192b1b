"""Makes the simulator for an env that is written in Python, be it one env or a whole batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from fastrl.envs.agents.joint import AgentView
from fastrl.envs.batched.conventions import is_batched, size_of_batch
from fastrl.envs.batched.keeper import Keeper
from fastrl.envs.batched.simulator import BatchedSimulator
from fastrl.envs.gym.factories import (
    Factory,
    cannot_start,
    check_options,
    find_factory,
    names_option,
    portable_entry,
    with_registrations,
)
from fastrl.envs.gym.group import GymGroup
from fastrl.envs.gym.own_streams import seeded_globals
from fastrl.envs.gym.resets import ResetOptions, with_retries, with_scenarios
from fastrl.envs.gym.workers import WorkerGroups
from fastrl.envs.names import EnvName, EnvSource, parse_name
from fastrl.envs.simulator import BatchedEnvError, Cautions, Simulator
from fastrl.errors import UsageError, unknown_name
from fastrl.user_code import import_function, import_module, name_of


def takes_num_envs(source: EnvSource) -> bool:
    """Whether it makes a batched env of any size, as far as can be told without calling it."""
    parsed = parse_name(source) if isinstance(source, str) else source
    if isinstance(parsed, EnvName) and parsed.kind != "py":
        return parsed.kind == "vec"
    return not is_batched(parsed) and names_option(_imported(parsed), "num_envs")


@dataclass(frozen=True, kw_only=True)
class PythonEnvs:
    """The arguments of `make_envs`. Only calling a factory shows which kind of env it gives."""

    source: Any  # A parsed name, a factory, or a batched env.
    name: str
    seeds: Sequence[int]
    options: dict[str, Any]
    max_episode_steps: int | None
    info_keys: Sequence[str]
    evaluation: bool
    reset_options: ResetOptions
    retries: tuple[float, float | None] | None
    workers: int
    batch_size: int
    renders: bool
    cautions: Cautions
    keeper: Keeper | None
    agents: AgentView

    def maker(self) -> Callable[[], Simulator]:
        """It can be sent to another process, which may not know the script's ids."""
        source = self.source
        if isinstance(source, EnvName) and source.kind == "vec":
            return self._by_vector_id(source)
        if self.keeper and self.keeper.env is not None:
            return partial(self._batched, self.keeper.env, takes_size=self.keeper.takes_size)
        if is_batched(source):
            if self.options:
                raise UsageError(f"{self.name} is made already, and takes no env option")
            return partial(self._batched, source, owns=False)
        source = _imported(source)
        factory = find_factory(
            source, self.options, self.max_episode_steps, renders=self.renders, agents=self.agents
        )
        if self.workers or self.renders:
            factory = with_registrations(factory)
        if (
            isinstance(source, EnvName)
            or not names_option(source, "num_envs")
            or "num_envs" in self.options
        ):
            return partial(self._from_factory, factory)
        return partial(self._from_sized_factory, source, factory)

    def _from_factory(self, factory: Factory) -> Simulator:
        if self.retries:
            factory = partial(with_retries, factory, *self.retries)
        if self.reset_options:
            factory = partial(with_scenarios, factory, self.reset_options)
        group: Callable[..., Simulator] = GymGroup
        if self.workers:
            workers = min(self.workers, len(self.seeds))
            group = partial(WorkerGroups, workers=workers, batch_size=self.batch_size)
        try:
            return group(
                factory,
                name=self.name,
                seeds=self.seeds,
                info_keys=self.info_keys,
                cautions=self.cautions,
            )
        except BatchedEnvError as error:
            if (env := error.env) is None:
                raise
        return self._batched(env)

    def _from_sized_factory(self, creator: Callable[..., Any], single: Factory) -> Simulator:
        env = self._made(creator, creator)
        if is_batched(env):
            has_limit = names_option(creator, "max_episode_steps")
            takes_size = size_of_batch(env) == len(self.seeds)
            return self._batched(env, takes_size=takes_size, has_limit=has_limit)
        if isinstance(env, gymnasium.Env):  # Its num_envs means something else.
            env.close()
        return self._from_factory(single)

    def _by_vector_id(self, source: EnvName) -> Callable[[], Simulator]:
        if source.module:
            import_module(source.module)
        if source.target not in gymnasium.registry:
            raise unknown_name("Gymnasium environment", source.target, gymnasium.registry)
        entry = gymnasium.registry[source.target]
        creator: Any = entry.vector_entry_point
        if creator is None:
            separate = self.name.replace("vec:", "gym:", 1)
            raise UsageError(
                f"{source.target} has no vector entry point; for copies of it, write {separate}"
            )
        try:
            creator = load_env_creator(creator) if isinstance(creator, str) else creator
        except Exception as error:
            raise cannot_start(f"cannot load {source.target}", error) from error
        check_options(creator, self.options)
        own = replace(self, keeper=None)  # There may be any number of these.
        clips_rewards = False
        if name_of(creator).startswith("ale_py"):  # As on EnvPool, scores are whole and unclipped.
            clips_rewards = self.options.get("reward_clipping", True) and not self.evaluation
            whole = {"episodic_life": False} if self.evaluation else {}
            own = replace(own, options=self.options | whole | {"reward_clipping": False})
        entry = replace(portable_entry(entry), vector_entry_point=creator)
        make = partial(gymnasium.make_vec, entry, vectorization_mode="vector_entry_point")
        has_limit = names_option(creator, "max_episode_steps")
        return lambda: own._batched(
            own._made(make, creator),
            takes_size=True,
            has_limit=has_limit,
            clips_rewards=clips_rewards,
        )

    def _made(self, make: Callable[..., Any], creator: Any) -> Any:
        """`creator` is what the keywords end up in."""
        wanted = {
            "max_episode_steps": self.max_episode_steps,
            "render_mode": "rgb_array" if self.renders else None,
        }
        keywords = {name: x for name, x in wanted.items() if x and names_option(creator, name)}
        if "num_envs" in self.options:
            raise UsageError("num_envs cannot be an environment option: use --num-envs")
        try:
            with seeded_globals(self.seeds[0] + 2**31):
                return make(num_envs=len(self.seeds), **self.options | keywords)
        except Exception as error:
            raise cannot_start(f"cannot start {self.name}", error) from error

    def _batched(
        self,
        env: Any,
        *,
        owns: bool = True,
        takes_size: bool = False,
        has_limit: bool = False,
        clips_rewards: bool = False,
    ) -> Simulator:
        if is_kept := bool(self.keeper and self.keeper.env is env):
            owns = False
        elif self.keeper:
            self.keeper.keep(env, owns=owns, takes_size=takes_size)
            owns = False
        refusals = {
            "steps in the training process; leave out --env-workers": self.workers,
            "seeds its own resets; leave out --retry-seeds": self.retries,
            "keeps its own time limit; leave out --max-episode-steps, or take max_episode_steps "
            "and num_envs in its factory": self.max_episode_steps and not (has_limit or is_kept),
        }
        for reason in (reason for reason, applies in refusals.items() if applies):
            if owns and hasattr(env, "close"):
                env.close()
            raise BatchedEnvError(f"{self.name} is a batched env, which {reason}")
        return BatchedSimulator(
            env,
            name=self.name,
            seed=self.seeds[0],
            info_keys=self.info_keys,
            cautions=self.cautions,
            owns=owns,
            takes_size=takes_size,
            evaluation=self.evaluation,
            clips_rewards=clips_rewards,
            reset_options=self.reset_options,
        )


def _imported(source: Any) -> Any:
    if isinstance(source, EnvName) and source.kind == "py":
        return import_function(f"{source.module}:{source.target}", "factory")
    return source
