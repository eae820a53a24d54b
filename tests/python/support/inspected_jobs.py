"""`InspectedJob` runs the inspection commands, such as `monarch status`, against a test's job."""

import json
import subprocess
import sys

from hosts import PATIENCE_S

#: This comes before each job's own source. `stay()` keeps the job alive until its input ends.
PRELUDE = """
import asyncio, ctypes, os, signal, sys, time
from monarch.actor import *

hosts = attach_to_workers(workers=WORKERS) if WORKERS else this_host()

def stay():
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


class InspectedJob:
    def __init__(self, job, wait_until):
        self.job = job
        self.pid = job.process.pid
        self._wait_until = wait_until

    def command(self, name, *arguments):
        return [sys.executable, "-m", "monarch", name, f"--job={self.pid}", *map(str, arguments)]

    def run(self, name, *arguments, status=0):
        command = self.command(name, *arguments)
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    def status(self):
        return json.loads(self.run("status", "--json"))

    def problem(self, kind):
        """Waits until `monarch status` reports a problem of that kind, and returns the first."""
        return self._wait_until(
            lambda: next((p for p in self.status()["problems"] if p["kind"] == kind), None)
        )

    def wait_for_output(self, text):
        self._wait_until(
            lambda: text in self.job.stdout + self.job.stderr or self.job.process.poll() is not None
        )
        assert text in self.job.stdout + self.job.stderr, self.job.stderr
