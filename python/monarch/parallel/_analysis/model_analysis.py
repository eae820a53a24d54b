"""All that planning and splitting need to know about a model."""

import collections
import contextlib
import itertools
import traceback
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from monarch._base.errors import UsageError
from monarch._runtime.errors import summarize
from monarch.parallel._analysis.cut_points import find_crossings
from monarch.parallel._analysis.gradient_clipping import Clipping, find_clipping
from monarch.parallel._analysis.profile import LOOKUPS, BlockCost, profile
from monarch.parallel._analysis.timing import Timer
from monarch.parallel._analysis.trace import Trace, Tracer
from monarch.parallel._batch.batch import Batch
from monarch.parallel._batch.loss import Criterion
from monarch.parallel._batch.statistics import (
    BATCH_NORM,
    ROUTER_LOSS,
    batch_norms_of,
    files_with_router_loss,
)
from monarch.parallel._config import TrainerConfig
from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._deferred_init.recorder import notes_of
from monarch.parallel._model.blocks import places_of
from monarch.parallel._model.random_draws import Site
from monarch.parallel._optimizers.traits import probe_optimizer
from monarch.parallel._pipeline.splitter import Key
from monarch.parallel._plan import Plan
from monarch.parallel._tensor_parallel.search import find_roles, rehearse
from monarch.parallel._tensor_parallel.tensor import ShardSpec

_TRACED_ROWS = 2
_OUR_MARKS = "_notes", "_is_param"


@dataclass
class Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    #: One of the planner's kinds of `Storage`, and the blocks that use it.
    storage: str = "whole"
    blocks: list[int] = field(default_factory=lambda: [0])
    is_trained: bool = False
    state_ratio: float = 0
    lookup_bytes: float = 0
    #: What the user has set on the parameter, by which an optimizer may group it.
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def is_table(self) -> bool:
        """Whether it is an embedding table with sparse gradients."""
        return self.storage == "table"


@dataclass
class ModelAnalysis:
    weights: dict[str, Weight]
    buffers: dict[str, list[int]]  # the blocks that use each
    precision: str | None
    dtype: torch.dtype  # of most of the weights
    blocks: list[str] = field(default_factory=lambda: [""])
    rows_min: int = 1
    changing_buffers: set[str] = field(default_factory=set)
    #: For each tensor of the model's result, the dimensions that grow with the batch.
    row_axes: list[list[int]] = field(default_factory=list)
    #: By the number of tensor ranks.
    costs: dict[int, list[BlockCost]] = field(default_factory=lambda: {1: [BlockCost()]})
    shard_specs: dict[int, dict[str, ShardSpec]] = field(default_factory=lambda: {1: {}})
    #: The last block that needs each of the relay's tensors.
    last_uses: dict[Key, int] = field(default_factory=dict)
    #: Why no stage can begin at a block, and why a dimension of the strategy must be 1.
    barriers: dict[int, str] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    sample_rows: int = 1
    #: The quantities that it takes of a whole batch, each with whether evaluation takes it too.
    statistics: dict[str, bool] = field(default_factory=dict)
    #: Whether it has layers that could, also if they do not for the sample.
    has_batch_norm: bool = False
    may_take_statistics: bool = False
    #: Random draws that are made once for a batch, as LayerDrop's are: torch's, and whole modules'.
    shared_draws: set[Site] = field(default_factory=set)
    shared_generators: set[str] = field(default_factory=set)
    #: How its backward pass clips the gradients of activations, if it does.
    clipping: Clipping | None = None

    def statistics_in(self, is_training: bool) -> list[str]:
        return [name for name, always in self.statistics.items() if always or is_training]

    def notes(self, plan: Plan) -> list[str]:
        """What the plan means for those quantities."""
        if not self.statistics:
            return []
        subject = " and ".join(self.statistics)
        if (count := plan.strategy.micro_batches) != 1:
            return [
                f"With micro_batches={count}, {subject} will be taken over each micro-batch, on "
                "all data ranks, and not over the whole batch"
            ]
        return [f"One micro-batch, so that {subject} will be taken over the whole batch"]


