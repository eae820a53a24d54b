"""The two ways in which a version gets into a model: in place, or through `load_state_dict`."""

import contextlib
import contextvars
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from monarch.rdma._weights import hooks, moves, tensors
from monarch.rdma._weights.backup import undoing_on_error
from monarch.rdma._weights.layout import METADATA, Piece
from monarch.rdma._weights.owners import State, Target, own_tensors
from monarch.rdma._weights.tensors import Box, Boxes, is_dtensor, plain_path, storage_of


class Loader(Protocol):
    """It is made on the caller's thread, and used on the pull's."""

    def boxes_for(self, pieces: moves.Pieces) -> Boxes:
        """The tensors that the version is to be copied into."""

    def loading(self, pairs: moves.Pairs) -> contextlib.AbstractContextManager[None]:
        """All that can fail comes before the block. If anything raises, the model is as it was."""


def loader_for(target: Target, strict: bool) -> Loader:
    if target.model is None:
        return InPlace(target, strict)
    needs_hooks = any(map(hooks.has_load_code, target.modules))
    if not needs_hooks and any(map(hooks.has_save_code, target.modules)):
        held = {storage_of(each) for module in target.modules for each in own_tensors(module)}
        needs_hooks = not held.issuperset(map(storage_of, target.state.values()))
    if needs_hooks:
        return ThroughHooks(target.model, target.state, strict)
    return InPlace(target, strict)


class InPlace:
    """One copy, from shared memory straight into the tensors."""

    def __init__(self, target: Target, strict: bool) -> None:
        self._boxes, self._strict = tensors.boxes_of(target.state), strict
        self._target, self._addresses = target, target.addresses()
        self._streams = tensors.streams_of(box.local for box in self._boxes.values())

    def boxes_for(self, pieces: moves.Pieces) -> Boxes:
        spare = pieces.keys() - self._boxes.keys() if self._strict else ()
        moves.require_names(self._boxes.keys() - pieces.keys(), spare)
        return self._boxes

    @contextlib.contextmanager
    def loading(self, pairs: moves.Pairs) -> Iterator[None]:
        if self._target.addresses() != self._addresses:
            raise RuntimeError(
                "the model's tensors were replaced while a pull into them waited: pull again"
            )
        yield
        moves.copy_all(pairs, self._streams)


class ThroughHooks:
    """Makes a state dict of the version, with the model's own names and sharding, and loads it.

    That is a copy, since a hook may change or keep what it is given.
    """

    def __init__(self, model: nn.Module, state: State, strict: bool) -> None:
        self._model, self._state, self._strict = model, state, strict
        self._names = {plain: name for name, plain in tensors.plain_names(state).items()}
        self._prefixes = _prefixes_of(self._names)
        self._own_boxes = {  # this raises for a tensor that has no elements to load into
            plain: tensors.box_of(name, value)
            for plain, name in self._names.items()
            if is_dtensor(value := state[name]) or (type(value) is Tensor and _is_dense(value))
        }
        self._streams = tensors.streams_of([*model.parameters(), *model.buffers()])
        self._context = contextvars.copy_context()
        self._boxes: Boxes = {}

    def boxes_for(self, pieces: moves.Pieces) -> Boxes:
        # Without `strict`, a name that the model lacks matters only where a hook could rename it.
        paths = (plain_path(p) for p, m in self._model.named_modules() if hooks.has_load_code(m))
        wanted = ("",) if self._strict else (METADATA, *(path and f"{path}." for path in paths))
        self._boxes = {
            name: self._new_box(own[0][1])
            for name, own in pieces.items()
            if name in self._names or name.startswith(wanted)
        }
        return self._boxes

    def _new_box(self, piece: Piece) -> Box:
        dtype = getattr(torch, piece.dtype)
        if is_dtensor(self._state.get(self._names.get(piece.name, ""))):
            own = self._own_boxes[piece.name]
            return own._replace(local=torch.empty(own.local.shape, dtype=dtype, device="cpu"))
        local = torch.empty(piece.shape, dtype=dtype, device="cpu")
        return Box(local, piece.shape, (0,) * local.dim(), is_pickle=piece.is_pickle)

    @contextlib.contextmanager
    def loading(self, pairs: moves.Pairs) -> Iterator[None]:
        moves.copy_all(pairs, [])
        self._require_equal_ties()
        is_inference = any(box.local.is_inference() for box in self._own_boxes.values())
        mode = torch.inference_mode() if is_inference else contextlib.nullcontext()
        with moves.on_streams(self._streams), mode, undoing_on_error(self._model):
            self._context.run(self._load, self._state_dict())
            yield

    def _require_equal_ties(self) -> None:
        first: dict[object, str] = {}
        for name in (n for n in self._own_boxes if n in self._boxes):
            if self._own_boxes[name].local.numel():
                other = first.setdefault(self._own_boxes[name].identity(), name)
                moves.require_equal_ties(
                    other, self._boxes[other].local, name, self._boxes[name].local
                )

    def _state_dict(self) -> dict[str, Any]:
        state: Any = OrderedDict()
        metadata = {}
        for plain, box in self._boxes.items():
            if plain.startswith(METADATA):
                metadata.update(_value_of(box, None))
            else:
                name = self._names.get(plain) or self._with_wrappers(plain)
                state[name] = _value_of(box, self._state.get(name))
        if metadata:
            paths = (path for path, _ in self._model.named_modules(remove_duplicate=False))
            state._metadata = {p: dict(metadata.get(plain_path(p), {})) for p in paths}
        return state  # type: ignore[no-any-return]

    def _with_wrappers(self, plain: str) -> str:
        """For a name that is not in the model's state dict."""
        parts = plain.split(".")
        known = next(n for n in reversed(range(len(parts))) if tuple(parts[:n]) in self._prefixes)
        return ".".join(self._prefixes[tuple(parts[:known])] + parts[known:])

    def _load(self, state: dict[str, Any]) -> None:
        own, absent = self._state.keys(), self._state.keys() - state.keys()
        is_its_own = self._strict and hooks.overrides_load_state_dict(self._model)
        try:
            result = self._model.load_state_dict(state, **({} if is_its_own else {"strict": False}))
        except RuntimeError as error:
            raise ValueError(f"the model cannot load the version: {error}") from error
        missing = getattr(result, "missing_keys", () if is_its_own else absent)
        unexpected = getattr(result, "unexpected_keys", ())
        # What the model leaves out of its own state dict, such as a frozen base, is not missed.
        moves.require_names(
            (name for name in missing if absent or name in own),
            (name for name in unexpected if self._strict or name in own),
        )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def _value_of(box: Box, own: Any) -> Any:
    """`own` is what the model has under that name."""
    if box.is_pickle:
        return pickle.loads(box.local.numpy().data)
    if not is_dtensor(own):
        return box.local
    return type(own).from_local(
        box.local, own.device_mesh, own.placements, shape=own.shape, stride=own.stride()
    )


def _prefixes_of(names: dict[str, str]) -> dict[tuple[str, ...], list[str]]:
    """For each beginning of a plain name, the same with the wrappers that the model has there."""
    prefixes: dict[tuple[str, ...], list[str]] = {}
    for plain, name in names.items():
        wanted, parts, count = plain.split("."), name.split("."), 0
        for index, part in enumerate(parts):
            if count < len(wanted) and part == wanted[count]:
                prefixes.setdefault(tuple(wanted[:count]), parts[:index])
                count += 1
    return prefixes
