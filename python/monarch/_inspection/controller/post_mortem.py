"""Saves the history of a job that has failed, before its procs are stopped."""

import glob
import os
import time

from monarch._base.say import say
from monarch._inspection.client import diagnosis, snapshot
from monarch._inspection.client.history import Reader
from monarch._inspection.client.probe import Job
from monarch._inspection.views import status as _status
from monarch._inspection.views import trace
from monarch._native import Runtime

#: Of the whole job, and of each proc, the newest are saved. Of the files, the newest are kept.
EVENTS_MAX, EVENTS_EACH_MAX, LINES_MAX, FILES_MAX = 20_000, 1024, 2000, 10


def save(runtime: Runtime, folder: str) -> None:
    try:
        job = Job.own(runtime)
        picture = snapshot.take(job)
        reader = Reader(job, picture.time)
        share = max(min(EVENTS_MAX // len(picture.procs), EVENTS_EACH_MAX), 8)
        events = [*reader.decoded(reader.events(share)), *trace.unfinished(picture, picture.time)]
        output = [line._asdict() for line in reader.lines(share)[1][-LINES_MAX:]]
        status = _status.as_json(picture, diagnosis.diagnose(picture))
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, f"failure-{time.strftime('%Y%m%d-%H%M%S')}-{job.pid}.json")
        trace.write(path, events, picture, picture.time, status=status, output=output)
        for old in sorted(glob.glob(os.path.join(glob.escape(folder), "failure-*-*-*.json")))[
            :-FILES_MAX
        ]:
            os.unlink(old)
        say(f"the job's last events are in {path}")
    except (OSError, RuntimeError, ValueError) as error:
        say(f"the job's last events were not saved: {error}")
