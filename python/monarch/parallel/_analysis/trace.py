"""One forward and backward pass on the meta device, with each operation marked by its block."""

import bisect
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from monarch.parallel._batch.batch import Batch, TensorTree
from monarch.parallel._batch.injected_losses import refuse_injected_loss
from monarch.parallel._batch.loss import Criterion
from monarch.parallel._batch.statistics import BatchStatistics
from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._deferred_init.recorder import notes_of
from monarch.parallel._deferred_init.replay import Operation, RecordedStorage
from monarch.parallel._model.blocks import choose_blocks
from monarch.parallel._model.random_draws import GENERATORS, HIGH, LOW, NotedDraws, Site
from monarch.parallel._model.side_effects import SideEffects, watching_arguments
from monarch.parallel._pipeline.splitter import StageSplitter


class Where(NamedTuple):
    """The code before the first block belongs to it, and all other code to the block before."""

    block: int
    is_inside: bool
    is_backward: bool
    #: Whether it works on a weight's finished gradient, as that weight's hooks do.
    is_for_weight: bool = False


@dataclass
class Trace:
    operations: list[Operation]
    splitter: StageSplitter
    calls: list[str]  # of blocks
    inputs: set[RecordedStorage]
    #: The number of the first operation after the forward pass and the loss.
    turn: int
    output_shapes: list[tuple[int, ...]]
    #: The relay's slots that need gradients, and those whose gradients it could not return.
    differentiable: set[int]
    opaque: set[int]
    #: The quantities that it took of the whole batch, and the blocks that must not run twice.
    statistics: set[str] = field(default_factory=set)
    stateful_blocks: set[int] = field(default_factory=set)
    changers_of_arguments: set[int] = field(default_factory=set)
    #: The shapes that torch drew between blocks, and the next number of each other generator used.
    draws: dict[Site, set[tuple[int, ...]]] = field(default_factory=dict)
    generators: dict[str, float] = field(default_factory=dict)

    def forward(self) -> Iterator[Operation]:
        return (each for each in self.operations if not each.place.is_backward)


def autocast(device: torch.device, precision: str | None) -> Any:
    """Without its cache, which would outlive FSDP's gathered weights."""
    return torch.autocast(device.type, torch.bfloat16, precision is not None, cache_enabled=False)


