"""This module carries activations and gradients between the stages of a pipeline."""

from typing import Any

import torch
from torch import Tensor

from monarch._groups.groups import Groups
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._pipeline.p2p import StageReceiver, StageSender
from monarch.parallel._pipeline.splitter import StageActivations
from monarch.parallel._tensor_parallel.context import ContextGroup
from monarch.parallel._tensor_parallel.tensor import TPGroup, put_together, take_apart


class StageChannel:
    """This sends activations to the next stage, and gradients to the previous one.

    In an interleaved pipeline, the first stage comes after the last. Sends are asynchronous, and
    `flush` waits for them. Of a split tensor, each rank sends its own shard.
    """

    def __init__(
        self, groups: Groups, device: torch.device, tp_group: TPGroup, context_group: ContextGroup
    ) -> None:
        self._tp_group, self._context_group = tp_group, context_group
        self._up = groups["up"]
        self._stage, stages = self._up.rank(), self._up.size()
        self._last = stages - 1
        self._sender = StageSender()

        def link(name: str, step: int) -> tuple[Any, int]:
            other = self._stage + step
            goes_round = other % stages != other and f"{name} again" in groups
            return groups[f"{name} again" if goes_round else name], other % stages

        self._next, self._previous = link("down", 1), link("up", -1)
        self._activations = StageReceiver(*link("down", -1), device)
        self._gradients = StageReceiver(*link("up", 1), device)
        self._results = StageReceiver(self._up, self._last, device)

    def expect(self, micro_batches: int, chunks: int) -> None:
        self._activations.expected = micro_batches * (chunks - (self._stage == 0))
        self._gradients.expected = micro_batches * (chunks - (self._stage == self._last))

    def poll(self) -> None:
        """Call it before a pass, so that what has been sent arrives during that pass."""
        self._activations.poll()
        self._gradients.poll()

    def send(self, activations: StageActivations) -> list[Tensor]:
        """Returns the tensors whose gradients will come back."""
        described, shards = {}, []
        for number, tensor in activations.tensors.items():
            shard, splits = take_apart(tensor)
            layout = [(getattr(group, "shares", None), *rest) for group, *rest in splits]
            described[number] = shard.requires_grad, layout
            shards.append(shard)
        header = activations.log, activations.logged_tensors, described
        self._sender.send(*self._next, header, shards)
        return [each for each in shards if each.requires_grad]

    def receive(self) -> tuple[StageActivations, list[Any]]:
        """Returns the previous stage's activations, and a list for their gradients.

        The backward pass fills that list, which has an item for each tensor that needs a gradient.
        """
        (log, logged_tensors, described), shards = self._activations.receive()
        activations = StageActivations(log, logged_tensors)
        gradients: list[Any] = []
        anchor = torch.zeros((), requires_grad=True, device="cpu")
        for (number, (needs_gradient, layout)), shard in zip(
            described.items(), shards, strict=True
        ):
            if needs_gradient:
                shard = _ReceivedActivation.apply(anchor, [shard], gradients)  # type: ignore[no-untyped-call]
            splits = [(self._group_with(shares), axis, repeats) for shares, axis, repeats in layout]
            activations.tensors[number] = put_together(shard, splits)
        return activations, gradients

    def _group_with(self, shares: tuple[int, ...] | None) -> TPGroup:
        return self._context_group.with_shares(shares) if shares else self._tp_group

    def send_gradients(self, gradients: list[Tensor | None]) -> None:
        present = [each is not None for each in gradients]
        self._sender.send(*self._previous, present, [g for g in gradients if g is not None])

    def receive_gradients(self) -> list[Tensor | None]:
        present, tensors = self._gradients.receive()
        return [tensors.pop(0) if is_present else None for is_present in present]

    def broadcast_result(self, tree: TensorTree | None) -> TensorTree:
        """Broadcasts the last stage's `tree`. The other stages pass None."""
        if tree is None:
            return TensorTree(*self._results.receive())
        for stage in range(self._last):
            self._sender.send(self._up, stage, tree.skeleton, tree.leaves)
        self.flush()
        return tree

    def flush(self) -> None:
        self._sender.flush()


class _ReceivedActivation(torch.autograd.Function):
    """This joins a received tensor to autograd's graph, and stores its gradient in a list.

    Its result is no leaf, so the model may change it in place.
    """

    @staticmethod
    def forward(context: Any, anchor: Tensor, tensor: list[Tensor], gradients: list[Any]) -> Tensor:
        context.index = len(gradients)
        context.gradients = gradients
        gradients.append(None)
        return tensor.pop()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        context.gradients[context.index] = gradient
        return None, None, None
