"""The workers of one proc mesh, and the batches of instructions that go to them."""

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from monarch._native import PREPARER, Members, TensorLane, Ticket
from monarch._runtime import process as _process
from monarch.actor import ProcMesh, SupervisionError, _proc_mesh, context
from monarch.tensor_engine import _settings
from monarch.tensor_engine._controller.issue_lock import Turns
from monarch.tensor_engine._errors import TOKEN
from monarch.tensor_engine._worker.shared_state import Desk
from monarch.tensor_engine._worker.worker import Task, Worker, define_mesh, tell_machine

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh
    from monarch.tensor_engine._controller.streams import Stream

#: Instructions in one message. The operation that finds so many waiting sends them.
BATCH_MAX = 2048
#: Instructions and messages that the workers have not finished. Past either, the controller waits.
AHEAD_MAX, BATCHES_AHEAD_MAX = 16384, 64
# An instruction waits this long for company, or so many times what the last message cost to send.
_LINGER_S, _LINGER_FACTOR, _LINGER_S_MAX = 0.001, 100, 0.02

numbers = itertools.count(1)  # for whatever the workers must tell apart
_engines: list["Engine"] = []
_lock = threading.RLock()


class Holds:
    """Why instructions are not simply sent. They belong to the thread that holds `turns`."""

    coalescing = 0  # blocks that are open
    discards = 0  # so far
    undoings: ClassVar[list[Callable[[], None]]] = []  # of what the open blocks did in the script
    recording: Any = None


turns = Turns(lambda: _progress())
_procs_settings = _settings.DEFAULTS  # the script's, when they were last sent
_changes_so_far = _settings.Changes({}, {})  # for the workers that start later
procs_dtype = torch.float32  # the default among those settings, which any operator may depend on


class Lane:
    """One stream of one engine."""

    def __init__(self, engine: "Engine", stream: "Stream") -> None:
        self.engine, self.native = engine, TensorLane(stream, _length_max())
        self.before: deque[Task] = deque()  # definitions, for the next message
        self.after: deque[Task] = deque()
        self.inferences = 0  # that it remembers
        self.forms: dict[str, int] = {}  # that the workers know
        self.lock = threading.RLock()
        self._meshes: set[int] = set()
        self._unanswered: deque[tuple[Ticket, int]] = deque()
        self.batches, self._ahead, self._linger_s = 0, 0, _LINGER_S
        members = engine.procs._members
        local_size = min(members.procs_per_host or len(engine.procs), len(engine.procs))
        self.before.append((_settings.apply, _changes_so_far))
        self.workers: Any = engine.procs.spawn(
            "tensors", Worker, engine.id, str(stream._id), members.view, local_size, engine.desks
        )
        self._target = self.workers.run._target
        threading.Thread(target=self._send_what_waits, name="monarch-tensors", daemon=True).start()

    def admit(self, *meshes: "DeviceMesh") -> None:
        """Call it before each instruction."""
        if Holds.recording:
            Holds.recording.use(self)
        if self.engine.failure:
            raise SupervisionError(self.engine.failure)
        for mesh in meshes:
            if mesh._id not in self._meshes:
                self.before.append((define_mesh, mesh._id, mesh._shape))
                self._meshes.add(mesh._id)
        if self.native.length >= BATCH_MAX and not Holds.coalescing:
            self.flush()

    def forget_inferences(self) -> None:
        self.native.forget()
        self.inferences, self.forms = 0, {}
        self.after.append((tell_machine, "forget_before", next(numbers)))

    def flush(self, waits: bool = True) -> Ticket:
        """Its answers are those to the last task that has one."""
        with self.lock:
            self._catch_up(waits)
            began = time.thread_time()
            after = _drain(self.after)
            words, tasks, length = self.native.take()
            message = self.batches, _drain(self.before), words, tasks, after
            self.batches += 1
            ticket = self.engine.mailbox.call(self._target, (message, {}), False)
            self._unanswered.append((ticket, length))
            self._ahead += length
            cost_s = time.thread_time() - began
            self._linger_s = min(max(_LINGER_S, _LINGER_FACTOR * cost_s), _LINGER_S_MAX)
            return ticket

    def _catch_up(self, waits: bool) -> None:
        while self._unanswered:
            ticket, length = self._unanswered[0]
            is_far = self._ahead > AHEAD_MAX or len(self._unanswered) > BATCHES_AHEAD_MAX
            if not (ticket.wait(None) if is_far and waits else ticket.ready()):
                return
            self._unanswered.popleft()
            self._ahead -= length
            if failure := ticket.failure():
                self.engine.fail(failure.report)

    def _send_what_waits(self) -> None:
        while self.native.await_work():
            time.sleep(self._linger_s)
            try:
                with self.lock:
                    self._catch_up(waits=True)
                    if not (Holds.coalescing or self.engine.failure):
                        self.flush()
            except Exception as error:
                self.engine.fail(f"its instructions could not be sent: {error}")


def _drain(tasks: deque[Task]) -> list[Task]:
    return [tasks.popleft() for _ in range(len(tasks))]


