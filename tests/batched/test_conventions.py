"""What `make_envs` gives for a batched env, and what it says of one that breaks its convention."""

import gymnasium
import numpy as np
import pytest
import torch
from batched_envs import PAY, IsaacLab, RslRl, Walker, baselines, vector
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from fastrl import TrainingError, UsageError
from fastrl.envs import make_envs

NEXT, SAME = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


def transitions(envs, steps):
    """Of each env, without its reset rows. The action is always the first."""
    found = [[] for _ in range(envs.num_envs)]
    envs.reset()
    for _ in range(steps):
        before = envs.latest_obs
        step = envs.step(np.zeros((envs.num_envs, 1), int))
        for env in step.valid.nonzero()[0]:
            obs, after = (
                {key: x[env].tolist() for key, x in each.items()} for each in (before, step.obs)
            )
            ends = step.terminated[env], step.truncated[env] > step.terminated[env]
            found[env].append((obs, after, step.reward[env], *ends))
    return found


class Masked(Walker):
    """Its mask follows from its place, in any of the three forms."""

    def __init__(self, form):
        super().__init__()
        self.form = form
        if form == "obs":
            self.observation_space = spaces.Dict(
                obs=self.observation_space, action_mask=spaces.MultiBinary(2)
            )
        if form == "method":
            self.action_masks = self.mask

    def mask(self):
        return np.int8([1, self.place > 0])

    def dressed(self, obs, *rest):
        if self.form == "info":
            rest[-1]["action_mask"] = self.mask()
        return {"obs": obs, "action_mask": self.mask()} if self.form == "obs" else obs, *rest

    def reset(self, **arguments):
        return self.dressed(*super().reset(**arguments))

    def step(self, action):
        return self.dressed(*super().step(action))


@pytest.mark.parametrize("form", ["obs", "info", "method"])
@pytest.mark.parametrize("mode", ["SAME_STEP", "DISABLED", "sb3"])
def test_every_mode_gives_the_transitions_of_next_step_mode(mode, form, caplog):
    if mode == "sb3":
        pytest.importorskip("stable_baselines3")
    other = baselines(Masked) if mode == "sb3" else vector(AutoresetMode[mode], Masked)
    settings = {"num_envs": 3, "seed": 1, "history": 2, "options": {"form": form}}
    with make_envs(vector(NEXT, Masked), **settings) as plain, make_envs(other, **settings) as envs:
        expected, found = transitions(plain, 40), transitions(envs, 40)
        assert (envs.steps, envs.spec) == (120, plain.spec)
        assert envs.spec.masked
        episodes = envs.pop_episodes()
        assert set(plain.pop_episodes()) <= set(episodes)
    is_lost = form == "method" and mode != "DISABLED"
    assert ("final action mask" in caplog.text) == is_lost
    for own, theirs in zip(found, expected, strict=True):
        for step in (*own, *theirs) if is_lost else ():
            del step[1]["action_mask"]
        assert own[: len(theirs)] == theirs
    assert all(episode.info["time"] == episode.length for episode in episodes)


def test_episodes_have_their_last_info_and_logs_their_means(kind):
    with make_envs(kind, num_envs=6, seed=0, info_keys=["from"]) as envs:
        transitions(envs, 10)
        episodes, mean = envs.pop_episodes(), envs.pop_info()["from"]
    assert len(episodes) >= 30
    assert [each.score for each in episodes] == pytest.approx(
        [PAY[each.info["from"]] for each in episodes]
    )
    assert not any("final" in key or "terminal" in key for each in episodes for key in each.info)
    if kind is not RslRl:  # Whose first episodes may not be whole, and are left out.
        assert mean == pytest.approx(np.mean([each.info["from"] for each in episodes]))
    if isinstance(kind, type):
        assert [each.success for each in episodes] == [each.info["from"] == 2 for each in episodes]


def test_a_tensor_simulator_has_its_own_stream_of_torchs_generator():
    def states(draws):
        with make_envs(IsaacLab, num_envs=8, seed=3) as envs:
            envs.reset()
            torch.rand(draws)
            before = torch.get_rng_state()
            step = envs.step(np.zeros((8, 1), int))
            assert torch.equal(torch.get_rng_state(), before)
            return step.reward.tolist(), envs.latest_obs["policy"].tolist()

    assert states(1) == states(5)


def test_an_async_vector_env_survives_the_search_for_its_masks():
    made = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async")
    with make_envs(made, num_envs=5, seed=0) as envs:
        assert (envs.num_envs, envs.episode_limit) == (2, 500)
        assert len(transitions(envs, 3)[1]) == 3
        assert envs.call("gravity", ()) == [9.8, 9.8]
    assert not made.closed  # It is the caller's.
    made.close()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ale_learns_from_signs_and_reports_whole_scores(mode):
    options = {"autoreset_mode": mode, "max_num_frames_per_episode": 1200}
    with make_envs("vec:ale_py:ALE/SpaceInvaders-v5", num_envs=2, seed=0, options=options) as envs:
        assert (envs.family, envs.resets_at_once) == ("atari", mode == "SameStep")
        envs.reset()
        steps = []
        while not envs.episodes:
            steps.append(envs.step(np.ones((2, 1), int)))
        episode = envs.pop_episodes()[0]
        final, shown = steps[-1].obs["obs"][episode.env], envs.latest_obs["obs"][episode.env]
    rewards = [step.reward[episode.env] for step in steps]
    assert set(rewards) == {0, 1}
    assert episode.score >= 5 * sum(rewards)
    assert np.array_equal(final, shown) == (mode == "NextStep")


