"""In the controller: announces breakpoints, and lets in a debugger that has the job's key."""

import contextlib
import json
import linecache
import os
import select
import threading
import time
from typing import Any

from monarch._base.say import say
from monarch._inspection.client.probe import Job, JobEnded
from monarch._native import Inspect, Intercom, News, Topic
from monarch._runtime.network import addresses, links
from monarch._runtime.process import Process
from monarch._settings import store

HOST_VARIABLE, PORT_VARIABLE = "MONARCH_DEBUG_SERVER_HOST", "MONARCH_DEBUG_SERVER_PORT"
DEFAULT_HOST, DEFAULT_PORT = "localhost", 27000
_QUIET_S = 5  # further ranks that pause within so long of each other are not announced
_heard: dict[str, float] = {}
_doors: dict[Process, str] = {}


def address(host: str, port: object) -> str:
    return f"tcp://{f'[{host}]' if ':' in host and host[0] != '[' else host}:{port}"


def relay(job: Job, order: dict[str, Any], place: list[int] | None) -> list[dict[str, Any]]:
    """Gives the order to one proc, which is named by its host, mesh and rank, or else to all."""
    question = json.dumps(order | {"ask": "debug"})
    if place:
        host, mesh, rank = place
        survey = job.survey(Inspect(Topic.PROCS, mesh, [(rank, rank + 1)], question), host)
    else:
        survey = job.survey(Inspect(Topic.PROCS, question=question))
    answers = []
    for each in survey.findings:
        is_silent = each.inside and not each.data
        answer = {"busy": True} if is_silent else json.loads(each.data or "{}")
        if any(answer.values()):
            answers.append(answer | {"place": [each.host, each.mesh, each.rank]})
    return answers


def hear(process: Process, news: str, wanted_file: str) -> list[str]:
    if process not in _doors:
        _doors[process] = _open_door(process) if process.key else ""
    if news in _heard or time.monotonic() - max(_heard.values(), default=-_QUIET_S) > _QUIET_S:
        _heard.clear()
        advice = f"Run `monarch debug --job {process.pid}`{_doors[process]}"
        say(f"{news}. {advice}")
    _heard[news] = time.monotonic()
    return linecache.getlines(wanted_file)


def _open_door(process: Process) -> str:
    assert process.key
    host = os.environ.get(HOST_VARIABLE) or DEFAULT_HOST
    try:
        listener, _ = addresses.listen(address(host, os.environ.get(PORT_VARIABLE) or DEFAULT_PORT))
    except (OSError, ValueError) as error:
        return f" on this machine. Others cannot: {error}"
    with listener:
        intercom = Intercom(links.native_key(process.key), store.effective()["liveness_timeout"])
        intercom.open_door(listener.fileno())
        port = listener.getsockname()[1]
    process.before_closing.append(intercom.close_door)
    threading.Thread(None, _serve, "monarch-debug", (process, intercom), daemon=True).start()
    return f", or with the job's key, `monarch debug --host {host} --port {port}`"


def _serve(process: Process, intercom: Intercom) -> None:
    with contextlib.suppress(JobEnded):
        job = Job.own(process.runtime)
        while not process.runtime.closed().ready():
            select.select([intercom], [], [], 1)
            for kind, line, text in intercom.take_news():
                if kind is News.MESSAGE:
                    intercom.send(line, json.dumps(relay(job, *json.loads(text))))
