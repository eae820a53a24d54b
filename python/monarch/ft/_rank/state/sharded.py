"""This module turns a rank's state dicts into a `ShardedState`, and loads them from a checkpoint.

A checkpoint keeps one copy of what several ranks save under one key. So a *rank-local* tensor,
which differs between ranks that should agree, gets a key for each rank. It can come back only to a
replica with the same layout.
"""

import math
import pickle
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensors
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from monarch._base.errors import UsageError
from monarch._base.stored_pickles import load_stored
from monarch._groups.groups import gather
from monarch._torch.dtensor import local_shard
from monarch._training.checkpoint.dcp import StoredTensor
from monarch._training.checkpoint.reader import CheckpointReader
from monarch._training.sharded_state import ShardedState, TensorPieces
from monarch._training.tensor_tree import dumps, fingerprint, is_plain, leaves, loads_stored
from monarch.ft._rank.state.replicated import ReplicatedState

#: The key of a rank-local tensor begins with this, and with its rank.
_RANK_PREFIX = "monarch_ranks."


class DTensorLayout(NamedTuple):
    """A `DTensorLayout` says how a DTensor is distributed, in terms that all ranks share."""

    #: The ranks of its mesh as nested lists, counted from the lowest.
    mesh_ranks: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: DTensor) -> "DTensorLayout":
        ranks = _relative_ranks(tensor.device_mesh)
        return cls(ranks, tuple(tensor.placements), tuple(tensor.shape), tensor.stride())


def capture(trees: Mapping[str, Any], group: Any) -> tuple[ShardedState, set[str]]:
    """Returns this rank's share of a checkpoint, and the rank-local keys. It is collective.

    The skeleton is a pickled dict of two pickles: the `trees` without their tensors, and the
    `layouts` of the DTensors among those.
    """
    rank = group.rank()
    values: dict[str, Any] = {}
    for key, leaf in leaves(trees):
        while key in values:
            key += "'"
        values[key] = leaf
    rank_local = _rank_local_keys(values, group) if group.size() > 1 else set()
    tensors: dict[str, TensorPieces] = {}
    layouts: dict[str, tuple[Any, ...]] = {}
    keys: dict[int, str] = {}
    for key, leaf in values.items():
        if not is_plain(leaf):
            continue
        # Rank 0's plain tensors keep their usual keys, so that `dcp.load` finds a whole model.
        if key in rank_local and (rank or isinstance(leaf, DTensor)):
            key = f"{_RANK_PREFIX}{rank}.{key}"
            tensors[key] = TensorPieces.of(local_shard(leaf))
        else:
            tensors[key] = TensorPieces.of(leaf)
        keys[id(leaf)] = key
        if isinstance(leaf, DTensor):
            layouts[key] = tuple(DTensorLayout.of(leaf))
    # Every rank pickles, so that all fail together on a value that cannot be pickled.
    parts = {
        "trees": dumps(trees, lambda each: keys.get(id(each))),
        "layouts": pickle.dumps(layouts),
    }
    skeleton = pickle.dumps(parts) if rank == 0 or rank_local else None
    return ShardedState(tensors, skeleton), rank_local


def read_trees(
    reader: CheckpointReader, state: ReplicatedState, mesh: DeviceMesh, is_same_layout: bool
) -> dict[str, Any]:
    """Returns the trees that `capture` was given, distributed for this replica."""
    parts = load_stored(reader.skeleton(dist.get_rank() if is_same_layout else 0))
    layouts = load_stored(parts["layouts"]) if is_same_layout else None
    tensors = TensorLoader(state, mesh, layouts).load(reader)
    trees: dict[str, Any] = loads_stored(parts["trees"], tensors.__getitem__)
    return trees


