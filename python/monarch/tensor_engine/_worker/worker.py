"""One stream on one proc: it runs the controller's instructions."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from monarch._groups.groups import Groups
from monarch._native import Shape, TensorMachine
from monarch.actor import Actor, context, endpoint
from monarch.tensor_engine._errors import Fault, describe
from monarch.tensor_engine._layout import Layout
from monarch.tensor_engine._worker.shared_state import Share, own_gpu, store_at

_F = TypeVar("_F", bound=Callable[..., Any])
#: A function, and its arguments after the first. That is a `Job`, or for a definition the worker.
Task = tuple[Any, ...]


@dataclass(slots=True)
class Job:
    worker: "Worker"
    is_own: bool  # this proc is in the instruction's mesh
    inputs: list[Any]  # None where this proc has none
    cause: Fault | None


def always(function: _F) -> _F:
    """For a task that others wait for. It also runs outside its mesh, and after a fault."""
    function.is_unconditional = True  # type: ignore[attr-defined]
    return function


class Worker(Actor):
    def __init__(self, engine: str, stream: str, procs: Shape, local_size: int, desks: Any) -> None:
        self.procs, self.stream, self._desks = procs, stream, desks
        self.rank = context().actor_instance.rank.rank
        self.share = Share.of(engine)
        self.share.prepare(procs, self.rank, local_size)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(len(os.sched_getaffinity(0)) // local_size, 1))
        self.store = store_at(desks.slice(**dict.fromkeys(desks.sizes, 0)))
        self.shapes: dict[int, Shape] = {}
        self.answer: tuple[Fault | None, Any] | None = None
        self.stash: Any = None  # between two tasks of one call
        self.result: Any = None
        self.last_fault: Fault | None = None
        self.user_groups: dict[int, list[Any]] = {}  # each with its members and its formings
        self.uses_gpu = False
        self.routes = functools.cache(self._routes)
        self.peers = functools.cache(self._peers)
        self._groups: dict[tuple[int, ...], Any] = {}
        self._batches, self._has_gpu = 0, torch.cuda.is_available()
        self._controller = engine.partition(":")[0]
        self.machine = TensorMachine(self._fault_of)

    @endpoint
    def run(
        self, number: int, before: list[Task], words: bytes, tasks: list[Task], after: list[Task]
    ) -> Any:
        if number != self._batches:
            self._give_up(f"rank {self.rank} has lost its distributed tensors, as by a restart")
        for function, *arguments in before:
            function(self, *arguments)
        self.machine.run(words, tasks, self._perform)
        for function, *arguments in after:
            function(self, *arguments)
        if self.uses_gpu:
            self._require_sound_results()
        self._batches += 1
        answer, self.answer = self.answer, None
        return answer

    def _require_sound_results(self) -> None:
        """On a GPU, a collective that is aborted leaves arbitrary values, and raises nothing."""
        for group in self._groups.values():
            if error := group.errored():
                self._give_up(f"a collective on rank {self.rank}'s GPU has failed: {error}")

    def _give_up(self, cause: str) -> None:
        self._desks.abort.call(cause)
        raise RuntimeError(cause)

    def __cleanup__(self, error: Exception | None) -> None:
        del self.machine
        if groups := self.share.groups.pop(self.stream, None):
            groups.close()

    def _perform(self, task: Task, is_own: bool, inputs: list[Any], cause: Fault | None) -> Any:
        function, *arguments = task
        if (is_own and cause is None) or hasattr(function, "is_unconditional"):
            return function(Job(self, is_own, inputs, cause), *arguments)
        return None

    def _fault_of(self, error: BaseException | None, site: int, count: int) -> Fault:
        text = describe(error) if error else "nothing: it was in a coalescing() block that raised"
        is_echo = isinstance(error, dist.DistError)
        self.last_fault = Fault(count, is_echo, self.rank, text, site, self._controller)
        return self.last_fault

    def use_gpu_if_any(self) -> None:
        """Before users' code, which may start to use it."""
        if not self.uses_gpu and self._has_gpu:
            self.use(torch.device("cuda"))

    def use(self, device: torch.device) -> torch.device:
        """This proc's own of that type. Each stream but the first has its own queue on a GPU."""
        if device.type != "cuda":
            return device
        if not self.uses_gpu:
            torch.cuda.set_device(own_gpu())
            if self.stream != "0":
                torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
            self.uses_gpu = True
        return torch.device("cuda", torch.cuda.current_device())

    def point(self, mesh: int) -> dict[str, int]:
        return self.shapes[mesh].coordinates(self.procs.ndslice.get(self.rank))

    def members(self, mesh: int, **coordinates: int) -> tuple[int, ...]:
        """Their ranks in the engine."""
        return tuple(map(self.procs.ndslice.index, self.shapes[mesh].index(**coordinates).ranks()))

    def _peers(self, mesh: int, dims: Sequence[str]) -> tuple[int, ...]:
        """Those that differ from this proc only in `dims`, and itself."""
        return self.members(mesh, **{k: n for k, n in self.point(mesh).items() if k not in dims})

    def _routes(self, source: int, target: int) -> list[tuple[int, tuple[int, ...]]]:
        """Each source with its targets, where this proc is one of them."""
        shape = self.shapes[source]
        points = (shape.coordinates(rank) for rank in shape.ranks())
        routes = ((self.members(source, **p)[0], self.members(target, **p)) for p in points)
        return [(root, targets) for root, targets in routes if self.rank in (root, *targets)]

    def group(self, members: tuple[int, ...]) -> Any:
        """Formed on first use, which all members reach in the same order."""
        if members not in self._groups:
            self._groups[members] = self.form(f"{members[-1]}-{hash(members)}", members)
        return self._groups[members]

    def form(self, name: str, members: tuple[int, ...]) -> Any:
        if self.stream not in self.share.groups:
            self.share.groups[self.stream] = Groups(
                PrefixStore(self.stream, self.store), self.rank, needs_default=False
            )
        return self.share.groups[self.stream].form(name, members)


