"""This module loads a version into a model, either in place or through `load_state_dict`."""

import contextlib
import contextvars
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from monarch._native import StoredTensor, VersionLayout
from monarch._torch.dtensor import is_dtensor
from monarch._torch.state_dicts import set_metadata
from monarch.rdma._weights import copying, hooks, state_dicts
from monarch.rdma._weights.backup import undoing_on_error
from monarch.rdma._weights.state_dicts import (
    METADATA,
    LocalTensor,
    LocalTensors,
    plain_path,
    storage_of,
)
from monarch.rdma._weights.targets import PullTarget, State, own_tensors


class Loader(Protocol):
    """A loader puts one version into one target. It is made on the caller's thread."""

    def destinations(self, layout: VersionLayout) -> LocalTensors:
        """Returns the tensors that the version is to be copied into."""

    def loading(self, copies: copying.Copies) -> contextlib.AbstractContextManager[None]:
        """Loads the version around a block in which the ranks agree to keep it.

        All that can fail is done before the block. If anything raises, the model is as it was.
        """


def loader_for(target: PullTarget, strict: bool) -> Loader:
    if target.model is None:
        return InPlaceLoader(target, strict)
    needs_hooks = any(map(hooks.has_load_code, target.modules))
    if not needs_hooks and any(map(hooks.has_save_code, target.modules)):
        held = {storage_of(each) for module in target.modules for each in own_tensors(module)}
        needs_hooks = not held.issuperset(map(storage_of, target.state.values()))
    if needs_hooks:
        return StateDictLoader(target.model, target.state, strict)
    return InPlaceLoader(target, strict)


class InPlaceLoader:
    """This loader copies from shared memory straight into the target's tensors."""

    def __init__(self, target: PullTarget, strict: bool) -> None:
        self._tensors = state_dicts.tensors_to_load(target.state)
        self._strict = strict
        self._target = target
        self._addresses = target.addresses()
        self._streams = state_dicts.streams_of(tensor.local for tensor in self._tensors.values())

    def destinations(self, layout: VersionLayout) -> LocalTensors:
        names = set(layout.names())
        unexpected = names - self._tensors.keys() if self._strict else ()
        copying.require_same_names(self._tensors.keys() - names, unexpected)
        return self._tensors

    @contextlib.contextmanager
    def loading(self, copies: copying.Copies) -> Iterator[None]:
        if self._target.addresses() != self._addresses:
            raise RuntimeError(
                "the model's tensors were replaced while a pull into them waited: pull again"
            )
        yield
        copying.copy_all(copies, self._streams)


