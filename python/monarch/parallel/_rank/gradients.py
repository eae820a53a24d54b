"""Runs backward passes, and sums their gradients over all ranks that have a weight."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import Groups
from monarch._training.tensor_tree import local
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.partition import ModelPartition


class Gradients:
    """DDP and FSDP2 average over the data ranks, and so does this for tables."""

    def __init__(self, stage: ModelPartition, layout: RankLayout, groups: Groups) -> None:
        self._stage, self._layout, self._groups, rank = stage, layout, groups, groups.rank
        weights = layout.analysis.weights
        self.names = [name for name, weight in weights.items() if weight.is_trained]
        self._own = {name: stage.parameters[name] for name in self.names if name in stage.shards}
        self._tables = {name for name in self._own if weights[name].storage == "table"}
        self._counted = {name for name in self._own if layout.sharding(name).is_first_holder(rank)}
        self._stages = {name: layout.stages_of(name) for name in self._own}
        self._fired: set[str] = set()
        self._used: set[str] = set()
        self._bucketed: dict[str, Tensor] = {}
        for name, parameter in self._own.items():
            if name in self._tables or not layout.row_bounds(name):
                self._watch(name, parameter)
                if name not in self._tables and layout.size("data", "shard") > 1:
                    self._bucketed[name] = parameter
        self._unwatched = {name for name in self._own if name not in self._tables}
        self._unwatched &= {name for name in self._own if layout.row_bounds(name)}
        for module in stage.sharded:
            module.register_forward_pre_hook(self._watch_gathered)
        self._ddp = self._make_ddp() if self._bucketed else None

    def _watch(self, name: str, parameter: Any) -> None:
        fired = self._fired  # and not `self`: the collector sees no cycle through DDP's reducer
        parameter.register_post_accumulate_grad_hook(lambda _: fired.add(name))

    def _watch_gathered(self, module: nn.Module, args: Any) -> None:
        """FSDP makes the parameter that autograd sees when it first gathers."""
        for name in list(self._unwatched):
            if (gathered := getattr(*self._stage.places[name][0])) is not self._own[name]:
                self._watch(name, gathered)
                self._unwatched.remove(name)

    def _make_ddp(self) -> Any:
        """DDP has one bucket until it has seen a backward pass, and gradients outside of its
        buckets until it has seen another. So it is shown one now."""
        parameters = [*self._bucketed.values()]
        for each in parameters:
            each.grad = _zeros(each)
        ddp = nn.parallel.DistributedDataParallel(
            nn.ParameterList(parameters),
            process_group=self._groups["data+shard"],
            init_sync=False,
            gradient_as_bucket_view=True,
        )
        ddp.reducer.prepare_for_backward([])
        for each in reversed(parameters):
            each.backward(_zeros(each))  # type: ignore[no-untyped-call]
        for each in parameters:
            each.grad = _zeros(each)
        ddp.reducer._rebuild_buckets()
        return ddp

    def begin(self, passes: int) -> None:
        self._used.clear()
        self._stage.calls.clear()
        for parameter in self._bucketed.values() if passes == 1 else ():
            parameter.grad = None  # DDP then copies it to its bucket, which costs less than adding
        if self._bucketed and passes > 1:
            torch._foreach_zero_([each.grad for each in self._bucketed.values()])  # type: ignore[misc]

    def backward(self, roots: list[Tensor], gradients: list[Any], is_last: bool) -> None:
        for module, reshards in self._stage.sharded.items():
            module.set_requires_gradient_sync(reshards or is_last, recurse=False)
            module.set_requires_all_reduce(is_last, recurse=False)
            module.set_reshard_after_backward(reshards or is_last, recurse=False)
        self._fired.clear()
        if self._ddp and is_last:
            self._ddp.reducer.prepare_for_backward([])
        if roots:
            torch.autograd.backward(roots, gradients)
        self._used |= self._fired
        if is_last and (idle := [p for n, p in self._bucketed.items() if n not in self._fired]):
            torch.autograd.backward(idle, [*map(_zeros, idle)])  # DDP waits for every one

    def used(self) -> list[bool]:
        return [name in self._used for name in self.names]

    def take(self) -> dict[str, Tensor]:
        """The sums, for this rank's shards. A weight that no rank has used may have zeros."""
        self._require_same_calls()
        sums = {}
        for name, parameter in self._own.items():
            gradient, shard = parameter.grad, self._stage.shards[name]
            groups = (
                [self._groups[f"tie {self._stages[name]}"]] if len(self._stages[name]) > 1 else []
            )
            if name not in self._bucketed:
                parameter.grad = None
            if name in self._tables:
                groups += [self._groups["data"]] if self._layout.size("data") > 1 else []
                sums[name] = _add_sparse(gradient, shard, groups) / self._layout.size(
                    "data", "shard"
                )
                continue
            sums[name] = torch.zeros_like(shard) if gradient is None else local(gradient)
            for group in groups:
                dist.all_reduce(sums[name], group=group)
        return sums

    def through_hooks(self, sums: dict[str, Tensor], factor: float) -> dict[str, Tensor]:
        """The user's hooks on parameters see the whole batch's gradient, as in one process."""
        for name, gradient in sums.items():
            gradient.mul_(factor)
            if name in self._stage.hooks:
                (before, after), parameter = self._stage.hooks[name], self._own[name]
                for hook in before:
                    gradient = changed if (changed := hook(gradient)) is not None else gradient
                bucket, parameter.grad = parameter.grad, gradient
                for hook in after:
                    hook(parameter)
                sums[name], parameter.grad = parameter.grad, bucket
        return sums

    def norm(self, sums: dict[str, Tensor], world: Any) -> float:
        """Of the whole model's gradient."""
        own = [each for name, each in sums.items() if name in self._counted and each.numel()]
        values = [each.coalesce().values() if each.is_sparse else each for each in own]
        norms = [torch.linalg.vector_norm(each, dtype=_wide(each)).double() for each in values]
        total = torch.stack(norms).square().sum() if norms else torch.zeros((), dtype=torch.float64)
        dist.all_reduce(total := total.cpu(), group=world)
        return math.sqrt(total)

    def _require_same_calls(self) -> None:
        """Or else FSDP has gathered pieces of different blocks into one."""
        if self._stage.sharded:
            own = hash(tuple(self._stage.calls)) % 2**62
            bounds = torch.tensor([own, -own], device="cpu")
            dist.all_reduce(bounds, dist.ReduceOp.MAX, self._groups["shard"])
            if int(bounds.sum()):
                raise UsageError(
                    "the model has called different blocks on different ranks, which shard above 1 "
                    "does not allow. Put the choice inside one module, or use data"
                )


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(()).expand(like.shape)


def _add_sparse(gradient: Tensor | None, shard: Tensor, groups: list[Any]) -> Tensor:
    if gradient is None:
        none = torch.zeros(1, 0, dtype=torch.int64, device=shard.device)
        gradient = torch.sparse_coo_tensor(none, shard[:0], shard.shape, check_invariants=False)
    for group in groups:
        dist.all_reduce(gradient := gradient.cpu(), group=group)
    return gradient.to(shard.device).coalesce()
