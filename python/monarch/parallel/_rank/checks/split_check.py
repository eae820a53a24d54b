"""Checks, before any weight changes, that splitting a batch changes nothing.

A few rows go through the model together, together again, and apart, without noise and without the
quantities that `BatchStatistics` takes care of. The results and the losses must agree.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch.parallel._analysis.gradient_clipping import NEEDS_WHOLE_BATCH, Clipping
from monarch.parallel._batch.batch import Batch, TensorTree
from monarch.parallel._batch.loader_sample import LoadedBatch
from monarch.parallel._batch.split_report import SplitReport
from monarch.parallel._model.attributes import are_equal, generators_of
from monarch.parallel._rank.buffer_merging import is_close, rule_for
from monarch.parallel._rank.buffers import BufferSnapshot
from monarch.parallel._rank.checks.comparison import (
    CPU_MIXING,
    GPU_MIXING,
    HALF_MIXING,
    Comparison,
    Result,
)
from monarch.parallel._rank.checks.perturbation import perturbed
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.micro_batches import MicroBatch, RowSpan

_SAVED_ELEMENTS_MAX = 1 << 16


class CoupledSamples(UsageError):
    """The model or its loss needs all samples at once, but the plan splits them."""


def require_sound(engine: TrainingEngine) -> None:
    """Checks a few rows of the sample, and then runs all of it."""
    sample = engine.config.sample
    engine.layout.split_report = SplitReport()
    if engine.layout.analysis.clipping is Clipping.BY_NORM:
        engine.layout.split_report.coupling = NEEDS_WHOLE_BATCH.format("by its norm")
    _check(engine, sample)
    with _without_a_trace(engine):
        if engine.criterion.has_loss(*sample.tree.open()):
            engine.evaluate(sample)


def check_if_unlike_the_sample(engine: TrainingEngine, batch: Batch) -> None:
    """The sample shows nothing if its rows are too few or all alike, nor about other inputs."""
    batch.require_clear(engine.config.sample)
    if batch.form not in engine.layout.split_report.batch_forms and _rows_differ(batch, engine):
        _check(engine, batch)


def check_before_inferring(engine: TrainingEngine, batch: Batch, with_loss: bool) -> None:
    batch.require_clear(engine.config.sample)
    if batch.form not in engine.layout.split_report.inferred_forms and _rows_differ(batch, engine):
        _check(engine, batch, may_train=False, with_loss=with_loss)


def check_new_loss(engine: TrainingEngine, batch: Batch, before: BufferSnapshot) -> None:
    """After a backward pass whose loss had terms that no check has seen, as after a warm-up.

    It starts from the state `before` that step, since the next step may lack those terms."""
    with _without_a_trace(engine):
        engine.buffers.rewind(before)
        _check(engine, batch if _rows_differ(batch, engine) else engine.config.sample)


def _check(
    engine: TrainingEngine, batch: Batch, may_train: bool = True, with_loss: bool = True
) -> None:
    split_report = engine.layout.split_report
    trains = may_train and engine.config.optimizer is not None
    with_loss = with_loss and engine.criterion.has_loss(*batch.tree.open())
    with _without_a_trace(engine), engine.evaluating():
        _compare(engine, batch, with_loss, with_padding=not trains)
    if trains:
        weights = engine.layout.analysis.weights
        trained = {name: t for name, t in engine.stage.shards.items() if weights[name].is_trained}
        with _without_a_trace(engine), perturbed(trained):
            _compare(engine, batch, with_loss, with_padding=True)
    if _rows_differ(batch, engine):
        split_report.batch_forms |= {batch.form} if trains else set()
        split_report.inferred_forms |= set() if isinstance(batch, LoadedBatch) else {batch.form}
    found = gather(engine.world, split_report)
    last = found[-engine.layout.stride("pipeline") :]  # only that stage has seen the results
    engine.layout.split_report = split_report = next(
        (each for each in last if each.coupling), last[-1]
    )
    split_report.loss_forms = {form for each in last for form in each.loss_forms}
    split_report.merges = {name: rule for each in found for name, rule in each.merges.items()}
    split_report.unmerged = {name for each in found for name in each.unmerged}
    split_report.row_generators = {path for each in found for path in each.row_generators}
    if split_report.unmerged and engine.layout.was_left_open and not split_report.coupling:
        split_report.coupling = (
            f"the model fills its buffer {min(split_report.unmerged)} from the whole batch, so the "
            "planner splits no batch by itself. To take it from the first micro-batch, give the "
            "strategy a data, shard or micro_batches above 1"
        )
    if split_report.coupling and engine.layout.size("data", "shard", "micro_batches") > 1:
        raise CoupledSamples(split_report.coupling)


@contextlib.contextmanager
def _without_a_trace(engine: TrainingEngine) -> Iterator[None]:
    mark = engine.buffers.mark()
    try:
        with torch.compiler.set_stance("force_eager"):  # each of these shapes is used once
            yield
    finally:
        engine.buffers.rewind(mark)


def _rows_to_check(batch: Batch, engine: TrainingEngine) -> int:
    least = engine.layout.analysis.rows_min
    return min(max(3, 2 * least), batch.rows) // least * least or batch.rows


def _rows_differ(batch: Batch, engine: TrainingEngine) -> bool:
    rows = _rows_to_check(batch, engine)
    if isinstance(batch, LoadedBatch) or rows <= engine.layout.analysis.rows_min:
        return isinstance(batch, LoadedBatch)
    inputs = TensorTree.of(batch.take(0, rows).tree.open()[0]).leaves
    return not inputs or any(
        each.dim() and not each.is_sparse and bool((each != each[:1]).any()) for each in inputs
    )


def _compare(engine: TrainingEngine, batch: Batch, with_loss: bool, with_padding: bool) -> None:
    analysis, split_report = engine.layout.analysis, engine.layout.split_report
    rows, least = _rows_to_check(batch, engine), analysis.rows_min
    spans = [(0, rows), (0, rows), *((first, least) for first in range(0, rows, least))]
    is_cut = not isinstance(batch, LoadedBatch)
    if is_cut:
        batch = _with_telling_targets(batch.take(0, rows))
    results = _run(engine, batch, spans if rows > least else spans[:1], with_loss)
    split_report.loss_forms |= {each.loss.form for each in results if each.loss}
    if rows <= least:
        return
    together, apart = results[1].generators, results[-1].generators
    split_report.row_generators |= {p for p in together if not are_equal(together[p], apart[p])}
    if torch.is_grad_enabled():
        _find_merges(engine, results)
    padded = []
    if is_cut and with_loss and with_padding and (other := engine.criterion.with_padding(batch)):
        padded = _run(engine, other, spans[1:], with_loss, may_fail=True)
    if not engine.is_last:
        return
    mixing = CPU_MIXING if engine.device.type == "cpu" else GPU_MIXING
    if analysis.precision or analysis.dtype.itemsize < 4:
        mixing = HALF_MIXING
    comparison = Comparison(engine.criterion, mixing, *results)
    padded = padded if all(each.loss for each in padded) else []
    split_report.coupling = split_report.coupling or comparison.coupling(split_report, padded)
    if is_cut and not torch.is_grad_enabled():
        split_report.can_join_results &= comparison.can_join(split_report, analysis.row_axes)


def _find_merges(engine: TrainingEngine, results: list[Result]) -> None:
    whole, _, *pieces = results
    split_report = engine.layout.split_report
    for name, before in engine.buffers.changing().items():
        if not all(name in each.buffers for each in results):
            continue
        parts = [(each.buffers[name], each.batch.terms or each.batch.rows) for each in pieces]
        if rule := rule_for(before, whole.buffers[name], parts):
            split_report.merges[name] = rule
        elif not is_close(parts[0][0], whole.buffers[name]):
            split_report.unmerged.add(name)


def _run(
    engine: TrainingEngine,
    batch: Batch,
    spans: list[tuple[int, int]],
    with_loss: bool,
    may_fail: bool = False,
) -> list[Result]:
    """With autograd's record, which shows what a mean is over, but without its activations."""
    whole, results = None if isinstance(batch, LoadedBatch) else batch, []
    mark, generators = engine.buffers.mark(), generators_of(engine.stage.model)
    for number, (first, rows) in enumerate(spans):
        part = MicroBatch(batch.take(first, rows), RowSpan(number, rows, 0), whole)
        with torch.autograd.graph.saved_tensors_hooks(_without_values, lambda saved: saved):
            output, loss = engine.try_out(part, with_loss, may_fail)
        output = TensorTree.of(output).map(lambda each: each.detach().cpu())
        states = {path: each.contents() for path, each in generators.items()}
        results.append(Result(part.batch, output, loss, engine.buffers.changing(), states))
        engine.buffers.rewind(mark)
        # The second run must show the noise, so it and all later ones go on from the first.
        for path, each in generators.items():
            each.put(results[0].generators[path])
    for each in generators.values():
        each.put(each.held)
    return results


def _without_values(saved: Tensor) -> Tensor:
    if not saved.is_floating_point() or saved.numel() <= _SAVED_ELEMENTS_MAX:
        return saved.detach()
    return torch.zeros((), dtype=saved.dtype, device=saved.device).expand(saved.shape)


def _with_telling_targets(batch: Batch) -> Batch:
    """`y` may hold weights, which are all equal in the sample but not later. And a loss that pairs
    the samples of a class needs two of one."""

    def changed(each: Any) -> Any:
        if not (each.dim() and len(each) == batch.rows):
            return each
        if each.is_floating_point():
            return (each.movedim(0, -1) * torch.linspace(1, 0.5, len(each)).to(each)).movedim(-1, 0)
        if each.dim() == 1 and len(each.unique()) == len(each) > 2:
            return each[[0, 0, *range(2, len(each))]]
        return each

    x, y = batch.tree.open()
    return dataclasses.replace(batch, tree=Batch.of(x, TensorTree.of(y).map(changed).open()).tree)
