"""`StreamWorker` is the actor that runs one stream's instructions on one proc.

An instruction is either a torch operator, which native code calls, or a *task*, which is a call of
a Python function of this package. A *command* is such a call that has no tensors, and runs before
or after a batch of instructions.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore

from monarch._groups.groups import Groups
from monarch._groups.store_client import ActorStore
from monarch._native import Shape, TensorInterpreter
from monarch.actor import Actor, context, endpoint
from monarch.tensor_engine._errors import WorkerFault, describe
from monarch.tensor_engine._worker.control_actor import STORE_SCOPE
from monarch.tensor_engine._worker.environment import own_gpu
from monarch.tensor_engine._worker.shared_state import SharedState

_F = TypeVar("_F", bound=Callable[..., Any])
_P = ParamSpec("_P")

MAIN_STREAM_ID = 0

#: A function and its arguments, as `make_task` and `make_command` join them. These are plain tuples
#: because a batch may have thousands to pickle.
Task = tuple[Any, ...]
WorkerCommand = tuple[Any, ...]
#: A task returns its outputs, or None if it has none here, or a fault that is to taint them.
TaskResult = list[Any] | WorkerFault | None
#: A worker's answer to a fetch has the fault that taints the value, or else the value.
Answer = tuple[WorkerFault | None, Any]


@dataclass(slots=True)
class TaskContext:
    """The context is the first argument of each task."""

    worker: "StreamWorker"
    is_member: bool  # this proc is in the instruction's mesh
    inputs: list[Any]  # the real ones, with None for each that this proc does not have
    fault: WorkerFault | None  # that taints an input


def make_task(
    function: Callable[Concatenate[TaskContext, _P], TaskResult], *args: _P.args, **_: _P.kwargs
) -> Task:
    """Describes a call for the workers. The arguments must be positional."""
    return function, *args


def make_command(
    function: Callable[Concatenate["StreamWorker", _P], None], *args: _P.args, **_: _P.kwargs
) -> WorkerCommand:
    """Describes a call for the workers. The arguments must be positional."""
    return function, *args


_unconditional_tasks: set[Callable[..., Any]] = set()


def unconditional(function: _F) -> _F:
    """Marks a task that others wait for, so that it also runs after a fault and off its mesh."""
    _unconditional_tasks.add(function)
    return function


class StreamWorker(Actor):
    """A stream worker holds one proc's tensors of one stream, and runs that stream's batches.

    Every worker of an engine gets every instruction, also those for other slices of the mesh.
    """

    def __init__(
        self, engine_id: str, stream_id: int, procs: Shape, procs_per_host: int, controls: Any
    ) -> None:
        self.procs = procs
        self.rank = context().actor_instance.rank.rank
        self.shared = SharedState.of(engine_id)
        self.shared.set_rank_variables_once(procs, self.rank, procs_per_host)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(len(os.sched_getaffinity(0)) // procs_per_host, 1))
        self.store = ActorStore(controls.slice(**dict.fromkeys(controls.sizes, 0)), STORE_SCOPE)
        self.mesh_shapes: dict[int, Shape] = {}
        self.uses_gpu = False
        self.last_fault: WorkerFault | None = None
        #: What the current batch will return.
        self.answer: Answer | None = None
        #: What a task has computed for the fetch that follows it. The list is to allow for None.
        self.fetched: list[Any] | None = None
        #: A remote function's result, until the controller has learned its spec.
        self.unadopted_result: Any = None
        self.routes = functools.cache(self._routes)
        self.peers = functools.cache(self._peers)
        self._stream_id = stream_id
        self._controls = controls
        self._controller_id = engine_id.partition(":")[0]
        self._own_groups: dict[tuple[int, ...], Any] = {}
        self._batch_count = 0
        self._has_gpu = torch.cuda.is_available()
        self.interpreter = TensorInterpreter(self._make_fault)

    @endpoint
    def run(
        self,
        batch_number: int,
        before: list[WorkerCommand],
        instructions: bytes,
        tasks: list[Task],
        after: list[WorkerCommand],
    ) -> Answer | None:
        """Runs one batch. `tasks` has an entry for each instruction that is a task."""
        if batch_number != self._batch_count:
            self._abort(f"rank {self.rank} has lost its distributed tensors, as by a restart")
        for function, *arguments in before:
            function(self, *arguments)
        self.interpreter.run(instructions, tasks, self._run_task)
        for function, *arguments in after:
            function(self, *arguments)
        if self.uses_gpu:
            self._check_gpu_collectives()
        self._batch_count += 1
        answer, self.answer = self.answer, None
        return answer

    def _check_gpu_collectives(self) -> None:
        """On a GPU, a collective that is aborted leaves arbitrary values, and raises nothing."""
        for group in self._own_groups.values():
            if error := group.errored():
                self._abort(f"a collective on rank {self.rank}'s GPU has failed: {error}")

    def _abort(self, cause: str) -> None:
        self._controls.abort.call(cause)
        raise RuntimeError(cause)

    def __cleanup__(self, error: Exception | None) -> None:
        del self.interpreter
        if groups := self.shared.groups.pop(self._stream_id, None):
            groups.close()

    def _run_task(
        self, task: Task, is_member: bool, inputs: list[Any], fault: WorkerFault | None
    ) -> Any:
        function, *arguments = task
        if (is_member and fault is None) or function in _unconditional_tasks:
            return function(TaskContext(self, is_member, inputs, fault), *arguments)
        return None

    def _make_fault(self, error: BaseException | None, site: int, number: int) -> WorkerFault:
        """The interpreter calls this when an instruction has raised, or was discarded."""
        text = describe(error) if error else "nothing: it was in a coalescing() block that raised"
        is_secondary = isinstance(error, dist.DistError)
        fault = WorkerFault(number, is_secondary, self.rank, text, site, self._controller_id)
        self.last_fault = fault
        return fault

    def use_gpu_if_any(self) -> None:
        """Selects this proc's GPU. Call it before users' code, which may start to use one."""
        if not self.uses_gpu and self._has_gpu:
            self.own_device(torch.device("cuda"))

    def own_device(self, device: torch.device) -> torch.device:
        """Returns this proc's device of that type.

        The first call for a GPU selects it. Each stream but the main one then gets a CUDA stream.
        """
        if device.type != "cuda":
            return device
        if not self.uses_gpu:
            torch.cuda.set_device(own_gpu())
            if self._stream_id != MAIN_STREAM_ID:
                torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
            self.uses_gpu = True
        return torch.device("cuda", torch.cuda.current_device())

    def coordinates_in(self, mesh_id: int) -> dict[str, int]:
        return self.mesh_shapes[mesh_id].coordinates(self.procs.ndslice.get(self.rank))

    def _ranks_at(self, mesh_id: int, coordinates: dict[str, int]) -> tuple[int, ...]:
        """Returns the ranks, within the engine, of the mesh's procs that have these coordinates."""
        selected = self.mesh_shapes[mesh_id].index(**coordinates)
        return tuple(map(self.procs.ndslice.index, selected.ranks()))

    def _peers(self, mesh_id: int, dims: Sequence[str]) -> tuple[int, ...]:
        """Returns the ranks of this proc and of those that differ from it only in `dims`."""
        own = self.coordinates_in(mesh_id)
        return self._ranks_at(mesh_id, {name: own[name] for name in own if name not in dims})

    def _routes(self, source_id: int, target_id: int) -> list[tuple[int, tuple[int, ...]]]:
        """Returns this proc's broadcasts between two meshes, each as its root and its targets."""
        shape = self.mesh_shapes[source_id]
        routes = []
        for proc in shape.ranks():
            coordinates = shape.coordinates(proc)
            root = self._ranks_at(source_id, coordinates)[0]
            targets = self._ranks_at(target_id, coordinates)
            if self.rank == root or self.rank in targets:
                routes.append((root, targets))
        return routes

    def group(self, members: tuple[int, ...]) -> Any:
        """Returns the engine's own process group of these ranks.

        It is formed on first use, which all members reach in the same order.
        """
        if members not in self._own_groups:
            self._own_groups[members] = self.groups().form(
                f"{members[-1]}-{hash(members)}", members
            )
        return self._own_groups[members]

    def groups(self) -> Groups:
        """Returns all of this stream's process groups: the engine's own, and users'."""
        if self._stream_id not in self.shared.groups:
            store = PrefixStore(str(self._stream_id), self.store)
            self.shared.groups[self._stream_id] = Groups(store, self.rank, needs_default=False)
        return self.shared.groups[self._stream_id]
