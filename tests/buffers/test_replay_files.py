import contextlib
import copy
import json
import pickle
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from replay_model import as_dict, by_id, count_up, same, step

from fastrl.buffers import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer, archive

# `play(PrioritizedReplayBuffer(5, alpha=1, eps=0, **OPTIONS))`, saved once. Never regenerate it.
FORMAT_1 = Path(__file__).parent / "data" / "format-1.replay"
OPTIONS = {"n_step": 2, "gamma": 0.5, "frame_stack": {"image": 2}, "seed": 7}


def observation(t):
    image = np.uint8([[t, 255], [t + 1, 255]])
    return {"image": image, "achieved_goal": np.int16(t), "desired_goal": np.int16(9)}


def play(buffer, times=range(7)):
    for t in times:
        extras = {"extras": {"logp": t / 4}, "next_extras": {"legal": t % 2 == 0}}
        buffer.add(**step(observation(t), observation(t + 1), t, action=t, **extras))
        if t == 3:
            buffer.end_episodes()
    if isinstance(buffer, PrioritizedReplayBuffer):
        buffer.update_priorities([2, 3], [4, 2])
    return buffer


KINDS = [
    (ReplayBuffer, {}),
    (PrioritizedReplayBuffer, {}),
    (HindsightReplayBuffer, {"reward_fn": np.equal}),
]


def with_checksums(header, contents):
    """A file with any contents, which the checksums do not give away."""
    text = json.dumps(header).encode()
    start = b"FASTRLRB" + struct.pack("<II", 1, len(text)) + text
    checksums = [struct.pack("<I", zlib.crc32(data)) for data in (start, start + contents)]
    return start + checksums[0] + contents + checksums[1]


def taken_apart(data):
    end = 16 + struct.unpack_from("<I", data, 12)[0]
    return json.loads(data[16:end]), data[end + 4 : -4]


@pytest.mark.parametrize(("kind", "functions"), KINDS)
@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy"])
def test_a_restored_buffer_goes_on_like_the_original(tmp_path, kind, functions, way):
    buffer = play(kind(5, **OPTIONS, **functions))
    buffer.sample(3)
    buffer.save(tmp_path / "buffer")
    restored = {
        "file": lambda: kind.load(tmp_path / "buffer", **functions),
        "pickle": lambda: pickle.loads(pickle.dumps(buffer)),
        "deepcopy": lambda: copy.deepcopy(buffer),
    }[way]()
    batches = [as_dict(play(each, [7, 8]).sample(64)) for each in (buffer, restored)]
    assert same(*batches)


def test_a_buffer_without_steps_can_be_saved(tmp_path):
    ReplayBuffer(50, seed=3).save(str(tmp_path / "buffer"))
    buffers = (
        ReplayBuffer.load(str(tmp_path / "buffer")),
        ReplayBuffer(50, seed=3),
        ReplayBuffer(50),
    )
    loaded, seeded, unseeded = (count_up(each, 50).sample(20).id.tolist() for each in buffers)
    assert loaded == seeded != unseeded


def test_format_1_still_loads():
    buffer = PrioritizedReplayBuffer.load(FORMAT_1)
    assert (len(buffer), buffer.capacity) == (5, 5)
    assert buffer.sample(8).id.tolist() == [5, 2, 2, 2, 2, 3, 3, 4]
    expected = {
        "obs": observation(5),
        "action": 5,
        "reward": 8,
        "next_obs": observation(7),
        "discount": 0.25,
        "weight": 1,
        "id": 5,
        "extras": {"logp": 1.25},
        "next_extras": {"legal": True},
    }
    assert same(by_id(buffer)[5], expected)
    assert by_id(play(buffer, [7]))[6]["reward"] == 9.5


