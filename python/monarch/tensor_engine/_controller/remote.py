"""`remote` makes a function run on each proc, with that proc's real tensors."""

import functools
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pickle import loads
from typing import Any

import torch

from monarch._native import TensorRef
from monarch._runtime.future import Outcome, future_of
from monarch._runtime.serialization.pickling import PickledValue, dumps
from monarch._torch import pytree
from monarch.actor import Future, ValueMesh
from monarch.tensor_engine._arguments import OpaqueRef, PackedValue, unpack
from monarch.tensor_engine._controller.engine import issue_lock
from monarch.tensor_engine._controller.fetch import fetch, require_can_fetch, shard_of
from monarch.tensor_engine._controller.mesh import DeviceMesh
from monarch.tensor_engine._controller.placement import get_active_mesh, placement_of
from monarch.tensor_engine._controller.process_groups import group_ids_among
from monarch.tensor_engine._controller.proxy import TensorProxy, wrap
from monarch.tensor_engine._controller.shape_inference import fake_tensors
from monarch.tensor_engine._controller.streams import Stream
from monarch.tensor_engine._controller.tasks import issue_task
from monarch.tensor_engine._results import NO_RESULT, OutputSlot, ResultSpec, are_equal, versions_of
from monarch.tensor_engine._worker import remote as on_worker
from monarch.tensor_engine._worker.worker import make_task

# A function remembers its results for so many signatures. The least recently used one goes first.
_SIGNATURES_MAX = 1024

Propagate = Callable[..., Any] | str | None


class Remote(on_worker.FunctionWrapper):
    """This is a remote function.

    Calling it gives distributed tensors at once. Its other methods are those of an endpoint, and
    give real values from the active mesh.
    """

    def __init__(self, function: Callable[..., Any] | str, propagate: Propagate) -> None:
        if propagate == "mocked":
            raise NotImplementedError('propagate="mocked" is not supported: give a function')
        if not (callable(propagate) or propagate in (None, "cached", "inspect")):
            raise ValueError(f'propagate is a function, "inspect" or "cached", not {propagate!r}')
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f"remote takes a function or its dotted name, not {function!r}")
        self._function = function
        self._propagate = propagate
        self._learns_specs = propagate in (None, "cached")
        self._specs: OrderedDict[object, ResultSpec] = OrderedDict()  # by signature
        self._name = function if isinstance(function, str) else getattr(function, "__name__", "it")
        self.__doc__ = None if isinstance(function, str) else function.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = PackedValue((args, kwargs))
        mesh, stream = placement_of(self._name, arguments.operands())
        call = self._describe_call(arguments)
        if callable(self._propagate):
            spec = propagated_spec(self._propagate, arguments)
        elif self._learns_specs:
            _, pickled_function, _, _ = call
            layouts = (handle._ref.layout for handle in arguments.handles)
            signature = pickled_function, arguments.data, *layouts
            known = self._specs.get(signature)
            # Values that are no tensors may have changed, so the call waits for them if it can.
            if known is None or (known.plain_values() and not issue_lock.is_held_here()):
                return self._call_and_learn(signature, call, arguments, mesh, stream)
            self._specs.move_to_end(signature)
            spec = known
        else:
            spec = NO_RESULT
        operands = arguments.operands(spec.written)
        placement_of(self._name, operands)
        task = make_task(on_worker.run, call, spec.outputs, self._promised_values(spec))
        refs = issue_task(task, mesh, stream, operands, spec.outputs)
        note_changes(arguments, spec)
        return build_result(self._name, spec, refs, arguments)

    rref = __call__

    def _promised_values(self, spec: ResultSpec) -> bytes | None:
        """Returns the plain values that the workers must confirm, or None if no result is used."""
        values = spec.plain_values()
        return dumps(values) if values or spec.outputs or self._learns_specs else None

    def _describe_call(self, arguments: PackedValue) -> on_worker.RemoteCall:
        return self._name, dumps(self._function), arguments.data, group_ids_among(arguments.handles)

    def _call_and_learn(
        self,
        signature: object,
        call: on_worker.RemoteCall,
        arguments: PackedValue,
        mesh: DeviceMesh,
        stream: Stream,
    ) -> Any:
        """Makes the call, waits for the spec of its real result, and remembers that."""
        name = self._name
        require_can_fetch(f"the first call of {name}, without a propagate,")
        with issue_lock.shared(), mesh._engine.queue(stream).lock:
            task = make_task(on_worker.run_and_fetch_spec, call)
            pickled_specs = fetch(name, task, mesh, stream, arguments.operands(), list).get()
            spec, *others = map(loads, dict.fromkeys(pickled_specs))
            operands = arguments.operands(spec.written)
            task = make_task(on_worker.adopt_result, name, spec.outputs)
            refs = issue_task(task, mesh, stream, operands, spec.outputs)
        note_changes(arguments, spec)
        placement_of(name, operands)
        if not all(are_equal(other.plain_values(), spec.plain_values()) for other in others):
            raise RuntimeError(
                f"{name} gave the procs different values that are no tensors. Return them "
                "as tensors, or ask for them with .call()"
            )
        self._specs[signature] = spec
        if len(self._specs) > _SIGNATURES_MAX:
            self._specs.popitem(last=False)
        return build_result(name, spec, refs, arguments)

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        mesh = get_active_mesh()
        return self._fetch(mesh, args, kwargs, lambda values: ValueMesh(mesh._shape, values))

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        mesh = get_active_mesh()
        if len(mesh) != 1:
            raise ValueError(f"call_one needs an active mesh of one proc, not {mesh.extent}")
        return self._fetch(mesh, args, kwargs, _first)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        mesh = get_active_mesh()
        point = {name: random.SystemRandom().randrange(size) for name, size in mesh.sizes.items()}
        return self._fetch(mesh.slice(**point), args, kwargs, _first)

    def stream(self, /, *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
        """Gives a future for each rank, in order. They all complete together."""
        of_all = self.call(*args, **kwargs)
        ticket = of_all._ticket
        assert ticket

        def read(rank: int, _: object) -> Outcome:
            of_all._settle(ticket)
            succeeded, value = of_all._outcome
            return succeeded, value.get(rank) if succeeded else value

        ranks = range(len(get_active_mesh()))
        return (future_of(ticket, functools.partial(read, rank), self._name) for rank in ranks)

    def broadcast(self, /, *args: Any, **kwargs: Any) -> None:
        mesh = get_active_mesh()
        arguments, stream = self._pack_for(mesh, args, kwargs)
        task = make_task(on_worker.run, self._describe_call(arguments), [], None)
        issue_task(task, mesh, stream, arguments.operands())

    def _fetch(
        self, mesh: DeviceMesh, args: Any, kwargs: Any, finish: Callable[[list[Any]], Any]
    ) -> Future[Any]:
        arguments, stream = self._pack_for(mesh, args, kwargs)
        task = make_task(on_worker.run_and_fetch_result, self._describe_call(arguments))

        def open_and_finish(values: list[PickledValue]) -> Any:
            return finish([value.open() for value in values])

        return fetch(self._name, task, mesh, stream, arguments.operands(), open_and_finish)

    def _pack_for(self, mesh: DeviceMesh, args: Any, kwargs: Any) -> tuple[PackedValue, Stream]:
        """Packs and checks the arguments of a call on `mesh`, which may be a part of theirs."""
        arguments = PackedValue((args, kwargs))
        with mesh.activate():
            home, stream = placement_of(self._name, arguments.operands())
        if not home._contains(mesh):
            raise ValueError(f"{self._name} would run on {mesh}, but its tensors are on {home}")
        if mesh is not home and group_ids_among(arguments.handles):
            raise ValueError(f"{self._name} has a process group, so it must run on all of {home}")
        note_changes(arguments, NO_RESULT)
        return arguments, stream

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._function, self._propagate)


