"""Each library's way to train one workload. Every peer takes its settings from fastrl's config."""

import contextlib
import io
import tempfile
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import programs

import fastrl
from fastrl.config import DQNConfig, PPOConfig
from fastrl.config.off_policy import OffPolicyConfig

WORKLOADS = Path(__file__).parent / "workloads"


@dataclass(frozen=True)
class Workload:
    name: str
    algo: str
    env: str
    config: Any

    @classmethod
    def read(cls, name: str) -> "Workload":
        """By public names alone, since the release's process also runs this."""
        settings = tomllib.loads((WORKLOADS / f"{name}.toml").read_text("utf-8"))
        algo, env, _ = (settings.pop(key) for key in ("algo", "env", "preset"))
        settings["device"] = "cpu"  # For every contender, where auto would give only ours a GPU.
        return cls(name, algo, env, getattr(fastrl.config, f"{algo.upper()}Config")(**settings))

    def with_settings(self, **settings: Any) -> "Workload":
        return replace(self, config=replace(self.config, **settings))

    @property
    def is_atari(self) -> bool:
        return self.name == "ppo-atari"


class Result(NamedTuple):
    steps: int
    gradient_steps: int
    seconds: float


Trainer = Callable[[], Result]  # Each call trains for the workload's steps.


def fastrl_trainer(
    workload: Workload, threads: int | None, *, prefix: str = "", encoder: Any = None
) -> Trainer:
    """With the prefix `gym:`, it steps the envs that Stable-Baselines3 does."""
    # Gymnasium's games need wrappers, which an id cannot name.
    needs_wrappers = prefix and workload.is_atari
    env = partial(baselines_envs, workload) if needs_wrappers else prefix + workload.env

    def train() -> Result:
        with tempfile.TemporaryDirectory() as out:
            summary = fastrl.train(
                workload.algo,
                env,
                config=workload.config,
                preset="none",  # Or Pong's would shrink the frames.
                encoder=encoder,
                out=out,
                threads=threads,
                eval_every=0,
                eval_episodes=1,
                checkpoint_every=0,
                log_every=workload.config.steps,
            ).summary
        return Result(summary["env_steps"], summary["gradient_steps"], summary["train_seconds"])

    return train


def timed_ppo(env: Any, **settings: Any) -> tuple[int, float]:
    """The steps and seconds of a run that has no preset, and only trains."""
    quiet = {"eval_every": 0, "eval_episodes": 1, "checkpoint_every": 0, "log_every": 10**9}
    with tempfile.TemporaryDirectory() as out:
        summary = fastrl.train("ppo", env, out=out, preset="none", **quiet, **settings).summary
    return summary["env_steps"], summary["train_seconds"]


def envpool_alone(workload: Workload, threads: int, *, batches: int) -> Trainer:
    """Steps with actions like those of an untrained policy, and learns nothing.

    It steps asynchronously, with the envs in that many `batches`.
    """
    import envpool

    count = workload.config.num_envs
    size = count // batches
    pool = envpool.make_gymnasium(
        workload.env, num_envs=count, batch_size=size, num_threads=threads
    )
    shape = workload.config.steps // size, size, *pool.action_space.shape
    actions = np.random.default_rng(0).standard_normal(shape).clip(-1, 1)
    pool.async_reset()

    def step() -> Result:
        start = time.perf_counter()
        for action in actions:
            pool.send(action, pool.recv()[-1]["env_id"])
        return Result(len(actions) * size, 0, time.perf_counter() - start)

    return step


def gymnasium_alone(workload: Workload, threads: int | None) -> Trainer:
    """Steps one env with random actions, which are drawn beforehand, and learns nothing."""
    import gymnasium

    env = gymnasium.make(workload.env)
    actions = [env.action_space.sample() for _ in range(workload.config.steps)]

    def step() -> Result:
        env.reset(seed=0)
        start = time.perf_counter()
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return Result(len(actions), 0, time.perf_counter() - start)

    return step


def baselines_settings(workload: Workload) -> dict[str, Any]:
    """Keywords that Stable-Baselines3 and SBX share."""
    config = workload.config
    settings = {
        "learning_rate": config.lr,
        "gamma": config.gamma,
        "device": config.device,
        "seed": 0,
    }
    settings["policy_kwargs"] = {"net_arch": list(config.hidden)}
    if not isinstance(config, OffPolicyConfig):
        settings["n_steps"] = config.horizon
        if isinstance(config, PPOConfig):
            settings |= {"batch_size": config.minibatch_size, "n_epochs": config.epochs}
        return settings
    if isinstance(config, DQNConfig):
        settings["target_update_interval"] = config.target_every
    return settings | {
        "batch_size": config.batch_size,
        "learning_starts": config.learning_starts,
        "train_freq": config.train_every,
        "gradient_steps": config.gradient_steps,
    }


def baselines_envs(workload: Workload) -> Any:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if not workload.is_atari:
        return make_vec_env(workload.env, workload.config.num_envs)
    import ale_py  # noqa: F401  Registers the games.

    game = workload.env.replace("-v5", "NoFrameskip-v4")
    return VecFrameStack(make_atari_env(game, workload.config.num_envs), 4)


def _timed_learning(model: Any, steps: int, gradient_steps: Callable[[], int]) -> Trainer:
    def train() -> Result:
        before, start = gradient_steps(), time.perf_counter()
        model.learn(steps)
        done = gradient_steps() - before  # For JAX, this also waits for queued work.
        return Result(model.num_timesteps, done, time.perf_counter() - start)

    return train


