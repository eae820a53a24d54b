"""A job at one moment."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from monarch._inspection.client import formatting
from monarch._inspection.client.probe import Host, Job, Survey
from monarch._native import CONTROLLER_MESH, Finding, Inspect, Topic

Facts = dict[str, Any]
_STATUS = json.dumps({"ask": "status"})
_FAILURES_MAX = 64


@dataclass(eq=False)
class Proc:
    mesh: str
    mesh_id: int
    rank: int
    host: int
    pid: int
    #: "starting", "running", "busy" (its GIL is held), "paused" (in the debugger), "suspended"
    #: (by a signal), "silent", "stopped" or "dead".
    state: str
    restarts: int
    age: float
    memory_bytes: int = 0
    cpu_seconds: float = 0.0
    end: str = ""
    last_seen_running: list[str] = field(default_factory=list)
    actors: list[Facts] = field(default_factory=list)
    waits: list[Facts] = field(default_factory=list)
    groups: list[Facts] = field(default_factory=list)
    program: Facts = field(default_factory=dict)

    @property
    def is_controller(self) -> bool:
        return self.mesh_id == CONTROLLER_MESH

    @property
    def has_ended(self) -> bool:
        return self.state in ("stopped", "dead")

    def handlers(self) -> Iterator[tuple[Facts, Facts]]:
        return ((actor, each) for actor in self.actors for each in actor["running"])


@dataclass
class JobSnapshot:
    pid: int
    command: str
    directory: str
    time: float
    hosts: dict[int, Host]
    meshes: dict[int, Facts]
    procs: list[Proc]
    failures: list[Facts]

    def where(self, proc: Proc) -> str:
        return f"{self.hosts[proc.host].name}, pid {proc.pid}"

    def actor_names(self) -> dict[int, str]:
        return {actor["id"]: actor["name"] for proc in self.procs for actor in proc.actors}


def take(job: Job) -> JobSnapshot:
    survey = job.survey(Inspect(Topic.PROCS, question=_STATUS))
    procs, failures = [], []
    for finding in survey.findings:
        inside = json.loads(finding.inside or "{}")
        procs.append(proc := _proc(survey, finding, inside))
        for each in inside.get("failures", ()):
            failures.append(_failure(survey.hosts[proc.host], each, proc.mesh, proc.rank))
    for host in survey.hosts.values():
        for each in host.facts.get("failures", ()):
            mesh = survey.meshes.get(each["mesh"], each)["name"]
            failures.append(_failure(host, each | {"name": mesh}, mesh, each["rank"]))
    failures = sorted(failures, key=lambda each: each["time"])[-_FAILURES_MAX:]
    living = {proc.mesh_id for proc in procs if not proc.has_ended}
    procs = [proc for proc in procs if proc.mesh_id in living]
    return JobSnapshot(
        job.pid,
        job.command,
        job.directory,
        time.time(),
        survey.hosts,
        survey.meshes,
        procs,
        failures,
    )


def _failure(host: Host, facts: Facts, mesh: str, rank: int) -> Facts:
    kept = {name: facts[name] for name in ("name", "summary", "report")}
    return kept | {
        "time": host.time_of(facts["at"]),
        "mesh": mesh,
        "rank": rank,
        "host": host.index,
    }


def _proc(survey: Survey, finding: Finding, inside: Facts) -> Proc:
    proc = Proc(
        survey.name_of(finding),
        finding.mesh,
        finding.rank,
        finding.host,
        **json.loads(finding.outside),
    )
    if not inside:
        proc.state = "silent" if proc.state == "running" else proc.state
        return proc
    proc.actors, proc.waits = inside["actors"], inside["waits"]
    proc.groups = [each for each in inside["groups"] if each["in_use"]]
    proc.program = json.loads(finding.data or "{}")
    if inside["silent"]:
        proc.state = "busy"
    elif proc.program.get("paused"):
        proc.state = "paused"
    sleepers = proc.program.pop("sleepers", ())
    asleep = {each["name"] for each in inside["threads"] if each["id"] in sleepers}
    for actor in proc.actors:
        actor["asleep"] = actor["name"] in asleep
        actor["next"] = [*map(formatting.method, actor["next"])]
        for each in *actor["running"], *actor["endpoints"]:
            each["method"] = formatting.method(each["method"])
    for each in proc.waits:
        each["method"] = formatting.method(each["method"])
    return proc
