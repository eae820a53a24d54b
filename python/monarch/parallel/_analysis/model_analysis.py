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

from monarch._base.errors import Refusal
from monarch._runtime.errors import summarize
from monarch.parallel._analysis.cut_points import find_crossings
from monarch.parallel._analysis.gradient_clipping import Clipping, find_clipping
from monarch.parallel._analysis.profile import LOOKUPS, BlockCost, profile
from monarch.parallel._analysis.tensor_parallel_search import find_roles, rehearse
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
from monarch.parallel._config import Recipe
from monarch.parallel._deferred_init.deferred_model import Blueprint
from monarch.parallel._deferred_init.recorder import notes_of
from monarch.parallel._model.blocks import places_of
from monarch.parallel._model.random_draws import Site
from monarch.parallel._optimizers.traits import study
from monarch.parallel._pipeline.splitter import Key
from monarch.parallel._plan import Plan
from monarch.parallel._tensor_parallel.tensor import Cutting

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


@dataclass
class Anatomy:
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
    cuttings: dict[int, dict[str, Cutting]] = field(default_factory=lambda: {1: {}})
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


def dissect(
    recipe: Recipe,
    device: torch.device,
    precision: str | None,
    tensor_sizes: Iterable[int],
    timed: bool = False,
) -> Anatomy:
    """A model that cannot run on the meta device can still be copied whole. With `timed`, the
    costs are those of this CPU."""
    try:
        blueprint = Blueprint(recipe.build, recipe.seed)
    except Refusal:
        raise
    except Exception as error:
        model = Blueprint(recipe.build, recipe.seed, deferred=False).model
        reason = f"build_model does not run on the meta device: {summarize(error)}"
        return _opaque(_outline(recipe, model, device, precision), reason)
    anatomy = _outline(recipe, blueprint.model, device, precision)
    for name, module in blueprint.model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            return _opaque(anatomy, f"{name or 'the model'} is TorchScript")
    if reason := _overlap(blueprint):
        return _opaque(anatomy, reason)
    tracer = Tracer(blueprint, recipe.loss, device, precision, recipe.optimizer is not None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real run will give them
        try:
            _look_inside(anatomy, tracer, recipe, tensor_sizes, Timer() if timed else None)
        except Refusal:
            raise
        except Exception as error:
            culprit = _culprit(error, blueprint.model)
            reason = f"{culprit} fails with the sample, on the meta device: {summarize(error)}"
            blueprint = Blueprint(recipe.build, recipe.seed)
            return _opaque(_outline(recipe, blueprint.model, device, precision), reason)
    return anatomy


def has_hooks(parameter: Any) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def _culprit(error: Exception, model: nn.Module) -> str:
    names = {id(module): name for name, module in model.named_modules()}
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return ["", *(names[id(each)] for each in selves if id(each) in names)][-1] or "the model"


def _overlap(blueprint: Blueprint) -> str:
    spans: dict[Any, list[tuple[int, int, str]]] = collections.defaultdict(list)
    for name, parameter in blueprint.model.named_parameters():
        view = blueprint.tape.view(parameter)
        extent = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
        spans[view.cell].append((view.offset, view.offset + extent, name))
    for each in spans.values():
        for (_, last, one), (first, _, other) in itertools.pairwise(sorted(each)):
            if first <= last:
                return f"{one} and {other} share memory. To tie them, make them one Parameter"
    return ""


def _opaque(anatomy: Anatomy, reason: str) -> Anatomy:
    anatomy.obstacles |= dict.fromkeys(("shard", "tensor", "pipeline"), reason)
    anatomy.changing_buffers = set(anatomy.buffers)
    return anatomy


def _outline(recipe: Recipe, model: Any, device: torch.device, precision: str | None) -> Anatomy:
    weights = {
        name: Weight(tuple(each.shape), each.dtype, each.requires_grad)
        for name, each in model.named_parameters()
    }
    for name, each in model.named_parameters():
        weights[name].attributes = {k: v for k, v in vars(each).items() if k not in _OUR_MARKS}
    if not weights:
        raise Refusal("the model has no parameters")
    for name, places in places_of(model, "_parameters").items():
        if all(getattr(module, "sparse", False) is True for module, _ in places):
            weights[name].storage = "table"
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for weight in weights.values():
        sizes[weight.dtype] += torch.Size(weight.shape).numel() * weight.dtype.is_floating_point
    buffers = {name: [0] for name in places_of(model, "_buffers")}
    anatomy = Anatomy(weights, buffers, precision, sizes.most_common(1)[0][0])
    anatomy.sample_rows = recipe.sample.rows
    _expect_statistics(anatomy, model, recipe.optimizer is not None)
    if recipe.optimizer is None:
        return anatomy
    if not Criterion(model, recipe.loss).has_loss(*recipe.sample.nest.open()):
        raise Refusal("training needs a loss, or a Hugging Face model and a sample with labels")
    tables = [name for name, each in weights.items() if each.storage == "table"]
    habits = study(recipe.optimizer, weights, tables, device)
    for name, ratio in habits.state_ratios.items():
        weights[name].is_trained, weights[name].state_ratio = True, ratio
    if name := habits.needs_whole or habits.needs_others:
        reason = f"the optimizer's update of {name} needs more than each element's own history"
        anatomy.obstacles |= {"shard": reason, "tensor": reason}
    if habits.needs_others:
        reason = f"the optimizer's update of {habits.needs_others} depends on other parameters"
        anatomy.obstacles["pipeline"] = reason
    return anatomy


def _expect_statistics(anatomy: Anatomy, model: Any, trains: bool) -> None:
    """From the model's layers. A trace adds those that only its code shows."""
    norms = batch_norms_of(model)
    if any(each.running_mean is None for each in norms):
        anatomy.statistics[BATCH_NORM] = True
    elif trains and any(each.training for each in norms):
        anatomy.statistics[BATCH_NORM] = False
    has_routers = bool(files_with_router_loss(model))
    if has_routers and getattr(getattr(model, "config", None), "output_router_logits", False):
        anatomy.statistics[ROUTER_LOSS] = True
    anatomy.has_batch_norm, anatomy.may_take_statistics = bool(norms), bool(norms) or has_routers


def _look_inside(
    anatomy: Anatomy,
    tracer: Tracer,
    recipe: Recipe,
    tensor_sizes: Iterable[int],
    timer: Timer | None,
) -> None:
    model, tape = tracer.model, tracer.tape
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(anatomy.weights[name].is_trained)
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # the meta device has no sparse gradients
    names = {tape.view(each).cell: name for name, each in model.named_parameters()}
    buffers = {tape.view(b).cell: name for name, b in model.named_buffers() if not b.is_sparse}
    batch = recipe.sample.take(0, min(_TRACED_ROWS, recipe.sample.rows))
    trace = tracer.find_blocks(batch)
    anatomy.blocks, anatomy.clipping = tracer.blocks, find_clipping(trace)
    crossings = find_crossings(trace, names)
    anatomy.last_uses, anatomy.barriers = crossings.last_uses, crossings.barriers
    splittable = _place_weights(anatomy, tracer, trace, names | buffers, batch.rows)
    stateful = _find_changes(anatomy, tracer, trace, names | buffers) | trace.stateful_blocks
    if (
        tracer.side_effects and tracer.side_effects.names
    ):  # now that it is known what changes, see who uses it
        tracer.run(batch, backward=False)
        stateful |= tracer.side_effects.stateful_blocks()
        anatomy.barriers = tracer.side_effects.barriers(len(anatomy.blocks)) | anatomy.barriers
    for block in trace.changers_of_arguments:
        reason = f"{anatomy.blocks[block]} changes a Python value in its arguments"
        anatomy.barriers = (
            dict.fromkeys(range(block + 1, len(anatomy.blocks)), reason) | anatomy.barriers
        )
        stateful.add(block)
    tracer.side_effects = None
    for name in trace.statistics:
        is_functional = name == BATCH_NORM and not anatomy.has_batch_norm
        anatomy.statistics.setdefault(name, name == ROUTER_LOSS or is_functional)
        anatomy.has_batch_norm |= is_functional
        anatomy.may_take_statistics = True

    def add_costs(size: int, trace: Trace, parts: dict[str, Any], collectives: Any) -> None:
        held = dict(model.named_parameters()) | parts
        gradients = {
            tape.view(each.grad).cell: anatomy.weights[name].storage == "table"
            for name, each in held.items()
            if each.grad is not None
        }
        cells = [tape.view(each).cell for each in held.values()]
        anatomy.costs[size] = profile(
            trace, batch.rows, crossings, cells, gradients, collectives, timer
        )
        for block in stateful:  # it would update its buffers or its attributes twice
            anatomy.costs[size][block].recomputable_bytes = 0

    add_costs(1, trace, {}, [])
    roles = find_roles(model, trace, names, splittable)
    for size in sorted({*tensor_sizes} - {1}):
        try:
            rehearsed = rehearse(tracer, batch, roles, size)
        except Exception as error:
            anatomy.obstacles["tensor"] = f"the model fails with split weights: {summarize(error)}"
            break
        anatomy.cuttings[size] = rehearsed.cuttings
        add_costs(size, rehearsed.trace, rehearsed.parts, rehearsed.collectives)
    _find_rows(anatomy, tracer, recipe.sample, trace)


def _find_changes(
    anatomy: Anatomy, tracer: Tracer, trace: Trace, names: dict[Any, str]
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
        if name in now and tracer.tape.view(now[name]).cell is not cell:
            born: Any = notes_of(now[name]).get("born")
            blocks = anatomy.buffers.get(name, [0])
            is_between = born and not born.is_inside
            changes |= {(name, block) for block in ([born.block] if is_between else blocks)}
    anatomy.changing_buffers = {name for name, _ in changes}
    if weights := anatomy.changing_buffers & anatomy.weights.keys():
        raise Refusal(
            f"the model's forward changes {min(weights)}, so its copies would drift apart. Do that "
            "in the optimizer's step, or make it a buffer"
        )
    for operation in trace.forward() if changes else ():
        for name in (names[view.cell] for view in operation.inputs if view.cell in names):
            last = max((block for each, block in changes if each == name), default=0)
            for cut in range(operation.place.block + 1, last + 1):
                anatomy.barriers.setdefault(cut, f"{name} is used before that, and changed after")
    return {block for _, block in changes}


def _find_rows(anatomy: Anatomy, tracer: Tracer, sample: Batch, trace: Trace) -> None:
    """From a call with another number of them. `squeeze()` and batch norms need a second row."""
    traced = min(_TRACED_ROWS, sample.rows)
    anatomy.shared_draws = {site for site, shapes in trace.draws.items() if shapes == {()}}
    for rows in sorted({1, min(traced + 1, sample.rows)} - {traced}):
        with contextlib.suppress(Exception):
            other = tracer.run(sample.take(0, rows), backward=False)
            row_axes = [
                [axis for axis, (a, b) in enumerate(zip(*pair, strict=True)) if a != b]
                for pair in zip(other.output_shapes, trace.output_shapes, strict=True)
            ]
            if sample.terms is None:  # a collator's other sizes may differ too
                anatomy.row_axes = row_axes
            anatomy.shared_draws |= {s for s in trace.draws if trace.draws[s] == other.draws.get(s)}
            anatomy.shared_generators = {
                name
                for name, state in trace.generators.items()
                if state == other.generators.get(name)
            }
            return
        anatomy.rows_min = traced


def _place_weights(
    anatomy: Anatomy, tracer: Tracer, trace: Trace, names: dict[Any, str], rows: int
) -> set[str]:
    """Returns those that only blocks use, each through a module of its own."""
    users: dict[str, set[int]] = collections.defaultdict(set)
    loose, not_just_looked_up = set(), set()
    for operation in trace.forward():
        for name in (names[view.cell] for view in operation.inputs if view.cell in names):
            users[name].add(operation.place.block)
            loose |= set() if operation.place.is_inside else {name}
            if operation.function.overloadpacket in LOOKUPS and name in anatomy.weights:
                weight = anatomy.weights[name]
                row_bytes = weight.shape[-1] * weight.dtype.itemsize
                weight.lookup_bytes += (
                    row_bytes * torch.Size(operation.inputs[1].shape).numel() / rows
                )
            elif operation.reads:
                not_just_looked_up.add(name)

    model, everywhere = tracer.model, list(range(len(anatomy.blocks)))
    blocks = [model.get_submodule(name) for name in anatomy.blocks]
    homes: dict[nn.Module, set[int]] = collections.defaultdict(set)
    for index, block in enumerate(blocks):
        for module in block.modules():
            homes[module].add(index)

    splittable = set()
    places = places_of(model, "_parameters") | places_of(model, "_buffers")
    for name in (*anatomy.weights, *anatomy.buffers):
        owners = {index for module, _ in places[name] for index in homes[module]}
        is_enclosed = name not in loose and users[name] <= owners and bool(owners)
        if name in anatomy.buffers:
            anatomy.buffers[name] = sorted(owners) if is_enclosed else everywhere
            continue
        weight = anatomy.weights[name]
        weight.blocks = sorted(owners if is_enclosed else users[name]) or everywhere
        is_hooked = any(blocks[i]._forward_pre_hooks or blocks[i]._forward_hooks for i in owners)
        if weight.storage == "table":
            if name in not_just_looked_up:
                reason = f"{name} has sparse gradients, and is used for more than looking up rows"
                anatomy.obstacles.setdefault("shard", reason)
            continue
        if has_hooks(model.get_parameter(name)):
            continue  # they need its whole gradient
        if is_enclosed and not is_hooked:
            splittable.add(name)
        # FSDP takes no scalars, and one type for all that it trains together.
        if weight.shape and all(weight.shape) and weight.dtype == _sharded_type(anatomy, weight):
            is_private = len(owners) == 1 and all(homes[module] for module, _ in places[name])
            weight.storage = "block" if is_enclosed and is_private else "stage"
    return splittable


def _sharded_type(anatomy: Anatomy, weight: Weight) -> torch.dtype:
    return anatomy.dtype if weight.is_trained else weight.dtype
