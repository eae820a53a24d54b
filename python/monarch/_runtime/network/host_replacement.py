"""This module finds a new worker for each lost host whose place the runtime has kept vacant."""

import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable

from monarch._base.say import say
from monarch._native import Cause, Failure, Runtime
from monarch._runtime.process import Process
from monarch._settings import store

#: It takes a host's index in its mesh, and returns the address of a worker that listens.
Replace = Callable[[int], str]

# A host that is lost more often than this within that time is given up.
_LOSSES_MAX = 5
_LOSSES_WITHIN_S = 600


class HostReplacer:
    """A replacer asks the `replace` function of `attach_to_workers` for workers, within limits."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sources: list[tuple[range, Replace]] = []
        self._loss_times: defaultdict[int, list[float]] = defaultdict(list)
        #: It turns False when the controller itself is pre-empted.
        self.is_enabled = True

    def add_source(self, hosts: range, replace: Replace) -> None:
        self._sources.append((hosts, replace))

    def replace_in_background(self, host: int) -> None:
        threading.Thread(
            target=self._replace, args=(host,), name="monarch-vacancy", daemon=True
        ).start()

    def _replace(self, host: int) -> None:
        from monarch._runtime.network.addresses import to_dial

        hosts, replace = next(source for source in self._sources if host in source[0])
        index = hosts.index(host)

        def give_up(cause: str) -> None:
            if self._runtime.is_vacant(host):
                report = f"host {index} was lost, and could not be replaced: {cause}"
                if self.is_enabled:
                    say(report)
                failure = Failure(Cause.DIED, report, "was on a host that was lost")
                self._runtime.give_up_host(host, failure)

        if self._count_loss(host) > _LOSSES_MAX:
            give_up(f"it has had {_LOSSES_MAX} new workers in {_LOSSES_WITHIN_S} s")
            return
        if not self.is_enabled:
            give_up("the controller is being pre-empted")
            return
        timeout_s = store.effective()["host_replacement_timeout"]
        too_late = f"no worker came in {timeout_s:g} s (see host_replacement_timeout)"
        timer = threading.Timer(min(timeout_s, threading.TIMEOUT_MAX), give_up, [too_late])
        timer.start()  # it is a daemon, as this thread is
        try:
            address = to_dial(replace(index))
        except BaseException as error:
            give_up(str(error) or repr(error))
            return
        finally:
            timer.cancel()
        if self._runtime.is_vacant(host):
            say(f"the worker at {address} takes the place of host {index}")
            self._runtime.refill_host(host, os.fsencode(address))

    def _count_loss(self, host: int) -> int:
        """Notes a loss, and returns how many the host has had lately."""
        now = time.monotonic()
        recent = [when for when in self._loss_times[host] if now - when < _LOSSES_WITHIN_S]
        self._loss_times[host] = [*recent, now]
        return len(recent) + 1


_replacers: weakref.WeakKeyDictionary[Process, HostReplacer] = weakref.WeakKeyDictionary()


def replacer_of(process: Process) -> HostReplacer:
    return _replacers.setdefault(process, HostReplacer(process.runtime))
