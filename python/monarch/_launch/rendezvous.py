"""Decides who runs, and when all stop, restart or end. It lives on node 0, and does no I/O.

A *round* is one start of every rank. A node says `join`, `failed`, `ended` and `leaving`, and is
told `start`, `stop`, `note` and `end`.
"""

import signal
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Protocol

from monarch._torchrun.env import NodeAssignment
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.options import Options

Message = dict[str, Any]
#: The conductor's own node.
HOST = 0
#: After the grace, a node that has yet to say that its ranks have ended is given up.
REPORT_TIMEOUT_S = 10
_VERSION = 1


class Timer(Protocol):
    def cancel(self) -> None: ...


class Venue(Protocol):
    def send(self, node: int, message: Message) -> None: ...

    def call_later(self, delay_s: float, action: Callable[[], None]) -> Timer: ...

    def open_door(self) -> None:
        """Lets nodes join. It and `reserve_store` raise `LaunchError`."""

    def reserve_store(self) -> tuple[str, int, bool]:
        """Its address and port, and whether node 0 will serve it in place of rank 0."""


def card_of(options: Options, name: str, ranks: int, code: dict[str, str]) -> Message:
    meeting = options.rendezvous
    terms = {
        "monarch-cpp's launch protocol": _VERSION,
        "--nnodes": f"{meeting.nodes_min}:{meeting.nodes_max}",
        "--rdzv-id": meeting.run_id,
        "--rdzv-backend": "c10d" if meeting.node_rank is None else "static",
    }
    own = {"name": name, "ranks": ranks, "role": options.role, "node_rank": meeting.node_rank}
    return {"kind": "join", "terms": terms, "code": code, **own}


