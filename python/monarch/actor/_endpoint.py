"""The ways to call a method on a mesh of actors."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, ParamSpec, TypeVar

from monarch._native import Members, Shape, Slice, Target, Ticket
from monarch._runtime import hooks
from monarch._runtime.context import context
from monarch._runtime.future import Future, Outcome, future_of
from monarch.actor._definition import Parameters, check_arguments, pickled
from monarch.actor._value_mesh import ValueMesh

if TYPE_CHECKING:
    from monarch._runtime.channel import Port

_P = ParamSpec("_P")
_R = TypeVar("_R")
_A = TypeVar("_A")

#: Ends the name of a method that is not an endpoint, if it is to be given the response port.
WITH_PORT = "+port"
#: Begins the name of a method whose arguments are lent by `monarch.tensor_engine`.
WITH_TENSORS = "tensors+"
_FORMS_MAX = 64


def _old_engine() -> bool:
    try:
        hooks.call_interceptor.get()
    except LookupError:
        return True
    return False


class Endpoint(Generic[_P, _R]):
    """One method on one view. Every adverb checks and pickles the arguments, and sends at once."""

    def __init__(
        self,
        members: Members,
        mesh_name: str,
        method: str,
        parameters: Parameters,
        port: bool,
        propagate: bytes = b"",
    ) -> None:
        self._propagate = propagate
        self._arguments = members, mesh_name, method, parameters, port
        self._target = Target(members, method)
        view = members.view
        self._count = len(view)
        self._results = Shape(view.labels, Slice.new_row_major(view.extent.sizes))
        self._name = f"{mesh_name}.{method.removesuffix(WITH_PORT)}()"
        self._what = f"Endpoint call {self._name}"
        self._good_forms: set[object] = set()

    def call(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Future[ValueMesh[_R]]:
        """Calls every member. If some raise, the error is that of the lowest rank."""
        return future_of(self._call(args, kwargs, False), self._read_all, self._what)

    def call_one(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_R]:
        """Calls the only member."""
        if self._count != 1:
            raise ValueError(
                f"call_one needs one actor, but {self._name} has {self._results.extent}: "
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
        import pickle

        self._check(args, kwargs)
        propagate = pickle.loads(self._propagate) if self._propagate else None
        if _old_engine():
            from monarch.tensor_engine._controller import endpoint_calls as old

            return vars(old)["rref"](self, propagate, args, kwargs)  # type: ignore[no-any-return]
        return hooks.handle_methods.get().rref(self._describe(args, kwargs), propagate)  # type: ignore[no-any-return]

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self._name} is an endpoint: use .call(), .call_one() or .broadcast()")

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (*self._arguments, self._propagate)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], choose: bool) -> Ticket:
        if kwargs or len(args) not in self._good_forms:
            self._check(args, kwargs)
        try:
            return context()._mailbox.call(self._target, (args, kwargs), choose)
        except hooks.NeedsInterceptor:
            pass
        if _old_engine():
            from monarch.tensor_engine._controller import endpoint_calls as old

            return vars(old)["send"](self, args, kwargs, choose, True)  # type: ignore[no-any-return]
        return hooks.call_interceptor.get().call(self._describe(args, kwargs), choose)

    def _post(self, target: Target, args: Any, kwargs: Any, choose: bool, port: Any) -> None:
        try:
            return context()._mailbox.post(target, (args, kwargs), choose)
        except hooks.NeedsInterceptor:
            pass
        if _old_engine():
            from monarch.tensor_engine._controller import endpoint_calls as old

            vars(old)["send"](self, args, kwargs, choose, False, port)
            return None
        return hooks.call_interceptor.get().post(self._describe(args, kwargs), choose, port)

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> hooks.Call:
        members, _, method, _, takes_port = self._arguments
        return hooks.Call(self._name, members, method, takes_port, args, kwargs)

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        form = (len(args), *kwargs) if kwargs else len(args)
        if form not in self._good_forms:
            *_, parameters, port = self._arguments
            check_arguments(self._name, parameters, (None,) * (1 + port) + args, kwargs)
            if len(self._good_forms) < _FORMS_MAX:
                self._good_forms.add(form)

    def _read_all(self, ticket: Ticket) -> Outcome:
        succeeded, values = ticket.outcome_by_rank()
        return succeeded, ValueMesh._over(self._results, values) if succeeded else values


class NotAnEndpoint:
    """What a mesh gives for any other attribute of its class."""

    def __init__(
        self, members: Members, mesh_name: str, name: str, parameters: Parameters | None
    ) -> None:
        self._arguments = members, mesh_name, name, parameters

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        _, mesh_name, name, _ = self._arguments
        raise RuntimeError(
            f"{mesh_name}.{name} is not an endpoint: decorate it with @endpoint, or use as_endpoint"
        )

    call = call_one = choose = stream = broadcast = __call__


def as_endpoint(
    method: Callable[..., Any], *, propagate: Any = None, explicit_response_port: bool = False
) -> Endpoint[..., Any]:
    """Makes an endpoint of `mesh.method`, where the class did not decorate it."""
    if not isinstance(method, NotAnEndpoint):
        raise ValueError("as_endpoint takes a method of an actor mesh that is not an endpoint")
    members, mesh_name, name, parameters = method._arguments
    anything = (("args", 2, False), ("kwargs", 4, False))
    name += WITH_PORT if explicit_response_port else ""
    return Endpoint(
        members, mesh_name, name, parameters or anything, explicit_response_port, pickled(propagate)
    )


def send(
    endpoint: Endpoint[..., _R],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    port: "Port[_R] | None" = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls `endpoint`, and has each result or ActorError sent to `port`, if there is one."""
    if selection not in ("all", "choose"):
        raise ValueError(f"selection must be 'all' or 'choose', not {selection!r}")
    endpoint._check(tuple(args), kwargs)
    members, _, method, _, _ = endpoint._arguments
    address = port._address if port else None
    target = Target(members, method, address)
    endpoint._post(target, tuple(args), kwargs, selection == "choose", address)


class Accumulator(Generic[_P, _R, _A]):
    """Folds an endpoint's results, in the order of their arrival, starting from `identity`."""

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
