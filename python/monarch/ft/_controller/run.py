"""Starting a run, and the controller's handle to it."""

import contextlib
import random
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch._base.checks import check_int
from monarch._runtime import preemption, process
from monarch._runtime.callbacks import is_async, refuse_generator
from monarch._runtime.serialization.pickling import Sealed
from monarch._training.checkpoint.directory import Folder, local_path
from monarch.actor import (
    Actor,
    Channel,
    Future,
    HostMesh,
    MeshFailure,
    Port,
    ProcMesh,
    SupervisionError,
    context,
    delay_preemption,
    endpoint,
    this_host,
    this_proc,
)
from monarch.ft._controller.run_state import RunState
from monarch.ft._options import REPLICAS_MAX, Options
from monarch.ft._results import Failure, Record, Result, TrainingError
from monarch.ft._supervisor.supervisor import Supervisor

if TYPE_CHECKING:
    from monarch.ft._rank.replica import Replica

# How a journal reaches its scribe, whose arguments are copies.
_run_states: dict[str, RunState] = {}


class RunMonitor(Actor):
    """In the controller. It owns the supervisor, which has a proc of its own so that a busy or
    suspended controller delays no step."""

    def __init__(self, run_id: str) -> None:
        self._run_state = _run_states.pop(run_id)

    @endpoint
    def begin(self, train: Sealed, options: Options, itself: "RunMonitor") -> None:
        self._procs = this_host().spawn_procs(name="supervisor")
        self._supervisor = self._procs.spawn("supervisor", Supervisor, train, options, itself)
        self._supervisor.begin.call_one(self._supervisor).get()

    @endpoint
    def command(self, *command: Any) -> None:
        self._supervisor.command.call_one(*command).get()

    @endpoint
    def save(self, port: Port[None]) -> None:
        self._supervisor.save.broadcast(port)

    @endpoint
    def deliver(self, replica_id: int, value: Any) -> None:
        with self._run_state.changed:
            self._run_state.values[replica_id] = value

    @endpoint
    def hear(self, news: list[tuple[Any, ...]]) -> None:
        for name, *arguments in news:
            if name == "ended":
                self._procs.stop().get()
                context().actor_instance.stop()
            self._write(name, *arguments)

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._write("ended", self._run_state.step, [], f"its supervisor failed: {failure.report()}")
        context().actor_instance.stop()
        return True

    def __cleanup__(self, error: Exception | None) -> None:
        self._write(
            "ended", self._run_state.step, [], f"the run was cut short: {error or 'stopped'}"
        )

    def _handle_undeliverable_message(self, message: object) -> bool:
        return True

    def _write(self, name: str, *arguments: Any) -> None:
        with self._run_state.changed:
            getattr(self._run_state, name)(*arguments)
            self._run_state.changed.notify_all()


class Run:
    """Training that goes on in the background. Any thread may use it."""

    def __init__(self, train: Callable[["Replica"], Any], options: Options) -> None:
        if not callable(train) or is_async(train):
            raise TypeError(f"expected a sync function of a replica, not {train!r}")
        refuse_generator(train, "train")
        options.seed = _draw_seed()
        if options.checkpoint_dir:
            options.checkpoint_dir = local_path(options.checkpoint_dir)
            # What `train` draws without a seed, such as a split of its data, stays the same.
            stored = Folder(options.checkpoint_dir, options.run_id).start_seed()
            options.seed = options.seed if stored is None else stored
        sealed = Sealed.of(train)
        self._run_state = _run_states[options.run_id] = RunState()
        self._monitor = this_proc().spawn("monarch.ft", RunMonitor, options.run_id)
        self._monitor.begin.broadcast(sealed, options, self._monitor)
        for hosts in options.hosts, options.spares:
            if isinstance(hosts, HostMesh):
                process.current().runtime.keep_hosts(hosts._members)
        if options.checkpoint_dir:
            preemption.catch_signals()
            threading.Thread(target=self._save_on_notice, name="monarch-ft", daemon=True).start()

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._run_state.step

    @property
    def members(self) -> list[int]:
        """The replicas that took part in the last commit."""
        return list(self._run_state.members)

    @property
    def records(self) -> list[Record]:
        with self._run_state.changed:
            return list(self._run_state.records)

    @property
    def failures(self) -> list[Failure]:
        with self._run_state.changed:
            return list(self._run_state.failures)

    def procs(self, replica: int) -> list[ProcMesh]:
        """That replica's procs now, a mesh for each of its hosts. Empty while it has none."""
        return list(self._run_state.procs.get(replica, ()))

    def done(self) -> bool:
        return self._run_state.outcome is not None

    def wait(self, step: int, timeout: float | None = None) -> bool:
        """Until so many steps are committed, or the run or the time is over. Whether they are."""
        with self._run_state.changed:
            self._run_state.changed.wait_for(lambda: self.step >= step or self.done(), timeout)
        return self.step >= step

    def resize(self, replicas: int) -> None:
        """Adds replicas, or removes those with the highest indices. The batch stays the same."""
        self._command("resize", check_int("replicas", replicas, most=REPLICAS_MAX))

    def stop(self) -> None:
        """Ends every replica's loop after the step under way, as though it were the last."""
        self._command("stop")

    def abort(self) -> None:
        """Kills the replicas now."""
        self._command("fail", "the run was aborted")

    def result(self, timeout: float | None = None) -> Result:
        """Waits until the run is over and its procs are gone."""
        with self._run_state.changed:
            if not self._run_state.changed.wait_for(self.done, timeout):
                raise TimeoutError(f"after {timeout} s the run is at step {self.step}, and goes on")
        if isinstance(outcome := self._run_state.outcome, TrainingError):
            raise outcome
        assert outcome is not None
        return outcome

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *error: object) -> None:
        self.abort()
        with contextlib.suppress(TrainingError):
            self.result()

    def _save_on_notice(self) -> None:
        while not (self.done() or preemption.notice):
            with contextlib.suppress(SupervisionError), delay_preemption() as notice:
                if self._outlasts(notice):
                    port, receiver = Channel[None].open()
                    self._monitor.save.call_one(port)
                    self._outlasts(receiver.recv())

    def _outlasts(self, future: Future[Any]) -> bool:
        """Waits for it, or for the end of the run."""

        def wake(_: object) -> None:
            with self._run_state.changed:
                self._run_state.changed.notify_all()

        future.add_done_callback(wake)
        with self._run_state.changed:
            self._run_state.changed.wait_for(lambda: future.done() or self.done())
        return not self.done()

    def _command(self, *command: Any) -> None:
        if not self.done():
            with contextlib.suppress(SupervisionError):  # it has just ended
                self._monitor.command.call_one(*command)


def _draw_seed() -> int:
    """From torch's generator, so that `torch.manual_seed` in the script counts."""
    if (torch := sys.modules.get("torch")) is None:
        return random.SystemRandom().getrandbits(63)
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def start(train: Callable[["Replica"], Any], replicas: int, **options: Any) -> Run:
    """Calls `train` in each of `replicas` replicas, and in each replacement. Returns at once."""
    return Run(train, Options(replicas, **options))


def run(train: Callable[["Replica"], Any], replicas: int, **options: Any) -> Result:
    """`start`, and wait for the result."""
    with start(train, replicas, **options) as handle:
        return handle.result()
