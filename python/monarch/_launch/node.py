"""The launcher of one machine: it runs that machine's ranks as the conductor says."""

import asyncio
import os
import signal
from dataclasses import dataclass
from typing import Any, NoReturn

from monarch._launch.children import Child, Children
from monarch._launch.console import say
from monarch._launch.guardian import Guardian, guarded, signal_name
from monarch._launch.logs import Logs, RankFiles
from monarch._launch.original_code import OriginalCode
from monarch._launch.rendezvous import REPORT_TIMEOUT_S, Message, card_of
from monarch._launch.rendezvous_transport import meet
from monarch._launch.starter import Starter
from monarch._torchrun import devices, env
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.options import Options


def run_node(options: Options, is_quiet: bool = False) -> NoReturn:
    """A quiet node leaves it to node 0 to tell the user what concerns the whole run."""
    count = devices.count_ranks(options.nproc_per_node)

    async def run(guardian: Guardian) -> NoReturn:
        guardian.leave(await _Node(options, count, guardian, is_quiet).run())

    guarded(lambda guardian: asyncio.run(run(guardian)), options.signals)


@dataclass(frozen=True)
class _Rank:
    name: str
    child: Child
    files: RankFiles

    def failure(self) -> str:
        status = self.child.status or 0
        lines = [f"{self.name} {_outcome(status)}", self.files.recorded_error()]
        if (errors := self.files.outputs[1]) and errors != os.devnull:
            lines.append(f"its stderr is in {errors}")
        return "\n  ".join(filter(None, lines))


def _outcome(status: int) -> str:
    return f"died: {signal_name(-status)}" if status < 0 else f"exited with status {status}"


class _Node:
    def __init__(self, options: Options, count: int, guardian: Guardian, is_quiet: bool) -> None:
        self._options, self._count, self._is_quiet = options, count, is_quiet
        self._loop, self._name = asyncio.get_running_loop(), os.uname().nodename
        self._outcome: asyncio.Future[int] = self._loop.create_future()
        self._status: int | None = None  # to exit with, once the ranks have ended
        self._is_interrupted = False
        # Of the round:
        self._is_busy = False
        self._waiting: env.NodeAssignment | None = None  # for the template
        self._ranks: list[_Rank] = []
        self._store: Child | None = None
        self._sent: list[int] = []
        self._is_patient = False
        self._grace: asyncio.TimerHandle | None = None

        self._loop.set_exception_handler(self._crash)
        guardian.watch(lambda number: self._loop.call_soon_threadsafe(self._on_signal, number))
        self._children = Children(self._look)
        self._loop.add_signal_handler(signal.SIGCHLD, self._children.reap)
        self._code = OriginalCode(options, guardian.scratch)
        self._starter = Starter(options, count, self._children, self._code, self._start)
        self._logs = Logs(options, guardian.scratch)
        self._link = meet(options, self._hear)

    async def run(self) -> int:
        self._link.tell(card_of(self._options, self._name, self._count, self._code.digests()))
        status = await self._outcome
        await self._link.part()
        return status

    def _crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(context.get("exception") or OSError(context["message"]))

    def _hear(self, message: Message) -> None:
        kind = message["kind"]
        if self._status is not None:
            return
        if message.get("why") and not self._is_quiet:
            say(message["why"])
        if kind == "start":
            self._is_busy, self._waiting = True, env.NodeAssignment(**message["place"])
            self._sent, self._is_patient = [], False
            self._start()
        elif kind == "stop":
            self._stop(message["signal"], message["is_patient"])
        elif kind == "end_store":
            self._store = None
            self._children.end_all_but([self._starter.template])
        elif kind == "end":
            self._status = message["status"]
            self._stop(self._sent[0] if self._sent else signal.SIGTERM)
            self._exit_if_idle()

    def _start(self) -> None:
        if not (self._waiting and self._starter.is_ready):
            return
        place, self._waiting = self._waiting, None
        try:
            self._starter.begin_round()
            if listener := self._link.take_store_listener():
                with listener:
                    self._store = self._starter.start_store(listener)
            for local_rank in range(self._count):
                rank = place.first_rank + local_rank
                files = self._logs.prepare(place.restart_count, local_rank, rank)
                variables = env.for_rank(self._options, place, local_rank, files.error)
                child = self._starter.start_rank(local_rank, variables, files.outputs)
                name = f"rank {rank} ({self._name}, pid {child.pid})"
                self._ranks.append(_Rank(name, child, files))
        except (LaunchError, OSError) as error:
            self._fail(f"{self._name} could not start its ranks: {error}")
        self._logs.follow(lambda: self._loop.call_soon_threadsafe(self._report_end))
        if not self._ranks:
            self._logs.finish()

    def _look(self) -> None:
        if not self._sent:
            # A signal is more likely the cause, and an exit its consequence.
            if failed := [rank for rank in self._ranks if rank.child.status]:
                self._fail(min(failed, key=lambda rank: (rank.child.status or 0) > 0).failure())
            elif self._store and self._store.status is not None:
                outcome, self._store = _outcome(self._store.status), None
                self._fail(f"torch's store on {self._name} {outcome}")
        if self._ranks and not self._unfinished():
            self._end_ranks()

    def _unfinished(self) -> list[_Rank]:
        """After a signal, what a wrapper script has started gets to finish its saving too."""
        return [
            rank
            for rank in self._ranks
            if rank.child.status is None or (self._is_patient and rank.child.signal_group(0))
        ]

    def _fail(self, why: str) -> None:
        self._link.tell({"kind": "failed", "why": why})
        self._stop(signal.SIGTERM)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT and self._is_interrupted:
            return self._exit(1)
        self._is_interrupted |= number == signal.SIGINT
        why = f"{self._name} got {signal_name(number)}"
        self._link.tell({"kind": "leaving", "signal": number, "why": why})
        self._stop(number, is_patient=True)
        self._loop.call_later(self._options.grace_s + 2 * REPORT_TIMEOUT_S, self._exit, 1)
        return None

    def _stop(self, number: int, is_patient: bool = False) -> None:
        self._is_patient |= is_patient
        if number in self._sent:
            return
        self._sent.append(number)
        if self._waiting:
            self._waiting = None
            self._report_end()
        for rank in self._ranks:
            rank.child.signal_group(number)
        if self._ranks and not self._grace:
            self._grace = self._loop.call_later(self._options.grace_s, self._end_ranks)

    def _end_ranks(self) -> None:
        for rank in self._unfinished():
            say(
                f"{rank.name} was killed, since it was not done {self._options.grace_s:g} s after "
                f"{signal_name(self._sent[0])} (see --shutdown-timeout and preemption_grace)"
            )
        if self._grace:
            self._grace.cancel()
        self._ranks, self._grace = [], None
        self._children.end_all_but([self._starter.template, self._store])
        self._logs.finish()

    def _report_end(self) -> None:
        self._is_busy = False
        self._link.tell({"kind": "ended"})
        self._exit_if_idle()

    def _exit_if_idle(self) -> None:
        if self._status is not None and not self._is_busy:
            self._exit(self._status)

    def _exit(self, status: int) -> None:
        if not self._outcome.done():
            self._outcome.set_result(status)
