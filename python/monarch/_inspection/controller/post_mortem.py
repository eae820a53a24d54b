"""This module saves the last events of a job that has failed, before its procs are stopped."""

import glob
import os
import time

from monarch._base.say import say
from monarch._inspection.client import diagnosis, snapshot
from monarch._inspection.client.history import HistoryReader
from monarch._inspection.client.job_client import JobClient
from monarch._inspection.views import status, trace
from monarch._native import Runtime

# Past each of these bounds, the oldest are left out.
EVENTS_MAX = 20_000
EVENTS_PER_PROC_MAX = 1024
LINES_MAX = 2000
FILES_MAX = 10
_EVENTS_PER_PROC_MIN = 8


def save(runtime: Runtime, folder: str) -> None:
    try:
        job = JobClient.own(runtime)
        job_snapshot = snapshot.take(job)
        reader = HistoryReader(job, job_snapshot.time)
        per_proc = max(
            min(EVENTS_MAX // len(job_snapshot.procs), EVENTS_PER_PROC_MAX), _EVENTS_PER_PROC_MIN
        )
        events = [
            *reader.decoded(reader.events(per_proc)),
            *trace.unfinished(job_snapshot, job_snapshot.time),
        ]
        output = [line._asdict() for line in reader.lines(per_proc)[1][-LINES_MAX:]]
        status_json = status.as_json(job_snapshot, diagnosis.diagnose(job_snapshot))
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, f"failure-{time.strftime('%Y%m%d-%H%M%S')}-{job.pid}.json")
        trace.write(
            path, events, job_snapshot, job_snapshot.time, status=status_json, output=output
        )
        saved = sorted(glob.glob(os.path.join(glob.escape(folder), "failure-*-*-*.json")))
        for old in saved[:-FILES_MAX]:
            os.unlink(old)
        say(f"the job's last events are in {path}")
    except (OSError, RuntimeError, ValueError) as error:
        say(f"the job's last events were not saved: {error}")
