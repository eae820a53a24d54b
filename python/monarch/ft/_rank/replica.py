"""This module has the `Replica` that the user's function is given, which sets up its loop."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from monarch._base.checks import check_int, check_positive
from monarch._base.errors import UsageError
from monarch._native import Batching
from monarch.ft._options import DiLoCo, Options
from monarch.ft._protocol import RankConfig
from monarch.ft._rank.attempt import LoopContext
from monarch.ft._rank.checkpoints import Checkpoints
from monarch.ft._rank.data_layout import data_layout_of
from monarch.ft._rank.gradients import ReplicaGradients
from monarch.ft._rank.loop import Loop
from monarch.ft._rank.replication import Replication
from monarch.ft._rank.shared_sampling import SharedSampling
from monarch.ft._rank.state.replicated import ReplicatedState
from monarch.ft._rank.step import Step
from monarch.ft._rank.supervisor_client import SupervisorClient
from monarch.ft._rank.sync_modes import SyncEveryStep, SyncInRounds


class Replica:
    """A `Replica` stands for one rank of one copy of the model.

    Torch's default process group has the ranks of that copy.
    """

    def __init__(
        self, rank_config: RankConfig, client: SupervisorClient, device: torch.device
    ) -> None:
        self.index = rank_config.index
        self.rank = client.rank
        self.device = device
        self.device_mesh = _device_mesh(rank_config.options, device)
        self._rank_config = rank_config
        self._client = client
        self._replication = Replication(client, device)
        self._loop: Loop | None = None

    def steps(
        self,
        total: int,
        global_batch: int,
        micro_batch: int | None = None,
        *,
        model: nn.Module,
        data: Any = None,
        dataset_size: int | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        sync: DiLoCo | None = None,
        **state: Any,
    ) -> Iterator[Step]:
        """Gives the steps of the run, from wherever it is.

        `model` and `state`, such as `optimizer` and `scheduler`, are first made equal to the other
        replicas'.
        """
        if self._loop is not None:
            raise UsageError("steps() can be called only once: let `total` cover all epochs")
        if not isinstance(model, nn.Module):
            raise UsageError(f"model must be an nn.Module, not a {type(model).__name__}")
        if not isinstance(sync, DiLoCo | None) or (sync and "outer" in state):
            raise UsageError("sync takes a LocalSGD or a DiLoCo, which keeps the name `outer`")
        global_batch = check_int("global_batch", global_batch, most=2**31)
        total = check_int("total", total, 0, 2**62 // global_batch)
        micro_batch = check_int("micro_batch", global_batch if micro_batch is None else micro_batch)
        sampling = SharedSampling(
            self._rank_config,
            global_batch,
            data,
            dataset_size,
            shuffle,
            seed,
            sync.every if sync else 1,
        )
        replicated = ReplicatedState(
            {"model": model} | {k: v for k, v in state.items() if v is not None}, self.device
        )
        if len(replicated.objects) == 1:
            raise UsageError(
                "steps() needs the optimizer too, or a replacement would lack its state"
            )
        if sync and replicated.has_loss_scaling:
            raise UsageError(
                "replicas that train alone would each need their own scale, so sync cannot have a "
                "GradScaler. Use bfloat16, which needs none"
            )
        layout = data_layout_of(replicated)
        try:
            batching = Batching(global_batch, micro_batch, layout.data_ranks)
        except ValueError as error:
            raise UsageError(error) from None
        cross_group = self._replication.cross_group
        loop_context = LoopContext(
            self._client,
            self._replication,
            replicated,
            ReplicaGradients(
                replicated.parameters, set() if sync else _sparse_weights(replicated), cross_group
            ),
            layout,
            batching,
            sampling,
            self.device,
            total,
            global_batch,
            micro_batch,
        )
        sync_mode = SyncInRounds(loop_context, sync) if sync else SyncEveryStep(loop_context)
        checkpoints = None
        if self._rank_config.options.checkpoint_dir:
            checkpoints = Checkpoints(self._rank_config.options, loop_context, self.device_mesh)
        self._loop = loop = Loop(loop_context, sync_mode, checkpoints)

        elements = sum(each.numel() for each in replicated.parameters.values())
        description = (
            f"total={total}, {sampling}, sync={sync}, {layout.data_ranks} data ranks, "
            f"{elements} parameters and the state {[*replicated.objects]}"
        )
        self._replication.join(loop, total, sync.every if sync else 1, description)
        return loop.begin()

    def busy(self, seconds: float = 3600) -> contextlib.AbstractContextManager[None]:
        """In this block, the replica may keep the others waiting for so much longer."""
        return self._client.busy(check_positive("seconds", seconds))

    def _finish(self) -> None:
        if not self._replication.has_joined:
            raise UsageError("the function returned without calling replica.steps()")
        if self._loop:
            self._loop.finish()


def _device_mesh(options: Options, device: torch.device) -> DeviceMesh:
    """Makes a mesh with the labels of `per_host`, the first of which also spans the hosts."""
    labels, sizes = zip(*(options.per_host or {"ranks": 1}).items(), strict=True)
    shape = sizes[0] * options.hosts_per_replica, *sizes[1:]
    return init_device_mesh(device.type, shape, mesh_dim_names=labels)


def _sparse_weights(state: ReplicatedState) -> set[torch.Tensor]:
    """Finds the weights that get sparse gradients, because only sparse layers use them."""
    sparse: set[torch.Tensor] = set()
    dense: set[torch.Tensor] = set()
    for module in (module for top in state.modules.values() for module in top.modules()):
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(module.parameters(recurse=False))
    return sparse - dense
