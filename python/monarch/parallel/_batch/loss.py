"""This module calls the user's model and loss, and weighs the loss of a micro-batch.

The losses of the micro-batches must add up to that of the whole batch. To check that, it reads from
autograd's graph what each mean in the loss was divided by.
"""

import contextlib
import enum
import functools
import inspect
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from monarch._base.errors import UsageError
from monarch._torch import autograd
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._batch.batch import Batch, Items
from monarch.parallel._batch.mean_counts import DIVISIONS, MeanCounts
from monarch.parallel._batch.model_loss import ModelLoss, without_metrics
from monarch.parallel._batch.split_report import SplitReport, Weighting
from monarch.parallel._model.wrapper_tensor import name_of

DIVISORS_MAX = 8
LOSS_ADVICE = (
    "Return the mean over the samples, or else (sum, count), such as the sum over the tokens that "
    "are not padding and their number. A loss that needs the whole batch works with gather_batch, "
    "or where data, shard and micro_batches are 1"
)
#: The keyword by which Hugging Face's Trainer tells a model what to divide its loss by.
NUM_ITEMS_KEY = "num_items_in_batch"
_IGNORED = -100
_NODES_MAX = 256
#: For each function that divides, the position of the divisor among its arguments.
_DIVISOR_POSITIONS = {"reciprocal": 0, "__rdiv__": 0, "__rtruediv__": 0} | dict.fromkeys(
    DIVISIONS, 1
)


class LossKind(enum.Enum):
    """This says where a loss comes from."""

    #: The user's function has returned one number.
    SCALAR = enum.auto()
    #: The user's function has returned `(sum, count)`.
    SUM_AND_COUNT = enum.auto()
    #: A Hugging Face model has computed its own loss.
    MODEL = enum.auto()


@dataclass
class Loss:
    """This is the loss of one micro-batch. `value * factor` is a sum of `count` terms."""

    value: Tensor
    factor: float
    count: float
    kind: LossKind
    #: Whether the step's loss is that sum itself, and is not divided by the count.
    is_summed: bool = False
    #: What means within it were divided by, and whether each must be in proportion to `count`.
    divisors: list[tuple[Any, bool]] = field(default_factory=list)
    #: A checksum of the last operations that made it, which changes if it gets another term.
    signature: int = 0
    #: Whether it is made of sums, each divided by something that needs no gradient.
    is_made_of_means: bool = True
    #: The further values that the user's function has named. Each is a mean over `count` terms,
    #: or a sum with its own count.
    metrics: dict[str, Any] = field(default_factory=dict)
    #: How many tokens the micro-batch's input has, or 0 if it is no text.
    tokens: Any = 0
    #: Whether it is the loss of the whole batch, by `gather_batch`, and so equal on all data ranks.
    is_gathered: bool = False

    def detach(self) -> None:
        """Reads the divisors and the signature from autograd's graph, and then lets go of that."""
        nodes = _last_nodes(self.value)
        names = [each.name() for each in nodes]
        zeroed_terms = sum(map(_is_times_zero, nodes))
        self.signature = zlib.crc32(repr((sorted(names), zeroed_terms)).encode())
        found = [] if self.kind is LossKind.SUM_AND_COUNT else [*_divisors(nodes), *self.divisors]
        quotients = [each for each in nodes if each.name().startswith("DivBackward")]
        sums = sum(name.startswith("Sum") for name in names)
        has_trained_divisor = any(node for q in quotients for node, _ in q.next_functions[1:])
        if sums > len(quotients) + len(self.divisors) or has_trained_divisor:
            self.is_made_of_means = False
        self.divisors = found[:DIVISORS_MAX]
        self.value = self.value.detach()

    def weighed(self, count: float, weighting: Weighting) -> "Loss":
        """Returns it as a loss of `count` terms. One that has given its own count is unchanged."""
        if self.kind is LossKind.SUM_AND_COUNT:
            return self
        is_summed = weighting is Weighting.SUM
        return replace(self, factor=1 if is_summed else count, count=count, is_summed=is_summed)

    def require_growing(self, indices: Collection[int]) -> None:
        """Marks these divisors as ones that must be in proportion to the count.

        A model divides by many things, so of its own loss only the marked divisors are kept.
        """
        marked = [
            (divisor, must_grow or index in indices)
            for index, (divisor, must_grow) in enumerate(self.divisors)
        ]
        self.divisors = [each for each in marked if each[1] or self.kind is LossKind.SCALAR]


