"""What `learning.py` trains."""

from typing import Any, NamedTuple

ASYNC = (("collect", "async"),)
BF16 = (("precision", "bf16"),)
RAINBOW = ("atoms", 21), ("noisy", True)
TQC = (("quantiles", 25),)
NAMES = {RAINBOW: "Rainbow", TQC: "TQC"}


class Row(NamedTuple):
    algo: str
    env: str
    published: str = ""
    seeds: int = 5
    settings: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        if self.settings in NAMES:
            return f"{NAMES[self.settings]} {self.env}"
        return " ".join([self.algo, self.env, *(f"{key}={value}" for key, value in self.settings)])

    @property
    def by_success(self) -> bool:
        return self.env.startswith("Fetch")

    @property
    def form(self) -> str:
        if self.env.startswith("MiniGrid"):
            return ".2f"
        return ".1f" if self.env == "Pong-v5" else ",.0f"


# The chart has too few colours for these.
UNCHARTED = [Row(algo, "CartPole-v1") for algo in ("vpg", "trpo", "reps", "a3c")]
PRESETS = [
    Row("ppo", "CartPole-v1", "500 at 100k"),
    Row("a2c", "CartPole-v1", "500 at 500k"),
    Row("dqn", "CartPole-v1", "500 at 50k"),
    Row("pqn", "CartPole-v1", "CleanRL 495 at 500k"),
    Row("dqn", "CartPole-v1", settings=RAINBOW),
    Row("ppo", "Acrobot-v1", "-74 at 1M"),
    Row("dqn", "Acrobot-v1", "-77 at 100k"),
    Row("pqn", "Acrobot-v1", "CleanRL -96 at 500k"),
    Row("dqn", "Acrobot-v1", settings=RAINBOW),
    Row("ppo", "Pendulum-v1", "-172 at 100k"),
    *(Row(algo, "Pendulum-v1", "-152 at 20k") for algo in ("ddpg", "td3")),
    Row("sac", "Pendulum-v1", "-157 at 20k"),
    Row("sac", "Pendulum-v1", settings=TQC),
    Row("xqc", "Pendulum-v1"),
    Row("ppo", "LunarLander-v3", "242 at 1M (v2)"),
    Row("dqn", "LunarLander-v3", "154 at 100k (v2)"),
    *(Row(algo, "FetchReach-v4") for algo in ("ddpg", "sac")),
    Row("ppo", "Hopper-v5", "2,410 at 1M (v3)"),
    *UNCHARTED,
    Row("ddpg", "LunarLanderContinuous-v3", "230 at 300k (v2)"),
    Row("td3", "LunarLanderContinuous-v3", "207 at 300k (v2)"),
    Row("sac", "LunarLanderContinuous-v3", "260 at 500k (v2)"),
    Row("ppo", "HalfCheetah-v5", "5,819 at 1M (v3); CleanRL 1,443 at 1M (v4)"),
    Row("td3", "HalfCheetah-v5", "CleanRL 9,583 at 1M (v4)", seeds=3),
    Row("ppo", "Walker2d-v5", "3,479 at 1M (v3)"),
    Row("ppo", "Pong-v5", "rl_games 20 at about 1.5M", seeds=1),
]
# Envs that have no preset of their own.
FAMILIES = [
    Row(algo, env, seeds=3, settings=(("steps", *steps),) if steps else ())
    for algo, env, *steps in [
        *((algo, "MountainCar-v0") for algo in ("ppo", "dqn")),
        *((algo, "MountainCarContinuous-v0") for algo in ("ddpg", "td3", "sac")),
        *((algo, "BipedalWalker-v3") for algo in ("ppo", "sac")),
        ("ppo", "InvertedDoublePendulum-v5", 300_000),
        ("ppo", "CheetahRun-v1"),
        *((algo, "CartpoleSwingup-v1", 100_000) for algo in ("td3", "sac")),
        *((algo, "MiniGrid-DoorKey-5x5-v0") for algo in ("ppo", "dqn")),
        *((algo, "FetchPush-v4", 200_000) for algo in ("ddpg", "td3", "sac")),
    ]
]
VARIANTS = [
    *(Row(algo, "Pendulum-v1", settings=ASYNC) for algo in ("ppo", "sac")),
    Row("ppo", "LunarLander-v3", settings=ASYNC),
    Row("dqn", "LunarLander-v3", settings=ASYNC, seeds=3),
    *(Row(algo, "Pendulum-v1", settings=BF16) for algo in ("ppo", "sac")),
    Row("ppo", "LunarLander-v3", settings=BF16),
    Row("ddpg", "FetchReach-v4", settings=(("her", None),)),
]
