"""Where a trainer's replicas fetch its commands, by number, and leave their answers."""

import asyncio
import collections
import time
from typing import Any

from monarch._base.errors import UsageError
from monarch.actor import Actor, concurrent_endpoint
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.failures import Failed

#: The commands that every replica must carry out, apart from steps.
CHANGES = "apply", "load", "load_state_dict", "set_lr"
NOTHING = "", ()
_PAST_MAX = 128  # twice as many as a replacement can be behind
_NUDGE_INTERVAL_S, _NUDGING_S = 0.1, 600


class CommandLog(Actor):
    """In the controller. The first replica whose ranks have all answered speaks for the others."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._changed, self._turn = ranks, asyncio.Condition(), asyncio.Lock()
        self._layout: RankLayout | None = None
        self._number = -1  # which stands for the start
        self._commands: dict[int, Any] = {}
        self._answers: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
        self._failures: list[Failed] = []
        self._result: list[Any] | None = None
        self._joiners: dict[int, str] = {}  # the life of each replica that has not caught up
        self._is_closed = False
        self._seed: int | None = None

    @concurrent_endpoint
    async def submit(self, *command: Any) -> list[Any]:
        """Without a command, it waits for the start."""
        return await self._carry_out(command)

    @concurrent_endpoint
    async def fetch(self, number: int) -> Any:
        async with self._changed:
            if number == self._number + 1 > 0 and not self._answers and self._result is None:
                refusal = UsageError(
                    "the loss or its gradient is not finite, so nothing was changed"
                )
                self._result = [Failed.of(refusal, 0)]  # the step was passed over
                self._changed.notify_all()
            await self._changed.wait_for(lambda: self._number >= number or self._is_closed)
        return self._commands.get(number, NOTHING)

    @concurrent_endpoint
    async def welcome(self, replica: int, life: str) -> None:
        """A replacement heals between commands, so it is given empty ones until it has."""
        self._joiners[replica], deadline = life, time.monotonic() + _NUDGING_S
        while self._joiners.get(replica) == life and time.monotonic() < deadline:
            if not (self._turn.locked() or self._is_closed):
                await self._carry_out(NOTHING)
            await asyncio.sleep(_NUDGE_INTERVAL_S)

    @concurrent_endpoint
    async def joined(self, replica: int) -> None:
        self._joiners.pop(replica, None)

    @concurrent_endpoint
    async def close(self) -> None:
        async with self._changed:
            self._is_closed = True
            self._joiners.clear()
            self._changed.notify_all()

    @concurrent_endpoint
    async def blame(self, number: int, failure: Failed) -> None:
        self._failures += [failure] * (number == self._number)

    @concurrent_endpoint
    async def answer(self, number: int, life: str, rank: int, value: Any) -> None:
        async with self._changed:
            if number == self._number and self._result is None:
                self._answers[life][rank] = value
                if len(self._answers[life]) == self._ranks:
                    self._result = [self._answers[life][each] for each in range(self._ranks)]
                    self._failures *= any(isinstance(each, Failed) for each in self._result)
                    self._changed.notify_all()

    @concurrent_endpoint
    async def agree(self, layout: RankLayout | None, must_wait: bool) -> RankLayout | None:
        """The first that was offered."""
        async with self._changed:
            self._layout = self._layout or layout
            self._changed.notify_all()
            await self._changed.wait_for(lambda: self._layout or not must_wait)
        return self._layout

    @concurrent_endpoint
    async def seed(self, new: int | None) -> int | None:
        """The one from a checkpoint, if any, with which a replacement builds its model."""
        self._seed = self._seed if new is None else new
        return self._seed

    async def _carry_out(self, command: Any) -> list[Any]:
        async with self._turn, self._changed:
            if command:
                self._number, self._result = self._number + 1, None
                self._commands[self._number] = command
                self._commands.pop(self._number - _PAST_MAX, None)
                self._answers.clear()
                self._failures.clear()
                self._changed.notify_all()
            await self._changed.wait_for(lambda: self._result is not None or self._is_closed)
            if command and command[0] not in CHANGES:  # those who come later need no batch
                self._commands[self._number] = ("step", None) if command[0] == "step" else NOTHING
            return [*self._failures, *(self._result or ())]
