"""Follows the coordinator's orders, and turns those that train into the user's steps."""

import sys
import weakref
from collections.abc import Generator, Iterator

from monarch._base.errors import UsageError
from monarch._groups.scoped_store import ScopeClosed
from monarch._native import Activity
from monarch._runtime.telemetry.spans import recorded
from monarch._training.tensor_tree import Packed
from monarch.ft._protocol import Order
from monarch.ft._rank.attempt import LoopContext
from monarch.ft._rank.checkpoints import Checkpoints
from monarch.ft._rank.methods import EveryStep, Rounds
from monarch.ft._rank.state.replicated import Snapshot
from monarch.ft._rank.step import Step
from monarch.rdma import RDMATransferError

_VERDICTS = "commit", "retry", "skip"
_SAMPLING = "monarch_sampling"  # beside the objects, in what a replica heals from


class Loop:
    def __init__(
        self, loop_context: LoopContext, method: EveryStep | Rounds, checkpoints: Checkpoints | None
    ) -> None:
        self._loop_context, self._method, self._checkpoints = loop_context, method, checkpoints
        self._has_left = self._is_finished = False
        self._leaving_error: Exception | None = None

    def begin(self) -> Iterator[Step]:
        """Only the user holds the generator, so that a `break` closes it."""
        steps = self._steps()
        self._generator = weakref.ref(steps)
        return steps

    def _steps(self) -> Generator[Step, None, None]:
        try:
            while not self._is_finished:
                order = self._loop_context.client.next_order()
                if order.act == "train":
                    with recorded(Activity.STEP, "step", order.step):
                        yield from self._method.train(order)
                elif order.act == "replay":
                    yield from self._replay(order)
                else:
                    self._obey(order)
        except GeneratorExit:
            self._leave()
            raise
        finally:
            self._loop_context.gradients.close()
            self._loop_context.sampling.prefetcher = None

    def finish(self) -> None:
        """After the user's function has returned."""
        if steps := self._generator():
            steps.close()
        if self._leaving_error:
            raise self._leaving_error
        if not (self._has_left or self._is_finished):
            raise UsageError("the function returned, but its steps had neither ended nor been left")
        if self._has_left:
            if undone := self._method.undone:
                print(
                    f"monarch.ft: a break in mid-round undid the steps in {undone}", file=sys.stderr
                )
            self._loop_context.client.tell("broke")
            while not self._is_finished:
                self._obey(self._loop_context.client.next_order())

    def next_verdict(self) -> Order:
        while (order := self._loop_context.client.next_order()).act not in _VERDICTS:
            self._obey(order)
        return order

    def _leave(self) -> None:
        """A generator cannot tell a `break` from an exception. After the first, its state is
        still needed as it is now."""
        self._has_left = True
        self._loop_context.client.tell("left", self._loop_context.step)
        self._loop_context.cross_group.abort()
        try:
            self._loop_context.state.freeze()
        except Exception as error:
            self._leaving_error = error

    def _obey(self, order: Order) -> None:
        """Orders that were overtaken by a `break` are passed over."""
        loop_context = self._loop_context
        if order.act == "load" and not self._has_left:
            if self._checkpoints and (step := self._checkpoints.load_newest()) is not None:
                loop_context.step = step
            else:
                loop_context.sampling.choose()
            loop_context.client.report(order, step=loop_context.step)
        elif order.act == "fetch" and not self._has_left:
            if (snapshot := self._fetch(order)) is not None:
                if self._checkpoints:
                    self._checkpoints.require_shared()
                loop_context.sampling.adopt(snapshot.pop(_SAMPLING).open())
                loop_context.state.restore(snapshot)
                loop_context.step = order.step
                loop_context.client.report(order)
        elif order.act == "serve":
            sampling = {_SAMPLING: Packed.of(loop_context.sampling.record())}
            loop_context.recovery.open(order.scope, loop_context.state.snapshot() | sampling)
        elif order.act == "release":
            loop_context.recovery.release(order.step)
        elif order.act == "audit":
            digest = (
                loop_context.state.digest(self._method.only_trained) if order.digest else ("", 0.0)
            )
            loop_context.client.report(order, digest=digest)
        elif order.act == "save":
            assert self._checkpoints
            self._checkpoints.save(
                order.step, lambda error: loop_context.client.tell("saved", error)
            )
        elif order.act == "finish":
            self._is_finished = True

    def _replay(self, order: Order) -> Iterator[Step]:
        if (entry := self._fetch(order, order.step)) is not None:
            self._loop_context.client.report(order)
        if self.next_verdict().act != "commit":
            return
        if entry:
            yield from self._method.replay(order, entry["sums"].open())
        else:  # it was skipped
            self._loop_context.step = order.until

    def _fetch(self, order: Order, *step: int) -> Snapshot | None:
        try:
            return self._loop_context.recovery.fetch(order.scope, *step)
        except (ScopeClosed, RDMATransferError) as error:
            self._loop_context.client.report(order, failed=True, text=str(error))
            return None
