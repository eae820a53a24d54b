"""Introduces the ranks of a group to each other, through torch's store.

Anybody may be able to read or write the store, so nothing in it is secret, and nothing is a pickle.
"""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Store
from torch.distributed import DistBackendError, DistStoreError

from monarch import _native
from monarch._runtime import process as _process
from monarch._runtime.network import key as _key
from monarch._runtime.network import links
from monarch._settings import store as _store

Card = dict[str, Any]


class Rendezvous:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._settings = _store.effective()
        self.forming = ""  # after `join`: a name that no other group has
        self._written: list[str] = []

    def join(self, group: _native.Group) -> list[str]:
        """Returns the route to each rank."""
        process = _process.own()
        job_key = links.job_key(process) if process else None
        cards = self._exchange(
            "card",
            lambda: {
                "machine": _native.machine_identity(),
                "host": f"{_native.machine_identity()} {os.geteuid()} {_node(process)}",
                "name": f"{socket.gethostname()}, pid {os.getpid()}",
                "local": group.local_address(),
                "address": self._address(_store_address(self._store)) if self._size > 1 else "",
                "job": job_key and job_key.fingerprint,
            },
        )
        own = cards[self._rank]
        self.forming = cards[0]["local"]
        routes = ["shared_memory" if card["host"] == own["host"] else "tls" for card in cards]
        network, doors = _native.Network(None, "", 0), [""] * self._size
        if "tls" in routes:
            of_one_job = job_key and all(card["job"] == own["job"] for card in cards)
            network, doors = self._listen(group, cards, job_key if of_one_job else None)
        members = [(c["host"], c["name"], c["local"], d) for c, d in zip(cards, doors, strict=True)]
        group.join(members, network)
        routes[self._rank] = "copy"
        return routes

    def erase(self) -> None:
        """So that a later group under the same name finds nothing stale."""
        with suppress(RuntimeError):  # the store may have gone with its rank
            while self._written:
                self._store.delete_key(self._written.pop())

    def _listen(
        self, group: _native.Group, cards: list[Card], job_key: _key.Key | None
    ) -> tuple[_native.Network, list[str]]:
        networks = []

        def open_door() -> Card:
            key = job_key or _key.load(None)
            address = cards[self._rank]["address"]
            if _native.is_loopback(address):  # as on the store's own machine
                others = (c["address"] for c in cards if not _native.is_loopback(c["address"]))
                address = self._address(next(others, address))
            if _native.is_loopback(address) and len({card["machine"] for card in cards}) > 1:
                raise ValueError(
                    f"other machines cannot reach it at {address}: set MONARCH_DATA_ADDRESS there"
                )
            source = address if self._settings["data_address"] else ""
            liveness = self._settings["liveness_timeout"]
            networks.append(_native.Network(links.native_key(key), source, liveness))
            door = group.listen(address, networks[0])
            return {"door": door, "key": key.fingerprint, "origin": key.origin}

        doors = self._exchange("door", open_door)
        for rank, door in enumerate(doors):
            if door["key"] != doors[0]["key"]:
                one, other = (
                    f"rank {r} ({cards[r]['name']}) has {doors[r]['key']} from {doors[r]['origin']}"
                    for r in (0, rank)
                )
                self._part()
                raise DistBackendError(
                    f"the ranks have different keys: {one}, and {other}. "
                    "Copy one key file to every machine, or set MONARCH_KEY_FILE"
                )
        return networks[0], [door["door"] for door in doors]

    def _address(self, peer: str) -> str:
        if wanted := self._settings["data_address"]:
            return _native.find_address(wanted)
        return _native.address_for(peer, links.host_address())

    def _exchange(self, topic: str, make: Callable[[], Card]) -> list[Card]:
        """If one rank cannot make its card, all raise."""
        try:
            own = make()
        except (OSError, ValueError, RuntimeError) as error:
            own = {"error": f"rank {self._rank} ({socket.gethostname()}) cannot join: {error}"}
        keys = self._meet(topic, json.dumps(own))
        cards: list[Card] = [json.loads(text) for text in self._store.multi_get(keys)]
        for card in cards:
            if "error" in card:
                self._part()
                raise DistBackendError(card["error"])
        return cards

    def _part(self) -> None:
        """The others get to read a rank's cards before it erases them or ends the store."""
        self._timeout = min(self._timeout, timedelta(seconds=5))
        with suppress(RuntimeError):
            self._meet("parting", "")  # to get a key that is erased by now would block

    def _meet(self, topic: str, text: str) -> list[str]:
        """Returns every rank's key, once all are set."""
        keys = [f"monarch/{topic}/{rank}" for rank in range(self._size)]
        self._written.append(keys[self._rank])
        self._store.set(keys[self._rank], text)
        try:
            self._store.wait(keys, self._timeout)
        except RuntimeError:  # the only type that a FileStore has for it
            absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise DistStoreError(
                f"ranks {absent} did not join the group within {self._timeout.total_seconds()} s"
            ) from None
        return keys


def _node(process: _process.Process | None) -> str:
    """Two workers are two hosts even on one machine, and so are two of torchrun's nodes."""
    if process is None or process.is_controller:
        return os.environ.get("GROUP_RANK", "")
    host = process.runtime.root().address.host
    return "" if host == process.controller.host else str(host)


def _store_address(store: Any) -> str:
    """An address that every rank can reach, which shows the network that they share."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    name = getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()
    try:
        return str(min(socket.getaddrinfo(name, None))[-1][0])  # IPv4 first
    except OSError:
        return ""
