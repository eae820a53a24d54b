"""This module takes statistics over a whole batch: batch normalisation, a router's loss, a gather.

Each data rank has only some of the batch's rows. While a model runs under `BatchStatistics`, the
ranks add up their sums, with gradients, so that each computes with the values that one process
would.
"""

import contextlib
import enum
import functools
import inspect
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from monarch._base.errors import UsageError
from monarch._groups.groups import gather, is_same_on_all_ranks
from monarch._torch.modules import BatchNormBase
from monarch.parallel._activation_checkpoint import is_recomputing
from monarch.parallel._model.wrapper_tensor import name_of
from monarch.parallel._tensor_parallel.tensor import whole

#: Each of Transformers' mixtures of experts calls a function of this name, in its own file.
_ROUTER_FUNCTION = "load_balancing_loss_func"
_BATCH_NORM_ARGUMENTS = {
    F.batch_norm: "input running_mean running_var weight bias training momentum eps",
    torch.batch_norm: "input weight bias running_mean running_var training momentum eps",
}
#: While a thread runs a model and its loss, `statistics` here is their `BatchStatistics`.
_taking = threading.local()


class Statistic(enum.Enum):
    """These are the quantities that span a batch. Each value is how messages refer to it."""

    BATCH_NORM = "batch normalisation"
    ROUTER_LOSS = "the routers' auxiliary loss"
    GATHER = "the result of gather_batch"
    SUM = "the result of sum_batch"


def gather_batch(tensor: Tensor) -> Tensor:
    """Returns the rows that all data ranks have of a tensor, in order and with gradients.

    It is for a loss that needs the whole batch, as a contrastive one does. Such a loss must gather
    all that it uses, so that every rank computes the same value. Outside a trainer, the tensor is
    the whole batch already, and is returned as it is.
    """
    if not isinstance(tensor, Tensor) or not tensor.dim():
        raise UsageError("gather_batch takes a tensor whose first dimension counts the samples")
    statistics: BatchStatistics | None = getattr(_taking, "statistics", None)
    return tensor if statistics is None else statistics.gather(tensor)


def sum_batch(tensor: Tensor) -> Tensor:
    """Returns the sum of a tensor over all data ranks, without gradients.

    It is for a count that changes a buffer, as the experts' loads change a router's bias. Outside a
    trainer, the tensor is that of the whole batch already.
    """
    statistics: BatchStatistics | None = getattr(_taking, "statistics", None)
    return tensor.detach() if statistics is None else statistics.sum(tensor)


def batch_norms_of(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, BatchNormBase)]


def files_with_router_loss(model: nn.Module) -> list[Any]:
    """Returns the Python modules that define both a class of the model and a router's loss."""
    kinds = {base for kind in {*map(type, model.modules())} for base in kind.__mro__}
    files = (sys.modules.get(name) for name in sorted({kind.__module__ for kind in kinds}))
    return [each for each in files if each is not None and _ROUTER_FUNCTION in vars(each)]


