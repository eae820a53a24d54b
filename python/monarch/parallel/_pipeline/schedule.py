"""This module orders a stage's passes, and carries activations and gradients between stages."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from monarch._groups.groups import Groups
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._pipeline.p2p import StageReceiver, StageSender
from monarch.parallel._pipeline.splitter import StageActivations


def one_forward_one_backward(count: int, stage: int, stages: int) -> Iterator[bool]:
    """Yields the 1F1B schedule for `count` micro-batches: True for forward, False for backward."""
    warm_up = min(stages - stage, count)
    yield from [True] * warm_up
    yield from [False, True] * (count - warm_up)
    yield from [False] * warm_up


class StageChannel:
    """This sends activations to the next stage, and gradients to the previous one.

    Sends are asynchronous, and `flush` waits for them.
    """

    def __init__(self, groups: Groups, device: torch.device) -> None:
        self._down, self._up = groups["down"], groups["up"]
        self._sender = StageSender()
        self._stage = self._down.rank()
        self._last = self._down.size() - 1
        self._activations = StageReceiver(self._down, self._stage - 1, device)
        self._gradients = StageReceiver(self._up, self._stage + 1, device)
        self._results = StageReceiver(self._up, self._last, device)

    def expect(self, micro_batches: int) -> None:
        self._activations.expected = self._gradients.expected = micro_batches

    def poll(self) -> None:
        """Call it before a pass, so that what has been sent arrives during that pass."""
        self._activations.poll()
        self._gradients.poll()

    def send(self, activations: StageActivations) -> None:
        needs_gradients = {
            number: each.requires_grad for number, each in activations.tensors.items()
        }
        header = activations.log, activations.logged_tensors, needs_gradients
        self._sender.send(self._down, self._stage + 1, header, [*activations.tensors.values()])

    def receive(self) -> tuple[StageActivations, list[Any]]:
        """Returns the previous stage's activations, and a list for their gradients.

        The backward pass fills that list, which has an item for each tensor that needs a gradient.
        """
        (log, logged_tensors, needs_gradients), tensors = self._activations.receive()
        activations = StageActivations(log, logged_tensors)
        gradients: list[Any] = []
        anchor = torch.zeros((), requires_grad=True, device="cpu")
        for (number, needs_gradient), tensor in zip(needs_gradients.items(), tensors, strict=True):
            if needs_gradient:
                tensor = _ReceivedActivation.apply(anchor, [tensor], gradients)  # type: ignore[no-untyped-call]
            activations.tensors[number] = tensor
        return activations, gradients

    def send_gradients(self, gradients: list[Tensor | None]) -> None:
        present = [each is not None for each in gradients]
        self._sender.send(
            self._up, self._stage - 1, present, [g for g in gradients if g is not None]
        )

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
