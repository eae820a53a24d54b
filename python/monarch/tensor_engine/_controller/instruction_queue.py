"""`InstructionQueue` collects one stream's instructions, and sends them in batches."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import torch

from monarch._native import InstructionStream, TensorRef, Ticket
from monarch.actor import SupervisionError
from monarch.tensor_engine import _settings
from monarch.tensor_engine._worker import commands
from monarch.tensor_engine._worker.worker import StreamWorker, WorkerCommand, make_command

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.engine import TensorEngine
    from monarch.tensor_engine._controller.mesh import DeviceMesh
    from monarch.tensor_engine._controller.streams import Stream

#: A batch has so many instructions. The operation that finds them waiting sends them.
BATCH_MAX = 2048
#: The controller waits while the workers have more instructions, or more batches, to finish.
AHEAD_MAX, BATCHES_AHEAD_MAX = 16384, 64
# A batch that is not full is sent after a delay, in which it can grow. The delay is a multiple of
# what the last batch cost to send, within these bounds.
_LINGER_S_MIN, _LINGER_FACTOR, _LINGER_S_MAX = 0.001, 100, 0.02

#: Returns a new number, for anything that the workers must tell apart.
new_id = itertools.count(1).__next__


class StepRecorder(Protocol):
    """A recorder hears of every instruction while a step is recorded for replay."""

    #: The queue of the step's instructions, once it has issued one.
    queue: "InstructionQueue | None"
    #: Why the step cannot be replayed, if that is known.
    obstacle: str

    def note_queue(self, queue: "InstructionQueue") -> None:
        """Is called before each instruction."""

    def note_instruction(self, inputs: list[Any], outputs: list[TensorRef]) -> None:
        """Is called after each instruction."""

    def note_use_of_offsets(self) -> None:
        """Is called for an operator whose result depends on where a view lies in its storage."""


class IssueState:
    """This state decides how all queues treat new instructions.

    Only a thread that holds `issue_lock` changes it.
    """

    def __init__(self) -> None:
        #: How many `coalescing()` blocks are open. While any is, nothing is sent.
        self.coalescing_depth = 0
        #: How many such blocks have raised. What was known before one did may no longer hold.
        self.discard_count = 0
        #: These undo what the open blocks have done to tensors in the script.
        self.undo_log: list[Callable[[], None]] = []
        self.recorder: StepRecorder | None = None
        #: Torch's global settings, as they were last sent to the workers.
        self.settings = _settings.DEFAULTS
        #: The default dtype among those settings. Any operator may depend on it.
        self.default_dtype = torch.float32
        #: All changes to those settings so far, for the workers that start later.
        self.settings_changes = _settings.SettingsDelta({}, {})

    def fast_path_limit(self) -> int:
        """Returns the length of a queue from which native code leaves operators to Python."""
        if self.recorder:
            return 0
        return 2**62 if self.coalescing_depth else BATCH_MAX


issue_state = IssueState()


class InstructionQueue:
    """A queue serves one stream of one engine. It spawns that stream's workers.

    A thread of its own sends the instructions that no operation has sent.
    """

    def __init__(self, engine: "TensorEngine", stream: "Stream") -> None:
        self.engine = engine
        #: It holds the instructions, and the results of shape inference for the fast path.
        self.native = InstructionStream(stream, issue_state.fast_path_limit())
        #: These commands run before and after the next batch.
        self.before: deque[WorkerCommand] = deque()
        self.after: deque[WorkerCommand] = deque()
        #: How many results of shape inference `native` holds.
        self.inference_count = 0
        #: The operators that the workers know, by a text of their definition.
        self.operator_ids: dict[str, int] = {}
        self.batch_count = 0
        #: It is held while a batch is sent.
        self.lock = threading.RLock()
        self._defined_mesh_ids: set[int] = set()
        self._unanswered: deque[tuple[Ticket, int]] = deque()  # each batch, with its length
        self._unanswered_length = 0
        self._linger_s = _LINGER_S_MIN
        self.before.append(make_command(_settings.apply, issue_state.settings_changes))
        procs = engine.procs
        shape = procs._members.view
        procs_per_host = min(procs._members.procs_per_host or len(procs), len(procs))
        self.workers: Any = procs.spawn(
            "tensors", StreamWorker, engine.id, stream._id, shape, procs_per_host, engine.controls
        )
        self._target = self.workers.run._target
        threading.Thread(
            target=self._send_in_background, name="monarch-tensors", daemon=True
        ).start()

    def prepare(self, *meshes: "DeviceMesh") -> None:
        """Makes the queue ready for an instruction on these meshes. Call it before each one."""
        if issue_state.recorder:
            issue_state.recorder.note_queue(self)
        if self.engine.failure:
            raise SupervisionError(self.engine.failure)
        for mesh in meshes:
            if mesh._id not in self._defined_mesh_ids:
                self.before.append(make_command(commands.define_mesh, mesh._id, mesh._shape))
                self._defined_mesh_ids.add(mesh._id)
        if self.native.length >= BATCH_MAX and not issue_state.coalescing_depth:
            self.flush()

    def forget_inferences(self) -> None:
        self.native.forget()
        self.inference_count = 0
        self.operator_ids = {}
        self.after.append(make_command(commands.forget_operators_before, new_id()))

    def flush(self, waits: bool = True) -> Ticket:
        """Sends all that waits as one batch. The ticket has the answers to its last fetch.

        With `waits`, it first blocks while the controller is too far ahead of the workers.
        """
        with self.lock:
            self._collect_answers(waits)
            began = time.thread_time()
            after = _drain(self.after)
            instructions, tasks, length = self.native.take()
            batch = self.batch_count, _drain(self.before), instructions, tasks, after
            self.batch_count += 1
            ticket = self.engine.mailbox.call(self._target, (batch, {}), False)
            self._unanswered.append((ticket, length))
            self._unanswered_length += length
            cost_s = time.thread_time() - began
            self._linger_s = min(max(_LINGER_S_MIN, _LINGER_FACTOR * cost_s), _LINGER_S_MAX)
            return ticket

    def _collect_answers(self, waits: bool) -> None:
        while self._unanswered:
            ticket, length = self._unanswered[0]
            is_too_far_ahead = (
                self._unanswered_length > AHEAD_MAX or len(self._unanswered) > BATCHES_AHEAD_MAX
            )
            is_answered = ticket.wait(None) if is_too_far_ahead and waits else ticket.ready()
            if not is_answered:
                return
            self._unanswered.popleft()
            self._unanswered_length -= length
            if failure := ticket.failure():
                self.engine.fail(failure.report)

    def _send_in_background(self) -> None:
        while self.native.await_work():
            time.sleep(self._linger_s)
            try:
                with self.lock:
                    self._collect_answers(waits=True)
                    if not (issue_state.coalescing_depth or self.engine.failure):
                        self.flush()
            except Exception as error:
                self.engine.fail(f"its instructions could not be sent: {error}")


def _drain(waiting: deque[WorkerCommand]) -> list[WorkerCommand]:
    """Takes what is there now, while other threads may append more."""
    return [waiting.popleft() for _ in range(len(waiting))]
