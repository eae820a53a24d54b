"""This module has the functions that start a run, and the controller's handle to one."""

import contextlib
import random
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from monarch._base.checks import check_int
from monarch._base.local_value import LocalValue
from monarch._runtime import preemption, process
from monarch._runtime.callbacks import is_async, refuse_generator
from monarch._runtime.serialization.pickling import PickledValue
from monarch._training.checkpoint.destinations import run_directory
from monarch._training.checkpoint.paths import location_of
from monarch._training.dashboard import show_on_dashboard
from monarch._training.preemption import save_on_each_notice
from monarch.actor import (
    HostMesh,
    ProcMesh,
    SupervisionError,
    this_proc,
)
from monarch.ft._controller.monitor import RunMonitor
from monarch.ft._controller.run_state import RunState
from monarch.ft._options import REPLICAS_MAX, Options
from monarch.ft._results import Failure, Record, Result, TrainingError

if TYPE_CHECKING:
    from monarch.ft._rank.replica import Replica

# A run that has not ended so long after the script is stopped with all other actors.
_EXIT_TIMEOUT_S = 2


class Run:
    """A `Run` is the handle to training that goes on in the background. Any thread may use it."""

    def __init__(self, train: Callable[["Replica"], Any], options: Options) -> None:
        if not callable(train) or is_async(train):
            raise TypeError(f"expected a sync function of a replica, not {train!r}")
        refuse_generator(train, "train")
        options.seed = _draw_seed()
        if options.checkpoint_dir:
            location = location_of(options.checkpoint_dir)
            options.checkpoint_dir = str(location)
            # What `train` draws without a seed, such as a split of its data, stays the same.
            stored = run_directory(location, options.run_id).start_seed()
            options.seed = options.seed if stored is None else stored
        pickled = PickledValue.of(train)
        self._run_state = RunState()
        self._monitor = this_proc().spawn("monarch.ft", RunMonitor, LocalValue(self._run_state))
        try:
            self._begin(pickled, options)
        except BaseException:  # as by Ctrl-C. The caller gets no handle with which to end the run.
            self._monitor.stop().exception()
            raise

    def _begin(self, train: PickledValue, options: Options) -> None:
        own_process = process.current()
        own_process.background_work[self._run_state] = self._end_at_exit  # until the monitor ends
        for hosts in options.hosts, options.spares:
            if isinstance(hosts, HostMesh):
                own_process.runtime.keep_hosts(hosts._members)
        if not options.on_demand:  # a trainer shows itself
            show_on_dashboard(self._run_state)
        self._monitor.begin.broadcast(train, options, self._monitor)
        if options.checkpoint_dir:
            preemption.catch_signals()
            save_on_each_notice(self._monitor.save.call_one, self._run_state.changed, self.done)

    @property
    def step(self) -> int:
        """Gives the number of steps that have been committed."""
        return self._run_state.step

    @property
    def members(self) -> list[int]:
        """Gives the replicas that took part in the last commit."""
        return list(self._run_state.members)

    @property
    def records(self) -> Sequence[Record]:
        """Gives the records so far. Those that memory does not hold are read from a file."""
        with self._run_state.changed:
            return self._run_state.records.view()

    @property
    def failures(self) -> list[Failure]:
        with self._run_state.changed:
            return list(self._run_state.failures)

    def procs(self, replica: int) -> list[ProcMesh]:
        """Returns that replica's present procs, as a mesh for each of its hosts, if it has any."""
        return list(self._run_state.procs.get(replica, ()))

    def done(self) -> bool:
        return self._run_state.outcome is not None

    def wait(self, step: int, timeout: float | None = None) -> bool:
        """Returns True once so many steps are committed, or False if the run or time ends first."""
        with self._run_state.changed:
            self._run_state.changed.wait_for(lambda: self.step >= step or self.done(), timeout)
        return self.step >= step

    def resize(self, replicas: int) -> None:
        """Adds replicas, or removes those with the highest indices. The batch stays the same."""
        count = check_int("replicas", replicas, most=REPLICAS_MAX)
        self._send_unless_ended(lambda: self._monitor.resize.call_one(count))

    def stop(self) -> None:
        """Ends every replica's loop after the step under way, as though it were the last."""
        self._send_unless_ended(lambda: self._monitor.stop_training.call_one())

    def abort(self) -> None:
        """Kills the replicas now."""
        self._send_unless_ended(lambda: self._monitor.fail.call_one("the run was aborted"))

    def result(self, timeout: float | None = None) -> Result:
        """Waits until the run is over and its procs are gone."""
        if not self._wait_until_done(timeout):
            raise TimeoutError(f"after {timeout} s the run is at step {self.step}, and goes on")
        outcome = self._run_state.outcome
        if isinstance(outcome, TrainingError):
            raise outcome
        assert outcome is not None
        return outcome

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *error: object) -> None:
        self.abort()
        self._wait_until_done(None)

    def _wait_until_done(self, timeout: float | None) -> bool:
        with self._run_state.changed:
            return self._run_state.changed.wait_for(self.done, timeout)

    def _submit(
        self, number: int, task: PickledValue, trained_steps: int, needs_audit: bool
    ) -> None:
        """Gives a task to a run on demand, one of whose replicas has started."""
        supervisor = self._run_state.supervisor
        assert supervisor
        self._send_unless_ended(
            lambda: supervisor.submit.call_one(number, task, trained_steps, needs_audit)
        )

    def _end_at_exit(self) -> None:
        """Kills the replicas while their supervisor still hears them, so that none complains."""
        self.abort()
        self._wait_until_done(_EXIT_TIMEOUT_S)

    def _describe(self) -> dict[str, Any]:
        return self._run_state.describe()

    def _send_unless_ended(self, send: Callable[[], object]) -> None:
        if not self.done():
            with contextlib.suppress(SupervisionError):  # it has just ended
                send()


def _draw_seed() -> int:
    """Draws from torch's generator, so that `torch.manual_seed` in the script counts."""
    torch = sys.modules.get("torch")
    if torch is None:
        return random.SystemRandom().getrandbits(63)
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def start(train: Callable[["Replica"], Any], replicas: int, **options: Any) -> Run:
    """Calls `train` in each of `replicas` replicas, and in each replacement. Returns at once."""
    return Run(train, Options(replicas, **options))


def run(train: Callable[["Replica"], Any], replicas: int, **options: Any) -> Result:
    """Does what `start` does, and waits for the result."""
    with start(train, replicas, **options) as handle:
        return handle.result()
