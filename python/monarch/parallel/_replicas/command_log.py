"""This module has the actor in the controller from which a trainer's replicas fetch commands."""

import asyncio
import collections
import time
from typing import Any

from monarch._base.errors import UsageError
from monarch.actor import Actor, concurrent_endpoint
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.commands import Command, Step
from monarch.parallel._rank.failures import RankFailure

#: The number under which a replica answers whether it has built its model.
START = -1

_ENTRIES_MAX = 128  # twice as many as a replacement can be behind
_EMPTY_COMMAND_INTERVAL_S = 0.1
_HEALING_TIMEOUT_S = 600


class PastStep:
    """A `PastStep` replaces a finished `Step` in the log, since replaying it needs no batch."""


#: None is the empty command, for which a replica only commits its step of `monarch.ft`.
Entry = Command[Any] | PastStep | None


class CommandLog(Actor):
    """The `CommandLog` numbers commands and keeps the recent ones, for a new replica to replay.

    A command's number is that of the step of `monarch.ft` which carries it out. Its result comes
    from the first replica whose ranks have all answered. An *incarnation* is a name for one life
    of a replica, which its replacement does not share.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._changed = asyncio.Condition()
        self._command_lock = asyncio.Lock()  # one command runs at a time
        self._entries: dict[int, Entry] = {}
        self._layout: RankLayout | None = None
        self._seed: int | None = None
        self._is_closed = False
        #: By index, the incarnation of each replica that has not caught up.
        self._joiners: dict[int, str] = {}

        # These are about the latest command.
        self._number = START
        self._answers: dict[str, dict[int, Any]] = collections.defaultdict(dict)
        self._backward_failures: list[RankFailure] = []
        self._result: list[Any] | None = None

    # For the driver

    @concurrent_endpoint
    async def wait_for_start(self) -> list[Any]:
        """Returns the answers of the first replica that has built its model, or failed to."""
        async with self._command_lock, self._changed:
            return await self._wait_for_result()

    @concurrent_endpoint
    async def submit(self, command: Command[Any] | None) -> list[Any]:
        """Returns each rank's result or `RankFailure`."""
        return await self._submit(command)

    @concurrent_endpoint
    async def set_seed(self, seed: int) -> None:
        self._seed = seed

    @concurrent_endpoint
    async def close(self) -> None:
        """Ends the waits for commands and results."""
        async with self._changed:
            self._is_closed = True
            self._joiners.clear()
            self._changed.notify_all()

    # For a replica that starts

    @concurrent_endpoint
    async def loaded_seed(self) -> int | None:
        """Returns the seed since the last checkpoint was loaded, for a replacement's model."""
        return self._seed

    @concurrent_endpoint
    async def known_layout(self) -> RankLayout | None:
        return self._layout

    @concurrent_endpoint
    async def wait_for_layout(self) -> RankLayout:
        async with self._changed:
            while self._layout is None:
                await self._changed.wait()
            return self._layout

    @concurrent_endpoint
    async def propose_layout(self, layout: RankLayout) -> RankLayout:
        """Returns the layout that all replicas must use. The first one proposed wins."""
        async with self._changed:
            if self._layout is None:
                self._layout = layout
                self._changed.notify_all()
            return self._layout

    @concurrent_endpoint
    async def help_to_join(self, replica: int, incarnation: str) -> None:
        """Submits empty commands until the replica has joined, as it heals only between steps."""
        self._joiners[replica] = incarnation
        deadline = time.monotonic() + _HEALING_TIMEOUT_S
        while self._joiners.get(replica) == incarnation and time.monotonic() < deadline:
            if not (self._command_lock.locked() or self._is_closed):
                await self._submit(None)
            await asyncio.sleep(_EMPTY_COMMAND_INTERVAL_S)

    @concurrent_endpoint
    async def joined(self, replica: int) -> None:
        self._joiners.pop(replica, None)

    # For a replica that trains

    @concurrent_endpoint
    async def fetch(self, number: int) -> Entry:
        """Waits until there is a command of that number, or the log is closed."""
        async with self._changed:
            has_moved_on = self._number != START and number == self._number + 1
            if has_moved_on and not self._answers and self._result is None:
                # Replicas leave a step unanswered only if `monarch.ft` has skipped it.
                error = UsageError("the loss or its gradient is not finite, so nothing was changed")
                self._result = [RankFailure.of(error, 0)]
                self._changed.notify_all()
            await self._changed.wait_for(lambda: self._number >= number or self._is_closed)
        return self._entries.get(number)

    @concurrent_endpoint
    async def backward_failed(self, number: int, failure: RankFailure) -> None:
        """Keeps the root cause of a failed step, which the replica that answers may not have."""
        if number == self._number:
            self._backward_failures.append(failure)

    @concurrent_endpoint
    async def answer(self, number: int, incarnation: str, rank: int, value: Any) -> None:
        async with self._changed:
            if number != self._number or self._result is not None:
                return
            answers = self._answers[incarnation]
            answers[rank] = value
            if len(answers) < self._ranks:
                return
            self._result = [answers[each] for each in range(self._ranks)]
            if not any(isinstance(each, RankFailure) for each in self._result):
                self._backward_failures.clear()  # they are from an attempt that was done again
            self._changed.notify_all()

    async def _submit(self, command: Command[Any] | None) -> list[Any]:
        async with self._command_lock, self._changed:
            self._number += 1
            self._entries[self._number] = command
            self._entries.pop(self._number - _ENTRIES_MAX, None)
            self._result = None
            self._answers.clear()
            self._backward_failures.clear()
            self._changed.notify_all()
            result = await self._wait_for_result()
            self._entries[self._number] = _for_replay(command)
            return result

    async def _wait_for_result(self) -> list[Any]:
        await self._changed.wait_for(lambda: self._result is not None or self._is_closed)
        return [*self._backward_failures, *(self._result or ())]


def _for_replay(command: Command[Any] | None) -> Entry:
    """Returns the least that a replica needs of a finished command in order to catch up."""
    if isinstance(command, Step):
        return PastStep()
    if command is not None and command.changes_state:
        return command
    return None