class BatchStatistics(TorchFunctionMode):
    """This mode sums a model's batch statistics over `group`, which has the data ranks.

    Without a group, it only reports which statistics the model takes.
    """

    def __init__(self, model: nn.Module, group: Any, has_batch_norm: bool) -> None:
        super().__init__()
        self._group, self._has_batch_norm = group, has_batch_norm
        self._files = files_with_router_loss(model)
        #: Whether this rank's rows count. Dummy rows, which only keep it in step, do not.
        self.has_real_rows = True
        #: While this is on, no statistic is taken, so that each row's result depends on no other.
        self.is_suspended = False
        #: This is called with each statistic, before it is taken.
        self.on_use: Callable[[Statistic], None] = lambda statistic: None
        #: The sums of a router's loss in the last call. Every rank must run their backward pass.
        self.roots: list[Tensor] = []
        #: What the last call has given to `gather_batch`.
        self.gathered: list[Tensor] = []
        if group:
            for module in batch_norms_of(model):
                module.forward = self._also_when_recomputed(module.forward)

    @contextlib.contextmanager
    def taking(self, must_end_together: bool = False) -> Iterator[None]:
        """Covers one call of the model and its loss."""
        self.roots, self.gathered = [], []
        with contextlib.ExitStack() as stack:
            _taking.statistics = self
            stack.callback(setattr, _taking, "statistics", None)
            for file in self._files:
                patched = self._across_ranks(getattr(file, _ROUTER_FUNCTION))
                stack.enter_context(mock.patch.object(file, _ROUTER_FUNCTION, patched))
            if self._has_batch_norm:
                stack.enter_context(self)
            yield
        if must_end_together:
            self.require_same_point("its end")

    def require_same_point(self, point: str) -> None:
        """Checks that all data ranks have come to this point, or they would add unrelated sums."""
        if self._group is None or self.is_suspended:
            return
        if not is_same_on_all_ranks(self._group, zlib.crc32(point.encode())):
            raise UsageError(
                "the model takes statistics of the whole batch, but its data ranks have taken "
                f"different paths through it: only some came to {point}. Call those layers for "
                "every batch, or use data=1 and shard=1"
            )

    def gather(self, own: Tensor) -> Tensor:
        own = whole(own)
        self.gathered.append(own.detach())
        if self.is_suspended:
            return own
        self.on_use(Statistic.GATHER)
        if self._group is None:
            return own
        self.require_same_point(f"a gather_batch of rows of {tuple(own.shape[1:])}")
        own = own[: len(own) * self.has_real_rows]
        rows, rank = gather(self._group, len(own)), self._group.rank()
        before, after = (
            own.new_zeros(sum(n), *own.shape[1:]) for n in (rows[:rank], rows[rank:][1:])
        )
        joined: Tensor = _AllReduce.apply(torch.cat([before, own, after]), self._group)  # type: ignore[no-untyped-call]
        if joined.requires_grad:
            self.roots.append(joined)
        return joined

    def sum(self, own: Tensor) -> Tensor:
        own = whole(own).detach()
        if self.is_suspended:
            return torch.zeros_like(own)
        self.on_use(Statistic.SUM)
        if self._group is None:
            return own
        self.require_same_point(f"a sum_batch of {tuple(own.shape)}")
        return _AllReduce.apply(own * int(self.has_real_rows), self._group)  # type: ignore[no-untyped-call, no-any-return]

    def require_same_loss(self, loss: Tensor) -> None:
        """Checks that a loss that has gathered is that of the whole batch."""
        values = torch.tensor(gather(self._group, float(loss)) if self._group else [0.0])
        tolerance = max(4 * torch.finfo(loss.dtype).eps, 1e-5)
        if not torch.allclose(values, values[0], tolerance, 1e-7, equal_nan=True):
            raise UsageError(
                f"the loss calls gather_batch, but is {values.min():.6g} on one data rank and "
                f"{values.max():.6g} on another. Gather all that it uses, the targets too"
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm and func is not torch.batch_norm:
            return func(*args, **kwargs or {})
        given = dict(zip(_BATCH_NORM_ARGUMENTS[func].split(), args, strict=False)) | (kwargs or {})
        given.pop("cudnn_enabled", None)
        if not given.pop("training", False):
            return func(*args, **kwargs or {})
        if self.is_suspended:
            return _without_statistics(given["input"], given.get("weight"), given.get("bias"))
        self.on_use(Statistic.BATCH_NORM)
        if self._group is None:
            return func(*args, **kwargs or {})
        return torch.compiler.disable(self._batch_norm)(**given)  # type: ignore[no-untyped-call]

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        input = whole(input)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        channels = input.shape[1]
        reduced_dims = [0, *range(2, input.dim())]
        own = input.numel() // channels
        # The moments are taken around this rank's own mean, so that a channel that hardly varies
        # keeps its precision.
        centre = wide.detach().sum(reduced_dims) / max(own, 1)
        centred = wide - _by_channel(centre, input)
        if own:
            variance, mean = torch.var_mean(centred, reduced_dims, correction=0)
        else:
            variance = mean = centred.sum(reduced_dims)
        mean = mean.double() + centre
        moments = torch.cat([mean, variance + mean.square()])
        point = f"{Statistic.BATCH_NORM.value} of {channels} channels"
        moments, count = self._mean(moments, own, point)
        if not input.is_cuda and count == 1:  # on a GPU, looking would make the rank wait
            raise ValueError(f"Expected more than 1 value per channel, got {tuple(input.shape)}")
        mean = moments[:channels]
        variance = (moments[channels:] - mean.square()).clamp(min=0)
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, value in ((running_mean, mean), (running_var, unbiased)):
            if running is not None:
                running.data.lerp_(value.detach().to(running.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - (mean - centre) * scale
        shift, scale = (_by_channel(each.to(wide.dtype), input) for each in (shift, scale))
        return torch.addcmul(shift, centred, scale).to(input.dtype)

    def _mean(self, own: Tensor, terms: Any, point: str) -> tuple[Tensor, Tensor]:
        """Returns the mean over all data ranks, and its terms. `own` is a mean of `terms`."""
        self.require_same_point(point)
        weighted = torch.cat([own.double(), own.new_ones(1, dtype=torch.float64)])
        counted_terms = terms * int(self.has_real_rows)
        sums = _AllReduce.apply(weighted * counted_terms, self._group)  # type: ignore[no-untyped-call]
        count = sums[-1].detach()
        return sums[:-1] / count.clamp(min=1), count

    def _also_when_recomputed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a layer that a `checkpoint` may call in the backward pass, outside any mode."""

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not is_recomputing():
                return forward(*args, **kwargs)
            with self:
                return forward(*args, **kwargs)

        return run

    def _across_ranks(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps Transformers' function so that its last step uses the means of all data ranks."""
        thread = threading.get_ident()

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:  # another actor's model
                return function(*args, **kwargs)
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            logits = next(iter(given.values()))
            if isinstance(logits, tuple):  # the mode below must see the sums themselves
                given[next(iter(given))] = tuple(map(whole, logits))
            mask = given.get("attention_mask")

            def total(one: Tensor, other: Tensor) -> Tensor:
                tokens = logits[0].numel() // logits[0].shape[-1] if mask is None else mask.sum()
                return self._router_loss(one, other, tokens)

            with _SumOfProducts(total):
                return function(**given)

        return run

    def _router_loss(self, load: Tensor, probability: Tensor, tokens: Any) -> Tensor:
        """Computes the loss. Both factors have, for each expert, a mean over local tokens."""
        if self.is_suspended:
            return (load * probability).sum() * 0
        self.on_use(Statistic.ROUTER_LOSS)
        if self._group is not None:
            own = torch.stack(torch.broadcast_tensors(load, probability))  # type: ignore[no-untyped-call]
            means, _ = self._mean(own.flatten().nan_to_num(0), tokens, Statistic.ROUTER_LOSS.value)
            if means.requires_grad:
                self.roots.append(means)
            load, probability = means.to(own.dtype).view(own.shape)
        return (load * probability).sum()


class _SumOfProducts(TorchFunctionMode):
    """This mode puts `total(a, b)` in the place of `sum(a * b)`, for vectors over the experts."""

    def __init__(self, total: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._total = total
        self._product: Any = None
        self._factors: Any = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name == "sum" and len(args) == 1 and not kwargs and args[0] is self._product:
            return self._total(*self._factors)
        result = func(*args, **kwargs or {})
        are_vectors = all(isinstance(each, Tensor) and each.dim() in (1, 2) for each in args)
        if name == "mul" and len(args) == 2 and are_vectors:
            self._product = result
            self._factors = args
        return result


class _AllReduce(torch.autograd.Function):
    """This sums over the ranks. All their losses depend on the sum, so its gradient is one too."""

    @staticmethod
    def forward(context: Any, own: Tensor, group: Any) -> Tensor:
        context.group = group
        total = own.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total, None


def _by_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (input.dim() - 2))


def _without_statistics(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Replaces batch normalisation in a check: it mixes no rows, but keeps the values bounded."""
    result = whole(input).tanh()
    if weight is not None:
        result = result * _by_channel(weight, result).to(result.dtype)
    return result if bias is None else result + _by_channel(bias, result).to(result.dtype)
