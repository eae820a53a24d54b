"""`python FILE COUNT` prints how long a controller's first spawn takes to answer."""

import sys
import time

from monarch.actor import Actor, endpoint, this_host


class Worker(Actor):
    @endpoint
    def echo(self, value: int) -> int:
        return value


count = int(sys.argv[1])
start = time.perf_counter()
workers = this_host().spawn_procs({"procs": count}).spawn("workers", Worker)
replies = list(workers.echo.call(7).get().values())
elapsed = time.perf_counter() - start
assert replies == [7] * count
print(elapsed)
