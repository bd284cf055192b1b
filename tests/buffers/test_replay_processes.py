"""Buffers that a fork or a pickle has copied into another process."""

import copy
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastrl.buffers import PrioritizedReplayBuffer, ReplayBuffer, SumTree

# From 3.12, Python warns of any fork in a process with threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")

ROWS = 1000


def fill(buffer):
    obs, flags = np.arange(ROWS + 1.0), np.zeros(ROWS, bool)
    steps = {"obs": obs[:-1], "next_obs": obs[1:], "action": obs[1:], "reward": obs[1:]}
    buffer.extend(**steps, terminated=flags, truncated=flags)
    return buffer


def ids(buffer):
    return tuple(buffer.sample(16).id.tolist())


def in_fork(work):
    """What `work` gives in a child, which must not hang."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()))
    child.start()
    theirs.close()  # So a child that fails gives an EOFError at once, and is not taken to hang.
    try:
        assert ours.poll(20), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@contextmanager
def repeating(work):
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.forks_beside_a_thread
@pytest.mark.parametrize(
    "work", [lambda b: b.sample(50_000), fill, copy.deepcopy], ids=["sample", "add", "save"]
)
def test_a_child_gets_a_whole_buffer_while_a_thread_uses_it(work):
    buffer = fill(PrioritizedReplayBuffer(ROWS, seed=0))

    def is_whole():
        batch = fill(copy.deepcopy(buffer)).sample(64)
        return len(buffer) == ROWS and bool((batch.next_obs == batch.obs + 1).all())

    with repeating(lambda: work(buffer)):
        assert all(in_fork(is_whole) for _ in range(5))


@pytest.mark.forks_beside_a_thread
def test_a_child_gets_a_whole_sum_tree():
    tree, indices = SumTree(100_000), np.arange(100_000)
    values = itertools.cycle([np.ones(100_000), np.full(100_000, 2.0)])
    tree.update(indices, next(values))
    with repeating(lambda: tree.update(indices, next(values))):
        assert {in_fork(lambda: tree.total) for _ in range(5)} <= {100_000, 200_000}


@pytest.mark.forks_beside_a_thread
def test_a_child_can_add_while_a_thread_makes_the_first_add():
    buffer, arrived, may_go_on = ReplayBuffer(ROWS), threading.Event(), threading.Event()

    class Slow:
        def __array__(self, *_, **__):
            arrived.set()
            may_go_on.wait()
            return np.zeros(())

    rest = {"next_obs": 1.0, "action": 0.0, "reward": 0.0, "terminated": False, "truncated": False}
    thread = threading.Thread(target=buffer.add, kwargs={"obs": Slow(), **rest})
    thread.start()
    arrived.wait()
    try:
        assert in_fork(lambda: len(fill(buffer))) == ROWS
    finally:
        may_go_on.set()
        thread.join()


def test_forks_of_an_unseeded_buffer_draw_their_own_samples(tmp_path):
    buffer = fill(ReplayBuffer(ROWS))
    buffer.save(tmp_path / "file")
    copies = copy.deepcopy(buffer), ReplayBuffer.load(tmp_path / "file")
    children = [in_fork(lambda b=each: ids(b)) for each in (buffer, *copies) for _ in range(2)]
    [in_parent] = {ids(each) for each in (buffer, *copies)}
    assert len({in_parent, *children}) == 7


def test_forks_of_a_seeded_buffer_continue_its_stream():
    buffer = fill(ReplayBuffer(ROWS, seed=1))
    assert in_fork(lambda: ids(buffer)) == ids(buffer)


def test_a_pickle_is_reseeded_in_another_process_only_if_it_had_no_seed():
    buffers = fill(ReplayBuffer(ROWS)), fill(ReplayBuffer(ROWS, seed=1))
    program = (
        "import pickle, sys\n"
        "drawn = [tuple(b.sample(16).id.tolist()) for b in pickle.load(sys.stdin.buffer)]\n"
        "pickle.dump(drawn, sys.stdout.buffer)"
    )
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, input=pickle.dumps(buffers), capture_output=True, check=True)
    unseeded, seeded = pickle.loads(done.stdout)
    assert unseeded != ids(buffers[0])
    assert seeded == ids(buffers[1])


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_reseeding_gives_the_stream_of_a_new_buffer(kind):
    used, empty = fill(kind(ROWS)), kind(ROWS)
    used.sample(5)
    used.reseed(7)
    empty.reseed(7)
    with pytest.raises(ValueError, match="seed is -1"):
        used.reseed(-1)
    expected = ids(fill(kind(ROWS, seed=7)))
    assert in_fork(lambda: ids(used)) == expected
    assert_array_equal([ids(used), ids(fill(empty))], [expected, expected])
