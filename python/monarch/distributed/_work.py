"""The handle that torch gets for operations on the CPU."""

from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future, collect_all

from monarch.distributed._engine import Engine, Task
from monarch.distributed._tensors import Tensors


class Work(dist.Work):
    """Done when all of its tasks are, and so at once if it has none."""

    def __init__(
        self, engine: Engine, tasks: list[Task], outputs: Tensors, on_gpu: dist.Work | None = None
    ) -> None:
        super().__init__()
        self._engine, self.tasks, self.outputs = engine, tasks, outputs
        self._on_gpu = on_gpu  # of a batch that has tensors of both kinds

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._on_gpu:
            self._on_gpu.wait(timeout)
        for task in self.tasks:
            self._engine.wait(task, timeout.total_seconds() or None)
        return True

    def is_completed(self) -> bool:
        if not all(task.operation.done for task in self.tasks):
            return False
        for task in self.tasks:
            self._engine.retire(task)
        return not self._on_gpu or self._on_gpu.is_completed()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        errors = (task.error for task in self.tasks)
        return next((dist.DistBackendError(error) for error in errors if error), None)

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self.outputs)

    def get_future(self) -> Future[list[Tensor]]:
        # A future's exception has to come from a callback: DDP takes any other for its tensors.
        ended = collect_all([self._engine.promise(task) for task in self.tasks])
        return ended.then(lambda _: self.result())

    def source_rank(self) -> int:
        return self.tasks[0].operation.peer

    _source_rank = source_rank