class Broken(VectorEnv):
    """Four envs that end at their second step, where `change` replaces some of what is returned."""

    def __init__(self, mode, change):
        self.num_envs, self.change = 4, change
        self.metadata = {} if mode is None else {"autoreset_mode": mode}
        self.single_observation_space = spaces.Box(-1, 1, (2,))
        self.single_action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((4, 2)), {}

    def step(self, actions):
        self.time += 1
        ends = {"terminated": np.full(4, self.time == 2), "truncated": np.zeros(4, bool)}
        result = {"obs": np.zeros((4, 2)), "reward": np.zeros(4), **ends, "info": {}}
        result |= self.change() if self.time >= 2 else {}
        return tuple(value for value in result.values() if value is not None)


@pytest.mark.parametrize(
    ("mode", "change", "message"),
    [
        (NEXT, lambda: {"obs": np.zeros((3, 2))}, r"shape \(3, 2\), and needs a row for each of 4"),
        (NEXT, lambda: {"reward": 1.0}, r"its reward has shape \(\), and needs a row"),
        (NEXT, lambda: {"truncated": np.zeros(5)}, r"its truncated has shape \(5,\)"),
        (
            NEXT,
            lambda: {"obs": np.zeros((4, 3))},
            r"rows of shape \(3,\), where \(2,\) is expected",
        ),
        (NEXT, lambda: {"info": None}, r"step\(\) must return \(.*\), not 4 values"),
        (NEXT, lambda: {"terminated": np.ones(4, bool)}, "env 0 ended again .*SAME_STEP"),
        (
            None,
            lambda: {"info": {"final_obs": np.zeros((4, 2))}},
            "NEXT_STEP mode: it gave a final",
        ),
        (
            SAME,
            dict,
            r'SAME_STEP mode: env 0 ended its episode, but there is no info\["final_obs"\]',
        ),
        (
            SAME,
            lambda: {"info": {"final_obs": np.zeros((4, 5))}},
            "final observation 'obs' has rows",
        ),
        (SAME, lambda: {"info": {"final_obs": np.full((4, 2), np.nan)}}, "non-finite observation"),
        (NEXT, lambda: {"reward": np.full(4, np.inf)}, "env 0 gave a non-finite reward"),
        (NEXT, lambda: 1 / 0, "failed:\n(.|\n)*ZeroDivisionError"),
    ],
)
def test_a_broken_convention_is_named(mode, change, message):
    with make_envs(Broken(mode, change), num_envs=4, seed=0) as envs:
        with pytest.raises(TrainingError, match=message) as raised:
            transitions(envs, 3)
        assert "Broken" in str(raised.value)


def test_a_reward_for_a_reset_is_doubted_once(caplog):
    with make_envs(Broken(None, lambda: {"reward": np.ones(4)}), num_envs=4, seed=0) as envs:
        transitions(envs, 5)
    assert caplog.text.count("gave a reward in the step after") == 1


def test_an_object_on_arrays_must_say_how_it_resets():
    duck = type("Duck", (), {name: vars(Broken)[name] for name in ("__init__", "reset", "step")})
    with pytest.raises(UsageError, match=r'cannot start .*Duck: .*metadata\["autoreset_mode"\]'):
        make_envs(duck(None, dict), num_envs=4, seed=0)


def test_sb3s_running_statistics_get_a_warning(caplog):
    normalized = pytest.importorskip("stable_baselines3.common.vec_env").VecNormalize
    make_envs(normalized(baselines(Walker)(2)), num_envs=2, seed=0).close()
    assert "wrapped in VecNormalize" in caplog.text


def test_one_env_whose_factory_has_a_num_envs_of_its_own_is_made_as_before():
    given = []

    def make(num_envs="its own"):
        given.append(num_envs)
        return Walker()

    with make_envs(make, num_envs=2, seed=0) as envs:
        assert envs.batching is None
    assert given[-2:] == ["its own"] * 2


def test_a_mode_that_is_not_declared_or_not_kept_to_gets_a_warning(caplog):
    make_envs(Broken(None, dict), num_envs=4, seed=0).close()
    assert "does not say when it resets" in caplog.text
    one_ends = {"terminated": np.arange(4) == 0, "obs": np.ones((4, 2))}
    with make_envs(Broken(AutoresetMode.DISABLED, lambda: one_ends), num_envs=4, seed=0) as envs:
        transitions(envs, 6)
    assert caplog.text.count('other rows than those in options["reset_mask"]') == 1


def test_lists_in_the_info_may_be_ragged_or_hold_only_the_rows_that_ended():
    info = {"contacts": [[1] * n for n in range(4)], "final_obs": [np.ones(2)]}
    change = {"terminated": np.arange(4) == 2, "info": info}
    with make_envs(Broken(SAME, lambda: change), num_envs=4, seed=0) as envs:
        assert transitions(envs, 2)[2][1][1] == {"obs": [1, 1]}
        assert envs.pop_episodes()[0].info == {"contacts": [1, 1]}


@pytest.mark.parametrize("library", ["gymnasium", "sb3"])
def test_envs_in_other_processes_show_their_family_wrappers_and_attributes(library, caplog):
    makers = [lambda: gymnasium.wrappers.NormalizeObservation(gymnasium.make("MountainCar-v0"))]
    if library == "sb3":
        made = pytest.importorskip("stable_baselines3.common.vec_env").SubprocVecEnv(makers, "fork")
    else:
        made = gymnasium.vector.AsyncVectorEnv(makers)
    with make_envs(lambda: made, num_envs=1, seed=0) as envs:
        assert envs.family == "classic_control"
        with pytest.raises(UsageError, match="force is no method"):
            envs.call("force", [5])
        assert envs.call("force", ()) == [0.001]
    assert "scores will be wrong" in caplog.text
