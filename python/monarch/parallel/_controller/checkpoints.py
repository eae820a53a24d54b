"""This module decides when a trainer with a `checkpoint_dir` saves, and where it goes on."""

import math
import queue
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from monarch._base.errors import UsageError
from monarch._base.say import say
from monarch._training.checkpoint.destinations import run_directory
from monarch._training.checkpoint.directory import DirectoryLock
from monarch._training.checkpoint.paths import Location
from monarch.actor import ActorError, Port
from monarch.ft import TrainingError
from monarch.parallel._rank import commands
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.results import Loaded
from monarch.parallel._rank.state.background_writer import WriteOutcome

#: Carries out a command, and gives each rank's result.
RunCommand = Callable[[Command[Any]], list[Any]]

_INTERVAL_S = 300
#: How often a checkpoint that must be whole is begun, if the replica that writes it is lost.
_TRIES_MAX = 3


class CheckpointError(TrainingError):
    """A checkpoint that had to be written was not."""


@dataclass(frozen=True)
class CheckpointOptions:
    """`CheckpointOptions` are the arguments of `parallelize` for its automatic checkpoints."""

    path: Location
    every: int | None
    keep: int


class AutoCheckpoints:
    """`AutoCheckpoints` has the ranks save in the background whenever a checkpoint is due."""

    def __init__(self, options: CheckpointOptions, run: RunCommand) -> None:
        self.directory = run_directory(options.path, uuid.uuid4().hex, options.keep)
        self._every = options.every
        self._run = run
        self._lock: DirectoryLock | None = None
        #: The steps of the last checkpoint that was begun, and of the last that is known as whole.
        self.begun = self.saved = 0
        self._due_at = math.inf
        self._error = ""
        #: The ports of those who wait for a checkpoint before a pre-emption.
        self._requests: queue.SimpleQueue[Port[None]] = queue.SimpleQueue()

    def lock(self) -> None:
        self._lock = self.directory.lock()
        if self._lock is None:
            raise UsageError(f"another run is using the checkpoint_dir {self.directory.path}")

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    def resume(self, run: RunCommand) -> Loaded:
        """Has ranks that were just built load the newest whole checkpoint, if there is one."""
        path = run(commands.FindCheckpoint(self.directory))[0]
        loaded: Loaded = run(commands.Resume(path))[0]
        if path:
            say(f"going on from the checkpoint of step {loaded.steps}", prefix="monarch.parallel")
        self.begun = self.saved = loaded.steps
        self._due_at = time.monotonic() + _INTERVAL_S
        return loaded

    def request(self, done: Port[None]) -> None:
        """Asks the next `save_if_due` for a whole checkpoint. Any thread."""
        done.return_undeliverable = False
        self._requests.put(done)

    @property
    def is_requested(self) -> bool:
        return not self._requests.empty()

    def next_due(self) -> tuple[float, float]:
        """Returns the step at which a checkpoint is due, or else in how many seconds."""
        if self._every:
            return (self.begun // self._every + 1) * self._every, math.inf
        return math.inf, self._due_at - time.monotonic()

    def save_if_due(self, steps: int, samples: int, is_urgent: bool = False) -> None:
        """A checkpoint that fails here is reported, and the training goes on."""
        if self.is_requested:
            waiting = [self._requests.get() for _ in range(self._requests.qsize())]
            try:
                self.save(steps, samples)
            except CheckpointError:
                pass
            finally:
                for port in waiting:
                    port.send(None)
            return
        due_step, seconds = self.next_due()
        if steps != self.begun and (is_urgent or steps >= due_step or seconds <= 0):
            self._begin(steps, samples)

    def save(self, steps: int, samples: int) -> None:
        """Returns once the checkpoint of this step is whole, or raises `CheckpointError`."""
        if self.begun == steps:
            self.finish()
        for _ in range(_TRIES_MAX):
            if self.saved == steps:
                return
            if self._begin(steps, samples):
                self.finish()
            if self._error:
                break
        if self.saved != steps:
            cause = self._error or "the replicas that were writing it were lost"
            raise CheckpointError(f"the last step, {steps}, could not be saved: {cause}")

    def finish(self) -> None:
        """Waits for the write that is under way, if there is one."""
        if self.begun != self.saved:
            self._note(self._run(commands.FinishCheckpoint())[0])

    def _begin(self, steps: int, samples: int) -> bool:
        """Waits for the write before it, if that is still under way."""
        try:
            self._note(self._run(commands.BeginCheckpoint(self.directory, samples))[0])
            self._error = ""
        except (UsageError, ActorError) as error:
            self._error = str(error)
            say(f"the checkpoint of step {steps} was not saved: {error}", prefix="monarch.parallel")
        self.begun = steps
        self._due_at = time.monotonic() + _INTERVAL_S
        return not self._error

    def _note(self, outcome: WriteOutcome | None) -> None:
        """There is no outcome if the replica that was writing has been lost."""
        if outcome and outcome.error:
            self._error = outcome.error
        elif outcome:
            self.saved = max(self.saved, outcome.step)
