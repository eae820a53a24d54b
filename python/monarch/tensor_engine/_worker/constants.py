"""These tasks make tensors that have no inputs: copies of the controller's, and ranks."""

from pickle import loads

import torch

from monarch.tensor_engine._layout import StridedLayout
from monarch.tensor_engine._worker.worker import TaskContext, TaskResult


def make_constant(context: TaskContext, layout: StridedLayout, data: bytes | None) -> TaskResult:
    """`data` is a pickled tensor, or None for zeros."""
    tensor = layout.empty(context.worker.own_device(layout.device))
    return [tensor.zero_() if data is None else tensor.copy_(loads(data))]


def make_rank(context: TaskContext, mesh_id: int, dims: tuple[str, ...]) -> TaskResult:
    """Gives this proc's index in these dimensions, of which the last changes fastest."""
    coordinates = context.worker.coordinates_in(mesh_id)
    sizes = context.worker.mesh_shapes[mesh_id].extent
    index = 0
    for name in dims:
        index = index * sizes[name] + coordinates[name]
    return [torch.tensor(index)]
