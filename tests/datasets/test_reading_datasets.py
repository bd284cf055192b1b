"""What files of other makers hold comes out, or a message names what is wrong with them."""

import importlib.util
import io
import json
import sys
from types import SimpleNamespace

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage
from numpy.testing import assert_array_equal
from PIL import Image
from probe_envs import Match, Shop
from toy_datasets import played, random_episodes, write_minari, write_npz

import fastrl
from fastrl.datasets.loading import read_dataset
from fastrl.envs.spaces import describe, spaces_of

STEP = np.arange(7)
HAS_ARROW = importlib.util.find_spec("pyarrow") is not None
FORMATS = ["hdf5", "arrow", "parquet"] if HAS_ARROW else ["hdf5"]


def seen(dataset, after=False):
    return dataset.observed(np.arange(len(dataset)), after=after)["obs"][..., 0].tolist()


def test_without_next_observations_only_steps_whose_outcome_matters_not_or_is_known_stay(tmp_path):
    dataset = fastrl.load_dataset(write_npz(tmp_path / "d.npz"))
    assert dataset.lengths.tolist() == [2, 2, 1]
    assert seen(dataset) == dataset.reward.tolist() == [0, 1, 2, 3, 5]
    assert seen(dataset, after=True) == [1, 1, 3, 4, 6]
    assert dataset.terminated.tolist() == [False, True, False, False, False]
    assert dataset.returns.tolist() == [1, 5, 5]
    assert dataset.spec.actions.sizes == (3,)


def test_next_observations_keep_every_step_and_a_jump_ends_an_episode(tmp_path):
    following = np.float32([1, 20, 3, 40, 5, 6, 70])
    more = {"next_observations": np.stack([following, -following], 1), "timeouts": None}
    more["infos/action_log_probs"] = -STEP[:, None] / 2
    dataset = fastrl.load_dataset(write_npz(tmp_path / "d.npz", **more))
    assert dataset.lengths.tolist() == [2, 2, 3]
    assert seen(dataset) == STEP.tolist()
    assert seen(dataset, after=True) == following.tolist()
    assert_array_equal(dataset.log_prob, -STEP / 2)


def test_next_observations_with_more_digits_are_no_jump(tmp_path):
    exact = np.arange(8)[:, None] / 10
    columns = {"observations": np.float32(exact[:-1]), "next_observations": exact[1:]}
    dataset = fastrl.load_dataset(write_npz(tmp_path / "d.npz", **columns))
    assert dataset.lengths.tolist() == [2, 3, 2]


def test_a_history_never_reaches_into_the_episode_before(tmp_path):
    dataset = read_dataset(str(write_npz(tmp_path / "d.npz")), history=3)
    assert seen(dataset) == [[0, 0, 0], [0, 0, 1], [2, 2, 2], [2, 2, 3], [5, 5, 5]]
    assert seen(dataset, after=True)[3] == [2, 3, 4]


def test_an_npz_may_hold_masks_and_the_parts_of_a_dict(tmp_path):
    parts = {"observations/goods": np.ones((7, 4, 2)), "observations/state": STEP}
    path = write_npz(tmp_path / "d.npz", observations=None, action_mask=np.ones((7, 4)), **parts)
    spec = fastrl.load_dataset(path).spec
    assert (list(spec.fields), spec.actions.sizes, spec.masked) == (["goods", "state"], (4,), True)


def test_continuous_actions_without_an_env_are_bounded_by_one_or_by_the_data(tmp_path):
    path = write_npz(tmp_path / "d.npz", actions=np.stack([STEP / 10, -STEP / 2], 1))
    actions = fastrl.load_dataset(path).spec.actions
    assert (actions.low, actions.high) == ((-1, -3), (1, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminals": None}, "has no terminals, only observations, actions"),
        ({"rewards": np.zeros(6)}, r"rewards has shape \(6,\), but its 7 actions"),
        ({"rewards": np.zeros((7, 2))}, r"rewards has rows of shape \(2,\)"),
        ({"rewards": np.where(STEP == 3, np.nan, 0)}, "rewards must be finite.* row 3 is nan"),
        ({"observations": np.where(STEP == 3, np.inf, 0)}, "observations must be .* row 3 is inf"),
        ({"next_observations": np.zeros((7, 3))}, r"next_observations has shape \(7, 3\)"),
        ({"terminals": STEP / 2}, "terminals must hold values that fit bool, but row 1 is 0.5"),
        ({"actions": STEP - 1}, "actions must be among .* step 0 of episode 0 is -1"),
        ({"actions": STEP * 10**12}, "actions go up to"),
        ({"actions": STEP.astype(str)}, "actions must hold numbers"),
        ({"observations": np.array([{}] * 7)}, "observations is not a plain array"),
        (
            {"action_mask": np.tile([1, 1, 0], (7, 1))},
            "allowed by action_mask, but step 0 of episode 1 is 2",
        ),
        ({"terminals": STEP < 0, "timeouts": STEP >= 0}, "no step whose next observation"),
    ],
)
def test_a_fault_in_an_npz_is_named(tmp_path, changes, message):
    with pytest.raises(fastrl.UsageError, match=rf"d\.npz: .*{message}"):
        fastrl.load_dataset(write_npz(tmp_path / "d.npz", **changes))


