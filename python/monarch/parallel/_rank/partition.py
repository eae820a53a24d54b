"""This module builds the part of the model that one rank has, by applying a plan to it."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monarch._groups.groups import Groups
from monarch._native import Piece
from monarch._torch.dtensor import local_shard
from monarch._torch.fsdp import set_fsdp_root
from monarch._torch.modules import (
    BUFFERS,
    PARAMETERS,
    buffer_dict,
    default_call_of,
    forward_hook_dict,
    override_call,
)
from monarch._torch.tensors import gradient_hook_dicts
from monarch._training.resharding import piece_view
from monarch.parallel._analysis.results import Storage
from monarch.parallel._analysis.weight_usage import has_hooks
from monarch.parallel._batch.lazy_logits import LazyHead
from monarch.parallel._config import TrainerConfig
from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._deferred_init.recorder import DeferredTensor
from monarch.parallel._fsdp import FSDPScope, apply_fsdp, pass_split_tensors, reshard, unaliased
from monarch.parallel._model.all_to_all import AllToAll
from monarch.parallel._model.blocks import register, registrations_of
from monarch.parallel._model.busy_timer import BusyTimer
from monarch.parallel._model.wrapper_tensor import as_parameter, placeholder
from monarch.parallel._pipeline.splitter import StageSplitter
from monarch.parallel._planning.rank_layout import EXPERT_SHARD_RANKS, SHARD_RANKS, RankLayout
from monarch.parallel._rank.blocks import BlockWrapper, Compiler, widen_lookups
from monarch.parallel._rank.embedding_tables import ShardedTable


class GradientHooks(NamedTuple):
    """These are the user's hooks on one parameter, which run once for each step."""

    on_gradient: list[Callable[[Tensor], Tensor | None]]
    post_accumulate: list[Callable[[Tensor], None]]


class ShardedModule(NamedTuple):
    """This says when a module that FSDP has wrapped is used, and for how long it stays gathered."""

    #: Which of the stage's chunks it is in, or None if all of them may use it.
    chunk: int | None
    reshards: bool


