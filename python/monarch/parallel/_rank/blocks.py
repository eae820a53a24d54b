"""This module makes the blocks of one rank's partition run as their plan says."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monarch._groups.groups import Groups
from monarch.parallel._activation_checkpoint import apply_recompute
from monarch.parallel._experts.fused import FusedExperts, Gathering, without_gathering
from monarch.parallel._experts.layers import Kind, parent_name
from monarch.parallel._experts.listed import ListedExperts
from monarch.parallel._model.all_to_all import AllToAll
from monarch.parallel._model.blocks import Registration, replacing_tensors
from monarch.parallel._model.busy_timer import BusyTimer
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._tensor_parallel.apply import apply_tensor_parallel
from monarch.parallel._tensor_parallel.context import ContextGroup, splitting_input
from monarch.parallel._tensor_parallel.tensor import TPGroup

Compiler = Callable[[Any], Any]


class BlockWrapper:
    """This wraps the `forward` of blocks, and has the groups over which they split tensors.

    `gatherings` has, for each layer whose experts are sharded, what gathers them.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: RankLayout,
        groups: Groups,
        registrations: Mapping[str, list[Registration]],
        gatherings: Mapping[str, Gathering],
        device: torch.device,
        timer: BusyTimer,
    ) -> None:
        self._model = model
        self._layout = layout
        self._gatherings = gatherings
        self._device = device

        def place_in(name: str) -> tuple[Any, int, int, BusyTimer]:
            group = groups[name] if layout.size(name) > 1 else None
            return group, layout.index(groups.rank, name), layout.size(name), timer

        self.tp_group = TPGroup(*place_in("tensor"))
        self.tp_group.splits_sequence = bool(layout.plan.strategy.sequence)
        self.tp_group.keeps_products = any(b.recompute == "selective" for b in layout.block_choices)
        self.context_group = ContextGroup(AllToAll(*place_in("context")))
        self._expert_ranks = AllToAll(*place_in("expert")) if layout.size("expert") > 1 else None
        self._shard_specs = {
            registration: shard_spec
            for name, shard_spec in layout.shard_specs.items()
            for registration in registrations[name]
        }

    def wrap(self, block: Any, index: int, compile: Compiler | None) -> None:
        layout, choice = self._layout, self._layout.block_choices[index]
        analysis = layout.analysis
        layers = [name for name, each in analysis.spread_layers().items() if each.block == index]
        wrapped = {each for name in layers for each in self._wrap_experts(name)}
        # The compiler cannot trace a split activation, or logits that are not computed.
        is_last = index == len(analysis.blocks) - 1
        if layout.splits_sequence or (is_last and analysis.head):
            compile = None
        if wrapped and layout.size("tensor") > 1:
            compile = None
        specs = self._shard_specs
        if wrapped:
            specs = {key: each for key, each in specs.items() if key[0] not in wrapped}
        is_split = apply_tensor_parallel(
            block, specs, self.tp_group, compile=compile, name=choice.name
        )
        if compile and not is_split:
            block.forward = compile(block.forward)
        if layout.size("context") > 1 and choice.name in analysis.sequence_blocks:
            block.forward = splitting_input(block.forward, self.context_group)
        if choice.recompute:
            apply_recompute(
                block,
                is_selective=choice.recompute == "selective",
                may_stop_early=not (layers and self._expert_ranks),
            )

    def _wrap_experts(self, name: str) -> list[nn.Module]:
        """Returns the modules whose split weights this has taken care of."""
        layout, layer = self._layout, self._layout.analysis.expert_layers[name]
        module = self._model.get_submodule(name)
        gathering = self._gatherings.get(name, without_gathering)
        if layer.kind is not Kind.LISTED:
            tp_group = self.tp_group if layer.weights.keys() & layout.shard_specs.keys() else None
            if not (layout.is_split or layout.analysis.precision):
                return []
            FusedExperts(module, layer, tp_group, self._expert_ranks, gathering)
            return [module]
        if self._expert_ranks is None:
            return []
        experts = [*module.children()]
        for expert in experts:
            own = {*expert.modules()}
            specs = {key: each for key, each in self._shard_specs.items() if key[0] in own}
            apply_tensor_parallel(expert, specs, self._expert_tp_group)
        parent = self._model.get_submodule(parent_name(name))
        ListedExperts(name, parent, experts, layer, self._expert_ranks, gathering, self._device)
        return [*module.modules()]

    @functools.cached_property
    def _expert_tp_group(self) -> TPGroup:
        """A listed expert's result is sent to another rank, and so must be whole."""
        return self.tp_group.without_sequence()


def widen_lookups(embedding: nn.Module) -> None:
    """Has an embedding that is gathered in bfloat16 give float32, as it does under autocast."""
    forward = embedding.forward

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with replacing_tensors({(embedding, "weight"): widened}):
            return forward(*args, **kwargs)

    def widened(weight: Tensor) -> Tensor:
        return weight.float()

    embedding.forward = run