def test_what_is_no_dataset_is_named(tmp_path):
    cut = write_npz(tmp_path / "cut.npz")
    cut.write_bytes(cut.read_bytes()[:-40])
    damaged = played(tmp_path / "damaged", Match(), 1)
    (damaged / "data" / "main_data.hdf5").write_bytes(b"junk")
    for source, message in [
        (cut, "not a whole .npz"),
        (damaged, "cannot read"),
        (tmp_path, "neither a Minari dataset"),
        (tmp_path / "absent", "no such file or folder"),
        (played(tmp_path / "empty", Match(), 0), "holds no steps"),
    ]:
        with pytest.raises(fastrl.UsageError, match=message):
            fastrl.load_dataset(source)


def test_a_minari_dataset_loads_by_its_id_or_either_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gymnasium.make("Blackjack-v1")
    episodes = list(random_episodes(env, 4))
    folder = write_minari(tmp_path / "cards" / "random-v0", env, episodes)
    for source in "cards/random-v0", folder, folder / "data":
        dataset = fastrl.load_dataset(source)
        assert_array_equal(dataset.obs["1"], np.hstack([e["observations"][1] for e in episodes]))
        assert dataset.returns.tolist() == [each["rewards"].sum() for each in episodes]


@pytest.mark.parametrize("data_format", FORMATS)
def test_jpeg_images_come_out_as_in_minari_and_text_is_left_out(tmp_path, caplog, data_format):
    image = spaces.Box(0, 255, (36, 40, 3), np.uint8, seed=0)
    space = spaces.Dict(eyes=spaces.Tuple([image]), mission=spaces.Text(9))
    env = SimpleNamespace(observation_space=space, action_space=spaces.Discrete(2))
    obs = {"eyes": (np.stack([image.sample(), image.sample()]),), "mission": ["go", "go"]}
    step = {"actions": [1], "rewards": [1.0], "terminations": [True], "truncations": [False]}
    episodes = [step | {"observations": obs}]
    folder = write_minari(tmp_path / "d", env, episodes, data_format=data_format)
    (theirs,) = MinariStorage.read(folder / "data").get_episodes([0])
    ours = fastrl.load_dataset(folder).obs
    assert list(ours) == ["eyes.0"]
    assert_array_equal(ours["eyes.0"], theirs["observations"]["eyes"][0])
    assert "'mission' is text" in caplog.text


def test_an_image_in_another_format_reaches_no_other_decoder(tmp_path):
    folder, frame = played(tmp_path / "d", Match("image"), 1), io.BytesIO()
    Image.new("RGB", (36, 36)).save(frame, "PNG")
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file["episode_0/observations"] = [np.frombuffer(frame.getvalue(), np.uint8)] * 2
    with pytest.raises(fastrl.UsageError, match="episode 0, observations must hold JPEG"):
        fastrl.load_dataset(folder)


def test_masks_may_be_in_the_infos(tmp_path):
    masks = np.int8([[1, 1, 1], [0, 1, 0]])
    episodes = (each | {"infos": {"action_mask": masks}} for each in random_episodes(Match(), 1))
    dataset = fastrl.load_dataset(write_minari(tmp_path / "d", Match(), episodes))
    assert_array_equal(dataset.obs["action_mask"], masks)


def with_metadata(folder, **changes):
    path = folder / "data" / "metadata.json"
    entries = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in entries.items() if x is not None}))
    return folder


def test_the_code_that_a_dataset_names_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_dataset.py").write_text("from probe_envs import Match")
    monkeypatch.syspath_prepend(tmp_path)
    named = gymnasium.envs.registration.EnvSpec("Named-v0", "named_by_dataset:Match").to_json()
    folder = with_metadata(played(tmp_path / "d", Match(), 1), env_spec=named)
    assert len(fastrl.load_dataset(folder)) == 1
    with pytest.raises(fastrl.UsageError, match="has no action_space"):
        fastrl.load_dataset(with_metadata(folder, action_space=None))
    assert "named_by_dataset" not in sys.modules


