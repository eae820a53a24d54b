"""Versions of a model's weights, from its trainers to those who use it."""

import functools
import operator
import threading
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from monarch.actor import Future, ProcMesh, this_host
from monarch.rdma._weights.jobs import Job
from monarch.rdma._weights.registry import VersionRegistry

if TYPE_CHECKING:
    from monarch.rdma._weights.client import Client

_clients: dict[str, "Client"] = {}
_lock = threading.Lock()


class WeightStore:
    """A handle that any actor can be given. The store lasts until `close`, or its creator's end."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self._procs: ProcMesh = this_host().spawn_procs(name="weights")
        self._registrar = self._procs.spawn("registrar", VersionRegistry)

    def publish(
        self, state_dict: Mapping[str, Any], *, version: int | None = None, group: Any = None
    ) -> Future[int]:
        """Takes a snapshot before it returns, and gives a future of the new version's number."""
        from monarch.rdma._weights import tensors

        client, job, is_taken = self._client(), Job("publish"), threading.Event()
        with (
            _lock,
            client.taking_part(team := client.team("publish", tensors.ranks_of(state_dict, group))),
        ):
            boxes, earlier = tensors.boxes_to_publish(state_dict), client.last_publish
            streams = tensors.streams_of(box.local for box in boxes.values())
            number = None if version is None else _positive(version)
            has_checksums = team.members > 1 and tensors.is_first_of_its_mesh(state_dict)

            def after_snapshot() -> None:
                job.pass_point_of_no_return()
                is_taken.set()

            @client.taking_part(team)
            def work() -> int:
                if earlier:
                    earlier.join()
                return client.publish(boxes, streams, team, number, has_checksums, after_snapshot)

            future = job.start(work, at_end=is_taken.set)
            client.last_publish = job.thread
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
        from monarch.rdma._weights import claims, loaders, owners, tensors

        client, job = self._client(), Job("pull")
        state = model.state_dict() if owners.is_module(model) else model
        with client.taking_part(team := client.team("pull", tensors.ranks_of(state, group))):
            least = max(operator.index(min_version), 1)
            target = owners.target_of(model, state)
            loader = loaders.loader_for(target, strict)
            claim = claims.Claim(target, job, self._id, least)
            work = client.taking_part(team)(functools.partial(client.pull, loader, claim, team))
            return job.start(work, at_end=claim.release)

    def close(self) -> Future[None]:
        """Frees every version."""
        if self._procs._owner is None:
            raise ValueError("only the handle that made the store can close it, and not a copy")
        _clients.pop(self._id, None)
        return self._procs.stop("the weight store was closed")

    def _client(self) -> "Client":
        from monarch.rdma._weights.client import Client

        return _clients.get(self._id) or _clients.setdefault(self._id, Client(self._registrar))


def _positive(number: int) -> int:
    if not 0 < operator.index(number) < 2**63:
        raise ValueError(f"version must be a whole number from 1, not {number}")
    return operator.index(number)
