"""What the user's function is given."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from monarch._base.checks import positive, whole
from monarch._base.errors import Refusal
from monarch._native import Batching
from monarch._training.tensor_tree import local
from monarch.ft._options import DiLoCo, Options
from monarch.ft._protocol import Birth
from monarch.ft._rank.attempt import Tools
from monarch.ft._rank.checkpoints import Checkpoints
from monarch.ft._rank.cross_replica_group import Lane
from monarch.ft._rank.data_layout import Shards, layout_of
from monarch.ft._rank.gradients import Gradients
from monarch.ft._rank.loop import Loop
from monarch.ft._rank.methods import EveryStep, Rounds
from monarch.ft._rank.recovery import Feed
from monarch.ft._rank.shared_sampling import SharedSampling
from monarch.ft._rank.state.replicated import State
from monarch.ft._rank.step import Step
from monarch.ft._rank.supervisor_client import Line

# What a member keeps of committed sums for a replica that heals. Past either, the members wait.
_BACKLOG_STEPS_MAX = 64
_BACKLOG_BYTES_MAX = 4 << 30


class Replica:
    """One rank of one copy of the model. Torch's default process group is that copy's ranks."""

    def __init__(self, birth: Birth, line: Line, device: torch.device) -> None:
        self.index, self.rank, self.device = birth.index, line.rank, device
        self.device_mesh = _device_mesh(birth.options, device)
        self._birth, self._line = birth, line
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
        """The steps of the run, from wherever it is. `model` and `state`, such as `optimizer` and
        `scheduler`, are first made equal to the other replicas'."""
        if self._loop is not None:
            raise Refusal("steps() can be called only once: let `total` cover all epochs")
        if not isinstance(model, nn.Module):
            raise Refusal(f"model must be an nn.Module, not a {type(model).__name__}")
        if not isinstance(sync, DiLoCo | None) or (sync and "outer" in state):
            raise Refusal("sync takes a LocalSGD or a DiLoCo, which keeps the name `outer`")
        global_batch = whole("global_batch", global_batch, most=2**31)
        total = whole("total", total, 0, 2**62 // global_batch)
        micro_batch = whole("micro_batch", global_batch if micro_batch is None else micro_batch)
        sampling = SharedSampling(self._birth, global_batch, data, dataset_size, shuffle, seed)
        kept = State(
            {"model": model} | {k: v for k, v in state.items() if v is not None}, self.device
        )
        if len(kept.objects) == 1:
            raise Refusal("steps() needs the optimizer too, or a replacement would lack its state")
        if sync and kept.has_loss_scaling:
            raise Refusal(
                "replicas that train alone would each need their own scale, so sync cannot have a "
                "GradScaler. Use bfloat16, which needs none"
            )
        layout = layout_of(kept)
        try:
            batching = Batching(global_batch, micro_batch, layout.data_ranks)
        except ValueError as error:
            raise Refusal(error) from None
        lane = Lane(self._line, self.device)
        tools = Tools(
            self._line,
            lane,
            Feed(self._line),
            kept,
            Gradients(kept.parameters, set() if sync else _sparse_weights(kept), lane),
            layout,
            batching,
            sampling,
            self.device,
            total,
            global_batch,
            lambda: loop.next_verdict(),
        )
        method = Rounds(tools, sync) if sync else EveryStep(tools)
        checkpoints = None
        if self._birth.options.checkpoint_dir:
            checkpoints = Checkpoints(self._birth.options, tools, self.device_mesh)
        self._loop = loop = Loop(tools, method, checkpoints)

        size = sum(local(each).nbytes for each in kept.parameters.values() if each.requires_grad)
        backlog = max(min(_BACKLOG_BYTES_MAX // max(size, 1), _BACKLOG_STEPS_MAX), 2)
        elements = sum(each.numel() for each in kept.parameters.values())
        elements = model.elements if isinstance(model, Shards) else elements
        description = (
            f"total={total}, {sampling}, sync={sync}, "
            f"{layout.data_ranks} data ranks, {elements} parameters and the state {[*kept.objects]}"
        )
        self._line.tell(
            "ready", self._line.ports, total, sync.every if sync else 1, backlog, description
        )
        return loop.begin()

    def busy(self, seconds: float = 3600) -> contextlib.AbstractContextManager[None]:
        """In this block, the replica may keep the others waiting for so much longer."""
        return self._line.busy(positive("seconds", seconds))

    def _finish(self) -> None:
        if self._loop is None:
            raise Refusal("the function returned without calling replica.steps()")
        self._loop.finish()


def _device_mesh(options: Options, device: torch.device) -> DeviceMesh:
    """The labels of `per_host`, the first of which also spans the hosts."""
    labels, sizes = zip(*(options.per_host or {"ranks": 1}).items(), strict=True)
    shape = sizes[0] * options.hosts_per_replica, *sizes[1:]
    return init_device_mesh(device.type, shape, mesh_dim_names=labels)


def _sparse_weights(state: State) -> set[torch.Tensor]:
    """One that is tied to another kind of layer gets a dense gradient."""
    sparse: set[torch.Tensor] = set()
    dense: set[torch.Tensor] = set()
    for module in (module for top in state.modules.values() for module in top.modules()):
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(module.parameters(recurse=False))
    return sparse - dense
