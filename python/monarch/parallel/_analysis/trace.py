"""This module traces a model: it records a forward and a backward pass on the meta device.

Each operation is marked with the block that it belongs to.
"""

import bisect
import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from monarch._torch import autograd, pytree
from monarch._torch.dispatch import no_torch_function
from monarch._torch.modules import CALL_OVERRIDE, default_call_of
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._batch.batch import Batch
from monarch.parallel._batch.injected_losses import refuse_injected_loss
from monarch.parallel._batch.lazy_logits import LazyHead
from monarch.parallel._batch.loss import LossAdapter
from monarch.parallel._batch.statistics import BatchStatistics, Statistic
from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._deferred_init.recorder import DeferredTensor, notes_of
from monarch.parallel._deferred_init.replay import Operation, RecordedStorage
from monarch.parallel._experts.layers import ExpertCalls, ExpertLayer
from monarch.parallel._model.blocks import OpLocation, choose_blocks
from monarch.parallel._model.random_draws import GENERATORS, HIGH, LOW, CallSite, RecordedDraws
from monarch.parallel._model.side_effects import SideEffects, watching_arguments
from monarch.parallel._pipeline.splitter import StageSplitter
from monarch.parallel._tensor_parallel.context import is_sequence
from monarch.parallel._tensor_parallel.tensor import SEQUENCE_AXIS, take_apart


@dataclass
class Trace:
    """A trace holds the operations of one call of the model, and what else that call has shown."""

    splitter: StageSplitter
    operations: list[Operation] = field(default_factory=list)
    #: The names of the blocks, in the order of their calls.
    calls: list[str] = field(default_factory=list)
    #: The blocks that `compute_loss` has called again, and whether it or the model has gathered.
    repeated_calls: set[str] = field(default_factory=set)
    gathers_in_call: bool = False
    #: The number of the first operation after the forward pass and the loss.
    backward_start: int = 0
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    #: The logged tensors that need gradients, and those of them whose gradients could not be sent
    #: back across a cut.
    differentiable: set[int] = field(default_factory=set)
    made_in_autograd_function: set[int] = field(default_factory=set)
    #: The statistics that it took of the whole batch, and the blocks that took them.
    statistics: set[Statistic] = field(default_factory=set)
    stateful_blocks: set[int] = field(default_factory=set)
    blocks_changing_arguments: set[int] = field(default_factory=set)
    #: The shapes that torch drew between blocks.
    draws: dict[CallSite, set[tuple[int, ...]]] = field(default_factory=dict)
    #: For each other global generator that was used, the next number that it would give.
    generators: dict[str, float] = field(default_factory=dict)
    expert_calls: ExpertCalls = field(default_factory=ExpertCalls)
    #: For each block whose first argument is a batch of sequences, their length, and the share of
    #: that argument that this rank has.
    lengths: dict[int, int] = field(default_factory=dict)
    input_shares: dict[int, float] = field(default_factory=dict)
    #: The blocks that return just one tensor, with the shape and type of their first argument.
    blocks_like_their_input: set[int] = field(default_factory=set)
    #: The memory of what the blocks have returned.
    results: set[RecordedStorage] = field(default_factory=set)

    def forward(self) -> Iterator[Operation]:
        return (each for each in self.operations if not each.location.is_backward)


def autocast(device: torch.device, precision: str | None) -> Any:
    """Returns torch's autocast without its cache, which would outlive FSDP's gathered weights."""
    return torch.autocast(device.type, torch.bfloat16, precision is not None, cache_enabled=False)


