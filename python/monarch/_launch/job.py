"""This module is `monarch run --job`, by which one terminal starts a launcher on every host."""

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
from monarch._runtime import preemption, process
from monarch._runtime.network import links
from monarch._torchrun import loopback
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.loopback import LOOPBACK
from monarch._torchrun.options import LaunchOptions
from monarch.actor import Actor, ActorError, Future, HostMesh, Port, SupervisionError, endpoint
from monarch.config import configure
from monarch.job import job_load, meshes_of

_STOP_DELAY_S = 3  # from the failure of one launcher until the others are told to stop
_NODE_PROGRAM = """
import sys
sys.path.append(sys.path.pop(0))  # the script's folder may hide a standard module
import pickle
from monarch._launch.node import run_node
run_node(*pickle.loads(bytes.fromhex(sys.argv[1])))
"""


def run_on_job(options: LaunchOptions, path: str, mesh: str | None) -> NoReturn:
    hosts = _hosts_of(path, mesh)
    configure(prefix_with_rank=False)
    # A lost host fails its call too. It must not end this process before the others' grace.
    monarch.actor.unhandled_fault_hook = lambda failure: None
    procs = hosts.spawn_procs(name="run")
    nodes = procs.spawn("node", _NodeActor)
    each_node = [nodes.flatten("node").slice(node=index) for index in range(len(hosts))]
    events: queue.SimpleQueue[int | Future[int]] = queue.SimpleQueue()
    for number in options.signals:
        signal.signal(number, lambda number, frame: events.put(number))
    try:
        is_local = len(set(nodes.loopback_id.call().get().values())) == 1
        host, port = each_node[0].listen.call_one(is_local).get()
        rendezvous = replace(
            options.rendezvous, nodes_min=len(hosts), nodes_max=len(hosts), host=host, port=port
        )
        for rank, node in enumerate(each_node):
            end = node.run.call_one(replace(options, rendezvous=rendezvous), rank, os.getcwd())
            end.add_done_callback(events.put)
    except (ActorError, SupervisionError) as error:
        raise LaunchError(str(error)) from None
    status, received_signals = _wait_for_launchers(each_node, events)
    with contextlib.suppress(ActorError, SupervisionError):
        procs.stop().get()
    guardian.exit_as_shell_expects(status, received_signals)


def _wait_for_launchers(
    nodes: "list[_NodeActor]", events: "queue.SimpleQueue[int | Future[int]]"
) -> tuple[int, set[int]]:
    """Passes signals on until all have ended. Returns the exit status, and the signals received.

    An event is the number of a signal, or the finished call that ran a launcher.
    """
    running = len(nodes)
    status = 0
    received_signals = set()
    timeout_s = None
    while running:
        try:
            event = events.get(timeout=timeout_s)
        except queue.Empty:  # they may be waiting for one that failed before it could join
            _signal_all(nodes, signal.SIGTERM)
            timeout_s = None
            continue
        if isinstance(event, int):
            received_signals.add(event)
            _signal_all(nodes, event)
            continue
        running -= 1
        if _has_failed(event) and not status:
            status = 1
            timeout_s = _STOP_DELAY_S
    return status, received_signals


def _signal_all(nodes: "list[_NodeActor]", number: int) -> None:
    for node in nodes:
        with contextlib.suppress(SupervisionError):
            node.signal.call_one(number)


def _has_failed(launcher: Future[int]) -> bool:
    try:
        return launcher.get() != 0
    except (ActorError, SupervisionError) as error:
        say(str(error))
        return True


def _hosts_of(path: str, mesh: str | None) -> HostMesh:
    try:
        meshes = meshes_of(job_load(path).state(path))
    except FileNotFoundError:
        raise LaunchError(f"no job is saved in {path}: start one with `monarch apply`") from None
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise LaunchError(str(error)) from None
    if mesh is None and len(meshes) == 1:
        (mesh,) = meshes
    if mesh not in meshes:
        raise LaunchError(f"give --mesh one of the job's meshes: {', '.join(meshes)}")
    return meshes[mesh]


class _NodeActor(Actor):
    """This actor runs the launcher of one host as a child process."""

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
    def run(self, port: Port[int], options: LaunchOptions, rank: int, folder: str) -> None:
        listener = self._listener.detach() if self._listener else None
        rendezvous = replace(options.rendezvous, node_rank=rank, listener=listener)
        signals = list(dict.fromkeys([*options.signals, *preemption.SIGNALS]))
        is_quiet = rank != 0
        arguments = pickle.dumps(
            (replace(options, rendezvous=rendezvous, signals=signals), is_quiet)
        )
        self._launcher = subprocess.Popen(
            [sys.executable, "-c", _NODE_PROGRAM, arguments.hex()],
            cwd=folder if os.path.isdir(folder) else None,
            env=os.environ | {"MONARCH_KEY_FILE": _write_key()},
            pass_fds=[] if listener is None else [listener],
        )
        if listener is not None:
            os.close(listener)
        threading.Thread(target=_report_exit, args=[self._launcher, port], daemon=True).start()

    @endpoint
    def signal(self, number: int) -> None:
        if self._launcher:
            self._launcher.send_signal(number)


def _write_key() -> str:
    """Writes a key for this run alone, and returns its file, which ends with the proc.

    The ranks use it for the backend "monarch" too.
    """
    this_process = process.current()
    descriptor, path = tempfile.mkstemp(dir=os.fsdecode(this_process.runtime.scratch_directory()))
    with open(descriptor, "w") as file:
        file.write(links.job_key(this_process).secret.hex())
    return path


def _report_exit(launcher: "subprocess.Popen[bytes]", port: Port[int]) -> None:
    """Sends the launcher's status to `port`. Until then it passes a preemption's signal on."""

    def pass_on(notice: Future[preemption.Preempted]) -> None:
        with contextlib.suppress(SupervisionError):  # the proc has stopped without a notice
            launcher.send_signal(notice.get().signal)

    with preemption.delay_preemption() as notice:
        notice.add_done_callback(pass_on)
        port.send(launcher.wait())
