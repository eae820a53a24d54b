"""This module builds the user's model without computing the values of its tensors."""

import contextlib
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from monarch._base.errors import UsageError
from monarch._base.pinned_sources import is_users
from monarch._torch import patches
from monarch._torch.dynamo import uncompiled
from monarch._torch.modules import has_call_override, override_call
from monarch._training.rng import seed_all
from monarch.parallel._deferred_init.recorder import OpRecorder
from monarch.parallel._deferred_init.replay import rows_of

_built: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class DeferredModel:
    """This builds and holds a model whose values can be computed later, one tensor at a time.

    With `deferred` off, the model is built as it would be in one process.
    """

    def __init__(self, build: Callable[[], Any], seed: int, deferred: bool = True) -> None:
        modules_before = set(sys.modules)
        model = self._build(build, seed, deferred)
        if _has_imported_user_code(modules_before):
            # A module may draw random numbers or set a seed when it is imported. Then this model
            # would differ from that of a process which had imported it already.
            del model
            model = self._build(build, seed, deferred)
        if not isinstance(model, nn.Module):
            raise UsageError(f"build_model must return an nn.Module, not a {type(model).__name__}")
        #: The user's own `torch.compile`, which a plan applies to each block instead.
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

    def _build(self, build: Callable[[], Any], seed: int, deferred: bool) -> Any:
        self.recorder = OpRecorder()
        seed_all(seed)
        torch.manual_seed(seed)
        with (
            # Transformers would load on other threads, where nothing is recorded.
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            _quiet_loading(),
            patches.ddp_that_only_wraps(),
            self.recorder if deferred else contextlib.nullcontext(),
        ):
            model = build()
        self.recorder.update_real_objects()
        return model

    def _unwrapped(self, model: Any) -> nn.Module:
        """Takes off DDP and `torch.compile`, since the plan does their work."""
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            return self._unwrapped(model.module)
        if hasattr(model, "dynamo_ctx"):
            self.compile = model.dynamo_ctx
            return self._unwrapped(uncompiled(model))
        if has_call_override(model):
            self.compile = torch.compile
            override_call(model, None)
        return model  # type: ignore[no-any-return]

    def rows(
        self, tensor: Tensor, wanted: Sequence[range] | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Yields the values in pieces, each with its first row and valid until the next."""
        return rows_of(self.recorder.view(tensor), wanted)

    def materialize(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Returns a real tensor with all of its values."""
        if tensor.layout is not torch.strided:
            return tensor.to(device, copy=True)
        result = torch.empty_strided(
            tensor.shape, _dense_strides(tensor), dtype=tensor.dtype, device=device
        )
        for first, rows in self.rows(tensor):
            destination = result[first : first + len(rows)] if result.dim() else result
            destination.copy_(rows)
        return result


def _has_imported_user_code(modules_before: set[str]) -> bool:
    for name in sys.modules.keys() - modules_before:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and is_users(file):
            return True
    return False


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    meta = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(meta).stride()


@contextlib.contextmanager
def _quiet_loading() -> Iterator[None]:
    """Hides Transformers' progress bar, which every rank would draw while loading nothing."""
    logging = sys.modules.get("transformers.utils.logging")
    was_on = logging is not None and logging.is_progress_bar_enabled()
    with mock.patch.object(logging, "_tqdm_active", False) if was_on else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def preserving_rng_state() -> Iterator[None]:
    """Restores all global random generators afterwards, since a `DeferredModel` seeds them."""
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(range(gpu_count)):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
