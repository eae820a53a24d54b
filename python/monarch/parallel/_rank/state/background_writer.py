"""This module writes a trainer's checkpoints while its training goes on."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import Store

from monarch._base.say import say
from monarch._groups.groups import Groups, any_rank, gather
from monarch._settings.store import effective
from monarch._training.checkpoint.destinations import RunDirectory
from monarch._training.checkpoint.manifest import Manifest
from monarch._training.checkpoint.watch import WriteWatch
from monarch._training.checkpoint.writer import write_step
from monarch._training.sharded_state import ShardedState

_GROUP = "checkpoints"


class WriteOutcome(NamedTuple):
    """A `WriteOutcome` says whether the checkpoint of a step is whole."""

    step: int
    #: Why it is not, or "".
    error: str


class BackgroundWriter:
    """A `BackgroundWriter` copies one rank's state, and writes the copy on a thread of its own.

    The ranks' threads meet in a group of their own. It outlives the groups of a plan, so that a
    failed call does not cost the checkpoint that is under way. A write that hangs is abandoned
    after `checkpoint_stall_timeout`, which bounds every wait for it.
    """

    def __init__(self) -> None:
        self._groups: Groups | None = None
        self._thread: threading.Thread | None = None
        self._outcome: WriteOutcome | None = None
        #: Whether the last write that has ended was abandoned.
        self._has_stalled = False
        #: The copy of each piece. They are kept, since new pages cost several times the copy.
        self._copies: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def wait(self) -> None:
        """Returns once no write that can still be committed reads the model's memory."""
        if self._thread:
            self._thread.join()

    def may_hang_again(self, world: Any) -> bool:
        """Tells whether a write is under way, just after one that has hung. It is collective.

        Training then passes a checkpoint over, or each would cost it the whole time-out.
        """
        return any_rank(world, bool(self._has_stalled and self._thread and self._thread.is_alive()))

    def finish(self, world: Any) -> WriteOutcome | None:
        """Waits for the last write, and returns its outcome once. It is collective."""
        self.wait()
        own, self._outcome = self._outcome, None
        if not any_rank(world, bool(own and own.error)):
            return own
        self._leave_group()  # which has been aborted
        failed: WriteOutcome = next(each for each in gather(world, own) if each and each.error)
        return failed

    def begin(
        self,
        directory: RunDirectory,
        captured: tuple[ShardedState, Manifest],
        trained: Collection[str],
        frozen: Collection[str],
        world: Any,
        store: Store,
    ) -> None:
        """Starts a write, after `finish`. It is collective.

        `trained` and `frozen` are the keys of the weights. The frozen ones are not copied.
        """
        # The group may have ended since the last write, as when a rank or a link was lost.
        if any_rank(world, not self._has_group_for(world)):
            self._leave_group()
            groups = Groups(store, world.rank(), needs_default=False)
            groups.form(_GROUP, range(world.size()))
            self._groups = groups
        state, manifest = captured
        copy = self._copy(state, frozen)
        assert self._groups
        watch = WriteWatch()
        write = functools.partial(
            _write, directory, copy, manifest, trained, frozen, self._groups[_GROUP], watch
        )
        self._thread = threading.Thread(
            target=self._watch_over,
            args=(write, watch, manifest.step),
            name="monarch-checkpoint-watch",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        self._leave_group()
        self._copies = {}

    def _has_group_for(self, world: Any) -> bool:
        if self._groups is None or self._groups.failures():
            return False
        group = self._groups[_GROUP]
        return bool((group.rank(), group.size()) == (world.rank(), world.size()))

    def _leave_group(self) -> None:
        if self._groups:
            self._groups.abort()
            self.wait()
            self._groups.close()
        self._groups = None

    def _copy(self, state: ShardedState, frozen: Collection[str]) -> ShardedState:
        earlier, self._copies = self._copies, {}
        tensors = dict(state.tensors)
        for key in tensors.keys() - frozen:
            views = {}
            for offset, view in tensors[key].views.items():
                copy = earlier.pop((key, offset), None)
                if copy is None or copy.shape != view.shape or copy.dtype != view.dtype:
                    copy = torch.empty(view.shape, dtype=view.dtype, device="cpu")
                views[offset] = self._copies[key, offset] = copy.copy_(view)
            tensors[key] = dataclasses.replace(tensors[key], views=views)
        return dataclasses.replace(state, tensors=tensors)

    def _watch_over(self, write: Callable[[], None], watch: WriteWatch, step: int) -> None:
        """Has another thread write, since that one may never return."""
        assert self._groups
        group = self._groups[_GROUP]
        errors: list[str] = []

        def run() -> None:
            try:
                write()
            except Exception as cause:
                errors.append(str(cause) or repr(cause))

        writer = threading.Thread(target=run, name="monarch-checkpoint", daemon=True)
        writer.start()
        timeout_s = effective()["checkpoint_stall_timeout"]
        self._has_stalled = not watch.wait_unless_stalled(writer, timeout_s)
        if self._has_stalled:
            watch.abandon()
            error = (
                f"its storage has not answered rank {group.rank()} for {timeout_s:g} s "
                "(see checkpoint_stall_timeout)"
            )
        else:
            error = "".join(errors)
        if error:
            group._abort(f"gave it up, because {error}")
            if group.rank() == 0:
                say(f"the checkpoint of step {step} was not saved: {error}", "monarch.parallel")
        self._outcome = WriteOutcome(step, error)


def _write(
    directory: RunDirectory,
    state: ShardedState,
    manifest: Manifest,
    trained: Collection[str],
    frozen: Collection[str],
    group: Any,
    watch: WriteWatch,
) -> None:
    # It would push a good checkpoint out, and the next run would go on from it.
    if spoilt := next(filter(None, gather(group, _first_with_nan(state, trained))), ""):
        raise ValueError(f"{spoilt} holds NaN")
    write_step(directory, state, manifest, frozen, group, watch)


def _first_with_nan(state: ShardedState, keys: Collection[str]) -> str:
    for key in sorted(state.tensors.keys() & keys):
        # A sum is the cheapest pass, but two infinities make NaN too.
        if any(v.sum().isnan() and v.isnan().any() for v in state.tensors[key].views.values()):
            return key
    return ""
