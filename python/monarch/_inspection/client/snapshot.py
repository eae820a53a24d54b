"""`JobSnapshot` is the state of a job's hosts, procs and actors at one moment."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from monarch._inspection.client.formatting import method_name
from monarch._inspection.client.job_client import HostStatus, JobClient, JsonObject, Survey
from monarch._inspection.client.kinds import ProcState
from monarch._inspection.protocol import Question
from monarch._native import CONTROLLER_MESH, Inspect, InspectionResult, Topic

_STATUS_QUESTION = json.dumps({"ask": Question.STATUS})
_FAILURES_MAX = 64


@dataclass(eq=False)
class ProcStatus:
    """This is one proc in a snapshot. Its fields are those of `monarch status --json`."""

    mesh: str
    mesh_id: int
    rank: int
    host: int
    # Its agent knows these.
    pid: int
    state: ProcState
    restarts: int
    age: float
    memory_bytes: int = 0
    cpu_seconds: float = 0.0
    end: str = ""  # how it has ended
    last_seen_running: list[str] = field(default_factory=list)
    # Its I/O thread knows these.
    actors: list[JsonObject] = field(default_factory=list)
    waits: list[JsonObject] = field(default_factory=list)  # its unanswered calls
    groups: list[JsonObject] = field(default_factory=list)  # its process groups
    # Its Python knows this: metrics, training runs and torch's own groups.
    program: JsonObject = field(default_factory=dict)

    @property
    def is_controller(self) -> bool:
        return self.mesh_id == CONTROLLER_MESH

    @property
    def has_ended(self) -> bool:
        return self.state in (ProcState.STOPPED, ProcState.DEAD)

    def handlers(self) -> Iterator[tuple[JsonObject, JsonObject]]:
        """Gives each running handler, after its actor."""
        return ((actor, handler) for actor in self.actors for handler in actor["running"])


@dataclass
class JobSnapshot:
    """A snapshot has the procs of every mesh that is still alive, and the recent failures."""

    pid: int
    command: str
    directory: str
    time: float
    hosts: dict[int, HostStatus]
    meshes: dict[int, JsonObject]
    procs: list[ProcStatus]
    failures: list[JsonObject]

    def location_of(self, proc: ProcStatus) -> str:
        return f"{self.hosts[proc.host].name}, pid {proc.pid}"

    def actor_names(self) -> dict[int, str]:
        return {actor["id"]: actor["name"] for proc in self.procs for actor in proc.actors}


def take(job: JobClient) -> JobSnapshot:
    survey = job.survey(Inspect(Topic.PROCS, question=_STATUS_QUESTION))
    procs, failures = [], []
    for result in survey.results:
        runtime_answer = json.loads(result.inside or "{}")
        proc = _proc_status(survey, result, runtime_answer)
        procs.append(proc)
        for failure in runtime_answer.get("failures", ()):  # of actors
            failures.append(_failure(survey.hosts[proc.host], failure, proc.mesh, proc.rank))
    for host in survey.hosts.values():
        for failure in host.agent_answer.get("failures", ()):  # of procs
            mesh = survey.meshes.get(failure["mesh"], failure)["name"]
            failures.append(_failure(host, failure | {"name": mesh}, mesh, failure["rank"]))
    failures.sort(key=lambda failure: failure["time"])
    living_meshes = {proc.mesh_id for proc in procs if not proc.has_ended}
    return JobSnapshot(
        job.pid,
        job.command,
        job.directory,
        time.time(),
        survey.hosts,
        survey.meshes,
        [proc for proc in procs if proc.mesh_id in living_meshes],
        failures[-_FAILURES_MAX:],
    )


def _failure(host: HostStatus, failure: JsonObject, mesh: str, rank: int) -> JsonObject:
    return {
        "name": failure["name"],
        "summary": failure["summary"],
        "report": failure["report"],
        "time": host.wall_time(failure["at"]),
        "mesh": mesh,
        "rank": rank,
        "host": host.index,
    }


def _proc_status(
    survey: Survey, result: InspectionResult, runtime_answer: JsonObject
) -> ProcStatus:
    """Joins the answers of a proc's agent, its I/O thread and its Python."""
    agent_answer = json.loads(result.outside)
    agent_answer["state"] = ProcState(agent_answer["state"])
    mesh = survey.mesh_name(result)
    proc = ProcStatus(mesh, result.mesh, result.rank, result.host, **agent_answer)
    if not runtime_answer:
        if proc.state is ProcState.RUNNING:
            proc.state = ProcState.SILENT
        return proc
    proc.actors = runtime_answer["actors"]
    proc.waits = runtime_answer["waits"]
    proc.groups = [group for group in runtime_answer["groups"] if group["in_use"]]
    proc.program = json.loads(result.data or "{}")
    if runtime_answer["silent"]:
        proc.state = ProcState.BUSY
    elif proc.program.get("paused"):
        proc.state = ProcState.PAUSED
    sleeping_threads = proc.program.pop("sleepers", ())
    asleep = {each["name"] for each in runtime_answer["threads"] if each["id"] in sleeping_threads}
    for actor in proc.actors:
        actor["asleep"] = actor["name"] in asleep
        actor["next"] = [method_name(method) for method in actor["next"]]
        for entry in *actor["running"], *actor["endpoints"]:
            entry["method"] = method_name(entry["method"])
    for wait in proc.waits:
        wait["method"] = method_name(wait["method"])
    return proc