def _first(values: list[Any]) -> Any:
    return values[0]


def remote(function: Callable[..., Any] | str | None = None, *, propagate: Propagate = None) -> Any:
    """Makes a remote function from a function or its dotted name. It is also a decorator.

    `propagate` says how the script learns the shapes of the result. It is a function that does the
    same to tensors without elements, or "inspect" for no result. By default, the script waits for
    the first call with each signature.
    """
    if function is None:
        return functools.partial(remote, propagate=propagate)
    return Remote(function, propagate)


def call_on_shard_and_fetch(
    function: Remote, /, *args: Any, shard: dict[str, int] | None = None, **kwargs: Any
) -> Future[Any]:
    """Calls a remote function on one proc, by default the first, and gives its real result."""
    mesh, _ = placement_of(function._name, PackedValue((args, kwargs)).operands())
    return function._fetch(shard_of(mesh, shard, {}), args, kwargs, _first)


def propagated_spec(propagate: Callable[..., Any], arguments: PackedValue) -> ResultSpec:
    """Runs a user's `propagate` function on fake tensors, and describes its result."""
    with fake_tensors() as make_fake:
        inputs = [
            make_fake(handle._ref.layout) if isinstance(handle, TensorProxy) else handle
            for handle in arguments.handles
        ]
        versions = versions_of(inputs)
        args, kwargs = unpack(arguments.data, inputs)
        return ResultSpec.of(propagate(*args, **kwargs), inputs, versions)


def note_changes(arguments: PackedValue, spec: ResultSpec) -> None:
    """Forgets the known values of a call's arguments, and tells autograd which ones it writes."""
    for index, handle in enumerate(arguments.handles):
        handle._ref.storage.is_watched = False
        if index in spec.written:
            torch.autograd.graph.increment_version(handle)


def build_result(what: str, spec: ResultSpec, refs: list[TensorRef], arguments: PackedValue) -> Any:
    """Returns the script's result of a call, whose outputs are `refs`."""
    remaining = iter(refs)
    group_ids = group_ids_among(arguments.handles)
    differentiable = [each for each in arguments.handles if getattr(each, "requires_grad", False)]

    def fill(leaf: Any) -> Any:
        if leaf is not OutputSlot:
            return leaf
        ref = next(remaining)
        if ref.layout is None:
            opaque = OpaqueRef()
            opaque._ref = ref
            opaque._group_ids = group_ids
            return opaque
        if differentiable and torch.is_grad_enabled():
            return _NotDifferentiable.apply(what, ref, *differentiable)  # type: ignore[no-untyped-call]
        return wrap(ref)

    return pytree.tree_map(fill, spec.skeleton)


class _NotDifferentiable(torch.autograd.Function):
    """This makes a backward pass through a call raise, which would otherwise skip it silently."""

    @staticmethod
    def forward(ctx: Any, what: str, result: TensorRef, *arguments: TensorProxy) -> TensorProxy:
        ctx.what = what
        return wrap(result)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            f"{ctx.what} ran on the procs, so it has no gradient: give it one with "
            "monarch.grad_function, or detach its arguments"
        )
