"""Carries parcels to the next stage, and their gradients back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from monarch._groups.groups import Groups
from monarch.parallel._batch.batch import TensorTree
from monarch.parallel._pipeline.p2p import Receiver, Sender
from monarch.parallel._pipeline.splitter import StageActivations


def one_forward_one_backward(count: int, stage: int, stages: int) -> Iterator[bool]:
    """Whether each of a stage's passes is a forward one."""
    ahead = min(stages - stage, count)
    yield from [True] * ahead + [False, True] * (count - ahead) + [False] * ahead


class Pipeline:
    """Sends never block."""

    def __init__(self, groups: Groups, device: torch.device) -> None:
        self._down, self._up, self._outbox = groups["down"], groups["up"], Sender()
        self._stage, self._last = self._down.rank(), self._down.size() - 1
        self._activations = Receiver(self._down, self._stage - 1, device)
        self._gradients = Receiver(self._up, self._stage + 1, device)
        self._results = Receiver(self._up, self._last, device)

    def expect(self, micro_batches: int) -> None:
        self._activations.due = self._gradients.due = micro_batches

    def look(self) -> None:
        """Before a pass, so that what has been sent arrives during it."""
        self._activations.look()
        self._gradients.look()

    def send(self, activations: StageActivations) -> None:
        needs = {number: each.requires_grad for number, each in activations.tensors.items()}
        header = activations.log, activations.slots, needs
        self._outbox.send(self._down, self._stage + 1, header, [*activations.tensors.values()])

    def receive(self) -> tuple[StageActivations, list[Any]]:
        """Also a list that will have the gradient of each tensor that needs one."""
        (log, slots, needs), tensors = self._activations.take()
        activations = StageActivations(log, slots)
        gradients: list[Any] = []
        anchor = torch.zeros((), requires_grad=True, device="cpu")
        for (number, needs_gradient), tensor in zip(needs.items(), tensors, strict=True):
            if needs_gradient:
                tensor = _Arrival.apply(anchor, [tensor], gradients)  # type: ignore[no-untyped-call]
            activations.tensors[number] = tensor
        return activations, gradients

    def send_gradients(self, gradients: list[Tensor | None]) -> None:
        present = [each is not None for each in gradients]
        self._outbox.send(
            self._up, self._stage - 1, present, [g for g in gradients if g is not None]
        )

    def receive_gradients(self) -> list[Tensor | None]:
        present, tensors = self._gradients.take()
        return [tensors.pop(0) if is_present else None for is_present in present]

    def share(self, tree: TensorTree | None) -> TensorTree:
        """The last stage's, on every stage."""
        if tree is None:
            return TensorTree(*self._results.take())
        for stage in range(self._last):
            self._outbox.send(self._up, stage, tree.skeleton, tree.leaves)
        self.flush()
        return tree

    def flush(self) -> None:
        self._outbox.flush()


class _Arrival(torch.autograd.Function):
    """Its result is no leaf, so the model may change it in place."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, tensor: list[Tensor], gradients: list[Any]) -> Tensor:
        context.place, context.gradients = len(gradients), gradients
        gradients.append(None)
        return tensor.pop()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        context.gradients[context.place] = gradient
        return None, None, None
