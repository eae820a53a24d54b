"""This module is one machine's launcher: it runs that machine's ranks as the coordinator says."""

import asyncio
import os
import signal
from dataclasses import dataclass
from typing import Any, NoReturn

from monarch._launch import rendezvous_transport
from monarch._launch.children import Child, Children
from monarch._launch.console import say
from monarch._launch.guardian import Guardian, run_guarded, signal_name
from monarch._launch.logs import Logs, RankFiles
from monarch._launch.original_code import OriginalCode
from monarch._launch.rendezvous import REPORT_TIMEOUT_S
from monarch._launch.rendezvous_messages import (
    Exit,
    JoinRequest,
    Leaving,
    NodeCommand,
    RanksEnded,
    RanksFailed,
    StartRanks,
    StopRanks,
)
from monarch._launch.starter import Starter
from monarch._torchrun import devices, env
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.options import LaunchOptions


def run_node(options: LaunchOptions, is_quiet: bool = False) -> NoReturn:
    """Runs the launcher. A quiet one leaves it to node 0 to say what concerns the whole run."""
    rank_count = devices.count_ranks(options.nproc_per_node)

    async def run(guardian: Guardian) -> NoReturn:
        guardian.exit(await _NodeLauncher(options, rank_count, guardian, is_quiet).run())

    run_guarded(lambda guardian: asyncio.run(run(guardian)), options.signals)


@dataclass(frozen=True)
class _Rank:
    """This is one rank's process in the current round."""

    name: str
    child: Child
    files: RankFiles

    def describe_failure(self) -> str:
        lines = [f"{self.name} {_describe_status(self.child.status or 0)}"]
        if recorded := self.files.recorded_error():
            lines.append(recorded)
        _, stderr = self.files.outputs
        if stderr and stderr != os.devnull:
            lines.append(f"its stderr is in {stderr}")
        return "\n  ".join(lines)


def _describe_status(status: int) -> str:
    return f"died: {signal_name(-status)}" if status < 0 else f"exited with status {status}"


