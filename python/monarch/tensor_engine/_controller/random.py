"""Makes torch's functions for its generator's state reach the procs' generators too."""

import threading
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from monarch.tensor_engine._arguments import OpaqueRef
from monarch.tensor_engine._controller import engine
from monarch.tensor_engine._controller.engine import Holds, Lane, turns
from monarch.tensor_engine._controller.mesh import Activation, DeviceMesh, active_mesh
from monarch.tensor_engine._controller.remote import Remote
from monarch.tensor_engine._controller.streams import get_active_stream
from monarch.tensor_engine._controller.tasks import add_task, in_backward
from monarch.tensor_engine._worker.worker import Job

_get_state, _set_state = torch.random.get_rng_state, torch.random.set_rng_state
_seed_others = torch.random._seed_custom_device


class _Saved(NamedTuple):
    states: list[OpaqueRef]  # one for each engine
    mesh: DeviceMesh | None  # that was active
    in_backward: bool


class _Thread(threading.local):
    recomputing: tuple[Activation, ...] = ()


_saved: Any = WeakIdKeyDictionary()  # by the tensor that torch gave
_thread = _Thread()


def follow_torch() -> None:
    for module in torch, torch.random:
        vars(module).update(get_rng_state=get_rng_state, set_rng_state=set_rng_state)
    torch.random._seed_custom_device = _seed


def is_recomputing() -> bool:
    """Activation checkpointing is running a part of the forward pass again."""
    return bool(_thread.recomputing)


def _seed(seed: int) -> None:
    """Every spelling of `torch.manual_seed` ends here."""
    _seed_others(seed)
    if active_mesh() is not None:
        Remote("torch.manual_seed", "inspect")(seed)


def get_rng_state() -> torch.Tensor:
    stream, states = get_active_stream(), []
    recorded: Any = turns.is_held_here() and Holds.recording and Holds.recording.lane
    lanes: list[Lane] = [recorded] if recorded else engine.lanes()
    for lane in lanes:
        if lane.engine.lanes.get(stream) is lane:
            states.append(held := OpaqueRef())
            whole = DeviceMesh.of(lane.engine.procs)
            [held._ref] = add_task((_save,), whole, stream, outputs=[(None, -1)])
    with torch._C._DisableTorchDispatch():
        own = _get_state()
    _saved[own] = _Saved(states, active_mesh(), in_backward())
    return own


def set_rng_state(new_state: torch.Tensor) -> None:
    _set_state(new_state)
    saved = _saved.get(new_state)
    if saved is None:
        if active_mesh() is not None:
            Remote("torch.set_rng_state", "inspect")(new_state)
        return
    for held in saved.states:
        if not held._ref.mesh._engine.failure:
            add_task((_restore,), held._ref.mesh, held._ref.stream, [("", held, False)])
    # A checkpoint saves the state in the backward pass, sets that of the forward pass, recomputes,
    # and sets the first again. Meanwhile new tensors go where they went the first time.
    if in_backward() and not saved.in_backward:
        _thread.recomputing += (Activation(saved.mesh),)
        _thread.recomputing[-1].__enter__()
    elif saved.in_backward and _thread.recomputing:
        _thread.recomputing[-1].__exit__()
        _thread.recomputing = _thread.recomputing[:-1]


def _save(job: Job) -> list[Any]:
    job.worker.use_gpu_if_any()
    return [(_get_state(), torch.cuda.get_rng_state() if job.worker.uses_gpu else None)]


def _restore(job: Job) -> None:
    on_cpu, on_gpu = job.inputs[0]
    _set_state(on_cpu)
    if on_gpu is not None:
        torch.cuda.set_rng_state(on_gpu)
