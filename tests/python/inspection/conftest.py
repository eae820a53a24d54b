"""The inspection tests share this fixture, which starts a job for them to inspect."""

import subprocess
import textwrap

import pytest
from inspected_jobs import PRELUDE, InspectedJob


@pytest.fixture
def start_inspected(start_job, wait_until, request):
    """Starts source as an `InspectedJob`, and waits until it has printed `ready`.

    The source has `hosts`, which are two workers, or with `local`, this machine. Other keywords
    are its environment variables.
    """
    started = []

    def start(source, ready="ready", local=False, **variables):
        workers = [] if local else request.getfixturevalue("two_workers")
        addresses = [worker.address for worker in workers]
        settings = f"import os\nos.environ.update({variables})\nWORKERS = {addresses}\n"
        job = start_job(settings + PRELUDE + textwrap.dedent(source), stdin=subprocess.PIPE)
        started.append(InspectedJob(job, wait_until))
        started[-1].wait_for_output(ready)
        return started[-1]

    yield start
    for target in started:
        target.job.process.kill()
        target.job.process.stdin.close()
