"""This module has the handle that torch gets for operations on the CPU."""

from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future, collect_all

from monarch.distributed._cpu import CpuGroup, PendingOperation
from monarch.distributed._tensors import Tensors


class Work(dist.Work):
    """A `Work` is done when all of its operations are, and so at once if it has none."""

    def __init__(
        self,
        cpu: CpuGroup,
        operations: list[PendingOperation],
        outputs: Tensors,
        on_gpu: dist.Work | None = None,
    ) -> None:
        super().__init__()
        self._cpu = cpu
        self.operations = operations
        self.outputs = outputs
        self._on_gpu = on_gpu  # the GPU's part of a batch that has tensors of both kinds

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._on_gpu:
            self._on_gpu.wait(timeout)
        for pending in self.operations:
            self._cpu.wait(pending, timeout.total_seconds() or None)
        return True

    def is_completed(self) -> bool:
        if not all(pending.operation.done for pending in self.operations):
            return False
        for pending in self.operations:
            self._cpu.retire(pending)
        return not self._on_gpu or self._on_gpu.is_completed()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        errors = (pending.error for pending in self.operations)
        return next((dist.DistBackendError(error) for error in errors if error), None)

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self.outputs)

    def get_future(self) -> Future[list[Tensor]]:
        # A future's exception has to come from a callback: DDP takes any other for its tensors.
        ended = collect_all([self._cpu.future_of(pending) for pending in self.operations])
        return ended.then(lambda _: self.result())

    def source_rank(self) -> int:
        return self.operations[0].operation.peer

    _source_rank = source_rank
