"""This module turns the orders to train and to replay into the steps of the user's loop."""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch.distributed as dist

from monarch._base.errors import UsageError
from monarch._base.say import say
from monarch._native import Act, Activity, Order
from monarch._runtime.telemetry.spans import recorded
from monarch.ft._rank.attempt import LoopContext
from monarch.ft._rank.checkpoints import Checkpoints
from monarch.ft._rank.offer import Places
from monarch.ft._rank.step import Step
from monarch.ft._rank.sync_modes import SyncMode


class Loop:
    """A `Loop` yields each `Step` to the user's code on one rank.

    It is also the `Replicated` for the objects that `steps` was given.
    """

    def __init__(
        self, loop_context: LoopContext, sync_mode: SyncMode, checkpoints: Checkpoints | None
    ) -> None:
        self._loop_context = loop_context
        self._replication = loop_context.replication
        self._client = loop_context.client
        self._sync_mode = sync_mode
        self._checkpoints = checkpoints
        self._leaving_error: Exception | None = None

    def begin(self) -> Iterator[Step]:
        """Returns the generator of steps. Only the user holds it, so that a `break` closes it."""
        steps = self._steps()
        self._generator = weakref.ref(steps)
        return steps

    def _steps(self) -> Generator[Step, None, None]:
        try:
            while order := self._replication.next_work():
                if order.act is Act.TRAIN:
                    with recorded(Activity.STEP, "step", order.step):
                        yield from self._sync_mode.train(order)
                else:
                    yield from self._replay(order)
        except GeneratorExit:
            self._leave()
            raise
        finally:
            self._loop_context.gradients.close()
            self._loop_context.sampling.close()

    def finish(self) -> None:
        """Follows orders until the run ends, after the user's function has returned."""
        if steps := self._generator():
            steps.close()
        if self._leaving_error:
            raise self._leaving_error
        if not (self._replication.has_left or self._replication.is_finished):
            raise UsageError("the function returned, but its steps had neither ended nor been left")
        if self._replication.has_left:
            if undone := self._sync_mode.undone:
                say(f"a break in mid-round undid the steps in {undone}", prefix="monarch.ft")
            self._client.supervisor.rank_broke.broadcast(self._client.replica_id, self._client.rank)
            while self._replication.next_work():
                pass  # the `break` has overtaken it

    def capture(self) -> tuple[Any, Places]:
        state = self._loop_context.state
        record = self._loop_context.sampling.record(self._loop_context.step)
        return (state.trees(), record), state.weights()

    def places(self) -> Places:
        return self._loop_context.state.weights(to_write=True)

    def restore(self, captured: Any, step: int) -> None:
        if self._checkpoints:
            self._checkpoints.require_shared()
        trees, record = captured
        self._loop_context.sampling.adopt(record)
        self._loop_context.state.load(trees)
        self._loop_context.step = step
        if step and (sequence := self._loop_context.sampling.sequence):
            sequence.catch_up(dist.group.WORLD)

    def digest(self) -> tuple[str, float]:
        return self._loop_context.state.digest(self._sync_mode.audits_only_trained)

    def originate(self, lost_step: int) -> int:
        step = self._checkpoints.load_newest() if self._checkpoints else None
        if step is None:
            self._loop_context.sampling.choose()
        else:
            self._loop_context.step = step
        return self._loop_context.step

    def save(self, step: int, on_done: Callable[[str], None]) -> None:
        assert self._checkpoints
        self._checkpoints.save(step, on_done)

    def _leave(self) -> None:
        """Reports that the user has left the loop, and freezes the state.

        A generator cannot tell a `break` from an exception. After a `break`, the run still needs
        the state as it is at this moment.
        """
        self._replication.has_left = True
        self._client.supervisor.rank_left.broadcast(
            self._client.replica_id, self._client.rank, self._loop_context.step
        )
        self._replication.cross_group.abort()
        try:
            self._loop_context.state.freeze()
        except Exception as error:
            self._leaving_error = error

    def _replay(self, order: Order) -> Iterator[Step]:
        """Yields the steps that a replica that heals has missed, with a member's sums."""
        entry = self._replication.fetch_missed(order, self._loop_context.gradients.places())
        if entry:
            yield from self._sync_mode.replay(order, entry["sums"])
        elif entry is not None:  # the members have skipped it
            self._loop_context.step = order.until