# Definitions


def define_mesh(worker: Worker, mesh: int, shape: Shape) -> None:
    worker.shapes[mesh] = shape
    if worker.procs.ndslice.get(worker.rank) in shape.ranks():
        worker.machine.join_mesh(mesh)


def define_operator(
    worker: Worker,
    form: int,
    name: str,
    module: str,
    patterns: list[Any],
    keywords: tuple[str, ...],
    outputs: list[tuple[int, Layout | None]],
) -> None:
    """Each output has its place among the result's leaves, and its layout unless it is a view."""

    def roundabout(*args: Any, **kwargs: Any) -> Any:
        """Only a proc that runs it needs the operator, or a GPU."""
        own = [worker.use(a) if type(a) is torch.device else a for a in (*args, *kwargs.values())]
        if module != "__main__":
            importlib.import_module(module)
        named = dict(zip(kwargs, own[len(args) :], strict=True))
        return operator_named(name)._op(*own[: len(args)], **named)

    def sort_out(result: Any) -> tuple[list[Any], bool]:
        leaves = leaves_of(result)
        made = [_fitted(leaves[place], place, layout, name) for place, layout in outputs]
        return made, not made or made[0] is result

    names_gpu = any(type(each) is torch.device and each.type == "cuda" for each in patterns)
    function = roundabout if names_gpu or not name.startswith("aten.") else operator_named(name)._op
    worker.machine.define(form, function, patterns, keywords, sort_out)


def _fitted(real: Any, place: int, layout: Layout | None, name: str) -> Any:
    """What an LSTM or an embedding bag keeps for its backward pass has a size of its own."""
    if real is None and layout and "backward" in name:  # a gradient that nobody asked for
        return layout.empty().zero_()
    is_scratch = layout and (0 in layout.shape or (place and "_embedding_bag" in name))
    if layout is None or (is_scratch and real is not None):
        return real
    return layout.impose_on(real, name)


def operator_named(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise AttributeError(
            f"this proc has no operator {name}: define it in a module that procs can import"
        ) from None


def leaves_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [value]


def tell_machine(worker: Worker, method: str, *arguments: Any) -> None:
    getattr(worker.machine, method)(*arguments)
