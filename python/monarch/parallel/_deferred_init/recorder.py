"""Runs torch code on the meta device, while recording enough to compute any of its values later.

Its tensors claim the device that they would have had, so libraries take their ordinary paths.
"""

import copy
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from monarch._base.errors import UsageError
from monarch.parallel._deferred_init.replay import (
    Operation,
    RecordedStorage,
    View,
    laid_out,
    state_after,
    value_of,
)

aten = torch.ops.aten

_OVERWRITERS = {aten.uniform_, aten.normal_, aten.fill_, aten.zero_, aten.copy_}
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# They update their running statistics, though their schemas do not say so.
_BATCH_NORMS = {aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm}
_TRIED_BYTES_MAX = 1 << 28
_COPIED_BYTES_MAX = 1 << 20  # a larger tensor from outside, such as a mapped file, is only read


class _Hold:
    """Shared by the storages of all tensors of one cell, and so gone with the last of them."""

    def __init__(self, cell: RecordedStorage, recorder: "OpRecorder") -> None:
        self.cell, self.recorder = cell, recorder

    def __del__(self) -> None:
        self.cell.freed_at = len(self.recorder.operations)


class DeferredTensor(Tensor):
    """After its tape has closed, it computes its values when something first uses them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tensors = pytree.tree_leaves((args, kwargs))
        recorder = next(
            _hold_of(each).recorder for each in tensors if isinstance(each, DeferredTensor)
        )
        if recorder.is_open:  # on another thread
            return recorder.__torch_dispatch__(func, types, args, kwargs)
        args, kwargs = pytree.tree_map_only(
            DeferredTensor, DeferredTensor._settled, (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def _settled(self) -> Tensor:
        view = _hold_of(self).recorder.view(self)
        if view.cell.replaced:
            raise UsageError(
                f"the model keeps {view.cell.replaced}, or a view of it, outside its module, where "
                "it cannot be split. Read it from the module in forward()"
            )
        view.cell.known[view.version] = (value := value_of(view)).untyped_storage()
        return value

    def _value(self) -> Tensor:
        return value_of(_hold_of(self).recorder.read(self))

    def tolist(self) -> Any:
        with _disable_current_modes():
            return self._value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a change would not be recorded."""
        with _disable_current_modes():
            array = self._value().numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> int:
        raise RuntimeError("a tensor on the meta device has no data_ptr()")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self) | {"_notes": {}}, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _disable_current_modes():
            return self._value().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


def _hold_of(tensor: Tensor) -> Any:
    """On the storage, because `parameter.data = other` replaces nothing else."""
    return getattr(tensor.untyped_storage(), "_hold", None)


def notes_of(tensor: Tensor) -> dict[str, Any]:
    notes: dict[str, Any] = vars(tensor).setdefault("_notes", {})
    return notes


class OpRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
        self.is_open = False
        #: Gives the mark for each operation, and for the tensors that it makes.
        self.place: Callable[[], Any] = lambda: None
        self.remembers = False
        self._sources: dict[int, tuple[UntypedStorage, _Hold]] = {}
        self._changed_outside: list[weakref.ref[Tensor]] = []
        # A generator is not advanced. It gets a seed that stands for its state after that draw.
        self._draws: dict[int, Operation] = {}

    def __enter__(self) -> "OpRecorder":
        self.is_open = True
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self.is_open = False
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def settle_outsiders(self) -> None:
        """Brings real tensors and the user's own generators up to date with what was recorded."""
        for tensor in (each() for each in self._changed_outside):
            if tensor is not None and not _hold_of(tensor):
                view = self.view(tensor)
                view.cell.known[0] = view.cell.known[0].clone()  # type: ignore[no-untyped-call]
                tensor.detach().copy_(value_of(view))
        for seed, draw in self._draws.items():
            own = draw.arguments[1].get("generator")
            if own is not None and own.initial_seed() == seed:
                own.set_state(state_after(draw))

    def view(self, tensor: Tensor) -> View:
        cell = self._hold(tensor).cell
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return View(
            cell,
            len(cell.writes),
            tensor.dtype,
            *layout,
            tensor.is_conj(),
            tensor.is_neg(),
            notes_of(tensor),
        )

    def read(self, tensor: Tensor) -> View:
        """Notes that Python has looked at its values."""
        view = self.view(tensor)
        self._note(aten._local_scalar_dense.default, ((view,), {}), [view]).reads = [view]
        return view

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs or {}))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if func.namespace != "aten" and not tensors:
            return func(*args, **kwargs or {})
        if func.overloadpacket is aten.set_ and len(args) > 1:
            return self._set(func, *args, **kwargs or {})
        if any(each.layout is not torch.strided or each.is_quantized for each in tensors):
            return self._for_real(func, leaves, structure)
        if any(type(each).__torch_dispatch__ not in _PLAIN_DISPATCH for each in tensors):
            return NotImplemented
        views = [self.view(each) if isinstance(each, Tensor) else each for each in leaves]
        inputs = [each for each in views if isinstance(each, View)]
        operation = self._note(func, pytree.tree_unflatten(views, structure), inputs)
        device = _device_of(func, operation)
        metas = {view: view.on(view.cell.meta) for view in inputs}
        on_meta = [metas[each] if isinstance(each, View) else each for each in views]
        meta_args, meta_kwargs = pytree.tree_unflatten(on_meta, structure)
        if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
            meta_kwargs["device"] = torch.device("meta")
            meta_kwargs.pop("pin_memory", None)
        if (kwargs or {}).get("layout", torch.strided) not in (None, torch.strided):
            return self._for_real(func, leaves, structure)
        _note_effects(func, operation)
        if torch.Tag.nondeterministic_seeded in func.tags and device.type != "meta":
            self._draw(operation, device)

        real = None
        try:
            result = func(*meta_args, **meta_kwargs)
        except Exception as error:
            # A meta kernel may also refuse what the CPU's takes.
            is_small = sum(view.nbytes for view in inputs) <= _TRIED_BYTES_MAX
            if not (
                is_small or isinstance(error, NotImplementedError) or _NEED_VALUES & {*func.tags}
            ):
                raise
            if operation.changes or device.type == "meta":
                raise
            real = self._for_real(func, leaves, structure)
            if not all(map(_is_dense, pytree.tree_leaves(real))):
                return real
            result = pytree.tree_map(lambda each: torch.empty_like(each, device="meta"), real)

        results, shape = pytree.tree_flatten(result)
        given = {id(meta): tensor for meta, tensor in zip(metas.values(), tensors, strict=True)}
        holds = {view.cell.meta._cdata: t for view, t in zip(inputs, tensors, strict=True)}
        for position, meta in enumerate(results):
            if not isinstance(meta, Tensor):
                continue
            if id(meta) in given and func is not aten.lift_fresh.default:
                results[position] = _reshaped(given[id(meta)], meta)
            elif device.type == "meta":
                pass
            elif (base := holds.get(meta.untyped_storage()._cdata)) is not None:
                results[position] = self._wrap(meta, self._hold(base))
            else:
                cell = RecordedStorage(meta.untyped_storage(), device, remembers=self.remembers)
                results[position] = self._wrap(meta, _Hold(cell, self))
                if func.overloadpacket not in _UNINITIALISED:
                    cell.writes.append(operation)
                view = operation.outputs[position] = self.view(results[position])
                if real is not None:
                    cell.known[1] = laid_out(pytree.tree_leaves(real)[position], view)
        for cell in {view.cell for view in operation.changes}:
            cell.writes.append(operation)
        for view, tensor in zip(inputs, tensors, strict=True):
            if view in operation.changes and not (_hold_of(tensor) or tensor.is_meta):
                self._changed_outside.append(weakref.ref(tensor))
        return pytree.tree_unflatten(results, shape)

    def _note(self, func: Any, arguments: Any, inputs: list[View]) -> Operation:
        self.operations.append(Operation(len(self.operations), func, arguments, inputs))
        self.operations[-1].place = self.place()
        return self.operations[-1]

    def _hold(self, tensor: Tensor) -> _Hold:
        return _hold_of(tensor) or self._source(tensor.untyped_storage())

    def _source(self, storage: UntypedStorage) -> _Hold:
        if storage._cdata not in self._sources:
            cell = RecordedStorage(UntypedStorage(storage.nbytes(), device="meta"), storage.device)  # type: ignore[no-untyped-call]
            if storage.device.type != "meta":
                with _disable_current_modes():
                    is_small = storage.nbytes() <= _COPIED_BYTES_MAX
                    cell.known[0] = storage.clone() if is_small else storage  # type: ignore[no-untyped-call]
            self._sources[storage._cdata] = storage, _Hold(cell, self)
        return self._sources[storage._cdata][1]

    def _wrap(self, meta: Tensor, hold: _Hold) -> Tensor:
        tensor: Any = Tensor._make_wrapper_subclass(
            DeferredTensor,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=hold.cell.device,
            storage_size=1 << 60,  # it has no memory, but any later layout must fit
        )
        torch._C._set_conj(tensor, meta.is_conj())
        torch._C._set_neg(tensor, meta.is_neg())
        tensor.untyped_storage()._hold = hold
        notes_of(tensor)["born"] = self.operations[-1].place
        return tensor  # type: ignore[no-any-return]

    def _set(self, func: Any, tensor: Tensor, source: Any, *args: Any, **kwargs: Any) -> Tensor:
        """This is how a mapped file becomes a tensor."""
        meta_source: Any
        if isinstance(source, Tensor):
            hold, meta_source = (
                self._hold(source),
                self.view(source).on(self._hold(source).cell.meta),
            )
        else:
            source = getattr(source, "_untyped_storage", source)
            hold = getattr(source, "_hold", None) or self._source(source)
            meta_source = hold.cell.meta
        meta = torch.empty(0, dtype=tensor.dtype, device="meta").set_(meta_source, *args, **kwargs)
        tensor.untyped_storage()._hold = hold  # type: ignore[attr-defined]
        return _reshaped(tensor, meta)

    def _draw(self, operation: Operation, device: torch.device) -> None:
        generator = operation.arguments[1].get("generator")
        if generator is None and device.type == "cuda":
            torch.cuda.init()  # type: ignore[no-untyped-call]
            generator = torch.cuda.default_generators[device.index]
        operation.generator = generator = generator or torch.default_generator
        operation.before = self._draws.get(generator.initial_seed()) or generator.get_state()
        self._draws[seed := secrets.randbits(63)] = operation
        generator.manual_seed(seed)

    def _for_real(self, func: Any, leaves: list[Any], structure: Any) -> Any:
        values = [value_of(self.read(each)) if _is_dense(each) else each for each in leaves]
        args, kwargs = pytree.tree_unflatten(values, structure)
        return func(*args, **kwargs)


