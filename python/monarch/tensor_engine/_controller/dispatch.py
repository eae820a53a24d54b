"""This module catches torch's operators, and issues an instruction for each.

The fast path is native code, which issues an operator that it has seen with the same layouts. All
else takes the slow path here.
"""

import threading
from typing import Any

import torch

from monarch._native import issue, issue_on
from monarch._torch.autograd import in_backward
from monarch._torch.dispatch import TorchDispatchMode, below_autograd, dispatch_modes
from monarch._torch.operators import is_composite, schema_of
from monarch.tensor_engine._arguments import Operand
from monarch.tensor_engine._controller.constants import copy_to_procs, known_value, set_known_value
from monarch.tensor_engine._controller.engine import issue_lock, sync_settings
from monarch.tensor_engine._controller.fetch import fetch_common_value
from monarch.tensor_engine._controller.instruction_queue import issue_state
from monarch.tensor_engine._controller.placement import (
    active_mesh,
    placement_of,
    thread_state,
)
from monarch.tensor_engine._controller.proxy import TensorProxy, change_layout
from monarch.tensor_engine._controller.shape_inference import (
    infer,
    map_leaves,
    operands_of,
    uses_offsets,
)
from monarch.tensor_engine._controller.streams import get_active_stream
from monarch.tensor_engine._worker.commands import leaves_of
from monarch.tensor_engine._worker.fetch import call_operator

aten = torch.ops.aten
# The fast path calls these for every operator.
_get_default_dtype = torch.get_default_dtype
_is_inference_mode_enabled = torch.is_inference_mode_enabled
# These operators may depend on torch's global settings. Their ids are quicker to hash than they.
_settings_dependent_ids: set[int] = set()