def test_every_cut_and_every_changed_byte_is_refused(tmp_path):
    data, path = FORMAT_1.read_bytes(), tmp_path / "buffer"
    for i in range(len(data)):
        for damaged in (data[:i], data[:i] + bytes([data[i] ^ 0x81]) + data[i + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="cannot load"):
                PrioritizedReplayBuffer.load(path)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda data: pickle.dumps(data), "not a fastrl replay buffer"),
        (lambda data: data[:8] + b"\2" + data[9:], "it has format 2"),
        (lambda data: data[:-9], "cut off"),
        (lambda data: data + b"\0", "goes on after"),
        (lambda data: with_checksums([], b""), "cannot load"),
        (lambda data: with_checksums({"kind": "ReplayBuffer"}, b""), "it holds a ReplayBuffer"),
    ],
)
def test_a_foreign_file_says_what_it_is(tmp_path, alter, message):
    (tmp_path / "buffer").write_bytes(alter(FORMAT_1.read_bytes()))
    with pytest.raises(ValueError, match=message):
        PrioritizedReplayBuffer.load(tmp_path / "buffer")


@pytest.mark.parametrize(
    "field", [[[], "|O"], [[2**40, 2**40], "<f4"], [[1] * 70, "<f4"], "x", None]
)
def test_a_header_with_an_impossible_field_is_refused(tmp_path, field):
    header, contents = taken_apart(FORMAT_1.read_bytes())
    header["schema"]["action"] = field
    (tmp_path / "buffer").write_bytes(with_checksums(header, contents))
    with pytest.raises((ValueError, MemoryError)):
        PrioritizedReplayBuffer.load(tmp_path / "buffer")


@pytest.mark.filterwarnings("ignore:a row that follows")
@pytest.mark.parametrize(("kind", "functions"), KINDS[1:])
def test_false_contents_under_true_checksums_are_refused_or_harmless(tmp_path, kind, functions):
    path, outcomes = tmp_path / "buffer", set()
    play(kind(5, **OPTIONS, **functions)).save(path)
    header, contents = taken_apart(path.read_bytes())
    for i in range(len(contents)):
        for byte in (1, 255):
            path.write_bytes(
                with_checksums(header, contents[:i] + bytes([byte]) + contents[i + 1 :])
            )
            try:
                buffer = kind.load(path, **functions)
            except ValueError:
                outcomes.add("refused")
                continue
            outcomes.add("loaded")
            assert len(buffer.sample(16).id) == 16
            with contextlib.suppress(
                ValueError
            ):  # Its ids may differ from those that play updates.
                play(buffer, range(7, 13))
            assert len(buffer.sample(16).id) == 16
    assert outcomes == {"refused", "loaded"}


def test_an_interrupted_save_leaves_the_old_file_and_a_working_buffer(tmp_path, monkeypatch):
    buffer = count_up(ReplayBuffer(9), 2)
    buffer.save(tmp_path / "buffer")
    write = archive.ArchiveWriter.write

    def interrupted(self, view):
        if len(view) == 8:  # The first of the native contents.
            raise KeyboardInterrupt
        write(self, view)

    monkeypatch.setattr(archive.ArchiveWriter, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        count_up(buffer, 2).save(tmp_path / "buffer")
    assert [path.name for path in tmp_path.iterdir()] == ["buffer"]
    assert (len(ReplayBuffer.load(tmp_path / "buffer")), len(buffer)) == (2, 4)


def test_using_a_buffer_within_its_own_save_is_an_error_and_no_deadlock(tmp_path, monkeypatch):
    buffer = count_up(ReplayBuffer(9), 2)
    monkeypatch.setattr(archive.ArchiveWriter, "write", lambda self, view: len(buffer))
    with pytest.raises(RuntimeError, match="within its own save"):
        buffer.save(tmp_path / "buffer")


def test_saving_and_loading_make_no_copy(tmp_path):
    buffer = ReplayBuffer(9)
    buffer.add(**step(np.zeros(10**6), np.ones(10**6)))
    tracemalloc.start()
    try:
        buffer.save(tmp_path / "buffer")
        ReplayBuffer.load(tmp_path / "buffer")
        assert tracemalloc.get_traced_memory()[1] < buffer.nbytes / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["missing/buffer", "file/buffer", "folder"])
def test_a_path_that_cannot_be_written_is_named(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises((FileNotFoundError, NotADirectoryError, IsADirectoryError)) as caught:
        ReplayBuffer(9).save(tmp_path / name)
    assert caught.value.filename == str(tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 2