class Tracer:
    def __init__(
        self,
        deferred_model: DeferredModel,
        loss: Callable[..., Any] | None,
        device: torch.device,
        precision: str | None,
        trains: bool,
    ) -> None:
        self.model, self.recorder, self.device = (
            deferred_model.model,
            deferred_model.recorder,
            device,
        )
        self._precision, self._trains = precision, trains
        self._criterion = Criterion(self.model, loss)
        self.recorder.remembers = False
        with self.recorder, self._without_cudnn_for_rnns():
            self.model.to(device)
            cells = collections.Counter(self.recorder.view(p).cell for p in self.model.parameters())
            for parameter in self.model.parameters():
                if cells[self.recorder.view(parameter).cell] > 1:  # or their uses would be confused
                    parameter.data = parameter.data.clone()
        self.blocks: list[str] = []
        #: It watches each run, until it is taken away.
        self.side_effects: SideEffects | None = SideEffects(self.model)
        self._uniform = HIGH
        self._statistics = BatchStatistics(self.model, None, has_batch_norm=True)

    def _without_cudnn_for_rnns(self) -> Any:
        """It would ask for the addresses of their weights."""
        has_rnn = any(isinstance(each, nn.RNNBase) for each in self.model.modules())
        return torch.backends.cudnn.flags(enabled=False) if has_rnn else contextlib.nullcontext()

    def find_blocks(self, batch: Batch) -> Trace:
        """They are called once each, and are listed in that order."""
        unfit: set[nn.Module] = set()
        while True:
            self.blocks = choose_blocks(self.model, unfit)
            trace = self.run(batch)
            if trace.draws and not unfit and len({*trace.calls}) < len(self.blocks):
                trace = self._with_most_blocks(batch, trace)
            counts = collections.Counter(trace.calls)
            odd = {self.model.get_submodule(name) for name in self.blocks if counts[name] != 1}
            if not odd - unfit:
                self.blocks = trace.calls
                return trace
            unfit |= odd

    def _with_most_blocks(self, batch: Batch, trace: Trace) -> Trace:
        """A random draw may have skipped some, whichever way the model compares it."""
        self._uniform = LOW
        if len((other := self.run(batch)).calls) > len(trace.calls):
            return other
        self._uniform = HIGH
        return self.run(batch)

    def run(self, batch: Batch, backward: bool = True) -> Trace:
        recorder, first = self.recorder, len(self.recorder.operations)
        splitter = StageSplitter(range(1 << 62), self.device)
        trace = Trace([], splitter, [], set(), 0, [], set(), set())
        sequence: list[int] = []  # autograd's count of nodes, at each block's start
        place = Where(0, False, False)

        def in_backward() -> Where:
            nonlocal place
            node = torch._C._current_autograd_node()
            is_for_weight = node is not None and node.name().endswith("AccumulateGrad")
            if node is not None and not is_for_weight:
                block = max(bisect.bisect_right(sequence, node._sequence_nr()) - 1, 0)
                place = Where(block, False, True)
            return place._replace(is_backward=True, is_for_weight=is_for_weight)

        def call_block(name: str, call: Any, *args: Any, **kwargs: Any) -> Any:
            if recorder.place is in_backward or splitter.is_inside:
                return call(*args, **kwargs)
            trace.calls.append(name)
            sequence.append(torch._C._autograd._get_sequence_nr())
            with torch._C.DisableTorchFunction():
                for number, tensor in splitter.living.items():
                    if tensor.requires_grad:
                        trace.differentiable.add(number)
                        if not notes_of(tensor)["had_autograd"]:  # inside an autograd.Function
                            trace.opaque.add(number)
            index = len(trace.calls) - 1
            note = functools.partial(trace.changers_of_arguments.add, index)
            with watching_arguments([*args, *kwargs.values()], note):
                return splitter.call_block(index, call, args, kwargs)

        with contextlib.ExitStack() as stack:
            for name in self.blocks:
                block = self.model.get_submodule(name)
                wrapper = functools.partial(call_block, name, block._call_impl)
                stack.enter_context(mock.patch.object(block, "_compiled_call_impl", wrapper))
            stack.enter_context(self._criterion.without_caches())
            stack.enter_context(self._without_cudnn_for_rnns())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.set_grad_enabled(self._trains))
            stack.enter_context(recorder)
            recorder.remembers = True
            recorder.place = lambda: Where(max(splitter.block, 0), splitter.is_inside, False)
            loss = self._forward(batch, trace)
            trace.turn, recorder.place = len(recorder.operations), in_backward
            place = Where(len(trace.calls) - 1, False, True)
            if backward and loss is not None and loss.requires_grad:
                refuse_injected_loss(loss)
                self.model.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
        trace.operations = recorder.operations[first:]
        return trace

    def _watching(self, splitter: StageSplitter) -> contextlib.AbstractContextManager[None]:
        if self.side_effects is None:
            return contextlib.nullcontext()
        return self.side_effects.watching(lambda: (max(splitter.block, 0), splitter.is_inside))

    def _forward(self, batch: Batch, trace: Trace) -> Tensor | None:
        first = len(self.recorder.operations)
        x, y = batch.on(self.device)
        trace.inputs = {
            v.cell for op in self.recorder.operations[first:] for v in op.outputs.values()
        }

        def note(statistic: str) -> None:
            trace.statistics.add(statistic)
            if trace.splitter.is_inside:
                trace.stateful_blocks.add(trace.splitter.block)

        self._statistics.on_use = note
        draws = NotedDraws(self._uniform, lambda: trace.splitter.is_inside)
        _next_numbers()
        untouched = _next_numbers()
        with autocast(self.device, self._precision), self._statistics.taking():
            with draws, self._watching(trace.splitter):
                output = trace.splitter.run(self._criterion.call(x, y), is_last=True)
            trace.draws = draws.shapes
            trace.generators = dict(_next_numbers().items() - untouched.items())
            for tensor in TensorTree.of(output).leaves:
                trace.output_shapes.append(tuple(tensor.shape))
                tensor.detach()  # so that it counts as used
            has_loss = self._criterion.has_loss(x, y)
            return self._criterion.loss(output, y).value if has_loss else None


def _next_numbers() -> dict[str, float]:
    """Of Python's and NumPy's generators, which then start again, so that all traces are alike."""
    numbers = {name: generator.random() for name, generator in GENERATORS.items()}
    for generator in GENERATORS.values():
        generator.seed(0)
    return numbers