def test_arrow_loads_or_names_its_library(tmp_path):
    if HAS_ARROW:
        episodes = random_episodes(Shop(), 3)
        folder = write_minari(tmp_path / "d", Shop(), episodes, data_format="arrow")
        expected = fastrl.load_dataset(played(tmp_path / "hdf5", Shop(), 3))
        assert_array_equal(fastrl.load_dataset(folder).obs["goods"], expected.obs["goods"])
    else:
        folder = with_metadata(played(tmp_path / "d", Match(), 1), data_format="arrow")
        with pytest.raises(fastrl.UsageError, match=r"stored as arrow.*minari\[arrow\]"):
            fastrl.load_dataset(folder)


@pytest.mark.parametrize("data_format", FORMATS)
def test_a_long_episode_loads_whole_or_is_refused(tmp_path, data_format):
    flags = np.zeros(40_000, bool)
    episode = {"actions": flags * 0, "rewards": flags * 1.0, "terminations": flags}
    episode |= {"truncations": flags, "observations": np.zeros((40_001, 2))}
    folder = write_minari(tmp_path / "d", Match(), [episode], data_format=data_format)
    if data_format == "hdf5":
        assert len(fastrl.load_dataset(folder)) == 40_000
    else:
        with pytest.raises(fastrl.UsageError, match="counts 40,000 steps, and Minari reads 32,767"):
            fastrl.load_dataset(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_episodes": 1}, "counts 2 steps, and Minari reads 1$"),
        ({"total_episodes": 3}, "episode_2"),
        ({"data_format": None}, "data_format"),
        ({"action_space": json.dumps({"type": "Discrete", "n": 10**30, "start": 0})}, "cannot"),
    ],
)
def test_a_fault_in_the_metadata_is_named(tmp_path, changes, message):
    with pytest.raises(fastrl.UsageError, match=message):
        fastrl.load_dataset(with_metadata(played(tmp_path / "d", Match(), 2), **changes))


@pytest.mark.parametrize("field", ["observations", "actions", "rewards", "terminations"])
def test_a_field_that_an_episode_lacks_is_named(tmp_path, field):
    folder = played(tmp_path / "d", Match(), 2)
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        del file[f"episode_1/{field}"]
    with pytest.raises(fastrl.UsageError, match=f"'{field}'"):
        fastrl.load_dataset(folder)


def test_an_episode_with_too_few_observations_is_named(tmp_path):
    episodes = list(random_episodes(Match(), 2))
    episodes[1]["observations"] = episodes[1]["observations"][:1]
    with pytest.raises(fastrl.UsageError, match=r"episode 1, observations has shape \(1, 2\)"):
        fastrl.load_dataset(write_minari(tmp_path / "d", Match(), episodes))


@pytest.mark.parametrize(
    ("recorded", "env", "message"),
    [
        (Match(), "CartPole-v1", r"sizes \[3\] counted from \[-1\], and the env's .*\[2\]"),
        (Match(action="box"), "Pendulum-v1", r"from \[2\] to \[10\], and .* \[-2\] to \[2\]"),
        (Match("dict"), Match, r"parts \['a.bit', 'speed'\], and the env's \['obs'\]"),
        (Match("category"), Match, "observation 'obs' is a .*category.*vector"),
    ],
)
def test_spaces_that_are_not_the_envs_are_named(train, tmp_path, recorded, env, message):
    with pytest.raises(fastrl.UsageError, match=message):
        train("bc", env, dataset=played(tmp_path / "d", recorded, 1), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_npz_is_checked_against_the_env(train, tmp_path):
    with pytest.raises(fastrl.UsageError, match=r"observations has rows of shape \(2,\).*\(4,\)"):
        train("dqn", "CartPole-v1", dataset=write_npz(tmp_path / "d.npz"))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [2, 3]]),
        spaces.MultiBinary(3),
        spaces.Box(0, 255, (2,), np.uint8),
        spaces.Box(-np.inf, 3, (2, 1), np.float64),
    ],
)
def test_spaces_made_from_a_spec_describe_the_same_choices(space):
    spec = describe(spaces.Dict([("z", space), ("a", space)]), space)
    again = describe(*spaces_of(spec))
    assert list(again.fields.items()) == list(spec.fields.items())
    assert vars(again.actions) | {"dtype": ""} == vars(spec.actions) | {"dtype": ""}
