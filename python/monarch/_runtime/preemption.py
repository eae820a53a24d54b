"""Tells a program that it is about to be ended, and keeps the job alive while it saves.

A worker's signal reaches its procs as a notice from their agent, and they tell the controller. The
controller's own signal goes to every agent. A host lets its procs go when their `delay_preemption`
blocks and the controller's have ended.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from monarch._native import Target
from monarch._runtime import process as _process
from monarch._runtime.channel import Channel, Port
from monarch._runtime.controller import faults
from monarch._runtime.future import Future
from monarch._settings import store

if TYPE_CHECKING:
    from monarch._native import Ticket

BATCH_VARIABLE = "MONARCH_BATCH_JOB"
SIGNALS = signal.SIGTERM, signal.SIGUSR1
# A proc goes on to its cleanup if the controller has not answered by then.
_CONTROLLER_TIMEOUT_S = 2
# Slurm signals every process. A proc that hears nothing from its agent by then was meant alone.
_NOTICE_LAG_S = 5


class Preempted(Exception):
    """A scheduler's notice. Whatever is still at work after `seconds_left` is killed."""

    def __init__(self, number: int, host: str, grace_s: float, ends_controller: bool) -> None:
        self.signal, self.host = signal.Signals(number), host
        self._ends_controller = ends_controller
        self._deadline = time.monotonic() + grace_s
        super().__init__(f"{host} got {self.signal.name}")

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preempted, (int(self.signal), self.host, self.seconds_left, self._ends_controller)


@dataclass(eq=False)
class _Block:
    port: Port[Preempted] | None  # until it is told
    awaited_by: set[str] = field(default_factory=set)  # hosts


_changed = threading.Condition()
_blocks: set[_Block] = set()
_hosts_heard: set[str] = set()
_askers: list[tuple[str, Port[None]]] = []
#: For this process itself.
notice: Preempted | None = None
#: Whether any actor here has had a `__cleanup__`.
has_cleanups = False
_procs_ready: "Ticket | None" = None
_may_exit = False


@contextlib.contextmanager
def delay_preemption() -> Iterator[Future[Preempted]]:
    """Gives a future that completes on a notice. The job then stays whole until the block ends.

    A proc hears of its own host, and the controller of itself and of every host. A controller that
    was signalled itself exits afterwards.
    """
    process = _process.current()
    port, receiver = Channel[Preempted].open(once=True)
    port.return_undeliverable = False
    block = _Block(port)
    if isinstance(process, _process.Controller):
        catch_signals()
    with _changed:
        _blocks.add(block)
        if notice:
            _tell(block, notice)
    try:
        yield receiver.recv()
    finally:
        with _changed:
            _blocks.remove(block)
            is_last = not _blocks
            _answer_askers()
            _changed.notify_all()
    if notice and notice._ends_controller and is_last and _is_main_thread():
        _exit_controller()


def _tell(block: _Block, news: Preempted) -> None:
    if block.port:
        block.port.send(news)
    block.port = None


def _announce(news: Preempted) -> None:
    global notice
    with _changed:
        notice = news
        for block in _blocks:
            _tell(block, news)
        _changed.notify_all()


def _await_blocks(news: Preempted) -> None:
    with _changed:
        _changed.wait_for(lambda: not _blocks, news.seconds_left)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="monarch-preemption", daemon=True).start()


def signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _die_by(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def catch_signals() -> None:
    """Only those that the program has left alone, and only from the main thread."""
    for number in SIGNALS:
        if _is_main_thread() and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _on_signal)


def _on_signal(number: int, frame: object) -> None:
    global notice
    process = _process.own()
    if process is None:
        _die_by(number)
    elif not isinstance(process, _process.Controller):
        if not notice:
            _in_background(_await_notice, number)
        if _may_exit:
            _die_by(number)
    elif _may_exit:
        _exit_controller()
    elif not notice:
        if not (_blocks or os.environ.get(BATCH_VARIABLE)):
            _die_by(number)
        notice = Preempted(number, os.uname().nodename, store.effective()["preemption_grace"], True)
        _in_background(_wind_up_controller, process, notice)


def _await_notice(number: int) -> None:
    global _may_exit
    with _changed:
        _may_exit = not _changed.wait_for(lambda: notice, _NOTICE_LAG_S)
    if _may_exit:
        signal_main_thread(number)


# In a proc.


def hear_agent(process: _process.Process, number: int, grace_s: float) -> None:
    news = Preempted(number, os.uname().nodename, grace_s, False)
    _announce(news)
    _in_background(_wind_up_proc, process, news)


def _wind_up_proc(process: _process.Process, news: Preempted) -> None:
    handler = signal.getsignal(news.signal)
    if has_handler := callable(handler) and handler is not _on_signal:
        signal_main_thread(news.signal)
    mailbox = process.context._mailbox

    def ask(method: str, *arguments: object) -> "Ticket":
        return mailbox.call(Target(process.controller, method), (arguments, {}), False)

    host = f"{news.host} {os.getppid()}"  # its agent
    if ask("hear_of_preemption", host, news).wait(
        min(_CONTROLLER_TIMEOUT_S, news.seconds_left / 4)
    ):
        ask("await_preemption_blocks", host).wait(news.seconds_left)
    _await_blocks(news)
    if news.seconds_left:
        process.runtime.ready_to_leave(has_cleanups or has_handler)


# In the controller.


def hear_host(host: str, news: Preempted) -> None:
    """Each of a host's procs tells of it, and only the blocks that the first finds are told."""
    with _changed:
        if host not in _hosts_heard:
            _hosts_heard.add(host)
            for block in _blocks:
                block.awaited_by.add(host)
                _tell(block, news)


def answer_after_blocks(host: str, port: Port[None]) -> None:
    port.return_undeliverable = False
    with _changed:
        _askers.append((host, port))
        _answer_askers()


def _answer_askers() -> None:
    awaited = {host for block in _blocks for host in block.awaited_by}
    for host, port in _askers:
        if host not in awaited:
            port.send(None)
    _askers[:] = [asker for asker in _askers if asker[0] in awaited]


def _wind_up_controller(process: _process.Controller, news: Preempted) -> None:
    global _procs_ready, _may_exit
    process.vacancies.are_filled = False
    _procs_ready = process.runtime.preempt(news.signal)
    _announce(news)
    _await_blocks(news)
    _procs_ready.wait(news.seconds_left)
    _may_exit = True
    if not faults.exiting.is_set():  # an exiting interpreter takes the handler away
        signal_main_thread(news.signal)


def _exit_controller() -> None:
    if notice and not faults.exiting.is_set():
        faults.exiting.set()  # a second interruption would cut the program's own unwinding short
        raise SystemExit(128 + notice.signal)


def await_procs() -> None:
    """Before the controller stops them."""
    if notice and _procs_ready:
        _procs_ready.wait(notice.seconds_left)
