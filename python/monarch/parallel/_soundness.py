"""Checks, before any weight changes, that splitting a batch changes nothing.

A few rows go through the model together, together again, and apart, without noise and without the
quantities that `BatchStatistics` takes care of. The results and the losses must agree.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monarch.distributed._groups import gather
from monarch.ft._options import Refusal
from monarch.parallel._criterion import THE_FIX, Loss
from monarch.parallel._engine import Engine
from monarch.parallel._findings import Findings, Weighting
from monarch.parallel._loader_sample import LoadedBatch
from monarch.parallel._nest import Batch, Nest
from monarch.parallel._parts import Part, Span
from monarch.parallel._totals import Totals

# Relative differences. Rounding gives less; so does noise that stays on, beside a wrong loss.
_CPU_MIXING, _GPU_MIXING, _HALF_MIXING, _RANDOM_LOSS = 1e-3, 1e-2, 0.3, 0.3
_SAVED_ELEMENTS_MAX = 1 << 16
_CHECKS_MAX = 8  # under one plan, since a loss may have another form in every step


class CoupledSamples(Refusal):
    """The model or its loss needs all samples at once, but the plan splits them."""


@dataclass
class _Result:
    tensors: list[Tensor]
    loss: Loss | None
    batch: Batch


def require_sound(engine: Engine) -> None:
    """Runs the sample, and checks a few of its rows."""
    sample = engine.recipe.sample
    engine.layout.findings = Findings()
    with _without_a_trace(engine):
        if engine.criterion.has_loss(*sample.nest.open()):
            engine.evaluate(sample)
    _check(engine, sample)


def check_if_unlike_the_sample(engine: Engine, batch: Batch) -> None:
    """The sample shows nothing if its rows are too few or all alike, nor about other inputs."""
    findings = engine.layout.findings
    batch.require_clear(engine.recipe.sample)
    if batch.form not in findings.batch_forms and _rows_differ(batch, engine):
        _check(engine, batch)


def check_new_loss(engine: Engine, batch: Batch) -> None:
    """After a backward pass whose loss had terms that no check has seen, as after a warm-up."""
    _check(engine, batch if _rows_differ(batch, engine) else engine.recipe.sample)


def _check(engine: Engine, batch: Batch) -> None:
    findings = engine.layout.findings
    if findings.checks >= _CHECKS_MAX:
        return
    findings.checks += 1
    trains = engine.recipe.optimizer is not None
    modes = [False, True] if trains else [False]
    for is_training in modes:
        mode = contextlib.nullcontext() if is_training else engine.evaluating()
        with _without_a_trace(engine), mode:
            _compare(engine, batch, findings)
    if _rows_differ(batch, engine):
        findings.batch_forms.add(batch.form)
    # Only the last stage has seen the results.
    found = [each for each in gather(engine.world, findings if engine.is_last else None) if each]
    engine.layout.findings = findings = next((each for each in found if each.coupling), found[-1])
    findings.loss_forms = {form for each in found for form in each.loss_forms}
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


def _compare(engine: Engine, batch: Batch, findings: Findings) -> None:
    rows, least = _rows_to_check(batch, engine), engine.layout.anatomy.rows_min
    spans = [(0, rows), (0, rows), *((first, least) for first in range(0, rows, least))]
    if not isinstance(batch, LoadedBatch):
        batch = _with_uneven_targets(batch.take(0, rows))
    trials = [_run(engine, batch, spans if rows > least else spans[:1])]
    for result in trials[0]:
        findings.loss_forms |= {result.loss.form} if result.loss else set()
    if rows <= least:
        return
    if not isinstance(batch, LoadedBatch) and (padded := engine.criterion.with_padding(batch)):
        trials.append(_run(engine, padded, spans, may_fail=True))
    if engine.is_last and not findings.coupling:
        findings.coupling = _coupling(engine, [each for each in trials if each], findings)


def _run(
    engine: Engine, batch: Batch, spans: list[tuple[int, int]], may_fail: bool = False
) -> list[_Result]:
    """With autograd's record, which shows what a mean is over, but without its activations."""
    has_loss, results = engine.criterion.has_loss(*batch.nest.open()), []
    whole = None if isinstance(batch, LoadedBatch) else batch
    for number, (first, rows) in enumerate(spans):
        part = Part(batch.take(first, rows), Span(number, rows, 0), whole)
        mark = engine.buffers.mark()
        with torch.autograd.graph.saved_tensors_hooks(_without_values, lambda saved: saved):
            output, loss = engine.try_out(part, has_loss, may_fail)
        engine.buffers.rewind(mark)
        tensors = [each.detach().cpu() for each in Nest.of(output).leaves]
        results.append(_Result(tensors, loss, part.batch))
    has_failed = may_fail and not all(each.loss for each in results)
    return [] if has_failed else results


def _without_values(saved: Tensor) -> Tensor:
    if not saved.is_floating_point() or saved.numel() <= _SAVED_ELEMENTS_MAX:
        return saved.detach()
    return torch.zeros((), dtype=saved.dtype, device=saved.device).expand(saved.shape)


