"""Follows the coordinator's orders, and turns those that train into the user's steps."""

import sys
import weakref
from collections.abc import Generator, Iterator

from monarch._base.errors import Refusal
from monarch._groups.scoped_store import Closed
from monarch._native import Activity
from monarch._runtime.telemetry.spans import recorded
from monarch._training.tensor_tree import Packed
from monarch.ft._protocol import Order
from monarch.ft._rank.attempt import Tools
from monarch.ft._rank.checkpoints import Checkpoints
from monarch.ft._rank.methods import EveryStep, Rounds
from monarch.ft._rank.state.replicated import Snapshot
from monarch.ft._rank.step import Step
from monarch.rdma import RDMATransferError

_VERDICTS = "commit", "retry", "skip"
_SAMPLING = "monarch_sampling"  # beside the objects, in what a replica heals from


class Loop:
    def __init__(
        self, tools: Tools, method: EveryStep | Rounds, checkpoints: Checkpoints | None
    ) -> None:
        self._tools, self._method, self._checkpoints = tools, method, checkpoints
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
                order = self._tools.line.next_order()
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
            self._tools.gradients.close()
            self._tools.sampling.prefetcher = None

    def finish(self) -> None:
        """After the user's function has returned."""
        if steps := self._generator():
            steps.close()
        if self._leaving_error:
            raise self._leaving_error
        if not (self._has_left or self._is_finished):
            raise Refusal("the function returned, but its steps had neither ended nor been left")
        if self._has_left:
            if undone := self._method.undone:
                print(
                    f"monarch.ft: a break in mid-round undid the steps in {undone}", file=sys.stderr
                )
            self._tools.line.tell("broke")
            while not self._is_finished:
                self._obey(self._tools.line.next_order())

    def next_verdict(self) -> Order:
        while (order := self._tools.line.next_order()).act not in _VERDICTS:
            self._obey(order)
        return order

    def _leave(self) -> None:
        """A generator cannot tell a `break` from an exception. After the first, its state is
        still needed as it is now."""
        self._has_left = True
        self._tools.line.tell("left", self._tools.step)
        self._tools.lane.abort()
        try:
            self._tools.state.freeze()
        except Exception as error:
            self._leaving_error = error

    def _obey(self, order: Order) -> None:
        """Orders that were overtaken by a `break` are passed over."""
        tools = self._tools
        if order.act == "load" and not self._has_left:
            if self._checkpoints and (step := self._checkpoints.load_newest()) is not None:
                tools.step = step
            else:
                tools.sampling.choose()
            tools.line.report(order, step=tools.step)
        elif order.act == "fetch" and not self._has_left:
            if (snapshot := self._fetch(order)) is not None:
                if self._checkpoints:
                    self._checkpoints.require_shared()
                tools.sampling.adopt(snapshot.pop(_SAMPLING).open())
                tools.state.restore(snapshot)
                tools.step = order.step
                tools.line.report(order)
        elif order.act == "serve":
            sampling = {_SAMPLING: Packed.of(tools.sampling.record())}
            tools.feed.open(order.scope, tools.state.snapshot() | sampling)
        elif order.act == "release":
            tools.feed.release(order.step)
        elif order.act == "audit":
            digest = tools.state.digest(self._method.only_trained) if order.digest else ("", 0.0)
            tools.line.report(order, digest=digest)
        elif order.act == "save":
            assert self._checkpoints
            self._checkpoints.save(order.step, lambda error: tools.line.tell("saved", error))
        elif order.act == "finish":
            self._is_finished = True

    def _replay(self, order: Order) -> Iterator[Step]:
        if (entry := self._fetch(order, order.step)) is not None:
            self._tools.line.report(order)
        if self.next_verdict().act != "commit":
            return
        if entry:
            yield from self._method.replay(order, entry["sums"].open())
        else:  # it was skipped
            self._tools.step = order.until

    def _fetch(self, order: Order, *step: int) -> Snapshot | None:
        try:
            return self._tools.feed.fetch(order.scope, *step)
        except (Closed, RDMATransferError) as error:
            self._tools.line.report(order, failed=True, text=str(error))
            return None
