"""This module is the elastic rendezvous: it decides which nodes run, and when they stop or restart.

A *round* is one start of every rank. The coordinator runs in node 0's launcher. It does no I/O of
its own, but goes through a `Transport`.
"""

import signal
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from monarch._launch.rendezvous_messages import (
    Exit,
    JoinRequest,
    Leaving,
    NodeCommand,
    Notice,
    RanksEnded,
    RanksFailed,
    Report,
    StartRanks,
    StopRanks,
)
from monarch._torchrun.env import NodeAssignment
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.options import LaunchOptions

#: The id of the coordinator's own node. Any other node has the id of its connection.
OWN_NODE = 0
#: A node is dropped if it has not reported the end of its ranks this long after their grace.
REPORT_TIMEOUT_S = 10


class StoreAddress(NamedTuple):
    """This is where the ranks of a round find torch's store."""

    host: str
    port: int
    #: True if node 0's launcher serves the store. Otherwise rank 0 does.
    is_served_by_launcher: bool


class Timer(Protocol):
    """A timer is a delayed call that can be cancelled."""

    def cancel(self) -> None: ...


class Transport(Protocol):
    """A transport gives the coordinator its messages, timers and sockets."""

    def send(self, node: int, command: NodeCommand) -> None: ...

    def call_later(self, delay_s: float, action: Callable[[], None]) -> Timer: ...

    def accept_nodes(self) -> None:
        """Lets nodes connect. It raises `LaunchError` if it cannot listen."""

    def reserve_store(self) -> StoreAddress:
        """Binds the port of the next round's store. It raises `LaunchError` if it cannot."""


