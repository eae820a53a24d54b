"""Functions that run on each proc, with its real tensors."""

import functools
import pkgutil
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pickle import loads
from typing import Any

import torch

from monarch._base.say import say
from monarch._runtime.future import future_of
from monarch._runtime.serialization.pickling import Sealed, dumps
from monarch.actor import Future, ValueMesh
from monarch.tensor_engine._arguments import Parcel, unpack
from monarch.tensor_engine._controller import fetch
from monarch.tensor_engine._controller.engine import turns
from monarch.tensor_engine._controller.mesh import DeviceMesh, get_active_mesh
from monarch.tensor_engine._controller.process_groups import groups_among, guarding
from monarch.tensor_engine._controller.streams import Stream
from monarch.tensor_engine._controller.tasks import Output, add_task, place_of
from monarch.tensor_engine._errors import describe
from monarch.tensor_engine._results import (
    NOTHING,
    Expectation,
    are_equal,
    conformed,
    lent,
    noting_changes,
    propagated,
    require_plain_values,
    versions_of,
)
from monarch.tensor_engine._worker.worker import Job, always

_SIGNATURES_MAX = 1024  # that a function remembers; the least recently used goes

Propagate = Callable[..., Any] | str | None


class Remote:
    """Calling it gives distributed tensors at once. Its adverbs give real values."""

    def __init__(self, function: Callable[..., Any] | str, propagate: Propagate) -> None:
        if propagate == "mocked":
            raise NotImplementedError('propagate="mocked" is not supported: give a function')
        if not (callable(propagate) or propagate in (None, "cached", "inspect")):
            raise ValueError(f'propagate is a function, "inspect" or "cached", not {propagate!r}')
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f"remote takes a function or its dotted name, not {function!r}")
        self._function, self._propagate = function, propagate
        self._name = function if isinstance(function, str) else getattr(function, "__name__", "it")
        self._known: OrderedDict[object, Expectation] = OrderedDict()
        self.__doc__ = None if isinstance(function, str) else function.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        parcel = Parcel((args, kwargs))
        mesh, stream = place_of(self._name, parcel.uses())
        call = self._call_of(parcel)
        if callable(self._propagate):
            expected = propagated(self._propagate, parcel)
        elif self._propagate == "inspect":
            expected = NOTHING
        else:
            key = call[1:3], *(part._ref.layout for part in parcel.parts)
            # Values that are no tensors may have changed, so the call waits for them if it can.
            if key not in self._known or (
                self._known[key].plain_values() and not turns.is_held_here()
            ):
                return self._learn(key, parcel, mesh, stream)
            self._known.move_to_end(key)
            expected = self._known[key]
        place_of(self._name, uses := parcel.uses(expected.written))
        task = _run, call, expected.outputs, self._promised_values(expected)
        refs = add_task(task, mesh, stream, uses, expected.outputs)
        _note_changes(parcel, expected)
        return expected.filled(self._name, refs, parcel)

    rref = __call__

    def _promised_values(self, expected: Expectation) -> bytes | None:
        """None if the result is not wanted."""
        values = expected.plain_values()
        is_wanted = values or expected.outputs or self._propagate in (None, "cached")
        return dumps(values) if is_wanted else None

    def _call_of(self, parcel: Parcel) -> "Call":
        return self._name, dumps(self._function), parcel.data, groups_among(parcel.parts)

    def _learn(self, key: object, parcel: Parcel, mesh: DeviceMesh, stream: Stream) -> Any:
        """The call itself shows what it gives, so it waits for that."""
        fetch.require_answerable(f"the first call of {self._name}, without a propagate,")
        with turns.shared(), mesh._engine.lane(stream).lock:
            task = _run_and_describe, self._call_of(parcel)
            asked = fetch.ask(self._name, task, mesh, stream, parcel.uses(), list)
            expected, *others = map(loads, dict.fromkeys(asked.get()))
            uses = parcel.uses(expected.written)
            task2 = _adopt, self._name, expected.outputs
            refs = add_task(task2, mesh, stream, uses, expected.outputs)
        _note_changes(parcel, expected)
        place_of(self._name, uses)
        if not all(are_equal(each.plain_values(), expected.plain_values()) for each in others):
            raise RuntimeError(
                f"{self._name} gave the procs different values that are no tensors. Return them "
                "as tensors, or ask for them with .call()"
            )
        self._known[key] = expected
        if len(self._known) > _SIGNATURES_MAX:
            self._known.popitem(last=False)
        return expected.filled(self._name, refs, parcel)

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        mesh = get_active_mesh()
        return self._ask(mesh, args, kwargs, lambda values: ValueMesh(mesh._shape, values))

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if len(mesh := get_active_mesh()) != 1:
            raise ValueError(f"call_one needs an active mesh of one proc, not {mesh.extent}")
        return self._ask(mesh, args, kwargs, _first)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        mesh = get_active_mesh()
        point = {name: random.SystemRandom().randrange(size) for name, size in mesh.sizes.items()}
        return self._ask(mesh.slice(**point), args, kwargs, _first)

    def stream(self, /, *args: Any, **kwargs: Any) -> Iterator[Future[Any]]:
        """By rank. They complete together."""
        whole = self.call(*args, **kwargs)
        ticket = whole._ticket
        assert ticket

        def read(rank: int, _: object) -> tuple[bool, Any]:
            whole._settle(ticket)
            succeeded, value = whole._outcome
            return succeeded, value.get(rank) if succeeded else value

        ranks = range(len(get_active_mesh()))
        return (future_of(ticket, functools.partial(read, rank), self._name) for rank in ranks)

    def broadcast(self, /, *args: Any, **kwargs: Any) -> None:
        parcel, stream = self._checked(mesh := get_active_mesh(), args, kwargs)
        add_task((_run, self._call_of(parcel), [], None), mesh, stream, parcel.uses())

    def _ask(self, mesh: DeviceMesh, args: Any, kwargs: Any, finish: Any) -> Future[Any]:
        parcel, stream = self._checked(mesh, args, kwargs)
        task = _run_and_keep, self._call_of(parcel)

        def opened(values: list[Sealed]) -> Any:
            return finish([value.open() for value in values])

        return fetch.ask(self._name, task, mesh, stream, parcel.uses(), opened)

    def _checked(self, mesh: DeviceMesh, args: Any, kwargs: Any) -> tuple[Parcel, Stream]:
        parcel = Parcel((args, kwargs))
        with mesh.activate():
            home, stream = place_of(self._name, parcel.uses())
        if not home._holds(mesh):
            raise ValueError(f"{self._name} would run on {mesh}, but its tensors are on {home}")
        if mesh is not home and groups_among(parcel.parts):
            raise ValueError(f"{self._name} has a process group, so it must run on all of {home}")
        _note_changes(parcel, NOTHING)
        return parcel, stream

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._function, self._propagate)


