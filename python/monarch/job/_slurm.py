"""This module runs workers on the nodes of a Slurm allocation."""

import dataclasses
import json
import math
import os
import re
import shlex
import shutil
import threading
import time
from collections.abc import Mapping, Sequence

from monarch._base.say import say
from monarch._settings import store as config
from monarch.actor import attach_with_key
from monarch.job import _slurm_commands, _slurm_nodes, _store
from monarch.job._host_targets import AttachedHost, HostTarget, MissingHost
from monarch.job._job import JobState, client_command
from monarch.job._slurm_commands import SlurmError, one_line, quoted
from monarch.job._slurm_leader import STATE_FILE, LeaderConfig
from monarch.job._worker_job import Poller, WorkerJob, check_mesh, last_lines, uninterrupted

# This is Slurm's default time between SIGTERM and SIGKILL. A longer grace needs an earlier signal.
_KILL_WAIT_S = 30
# These options describe the whole allocation, and not a node that joins it.
_NOT_FOR_EXTRAS = re.compile(r"-[wFNdb]|--(nodelist|nodefile|nodes|dependency|begin)\b")

_assignment_lock = threading.Lock()
# The node of each host, by `apply_id`, the mesh's name and the host's index.
_assigned_nodes: dict[tuple[str | None, str, int], str] = {}