def _coupling(engine: Engine, trials: list[list[_Result]], findings: Findings) -> str:
    """Why the batch cannot be split, or "". It also finds how the parts' losses add up."""
    anatomy = engine.layout.anatomy
    mixing = _CPU_MIXING if engine.device.type == "cpu" else _GPU_MIXING
    if anatomy.precision or anatomy.dtype.itemsize < 4:
        mixing = _HALF_MIXING
    whole, again, *pieces = trials[0]
    is_random = max(map(_difference, whole.tensors, again.tensors), default=0) > mixing / 100
    differences = [
        _difference(tensor, torch.cat(own))
        for tensor, *own in zip(whole.tensors, *(each.tensors for each in pieces), strict=False)
        if tensor.dim() and all(e.shape == (len(tensor) / len(own), *tensor.shape[1:]) for e in own)
    ]
    if whole.batch.terms is not None:  # a collator may order, pad and draw as it likes
        is_random, differences = is_random or not _have_same_values(whole, pieces), []
    noise = max(differences, default=1e-5 if mixing < _HALF_MIXING else mixing / 100)
    if not is_random and noise > mixing:
        return (
            "the model's result for a sample depends on the other samples, so the batch cannot be "
            "split. Are they in the first dimension, as with batch_first=True? If it is meant to, "
            "use a strategy with data, shard and micro_batches of 1"
        )
    if whole.loss is None:
        return ""
    rounding = max(4 * torch.finfo(whole.loss.value.dtype).eps, mixing**2 / 10, 1e-5) + 10 * noise
    tolerance, complaints = _RANDOM_LOSS if is_random else rounding, []
    for weighting in engine.criterion.weightings(findings.weighting):
        weighed = [[_weighed(engine, each, weighting) for each in trial] for trial in trials]
        found = (_complaint(losses, tolerance, noise) for losses in weighed)
        complaints.append(next(filter(None, found), ""))
        if not complaints[-1]:
            findings.weighting = weighting
            findings.growing_divisors[whole.loss.form] = _growing([*itertools.chain(*weighed)])
            return ""
    return complaints[0]


def _weighed(engine: Engine, result: _Result, weighting: Weighting) -> Loss:
    assert result.loss
    return result.loss.weighed(engine.criterion.count(result.batch, weighting), weighting)


def _complaint(losses: list[Loss], tolerance: float, noise: float) -> str:
    whole, _, *pieces = losses
    together, apart = Totals.of([whole], []), Totals.of(pieces, [])
    if not apart.has_even_means:
        return Totals.UNEVEN_MEANS
    scale = max(abs(Totals.of([each], []).mean) if each.count else 0 for each in pieces)
    # A loss near 0 moves by far more than its own rounding.
    if abs(together.mean - apart.mean) > tolerance * scale + 4 * noise * scale**0.5 + 1e-7:
        return (
            f"the loss changes when the batch is split: it is {together.mean:.6g} for a few "
            f"samples, but {apart.mean:.6g} from their parts. {THE_FIX}"
        )
    return ""


def _growing(losses: list[Loss]) -> set[int]:
    """The divisors that were in proportion to the count. In later steps they must be so too."""
    counted = [each for each in losses if each.count and each.form == losses[0].form]
    columns = zip(
        *([float(d) / each.count for d, _ in each.divisors] for each in counted), strict=False
    )
    are_counts_equal = len({each.count for each in counted}) < 2
    return {
        number
        for number, ratios in enumerate(columns)
        if not are_counts_equal and max(ratios) - min(ratios) <= 1e-6 * abs(max(ratios))
    }


def _have_same_values(whole: _Result, pieces: list[_Result]) -> bool:
    """Whether the collator gave the same elements for the samples together as apart."""

    def summary(results: list[_Result]) -> list[float]:
        leaves = [torch.as_tensor(leaf) for each in results for leaf in each.batch.numbers()]
        return [
            sum(each.numel() for each in leaves),
            sum(float(each.double().sum()) for each in leaves),
        ]

    return torch.allclose(torch.tensor(summary([whole])), torch.tensor(summary(pieces)))


def _with_uneven_targets(batch: Batch) -> Batch:
    """`y` may hold weights, which are all equal in the sample but not later."""

    def scaled(each: Any) -> Any:
        if not (each.is_floating_point() and each.dim() and len(each) == batch.rows):
            return each
        return (each.movedim(0, -1) * torch.linspace(1, 0.5, len(each)).to(each)).movedim(-1, 0)

    x, y = batch.nest.open()
    return dataclasses.replace(batch, nest=Batch.of(x, Nest.of(y).map(scaled).open()).nest)


def _difference(one: Any, other: Any) -> float:
    if not one.is_floating_point() or one.shape != other.shape:
        return 0
    one, other = (each.double().nan_to_num(0, 0, 0) for each in (one, other))
    return float((one - other).norm() / one.norm().clamp(1e-30))
