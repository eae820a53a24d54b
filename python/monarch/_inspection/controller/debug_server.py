"""This module announces breakpoints in the controller, and serves `monarch debug` over TLS."""

import contextlib
import json
import linecache
import os
import select
import threading
import time
from typing import Any

from monarch._base.say import say
from monarch._inspection.client.job_client import JobClient, JobEnded
from monarch._inspection.protocol import Question
from monarch._native import ControlChannel, ControlEvent, Inspect, Topic
from monarch._runtime import process
from monarch._runtime.network import addresses
from monarch._runtime.process import Process
from monarch._settings import store

HOST_VARIABLE = "MONARCH_DEBUG_SERVER_HOST"
PORT_VARIABLE = "MONARCH_DEBUG_SERVER_PORT"
DEFAULT_HOST = "localhost"
DEFAULT_PORT = 27000
_QUIET_S = 5  # further ranks that pause within so long of each other are not announced

_recent_pauses: dict[str, float] = {}  # when each was heard of, by its text
_remote_advice: dict[Process, str] = {}  # how to connect from another machine


def address(host: str, port: object) -> str:
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    return f"tcp://{host}:{port}"


def relay(job: JobClient, order: dict[str, Any], place: list[int] | None) -> list[dict[str, Any]]:
    """Gives an order to the proc whose host, mesh and rank are `place`, or else to all procs."""
    question = json.dumps(order | {"ask": Question.DEBUG})
    if place:
        host, mesh, rank = place
        survey = job.survey(Inspect(Topic.PROCS, mesh, [(rank, rank + 1)], question), host)
    else:
        survey = job.survey(Inspect(Topic.PROCS, question=question))
    answers = []
    for result in survey.results:
        is_silent = result.inside and not result.data
        answer = {"busy": True} if is_silent else json.loads(result.data or "{}")
        if any(answer.values()):
            answers.append(answer | {"place": [result.host, result.mesh, result.rank]})
    return answers


def hear_of_breakpoint(text: str, wanted_file: str) -> list[str]:
    """Tells the user that a proc has paused, and returns the lines of a file that it lacks.

    A proc calls this on the controller's root actor.
    """
    controller = process.current()
    if controller not in _remote_advice:
        _remote_advice[controller] = _start_server(controller)
    quiet_s = time.monotonic() - max(_recent_pauses.values(), default=-_QUIET_S)
    if text in _recent_pauses or quiet_s > _QUIET_S:
        _recent_pauses.clear()
        say(f"{text}. Run `monarch debug --job {controller.pid}`{_remote_advice[controller]}")
    _recent_pauses[text] = time.monotonic()
    return linecache.getlines(wanted_file)


def _start_server(controller: Process) -> str:
    """Listens for debuggers if the job has a key. Returns the end of the advice to the user."""
    if controller.workers_key is None:
        return ""
    import ssl  # noqa: F401 - the runtime then shares Python's OpenSSL, as in `network/links.py`

    host = os.environ.get(HOST_VARIABLE) or DEFAULT_HOST
    try:
        listener, _ = addresses.listen(address(host, os.environ.get(PORT_VARIABLE) or DEFAULT_PORT))
    except (OSError, ValueError) as error:
        return f" on this machine. Others cannot: {error}"
    with listener:
        intercom = ControlChannel(controller.workers_key, store.effective()["liveness_timeout"])
        intercom.listen(listener.fileno())
        port = listener.getsockname()[1]
    controller.before_closing.append(intercom.stop_listening)
    arguments = controller, intercom
    threading.Thread(target=_serve, name="monarch-debug", args=arguments, daemon=True).start()
    return f", or with the job's key, `monarch debug --host {host} --port {port}`"


def _serve(controller: Process, intercom: ControlChannel) -> None:
    with contextlib.suppress(JobEnded):
        job = JobClient.own(controller.runtime)
        while not controller.runtime.closed().ready():
            select.select([intercom], [], [], 1)
            for kind, connection, text in intercom.take_events():
                if kind is ControlEvent.MESSAGE:
                    intercom.send(connection, json.dumps(relay(job, *json.loads(text))))
