"""This module analyzes a model: it builds it on the meta device, traces it and profiles it."""

import contextlib
import gc
import traceback
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from monarch._base.errors import UsageError
from monarch._runtime.errors import summarize
from monarch.parallel._analysis.cut_points import find_cut_points
from monarch.parallel._analysis.expert_usage import add_experts
from monarch.parallel._analysis.gpu_attention import FusedAttention
from monarch.parallel._analysis.gradient_clipping import find_clipping
from monarch.parallel._analysis.outline import find_shared_memory, outline_model
from monarch.parallel._analysis.paths import batches_to_trace
from monarch.parallel._analysis.results import ModelAnalysis, Request
from monarch.parallel._analysis.splits import SplitAnalyzer
from monarch.parallel._analysis.timing import OpTimer
from monarch.parallel._analysis.trace import Trace, Tracer
from monarch.parallel._analysis.weight_usage import (
    assign_storage,
    find_changed_tensors,
    find_narrow_weights,
)
from monarch.parallel._batch.batch import Batch
from monarch.parallel._batch.lazy_logits import LazyHead
from monarch.parallel._batch.statistics import (
    Statistic,
)
from monarch.parallel._config import TrainerConfig
from monarch.parallel._experts.fused import FusedExperts
from monarch.parallel._experts.layers import Kind, find_expert_layers, parent_name


def analyze_model(
    config: TrainerConfig,
    device: torch.device,
    request: Request,
    timed: bool = False,
) -> ModelAnalysis:
    """Returns what planning needs to know, for the plans that are requested.

    A model that cannot run on the meta device can still be replicated. With `timed`, the costs are
    measured on this CPU.
    """
    try:
        deferred_model = config.build_model()
    except UsageError:
        raise
    except Exception as error:
        model = config.build_model(deferred=False).model
        reason = f"build_model does not run on the meta device: {summarize(error)}"
        return _untraceable(outline_model(config, model, device, request), reason)
    analysis = outline_model(config, deferred_model.model, device, request)
    for name, module in deferred_model.model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            return _untraceable(analysis, f"{name or 'the model'} is TorchScript")
    if reason := find_shared_memory(deferred_model):
        return _untraceable(analysis, reason)
    tracer = Tracer(
        deferred_model, config.loss, device, request.precision, config.optimizer is not None
    )
    attention = FusedAttention() if request.is_for_absent_gpus else contextlib.nullcontext()
    with warnings.catch_warnings(), attention, _without_garbage_collection():
        warnings.simplefilter("ignore")  # the real run will give them
        try:
            _add_traced(analysis, tracer, config, OpTimer() if timed else None)
        except UsageError:
            raise
        except Exception as error:
            failed = _failed_module(error, deferred_model.model)
            reason = f"{failed} fails with the sample, on the meta device: {summarize(error)}"
            deferred_model = config.build_model()
            return _untraceable(
                outline_model(config, deferred_model.model, device, request), reason
            )
        finally:
            config.history.undo_calls()
    return analysis


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A trace makes a million objects that all stay, and walking them would take half its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _failed_module(error: Exception, model: nn.Module) -> str:
    """Returns the name of the innermost module in the error's traceback."""
    names = {id(module): name for name, module in model.named_modules()}
    innermost = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        innermost = names.get(id(frame.f_locals.get("self")), innermost)
    return innermost or "the model"


def _untraceable(analysis: ModelAnalysis, reason: str) -> ModelAnalysis:
    """Marks a model that could not be traced, and so allows only data parallelism."""
    analysis.unsupported_dimensions |= dict.fromkeys(("shard", "tensor", "pipeline"), reason)
    analysis.changing_buffers = set(analysis.buffers)
    return analysis


