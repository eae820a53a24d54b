"""Turns torch's operators into instructions. The native side does those that it has seen before."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from monarch._native import issue, issue_on
from monarch.tensor_engine._controller import engine, fetch, random, shape_inference
from monarch.tensor_engine._controller.engine import Holds, follow_settings, turns
from monarch.tensor_engine._controller.mesh import active_mesh
from monarch.tensor_engine._controller.shape_inference import mapped, tensors_of
from monarch.tensor_engine._controller.streams import get_active_stream
from monarch.tensor_engine._controller.tasks import (
    Use,
    in_backward,
    known_value,
    lift,
    place_of,
    remember,
)
from monarch.tensor_engine._controller.tensor import Tensor, relayout
from monarch.tensor_engine._worker.worker import leaves_of

aten = torch.ops.aten
_get_default_dtype, _is_inferring = torch.get_default_dtype, torch.is_inference_mode_enabled
_depending_on_settings: set[int] = set()  # the ids of such operators, which are quicker to hash


def dispatch(_: object, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
    if _is_inferring():  # its tensors could not be views of others
        with torch.inference_mode(False), torch._C._AutoDispatchBelowADInplaceOrView():
            return dispatch(_, op, types, args, kwargs)
    if id(op) in _depending_on_settings or _get_default_dtype() is not engine.procs_dtype:
        follow_settings()
    if turns.holder is None or turns.is_held_here():
        result = issue(op, args, kwargs)
        if result is not NotImplemented:
            return result
    return _look_closer(op, args, kwargs or {})


def _look_closer(op: Any, args: Any, kwargs: Any) -> Any:
    uses = tensors_of(op, args, kwargs)
    if not any(isinstance(tensor, Tensor) for _, tensor, _ in uses):
        # In a backward pass, the active mesh need not be the one that a new tensor is for.
        active = active_mesh()
        if active is None or (in_backward() and not random.is_recomputing()):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            return lift(args[0], active, get_active_stream())
        if uses or not any("Tensor" in str(each.type) for each in op._schema.returns):
            return op(*args, **kwargs)
    if _is_composite(op):
        with Mode():  # type: ignore[no-untyped-call]
            return op.decompose(*args, **kwargs)
    if torch.Tag.pointwise not in op.tags and not op.is_view:
        _depending_on_settings.add(id(op))
    with turns.shared():
        return _issue(op, uses, args, kwargs)


def _issue(op: Any, uses: list[Use], args: Any, kwargs: Any) -> Any:
    values = [known_value(each) if isinstance(each, Tensor) else each for _, each, _ in uses]
    is_known = all(each is not None for each in values) and not _is_random(op)
    if torch.Tag.data_dependent_output in op.tags:
        if is_known and not Holds.recording:
            return _locally(op, args, kwargs)
        return fetch.agreed(str(op), fetch.call_operator, (str(op), *args), kwargs)
    own_args, own_kwargs = _with_strays_moved(uses, args, kwargs)
    own_uses = tensors_of(op, own_args, own_kwargs)
    mesh, stream = place_of(op, own_uses)
    if op is aten.set_.source_Tensor:
        args[0]._ref = args[1].detach()._ref
        relayout(args[0], args[0]._ref.layout)
        return args[0]
    lane = mesh._engine.lane(stream)
    lane.admit(mesh)
    result: Any = issue_on(op, own_args, own_kwargs, lane.native, mesh)
    if result is NotImplemented:
        shape_inference.learn(lane, op, own_args, own_kwargs)
        result = issue_on(op, own_args, own_kwargs, lane.native, mesh)
    if Holds.recording:
        made = [each._ref for each in leaves_of(result) if isinstance(each, Tensor)]
        Holds.recording.note([each for _, each, _ in own_uses], made)
        Holds.recording.surroundings.has_offsets |= shape_inference.uses_offsets(op)
    written = [tensor for _, tensor, is_written in uses if is_written]
    if written and is_known and torch.Tag.inplace_view not in op.tags:
        _locally(op, args, kwargs)
    elif op is aten.scalar_tensor.default and result.device.type == "cpu":
        remember(result, op(*args, **kwargs))
    else:
        for tensor in written:
            tensor._ref.storage.is_watched = False
    return result


def _is_composite(op: Any) -> bool:
    """Torch hands such an operator over whole only in inference mode."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(has(op.name(), "CompositeImplicitAutograd") and not has(op.name(), "CPU"))


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _locally(op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = mapped(lambda x: known_value(x) if isinstance(x, Tensor) else x, (args, kwargs))
    return op(*args, **kwargs)


def _with_strays_moved(uses: list[Use], args: Any, kwargs: Any) -> Any:
    """Torch makes scalars, indices and the zeros of a backward pass without knowing where."""
    ours = [tensor for _, tensor, _ in uses if isinstance(tensor, Tensor)]
    if not ours:
        return args, kwargs
    home = next((tensor for tensor in ours if known_value(tensor) is None), ours[0])
    stream = home.stream if in_backward() else get_active_stream()
    moved = {}
    for name, tensor, is_written in uses:
        if isinstance(tensor, Tensor):
            value = (
                None if (tensor.mesh, tensor.stream) == (home.mesh, stream) else known_value(tensor)
            )
        else:
            value = None if tensor.requires_grad else tensor
        is_torchs = not tensor.dim() or name == "indices" or in_backward()
        if value is not None and is_torchs and not is_written:
            moved[id(tensor)] = lift(value, home.mesh, stream)
    return mapped(lambda each: moved.get(id(each), each), (args, kwargs))


class Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Catches the operators that have no distributed tensor, such as factories."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, and wrap each call

    __torch_dispatch__ = dispatch


class _Catchers(threading.local):
    count = 0  # the blocks of several tasks may end in any order
    mode = contextlib.ExitStack()


_catchers = _Catchers()


def catch_factories() -> Callable[[], None]:
    """In this thread, until the result is called."""
    if not any(isinstance(mode, Mode) for mode in _get_current_dispatch_mode_stack()):
        outer = _catchers.count, _catchers.mode
        _catchers.count, _catchers.mode = 0, contextlib.ExitStack()
        _catchers.mode.callback(vars(_catchers).update, count=outer[0], mode=outer[1])
        _catchers.mode.enter_context(Mode())  # type: ignore[no-untyped-call]
    _catchers.count += 1
    return _release_factories


def _release_factories() -> None:
    _catchers.count -= 1
    if not _catchers.count:
        _catchers.mode.close()


random.follow_torch()
Tensor.__torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
