"""A runner is the life of one actor on its thread: construction, messages, failure and cleanup."""

import inspect
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from monarch._native import Cause, Failure, Kind, Mail, Members, Point
from monarch._runtime import context, failure_reports, ids, preemption
from monarch._runtime.callbacks import run_to_completion
from monarch._runtime.channel import PORT_SUFFIX, Port
from monarch._runtime.errors import ActorError, FaultHook, MeshFailure, describe, summarize
from monarch._runtime.instance import Context, Instance, actor_path

_HANDLERS_MAX = 4096  # past it, the cache starts again
_ERROR_OBSERVERS_MAX = 64  # past it, the oldest is dropped
_FAILURE_POLL_S = 0.005


@dataclass(repr=False, eq=False)
class EndpointMethod:
    """This is what `@endpoint` leaves in an actor's class, as far as a runner needs to know it."""

    _method: Callable[..., Any]
    _explicit_response_port: bool = False
    _concurrent: bool = False


@dataclass(repr=False, eq=False, slots=True)
class Handler:
    """A handler serves the requests for one method that come through one view of the mesh."""

    name: str
    function: Callable[..., Any]
    context: Context
    takes_port: bool = False
    concurrent: bool = False


class Undeliverable:
    """This describes a message that came back, for `_handle_undeliverable_message`."""

    def __init__(self, sender: Instance, destination: Members, reason: str) -> None:
        self._sender = sender
        self._destination = destination
        self._reason = reason

    def sender(self) -> ids.ActorId:
        return self._sender.actor_id

    def dest(self) -> ids.ActorId:
        return ids.actor_id(self._destination)

    def error_msg(self) -> str:
        return self._reason

    def __str__(self) -> str:
        return f"undeliverable message to {self.dest()}: {self._reason}"


