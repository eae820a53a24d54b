"""This module has the ways to call a method on a mesh of actors."""

import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, NoReturn, ParamSpec, TypeVar

from monarch._native import Members, PortAddress, Shape, Slice, Target, Ticket
from monarch._runtime import hooks
from monarch._runtime.channel import PORT_SUFFIX, Port
from monarch._runtime.context import context
from monarch._runtime.future import Future, Outcome, future_of
from monarch.actor._definition import Parameters, check_arguments, pickle_propagate
from monarch.actor._value_mesh import ValueMesh

_P = ParamSpec("_P")
_R = TypeVar("_R")
_A = TypeVar("_A")

_GOOD_FORMS_MAX = 64
# `as_endpoint` uses these for an attribute that is no plain method.
_ANY_PARAMETERS: Parameters = (
    ("args", int(inspect.Parameter.VAR_POSITIONAL), False),
    ("kwargs", int(inspect.Parameter.VAR_KEYWORD), False),
)


class Endpoint(Generic[_P, _R]):
    """An endpoint is one method on one view of an actor mesh.

    Each way to call it checks and pickles the arguments, and sends them at once.
    """

    def __init__(
        self,
        members: Members,
        mesh_name: str,
        method: str,
        parameters: Parameters,
        takes_port: bool,
        propagate: bytes = b"",
    ) -> None:
        self._propagate = propagate
        self._members = members
        self._mesh_name = mesh_name
        self._method = method
        self._parameters = parameters
        self._takes_port = takes_port
        self._target = Target(members, method)
        view = members.view
        self._count = len(view)
        self._result_shape = Shape(view.labels, Slice.new_row_major(view.extent.sizes))
        self._name = f"{mesh_name}.{method.removesuffix(PORT_SUFFIX)}()"
        self._what = f"Endpoint call {self._name}"
        # A form is a call's number of positional arguments and its keywords. These have passed.
        self._good_forms: set[object] = set()

    def call(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Future[ValueMesh[_R]]:
        """Calls every member. If some raise, the error is that of the lowest rank."""
        return future_of(self._call(args, kwargs, False), self._read_all, self._what)

    def call_one(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_R]:
        """Calls the only member."""
        if self._count != 1:
            raise ValueError(
                f"call_one needs one actor, but {self._name} has {self._result_shape.extent}: "
                "slice the mesh, or use call"
            )
        return future_of(self._call(args, kwargs, False), Ticket.outcome, self._what)

    def choose(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_R]:
        """Calls the member that has the fewest of this process's calls to answer."""
        return future_of(self._call(args, kwargs, True), Ticket.outcome, self._what)

    def stream(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Iterator[Future[_R]]:
        """Calls every member. The futures complete in the order of the answers."""
        ticket = self._call(args, kwargs, False)
        counts = range(1, self._count + 1)
        return (future_of(ticket.for_replies(n), Ticket.outcome, self._what) for n in counts)

    def broadcast(self, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Calls every member and wants no answer. An actor that raises fails."""
        self._check(args, kwargs)
        self._post(self._target, args, kwargs, False, None)

    def rref(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        """Calls every member, and gives the results as distributed tensors at once."""
        self._check(args, kwargs)
        propagate = pickle.loads(self._propagate) if self._propagate else None
        return hooks.handle_methods.get().rref(self._describe(args, kwargs), propagate)  # type: ignore[no-any-return]

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self._name} is an endpoint: use .call(), .call_one() or .broadcast()")

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (
            self._members,
            self._mesh_name,
            self._method,
            self._parameters,
            self._takes_port,
            self._propagate,
        )

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], choose: bool) -> Ticket:
        if kwargs or len(args) not in self._good_forms:
            self._check(args, kwargs)
        try:
            return context()._mailbox.call(self._target, (args, kwargs), choose)
        except hooks.NeedsInterceptor:
            pass  # so that an error of the interceptor's is not chained to this one
        return hooks.call_interceptor.get().call(self._describe(args, kwargs), choose)

    def _post(
        self,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        choose: bool,
        port: PortAddress | None,
    ) -> None:
        try:
            return context()._mailbox.post(target, (args, kwargs), choose)
        except hooks.NeedsInterceptor:
            pass  # so that an error of the interceptor's is not chained to this one
        return hooks.call_interceptor.get().post(self._describe(args, kwargs), choose, port)

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Call:
        return hooks.Call(self._name, self._members, self._method, self._takes_port, args, kwargs)

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        form = (len(args), *kwargs) if kwargs else len(args)
        if form not in self._good_forms:
            self_and_port = (None, None) if self._takes_port else (None,)
            check_arguments(self._name, self._parameters, self_and_port + args, kwargs)
            if len(self._good_forms) < _GOOD_FORMS_MAX:
                self._good_forms.add(form)

    def _read_all(self, ticket: Ticket) -> Outcome:
        succeeded, values = ticket.outcome_by_rank()
        if not succeeded:
            return False, values
        return True, ValueMesh._over(self._result_shape, values)


class NotAnEndpoint:
    """A mesh gives this for any attribute of its class that is not an endpoint."""

    def __init__(
        self, members: Members, mesh_name: str, name: str, parameters: Parameters | None
    ) -> None:
        self._members = members
        self._mesh_name = mesh_name
        self._name = name
        self._parameters = parameters

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"{self._mesh_name}.{self._name} is not an endpoint: "
            "decorate it with @endpoint, or use as_endpoint"
        )

    call = call_one = choose = stream = broadcast = __call__


def as_endpoint(
    method: Callable[..., Any], *, propagate: Any = None, explicit_response_port: bool = False
) -> Endpoint[..., Any]:
    """Makes an endpoint of `mesh.method`, where the class did not decorate it."""
    if not isinstance(method, NotAnEndpoint):
        raise ValueError("as_endpoint takes a method of an actor mesh that is not an endpoint")
    name = method._name + PORT_SUFFIX if explicit_response_port else method._name
    return Endpoint(
        method._members,
        method._mesh_name,
        name,
        method._parameters or _ANY_PARAMETERS,
        explicit_response_port,
        pickle_propagate(propagate),
    )


def send(
    endpoint: Endpoint[..., _R],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    port: Port[_R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls `endpoint`, and has each result or ActorError sent to `port`, if there is one."""
    if selection not in ("all", "choose"):
        raise ValueError(f"selection must be 'all' or 'choose', not {selection!r}")
    endpoint._check(tuple(args), kwargs)
    address = port._address if port else None
    target = Target(endpoint._members, endpoint._method, address)
    endpoint._post(target, tuple(args), kwargs, selection == "choose", address)


class Accumulator(Generic[_P, _R, _A]):
    """An accumulator folds an endpoint's results into `identity`, in the order of their arrival."""

    def __init__(
        self, endpoint: Endpoint[_P, _R], identity: _A, combine: Callable[[_A, _R], _A]
    ) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_A]:
        return future_of(
            self._endpoint._call(args, kwargs, False), self._fold, self._endpoint._what
        )

    def _fold(self, ticket: Ticket) -> Outcome:
        total = self._identity
        for count in range(1, self._endpoint._count + 1):
            succeeded, value = ticket.for_replies(count).outcome()
            if not succeeded:
                return False, value
            total = self._combine(total, value)
        return True, total
