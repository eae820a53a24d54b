"""This module writes a trainer's checkpoints while its training goes on."""

import dataclasses
import threading
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import Store

from monarch._base.say import say
from monarch._groups.groups import Groups, any_rank, gather
from monarch._training.checkpoint.destinations import RunDirectory
from monarch._training.checkpoint.manifest import Manifest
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
    failed call does not cost the checkpoint that is under way.
    """

    def __init__(self) -> None:
        self._groups: Groups | None = None
        self._thread: threading.Thread | None = None
        self._outcome: WriteOutcome | None = None
        #: The copy of each piece. They are kept, since new pages cost several times the copy.
        self._copies: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def wait(self) -> None:
        """Returns once no write reads the model's memory any more."""
        if self._thread:
            self._thread.join()

    def finish(self, world: Any) -> WriteOutcome | None:
        """Waits for the last write, and returns its outcome once. It is collective."""
        self.wait()
        own, self._outcome = self._outcome, None
        if not any_rank(world, bool(own and own.error)):
            return own
        self.close()  # its group has been aborted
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
        if self._groups is None:
            groups = Groups(store, world.rank(), needs_default=False)
            groups.form(_GROUP, range(world.size()))
            self._groups = groups
        state, manifest = captured
        copy = self._copy(state, frozen)
        self._thread = threading.Thread(
            target=self._write,
            args=(directory, copy, manifest, trained, frozen),
            name="monarch-checkpoint",
            daemon=True,
        )
        self._thread.start()

    def close(self) -> None:
        if self._groups:
            self._groups.abort()
            self.wait()
            self._groups.close()
        self._groups = None
        self._copies = {}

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

    def _write(
        self,
        directory: RunDirectory,
        state: ShardedState,
        manifest: Manifest,
        trained: Collection[str],
        frozen: Collection[str],
    ) -> None:
        assert self._groups
        group = self._groups[_GROUP]
        error = ""
        try:
            # It would push a good checkpoint out, and the next run would go on from it.
            if spoilt := next(filter(None, gather(group, _first_with_nan(state, trained))), ""):
                raise ValueError(f"{spoilt} holds NaN")
            write_step(directory, state, manifest, frozen, group)
        except Exception as cause:
            error = str(cause) or repr(cause)
            self._groups.abort()
            if group.rank() == 0:
                message = f"the checkpoint of step {manifest.step} was not saved: {error}"
                say(message, prefix="monarch.parallel")
        self._outcome = WriteOutcome(manifest.step, error)


def _first_with_nan(state: ShardedState, keys: Collection[str]) -> str:
    for key in sorted(state.tensors.keys() & keys):
        # A sum is the cheapest pass, but two infinities make NaN too.
        if any(v.sum().isnan() and v.isnan().any() for v in state.tensors[key].views.values()):
            return key
    return ""
