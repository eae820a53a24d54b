"""These tasks save and restore the states of a proc's random number generators."""

import torch

# These are torch's own functions: they are bound here before the controller replaces them.
from torch.random import get_rng_state, set_rng_state

from monarch.tensor_engine._worker.worker import TaskContext, TaskResult


def save_generators(context: TaskContext) -> TaskResult:
    context.worker.use_gpu_if_any()
    on_gpu = torch.cuda.get_rng_state() if context.worker.uses_gpu else None
    return [(get_rng_state(), on_gpu)]


def restore_generators(context: TaskContext) -> None:
    on_cpu, on_gpu = context.inputs[0]
    set_rng_state(on_cpu)
    if on_gpu is not None:
        torch.cuda.set_rng_state(on_gpu)
