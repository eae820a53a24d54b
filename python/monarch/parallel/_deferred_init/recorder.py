"""This module runs torch code on the meta device, and records enough to compute its values later.

Its tensors claim the device that they would have had, so libraries take their ordinary paths.
"""

import copy
import functools
import secrets
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from monarch._base.errors import UsageError
from monarch._torch import pytree
from monarch._torch.dispatch import (
    DISABLED_TORCH_FUNCTION,
    TorchDispatchMode,
    make_wrapper_subclass,
    no_dispatch,
    no_dispatch_modes,
    no_torch_function,
)
from monarch._torch.operators import ITEM, schema_of
from monarch._torch.storage import storage_id, untyped
from monarch._torch.tensors import set_lazy_flags
from monarch.parallel._deferred_init.meta_kernels import MetaKernels
from monarch.parallel._deferred_init.replay import (
    Operation,
    RecordedStorage,
    View,
    map_arguments,
    state_after,
    value_of,
    with_layout_of,
)

_R = TypeVar("_R")

aten = torch.ops.aten

_OVERWRITERS = {aten.uniform_, aten.normal_, aten.fill_, aten.zero_, aten.copy_}
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These update their running statistics, though their schemas do not say so.
_BATCH_NORMS = {aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm}
#: If a meta kernel fails, the real one is tried on inputs of up to this size.
_TRIED_BYTES_MAX = 1 << 28
#: A real tensor is copied if it has up to this size. A larger one, as a mapped file, is only read.
_COPIED_BYTES_MAX = 1 << 20


class _StorageHandle:
    """All tensors of one recorded storage share a handle, which notes when the last is freed."""

    def __init__(self, storage: RecordedStorage, recorder: "OpRecorder") -> None:
        self.storage = storage
        self.recorder = recorder

    def __del__(self) -> None:
        self.storage.freed_at = len(self.recorder.operations)


class DeferredTensor(Tensor):
    """This tensor has no memory. Once recording has ended, its first use computes its values."""

    __torch_function__ = DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tensors = pytree.tree_leaves((args, kwargs))
        recorder = next(
            _handle_of(each).recorder for each in tensors if isinstance(each, DeferredTensor)
        )
        # The mode is not active on this thread, but another is recording.
        if recorder.is_open:
            return recorder.__torch_dispatch__(func, types, args, kwargs)
        args, kwargs = pytree.tree_map_only(
            DeferredTensor, DeferredTensor.materialized, (args, kwargs or {})
        )
        return func(*args, **kwargs)

    def materialized(self) -> Tensor:
        """Returns a real tensor, whose memory all later uses of this one share."""
        view = _handle_of(self).recorder.view(self)
        if view.storage.replaced:
            raise UsageError(
                f"the model keeps {view.storage.replaced}, or a view of it, outside its module, "
                "where it cannot be split. Read it from the module in forward()"
            )
        value = value_of(view)
        view.storage.known[view.version] = value.untyped_storage()
        return value

    def _read(self, convert: Callable[[Tensor], _R]) -> _R:
        with no_torch_function(), no_dispatch_modes():
            return convert(value_of(_handle_of(self).recorder.read(self)))

    def tolist(self) -> Any:
        return self._read(Tensor.tolist)

    # `torch.tensor([a, b])` converts its elements by these, where no operation is dispatched.
    def __float__(self) -> float:
        return self._read(float)

    def __int__(self) -> int:
        return self._read(int)

    def __index__(self) -> int:
        return self._read(Tensor.__index__)

    def __bool__(self) -> bool:
        return self._read(bool)

    def numpy(self, *, force: bool = False) -> Any:
        """Returns a read-only array, since a change to it would not be recorded."""
        array = self._read(lambda value: value.numpy(force=force))
        array.flags.writeable = False
        return array

    def data_ptr(self) -> int:
        raise RuntimeError("a tensor on the meta device has no data_ptr()")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update(copy.deepcopy(vars(self) | {"_notes": {}}, memo))
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read(lambda value: value.clone().__reduce_ex__(protocol))  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"


def _handle_of(tensor: Tensor) -> Any:
    """Reads the handle from the storage, which is all that `parameter.data = other` replaces."""
    return getattr(tensor.untyped_storage(), "_recorded_handle", None)


def notes_of(tensor: Tensor) -> dict[str, Any]:
    """Returns the dict in which the recorder and the stage splitter annotate this tensor object."""
    notes: dict[str, Any] = vars(tensor).setdefault("_notes", {})
    return notes


