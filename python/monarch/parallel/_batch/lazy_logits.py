"""This module computes a cross-entropy over a large vocabulary without ever holding all logits.

The last layer returns a `LazyLogits`, which only notes what is done to it. If that ends in
`cross_entropy`, the logits are computed for a few words at a time, and again in the backward pass.
Any other use computes them whole, so the result is always that of the model's own code.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from monarch._torch import pytree
from monarch._torch.dispatch import no_autocast
from monarch.parallel._model.wrapper_tensor import WrapperTensor, tensors_in
from monarch.parallel._tensor_parallel.context import ContextTensor
from monarch.parallel._tensor_parallel.tensor import TPTensor, whole

#: A layer with fewer results is not worth computing twice.
_WORDS_MIN = 8192
#: A chunk has about so many logits, unless that would make it narrower than the layer's input.
_CHUNK_ELEMENTS = 1 << 21
_IGNORED = -100
_CONVERSIONS = {"float", "double", "bfloat16", "half", "to", "type"}
_WITH_A_NUMBER = {"mul", "div", "__mul__", "__rmul__", "__truediv__"}
_CROSS_ENTROPY_ARGUMENTS = "input", "target", "weight", "size_average", "ignore_index", "reduce"

_Step = Callable[[Tensor], Tensor]


class LazyHead:
    """A `LazyHead` makes a model's last linear layer return `LazyLogits`, while it `is_on`."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.is_on = False
        #: Whether it is using the layer's weights for a function of the logits.
        self.is_working = False
        #: Whether any cross-entropy was computed in chunks, and whether any logits were whole.
        self.was_chunked = self.was_whole = False
        forward = layer.forward

        @functools.wraps(forward)
        def run(input: Tensor) -> Tensor:
            return LazyLogits.of_layer(self, input) if self.is_on else forward(input)

        layer.forward = run  # type: ignore[method-assign]

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        self.is_on = True
        try:
            yield
        finally:
            self.is_on = False

    def remove(self) -> None:
        del self.layer.forward

    @staticmethod
    def find(model: nn.Module) -> str | None:
        """Returns the name of the linear layer that is likely to give logits, if it has many."""
        layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
        name = max(reversed(layers), key=lambda each: layers[each].out_features, default=None)
        if name is None or layers[name].out_features < _WORDS_MIN:
            return None
        is_plain = getattr(layers[name].forward, "__func__", None) is nn.Linear.forward
        is_alone = sum(each.out_features >= layers[name].out_features for each in layers.values())
        return name if is_plain and is_alone == 1 else None


