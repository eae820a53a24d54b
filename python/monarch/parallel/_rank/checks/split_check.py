"""This module checks, before any weight changes, that splitting a batch changes nothing.

A few rows go through the model together, together again, and apart. These trials run without noise,
and without the statistics that `BatchStatistics` takes care of. Their results and losses must
agree.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._training.equality import are_equal
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._analysis.gradient_clipping import NEEDS_WHOLE_BATCH, Clipping
from monarch.parallel._batch.batch import Batch
from monarch.parallel._batch.loader_sample import LoadedBatch
from monarch.parallel._batch.split_report import SplitReport
from monarch.parallel._model.attributes import generators_of
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import DATA_RANKS
from monarch.parallel._rank.buffers.merging import is_close, rule_for
from monarch.parallel._rank.buffers.model_buffers import BufferSnapshot
from monarch.parallel._rank.checks.comparison import (
    CPU_TOLERANCE,
    GPU_TOLERANCE,
    HALF_TOLERANCE,
    Comparison,
    TrialResult,
)
from monarch.parallel._rank.checks.perturbation import perturbed
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.loss_weighting import without_saved_values
from monarch.parallel._rank.micro_batches import MicroBatch, RowSpan
from monarch.parallel._strategy import Strategy


class CoupledSamples(UsageError):
    """The model or its loss needs all samples at once, but the plan splits them."""


def retry_without_splitting(
    attempt: Callable[[Strategy | Plan], None], requested: Strategy | Plan
) -> None:
    """Calls `attempt`, and again with a strategy that splits no batch if the model needs that.

    There is no second attempt if the user has asked for batches to be split.
    """
    try:
        attempt(requested)
    except CoupledSamples as refusal:
        if isinstance(requested, Plan) or requested._splits_batches():
            raise
        try:
            attempt(dataclasses.replace(requested, data=1, shard=1, expert=1, micro_batches=1))
        except UsageError:
            raise refusal from None


def check_before_start(engine: TrainingEngine) -> None:
    """Checks a few rows of the sample, and then runs all of it."""
    sample = engine.config.sample
    engine.layout.split_report = SplitReport()
    if engine.layout.analysis.clipping is Clipping.BY_NORM:
        engine.layout.split_report.coupling = NEEDS_WHOLE_BATCH.format("by its norm")
    _check_sample(engine)
    with _without_side_effects(engine):
        if engine.loss_adapter.has_loss(*sample.tree.open()):
            engine.evaluate(engine.micro_batches_to_infer(sample, with_loss=True))


def check_before_training(engine: TrainingEngine, batch: Batch) -> None:
    """Checks a batch, unless one of its structure has been checked on rows that differ.

    The sample shows nothing about other inputs, and nothing at all if its rows are too few or
    alike.
    """
    batch.require_clear(engine.config.sample)
    is_new = batch.form not in engine.layout.split_report.trained_signatures
    if is_new and _rows_differ(batch, engine):
        _check(engine, batch, rows_differ=True)


def check_before_inferring(engine: TrainingEngine, batch: Batch, with_loss: bool) -> None:
    """Checks a batch in evaluation mode, unless one of its structure has been checked so."""
    batch.require_clear(engine.config.sample)
    form = _inferred_form(engine, batch, with_loss)
    is_new = form not in engine.layout.split_report.inferred_signatures
    if is_new and _rows_differ(batch, engine):
        _check(engine, batch, rows_differ=True, may_train=False, with_loss=with_loss)


def check_new_loss(engine: TrainingEngine, batch: Batch, before: BufferSnapshot) -> None:
    """Checks again after a step whose loss had terms that no check has seen, as after a warm-up.

    It starts from the state `before` that step, since the next step may lack those terms.
    """
    with _without_side_effects(engine):
        engine.buffers.restore(before)
        if _rows_differ(batch, engine):
            _check(engine, batch, rows_differ=True)
        else:
            _check_sample(engine)


def _inferred_form(engine: TrainingEngine, batch: Batch, with_loss: bool) -> int:
    """A check of a loss that calls the model shows nothing about the model's own results."""
    return ~batch.form if with_loss and engine.loss_adapter.calls_model else batch.form


