"""The root actor of a process: starts its other actors, and hears what no other actor does."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from monarch import _native
from monarch._native import Cause, Failure, Kind, Mail, Members, Point, Target, Ticket
from monarch._runtime import context, main_thread, output, preemption
from monarch._runtime import process as _process
from monarch._runtime.channel import Port
from monarch._runtime.code import workspace
from monarch._runtime.context import Context, Instance
from monarch._runtime.controller.faults import Hook
from monarch._runtime.errors import ActorError, MeshFailure, SupervisionError
from monarch._runtime.execution import import_lock
from monarch._runtime.execution.runner import Runner, Undeliverable
from monarch._runtime.future import Future, future_of
from monarch._runtime.serialization.pickling import Sealed
from monarch.actor._definition import Actor, endpoint
from monarch.actor._proc_mesh import this_proc

if TYPE_CHECKING:
    from monarch.actor._actor_mesh import MeshOfActors

_P = ParamSpec("_P")
_A = TypeVar("_A", bound=Actor)


class Root(Runner):
    def __init__(self, process: _process.Process) -> None:
        super().__init__(process.context.actor_instance)
        self.actor = self
        self._process = process
        self._lock = threading.Lock()
        self._bootstrapped = threading.Event()
        self._prepared = self._bootstrapped
        self._bootstrap_error: ActorError | None = None
        self._awaiting_bootstrap: list[Port[None]] = []
        self._controllers: dict[str, MeshOfActors | SupervisionError] = {}
        self._controller_names: dict[int, str] = {}
        self.actor_threads: set[threading.Thread] = set()

    def start(self) -> None:
        threading.Thread(target=self._live, name="monarch-root", daemon=True).start()

    def _live(self) -> None:
        self._process.stopped(self.serve().report)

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
    def set_log_level(self, level: int) -> None:
        output.set_log_level(level)

    @endpoint(explicit_response_port=True)
    def hold_gil(self, port: Port[None], seconds: float) -> None:
        port.send(None)
        _native.hold_gil(seconds)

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

    @endpoint
    def hear_of_preemption(self, host: str, news: preemption.Preempted) -> None:
        preemption.hear_host(host, news)

    @endpoint(explicit_response_port=True)
    def await_preemption_blocks(self, port: Port[None], host: str) -> None:
        preemption.answer_after_blocks(host, port)

    @endpoint
    def hear_of_breakpoint(self, news: str, wanted_file: str) -> list[str]:
        from monarch._inspection.controller import debug_server

        return debug_server.hear(self._process, news, wanted_file)

    @endpoint
    def ask_about_code(self, key: bytes, method: str, *arguments: Any) -> Any:
        from monarch._runtime.code import record

        return getattr(record.records[key], method)(*arguments)

    @endpoint
    def reload_workspace(self, variables: dict[str, str], changed: set[str]) -> None:
        os.environ.update(variables)
        workspace.reload(changed)

    @endpoint(explicit_response_port=True)
    def sync_host(self, port: Port[list[str]], host: Members, copy: workspace.Copy) -> None:
        from monarch.actor._host_mesh import HostMesh
        from monarch.actor._workspace_sync.sender import send_again

        arguments = port, HostMesh(host), copy
        threading.Thread(None, send_again, "monarch-sync", arguments, daemon=True).start()

    def notice(self, mail: Mail) -> None:
        if mail.kind is Kind.SPAWN:
            name, before, constructed = mail.birth().name, self._prepared, threading.Event()
            if name == _native.PREPARER:
                self._prepared = constructed
            arguments = mail, before, constructed
            thread = threading.Thread(None, self._host, name, arguments, daemon=True)
            self.actor_threads.add(thread)
            try:
                thread.start()
            except RuntimeError as error:
                self.actor_threads.discard(thread)
                mailbox = mail.new_mailbox()
                mailbox.fail(
                    Failure(
                        Cause.ERROR, f"actor {thread.name} got no thread: {error}", "got no thread"
                    )
                )
                mailbox.finish()
        elif mail.kind is Kind.QUESTION:
            from monarch._inspection.proc.answers import answer

            self._process.runtime.answer_question(mail.call, answer(mail.question()))
        elif mail.kind is Kind.HOSTS_LOST:
            self._process.vacancies.fill(mail.vacancy())
        elif mail.kind is Kind.PREEMPTED:
            number, grace_s = mail.signal_and_grace()
            main_thread.end_unless_handled(number)
            preemption.hear_agent(self._process, number, grace_s)
        elif mail.kind is Kind.FAILED and mail.inbox in self._controller_names:
            name = self._controller_names[mail.inbox]
            self._controllers[name] = SupervisionError(mail.failure().report)
        else:
            super().notice(mail)

    def supervise(self, failure: MeshFailure, on_restart: Hook | None = None) -> None:
        self._process.unhandled(failure, on_restart)

    def take_back(self, message: Undeliverable) -> None:
        self.supervise(MeshFailure("root", [], Failure(Cause.UNDELIVERABLE, str(message), "")))

    def _host(self, mail: Mail, before: threading.Event, constructed: threading.Event) -> None:
        """The thread of one actor."""
        mailbox = mail.new_mailbox()
        try:
            import_lock.take_turns()
            birth = mail.birth()
            self._process.runtime.name_thread(birth.name)
            creator, procs, is_async, recipe = mail.load()
            rank = Point(mail.rank, birth.view)
            proc_name = self._process.setup.name
            instance = Instance(
                birth.name, birth.type, rank, creator, procs, mailbox.address, mailbox, proc_name
            )
            context.current.set(Context(instance, rank))
            if not mail.is_local:  # the bootstrap itself may spawn actors, and wait for them
                before.wait()
            _runner_class(is_async)(instance).live(lambda: self._construct(recipe, constructed))
        except BaseException as error:
            mailbox.fail(
                Failure(
                    Cause.ERROR, f"actor {birth.name} could not run: {error!r}", "could not run"
                )
            )
        finally:
            constructed.set()
            self._process.runtime.name_thread("")
            mailbox.finish()
            self.actor_threads.discard(threading.current_thread())

    def _construct(self, recipe: Sealed, constructed: threading.Event) -> object:
        if self._bootstrap_error:
            raise self._bootstrap_error
        cls, args, kwargs = recipe.open()
        actor = args.apply(cls) if kwargs is None else cls(*args, **kwargs)
        constructed.set()
        return actor


def _runner_class(is_async: bool) -> type[Runner]:
    if not is_async:
        return Runner
    from monarch._runtime.execution.async_runner import AsyncRunner

    return AsyncRunner


def get_or_spawn_controller(
    name: str, Class: Callable[_P, _A], *args: _P.args, **kwargs: _P.kwargs
) -> Future[_A]:
    """The one actor of this name, which lives in the controller's process.

    The first request, from anywhere, constructs it. Later ones ignore the class and arguments.
    """
    target = Target(_process.current().controller, "get_or_spawn_controller")
    recipe = Sealed.of((Class, args, kwargs))
    ticket = context.context()._mailbox.call(target, ((name, recipe), {}), False)
    return future_of(ticket, Ticket.outcome, f"Getting the controller {name}")
