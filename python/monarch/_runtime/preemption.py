"""This module tells a program that a scheduler will end it, and keeps the job alive as it saves.

A worker's signal reaches its procs as a *notice* from their agent, and they tell the controller.
The controller's own signal goes to every agent. A host lets its procs go when their
`delay_preemption` blocks and the controller's have ended.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from monarch._native import Ticket
from monarch._runtime import process
from monarch._runtime.channel import Channel, Port
from monarch._runtime.future import Future
from monarch._runtime.network.host_replacement import replacer_of
from monarch._runtime.process import Process
from monarch._runtime.root_calls import call_root, call_root_with_port
from monarch._settings import store

#: It is set in a controller that runs inside a scheduler's job, and so can be pre-empted itself.
BATCH_VARIABLE = "MONARCH_BATCH_JOB"
SIGNALS = signal.SIGTERM, signal.SIGUSR1
# A proc goes on to its cleanup if the controller has not answered by then.
_CONTROLLER_TIMEOUT_S = 2
# Slurm signals every process. If a proc's agent sends no notice this soon after a signal, the
# signal was meant for that proc alone.
_NOTICE_LAG_S = 5


class Preempted(Exception):
    """This is a scheduler's notice. Whatever is still at work after `seconds_left` is killed."""

    def __init__(self, number: int, host: str, grace_s: float, ends_controller: bool) -> None:
        self.signal = signal.Signals(number)
        self.host = host
        self._ends_controller = ends_controller
        self._deadline = time.monotonic() + grace_s
        super().__init__(f"{host} got {self.signal.name}")

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preempted, (int(self.signal), self.host, self.seconds_left, self._ends_controller)


@dataclass(repr=False, eq=False)
class _Delay:
    """A delay is one `with delay_preemption()` block that has been entered and has not ended."""

    #: It completes the block's future, and is None once it has.
    port: Port[Preempted] | None
    waiting_hosts: set[str] = field(default_factory=set)

    def notify(self, new_notice: Preempted) -> None:
        if self.port:
            self.port.send(new_notice)
        self.port = None


_changed = threading.Condition()
_delays: set[_Delay] = set()
_preempted_hosts: set[str] = set()
# In the controller, these are the procs that wait for its delays to end, each with its host.
_waiting_procs: list[tuple[str, Port[None]]] = []
#: This is the notice that this process itself has been given, if any.
notice: Preempted | None = None
#: Whether any actor of this process has had a `__cleanup__`.
has_cleanups = False
_procs_ready: Ticket | None = None
_may_exit = False


@contextlib.contextmanager
def delay_preemption() -> Iterator[Future[Preempted]]:
    """Gives a future that completes on a notice. The job then stays whole until the block ends.

    A proc hears of its own host, and the controller of itself and of every host. A controller that
    was signalled itself exits afterwards.
    """
    is_controller = process.current().is_controller
    port, receiver = Channel[Preempted].open(once=True)
    port.return_undeliverable = False
    delay = _Delay(port)
    if is_controller:
        catch_signals()
    with _changed:
        _delays.add(delay)
        if notice:
            delay.notify(notice)
    try:
        yield receiver.recv()
    finally:
        with _changed:
            _delays.remove(delay)
            is_last = not _delays
            _release_waiting_procs()
            _changed.notify_all()
    if notice and notice._ends_controller and is_last and _is_main_thread():
        _exit_controller()


def catch_signals() -> None:
    """Handles those of `SIGNALS` that the program has left alone, if this is the main thread."""
    for number in SIGNALS:
        if _is_main_thread() and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _on_signal)


def is_our_handler(handler: object) -> bool:
    """Tells whether a result of `signal.getsignal` comes from `catch_signals`."""
    return handler is _on_signal


def _on_signal(number: int, frame: object) -> None:
    own_process = process.own()
    if own_process is None:
        _die_of(number)
    elif own_process.is_controller:
        _on_signal_in_controller(own_process, number)
    else:
        _on_signal_in_proc(number)


def _set_notice(new_notice: Preempted) -> None:
    global notice
    with _changed:
        notice = new_notice
        for delay in _delays:
            delay.notify(new_notice)
        _changed.notify_all()


