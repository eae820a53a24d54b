"""The part of the model that one rank has, ready to run."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from monarch._groups.groups import Groups
from monarch._training.resharding import box
from monarch._training.tensor_tree import local
from monarch.parallel._analysis.model_analysis import has_hooks
from monarch.parallel._config import TrainerConfig
from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._deferred_init.recorder import DeferredTensor
from monarch.parallel._model.blocks import Place, places_of, unaliased
from monarch.parallel._model.busy_timer import Stopwatch
from monarch.parallel._model.wrapper_tensor import as_parameter, placeholder
from monarch.parallel._pipeline.splitter import StageSplitter
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.embedding_tables import Table
from monarch.parallel._tensor_parallel.apply import for_recomputation, recomputed, with_splits
from monarch.parallel._tensor_parallel.compile import compiled_with_splits
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup, TPTensor


class FSDPRoot(nn.Module):
    """FSDP's outermost module. Its call ends in order even where the model's is cut short."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        return unaliased(work())


class ModelPartition:
    """Its weights have no values until `initialise`, or until they are given some."""

    def __init__(
        self, config: TrainerConfig, layout: RankLayout, groups: Groups, device: torch.device
    ) -> None:
        self._layout, self._groups, self._device = layout, groups, device
        self._rank = rank = groups.rank
        self.number = layout.index(rank, "pipeline")
        self.blocks = layout.blocks_of(self.number)
        is_whole = layout.size("pipeline", "shard", "tensor") == 1
        self._deferred_model: DeferredModel | None = DeferredModel(
            config.build, config.seed, not is_whole
        )
        self.model, self.root = self._deferred_model.model, FSDPRoot(self._deferred_model.model)
        self.stopwatch = Stopwatch(device)
        self.splitter: StageSplitter | None = None
        self.calls: list[int] = []  # of blocks
        #: Is told the name of each sharded block, before its weights are gathered.
        self.before_gather: Callable[[str], None] = lambda name: None
        self.places = places_of(self.model, "_parameters")
        self.buffer_places = places_of(self.model, "_buffers")
        self.keys = self._state_keys()
        self._wholes = dict(self.model.named_parameters())
        #: The user's, on parameters: those for a new gradient, and those for an accumulated one.
        self.hooks = {name: _take_hooks(p) for name, p in self._wholes.items() if has_hooks(p)}
        #: What autograd gives gradients to, and the FSDP modules with whether each reshards.
        self.parameters: dict[str, Any] = {}
        self.sharded: dict[Any, bool] = {}
        if is_whole:
            self.parameters = dict(self.model.to(device).named_parameters())
            self._wholes = {}
        else:
            self._split(self._deferred_model)
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(layout.analysis.weights[name].is_trained)
        self.shards = {name: local(each).detach() for name, each in self.parameters.items()}
        self._dress(
            self._deferred_model.compile or (layout.plan.strategy.compile and torch.compile)
        )

    def initialise(self) -> None:
        """With the values that one process would have had, computed a tensor at a time."""
        assert self._deferred_model
        for name in self._wholes.keys() & self.shards.keys():
            pieces = self._layout.sharding(name).pieces(self._rank)
            for first, rows in self._deferred_model.rows(self._wholes[name]) if pieces else ():
                for piece in pieces:
                    offset, size, target = piece.offset, piece.size, piece.local_offset
                    if size:
                        begin = max(offset[0], first)
                        size[0] = min(offset[0] + size[0], first + len(rows)) - begin
                        target[0], offset[0] = target[0] + begin - offset[0], begin - first
                    if all(each > 0 for each in size):
                        box(self.shards[name], target, size).copy_(box(rows, offset, size))

    def forget_deferred_model(self) -> None:
        self._deferred_model, self._wholes = None, {}

    def buffers(self) -> dict[str, Tensor]:
        """Those of this stage, as they are now."""
        found = {
            f"{prefix}.{key}".lstrip("."): buffer
            for prefix, module in self.model.named_modules()
            for key, buffer in module._buffers.items()
        }
        return {
            name: found[name]
            for name in self.buffer_places
            if found.get(name) is not None and self.number in self._layout.stages_of(name)
        }

    def set_buffer(self, name: str, value: Tensor) -> None:
        _put(self.buffer_places[name], "_buffers", value)

    def own_modules(self) -> dict[str, nn.Module]:
        """All but those in other stages' blocks."""
        blocks = self._layout.analysis.blocks
        foreign = {
            module
            for index, name in enumerate(blocks)
            if index not in self.blocks
            for module in self.model.get_submodule(name).modules()
        }
        return {name: each for name, each in self.model.named_modules() if each not in foreign}

    def rest(self) -> None:
        """Frees the gathered weights, which the next update would outdate."""
        self._tp_group.forget()
        for module in self.sharded:
            module.reshard()
            state = module._get_fsdp_state()
            # FSDP notes each forward pass, and forgets them only in a backward pass.
            state._comm_ctx.post_forward_order.clear()
            for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                if group is not None:
                    group._post_forward_indices.clear()

    def _state_keys(self) -> dict[str, str]:
        """The keys of the model's `state_dict`, and the first name of what each holds."""
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        names = {id(tensor): name for name, tensor in tensors.items()}
        state = self.model.state_dict(keep_vars=True)
        return {key: names.get(id(value), key) for key, value in state.items()}

    def _split(self, deferred_model: DeferredModel) -> None:
        layout, weights = self._layout, self._layout.analysis.weights
        for name, whole in self._wholes.items():
            deferred_model.recorder.view(whole).cell.replaced = name
            absent = as_parameter(placeholder(name, whole.shape, whole.dtype, self._device))
            _put(self.places[name], "_parameters", absent)
        for name, places in self.buffer_places.items():
            whole = getattr(*places[0])
            if self.number in layout.stages_of(name):
                buffer = deferred_model.whole(whole, self._device)
            else:
                buffer = placeholder(name, whole.shape, whole.dtype, self._device)
            _put(places, "_buffers", buffer)
        for module in self.model.modules():
            for key, value in vars(module).items():
                if (
                    isinstance(value, DeferredTensor)
                    and not deferred_model.recorder.view(value).cell.replaced
                ):
                    vars(module)[key] = deferred_model.whole(value, value.device)

        own = [name for name in weights if self.number in layout.stages_of(name)]
        for index in self.blocks:
            names = [
                n for n in own if weights[n].storage == "block" and weights[n].blocks == [index]
            ]
            block = self.model.get_submodule(layout.analysis.blocks[index])
            self._allocate(block, names, layout.choices[index].reshard)
        self._allocate(self.root, [name for name in own if weights[name].storage == "stage"], False)
        self._allocate(None, [name for name in own if weights[name].storage in ("whole", "table")])
        if self.sharded:
            self.root._get_fsdp_state()._lazy_init()  # type: ignore[operator]

    def _allocate(self, unit: nn.Module | None, names: list[str], reshard: bool = False) -> None:
        """One unit at a time, so that no more than one is ever whole."""
        layout = self._layout
        for name in names:
            weight = layout.analysis.weights[name]
            shape, bounds = list(weight.shape), layout.row_bounds(name)
            if shard_spec := layout.shard_specs.get(name):
                shape[shard_spec.axis] //= layout.size("tensor")
            if weight.storage == "table":
                shape = layout.sharding(name).local_shape(self._rank)
            empty = torch.empty(shape, dtype=weight.dtype, device=self._device)
            self.parameters[name] = placed = nn.Parameter(empty, weight.is_trained)
            vars(placed).update(weight.attributes)
            if weight.storage == "table" and bounds:
                placed = Table.over(name, placed, bounds, self._groups["shard"], self.stopwatch)
            _put(self.places[name], "_parameters", placed)
            for module, _ in self.places[name] if weight.storage != "table" else ():
                if getattr(module, "sparse", False) is True:  # it is tied to a dense layer
                    module.sparse = False  # type: ignore[assignment]
        if unit is None or layout.size("shard") == 1 or not (names or unit is self.root):
            return
        if unit is self.root:  # FSDP would not look for them inside its other modules
            unit.shared = nn.ParameterList(self.parameters[name] for name in names)
        ignored = {*unit.parameters()} - {*self.parameters.values()}
        fully_shard(unit, mesh=self._mesh, reshard_after_forward=reshard, ignored_params=ignored)
        self.sharded[unit] = reshard
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # from torch 2.13
            unit.set_reduce_scatter_unused_params(True, recurse=False)  # type: ignore[operator]
        self.parameters |= {name: getattr(*self.places[name][0]) for name in names}

    @functools.cached_property
    def _mesh(self) -> Any:
        names = ("data", "shard") if self._layout.size("data") > 1 else ("shard",)
        groups = {name: self._groups[name] for name in names}
        return self._groups.mesh(self._device, groups, self._layout.members(self._rank, *names))

    def _dress(self, compile: Any) -> None:
        layout, size = self._layout, self._layout.size("tensor")
        group = self._groups["tensor"] if size > 1 else None
        self._tp_group = tp_group = TPGroup(
            group, layout.index(self._rank, "tensor"), size, self.stopwatch
        )

        def split(shard_spec: ShardSpec, part: Tensor) -> Tensor:
            return TPTensor.around(part, tp_group, shard_spec.axis, shard_spec.repeats, shard_spec)

        shard_specs = {
            p: cut for name, cut in layout.shard_specs.items() for p in self.places[name]
        }
        makers = {
            place: functools.partial(split, shard_spec) for place, shard_spec in shard_specs.items()
        }
        modules = dict(self.model.named_modules())
        for index, choice in enumerate(layout.choices):
            block: Any = modules[choice.name]
            call = block._call_impl
            if index in self.blocks:
                for layer, forward in for_recomputation(block, makers).items():
                    layer.forward = forward
                forward = with_splits(block, block.forward, makers, tp_group)
                if compile and forward == block.forward:
                    forward = compile(forward)
                elif compile:
                    forward = compiled_with_splits(
                        choice.name, block, forward, shard_specs, tp_group, compile
                    )
                if choice.recompute:
                    forward = recomputed(forward)
                if block in self.sharded:
                    forward = self._between_gathers(forward)
                if forward != block.forward:
                    block.forward = forward
            else:
                block._forward_hooks.clear()
            if self.sharded or layout.size("pipeline") > 1:
                block._compiled_call_impl = functools.partial(self._call, index, block, call)

    def _between_gathers(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            with self.stopwatch.running():
                return unaliased(forward(*args, **kwargs))

        return run

    def _call(self, index: int, block: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        def own_call(*args: Any, **kwargs: Any) -> Any:
            self.calls.append(index)
            if block not in self.sharded:
                return call(*args, **kwargs)
            with self.stopwatch.paused():
                self.before_gather(self._layout.analysis.blocks[index])
                return call(*args, **kwargs)

        if self.splitter is None:
            return own_call(*args, **kwargs)
        result = self.splitter.call_block(index, own_call, args, kwargs)
        # Hooks that came later are the model's own way to collect its hidden states.
        for hook in block._forward_hooks.values() if index not in self.blocks else ():
            hook(block, args, result)
        return result


def _put(places: list[Place], kind: str, tensor: Tensor) -> None:
    for module, key in places:
        getattr(module, kind)[key] = tensor


def _take_hooks(parameter: Any) -> list[list[Any]]:
    taken = []
    for hooks in (parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}):
        taken.append([*hooks.values()])
        hooks.clear()
    return taken