class TensorLoader:
    """A `TensorLoader` reads a checkpoint's tensors into new ones, distributed for this replica.

    `layouts` are those of the stored DTensors, or None if a replica of another layout saved them.
    """

    def __init__(
        self,
        state: ReplicatedState,
        mesh: DeviceMesh,
        layouts: Mapping[str, tuple[Any, ...]] | None = None,
    ) -> None:
        self._state = state
        self._is_same_layout = layouts is not None
        self._layouts = {key: DTensorLayout(*each) for key, each in (layouts or {}).items()}
        self._present = dict(leaves(state.trees()))
        known = (*self._present.values(), *state.parameters.values())
        meshes = {each.device_mesh for each in known if isinstance(each, DTensor)}
        self._meshes = [*meshes, mesh, *(mesh[name] for name in mesh.mesh_dim_names or ())]
        self._own_prefix = f"{_RANK_PREFIX}{dist.get_rank()}."

    def load(self, reader: CheckpointReader) -> dict[str, Tensor]:
        """Returns the tensors by key, without other ranks' rank-local ones. It is collective."""
        tensors = {
            key: self._destination_for(key, stored)
            for key, stored in reader.stored_tensors().items()
            if key.startswith(self._own_prefix) or not key.startswith(_RANK_PREFIX)
        }
        reader.read_into({key: TensorPieces.of(tensor) for key, tensor in tensors.items()})
        for key, layout in self._layouts.items():
            if key.startswith(self._own_prefix):
                tensors[key] = DTensor.from_local(
                    tensors[key],
                    self._mesh_for(layout),
                    layout.placements,
                    run_check=False,
                    shape=torch.Size(layout.shape),
                    stride=layout.strides,
                )
        return tensors

    def _destination_for(self, stored_key: str, stored: StoredTensor) -> Tensor:
        """Makes an empty tensor that is distributed as the one that it will replace.

        An optimizer has no tensors before its first step. So its state is distributed as it was
        when it was saved, or under another layout as its parameter is.
        """
        key = stored_key.removeprefix(self._own_prefix)
        is_rank_local = key != stored_key
        example = self._present.get(key)
        parameter = self._parameter_of(key)
        layout = None if is_rank_local else self._layouts.get(key)
        if is_rank_local:
            example = local_shard(example) if isinstance(example, Tensor) else None
        elif example is None and parameter is not None:
            was_alike = not isinstance(parameter, DTensor) or layout == DTensorLayout.of(parameter)
            if was_alike or not self._is_same_layout:
                example = parameter
        is_scalar = math.prod(stored.shape) <= 1
        destination: Tensor
        if isinstance(example, Tensor) and example.shape == stored.shape:
            destination = torch.empty_like(example, dtype=stored.dtype)
        elif layout:
            destination = _empty_dtensor(stored, self._mesh_for(layout), layout.placements)
        elif not self._is_same_layout and isinstance(parameter, DTensor) and not is_scalar:
            mesh = parameter.device_mesh
            destination = _empty_dtensor(stored, mesh, [Replicate()] * mesh.ndim)
        else:
            return torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        # A second copy of the weights and the optimizer's state might not fit on the GPU.
        is_large = parameter is not None or key.partition(".")[0] in self._state.modules
        return destination.cpu() if is_large else destination

    def _parameter_of(self, key: str) -> Tensor | None:
        """Finds the parameter of an optimizer's state, as in `optimizer.state.0.weight.exp_avg`."""
        path = key.partition(".")[2]
        name = path.removeprefix("state.") if path.startswith("state.") else ""
        while name and name not in self._state.parameters:
            name = name.rpartition(".")[0]
        return self._state.parameters.get(name)

    def _mesh_for(self, layout: DTensorLayout) -> DeviceMesh:
        for mesh in self._meshes:
            if _relative_ranks(mesh) == layout.mesh_ranks:
                return mesh
        raise UsageError(
            f"the checkpoint has a DTensor on a mesh with the ranks {layout.mesh_ranks}, which is "
            "no part of replica.device_mesh. Let the object that holds it make it before steps()"
        )


def replica_layout(state: ReplicatedState, mesh: DeviceMesh) -> dict[str, Any]:
    """Sums up a replica's layout for a manifest.

    In two replicas for which this is equal, each rank holds the same piece of each parameter.
    """
    shardings = []
    for name, parameter in sorted(state.parameters.items()):
        if isinstance(parameter, DTensor):
            dims = [(_is_shard(each), getattr(each, "dim", None)) for each in parameter.placements]
            shardings.append((name, _relative_ranks(parameter.device_mesh), dims))
    return {"mesh": list(mesh.shape), "parameters": zlib.crc32(ascii(shardings).encode())}


def _rank_local_keys(values: Mapping[str, Any], group: Any) -> set[str]:
    """Finds the keys under which ranks that should hold the same thing do not."""
    by_rank = gather(group, {key: _piece_and_checksum(leaf) for key, leaf in values.items()})
    differing = {
        key
        for key, leaf in values.items()
        if isinstance(leaf, DTensor) and any(each.is_partial() for each in leaf.placements)
    }
    for key in set().union(*by_rank):
        held = {each.get(key) for each in by_rank}
        if None in held or len(held) > len({piece for piece, _ in held}):
            differing.add(key)
    return differing


def _piece_and_checksum(leaf: Any) -> tuple[tuple[int, ...], int]:
    """Tells which piece of the value this rank holds, and that piece's checksum."""
    if not isinstance(leaf, DTensor):
        return (), fingerprint(leaf)
    if not is_plain(leaf):  # torch cannot save it, so each rank pickles its own
        return (), dist.get_rank()
    mesh = leaf.device_mesh
    dims = [dim for dim, placement in enumerate(leaf.placements) if _is_shard(placement)]
    coordinate = mesh.get_coordinate() or [-1] * mesh.ndim
    has_copies = math.prod(mesh.size(dim) for dim in dims) < dist.get_world_size()
    return tuple(coordinate[dim] for dim in dims), fingerprint(leaf) if has_copies else 0


def _is_shard(placement: Any) -> bool:
    """Unlike torch's `is_shard`, this is true for strided shards too."""
    return not (placement.is_replicate() or placement.is_partial())


def _relative_ranks(mesh: DeviceMesh) -> Any:
    return (mesh.mesh - mesh.mesh.min()).tolist()


def _empty_dtensor(stored: StoredTensor, mesh: DeviceMesh, placements: Any) -> Tensor:
    shape = torch.Size(stored.shape)
    return dtensors.empty(shape, dtype=stored.dtype, device_mesh=mesh, placements=placements)
