"""This module attaches the controller to workers on other machines."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from monarch._native import Cause, Failure
from monarch._runtime import process, worker_process
from monarch._runtime.future import Future
from monarch._runtime.network.host_replacement import Replace, replacer_of
from monarch._settings import kinds, store
from monarch.actor._host_mesh import Attachment, HostMesh
from monarch.config import ChannelTransport

if TYPE_CHECKING:
    import concurrent.futures

    from monarch._runtime.network.key import Key

PrivateKey = bytes | str | os.PathLike[str] | None
Address: TypeAlias = "str | Future[str] | concurrent.futures.Future[str]"

_TRANSPORT_ALIASES = {
    "ipc": ChannelTransport.Unix,
    "metatls": ChannelTransport.MetaTlsWithIpV6,
    "metatls-hostname": ChannelTransport.MetaTlsWithHostname,
}
_transport: ChannelTransport | str | None = None


def attach_to_workers(
    *,
    private_key: PrivateKey = None,
    ca: object = None,
    workers: Iterable[Address],
    name: str | None = None,
    spares: Iterable[Address] = (),
    replace: Replace | None = None,
) -> HostMesh:
    """Returns `{hosts: len(workers)}` at once. Workers that are not up yet are waited for.

    Each of `spares` can take the place of one host that is lost, for meshes with a `Restart`.
    When none is left, `replace` is called with that host's index, and returns another address.
    """
    from monarch._runtime.network import key

    check_ca(ca)
    hosts = _address_list("workers", workers)
    spare_hosts = _address_list("spares", spares)
    if not hosts:
        raise ValueError("workers is empty: give at least one address")
    if not (replace is None or callable(replace)):
        raise TypeError(f"replace takes a function from an index to an address, not {replace!r}")
    return attach_with_key(hosts, spare_hosts, key.load(private_key), replace)


def attach_with_key(
    workers: list[Address],
    spares: list[Address],
    key: "Key",
    replace: Replace | None = None,
    via: HostMesh | None = None,
) -> HostMesh:
    """Does the work of `attach_to_workers` with a loaded key. With `via`, that host dials them."""
    from monarch._runtime.network.addresses import to_dial
    from monarch._runtime.network.key import native_key

    entries = [to_dial(entry) if isinstance(entry, str) else entry for entry in workers + spares]
    _require_distinct([entry for entry in entries if isinstance(entry, str)])
    settings = store.effective()
    timeout_s = settings["mesh_attach_config_timeout"]
    setup = worker_process.gateway_setup(None)
    this_process = process.current()
    runtime = this_process.runtime
    relay = via._members if via else this_process.relay
    hosts_and_spares = runtime.reserve_hosts(len(entries), setup)
    if replace:
        first = hosts_and_spares.view.ndslice.offset
        replacer_of(this_process).add_source(range(first, first + len(workers)), replace)

    def attach() -> None:
        deadline = time.monotonic() + timeout_s
        addresses = []
        try:
            for entry in entries:
                if not isinstance(entry, str):
                    entry = to_dial(entry.result(max(0, deadline - time.monotonic())))
                addresses.append(entry)
            _require_distinct(addresses)
        except Exception as error:
            report = f"attach failed: the futures of the workers' addresses gave {error!r}"
            failure = Failure(Cause.NEVER_STARTED, report, "had no address")
            runtime.release_hosts(hosts_and_spares, failure)
            return
        if this_process.workers_key is None:
            this_process.workers_key = native_key(key)
        runtime.attach_hosts(
            hosts_and_spares,
            os.fsencode("\n".join(addresses)),
            len(spares),
            native_key(key),
            settings["liveness_timeout"],
            timeout_s,
            bool(replace),
            relay,
        )

    if all(isinstance(entry, str) for entry in entries):
        attach()
    else:
        threading.Thread(target=attach, name="monarch-attach", daemon=True).start()
    hosts = hosts_and_spares.with_view(hosts_and_spares.view.select("hosts", slice(len(workers))))
    return HostMesh(hosts, attachment=Attachment(runtime, hosts_and_spares), is_owner=True)


def _address_list(what: str, entries: Iterable[Any]) -> list[Address]:
    import concurrent.futures

    if isinstance(entries, str | bytes) or not isinstance(entries, Iterable):
        raise TypeError(f'{what} takes a list such as ["tcp://node7:26600"], not {entries!r}')
    found = list(entries)
    for entry in found:
        if not isinstance(entry, str | Future | concurrent.futures.Future):
            raise TypeError(f"{what} takes addresses, or futures of them, not {entry!r}")
    return found


def _require_distinct(addresses: list[str]) -> None:
    for address, count in Counter(addresses).most_common(1):
        if count > 1:
            raise ValueError(f"{address} is listed {count} times: each host needs its own worker")


def check_ca(ca: object) -> None:
    if ca not in (None, "trust_all_connections"):
        raise NotImplementedError(
            "certificates are not supported: every link is secured by a shared key, so leave out ca"
        )


def attach(addr: str) -> None:
    """Sends all later traffic to workers through one connection, to the worker at `addr`."""
    _require_unstarted("attach")
    hosts = attach_to_workers(workers=[addr])
    process.current().relay = hosts._members


def enable_transport(transport: ChannelTransport | str) -> None:
    """Checks its argument as Monarch does. Our controller only dials, so any transport works."""
    global _transport
    alias = _TRANSPORT_ALIASES.get(transport) if isinstance(transport, str) else None
    wanted = alias or kinds.transport(transport)
    if _transport is None:
        _require_unstarted("enable_transport")
    elif wanted != _transport:
        raise RuntimeError(f"the transport is already {_transport}, so it cannot be {wanted}")
    _transport = wanted


def _require_unstarted(what: str) -> None:
    if process.started():
        raise RuntimeError(f"call {what} before anything else of monarch's, such as this_host()")
