"""`--device auto` with the emulator, sound or broken, in the GPU's place, and with mocked GPUs."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from learners import CATEGORY, IMAGE, continuous, discrete, spec_of, vector, weights_of
from placed_learners import emulate_gpu
from torch import nn

from fastrl.config.registry import ALGORITHMS
from fastrl.config.run_spec import RunSpec
from fastrl.cuda import devices, placement, sharing
from fastrl.cuda.sharing import Seat, most_runs_on
from fastrl.experiments import run_pool
from fastrl.launch import learner_type
from fastrl.runs.job import Job
from fastrl.training import resources

GIB = 1 << 30
VECTORS, IMAGES = spec_of(discrete(2)), spec_of(discrete(2), IMAGE)


def job_of(algo, encoder=None, **settings):
    algorithm = ALGORITHMS[algo]
    config = algorithm.config(**{"hidden": (8,)} | settings)
    job = Job(run_spec=RunSpec(algorithm, "Env", config), env="Env", encoder=encoder)
    return job.changed(learner=learner_type(algorithm, config))


def choose(algo, spec=VECTORS, **settings):
    return resources.choose_placement(job_of(algo, **settings), spec)


@pytest.fixture
def gpu(monkeypatch):
    """The emulator, which auto finds worth using for any network."""
    monkeypatch.setattr(resources, "_LEAST_MULTIPLICATIONS_FOR_GPU", 0)
    monkeypatch.setattr("fastrl.returns._gpu_of", lambda tensors: gpu if tensors else None)
    return (gpu := emulate_gpu(monkeypatch))


def test_small_networks_stay_on_the_host_and_the_run_says_so(monkeypatch, caplog):
    emulate_gpu(monkeypatch)
    assert choose("dqn").is_host
    assert "the network is small" in caplog.text
    assert not choose("dqn", IMAGES).is_host
    assert not choose("dqn", hidden=(1024, 1024)).is_host
    assert choose("dqn", IMAGES, compile="aot").is_host


@pytest.mark.parametrize("algo", list(ALGORITHMS))
def test_a_sound_gpu_passes_the_trial(gpu, caplog, algo):
    actions = (
        continuous(2) if "continuous" in ALGORITHMS[algo].actions else discrete(3, masked=True)
    )
    before = torch.get_rng_state()
    assert not choose(algo, spec_of(actions, state=vector(3), kind=CATEGORY)).is_host, caplog.text
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"collect": "async", "env_batch": 8, "precision": "bf16", "workers": 2}),
        ("dqn", {"target": "sarsa", "replay": "prioritized", "n_step": 20, "num_envs": 64}),
        ("dqn", {"her": "future", "workers": 1, "worker_episodes": 3}),
        ("ppo", {"memory": "lstm", "horizon": 64}),
        ("dqn", {"memory": "gru", "replay": "prioritized", "n_step": 3, "batch_size": 64}),
        ("dqn", {"encoder": nn.Sequential(nn.LazyLinear(4), nn.Dropout())}),
    ],
)
def test_the_runs_settings_do_not_fail_a_sound_gpu(gpu, caplog, algo, settings):
    assert not choose(algo, **settings).is_host, caplog.text


def fail(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider...")


@pytest.mark.parametrize(
    ("algo", "fault", "reason"),
    [
        ("ppo", "raises", "failed on cpu (RuntimeError: CUDA error: no kernel image is available)"),
        ("ppo", "loses transfers", "other weights than on the CPU"),
        ("ppo", "replays nothing", "other weights than on the CPU"),
        ("dqn", "replays nothing", "other weights than on the CPU"),
        ("dqn", "gathers nothing", "other weights than on the CPU"),
        ("ppo", "is full", "no room for a rollout"),
    ],
)
def test_a_faulty_gpu_is_not_used(gpu, monkeypatch, caplog, algo, fault, reason):
    faults = {
        "raises": (gpu, "launch", fail),
        "loses transfers": (placement._StagedFeed, "send", lambda _: None),
        "replays nothing": (gpu, "capture", lambda *_, **__: lambda: None),
        "gathers nothing": ("fastrl.cuda.mirror.Mirror.sample", lambda *_: None),
        "is full": (placement.OnDevice, "free_bytes", lambda _: 1000),
    }
    monkeypatch.setattr(*faults[fault])
    assert choose(algo).is_host
    assert "Learning on the CPU, because" in caplog.text
    assert reason in caplog.text


def test_an_encoder_that_works_only_on_the_host_trains_there(gpu, monkeypatch, train, caplog):
    class Homebound(placement.Placed):
        """As one does that makes a tensor without naming its device."""

        def forward(self, obs):
            if not self.place.is_host:
                raise RuntimeError("Expected all tensors to be on the same device")
            return obs

    settings = {"encoder": Homebound(), "steps": 64, "num_envs": 2, "horizon": 16}
    auto, cpu = (train("a2c", "CartPole-v1", device=d, **settings) for d in ("auto", "cpu"))
    assert "Expected all tensors to be on the same device" in caplog.text
    assert torch.equal(weights_of(auto.policy), weights_of(cpu.policy))


def test_the_trial_changes_no_result(gpu, train, caplog):
    settings = {"steps": 96, "learning_starts": 48, "hidden": (8,), "compile": "auto"}
    auto, cuda = (train("dqn", "CartPole-v1", device=d, **settings) for d in ("auto", "cuda"))
    assert auto.summary["compile"] == "jit", caplog.text
    assert torch.equal(weights_of(auto.policy), weights_of(cuda.policy))


@pytest.fixture
def mock_gpus(monkeypatch):
    """Torch then reports GPUs of these sizes in GiB. Nothing can run on them."""

    def mock(*sizes):
        properties = [SimpleNamespace(total_memory=size * GIB) for size in sizes]
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(sizes))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda at: [sizes[at.index] * GIB])
        monkeypatch.setattr(devices, "_open_once", devices.Gpu)

    return mock


def test_a_gpu_that_torch_has_no_code_for_is_named(mock_gpus, monkeypatch, caplog):
    mock_gpus(8)
    monkeypatch.setattr(torch, "ones", fail)
    assert choose("dqn", IMAGES).is_host
    assert "cannot compute on cuda:0 (CUDA error: no kernel image is available)" in caplog.text
    with pytest.raises(resources.UsageError, match="install a build of torch that suits it"):
        choose("dqn", device="cuda")


def test_a_build_without_the_kernels_opens_the_gpu_for_learning_but_not_for_buffers():
    code = """
