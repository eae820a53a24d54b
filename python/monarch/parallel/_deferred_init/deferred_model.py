"""The user's model, built without its values."""

import contextlib
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from monarch._base.errors import UsageError
from monarch._training.rng import seed_all
from monarch.parallel._deferred_init.recorder import OpRecorder
from monarch.parallel._deferred_init.replay import rows_of

_built: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class DeferredModel:
    """With `deferred` off, the model is built as it would be in one process."""

    def __init__(self, build: Callable[[], Any], seed: int, deferred: bool = True) -> None:
        self.recorder = OpRecorder()
        seed_all(seed)
        torch.manual_seed(seed)
        with (
            # Transformers would load on other threads, where nothing is recorded.
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            _quiet_loading(),
            mock.patch.object(nn.parallel.DistributedDataParallel, "__init__", _only_wrap),
            self.recorder if deferred else contextlib.nullcontext(),
        ):
            model = build()
        self.recorder.settle_outsiders()
        if not isinstance(model, nn.Module):
            raise UsageError(f"build_model must return an nn.Module, not a {type(model).__name__}")
        self.compile: Callable[[Any], Any] | None = None
        self.model = self._unwrapped(model)
        if self.model in _built:
            raise UsageError("build_model must make a new model each time that it is called")
        _built.add(self.model)
        for name, module in self.model.named_modules():
            if isinstance(
                module, FSDPModule | FullyShardedDataParallel | nn.parallel.DistributedDataParallel
            ):
                raise UsageError(
                    f"build_model has wrapped {name or 'the model'} in {type(module).__name__}. "
                    'Leave that to the strategy, or run the code as it is, on the backend "monarch"'
                )
        for name, parameter in self.model.named_parameters():
            if nn.parameter.is_lazy(parameter) or parameter.is_meta:
                raise UsageError(
                    f"{name} has no values when build_model returns. Build the model as for one "
                    "device, and call one with lazy modules once"
                )

    def _unwrapped(self, model: Any) -> nn.Module:
        """Without what the plan does in its place: DDP, and compiling the whole."""
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            return self._unwrapped(model.module)
        if hasattr(model, "dynamo_ctx"):
            self.compile = model.dynamo_ctx
            return self._unwrapped(model._orig_mod)
        if model._compiled_call_impl is not None:
            self.compile, model._compiled_call_impl = torch.compile, None
        return model  # type: ignore[no-any-return]

    def rows(self, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
        return rows_of(self.recorder.view(tensor))

    def whole(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor.to(device, copy=True)
        own = torch.empty_strided(
            tensor.shape, _dense_strides(tensor), dtype=tensor.dtype, device=device
        )
        for first, rows in self.rows(tensor):
            (own[first : first + len(rows)] if own.dim() else own).copy_(rows)
        return own


def _only_wrap(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    nn.Module.__init__(wrapper)
    wrapper.module = module


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    meta = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(meta).stride()


@contextlib.contextmanager
def _quiet_loading() -> Iterator[None]:
    """Every rank would draw a progress bar, for weights that it does not load yet."""
    logging = sys.modules.get("transformers.utils.logging")
    was_on = logging is not None and logging.is_progress_bar_enabled()
    with mock.patch.object(logging, "_tqdm_active", False) if was_on else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """For the user's own process: a blueprint seeds them all."""
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):  # type: ignore[no-untyped-call]
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
