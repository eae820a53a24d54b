"""This module has the actor in the controller to which a trainer's replicas answer."""

import asyncio
import collections
from typing import Any

from monarch.actor import Actor, concurrent_endpoint
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.failures import RankFailure

#: The number under which a replica answers whether it has built its model. Tasks count from 1.
START = 0


class Collector(Actor):
    """The `Collector` gathers the ranks' answers to each task, and keeps the replicas' layout.

    A task's result comes from the first replica whose ranks have all answered.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._layout: RankLayout | None = None
        self._has_layout = asyncio.Event()
        self._begin(START)

    @concurrent_endpoint
    async def wait_for_answers(self, task: int) -> list[Any]:
        """Returns each rank's result or `RankFailure`."""
        self._is_present(task)
        return await self._result

    @concurrent_endpoint
    async def answer(self, task: int, replica_id: int, rank: int, value: Any) -> bool:
        """Returns whether the answer was still awaited."""
        if not self._is_present(task) or self._result.done():
            return False
        answers = self._answers[replica_id]
        answers[rank] = value
        if len(answers) == self._ranks:
            values = [answers[each] for each in range(self._ranks)]
            # Without a failure among them, the causes are from an attempt that was made again.
            has_failed = any(isinstance(each, RankFailure) for each in values)
            self._result.set_result([*self._causes, *values] if has_failed else values)
            self._answers.clear()
        return True

    @concurrent_endpoint
    async def note_cause(self, task: int, failure: RankFailure) -> None:
        """Keeps the root cause of a failed step, which the replica that answers may not have."""
        if self._is_present(task):
            self._causes.append(failure)

    @concurrent_endpoint
    async def layout(self, must_wait: bool) -> RankLayout | None:
        if must_wait:
            await self._has_layout.wait()
        return self._layout

    @concurrent_endpoint
    async def set_layout(self, layout: RankLayout) -> None:
        self._layout = layout
        self._has_layout.set()

    def _is_present(self, task: int) -> bool:
        if task > self._task:
            self._begin(task)
        return task == self._task

    def _begin(self, task: int) -> None:
        self._task = task
        self._answers: dict[int, dict[int, Any]] = collections.defaultdict(dict)
        self._causes: list[RankFailure] = []
        self._result: asyncio.Future[list[Any]] = asyncio.Future()