def dispatch(_: object, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
    """This is the `__torch_dispatch__` of both `Tensor` and `FactoryMode`."""
    if _is_inference_mode_enabled():  # its tensors could not be views of others
        with torch.inference_mode(False), below_autograd():
            return dispatch(_, op, types, args, kwargs)
    if id(op) in _settings_dependent_ids or _get_default_dtype() is not issue_state.default_dtype:
        sync_settings()
    if issue_lock.holder is None or issue_lock.is_held_here():
        result = issue(op, args, kwargs)
        if result is not NotImplemented:
            return result
    return _slow_path(op, args, kwargs or {})


def _slow_path(op: Any, args: Any, kwargs: Any) -> Any:
    operands = operands_of(op, args, kwargs)
    if not any(isinstance(tensor, TensorProxy) for _, tensor, _ in operands):
        # In a backward pass, the active mesh need not be the one that a new tensor is for.
        mesh = active_mesh()
        if mesh is None or (in_backward() and not thread_state.recomputations):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # from `torch.tensor`
            return copy_to_procs(args[0], mesh, get_active_stream())
        if operands or not any("Tensor" in str(each.type) for each in schema_of(op).returns):
            return op(*args, **kwargs)
    if is_composite(op):  # we see such an operator only in inference mode
        with FactoryMode():  # type: ignore[no-untyped-call]
            return op.decompose(*args, **kwargs)
    if torch.Tag.pointwise not in op.tags and not op.is_view:
        _settings_dependent_ids.add(id(op))
    with issue_lock.shared():
        return _issue(op, operands, args, kwargs)


def _issue(op: Any, operands: list[Operand], args: Any, kwargs: Any) -> Any:
    is_known = torch.Tag.nondeterministic_seeded not in op.tags and all(
        _local_value(tensor) is not None for _, tensor, _ in operands
    )
    if torch.Tag.data_dependent_output in op.tags:
        if is_known and not issue_state.recorder:
            return _run_on_known_values(op, args, kwargs)
        return fetch_common_value(str(op), call_operator, (str(op), *args), kwargs)
    sent_args, sent_kwargs = _with_implicit_tensors_copied(operands, args, kwargs)
    sent_operands = operands_of(op, sent_args, sent_kwargs)
    mesh, stream = placement_of(op, sent_operands)
    if op is aten.set_.source_Tensor:
        args[0]._ref = args[1].detach()._ref
        change_layout(args[0], args[0]._ref.layout)
        return args[0]
    queue = mesh._engine.queue(stream)
    queue.prepare(mesh)
    result: Any = issue_on(op, sent_args, sent_kwargs, queue.native, mesh)
    if result is NotImplemented:
        infer(queue, op, sent_args, sent_kwargs)
        result = issue_on(op, sent_args, sent_kwargs, queue.native, mesh)
    if recorder := issue_state.recorder:
        outputs = [leaf._ref for leaf in leaves_of(result) if isinstance(leaf, TensorProxy)]
        recorder.note_instruction([tensor for _, tensor, _ in sent_operands], outputs)
        if uses_offsets(op):
            recorder.note_use_of_offsets()
    # The values that the controller knows are kept up to date, or else forgotten.
    written = [tensor for _, tensor, is_written in operands if is_written]
    if written and is_known and torch.Tag.inplace_view not in op.tags:
        _run_on_known_values(op, args, kwargs)
    elif op is aten.scalar_tensor.default and result.device.type == "cpu":
        set_known_value(result, op(*args, **kwargs))
    else:
        for tensor in written:
            tensor._ref.storage.is_watched = False
    return result


def _local_value(argument: Any) -> Any:
    return known_value(argument) if isinstance(argument, TensorProxy) else argument


def _run_on_known_values(op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_leaves(_local_value, (args, kwargs))
    return op(*args, **kwargs)


def _with_implicit_tensors_copied(operands: list[Operand], args: Any, kwargs: Any) -> Any:
    """Copies the tensors that torch has made by itself to where the other operands are.

    Those are scalars, indices and the zeros of a backward pass, for which torch knows no mesh.
    """
    proxies = [tensor for _, tensor, _ in operands if isinstance(tensor, TensorProxy)]
    if not proxies:
        return args, kwargs
    anchor = next((tensor for tensor in proxies if known_value(tensor) is None), proxies[0])
    mesh = anchor.mesh
    stream = anchor.stream if in_backward() else get_active_stream()
    copies = {}
    for name, tensor, is_written in operands:
        if isinstance(tensor, TensorProxy):
            is_in_place = tensor.mesh is mesh and tensor.stream is stream
            value = None if is_in_place else known_value(tensor)
        else:
            value = None if tensor.requires_grad else tensor
        is_implicit = not tensor.dim() or name == "indices" or in_backward()
        if value is not None and is_implicit and not is_written:
            copies[id(tensor)] = copy_to_procs(value, mesh, stream)
    return map_leaves(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))


class FactoryMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """This mode catches operators that are given no distributed tensor, such as `torch.ones`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, and wrap each call

    __torch_dispatch__ = dispatch


class _ModeUse:
    """This counts the activations that rely on one entered `FactoryMode`.

    They are counted because the blocks of several asyncio tasks may end in any order.
    """

    def __init__(self, mode: Any, outer: "_ModeUse | None") -> None:
        self.mode = mode
        self.outer = outer  # torch had hidden its mode, as it does inside a dispatch
        self.count = 0


class _ModeState(threading.local):
    """This holds a thread's innermost use of the mode."""

    use: _ModeUse | None = None


_mode_state = _ModeState()


def acquire_factory_mode() -> None:
    """Keeps `FactoryMode` entered in this thread, until `release_factory_mode`."""
    use = _mode_state.use
    if not any(isinstance(mode, FactoryMode) for mode in dispatch_modes()):
        use = _mode_state.use = _ModeUse(FactoryMode(), use)  # type: ignore[no-untyped-call]
        use.mode.__enter__()
    if use:  # otherwise the mode is inherited from another thread, as in a backward pass
        use.count += 1


def release_factory_mode() -> None:
    if use := _mode_state.use:
        use.count -= 1
        if not use.count:
            use.mode.__exit__(None, None, None)
            _mode_state.use = use.outer
