"""Puts a config together from its defaults, a preset, a file and keywords. Later ones win."""

import math
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

from fastrl.config.base import MANY_ENVS, OPTION_TABLES, RunConfig
from fastrl.config.continuous import XQCConfig
from fastrl.config.off_policy import DQNConfig, OffPolicyConfig
from fastrl.config.offline import CQLConfig
from fastrl.config.on_policy import RolloutConfig
from fastrl.config.registry import ALGORITHMS, find_algorithm, is_replaced, refuse_network_setting
from fastrl.config.run_spec import NO_FILE, ConfigFile
from fastrl.config.settings import NONE, OTHER_NAMES, respelt, settings_of
from fastrl.errors import UsageError, unknown_name

AUTO, DEFAULT, FOR_MANY_ENVS = "auto", "default", "many_envs"
# These begin the names of the tables that come first for a run with memory, or else with atoms.
FOR_MEMORY, FOR_ATOMS = "memory.", "rainbow."
# Whoever sets one of these has the env's own rewards in mind, so no preset rescales them.
_FIXING_THE_SCALE = {"reward_scale", "min_return", "max_return"}
IN_REWARD_UNITS = {*_FIXING_THE_SCALE, "temperature"}


def presets_of(algo: str) -> dict[str, dict[str, Any]]:
    if algo in ALGORITHMS and (owner := ALGORITHMS[algo].presets) not in (None, algo):
        return presets_of(str(owner))
    source = resources.files("fastrl.config") / "presets" / f"{algo}.toml"
    is_shipped = source.is_file() and not is_replaced(algo)
    return tomllib.loads(source.read_text("utf-8")) if is_shipped else {}


def preset_for(
    algo: str, env: str, family: str | None, fallback: str = DEFAULT, prefix: str = ""
) -> str:
    """The first table that is named after the env, where * is any text; or else its family's."""
    tables, env_id = presets_of(algo), env.removeprefix("gym:").removeprefix("vec:")
    own = (
        name for name in tables if name.startswith(prefix) and fnmatchcase(prefix + env_id, name)
    )
    return next((name for name in (*own, f"{prefix}{family}", fallback) if name in tables), NONE)


