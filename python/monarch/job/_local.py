"""This module has the job whose only host is this machine."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from monarch._base.say import say
from monarch._runtime.preemption import BATCH_VARIABLE
from monarch.actor import this_host
from monarch.job import _processes
from monarch.job._job import ENCLOSING_VARIABLE, JobState, JobTrait, client_command
from monarch.job._worker_job import check_mesh

if TYPE_CHECKING:
    from subprocess import Popen


class LocalJob(JobTrait):
    """This job starts no hosts: each of its meshes is `this_host()`."""

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        super().__init__()
        if isinstance(hosts, str):
            raise TypeError(f"hosts takes a list of names, such as [{hosts!r}]")
        for name in hosts:
            check_mesh(name, 1)
        self._names = list(hosts)
        self._client: _processes.ProcessIdentity | None = None
        self._process: Popen[bytes] | None = None

    @property
    def process(self) -> "Popen[bytes]":
        """The process of the client script."""
        if self._process is None:
            raise ValueError("this job has no process: this script gave apply() no client_script")
        return self._process

    def _create(self, client_script: str | None) -> None:
        self._client = self._process = None
        if client_script is None:
            return
        command = client_command(sys.executable, client_script)
        logs = os.path.abspath(f".monarch/logs/{self.apply_id}")
        os.makedirs(logs, mode=0o700)
        state = os.path.join(logs, "job.pkl")
        self.dump(state)
        variables = os.environ | {BATCH_VARIABLE: "1", ENCLOSING_VARIABLE: state}
        with open(f"{logs}/stdout.log", "wb") as out, open(f"{logs}/stderr.log", "wb") as errors:
            process = _processes.start_detached(command, env=variables, stdout=out, stderr=errors)
        self._process = process
        self._client = _processes.ProcessIdentity.of(process.pid)
        say(f"the client script has pid {process.pid}, and its output is in {logs}")

    def _state(self) -> JobState:
        return JobState(dict.fromkeys(self._names, this_host()))

    def can_run(self, spec: JobTrait) -> bool:
        return False

    def _is_over(self) -> bool:
        return not self._client or (self._client.is_here and not self._client.is_alive())

    def _kill(self) -> None:
        _processes.end([self._client] if self._client else [])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_process": None}
