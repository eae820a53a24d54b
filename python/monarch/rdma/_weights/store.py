"""This module holds `WeightStore`, the public handle of a store of weights."""

import contextlib
import functools
import operator
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from monarch._native import Piece
from monarch.actor import Future, ProcMesh, this_host
from monarch.rdma._weights.background import BackgroundCall
from monarch.rdma._weights.protocol import Participant
from monarch.rdma._weights.registry import VersionRegistry

if TYPE_CHECKING:
    from monarch.rdma._weights.client import CacheClient
    from monarch.rdma._weights.state_dicts import LocalTensors

_clients: dict[str, "CacheClient"] = {}
_lock = threading.Lock()


class WeightStore:
    """A weight store carries versions of a model from its trainers to those who use it.

    Any actor can be given this handle. The store lasts until `close`, or until its creator ends.
    """

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self._procs: ProcMesh = this_host().spawn_procs(name="weights")
        self._registry = self._procs.spawn("registry", VersionRegistry)

    def publish(
        self, state_dict: Mapping[str, Any], *, version: int | None = None, group: Any = None
    ) -> Future[int]:
        """Takes a snapshot before it returns, and gives a future of the new version's number."""
        from monarch.rdma._weights import state_dicts

        def participant_of(client: "CacheClient") -> Participant:
            return client.next_participant("publish", state_dicts.ranks_of(state_dict, group))

        def describe() -> tuple["LocalTensors", bool]:
            tensors = state_dicts.tensors_to_publish(state_dict)
            return tensors, state_dicts.is_first_of_its_mesh(state_dict)

        return self._publish(participant_of, describe, version)

    def _publish_shards(
        self,
        whole: Mapping[str, Any],
        shards: Mapping[str, tuple[Any, tuple[int, ...], Sequence[Piece]]],
        place: tuple[str, int, int, int],
        version: int | None,
    ) -> Future[int]:
        """Publishes one rank's part of a model that `monarch.parallel` has split.

        `whole` is a state dict. Each of the `shards` has a local tensor, the whole shape and the
        pieces. `place` has the fields of a `Participant`.
        """
        from monarch.rdma._weights import state_dicts

        return self._publish(
            lambda client: Participant(*place),
            lambda: (state_dicts.shards_to_publish(whole, shards), False),
            version,
        )

    def _publish(
        self,
        participant_of: Callable[["CacheClient"], Participant],
        describe: Callable[[], tuple["LocalTensors", bool]],
        version: int | None,
    ) -> Future[int]:
        """`describe` gives the tensors, and whether other ranks may hold copies to compare with."""
        from monarch.rdma._weights import state_dicts

        client = self._client()
        call = BackgroundCall("publish")
        is_taken = threading.Event()
        with _lock, contextlib.ExitStack() as stack:
            participant = participant_of(client)
            stack.enter_context(client.aborting_on_error(participant))
            tensors, may_have_copies = describe()
            earlier = client.last_publish
            streams = state_dicts.streams_of(tensor.local for tensor in tensors.values())
            number = None if version is None else _positive(version)
            has_checksums = participant.group_size > 1 and may_have_copies

            def after_snapshot() -> None:
                call.pass_point_of_no_return()
                is_taken.set()

            @client.aborting_on_error(participant)
            def work() -> int:
                if earlier:
                    earlier.join()
                return client.publish(
                    tensors, streams, participant, number, has_checksums, after_snapshot
                )

            future = call.start(work, at_end=is_taken.set)
            client.last_publish = call.thread
        try:
            is_taken.wait()
        except BaseException:  # after Ctrl-C, the tensors may change in the middle of the copy
            future.cancel()
            raise
        return future

    def pull(
        self, model: Any, min_version: int = 1, *, strict: bool = True, group: Any = None
    ) -> Future[int]:
        """Loads the newest version into a module or a dict of tensors, and gives its number."""
        from monarch.rdma._weights import loaders, pull_guard, state_dicts, targets

        client = self._client()
        call = BackgroundCall("pull")
        state = model.state_dict() if targets.is_module(model) else model
        participant = client.next_participant("pull", state_dicts.ranks_of(state, group))
        with client.aborting_on_error(participant):
            least = max(operator.index(min_version), 1)
            target = targets.target_of(model, state)
            loader = loaders.loader_for(target, strict)
            guard = pull_guard.PullGuard(target, call, self._id, least)
            pull = functools.partial(client.pull, loader, guard, participant)
            work = client.aborting_on_error(participant)(pull)
            return call.start(work, at_end=guard.release)

    def close(self) -> Future[None]:
        """Frees every version."""
        if self._procs._owner is None:
            raise ValueError("only the handle that made the store can close it, and not a copy")
        _clients.pop(self._id, None)
        return self._procs.stop("the weight store was closed")

    def _client(self) -> "CacheClient":
        from monarch.rdma._weights.client import CacheClient

        return _clients.get(self._id) or _clients.setdefault(self._id, CacheClient(self._registry))


def _positive(number: int) -> int:
    if not 0 < operator.index(number) < 2**63:
        raise ValueError(f"version must be a whole number from 1, not {number}")
    return operator.index(number)
