"""This module calls a model with split tensors on the meta device, where nothing is sent."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from monarch._torch.modules import PARAMETERS
from monarch.parallel._deferred_init.recorder import OpRecorder
from monarch.parallel._model.all_to_all import AllToAll
from monarch.parallel._model.blocks import OpLocation, Registration, registrations_of
from monarch.parallel._model.busy_timer import BusyTimer
from monarch.parallel._tensor_parallel.apply import surround_hooks, tensor_parallel_forwards
from monarch.parallel._tensor_parallel.context import ContextGroup, splitting_input
from monarch.parallel._tensor_parallel.tensor import (
    ShardSpec,
    TPGroup,
    TPTensor,
    is_in_custom_function,
)

_Trace = TypeVar("_Trace")
_NO_TIMER = BusyTimer(torch.device("cpu"))


class Collective(NamedTuple):
    """This is where a collective is, and how many bytes each rank would send in it."""

    location: OpLocation
    sent_bytes: float
    is_for_context: bool


class _Log:
    """This has the collectives of one dry run, and the split tensors that still exist."""

    def __init__(self, recorder: OpRecorder) -> None:
        self.recorder = recorder
        self.collectives: list[Collective] = []
        #: Each comes with the column-parallel weights that it may be a result of.
        self._made: list[tuple[weakref.ref[TPTensor], frozenset[str]]] = []

    def note_sent(self, sent_bytes: float, is_for_context: bool) -> None:
        self.collectives.append(Collective(self.recorder.locate(), sent_bytes, is_for_context))

    def note_made(self, tensor: TPTensor, sources: Collection[str]) -> TPTensor:
        self._made.append((weakref.ref(tensor), frozenset(sources)))
        return tensor

    def kept(self) -> list[frozenset[str]]:
        """Returns the sources of each split tensor that the model has kept after its call."""
        if any(reference() is not None for reference, _ in self._made):
            gc.collect()
        return [sources for reference, sources in self._made if reference() is not None]


class _Recording(TPGroup):
    """This group logs its collectives in the place of running them."""

    has_values = False
    log: _Log

    def _sent(self, sent_bytes: float) -> None:
        self.log.note_sent(sent_bytes, isinstance(self, ContextGroup))

    def _all_reduce(self, tensor: Tensor) -> None:
        self._sent(2 * tensor.nbytes * (1 - 1 / self.size))

    def _all_gather(self, gathered: Tensor, own: Tensor) -> None:
        self._sent(own.nbytes * (self.size - 1))
        gathered.view(self.size, -1).copy_(own)

    def _reduce_scatter(self, own: Tensor, partial: Tensor) -> None:
        self._sent(own.nbytes * (self.size - 1))
        own.copy_(partial[: len(own)])


class DryRunGroup(_Recording):
    """This is the first of some tensor ranks. It notes which splits need a gather."""

    def __init__(self, size: int, recorder: OpRecorder, splits_sequence: bool = False) -> None:
        super().__init__(None, 0, size, _NO_TIMER)
        self.splits_sequence = splits_sequence
        self.log = _Log(recorder)
        #: The column-parallel weights whose results no row-parallel product has taken yet.
        self._pending: set[str] = set()
        #: Those whose results were gathered within the block, and those gathered at its end.
        self.gathered_inside: set[str] = set()
        self.gathered_at_end: set[str] = set()
        #: Those that were pending in threes, as a query, key and value are that are not fused.
        self.separate: set[str] = set()
        #: The weights that were gathered themselves.
        self.gathered_weights: set[str] = set()

    def wrap(
        self, local: Tensor, axis: int, repeats: int, shard_spec: ShardSpec | None = None
    ) -> TPTensor:
        return self.log.note_made(super().wrap(local, axis, repeats, shard_spec), self._pending)

    def on_column_product(self, shard_spec: ShardSpec | None) -> None:
        if shard_spec:
            self._pending.add(shard_spec.name)
            if len(self._pending) == 3:
                self.separate |= self._pending

    def on_row_product(self, shard_spec: ShardSpec | None) -> None:
        if shard_spec:
            self._pending.clear()

    def on_use(self, tensors: list[TPTensor]) -> None:
        super().on_use(tensors)
        if is_in_custom_function(tensors):  # so it has to be gathered before
            self.on_gather(tensors)

    def on_gather(self, tensors: list[TPTensor]) -> None:
        results = self.gathered_at_end if is_in_custom_function(tensors) else self.gathered_inside
        for tensor in tensors:
            if tensor.shard_spec:
                self.gathered_weights.add(tensor.shard_spec.name)
            else:
                results.update(self._pending)

    def gather_outputs(self, result: Any) -> Any:
        result = super().gather_outputs(result)
        self._pending.clear()
        return result

    def _gather_output(self, value: Any) -> Any:
        if isinstance(value, TPTensor):
            self.gathered_at_end |= self._pending
        return super()._gather_output(value)


class _RecordingAllToAll(AllToAll):
    def __init__(self, size: int, log: _Log) -> None:
        super().__init__(None, 0, size, _NO_TIMER)
        self._log = log

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        self._log.note_sent(sum(sent[1:]) * rows.element_size(), True)
        return rows.new_zeros(sum(received))


class _DryContextGroup(_Recording, ContextGroup):
    def __init__(self, size: int, log: _Log) -> None:
        super().__init__(_RecordingAllToAll(size, log))
        self.log = log

    def wrap(
        self, local: Tensor, axis: int, repeats: int, shard_spec: ShardSpec | None = None
    ) -> TPTensor:
        return self.log.note_made(super().wrap(local, axis, repeats), ())


@dataclass
class DryRun(Generic[_Trace]):
    """This is what one call of the model with split tensors has shown."""

    shard_specs: dict[str, ShardSpec]
    trace: _Trace
    #: The first rank's shard of each split weight.
    shards: dict[str, Tensor]
    collectives: list[Collective]
    #: For each split tensor that the model has kept, as in an attribute, the weights it came from.
    kept: list[frozenset[str]]


class DryRunner:
    """A dry runner splits these `blocks` of a model that lives under `recorder`."""

    def __init__(self, model: nn.Module, blocks: Sequence[str], recorder: OpRecorder) -> None:
        self.model = model
        self.recorder = recorder
        self._blocks = blocks
        self._registrations = registrations_of(model, PARAMETERS)

    def run(
        self,
        trace: Callable[[], _Trace],
        shard_specs: dict[str, ShardSpec],
        group: DryRunGroup,
        context: int = 1,
        sequence_blocks: Collection[str] = (),
    ) -> DryRun[_Trace]:
        """Calls `trace`. The input of each of `sequence_blocks` is split over `context` ranks."""
        shards: dict[str, Tensor] = {}
        replacements: dict[Registration, Callable[[Any], Tensor]] = {}

        def replace(name: str, full: Tensor) -> Tensor:
            return TPTensor.from_weight(shard_specs[name], group, shards[name])

        with self.recorder:
            for name, shard_spec in shard_specs.items():
                full = self.model.get_parameter(name)
                shard = group.shard_of(full.detach(), shard_spec.axis, shard_spec.repeats)
                shards[name] = shard.clone(memory_format=torch.contiguous_format)
                shards[name].requires_grad_(full.requires_grad)
                own = self._registrations[name]
                replacements |= dict.fromkeys(own, functools.partial(replace, name))
        context_group = _DryContextGroup(context, group.log)
        with contextlib.ExitStack() as stack:
            for name in self._blocks:
                block = self.model.get_submodule(name)
                forwards = tensor_parallel_forwards(block, replacements, group)
                if context > 1 and name in sequence_blocks:
                    forward = forwards.get(block, block.forward)
                    forwards[block] = splitting_input(forward, context_group)
                for module, forward in forwards.items():
                    stack.enter_context(mock.patch.object(module, "forward", forward))
                stack.enter_context(surround_hooks(block, replacements, group))
            traced = trace()
        group.clear_cache()
        return DryRun(shard_specs, traced, shards, group.log.collectives, group.log.kept())