class LossAdapter:
    """This gives one interface to a model with the user's loss, and to one that has its own.

    The second kind is a Hugging Face model for which the user has given no loss.
    """

    def __init__(self, model: nn.Module, loss: Callable[..., Any] | None) -> None:
        self._model, self._loss = model, loss
        configs = (vars(module).get("config") for module in model.modules())
        self._configs: dict[int, Any] = {
            id(config): config for config in configs if hasattr(config, "use_cache")
        }
        self._is_hugging_face = loss is None and hasattr(model, "can_generate")
        #: Whether the loss calls the model itself.
        self.calls_model = isinstance(loss, ModelLoss)
        #: Whether it is a function of the model's results.
        self.takes_results = loss is not None and not self.calls_model

    def has_loss(self, x: Any, y: Any) -> bool:
        if self._is_hugging_face:
            return y is not None or (isinstance(x, Mapping) and labels_in(x) is not None)
        return self._loss is not None

    def call(self, x: Any, y: Any, with_loss: bool) -> Callable[[], Any]:
        """Returns the model, or the loss that calls it, with its arguments bound.

        A dict gives keywords, and a tuple or a list several arguments, if `forward` takes them.
        """
        if isinstance(x, Items) and not self.calls_model:
            raise UsageError(
                f"a batch is (x, y), or x alone, but this one has {len(x)} items. Only "
                "compute_loss takes those"
            )
        if with_loss and self.calls_model:
            return functools.partial(self._apply_loss, self._model, x if y is None else (x, y))
        args: Any = (x,)
        kwargs = {}
        if isinstance(x, Mapping) and self._takes((), x):
            args = ()
            kwargs = dict(x)
        elif type(x) in (tuple, list) and len(x) > 1 and self._takes(x, {}):
            args = x
        if self._is_hugging_face and y is not None:
            kwargs["labels"] = y
        return functools.partial(self._model, *args, **kwargs)

    def weightings(self, known: Weighting | None) -> list[Weighting]:
        """Returns the weightings to try, beginning with the one that an earlier check has found."""
        others = [Weighting.DIVISOR, Weighting.TERMS, Weighting.SAMPLES]
        if self._is_hugging_face:
            others = [Weighting.TERMS, Weighting.UNSHIFTED, Weighting.SAMPLES, Weighting.SUM]
        return sorted(others, key=lambda each: each is not known)

    def count(self, batch: Batch, weighting: Weighting | None = None) -> float:
        """Returns the number of terms that the batch's loss is a mean of."""
        if weighting in (Weighting.SAMPLES, Weighting.SUM):
            return (batch.terms or 1) if batch.whole else batch.rows
        x, y = batch.tree.open() if self._is_hugging_face else (None, None)
        labels = labels_in(x) if y is None and isinstance(x, Mapping) else y
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return batch.terms or batch.rows
        if isinstance(x, Mapping) and labels is x.get("start_positions") and "input_ids" in x:
            return int((labels < x["input_ids"].shape[-1]).sum())  # answers beyond it are ignored
        model: Any = self._model
        is_shifted = (
            labels.dim() > 1 and model.can_generate() and not model.config.is_encoder_decoder
        )
        has_shifted = isinstance(x, Mapping) and "shift_labels" in x
        if is_shifted and not has_shifted and weighting is not Weighting.UNSHIFTED:
            labels = labels[..., 1:]
        return int((labels != _IGNORED).sum())

    def weigh(self, loss: Loss, batch: Batch, split_report: SplitReport) -> Loss:
        """Gives a detached loss its batch's count, and the divisors that the ranks must compare."""
        if loss.is_gathered:
            return replace(loss, factor=batch.rows / loss.count, count=batch.rows, divisors=[])
        weighting = split_report.weighting or Weighting.TERMS
        count = self.count(batch, weighting)
        is_one_mean = loss.is_made_of_means and [grows for _, grows in loss.divisors] == [True]
        if split_report.weighting is None and loss.kind is LossKind.SCALAR and is_one_mean:
            # No check could split a batch, as with ragged ones, but the loss shows its count.
            count = float(loss.divisors[0][0])
        index, per_row = split_report.weighing_divisors.get(loss.signature, (DIVISORS_MAX, 1))
        is_divided = weighting is Weighting.DIVISOR and index < len(loss.divisors)
        if is_divided:
            count = float(loss.divisors[index][0]) / per_row
        loss = loss.weighed(count, weighting)
        loss.require_growing(split_report.growing_divisors.get(loss.signature, ()))
        # This extra divisor is in proportion to the count only if the count means the same in all
        # micro-batches.
        per_term: float = 2 if is_divided else 1
        if split_report.needs_even_labels:
            per_term = count / batch.rows
        loss.divisors = [(per_term * float(loss.count), True), *loss.divisors][:DIVISORS_MAX]
        return loss

    def with_padding(self, batch: Batch) -> Batch | None:
        """Returns a copy with fewer labels in its last row, or None if it labels no tokens."""
        x, y = batch.tree.open() if self._is_hugging_face else (None, None)
        labels = labels_in(x) if y is None and isinstance(x, Mapping) else y
        if not (isinstance(labels, Tensor) and labels.dtype is torch.int64 and labels.dim() == 2):
            return None
        counted = (labels[-1] != _IGNORED).nonzero().flatten()
        if len(counted) < 3:
            return None
        padded = labels.clone()
        padded[-1, counted[max(len(counted) // 2, 2) :]] = _IGNORED
        if y is not None:
            return Batch.of(x, padded)
        assert x is not None
        return Batch.of(
            {k: padded if v is labels and "labels" in k else v for k, v in x.items()}, y
        )

    def for_joining(
        self, output: TensorTree, micro_batch: Batch, batch: Batch, split_report: SplitReport
    ) -> tuple[TensorTree, int, float]:
        """Returns a micro-batch's result, its rows, and its weight in the mean of each scalar."""
        if split_report.weighting is Weighting.SUM:
            opened = output.open()
            if "loss" in opened:
                loss = opened["loss"]
                factor = batch.rows / micro_batch.rows
                output = output.map(lambda each: each * factor if each is loss else each)
        return output, micro_batch.rows, self.count(micro_batch, split_report.weighting)

    def takes_num_items(self, x: Any) -> bool:
        """Returns whether the batch tells the model what to divide its loss by."""
        return self._is_hugging_face and isinstance(x, Mapping) and x.get(NUM_ITEMS_KEY) is not None

    def loss(self, output: Any, y: Any) -> Loss:
        """Computes the loss, which counts as one term until it is weighed."""
        if self._loss is None:
            value = output["loss"] if isinstance(output, Mapping) else output[0]
            return Loss(value, 1, 1, LossKind.MODEL)
        value, divisors, are_constant = output if self.calls_model else self._apply_loss(output, y)
        value, metrics = without_metrics(value)
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        value, own_count = value if is_pair else (value, 1)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"a tensor of {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
            raise UsageError(
                f"the loss must be a tensor with one element, not {found}. {LOSS_ADVICE}"
            )
        value = value.reshape(()) if value.dim() else value
        if isinstance(self._loss, ModelLoss) and self._loss.is_additive:
            return Loss(value, 1, 1, LossKind.SUM_AND_COUNT, is_summed=True, metrics=metrics)
        if is_pair:
            return Loss(value, 1, own_count, LossKind.SUM_AND_COUNT, metrics=metrics)
        return Loss(
            value,
            1,
            1,
            LossKind.SCALAR,
            divisors=divisors,
            is_made_of_means=are_constant,
            metrics=metrics,
        )

    @contextlib.contextmanager
    def without_caches(self) -> Iterator[None]:
        """Turns off the key-value cache, which Hugging Face's models fill even in training."""
        configs = [config for config in self._configs.values() if config.use_cache]
        for config in configs:
            config.use_cache = False
        try:
            yield
        finally:
            for config in configs:
                config.use_cache = True

    def _apply_loss(self, first: Any, second: Any) -> tuple[Any, list[tuple[Any, bool]], bool]:
        """Returns the loss's result, what it has divided by, and whether those are constants."""
        assert self._loss
        if isinstance(self._loss, ModelLoss) and self._loss.is_additive:
            return self._loss(first, second), [], True
        with _Divisions() as divisions:
            result = self._loss(first, second)
        return divisions.means.with_counts(result), divisions.found, divisions.are_constant

    def _takes(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        forward: Any = self._model.forward
        if isinstance(self._model, torch.jit.ScriptModule):
            names = [each.name for each in forward.schema.arguments[1:]]
            return len(args) <= len(names) and {*kwargs} <= {*names}
        try:
            inspect.signature(forward).bind(*args, **kwargs)
        except TypeError:
            return False
        return True


def tokens_in(x: Any) -> Any:
    """Counts the tokens in a model's input, without those that its `attention_mask` hides."""
    ids, mask = (
        (x.get("input_ids"), x.get("attention_mask")) if isinstance(x, Mapping) else (x, None)
    )
    if not (isinstance(ids, Tensor) and ids.dim() == 2 and ids.dtype in (torch.int64, torch.int32)):
        return 0
    has_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
    return torch.count_nonzero(mask) if mask is not None and has_mask else ids.numel()


def labels_in(x: Mapping[str, Any]) -> Any:
    keys = "shift_labels", "labels", "start_positions"
    return next((x[key] for key in keys if x.get(key) is not None), None)


class _Divisions(TorchFunctionMode):
    """This mode records the scalar tensors that a loss divides by, as in `mask / mask.sum()`.

    Autograd's graph does not show a division whose result needs no gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Any, bool]] = []
        self.are_constant = True
        self.means = MeanCounts()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.means.note(name := name_of(func), args, result)
        index = _DIVISOR_POSITIONS.get(name)
        if index is not None and index < len(args):
            divisor = args[index]
            is_recorded = result.dim() == 0 and result.requires_grad
            if isinstance(divisor, Tensor) and divisor.dim() == 0 and not is_recorded:
                self.found.append((divisor.detach(), False))
                self.are_constant &= not divisor.requires_grad
        return result


def _last_nodes(loss: Tensor) -> list[Any]:
    """Returns the nodes at the end of the loss's graph whose results have one element."""
    found: dict[Any, None] = {}
    pending: list[Any] = [loss.grad_fn]
    while pending and len(found) < _NODES_MAX:
        node = pending.pop()
        if node is None or node in found or not autograd.results_of(node):
            continue
        if all(size == 1 for size in autograd.results_of(node)[0].shape):
            found[node] = None
            # With one row, the input of a reduction may have one element too.
            if not autograd.is_reduction(node):
                pending += (earlier for earlier, _ in node.next_functions)
    return [*found]


def _is_times_zero(node: Any) -> bool:
    """Returns whether the node multiplies by 0, as for a term whose weight is still to warm up.

    A check shows nothing about such a term, so the loss is checked again once that changes.
    """
    if not node.name().startswith("MulBackward"):
        return False
    factors = autograd.saved_input(node), autograd.saved_other(node)
    constants = (each for each in factors if not getattr(each, "requires_grad", False))
    return any(
        each is not None and getattr(each, "is_cpu", True) and each == 0 for each in constants
    )


def _divisors(nodes: list[Any]) -> Iterator[tuple[Any, bool]]:
    """Yields what these nodes divide by, and whether each must be in proportion to the count."""
    for node in nodes:
        name = node.name()
        is_mean = autograd.is_mean_loss(node)
        if name.startswith("NllLoss") and is_mean:
            saved = autograd.NllLossNode(node)
            total = saved.total_weight
            weight = saved.class_weights
            if weight is None and total.dtype.itemsize >= 4:  # a narrower type cannot count
                yield total.detach(), True
                continue
            target = saved.target
            counts = target != saved.ignore_index
            yield counts.sum() if weight is None else weight[target[counts]].double().sum(), True
        elif is_mean and (inputs := autograd.saved_input(node)) is not None:
            yield inputs.numel(), True
        elif name.startswith("MeanBackward"):
            yield autograd.saved_element_count(node), False
        elif name.startswith("DivBackward"):
            divisor = autograd.saved_other(node)
            yield divisor.detach() if isinstance(divisor, Tensor) else divisor, False