class OpRecorder(TorchDispatchMode):
    """This mode runs each operation on the meta device, and appends it to `operations`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
        self.is_open = False
        #: This gives the location that is noted for each operation and for its new tensors.
        self.locate: Callable[[], Any] = lambda: None
        #: Whether new storages keep their values once those have been computed, however large.
        self.remembers = False
        #: The real storages that operations have used, by their address.
        self._sources: dict[int, tuple[UntypedStorage, _StorageHandle]] = {}
        self._changed_real_tensors: list[weakref.ref[Tensor]] = []
        #: A draw does not advance its generator. It gives that a new seed, which stands for the
        #: state after the draw. This has the draw of each such seed.
        self._draws: dict[int, Operation] = {}
        self._meta_kernels = MetaKernels()

    def __enter__(self) -> "OpRecorder":
        self.is_open = True
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self.is_open = False
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def update_real_objects(self) -> None:
        """Brings real tensors and the user's own generators up to date with what was recorded."""
        for tensor in (each() for each in self._changed_real_tensors):
            if tensor is not None and not _handle_of(tensor):
                view = self.view(tensor)
                view.storage.known[0] = view.storage.known[0].clone()  # type: ignore[no-untyped-call]
                tensor.detach().copy_(value_of(view))
        for seed, draw in self._draws.items():
            own = draw.arguments[1].get("generator")
            if own is not None and own.initial_seed() == seed:
                own.set_state(state_after(draw))

    def view(self, tensor: Tensor) -> View:
        """Returns the tensor's layout, and the present version of its storage."""
        recorded = self._handle(tensor).storage
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return View(
            recorded,
            len(recorded.writes),
            tensor.dtype,
            *layout,
            tensor.is_conj(),
            tensor.is_neg(),
            notes_of(tensor),
        )

    def read(self, tensor: Tensor) -> View:
        """Returns the tensor's view, and records that Python has read its values."""
        view = self.view(tensor)
        operation = self._record(ITEM.default, ((view,), {}), [view])
        operation.reads = [view]
        return view

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        tensors: list[Tensor] = []
        map_arguments(Tensor, tensors.append, arguments)
        if func.namespace != "aten" and not tensors:
            return func(*args, **kwargs or {})
        if func.overloadpacket is aten.set_ and len(args) > 1:
            return self._set(func, *args, **kwargs or {})
        if any(each.layout is not torch.strided or each.is_quantized for each in tensors):
            return self._run_for_real(func, arguments)
        if any(type(each).__torch_dispatch__ not in _PLAIN_DISPATCH for each in tensors):
            return NotImplemented
        inputs = [*map(self.view, tensors)]
        remaining = iter(inputs)
        with_views = map_arguments(Tensor, lambda _: next(remaining), arguments)
        operation = self._record(func, with_views, inputs)
        device = _device_of(func, operation)
        if (kwargs or {}).get("layout", torch.strided) not in (None, torch.strided):
            return self._run_for_real(func, arguments)
        _note_effects(func, operation)
        if torch.Tag.nondeterministic_seeded in func.tags and device.type != "meta":
            self._draw(operation, device)

        real = None
        metas: dict[View, Tensor] = {}
        try:
            result = self._meta_kernels.run(operation, metas)
        except Exception as error:
            # Some kernels need values, and a meta kernel may also refuse what the CPU's accepts.
            is_small = sum(view.nbytes for view in inputs) <= _TRIED_BYTES_MAX
            if not (
                is_small or isinstance(error, NotImplementedError) or _NEED_VALUES & {*func.tags}
            ):
                raise
            if operation.changes or device.type == "meta":
                raise
            real = self._run_for_real(func, arguments)
            if not all(map(_is_dense, pytree.tree_leaves(real))):
                return real
            result = pytree.tree_map(lambda each: torch.empty_like(each, device="meta"), real)

        results, shape = ([result], None) if type(result) is Tensor else pytree.tree_flatten(result)
        given = {id(meta): tensor for meta, tensor in zip(metas.values(), tensors, strict=False)}
        bases = {storage_id(view.storage.meta): t for view, t in zip(inputs, tensors, strict=True)}
        for position, meta in enumerate(results):
            if not isinstance(meta, Tensor):
                continue
            if id(meta) in given and func is not aten.lift_fresh.default:
                results[position] = _reshaped(given[id(meta)], meta)
            elif device.type == "meta":
                pass
            elif (base := bases.get(storage_id(meta.untyped_storage()))) is not None:
                results[position] = self._wrap(meta, self._handle(base))
            else:
                recorded = RecordedStorage(meta.untyped_storage(), device, remembers=self.remembers)
                results[position] = self._wrap(meta, _StorageHandle(recorded, self))
                if func.overloadpacket not in _UNINITIALISED:
                    recorded.writes.append(operation)
                view = operation.outputs[position] = self.view(results[position])
                if real is not None:
                    recorded.known[1] = with_layout_of(pytree.tree_leaves(real)[position], view)
        for recorded in {view.storage for view in operation.changes}:
            recorded.writes.append(operation)
        for view, tensor in zip(inputs, tensors, strict=True):
            if view in operation.changes and not (_handle_of(tensor) or tensor.is_meta):
                self._changed_real_tensors.append(weakref.ref(tensor))
        return results[0] if shape is None else pytree.tree_unflatten(results, shape)

    def _record(self, func: Any, arguments: Any, inputs: list[View]) -> Operation:
        operation = Operation(len(self.operations), func, arguments, inputs)
        self.operations.append(operation)
        operation.location = self.locate()
        return operation

    def _handle(self, tensor: Tensor) -> _StorageHandle:
        return _handle_of(tensor) or self._source(tensor.untyped_storage())

    def _source(self, storage: UntypedStorage) -> _StorageHandle:
        """Returns the handle for a real storage, whose present values become its version 0."""
        if storage_id(storage) not in self._sources:
            meta = UntypedStorage(storage.nbytes(), device="meta")  # type: ignore[no-untyped-call]
            recorded = RecordedStorage(meta, storage.device)
            if storage.device.type != "meta":
                with no_dispatch_modes():
                    is_small = storage.nbytes() <= _COPIED_BYTES_MAX
                    recorded.known[0] = storage.clone() if is_small else storage  # type: ignore[no-untyped-call]
            self._sources[storage_id(storage)] = storage, _StorageHandle(recorded, self)
        return self._sources[storage_id(storage)][1]

    def _wrap(self, meta: Tensor, handle: _StorageHandle) -> Tensor:
        tensor: Any = make_wrapper_subclass(
            DeferredTensor,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=handle.storage.device,
            storage_size=1 << 60,  # it has no memory, but any later layout must fit
        )
        set_lazy_flags(tensor, meta.is_conj(), meta.is_neg())
        tensor.untyped_storage()._recorded_handle = handle
        notes_of(tensor)["created_at"] = self.operations[-1].location
        return tensor  # type: ignore[no-any-return]

    def _set(self, func: Any, tensor: Tensor, source: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Handles `Tensor.set_`, by which a mapped file becomes a tensor."""
        meta_source: Any
        if isinstance(source, Tensor):
            handle = self._handle(source)
            meta_source = self.view(source).on(handle.storage.meta)
        else:
            source = untyped(source)
            handle = getattr(source, "_recorded_handle", None) or self._source(source)
            meta_source = handle.storage.meta
        meta = torch.empty(0, dtype=tensor.dtype, device="meta").set_(meta_source, *args, **kwargs)
        tensor.untyped_storage()._recorded_handle = handle  # type: ignore[attr-defined]
        return _reshaped(tensor, meta)

    def _draw(self, operation: Operation, device: torch.device) -> None:
        generator = operation.arguments[1].get("generator")
        if generator is None and device.type == "cuda":
            torch.cuda.init()  # type: ignore[no-untyped-call]
            generator = torch.cuda.default_generators[device.index]
        operation.generator = generator = generator or torch.default_generator
        operation.state_before = self._draws.get(generator.initial_seed()) or generator.get_state()
        seed = secrets.randbits(63)
        self._draws[seed] = operation
        generator.manual_seed(seed)

    def _run_for_real(self, func: Any, arguments: Any) -> Any:
        """Runs the operation on real values, which it computes first."""
        args, kwargs = map_arguments(
            Tensor, lambda each: value_of(self.read(each)) if _is_dense(each) else each, arguments
        )
        return func(*args, **kwargs)


_PLAIN_DISPATCH = Tensor.__torch_dispatch__, DeferredTensor.__torch_dispatch__


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized


def _device_of(func: Any, operation: Operation) -> torch.device:
    device = operation.arguments[1].get("device")
    if device is None:
        devices = [view.storage.device for view in operation.inputs] or [torch.device("cpu")]
        is_copy = func.overloadpacket is aten.copy_
        return next((each for each in devices if is_copy or each.type != "cpu"), devices[0])
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


@functools.cache
def _changed_arguments(func: Any) -> list[tuple[int, str, bool]]:
    """Lists each one's position and name, and whether it changes only in training mode."""
    changed = []
    for position, formal in enumerate(schema_of(func).arguments):
        is_written = bool(formal.alias_info and formal.alias_info.is_write)
        if is_written or (
            func.overloadpacket in _BATCH_NORMS and formal.name.startswith("running")
        ):
            changed.append((position, formal.name, not is_written))
    return changed


def _note_effects(func: Any, operation: Operation) -> None:
    """Fills in which inputs the operation reads, and which it changes."""
    args, kwargs = operation.arguments
    if torch.Tag.inplace_view in func.tags or func.is_view:
        return
    for position, formal, is_statistic in _changed_arguments(func):
        if not is_statistic or args[5]:
            given = args[position] if position < len(args) else kwargs.get(formal)
            map_arguments(View, operation.changes.append, given)
    name = func.overloadpacket.__name__
    needs_no_values = name.endswith("_like") or name.startswith("new_")
    if needs_no_values or (func.overloadpacket in _OVERWRITERS and args[0].covers_storage()):
        operation.reads = operation.inputs[1:]
    else:
        operation.reads = operation.inputs


def _reshaped(tensor: Tensor, meta: Tensor) -> Tensor:
    """Gives the tensor the layout of `meta`, in place."""
    layout = meta.shape, meta.stride(), meta.storage_offset()
    if layout != (tensor.shape, tensor.stride(), tensor.storage_offset()):
        with no_dispatch():
            tensor.as_strided_(*layout)
    return tensor
