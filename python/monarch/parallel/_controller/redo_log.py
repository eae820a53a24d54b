"""A `RedoLog` has what a trainer has done since its checkpoint, to do it again after a loss."""

import collections
from typing import Any

from monarch.parallel._rank.commands import Command


class RedoLog:
    """A `RedoLog` lists the commands that have changed the state, each with the steps before it.

    None stands for one that is too large to keep, such as a step on a batch of the script's. A
    checkpoint may have been taken before or after a command at its own step, so those that make no
    step must be harmless to repeat.
    """

    def __init__(self) -> None:
        self._entries: collections.deque[tuple[int, Command[Any] | None]] = collections.deque()
        self._first_step = 0

    def add(self, steps: int, command: Command[Any] | None) -> None:
        self._entries.append((steps, command))

    def forget_before(self, steps: int) -> None:
        self._first_step = steps
        while self._entries and self._entries[0][0] < steps:
            self._entries.popleft()

    def start_at(self, steps: int) -> None:
        self._entries.clear()
        self._first_step = steps

    def since(self, steps: int) -> list[Command[Any]] | None:
        """Returns what leads from the checkpoint of that step to the present, if all is kept."""
        later = [command for before, command in self._entries if before >= steps]
        kept = [command for command in later if command is not None]
        return kept if steps >= self._first_step and len(kept) == len(later) else None
