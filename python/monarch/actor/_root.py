"""The root actor of a process: starts its other actors, and hears what no other actor does."""

import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from monarch._native import Cause, Failure, Kind, Mail, Point, Target, Ticket
from monarch.actor import _context, _process
from monarch.actor._channel import Port
from monarch.actor._context import Context, Instance
from monarch.actor._definition import Actor, endpoint
from monarch.actor._errors import ActorError, MeshFailure, SupervisionError
from monarch.actor._faults import Faults
from monarch.actor._future import Future, future_of
from monarch.actor._pickling import Sealed
from monarch.actor._proc_mesh import this_proc
from monarch.actor._runner import Runner, Undeliverable

if TYPE_CHECKING:
    from monarch.actor._actor_mesh import MeshOfActors

_P = ParamSpec("_P")
_A = TypeVar("_A", bound=Actor)

# How long exit waits for a fault hook that is still running.
_HOOK_TIMEOUT_S = 10


class Root(Runner):
    def __init__(self, process: _process.Process) -> None:
        super().__init__(process.context.actor_instance)
        self.actor = self
        self._process = process
        self._faults = Faults() if process.setup.controller is None else None
        self._lock = threading.Lock()
        self._bootstrapped = threading.Event()
        self._bootstrap_error: ActorError | None = None
        self._awaiting_bootstrap: list[Port[None]] = []
        self._controllers: dict[str, MeshOfActors | SupervisionError] = {}
        self._controller_names: dict[int, str] = {}
        self.actor_threads: set[threading.Thread] = set()

    def start(self) -> None:
        threading.Thread(target=self._live, name="monarch-root", daemon=True).start()

    def _live(self) -> None:
        reason = self.serve().report
        if self._faults:
            _process.forget(self._process)
            self._faults.close()
        self._process.runtime.close(reason)

    def await_faults(self) -> None:
        if self._faults:
            self._faults.join(_HOOK_TIMEOUT_S)

    def bootstrapped(self, error: ActorError | None) -> None:
        with self._lock:
            self._bootstrap_error = error
            self._bootstrapped.set()
        while self._awaiting_bootstrap:
            self._tell_readiness(self._awaiting_bootstrap.pop())

    @endpoint(explicit_response_port=True)
    def ready(self, port: Port[None]) -> None:
        with self._lock:
            if not self._bootstrapped.is_set():
                return self._awaiting_bootstrap.append(port)
        return self._tell_readiness(port)

    def _tell_readiness(self, port: Port[None]) -> None:
        port.exception(self._bootstrap_error) if self._bootstrap_error else port.send(None)

    @endpoint
    def get_or_spawn_controller(self, name: str, recipe: Sealed) -> Any:
        if name not in self._controllers:
            cls, args, kwargs = recipe.open()
            self._controllers[name] = mesh = this_proc().spawn(name, cls, *args, **kwargs)
            self._controller_names[mesh._members.inbox] = name
        found = self._controllers[name]
        if isinstance(found, SupervisionError):
            raise found
        return found

    def notice(self, mail: Mail) -> None:
        if mail.kind is Kind.SPAWN:
            thread = threading.Thread(target=self._host, args=[mail], daemon=True)
            thread.name = mail.birth().name
            self.actor_threads.add(thread)
            try:
                thread.start()
            except RuntimeError as error:
                self.actor_threads.discard(thread)
                mailbox = mail.new_mailbox()
                mailbox.fail(Failure(Cause.ERROR, f"actor {thread.name} got no thread: {error}"))
                mailbox.finish()
        elif mail.kind is Kind.FAILED and mail.inbox in self._controller_names:
            name = self._controller_names[mail.inbox]
            self._controllers[name] = SupervisionError(mail.failure().report)
        else:
            super().notice(mail)

    def supervise(self, failure: MeshFailure) -> None:
        if self._faults:
            return self._faults.add(failure)
        # No hook runs in a proc. Its death is what tells its owner.
        print(f"A mesh owned by this proc failed: {failure.report()}", file=sys.stderr, flush=True)
        os._exit(1)

    def take_back(self, message: Undeliverable) -> None:
        self.supervise(MeshFailure("root", [], Failure(Cause.UNDELIVERABLE, str(message))))

    def _host(self, mail: Mail) -> None:
        """The thread of one actor."""
        mailbox = mail.new_mailbox()
        try:
            birth = mail.birth()
            creator, procs, is_async, recipe = mail.load()
            rank = Point(mail.rank, birth.view)
            proc_name = self._process.setup.name
            instance = Instance(
                birth.name, birth.type, rank, creator, procs, mailbox.address, mailbox, proc_name
            )
            _context.current.set(Context(instance, rank))
            if not mail.is_local:  # the bootstrap itself may spawn actors, and wait for them
                self._bootstrapped.wait()
            _runner_class(is_async)(instance).live(lambda: self._construct(recipe))
        except BaseException as error:
            mailbox.fail(Failure(Cause.ERROR, f"actor {birth.name} could not run: {error!r}"))
        finally:
            mailbox.finish()
            self.actor_threads.discard(threading.current_thread())

    def _construct(self, recipe: Sealed) -> object:
        if self._bootstrap_error:
            raise self._bootstrap_error
        cls, args, kwargs = recipe.open()
        return cls(*args, **kwargs)


def _runner_class(is_async: bool) -> type[Runner]:
    if not is_async:
        return Runner
    from monarch.actor._async_runner import AsyncRunner

    return AsyncRunner


def get_or_spawn_controller(
    name: str, Class: Callable[_P, _A], /, *args: _P.args, **kwargs: _P.kwargs
) -> Future[_A]:
    """The one actor of this name, which lives in the controller's process.

    The first request, from anywhere, constructs it. Later ones ignore the class and arguments.
    """
    target = Target(_process.current().controller, "get_or_spawn_controller")
    recipe = Sealed.of((Class, args, kwargs))
    ticket = _context.context()._mailbox.call(target, ((name, recipe), {}), False)
    return future_of(ticket, Ticket.outcome, f"Getting the controller {name}")
