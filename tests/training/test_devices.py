"""Choosing a device, and whole runs with the emulator in the GPU's place."""

import json
import logging
import threading
import time

import pytest
import torch
from learners import weights_of
from placed_learners import emulate_gpu
from stored_runs import StopAt, assert_same_learner
from toy_datasets import write_npz

import fastrl
from fastrl.config.off_policy import DQNConfig
from fastrl.cuda import NOT_BUILT, missing, missing_for_torch
from fastrl.cuda.placement import OnDevice
from fastrl.engine.graphed import GraphedPass

SMALL = {"hidden": (8,), "num_envs": 2, "steps": 96, "log_every": 48}
PPO = SMALL | {"horizon": 16, "epochs": 2, "minibatch_size": 16, "normalize_obs": True}
REPLAY = SMALL | {"learning_starts": 48, "batch_size": 8, "train_every": 4, "normalize_obs": True}
ENCODER = {"encoder": lambda spec: torch.nn.Linear(4, 4)}  # It acts on the device, as CNNs do.


@pytest.fixture
def emulated(monkeypatch):
    return emulate_gpu(monkeypatch)


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.cuda)])
def either(request):
    if request.param == "emulator":
        request.getfixturevalue("emulated")
    elif lacks := missing():
        pytest.skip(", and ".join(lacks))


@pytest.mark.parametrize(("algo", "settings"), [("bc", {}), ("cql", {"replay": "prioritized"})])
def test_a_run_on_a_dataset_resumes_exactly_on_a_device(either, train, tmp_path, algo, settings):
    settings = settings | {"device": "cuda", "hidden": (8,), "batch_size": 4, "log_every": 2}
    settings |= {"dataset": write_npz(tmp_path / "d.npz"), "normalize_obs": True}
    resumed = fastrl.resume(train(algo, None, steps=8, callbacks=[StopAt(4)], **settings))
    assert_same_learner(resumed, train(algo, None, steps=8, **settings))


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", "CartPole-v1", PPO),
        ("vpg", "CartPole-v1", SMALL | {"horizon": 24, "entropy_in": "reward", "entropy_coef": 1}),
        ("trpo", "Pendulum-v1", SMALL | {"horizon": 24, "cg_damping": 1}),
        ("reps", "CartPole-v1", SMALL | {"horizon": 48, "dual_l2": 1}),
        ("maml", "PointNavigation-v0", SMALL | {"tasks": 2, "episodes": 2, "learn_inner_lr": True}),
        ("sac", "Pendulum-v1", REPLAY | {"replay": "prioritized"}),
        ("td3", "Pendulum-v1", REPLAY | {"parameter_noise": 0.1}),
        ("dqn", "CartPole-v1", REPLAY | ENCODER | {"parameter_noise": 0.1}),
    ],
)
def test_a_run_ends_as_on_the_host_and_its_policy_is_there(train, either, algo, env, settings):
    here = train(algo, env, device="cpu", **settings)
    there = train(algo, env, device="cuda", compile="auto", **settings)
    assert there.summary["compile"] == "jit"
    assert there.policy.place.is_host
    torch.testing.assert_close(
        weights_of(there.policy), weights_of(here.policy), atol=1e-4, rtol=1e-5
    )
    loaded = fastrl.load_policy(there, encoder=settings.get("encoder"))
    assert torch.equal(weights_of(loaded), weights_of(there.policy))


@pytest.mark.parametrize(
    ("algo", "settings"), [("ppo", PPO), ("dqn", REPLAY), ("dqn", REPLAY | ENCODER)]
)
def test_async_runs(train, either, algo, settings):
    first = []

    class KeepFirst(fastrl.Callback):
        def on_start(self, run):
            first.append(run.policy.head.output.weight.clone())

    options = {"device": "cuda", "compile": "auto", "collect": "async", "callbacks": [KeepFirst()]}
    run = train(algo, "CartPole-v1", **options, **settings)
    assert run.summary["status"] == "finished"
    assert not torch.equal(run.policy.head.output.weight, first[0])


def test_a_buffer_that_does_not_fit_stays_on_the_host(train, emulated, monkeypatch, caplog):
    monkeypatch.setattr(OnDevice, "free_bytes", lambda _: 1000)
    there, here = (train("dqn", "CartPole-v1", device=d, **REPLAY) for d in ("cuda", "cpu"))
    assert "stays on the host" in caplog.text
    torch.testing.assert_close(weights_of(there.policy), weights_of(here.policy))


@pytest.mark.parametrize("replay", ["uniform", "prioritized"])
def test_divergence_is_named_and_not_saved(train, emulated, tmp_path, replay):
    settings = REPLAY | {"lr": 1e30, "optimizer": "sgd", "replay": replay, "out": tmp_path / "run"}
    with pytest.raises(fastrl.TrainingError, match="the update gave a non-finite"):
        train("ddpg", "Pendulum-v1", device="cuda", **settings)
    assert not list((tmp_path / "run").glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("algo", "settings"), [("ppo", PPO), ("ppo", PPO | {"collect": "async"}), ("dqn", REPLAY)]
)
def test_a_gpu_is_used_without_fastrls_kernels(
    train, emulated, monkeypatch, caplog, algo, settings
):
    emulated.why_no_kernels = NOT_BUILT
    monkeypatch.setattr("fastrl.returns._gpu_of", lambda tensors: emulated if tensors else None)
    monkeypatch.setattr(emulated, "launch", None)
    there = train(algo, "CartPole-v1", device="cuda", **settings)
    assert there.gradient_steps
    assert (f"stays on the host, because {NOT_BUILT}" in caplog.text) == (algo == "dqn")
    if "collect" not in settings:
        here = train(algo, "CartPole-v1", device="cpu", **settings)
        torch.testing.assert_close(weights_of(there.policy), weights_of(here.policy))


def test_no_graph_is_recorded_while_an_async_actor_works(train, emulated, monkeypatch):
    capture, step, acted, overlaps = emulated.capture, GraphedPass.run, [], []

    def slow_step(*arguments):
        time.sleep(0.002)
        acted.append(threading.current_thread().name)
        return step(*arguments)

    def slow_capture(*arguments, **keywords):
        before = len(acted)
        time.sleep(0.05)
        overlaps.append(len(acted) - before)
        return capture(*arguments, **keywords)

    monkeypatch.setattr(GraphedPass, "run", slow_step)
    monkeypatch.setattr(emulated, "capture", slow_capture)
    settings = REPLAY | {"steps": 160, "random_steps": 0, "learning_starts": 32, "compile": "auto"}
    settings |= {"encoder": lambda spec: torch.nn.Linear(3, 4), "collect": "async"}
    train("td3", "Pendulum-v1", device="cuda", **settings)
    assert "fastrl-collector" in acted
    assert overlaps == [0, 0, 0]  # Acting, and the two kinds of step that TD3 has.


@pytest.mark.skipif(not missing_for_torch(), reason="this machine has a GPU")
def test_without_a_gpu_auto_is_quiet_and_cuda_says_what_is_missing(train, caplog):
    run = train("dqn", "CartPole-v1", **REPLAY)
    assert json.loads((run.path / "summary.json").read_text())["device"] == "cpu"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with pytest.raises(fastrl.UsageError) as error:
        train("dqn", "CartPole-v1", device="cuda:1")
    assert missing_for_torch()[0] in str(error.value)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "mps"])
def test_unknown_devices(device):
    with pytest.raises(fastrl.UsageError, match="device must be auto, cpu, cuda or cuda:N"):
        DQNConfig(device=device)
