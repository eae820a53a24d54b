"""`monarch run --job`: one terminal starts a launcher on every host of a job."""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from typing import NoReturn

import monarch.actor
from monarch._launch import guardian, rendezvous_transport
from monarch._launch.console import say
from monarch._native import is_loopback
from monarch._runtime import preemption
from monarch._runtime import process as _process
from monarch._runtime.network import links
from monarch._torchrun import loopback
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.loopback import LOOPBACK
from monarch._torchrun.options import Options
from monarch.actor import Actor, ActorError, Future, HostMesh, Port, SupervisionError, endpoint
from monarch.config import configure
from monarch.job import job_load

_LAG_S = 3  # from the failure of one launcher until the others are told to stop
_NODE_PROGRAM = """
import sys
sys.path.append(sys.path.pop(0))  # the script's folder may hide a standard module
import pickle
from monarch._launch.node import run_node
run_node(*pickle.loads(bytes.fromhex(sys.argv[1])))
"""


def run_on_job(options: Options, path: str, mesh: str | None) -> NoReturn:
    hosts = _hosts_of(path, mesh)
    configure(prefix_with_rank=False)
    # Each call raises too, and the other hosts' ranks are to have their grace.
    monarch.actor.unhandled_fault_hook = lambda failure: None
    procs = hosts.spawn_procs(name="run")
    nodes = procs.spawn("node", _Node)
    each_node = [nodes.flatten("node").slice(node=index) for index in range(len(hosts))]
    events: queue.SimpleQueue[int | Future[int]] = queue.SimpleQueue()
    for number in options.signals:
        signal.signal(number, lambda number, frame: events.put(number))
    try:
        is_local = len(set(nodes.loopback_id.call().get().values())) == 1
        host, port = each_node[0].listen.call_one(is_local).get()
        meeting = replace(
            options.rendezvous, nodes_min=len(hosts), nodes_max=len(hosts), host=host, port=port
        )
        for rank, node in enumerate(each_node):
            end = node.run.call_one(replace(options, rendezvous=meeting), rank, os.getcwd())
            end.add_done_callback(events.put)
    except (ActorError, SupervisionError) as error:
        raise LaunchError(str(error)) from None
    status, heard = _follow(each_node, events)
    with contextlib.suppress(ActorError, SupervisionError):
        procs.stop().get()
    guardian.leave(status, heard)


def _follow(
    nodes: "list[_Node]", events: "queue.SimpleQueue[int | Future[int]]"
) -> tuple[int, set[int]]:
    """Until every launcher has ended. Gives the exit status, and the signals that were heard."""
    running, status, heard, timeout_s = len(nodes), 0, set(), None
    while running:
        try:
            event = events.get(timeout=timeout_s)
        except queue.Empty:  # they may be waiting for one that failed before it could join
            event, timeout_s = signal.SIGTERM, None
        else:
            heard |= {event} if isinstance(event, int) else set()
        if isinstance(event, int):
            for node in nodes:
                with contextlib.suppress(SupervisionError):
                    node.signal.call_one(event)
            continue
        running -= 1
        try:
            failed = event.get() != 0
        except (ActorError, SupervisionError) as error:
            say(str(error))
            failed = True
        if failed and not status:
            status, timeout_s = 1, _LAG_S
    return status, heard


def _hosts_of(path: str, mesh: str | None) -> HostMesh:
    try:
        meshes = job_load(path).state(path)._hosts
    except FileNotFoundError:
        raise LaunchError(f"no job is saved in {path}: start one with `monarch apply`") from None
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise LaunchError(str(error)) from None
    if mesh is None and len(meshes) == 1:
        (mesh,) = meshes
    if mesh not in meshes:
        raise LaunchError(f"give --mesh one of the job's meshes: {', '.join(meshes)}")
    return meshes[mesh]


class _Node(Actor):
    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._launcher: subprocess.Popen[bytes] | None = None

    @endpoint
    def loopback_id(self) -> str:
        return loopback.interface_id()

    @endpoint
    def listen(self, is_local: bool) -> tuple[str, int]:
        host = LOOPBACK if is_local else links.host_address()
        if not is_local and (not host or is_loopback(host)):
            host = socket.gethostname()
        self._listener = rendezvous_transport.listen(host, 0)
        return host, self._listener.getsockname()[1]

    @endpoint(explicit_response_port=True)
    def run(self, port: Port[int], options: Options, rank: int, folder: str) -> None:
        listeners = [self._listener.detach()] if self._listener else []
        meeting = replace(options.rendezvous, node_rank=rank, listener=next(iter(listeners), None))
        signals = list(dict.fromkeys([*options.signals, *preemption.SIGNALS]))
        orders = pickle.dumps((replace(options, rendezvous=meeting, signals=signals), rank != 0))
        self._launcher = subprocess.Popen(
            [sys.executable, "-c", _NODE_PROGRAM, orders.hex()],
            cwd=folder if os.path.isdir(folder) else None,
            env=os.environ | {"MONARCH_KEY_FILE": _write_key()},
            pass_fds=listeners,
        )
        for listener in listeners:
            os.close(listener)
        threading.Thread(target=_wait, args=[self._launcher, port], daemon=True).start()

    @endpoint
    def signal(self, number: int) -> None:
        if self._launcher:
            self._launcher.send_signal(number)


def _write_key() -> str:
    """A key for this run alone, which also serves the backend "monarch". It ends with the proc."""
    process = _process.current()
    descriptor, path = tempfile.mkstemp(dir=os.fsdecode(process.runtime.scratch_directory()))
    with open(descriptor, "w") as file:
        file.write(links.job_key(process).secret.hex())
    return path


def _wait(launcher: "subprocess.Popen[bytes]", port: Port[int]) -> None:
    def pass_on(notice: Future[preemption.Preempted]) -> None:
        with contextlib.suppress(SupervisionError):  # the proc has stopped without one
            launcher.send_signal(notice.get().signal)

    with preemption.delay_preemption() as notice:
        notice.add_done_callback(pass_on)
        port.send(launcher.wait())
