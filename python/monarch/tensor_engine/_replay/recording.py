"""`StepRecording` captures the instructions of one call of a step, and replays them as one."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch

from monarch._native import TensorLayout, TensorRef
from monarch._torch import pytree
from monarch.tensor_engine._aliases import NO_BASE
from monarch.tensor_engine._controller.engine import issue_lock, update_fast_path_limits
from monarch.tensor_engine._controller.instruction_queue import (
    InstructionQueue,
    issue_state,
    new_id,
)
from monarch.tensor_engine._controller.mesh import DeviceMesh
from monarch.tensor_engine._controller.placement import placement_of
from monarch.tensor_engine._controller.proxy import native_layout, wrap
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._replay.call_tracer import CallTracer
from monarch.tensor_engine._replay.guards import ReplayGuards, are_alike, generator_states
from monarch.tensor_engine._worker.commands import define_recording, forget_recording
from monarch.tensor_engine._worker.worker import make_command


class StepRecording:
    """A recording holds what one call of a step has issued and returned, and its guards.

    Its inputs are the step's arguments, and then the tensors that it captures. Its outputs are the
    tensors that the step returns, and then the gradients that it leaves.
    """

    def __init__(self, function: Callable[..., Any], tracer: CallTracer) -> None:
        self.queue: InstructionQueue | None = None
        self.guards = ReplayGuards(function, tracer)
        #: Why it cannot be replayed, or nothing.
        self.obstacle = ""
        self._tracer = tracer
        self._used: dict[int, weakref.ref[Any]] = {}  # the instructions' inputs, by id
        self._made: list[weakref.ref[TensorRef]] = []

    def note_queue(self, queue: InstructionQueue) -> None:
        if self.queue is None:
            self.queue = queue
            queue.native.begin_recording()
        elif queue is not self.queue:
            raise NotImplementedError(
                "a step that is replayed must stay on one stream and proc mesh"
            )

    def note_instruction(self, inputs: list[Any], outputs: list[TensorRef]) -> None:
        for handle in inputs:
            self._used[handle._ref.id] = weakref.ref(handle)
        for ref in outputs:
            if not any(ref is handle._ref for handle in inputs):
                self._made.append(weakref.ref(ref))

    def note_use_of_offsets(self) -> None:
        self.guards.includes_offsets = True

    def record(self, call: Callable[[list[Any]], Any], arguments: list[Any]) -> Any:
        """Runs the step, and returns its result. The caller holds `issue_lock` exclusively."""
        # The step gets aliases, so that an argument is not taken for a tensor that it captures.
        aliases = [argument.detach() for argument in arguments]
        generators = generator_states()
        issue_state.recorder = self
        try:
            update_fast_path_limits()
            with self.guards.watching():
                result = call(aliases)
            result = pytree.tree_map_only(Tensor, Tensor.detach, result)
        except BaseException:
            if self.queue:
                self.queue.native.end_recording([], [])
            raise
        finally:
            issue_state.recorder = None
            update_fast_path_limits()
        self.obstacle = self.obstacle or self._tracer.obstacle
        if self.queue is None:
            self.obstacle = "it issues no operation"
        else:
            self._finish(self.queue, aliases, result)
        if generators != generator_states():
            self.obstacle = "it draws random numbers in the controller"
        return result

    def _finish(self, queue: InstructionQueue, arguments: list[Any], result: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(result)
        # The class itself marks the place of each tensor.
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._gradient_owners = self._weights_with_new_gradients()
        outputs = [leaf._ref for leaf in leaves if isinstance(leaf, Tensor)]
        outputs += (owner().grad._ref for owner in self._gradient_owners)
        output_ids = [ref.id for ref in outputs]
        argument_ids = [argument._ref.id for argument in arguments]
        self._tasks: Any
        self._instructions, self._tasks = queue.native.end_recording(argument_ids, output_ids)
        self.guards.captured = [
            self._used[each] for each in self._instructions.inputs[len(arguments) :]
        ]
        temporary_ids = set(self._instructions.made).difference(output_ids)
        if self._any_is_alive(temporary_ids):
            gc.collect()
            if self._any_is_alive(temporary_ids):
                self.obstacle = "it keeps a tensor that it does not return"
        inputs = self._inputs(arguments)
        if any(handle is None for handle in inputs):
            self.obstacle = "it uses a tensor that then goes away"
        if any(isinstance(leaf, torch.Tensor) for leaf in self._leaves):
            self.obstacle = "it returns a local tensor"
        # Each output names the first input or earlier output whose storage it shares.
        storages = [None if handle is None else handle._ref.storage for handle in inputs]
        self._outputs: list[tuple[TensorLayout, DeviceMesh, int, int]] = []
        for ref in outputs:
            base = next((n for n, each in enumerate(storages) if each is ref.storage), NO_BASE)
            self._outputs.append((native_layout(ref.layout), ref.mesh, ref.mesh._id, base))
            if base != NO_BASE and base < len(arguments):
                self.note_use_of_offsets()
            storages.append(ref.storage)

    def _weights_with_new_gradients(self) -> list[Any]:
        """Returns weak references to the leaves of autograd whose `grad` the step has made."""
        made_ids = {ref.id for weak in self._made if (ref := weak())}
        weights = []
        for weak in self._used.values():
            tensor = weak()
            if isinstance(tensor, Tensor) and tensor.is_leaf:
                gradient = tensor.grad
                if isinstance(gradient, Tensor) and gradient._ref.id in made_ids:
                    weights.append(weak)
        return weights

    def _any_is_alive(self, ids: set[int]) -> bool:
        return any((ref := weak()) and ref.id in ids for weak in self._made)

    def _inputs(self, arguments: list[Any]) -> list[Any]:
        return [*arguments, *(weak() for weak in self.guards.captured)]

    def repeats(self, other: "StepRecording") -> bool:
        """Tells whether both can be replayed, and have issued and returned the same."""
        if self.obstacle or other.obstacle or self.queue is not other.queue:
            return False
        return (
            self._instructions.does_the_same_as(other._instructions)
            and self._tasks == other._tasks
            and self._structure == other._structure
            and are_alike(self._leaves, other._leaves)
        )

    def send_to_workers(self) -> None:
        """Call it before the first replay. The workers keep it for as long as this object lives."""
        assert self.queue
        self._id = new_id()
        instructions = self._instructions
        define = make_command(
            define_recording, self._id, instructions.words, instructions.results, self._tasks
        )
        self.queue.before.append(define)
        weakref.finalize(self, self.queue.after.append, make_command(forget_recording, self._id))

    @issue_lock.sharing
    def replay(self, arguments: list[Any]) -> Any:
        assert self.queue
        inputs = self._inputs(arguments)
        for handle, is_written in zip(inputs, self._instructions.written, strict=True):
            if handle._ref.storage.objection(is_written):
                placement_of("the step", [("a tensor that it uses", handle, is_written)])  # raises
            if is_written and isinstance(handle, Tensor):
                handle._ref.storage.is_watched = False
                torch.autograd.graph.increment_version(handle)
        self.queue.prepare()
        refs = [handle._ref for handle in inputs]
        outputs = map(
            wrap, self.queue.native.replay(self._id, self._instructions, refs, self._outputs)
        )
        leaves = [next(outputs) if leaf is Tensor else leaf for leaf in self._leaves]
        for owner, gradient in zip(self._gradient_owners, outputs, strict=True):
            owner().grad = gradient
        return pytree.tree_unflatten(leaves, self._structure)
