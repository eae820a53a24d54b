"""Learns what an operator gives for arguments of some layouts, by running it without elements."""

import contextlib
import functools
import logging
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import _disable_current_modes

from monarch.tensor_engine._controller.engine import Holds, Lane, numbers
from monarch.tensor_engine._controller.tensor import Tensor, native_layout, relayout
from monarch.tensor_engine._layout import Layout
from monarch.tensor_engine._worker.worker import define_operator, leaves_of

# That a stream remembers. Then it begins again.
_INFERENCES_MAX = 16384
_PLAIN = (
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
# They give views, or look at a whole storage, though their schemas do not say so.
_SEE_STORAGE = "as_strided", "unsafe_", "_scatter", "resize", "set_"
_HINTS = {
    torch.Generator: ": seed the procs with torch.manual_seed, and load data under no_mesh",
    torch.UntypedStorage: ": load or copy local tensors under monarch.no_mesh.activate()",
}
_NORMS = "aten::native_layer_norm", "aten::native_batch_norm", "aten::native_group_norm"
_FILLS = "aten::fill_", "aten::masked_fill_", "aten::full_like", "aten::scalar_tensor"
_lock = threading.RLock()  # for torch's fake mode, and for what the streams know


class Traits(NamedTuple):
    takes_immediates: bool  # the values of its numbers change no layout
    sees_storage: bool
    written: frozenset[str]
    names: tuple[str, ...]


@functools.cache
def traits_of(op: Any) -> Traits:
    schema = op._schema
    written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    if "batch_norm" in schema.name and "backward" not in schema.name:
        written |= {"running_mean", "running_var"}
    gives_view = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
    resizes = torch.Tag.inplace_view in op.tags or any(a.is_out for a in schema.arguments)
    is_elementwise = torch.Tag.pointwise in op.tags or schema.name in _FILLS
    return Traits(
        is_elementwise or schema.name.startswith(("aten::_foreach_", "aten::_fused_adam")),
        gives_view or resizes or any(part in schema.name for part in _SEE_STORAGE),
        frozenset(written),
        tuple(argument.name for argument in schema.arguments),
    )


def tensors_of(op: Any, args: Any, kwargs: Any) -> list[tuple[str, Any, bool]]:
    """Each with its argument's name, and whether it is written."""
    traits = traits_of(op)
    named = [*zip(traits.names, args, strict=False), *kwargs.items()]
    written = frozenset() if ("training", False) in named[5:6] else traits.written
    return [
        (name, leaf, name in written)
        for name, value in named
        for leaf in leaves_of(value)
        if isinstance(leaf, torch.Tensor)
    ]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [mapped(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value)


@functools.cache
def _mode() -> Any:
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # it has no bound
    # It logs each error that it raises.
    fake_tensor.log.addFilter(
        lambda record: not (mode.enter_stack and record.levelno == logging.ERROR)
    )
    return mode


@contextlib.contextmanager
def without_elements() -> Iterator[Callable[[Layout], torch.Tensor]]:
    """Gives a maker of tensors that have none, as all that are made in the block do."""

    def fake(layout: Layout) -> torch.Tensor:
        with _disable_current_modes():
            return fake_tensor.FakeTensor(_mode(), layout.empty("meta"), layout.device)

    with _lock, _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), _mode():
        yield fake


def base_of(output: torch.Tensor, inputs: list[Any]) -> int:
    """The index of the input whose memory it shares, or -1."""
    own = output.untyped_storage()._cdata
    storages = (isinstance(each, torch.Tensor) and each.untyped_storage()._cdata for each in inputs)
    return next((index for index, storage in enumerate(storages) if storage == own), -1)


def learn(lane: Lane, op: Any, args: Any, kwargs: Any) -> None:
    """Tells the lane and its workers."""
    with _lock:
        _learn(lane, op, args, kwargs)


def _learn(lane: Lane, op: Any, args: Any, kwargs: Any) -> None:
    inputs = tensors_of(op, args, kwargs)
    patterns = [_pattern(op, value) for value in (*args, *kwargs.values())]
    fakes: list[Any] = []
    with without_elements() as fake:

        def stand_in(value: Any) -> Any:
            if isinstance(value, Tensor):
                fakes.append(value := fake(value._ref.layout))
            return value

        result = _corrected(op, fakes, _run(op, *mapped(stand_in, (args, kwargs))))
        changed = [
            (index, layout)
            for index, (_, tensor, is_written) in enumerate(inputs)
            if is_written and (layout := Layout.of(fakes[index])) != tensor._ref.layout
        ]
        places = {id(each): index for index, each in enumerate(fakes)}
        outputs: list[tuple[int, Layout, int]] = []
        for place, leaf in enumerate(leaves_of(result)):
            if isinstance(leaf, torch.Tensor) and id(leaf) not in places:
                places[id(leaf)] = len(fakes) + len(outputs)
                outputs.append((place, Layout.of(leaf), base_of(leaf, fakes)))
    shape = mapped(lambda x: _Place(places[id(x)]) if isinstance(x, torch.Tensor) else x, result)
    if lane.inferences >= _INFERENCES_MAX and not Holds.recording:
        lane.forget_inferences()
    lane.inferences += 1
    expected = [(place, None if base >= 0 else layout) for place, layout, base in outputs]
    definition = str(op), _module_of(op), patterns, tuple(kwargs), expected
    # Views of different places are one form, so that a recording serves them all.
    key = repr((definition, [tensor._ref.layout[:6] for _, tensor, _ in inputs]))
    if (form := lane.forms.get(key)) is None:
        form = lane.forms[key] = next(numbers)
        lane.before.append((define_operator, form, *definition))
    written = [is_written for _, _, is_written in inputs]
    made = [(native_layout(layout), base) for _, layout, base in outputs]
    lane.native.learn(op, args, kwargs, form, written, made, _assembler(shape, len(fakes), changed))


def _corrected(op: Any, inputs: list[Any], result: Any) -> Any:
    """Under autocast on the CPU, a norm's statistics are as precise as its weights, and
    its input's gradient as coarse as its input. Torch's inference mixes them up."""
    is_mixed = len({each.dtype for each in inputs}) > 1 and inputs[0].is_cpu
    if is_mixed and op._schema.name in _NORMS:
        return result[0], *(each.float() for each in result[1:])
    if is_mixed and op._schema.name.removesuffix("_backward") in _NORMS and result[0] is not None:
        return result[0].to(inputs[1].dtype), *result[1:]
    return result


def _module_of(op: Any) -> str:
    """Whose import defines a custom operator."""
    custom = torch._library.custom_ops.OPDEFS.get(op.name())
    return getattr(custom and custom._init_fn, "__module__", "torch")


def uses_offsets(op: Any) -> bool:
    """Whether its result depends on where a view lies in its storage."""
    return any(part in op._schema.name for part in _SEE_STORAGE if part != "unsafe_")


class _Place(int):
    """Among the inputs and then the outputs."""


def _assembler(shape: Any, inputs: int, changed: list[tuple[int, Layout]]) -> Any:
    def assemble(tensors: list[Tensor]) -> Any:
        for index, layout in changed:
            relayout(tensors[index], layout)
        return mapped(lambda leaf: tensors[leaf] if type(leaf) is _Place else leaf, shape)

    if type(shape) is not _Place or changed:
        return assemble
    return None if shape == inputs else operator.itemgetter(shape)


def _pattern(op: Any, value: Any) -> Any:
    """With gaps for what each call supplies, as the native side finds them."""
    if isinstance(value, list | tuple):
        items = [_pattern(op, item) for item in value]
        return (
            items if any(type(i) is list or i in (..., int, float) for i in items) else tuple(items)
        )
    if isinstance(value, Tensor):
        return ...
    is_number = type(value) is float or (type(value) is int and -(2**63) <= value < 2**63)
    if is_number and traits_of(op).takes_immediates:
        return type(value)
    if value is None or type(value) in _PLAIN:
        return value
    hint = _HINTS.get(type(value), "")
    raise TypeError(f"{op} cannot take a {type(value).__name__} with distributed tensors{hint}")


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        return op(*args, **kwargs)
    except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
        cause = "what it gives depends on its elements, which the controller does not have"
    except (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException):
        cause = "torch cannot tell the shapes of its results without running it"
    raise NotImplementedError(
        f"{op} cannot run on distributed tensors: {cause}. Call it in a monarch.remote function"
    )
