"""This module runs an actor with async endpoints, on an event loop that also reads its mailbox."""

import asyncio
import contextvars
import inspect
import selectors
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from monarch._native import Failure, Kind, Mail
from monarch._runtime import context, hooks, preemption, wakeups
from monarch._runtime.callbacks import NOT_STARTED, await_completion
from monarch._runtime.channel import Port
from monarch._runtime.errors import FaultHook, MeshFailure
from monarch._runtime.execution.runner import Handler, Runner, Undeliverable
from monarch._runtime.future import future_of, reads_as
from monarch._runtime.instance import Instance
from monarch._settings import store

#: With this many concurrent calls running, further messages wait in the mailbox.
CONCURRENT_CALLS_MAX = 65536
# An async cleanup is cancelled at this fraction of `cleanup_timeout`, so that it can still unwind.
_CLEANUP_FRACTION = 0.95


class _MailboxSelector(selectors.DefaultSelector):
    """This selector looks for messages when the loop looks for I/O, and polls before sleeping."""

    def __init__(self, runner: "AsyncRunner") -> None:
        super().__init__()
        self._runner = runner

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        events = super().select(0)
        is_idle = not events and timeout != 0
        if self._runner.dispatch_one(poll=is_idle) or not is_idle:
            return events
        self._runner.watch_mailbox()
        if self._runner.dispatch_one(poll=False):  # it came before the watch began
            return []
        return super().select(timeout)


