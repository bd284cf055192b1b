"""Finds branches of a plan that can run side by side, such as twin critics or actor and critic.

A small matmul is over before a second thread could have fetched its half of the operands. A whole
branch keeps its activations in one core's cache, and needs only one hand-over.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from typing import TypeAlias

from fastrl.engine.native.instructions import WORK_PER_MOVE, Instruction
from fastrl.engine.views import Buffer, View

Group: TypeAlias = list[Instruction]
Section: TypeAlias = list[list[Group]]  # The groups of each thread, which all run at one time.

# Work is counted as in `Instruction.work`.
_LEAST_BRANCH = 400_000
_HAND_OVER = 100_000
_SHORT = 1 / 16  # Of the longest group.
_SHARING_COST = 1.3  # Of threads that share one instruction, whose operands lie in several caches.
_LOOK_AHEAD = 400  # Groups. It keeps the time to plan in proportion to the plan's length.


def into_sections(
    groups: list[Group], threads: int, parts_of: Callable[[int], int]
) -> Iterator[Section]:
    """`parts_of` says among how many threads a group of so much work is shared if it runs alone."""
    for is_call, run in groupby(groups, lambda group: group[0].call is not None):
        if is_call or threads == 1:
            yield from ([[group]] for group in run)
        else:
            yield from _Scheduler(list(run), threads, parts_of).sections()


class _Scheduler:
    """Groups go by their numbers. None runs before one that it has to follow."""

    def __init__(self, groups: list[Group], threads: int, parts_of: Callable[[int], int]) -> None:
        self._groups, self._threads, self._parts_of = groups, threads, parts_of
        self._work = [sum(each.work for each in group) for group in groups]
        self._waiting = dict(enumerate(_predecessors(groups)))  # Those to come, and for which.
        self._last_writer: dict[Buffer, int] = {}  # The thread.

    def sections(self) -> Iterator[Section]:
        short = _SHORT * max(self._work)
        while self._waiting:
            # Short work that several branches read, such as a minibatch, must not join them.
            for number in self._upcoming():
                if self._work[number] < short and not self._awaited_by(number):
                    yield self._take([[number]])
            if self._waiting:
                lanes = self._shared_out(self._branches())
                self._trim_longest(lanes)
                yield self._take(lanes if self._pays(lanes) else [[next(iter(self._waiting))]])

    def _upcoming(self) -> list[int]:
        return list(islice(self._waiting, _LOOK_AHEAD))

    def _awaited_by(self, number: int) -> set[int]:
        return self._waiting[number] & self._waiting.keys()

    def _branches(self) -> list[list[int]]:
        """Each is a group that could run now, and all that waits for nothing outside the branch."""
        branches: dict[int, list[int]] = {}
        root_of: dict[int, int] = {}
        for number in self._upcoming():
            awaited = self._awaited_by(number)
            if not awaited <= root_of.keys():  # It waits for a group that is in no branch.
                continue
            roots = {root_of[each] for each in awaited}
            if len(roots) <= 1:
                root = root_of[number] = roots.pop() if roots else number
                branches.setdefault(root, []).append(number)
        return list(branches.values())

    def _shared_out(self, branches: list[list[int]]) -> list[list[int]]:
        """Longest first, each goes to the thread that would be done with it first."""
        lanes: list[list[int]] = [[] for _ in range(min(self._threads, len(branches)))]
        loads = [0] * len(lanes)
        for branch in sorted(branches, key=self._work_of, reverse=True):
            cached = self._cached_inputs(branch)
            lane = min(range(len(lanes)), key=lambda n: loads[n] - cached[n] * WORK_PER_MOVE)
            lanes[lane] += branch
            loads[lane] += self._work_of(branch)
        return [sorted(lane) for lane in lanes]

    def _cached_inputs(self, branch: list[int]) -> Counter[int]:
        """How many of the elements that it reads each thread has written."""
        reads = {view for number in branch for each in self._groups[number] for view in each.reads}
        cached: Counter[int] = Counter()
        for buffer, dtype in {(view.buffer, view.dtype) for view in reads}:
            if buffer.tensor is None and buffer in self._last_writer:
                cached[self._last_writer[buffer]] += buffer.nbytes // dtype.itemsize
        return cached

    def _trim_longest(self, lanes: list[list[int]]) -> None:
        """It leaves for later each group that it would mostly do after the others are done."""
        *others, longest = sorted(lanes, key=self._work_of)
        excess = self._work_of(longest) - max(map(self._work_of, others), default=0)
        while longest and excess > self._work[longest[-1]] / 2:
            excess -= self._work[longest.pop()]

    def _pays(self, lanes: list[list[int]]) -> bool:
        loads = sorted(map(self._work_of, lanes))
        if len(loads) < 2 or loads[-2] < _LEAST_BRANCH:
            return False
        works = (self._work[number] for lane in lanes for number in lane)
        in_turn = sum(min(work, work * _SHARING_COST / self._parts_of(work)) for work in works)
        return loads[-1] + _HAND_OVER < in_turn

    def _take(self, lanes: list[list[int]]) -> Section:
        for thread, lane in enumerate(lanes):
            for number in lane:
                del self._waiting[number]
                for each in self._groups[number]:
                    self._last_writer.update((view.buffer, thread) for view in each.writes)
        return [[self._groups[number] for number in lane] for lane in lanes]

    def _work_of(self, numbers: list[int]) -> int:
        return sum(self._work[number] for number in numbers)


def _predecessors(groups: list[Group]) -> Iterator[set[int]]:
    """For each, the earlier ones that write what it touches, or read what it writes."""
    written: defaultdict[Buffer, list[tuple[View, int]]] = defaultdict(list)
    read: defaultdict[Buffer, list[tuple[View, int]]] = defaultdict(list)
    for number, group in enumerate(groups):
        writes = {view for each in group for view in each.writes}
        reads = {view for each in group for view in each.reads}
        yield {
            earlier
            for views, accesses in ((reads | writes, written), (writes, read))
            for view in views
            for theirs, earlier in accesses[view.buffer]
            if view.overlaps(theirs)
        }
        for views, accesses in (writes, written), (reads, read):
            for view in views:
                accesses[view.buffer].append((view, number))
