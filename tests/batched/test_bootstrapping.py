"""The probe's value shows whether a time limit bootstraps from the true final observation."""

import pytest
import torch
from batched_envs import KINDS, OWN_VALUE, PAY, TRUE_VALUE, IsaacLab, RslRl
from inline_ray import run_workers_inline

from fastrl.algorithms.reps import solve_dual
from fastrl.api.training import make_job
from fastrl.launch import open_loop

COMMON = {"gamma": 0.9, "hidden": [], "num_envs": 12, "threads": 1, "eval_every": 0}
ROLLOUT = {"steps": 9000, "horizon": 5, "lr": 0.05, "lr_schedule": "linear"}
REPLAY = {"steps": 4000, "learning_starts": 100, "train_every": 6, "batch_size": 32, "lr": 0.02}
REPLAY |= {"lr_schedule": "linear"}
SETTINGS = {
    "ppo": ROLLOUT | {"epochs": 2, "normalize_value": True},
    "a2c": ROLLOUT | {"optimizer": "adam"},
    "a3c": ROLLOUT | {"optimizer": "adam", "workers": 1},
    "vpg": ROLLOUT,
    "pqn": ROLLOUT | {"epochs": 2},
    "trpo": ROLLOUT | {"cg_steps": 1},
    "dqn": REPLAY | {"target_every": 24},
    **{algo: REPLAY | {"tau": 0.5, "env_option": {"continuous": True}} for algo in ("td3", "ddpg")},
    "sac": REPLAY
    | {
        "tau": 0.5,
        "temperature": 1e-6,
        "learn_temperature": False,
        "env_option": {"continuous": True},
    },
}


def job_for(algo, env, **settings):
    return make_job(algo, env, None, "none", None, None, COMMON | settings)


def learned_values(algo, env, **settings):
    job = job_for(algo, env, **SETTINGS[algo] | settings)
    with open_loop(job) as loop, torch.no_grad():
        with torch.enable_grad():
            while loop.steps < job.config.steps:
                loop.advance()
        learner, obs = loop.learner, dict.fromkeys(loop.spec.fields, torch.eye(3))
        if algo in ("dqn", "pqn"):
            return learner.policy(obs).values.mean(1).tolist()
        if hasattr(learner, "critics"):
            return learner.critics.first(learner.critics.inputs(obs), torch.zeros(3, 1)).tolist()
        returns = getattr(learner, "objective", learner).estimator._returns
        return (learner.network.value(obs) / returns.scale + returns.mean).tolist()


def expected(first):
    return pytest.approx([first, *PAY[1:]], abs=0.1)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_in_each_convention(kind, algo):
    assert learned_values(algo, kind) == expected(TRUE_VALUE)


@pytest.mark.parametrize("algo", ["a2c", "vpg", "trpo", "pqn", "ddpg", "td3", "sac"])
def test_in_each_other_algorithm(algo):
    assert learned_values(algo, IsaacLab) == expected(TRUE_VALUE)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("a2c", {"collect": "async"}),
        ("dqn", {"collect": "async", "target": "sarsa"}),
        ("dqn", {"target": "sarsa"}),
        ("dqn", {"n_step": 3, "replay": "prioritized"}),
        ("ppo", {"workers": 2}),
        ("a3c", {}),
        ("dqn", {"workers": 2, "sync_every": 4, "target": "sarsa"}),
    ],
    ids=str,
)
def test_in_each_collector(algo, settings, monkeypatch):
    run_workers_inline(monkeypatch)
    assert learned_values(algo, KINDS["SAME_STEP"], **settings) == expected(TRUE_VALUE)


@pytest.mark.parametrize(("algo", "env"), [("ppo", IsaacLab), ("dqn", RslRl)])
def test_a_lost_final_observation_gives_the_steps_own_value_and_one_warning(algo, env, caplog):
    assert learned_values(algo, env, env_option={"keeps_final": False}) == expected(OWN_VALUE)
    assert caplog.text.count("bootstraps from the value of the step before") == 1


def test_reps_takes_the_features_of_the_final_observation(monkeypatch):
    changes = []

    def note(reward, change, **settings):
        changes.append(change[reward.float() == PAY[0], :3])
        return solve_dual(reward, change, **settings)

    monkeypatch.setattr("fastrl.algorithms.reps.solve_dual", note)
    with open_loop(job_for("reps", IsaacLab, horizon=8, compile="off")) as loop:
        loop.advance()
    assert changes[0].unique(dim=0).tolist() == [pytest.approx([-1, 0, 0.9])]