class RendezvousCoordinator:
    """The coordinator gathers nodes, numbers their ranks, and restarts them all after a failure."""

    def __init__(self, options: LaunchOptions, transport: Transport) -> None:
        self._options = options
        self._rendezvous = options.rendezvous
        self._transport = transport
        #: The nodes that have been admitted, spares included, in the order in which they came.
        self._members: dict[int, JoinRequest] = {}
        #: The nodes of the round, by group rank. It is empty while nodes gather.
        self._round: list[int] = []
        #: The nodes of the round whose ranks have not ended.
        self._running: set[int] = set()
        self._leaving: set[int] = set()
        self._is_stopping = False
        self._has_failed = False
        self._restart_count = 0
        #: False until the first round or the end of its last call. Till then it waits for the most.
        self._has_begun = False
        self._timer: Timer | None = None
        self._is_last_call = False
        #: Once the run has ended, this is the answer to every report.
        self._exit: Exit | None = None

    def handle(self, node: int, report: Report) -> None:
        if self._exit:
            self._transport.send(node, self._exit)
        elif isinstance(report, JoinRequest):
            self._admit(node, report)
        elif node not in self._members:
            return
        elif isinstance(report, RanksFailed):
            self._fail_round(report.why)
        elif isinstance(report, RanksEnded):
            self._running.discard(node)
            self._finish_round_if_idle()
        else:
            self._let_leave(node, report)

    def handle_disconnect(self, node: int, reason: str) -> None:
        if self._exit or node not in self._members:
            return
        member = self._members.pop(node)
        if node in self._running:
            self._running.remove(node)
            self._fail_round(f"lost the node {member.name}: {reason}")
            self._finish_round_if_idle()

    def _admit(self, node: int, request: JoinRequest) -> None:
        if refusal := self._refusal(request):
            self._transport.send(OWN_NODE, Notice(f"refused {request.name}: {refusal}"))
            self._dismiss(node, refusal)
            return
        self._members[node] = request
        if not self._round:
            self._gather()
        elif len(self._round) >= self._rendezvous.nodes_max:
            self._transport.send(node, Notice("the run is full: waiting as a spare"))
        elif not self._is_stopping:
            self._stop_round(f"{request.name} has joined: starting again")

    def _refusal(self, request: JoinRequest) -> str | None:
        """Returns the reason why a node may not join, if there is one."""
        own = self._members.get(OWN_NODE, request)
        for term, value in own.terms.items():
            theirs = request.terms.get(term)
            if theirs != value:
                return f"{term} is {theirs} on {request.name}, but {value} on {own.name}"
        if self._has_begun:
            for path, digest in request.code.items():
                if own.code.get(path, digest) != digest:
                    advice = "put it back, or start a new run"
                    return f"{path} on {request.name} is not what the run began with: {advice}"
        for member in self._members.values():
            if request.node_rank is not None and request.node_rank == member.node_rank:
                return f"{member.name} has --node-rank {request.node_rank} already"
        return None

    def _let_leave(self, node: int, report: Leaving) -> None:
        if node in self._running or (node == OWN_NODE and self._round):
            self._leaving.add(node)
            self._has_failed = True
            self._stop_round(report.why, report.signal, waits_for_groups=True)
        elif node == OWN_NODE:
            self._end_run(1, report.why)
        else:
            self._dismiss(node, report.why)

    def _gather(self) -> None:
        """Starts a round if there are enough nodes, and otherwise waits for more."""
        rendezvous = self._rendezvous
        count = len(self._members)
        try:
            if count >= (rendezvous.nodes_min if self._has_begun else rendezvous.nodes_max):
                self._start_round()
                return
            self._transport.accept_nodes()
        except LaunchError as error:
            self._end_run(1, str(error))
            return
        if count >= rendezvous.nodes_min and not self._is_last_call:
            self._set_timer(rendezvous.last_call_s, self._end_last_call)
            self._is_last_call = True
        elif not self._timer:
            self._set_timer(rendezvous.timeout_s, self._time_out)

    def _end_last_call(self) -> None:
        self._cancel_timer()
        self._has_begun = True
        self._gather()

    def _time_out(self) -> None:
        names = ", ".join(member.name for member in self._members.values())
        self._end_run(
            1,
            f"only {len(self._members)} of {self._rendezvous.nodes_min} nodes came within "
            f"{self._rendezvous.timeout_s:g} s (see --rdzv-conf join_timeout): {names}",
        )

    def _start_round(self) -> None:
        self._cancel_timer()
        store = self._transport.reserve_store()
        chosen = list(self._members)[: self._rendezvous.nodes_max]
        self._round = sorted(chosen, key=self._order_in_round)
        self._running = set(chosen)
        self._is_stopping = False
        self._has_failed = False
        self._has_begun = True
        role_sizes: Counter[str] = Counter()
        for node in chosen:
            role_sizes[self._members[node].role] += self._members[node].ranks
        assigned: Counter[str] = Counter()  # the ranks of the nodes so far, by role
        for group_rank, node in enumerate(self._round):
            member = self._members[node]
            assignment = NodeAssignment(
                group_rank=group_rank,
                group_world_size=len(chosen),
                first_rank=assigned.total(),
                world_size=role_sizes.total(),
                first_role_rank=assigned[member.role],
                role_world_size=role_sizes[member.role],
                master_address=store.host,
                master_port=store.port,
                uses_agent_store=store.is_served_by_launcher,
                restart_count=self._restart_count,
                max_restarts=self._options.max_restarts,
            )
            self._transport.send(node, StartRanks(assignment))
            assigned[member.role] += member.ranks

    def _order_in_round(self, node: int) -> tuple[bool, int, str]:
        member = self._members[node]
        return node != OWN_NODE, member.node_rank or 0, member.name

    def _fail_round(self, why: str) -> None:
        if not self._is_stopping:  # any later failure is a consequence of the stop
            self._has_failed = True
            self._stop_round(why)

    def _stop_round(
        self, why: str, number: int = signal.SIGTERM, waits_for_groups: bool = False
    ) -> None:
        """Signals all ranks. The user is told only the first reason of a round."""
        command = StopRanks(int(number), waits_for_groups, "" if self._is_stopping else why)
        for node in self._round:
            self._transport.send(node, command)
        if not self._is_stopping:
            self._is_stopping = True
            self._set_timer(self._options.grace_s + REPORT_TIMEOUT_S, self._drop_silent_nodes)

    def _drop_silent_nodes(self) -> None:
        for node in self._running - {OWN_NODE}:
            why = f"{self._members[node].name} did not report that its ranks had ended"
            self._transport.send(OWN_NODE, Notice(why))
            self._dismiss(node, why)
        self._finish_round_if_idle()

    def _finish_round_if_idle(self) -> None:
        """Once all ranks have ended, ends the run or prepares the next round."""
        if self._running or not self._round:
            return
        self._cancel_timer()
        limit = self._options.max_restarts
        if not self._is_stopping:
            self._end_run(0, "")
        elif OWN_NODE in self._leaving:
            self._end_run(1, "")
        elif self._has_failed and self._restart_count >= limit:
            self._end_run(1, f"gave up: --max-restarts is {limit}" if limit else "")
        else:
            self._prepare_next_round()

    def _prepare_next_round(self) -> None:
        for node in self._leaving & self._members.keys():
            self._dismiss(node, "")
        if self._has_failed:
            self._restart_count += 1
            notice = Notice(f"restart {self._restart_count} of {self._options.max_restarts}")
            for node in self._members:
                self._transport.send(node, notice)
        self._round = []
        self._gather()

    def _dismiss(self, node: int, why: str) -> None:
        self._members.pop(node, None)
        self._running.discard(node)
        self._transport.send(node, Exit(1, why))

    def _end_run(self, status: int, why: str) -> None:
        self._cancel_timer()
        self._exit = Exit(status, why)
        for node in self._members:
            self._transport.send(node, self._exit)

    def _set_timer(self, delay_s: float, action: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self._transport.call_later(delay_s, action)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._is_last_call = False
