"""Finds a new worker for each lost host that the runtime has kept a place for."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from monarch._base.say import say
from monarch._native import Cause, Failure, Runtime
from monarch._settings import store

#: Takes a host's index in its mesh, and returns the address of a worker that listens.
Replace = Callable[[int], str]

# A host that is lost more often than this within that time is given up.
_LOSSES_MAX, _LOSSES_WITHIN_S = 5, 600


class Vacancies:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sources: list[tuple[range, Replace]] = []
        self._losses: defaultdict[int, list[float]] = defaultdict(list)
        self.are_filled = True  # until the controller itself is pre-empted

    def add_source(self, hosts: range, replace: Replace) -> None:
        self._sources.append((hosts, replace))

    def fill(self, host: int) -> None:
        """Returns at once."""
        threading.Thread(
            target=self._fill, args=(host,), name="monarch-vacancy", daemon=True
        ).start()

    def _fill(self, host: int) -> None:
        from monarch._runtime.network.addresses import to_dial

        hosts, replace = next(source for source in self._sources if host in source[0])
        index, now = hosts.index(host), time.monotonic()
        timeout_s = store.effective()["host_replacement_timeout"]

        def give_up(cause: str) -> None:
            if self._runtime.is_vacant(host):
                report = f"host {index} was lost, and could not be replaced: {cause}"
                if self.are_filled:
                    say(report)
                failure = Failure(Cause.DIED, report, "was on a host that was lost")
                self._runtime.give_up_host(host, failure)

        self._losses[host] = [t for t in self._losses[host] if now - t < _LOSSES_WITHIN_S] + [now]
        if len(self._losses[host]) > _LOSSES_MAX:
            return give_up(f"it has had {_LOSSES_MAX} new workers in {_LOSSES_WITHIN_S} s")
        if not self.are_filled:
            return give_up("the controller is being pre-empted")
        late = f"no worker came in {timeout_s:g} s (see host_replacement_timeout)"
        timer = threading.Timer(min(timeout_s, threading.TIMEOUT_MAX), give_up, [late])
        timer.start()  # a daemon, as this thread is
        try:
            address = to_dial(replace(index))
        except BaseException as error:
            return give_up(str(error) or repr(error))
        finally:
            timer.cancel()
        if self._runtime.is_vacant(host):
            say(f"the worker at {address} takes the place of host {index}")
            self._runtime.refill_host(host, os.fsencode(address))
        return None
