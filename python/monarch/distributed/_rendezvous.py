"""This module introduces the ranks of a group to each other, through torch's store.

Anybody may be able to read or write the store, so nothing in it is secret, and nothing is a pickle.
"""

import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import DistBackendError, DistStoreError
from torch.distributed.distributed_c10d import Store

from monarch import _native
from monarch._runtime import process
from monarch._runtime.network import links
from monarch._runtime.network.key import Key
from monarch._runtime.network.key import load as load_key
from monarch._settings.store import effective

#: What one rank publishes in a round, as JSON.
RankInfo = dict[str, Any]


class Rendezvous:
    """A `Rendezvous` connects one rank of a native group to the others.

    In a first round, each rank says where it runs. If some are on other hosts, all then listen for
    TLS, and publish their listeners' addresses in a second round. Rank 0 gathers each round's
    values into one, so that the store's keys are read twice as often as there are ranks.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._settings = effective()
        #: After `join`, a name that no other group has.
        self.unique_name = ""
        self._written: list[str] = []

    def join(self, group: _native.Group) -> list[str]:
        """Connects the group, and returns the route to each rank."""
        own_process = process.own()
        job_key = links.job_key(own_process) if own_process else None
        infos = self._exchange(
            "info",
            lambda: {
                "machine": _native.machine_identity(),
                "host": f"{_native.machine_identity()} {os.geteuid()} {_node(own_process)}",
                "name": f"{socket.gethostname()}, pid {os.getpid()}",
                "local": group.local_address(),
                "address": self._address(_store_address(self._store)) if self._size > 1 else "",
                "job": job_key and job_key.fingerprint,
            },
        )
        own = infos[self._rank]
        self.unique_name = infos[0]["local"]
        routes = ["shared_memory" if info["host"] == own["host"] else "tls" for info in infos]
        network = _native.Network(None, "", 0)
        listeners = [""] * self._size
        if "tls" in routes:
            of_one_job = job_key and all(info["job"] == own["job"] for info in infos)
            network, listeners = self._listen(group, infos, job_key if of_one_job else None)
        members = [
            (info["host"], info["name"], info["local"], listener)
            for info, listener in zip(infos, listeners, strict=True)
        ]
        group.join(members, network)
        routes[self._rank] = "copy"
        return routes

    def erase(self) -> None:
        """Deletes this rank's keys, so that a later group of the same name finds none stale."""
        with suppress(RuntimeError):  # the store may have gone with its rank
            while self._written:
                self._store.delete_key(self._written.pop())

    def _listen(
        self, group: _native.Group, infos: list[RankInfo], job_key: Key | None
    ) -> tuple[_native.Network, list[str]]:
        networks = []

        def start_listening() -> RankInfo:
            key = job_key or load_key(None)
            address = infos[self._rank]["address"]
            if _native.is_loopback(address):  # as on the store's own machine
                others = (c["address"] for c in infos if not _native.is_loopback(c["address"]))
                address = self._address(next(others, address))
            if _native.is_loopback(address) and len({info["machine"] for info in infos}) > 1:
                raise ValueError(
                    f"other machines cannot reach it at {address}: set MONARCH_DATA_ADDRESS there"
                )
            source = address if self._settings["data_address"] else ""
            liveness = self._settings["liveness_timeout"]
            networks.append(_native.Network(links.native_key(key), source, liveness))
            listener = group.listen(address, networks[0])
            return {"listener": listener, "key": key.fingerprint, "origin": key.origin}

        listeners = self._exchange("listener", start_listening)
        for rank, listener in enumerate(listeners):
            if listener["key"] != listeners[0]["key"]:
                one, other = (
                    f"rank {r} ({infos[r]['name']}) has {listeners[r]['key']} "
                    f"from {listeners[r]['origin']}"
                    for r in (0, rank)
                )
                self._wait_for_readers()
                raise DistBackendError(
                    f"the ranks have different keys: {one}, and {other}. "
                    "Copy one key file to every machine, or set MONARCH_KEY_FILE"
                )
        return networks[0], [listener["listener"] for listener in listeners]

    def _address(self, peer: str) -> str:
        if wanted := self._settings["data_address"]:
            return _native.find_address(wanted)
        return _native.address_for(peer, links.host_address())

    def _exchange(self, topic: str, make: Callable[[], RankInfo]) -> list[RankInfo]:
        """Publishes what `make` gives, and returns every rank's. If it fails on one, all raise."""
        try:
            own = make()
        except (OSError, ValueError, RuntimeError) as error:
            own = {"error": f"rank {self._rank} ({socket.gethostname()}) cannot join: {error}"}
        infos: list[RankInfo] = json.loads(self._gather(topic, json.dumps(own)))
        for info in infos:
            if "error" in info:
                self._wait_for_readers()
                raise DistBackendError(info["error"])
        return infos

    def _wait_for_readers(self) -> None:
        """Lets the others read this rank's keys, before it erases them or ends the store."""
        self._timeout = min(self._timeout, timedelta(seconds=5))
        with suppress(RuntimeError):
            keys = self._publish("leaving", "")
            self._wait(keys, keys)  # getting a key that is erased by now would block

    def _gather(self, topic: str, text: str) -> bytes:
        """Returns a JSON array of every rank's JSON `text`."""
        keys = self._publish(topic, text)
        gathered = f"monarch/{topic}/all"
        needed = keys if self._rank == 0 else [gathered]
        if getattr(_innermost(self._store), "has_timeouts", True):
            self._wait(needed, keys)  # `get` would have the store's time-out, and not the group's
        if self._rank != 0:
            return self._store.get(gathered)
        array = b"[%s]" % b",".join(self._store.multi_get(keys))
        self._written.append(gathered)
        self._store.set(gathered, array.decode())
        return array

    def _publish(self, topic: str, text: str) -> list[str]:
        """Sets this rank's key, and returns every rank's."""
        keys = [f"monarch/{topic}/{rank}" for rank in range(self._size)]
        self._written.append(keys[self._rank])
        self._store.set(keys[self._rank], text)
        return keys

    def _wait(self, needed: list[str], keys_of_ranks: list[str]) -> None:
        try:
            self._store.wait(needed, self._timeout)
        except RuntimeError:  # the only type that a FileStore has for it
            absent = [n for n, key in enumerate(keys_of_ranks) if not self._store.check([key])]
            seconds = self._timeout.total_seconds()
            raise DistStoreError(
                f"ranks {absent or [0]} did not join the group within {seconds} s"
            ) from None


def _node(own: process.Process | None) -> str:
    """Names this process's host. Two workers on one machine differ, as do torchrun's nodes."""
    if own is None or own.is_controller:
        return os.environ.get("GROUP_RANK", "")
    host = own.runtime.root().address.host
    return "" if host == own.controller.host else str(host)


def _innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _store_address(store: Store) -> str:
    """Returns an address that every rank can reach, which shows the network they share."""
    host = getattr(_innermost(store), "host", None)
    name = host or os.environ.get("MASTER_ADDR") or socket.gethostname()
    try:
        return str(min(socket.getaddrinfo(name, None))[-1][0])  # IPv4 first
    except OSError:
        return ""
