"""Settings for environments with several agents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fastrl.config.settings import setting, settings_of, value_unless_redeclared

_OF_THE_POOL = "opponents", "opponent_share", "snapshot_every"


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    """A mixin for the algorithms that step their own envs."""

    agent_index: bool = setting(False, "With several agents, show the policy which one it plays.")
    self_play: Literal["auto", "on", "off"] = setting(
        "auto",
        "Whether the agents are opponents. auto plays the env briefly, to see if it is zero-sum.",
    )
    opponents: int = setting(
        8, "In self-play, how many earlier policies are kept to play against.", low=0, high=1000
    )
    opponent_share: float = setting(
        0.25, "In self-play, the share of the envs that play an earlier policy.", low=0, high=1
    )
    snapshot_every: int | None = setting(
        None,
        "In self-play, steps between snapshots of the policy; by default a twentieth of the run.",
        low=1,
    )

    @staticmethod
    def of(config: object) -> "AgentSettings":
        """With the default for any that the config lacks, or means something else by."""
        names = settings_of(AgentSettings)
        return AgentSettings(
            **{n: value_unless_redeclared(config, AgentSettings, n) for n in names}
        )

    def agent_cautions(self, *, has_agents: bool) -> Iterator[str]:
        changed = [name for name, x in vars(self).items() if x != getattr(AgentSettings, name)]
        for name in changed:
            if not has_agents:
                yield f"{name} has no effect on an env with one agent."
            elif name in _OF_THE_POOL and self.self_play == "off":
                yield f"{name} has no effect without self-play; give --self-play on."
