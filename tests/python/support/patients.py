"""Jobs on two hosts with something wrong in them, and the commands that look at them."""

import json
import subprocess
import sys
import textwrap

from hosts import PATIENCE_S

PRELUDE = """
import asyncio, ctypes, os, signal, sys, time
from monarch.actor import *

hosts = attach_to_workers(workers=WORKERS) if WORKERS else this_host()

def stay():
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


class Patient:
    def __init__(self, job, wait_until):
        self.job, self.pid, self._wait_until = job, job.process.pid, wait_until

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
        """Waits for the first of that kind."""
        return self._wait_until(
            lambda: next((p for p in self.status()["problems"] if p["kind"] == kind), None)
        )

    def says(self, text):
        self._wait_until(
            lambda: text in self.job.stdout + self.job.stderr or self.job.process.poll() is not None
        )
        assert text in self.job.stdout + self.job.stderr, self.job.stderr


def admit(start_job, wait_until, workers, source, **variables):
    addresses = [worker.address for worker in workers]
    settings = f"import os\nos.environ.update({variables})\nWORKERS = {addresses}\n"
    job = start_job(settings + PRELUDE + textwrap.dedent(source), stdin=subprocess.PIPE)
    return Patient(job, wait_until)
