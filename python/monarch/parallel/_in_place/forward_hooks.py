"""This module hooks each call of a model from `split`, so that its ranks act as one process."""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from monarch._torch.modules import BUFFERS, is_persistent_buffer
from monarch.parallel._activation_checkpoint import is_recomputing
from monarch.parallel._analysis.results import ModelAnalysis
from monarch.parallel._batch.statistics import BatchStatistics, batch_norms_of
from monarch.parallel._in_place.consistency import ConsistencyChecks
from monarch.parallel._model.blocks import Registration, register, registrations_of
from monarch.parallel._model.random_draws import SharedDraws


class ForwardHooks:
    """These hooks compare the ranks, and share batch statistics, draws and buffers among them.

    The loop may call the model, one of its blocks, or a submodule that calls blocks. Most of the
    work is done for whichever call is the outermost.
    """

    def __init__(
        self,
        model: nn.Module,
        analysis: ModelAnalysis,
        shard_mesh: DeviceMesh,
        tensor_mesh: DeviceMesh,
        device: torch.device,
    ) -> None:
        self._model, self._analysis, self._device = model, analysis, device
        self._checks = ConsistencyChecks(shard_mesh, tensor_mesh, device)
        self._group = shard_mesh.get_group() if shard_mesh.size() > 1 else None
        self._statistics = None
        if self._group is not None and analysis.may_take_statistics:
            self._statistics = BatchStatistics(model, self._group, analysis.has_batch_norm)
        norms = batch_norms_of(model)
        #: The persistent buffers that take the first rank's values after each call.
        self._changing_buffers: list[list[Registration]] = []
        for name, registrations in registrations_of(model, BUFFERS).items():
            module, key = registrations[0]
            is_persistent = is_persistent_buffer(module, key)
            if name in analysis.changing_buffers and is_persistent and module not in norms:
                self._changing_buffers.append(registrations)
        #: The modules whose calls are under way, the outermost first.
        self._running: list[nn.Module] = []
        #: The function modes that the outermost call runs under.
        self._modes = contextlib.ExitStack()
        self._seed = 0

    def register(self) -> None:
        eager: Any = torch.compiler.disable
        for name in dict.fromkeys(["", *self._analysis.blocks]):
            module = self._model.get_submodule(name)
            before = eager(functools.partial(self._before, name))
            module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            module.register_forward_hook(eager(self._after))
            module.register_forward_hook(eager(self._finally), always_call=True)

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append(module)
        is_outermost = len(self._running) == 1
        if is_outermost and not is_recomputing():
            self._checks.before_call((args, kwargs))
            if self._group is not None and self._analysis.shared_draws:
                self._seed = int(self._from_first(torch.randint(2**62, (), device=self._device)))
        if not is_recomputing():
            self._checks.before_block(name)
        if is_outermost and self._statistics:
            self._modes.enter_context(self._statistics.taking())
        if is_outermost and self._seed:
            sites = self._analysis.shared_draws
            self._modes.enter_context(SharedDraws(sites, self._seed, self._device))

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if len(self._running) > 1 or is_recomputing():
            return
        self._checks.after_call(result)
        if self._group is None:
            return
        for registrations in self._changing_buffers:
            # The buffer is replaced, since the backward pass may need this rank's own values.
            register(registrations, BUFFERS, self._from_first(getattr(*registrations[0])))

    def _finally(self, module: nn.Module, args: Any, result: Any) -> None:
        if module in self._running:
            del self._running[self._running.index(module) :]
        if not self._running:
            self._modes.close()

    def _from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        first = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(first, group=self._group, group_src=0)
        return first
