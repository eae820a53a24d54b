"""The shortest Monarch program. Prints the time of its first reply."""

import time

from monarch.actor import Actor, endpoint, this_host


class Worker(Actor):
    @endpoint
    def echo(self, value: int) -> int:
        return value


worker = this_host().spawn_procs({"procs": 1}).spawn("worker", Worker)
assert worker.echo.call_one(7).get() == 7
print(time.monotonic())
