"""The root actor of a process starts its other actors, and gets the messages that are for none."""

import contextvars
import threading
from typing import Any

from monarch import _native
from monarch._native import Cause, Failure, Kind, Mail, Point
from monarch._runtime import context, hooks, main_thread, output, preemption, process, root_calls
from monarch._runtime.channel import PORT_SUFFIX
from monarch._runtime.errors import FaultHook, MeshFailure
from monarch._runtime.execution import import_lock
from monarch._runtime.execution.runner import Handler, Runner, Undeliverable
from monarch._runtime.instance import Context, Instance
from monarch._runtime.network.host_replacement import replacer_of
from monarch._runtime.serialization.pickling import PickledValue


class RootRunner(Runner):
    """This runner serves the root actor, whose only requests are those of `root_calls`."""

    def __init__(self, own_process: process.Process) -> None:
        super().__init__(own_process.context.actor_instance)
        self._process = own_process
        # A new actor waits for this before it is constructed: for the proc's bootstrap, or for the
        # constructor of the latest actor that prepares the proc for later ones.
        self._prepared = own_process.startup.finished
        self.actor_threads: set[threading.Thread] = set()

    def start(self) -> None:
        """Makes the process the current one, and begins to read its messages."""
        output.prefix_log_records(context.running_actor)
        process.set_current(self._process)
        threading.Thread(target=self._run_root, name="monarch-root", daemon=True).start()

    def _run_root(self) -> None:
        stop_reason = self.serve()
        self._process.close(stop_reason.report)

    def make_handler(self, method: str, call_context: Context) -> Handler:
        takes_port = method.endswith(PORT_SUFFIX)
        name = method.removesuffix(PORT_SUFFIX)
        if takes_port:
            return Handler(name, root_calls.serve_with_port, call_context, takes_port=True)
        return Handler(name, root_calls.serve, call_context)

    def handle_system_message(self, mail: Mail) -> None:
        if mail.kind is Kind.SPAWN:
            self._start_actor(mail)
        elif mail.kind is Kind.QUESTION:
            answer = hooks.answer_inspection.get()(mail.question())
            self._process.runtime.answer_question(mail.call, answer)
        elif mail.kind is Kind.HOSTS_LOST:
            replacer_of(self._process).replace_in_background(mail.vacancy())
        elif mail.kind is Kind.PREEMPTED:
            number, grace_s = mail.signal_and_grace()
            main_thread.die_unless_handled(number)
            preemption.on_agents_notice(self._process, number, grace_s)
        elif mail.kind is Kind.FAILED and mail.inbox in self._process.failure_handlers:
            self._process.failure_handlers[mail.inbox](mail.failure())
        else:
            super().handle_system_message(mail)

    def supervise(self, failure: MeshFailure, on_restart: FaultHook | None = None) -> None:
        self._process.handle_fault(failure, on_restart)

    def handle_undeliverable(self, message: Undeliverable) -> None:
        self.supervise(MeshFailure("root", [], Failure(Cause.UNDELIVERABLE, str(message), "")))

    def _start_actor(self, mail: Mail) -> None:
        name = mail.spawn_info().name
        prepared = self._prepared
        constructed = threading.Event()
        if name == _native.PREPARER:
            self._prepared = constructed
        arguments = mail, prepared, constructed
        thread = threading.Thread(target=self._run_thread, name=name, args=arguments, daemon=True)
        self.actor_threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:
            self.actor_threads.discard(thread)
            report = f"actor {thread.name} got no thread: {error}"
            mailbox = mail.new_mailbox()
            mailbox.fail(Failure(Cause.ERROR, report, "got no thread"))
            mailbox.finish()

    def _run_thread(self, *arguments: Any) -> None:
        """This is the whole of one actor's thread.

        It counts until the actor has been freed, since torch aborts the process if a daemon thread
        frees a tensor while the interpreter exits.
        """
        try:
            contextvars.Context().run(self._run_actor, *arguments)
        finally:
            self.actor_threads.discard(threading.current_thread())

    def _run_actor(
        self, mail: Mail, prepared: threading.Event, constructed: threading.Event
    ) -> None:
        mailbox = mail.new_mailbox()
        spawn = mail.spawn_info()
        try:
            import_lock.enable_for_this_thread()
            self._process.runtime.name_thread(spawn.name)
            creator, procs, is_async, constructor = mail.load()
            rank = Point(mail.rank, spawn.view)
            proc_name = self._process.setup.name
            instance = Instance(
                spawn.name, spawn.type, rank, creator, procs, mailbox.address, mailbox, proc_name
            )
            context.current.set(Context(instance, rank))
            if not mail.is_local:  # the bootstrap itself may spawn actors, and wait for them
                prepared.wait()
            runner = _runner_class(is_async)(instance)
            runner.run(lambda: self._construct(constructor, constructed))
        except BaseException as error:
            report = f"actor {spawn.name} could not run: {error!r}"
            mailbox.fail(Failure(Cause.ERROR, report, "could not run"))
        finally:
            constructed.set()
            self._process.runtime.name_thread("")
            mailbox.finish()

    def _construct(self, constructor: PickledValue, constructed: threading.Event) -> object:
        if self._process.startup.error:
            raise self._process.startup.error
        cls, args, kwargs = constructor.open()
        # Without kwargs, `args` is a `hooks.WrappedArguments`.
        actor = args.apply(cls) if kwargs is None else cls(*args, **kwargs)
        constructed.set()
        return actor


def _runner_class(is_async: bool) -> type[Runner]:
    if not is_async:
        return Runner
    from monarch._runtime.execution.async_runner import AsyncRunner  # asyncio is slow to import

    return AsyncRunner