class ModelPartition:
    """A partition is the model on one rank: its stage's blocks, with its shards of their weights.

    Other stages' tensors are placeholders. If the model is split at all, the weights have no values
    until `initialise` computes them, or until others are copied into `shards`.
    """

    def __init__(
        self, config: TrainerConfig, layout: RankLayout, groups: Groups, device: torch.device
    ) -> None:
        self._layout = layout
        self._groups = groups
        self._device = device
        self._rank = groups.rank
        #: The number of its pipeline stage, the blocks of each chunk, and each block's chunk.
        self.stage_index = layout.index(self._rank, "pipeline")
        self.chunks = layout.chunks_of(self.stage_index)
        self.blocks = {index: n for n, chunk in enumerate(self.chunks) for index in chunk}
        is_split = layout.is_split
        deferred_model = config.build_model(deferred=is_split)
        self._deferred_model: DeferredModel | None = deferred_model
        self.model = deferred_model.model
        self.users_loss = config.users_loss
        self.root = FSDPScope(self.model)
        self.busy_timer = BusyTimer(device)
        #: This is set during each call of the model in a pipeline.
        self.splitter: StageSplitter | None = None
        self.called_blocks: list[int] = []
        #: This is called with the name of each sharded block, before its weights are gathered.
        self.before_gather: Callable[[str], None] = lambda name: None
        self.registrations = registrations_of(self.model, PARAMETERS)
        self.buffer_registrations = registrations_of(self.model, BUFFERS)
        self.keys = self._state_keys()
        #: The parameters as they were built, from which `initialise` computes the shards.
        self._originals = dict(self.model.named_parameters())
        self.hooks = {name: _take_hooks(p) for name, p in self._originals.items() if has_hooks(p)}
        #: This rank's parameters, to which autograd gives gradients.
        self.parameters: dict[str, Any] = {}
        self.fsdp_modules: dict[Any, ShardedModule] = {}
        #: For each layer whose experts are sharded, the module that gathers them.
        self._expert_scopes: dict[str, FSDPScope] = {}
        head: Any = layout.analysis.head and self.model.get_submodule(layout.analysis.head)
        self.head = LazyHead(head) if head else None
        if is_split:
            self._replace_deferred_tensors(deferred_model)
            self._allocate_weights()
        else:
            self.parameters = dict(self.model.to(device).named_parameters())
            self._originals = {}
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(layout.analysis.weights[name].is_trained)
        #: The memory of each parameter, as a plain tensor.
        self.shards = {name: local_shard(each).detach() for name, each in self.parameters.items()}
        self.wrapper = BlockWrapper(
            self.model,
            layout,
            groups,
            self.registrations,
            self._expert_scopes,
            device,
            self.busy_timer,
        )
        compile = deferred_model.compile
        if compile is None and layout.plan.strategy.compile:
            compile = torch.compile
        self._wrap_blocks(compile)

    def initialise(self) -> None:
        """Gives the shards the values that one process would have had, a tensor at a time."""
        assert self._deferred_model
        for name in self._originals.keys() & self.shards.keys():
            pieces = self._layout.sharding(name).pieces(self._rank)
            if not pieces:
                continue
            wanted = [range(p.offset[0], p.offset[0] + p.size[0]) for p in pieces if p.size]
            for first_row, rows in self._deferred_model.rows(self._originals[name], wanted):
                for piece in pieces:
                    _copy_overlap(rows, first_row, piece, self.shards[name])

    def forget_deferred_model(self) -> None:
        self._deferred_model = None
        self._originals = {}

    def buffers(self) -> dict[str, Tensor]:
        """Returns the present buffers of this stage."""
        found = {
            f"{prefix}.{key}".lstrip("."): buffer
            for prefix, module in self.model.named_modules()
            for key, buffer in buffer_dict(module).items()
        }
        return {
            name: found[name]
            for name in self.buffer_registrations
            if found.get(name) is not None and self.stage_index in self._layout.stages_of(name)
        }

    def set_buffer(self, name: str, value: Tensor | None) -> None:
        register(self.buffer_registrations[name], BUFFERS, value)

    def own_modules(self) -> dict[str, nn.Module]:
        """Returns all modules, apart from those in other stages' blocks."""
        blocks = self._layout.analysis.blocks
        foreign = {
            module
            for index, name in enumerate(blocks)
            if index not in self.blocks
            for module in self.model.get_submodule(name).modules()
        }
        return {name: each for name, each in self.model.named_modules() if each not in foreign}

    def reshard(self) -> None:
        """Frees the gathered weights, which the next update would make stale."""
        self.wrapper.tp_group.clear_cache()
        for module in self.fsdp_modules:
            reshard(module)

    def _state_keys(self) -> dict[str, str]:
        """Returns the keys of the model's `state_dict`, each with the first name of its tensor."""
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        names = {id(tensor): name for name, tensor in tensors.items()}
        state = self.model.state_dict(keep_vars=True)
        return {key: names.get(id(value), key) for key, value in state.items()}

    def _replace_deferred_tensors(self, deferred_model: DeferredModel) -> None:
        """Computes this stage's buffers and tensor attributes. All else becomes a placeholder."""
        recorder = deferred_model.recorder
        for name, original in self._originals.items():
            recorder.view(original).storage.replaced = name
            absent = as_parameter(placeholder(name, original.shape, original.dtype, self._device))
            register(self.registrations[name], PARAMETERS, absent)
        for name, registrations in self.buffer_registrations.items():
            original = getattr(*registrations[0])
            if self.stage_index in self._layout.stages_of(name):
                buffer = deferred_model.materialize(original, self._device)
            else:
                buffer = placeholder(name, original.shape, original.dtype, self._device)
            register(registrations, BUFFERS, buffer)
        for module in self.model.modules():
            for key, value in vars(module).items():
                if isinstance(value, DeferredTensor) and not recorder.view(value).storage.replaced:
                    vars(module)[key] = deferred_model.materialize(value, value.device)

    def _allocate_weights(self) -> None:
        """Shards each block before it allocates the next, so that only one is ever unsharded."""
        layout = self._layout
        weights = layout.analysis.weights
        is_sharded = layout.size(*SHARD_RANKS) > 1
        of_blocks: dict[int, list[str]] = collections.defaultdict(list)
        of_layers: dict[str, list[str]] = collections.defaultdict(list)
        of_stage: list[str] = []
        others: list[str] = []
        for name in filter(functools.partial(layout.holds, self._rank), weights):
            if layout.expert_layer_of(name):
                of_layers[weights[name].expert_layer].append(name)
            elif weights[name].storage is Storage.BLOCK:
                of_blocks[weights[name].blocks[0]].append(name)
            else:
                (of_stage if weights[name].storage is Storage.STAGE else others).append(name)
        for index, chunk in self.blocks.items():
            use = ShardedModule(chunk, layout.block_choices[index].reshard)
            for layer in (n for n in of_layers if layout.analysis.expert_layers[n].block == index):
                self._allocate(of_layers[layer])
                if layout.size(*EXPERT_SHARD_RANKS) > 1:
                    self._expert_scopes[layer] = FSDPScope(self.model.get_submodule(layer))
                    self._shard(self._expert_scopes[layer], of_layers[layer], use)
            self._allocate(of_blocks[index])
            if is_sharded and of_blocks[index]:
                block = self.model.get_submodule(layout.analysis.blocks[index])
                self._shard(block, of_blocks[index], use)
                if layout.splits_sequence:
                    pass_split_tensors(block)
        self._allocate(of_stage)
        if is_sharded:
            # FSDP would not look for these inside the modules that it has wrapped already.
            self.root.shared = nn.ParameterList(self.parameters[name] for name in of_stage)
            self.root.experts = nn.ModuleList(self._expert_scopes.values())
            self._shard(self.root, of_stage, ShardedModule(None, reshards=False))
        self._allocate(others)
        if is_sharded:
            set_fsdp_root(self.root)

    def _allocate(self, names: list[str]) -> None:
        """Puts an empty parameter, of this rank's gathered shape, in the place of each weight."""
        layout = self._layout
        for name in names:
            weight = layout.analysis.weights[name]
            shape = layout.gathered_shape(name)
            if weight.is_table:
                shape = layout.sharding(name).local_shape(self._rank)
            empty = torch.empty(shape, dtype=weight.dtype, device=self._device)
            self.parameters[name] = placed = nn.Parameter(empty, weight.is_trained)
            vars(placed).update(weight.attributes)
            if weight.is_table and layout.shards_of(name) > 1:
                group = self._groups["shard"]
                all_to_all = AllToAll(group, group.rank(), group.size(), self.busy_timer)
                placed = ShardedTable.from_local(
                    name, placed, layout.shard_bounds(name), all_to_all
                )
            register(self.registrations[name], PARAMETERS, placed)
            if weight.is_table:
                continue
            for module, _ in self.registrations[name]:
                if getattr(module, "sparse", False) is True:  # it is tied to a dense layer
                    module.sparse = False  # type: ignore[assignment]

    def _shard(self, module: nn.Module, names: list[str], use: ShardedModule) -> None:
        layout = self._layout
        is_narrow = layout.analysis.gathers_narrow(names)
        of_experts = any(map(layout.expert_layer_of, names))
        apply_fsdp(
            module,
            self._expert_mesh if of_experts else self._mesh,
            reshard_after_forward=use.reshards,
            ignored={*module.parameters()} - {self.parameters[name] for name in names},
            reduce_unused=True,
            is_narrow=is_narrow,
            by_second_axis=[self.parameters[name] for name in names if layout.shard_axis(name)],
        )
        self.fsdp_modules[module] = use
        self.parameters |= {name: getattr(*self.registrations[name][0]) for name in names}
        for name in names if is_narrow else ():
            for owner, _ in self.registrations[name]:
                is_wide = layout.analysis.weights[name].dtype is torch.float32
                if is_wide and isinstance(owner, nn.Embedding):
                    widen_lookups(owner)

    @functools.cached_property
    def _mesh(self) -> Any:
        return self._make_mesh("shard", SHARD_RANKS)

    @functools.cached_property
    def _expert_mesh(self) -> Any:
        return self._make_mesh("expert shard", EXPERT_SHARD_RANKS)

    def _make_mesh(self, group: str, dimensions: tuple[str, ...]) -> Any:
        names = ("data", group) if self._layout.size("data") > 1 else (group,)
        members = self._layout.members(self._rank, "data", *dimensions)
        return self._groups.mesh(self._device, {n: self._groups[n] for n in names}, members)

    def _wrap_blocks(self, compile: Compiler | None) -> None:
        """Wraps this stage's blocks. With FSDP or a pipeline, it takes over the call of each."""
        layout = self._layout
        modules = dict(self.model.named_modules())  # TorchScript has no `get_submodule`
        for index, name in enumerate(layout.analysis.blocks):
            block: Any = modules[name]
            if index in self.blocks:
                self.wrapper.wrap(block, index, compile)
                if block in self.fsdp_modules:
                    block.forward = self._inside_fsdp(block.forward)
            if self.fsdp_modules or layout.size("pipeline") > 1:
                hooks = {*forward_hook_dict(block)}
                call = functools.partial(self._call, index, block, default_call_of(block), hooks)
                override_call(block, call)

    def _inside_fsdp(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps what runs between FSDP's hooks. Unlike their gathers, it counts as busy time."""

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            with self.busy_timer.running():
                return unaliased(forward(*args, **kwargs))

        return run

    def _call(
        self,
        index: int,
        block: nn.Module,
        call: Any,
        built_hooks: set[int],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Replaces a block's whole call, including its hooks."""

        def own_call(*args: Any, **kwargs: Any) -> Any:
            self.called_blocks.append(index)
            if block not in self.fsdp_modules:
                return call(*args, **kwargs)
            with self.busy_timer.paused():
                self.before_gather(self._layout.analysis.blocks[index])
                return call(*args, **kwargs)

        if self.splitter is None:
            return own_call(*args, **kwargs)
        result = self.splitter.call_block(index, own_call, args, kwargs)
        if index not in self.splitter.blocks:
            # The model has added the later hooks to collect its hidden states.
            for key, hook in forward_hook_dict(block).items():
                if key not in built_hooks:
                    hook(block, args, result)
        return result


def _copy_overlap(rows: Tensor, first_row: int, piece: Piece, shard: Tensor) -> None:
    """Copies what `rows`, which begin at a weight's `first_row`, have of a piece of its shard."""
    # Each of these properties makes a new list.
    source, size, target = piece.offset, piece.size, piece.local_offset
    if size:
        begin = max(source[0], first_row)
        end = min(source[0] + size[0], first_row + len(rows))
        target[0] += begin - source[0]
        source[0] = begin - first_row
        size[0] = end - begin
    if all(each > 0 for each in size):
        piece_view(shard, target, size).copy_(piece_view(rows, source, size))


def _take_hooks(parameter: Any) -> GradientHooks:
    """Removes the parameter's hooks, which would see only a micro-batch's gradient."""
    taken = []
    for hooks in gradient_hook_dicts(parameter):
        hooks = hooks or {}
        taken.append([*hooks.values()])
        hooks.clear()
    return GradientHooks(*taken)