class Tracer:
    """A tracer calls a deferred model under its recorder, as often as the analysis needs."""

    def __init__(
        self,
        deferred_model: DeferredModel,
        loss: Callable[..., Any] | None,
        device: torch.device,
        precision: str | None,
        trains: bool,
    ) -> None:
        self.model = deferred_model.model
        self.recorder = deferred_model.recorder
        self.device = device
        self._precision = precision
        self._trains = trains
        self.loss_adapter = LossAdapter(self.model, loss)
        self.recorder.remembers = False
        with self.recorder, self._without_cudnn_for_rnns():
            self.model.to(device)
            sharers = collections.Counter(
                self.recorder.view(p).storage for p in self.model.parameters()
            )
            for parameter in self.model.parameters():
                # Parameters that share a storage get one each, or their uses could not be told
                # apart.
                if sharers[self.recorder.view(parameter).storage] > 1:
                    parameter.data = parameter.data.clone()
        self.blocks: list[str] = []
        #: These blocks only pass their input on, and these modules are not divided into blocks.
        self.skipped: set[str] = set()
        self.undivided: set[nn.Module] = set()
        self.expert_layers: dict[str, ExpertLayer] = {}
        self.head: LazyHead | None = None
        #: This watches each run, until it is set to None.
        self.side_effects: SideEffects | None = SideEffects(self.model)
        self._uniform = HIGH
        self._statistics = BatchStatistics(self.model, None, has_batch_norm=True)

    def _without_cudnn_for_rnns(self) -> Any:
        """cuDNN would ask for the addresses of their weights, which have none."""
        has_rnn = any(isinstance(each, nn.RNNBase) for each in self.model.modules())
        return torch.backends.cudnn.flags(enabled=False) if has_rnn else contextlib.nullcontext()

    def optional_modules(self, batch: Batch, others: list[Batch]) -> set[nn.Module]:
        """Returns the modules that the model calls for `batch`, and not for one of `others`."""
        if not others:
            return set()
        self.blocks = choose_blocks(self.model, (), self.undivided)
        called = {*self.run(batch, backward=False).calls}
        skipped: set[str] = set()
        for other in others:
            with contextlib.suppress(Exception):  # then the model has no such path
                skipped |= called - {*self.run(other, backward=False).calls}
        return {each for name in skipped for each in self.model.get_submodule(name).modules()}

    def find_blocks(self, batch: Batch, optional: set[nn.Module]) -> Trace:
        """Sets `blocks` to modules that are called once each, in order. Returns their trace.

        Only a `compute_loss` may call them more often.
        """
        unfit = set(optional)
        while True:
            self.blocks = choose_blocks(self.model, unfit, self.undivided)
            trace = self.run(batch, watches_experts=True)
            if trace.draws and unfit == optional and len({*trace.calls}) < len(self.blocks):
                trace = self._with_most_blocks(batch, trace)
            counts = collections.Counter(trace.calls)
            not_called_once = {
                self.model.get_submodule(name) for name in self.blocks if counts[name] != 1
            }
            if not not_called_once - unfit:
                self.blocks = trace.calls
                return trace
            unfit |= not_called_once

    def _with_most_blocks(self, batch: Batch, trace: Trace) -> Trace:
        """Tries low uniform draws in the place of high ones, in case those have skipped blocks."""
        self._uniform = LOW
        other = self.run(batch, watches_experts=True)
        if len(other.calls) > len(trace.calls):
            return other
        self._uniform = HIGH
        return self.run(batch, watches_experts=True)

    def run(
        self,
        batch: Batch,
        backward: bool | Callable[[], bool] = True,
        watches_experts: bool = False,
    ) -> Trace:
        """If `backward` is a function, it is asked after the forward pass."""
        recorder = self.recorder
        first = len(recorder.operations)
        splitter = StageSplitter(range(1 << 62), self.device)
        trace = Trace(splitter)
        # Autograd numbers its nodes. The number at each block's start tells whose a node is.
        sequence: list[int] = []
        indices: list[int] = []
        location = OpLocation(0, False, False)

        def in_forward() -> OpLocation:
            """The work on lazy logits belongs to the block that has given them."""
            is_inside = splitter.is_inside or bool(self.head and self.head.is_working)
            return OpLocation(max(splitter.block, 0), is_inside, False)

        def in_backward() -> OpLocation:
            nonlocal location
            node = autograd.current_node()
            is_for_weight = node is not None and node.name().endswith("AccumulateGrad")
            if node is not None and not is_for_weight:
                call = bisect.bisect_right(sequence, autograd.sequence_number_of(node))
                location = OpLocation(indices[call - 1] if call else 0, False, True)
            return location._replace(is_backward=True, is_for_weight=is_for_weight)

        def call_block(name: str, call: Any, *args: Any, **kwargs: Any) -> Any:
            if recorder.locate is in_backward or splitter.is_inside:
                return call(*args, **kwargs)
            if self.loss_adapter.calls_model and name in trace.calls:
                trace.repeated_calls.add(name)
                index = trace.calls.index(name)
            else:
                index = len(trace.calls)
                trace.calls.append(name)
            indices.append(index)
            sequence.append(autograd.next_sequence_number())
            with no_torch_function():
                for number, tensor in splitter.living.items():
                    if tensor.requires_grad:
                        trace.differentiable.add(number)
                        if not notes_of(tensor)["had_autograd"]:  # inside an autograd.Function
                            trace.made_in_autograd_function.add(number)
            note = functools.partial(trace.blocks_changing_arguments.add, index)
            with watching_arguments([*args, *kwargs.values()], note):
                result = splitter.call_block(
                    index, _pass_on if name in self.skipped else call, args, kwargs
                )
            with no_torch_function():
                self._note_block(trace, index, next(iter((*args, *kwargs.values())), None), result)
            return result

        with contextlib.ExitStack() as stack:
            for name in self.blocks:
                block = self.model.get_submodule(name)
                wrapper = functools.partial(call_block, name, default_call_of(block))
                stack.enter_context(mock.patch.object(block, CALL_OVERRIDE, wrapper))
            if watches_experts:
                layers, operations = self.expert_layers, recorder.operations
                stack.enter_context(trace.expert_calls.watching(self.model, layers, operations))
            stack.enter_context(self.loss_adapter.without_caches())
            stack.enter_context(self._without_cudnn_for_rnns())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.set_grad_enabled(self._trains))
            stack.enter_context(recorder)
            recorder.remembers = True
            recorder.locate = in_forward
            loss = self._forward(batch, trace)
            trace.backward_start = len(recorder.operations)
            recorder.locate = in_backward
            location = OpLocation(len(trace.calls) - 1, False, True)
            backward = backward() if callable(backward) else backward
            if backward and loss is not None and loss.requires_grad:
                refuse_injected_loss(loss)
                self.model.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
        trace.operations = recorder.operations[first:]
        return trace

    def _note_block(self, trace: Trace, index: int, first: Any, result: Any) -> None:
        if is_sequence(first) and first.numel():
            trace.lengths[index] = first.shape[SEQUENCE_AXIS]
            trace.input_shares[index] = take_apart(first)[0].numel() / first.numel()
        are_tensors = isinstance(first, Tensor) and isinstance(result, Tensor)
        if are_tensors and (first.shape, first.dtype) == (result.shape, result.dtype):
            trace.blocks_like_their_input.add(index)
        for leaf in pytree.tree_leaves(result):
            if isinstance(local := take_apart(leaf)[0], DeferredTensor):
                trace.results.add(self.recorder.view(local).storage)

    def _watching(self, splitter: StageSplitter) -> contextlib.AbstractContextManager[None]:
        if self.side_effects is None:
            return contextlib.nullcontext()
        return self.side_effects.watching(lambda: (max(splitter.block, 0), splitter.is_inside))

    def _forward(self, batch: Batch, trace: Trace) -> Tensor | None:
        x, y = batch.on(self.device)

        def note(statistic: Statistic) -> None:
            trace.statistics.add(statistic)
            if trace.splitter.is_inside:
                trace.stateful_blocks.add(trace.splitter.block)

        self._statistics.on_use = note
        draws = RecordedDraws(self._uniform, lambda: trace.splitter.is_inside)
        _next_numbers()
        untouched = _next_numbers()
        with autocast(self.device, self._precision), self._statistics.taking():
            with draws, self._watching(trace.splitter):
                output = trace.splitter.run(self.loss_adapter.call(x, y, True), is_last=True)
            trace.gathers_in_call = Statistic.GATHER in trace.statistics
            trace.draws = draws.shapes
            trace.generators = dict(_next_numbers().items() - untouched.items())
            for tensor in TensorTree.of(output).leaves:
                trace.output_shapes.append(tuple(tensor.shape))
                tensor.detach()  # so that it counts as used
            has_loss = self.loss_adapter.has_loss(x, y)
            return self.loss_adapter.loss(output, y).value if has_loss else None


def _pass_on(*args: Any, **kwargs: Any) -> Any:
    return next(iter((*args, *kwargs.values()))).clone()


def _next_numbers() -> dict[str, float]:
    """Draws from Python's and NumPy's generators, and reseeds them so that all traces are alike."""
    numbers = {name: generator.random() for name, generator in GENERATORS.items()}
    for generator in GENERATORS.values():
        generator.seed(0)
    return numbers
