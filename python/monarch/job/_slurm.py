"""Workers on the nodes of a Slurm allocation."""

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
from monarch.job import _slurm_commands, _slurm_nodes, _store
from monarch.job._job import JobState, client_command
from monarch.job._slurm_commands import SlurmError, one_line, quoted
from monarch.job._slurm_leader import STATE_FILE, Orders
from monarch.job._worker_job import Wait, WorkerJob, check_mesh, last_lines, uninterrupted

# Slurm's default between SIGTERM and SIGKILL. A longer grace needs an earlier signal.
_KILL_WAIT_S = 30
# They describe the whole allocation, and not a node that joins it.
_NOT_FOR_EXTRAS = re.compile(r"-[wFNdb]|--(nodelist|nodefile|nodes|dependency|begin)\b")

_dealing = threading.Lock()
_seats: dict[tuple[str | None, str, int], str] = {}  # the node of each host, by job, mesh and index


class SlurmJob(WorkerJob):
    """One allocation for all meshes, with a worker on each node."""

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
        self._python, self._port = os.path.expanduser(python_exe), int(monarch_port)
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
        self._is_exclusive, self._start_timeout_s = exclusive, job_start_timeout
        self._is_outside, self._attach_to = out_of_cluster or bool(attach_to), attach_to
        for name, count in ("spares", spares), ("requeues", requeues):
            if type(count) is not int or count < 0:
                raise ValueError(f"{name} must be a whole number from 0, not {count!r}")
        self._spares, self._requeues = spares, requeues
        self._job_id: str | None = None
        self._directory = ""
        self._is_proven = False  # its workers have been attached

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
        """Slurm's number for it, while it is active."""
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
        self._job_id, self._directory, self._is_proven = None, os.getcwd(), False
        orders = Orders(self._folder, sum(self._meshes.values()), requeues=self._requeues)
        if client_script is not None:
            orders.client = client_command(self._python, client_script)
            orders.persists = not self._ends_with_client
        script = self._script(orders, orders.hosts + self._spares)
        self._make_folder()
        os.makedirs(self._log_dir, exist_ok=True)
        _store.write(os.path.join(self._folder, "key"), self._key_text)
        if orders.client:  # which may start before sbatch has answered
            self.dump(os.path.join(self._folder, STATE_FILE))
        with uninterrupted():
            self._job_id = _slurm_commands.submit(script)
        say(f"submitted Slurm job {self.job_id}, which writes to {self._log(self.job_id)}")

    def _log(self, job_id: str | None) -> str:
        return os.path.join(self._log_dir, f"slurm-{job_id}.out")

    def _script(self, orders: Orders, nodes: int) -> str:
        log = os.path.join(self._log_dir.replace("%", "%%"), "slurm-%j.out")
        options = self._options | {"nodes": nodes, "output": log, "chdir": self._directory}
        lines = [
            f"--{name}={quoted(value)}" for name, value in options.items() if value is not None
        ]
        lines += [
            "--open-mode=append",
            "--no-kill",
            "--no-requeue" if orders.serves else "--requeue",
        ]
        lines += ["--exclusive"] if self._is_exclusive else []
        grace_s = math.ceil(config.effective()["preemption_grace"])
        if not orders.serves and (orders.requeues or grace_s >= _KILL_WAIT_S):
            lines.append(f"--signal={'B:' if orders.client else ''}USR1@{grace_s + 5}")
        lines += (a for a in self._arguments if not (orders.serves and _NOT_FOR_EXTRAS.match(a)))
        python = [self._python, "-m"]
        command = [*python, "monarch.job._slurm_leader", json.dumps(dataclasses.asdict(orders))]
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
        seats = [(name, index) for name, count in self._meshes.items() for index in range(count)]
        found = iter(self._fill(seats, Wait(self._start_timeout_s, "job_start_timeout")))
        return {name: [next(found) for _ in range(count)] for name, count in self._meshes.items()}

    def _replace(self, mesh: str, index: int) -> str:
        wait = Wait(config.effective()["host_replacement_timeout"], "host_replacement_timeout")
        return self._fill([(mesh, index)], wait, is_replacing=True)[0]

    def _fill(
        self, seats: list[tuple[str, int]], wait: Wait, is_replacing: bool = False
    ) -> list[str]:
        """Waits for a worker for each seat: its own node's, a spare's, or a further node's."""
        keys = [(self._apply_id, *seat) for seat in seats]
        patience_s, starting_since = config.effective()["mesh_attach_config_timeout"], math.inf
        refusing_since: dict[str, float] = {}
        while True:
            with _dealing:
                try:
                    census = _slurm_nodes.take_census(self._folder, self._id())
                except SlurmError as error:
                    census, reason = None, f"{error}; asking again"
                if census:
                    reason = self._judge(census)
                    taken = {
                        n for key, n in _seats.items() if key[0] == keys[0][0] and key not in keys
                    }
                    free = [node for node in census.workers if node not in taken]
                    free.sort(key=lambda node: is_replacing and node != _seats.get(keys[0]))
                    # In a new job, a refusal is a firewall's, which the attach reports.
                    if not self._is_outside and (is_replacing or self._is_proven):
                        free = _slurm_nodes.weed(census, free, refusing_since)
                    if len(free) >= len(keys):
                        _seats.update(zip(keys, free, strict=False))
                        return [census.workers[node] for node in free[: len(keys)]]
                    self._ask_for_missing(census)
            is_starting = bool(census and census.starting)
            starting_since = min(starting_since, time.monotonic()) if is_starting else math.inf
            if time.monotonic() - starting_since > patience_s:
                log = self._log(_slurm_commands.number(self._id()))
                raise RuntimeError(
                    f"{reason} after {patience_s:g} s (see mesh_attach_config_timeout). Each node "
                    f"must see {self._folder}{last_lines(log)}"
                )
            wait.pause(reason, quietly=is_starting)

    def _judge(self, census: _slurm_nodes.Census) -> str:
        """What there may be to wait for. Raises if waiting is of no use."""
        number, main = _slurm_commands.number(self._id()), census.main
        name = f"Slurm job {number}"
        if main is None or main.is_over:
            fate = f"has ended as {main.state}" if main else "is no longer known to Slurm"
            raise RuntimeError(f"{name} {fate}{last_lines(self._log(number))}")
        if census.retired and len(census.workers) < sum(self._meshes.values()):
            raise RuntimeError(f"workers of {name} have been shut down: kill() it, and start anew")
        if main.state != "RUNNING":
            return f"{name} is {main.state.lower()}{_because(main.reason)}"
        if census.queued:
            extra = census.queued[0]
            return f"{name} waits for a further node, as job {extra.id}{_because(extra.reason)}"
        if census.starting:
            return f"{name} has no worker on {', '.join(census.starting[:8])}"
        return f"{name} waits for a node to answer, or for Slurm to give it up"

    def _ask_for_missing(self, census: _slurm_nodes.Census) -> None:
        if not census.main or census.main.state != "RUNNING":
            return
        hosts, extras = sum(self._meshes.values()), _slurm_nodes.extra_jobs(self._folder)
        for count in range(len(extras), len(extras) + hosts - census.expected):
            if count >= 10 + hosts:
                raise RuntimeError(f"Slurm job {self.job_id} has had {count} further nodes already")
            with uninterrupted():
                script = self._script(Orders(self._folder, 1, serves=self._id()), nodes=1)
                _slurm_nodes.note_extra_job(self._folder, _slurm_commands.submit(script))

    def _relay(self, addresses: dict[str, list[str]]) -> str | None:
        if not self._is_outside or self._job_id is None:
            return None
        return self._attach_to or next(iter(addresses.values()))[0]

    def _is_over(self) -> bool:
        return all(each.is_over for each in _slurm_commands.look_up([self._id()]))

    def _is_whole(self) -> bool:
        census = _slurm_nodes.take_census(self._folder, self._id())
        main = census.main
        return bool(main and not main.is_over and main.state != "COMPLETING" and not census.retired)

    def _kill(self) -> None:
        with _dealing:
            own = [self._id()] if self._job_id or self._saved_at else []
            _slurm_commands.cancel([*own, *_slurm_nodes.extra_jobs(self._folder)])
            shutil.rmtree(self._folder, ignore_errors=True)


def _because(reason: str) -> str:
    return "" if reason in ("None", "") else f": {reason}"


def _directives_of(arguments: Sequence[str]) -> list[str]:
    """An entry without a dash is the value of the one before."""
    if isinstance(arguments, str):
        raise TypeError(f"slurm_args takes a list of options, such as [{arguments!r}]")
    lines: list[str] = []
    for argument in map(str, arguments):
        if argument.strip().startswith("-"):
            lines.append(one_line(argument.strip()))
        elif lines:
            lines[-1] += ("=" if re.fullmatch(r"--[\w-]+", lines[-1]) else " ") + quoted(argument)
        else:
            raise ValueError(f"slurm_args must begin with an option, not with {argument!r}")
    return lines
