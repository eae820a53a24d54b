"""Which actor the running code belongs to."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from monarch._native import Cause, Failure, Mailbox, Members, Point
from monarch._runtime import ids
from monarch._runtime import process as _process

if TYPE_CHECKING:
    from monarch._runtime.errors import MeshFailure
    from monarch.actor._proc_mesh import ProcMesh


@dataclass(frozen=True, repr=False, eq=False)
class ActorRecord:
    """Who an actor is. It can be sent."""

    name: str
    class_name: str | None
    rank: Point
    creator: "ActorRecord | None"
    _procs: Members
    _address: Members

    @property
    def proc_mesh(self) -> "ProcMesh":
        """The view that it was spawned on."""
        from monarch.actor._proc_mesh import ProcMesh

        return ProcMesh(self._procs)

    @property
    def proc(self) -> "ProcMesh":
        from monarch.actor._proc_mesh import ProcMesh

        return ProcMesh(self._address.procs(self._procs.restartable))

    def __repr__(self) -> str:
        if self.creator is None:
            return "<root>"
        return path_below(self.creator, self.class_name, self.name, self.rank)


def path_below(owner: ActorRecord, class_name: str | None, name: str, rank: Point) -> str:
    return f"{owner}.<{class_name} {name}{rank if len(rank) else ''}>"


@dataclass(frozen=True, repr=False, eq=False)
class Instance(ActorRecord):
    """The running actor, as `context().actor_instance`."""

    _mailbox: Mailbox
    _proc_name: str
    _on_restart: dict[int, Callable[["MeshFailure"], object]] = field(default_factory=dict)

    @property
    def actor_id(self) -> ids.ActorId:
        return ids.actor_id(self._address, self.name, self._proc_name)

    @property
    def proc_id(self) -> ids.ProcId:
        return self.actor_id.proc_id

    def stop(self, reason: str | None = None) -> None:
        """Ends this one actor once it has read its mail. That is no failure."""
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
        self._mailbox.fail(Failure(cause, report, (summary or what).partition("\n")[0][:200]))

    def __reduce__(self) -> tuple[object, ...]:
        fields = self.name, self.class_name, self.rank, self.creator, self._procs, self._address
        return ActorRecord, fields


class Context:
    __slots__ = ("_mailbox", "actor_instance", "message_rank")

    def __init__(self, actor_instance: Instance, message_rank: Point) -> None:
        self.actor_instance = actor_instance
        #: The position in the view that the current message was sent to.
        self.message_rank = message_rank
        self._mailbox = actor_instance._mailbox


current: ContextVar[Context | None] = ContextVar("monarch_context", default=None)


def context() -> Context:
    """Outside any actor, that of the process's root. The first use there starts the runtime."""
    return current.get() or _process.current().context


def running_actor() -> Instance | None:
    """Unlike `context`, it never starts the runtime."""
    found = _context.get()
    return found.actor_instance if found else None


def current_rank() -> Point:
    return context().message_rank


def current_size() -> dict[str, int]:
    return dict(context().message_rank.extent.items())


def current_actor_name() -> str:
    return str(context().actor_instance.actor_id)


class _context:
    """How programs written for Monarch ask whether the runtime has started."""

    @staticmethod
    def get() -> Context | None:
        process = _process.started()
        return current.get() or (process.context if process else None)
