"""This module weighs a micro-batch's loss, so that the gradients add up to those of one process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._analysis.gradient_clipping import NEEDS_WHOLE_BATCH
from monarch.parallel._batch.loss import NUM_ITEMS_KEY, Loss, LossAdapter, tokens_in
from monarch.parallel._batch.split_report import SplitReport
from monarch.parallel._batch.statistics import BatchStatistics
from monarch.parallel._model.wrapper_tensor import WrapperTensor
from monarch.parallel._rank.micro_batches import MicroBatch, RowSpan

_SAVED_ELEMENTS_MAX = 1 << 16


def with_own_num_items(
    adapter: LossAdapter, report: SplitReport, micro_batch: MicroBatch, x: Any
) -> Any:
    """Scales the count that Hugging Face's Trainer has put in `x` down to this micro-batch.

    The model's loss is then a mean over the micro-batch, like any other.
    """
    if not (micro_batch.source and adapter.takes_num_items(x)):
        return x
    items = float(x[NUM_ITEMS_KEY]) * (_portion(adapter, report, micro_batch) or 1)
    return dict(x) | {NUM_ITEMS_KEY: torch.tensor(items)}


def weighted_loss(
    adapter: LossAdapter,
    report: SplitReport,
    micro_batch: MicroBatch,
    output: Any,
    inputs: tuple[Any, Any],
    is_trial: bool,
    statistics: BatchStatistics,
) -> tuple[Loss, list[Tensor]]:
    """Returns the detached loss of the model's `output`, and the roots of its backward pass.

    The loss of a trial is not weighed by its count, since the split check is to find how.
    """
    x, y = inputs
    source = micro_batch.source
    if not torch.is_grad_enabled():  # only autograd's graph shows what a mean is over
        tree = TensorTree.of(output).map(lambda t: t.detach().requires_grad_(t.is_floating_point()))
        output = tree.open()
    with torch.enable_grad():
        loss = adapter.loss(output, y)
    roots = [loss.value]
    loss.detach()
    if source and adapter.takes_num_items(x):
        loss.divisors = []  # that divisor is meant to differ from batch to batch
    loss.count = float(loss.count)
    loss.is_gathered = bool(statistics.gathered)
    if loss.is_gathered and not is_trial:
        statistics.require_same_loss(loss.value)
    if not is_trial:
        loss = adapter.weigh(loss, micro_batch.batch, report)
        if source and source.weight is not None:
            portion = 1 if loss.is_summed else _portion(adapter, report, micro_batch)
            loss.factor = source.weight * portion
            loss.is_summed = True
            loss.divisors = [] if source.whole else loss.divisors
    weight = micro_batch.span.loss_weight
    if 0 < weight < 1:  # this replica has the whole batch
        loss.divisors = [(divisor * weight, True) for divisor, grows in loss.divisors if grows]
    loss.count *= weight
    loss.factor *= weight
    loss.tokens = tokens_in(x) * weight
    if not loss.count:
        loss.factor = 0
        # The loss may be 0 / 0, and then so may its gradient. The backward pass must still run, so
        # it starts from the model's results.
        if not loss.value.isfinite():
            results = [] if adapter.calls_model else TensorTree.of(output).leaves
            if adapter.calls_model or any(isinstance(each, WrapperTensor) for each in results):
                _drop_nan_gradients(roots[0])  # since autograd does not know those results
            else:
                roots = [each for each in results if each.dim()] or roots
    return loss, [each for each in roots if each.requires_grad]


def scale_of_one_process(loss: Loss, span: RowSpan, rows: int, is_unsplit: bool) -> float:
    """Returns the factor that gives a backward pass the very gradients of one process.

    A model that clips the gradients of its activations needs those, and not a multiple of them.
    """
    if is_unsplit:
        return 1 if loss.is_summed else 1 / (loss.count or 1)
    if loss.is_summed or loss.count != span.rows * span.loss_weight:
        raise UsageError(NEEDS_WHOLE_BATCH.format("and its loss is no mean over the samples"))
    return 1 / rows


def _drop_nan_gradients(loss: Tensor) -> None:
    """Has each operation of the loss's backward pass hand on 0 in the place of NaN."""

    def drop(gradients: Any, _: Any) -> Any:
        return tuple(None if each is None else each.nan_to_num(0, 0, 0) for each in gradients)

    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(drop)
            pending += (earlier for earlier, _ in node.next_functions)


def _portion(adapter: LossAdapter, report: SplitReport, micro_batch: MicroBatch) -> float:
    """Returns the fraction of its batch's terms that the micro-batch has."""
    assert micro_batch.source
    total = adapter.count(micro_batch.source, report.weighting)
    return adapter.count(micro_batch.batch, report.weighting) / total if total else 0


def without_saved_values() -> contextlib.AbstractContextManager[None]:
    """In this context autograd keeps no large activations, so no backward pass may follow."""

    def pack(saved: Tensor) -> Tensor:
        if not saved.is_floating_point() or saved.numel() <= _SAVED_ELEMENTS_MAX:
            return saved.detach()
        return torch.zeros((), dtype=saved.dtype, device=saved.device).expand(saved.shape)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved)


@contextlib.contextmanager
def graph_without_values() -> Iterator[None]:
    with torch.enable_grad(), without_saved_values():
        yield
