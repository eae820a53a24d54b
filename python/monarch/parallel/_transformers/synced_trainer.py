"""This module has the handle that Hugging Face's `Trainer` gives out as `trainer.parallel`."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from monarch._base.errors import UsageError
from monarch.actor import Future
from monarch.parallel._controller.trainer import Request, Trainer

_R = TypeVar("_R")


class SyncedTrainer(Trainer):
    """A `SyncedTrainer` is a view of a `Trainer` that keeps `trainer.model` and the procs' alike.

    It calls `before` and `after` around each call. A copy of it is one of the plain trainer.
    """

    __slots__ = "_after", "_before", "_plain"

    def __init__(self, plain: Trainer, before: Callable[[], None], after: Callable[[], None]):
        self.__dict__ = plain.__dict__  # so that closing either closes both
        self._plain = plain
        self._before = before
        self._after = after

    def _call(self, request: Request[_R], only_reads: bool = False) -> Future[_R]:
        try:
            self._before()
        except UsageError:
            # What has been trained can still be rescued after an edit that is refused.
            if not only_reads:
                raise
        future = super()._call(request, only_reads)
        self._after()
        return future

    def __reduce__(self) -> Any:
        return copy.copy, (self._plain,)
