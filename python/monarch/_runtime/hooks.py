"""Higher layers extend the runtime and the actor API here, so that those need not import them.

Each `ExtensionPoint` at the end of this file says who registers with it. `monarch/__init__.py` says
how to import those that are loaded only on first use. This module is part of every `import
monarch`, so it imports nothing else of the runtime.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from monarch._native import Members, PortAddress, Runtime, Ticket

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from monarch._runtime.channel import Port
    from monarch._runtime.errors import FaultHook
    from monarch._runtime.proc_setup import WorkspaceSync
    from monarch._runtime.process import Process

_T = TypeVar("_T")


class ExtensionPoint(Generic[_T]):
    """An extension point holds one object that a higher layer supplies to a lower one."""

    def __init__(self) -> None:
        self._extension: _T | None = None
        self._load: Callable[[], object] | None = None

    def register(self, extension: _T) -> None:
        self._extension = extension

    def load_with(self, load: Callable[[], object]) -> None:
        """Has `get` call `load`, which must lead to a `register`, if nothing is registered yet."""
        self._load = load

    def get(self) -> _T:
        if self._extension is None and self._load is not None:
            self._load()
        if self._extension is None:
            raise LookupError("nothing is registered with this extension point")
        return self._extension


class NeedsInterceptor(TypeError):
    """Pickling raises this for a value that only the `CallInterceptor` can send."""


class Call(NamedTuple):
    """A call is a request to an endpoint or a constructor that has been checked, but not sent."""

    #: For error messages, such as "trainers.step()".
    name: str
    #: The actors, or for a constructor, the procs.
    members: Members
    #: The name to give to `Target`.
    method: str
    takes_port: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class WrappedArguments(Protocol):
    """An interceptor sends this in place of a call's arguments, and it makes the call on arrival.

    Unpickling it imports its module, so the receiver needs no registration.
    """

    async def wait_until_ready(self) -> None:
        """An async actor awaits this before `apply`, which must then not block its event loop."""

    def apply(self, function: Callable[..., Any], *port: Any) -> Any:
        """Calls the endpoint or class, with its port if it takes one. It may return a coroutine."""


def message_of(arguments: WrappedArguments) -> tuple[WrappedArguments, None]:
    """Returns what to give to `Mailbox.call` or `post`. An ordinary message is `(args, kwargs)`."""
    return arguments, None


class CallInterceptor(Protocol):
    """An interceptor sends the calls whose arguments have raised `NeedsInterceptor`."""

    def call(self, call: Call, choose: bool) -> Ticket:
        """Does the work of `Mailbox.call`. With `choose`, only one of the actors is called."""

    def post(self, call: Call, choose: bool, port: PortAddress | None) -> None:
        """Does the work of `Mailbox.post`. The results go to `port`, if there is one."""

    def spawn(self, call: Call, spawn: Callable[[WrappedArguments], Members]) -> Members:
        """Calls `spawn` once, with the constructor's arguments, and returns its new actors."""


class HandleMethods(Protocol):
    """These methods of `Endpoint` and `ProcMesh` have their bodies in a higher layer."""

    def rref(self, call: Call, propagate: Any) -> Any: ...

    def activate(self, procs: Any) -> "AbstractContextManager[Any]": ...

    def rank_tensor(self, procs: Any, dim: str | Sequence[str]) -> Any: ...

    def rank_tensors(self, procs: Any) -> dict[str, Any]: ...


# `monarch.tensor_engine` registers these.

call_interceptor: ExtensionPoint[CallInterceptor] = ExtensionPoint()
handle_methods: ExtensionPoint[HandleMethods] = ExtensionPoint()
#: `ProcMesh.stop` calls each of these with its procs, before it stops them.
before_procs_stop: list[Callable[[Members], None]] = []

# `monarch/__init__.py` registers these, from `monarch._inspection`.

#: It takes a question from an inspecting command, and returns the answer. Both are JSON.
answer_inspection: ExtensionPoint[Callable[[str], str]] = ExtensionPoint()
#: It saves the last events of a job that has failed, in the given folder.
save_history: ExtensionPoint[Callable[[Runtime, str], None]] = ExtensionPoint()

# `monarch.actor` registers these.

#: It starts the runtime in a process that has none, which makes that process a controller.
start_controller: "ExtensionPoint[Callable[[], Process]]" = ExtensionPoint()
#: It makes a `ProcMesh`.
make_proc_mesh: ExtensionPoint[Callable[[Members], Any]] = ExtensionPoint()
#: It makes a `HostMesh`.
make_host_mesh: ExtensionPoint[Callable[[Members], Any]] = ExtensionPoint()
#: It calls whatever `monarch.actor.unhandled_fault_hook` is at the time.
unhandled_fault: "ExtensionPoint[FaultHook]" = ExtensionPoint()
#: It reads `monarch.actor.config.prefix_python_logs_with_actor`.
wants_log_prefix: ExtensionPoint[Callable[[], bool]] = ExtensionPoint()
#: It repeats a sync of a workspace for one host, and then sends the port every synced path.
resend_workspace: "ExtensionPoint[Callable[[Port[list[str]], Members, WorkspaceSync], None]]"
resend_workspace = ExtensionPoint()