class Engine:
    def __init__(self, procs: Members) -> None:
        self.id, self.pid = f"{TOKEN}:{next(numbers)}", os.getpid()
        self.procs, self.mailbox = ProcMesh(procs), context()._mailbox
        self.ranks = frozenset(procs.view.ranks())
        # Later actors wait for it, so two threads do not import this package at once.
        self.desks: Any = self.procs.spawn(PREPARER, Desk, self.id)
        self.meshes: dict[object, DeviceMesh] = {}
        self.lanes: dict[Stream, Lane] = {}
        self.failure: str | None = None
        self.has_default_group = False

    @staticmethod
    def of(procs: Members, whole: Members) -> "Engine":
        """The one that has these procs, or else a new one for `whole`."""
        with _lock:
            for engine in _engines:
                if engine.procs._members.mesh == procs.mesh and engine.ranks >= {
                    *procs.view.ranks()
                }:
                    return engine
            _engines.append(Engine(whole))
            return _engines[-1]

    def lane(self, stream: "Stream") -> Lane:
        if stream not in self.lanes:
            if self.failure:
                raise SupervisionError(self.failure)
            with _lock:
                self.lanes[stream] = self.lanes.get(stream) or Lane(self, stream)
        return self.lanes[stream]

    def fail(self, cause: str) -> None:
        """The living workers stop waiting for the dead, and free their tensors."""
        if self._end(f"this mesh's distributed tensors are lost: {cause}"):
            with contextlib.suppress(Exception):
                self._tell_desks(cause)
                self.stop()

    def _tell_desks(self, cause: str) -> None:
        """One by one, since a call to all would be refused for the dead one."""
        for rank in self.procs._shape.ranks():
            self.desks.slice(**self.procs._shape.coordinates(rank)).abort.call(cause)

    def close(self, cause: str) -> bool:
        """What was issued is still done. False if it had ended."""
        for lane in [] if self.failure else list(self.lanes.values()):
            if lane.native.length and not Holds.coalescing:
                lane.flush(waits=False)
        return self._end(cause)

    def stop(self) -> list[Any]:
        meshes = *(lane.workers for lane in self.lanes.values()), self.desks
        return [mesh.stop(self.failure) for mesh in meshes]

    def _end(self, cause: str) -> bool:
        with _lock:
            if self.failure:
                return False
            self.failure = cause
            _engines.remove(self)
            for lane in self.lanes.values():
                lane.native.length_max = 0
                lane.native.close()
            return True


def lanes() -> list[Lane]:
    return [lane for engine in list(_engines) for lane in list(engine.lanes.values())]


def _progress() -> object:
    return [(lane.native.length, lane.batches) for lane in lanes()]


def follow_settings() -> None:
    """Passes on what the script has changed of torch's global settings."""
    global _procs_settings, _changes_so_far, procs_dtype
    if (now := _settings.current()) == _procs_settings:
        return
    with turns.shared():
        if Holds.coalescing:
            raise NotImplementedError("torch's global settings cannot change inside coalescing()")
        if Holds.recording:
            Holds.recording.obstacle = "it changes torch's global settings"
        changes = _settings.changes(_procs_settings, now)
        _procs_settings, _changes_so_far = now, _changes_so_far.followed_by(changes)
        for lane in lanes():
            if torch.get_default_dtype() is not procs_dtype:
                lane.forget_inferences()
            lane.after.append((_settings.apply, changes))
            lane.flush()
        procs_dtype = torch.get_default_dtype()


def _length_max() -> int:
    """From this length on, each operation gets a closer look."""
    return 0 if Holds.recording else 2**62 if Holds.coalescing else BATCH_MAX


def apply_holds() -> None:
    for lane in lanes():
        lane.native.length_max = _length_max()


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Sends the block's operations as one message at its end, or not at all if it raises."""
    with turns.exclusive():
        follow_settings()
        # A replay is one message anyway.
        with contextlib.nullcontext() if Holds.recording else _holding_back():
            yield


@contextlib.contextmanager
def _holding_back() -> Iterator[None]:
    Holds.coalescing += 1
    marks, undoings = {}, len(Holds.undoings)
    try:
        apply_holds()
        for lane in lanes():
            with lane.lock:  # which waits for a flush that is under way
                marks[lane] = lane.native.mark()
        try:
            yield
        except BaseException:
            Holds.discards += 1
            for lane in lanes():
                lane.native.discard_from(*marks.get(lane, (0, 0)))
            while len(Holds.undoings) > undoings:
                Holds.undoings.pop()()
            raise
    finally:
        Holds.coalescing -= 1
        if not Holds.coalescing:
            Holds.undoings.clear()
        apply_holds()
        for lane in [] if Holds.coalescing else lanes():
            if lane.native.length:
                lane.flush()


def _close_on(procs: Members | None) -> None:
    for engine in list(_engines):
        is_ours = engine.pid == os.getpid() and _process.started()
        if is_ours and (procs is None or engine.procs._members.mesh == procs.mesh):
            engine.close("this mesh's procs have been stopped")


def _finish() -> None:
    """A script that ends well waits for what it has issued, as it would have with local tensors."""
    process = _process.own()
    has_failed = isinstance(process, _process.Controller) and process.faults.fatal.is_set()
    try:
        for lane in lanes() if process and not (has_failed or hasattr(sys, "last_value")) else ():
            if lane.engine.pid == os.getpid() and not lane.engine.failure:
                lane.flush(waits=False).wait(None)
    finally:
        _close_on(None)


_proc_mesh.before_stop.append(_close_on)
atexit.register(_finish)  # it runs before the runtime's own
