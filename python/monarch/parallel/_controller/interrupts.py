"""This module stops a trainer's fits: when it is asked to, on Ctrl-C, and when the script ends."""

import atexit
import contextlib
from typing import Any, TypeVar

from monarch._base.say import say
from monarch._native import Ticket
from monarch._runtime import process
from monarch._runtime.future import Outcome
from monarch.actor import Future, SupervisionError
from monarch.parallel._controller.progress import StepRecord
from monarch.parallel._controller.trainer_actor import TrainerActor

_F = TypeVar("_F", bound=Future[Any])

#: The exit waits this long for a trainer that has nothing to write, and then kills its procs.
_EXIT_TIMEOUT_S = 1
_EXIT_TIMEOUT_WHILE_WRITING_S = 3600


class FitControl:
    """A `FitControl` reaches a trainer through its actor's deputy, also while a fit runs."""

    def __init__(self, actor: TrainerActor, deputy: TrainerActor) -> None:
        self._actor = actor
        self.deputy = deputy
        #: The fits that this handle has asked for.
        self.fit_ids: list[str] = []
        #: Whether the latest fit was interrupted, and has then stopped and saved.
        self.has_wound_down = False
        self._is_abandoned = self._has_nothing_to_save = False
        self.latest_fit: Ticket | None = None
        self._latest_write: Ticket | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest_fit": None, "_latest_write": None}

    def stop(self) -> None:
        ids, self.fit_ids = self.fit_ids, []
        with contextlib.suppress(SupervisionError):  # the trainer has been closed
            self.deputy.stop_fits.call_one(ids).get()

    def awaited_at_exit(self, write: _F) -> _F:
        """Returns the future of a call that writes the weights, which the exit then lets finish."""
        self._latest_write = write._ticket
        return write

    def abandon(self) -> None:
        """Lets the script end without waiting for the trainer."""
        self._is_abandoned = True

    def end_with_script(self, has_checkpoints: bool) -> None:
        """Has the exit close the trainer, and then kill those of its own procs that are left."""
        self._has_nothing_to_save = not has_checkpoints
        atexit.register(self._close_at_exit, has_checkpoints)
        process.current().background_work[self] = self._abort_at_exit

    def hurry(self) -> None:
        """Kills the trainer's own procs if they stay busy and have nothing to save."""
        if self._has_nothing_to_save and not _is_pending(self._latest_write):
            with contextlib.suppress(SupervisionError):
                try:
                    self._actor.stats.call_one().get(timeout=_EXIT_TIMEOUT_S)
                except TimeoutError:
                    self._abort_at_exit()

    def note_closed(self) -> None:
        """Leaves the exit nothing to kill."""
        if own_process := process.own():
            own_process.background_work.pop(self, None)

    def _abort_at_exit(self) -> None:
        with contextlib.suppress(SupervisionError, TimeoutError):
            self.deputy.abort.call_one().get(timeout=_EXIT_TIMEOUT_S)

    def _close_at_exit(self, has_checkpoints: bool) -> None:
        """Stops a fit that nobody waits for, and lets the trainer save."""
        if self._is_abandoned:
            return
        with contextlib.suppress(SupervisionError, TimeoutError):
            if _is_pending(self.latest_fit):
                say("the script has ended, so its fit is stopped", "monarch.parallel")
            self.stop()
            is_writing = has_checkpoints or _is_pending(self._latest_write)
            timeout = _EXIT_TIMEOUT_WHILE_WRITING_S if is_writing else _EXIT_TIMEOUT_S
            self._actor.close.call_one().get(timeout=timeout)


def _is_pending(call: Ticket | None) -> bool:
    return call is not None and not call.ready()


class FitFuture(Future[list[StepRecord]]):
    """A `FitFuture` stops its fit and waits for the checkpoint if the wait for it is interrupted.

    The interruption then goes on, so that the script does not take the fit for finished.
    """

    __slots__ = ("_control",)

    def __init__(self, plain: Future[list[StepRecord]], fit_id: str, control: FitControl) -> None:
        self._ticket = plain._ticket
        self._read = plain._read
        self._what = plain._what
        self._control = control
        control.fit_ids.append(fit_id)
        control.latest_fit = plain._ticket
        control.has_wound_down = False

    def _block(self, timeout: float | None) -> Outcome:
        try:
            return super()._block(timeout)
        except (KeyboardInterrupt, SystemExit) as interruption:
            if isinstance(interruption, KeyboardInterrupt):
                say("stopping after this step. Ctrl-C again leaves at once", "monarch.parallel")
            try:
                self._control.stop()
                super()._block(None)
                self._control.has_wound_down = True
            except KeyboardInterrupt:
                self._control.abandon()
            raise
