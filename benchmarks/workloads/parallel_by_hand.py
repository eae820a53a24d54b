"""This module has training loops that are written with torch's own pieces, for comparison."""

import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import monarch.distributed  # noqa: F401
import torch
import torch.distributed as dist
from monarch._base.malloc import set_low_memory_malloc
from monarch.actor import Actor, current_rank, endpoint
from monarch.parallel import Plan
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from parallel_models import Attention, Job, loss, optimizer
from sampling import check

#: This computes a batch's gradients, and returns the micro-batches' losses that this rank knows.
Passes = Callable[[Tensor, Tensor], list[Tensor]]
Setup = Callable[[nn.Sequential], tuple[nn.Module, Passes]]


def replicated(model: nn.Sequential, count: int = 1, **options: Any) -> tuple[nn.Module, Passes]:
    ddp = DistributedDataParallel(model, **options)

    def syncing(is_last: bool) -> Any:
        return contextlib.nullcontext() if is_last else ddp.no_sync()

    return ddp, lambda x, y: _accumulate(ddp, _own(x), _own(y), count, syncing)


def sharded(model: nn.Sequential, reshard: bool, count: int = 1) -> tuple[nn.Module, Passes]:
    mesh = world_mesh()
    for module in (*model, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)

    def syncing(is_last: bool) -> Any:
        if count > 1 and not reshard:
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
        return contextlib.nullcontext()

    return model, lambda x, y: _accumulate(model, _own(x), _own(y), count, syncing)


def split(model: nn.Sequential, splits: dict[str, str], count: int) -> tuple[nn.Module, Passes]:
    styles: dict[str, Any] = {}
    for name, module in model.named_modules():
        how = splits.get(f"{name}.weight", "not split")
        if isinstance(module, Attention):  # one sum of gradients for query, key and value
            styles[name] = PrepareModuleInput(
                input_layouts=Replicate(), desired_input_layouts=Replicate()
            )
        elif how.startswith("not split"):
            continue
        elif isinstance(module, nn.Embedding):
            styles[name] = RowwiseParallel(input_layouts=Replicate())
        elif how.startswith("dimension 1"):
            styles[name] = RowwiseParallel()
        else:
            styles[name] = ColwiseParallel(output_layouts=Replicate() if "gather" in how else None)
    parallelize_module(model, world_mesh(), styles)
    return model, lambda x, y: _accumulate(model, x, y, count, contextlib.nullcontext)


def staged(model: nn.Sequential, stages: list[list[str]], count: int) -> tuple[nn.Module, Passes]:
    rank = dist.get_rank()
    own = nn.Sequential(OrderedDict((name, model.get_submodule(name)) for name in stages[rank]))
    schedule = Schedule1F1B(PipelineStage(own, rank, len(stages), torch.device("cpu")), count, loss)

    def passes(x: Tensor, y: Tensor) -> list[Tensor]:
        losses: list[Tensor] = []
        schedule.step(*([] if rank else [x]), target=y, losses=losses, return_outputs=False)
        return losses

    return own, passes


def on_own_rows(model: nn.Module) -> Passes:
    return lambda x, y: _accumulate(model, _own(x), _own(y), 1, contextlib.nullcontext)


def following(plan: Plan) -> Setup:
    """Returns the loop that does what the plan does. That must use one dimension, for all
    blocks."""
    strategy, count = plan.strategy, plan.strategy.micro_batches
    choices = {(block.recompute, block.reshard) for stage in plan.stages for block in stage.blocks}
    check((choices, len({*plan.rows})), ({(False, False)}, 1))
    if strategy.data > 1:
        return functools.partial(replicated, count=count, gradient_as_bucket_view=True)
    if strategy.shard > 1:
        return functools.partial(sharded, reshard=False, count=count)
    if strategy.tensor > 1:
        return functools.partial(split, splits=plan.splits, count=count)
    stages = [[block.name for block in stage.blocks] for stage in plan.stages]
    return functools.partial(staged, stages=stages, count=count)


class Rank(Actor):
    """This actor is one rank of such a loop."""

    def __init__(self, job: Job, setup: Setup, backend: str, store: str) -> None:
        point = current_rank()
        dist.init_process_group(
            backend, f"file://{store}", rank=point.rank, world_size=point.extent.nelements
        )
        # A trainer tunes the allocator too, and that gain must not hide the trainer's own cost.
        if backend == "monarch":
            set_low_memory_malloc(False)
        torch.manual_seed(0)
        self._model, self._passes = setup(job.build())
        self._optimizer, self._batch = optimizer(self._model.parameters()), job.batch()

    @endpoint
    def run(self, steps: int) -> tuple[list[float], list[float]]:
        """Returns when each step ended, and the last one's losses."""
        instants = []
        for _ in range(steps):
            losses = self._passes(*self._batch)
            self._optimizer.step()
            self._optimizer.zero_grad()
            instants.append(time.monotonic())
        return instants, [each.item() for each in losses]

    @endpoint
    def reduce_from_python(self) -> None:
        """Makes DDP call Gloo through Python from here on, since no meter sees its calls in C++."""
        if isinstance(self._model, DistributedDataParallel):
            self._model.register_comm_hook(None, _average)


def _average(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    dist.all_reduce(bucket.buffer().div_(dist.get_world_size()))
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _accumulate(
    model: nn.Module, x: Tensor, y: Tensor, count: int, syncing: Callable[[bool], Any]
) -> list[Tensor]:
    losses = []
    for inputs, targets in zip(x.chunk(count), y.chunk(count), strict=True):
        with syncing(len(losses) == count - 1):
            value = loss(model(inputs), targets)
            (value / count).backward()
        losses.append(value.detach())
    return losses


def _own(batch: Tensor) -> Tensor:
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def world_mesh() -> DeviceMesh:
    return DeviceMesh.from_group(dist.group.WORLD, "cpu")