class SlurmJob(WorkerJob):
    """This job has one Slurm allocation for all its meshes, with a worker on each node."""

    def __init__(
        self,
        meshes: Mapping[str, int],
        python_exe: str = "python",
        slurm_args: Sequence[str] = (),
        monarch_port: int = 22222,
        job_name: str = "monarch_job",
        ntasks_per_node: int = 1,
        time_limit: str | None = None,
        partition: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        exclusive: bool = True,
        gpus_per_node: int | str | None = None,
        cpus_per_task: int | None = None,
        mem: str | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
        out_of_cluster: bool = False,
        attach_to: str | None = None,
        *,
        spares: int = 0,
        requeues: int = 0,
    ) -> None:
        super().__init__()
        self._meshes = {name: check_mesh(name, count) for name, count in meshes.items()}
        self._python = os.path.expanduser(python_exe)
        self._port = int(monarch_port)
        self._arguments = _directives_of(slurm_args)
        self._options: dict[str, object] = {
            "job-name": job_name,
            "ntasks-per-node": ntasks_per_node,
            "time": time_limit,
            "partition": partition,
            "gpus-per-node": gpus_per_node,
            "cpus-per-task": cpus_per_task,
            "mem": mem,
            "account": account,
            "qos": qos,
        }
        self._log_dir = os.path.abspath(os.path.expanduser(log_dir or "."))
        self._is_exclusive = exclusive
        self._start_timeout_s = job_start_timeout
        self._is_outside = out_of_cluster or bool(attach_to)
        self._attach_to = attach_to
        for name, count in ("spares", spares), ("requeues", requeues):
            if type(count) is not int or count < 0:
                raise ValueError(f"{name} must be a whole number from 0, not {count!r}")
        self._spares = spares
        self._requeues = requeues
        self._job_id: str | None = None
        self._directory = ""
        #: True once its workers have been attached, which shows that no firewall is in the way.
        self._is_proven = False

    def add_mesh(self, name: str, num_nodes: int) -> None:
        if self.active:
            raise RuntimeError("this job has started, so it cannot take more nodes")
        self._meshes[name] = check_mesh(name, num_nodes)

    def share_node(self, tasks_per_node: int, gpus_per_task: int, partition: str) -> None:
        """Asks for a part of each node. Its one worker has all of that part."""
        self._is_exclusive = False
        self._options |= {"ntasks-per-node": tasks_per_node, "partition": partition}
        self._options["gpus-per-node"] = tasks_per_node * gpus_per_task or None

    @property
    def job_id(self) -> str | None:
        """Slurm's number for the job, while that is active."""
        running = self._adopted or self
        job_id = running._job_id if isinstance(running, SlurmJob) and self.active else None
        return job_id and _slurm_commands.number(job_id)

    def _settings(self) -> object:
        machines = self._options, self._arguments, self._is_exclusive, self._spares
        return [*self._meshes.items()], self._python, self._port, self._attach_to, machines

    def _check(self, client_script: str | None) -> None:
        if not self._meshes:
            raise ValueError("this job has no nodes: call add_mesh first")
        if "\\" in self._log_dir:
            raise ValueError(f"Slurm cannot write to {self._log_dir}, because of its backslash")

    def _start(self, client_script: str | None) -> None:
        assert self._key_text
        self._job_id = None
        self._directory = os.getcwd()
        self._is_proven = False
        leader = LeaderConfig(self._folder, sum(self._meshes.values()), requeues=self._requeues)
        if client_script is not None:
            leader.client = client_command(self._python, client_script)
            leader.persists = not self._ends_with_client
        script = self._script(leader, leader.hosts + self._spares)
        self._make_folder()
        os.makedirs(self._log_dir, exist_ok=True)
        _store.write(os.path.join(self._folder, "key"), self._key_text)
        if leader.client:  # the client may start before sbatch has answered
            self.dump(os.path.join(self._folder, STATE_FILE))
        with uninterrupted():
            self._job_id = _slurm_commands.submit(script)
        say(f"submitted Slurm job {self.job_id}, which writes to {self._log(self.job_id)}")

    def _log(self, job_id: str | None) -> str:
        return os.path.join(self._log_dir, f"slurm-{job_id}.out")

    def _script(self, leader: LeaderConfig, nodes: int) -> str:
        log = os.path.join(self._log_dir.replace("%", "%%"), "slurm-%j.out")
        options = self._options | {"nodes": nodes, "output": log, "chdir": self._directory}
        lines = [
            f"--{name}={quoted(value)}" for name, value in options.items() if value is not None
        ]
        lines += [
            "--open-mode=append",
            "--no-kill",
            "--no-requeue" if leader.serves else "--requeue",
        ]
        if self._is_exclusive:
            lines.append("--exclusive")
        grace_s = math.ceil(config.effective()["preemption_grace"])
        if not leader.serves and (leader.requeues or grace_s >= _KILL_WAIT_S):
            lines.append(f"--signal={'B:' if leader.client else ''}USR1@{grace_s + 5}")
        for argument in self._arguments:
            if not (leader.serves and _NOT_FOR_EXTRAS.match(argument)):
                lines.append(argument)
        python = [self._python, "-m"]
        command = [*python, "monarch.job._slurm_leader", json.dumps(dataclasses.asdict(leader))]
        command += "srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole"
        command += "--cpu-bind=none", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--mpi=none"
        command += *python, "monarch.job._node", "slurm", str(self._port), self._folder
        header = "".join(f"#SBATCH {line}\n" for line in lines)
        return f"#!/bin/sh\n{header}exec {shlex.join(command)}\n"

    def _id(self) -> str:
        return self._job_id or os.environ["SLURM_JOB_ID"]

    def _state(self) -> JobState:
        state = super()._state()
        self._is_proven = True
        return state

    def _addresses(self) -> dict[str, list[str]]:
        hosts = [(name, index) for name, count in self._meshes.items() for index in range(count)]
        found = iter(self._assign_nodes(hosts, Poller(self._start_timeout_s, "job_start_timeout")))
        return {name: [next(found) for _ in range(count)] for name, count in self._meshes.items()}

    def _attach_each_host(self, timeout_s: float) -> list[HostTarget]:
        status = _slurm_nodes.read_status(self._folder, self._id())
        addresses = {node.partition("/")[2]: address for node, address in status.workers.items()}
        key = self._key()
        relay = self._relay({"": [*addresses.values()]}) if addresses else None
        via = attach_with_key([relay], [], key) if relay else None
        targets: list[HostTarget] = [
            AttachedHost.at(node, address, key, via) for node, address in addresses.items()
        ]
        targets += [MissingHost(node, "its worker has not started") for node in status.starting]
        wanted = sum(self._meshes.values())
        if len(targets) < wanted:
            try:
                reason = self._reason_to_wait(status)
            except RuntimeError as error:
                reason = str(error)
            text = f"it has {len(targets)} of {wanted} nodes. {reason}"
            targets.append(MissingHost("the SlurmJob", text))
        return targets

    def _replace(self, mesh: str, index: int) -> str:
        poller = Poller(config.effective()["host_replacement_timeout"], "host_replacement_timeout")
        return self._assign_nodes([(mesh, index)], poller, is_replacing=True)[0]

    def _assign_nodes(
        self, hosts: list[tuple[str, int]], poller: Poller, is_replacing: bool = False
    ) -> list[str]:
        """Waits for a worker for each host, given by mesh and index, and returns their addresses.

        A lost host gets its own node's worker if that is back, else a spare's or a further node's.
        """
        keys = [(self._apply_id, *host) for host in hosts]
        start_timeout_s = config.effective()["mesh_attach_config_timeout"]
        starting_since = math.inf
        refusing_since: dict[str, float] = {}
        while True:
            with _assignment_lock:
                try:
                    status = _slurm_nodes.read_status(self._folder, self._id())
                except SlurmError as error:
                    status = None
                    reason = f"{error}; asking again"
                if status:
                    reason = self._reason_to_wait(status)
                    taken = {
                        node
                        for key, node in _assigned_nodes.items()
                        if key[0] == keys[0][0] and key not in keys
                    }
                    free = [node for node in status.workers if node not in taken]
                    if is_replacing:  # its own node comes first
                        free.sort(key=lambda node: node != _assigned_nodes.get(keys[0]))
                    # In a new job, a refusal is a firewall's, which the attach reports.
                    if not self._is_outside and (is_replacing or self._is_proven):
                        free = _slurm_nodes.listening_nodes(status, free, refusing_since)
                    if len(free) >= len(keys):
                        _assigned_nodes.update(zip(keys, free, strict=False))
                        return [status.workers[node] for node in free[: len(keys)]]
                    self._ask_for_missing(status)
            is_starting = bool(status and status.starting)
            starting_since = min(starting_since, time.monotonic()) if is_starting else math.inf
            if time.monotonic() - starting_since > start_timeout_s:
                log = self._log(_slurm_commands.number(self._id()))
                raise RuntimeError(
                    f"{reason} after {start_timeout_s:g} s (see mesh_attach_config_timeout). "
                    f"Each node must see {self._folder}{last_lines(log)}"
                )
            poller.pause(reason, quietly=is_starting)

    def _reason_to_wait(self, status: _slurm_nodes.NodeStatus) -> str:
        """Says why a worker may be missing. Raises `RuntimeError` if waiting is of no use."""
        number = _slurm_commands.number(self._id())
        main = status.main
        name = f"Slurm job {number}"
        if main is None or main.is_over:
            fate = f"has ended as {main.state}" if main else "is no longer known to Slurm"
            raise RuntimeError(f"{name} {fate}{last_lines(self._log(number))}")
        if status.retired and len(status.workers) < sum(self._meshes.values()):
            raise RuntimeError(f"workers of {name} have been shut down: kill() it, and start anew")
        if main.state != "RUNNING":
            return f"{name} is {main.state.lower()}{_because(main.reason)}"
        if status.queued:
            extra = status.queued[0]
            return f"{name} waits for a further node, as job {extra.id}{_because(extra.reason)}"
        if status.starting:
            return f"{name} has no worker on {', '.join(status.starting[:8])}"
        return f"{name} waits for a node to answer, or for Slurm to give it up"

    def _ask_for_missing(self, status: _slurm_nodes.NodeStatus) -> None:
        """Submits a one-node job for each node that is lost and has no spare."""
        if not status.main or status.main.state != "RUNNING":
            return
        hosts = sum(self._meshes.values())
        extras = _slurm_nodes.extra_jobs(self._folder)
        for count in range(len(extras), len(extras) + hosts - status.expected):
            if count >= 10 + hosts:
                raise RuntimeError(f"Slurm job {self.job_id} has had {count} further nodes already")
            with uninterrupted():
                script = self._script(LeaderConfig(self._folder, 1, serves=self._id()), nodes=1)
                _slurm_nodes.note_extra_job(self._folder, _slurm_commands.submit(script))

    def _relay(self, addresses: dict[str, list[str]]) -> str | None:
        if not self._is_outside or self._job_id is None:
            return None
        return self._attach_to or next(iter(addresses.values()))[0]

    def _is_over(self) -> bool:
        return all(each.is_over for each in _slurm_commands.look_up([self._id()]))

    def _is_complete(self) -> bool:
        status = _slurm_nodes.read_status(self._folder, self._id())
        main = status.main
        return bool(main and not main.is_over and main.state != "COMPLETING" and not status.retired)

    def _kill(self) -> None:
        with _assignment_lock:
            own = [self._id()] if self._job_id or self._saved_at else []
            _slurm_commands.cancel([*own, *_slurm_nodes.extra_jobs(self._folder)])
            shutil.rmtree(self._folder, ignore_errors=True)


def _because(reason: str) -> str:
    return "" if reason in ("None", "") else f": {reason}"


def _directives_of(arguments: Sequence[str]) -> list[str]:
    """Makes #SBATCH lines of `slurm_args`. An entry without a dash is the value of the last."""
    if isinstance(arguments, str):
        raise TypeError(f"slurm_args takes a list of options, such as [{arguments!r}]")
    lines: list[str] = []
    for argument in map(str, arguments):
        if argument.strip().startswith("-"):
            lines.append(one_line(argument.strip()))
        elif lines:
            separator = "=" if re.fullmatch(r"--[\w-]+", lines[-1]) else " "
            lines[-1] += separator + quoted(argument)
        else:
            raise ValueError(f"slurm_args must begin with an option, not with {argument!r}")
    return lines
