"""This module makes torch's functions for its generator's state reach the procs' generators too."""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from monarch._torch import patches
from monarch._torch.autograd import in_backward
from monarch._torch.dispatch import no_dispatch
from monarch.tensor_engine._arguments import OpaqueRef
from monarch.tensor_engine._controller.engine import all_queues, issue_lock
from monarch.tensor_engine._controller.instruction_queue import issue_state
from monarch.tensor_engine._controller.mesh import Activation, DeviceMesh
from monarch.tensor_engine._controller.placement import active_mesh, thread_state
from monarch.tensor_engine._controller.remote import Remote
from monarch.tensor_engine._controller.streams import get_active_stream
from monarch.tensor_engine._controller.tasks import OPAQUE_OUTPUT, issue_task
from monarch.tensor_engine._worker.random import restore_generators, save_generators
from monarch.tensor_engine._worker.worker import make_task

_torch_get_rng_state = torch.random.get_rng_state
_torch_set_rng_state = torch.random.set_rng_state


class _SavedGenerators(NamedTuple):
    """This is what one call of `get_rng_state` has saved, beside the controller's own state."""

    states: list[OpaqueRef]  # one for each engine
    active_mesh: DeviceMesh | None
    in_backward: bool


_saved: Any = WeakIdKeyDictionary()  # by the tensor that `get_rng_state` returned


def patch_torch_generator_functions() -> None:
    patches.replace_rng_state_functions(get_rng_state, set_rng_state)
    patches.observe_manual_seed(_seed_procs)


def _seed_procs(seed: int) -> None:
    if active_mesh() is not None:
        Remote("torch.manual_seed", "inspect")(seed)


def get_rng_state() -> torch.Tensor:
    """Returns the controller's state, and saves the procs' states for `set_rng_state`."""
    stream = get_active_stream()
    recorder = issue_state.recorder if issue_lock.is_held_here() else None
    # A step that is being recorded must stay on its one queue.
    queues = [recorder.queue] if recorder and recorder.queue else all_queues()
    states = []
    for queue in queues:
        if queue.engine.queues.get(stream) is queue:
            state = OpaqueRef()
            mesh = DeviceMesh.of(queue.engine.procs)
            [state._ref] = issue_task(
                make_task(save_generators), mesh, stream, outputs=[OPAQUE_OUTPUT]
            )
            states.append(state)
    with no_dispatch():
        local_state = _torch_get_rng_state()
    _saved[local_state] = _SavedGenerators(states, active_mesh(), in_backward())
    return local_state


def set_rng_state(new_state: torch.Tensor) -> None:
    """Restores what was saved with this state. Any other state goes to the active mesh as it is."""
    _torch_set_rng_state(new_state)
    saved = _saved.get(new_state)
    if saved is None:
        if active_mesh() is not None:
            Remote("torch.set_rng_state", "inspect")(new_state)
        return
    for state in saved.states:
        ref = state._ref
        if not ref.mesh._engine.failure:
            issue_task(make_task(restore_generators), ref.mesh, ref.stream, [("", state, False)])
    # Activation checkpointing saves the state in the backward pass, sets that of the forward pass,
    # recomputes, and sets the first again. Meanwhile new tensors go where they went the first time.
    if in_backward() and not saved.in_backward:
        activation = Activation(saved.active_mesh)
        activation.__enter__()
        thread_state.recomputations += (activation,)
    elif saved.in_backward and thread_state.recomputations:
        thread_state.recomputations[-1].__exit__()
        thread_state.recomputations = thread_state.recomputations[:-1]
