"""Runs an actor whose endpoints are async, on an event loop that also watches its mailbox."""

import asyncio
import contextvars
import inspect
import selectors
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from monarch._native import Failure, Kind, Mail
from monarch._runtime import context, hooks, preemption, wakeups
from monarch._runtime.callbacks import NOT_STARTED, awaited
from monarch._runtime.channel import Port
from monarch._runtime.context import Instance
from monarch._runtime.controller.faults import Hook
from monarch._runtime.errors import MeshFailure
from monarch._runtime.execution.runner import Handler, Runner, Undeliverable
from monarch._runtime.future import future_of, reads_as
from monarch._settings import store

#: With this many concurrent calls running, further messages wait in the mailbox.
CONCURRENT_CALLS_MAX = 65536
# An async cleanup is cancelled just before the runtime gives up on it, so that it can unwind.
_EARLY = 0.95


class _Selector(selectors.DefaultSelector):
    """Looks for mail where the loop looks for I/O, and polls briefly before it sleeps."""

    def __init__(self, runner: "AsyncRunner") -> None:
        super().__init__()
        self._runner = runner

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        events = super().select(0)
        idle = not events and timeout != 0
        if self._runner.read_one(poll=idle) or not idle:
            return events
        self._runner.watch()
        return [] if self._runner.read_one(poll=False) else super().select(timeout)


class AsyncRunner(Runner):
    def __init__(self, instance: Instance) -> None:
        super().__init__(instance)
        self._loop = asyncio.SelectorEventLoop(_Selector(self))
        self._ending: asyncio.Future[Failure] | None = None  # pending while it reads mail
        self._variables = contextvars.copy_context()
        self._plain: tuple[asyncio.Task[None], Mail] | None = None
        self._concurrent: dict[asyncio.Task[None], Mail] = {}
        self._supervising: set[asyncio.Task[None]] = set()
        self._cancelled: set[asyncio.Task[Any]] = set()  # by us, so it is no failure

    def live(self, construct: Callable[[], object]) -> None:
        asyncio.set_event_loop(self._loop)
        life = self._loop.create_task(self._live(construct))
        while not life.done():
            try:
                self._loop.run_until_complete(life)
            except (SystemExit, KeyboardInterrupt) as error:
                self.fail_in("a task", error)
        self._loop.close()

    async def _live(self, construct: Callable[[], object]) -> None:
        ending = None
        if self.construct(construct):
            self._variables = contextvars.copy_context()
            self._ending = self._loop.create_future()
            await _outlast([self._ending])
            ending = self._ending.result()
        if self._plain is not None:
            await self._cancel([self._plain[0]])
        await future_of(self.mailbox.stop_owned(), reads_as(None), "Stopping")
        self.read_last_notices()
        await _outlast(list(self._supervising))
        await self._cancel(list(self._concurrent))
        if ending is not None:
            await self._clean_up(ending)
        await self._cancel(list(asyncio.all_tasks() - {asyncio.current_task()}))
        await self._loop.shutdown_asyncgens()

    async def _clean_up(self, ending: Failure) -> None:
        try:
            cleanup = self.begin_cleanup(ending)
            if cleanup and isinstance(result := cleanup(), NOT_STARTED):
                timeout = store.effective()["cleanup_timeout"] * _EARLY
                # After a pre-emption notice, the host's agent keeps the time.
                await asyncio.wait_for(awaited(result), None if preemption.notice else timeout)
        except BaseException as error:
            self.fail_in("__cleanup__", error)

    async def _cancel(self, tasks: list[asyncio.Task[Any]]) -> None:
        self._cancelled.update(tasks)
        for task in tasks:
            task.cancel()
        await _outlast(tasks)

    def read_one(self, poll: bool) -> bool:
        """Starts on the next mail that may start now. False if there is none."""
        if self._ending is None or self._ending.done():
            return False
        if self._plain is not None and self._plain[0].done():
            self._cancelled.discard(self._plain[0])
            self._plain = None
        busy = self._plain is not None or len(self._concurrent) >= CONCURRENT_CALLS_MAX
        mail = self.mailbox.try_take(poll and not busy, busy)
        if mail is None:
            return False
        if (key := mail.request_key()) is not None:
            handler = self.handler_for(mail, key)
            task = self._start(self._run_async(mail, handler))
            if handler.concurrent:
                mail.detach()
                self._concurrent[task] = mail
                task.add_done_callback(self._forget)
            else:
                self._plain = task, mail
        elif mail.kind is Kind.STOP:
            self._ending.set_result(mail.failure())
        elif mail.kind is Kind.CANCEL:
            self._cancel_call(mail.call)
        else:
            self._loop.call_soon(self.notice, mail, context=self._variables.copy())
        return True

    def watch(self) -> None:
        if self._ending is not None and not self._ending.done():
            self.mailbox.watch(wakeups.on_loop(self._loop).watcher)

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._variables.run(self._loop.create_task, coroutine)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._concurrent.pop(task).finish()
        self._cancelled.discard(task)

    def _cancel_call(self, call: int) -> None:
        for task, mail in [*self._concurrent.items(), *filter(None, [self._plain])]:
            if mail.call == call:
                self._cancelled.add(task)
                task.cancel()

    async def _run_async(self, mail: Mail, handler: Handler) -> None:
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
                result = await awaited(result)
            if not port_given:
                mail.reply(result)
        except BaseException as error:
            ours = asyncio.current_task(self._loop) in self._cancelled
            if not (ours and isinstance(error, asyncio.CancelledError)):
                self.raised(mail, handler, error, port_given)

    def bind(self, method: Any) -> Any:
        bound = super().bind(method)
        if inspect.iscoroutinefunction(bound):
            return bound

        async def call_decorated(*args: Any, **kwargs: Any) -> Any:
            result = bound(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return call_decorated

    async def _call_with_tensors(self, function: Callable[..., Any], *arguments: Any) -> Any:
        from monarch.tensor_engine._controller import endpoint_calls as old

        await vars(old)["await_offer"](arguments[-1])
        return await super()._call_with_tensors(function, *arguments)

    async def complete(self, result: Any) -> Any:
        return await awaited(result)

    def supervise(self, failure: MeshFailure, on_restart: Hook | None = None) -> None:
        async def judge() -> None:
            try:
                self.judged(failure, await self.complete(self.ask_supervisor(failure, on_restart)))
            except BaseException as error:
                self.judged(failure, False, error)

        self._start_hook(judge())

    def take_back(self, message: Undeliverable) -> None:
        async def offer() -> None:
            try:
                self.taken_back(message, await awaited(self.offer_back(message)))
            except BaseException as error:
                self.fail_in("_handle_undeliverable_message", error)

        self._start_hook(offer())

    def _start_hook(self, hook: Coroutine[Any, Any, None]) -> None:
        task = self._start(hook)
        self._supervising.add(task)
        task.add_done_callback(self._supervising.discard)


async def _apply_wrapped(
    arguments: hooks.WrappedArguments, function: Callable[..., Any], *port: Port[Any]
) -> Any:
    await arguments.wait_until_ready()
    return await awaited(arguments.apply(function, *port))


async def _outlast(awaited: list[Any]) -> None:
    """Waits for all, even in an actor that cancels every task on its loop."""
    while pending := [one for one in awaited if not one.done()]:
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError:
            continue