class Runner:
    """This runner serves an actor whose endpoints are sync. It is the base of the other runners.

    A *request* calls an endpoint. Any other message is a *system message*, such as a stop or the
    failure of a mesh that the actor owns.
    """

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.mailbox = instance._mailbox
        self.actor: Any = None
        self._has_escalated = False
        self._handlers: dict[bytes, Handler] = {}
        self._error_observers: deque[tuple[int, Callable[[BaseException], None]]]
        self._error_observers = deque(maxlen=_ERROR_OBSERVERS_MAX)

    def run(self, construct: Callable[[], object]) -> None:
        """Constructs the actor, and returns when it has ended."""
        stop_reason = self.serve() if self.construct(construct) else None
        self.mailbox.stop_owned().wait(None)
        if stop_reason is None:
            return
        self.handle_last_system_messages()
        try:
            if cleanup := self.begin_cleanup(stop_reason):
                run_to_completion(cleanup())
        except BaseException as error:
            self.fail_in("__cleanup__", error)

    def construct(self, construct: Callable[[], object]) -> bool:
        """Returns False if the constructor has raised, which fails the actor."""
        try:
            self.actor = construct()
        except BaseException as error:
            self.fail_in("__init__", error)
        if hasattr(type(self.actor), "__cleanup__"):
            preemption.has_cleanups = True
        return self.actor is not None

    def begin_cleanup(self, stop_reason: Failure) -> Callable[[], Any] | None:
        """Starts the clock for `__cleanup__`, and returns the call to make, if there is one."""
        context.current.set(Context(self.instance, self.instance.rank))
        self.mailbox.begin_cleanup()
        hook = getattr(self.actor, "__cleanup__", None)
        if not hook:
            return None
        if stop_reason.cause is Cause.STOPPED:
            return partial(hook, preemption.notice)
        return partial(hook, Exception(stop_reason.report))

    def fail_in(self, method: str, error: BaseException) -> None:
        what = f"failed in {method}:"
        self.instance._fail(f"{what}\n{describe(error)}", f"{what} {summarize(error)}")

    # Requests.

    def serve(self) -> Failure:
        """Handles messages until the actor is to end, and returns why."""
        take = self.mailbox.take
        handlers = self._handlers
        while True:
            mail = take()
            if (key := mail.request_key()) is not None:
                self._handle_request(mail, handlers.get(key) or self.handler_for(mail, key))
            elif mail.kind is Kind.STOP:
                return mail.failure()
            else:
                self.handle_system_message(mail)

    def _handle_request(self, mail: Mail, handler: Handler) -> None:
        context.current.set(handler.context)
        port_given = False
        try:
            function = handler.function
            args, kwargs = mail.load()
            if kwargs is None:  # `args` is a `hooks.WrappedArguments`
                function = partial(args.apply, function)
                args, kwargs = (), {}
            if handler.takes_port:
                port_given = True
                run_to_completion(function(Port(mail.port()), *args, **kwargs))
            else:
                mail.reply(run_to_completion(function(*args, **kwargs)))
        except BaseException as error:
            self.handle_error(mail, handler, error, port_given)

    def handler_for(self, mail: Mail, key: bytes) -> Handler:
        if handler := self._handlers.get(key):
            return handler
        method, point = mail.method_and_point()
        handler = self.make_handler(method, Context(self.instance, point))
        if len(self._handlers) >= _HANDLERS_MAX:
            self._handlers.clear()
        self._handlers[key] = handler
        return handler

    def make_handler(self, method: str, call_context: Context) -> Handler:
        name = method.removesuffix(PORT_SUFFIX)
        found = inspect.getattr_static(type(self.actor), name, None)
        if not isinstance(found, EndpointMethod):  # the caller has used `as_endpoint`
            function = partial(self._call_undecorated, name)
            return Handler(name, function, call_context, takes_port=name != method)
        bound = self.bind(found._method)
        return Handler(name, bound, call_context, found._explicit_response_port, found._concurrent)

    def bind(self, method: Any) -> Any:
        """Binds a method to the actor, even if a decorator has made it some other callable."""
        binds_itself = hasattr(type(method), "__get__") and not isinstance(method, partial)
        return method.__get__(self.actor) if binds_itself else MethodType(method, self.actor)

    def _call_undecorated(self, name: str, /, *args: object, **kwargs: object) -> Any:
        return self.complete(getattr(self.actor, name)(*args, **kwargs))

    def complete(self, result: Any) -> Any:
        """Finishes a hook or an undecorated method, which may be async in any kind of actor."""
        return run_to_completion(result)

    def observe_error(self, mail: Mail, observer: Callable[[BaseException], None]) -> None:
        """Has `observer` called, before the caller is answered, if this running request raises."""
        self._error_observers.append((mail.handler_id, observer))

    def handle_error(
        self, mail: Mail, handler: Handler, error: BaseException, port_given: bool
    ) -> None:
        """Gives an endpoint's error to its caller. If it cannot go there, the actor fails."""
        if observer := dict(self._error_observers).get(mail.handler_id):
            observer(error)
        if isinstance(error, Exception) and not port_given and not mail.port().discards:
            message = f"Actor call {self.instance.name}.{handler.name} failed."
            try:
                mail.reply(ActorError(error, message), raised=True)
                return
            except Exception as unsendable:
                error = unsendable
        self.fail_in(handler.name, error)

    # System messages.

    def handle_system_message(self, mail: Mail) -> None:
        if mail.kind is Kind.FAILED:
            failure = self._read_failure(mail)
            if not failure._failure.restarting:
                self.supervise(failure)
            elif on_restart := self.instance._on_restart.get(mail.inbox):
                self.supervise(failure, on_restart)
        elif mail.kind is Kind.RETURNED:
            self.handle_undeliverable(Undeliverable(self.instance, *mail.returned()))

    def handle_last_system_messages(self) -> None:
        while (mail := self.mailbox.try_take(False, True)) and mail.kind is not Kind.STOP:
            self.handle_system_message(mail)

    def _read_failure(self, mail: Mail) -> MeshFailure:
        spawn = mail.spawn_info()
        failure = mail.failure()
        if spawn.type and failure.cause in (Cause.DIED, Cause.NEVER_STARTED):
            path = actor_path(self.instance, spawn.type, spawn.name, Point(mail.rank, spawn.view))
            failure = failure.reworded(failure.cause, f"actor {path} died: {failure.report}")
        return MeshFailure(spawn.name, [mail.rank], failure)

    def supervise(self, failure: MeshFailure, on_restart: FaultHook | None = None) -> None:
        try:
            handled = self.complete(self.call_supervision_hook(failure, on_restart))
            self.escalate_unless_handled(failure, handled)
        except BaseException as error:
            self.escalate_unless_handled(failure, False, error)

    def call_supervision_hook(self, failure: MeshFailure, on_restart: FaultHook | None) -> Any:
        context.current.set(Context(self.instance, self.instance.rank))
        hook = on_restart or getattr(self.actor, "__supervise__", None)
        return hook(failure) if hook else None

    def escalate_unless_handled(
        self, failure: MeshFailure, handled: object, hook_error: BaseException | None = None
    ) -> None:
        """Fails this actor for the failure of a mesh that it owns, which tells its own owner."""
        restarting = failure._failure.restarting
        if self._has_escalated or handled or (restarting and hook_error is None):
            return
        self._has_escalated = True
        later_failures = failure_reports.gather(self._next_failure)
        report = failure_reports.with_consequences(failure, later_failures)
        report += f"\n  Its owner {self.instance} "
        if hook_error:
            hook = "on_restart" if restarting else "__supervise__"
            report += f"then raised in {hook}:\n{describe(hook_error)}"
        else:
            report += "did not handle that, so it failed too, and its other ranks are stopped."
        self.mailbox.fail(failure._failure.reworded(Cause.ERROR, report))

    def _next_failure(self, timeout_s: float) -> MeshFailure | None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            mail = self.mailbox.try_take(False, True)
            if mail is None:
                time.sleep(_FAILURE_POLL_S)
            elif mail.kind is Kind.FAILED:
                return self._read_failure(mail)
            elif mail.kind is Kind.STOP:
                break
        return None

    def handle_undeliverable(self, message: Undeliverable) -> None:
        try:
            handled = run_to_completion(self.call_undeliverable_hook(message))
            self.fail_unless_handled(message, handled)
        except BaseException as error:
            self.fail_in("_handle_undeliverable_message", error)

    def call_undeliverable_hook(self, message: Undeliverable) -> Any:
        hook = getattr(self.actor, "_handle_undeliverable_message", None)
        return hook(message) if hook else None

    def fail_unless_handled(self, message: Undeliverable, handled: object) -> None:
        if not handled:
            self.instance._fail(f"sent an {message}", cause=Cause.UNDELIVERABLE)
