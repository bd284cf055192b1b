"""Which instructions touch each buffer, and the safe ways to move a value to other memory."""

from collections import defaultdict
from collections.abc import Iterator

from fastrl.engine.native.instructions import Instruction
from fastrl.engine.views import Buffer, View, relocated


class Dataflow:
    def __init__(self, instructions: list[Instruction]) -> None:
        self._instructions = dict(enumerate(instructions))
        self.users: defaultdict[Buffer, set[Instruction]] = defaultdict(set)
        for position, instruction in enumerate(instructions):
            instruction.position = position
            self._note(instruction)

    def __iter__(self) -> Iterator[Instruction]:
        """In order. Instructions may be removed on the way."""
        for position in list(self._instructions):
            if position in self._instructions:
                yield self._instructions[position]

    def remove(self, instruction: Instruction) -> None:
        del self._instructions[instruction.position]
        self._forget(instruction)

    def change(self, instruction: Instruction, writes: list[View], reads: list[View]) -> None:
        self._forget(instruction)
        instruction.writes, instruction.reads = writes, reads
        self._note(instruction)

    def defines(self, instruction: Instruction) -> bool:
        """Whether it fills temporaries that nothing else writes to."""
        return all(
            view.buffer.tensor is None
            and view.is_whole
            and self.writers(view.buffer) == [instruction]
            for view in instruction.writes
        )

    def writers(self, buffer: Buffer) -> list[Instruction]:
        users = self.users[buffer]
        return [each for each in users if any(view.buffer is buffer for view in each.writes)]

    def definition(self, view: View) -> Instruction | None:
        """The instruction that defines just this view, if one does."""
        found = (each for each in self.writers(view.buffer) if each.writes == [view])
        return next(filter(self.defines, found), None)

    def sole_reader(self, instruction: Instruction) -> Instruction | None:
        """Of a temporary that `instruction` defines."""
        users = self.users[instruction.out.buffer]
        if len(users) != 2 or not self.defines(instruction):
            return None
        (reader,) = users - {instruction}
        return reader

    def last_use(self, buffer: Buffer) -> int:
        return max(each.position for each in self.users[buffer])

    def is_written(self, view: View, after: int, upto: int) -> bool:
        return any(
            after < each.position <= upto and any(map(view.overlaps, each.writes))
            for each in self.users[view.buffer]
        )

    def move(self, source: View, target: View, but: Instruction | None = None) -> bool:
        """Makes every user of `source`'s buffer use `target`'s memory, if all of them can."""
        moved: dict[View, View] = {}
        users = [each for each in self.users[source.buffer] if each is not but]
        for user in users:
            for view in user.views:
                if view.buffer is source.buffer:
                    new = moved.get(view) or relocated(view, source, target)
                    if new is None or not user.accepts(view, new):
                        return False
                    moved[view] = new
        for user in users:
            writes, reads = (
                [moved.get(v, v) for v in views] for views in (user.writes, user.reads)
            )
            self.change(user, writes, reads)
        return True

    def _note(self, instruction: Instruction) -> None:
        for view in instruction.views:
            self.users[view.buffer].add(instruction)

    def _forget(self, instruction: Instruction) -> None:
        for view in instruction.views:
            self.users[view.buffer].discard(instruction)
