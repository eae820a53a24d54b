"""This module reads a state dict: its plain names, and the part of each tensor that is here."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monarch._native import Piece
from monarch._runtime.serialization.pickling import dumps
from monarch._torch.dtensor import is_dtensor, is_replica, local_shard, pieces_of
from monarch._torch.state_dicts import EXTRA_STATE, WRAPPER_NAMES, metadata_of
from monarch._torch.storage import storage_id
from monarch._torch.tensors import has_storage

#: The names of the pickles of a state dict's `_metadata` begin with this.
METADATA = "._metadata."


class LocalTensor(NamedTuple):
    """A local tensor is this rank's part of one entry of a state dict."""

    local: Tensor
    shape: tuple[int, ...]  # of the whole tensor
    pieces: Sequence[Piece]  # the boxes of the whole tensor that `local` holds
    is_pickle: bool = False

    @classmethod
    def unsharded(cls, tensor: Tensor, is_pickle: bool = False) -> "LocalTensor":
        shape = tuple(tensor.shape)
        return cls(tensor, shape, _whole_pieces(shape), is_pickle)

    def identity(self) -> object:
        """Returns a value that is equal for tied weights."""
        local = self.local
        return local.device, local.data_ptr(), local.dtype, local.shape, local.stride()


#: By their plain names.
LocalTensors = dict[str, LocalTensor]


@functools.lru_cache(1024)  # a model has many tensors, but few shapes
def _whole_pieces(shape: tuple[int, ...]) -> tuple[Piece, ...]:
    origin = [0] * len(shape)
    return () if 0 in shape else (Piece(origin, shape, origin),)


def tensors_to_load(state: Mapping[str, Any]) -> LocalTensors:
    require_state(state)
    return {plain: local_tensor(name, state[name]) for name, plain in plain_names(state).items()}


def tensors_to_publish(state: Mapping[str, Any]) -> LocalTensors:
    """Includes, as pickles, the extra state and metadata that `load_state_dict` would be given."""
    require_state(state)
    return shards_to_publish(state, {})


def shards_to_publish(
    state: Mapping[str, Any], shards: Mapping[str, tuple[Tensor, tuple[int, ...], Sequence[Piece]]]
) -> LocalTensors:
    """Takes a state dict, and beside it the fields of some `LocalTensor`s. Both may be empty."""
    tensors = {}
    for name, plain in plain_names([*state, *shards]).items():
        value: Any = state.get(name)
        if name in shards:
            tensors[plain] = LocalTensor(*shards[name])
        elif plain.endswith(EXTRA_STATE) and not isinstance(value, Tensor):
            tensors[plain] = _pickle_as_tensor(dumps(value))
        elif not is_dtensor(value):
            tensors[plain] = LocalTensor.unsharded(_dense(name, value))
        elif is_replica(value):  # a lower rank publishes the same
            tensors[plain] = local_tensor(name, value)._replace(pieces=())
        else:
            tensors[plain] = local_tensor(name, value)
    if metadata := metadata_of(state):
        data = dumps({plain_path(path): entry for path, entry in metadata.items()})
        # The name has a digest, because each stage of a pipeline has other metadata.
        tensors[METADATA + hashlib.sha1(data).hexdigest()] = _pickle_as_tensor(data)
    return tensors


def require_state(state: object) -> None:
    if not isinstance(state, Mapping) or not state:
        raise TypeError(f"expected a state dict with tensors in it, not {state!r:.80}")


def _pickle_as_tensor(data: bytes) -> LocalTensor:
    """Pads the pickle, so that the layout rarely changes from one version to the next."""
    padded = bytearray(data).ljust(1 << len(data).bit_length(), b"\0")
    return LocalTensor.unsharded(torch.frombuffer(padded, dtype=torch.uint8), is_pickle=True)


def local_tensor(name: str, value: Any) -> LocalTensor:
    """Raises `TypeError` or `ValueError` for a value that has no elements to copy."""
    if not is_dtensor(value):
        return LocalTensor.unsharded(_dense(name, value))
    if any(placement.is_partial() for placement in value.placements):
        raise ValueError(f"{name} is a partial sum: redistribute it first")
    return LocalTensor(_dense(name, local_shard(value)), tuple(value.shape), pieces_of(value, name))


def _dense(name: str, value: Any) -> Tensor:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    if not is_plain or value.is_meta or value.is_quantized or value.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor or a DTensor that has elements, not {value!r:.80}"
        )
    if value.numel() and not value.untyped_storage().nbytes():
        raise ValueError(f"the storage of {name} has been freed")
    detached: Tensor = value.detach()
    return detached


def streams_of(tensors: Iterable[Tensor]) -> list[torch.cuda.Stream]:
    """Returns the calling thread's current stream on each GPU that holds one of the tensors."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    return [torch.cuda.current_stream(device) for device in devices]


def storage_of(value: Any) -> int | None:
    """Returns a number that is equal for the tensors that share a storage on this rank."""
    local = local_shard(value)
    has_one = isinstance(local, Tensor) and not local.is_meta and has_storage(local)
    return storage_id(local.untyped_storage()) if has_one else None


def ranks_of(state: Any, group: Any) -> list[int]:
    """Returns the ranks that hold a state dict together, or none if it is not sharded.

    It does not raise for a bad state, since this rank must then tell the others.
    """
    if group is not None:
        return sorted(torch.distributed.get_process_group_ranks(group))
    values: Iterable[Any] = state.values() if isinstance(state, Mapping) else ()
    meshes = {each.device_mesh for each in values if is_dtensor(each)}
    return sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})


def is_first_of_its_mesh(state: Mapping[str, Any]) -> bool:
    """Says whether this rank is the first of its DTensors' mesh, or has no DTensors.

    That rank's plain tensors stand for those of the mesh's other ranks.
    """
    ranks = ranks_of(state, None)
    return not ranks or ranks[0] == torch.distributed.get_rank()


def plain_path(path: str) -> str:
    """Returns a module's path without what wrappers have added to it."""
    return ".".join(
        part for part in path.split(".") if part not in WRAPPER_NAMES and part != "module"
    )


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to that name without what wrappers have added to it.

    DDP's `module` is removed too, unless two names would then be equal.
    """
    parts = {
        name: [part for part in str(name).split(".") if part not in WRAPPER_NAMES] for name in names
    }
    while parts and all(own[0] == "module" and len(own) > 1 for own in parts.values()):
        parts = {name: own[1:] for name, own in parts.items()}
    for unwanted in "module", "":
        plain = {
            n: ".".join([p for p in own[:-1] if p != unwanted] + own[-1:])
            for n, own in parts.items()
        }
        if len({*plain.values()}) == len(plain):
            return plain
    raise ValueError("two names in the state dict differ only by the prefix of a wrapper")