@dataclass(frozen=True)
class _Product:
    """These are the logits `steps(linear(hidden, weight, bias))`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    #: Each works element by element.
    steps: tuple[_Step, ...] = ()
    #: Whether the words have been moved to the second axis, where `cross_entropy` wants them.
    is_moved: bool = False


class LazyLogits(WrapperTensor):
    """This stands for logits that have not been computed."""

    goes_first: ClassVar[bool] = True

    product: _Product
    head: LazyHead
    #: This computes them whole, once. Views of them are then views of that result.
    computed: Callable[[], Tensor]
    #: All that derive from one call of the layer share this, which is not empty after that.
    _is_computed: list[bool]

    @staticmethod
    def of_layer(head: LazyHead, hidden: Tensor) -> "LazyLogits":
        weight, bias, device = head.layer.weight, head.layer.bias, hidden.device.type
        if torch.is_autocast_enabled(device) and weight.dtype is not torch.float64:
            hidden = hidden.to(torch.get_autocast_dtype(device))
        is_computed: list[bool] = []
        has_gradients = torch.is_grad_enabled()

        def compute() -> Tensor:
            head.was_whole = True
            is_computed.append(True)
            with torch.set_grad_enabled(has_gradients), no_autocast():
                own_bias = None if bias is None else bias.to(hidden.dtype)
                return whole(functional.linear(hidden, weight.to(hidden.dtype), own_bias))

        shape = *hidden.shape[:-1], len(weight)
        made = LazyLogits.of("the logits", shape, hidden.dtype, hidden.device)
        made.product = _Product(hidden, weight, bias)
        made.head, made.computed, made._is_computed = head, functools.cache(compute), is_computed
        return made

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.product.hidden.requires_grad or self.product.weight.requires_grad

    @classmethod
    def handle(cls, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        is_alone = sum(type(each) is cls for each in tensors_in(args, kwargs)) == 1
        if isinstance(first, cls) and is_alone and not first._is_computed:
            first.head.is_working = True
            try:
                if name == "cross_entropy":
                    given = dict(zip(_CROSS_ENTROPY_ARGUMENTS, args, strict=False)) | kwargs
                    result = first._cross_entropy(given)
                else:
                    result = first._after(name, function, args[1:], kwargs)
            finally:
                first.head.is_working = False
            if result is not None:
                return result
        args, kwargs = pytree.tree_map_only(cls, lambda each: each.computed(), (args, kwargs))
        return function(*args, **kwargs)

    def _after(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns the function's result if it need not be computed either, or else None."""

        def step(logits: Tensor) -> Tensor:
            return function(logits, *args, **kwargs)  # type: ignore[no-any-return]

        product, shape, dtype = self.product, tuple(self.shape), self.dtype
        if name == "requires_grad_":
            product.hidden.requires_grad_(*args, **kwargs)
            return self
        if name == "detach":
            parts = product.hidden, product.weight, product.bias
            hidden, weight, bias = pytree.tree_map_only(Tensor, Tensor.detach, parts)
            product = replace(product, hidden=hidden, weight=weight, bias=bias)
        elif self.requires_grad and not torch.is_grad_enabled():
            return None
        elif name == "__getitem__" and not product.is_moved and _keeps_words(args[0], self.dim()):
            product = replace(product, hidden=product.hidden[args[0]])
            shape = *product.hidden.shape[:-1], shape[-1]
        elif tensors_in(args, kwargs):
            return None
        elif name in _CONVERSIONS | _WITH_A_NUMBER | {"tanh"}:
            result = step(torch.empty(0, dtype=dtype, device=self.device))
            if not (torch.is_tensor(result) and result.is_floating_point()):
                return None
            if result.device != self.device:
                return None
            product, dtype = replace(product, steps=(*product.steps, step)), result.dtype
        elif name != "contiguous":
            if product.is_moved or not (changed := self._rearranged(name, step)):
                return None
            product, shape = changed
        made = LazyLogits.of(self.description, shape, dtype, self.device)
        source = self.computed
        made.product, made.head, made._is_computed = product, self.head, self._is_computed
        made.computed = functools.cache(lambda: step(source()))
        return made

    def _rearranged(self, name: str, step: _Step) -> tuple[_Product, tuple[int, ...]] | None:
        if name not in ("view", "reshape", "flatten", "transpose", "permute", "movedim"):
            return None
        product, meta = self.product, torch.empty(self.shape, dtype=self.dtype, device="meta")
        result = step(meta)
        if not result.dim() or result.dtype is not self.dtype:
            return None
        if name in ("view", "reshape", "flatten") and result.shape[-1] == self.shape[-1]:
            hidden = product.hidden.reshape(*result.shape[:-1], product.hidden.shape[-1])
            return replace(product, hidden=hidden), tuple(result.shape)
        moved = meta.movedim(-1, min(1, meta.dim() - 1))
        if (result.shape, result.stride()) == (moved.shape, moved.stride()):
            return replace(product, is_moved=True), tuple(result.shape)
        return None

    def _cross_entropy(self, given: dict[str, Any]) -> Tensor | None:
        """Returns None for options that need more than each target's own probability."""
        product, target = self.product, whole(given["target"])
        has_words_second = product.is_moved or self.dim() == 2
        is_plain = not (given.get("label_smoothing") or target.is_floating_point())
        others = (given.get(name) for name in ("weight", "size_average", "reduce"))
        if not (has_words_second and is_plain and all(each is None for each in others)):
            return None
        if target.shape != product.hidden.shape[:-1] or target.dtype is not torch.int64:
            return None
        self.head.was_chunked = True
        picked = _log_probabilities(product, target)
        if not torch.is_autocast_enabled(self.device.type):
            picked = picked.to(self.dtype)
        # Torch's own function ends the loss, so its graph and its errors are the usual ones.
        is_word = (target >= 0) & (target < len(product.weight))
        ignored = given.get("ignore_index", _IGNORED)
        classes = torch.where(is_word, 0, target.abs()).masked_fill(target == ignored, _IGNORED)
        return functional.nll_loss(
            picked[:, None], classes, reduction=given.get("reduction", "mean")
        )


def _keeps_words(index: Any, dimensions: int) -> bool:
    """Returns whether an index leaves the last axis as it is."""
    items = index if isinstance(index, tuple) else (index,)
    is_last_whole = isinstance(items[-1], slice) and items[-1] == slice(None)
    if any(each is Ellipsis for each in items):
        return is_last_whole
    masks = (each for each in items if isinstance(each, Tensor) and each.dtype is torch.bool)
    used = sum(each is not None for each in items) + sum(each.dim() - 1 for each in masks)
    return not any(isinstance(each, list) for each in items) and used < dimensions + is_last_whole