def _first(values: list[Any]) -> Any:
    return values[0]


def _note_changes(parcel: Parcel, expected: Expectation) -> None:
    for index, part in enumerate(parcel.parts):
        part._ref.storage.is_watched = False
        if index in expected.written:
            torch.autograd.graph.increment_version(part)


def remote(function: Callable[..., Any] | str | None = None, *, propagate: Propagate = None) -> Any:
    """`propagate` tells what it gives: a function that does the same to tensors without elements;
    "inspect" for nothing; or by default the first call with each signature, which waits."""
    return (
        functools.partial(remote, propagate=propagate)
        if function is None
        else Remote(function, propagate)
    )


def call_on_shard_and_fetch(
    function: Remote, /, *args: Any, shard: dict[str, int] | None = None, **kwargs: Any
) -> Future[Any]:
    mesh, _ = place_of(function._name, Parcel((args, kwargs)).uses())
    return function._ask(fetch.shard_of(mesh, shard, {}), args, kwargs, _first)


# On the workers.

#: A name, the pickles of the function and of its arguments, and the groups that it may use.
Call = tuple[str, bytes, bytes, list[int]]


def _invoke(job: Job, call: Call) -> Any:
    _, code, data, groups = call
    with guarding(job, groups), noting_changes(job.inputs):
        if job.cause is None:
            job.worker.use_gpu_if_any()
            function: Any = loads(code)
            function = pkgutil.resolve_name(function) if isinstance(function, str) else function
            function = function._function if isinstance(function, Remote) else function
            args, kwargs = unpack(data, lent(job.inputs))
            return function(*args, **kwargs)
    return None


@always
def _run(job: Job, call: Call, outputs: list[Output], values: bytes | None) -> list[Any] | None:
    if not job.is_own:
        return None
    try:
        result = _invoke(job, call)
        if values is not None and not job.cause:
            require_plain_values(call[0], result, loads(values))
    except Exception as error:
        if not outputs:  # so nobody could fetch the error
            say(f"{call[0]} failed:\n{describe(error)}")
        raise
    return None if job.cause else conformed(call[0], result, job.inputs, outputs)


@always
def _run_and_keep(job: Job, call: Call) -> None:
    if job.is_own:
        fetch.keep(job, Sealed(dumps(_invoke(job, call)), []))


@always
def _run_and_describe(job: Job, call: Call) -> None:
    if job.is_own and not job.cause:
        versions = versions_of(job.inputs)
        result = _invoke(job, call)
        fetch.keep(job, dumps(Expectation.of(result, job.inputs, versions)))
        job.worker.result = result
    elif job.is_own:
        _invoke(job, call)


def _adopt(job: Job, name: str, outputs: list[Output]) -> list[Any]:
    result, job.worker.result = job.worker.result, None
    return conformed(name, result, job.inputs, outputs)
