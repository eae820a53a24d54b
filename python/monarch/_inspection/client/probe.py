"""Finds this user's jobs on this machine, and puts questions to all of a job's hosts."""

import contextlib
import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monarch._native import CONTROLLER_MESH, GATEWAY_MESH, Finding, Inspect, Runtime, Ticket, Topic
from monarch._runtime.command import HOST_PROGRAM

#: A host that has not answered by then is reported as silent. Its agent waits 1 s for its procs.
HOST_TIMEOUT_S = 2.5
_HOST_BITS = 24


class JobEnded(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the job has ended")


@dataclass
class Host:
    index: int
    address: str = ""
    state: str = "silent"  # or "ok", "lost", or "vacant" while it waits for a replacement
    name: str = ""
    report: str = ""  # of its last loss
    facts: dict[str, Any] = field(default_factory=dict, repr=False)  # from its agent

    def time_of(self, clock_s: float) -> float:
        """From its monotonic clock to its wall clock."""
        return float(clock_s - self.facts["clock"] + self.facts["time"])


@dataclass
class Survey:
    """The answers to one question."""

    hosts: dict[int, Host]
    findings: list[Finding]  # about procs, in order
    meshes: dict[int, dict[str, Any]]  # the oldest first, each with a name of its own

    def name_of(self, finding: Finding) -> str:
        return str(self.meshes[finding.mesh]["name"])


class Job:
    def __init__(self, runtime: Runtime, number: int) -> None:
        self._runtime, self._number = runtime, number
        self.pid, self.command, self.directory = 0, "", ""
        self._has_workers = False

    @classmethod
    def own(cls, runtime: Runtime) -> "Job":
        job = cls(runtime, runtime.root().address.host)
        job.greet()
        return job

    def greet(self) -> bool:
        """False for a process that only looks at others."""
        ticket = self._ask(0, 1, Inspect(Topic.HOST, CONTROLLER_MESH))
        ticket.wait(HOST_TIMEOUT_S)
        findings = Runtime.findings(ticket)
        if len(findings) < 2:
            raise JobEnded
        host, controller = (json.loads(each.outside) for each in findings)
        self.pid, self._has_workers = controller["pid"], host["has_workers"]
        with contextlib.suppress(OSError):
            words = os.fsdecode(Path(f"/proc/{self.pid}/cmdline").read_bytes()).split("\0")[:-1]
            self.command = shlex.join([os.path.basename(word) for word in words[:1]] + words[1:])
            self.directory = os.readlink(f"/proc/{self.pid}/cwd")
        return bool(host["is_job"])

    def survey(self, request: Inspect, only_host: int | None = None) -> Survey:
        if not self._has_workers:
            self.greet()
        hosts = {0: Host(0)} | (self._workers() if self._has_workers else {})
        asked = [
            i for i, host in hosts.items() if host.state == "silent" and only_host in (None, i)
        ]
        runs = [(0, 1)] * (0 in asked) + spans([index for index in asked if index])
        tickets = [self._ask(first, end, request) for first, end in runs]
        deadline = time.monotonic() + HOST_TIMEOUT_S
        for ticket in tickets:
            ticket.wait(max(deadline - time.monotonic(), 0))
        findings: list[Finding] = []
        meshes: dict[int, dict[str, Any]] = {}
        for finding in (each for ticket in tickets for each in Runtime.findings(ticket)):
            if finding.mesh != GATEWAY_MESH:
                findings.append(finding)
                continue
            host = hosts[finding.host]
            host.state, host.facts = "ok", json.loads(finding.outside)
            host.name = host.facts["name"]
            for mesh in host.facts["meshes"]:
                meshes.setdefault(mesh["id"], mesh | {"at": host.time_of(mesh["at"])})
        if 0 in asked and hosts[0].state != "ok":
            raise JobEnded
        meshes = _named(meshes)
        places = {mesh: place for place, mesh in enumerate(meshes)}
        return Survey(hosts, sorted(findings, key=lambda f: (places[f.mesh], f.rank)), meshes)

    def follow(self) -> None:
        """While this process lives, the job leaves it time for a last look."""
        question = json.dumps({"ask": "follow", "pid": os.getpid()})
        self.survey(Inspect(Topic.PROCS, CONTROLLER_MESH, question=question), only_host=0)

    def _ask(self, first: int, end: int, request: Inspect) -> Ticket:
        try:
            return self._runtime.inspect(self._number, first, end, request)
        except RuntimeError:
            raise JobEnded from None

    def _workers(self) -> dict[int, Host]:
        ticket = self._runtime.roll(self._number)
        ticket.wait(HOST_TIMEOUT_S)
        hosts: dict[int, Host] = {}
        for roll in (json.loads(each.outside) for each in Runtime.findings(ticket)):
            for group in roll["groups"]:
                for place, address in enumerate(group["addresses"].split("\n")[: group["count"]]):
                    hosts[group["first"] + place] = Host(group["first"] + place, address)
            for loss in roll["losses"]:
                for index in filter(hosts.__contains__, members(loss["hosts"])):
                    # It begins with the host's place in its own mesh.
                    hosts[index].report = re.sub(r"^host \d+", f"host {index}", loss["report"])
            for index in filter(hosts.__contains__, members(roll["vacant"])):
                hosts[index].state = "vacant"
            for first, end in roll["gone"]:
                for index in [each for each in hosts if first <= each < end]:
                    hosts[index].state = "lost"
        return {i: host for i, host in hosts.items() if host.state != "lost" or host.report}


def _named(meshes: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    counts: dict[str, int] = {}
    named = {}
    for mesh in sorted(
        meshes.values(), key=lambda each: (each["id"] != CONTROLLER_MESH, each["at"])
    ):
        if mesh["id"] != GATEWAY_MESH:
            count = counts[mesh["name"]] = counts.get(mesh["name"], 0) + 1
            named[mesh["id"]] = mesh | {"name": mesh["name"] + f"#{count}" * (count > 1)}
    return named


def spans(numbers: list[int]) -> list[tuple[int, int]]:
    """The runs among them, each as its first and the one after its last."""
    runs: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        first = runs.pop()[0] if runs and runs[-1][1] == number else number
        runs.append((first, number + 1))
    return runs


def members(runs: list[Any]) -> Iterator[int]:
    return (number for first, end in runs for number in range(first, end))


def running_jobs() -> list[Job]:
    """Another user's agent would not answer, and is not asked: its socket shows its owner."""
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    numbers = {int(each) for each in re.findall(r" @monarch-(\d{1,20})$", sockets, re.MULTILINE)}
    runtime = Runtime.visit(os.fsencode(HOST_PROGRAM))
    jobs = []
    for number in sorted(each for each in numbers if each < 2**64 and not each % 2**_HOST_BITS):
        with contextlib.suppress(JobEnded):
            if (job := Job(runtime, number)).greet():
                jobs.append(job)
    return sorted(jobs, key=lambda job: job.pid)
