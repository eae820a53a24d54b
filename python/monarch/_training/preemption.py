"""A run or a trainer with a `checkpoint_dir` saves when a scheduler gives notice."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from monarch._runtime import preemption
from monarch.actor import Channel, Future, Port, SupervisionError, delay_preemption


def save_on_each_notice(
    begin_save: Callable[[Port[None]], object],
    changed: threading.Condition,
    has_ended: Callable[[], bool],
) -> None:
    """Starts a thread that holds off each pre-emption until `begin_save`'s port has been sent to.

    The thread ends once `has_ended`, after which `changed` must be notified.
    """

    def wake(_: object) -> None:
        with changed:
            changed.notify_all()

    def wait_unless_ended(future: Future[Any]) -> bool:
        future.add_done_callback(wake)
        with changed:
            changed.wait_for(lambda: future.done() or has_ended())
        return not has_ended()

    def watch() -> None:
        while not (has_ended() or preemption.notice):
            with contextlib.suppress(SupervisionError), delay_preemption() as notice:
                if wait_unless_ended(notice):
                    port, receiver = Channel[None].open()
                    begin_save(port)
                    wait_unless_ended(receiver.recv())

    threading.Thread(target=watch, name="monarch-preemption", daemon=True).start()
