"""`fastrl resume`."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

from fastrl.cli.flags import EnvOptions, given_settings, named_function, parse, with_settings
from fastrl.config.base import CHANGEABLE, RunConfig


@dataclass(frozen=True)
class _Flags:
    """Continue a run from its last checkpoint. Settings that are left out stay as they were."""

    run: Positional[Path]
    """The run folder."""
    fresh_episodes: FlagCreatePairsOff[bool] = False
    """Start new episodes at once, instead of replaying the old ones to go on exactly."""
    env: str | None = None
    """A run on your own env needs it named again."""
    env_option: EnvOptions = ()
    encoder: str | None = None
    """module:name of the encoder that the run was trained with."""
    goal_reward: str | None = None
    """module:name of the goal reward that the run was trained with."""


def resume(arguments: list[str]) -> None:
    """Continue a run, or extend it."""
    schema = with_settings(_Flags, RunConfig, only=CHANGEABLE)
    flags = parse(schema, arguments, "fastrl resume")
    from fastrl.api import training
    from fastrl.cli.display import progress_display

    with progress_display() as display:
        training.resume(
            flags.run,
            env=flags.env,
            encoder=named_function(flags.encoder, "encoder"),
            goal_reward=named_function(flags.goal_reward, "goal reward"),
            callbacks=[display],
            fresh_episodes=flags.fresh_episodes,
            **given_settings(flags, RunConfig, arguments),
        )