def _check_sample(engine: TrainingEngine) -> None:
    sample = engine.config.sample
    _check(engine, sample, rows_differ=_rows_differ(sample, engine))


def _check(
    engine: TrainingEngine,
    batch: Batch,
    *,
    rows_differ: bool,
    may_train: bool = True,
    with_loss: bool = True,
) -> None:
    """Runs the trials, and raises if the plan splits a batch that must not be split."""
    split_report = engine.layout.split_report
    trains = may_train and engine.config.optimizer is not None
    with_loss = with_loss and engine.loss_adapter.has_loss(*batch.tree.open())
    with _without_side_effects(engine), engine.evaluating():
        _compare(engine, batch, with_loss, with_padding=not trains)
    if trains:
        weights = engine.layout.analysis.weights
        trained = {
            name: t for name, t in engine.partition.shards.items() if weights[name].is_trained
        }
        with _without_side_effects(engine), perturbed(trained):
            _compare(engine, batch, with_loss, with_padding=True)
    if rows_differ and trains:
        split_report.trained_signatures.add(batch.form)
    if rows_differ and not isinstance(batch, LoadedBatch):
        split_report.inferred_signatures.add(_inferred_form(engine, batch, with_loss))
    engine.layout.split_report = split_report = _merged_report(engine, split_report)
    if split_report.unmerged and engine.layout.was_left_open and not split_report.coupling:
        split_report.coupling = (
            f"the model fills its buffer {min(split_report.unmerged)} from the whole batch, so the "
            "planner splits no batch by itself. To take it from the first micro-batch, give the "
            "strategy a data, shard or micro_batches above 1"
        )
    if split_report.coupling and engine.layout.size(*DATA_RANKS, "micro_batches") > 1:
        raise CoupledSamples(split_report.coupling)


def _merged_report(engine: TrainingEngine, own: SplitReport) -> SplitReport:
    """Gathers the reports of all ranks, and returns the one that they all go on with."""
    reports: list[SplitReport] = gather(engine.world, own)
    # Only the last stage has seen the results and the losses.
    of_last_stage = reports[-engine.layout.stride("pipeline") :]
    merged = next((each for each in of_last_stage if each.coupling), of_last_stage[-1])
    merged.loss_signatures = set().union(*(each.loss_signatures for each in of_last_stage))
    merged.merges = {name: rule for each in reports for name, rule in each.merges.items()}
    merged.unmerged = {name for each in reports for name in each.unmerged}
    merged.row_generators = {path for each in reports for path in each.row_generators}
    return merged


@contextlib.contextmanager
def _without_side_effects(engine: TrainingEngine) -> Iterator[None]:
    """Restores the buffers and the attributes afterwards, and compiles nothing meanwhile."""
    before = engine.buffers.snapshot()
    try:
        with torch.compiler.set_stance("force_eager"):  # each of these shapes is used once
            yield
    finally:
        engine.buffers.restore(before)


def _rows_to_check(batch: Batch, engine: TrainingEngine) -> int:
    least = engine.layout.analysis.rows_min
    return min(max(3, 2 * least), batch.rows) // least * least or batch.rows


def _rows_differ(batch: Batch, engine: TrainingEngine) -> bool:
    """Returns whether the checked rows differ from each other, so that a check shows anything."""
    if isinstance(batch, LoadedBatch):
        return True
    rows = _rows_to_check(batch, engine)
    if rows <= engine.layout.analysis.rows_min:
        return False
    inputs = TensorTree.of(batch.take(0, rows).tree.open()[0]).leaves
    return not inputs or any(
        each.dim() and not each.is_sparse and bool((each != each[:1]).any()) for each in inputs
    )