def _add_traced(
    analysis: ModelAnalysis,
    tracer: Tracer,
    config: TrainerConfig,
    timer: OpTimer | None,
) -> None:
    """Completes the outline with all that calls of the model show."""
    model, recorder = tracer.model, tracer.recorder
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(analysis.weights[name].is_trained)
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # the meta device has no sparse gradients
    # These two give the names of the tensors by their storages.
    weights = {recorder.view(each).storage: name for name, each in model.named_parameters()}
    buffers = {
        recorder.view(buffer).storage: name
        for name, buffer in model.named_buffers()
        if not buffer.is_sparse
    }
    batch, other_paths = batches_to_trace(config.sample)
    if not analysis.request.is_in_place:
        _prepare_experts(tracer, analysis.request)
    optional = tracer.optional_modules(batch, other_paths)
    trace = _trace_with_head(analysis, tracer, batch, optional)
    analysis.blocks = tracer.blocks
    if trace.repeated_calls:
        reason = f"compute_loss calls {min(trace.repeated_calls)} more than once"
        analysis.unsupported_dimensions["pipeline"] = reason
    if trace.gathers_in_call:
        analysis.unsupported_dimensions["pipeline"] = "gather_batch is called outside of loss="
    analysis.clipping = find_clipping(trace)
    cut_points = find_cut_points(trace, weights)
    analysis.last_uses = cut_points.last_uses
    analysis.forbidden_cuts = cut_points.forbidden_cuts
    splittable = assign_storage(analysis, tracer, trace, weights | buffers, batch.rows)
    analysis.has_other_paths |= bool(optional)
    stateful = find_changed_tensors(analysis, tracer, trace, weights | buffers)
    assert tracer.side_effects
    tracer.side_effects.require_shared_with(config.users_loss)
    stateful |= trace.stateful_blocks | _add_side_effects(analysis, tracer, trace, batch)
    _add_statistics(analysis, trace)
    add_experts(analysis, tracer, trace, weights | buffers, batch.rows, stateful, optional)
    if analysis.precision:
        find_narrow_weights(analysis, model, trace, weights)
    _add_sequence_blocks(analysis, trace)
    splits = SplitAnalyzer(analysis, tracer, trace, batch, cut_points, stateful, timer)
    splits.add_all(weights, splittable)
    _compare_with_other_rows(analysis, tracer, config.sample, trace, batch.rows)


def _prepare_experts(tracer: Tracer, request: Request) -> None:
    """Has fused experts run as they will in training, and keeps each list of experts in a block."""
    tracer.expert_layers = find_expert_layers(tracer.model)
    for name, layer in tracer.expert_layers.items():
        if layer.kind is not Kind.LISTED:
            FusedExperts(tracer.model.get_submodule(name), layer)
            continue
        parent = parent_name(name)
        inside = f"{parent}." if parent else ""
        is_divided = any(
            each != parent and each.startswith(inside) for each in request.planned_blocks
        )
        if not is_divided and (parent or request.needs_experts):
            tracer.undivided.add(tracer.model.get_submodule(parent))


def _trace_with_head(
    analysis: ModelAnalysis, tracer: Tracer, batch: Batch, optional: set[nn.Module]
) -> Trace:
    """Finds the blocks. The logits stay lazy if the loss needs no more than their cross-entropy."""
    has_loss = tracer.loss_adapter.has_loss(*batch.tree.open())
    if has_loss and not analysis.request.is_in_place and (name := LazyHead.find(tracer.model)):
        tracer.head = head = LazyHead(tracer.model.get_submodule(name))  # type: ignore[arg-type]
        head.is_on = True
        with contextlib.suppress(Exception):  # if the model fails without it too, that is reported
            trace = tracer.find_blocks(batch, optional)
            is_last = not tracer.blocks[-1] or f"{name}.".startswith(f"{tracer.blocks[-1]}.")
            if head.was_chunked and not head.was_whole and is_last:
                analysis.head = name
                return trace
        head.remove()
    return tracer.find_blocks(batch, optional)


