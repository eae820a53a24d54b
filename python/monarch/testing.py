"""These functions inject faults, for testing what a program does about them.

Each function takes a proc mesh or an actor mesh, usually a slice, and affects every proc in it:
`kill(trainers.slice(gpus=2))`. It returns when the fault has been delivered. A signal misses a proc
that has not started yet, so wait for `initialized` first.
"""

import signal
import warnings

from monarch import _native
from monarch._native import Members, Ticket
from monarch._runtime import process
from monarch._runtime.future import future_of
from monarch._runtime.root_calls import call_root_with_port
from monarch.actor import MeshOfActors, Port, ProcMesh, context

__all__ = ["crash", "freeze", "hold_gil", "kill", "resume"]

Mesh = ProcMesh | MeshOfActors


def crash(mesh: Mesh) -> None:
    """Causes a segmentation fault."""
    _signal(mesh, signal.SIGSEGV)


def kill(mesh: Mesh) -> None:
    """Sends SIGKILL, as the out-of-memory killer does."""
    _signal(mesh, signal.SIGKILL)


def freeze(mesh: Mesh) -> None:
    """Sends SIGSTOP. Calls wait until `resume`, `kill` or a stop."""
    _signal(mesh, signal.SIGSTOP)


def resume(mesh: Mesh) -> None:
    """Sends SIGCONT, which ends a `freeze`."""
    _signal(mesh, signal.SIGCONT)


def hold_gil(mesh: Mesh, seconds: float) -> None:
    """Keeps all Python code in the procs from running, as a long call into an extension does."""
    if not 0 <= seconds < float("inf"):
        raise ValueError(f"seconds must be a finite number from 0, not {seconds!r}")
    ticket = call_root_with_port(context()._mailbox, _procs_of(mesh), _hold_gil, seconds)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about blocking an event loop, which is brief here
        future_of(ticket, Ticket.outcome_by_rank, "Reaching the procs").get()


def _hold_gil(port: Port[None], seconds: float) -> None:
    port.send(None)
    _native.hold_gil(seconds)


def _procs_of(mesh: Mesh) -> Members:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a proc mesh or an actor mesh, not {mesh!r}")
    members = mesh._members
    if members.mesh == process.current().controller.mesh:
        raise ValueError("this mesh is the controller's own process: give one from spawn_procs")
    return members.procs()


def _signal(mesh: Mesh, number: int) -> None:
    process.current().runtime.signal_procs(_procs_of(mesh), number).wait(None)