def _compare(engine: TrainingEngine, batch: Batch, with_loss: bool, with_padding: bool) -> None:
    """Runs a few rows together, together again and apart, and notes the findings in the report."""
    analysis, split_report = engine.layout.analysis, engine.layout.split_report
    rows = _rows_to_check(batch, engine)
    least = analysis.rows_min
    spans = [(0, rows), (0, rows), *((first, least) for first in range(0, rows, least))]
    is_sliceable = not (isinstance(batch, LoadedBatch) or batch.whole)
    if is_sliceable:
        batch = _with_varied_targets(batch.take(0, rows))
    results = _run_trials(engine, batch, spans if rows > least else spans[:1], with_loss)
    split_report.loss_signatures |= {each.loss.signature for each in results if each.loss}
    if rows <= least:
        return
    together, apart = results[1].generators, results[-1].generators
    split_report.row_generators |= {p for p in together if not are_equal(together[p], apart[p])}
    if torch.is_grad_enabled():
        _find_merges(engine, results)
    padded = []
    if is_sliceable and with_loss and with_padding:
        padded_batch = engine.loss_adapter.with_padding(batch)
        if padded_batch:
            padded = _run_trials(engine, padded_batch, spans[1:], with_loss, may_fail=True)
    if not engine.is_last_stage:
        return
    threshold = CPU_TOLERANCE if engine.device.type == "cpu" else GPU_TOLERANCE
    if analysis.precision or analysis.dtype.itemsize < 4:
        threshold = HALF_TOLERANCE
    comparison = Comparison(engine.loss_adapter, threshold, *results)
    padded = padded if all(each.loss for each in padded) else []
    split_report.coupling = split_report.coupling or comparison.coupling(split_report, padded)
    has_results = not (with_loss and engine.loss_adapter.calls_model)
    if is_sliceable and has_results and not torch.is_grad_enabled():
        split_report.can_join_results &= comparison.can_join(split_report, analysis.row_axes)


def _find_merges(engine: TrainingEngine, results: list[TrialResult]) -> None:
    together, _, *apart = results
    split_report = engine.layout.split_report
    for name, before in engine.buffers.changing().items():
        if not all(name in each.buffers for each in results):
            continue
        values = [(each.buffers[name], each.batch.terms or each.batch.rows) for each in apart]
        if rule := rule_for(before, together.buffers[name], values):
            split_report.merges[name] = rule
        elif not is_close(values[0][0], together.buffers[name]):
            split_report.unmerged.add(name)


def _run_trials(
    engine: TrainingEngine,
    batch: Batch,
    spans: list[tuple[int, int]],
    with_loss: bool,
    may_fail: bool = False,
) -> list[TrialResult]:
    """Runs a trial for each first row and count in `spans`, all from the same state.

    They build autograd's graph, which shows what a mean is over, but keep no large activations.
    """
    source = None if isinstance(batch, LoadedBatch) else batch
    results = []
    before = engine.buffers.snapshot()
    generators = generators_of(engine.partition.model)
    for number, (first, rows) in enumerate(spans):
        micro_batch = MicroBatch(batch.take(first, rows), RowSpan(number, rows, 0), source)
        with without_saved_values():
            output, loss = engine.trial_forward(micro_batch, with_loss, may_fail)
        output = TensorTree.of(output).map(lambda each: each.detach().cpu())
        states = {path: each.contents() for path, each in generators.items()}
        results.append(
            TrialResult(micro_batch.batch, output, loss, engine.buffers.changing(), states)
        )
        engine.buffers.restore(before)
        # The second run must show the noise, so it and all later ones go on from the first.
        for path, generator in generators.items():
            generator.put(results[0].generators[path])
    for generator in generators.values():
        generator.put(generator.saved)
    return results


def _with_varied_targets(batch: Batch) -> Batch:
    """Changes `y` so that a check can show more about the loss.

    Floats get a different scale in each row, since they may be weights that are equal only in the
    sample. Two rows get the same class, since a loss may pair the samples of a class.
    """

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
