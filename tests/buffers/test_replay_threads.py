"""Buffers shared between threads. These tests also run under ThreadSanitizer, so no torch."""

import copy
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from replay_model import count_up

from fastrl.buffers import HindsightReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer, SumTree

ENVS = np.arange(4)
ROUNDS = 1500


def observation(t):
    position = ENVS * 10**6 + t
    frames = (position[:, None] + np.arange(-1, 1))[:, :, None].repeat(64, axis=2)
    return {"frames": frames, "achieved_goal": position, "desired_goal": position}


def act(buffer, times):
    flags = {"terminated": ENVS < 0, "truncated": ENVS < 0}
    for t in times:
        buffer.add(
            obs=observation(t), action=ENVS, reward=ENVS, next_obs=observation(t + 1), **flags
        )


def learn(buffer):
    batch = buffer.sample(32)
    position = batch.action * 10**6 + batch.id // 4
    assert (batch.obs["frames"][:, 1] == position[:, None]).all()
    assert (batch.next_obs["frames"][:, 0] == position[:, None] + 1).all()
    if isinstance(buffer, PrioritizedReplayBuffer):
        buffer.update_priorities(batch.id, batch.action + 1)


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


@pytest.mark.parametrize(
    ("kind", "options"),
    [(PrioritizedReplayBuffer, {}), (HindsightReplayBuffer, {"reward_fn": np.equal})],
)
def test_one_thread_adds_while_others_sample_update_and_copy(kind, options):
    buffer = kind(64, num_envs=4, n_step=2, frame_stack={"frames": 2}, **options)
    act(buffer, range(2))
    together(
        lambda: act(buffer, range(2, ROUNDS)),
        lambda: [learn(buffer) for _ in range(ROUNDS)],
        lambda: [learn(copy.deepcopy(buffer)) for _ in range(30)],
    )
    assert buffer.num_drawable == 60


def test_threads_that_race_to_the_first_add_lose_nothing():
    for _ in range(20):
        buffer = ReplayBuffer(64, num_envs=4)
        together(*[lambda buffer=buffer: act(buffer, range(2))] * 3)
        assert len(buffer) == 24


def test_threads_may_share_a_sum_tree():
    tree = SumTree(1000)
    tree.update([0, 999], [1, 1])

    def swing():
        for i in range(ROUNDS):
            tree.update([0, 999], [i + 1, i + 1])

    def draw():
        for _ in range(ROUNDS):
            assert_array_equal(tree.sample(2, 0), [0, 999])

    together(swing, draw)


def test_python_runs_while_another_thread_samples():
    buffer = count_up(PrioritizedReplayBuffer(9), 9)
    out = buffer.sample(1000, batches=1000)
    deadline, saw_half_a_sample = time.monotonic() + 20, False
    while not saw_half_a_sample and time.monotonic() < deadline:
        out.id[:] = -1
        sampler = threading.Thread(target=lambda: buffer.sample(1000, batches=1000, out=out))
        sampler.start()
        while sampler.is_alive():
            saw_half_a_sample |= out.id[0, 0] >= 0 > out.id[-1, -1]
    assert saw_half_a_sample


def test_a_daemon_thread_in_the_buffer_does_not_spoil_the_exit():
    script = """
import threading, time
from fastrl.buffers import ReplayBuffer
buffer = ReplayBuffer(9)
buffer.add(obs=0, action=0, reward=0, next_obs=1, terminated=False, truncated=False)
def sample():
    while True:
        buffer.sample(10_000)
threading.Thread(target=sample, daemon=True).start()
time.sleep(0.05)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


# The thread is still in Python code that native code called when the interpreter starts to exit,
# and asks for the GIL while a finalizer keeps the process alive.
EXIT_DURING_A_CALLBACK = """
import copy, os, sys, threading, time, types
from fastrl.buffers import Batch, ReplayBuffer, archive, fields
buffer = ReplayBuffer(9)
step = dict(obs=0, action=0, reward=0, next_obs=1, terminated=False, truncated=False)
buffer.add(**step)
inside = threading.Event()

class Late:
    def __del__(self, sleep=time.sleep, write=os.write, size=buffer.__len__, error=RuntimeError):
        sleep(0.1)
        try:
            write(1, b"%d" % size())
        except error:
            write(1, b"refused")

def linger(*arguments):
    while sys._getframe(1).f_code.co_name != "__init__":  # Not in a file's header.
        inside.set()
        time.sleep(0.001)

{callback} = linger
sys.modules["late"] = types.ModuleType("late")
sys.modules["late"].finalizer = Late()
threading.Thread(target=lambda: {call}, daemon=True).start()
inside.wait()
"""


@pytest.mark.parametrize(
    ("callback", "call", "last_words"),
    [
        ("archive.ArchiveWriter.write", "copy.deepcopy(buffer)", b"refused"),
        ("fields.as_array", "buffer.add(**step | {'obs': [0]})", b"1"),
        ("Batch.__init__", "buffer.sample(1)", b"1"),
    ],
)
def test_a_daemon_thread_in_a_callback_does_not_spoil_the_exit(callback, call, last_words):
    script = EXIT_DURING_A_CALLBACK.format(callback=callback, call=call)
    # In development mode, freeing an object without the GIL always aborts.
    command = [sys.executable, "-X", "dev", "-c", script]
    ended = subprocess.run(command, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, last_words, b"")
