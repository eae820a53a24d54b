"""This module turns the coordinator's orders into the steps of the user's loop."""

import weakref
from collections.abc import Generator, Iterator

from monarch._base.errors import UsageError
from monarch._base.say import say
from monarch._groups.store_actor import ScopeClosed
from monarch._native import Act, Activity, Order
from monarch._runtime.telemetry.spans import recorded
from monarch._training.tensor_tree import PackedTree
from monarch.ft._rank.attempt import LoopContext
from monarch.ft._rank.checkpoints import Checkpoints
from monarch.ft._rank.state.replicated import Snapshot
from monarch.ft._rank.step import Step
from monarch.ft._rank.sync_modes import SyncMode
from monarch.rdma import RDMATransferError

_DECISIONS = Act.COMMIT, Act.RETRY, Act.SKIP
# The key of the sampling beside the user's objects, in the snapshot that a replica heals from.
_SAMPLING = "monarch_sampling"


class Loop:
    """A `Loop` carries out the coordinator's orders on one rank.

    It yields a `Step` to the user's code for each order to train or to replay. All others, such as
    those to save or to serve a replica that heals, it carries out between the steps.
    """

    def __init__(
        self, loop_context: LoopContext, sync_mode: SyncMode, checkpoints: Checkpoints | None
    ) -> None:
        self._loop_context = loop_context
        self._client = loop_context.client
        self._sync_mode = sync_mode
        self._checkpoints = checkpoints
        self._has_left = self._is_finished = False
        self._leaving_error: Exception | None = None

    def begin(self) -> Iterator[Step]:
        """Returns the generator of steps. Only the user holds it, so that a `break` closes it."""
        steps = self._steps()
        self._generator = weakref.ref(steps)
        return steps

    def _steps(self) -> Generator[Step, None, None]:
        try:
            while not self._is_finished:
                order = self._client.next_order()
                if order.act is Act.TRAIN:
                    with recorded(Activity.STEP, "step", order.step):
                        yield from self._sync_mode.train(order)
                elif order.act is Act.REPLAY:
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
        """Follows orders until the run ends, after the user's function has returned."""
        if steps := self._generator():
            steps.close()
        if self._leaving_error:
            raise self._leaving_error
        if not (self._has_left or self._is_finished):
            raise UsageError("the function returned, but its steps had neither ended nor been left")
        if self._has_left:
            if undone := self._sync_mode.undone:
                say(f"a break in mid-round undid the steps in {undone}", prefix="monarch.ft")
            self._client.supervisor.rank_broke.broadcast(self._client.replica_id, self._client.rank)
            while not self._is_finished:
                self._obey(self._client.next_order())

    def next_decision(self) -> Order:
        """Waits for the decision on an attempt, and meanwhile carries out other orders."""
        while True:
            order = self._client.next_order()
            if order.act in _DECISIONS:
                return order
            self._obey(order)

    def _leave(self) -> None:
        """Reports that the user has left the loop, and freezes the state.

        A generator cannot tell a `break` from an exception. After a `break`, the run still needs
        the state as it is at this moment.
        """
        self._has_left = True
        self._client.supervisor.rank_left.broadcast(
            self._client.replica_id, self._client.rank, self._loop_context.step
        )
        self._loop_context.cross_group.abort()
        try:
            self._loop_context.state.freeze()
        except Exception as error:
            self._leaving_error = error

    def _obey(self, order: Order) -> None:
        """Carries out an order that makes no step. Those that a `break` has overtaken lapse."""
        loop_context = self._loop_context
        match order.act:
            case Act.LOAD if not self._has_left:
                self._load(order)
            case Act.FETCH if not self._has_left:
                self._heal(order)
            case Act.SERVE:
                sampling = {_SAMPLING: PackedTree.of(loop_context.sampling.record())}
                loop_context.recovery.open(order.scope, loop_context.state.snapshot() | sampling)
            case Act.RELEASE:
                loop_context.recovery.release(order.step)
            case Act.AUDIT:
                digest = loop_context.digest_for(order, self._sync_mode.audits_only_trained)
                self._client.report(order, digest=digest)
            case Act.SAVE:
                assert self._checkpoints
                self._checkpoints.save(order.step, self._report_saved)
            case Act.FINISH:
                self._is_finished = True

    def _load(self, order: Order) -> None:
        step = self._checkpoints.load_newest() if self._checkpoints else None
        if step is None:
            self._loop_context.sampling.choose()
        else:
            self._loop_context.step = step
        self._client.report(order, step=self._loop_context.step)

    def _heal(self, order: Order) -> None:
        snapshot = self._fetch(order)
        if snapshot is None:
            return
        if self._checkpoints:
            self._checkpoints.require_shared()
        self._loop_context.sampling.adopt(snapshot.pop(_SAMPLING).open())
        self._loop_context.state.restore(snapshot)
        self._loop_context.step = order.step
        self._client.report(order)

    def _report_saved(self, error: str) -> None:
        self._client.supervisor.rank_saved.broadcast(self._client.replica_id, error)

    def _replay(self, order: Order) -> Iterator[Step]:
        """Yields the steps that a replica that heals has missed, with a member's sums."""
        entry = self._fetch(order, order.step)
        if entry is not None:
            self._client.report(order)
        if self.next_decision().act is not Act.COMMIT:
            return
        if entry:
            yield from self._sync_mode.replay(order, entry["sums"].open())
        else:  # the members have skipped it
            self._loop_context.step = order.until

    def _fetch(self, order: Order, *step: int) -> Snapshot | None:
        """Returns the state or the sums of a step. If it cannot, it reports that and gives None."""
        try:
            return self._loop_context.recovery.fetch(order.scope, *step)
        except (ScopeClosed, RDMATransferError) as error:
            self._client.report(order, failed=True, text=str(error))
            return None
