"""This module analyzes a model: it builds it on the meta device, traces it and profiles it."""

import contextlib
import functools
import traceback
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._runtime.errors import summarize
from monarch.parallel._analysis.cut_points import find_cut_points
from monarch.parallel._analysis.gradient_clipping import find_clipping
from monarch.parallel._analysis.outline import find_shared_memory, outline_model
from monarch.parallel._analysis.paths import batches_to_trace
from monarch.parallel._analysis.profile import profile
from monarch.parallel._analysis.results import ModelAnalysis
from monarch.parallel._analysis.timing import OpTimer
from monarch.parallel._analysis.trace import Trace, Tracer
from monarch.parallel._analysis.weight_usage import assign_storage, find_changed_tensors
from monarch.parallel._batch.batch import Batch
from monarch.parallel._batch.statistics import (
    Statistic,
)
from monarch.parallel._config import TrainerConfig
from monarch.parallel._model.blocks import OpLocation
from monarch.parallel._tensor_parallel.search import find_roles, search_splits


def analyze_model(
    config: TrainerConfig,
    device: torch.device,
    precision: str | None,
    tensor_sizes: Iterable[int],
    timed: bool = False,
) -> ModelAnalysis:
    """Returns what planning needs to know, for each of these numbers of tensor ranks.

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
        return _untraceable(outline_model(config, model, device, precision), reason)
    analysis = outline_model(config, deferred_model.model, device, precision)
    for name, module in deferred_model.model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            return _untraceable(analysis, f"{name or 'the model'} is TorchScript")
    if reason := find_shared_memory(deferred_model):
        return _untraceable(analysis, reason)
    tracer = Tracer(deferred_model, config.loss, device, precision, config.optimizer is not None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real run will give them
        try:
            _add_traced(analysis, tracer, config, tensor_sizes, OpTimer() if timed else None)
        except UsageError:
            raise
        except Exception as error:
            failed = _failed_module(error, deferred_model.model)
            reason = f"{failed} fails with the sample, on the meta device: {summarize(error)}"
            deferred_model = config.build_model()
            return _untraceable(
                outline_model(config, deferred_model.model, device, precision), reason
            )
        finally:
            config.history.undo_calls()
    return analysis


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
    tensor_sizes: Iterable[int],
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
    optional = tracer.optional_modules(batch, other_paths)
    trace = tracer.find_blocks(batch, optional)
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

    def add_costs(
        size: int,
        trace: Trace,
        shards: dict[str, Tensor],
        collectives: list[tuple[OpLocation, float]],
    ) -> None:
        held = dict(model.named_parameters()) | shards
        gradients = {
            recorder.view(each.grad).storage: analysis.weights[name].is_table
            for name, each in held.items()
            if each.grad is not None
        }
        storages = [recorder.view(each).storage for each in held.values()]
        analysis.costs[size] = profile(
            trace, batch.rows, cut_points, storages, gradients, collectives, timer
        )
        for block in stateful:  # recomputing it would update its buffers or attributes twice
            analysis.costs[size][block].recomputable_bytes = 0

    add_costs(1, trace, {}, [])
    roles = find_roles(model, trace.forward(), weights, splittable)
    trace_again = functools.partial(tracer.run, batch)
    for size in sorted({*tensor_sizes} - {1}):
        try:
            dry_run = search_splits(model, tracer.blocks, recorder, trace_again, roles, size)
        except Exception as error:
            analysis.unsupported_dimensions["tensor"] = (
                f"the model fails with split weights: {summarize(error)}"
            )
            break
        analysis.shard_specs[size] = dry_run.shard_specs
        add_costs(size, dry_run.trace, dry_run.shards, dry_run.collectives)
    _compare_with_other_rows(analysis, tracer, config.sample, trace, batch.rows)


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
