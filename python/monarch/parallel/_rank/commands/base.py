"""This module has the base class of all commands."""

import abc
from typing import ClassVar, Generic, TypeVar

from torch.distributed.distributed_c10d import Store

from monarch.parallel._rank.worker import TrainerWorker

_R = TypeVar("_R")


class Command(abc.ABC, Generic[_R]):
    """A `Command` is carried out by every rank of a mesh, and gives an `_R` on each."""

    #: Whether it changes the state other than by a step, so that every replica must carry it out.
    changes_state: ClassVar[bool] = False
    #: Whether a replica that has missed it can carry it out later, with the same result.
    is_replayable: ClassVar[bool] = True
    #: Whether it fails on replicas that have lost their state.
    needs_state: ClassVar[bool] = True
    #: Whether replicas must first have compared their states, as before a checkpoint.
    needs_audit: ClassVar[bool] = False
    #: Whether it ends the work of the command before it, and so keeps that one's buffer snapshot.
    keeps_snapshot: ClassVar[bool] = False

    def execute(self, worker: TrainerWorker, store: Store) -> _R:
        """Carries it out. If it raises, no other rank is left waiting in a group for this one.

        `store` is for the groups that it forms, and must be new to each command.
        """
        worker.begin_command(store, self.keeps_snapshot)
        try:
            return self.run(worker)
        except BaseException:
            worker.groups.abort()
            raise

    @abc.abstractmethod
    def run(self, worker: TrainerWorker) -> _R: ...
