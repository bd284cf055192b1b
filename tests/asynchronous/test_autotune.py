import tomllib

import pytest
from toy_envs import Counter

from fastrl.api.training import make_job
from fastrl.cli import main
from fastrl.experiments import autotune as tuning

QUICK = ["--seconds", "0.02", "--compile", "off", "--threads", "1", "--num-envs", "4"]


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_command_writes_a_config_that_trains(algo, tmp_path, capsys, train):
    out = tmp_path / "fast.toml"
    assert main(["autotune", algo, "CartPole-v1", *QUICK, "--steps", "40", "--out", str(out)]) == 0
    trials, verdict = capsys.readouterr().out.split("\nFastest:\n")
    assert "--collect sync" in trials
    assert "--collect async --threads 1 --env-threads 1 --env-batch 3" in trials
    assert "--threads 2" not in trials
    rate = {line: int(line.split()[0].replace(",", "")) for line in trials.splitlines()}
    fastest = verdict.splitlines()[0]
    assert rate[fastest] == max(rate.values())
    written = tomllib.loads(out.read_text())
    assert f"--collect {written['collect']} " in fastest
    assert (written["steps"], written["num_envs"]) == (40, 4)
    assert train(algo, "CartPole-v1", config=out).summary["status"] == "finished"


def test_search_climbs_one_setting_at_a_time(monkeypatch):
    def pretend(job, settings, seconds):
        taken = {"threads": 2, "env_workers": 6} | settings
        if settings["collect"] == "async":
            taken.setdefault("env_batch", 1)
        wanted = {"collect": "async", "env_workers": 16, "env_batch": 8, "threads": 4}
        return tuning.Trial(taken, sum(taken.get(name) == wanted[name] for name in wanted))

    monkeypatch.setattr(tuning, "run_trial", pretend)
    monkeypatch.setattr(tuning, "usable_cores", lambda: 8)
    job = make_job("ppo", Counter, None, None, None, None, {"num_envs": 32})
    config = tuning.autotune(job, seconds=1, fixed=[], report=lambda _: None)[0].config
    found = config.collect, config.env_workers, config.env_batch, config.threads
    assert found == ("async", 16, 8, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seconds", "0"], "--seconds must be above 0"),
        (["--seconds", "nan"], "--seconds must be above 0"),
        (["--out", "taken.toml"], "already exists"),
        (["--out", "nowhere/fast.toml"], "there is no folder nowhere"),
    ],
)
def test_mistakes_are_found_before_any_trial(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.toml").touch()
    assert main(["autotune", "ppo", "CartPole-v1", *flags]) == 2
    assert message in capsys.readouterr().err