def _log_probabilities(product: _Product, target: Tensor) -> Tensor:
    """Returns that of each target. Context ranks take their own positions, tensor ranks words."""
    hidden, weight, bias = product.hidden, product.weight, product.bias
    if isinstance(hidden, ContextTensor) and hidden.axis < hidden.dim() - 1:
        own_target = hidden.tp_group.shard_of(target, hidden.axis, hidden.repeats)
        own = _log_probabilities(replace(product, hidden=hidden.local), own_target)
        return hidden.tp_group.gather_from_region(own, hidden.axis, hidden.repeats)
    if isinstance(hidden, ContextTensor):
        hidden = whole(hidden)
    if not (isinstance(weight, TPTensor) and (weight.axis, weight.repeats) == (0, 1)):
        parts = whole(hidden), whole(weight), None if bias is None else whole(bias)
        total, picked = _ChunkedLogits.apply(*parts, target, product.steps).unbind(-1)  # type: ignore[no-untyped-call]
        return picked - total  # type: ignore[no-any-return]
    group = weight.tp_group
    if isinstance(bias, TPTensor):
        bias = bias.local
    elif bias is not None:
        bias = group.shard_of(group.copy_to_region(bias), 0, 1)
    own_target = target - group.rank * len(weight.local)
    own = _ChunkedLogits.apply(
        group.to_region(hidden), weight.local, bias, own_target, product.steps
    )  # type: ignore[no-untyped-call]
    totals, picks = group.gather_from_region(own[None], 0, 1).unbind(-1)
    return picks.sum(0) - totals.logsumexp(0)


class _ChunkedLogits(torch.autograd.Function):
    """For each position, this gives the `logsumexp` of its logits and the logit of its target.

    That logit is 0 if the target is none of these words.
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Any, target: Tensor, steps: Any
    ) -> Tensor:
        rows, wanted = hidden.reshape(-1, hidden.shape[-1]), target.reshape(-1, 1)
        totals, picks = [], []
        with no_autocast():
            for words, _, raw in _chunks(rows, weight, bias):
                logits = _finished(raw, steps)
                column, is_here = _columns(wanted, words)
                picks.append(torch.where(is_here, logits.gather(1, column), 0))
                highest = logits.amax(1, keepdim=True).nan_to_num(neginf=0)
                totals.append(logits.sub_(highest).exp_().sum(1, keepdim=True).log_() + highest)
            total = torch.cat(totals, 1).logsumexp(1, keepdim=True)
            result = torch.cat([total, torch.cat(picks, 1).sum(1, keepdim=True)], 1)
        context.save_for_backward(hidden, weight, bias, wanted, total)
        context.steps = steps
        return result.view(*target.shape, 2)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, wanted, total = context.saved_tensors
        rows = hidden.reshape(-1, hidden.shape[-1])
        of_total, of_pick = gradient.reshape(-1, 2).split(1, 1)  # type: ignore[no-untyped-call]
        needs = context.needs_input_grad
        of_rows = torch.zeros_like(rows, dtype=total.dtype) if needs[0] else None
        of_weight = torch.empty_like(weight) if needs[1] else None
        of_bias = torch.empty_like(bias) if needs[2] else None
        for words, matrix, raw in _chunks(rows, weight, bias):
            with torch.enable_grad():
                logits = _finished(raw.requires_grad_(), context.steps)
            column, is_here = _columns(wanted, words)
            of_logits = (logits.detach() - total).exp_().mul_(of_total)
            of_logits.scatter_add_(1, column, of_pick * is_here)
            (of_raw,) = torch.autograd.grad(logits, raw, of_logits)
            if of_rows is not None:
                of_rows += of_raw @ matrix
            if of_weight is not None:
                of_weight[words] = of_raw.T @ rows
            if of_bias is not None:
                of_bias[words] = of_raw.sum(0)
        of_hidden = None if of_rows is None else of_rows.to(hidden.dtype).view(hidden.shape)
        return of_hidden, of_weight, of_bias, None, None


def _chunks(rows: Tensor, weight: Tensor, bias: Any) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields each chunk's words, its part of the weight, and its logits."""
    size = max(_CHUNK_ELEMENTS // max(len(rows), 1), rows.shape[1])
    for first in range(0, len(weight), size):
        words = slice(first, min(first + size, len(weight)))
        matrix = weight[words].to(rows.dtype)
        own_bias = None if bias is None else bias[words].to(rows.dtype)
        yield words, matrix, functional.linear(rows, matrix, own_bias)


def _finished(logits: Tensor, steps: tuple[_Step, ...]) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _columns(wanted: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Returns each target's column in a chunk, and whether it is in that chunk at all."""
    column = (wanted - words.start).clamp(0, words.stop - words.start - 1)
    return column, column + words.start == wanted
