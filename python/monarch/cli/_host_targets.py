"""The hosts that `monarch doctor` examines. Each is reached by itself, and none is allocated."""

import concurrent.futures
import sys
import threading
from typing import NamedTuple

from monarch._runtime.network import key as _key
from monarch._runtime.network.addresses import to_dial
from monarch.actor import HostMesh, Point, this_host
from monarch.actor._workers import attach_with_key
from monarch.cli._errors import one_line
from monarch.job import JobTrait, LoginJob, SlurmJob, _slurm_nodes


class HostTarget(NamedTuple):
    name: str
    host: HostMesh | str  # or why there is none
    address: str = ""


def this_machine() -> list[HostTarget]:
    return [HostTarget("this machine", this_host())]


def workers(addresses: list[str]) -> list[HostTarget]:
    key = _key.load(None)
    return [at(address, address, key) for address in dict.fromkeys(map(to_dial, addresses))]


def at(name: str, address: str, key: _key.Key, via: HostMesh | None = None) -> HostTarget:
    return HostTarget(name, attach_with_key([address], [], key, via=via), address)


def of_job(job: JobTrait, timeout_s: float) -> list[HostTarget]:
    """A job's own `_state` gives all hosts or none, and may ask for any that are missing."""
    if isinstance(job, LoginJob):
        return [_of_login(job, job._stand_ins.get(host, host)) for host in job._hosts()]
    if isinstance(job, SlurmJob):
        return _of_slurm(job)
    if (pods := sys.modules.get("monarch.job.kubernetes")) and isinstance(job, pods.KubernetesJob):
        from monarch.cli import _pod_targets

        return _pod_targets.of_job(job)
    try:
        meshes = _state_within(job, timeout_s)
    except Exception as error:
        return [HostTarget(f"the {type(job).__name__}", one_line(error))]
    return [
        HostTarget(f"{name}[{rank}]", hosts.slice(**Point(rank, hosts.extent)))
        for name, hosts in meshes.items()
        for rank in range(len(hosts))
    ]


def _of_login(job: LoginJob, host: str) -> HostTarget:
    try:
        mark = job._started[host][0]
        if not mark.is_here:
            return HostTarget(host, f"its login was made from {mark.machine}: run this there")
        if not mark.is_alive():
            return HostTarget(host, "its worker has ended")
        return at(host, job._address(host), job._key())
    except RuntimeError as error:
        return HostTarget(host, str(error))


def _of_slurm(job: SlurmJob) -> list[HostTarget]:
    census = _slurm_nodes.take_census(job._folder, job._id())
    addresses = {node.partition("/")[2]: address for node, address in census.workers.items()}
    relay = addresses and job._relay({"": [*addresses.values()]})
    via = attach_with_key([relay], [], job._key()) if relay else None
    found = [at(node, address, job._key(), via) for node, address in addresses.items()]
    found += [HostTarget(node, "its worker has not started") for node in census.starting]
    if len(found) < (wanted := sum(job._meshes.values())):
        try:
            reason = job._judge(census)
        except RuntimeError as error:
            reason = str(error)
        found.append(HostTarget("the SlurmJob", f"it has {len(found)} of {wanted} nodes. {reason}"))
    return found


def _state_within(job: JobTrait, timeout_s: float) -> dict[str, HostMesh]:
    outcome: concurrent.futures.Future[dict[str, HostMesh]] = concurrent.futures.Future()

    def attach() -> None:
        try:
            outcome.set_result(job._state()._hosts)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attach, daemon=True).start()
    if not concurrent.futures.wait([outcome], timeout_s).done:
        raise RuntimeError(f"it has not given all its hosts within {timeout_s:g} s (see --timeout)")
    return outcome.result()