@dataclass(frozen=True, kw_only=True)
class Layers:
    """What the user gave. It is kept until the env is made, which may show a better preset."""

    algo: str
    file: ConfigFile = NO_FILE
    keywords: Mapping[str, Any]
    preset: str | None = None
    # Values that take the place of a preset's, where that has the setting.
    inherited: Mapping[str, Any] = field(default_factory=dict)

    @property
    def given(self) -> set[str]:
        return {*self.file.settings, *self.keywords}

    @property
    def asked_preset(self) -> str:
        """auto, none, or a table's name."""
        known = AUTO, NONE, *presets_of(self.algo)
        asked = str(self.file.preset if self.preset is None else self.preset)
        if (asked := respelt(asked, known)) not in known:
            raise unknown_name("preset", asked, known)
        return NONE if self.file.is_complete else asked

    def choose_preset(self, env: str, family: str | None) -> str:
        if (asked := self.asked_preset) != AUTO:
            return asked
        usual = preset_for(self.algo, env, family)
        has_memory = str(self._value_of("memory")).casefold() in ("gru", "lstm")
        if not (has_memory or self._is_on("atoms")):
            return usual
        prefix = FOR_MEMORY if has_memory else FOR_ATOMS
        fallback = prefix + DEFAULT if usual == DEFAULT else usual
        own = preset_for(self.algo, env, family, fallback, prefix)
        return usual if own == NONE else own

    def preset_for_batch(self, usual: str, num_envs: int) -> str:
        has_many = num_envs >= MANY_ENVS and FOR_MANY_ENVS in presets_of(self.algo)
        is_atari = usual.removeprefix(FOR_ATOMS) == "atari"
        return FOR_MANY_ENVS if has_many and self.asked_preset == AUTO and not is_atari else usual

    def config(self, preset: str, **found: Any) -> RunConfig:
        """`found` are settings that the env calls for. They count unless the user gave others."""
        algorithm, file = find_algorithm(self.algo), self.file
        algo, declared = algorithm.name, settings_of(algorithm.config)
        if file.algo not in (None, algo):
            raise UsageError(
                f"{file.path} is for {file.algo}, not {algo}; change or remove its algo"
            )
        values: dict[str, Any] = {name: {} for name in OPTION_TABLES}
        shipped = self._shipped(preset) | {name: x for name, x in found.items() if x}
        for layer, source in (shipped, None), (file.settings, file.path), (self.keywords, None):
            try:
                for name, given in layer.items():
                    if name not in declared:
                        refuse_network_setting(algorithm, name)
                        hint = OTHER_NAMES.get(name, "")
                        raise unknown_name(f"{algo} setting", name, declared, hint)
                    value = declared[name].convert(given)
                    values[name] = values[name] | value if name in OPTION_TABLES else value
            except UsageError as error:
                raise UsageError(f"{source}: {error}" if source else str(error)) from None
        for table, unsaved in file.unsaved_options.items():
            if missing := [name for name in unsaved if name not in values[table]]:
                raise UsageError(
                    f"{file.path} could not hold the {table.replace('_', ' ')} "
                    f"{', '.join(missing)}; give it again with "
                    f"--{table.replace('_', '-')} or {table}="
                )
        shares_envs = issubclass(algorithm.config, RolloutConfig | OffPolicyConfig)
        if shares_envs and "num_envs" not in self.given:
            # The preset's number or the default is rounded up to equal shares for the workers.
            workers = values.get("workers", declared["workers"].default) or 1
            count = values.get("num_envs", declared["num_envs"].default)
            values["num_envs"] = math.ceil(count / workers) * workers
        try:
            return algorithm.config(**values)
        except UsageError as error:
            if preset == NONE:
                raise
            self.config(NONE, **found)  # This raises if the preset has no part in the fault.
            raise UsageError(
                f"{error}. Some of these values are from the preset {preset}, which --preset none "
                "leaves out"
            ) from None

    def _value_of(self, name: str) -> Any:
        """As the user gave it, or None."""
        return self.keywords.get(name, self.file.settings.get(name))

    def _number_of(self, name: str) -> float | None:
        """None if the user gave none, or a wrong one, which `config` reports in its turn."""
        with suppress(UsageError):
            setting = settings_of(find_algorithm(self.algo).config)[name]
            return setting.convert(self._value_of(name))
        return None

    def _is_on(self, option: str) -> bool:
        return str(self._value_of(option)).casefold() not in (NONE, "false")

    def _implied(self, table: dict[str, Any]) -> dict[str, Any]:
        """What noisy layers and atoms call for, in place of what the preset's `table` has."""
        config = find_algorithm(find_algorithm(self.algo).presets or self.algo).config
        # A class of the user's may mean something else by these names.
        is_dqn, implied = config in (DQNConfig, CQLConfig), dict[str, Any]()
        if is_dqn and self._is_on("noisy"):
            implied |= {"epsilon_start": 0.0, "epsilon_end": 0.0}
        if config is XQCConfig or (is_dqn and self._is_on("atoms")):
            has_scale = any(
                self._is_on(name) if name in self.given else name in table
                for name in _FIXING_THE_SCALE
            )
            # The range is listed so that the one of `init_from` can take its place.
            implied |= {name: table.get(name) for name in ("min_return", "max_return")}
            implied["normalize_reward"] = not has_scale
        return implied

    def _shipped(self, preset: str) -> dict[str, Any]:
        table = presets_of(self.algo).get(preset, {})
        if self.given & IN_REWARD_UNITS:
            table.pop("normalize_reward", None)
        table |= self._implied(table)
        if "learn_inner_lr" in table and self._number_of("inner_steps") == 0:
            del table["learn_inner_lr"]  # It would have nothing to learn from.
        if (self._number_of("steps") or math.inf) <= table.get("learning_starts", 0):
            # The run would end within the preset's warm-up, having learned nothing.
            declared = settings_of(find_algorithm(self.algo).config)
            table["learning_starts"] = declared["learning_starts"].default
        if "init_from" in self.given and "normalize_obs" in self.inherited:
            # The default preset may have chosen it for those weights.
            table["normalize_obs"] = None
        return {name: self.inherited.get(name, value) for name, value in table.items()}


def layer_config(
    algo: str,
    env: str,
    *,
    family: str | None = None,
    preset: str | None = None,
    file: ConfigFile = NO_FILE,
    keywords: Mapping[str, Any],
) -> RunConfig:
    layers = Layers(algo=find_algorithm(algo).name, file=file, keywords=keywords, preset=preset)
    return layers.config(layers.choose_preset(env, family))