def _wait_for_delays(new_notice: Preempted) -> None:
    with _changed:
        _changed.wait_for(lambda: not _delays, new_notice.seconds_left)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="monarch-preemption", daemon=True).start()


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


# These run in a proc.


def _on_signal_in_proc(number: int) -> None:
    if not notice:
        _in_background(_die_unless_notice_comes, number)
    if _may_exit:
        _die_of(number)


def _die_unless_notice_comes(number: int) -> None:
    global _may_exit
    with _changed:
        _may_exit = not _changed.wait_for(lambda: notice, _NOTICE_LAG_S)
    if _may_exit:
        _signal_main_thread(number)


def on_agents_notice(proc: Process, number: int, grace_s: float) -> None:
    new_notice = Preempted(number, os.uname().nodename, grace_s, ends_controller=False)
    _set_notice(new_notice)
    _in_background(_prepare_proc_to_end, proc, new_notice)


def _prepare_proc_to_end(proc: Process, new_notice: Preempted) -> None:
    """Tells the agent that this proc is ready once its delays and the controller's have ended."""
    handler = signal.getsignal(new_notice.signal)
    has_users_handler = callable(handler) and not is_our_handler(handler)
    if has_users_handler:
        _signal_main_thread(new_notice.signal)

    mailbox = proc.context._mailbox
    host = f"{new_notice.host} {os.getppid()}"  # the agent's pid tells apart a machine's hosts
    reported = call_root(mailbox, proc.controller, _report_preemption, host, new_notice)
    if reported.wait(min(_CONTROLLER_TIMEOUT_S, new_notice.seconds_left / 4)):
        released = call_root_with_port(mailbox, proc.controller, _await_preemption_delays, host)
        released.wait(new_notice.seconds_left)
    _wait_for_delays(new_notice)
    if new_notice.seconds_left:
        proc.runtime.ready_to_leave(has_cleanups or has_users_handler)


# These run in the controller.


def _report_preemption(host: str, new_notice: Preempted) -> None:
    """Each proc of the host calls this. The host waits only for the delays that the first finds."""
    with _changed:
        if host not in _preempted_hosts:
            _preempted_hosts.add(host)
            for delay in _delays:
                delay.waiting_hosts.add(host)
                delay.notify(new_notice)


def _await_preemption_delays(port: Port[None], host: str) -> None:
    """Answers when the delays that this host waits for have ended."""
    port.return_undeliverable = False
    with _changed:
        _waiting_procs.append((host, port))
        _release_waiting_procs()


def _release_waiting_procs() -> None:
    delayed_hosts = {host for delay in _delays for host in delay.waiting_hosts}
    for host, port in _waiting_procs:
        if host not in delayed_hosts:
            port.send(None)
    _waiting_procs[:] = [(host, port) for host, port in _waiting_procs if host in delayed_hosts]


def _on_signal_in_controller(controller: Process, number: int) -> None:
    global notice
    if _may_exit:
        _exit_controller()
    elif not notice:
        if not (_delays or os.environ.get(BATCH_VARIABLE)):
            _die_of(number)
        grace_s = store.effective()["preemption_grace"]
        notice = Preempted(number, os.uname().nodename, grace_s, ends_controller=True)
        _in_background(_prepare_controller_to_end, controller, notice)


def _prepare_controller_to_end(controller: Process, new_notice: Preempted) -> None:
    global _procs_ready, _may_exit
    replacer_of(controller).is_enabled = False
    _procs_ready = controller.runtime.preempt(new_notice.signal)
    _set_notice(new_notice)
    _wait_for_delays(new_notice)
    _procs_ready.wait(new_notice.seconds_left)
    _may_exit = True
    if not process.exiting.is_set():  # an exiting interpreter takes the handler away
        _signal_main_thread(new_notice.signal)


def _exit_controller() -> None:
    if notice and not process.exiting.is_set():
        process.exiting.set()  # a second interruption would cut the program's own unwinding short
        raise SystemExit(128 + notice.signal)


def wait_for_procs() -> None:
    """Lets the procs of a pre-empted controller finish saving, before it stops them."""
    if notice and _procs_ready:
        _procs_ready.wait(notice.seconds_left)
