import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from replay_model import count_up, step

from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer, SumTree, memory

ATARI = {"obs": ((4, 84, 84), np.uint8), "action": ((), np.int64)}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts the process in a cgroup, as far as the files that say so go."""
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)

    def limit(bytes_, membership="0::/", file="memory.max"):
        (tmp_path / "cgroup").write_text(membership + "\n")
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(f"{bytes_}\n")

    return limit


def play_atari(buffer, steps):
    """Games of five lives of 30 steps. A lost life only shifts the stack; a new game refills it."""
    rng, stacks = np.random.default_rng(0), []

    def shifted(stack):
        return [*stack[1:], rng.integers(256, size=(84, 84), dtype=np.uint8)]

    stack = [None] * 4
    for t in range(steps):
        if t % 30 == 0:
            stack = shifted(stack) if t % 150 else shifted(stack)[-1:] * 4
        stacks.append((stack, stack := shifted(stack)))
        buffer.add(**step(*map(np.stack, stacks[-1]), terminated=t % 30 == 29))
    return stacks


def test_atari_takes_one_frame_a_step_and_comes_back_whole():
    buffer = PrioritizedReplayBuffer(1500, frame_stack=4, seed=0)
    stacks = play_atari(buffer, 3300)
    assert 84 * 84 < buffer.nbytes / 1500 <= 7400
    batch = buffer.sample(600)
    assert_array_equal(batch.obs, np.array([stacks[id_][0] for id_ in batch.id]), strict=True)
    assert_array_equal(batch.next_obs, np.array([stacks[id_][1] for id_ in batch.id]), strict=True)


def test_memory_is_touched_only_as_the_buffer_fills():
    before = psutil.Process().memory_info().rss
    buffer = PrioritizedReplayBuffer(200_000, frame_stack=4, schema=ATARI)
    play_atari(buffer, 100)
    assert psutil.Process().memory_info().rss - before < 100e6  # Of 1.4 GB.


def test_each_observation_is_stored_once():
    observations, flags = np.random.default_rng(0).random((101, 1000)), np.zeros(100, bool)
    buffer = ReplayBuffer(100)
    others = dict.fromkeys(["action", "terminated", "truncated"], flags)
    buffer.extend(**step(observations[:-1], observations[1:], flags, **others))
    assert buffer.nbytes == pytest.approx(observations.nbytes, rel=0.01)


def test_observations_larger_than_a_chunk_of_storage_survive_a_file(tmp_path):
    observations = np.arange(3, dtype=np.uint8).repeat(33 << 20).reshape(3, -1)
    buffer = PrioritizedReplayBuffer(2)
    buffer.add(**step(observations[0], observations[1]))
    buffer.add(**step(observations[1], observations[2]))
    buffer.save(tmp_path / "buffer")
    assert np.array_equal(buffer.load(tmp_path / "buffer").sample(2).next_obs, observations[1:])
    (tmp_path / "buffer").unlink()


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/pod/job", "pod/memory.max"),
        ("4:memory:/docker/hidden\n0::/", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_buffer_beyond_the_containers_limit_says_what_it_needs(container, membership, file):
    container(10**9, membership, file)
    message = r"capacity 1,000,000, .* needs 7\.1\d GB of memory, but only 1\.00 GB"
    with pytest.raises(MemoryError, match=message):
        PrioritizedReplayBuffer(10**6, frame_stack=4, schema=ATARI)
    with pytest.raises(MemoryError, match=message):
        play_atari(PrioritizedReplayBuffer(10**6, frame_stack=4), 1)
    with pytest.raises(MemoryError, match=r"needs 2\.00 GB"):
        SumTree(200_000_000)


def test_without_a_limit_the_machine_is_the_limit(container):
    container("max")
    assert memory.available_memory() == psutil.virtual_memory().total
    with pytest.raises(MemoryError, match="GB"):
        ReplayBuffer(10**9, schema=ATARI)


def test_observations_that_share_nothing_stop_at_the_limit(container):
    container(10**6)
    buffer, rng = ReplayBuffer(100, frame_stack=4), np.random.default_rng(0)

    def fill():
        for _ in range(100):
            buffer.add(**step(*rng.random((2, 4, 1000))))

    with pytest.raises(MemoryError, match="few observations continue"):
        fill()
    assert buffer.sample(1).obs.shape == (1, 4, 1000)


def test_a_batch_beyond_memory_is_refused():
    with pytest.raises(MemoryError, match="a batch of this size needs"):
        count_up(ReplayBuffer(1), 1).sample(10**9, batches=10**9)