class _NodeLauncher:
    """The launcher starts, watches and stops this node's ranks, all on one event loop."""

    def __init__(
        self, options: LaunchOptions, rank_count: int, guardian: Guardian, is_quiet: bool
    ) -> None:
        self._options = options
        self._rank_count = rank_count
        self._is_quiet = is_quiet
        self._name = os.uname().nodename
        self._loop = asyncio.get_running_loop()
        self._exited: asyncio.Future[int] = self._loop.create_future()
        #: Set by an `Exit` command. The launcher exits with it once its ranks have ended.
        self._exit_status: int | None = None
        self._is_interrupted = False

        # The state of the current round:
        self._is_in_round = False
        #: Set from the command to start until the ranks start, which may wait for the template.
        self._pending: env.NodeAssignment | None = None
        self._ranks: list[_Rank] = []
        self._store: Child | None = None
        self._sent_signals: list[int] = []
        self._waits_for_groups = False
        self._grace_timer: asyncio.TimerHandle | None = None

        self._loop.set_exception_handler(self._crash)
        guardian.watch(lambda number: self._loop.call_soon_threadsafe(self._on_signal, number))
        self._children = Children(self._check_children)
        self._loop.add_signal_handler(signal.SIGCHLD, self._children.reap)
        self._code = OriginalCode(options, guardian.scratch)
        self._starter = Starter(
            options, rank_count, self._children, self._code, self._start_ranks_if_ready
        )
        self._logs = Logs(options, guardian.scratch)
        self._rendezvous = rendezvous_transport.connect(options, self._on_command, self._stop_store)

    async def run(self) -> int:
        """Joins the run, and returns the status to exit with."""
        request = JoinRequest.of(self._options, self._name, self._rank_count, self._code.digests())
        self._rendezvous.report(request)
        status = await self._exited
        await self._rendezvous.close()
        return status

    def _crash(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not self._exited.done():
            self._exited.set_exception(context.get("exception") or OSError(context["message"]))

    def _on_command(self, command: NodeCommand) -> None:
        if self._exit_status is not None:
            return
        if isinstance(command, StartRanks):
            self._begin_round(command.assignment)
            return
        if command.why and not self._is_quiet:
            say(command.why)
        if isinstance(command, StopRanks):
            self._signal_ranks(command.signal, command.waits_for_groups)
        elif isinstance(command, Exit):
            self._exit_status = command.status
            if not self._sent_signals:
                self._signal_ranks(signal.SIGTERM)
            self._exit_if_idle()

    def _stop_store(self) -> None:
        if self._exit_status is None:
            self._store = None
            self._children.end_all_but([self._starter.template])

    def _begin_round(self, assignment: env.NodeAssignment) -> None:
        self._is_in_round = True
        self._pending = assignment
        self._sent_signals = []
        self._waits_for_groups = False
        self._start_ranks_if_ready()

    def _start_ranks_if_ready(self) -> None:
        if not (self._pending and self._starter.is_ready):
            return
        assignment, self._pending = self._pending, None
        try:
            self._starter.begin_round()
            if listener := self._rendezvous.take_store_listener():
                with listener:
                    self._store = self._starter.start_store(listener)
            for local_rank in range(self._rank_count):
                self._ranks.append(self._start_rank(assignment, local_rank))
        except (LaunchError, OSError) as error:
            self._fail(f"{self._name} could not start its ranks: {error}")
        self._logs.follow(lambda: self._loop.call_soon_threadsafe(self._report_ranks_ended))
        if not self._ranks:
            self._logs.finish()

    def _start_rank(self, assignment: env.NodeAssignment, local_rank: int) -> _Rank:
        rank = assignment.first_rank + local_rank
        files = self._logs.prepare(assignment.restart_count, local_rank, rank)
        variables = env.for_rank(self._options, assignment, local_rank, files.error)
        child = self._starter.start_rank(local_rank, variables, files.outputs)
        return _Rank(f"rank {rank} ({self._name}, pid {child.pid})", child, files)

    def _check_children(self) -> None:
        if not self._sent_signals:
            self._fail_if_a_child_has()
        if self._ranks and not self._unfinished_ranks():
            self._end_ranks()

    def _fail_if_a_child_has(self) -> None:
        failed = [rank for rank in self._ranks if rank.child.status]
        if failed:
            # A death by a signal is more likely the cause, and an exit its consequence.
            killed = [rank for rank in failed if (rank.child.status or 0) < 0]
            self._fail((killed or failed)[0].describe_failure())
        elif self._store and self._store.status is not None:
            outcome = _describe_status(self._store.status)
            self._store = None
            self._fail(f"torch's store on {self._name} {outcome}")

    def _unfinished_ranks(self) -> list[_Rank]:
        """After a signal from outside, a rank also counts while its process group has members.

        The rank may be a wrapper script, whose child needs the grace to save its state.
        """
        return [
            rank
            for rank in self._ranks
            if rank.child.status is None or (self._waits_for_groups and rank.child.signal_group(0))
        ]

    def _fail(self, why: str) -> None:
        self._rendezvous.report(RanksFailed(why))
        self._signal_ranks(signal.SIGTERM)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT:
            if self._is_interrupted:
                self._exit(1)
                return
            self._is_interrupted = True
        self._rendezvous.report(Leaving(number, f"{self._name} got {signal_name(number)}"))
        self._signal_ranks(number, waits_for_groups=True)
        self._loop.call_later(self._options.grace_s + 2 * REPORT_TIMEOUT_S, self._exit, 1)

    def _signal_ranks(self, number: int, waits_for_groups: bool = False) -> None:
        """Sends each signal once in a round. The first one begins the ranks' grace."""
        if waits_for_groups:
            self._waits_for_groups = True
        if number in self._sent_signals:
            return
        self._sent_signals.append(number)
        if self._pending:
            self._pending = None
            self._report_ranks_ended()
        for rank in self._ranks:
            rank.child.signal_group(number)
        if self._ranks and not self._grace_timer:
            self._grace_timer = self._loop.call_later(self._options.grace_s, self._end_ranks)

    def _end_ranks(self) -> None:
        """Kills what is left of the ranks. Their end is reported once their output is shown."""
        for rank in self._unfinished_ranks():
            first_signal = signal_name(self._sent_signals[0])
            say(
                f"{rank.name} was killed, since it was not done {self._options.grace_s:g} s after "
                f"{first_signal} (see --shutdown-timeout and preemption_grace)"
            )
        if self._grace_timer:
            self._grace_timer.cancel()
        self._grace_timer = None
        self._ranks = []
        self._children.end_all_but([self._starter.template, self._store])
        self._logs.finish()

    def _report_ranks_ended(self) -> None:
        self._is_in_round = False
        self._rendezvous.report(RanksEnded())
        self._exit_if_idle()

    def _exit_if_idle(self) -> None:
        if self._exit_status is not None and not self._is_in_round:
            self._exit(self._exit_status)

    def _exit(self, status: int) -> None:
        if not self._exited.done():
            self._exited.set_result(status)
