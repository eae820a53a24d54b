"""The shortest Ray program. Prints the time of its first reply."""

import time

import ray


@ray.remote
class Worker:
    def echo(self, value: int) -> int:
        return value


ray.init(address="local", include_dashboard=False, log_to_driver=False)
worker = Worker.remote()
assert ray.get(worker.echo.remote(7)) == 7
print(time.monotonic())