_PLAIN_DISPATCH = Tensor.__torch_dispatch__, DeferredTensor.__torch_dispatch__


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized


def _device_of(func: Any, operation: Operation) -> torch.device:
    device = operation.arguments[1].get("device")
    if device is None:
        devices = [view.cell.device for view in operation.inputs] or [torch.device("cpu")]
        is_copy = func.overloadpacket is aten.copy_
        return next((each for each in devices if is_copy or each.type != "cpu"), devices[0])
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _note_effects(func: Any, operation: Operation) -> None:
    args, kwargs = operation.arguments
    if torch.Tag.inplace_view in func.tags or func.is_view:
        return
    for position, formal in enumerate(func._schema.arguments):
        is_statistic = func.overloadpacket in _BATCH_NORMS and formal.name.startswith("running")
        if (formal.alias_info and formal.alias_info.is_write) or (is_statistic and args[5]):
            given = args[position] if position < len(args) else kwargs.get(formal.name)
            operation.changes += [v for v in pytree.tree_leaves(given) if isinstance(v, View)]
    name = func.overloadpacket.__name__
    needs_no_values = name.endswith("_like") or name.startswith("new_")
    if needs_no_values or (func.overloadpacket in _OVERWRITERS and args[0].is_whole()):
        operation.reads = operation.inputs[1:]
    else:
        operation.reads = operation.inputs


def _reshaped(tensor: Tensor, meta: Tensor) -> Tensor:
    layout = meta.shape, meta.stride(), meta.storage_offset()
    if layout != (tensor.shape, tensor.stride(), tensor.storage_offset()):
        with no_dispatch():
            tensor.as_strided_(*layout)
    return tensor
