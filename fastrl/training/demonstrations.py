"""Plays a stored policy in order to keep its episodes."""

from dataclasses import replace

from fastrl.config.base import RunConfig
from fastrl.datasets.dataset import Dataset
from fastrl.datasets.playing import roll_out
from fastrl.envs import EnvSource
from fastrl.nets.policy import Policy
from fastrl.training.environments import Evaluator
from fastrl.training.streams import Stream


def demonstrate(
    policy: Policy, env: EnvSource, config: RunConfig, episodes: int, *, sample: bool = False
) -> list[Dataset]:
    """In environments like those of an evaluation, but on seeds that none uses."""
    config = replace(config, eval_episodes=episodes, history=policy.spec.history)
    rng = Stream.ACTOR.rng(config.seed) if sample else None
    with Evaluator(policy, env, config).open(Stream.ENVS) as envs:
        return roll_out(policy, envs, episodes, rng)
