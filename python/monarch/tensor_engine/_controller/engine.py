"""`TensorEngine` owns the workers of one proc mesh. This module also lists all engines."""

import atexit
import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

import torch

from monarch._native import PREPARER, Members, Shape
from monarch._runtime import process
from monarch.actor import Future, ProcMesh, SupervisionError, context
from monarch.tensor_engine import _settings
from monarch.tensor_engine._controller.instruction_queue import (
    InstructionQueue,
    issue_state,
    new_id,
)
from monarch.tensor_engine._controller.issue_lock import IssueLock
from monarch.tensor_engine._errors import CONTROLLER_ID
from monarch.tensor_engine._worker.control_actor import EngineControl
from monarch.tensor_engine._worker.worker import make_command

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh
    from monarch.tensor_engine._controller.streams import Stream

_engines: list["TensorEngine"] = []  # that have not ended
_lock = threading.RLock()


class TensorEngine:
    """An engine serves the distributed tensors of one proc mesh, and of all its slices.

    It has a control actor on each proc, and a queue for each stream that has been used. Once it has
    a `failure`, it has ended for good, and its tensors are lost.
    """

    def __init__(self, procs: Members) -> None:
        self.id = f"{CONTROLLER_ID}:{new_id()}"
        self.pid = os.getpid()
        self.procs = ProcMesh(procs)
        self.mailbox = context()._mailbox
        self.ranks = frozenset(procs.view.ranks())
        # Later actors wait for one of this name, so two threads do not import this package at once.
        self.controls: Any = self.procs.spawn(PREPARER, EngineControl, self.id)
        self.meshes: dict[Shape, DeviceMesh] = {}
        self.queues: dict[Stream, InstructionQueue] = {}
        self.failure: str | None = None
        self.has_default_group = False

    @staticmethod
    def of(procs: Members, whole_mesh: Members) -> "TensorEngine":
        """Returns the engine that has these procs, or else starts one for `whole_mesh`."""
        with _lock:
            for engine in _engines:
                if engine.is_on(procs) and engine.ranks.issuperset(procs.view.ranks()):
                    return engine
            _engines.append(TensorEngine(whole_mesh))
            return _engines[-1]

    def is_on(self, members: Members) -> bool:
        """Tells whether these procs or actors belong to the same proc mesh as the engine."""
        return self.procs._members.mesh == members.mesh

    def queue(self, stream: "Stream") -> InstructionQueue:
        if stream not in self.queues:
            if self.failure:
                raise SupervisionError(self.failure)
            with _lock:
                if stream not in self.queues:
                    self.queues[stream] = InstructionQueue(self, stream)
        return self.queues[stream]

    def fail(self, cause: str) -> None:
        """Ends the engine. The living workers stop waiting for the dead, and free their tensors."""
        if self._end(f"this mesh's distributed tensors are lost: {cause}"):
            with contextlib.suppress(Exception):
                self._abort_workers(cause)
                self.stop_actors()

    def _abort_workers(self, cause: str) -> None:
        # A call to all at once would be refused because of the dead one.
        shape = self.procs._shape
        for rank in shape.ranks():
            self.controls.slice(**shape.coordinates(rank)).abort.call(cause)

    def close(self, cause: str) -> bool:
        """Sends what was issued, and ends the engine. Returns False if it had ended already."""
        if not (self.failure or issue_state.coalescing_depth):
            for queue in list(self.queues.values()):
                if queue.native.length:
                    queue.flush(waits=False)
        return self._end(cause)

    def stop_actors(self) -> list[Future[None]]:
        meshes = *(queue.workers for queue in self.queues.values()), self.controls
        return [mesh.stop(self.failure) for mesh in meshes]

    def _end(self, cause: str) -> bool:
        with _lock:
            if self.failure:
                return False
            self.failure = cause
            _engines.remove(self)
            for queue in self.queues.values():
                queue.native.length_max = 0  # so that Python sees each operator, and raises
                queue.native.close()
            return True


def all_queues() -> list[InstructionQueue]:
    return [queue for engine in list(_engines) for queue in list(engine.queues.values())]


def _progress() -> object:
    return [(queue.native.length, queue.batch_count) for queue in all_queues()]


issue_lock = IssueLock(_progress)


def update_fast_path_limits() -> None:
    """Call it when a `coalescing()` block or a recording begins or ends."""
    for queue in all_queues():
        queue.native.length_max = issue_state.fast_path_limit()


def sync_settings() -> None:
    """Sends the workers what the script has changed of torch's global settings."""
    settings = _settings.current()
    if settings == issue_state.settings:
        return
    with issue_lock.shared():
        if issue_state.coalescing_depth:
            raise NotImplementedError("torch's global settings cannot change inside coalescing()")
        if issue_state.recorder:
            issue_state.recorder.obstacle = "it changes torch's global settings"
        changes = _settings.changes(issue_state.settings, settings)
        issue_state.settings = settings
        issue_state.settings_changes = issue_state.settings_changes.followed_by(changes)
        for queue in all_queues():
            if torch.get_default_dtype() is not issue_state.default_dtype:
                queue.forget_inferences()
            queue.after.append(make_command(_settings.apply, changes))
            queue.flush()
        issue_state.default_dtype = torch.get_default_dtype()


def close_engines_on(procs: Members | None) -> None:
    """Closes the engines on procs that are about to stop, or with None, all engines."""
    for engine in list(_engines):
        is_ours = engine.pid == os.getpid() and process.started()  # and not a forked parent's
        if is_ours and (procs is None or engine.is_on(procs)):
            engine.close("this mesh's procs have been stopped")


def _finish_at_exit() -> None:
    """A script that ends well waits for what it has issued, as it would have with local tensors."""
    own = process.own()
    has_raised = hasattr(sys, "last_value")
    try:
        if own and not own.has_failed and not has_raised:
            for queue in all_queues():
                if queue.engine.pid == os.getpid() and not queue.engine.failure:
                    queue.flush(waits=False).wait(None)
    finally:
        close_engines_on(None)


atexit.register(_finish_at_exit)  # it runs before the runtime's own
