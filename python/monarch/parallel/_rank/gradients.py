"""This module runs backward passes, and sums their gradients over all ranks that have a weight."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import Groups, is_same_on_all_ranks
from monarch._torch.ddp import build_buckets
from monarch._torch.dtensor import local_shard
from monarch._torch.fsdp import widen_missing_gradients
from monarch._torch.tensors import zero_all
from monarch.parallel._planning.rank_layout import GRADIENT_RANKS, RankLayout
from monarch.parallel._rank.partition import ModelPartition


class GradientReducer:
    """This sums each gradient over the data ranks, and a tied weight's over its stages.

    FSDP2 reduces the gradients of sharded weights, and DDP those of replicated ones. This class
    drives both, and itself reduces the sparse gradients of tables, and those of experts that are
    not sharded. Both of torch's reducers divide
    by the number of data ranks, so the engine multiplies each backward pass by it.
    """

    def __init__(self, partition: ModelPartition, layout: RankLayout, groups: Groups) -> None:
        self._partition = partition
        self._layout = layout
        self._groups = groups
        weights = layout.analysis.weights
        #: The trained weights of the whole model, and those of this rank.
        self.names = [name for name, weight in weights.items() if weight.is_trained]
        self._own = {
            name: partition.parameters[name] for name in self.names if name in partition.shards
        }
        self._tables = {name for name in self._own if weights[name].is_table}
        #: Each shard counts in the gradient's norm on only one of the ranks that have it.
        self._counted_in_norm = {
            name for name in self._own if layout.sharding(name).is_first_holder(groups.rank)
        }
        self._stages = {name: layout.stages_of(name) for name in self._own}
        #: The weights that have got a gradient in the latest backward pass, and in this step.
        self._fired: set[str] = set()
        self._used: set[str] = set()
        #: The weights that DDP reduces.
        self._bucketed: dict[str, Tensor] = {}
        #: The sharded weights that have no hook yet, since FSDP has never gathered them.
        self._unwatched: set[str] = set()
        for name, parameter in self._own.items():
            if name in self._tables:
                self._watch(name, parameter)
            elif layout.shards_of(name) > 1:
                self._unwatched.add(name)
            else:
                self._watch(name, parameter)
                if layout.size(*GRADIENT_RANKS) > 1 and not layout.expert_layer_of(name):
                    self._bucketed[name] = parameter
        for module in partition.fsdp_modules:
            module.register_forward_pre_hook(self._watch_gathered)
        self._ddp = self._make_ddp() if self._bucketed else None

    def _watch(self, name: str, parameter: Any) -> None:
        # The hook must not refer to `self`: the collector sees no cycle through DDP's reducer.
        fired = self._fired
        parameter.register_post_accumulate_grad_hook(lambda _: fired.add(name))

    def _watch_gathered(self, module: nn.Module, args: Any) -> None:
        """FSDP makes the parameter that autograd sees when it first gathers."""
        for name in list(self._unwatched):
            gathered = getattr(*self._partition.registrations[name][0])
            if gathered is not self._own[name]:
                self._watch(name, gathered)
                self._unwatched.remove(name)

    def _make_ddp(self) -> Any:
        """Makes a DDP over the replicated weights, whose gradients are in their final buckets."""
        parameters = [*self._bucketed.values()]
        for each in parameters:
            each.grad = _zeros(each)
        ddp = nn.parallel.DistributedDataParallel(
            nn.ParameterList(parameters),
            process_group=self._groups["gradients"],
            init_sync=False,
            gradient_as_bucket_view=True,
        )
        build_buckets(ddp, parameters, _zeros)
        return ddp

    def begin(self, passes: int) -> None:
        """Clears the gradients, before a step with this number of backward passes."""
        self._used.clear()
        self._partition.called_blocks.clear()
        if passes == 1:
            # DDP then copies each gradient to its bucket, which costs less than adding it.
            for parameter in self._bucketed.values():
                parameter.grad = None
        elif passes > 1 and self._bucketed:
            zero_all([each.grad for each in self._bucketed.values()])

    def backward(
        self, roots: list[Tensor], gradients: list[Any], chunk: int, ends_chunk: bool
    ) -> None:
        """Runs one micro-batch's backward pass over a chunk. The last reduces the gradients."""
        is_last = ends_chunk and chunk == 0
        for module, (its_chunk, reshards) in self._partition.fsdp_modules.items():
            is_due = its_chunk in (chunk, None)
            is_its_last = is_last if its_chunk is None else is_due and ends_chunk
            reduces = is_its_last or (is_due and reshards)
            if reduces:
                widen_missing_gradients(module)
            module.set_requires_gradient_sync(reduces, recurse=False)
            module.set_requires_all_reduce(is_its_last, recurse=False)
            module.set_reshard_after_backward(reduces, recurse=False)
        self._fired.clear()
        if self._ddp and is_last:
            self._ddp.reducer.prepare_for_backward([])
        if roots:
            torch.autograd.backward(roots, gradients)
        self._used |= self._fired
        if not is_last:
            return
        # DDP waits for a gradient of every weight, so those that have none are given zeros.
        idle = [parameter for name, parameter in self._bucketed.items() if name not in self._fired]
        if idle:
            torch.autograd.backward(idle, [*map(_zeros, idle)])

    def used(self) -> list[bool]:
        """Returns, for each of `names`, whether this rank has computed a gradient in this step."""
        return [name in self._used for name in self.names]

    def take(self) -> dict[str, Tensor]:
        """Returns the reduced gradient of each of this rank's shards.

        A weight that no rank has used may have zeros.
        """
        self._require_same_calls()
        sums = {}
        for name, parameter in self._own.items():
            gradient = parameter.grad
            shard = self._partition.shards[name]
            groups = []
            if len(self._stages[name]) > 1:
                groups.append(self._groups[f"tie {self._stages[name]}"])
            if name not in self._bucketed:
                parameter.grad = None
            if name in self._tables:
                if self._layout.size("data") > 1:
                    groups.append(self._groups["data"])
                terms = self._layout.size(*GRADIENT_RANKS)
                sums[name] = _all_reduce_sparse(gradient, shard, groups) / terms
                continue
            sums[name] = torch.zeros_like(shard) if gradient is None else local_shard(gradient)
            if self._layout.expert_layer_of(name):
                # It has the terms of all expert ranks already, and nothing has divided by those.
                terms = self._layout.size("expert")
                if self._layout.shards_of(name) == 1 and self._layout.size("data") > 1:
                    groups.append(self._groups["data"])
                    terms *= self._layout.size("data")
                sums[name].div_(terms)
            for group in groups:
                dist.all_reduce(sums[name], group=group)
        return sums

    def run_hooks(self, sums: dict[str, Tensor], factor: float) -> dict[str, Tensor]:
        """Scales the gradients, and runs the user's hooks on the parameters.

        So those see the whole batch's gradient, as they would in one process.
        """
        for name, gradient in sums.items():
            gradient.mul_(factor)
            if name not in self._partition.hooks:
                continue
            hooks = self._partition.hooks[name]
            parameter = self._own[name]
            for hook in hooks.on_gradient:
                changed = hook(gradient)
                if changed is not None:
                    gradient = changed
            bucket_view = parameter.grad
            parameter.grad = gradient
            for hook in hooks.post_accumulate:
                hook(parameter)
            sums[name] = parameter.grad
            parameter.grad = bucket_view
        return sums

    def norm(self, sums: dict[str, Tensor], world: Any) -> float:
        """Returns the norm of the whole model's gradient."""
        own = [
            each for name, each in sums.items() if name in self._counted_in_norm and each.numel()
        ]
        values = [each.coalesce().values() if each.is_sparse else each for each in own]
        norms = [torch.linalg.vector_norm(each, dtype=_wide(each)).double() for each in values]
        total = torch.stack(norms).square().sum() if norms else torch.zeros((), dtype=torch.float64)
        total = total.cpu()
        dist.all_reduce(total, group=world)
        return math.sqrt(total)

    def _require_same_calls(self) -> None:
        """If the shard ranks have called different blocks, FSDP has gathered unrelated shards."""
        if not self._partition.fsdp_modules:
            return
        if not is_same_on_all_ranks(
            self._groups["shard"], hash(tuple(self._partition.called_blocks)) % 2**62
        ):
            raise UsageError(
                "the model has called different blocks on different ranks, which shard above 1 "
                "does not allow. Put the choice inside one module, or use data"
            )


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(()).expand(like.shape)


def _all_reduce_sparse(gradient: Tensor | None, shard: Tensor, groups: list[Any]) -> Tensor:
    if gradient is None:
        no_indices = torch.zeros(1, 0, dtype=torch.int64, device=shard.device)
        gradient = torch.sparse_coo_tensor(
            no_indices, shard[:0], shard.shape, check_invariants=False
        )
    for group in groups:
        gradient = gradient.cpu()
        dist.all_reduce(gradient, group=group)
    return gradient.to(shard.device).coalesce()