import sys, torch, pytest, fastrl
from unittest.mock import Mock
sys.modules["fastrl._cuda"] = None
torch.version.cuda, torch.ones = "13.0", Mock()
torch.cuda.is_available = torch.cuda.device_count = lambda: 1
from fastrl.buffers import ReplayBuffer
from fastrl.cuda import NOT_BUILT, find_torch_gpu
import fastrl.cuda.returns, fastrl.training.gpu_trial
assert find_torch_gpu("cuda:0").why_no_kernels == NOT_BUILT
pytest.raises(fastrl.UsageError, ReplayBuffer, 8, device="cuda").match("without the CUDA toolkit")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("device", "expected"), [("cuda", [0, 1, 0, 1, 1]), ("cuda:1", [1, 1, 1, 1, 1])]
)
def test_runs_side_by_side_spread_over_the_gpus_within_their_memory(
    mock_gpus, monkeypatch, device, expected
):
    sizes = 4, 16
    mock_gpus(*sizes)
    monkeypatch.setattr(
        devices,
        "_open_once",
        lambda at: SimpleNamespace(place=torch.device("cuda", at), why_no_kernels=None),
    )
    places = []
    for number in range(5):
        monkeypatch.setattr(sharing, "seat", Seat(number, 5))
        places.append(choose("dqn", device=device))
    assert [place.device.index for place in places] == expected
    for index in set(expected):
        taken = sum(place.room_for_data() for place in places if place.device.index == index)
        assert taken == pytest.approx(0.6 * sizes[index] * GIB)


def test_runs_that_find_the_gpus_full_wait_or_use_the_cpu(mock_gpus, monkeypatch, caplog):
    mock_gpus(4, 16)
    assert [most_runs_on(device) for device in ("cuda", "cuda:0", "cuda:7")] == [10, 2, 1]
    assert most_runs_on("auto") == most_runs_on("cpu") == float("inf")
    monkeypatch.setattr(sharing, "seat", Seat(10, 64))
    assert choose("dqn", IMAGES).is_host
    assert "the runs beside this one fill the GPUs" in caplog.text


def test_each_process_of_a_group_knows_its_seat(mock_gpus, monkeypatch, tmp_path):
    def note_seat(job, out):
        from fastrl.cuda.sharing import seat

        out.write_text(f"{seat.number} of {seat.runs}")

    mock_gpus(4)
    monkeypatch.setattr(run_pool, "usable_cores", lambda: 64)
    job, ends = job_of("dqn", device="cuda"), []
    outs = [tmp_path / name for name in "abc"]
    tasks = (run_pool.Task(name="", job=job, out=out, on_end=ends.append) for out in outs)
    monkeypatch.setattr(run_pool, "runs_user_code", lambda _: False)
    run_pool.RunPool(note_seat, job, 3, 0, None).run(tasks, parting="")
    assert [ended.failure for ended in ends] == [None] * 3
    assert {out.read_text() for out in outs} == {"0 of 2", "1 of 2"}
