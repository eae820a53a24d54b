"""This module finds this user's jobs on this machine, and puts questions to a job's hosts."""

import contextlib
import json
import os
import re
import shlex
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monarch._inspection.client.kinds import HostReachability
from monarch._inspection.client.ranges import from_ranges, to_ranges
from monarch._inspection.protocol import Question
from monarch._native import (
    CONTROLLER_MESH,
    GATEWAY_MESH,
    Inspect,
    InspectionResult,
    Runtime,
    Ticket,
    Topic,
)
from monarch._runtime.command import HOST_PROGRAM

JsonObject = dict[str, Any]

#: A host that has not answered by then is reported as silent. Its agent waits 1 s for its procs.
HOST_TIMEOUT_S = 2.5
# The low bits of an agent's number are its host's index, which is 0 for the controller's host.
_HOST_BITS = 24


class JobEnded(RuntimeError):
    """The job's controller has gone, or does not let this user in."""

    def __init__(self) -> None:
        super().__init__("the job has ended")


@dataclass
class HostStatus:
    """This is what a survey has found out about one host."""

    index: int
    address: str = ""
    state: HostReachability = HostReachability.SILENT
    name: str = ""
    report: str = ""  # on its last loss
    agent_answer: JsonObject = field(default_factory=dict, repr=False)

    def wall_time(self, monotonic_s: float) -> float:
        """Converts a reading of the host's monotonic clock to its wall clock."""
        return float(monotonic_s - self.agent_answer["clock"] + self.agent_answer["time"])


@dataclass
class Survey:
    """A survey holds the answers of a job's hosts and procs to one question."""

    hosts: dict[int, HostStatus]
    results: list[InspectionResult]  # one for each proc, by mesh and rank
    meshes: dict[int, JsonObject]  # by id, the oldest first, each with a unique name

    def mesh_name(self, result: InspectionResult) -> str:
        return str(self.meshes[result.mesh]["name"])


