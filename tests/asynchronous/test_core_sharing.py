import math

import pytest

from fastrl.api.training import make_job
from fastrl.config import PPOConfig
from fastrl.errors import UsageError
from fastrl.runs import machine
from fastrl.training import resources
from fastrl.training.environments import open_training_envs

V1 = "3:memory:/job\n2:cpu,cpuacct:/job"


def version_1(folder, quota):
    names = (f"cpu,cpuacct/{folder}/cpu.cfs_{name}_us" for name in ("quota", "period"))
    return dict(zip(names, (quota, "100000\n"), strict=True))


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "100000 50000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/a", {"other/cpu.max": "100000 100000"}, math.inf),
        (V1, version_1("job", "50000\n"), 0.5),
        (V1, version_1(".", "300000\n"), 3),
        (V1, version_1("job", "-1\n"), math.inf),
        (None, {}, math.inf),
    ],
)
def test_quota_is_the_tightest_above_this_process(groups, files, cores, tmp_path):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(("quota", "cores"), [(math.inf, 4), (16, 4), (2.5, 2), (0.5, 1)])
def test_usable_cores_respect_affinity_and_quota(quota, cores, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {1, 3, 5, 7}, raising=False)
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("cores", "env", "settings", "shares"),
    [
        (8, "Hopper-v5", {"collect": "sync"}, (8, 8)),
        (8, "Hopper-v5", {}, (6, 2)),
        (2, "Hopper-v5", {}, (2, 1)),
        (8, "Hopper-v5", {"num_envs": 3}, (3, 5)),
        (8, "Hopper-v5", {"hidden": (8,)}, (6, 1)),
        (8, "Hopper-v5", {"env_threads": 2}, (2, 6)),
        (8, "Hopper-v5", {"threads": 1}, (1, 1)),
        (8, "CartPole-v1", {}, (1, 7)),
    ],
)
def test_cores_are_shared_by_the_rule(cores, env, settings, shares, monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: cores)
    config = PPOConfig(**{"collect": "async", "hidden": (512, 512), **settings})
    with open_training_envs(make_job("ppo", env, config, None, None, None, {})) as envs:
        assert (envs.cores, resources.learner_threads(config, envs.spec, envs.cores)) == shares


def test_batch_cannot_outnumber_the_envs():
    with pytest.raises(UsageError, match="env_batch 9 is above num_envs 8"):
        PPOConfig(collect="async", env_batch=9)
