"""This module infers the layouts of an operator's results, by running it on fake tensors.

It does so once for each combination of argument layouts. Native code then issues the operator
without Python.
"""

import contextlib
import functools
import logging
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from monarch._torch.dispatch import no_dispatch_modes
from monarch._torch.fake_tensors import (
    DATA_DEPENDENT_ERRORS,
    FAKE_TENSOR_LOGGER,
    UNSUPPORTED_ERRORS,
    FakeTensor,
    FakeTensorMode,
)
from monarch._torch.operators import ELEMENTWISE_LIST_PREFIXES, defining_module_of, schema_of
from monarch.tensor_engine._aliases import NO_BASE, base_of
from monarch.tensor_engine._arguments import Operand
from monarch.tensor_engine._controller.instruction_queue import (
    InstructionQueue,
    issue_state,
    new_id,
)
from monarch.tensor_engine._controller.proxy import TensorProxy, change_layout, native_layout
from monarch.tensor_engine._layout import StridedLayout
from monarch.tensor_engine._worker.commands import define_operator, leaves_of
from monarch.tensor_engine._worker.worker import make_command

# A queue that holds so many inferences forgets them all, and begins again.
_INFERENCES_MAX = 16384
_CONSTANT_TYPES = (
    bool,
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
# Operators with these in their names depend on where a view lies in its storage.
_USE_OFFSETS = "as_strided", "_scatter", "resize", "set_"
# These give views, or look at a whole storage, though their schemas do not say so.
_SEE_STORAGE = *_USE_OFFSETS, "unsafe_"
_HINTS = {
    torch.Generator: ": seed the procs with torch.manual_seed, and load data under no_mesh",
    torch.UntypedStorage: ": load or copy local tensors under monarch.no_mesh.activate()",
}
_NORMS = "aten::native_layer_norm", "aten::native_batch_norm", "aten::native_group_norm"
_FILLS = "aten::fill_", "aten::masked_fill_", "aten::full_like", "aten::scalar_tensor"
_lock = threading.RLock()  # for torch's fake mode, and for what the queues remember


class OperatorTraits(NamedTuple):
    """The traits of an operator are what its schema tells about all of its calls."""

    takes_immediates: bool  # the values of its numbers change no layout, so one inference serves
    sees_storage: bool  # the inference depends on its arguments' offsets and storage sizes
    written: frozenset[str]  # the names of the arguments that it changes
    argument_names: tuple[str, ...]


@functools.cache
def traits_of(op: Any) -> OperatorTraits:
    schema = schema_of(op)
    written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    if "batch_norm" in schema.name and "backward" not in schema.name:
        written |= {"running_mean", "running_var"}
    gives_view = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
    resizes = torch.Tag.inplace_view in op.tags or any(a.is_out for a in schema.arguments)
    is_elementwise = torch.Tag.pointwise in op.tags or schema.name in _FILLS
    return OperatorTraits(
        is_elementwise or schema.name.startswith(ELEMENTWISE_LIST_PREFIXES),
        gives_view or resizes or any(part in schema.name for part in _SEE_STORAGE),
        frozenset(written),
        tuple(argument.name for argument in schema.arguments),
    )


def uses_offsets(op: Any) -> bool:
    """Tells whether the operator's result depends on where a view lies in its storage."""
    return any(part in schema_of(op).name for part in _USE_OFFSETS)


def operands_of(op: Any, args: Any, kwargs: Any) -> list[Operand]:
    """Returns the tensors among an operator's arguments, both local and distributed."""
    traits = traits_of(op)
    named = [*zip(traits.argument_names, args, strict=False), *kwargs.items()]
    # Batch normalisation changes its statistics only in training, which is its sixth argument.
    is_evaluating = len(named) > 5 and named[5] == ("training", False)
    written = frozenset() if is_evaluating else traits.written
    return [
        (name, leaf, name in written)
        for name, value in named
        for leaf in leaves_of(value)
        if isinstance(leaf, torch.Tensor)
    ]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuilds nested dicts, lists and tuples, with the function applied to all else."""
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


@functools.cache
def _fake_mode() -> Any:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # that cache has no bound
    # The mode would log each error that it raises.
    FAKE_TENSOR_LOGGER.addFilter(
        lambda record: not (mode.enter_stack and record.levelno == logging.ERROR)
    )
    return mode


@contextlib.contextmanager
def fake_tensors() -> Iterator[Callable[[StridedLayout], torch.Tensor]]:
    """Makes all new tensors of the block fake. It gives a function that makes one of a layout."""

    def make_fake(layout: StridedLayout) -> torch.Tensor:
        with no_dispatch_modes():
            return FakeTensor(_fake_mode(), layout.empty("meta"), layout.device)

    with (
        _lock,
        no_dispatch_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        _fake_mode(),
    ):
        yield make_fake


def infer(queue: InstructionQueue, op: Any, args: Any, kwargs: Any) -> None:
    """Infers an operator's results for these arguments, and tells the queue and its workers."""
    with _lock:
        _infer(queue, op, args, kwargs)


def _infer(queue: InstructionQueue, op: Any, args: Any, kwargs: Any) -> None:
    operands = operands_of(op, args, kwargs)
    patterns = [_pattern(op, value) for value in (*args, *kwargs.values())]
    inputs: list[Any] = []
    with fake_tensors() as make_fake:

        def to_fake(value: Any) -> Any:
            if not isinstance(value, TensorProxy):
                return value
            inputs.append(make_fake(value._ref.layout))
            return inputs[-1]

        fake_args, fake_kwargs = map_leaves(to_fake, (args, kwargs))
        result = _with_norm_dtypes_corrected(op, inputs, _run(op, fake_args, fake_kwargs))
        changed = []  # the inputs whose layouts it changes
        for index, (_, tensor, is_written) in enumerate(operands):
            if is_written and (layout := StridedLayout.of(inputs[index])) != tensor._ref.layout:
                changed.append((index, layout))
        indices = {id(tensor): index for index, tensor in enumerate(inputs)}
        outputs: list[tuple[int, StridedLayout, int]] = []
        for position, leaf in enumerate(leaves_of(result)):
            if isinstance(leaf, torch.Tensor) and id(leaf) not in indices:
                indices[id(leaf)] = len(inputs) + len(outputs)
                outputs.append((position, StridedLayout.of(leaf), base_of(leaf, inputs)))

    def to_index(leaf: Any) -> Any:
        return _TensorIndex(indices[id(leaf)]) if isinstance(leaf, torch.Tensor) else leaf

    assemble = _assembler(map_leaves(to_index, result), len(inputs), changed)
    if queue.inference_count >= _INFERENCES_MAX and not issue_state.recorder:
        queue.forget_inferences()
    queue.inference_count += 1
    expected = [(at, layout if base == NO_BASE else None) for at, layout, base in outputs]
    definition = str(op), defining_module_of(op), patterns, tuple(kwargs), expected
    # Views at different offsets share one definition, so that a recording serves them all.
    key = repr((definition, [tensor._ref.layout.view_key() for _, tensor, _ in operands]))
    if key not in queue.operator_ids:
        queue.operator_ids[key] = new_id()
        queue.before.append(make_command(define_operator, queue.operator_ids[key], *definition))
    written = [is_written for _, _, is_written in operands]
    layouts = [(native_layout(layout), base) for _, layout, base in outputs]
    queue.native.learn(op, args, kwargs, queue.operator_ids[key], written, layouts, assemble)


def _with_norm_dtypes_corrected(op: Any, inputs: list[Any], result: Any) -> Any:
    """Corrects the dtypes that torch infers for a normalisation under autocast on the CPU.

    Its statistics are as precise as its weights, and its input's gradient as coarse as its input.
    """
    is_mixed = len({each.dtype for each in inputs}) > 1 and inputs[0].is_cpu
    if is_mixed and schema_of(op).name in _NORMS:
        return result[0], *(each.float() for each in result[1:])
    if (
        is_mixed
        and schema_of(op).name.removesuffix("_backward") in _NORMS
        and result[0] is not None
    ):
        return result[0].to(inputs[1].dtype), *result[1:]
    return result


class _TensorIndex(int):
    """This stands in a result for a tensor, by its index among the inputs and then the outputs."""


def _assembler(
    skeleton: Any, input_count: int, changed: list[tuple[int, StridedLayout]]
) -> Callable[[list[TensorProxy]], Any] | None:
    """Returns the function that builds a call's result from its inputs and outputs.

    It is None if the result is simply the one output.
    """

    def assemble(tensors: list[TensorProxy]) -> Any:
        for index, layout in changed:
            change_layout(tensors[index], layout)
        return map_leaves(lambda x: tensors[x] if type(x) is _TensorIndex else x, skeleton)

    if type(skeleton) is not _TensorIndex or changed:
        return assemble
    return None if skeleton == input_count else operator.itemgetter(skeleton)


def _pattern(op: Any, value: Any) -> Any:
    """Returns an argument with placeholders for what each instruction supplies.

    They are `...` for a tensor, and `int` or `float` for a number. Native code looks for them in
    lists, so a sequence that has none becomes a tuple.
    """
    if isinstance(value, list | tuple):
        items = [_pattern(op, item) for item in value]
        has_placeholders = any(type(item) is list or item in (..., int, float) for item in items)
        return items if has_placeholders else tuple(items)
    if isinstance(value, TensorProxy):
        return ...
    is_number = type(value) is float or (type(value) is int and -(2**63) <= value < 2**63)
    if is_number and traits_of(op).takes_immediates:
        return type(value)
    if value is None or type(value) in _CONSTANT_TYPES:
        return value
    hint = _HINTS.get(type(value), "")
    raise TypeError(f"{op} cannot take a {type(value).__name__} with distributed tensors{hint}")


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        return op(*args, **kwargs)
    except DATA_DEPENDENT_ERRORS:
        cause = "what it gives depends on its elements, which the controller does not have"
    except UNSUPPORTED_ERRORS:
        cause = "torch cannot tell the shapes of its results without running it"
    raise NotImplementedError(
        f"{op} cannot run on distributed tensors: {cause}. Call it in a monarch.remote function"
    )