class AsyncRunner(Runner):
    """This runner makes each request a task. Only concurrent endpoints let the next one start."""

    def __init__(self, instance: Instance) -> None:
        super().__init__(instance)
        self._loop = asyncio.SelectorEventLoop(_MailboxSelector(self))
        # Messages are read only while this exists and is pending.
        self._stop_reason: asyncio.Future[Failure] | None = None
        self._variables = contextvars.copy_context()
        self._serial_call: tuple[asyncio.Task[None], Mail] | None = None
        self._concurrent_calls: dict[asyncio.Task[None], Mail] = {}
        self._hook_tasks: set[asyncio.Task[None]] = set()
        # This runner has cancelled them itself, so their CancelledError is no failure.
        self._cancelled: set[asyncio.Task[Any]] = set()

    def run(self, construct: Callable[[], object]) -> None:
        asyncio.set_event_loop(self._loop)
        main_task = self._loop.create_task(self._main(construct))
        while not main_task.done():
            try:
                self._loop.run_until_complete(main_task)
            except (SystemExit, KeyboardInterrupt) as error:
                self.fail_in("a task", error)
        self._loop.close()

    async def _main(self, construct: Callable[[], object]) -> None:
        stop_reason = None
        if self.construct(construct):
            self._variables = contextvars.copy_context()
            self._stop_reason = self._loop.create_future()
            await _wait_despite_cancellation([self._stop_reason])
            stop_reason = self._stop_reason.result()
        if self._serial_call is not None:
            task, _ = self._serial_call
            await self._cancel([task])
        # With this, one of our own actors ends the calls for which its meshes' stop would wait.
        if before_stopping := getattr(type(self.actor), "_monarch_before_stopping", None):
            before_stopping(self.actor)
        await future_of(self.mailbox.stop_owned(), reads_as(None), "Stopping")
        self.handle_last_system_messages()
        await _wait_despite_cancellation(list(self._hook_tasks))
        await self._cancel(list(self._concurrent_calls))
        if stop_reason is not None:
            await self._clean_up(stop_reason)
        await self._cancel(list(asyncio.all_tasks() - {asyncio.current_task()}))
        await self._loop.shutdown_asyncgens()

    async def _clean_up(self, stop_reason: Failure) -> None:
        try:
            cleanup = self.begin_cleanup(stop_reason)
            result = cleanup() if cleanup else None
            if isinstance(result, NOT_STARTED):
                timeout_s = store.effective()["cleanup_timeout"] * _CLEANUP_FRACTION
                if preemption.notice:  # then the host's agent keeps the time
                    timeout_s = None
                await asyncio.wait_for(await_completion(result), timeout_s)
        except BaseException as error:
            self.fail_in("__cleanup__", error)

    async def _cancel(self, tasks: list[asyncio.Task[Any]]) -> None:
        self._cancelled.update(tasks)
        for task in tasks:
            task.cancel()
        await _wait_despite_cancellation(tasks)

    def dispatch_one(self, poll: bool) -> bool:
        """Starts on the next message that may start. Returns False if there is none."""
        if self._stop_reason is None or self._stop_reason.done():
            return False
        if self._serial_call is not None and self._serial_call[0].done():
            self._cancelled.discard(self._serial_call[0])
            self._serial_call = None
        busy = self._serial_call is not None or len(self._concurrent_calls) >= CONCURRENT_CALLS_MAX
        mail = self.mailbox.try_take(poll and not busy, busy)
        if mail is None:
            return False
        if (key := mail.request_key()) is not None:
            handler = self.handler_for(mail, key)
            task = self._start_task(self.handle_async_request(mail, handler))
            if handler.concurrent:
                mail.detach()
                self._concurrent_calls[task] = mail
                task.add_done_callback(self._end_concurrent_call)
            else:
                self._serial_call = task, mail
        elif mail.kind is Kind.STOP:
            self._stop_reason.set_result(mail.failure())
        elif mail.kind is Kind.CANCEL:
            self._cancel_call(mail.call)
        else:
            self._loop.call_soon(self.handle_system_message, mail, context=self._variables.copy())
        return True

    def watch_mailbox(self) -> None:
        """Has the next message wake the loop."""
        if self._stop_reason is not None and not self._stop_reason.done():
            self.mailbox.watch(wakeups.on_loop(self._loop).watcher)

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._variables.run(self._loop.create_task, coroutine)

    def _end_concurrent_call(self, task: asyncio.Task[None]) -> None:
        self._concurrent_calls.pop(task).finish()
        self._cancelled.discard(task)

    def _cancel_call(self, call: int) -> None:
        running = list(self._concurrent_calls.items())
        if self._serial_call is not None:
            running.append(self._serial_call)
        for task, mail in running:
            if mail.call == call:
                self._cancelled.add(task)
                task.cancel()

    async def handle_async_request(self, mail: Mail, handler: Handler) -> None:
        context.current.set(handler.context)
        port_given = False
        try:
            function = handler.function
            args, kwargs = mail.load()
            if kwargs is None:
                function = partial(_apply_wrapped, args, function)
                args, kwargs = (), {}
            if handler.takes_port:
                port_given = True
                args = Port(mail.port()), *args
            result = await function(*args, **kwargs)
            if isinstance(result, NOT_STARTED):
                result = await await_completion(result)
            if not port_given:
                mail.reply(result)
        except BaseException as error:
            was_cancelled_by_us = asyncio.current_task(self._loop) in self._cancelled
            if not (was_cancelled_by_us and isinstance(error, asyncio.CancelledError)):
                self.handle_error(mail, handler, error, port_given)

    def bind(self, method: Any) -> Any:
        bound = super().bind(method)
        if inspect.iscoroutinefunction(bound):
            return bound

        async def call_decorated(*args: Any, **kwargs: Any) -> Any:
            result = bound(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return call_decorated

    async def complete(self, result: Any) -> Any:
        return await await_completion(result)

    def supervise(self, failure: MeshFailure, on_restart: FaultHook | None = None) -> None:
        async def run_hook() -> None:
            try:
                handled = await self.complete(self.call_supervision_hook(failure, on_restart))
                self.escalate_unless_handled(failure, handled)
            except BaseException as error:
                self.escalate_unless_handled(failure, False, error)

        self._start_hook(run_hook())

    def handle_undeliverable(self, message: Undeliverable) -> None:
        async def run_hook() -> None:
            try:
                handled = await await_completion(self.call_undeliverable_hook(message))
                self.fail_unless_handled(message, handled)
            except BaseException as error:
                self.fail_in("_handle_undeliverable_message", error)

        self._start_hook(run_hook())

    def _start_hook(self, hook: Coroutine[Any, Any, None]) -> None:
        task = self._start_task(hook)
        self._hook_tasks.add(task)
        task.add_done_callback(self._hook_tasks.discard)


async def _apply_wrapped(
    arguments: hooks.WrappedArguments, function: Callable[..., Any], *port: Port[Any]
) -> Any:
    await arguments.wait_until_ready()
    return await await_completion(arguments.apply(function, *port))


async def _wait_despite_cancellation(futures: list[Any]) -> None:
    """Waits for all of them, even in an actor that cancels every task on its loop."""
    while pending := [future for future in futures if not future.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError:
            continue
