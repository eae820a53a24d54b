"""Runs one actor on its thread: construction, mail, failure and cleanup."""

import inspect
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from monarch._native import Cause, Failure, Kind, Mail, Members, Point
from monarch._runtime import context as _context
from monarch._runtime import failure_reports, ids, preemption
from monarch._runtime.callbacks import completed
from monarch._runtime.channel import Port
from monarch._runtime.context import Context, Instance
from monarch._runtime.controller.faults import Hook
from monarch._runtime.errors import ActorError, MeshFailure, describe, summarize
from monarch.actor._definition import EndpointProperty
from monarch.actor._endpoint import WITH_PORT, WITH_TENSORS

_HANDLERS_MAX = 4096  # past it, the cache starts again
_NOTICE_POLL_S = 0.005


@dataclass(slots=True)
class Handler:
    """How to serve the requests for one method that come through one view."""

    name: str
    function: Callable[..., Any]
    context: Context
    takes_port: bool
    concurrent: bool


class Undeliverable:
    """A message that came back, as `_handle_undeliverable_message` gets it."""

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
    """Runs an actor whose endpoints are sync."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self.mailbox = instance._mailbox
        self.actor: Any = None
        self._failed_for_another = False
        self._handlers: dict[bytes, Handler] = {}
        self.debugged: deque[int] = deque(maxlen=64)  # the turns of calls that met a breakpoint

    def live(self, construct: Callable[[], object]) -> None:
        ending = self.serve() if self.construct(construct) else None
        self.mailbox.stop_owned().wait(None)
        if ending is None:
            return
        self.read_last_notices()
        try:
            if cleanup := self.begin_cleanup(ending):
                completed(cleanup())
        except BaseException as error:
            self.fail_in("__cleanup__", error)

    def construct(self, construct: Callable[[], object]) -> bool:
        try:
            self.actor = construct()
        except BaseException as error:
            self.fail_in("__init__", error)
        preemption.has_cleanups |= hasattr(type(self.actor), "__cleanup__")
        return self.actor is not None

    def serve(self) -> Failure:
        """Returns why the actor ends."""
        take, handlers = self.mailbox.take, self._handlers
        while True:
            mail = take()
            if (key := mail.request_key()) is not None:
                self._run(mail, handlers.get(key) or self.handler_for(mail, key))
            elif mail.kind is Kind.STOP:
                return mail.failure()
            else:
                self.notice(mail)

    def _run(self, mail: Mail, handler: Handler) -> None:
        _context.current.set(handler.context)
        port_given = False
        try:
            function = handler.function
            args, kwargs = mail.load()
            if kwargs is None:
                function, args, kwargs = args.apply, (), {}
                function = partial(function, handler.function)
            if handler.takes_port:
                port_given = True
                completed(function(Port(mail.port()), *args, **kwargs))
            else:
                mail.reply(completed(function(*args, **kwargs)))
        except BaseException as error:
            self.raised(mail, handler, error, port_given)

    def handler_for(self, mail: Mail, key: bytes) -> Handler:
        if handler := self._handlers.get(key):
            return handler
        method, point = mail.method_and_point()
        has_tensors, method = method.startswith(WITH_TENSORS), method.removeprefix(WITH_TENSORS)
        name = method.removesuffix(WITH_PORT)
        context = Context(self.instance, point)
        found = inspect.getattr_static(type(self.actor), name, None)
        if isinstance(found, EndpointProperty):
            function = self.bind(found._method)
            handler = Handler(
                name, function, context, found._explicit_response_port, found._concurrent
            )
        else:
            handler = Handler(name, partial(self._call_plain, name), context, name != method, False)
        if has_tensors:
            handler.function = partial(self._call_with_tensors, handler.function)
        if len(self._handlers) >= _HANDLERS_MAX:
            self._handlers.clear()
        self._handlers[key] = handler
        return handler

    def bind(self, method: Any) -> Any:
        """A decorator may have made it an object that does not bind itself as a function does."""
        binds_itself = hasattr(type(method), "__get__") and not isinstance(method, partial)
        return method.__get__(self.actor) if binds_itself else MethodType(method, self.actor)

    def _call_plain(self, name: str, /, *args: object, **kwargs: object) -> Any:
        return self.complete(getattr(self.actor, name)(*args, **kwargs))

    def _call_with_tensors(self, function: Callable[..., Any], *arguments: Any) -> Any:
        from monarch.tensor_engine._controller import endpoint_calls as old

        return self.complete(vars(old)["serve"](function, *arguments))

    def complete(self, result: Any) -> Any:
        """Lets a hook or a plain method be async, whatever the endpoints are."""
        return completed(result)

    def raised(self, mail: Mail, handler: Handler, error: BaseException, port_given: bool) -> None:
        """Gives the error to the caller. If it cannot go there, the actor fails."""
        if mail.turn in self.debugged:
            from monarch._inspection.proc.debugger import examine

            examine(error)
        if isinstance(error, Exception) and not port_given and not mail.port().discards:
            message = f"Actor call {self.instance.name}.{handler.name} failed."
            try:
                return mail.reply(ActorError(error, message), raised=True)
            except Exception as unsendable:
                error = unsendable
        return self.fail_in(handler.name, error)

    def fail_in(self, method: str, error: BaseException) -> None:
        what = f"failed in {method}:"
        self.instance._fail(f"{what}\n{describe(error)}", f"{what} {summarize(error)}")

    def notice(self, mail: Mail) -> None:
        if mail.kind is Kind.FAILED:
            failure = self._failure_in(mail)
            if not failure._failure.restarting:
                self.supervise(failure)
            elif hook := self.instance._on_restart.get(mail.inbox):
                self.supervise(failure, hook)
        elif mail.kind is Kind.RETURNED:
            self.take_back(Undeliverable(self.instance, *mail.returned()))

    def read_last_notices(self) -> None:
        while (mail := self.mailbox.try_take(False, True)) and mail.kind is not Kind.STOP:
            self.notice(mail)

    def _failure_in(self, mail: Mail) -> MeshFailure:
        birth, why = mail.birth(), mail.failure()
        if birth.type and why.cause in (Cause.DIED, Cause.NEVER_STARTED):
            point = Point(mail.rank, birth.view)
            path = _context.path_below(self.instance, birth.type, birth.name, point)
            why = why.reworded(why.cause, f"actor {path} died: {why.report}")
        return MeshFailure(birth.name, [mail.rank], why)

    def supervise(self, failure: MeshFailure, on_restart: Hook | None = None) -> None:
        try:
            self.judged(failure, self.complete(self.ask_supervisor(failure, on_restart)))
        except BaseException as error:
            self.judged(failure, False, error)

    def ask_supervisor(self, failure: MeshFailure, on_restart: Hook | None) -> Any:
        _context.current.set(Context(self.instance, self.instance.rank))
        hook = on_restart or getattr(self.actor, "__supervise__", None)
        return hook and hook(failure)

    def judged(
        self, failure: MeshFailure, handled: object, error: BaseException | None = None
    ) -> None:
        restarting = failure._failure.restarting
        if self._failed_for_another or handled or (restarting and error is None):
            return
        self._failed_for_another = True
        report = failure_reports.with_consequences(
            failure, failure_reports.gather(self._next_failure)
        )
        report += f"\n  Its owner {self.instance} "
        if error:
            hook = "on_restart" if restarting else "__supervise__"
            report += f"then raised in {hook}:\n{describe(error)}"
        else:
            report += "did not handle that, so it failed too, and its other ranks are stopped."
        self.mailbox.fail(failure._failure.reworded(Cause.ERROR, report))

    def _next_failure(self, timeout: float) -> MeshFailure | None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            mail = self.mailbox.try_take(False, True)
            if mail is None:
                time.sleep(_NOTICE_POLL_S)
            elif mail.kind is Kind.FAILED:
                return self._failure_in(mail)
            elif mail.kind is Kind.STOP:
                break
        return None

    def take_back(self, message: Undeliverable) -> None:
        try:
            self.taken_back(message, completed(self.offer_back(message)))
        except BaseException as error:
            self.fail_in("_handle_undeliverable_message", error)

    def offer_back(self, message: Undeliverable) -> Any:
        hook = getattr(self.actor, "_handle_undeliverable_message", None)
        return hook and hook(message)

    def taken_back(self, message: Undeliverable, handled: object) -> None:
        if not handled:
            self.instance._fail(f"sent an {message}", cause=Cause.UNDELIVERABLE)

    def begin_cleanup(self, ending: Failure) -> Callable[[], Any] | None:
        """Starts the clock for `__cleanup__`, and returns the call to make, if there is one."""
        _context.current.set(Context(self.instance, self.instance.rank))
        self.mailbox.begin_cleanup()
        hook = getattr(self.actor, "__cleanup__", None)
        error = preemption.notice if ending.cause is Cause.STOPPED else Exception(ending.report)
        return partial(hook, error) if hook else None