class StateDictLoader:
    """This loader calls `load_state_dict`, with the model's own names and sharding.

    The state dict is a copy of the version, since a hook may change or keep what it is given.
    """

    def __init__(self, model: nn.Module, state: State, strict: bool) -> None:
        self._model = model
        self._state = state
        self._strict = strict
        self._names = {plain: name for name, plain in state_dicts.plain_names(state).items()}
        self._prefixes = _prefixes_of(self._names)
        self._own_tensors: LocalTensors = {}
        for plain, name in self._names.items():
            value = state[name]
            if is_dtensor(value) or (type(value) is Tensor and _is_dense(value)):
                # This raises for a tensor that has no elements to load into.
                self._own_tensors[plain] = state_dicts.local_tensor(name, value)
        self._streams = state_dicts.streams_of([*model.parameters(), *model.buffers()])
        self._context = contextvars.copy_context()
        self._tensors: LocalTensors = {}

    def destinations(self, layout: VersionLayout) -> LocalTensors:
        # Without `strict`, a name that the model lacks matters only where a hook could rename it.
        paths = (plain_path(p) for p, m in self._model.named_modules() if hooks.has_load_code(m))
        prefixes = (f"{path}." if path else "" for path in paths)
        wanted = ("",) if self._strict else (METADATA, *prefixes)
        self._tensors = {
            name: self._allocate(layout.first(name))
            for name in layout.names()
            if name in self._names or name.startswith(wanted)
        }
        return self._tensors

    def _allocate(self, stored: StoredTensor) -> LocalTensor:
        dtype = copying.dtype_of(stored)
        if is_dtensor(self._state.get(self._names.get(stored.name, ""))):
            own = self._own_tensors[stored.name]
            return own._replace(local=torch.empty(own.local.shape, dtype=dtype, device="cpu"))
        local = torch.empty(stored.shape, dtype=dtype, device="cpu")
        return LocalTensor.unsharded(local, stored.is_pickle)

    @contextlib.contextmanager
    def loading(self, copies: copying.Copies) -> Iterator[None]:
        copying.copy_all(copies, [])
        self._require_equal_ties()
        is_inference = any(tensor.local.is_inference() for tensor in self._own_tensors.values())
        mode = torch.inference_mode() if is_inference else contextlib.nullcontext()
        with copying.on_streams(self._streams), mode, undoing_on_error(self._model):
            self._context.run(self._load, self._state_dict())
            yield

    def _require_equal_ties(self) -> None:
        first: dict[object, str] = {}
        for name, own in self._own_tensors.items():
            if name in self._tensors and own.local.numel():
                other = first.setdefault(own.identity(), name)
                copying.require_equal_ties(
                    other, self._tensors[other].local, name, self._tensors[name].local
                )

    def _state_dict(self) -> dict[str, Any]:
        state: Any = OrderedDict()
        metadata = {}
        for plain, tensor in self._tensors.items():
            if plain.startswith(METADATA):
                metadata.update(_value_of(tensor, None))
            else:
                name = self._names.get(plain) or self._with_wrappers(plain)
                state[name] = _value_of(tensor, self._state.get(name))
        if metadata:
            paths = (path for path, _ in self._model.named_modules(remove_duplicate=False))
            set_metadata(state, {p: dict(metadata.get(plain_path(p), {})) for p in paths})
        return state  # type: ignore[no-any-return]

    def _with_wrappers(self, plain: str) -> str:
        """Adds the model's wrappers to a name that is not in its state dict."""
        parts = plain.split(".")
        known = next(n for n in reversed(range(len(parts))) if tuple(parts[:n]) in self._prefixes)
        return ".".join(self._prefixes[tuple(parts[:known])] + parts[known:])

    def _load(self, state: dict[str, Any]) -> None:
        own = self._state.keys()
        absent = own - state.keys()
        is_overridden = self._strict and hooks.overrides_load_state_dict(self._model)
        try:
            result = self._model.load_state_dict(
                state, **({} if is_overridden else {"strict": False})
            )
        except RuntimeError as error:
            raise ValueError(f"the model cannot load the version: {error}") from error
        missing = getattr(result, "missing_keys", () if is_overridden else absent)
        unexpected = getattr(result, "unexpected_keys", ())
        # What the model leaves out of its own state dict, such as a frozen base, is not missed.
        copying.require_same_names(
            (name for name in missing if absent or name in own),
            (name for name in unexpected if self._strict or name in own),
        )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def _value_of(tensor: LocalTensor, own: Any) -> Any:
    """Returns an entry of the state dict. `own` is what the model has under that name."""
    if tensor.is_pickle:
        return pickle.loads(tensor.local.numpy().data)
    if not is_dtensor(own):
        return tensor.local
    return type(own).from_local(
        tensor.local, own.device_mesh, own.placements, shape=own.shape, stride=own.stride()
    )


def _prefixes_of(names: dict[str, str]) -> dict[tuple[str, ...], list[str]]:
    """Maps each beginning of a plain name to that beginning with the model's wrappers."""
    prefixes: dict[tuple[str, ...], list[str]] = {}
    for plain, name in names.items():
        wanted = plain.split(".")
        parts = name.split(".")
        count = 0
        for index, part in enumerate(parts):
            if count < len(wanted) and part == wanted[count]:
                prefixes.setdefault(tuple(wanted[:count]), parts[:index])
                count += 1
    return prefixes
