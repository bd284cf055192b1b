"""Torch's threads stop spinning while a run has to share its cores."""

import os
import threading
import time

import psutil
import pytest

from fastrl.training import crowding


def threads_now():
    return {thread.id for thread in psutil.Process().threads()}


def comes_true(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.skipif(not crowding.openmp_function("GOMP_parallel"), reason="needs GNU OpenMP")
def test_openmp_has_more_threads_than_cores_only_while_they_are_crowded(monkeypatch):
    is_crowded, before = threading.Event(), threads_now()
    monkeypatch.setattr(crowding, "_SECONDS_TO_NOTICE", 0.01)
    monkeypatch.setattr(crowding, "_SECONDS_TO_CALM_DOWN", 0.01)
    waited = [0, time.monotonic_ns()]

    def nanoseconds_waited(_):
        now = time.monotonic_ns()
        waited[:] = waited[0] + (now - waited[1]) * is_crowded.is_set(), now
        return waited[0]

    def started():
        return len(threads_now() - before)

    monkeypatch.setattr(crowding._Watch, "_nanoseconds_waited", nanoseconds_waited)
    with crowding.sparing_crowded_cores(2):
        for crowded in False, True, False, True:
            is_crowded.set() if crowded else is_crowded.clear()
            # The watch, the team's first thread, and one more for each core.
            expected = 2 + len(os.sched_getaffinity(0)) if crowded else 1
            assert comes_true(lambda expected=expected: started() == expected)
    assert comes_true(lambda: not started())
