"""This module has the controller's side of `fit`.

The ranks make their steps by themselves, and send a report on each. They come back to the
controller only for an evaluation, the callbacks or a checkpoint, or when they are asked to pause.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monarch._base.local_value import LocalValue
from monarch._base.say import say
from monarch.actor import Channel, Port
from monarch.parallel._controller.driver import CALL_ERRORS, Driver
from monarch.parallel._controller.progress import (
    ProgressBar,
    ProgressReporter,
    StepRecord,
    TensorBoardLog,
)
from monarch.parallel._rank import commands
from monarch.parallel._rank.results import StepReport

Callback = Callable[[StepRecord], object]

#: A report takes another way than the answer to its command, and may come so much later.
_REPORT_LAG_S = 10


@dataclass
class FitOptions:
    """`FitOptions` are the arguments of one call of `fit`."""

    id: str
    steps: int
    #: A `Batch`, a `DataLoader` or None.
    evaluate: Any
    evaluate_every: int | None
    #: They are copied only if the caller is in another process.
    callbacks: LocalValue[Sequence[Callback]] | Sequence[Callback]
    callback_every: int
    progress: bool
    tensorboard: Path | None


class Fit:
    """A `Fit` runs on the thread of the trainer's actor, and has another that takes the reports.

    The callbacks run inside `lend_driver`, in which their own calls of the trainer can be served.
    """

    def __init__(
        self,
        driver: Driver,
        options: FitOptions,
        lend_driver: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._driver = driver
        self._options = options
        self._lend_driver = lend_driver
        given = options.callbacks
        self._callbacks = given.take() if isinstance(given, LocalValue) else given
        self._port, self._messages = Channel[Any].open()
        self._reporters: list[ProgressReporter] = []
        #: It guards all that follows, and the reporters.
        self._changed = threading.Condition()
        self._records: dict[int, StepRecord] = {}
        self._is_stopped = self._must_pause = False
        self._pause_ports: list[Port[None]] = []
        self._reporter_error: Exception | None = None

    def run(self) -> list[StepRecord]:
        """Trains, and saves the last step even after an error."""
        driver, options = self._driver, self._options
        driver.has_just_resumed = False
        if driver.steps >= options.steps:
            if options.progress:
                say(f"the trainer has made {driver.steps} steps already", "monarch.parallel")
            return []
        with contextlib.ExitStack() as stack:
            if options.tensorboard:
                log = TensorBoardLog(options.tensorboard, driver.steps)
                self._reporters.append(stack.enter_context(contextlib.closing(log)))
            if options.progress:
                bar = ProgressBar(driver.steps, options.steps)
                self._reporters.append(stack.enter_context(contextlib.closing(bar)))
            listener = threading.Thread(target=self._listen, name="monarch-fit", daemon=True)
            listener.start()
            stack.callback(listener.join)
            stack.callback(self._port.send, None)
            try:
                while driver.steps < options.steps and not self._is_stopped:
                    self._train_to_next_pause()
            except Exception:
                with contextlib.suppress(*CALL_ERRORS):  # the user needs the first error
                    driver.save_now()
                raise
            driver.save_now()
        if self._reporter_error:
            raise self._reporter_error
        return [self._records[step] for step in sorted(self._records)]

    def stop(self) -> None:
        """Ends the fit after the step under way. Any thread."""
        with self._changed:
            self._is_stopped = True
            self.pause()

    def pause(self) -> None:
        """Has the ranks come back to the controller after the step under way. Any thread."""
        with self._changed:
            self._must_pause = True
            while self._pause_ports:
                self._pause_ports.pop().send(None)

    def _train_to_next_pause(self) -> None:
        driver, options = self._driver, self._options
        evaluate_every = options.evaluate_every or options.steps
        callback_every = options.callback_every if self._callbacks else options.steps
        multiples = [(driver.steps // n + 1) * n for n in (evaluate_every, callback_every)]
        with self._changed:
            self._pause_ports.clear()
            is_save_requested = bool(driver.checkpoints and driver.checkpoints.is_requested)
            self._must_pause = self._is_stopped or is_save_requested
        last = driver.train(min(options.steps, *multiples), self._port)
        step = last.steps
        with self._changed:
            if not self._changed.wait_for(lambda: step in self._records, _REPORT_LAG_S):
                self._take(last)  # the report was lost with its sender
        is_last = step >= options.steps
        if options.evaluate is not None and (is_last or step % evaluate_every == 0):
            self._evaluate(step)
        if self._callbacks and (is_last or step % callback_every == 0):
            with self._lend_driver():
                for callback in self._callbacks:
                    callback(self._records[step])
        driver.between_steps(is_in_fit=True)

    def _evaluate(self, step: int) -> None:
        loss, metrics = self._driver.infer(commands.Evaluate(self._options.evaluate))[0]
        with self._changed:
            record = dataclasses.replace(self._records[step], eval_loss=loss, eval_metrics=metrics)
            self._records[step] = record
            for reporter in self._reporters:
                reporter.show_evaluation(record)

    def _listen(self) -> None:
        while (message := self._messages.recv().get()) is not None:
            with self._changed:
                if isinstance(message, Port):
                    message.return_undeliverable = False
                    self._pause_ports.append(message)
                    if self._must_pause:
                        self.pause()
                elif message.steps not in self._records:  # each replica reports
                    self._take(message)
                    self._changed.notify_all()

    def _take(self, report: StepReport) -> None:
        self._records[report.steps] = record = StepRecord(
            step=report.steps,
            loss=report.loss,
            metrics=report.metrics,
            gradient_norm=report.gradient_norm,
            learning_rates=report.learning_rates,
            samples=report.samples,
            tokens=report.tokens,
            seconds=report.seconds,
        )
        if self._driver.observe(report):
            self.pause()
        try:
            for reporter in self._reporters:
                reporter.show_step(record)
        except Exception as error:
            self._reporter_error = error
            self.stop()
