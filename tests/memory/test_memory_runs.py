"""The state on its way through `act`, evaluation, recording, resuming and export; and refusals."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from learners import weights_of
from memory_envs import Cue
from stored_runs import StopAt, assert_same_learner

import fastrl
from fastrl import UsageError
from fastrl.cli import main
from fastrl.config.layers import Layers, presets_of
from fastrl.config.registry import ALGORITHMS

QUICK = {"preset": "none", "threads": 1, "eval_every": 0, "eval_episodes": 1}


@pytest.fixture(scope="module", params=["gru", "lstm"])
def solved(request, tmp_path_factory):
    settings = {"steps": 6000, "num_envs": 8, "horizon": 16, "lr": 0.01, "hidden": (16,)}
    settings["entropy_coef"] = 0.05  # Without it, a quarter of all seeds settle too early.
    out = tmp_path_factory.mktemp("solved")
    return fastrl.train("ppo", Cue, memory=request.param, out=out, **settings | QUICK)


def play(act, state, steps=40):
    """The last rewards of the episodes that end, in envs that are out of step with each other."""
    envs = [Cue() for _ in state]
    obs, starts = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)], [True] * len(envs)
    scores = []
    for _ in range(steps):
        actions, state = act(np.array(obs), state, np.array(starts))
        for index, env in enumerate(envs):
            obs[index], reward, starts[index], *_ = env.step(actions[index])
            if starts[index]:
                obs[index] = env.reset()[0]
                scores.append(reward)
    return scores


def test_a_loaded_policy_acts_from_its_state(solved):
    policy = fastrl.load_policy(solved.path)
    scores = play(lambda o, s, r: policy.act(o, state=s, reset=r), policy.initial_state(4))
    assert set(scores) == {1}
    assert 0 in play(lambda o, s, r: policy.act(o, state=s, reset=True), policy.initial_state(4))


def test_reset_sets_aside_only_its_rows_and_leaves_the_callers_state_alone(solved):
    policy, obs = solved.policy, np.float32([[1, 0], [1, 0]])
    state = policy.initial_state(2) + 0.5
    _, after = policy.act(obs, state=state, reset=[True, False])
    assert (state == 0.5).all()
    action, lone = policy.act(obs[0], state=policy.initial_state())
    assert np.shape(action) == ()
    np.testing.assert_allclose(after[0], lone, atol=1e-6)
    assert not np.allclose(after[1], lone, atol=1e-2)


def test_wrong_calls_are_told_the_right_one(solved, train):
    policy, obs = solved.policy, np.zeros((3, 2), np.float32)
    state = policy.initial_state(3)
    for keywords, message in [
        ({}, r"actions, state = policy.act\(obs, state=state, reset=starts\)"),
        ({"state": state[:2]}, r"initial_state\(3\)"),
        ({"state": state + np.nan}, "state"),
        ({"state": state, "reset": [0, 2, 1]}, "reset must be true or false"),
        ({"state": state, "reset": [True]}, "reset must be true or false"),
    ]:
        with pytest.raises(UsageError, match=message):
            policy.act(obs, **keywords)
    plain = train("ppo", Cue, steps=1, horizon=4).policy
    for call in plain.initial_state, lambda: plain.act(obs, state=state):
        with pytest.raises(UsageError, match="has no memory"):
            call()


def test_evaluation_recording_and_video_carry_the_state(solved, tmp_path):
    assert min(fastrl.evaluate(solved.path, env=Cue, episodes=50).returns) == 1
    fastrl.record_dataset(solved.path, tmp_path / "data-v0", env=Cue, episodes=20)
    assert fastrl.load_dataset(tmp_path / "data-v0").reward.sum() == 20
    assert (
        min(fastrl.record_video(solved.path, tmp_path / "cue.mp4", env=Cue, episodes=12).returns)
        == 1
    )


def test_the_onnx_file_takes_and_returns_the_state(solved, tmp_path):
    fastrl.export(solved.path, path := tmp_path / "cue.onnx")
    session = onnxruntime.InferenceSession(path)
    assert [each.name for each in session.get_inputs()] == ["obs", "state_in"]
    assert [each.name for each in session.get_outputs()] == ["action", "state_out"]
    described = json.loads(session.get_modelmeta().custom_metadata_map["fastrl"])
    assert described["state"] == ["state_in", "state_out"]

    def act(obs, state, starts):
        return session.run(None, {"obs": obs, "state_in": state * ~starts[:, None]})

    assert set(play(act, solved.policy.initial_state(4))) == {1}


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", "CartPole-v1", {"horizon": 8, "memory": "lstm"}),
        ("a2c", Cue, {"env_option": {"lengths": [7, 11]}}),
        ("dqn", "CartPole-v1", {"replay": "prioritized"}),
        ("sac", "Pendulum-v1", {"max_episode_steps": 23}),
    ],
)
def test_a_run_resumes_exactly_in_the_middle_of_episodes(train, algo, env, settings):
    usual = {"memory": "gru", "memory_size": 8, "hidden": (8,), "num_envs": 2, "steps": 160}
    usual |= {"log_every": 16}
    if algo in ("dqn", "sac"):
        usual |= {"learning_starts": 40, "batch_size": 16, "sequence_length": 4, "train_every": 8}
    whole = train(algo, env, **usual | settings)
    part = train(algo, env, callbacks=[StopAt(70)], **usual | settings)
    assert part.summary["env_steps"] < 160
    assert_same_learner(whole, fastrl.resume(part.path, env=env))


def test_a_run_may_begin_from_weights_with_the_same_memory(solved, train):
    memory = solved.policy.architecture.memory
    settings = {"init_from": solved.path, "steps": 1, "horizon": 4, "lr": 0, "hidden": (16,)}
    again = train("ppo", Cue, memory=memory, **settings)
    assert weights_of(again.policy).equal(weights_of(solved.policy))
    with pytest.raises(UsageError, match="memory"):
        train("ppo", Cue, **settings)


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        *((algo, {}, f"{algo} has no memory; these do: .*ppo") for algo in ("vpg", "trpo")),
        *((algo, {}, f"{algo} has no memory") for algo in ("reps", "bc", "maml")),
        ("ppo", {"burn_in": 2}, "ppo has no burn_in; these do: dqn"),
        ("ppo", {"sequence_length": 9, "horizon": 8}, "sequence_length 9 is above horizon 8"),
        ("ppo", {"norm": "batch"}, "with memory, use layer"),
        ("ppo", {"memory_size": 5000}, "memory_size"),
        ("dqn", {"her": "future"}, "memory does not work with her"),
        ("dqn", {"target": "sarsa"}, "memory does not work with target sarsa"),
        ("dqn", {"n_step": 17, "sequence_length": 16}, "n_step 17 is above sequence_length 16"),
        ("dqn", {"buffer_size": 10}, "burn_in plus sequence_length"),
        ("cql", {"dataset": "none.npz"}, "memory does not work with a dataset"),
    ],
)
def test_what_cannot_have_memory_is_refused_at_the_start(train, tmp_path, algo, settings, message):
    with pytest.raises(UsageError, match=message):
        train(algo, "CartPole-v1", memory="gru", steps=8, **settings)
    assert not list(tmp_path.iterdir())


def test_a_users_learner_is_not_handed_states_that_it_knows_nothing_of(train, monkeypatch):
    class Mine:
        saved = ()

    monkeypatch.setitem(ALGORITHMS, "mine", replace(ALGORITHMS["ppo"], name="mine", learner=Mine))
    with pytest.raises(UsageError, match="one of fastrl's learners, not Mine"):
        train("mine", Cue, memory="gru")


def test_the_command_line_says_so_too(capsys):
    assert main(["train", "vpg", "CartPole-v1", "--memory", "gru"]) == 2
    assert "vpg has no memory; these do" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "family", "without", "with_memory"),
    [
        ("gym:mine:CartPoleNoVel-v1", None, "default", "memory.*CartPoleNoVel-v1"),
        ("MiniGrid-MemoryS7-v0", "minigrid", "minigrid", "memory.MiniGrid-Memory*"),
        ("Hopper-v5", "mujoco.gym", "Hopper-v5", "Hopper-v5"),
        ("py:mine:Env", None, "default", "memory.default"),
    ],
)
def test_only_a_run_that_is_given_memory_gets_a_preset_for_it(env, family, without, with_memory):
    for keywords, expected in ({}, without), ({"memory": "gru"}, with_memory):
        assert Layers(algo="ppo", keywords=keywords).choose_preset(env, family) == expected


@pytest.mark.parametrize("algo", ["ppo", "a2c", "a3c", "dqn", "pqn", "ddpg", "td3", "sac"])
def test_every_preset_without_hindsight_takes_memory(algo):
    layers = Layers(algo=algo, keywords={"memory": "gru"})
    for name, table in presets_of(algo).items():
        assert "her" in table or layers.config(name).sequencing


def test_settings_of_memory_get_a_caution_without_it():
    settings = {"memory_size": 8, "sequence_length": 4, "burn_in": 2}
    for memory, expected in ("none", list(settings)), ("gru", []):
        config = Layers(algo="dqn", keywords=settings | {"memory": memory}).config("none")
        assert [x.split()[0] for x in config.cautions() if "without memory" in x] == expected
