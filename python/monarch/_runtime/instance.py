"""These classes describe a running actor to its own code. `context()` returns them."""

import os
from dataclasses import dataclass, field
from typing import Any

from monarch._native import Cause, Failure, Mailbox, Members, Point
from monarch._runtime import hooks, ids
from monarch._runtime.errors import FaultHook

_SUMMARY_CHARACTERS_MAX = 200


@dataclass(frozen=True, repr=False, eq=False)
class ActorRecord:
    """An actor record says who an actor is and who created it. It can be sent."""

    name: str
    class_name: str | None
    rank: Point
    creator: "ActorRecord | None"
    _procs: Members
    _address: Members

    @property
    def proc_mesh(self) -> Any:
        """The `ProcMesh` that the actor was spawned on, which may be a slice."""
        return hooks.make_proc_mesh.get()(self._procs)

    @property
    def proc(self) -> Any:
        """The actor's own proc, as a `ProcMesh` with no dimensions."""
        return hooks.make_proc_mesh.get()(self._address.procs(self._procs.restartable))

    def __repr__(self) -> str:
        if self.creator is None:
            return "<root>"
        return actor_path(self.creator, self.class_name, self.name, self.rank)


def actor_path(owner: ActorRecord, class_name: str | None, name: str, rank: Point) -> str:
    """Names an actor by the chain of its owners, such as `<root>.<Trainer trainers>`."""
    return f"{owner}.<{class_name} {name}{rank if len(rank) else ''}>"


@dataclass(frozen=True, repr=False, eq=False)
class Instance(ActorRecord):
    """An instance is a running actor, as `context().actor_instance`. It is sent as its record."""

    _mailbox: Mailbox
    _proc_name: str
    #: The `Restart.on_restart` of each proc mesh that the actor owns, by the mesh's id.
    _on_restart: dict[int, FaultHook] = field(default_factory=dict)

    @property
    def actor_id(self) -> ids.ActorId:
        return ids.actor_id(self._address, self.name, self._proc_name)

    @property
    def proc_id(self) -> ids.ProcId:
        return self.actor_id.proc_id

    def stop(self, reason: str | None = None) -> None:
        """Ends this one actor once it has read its messages. That is no failure."""
        self._require_spawned()
        self._mailbox.stop(reason or "by itself")

    def abort(self, reason: str | None = None) -> None:
        """Fails this actor. The calling code runs on until it returns or awaits."""
        self._require_spawned()
        self._fail(f"was aborted: {reason or 'no reason provided'}")

    kill = abort

    def _require_spawned(self) -> None:
        if self.creator is None:
            raise RuntimeError("only a spawned actor can end itself, and this code runs in none")

    def _fail(self, what: str, summary: str = "", cause: Cause = Cause.ERROR) -> None:
        report = f"actor {self} ({os.uname().nodename}, pid {os.getpid()}) {what}"
        first_line, _, _ = (summary or what).partition("\n")
        self._mailbox.fail(Failure(cause, report, first_line[:_SUMMARY_CHARACTERS_MAX]))

    def __reduce__(self) -> tuple[object, ...]:
        fields = self.name, self.class_name, self.rank, self.creator, self._procs, self._address
        return ActorRecord, fields


class Context:
    """A context tells code which actor it runs in, and at which rank that actor was called."""

    __slots__ = ("_mailbox", "actor_instance", "message_rank")

    def __init__(self, actor_instance: Instance, message_rank: Point) -> None:
        self.actor_instance = actor_instance
        #: The position in the view that the current message was sent to.
        self.message_rank = message_rank
        self._mailbox = actor_instance._mailbox
