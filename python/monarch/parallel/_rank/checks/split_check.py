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

from monarch._base.errors import Refusal
from monarch._groups.groups import gather
from monarch.parallel._analysis.gradient_clipping import NEEDS_WHOLE_BATCH, Clipping
from monarch.parallel._batch.batch import Batch, Nest
from monarch.parallel._batch.loader_sample import LoadedBatch
from monarch.parallel._batch.split_report import Findings
from monarch.parallel._model.attributes import are_equal, generators_of
from monarch.parallel._rank.buffer_merging import is_close, rule_for
from monarch.parallel._rank.buffers import Mark
from monarch.parallel._rank.checks.comparison import (
    CPU_MIXING,
    GPU_MIXING,
    HALF_MIXING,
    Comparison,
    Result,
)
from monarch.parallel._rank.checks.perturbation import disturbed
from monarch.parallel._rank.engine import Engine
from monarch.parallel._rank.micro_batches import Part, Span

_SAVED_ELEMENTS_MAX = 1 << 16


class CoupledSamples(Refusal):
    """The model or its loss needs all samples at once, but the plan splits them."""


def require_sound(engine: Engine) -> None:
    """Checks a few rows of the sample, and then runs all of it."""
    sample = engine.recipe.sample
    engine.layout.findings = Findings()
    if engine.layout.anatomy.clipping is Clipping.BY_NORM:
        engine.layout.findings.coupling = NEEDS_WHOLE_BATCH.format("by its norm")
    _check(engine, sample)
    with _without_a_trace(engine):
        if engine.criterion.has_loss(*sample.nest.open()):
            engine.evaluate(sample)


def check_if_unlike_the_sample(engine: Engine, batch: Batch) -> None:
    """The sample shows nothing if its rows are too few or all alike, nor about other inputs."""
    batch.require_clear(engine.recipe.sample)
    if batch.form not in engine.layout.findings.batch_forms and _rows_differ(batch, engine):
        _check(engine, batch)


def check_before_inferring(engine: Engine, batch: Batch, with_loss: bool) -> None:
    batch.require_clear(engine.recipe.sample)
    if batch.form not in engine.layout.findings.inferred_forms and _rows_differ(batch, engine):
        _check(engine, batch, may_train=False, with_loss=with_loss)


def check_new_loss(engine: Engine, batch: Batch, before: Mark) -> None:
    """After a backward pass whose loss had terms that no check has seen, as after a warm-up.

    It starts from the state `before` that step, since the next step may lack those terms."""
    with _without_a_trace(engine):
        engine.buffers.rewind(before)
        _check(engine, batch if _rows_differ(batch, engine) else engine.recipe.sample)


def _check(engine: Engine, batch: Batch, may_train: bool = True, with_loss: bool = True) -> None:
    findings = engine.layout.findings
    trains = may_train and engine.recipe.optimizer is not None
    with_loss = with_loss and engine.criterion.has_loss(*batch.nest.open())
    with _without_a_trace(engine), engine.evaluating():
        _compare(engine, batch, with_loss, with_padding=not trains)
    if trains:
        weights = engine.layout.anatomy.weights
        trained = {name: t for name, t in engine.stage.shards.items() if weights[name].is_trained}
        with _without_a_trace(engine), disturbed(trained):
            _compare(engine, batch, with_loss, with_padding=True)
    if _rows_differ(batch, engine):
        findings.batch_forms |= {batch.form} if trains else set()
        findings.inferred_forms |= set() if isinstance(batch, LoadedBatch) else {batch.form}
    found = gather(engine.world, findings)
    last = found[-engine.layout.stride("pipeline") :]  # only that stage has seen the results
    engine.layout.findings = findings = next((each for each in last if each.coupling), last[-1])
    findings.loss_forms = {form for each in last for form in each.loss_forms}
    findings.merges = {name: rule for each in found for name, rule in each.merges.items()}
    findings.unmerged = {name for each in found for name in each.unmerged}
    findings.row_generators = {path for each in found for path in each.row_generators}
    if findings.unmerged and engine.layout.was_left_open and not findings.coupling:
        findings.coupling = (
            f"the model fills its buffer {min(findings.unmerged)} from the whole batch, so the "
            "planner splits no batch by itself. To take it from the first micro-batch, give the "
            "strategy a data, shard or micro_batches above 1"
        )
    if findings.coupling and engine.layout.size("data", "shard", "micro_batches") > 1:
        raise CoupledSamples(findings.coupling)


