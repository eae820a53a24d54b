"""This module finds out which of a replica's ranks take different samples."""

from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from monarch._base.errors import UsageError
from monarch._torch.fsdp import parameter_groups_of
from monarch.ft._rank.state.replicated import ReplicatedState


@dataclass(frozen=True)
class DataLayout:
    """A `DataLayout` says how the ranks of a replica share its samples.

    There are `data_ranks` shares, over which FSDP2 averages. Each goes to `model_ranks` ranks,
    which split the model between them. This rank takes share number `data_rank`.
    """

    data_rank: int = 0
    data_ranks: int = 1
    model_ranks: int = 1


def data_layout_of(state: ReplicatedState) -> DataLayout:
    ranks = dist.get_world_size()
    if ranks == 1:
        return DataLayout()
    parameters = state.parameters.items()
    spanned = max(
        (p.device_mesh.size() for _, p in parameters if isinstance(p, DTensor)), default=1
    )
    if spanned != ranks:
        raise UsageError(
            f"a replica has {ranks} ranks, but the model is split over {spanned}. Use fully_shard "
            "or tensor parallelism on replica.device_mesh, or else more replicas of one proc each"
        )
    groups = [
        group
        for top in state.modules.values()
        for module in top.modules()
        if isinstance(module, FSDPModule)
        for group in parameter_groups_of(module)
    ]
    meshes = (group.mesh_info.mesh.mesh.flatten().tolist() for group in groups)
    peers = max(meshes, key=len, default=[dist.get_rank()])
    sharded = {each.sharded_param for group in groups for each in group.fsdp_params}
    for name, parameter in parameters:
        if len(peers) > 1 and parameter.requires_grad and parameter not in sharded:
            raise UsageError(
                f"nothing would average the gradient of {name} over the replica's ranks: "
                "call fully_shard on the whole model too"
            )
    return DataLayout(peers.index(dist.get_rank()), len(peers), ranks // len(peers))