class JobClient:
    """A job client sends questions to one running job, through the agent of its controller."""

    def __init__(self, runtime: Runtime, agent_number: int) -> None:
        self._runtime = runtime
        self._agent_number = agent_number
        self._has_workers = False
        # These describe the controller, once `identify` has been called.
        self.pid = 0
        self.command = ""
        self.directory = ""

    @classmethod
    def own(cls, runtime: Runtime) -> "JobClient":
        """Returns a client of the job whose controller this process is."""
        job = cls(runtime, runtime.root().address.host)
        job.identify()
        return job

    def identify(self) -> bool:
        """Learns who the controller is. Returns False if that only inspects other jobs."""
        ticket = self._ask(0, 1, Inspect(Topic.HOST, CONTROLLER_MESH))
        ticket.wait(HOST_TIMEOUT_S)
        results = Runtime.inspection_results(ticket)
        if len(results) < 2:
            raise JobEnded
        host, controller = (json.loads(each.outside) for each in results)
        self.pid = controller["pid"]
        self._has_workers = host["has_workers"]
        with contextlib.suppress(OSError):
            words = os.fsdecode(Path(f"/proc/{self.pid}/cmdline").read_bytes()).split("\0")[:-1]
            if words:
                words[0] = os.path.basename(words[0])
            self.command = shlex.join(words)
            self.directory = os.readlink(f"/proc/{self.pid}/cwd")
        return bool(host["is_job"])

    def survey(self, request: Inspect, only_host: int | None = None) -> Survey:
        """Asks every host that is not lost, and waits up to `HOST_TIMEOUT_S` for the answers."""
        if not self._has_workers:
            self.identify()  # it may have attached some since
        hosts = {0: HostStatus(0)}
        if self._has_workers:
            hosts |= self._workers()
        asked = [
            index
            for index, host in hosts.items()
            if host.state is HostReachability.SILENT and only_host in (None, index)
        ]
        # The controller's agent is asked directly, and the workers' through the gateways.
        ranges = to_ranges(index for index in asked if index != 0)
        if 0 in asked:
            ranges.insert(0, (0, 1))
        tickets = [self._ask(first, end, request) for first, end in ranges]
        deadline = time.monotonic() + HOST_TIMEOUT_S
        for ticket in tickets:
            ticket.wait(max(deadline - time.monotonic(), 0))
        results: list[InspectionResult] = []
        meshes: dict[int, JsonObject] = {}
        for result in (each for ticket in tickets for each in Runtime.inspection_results(ticket)):
            if result.mesh != GATEWAY_MESH:
                results.append(result)
                continue
            host = hosts[result.host]  # this finding is about the host itself
            host.state = HostReachability.OK
            host.agent_answer = json.loads(result.outside)
            host.name = host.agent_answer["name"]
            for mesh in host.agent_answer["meshes"]:
                meshes.setdefault(mesh["id"], mesh | {"at": host.wall_time(mesh["at"])})
        if 0 in asked and hosts[0].state is not HostReachability.OK:
            raise JobEnded
        meshes = _with_unique_names(meshes)
        positions = {mesh_id: position for position, mesh_id in enumerate(meshes)}
        results.sort(key=lambda result: (positions[result.mesh], result.rank))
        return Survey(hosts, results, meshes)

    def follow(self) -> None:
        """Asks the job to delay its exit briefly, so that this process can read its last events."""
        question = json.dumps({"ask": Question.FOLLOW, "pid": os.getpid()})
        self.survey(Inspect(Topic.PROCS, CONTROLLER_MESH, question=question), only_host=0)

    def _ask(self, first_host: int, end_host: int, request: Inspect) -> Ticket:
        try:
            return self._runtime.inspect(self._agent_number, first_host, end_host, request)
        except RuntimeError:
            raise JobEnded from None

    def _workers(self) -> dict[int, HostStatus]:
        """Returns the job's other hosts, without those that it has released."""
        ticket = self._runtime.list_workers(self._agent_number)
        ticket.wait(HOST_TIMEOUT_S)
        hosts: dict[int, HostStatus] = {}
        for result in Runtime.inspection_results(ticket):
            membership = json.loads(result.outside)
            for group in membership["groups"]:
                addresses = group["addresses"].split("\n")[: group["count"]]
                for index, address in enumerate(addresses, group["first"]):
                    hosts[index] = HostStatus(index, address)
            for loss in membership["losses"]:
                for index in hosts.keys() & from_ranges(loss["hosts"]):
                    # The report begins with the host's index in its own mesh, not in the job.
                    hosts[index].report = re.sub(r"^host \d+", f"host {index}", loss["report"])
            for index in hosts.keys() & from_ranges(membership["vacant"]):
                hosts[index].state = HostReachability.VACANT
            for first, end in membership["gone"]:
                for host in hosts.values():
                    if first <= host.index < end:
                        host.state = HostReachability.LOST
        return {
            index: host
            for index, host in hosts.items()
            if host.state is not HostReachability.LOST or host.report
        }


def _with_unique_names(meshes: dict[int, JsonObject]) -> dict[int, JsonObject]:
    """Sorts the meshes by age, after the controller's. A name that recurs gets "#2" and so on."""
    counts: Counter[str] = Counter()
    named = {}
    by_age = sorted(meshes.values(), key=lambda mesh: (mesh["id"] != CONTROLLER_MESH, mesh["at"]))
    for mesh in by_age:
        if mesh["id"] != GATEWAY_MESH:
            name = mesh["name"]
            counts[name] += 1
            unique = name if counts[name] == 1 else f"{name}#{counts[name]}"
            named[mesh["id"]] = mesh | {"name": unique}
    return named


def running_jobs() -> list[JobClient]:
    """Finds this user's jobs whose controllers are on this machine, by their agents' sockets.

    Another user's agent would not answer, and is not asked: its socket shows its owner.
    """
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    numbers = {int(each) for each in re.findall(r" @monarch-(\d{1,20})$", sockets, re.MULTILINE)}
    runtime = Runtime.start_inspector(os.fsencode(HOST_PROGRAM))
    jobs = []
    for number in sorted(numbers):
        if number < 2**64 and number % 2**_HOST_BITS == 0:
            job = JobClient(runtime, number)
            with contextlib.suppress(JobEnded):
                if job.identify():
                    jobs.append(job)
    return sorted(jobs, key=lambda job: job.pid)
