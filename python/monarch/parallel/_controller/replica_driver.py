"""This module drives a trainer whose ranks are those of the replicas of a run of `monarch.ft`."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, TypeVar

from monarch import ft
from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Future, ProcMesh, SupervisionError, this_proc
from monarch.parallel._cluster import Cluster
from monarch.parallel._controller.trainer_actor import Driver, Stats
from monarch.parallel._plan import Plan
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import RankFailure, results_or_raise
from monarch.parallel._rank.worker import Loaded
from monarch.parallel._replicas.command_log import CommandLog
from monarch.parallel._replicas.replica_rank import ReplicaSetup, serve_commands
from monarch.parallel._strategy import Strategy

_R = TypeVar("_R")

_CLOSE_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.1


class ReplicaDriver(Driver):
    """A `ReplicaDriver` starts the run, and puts commands into the `CommandLog` that it follows.

    `options` are the keyword arguments for `ft.start`, and include `hosts`.
    """

    _run: ft.Run  # from `start` on

    def __init__(
        self, config: PickledValue, device: str, replicas: int, options: dict[str, Any]
    ) -> None:
        super().__init__()
        self._config = config
        self._device = device
        self._replicas = replicas
        self._options = options
        self._has_run = False
        self._has_layout = False
        ranks = ft.Options(replicas, **options).ranks
        self._command_log = this_proc().spawn("command_log", CommandLog, ranks)

    def start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        needed_hosts = self._replicas * self._options.get("hosts_per_replica", 1)
        setup = ReplicaSetup(
            command_log=self._command_log,
            config=self._config,
            device=self._device,
            requested=requested,
            cluster=cluster,
            replicas=self._replicas,
            replicas_per_host=math.ceil(needed_hosts / len(self._options["hosts"])),
        )
        train = functools.partial(serve_commands, setup)
        self._run = ft.start(train, self._replicas, non_finite="skip", **self._options)
        self._has_run = True
        self._wait(self._command_log.wait_for_start.call_one())
        self.layout = self._command_log.wait_for_layout.call_one().get()
        self._has_layout = True
        # The first step of a run waits for all replicas, so after this one they have all joined.
        self._wait(self._command_log.submit.call_one(None))

    def run(self, command: Command[_R]) -> list[_R]:
        return self._wait(self._command_log.submit.call_one(command))

    def switch(self, requested: Strategy | Plan | None, procs: ProcMesh | None) -> Plan:
        raise UsageError("replicas keep their plan: save, and load into another trainer")

    def stats(self) -> Stats:
        members = [] if self._run.done() else self._run.members
        return dataclasses.replace(super().stats(), replicas=members)

    def procs(self, replica: int) -> list[ProcMesh]:
        return self._run.procs(check_int("replica", replica, 0, self._replicas - 1))

    def close(self) -> None:
        if not self._has_run or self._run.done():
            return
        # Leaving the run's block kills the replicas that have not ended by then.
        with self._run, contextlib.suppress(TimeoutError, ft.TrainingError, SupervisionError):
            self._run.stop()
            self._command_log.close.call_one().get()
            self._run.result(_CLOSE_TIMEOUT_S if self._has_layout else 0)

    def _after_load(self, loaded: Loaded) -> None:
        self._command_log.set_seed.call_one(loaded.seed).get()

    def _wait(self, answers: Future[list[_R | RankFailure]]) -> list[_R]:
        """Returns the ranks' results. Raises if they fail, or if the run ends first."""
        while True:
            with contextlib.suppress(TimeoutError):
                return results_or_raise(answers.get(timeout=_POLL_INTERVAL_S))
            if self._run.done():
                answers.cancel()
                self._run.result()
                raise RuntimeError("the trainer has been closed")