def analyze_model(
    config: TrainerConfig,
    device: torch.device,
    precision: str | None,
    tensor_sizes: Iterable[int],
    timed: bool = False,
) -> ModelAnalysis:
    """A model that cannot run on the meta device can still be copied whole. With `timed`, the
    costs are those of this CPU."""
    try:
        deferred_model = DeferredModel(config.build, config.seed)
    except UsageError:
        raise
    except Exception as error:
        model = DeferredModel(config.build, config.seed, deferred=False).model
        reason = f"build_model does not run on the meta device: {summarize(error)}"
        return _opaque(_outline(config, model, device, precision), reason)
    analysis = _outline(config, deferred_model.model, device, precision)
    for name, module in deferred_model.model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            return _opaque(analysis, f"{name or 'the model'} is TorchScript")
    if reason := _overlap(deferred_model):
        return _opaque(analysis, reason)
    tracer = Tracer(deferred_model, config.loss, device, precision, config.optimizer is not None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real run will give them
        try:
            _look_inside(analysis, tracer, config, tensor_sizes, Timer() if timed else None)
        except UsageError:
            raise
        except Exception as error:
            culprit = _culprit(error, deferred_model.model)
            reason = f"{culprit} fails with the sample, on the meta device: {summarize(error)}"
            deferred_model = DeferredModel(config.build, config.seed)
            return _opaque(_outline(config, deferred_model.model, device, precision), reason)
    return analysis


def has_hooks(parameter: Any) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _culprit(error: Exception, model: nn.Module) -> str:
    names = {id(module): name for name, module in model.named_modules()}
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return ["", *(names[id(each)] for each in selves if id(each) in names)][-1] or "the model"


def _overlap(deferred_model: DeferredModel) -> str:
    spans: dict[Any, list[tuple[int, int, str]]] = collections.defaultdict(list)
    for name, parameter in deferred_model.model.named_parameters():
        view = deferred_model.recorder.view(parameter)
        extent = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
        spans[view.cell].append((view.offset, view.offset + extent, name))
    for each in spans.values():
        for (_, last, one), (first, _, other) in itertools.pairwise(sorted(each)):
            if first <= last:
                return f"{one} and {other} share memory. To tie them, make them one Parameter"
    return ""


def _opaque(analysis: ModelAnalysis, reason: str) -> ModelAnalysis:
    analysis.obstacles |= dict.fromkeys(("shard", "tensor", "pipeline"), reason)
    analysis.changing_buffers = set(analysis.buffers)
    return analysis


def _outline(
    config: TrainerConfig, model: Any, device: torch.device, precision: str | None
) -> ModelAnalysis:
    weights = {
        name: Weight(tuple(each.shape), each.dtype, each.requires_grad)
        for name, each in model.named_parameters()
    }
    for name, each in model.named_parameters():
        weights[name].attributes = {k: v for k, v in vars(each).items() if k not in _OUR_MARKS}
    if not weights:
        raise UsageError("the model has no parameters")
    for name, places in places_of(model, "_parameters").items():
        if all(getattr(module, "sparse", False) is True for module, _ in places):
            weights[name].storage = "table"
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for weight in weights.values():
        sizes[weight.dtype] += torch.Size(weight.shape).numel() * weight.dtype.is_floating_point
    buffers = {name: [0] for name in places_of(model, "_buffers")}
    analysis = ModelAnalysis(weights, buffers, precision, sizes.most_common(1)[0][0])
    analysis.sample_rows = config.sample.rows
    _expect_statistics(analysis, model, config.optimizer is not None)
    if config.optimizer is None:
        return analysis
    if not Criterion(model, config.loss).has_loss(*config.sample.tree.open()):
        raise UsageError("training needs a loss, or a Hugging Face model and a sample with labels")
    tables = [name for name, each in weights.items() if each.storage == "table"]
    traits = probe_optimizer(config.optimizer, weights, tables, device)
    for name, ratio in traits.state_ratios.items():
        weights[name].is_trained, weights[name].state_ratio = True, ratio
    if name := traits.needs_whole or traits.needs_others:
        reason = f"the optimizer's update of {name} needs more than each element's own history"
        analysis.obstacles |= {"shard": reason, "tensor": reason}
    if traits.needs_others:
        reason = f"the optimizer's update of {traits.needs_others} depends on other parameters"
        analysis.obstacles["pipeline"] = reason
    return analysis


def _expect_statistics(analysis: ModelAnalysis, model: Any, trains: bool) -> None:
    """From the model's layers. A trace adds those that only its code shows."""
    norms = batch_norms_of(model)
    if any(each.running_mean is None for each in norms):
        analysis.statistics[BATCH_NORM] = True
    elif trains and any(each.training for each in norms):
        analysis.statistics[BATCH_NORM] = False
    has_routers = bool(files_with_router_loss(model))
    if has_routers and getattr(getattr(model, "config", None), "output_router_logits", False):
        analysis.statistics[ROUTER_LOSS] = True
    analysis.has_batch_norm, analysis.may_take_statistics = bool(norms), bool(norms) or has_routers


def _look_inside(
    analysis: ModelAnalysis,
    tracer: Tracer,
    config: TrainerConfig,
    tensor_sizes: Iterable[int],
    timer: Timer | None,
) -> None:
    model, recorder = tracer.model, tracer.recorder
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(analysis.weights[name].is_trained)
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # the meta device has no sparse gradients
    names = {recorder.view(each).cell: name for name, each in model.named_parameters()}
    buffers = {recorder.view(b).cell: name for name, b in model.named_buffers() if not b.is_sparse}
    batch = config.sample.take(0, min(_TRACED_ROWS, config.sample.rows))
    trace = tracer.find_blocks(batch)
    analysis.blocks, analysis.clipping = tracer.blocks, find_clipping(trace)
    crossings = find_crossings(trace, names)
    analysis.last_uses, analysis.barriers = crossings.last_uses, crossings.barriers
    splittable = _place_weights(analysis, tracer, trace, names | buffers, batch.rows)
    stateful = _find_changes(analysis, tracer, trace, names | buffers) | trace.stateful_blocks
    if (
        tracer.side_effects and tracer.side_effects.names
    ):  # now that it is known what changes, see who uses it
        tracer.run(batch, backward=False)
        stateful |= tracer.side_effects.stateful_blocks()
        analysis.barriers = tracer.side_effects.barriers(len(analysis.blocks)) | analysis.barriers
    for block in trace.changers_of_arguments:
        reason = f"{analysis.blocks[block]} changes a Python value in its arguments"
        analysis.barriers = (
            dict.fromkeys(range(block + 1, len(analysis.blocks)), reason) | analysis.barriers
        )
        stateful.add(block)
    tracer.side_effects = None
    for name in trace.statistics:
        is_functional = name == BATCH_NORM and not analysis.has_batch_norm
        analysis.statistics.setdefault(name, name == ROUTER_LOSS or is_functional)
        analysis.has_batch_norm |= is_functional
        analysis.may_take_statistics = True

    def add_costs(size: int, trace: Trace, parts: dict[str, Any], collectives: Any) -> None:
        held = dict(model.named_parameters()) | parts
        gradients = {
            recorder.view(each.grad).cell: analysis.weights[name].storage == "table"
            for name, each in held.items()
            if each.grad is not None
        }
        cells = [recorder.view(each).cell for each in held.values()]
        analysis.costs[size] = profile(
            trace, batch.rows, crossings, cells, gradients, collectives, timer
        )
        for block in stateful:  # it would update its buffers or its attributes twice
            analysis.costs[size][block].recomputable_bytes = 0

    add_costs(1, trace, {}, [])
    roles = find_roles(model, trace, names, splittable)
    for size in sorted({*tensor_sizes} - {1}):
        try:
            rehearsed = rehearse(tracer, batch, roles, size)
        except Exception as error:
            analysis.obstacles["tensor"] = f"the model fails with split weights: {summarize(error)}"
            break
        analysis.shard_specs[size] = rehearsed.shard_specs
        add_costs(size, rehearsed.trace, rehearsed.parts, rehearsed.collectives)
    _find_rows(analysis, tracer, config.sample, trace)


def _find_changes(
    analysis: ModelAnalysis, tracer: Tracer, trace: Trace, names: dict[Any, str]
) -> set[int]:
    """Of weights and buffers, by `forward`. Returns the blocks that make any."""
    now = dict(tracer.model.named_parameters()) | dict(tracer.model.named_buffers())
    changes = {
        (names[view.cell], operation.place.block)
        for operation in trace.forward()
        for view in operation.changes
        if view.cell in names
    }
    for cell, name in names.items():
        if name in now and tracer.recorder.view(now[name]).cell is not cell:
            born: Any = notes_of(now[name]).get("born")
            blocks = analysis.buffers.get(name, [0])
            is_between = born and not born.is_inside
            changes |= {(name, block) for block in ([born.block] if is_between else blocks)}
    analysis.changing_buffers = {name for name, _ in changes}
    if weights := analysis.changing_buffers & analysis.weights.keys():
        raise UsageError(
            f"the model's forward changes {min(weights)}, so its copies would drift apart. Do that "
            "in the optimizer's step, or make it a buffer"
        )
    for operation in trace.forward() if changes else ():
        for name in (names[view.cell] for view in operation.inputs if view.cell in names):
            last = max((block for each, block in changes if each == name), default=0)
            for cut in range(operation.place.block + 1, last + 1):
                analysis.barriers.setdefault(cut, f"{name} is used before that, and changed after")
    return {block for _, block in changes}


def _find_rows(analysis: ModelAnalysis, tracer: Tracer, sample: Batch, trace: Trace) -> None:
    """From a call with another number of them. `squeeze()` and batch norms need a second row."""
    traced = min(_TRACED_ROWS, sample.rows)
    analysis.shared_draws = {site for site, shapes in trace.draws.items() if shapes == {()}}
    for rows in sorted({1, min(traced + 1, sample.rows)} - {traced}):
        with contextlib.suppress(Exception):
            other = tracer.run(sample.take(0, rows), backward=False)
            row_axes = [
                [axis for axis, (a, b) in enumerate(zip(*pair, strict=True)) if a != b]
                for pair in zip(other.output_shapes, trace.output_shapes, strict=True)
            ]
            if sample.terms is None:  # a collator's other sizes may differ too
                analysis.row_axes = row_axes
            analysis.shared_draws |= {
                s for s in trace.draws if trace.draws[s] == other.draws.get(s)
            }
            analysis.shared_generators = {
                name
                for name, state in trace.generators.items()
                if state == other.generators.get(name)
            }
            return
        analysis.rows_min = traced


def _place_weights(
    analysis: ModelAnalysis, tracer: Tracer, trace: Trace, names: dict[Any, str], rows: int
) -> set[str]:
    """Returns those that only blocks use, each through a module of its own."""
    users: dict[str, set[int]] = collections.defaultdict(set)
    loose, not_just_looked_up = set(), set()
    for operation in trace.forward():
        for name in (names[view.cell] for view in operation.inputs if view.cell in names):
            users[name].add(operation.place.block)
            loose |= set() if operation.place.is_inside else {name}
            if operation.function.overloadpacket in LOOKUPS and name in analysis.weights:
                weight = analysis.weights[name]
                row_bytes = weight.shape[-1] * weight.dtype.itemsize
                weight.lookup_bytes += (
                    row_bytes * torch.Size(operation.inputs[1].shape).numel() / rows
                )
            elif operation.reads:
                not_just_looked_up.add(name)

    model, everywhere = tracer.model, list(range(len(analysis.blocks)))
    blocks = [model.get_submodule(name) for name in analysis.blocks]
    homes: dict[nn.Module, set[int]] = collections.defaultdict(set)
    for index, block in enumerate(blocks):
        for module in block.modules():
            homes[module].add(index)

    splittable = set()
    places = places_of(model, "_parameters") | places_of(model, "_buffers")
    for name in (*analysis.weights, *analysis.buffers):
        owners = {index for module, _ in places[name] for index in homes[module]}
        is_enclosed = name not in loose and users[name] <= owners and bool(owners)
        if name in analysis.buffers:
            analysis.buffers[name] = sorted(owners) if is_enclosed else everywhere
            continue
        weight = analysis.weights[name]
        weight.blocks = sorted(owners if is_enclosed else users[name]) or everywhere
        is_hooked = any(blocks[i]._forward_pre_hooks or blocks[i]._forward_hooks for i in owners)
        if weight.storage == "table":
            if name in not_just_looked_up:
                reason = f"{name} has sparse gradients, and is used for more than looking up rows"
                analysis.obstacles.setdefault("shard", reason)
            continue
        if has_hooks(model.get_parameter(name)):
            continue  # they need its whole gradient
        if is_enclosed and not is_hooked:
            splittable.add(name)
        # FSDP takes no scalars, and one type for all that it trains together.
        if weight.shape and all(weight.shape) and weight.dtype == _sharded_type(analysis, weight):
            is_private = len(owners) == 1 and all(homes[module] for module, _ in places[name])
            weight.storage = "block" if is_enclosed and is_private else "stage"
    return splittable


def _sharded_type(analysis: ModelAnalysis, weight: Weight) -> torch.dtype:
    return analysis.dtype if weight.is_trained else weight.dtype