@contextlib.contextmanager
def _without_a_trace(engine: Engine) -> Iterator[None]:
    mark = engine.buffers.mark()
    try:
        with torch.compiler.set_stance("force_eager"):  # each of these shapes is used once
            yield
    finally:
        engine.buffers.rewind(mark)


def _rows_to_check(batch: Batch, engine: Engine) -> int:
    least = engine.layout.anatomy.rows_min
    return min(max(3, 2 * least), batch.rows) // least * least or batch.rows


def _rows_differ(batch: Batch, engine: Engine) -> bool:
    rows = _rows_to_check(batch, engine)
    if isinstance(batch, LoadedBatch) or rows <= engine.layout.anatomy.rows_min:
        return isinstance(batch, LoadedBatch)
    inputs = Nest.of(batch.take(0, rows).nest.open()[0]).leaves
    return not inputs or any(
        each.dim() and not each.is_sparse and bool((each != each[:1]).any()) for each in inputs
    )


def _compare(engine: Engine, batch: Batch, with_loss: bool, with_padding: bool) -> None:
    anatomy, findings = engine.layout.anatomy, engine.layout.findings
    rows, least = _rows_to_check(batch, engine), anatomy.rows_min
    spans = [(0, rows), (0, rows), *((first, least) for first in range(0, rows, least))]
    is_cut = not isinstance(batch, LoadedBatch)
    if is_cut:
        batch = _with_telling_targets(batch.take(0, rows))
    results = _run(engine, batch, spans if rows > least else spans[:1], with_loss)
    findings.loss_forms |= {each.loss.form for each in results if each.loss}
    if rows <= least:
        return
    together, apart = results[1].generators, results[-1].generators
    findings.row_generators |= {p for p in together if not are_equal(together[p], apart[p])}
    if torch.is_grad_enabled():
        _find_merges(engine, results)
    padded = []
    if is_cut and with_loss and with_padding and (other := engine.criterion.with_padding(batch)):
        padded = _run(engine, other, spans[1:], with_loss, may_fail=True)
    if not engine.is_last:
        return
    mixing = CPU_MIXING if engine.device.type == "cpu" else GPU_MIXING
    if anatomy.precision or anatomy.dtype.itemsize < 4:
        mixing = HALF_MIXING
    comparison = Comparison(engine.criterion, mixing, *results)
    padded = padded if all(each.loss for each in padded) else []
    findings.coupling = findings.coupling or comparison.coupling(findings, padded)
    if is_cut and not torch.is_grad_enabled():
        findings.can_join_results &= comparison.can_join(findings, anatomy.row_axes)


def _find_merges(engine: Engine, results: list[Result]) -> None:
    whole, _, *pieces = results
    findings = engine.layout.findings
    for name, before in engine.buffers.changing().items():
        if not all(name in each.buffers for each in results):
            continue
        parts = [(each.buffers[name], each.batch.terms or each.batch.rows) for each in pieces]
        if rule := rule_for(before, whole.buffers[name], parts):
            findings.merges[name] = rule
        elif not is_close(parts[0][0], whole.buffers[name]):
            findings.unmerged.add(name)


def _run(
    engine: Engine,
    batch: Batch,
    spans: list[tuple[int, int]],
    with_loss: bool,
    may_fail: bool = False,
) -> list[Result]:
    """With autograd's record, which shows what a mean is over, but without its activations."""
    whole, results = None if isinstance(batch, LoadedBatch) else batch, []
    mark, generators = engine.buffers.mark(), generators_of(engine.stage.model)
    for number, (first, rows) in enumerate(spans):
        part = Part(batch.take(first, rows), Span(number, rows, 0), whole)
        with torch.autograd.graph.saved_tensors_hooks(_without_values, lambda saved: saved):
            output, loss = engine.try_out(part, with_loss, may_fail)
        output = Nest.of(output).map(lambda each: each.detach().cpu())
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

    x, y = batch.nest.open()
    return dataclasses.replace(batch, nest=Batch.of(x, Nest.of(y).map(changed).open()).nest)