def _count_steps(optimizer: Any) -> Callable[[], int]:
    calls: list[None] = []
    optimizer.register_step_post_hook(lambda *_: calls.append(None))
    return calls.__len__


def sb3_trainer(workload: Workload, threads: int) -> Trainer:
    import stable_baselines3
    import torch

    torch.set_num_threads(threads)
    model = getattr(stable_baselines3, workload.algo.upper())(
        "CnnPolicy" if workload.is_atari else "MlpPolicy",
        baselines_envs(workload),
        **baselines_settings(workload),
    )
    optimizer = getattr(model, "critic", model.policy).optimizer
    return _timed_learning(model, workload.config.steps, _count_steps(optimizer))


def recurrent_sb3_trainer(workload: Workload, threads: int) -> Trainer:
    import sb3_contrib
    import torch

    torch.set_num_threads(threads)
    settings = baselines_settings(workload)
    settings["policy_kwargs"]["lstm_hidden_size"] = workload.config.memory_size
    envs = baselines_envs(replace(workload, env=workload.env.removeprefix("gym:")))
    model = sb3_contrib.RecurrentPPO("MlpLstmPolicy", envs, **settings)
    return _timed_learning(model, workload.config.steps, _count_steps(model.policy.optimizer))


def sbx_trainer(workload: Workload, threads: int) -> Trainer:
    import os

    if threads == 1:
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    import sbx

    model = getattr(sbx, workload.algo.upper())(
        "MlpPolicy", baselines_envs(workload), **baselines_settings(workload)
    )
    state = "actor_state" if workload.algo == "ppo" else "qf_state"
    model.learn(
        2 * workload.config.num_envs * getattr(workload.config, "train_every", 1)
    )  # Compiles.
    return _timed_learning(
        model, workload.config.steps, lambda: int(getattr(model.policy, state).step)
    )


def rltools_trainer(workload: Workload, threads: int) -> Trainer:
    """SAC on Pendulum alone. Its Python package is only the way to get its headers."""
    import scipy_openblas32 as openblas

    config, libraries = workload.config, openblas.get_lib_dir()
    headers = Path(find_spec("rltools").origin).parent / "external/rl_tools/include"
    (width,) = set(config.hidden)
    macros = {
        "WORKLOAD_STEPS": config.steps,
        "WORKLOAD_BATCH_SIZE": config.batch_size,
        "WORKLOAD_WIDTH": width,
        "WORKLOAD_HIDDEN_LAYERS": len(config.hidden),
        "RL_TOOLS_BACKEND_ENABLE_OPENBLAS": 1,
        "cblas_sgemm": "scipy_cblas_sgemm",  # That build of OpenBLAS prefixes its names.
    }
    seconds = programs.build(
        "rltools_sac",
        *(f"-D{name}={value}" for name, value in macros.items()),
        *("-ffast-math", "-DNDEBUG", f"-isystem{headers}"),
        *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", f"-l{openblas.get_library()}"),
    )
    return lambda: Result(config.steps, config.steps, seconds(OPENBLAS_NUM_THREADS=str(threads)))


def rl_games_trainer(workload: Workload, threads: int) -> Trainer:
    from rl_games.torch_runner import Runner

    config, runner, logs = workload.config, Runner(), tempfile.TemporaryDirectory()
    with contextlib.redirect_stdout(io.StringIO()):
        runner.load({"params": _rl_games_settings(workload, threads, logs.name)})
        agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    agent.init_tensors()
    agent.obs = agent.env_reset()
    gradient_steps = _count_steps(agent.optimizer)
    rollouts = -(-config.steps // agent.batch_size)

    def train(logs: object = logs) -> Result:  # The folder lives as long as the agent.
        before, start = gradient_steps(), time.perf_counter()
        for _ in range(rollouts):
            agent.update_epoch()
            agent.train_epoch()
        seconds = time.perf_counter() - start
        return Result(rollouts * agent.batch_size, gradient_steps() - before, seconds)

    return train


def _rl_games_settings(workload: Workload, threads: int, folder: str) -> dict[str, Any]:
    config, default = workload.config, {"name": "default"}
    gaussian = {
        "mu_activation": "None",
        "sigma_activation": "None",
        "mu_init": default,
        "sigma_init": {"name": "const_initializer", "val": 0},
        "fixed_sigma": True,
    }
    return {
        "seed": 1,
        "torch_threads": threads,
        "algo": {"name": "a2c_continuous"},
        "model": {"name": "continuous_a2c_logstd"},
        "network": {
            "name": "actor_critic",
            "separate": True,
            "space": {"continuous": gaussian},
            "mlp": {"units": list(config.hidden), "activation": "tanh", "initializer": default},
        },
        "config": {
            "name": workload.name,
            "train_dir": folder,
            "device": "cpu",
            "env_name": "envpool",
            "env_config": {"env_name": workload.env, "env_type": "gymnasium"},
            "num_actors": config.num_envs,
            "horizon_length": config.horizon,
            "minibatch_size": config.minibatch_size,
            "mini_epochs": config.epochs,
            "learning_rate": config.lr,
            "lr_schedule": None,
            "gamma": config.gamma,
            "tau": config.gae_lambda,
            "e_clip": config.clip,
            "clip_value": False,
            "critic_coef": 2 * config.value_coef,
            "entropy_coef": config.entropy_coef,
            "truncate_grads": True,
            "grad_norm": config.max_grad_norm,
            "normalize_advantage": True,
            "normalize_input": False,
            "value_bootstrap": True,
            "bounds_loss_coef": 0.0,
            "reward_shaper": {"scale_value": 1},
        },
    }