class Conductor:
    def __init__(self, options: Options, venue: Venue) -> None:
        self._options, self._meeting, self._venue = options, options.rendezvous, venue
        self._cards: dict[int, Message] = {}
        self._round: list[int] = []  # empty while nodes gather
        self._busy: set[int] = set()  # those of the round whose ranks have not ended
        self._leaving: set[int] = set()
        self._is_stopping = False
        self._failure = ""  # the round's first
        self._restarts = 0
        self._rounds = 0
        self._timer: Timer | None = None
        self._is_last_call = False
        self._last_word: Message | None = None

    def hear(self, node: int, message: Message) -> None:
        kind = message["kind"]
        if self._last_word:
            self._venue.send(node, self._last_word)
        elif kind == "join":
            self._admit(node, message)
        elif node not in self._cards:
            return
        elif kind == "failed":
            self._stop(message["why"], signal.SIGTERM, is_failure=True)
        elif kind == "ended":
            self._busy.discard(node)
            self._conclude()
        elif node in self._busy or (node == HOST and self._round):
            self._leaving.add(node)
            self._stop(message["why"], message["signal"], is_failure=True, is_patient=True)
        elif node == HOST:
            self._end(1, message["why"])
        else:
            self._dismiss(node, message["why"])

    def lose(self, node: int, reason: str) -> None:
        if self._last_word or not (card := self._cards.pop(node, None)):
            return
        if node in self._busy:
            self._busy.remove(node)
            self._stop(f"lost the node {card['name']}: {reason}", signal.SIGTERM, is_failure=True)
            self._conclude()

    def _admit(self, node: int, card: Message) -> None:
        if refusal := self._refusal(card):
            self._venue.send(HOST, {"kind": "note", "why": f"refused {card['name']}: {refusal}"})
            return self._dismiss(node, refusal)
        self._cards[node] = card
        if not self._round:
            self._gather()
        elif len(self._round) >= self._meeting.nodes_max:
            self._venue.send(node, {"kind": "note", "why": "the run is full: waiting as a spare"})
        elif not self._is_stopping:
            self._stop(f"{card['name']} has joined: starting again", signal.SIGTERM)
        return None

    def _refusal(self, card: Message) -> str:
        host = self._cards.get(HOST, card)
        for term, value in host["terms"].items():
            if (theirs := card["terms"].get(term)) != value:
                return f"{term} is {theirs} on {card['name']}, but {value} on {host['name']}"
        for path, digest in card.get("code", {}).items() if self._rounds else ():
            if host["code"].get(path, digest) != digest:
                way_out = "put it back, or start a new run"
                return f"{path} on {card['name']} is not what the run began with: {way_out}"
        for other in self._cards.values():
            if card["node_rank"] is not None and card["node_rank"] == other["node_rank"]:
                return f"{other['name']} has --node-rank {card['node_rank']} already"
        return ""

    def _gather(self) -> None:
        meeting, count = self._meeting, len(self._cards)
        try:
            if count >= (meeting.nodes_min if self._rounds else meeting.nodes_max):
                return self._start()
            self._venue.open_door()
        except LaunchError as error:
            return self._end(1, str(error))
        if count >= meeting.nodes_min and not self._is_last_call:
            self._set_timer(meeting.last_call_s, self._close_last_call)
            self._is_last_call = True
        elif not self._timer:
            self._set_timer(meeting.timeout_s, self._give_up)
        return None

    def _close_last_call(self) -> None:
        self._set_timer(0, None)
        self._rounds += 1  # so that the smallest number of nodes will do
        self._gather()

    def _give_up(self) -> None:
        names = ", ".join(card["name"] for card in self._cards.values())
        self._end(
            1,
            f"only {len(self._cards)} of {self._meeting.nodes_min} nodes came within "
            f"{self._meeting.timeout_s:g} s (see --rdzv-conf join_timeout): {names}",
        )

    def _start(self) -> None:
        self._set_timer(0, None)
        address, port, has_store = self._venue.reserve_store()
        cards = self._cards
        chosen = list(cards)[: self._meeting.nodes_max]
        self._round = sorted(
            chosen, key=lambda node: (node != HOST, cards[node]["node_rank"], cards[node]["name"])
        )
        self._busy, self._is_stopping, self._failure = set(chosen), False, ""
        self._rounds += 1
        first_rank, first_role_ranks = 0, {cards[node]["role"]: 0 for node in chosen}
        role_sizes = dict(first_role_ranks)
        for node in chosen:
            role_sizes[cards[node]["role"]] += cards[node]["ranks"]
        for group_rank, node in enumerate(self._round):
            role, ranks = cards[node]["role"], cards[node]["ranks"]
            place = NodeAssignment(
                group_rank=group_rank,
                group_world_size=len(chosen),
                first_rank=first_rank,
                world_size=sum(role_sizes.values()),
                first_role_rank=first_role_ranks[role],
                role_world_size=role_sizes[role],
                master_address=address,
                master_port=port,
                uses_agent_store=has_store,
                restart_count=self._restarts,
                max_restarts=self._options.max_restarts,
            )
            self._venue.send(node, {"kind": "start", "place": asdict(place)})
            first_rank += ranks
            first_role_ranks[role] += ranks

    def _stop(
        self, why: str, number: int, is_failure: bool = False, is_patient: bool = False
    ) -> None:
        if self._is_stopping and not is_patient:  # a consequence of the first
            return
        if is_failure:
            self._failure = self._failure or why
        order = {"kind": "stop", "signal": int(number), "is_patient": is_patient}
        for node in self._round:
            self._venue.send(node, order | {"why": "" if self._is_stopping else why})
        if not self._is_stopping:
            self._is_stopping = True
            self._set_timer(self._options.grace_s + REPORT_TIMEOUT_S, self._drop_laggards)

    def _drop_laggards(self) -> None:
        for node in self._busy - {HOST}:
            why = f"{self._cards[node]['name']} did not report that its ranks had ended"
            self._venue.send(HOST, {"kind": "note", "why": why})
            self._dismiss(node, why)
        self._conclude()

    def _conclude(self) -> None:
        if self._busy or not self._round:
            return None
        self._set_timer(0, None)
        if not self._is_stopping:
            return self._end(0, "")
        limit = self._options.max_restarts
        if HOST in self._leaving or (self._failure and self._restarts >= limit):
            spent = limit and HOST not in self._leaving
            return self._end(1, f"gave up: --max-restarts is {limit}" if spent else "")
        for node in self._leaving & self._cards.keys():
            self._dismiss(node, "")
        if self._failure:
            self._restarts += 1
            for node in self._cards:
                why = f"restart {self._restarts} of {limit}"
                self._venue.send(node, {"kind": "note", "why": why})
        self._round = []
        return self._gather()

    def _dismiss(self, node: int, why: str) -> None:
        self._cards.pop(node, None)
        self._busy.discard(node)
        self._venue.send(node, {"kind": "end", "status": 1, "why": why})

    def _end(self, status: int, why: str) -> None:
        self._set_timer(0, None)
        self._last_word = {"kind": "end", "status": status, "why": why}
        for node in self._cards:
            self._venue.send(node, self._last_word)

    def _set_timer(self, delay_s: float, action: Callable[[], None] | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._venue.call_later(delay_s, action) if action else None
        self._is_last_call = False
