"""These commands define the meshes, operators and recordings that instructions name by number."""

import functools
import importlib
from typing import Any

import torch

from monarch._native import Shape
from monarch._torch.operators import is_embedding_bag, native_function_of
from monarch.tensor_engine._layout import StridedLayout
from monarch.tensor_engine._worker.worker import StreamWorker, Task


def define_mesh(worker: StreamWorker, mesh_id: int, shape: Shape) -> None:
    worker.mesh_shapes[mesh_id] = shape
    if worker.procs.ndslice.get(worker.rank) in shape.ranks():
        worker.interpreter.join_mesh(mesh_id)


def define_operator(
    worker: StreamWorker,
    operator_id: int,
    name: str,
    module: str,
    patterns: list[Any],
    keywords: tuple[str, ...],
    outputs: list[tuple[int, StridedLayout | None]],
) -> None:
    """Defines one operator for arguments of certain layouts.

    `patterns` are the arguments, with placeholders for what each instruction supplies, and
    `keywords` names the last of them. Each output has its position among the result's leaves, and
    its layout unless it is a view.
    """

    def resolve_and_call(*args: Any, **kwargs: Any) -> Any:
        """Only a proc that runs the operator needs its module, or a GPU."""
        own_args = [_with_own_device(worker, value) for value in args]
        own_kwargs = {key: _with_own_device(worker, value) for key, value in kwargs.items()}
        if module != "__main__":
            importlib.import_module(module)
        return native_function_of(operator_named(name))(*own_args, **own_kwargs)

    def extract_outputs(result: Any) -> tuple[list[Any], bool]:
        """Also tells whether later results can be taken as they are, without a call of this."""
        leaves = leaves_of(result)
        found = [_conformed(leaves[index], index, layout, name) for index, layout in outputs]
        return found, not found or found[0] is result

    names_gpu = any(type(each) is torch.device and each.type == "cuda" for each in patterns)
    if names_gpu or not name.startswith("aten."):
        function = resolve_and_call
    else:
        function = native_function_of(operator_named(name))
    worker.interpreter.define(operator_id, function, patterns, keywords, extract_outputs)


def _with_own_device(worker: StreamWorker, argument: Any) -> Any:
    return worker.own_device(argument) if type(argument) is torch.device else argument


def _conformed(real: Any, index: int, layout: StridedLayout | None, name: str) -> Any:
    if layout is None:
        return real
    if real is None and "backward" in name:  # a gradient that nobody asked for
        return layout.empty().zero_()
    # What an LSTM or an embedding bag keeps for its backward pass has a size of its own.
    is_workspace = 0 in layout.shape or (index > 0 and is_embedding_bag(name))
    if is_workspace and real is not None:
        return real
    return layout.conform(real, name)


def forget_operators_before(worker: StreamWorker, operator_id: int) -> None:
    worker.interpreter.forget_before(operator_id)


def define_recording(
    worker: StreamWorker,
    recording_id: int,
    instructions: bytes,
    result_ids: list[int],
    tasks: list[Task],
) -> None:
    worker.interpreter.define_recording(recording_id, instructions, result_ids, tasks)


def forget_recording(worker: StreamWorker, recording_id: int) -> None:
    worker.interpreter.forget_recording(recording_id)


def operator_named(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise AttributeError(
            f"this proc has no operator {name}: define it in a module that procs can import"
        ) from None


def leaves_of(value: Any) -> list[Any]:
    """Flattens the lists and tuples of an operator's argument or result."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [value]
