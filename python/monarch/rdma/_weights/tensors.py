"""A state dict as boxes of named tensors."""

import hashlib
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monarch._runtime.serialization.pickling import dumps
from monarch.rdma._weights.layout import BLOCK_BYTES_MIN, METADATA, Layout, Piece, Sizes

# What torch.compile, activation checkpointing and FSDP put into names.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Box(NamedTuple):
    """This rank's part of a tensor."""

    local: Tensor
    shape: Sizes
    offset: Sizes
    is_copy: bool = False  # a lower rank of its mesh has the same
    is_pickle: bool = False

    def identity(self) -> object:
        """Equal for tied weights."""
        local = self.local
        return local.device, local.data_ptr(), local.dtype, local.shape, local.stride(), self.offset


Boxes = dict[str, Box]


def boxes_of(state: Mapping[str, Any]) -> Boxes:
    """By their plain names."""
    require_state(state)
    return {plain: box_of(name, state[name]) for name, plain in plain_names(state).items()}


def boxes_to_publish(state: Mapping[str, Any]) -> Boxes:
    """They include, as pickles, what else `load_state_dict` would be given."""
    require_state(state)
    boxes = {}
    for name, plain in plain_names(state).items():
        is_object = plain.endswith("_extra_state") and not isinstance(state[name], Tensor)
        boxes[plain] = _pickle_box(dumps(state[name])) if is_object else box_of(name, state[name])
    if metadata := getattr(state, "_metadata", None):
        data = dumps({plain_path(path): each for path, each in metadata.items()})
        boxes[METADATA + hashlib.sha1(data).hexdigest()] = _pickle_box(data)  # stages' differ
    return boxes


def require_state(state: object) -> None:
    if not isinstance(state, Mapping) or not state:
        raise TypeError(f"expected a state dict with tensors in it, not {state!r:.80}")


def _pickle_box(data: bytes) -> Box:
    """It is padded, so that the layout rarely changes from one version to the next."""
    padded = bytearray(data).ljust(1 << len(data).bit_length(), b"\0")
    return Box(torch.frombuffer(padded, dtype=torch.uint8), (len(padded),), (0,), is_pickle=True)


def box_of(name: str, value: Any) -> Box:
    if is_dtensor(value):
        return _box_of_dtensor(name, value)
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    if not is_plain or value.is_meta or value.is_quantized or value.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor or a DTensor that has elements, not {value!r:.80}"
        )
    if value.numel() and not value.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} has been freed")
    return Box(value.detach(), tuple(value.shape), (0,) * value.dim())


def _box_of_dtensor(name: str, value: Any) -> Box:
    mesh, placements = value.device_mesh, value.placements
    if any(each.is_partial() for each in placements):
        raise ValueError(f"{name} is a partial sum: redistribute it first")
    for index, each in enumerate(placements):
        # FSDP2 over tensor parallelism is strided, but so that each rank has one box.
        later = enumerate(placements[index + 1 :], index + 1)
        ways = math.prod(mesh.size(n) for n, p in later if p.is_shard(getattr(each, "dim", -1)))
        if getattr(each, "split_factor", 1) not in (1, ways):
            raise ValueError(f"this rank's part of {name} is strided: redistribute it first")
    [chunk] = value.__create_chunk_list__()
    local = box_of(name, value._local_tensor).local
    if local.numel() and tuple(chunk.sizes) != local.shape:
        raise ValueError(f"this rank's part of {name} is not one box of it")
    places = zip(placements, mesh.get_coordinate(), strict=True)
    is_copy = any(each.is_replicate() and index for each, index in places)
    return Box(local, tuple(value.shape), tuple(chunk.offsets), is_copy)


def laid_out(boxes: Boxes) -> tuple[Layout, list[tuple[Piece, Tensor]], int]:
    """For publishing: with what to copy, and the shard's size."""
    layout, copies, end = [], [], 0
    starts: dict[object, int] = {}
    for name, box in boxes.items():
        size = (0,) if box.is_copy or not box.local.numel() else tuple(box.local.shape)
        is_new = math.prod(size) and box.identity() not in starts
        start = starts.setdefault(box.identity(), end) if math.prod(size) else 0
        dtype = str(box.local.dtype).removeprefix("torch.")
        layout.append(Piece(name, dtype, box.shape, box.offset, size, start, box.is_pickle))
        if is_new:
            copies.append((layout[-1], box.local))
            end += -(-box.local.nbytes // BLOCK_BYTES_MIN) * BLOCK_BYTES_MIN
    return layout, copies, max(end, BLOCK_BYTES_MIN)


def streams_of(tensors: Iterable[Tensor]) -> list[Any]:
    """The caller's, on each GPU that holds some."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return [torch.cuda.current_stream(device) for device in devices]


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(value: Any) -> Any:
    return value._local_tensor if is_dtensor(value) else value


def storage_of(value: Any) -> int | None:
    """A number that is equal for the tensors that share a storage on this rank."""
    local = local_part(value)
    has_one = isinstance(local, Tensor) and torch._C._has_storage(local)
    return int(local.untyped_storage()._cdata) if has_one else None


def ranks_of(state: Any, group: Any) -> list[int]:
    """That hold it together. It takes a bad state too, whose rank must tell the others."""
    if group is not None:
        return sorted(torch.distributed.get_process_group_ranks(group))
    values: Iterable[Any] = state.values() if isinstance(state, Mapping) else ()
    meshes = {each.device_mesh for each in values if is_dtensor(each)}
    return sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})


def is_first_of_its_mesh(state: Mapping[str, Any]) -> bool:
    """Or has no DTensors. Its plain tensors stand for those of the mesh's other ranks."""
    ranks = ranks_of(state, None)
    return not ranks or ranks[0] == torch.distributed.get_rank()


def plain_path(path: str) -> str:
    """Of a module, without what wrappers have added."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS and part != "module")


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """DDP's `module` goes too, unless names would then be equal."""
    parts = {
        name: [part for part in str(name).split(".") if part not in _WRAPPERS] for name in names
    }
    while all(own[0] == "module" and len(own) > 1 for own in parts.values()):
        parts = {name: own[1:] for name, own in parts.items()}
    for unwanted in "module", "":
        plain = {
            n: ".".join([p for p in own[:-1] if p != unwanted] + own[-1:])
            for n, own in parts.items()
        }
        if len({*plain.values()}) == len(plain):
            return plain
    raise ValueError("two names in the state dict differ only by the prefix of a wrapper")
