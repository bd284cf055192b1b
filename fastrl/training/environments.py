"""Opens a run's environments, for training or for evaluation."""

from typing import Any

from fastrl.collect.evaluation import Evaluation, play
from fastrl.config.base import RunConfig
from fastrl.envs import Envs, EnvSource, canonical_name, env_family, make_envs
from fastrl.errors import UsageError
from fastrl.nets.policy import Policy
from fastrl.training.seeds import Stream
from fastrl.training.threads import env_cores

MAX_EVALUATION_ENVS = 20
# A deterministic policy can circle for ever in an environment that has no time limit.
FALLBACK_EPISODE_LIMIT = 100_000


def open_training_envs(source: EnvSource, config: RunConfig) -> Envs:
    settings = {"seed": Stream.ENVS.seed(config.seed), "info_keys": config.log_info}
    if config.collect == "async":
        is_pool = env_family(canonical_name(source)) is not None
        # A pool waits for whole batches, so one steps while the policy acts on the other.
        # Workers hand over all that is ready, so they need not wait for any number.
        settings["batch_size"] = config.env_batch or (
            max(1, config.num_envs // 2) if is_pool else 1
        )
        if config.env_workers is None and not is_pool:
            settings["workers"] = env_cores(config)
    return _open(source, config, config.num_envs, **settings)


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
    settings = {
        "threads": config.env_threads or env_cores(config),
        "workers": config.env_workers or 0,
        "options": config.env_option,
        "history": config.history,
        "max_episode_steps": config.max_episode_steps,
    }
    return make_envs(source, num_envs=num_envs, **settings | more)
