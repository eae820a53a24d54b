"""What happens around each call of a model from `split`, so that its ranks act as one process."""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from monarch.parallel._analysis.model_analysis import ModelAnalysis
from monarch.parallel._batch.statistics import BatchStatistics, batch_norms_of
from monarch.parallel._in_place.consistency import Agreement
from monarch.parallel._model.blocks import places_of
from monarch.parallel._model.random_draws import SharedDraws


def is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


class Calls:
    """The loop may call the model, one of its blocks, or a part of it that calls blocks."""

    def __init__(
        self,
        model: nn.Module,
        analysis: ModelAnalysis,
        shard_mesh: DeviceMesh,
        tensor_mesh: DeviceMesh,
        device: torch.device,
    ) -> None:
        self._model, self._analysis, self._device = model, analysis, device
        self._agreement = Agreement(shard_mesh, tensor_mesh, device)
        self._group = shard_mesh.get_group() if shard_mesh.size() > 1 else None
        self._statistics = None
        if self._group is not None and analysis.may_take_statistics:
            self._statistics = BatchStatistics(model, self._group, analysis.has_batch_norm)
        places, norms = places_of(model, "_buffers"), batch_norms_of(model)
        self._changing_buffers = [
            homes
            for name, homes in places.items()
            if name in analysis.changing_buffers
            and homes[0][0] not in norms
            and homes[0][1] not in homes[0][0]._non_persistent_buffers_set
        ]
        #: The modules whose calls have begun, and what the outermost runs under.
        self._open: list[nn.Module] = []
        self._modes = contextlib.ExitStack()
        self._seed = 0

    def watch(self) -> None:
        eager: Any = torch.compiler.disable
        for name in dict.fromkeys(["", *self._analysis.blocks]):
            module = self._model.get_submodule(name)
            before = eager(functools.partial(self._before, name))
            module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            module.register_forward_hook(eager(self._after))
            module.register_forward_hook(eager(self._finally), always_call=True)

    def _before(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._open.append(module)
        is_outermost = len(self._open) == 1
        if is_outermost and not is_recomputing():
            self._agreement.before_call((args, kwargs))
            if self._group is not None and self._analysis.shared_draws:
                self._seed = int(self._from_first(torch.randint(2**62, (), device=self._device)))
        if not is_recomputing():
            self._agreement.before_block(name)
        if is_outermost and self._statistics:
            self._modes.enter_context(self._statistics.taking())
        if is_outermost and self._seed:
            sites = self._analysis.shared_draws
            self._modes.enter_context(SharedDraws(sites, self._seed, self._device))

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if len(self._open) > 1 or is_recomputing():
            return
        self._agreement.after_call(result)
        for homes in self._changing_buffers if self._group is not None else ():
            first = self._from_first(getattr(*homes[0]))
            for owner, key in homes:  # the backward pass may need this rank's own
                owner._buffers[key] = first

    def _finally(self, module: nn.Module, args: Any, result: Any) -> None:
        if module in self._open:
            del self._open[self._open.index(module) :]
        if not self._open:
            self._modes.close()

    def _from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        first = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(first, group=self._group, group_src=0)
        return first
