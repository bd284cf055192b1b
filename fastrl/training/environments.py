"""Opens a run's environments, for training or for evaluation."""

from typing import Any

from fastrl.collect.evaluation import Evaluation, play
from fastrl.config.base import RunConfig
from fastrl.envs import Envs, EnvSource, make_envs
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.runs.machine import usable_cores
from fastrl.training.seeds import Stream

MAX_EVALUATION_ENVS = 20
# A deterministic policy can circle for ever in an environment that has no time limit.
FALLBACK_EPISODE_LIMIT = 100_000


def open_training_envs(source: EnvSource, config: RunConfig) -> Envs:
    seed = Stream.ENVS.seed(config.seed)
    return _open(source, config, config.num_envs, seed=seed, info_keys=config.log_info)


def evaluate_policy(
    policy: Policy, source: EnvSource, config: RunConfig, stream: Stream
) -> Evaluation:
    """On new environments, since EnvPool can only be seeded when it is made."""
    episodes, seed = config.eval_episodes, stream.seed(config.seed)
    count = min(episodes, MAX_EVALUATION_ENVS)
    envs = _open(source, config, count, seed=seed, evaluation=True)
    if envs.episode_limit is None:
        envs.close()
        limit = FALLBACK_EPISODE_LIMIT
        envs = _open(source, config, count, seed=seed, evaluation=True, max_episode_steps=limit)
    with envs:
        if envs.spec != policy.spec:
            raise UsageError(f"the policy is for {policy.spec}, but {envs.name} is {envs.spec}")
        return play(policy, envs, episodes)


def _open(source: EnvSource, config: RunConfig, num_envs: int, **more: Any) -> Envs:
    return make_envs(
        source,
        num_envs=num_envs,
        threads=config.threads or usable_cores(),
        workers=min(config.env_workers, num_envs),
        options=config.env_option,
        history=config.history,
        **{"max_episode_steps": config.max_episode_steps, **more},
    )
