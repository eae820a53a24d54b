"""This module finds a Slurm job's workers, by asking Slurm and reading the nodes' files."""

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from monarch.job import _node, _slurm_commands, _store
from monarch.job._slurm_commands import Allocation

_DIAL_TIMEOUT_S = 3
_DIALS_MAX = 64
_RESTART_S = 5  # a node starts a dead worker again within this time
_EXTRA = "extra-"


@dataclass
class NodeStatus:
    """This is the state of all nodes of a job, including those that replace lost ones."""

    #: The job itself, unless Slurm has forgotten it.
    main: Allocation | None
    #: The address of each worker, under the key "JOB/NODE".
    workers: dict[str, str] = field(default_factory=dict)
    #: The file that holds each worker's port, under the same key.
    files: dict[str, str] = field(default_factory=dict)
    #: The nodes whose workers do not listen yet.
    starting: list[str] = field(default_factory=list)
    #: The further nodes that have been asked for, and do not run yet.
    queued: list[Allocation] = field(default_factory=list)
    #: How many workers have been shut down on purpose.
    retired: int = 0

    @property
    def expected(self) -> int:
        return len(self.workers) + len(self.starting) + len(self.queued) + self.retired


def read_status(folder: str, job_id: str) -> NodeStatus:
    allocations = _slurm_commands.look_up([job_id, *extra_jobs(folder)])
    number = _slurm_commands.number(job_id)
    status = NodeStatus(next((each for each in allocations if each.id == number), None))
    for allocation in allocations:
        if allocation.state in ("PENDING", "CONFIGURING") and allocation is not status.main:
            status.queued.append(allocation)
        if allocation.state != "RUNNING":
            continue
        attempt_folder = _node.attempt_folder(folder, allocation.id, allocation.requeues)
        ports = read_nodes(attempt_folder)
        for node, host in _slurm_commands.addresses(allocation.node_list, job_id).items():
            port = ports.get(node)
            if port is None:
                status.starting.append(node)
            elif port == _node.RETIRED:
                status.retired += 1
            elif port.isdecimal():
                name = f"[{host}]" if ":" in host else host
                status.workers[f"{allocation.id}/{node}"] = f"tcp://{name}:{port}"
                status.files[f"{allocation.id}/{node}"] = os.path.join(attempt_folder, node)
    return status


def read_nodes(folder: str) -> dict[str, str]:
    """Returns the text of each node's file.

    It lists the folder, since NFS remembers for a while that a name was missing.
    """
    contents = {}
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if not name.startswith("."):
                with open(os.path.join(folder, name)) as file:
                    contents[name] = file.read()
    return contents


def extra_jobs(folder: str) -> list[str]:
    """Lists the one-node jobs that have replaced lost nodes."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return sorted(name.removeprefix(_EXTRA) for name in names if name.startswith(_EXTRA))


def note_extra_job(folder: str, job_id: str) -> None:
    open(os.path.join(folder, _EXTRA + job_id), "x").close()


def dial(address: str) -> OSError | None:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _DIAL_TIMEOUT_S).close()
    except OSError as error:
        return error
    return None


def listening_nodes(
    status: NodeStatus, nodes: list[str], refusing_since: dict[str, float]
) -> list[str]:
    """Returns those of `nodes` whose workers accept a connection.

    Slurm does not tell when a node's task has been killed, so a node that has refused for a while
    is marked as ended.
    """
    with ThreadPoolExecutor(_DIALS_MAX) as pool:
        errors = dict(zip(nodes, pool.map(dial, map(status.workers.get, nodes)), strict=True))
    for node, error in errors.items():
        if not isinstance(error, ConnectionRefusedError):
            refusing_since.pop(node, None)
        elif time.monotonic() > refusing_since.setdefault(node, time.monotonic()) + _RESTART_S:
            _store.write(status.files[node], _node.ENDED.encode())
    return [node for node, error in errors.items() if not error]
