"""The algorithms by name. launch.py has their learners, which keeps torch out of here."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from fastrl.config.base import CriticSettings, RunConfig
from fastrl.config.continuous import DDPGConfig, SACConfig, TD3Config, XQCConfig
from fastrl.config.memory import ReplayMemorySettings
from fastrl.config.meta import MAMLConfig
from fastrl.config.off_policy import DQNConfig, OffPolicyConfig
from fastrl.config.offline import BCConfig, CQLConfig, TD3BCConfig
from fastrl.config.on_policy import A2CConfig, A3CConfig, PPOConfig, PQNConfig, RolloutConfig
from fastrl.config.policy_search import REPSConfig, TRPOConfig, VPGConfig
from fastrl.config.settings import respelt, settings_of
from fastrl.errors import UsageError, unknown_name
from fastrl.spec import BoxActions, EnvSpec, MixedActions

ActionKind: TypeAlias = Literal["discrete", "multi-discrete", "continuous", "unbounded", "mixed"]
_UNMIXED: tuple[ActionKind, ...] = "discrete", "multi-discrete", "continuous", "unbounded"
_ANY = get_args(ActionKind)

_NEEDS_BOUNDS = ": it stretches tanh over their range, which must be finite in float32"
_NEEDS_BOUNDS += ", so give the action space bounds"


@dataclass(frozen=True)
class Algorithm:
    """Describes an algorithm for `register`.

    Args:
        name: The name used in `train` and on the command line.
        config: The config class. Its base class selects the training loop.
        learner: The learner class, or "module:class". None selects the built-in learner for the
            config.
        actions: The supported action spaces, among "discrete", "multi-discrete", "continuous",
            "unbounded" and "mixed". By default all but "mixed".
        presets: The name of another algorithm whose presets to use.
    """

    name: str
    config: type[RunConfig]  # Decides which loop trains the learner.
    # A class, or "module:class". None is the one that fastrl ships for the config.
    learner: type | str | None
    actions: tuple[ActionKind, ...] = _UNMIXED
    presets: str | None = None

    def require_fit(self, spec: EnvSpec, env: str) -> None:
        kind = "discrete" if spec.actions.width == 1 else "multi-discrete"
        if isinstance(spec.actions, BoxActions):
            kind = "continuous" if spec.actions.bounded().all() else "unbounded"
        elif isinstance(spec.actions, MixedActions):
            kind = "mixed"
        if kind not in self.actions:
            fitting = [name for name, other in ALGORITHMS.items() if kind in other.actions]
            reason = _NEEDS_BOUNDS if kind == "unbounded" and "continuous" in self.actions else ""
            raise UsageError(
                f"{self.name} does not fit the {kind} actions of {env}{reason}; "
                f"these do: {', '.join(fitting)}"
            )


ALGORITHMS: dict[str, Algorithm] = {}
# A program may have taken one of these names before fastrl did, and then keeps it.
_YIELDING = {
    "pqn": Algorithm("pqn", PQNConfig, None, ("discrete",)),
    "xqc": Algorithm("xqc", XQCConfig, None, ("continuous",)),
}


def register(algorithm: Algorithm) -> None:
    """Registers an algorithm by name, for the current process.

    Args:
        algorithm: An `Algorithm` whose name is not yet registered.

    Raises:
        UsageError: If the name is taken, or the config does not derive from a supported base such
            as `OnPolicyConfig`.
    """
    if ALGORITHMS.get(algorithm.name) not in (None, _YIELDING.get(algorithm.name)):
        raise UsageError(f"an algorithm named {algorithm.name!r} is already registered")
    if not issubclass(algorithm.config, RolloutConfig | OffPolicyConfig | BCConfig | MAMLConfig):
        raise UsageError("an algorithm's config must derive from one such as OnPolicyConfig")
    if (owner := algorithm.presets) is not None:
        if owner not in ALGORITHMS:
            raise unknown_name("algorithm in presets", owner, ALGORITHMS)
        if not issubclass(algorithm.config, base := ALGORITHMS[owner].config):
            raise UsageError(
                f"to take {owner}'s presets, the config must derive from {base.__name__}"
            )
    ALGORITHMS[algorithm.name] = algorithm


def is_replaced(name: str) -> bool:
    """Whether a user's algorithm has taken this name over from one of fastrl's."""
    return name in _YIELDING and ALGORITHMS.get(name) != _YIELDING[name]


def refuse_network_setting(algorithm: Algorithm, name: str) -> None:
    """Raises for a setting of memory or critics that only other algorithms have, and names them."""
    if name in settings_of(ReplayMemorySettings) | settings_of(CriticSettings):
        offline = CQLConfig, TD3BCConfig
        online = (each for each in ALGORITHMS.values() if each.config not in offline)
        others = [each.name for each in online if name in settings_of(each.config)]
        if name not in settings_of(algorithm.config):
            raise UsageError(f"{algorithm.name} has no {name}; these do: {', '.join(others)}")


def find_algorithm(name: str) -> Algorithm:
    if not isinstance(name, str) or (known := respelt(name, ALGORITHMS)) not in ALGORITHMS:
        raise unknown_name("algorithm", str(name), ALGORITHMS)
    return ALGORITHMS[known]


register(Algorithm("ppo", PPOConfig, None, _ANY))
register(Algorithm("a2c", A2CConfig, None, _ANY))
register(Algorithm("a3c", A3CConfig, None, _ANY))
register(Algorithm("dqn", DQNConfig, None, ("discrete",)))
register(_YIELDING["pqn"])
register(Algorithm("ddpg", DDPGConfig, None, ("continuous",)))
register(Algorithm("td3", TD3Config, None, ("continuous",)))
register(Algorithm("sac", SACConfig, None, ("continuous",)))
register(_YIELDING["xqc"])
register(Algorithm("vpg", VPGConfig, None, _ANY))
register(Algorithm("trpo", TRPOConfig, None, _ANY))
register(Algorithm("reps", REPSConfig, None, _ANY))
register(Algorithm("maml", MAMLConfig, None, _ANY))
register(Algorithm("bc", BCConfig, None, _ANY))
register(Algorithm("cql", CQLConfig, None, ("discrete",)))
register(Algorithm("td3bc", TD3BCConfig, None, ("continuous",)))
