"""How a rank's state becomes the tensors of torch's distributed checkpoint, and comes back.

Torch keeps one copy of what several ranks save under one key. So what differs by rank gets a key
for each rank, and can come back only to a replica with the same layout.
"""

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensors
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from monarch._base.errors import UsageError
from monarch._training.tensor_tree import dumps, fingerprint, is_plain, leaves, loads, local
from monarch.ft._rank.state.replicated import ReplicatedState

_BY_RANK = "monarch_ranks"


class TensorLayout(NamedTuple):
    """A DTensor's, in terms that are the same on all ranks."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Flattened:
    """One rank's share of a checkpoint. `gather` gives each rank's value, and is collective."""

    def __init__(self, trees: Mapping[str, Any], gather: Callable[[Any], list[Any]]) -> None:
        found: dict[str, Any] = {}
        for key, leaf in leaves(trees):
            while key in found:
                key += "'"
            found[key] = leaf
        self.rank_local = _rank_local(found, gather) if dist.get_world_size() > 1 else set()
        self.tensors: dict[str, Tensor] = {}
        self.layouts: dict[str, tuple[Any, ...]] = {}
        keys = {}
        for key, leaf in found.items():
            if not is_plain(leaf):
                continue
            is_split = isinstance(leaf, DTensor)
            if key in self.rank_local and (is_split or dist.get_rank()):
                key = f"{_BY_RANK}.{dist.get_rank()}.{key}"
                self.tensors[key] = local(leaf)
            else:
                self.tensors[key] = leaf
            keys[id(leaf)] = key
            if is_split:
                self.layouts[key] = tuple(_layout_of(leaf))
        self.skeleton = dumps(trees, lambda value: keys.get(id(value)))

    def by_object(self) -> dict[str, Any]:
        """The tensors under the names of their objects, as torch's tools give them back."""
        nested: dict[str, Any] = {}
        for key, tensor in self.tensors.items():
            name, dot, path = key.partition(".")
            if dot:
                nested.setdefault(name, {})[path] = tensor
            else:
                nested[name] = tensor
        return nested


class Rooms:
    """Tensors for torch to load a checkpoint into. `layouts` is None under another layout."""

    def __init__(
        self,
        state: ReplicatedState,
        mesh: DeviceMesh,
        entries: Mapping[str, Any],
        layouts: Mapping[str, tuple[Any, ...]] | None,
    ) -> None:
        self._state, self._is_same_layout = state, layouts is not None
        self._layouts = {key: TensorLayout(*each) for key, each in (layouts or {}).items()}
        self._present = dict(leaves(state.trees()))
        known = (*self._present.values(), *state.parameters.values())
        meshes = {each.device_mesh for each in known if isinstance(each, DTensor)}
        self._meshes = [*meshes, mesh, *(mesh[name] for name in mesh.mesh_dim_names or ())]
        self._own = f"{_BY_RANK}.{dist.get_rank()}."
        self.tensors = {
            key: self._destination_for(key, entry.size, entry.properties.dtype)
            for key, entry in entries.items()
            if key.startswith(self._own) or not key.startswith(f"{_BY_RANK}.")
        }

    def open(self, skeleton: bytes) -> Any:
        """The trees, once the tensors are loaded."""
        tensors = dict(self.tensors)
        for key, layout in self._layouts.items():
            if key.startswith(self._own):
                tensors[key] = DTensor.from_local(
                    tensors[key],
                    self._mesh_for(layout),
                    layout.placements,
                    run_check=False,
                    shape=torch.Size(layout.shape),
                    stride=layout.strides,
                )
        return loads(skeleton, tensors.__getitem__)

    def _destination_for(self, stored_key: str, size: torch.Size, dtype: torch.dtype) -> Tensor:
        """Laid out as the tensor that it replaces is. An optimizer has none before its first step,
        so its state is laid out as it was, or under another layout as its parameter is."""
        key = stored_key.removeprefix(self._own)
        like, parameter = self._present.get(key), self._parameter_of(key)
        layout = self._layouts.get(stored_key) if key == stored_key else None
        if key != stored_key:  # it is this rank's alone
            like = local(like) if isinstance(like, Tensor) else None
        elif like is None and parameter is not None:
            was_alike = layout == _layout_of(parameter) if isinstance(parameter, DTensor) else True
            like = parameter if was_alike or not self._is_same_layout else None
        destination: Tensor
        if isinstance(like, Tensor) and like.shape == size:
            destination = torch.empty_like(like, dtype=dtype)
        elif layout:
            destination = _empty(size, dtype, self._mesh_for(layout), layout.placements)
        elif not self._is_same_layout and isinstance(parameter, DTensor) and size.numel() > 1:
            mesh = parameter.device_mesh
            destination = _empty(size, dtype, mesh, [Replicate()] * mesh.ndim)
        else:
            return torch.empty(size, dtype=dtype, device="cpu")
        is_bulky = parameter is not None or key.partition(".")[0] in self._state.modules
        return destination.cpu() if is_bulky else destination

    def _parameter_of(self, key: str) -> Tensor | None:
        """That of an optimizer's state, such as `optimizer.state.0.weight.exp_avg`."""
        path = key.partition(".")[2]
        name = path.removeprefix("state.") if path.startswith("state.") else ""
        while name and name not in self._state.parameters:
            name = name.rpartition(".")[0]
        return self._state.parameters.get(name)

    def _mesh_for(self, layout: TensorLayout) -> DeviceMesh:
        for mesh in self._meshes:
            if _form_of(mesh) == layout.mesh:
                return mesh
        raise UsageError(
            f"the checkpoint has a DTensor on a mesh with the ranks {layout.mesh}, which is no "
            "part of replica.device_mesh. Let the object that holds it make it before steps()"
        )