def _add_sequence_blocks(analysis: ModelAnalysis, trace: Trace) -> None:
    """Finds the blocks that have attention, and that leave their input as it is."""
    attending, changing = set(), set()
    for operation in trace.forward():
        block, is_inside, *_ = operation.location
        packet = operation.function.overloadpacket
        if is_inside and ("attention" in packet.__name__ or packet is torch.ops.aten.bmm):
            attending.add(block)
        for view in operation.changes if is_inside else ():
            made_at = view.storage.writes[0].location
            if view.storage.writes[0] is not operation and made_at and made_at[:2] != (block, True):
                changing.add(block)
    blocks = (attending - changing) & trace.lengths.keys()
    analysis.sequence_blocks = {analysis.blocks[index] for index in blocks}
    analysis.length = max((trace.lengths[index] for index in blocks), default=0)
    reason = "" if blocks else "no layer with attention takes samples, positions and features first"
    if analysis.clipping:
        reason = "the model clips the gradients of its activations"
    for option in ("context", "sequence") if reason else ():
        analysis.unsupported_dimensions.setdefault(option, reason)


def _add_side_effects(
    analysis: ModelAnalysis, tracer: Tracer, trace: Trace, batch: Batch
) -> set[int]:
    """Forbids the cuts that changes to Python state rule out. Returns the stateful blocks."""
    stateful: set[int] = set()
    block_count = len(analysis.blocks)
    side_effects = tracer.side_effects
    analysis.has_counters = bool(side_effects and side_effects.changes_numbers())
    if side_effects and side_effects.names:
        # The first call has shown what changes. Another shows who uses that.
        tracer.run(batch, backward=False)
        stateful |= side_effects.stateful_blocks()
        analysis.forbidden_cuts = side_effects.forbidden_cuts(block_count) | analysis.forbidden_cuts
    for block in trace.blocks_changing_arguments:
        reason = f"{analysis.blocks[block]} changes a Python value in its arguments"
        later_cuts = dict.fromkeys(range(block + 1, block_count), reason)
        analysis.forbidden_cuts = later_cuts | analysis.forbidden_cuts
        stateful.add(block)
    changed = [*analysis.changing_buffers, *(side_effects.names.values() if side_effects else ())]
    # A recurrent layer renews its list of weights whenever FSDP has exchanged them.
    modules = tracer.model.named_modules()
    changed += (
        f"the list of weights in {n}" for n, each in modules if isinstance(each, nn.RNNBase)
    )
    if changed or stateful:
        reason = (
            f"forward changes {min(changed, default='an argument')}, and each chunk would call it"
        )
        analysis.unsupported_dimensions["interleave"] = reason
    tracer.side_effects = None
    return stateful


def _add_statistics(analysis: ModelAnalysis, trace: Trace) -> None:
    """Adds those that the model's code takes by functions, and that its layers did not show."""
    for statistic in trace.statistics:
        is_functional_norm = statistic is Statistic.BATCH_NORM and not analysis.has_batch_norm
        also_in_evaluation = statistic is not Statistic.BATCH_NORM or is_functional_norm
        analysis.statistics.setdefault(statistic, also_in_evaluation)
        analysis.has_batch_norm |= is_functional_norm
        analysis.may_take_statistics = True


def _compare_with_other_rows(
    analysis: ModelAnalysis, tracer: Tracer, sample: Batch, trace: Trace, traced: int
) -> None:
    """Calls the model with another number of rows, to find what depends on that number.

    If one row fails, as it may with `squeeze()` or batch normalisation, the model needs two.
    """
    if len(trace.output_shapes) > 2 or trace.generators:  # every block may add to these
        tracer.skipped = set()
    analysis.shared_draws = {site for site, shapes in trace.draws.items() if shapes == {()}}
    for rows in sorted({1, min(traced + 1, sample.rows)} - {traced}):
        with contextlib.suppress(Exception):
            other = tracer.run(sample.take(0, rows), backward=False)
            row_axes = [
                [axis for axis, (a, b) in enumerate(zip(*pair, strict=True)) if a != b]
                for pair in zip(other.output_shapes, trace.output_shapes, strict=True)
            ]
            # With a collator, other sizes than the rows may differ too.
            if sample.terms is None and not tracer.loss_adapter.calls_model:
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