def replica_layout(state: ReplicatedState, mesh: DeviceMesh) -> dict[str, Any]:
    """For a manifest. Where it is equal, each rank holds the same part of each parameter."""
    split = {
        name: _layout_of(each)[:2]
        for name, each in state.parameters.items()
        if isinstance(each, DTensor)
    }
    forms = (
        (name, form, [(_shards(each), getattr(each, "dim", None)) for each in placements])
        for name, (form, placements) in sorted(split.items())
    )
    return {"mesh": list(mesh.shape), "parameters": zlib.crc32(ascii(list(forms)).encode())}


def _rank_local(found: Mapping[str, Any], gather: Callable[[Any], list[Any]]) -> set[str]:
    """The keys under which ranks that should hold the same thing do not."""
    everyones = gather({key: _contents(leaf) for key, leaf in found.items()})
    differing = {
        key for key, leaf in found.items() if isinstance(leaf, DTensor) and _is_partial(leaf)
    }
    for key in set().union(*everyones):
        held = {each.get(key) for each in everyones}
        if None in held or len(held) > len({piece for piece, _ in held}):
            differing.add(key)
    return differing


def _contents(leaf: Any) -> tuple[tuple[int, ...], int]:
    """Which piece of the value this rank holds, and that piece's checksum."""
    if not isinstance(leaf, DTensor):
        return (), fingerprint(leaf)
    if not is_plain(leaf):  # torch cannot save it, so each rank pickles its own
        return (), dist.get_rank()
    mesh = leaf.device_mesh
    dims = [dim for dim, placement in enumerate(leaf.placements) if _shards(placement)]
    coordinate = mesh.get_coordinate() or [-1] * mesh.ndim
    has_copies = math.prod(mesh.size(dim) for dim in dims) < dist.get_world_size()
    return tuple(coordinate[dim] for dim in dims), fingerprint(leaf) if has_copies else 0


def _shards(placement: Any) -> bool:
    return not (placement.is_replicate() or placement.is_partial())


def _is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def _form_of(mesh: DeviceMesh) -> Any:
    return (mesh.mesh - mesh.mesh.min()).tolist()


def _layout_of(tensor: DTensor) -> TensorLayout:
    form = _form_of(tensor.device_mesh)
    return TensorLayout(form, tuple(tensor.placements), tuple(tensor.shape), tensor.stride())


def _empty(size: torch.Size, dtype: torch.dtype, mesh: DeviceMesh, placements: Any) -> Tensor:
    return dtensors.empty(size, dtype=dtype, device_mesh=mesh, placements=placements)
