"""This module has the jobs that keep a local process for each host: its worker, or a login."""

import os
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from monarch._runtime.worker_process import launch
from monarch.job import _processes, _store
from monarch.job._host_targets import AttachedHost, HostTarget, MissingHost
from monarch.job._worker_job import WorkerJob, check_mesh, uninterrupted

_replacement_lock = threading.Lock()
_killed: set[str | None] = set()  # by `apply_id`


class ProcessState(NamedTuple):
    """This is what `_start_host` returns: a local process, and the worker that ends with it."""

    pid: int
    channel: str  # the worker's address


class LoginJob(WorkerJob):
    """This job starts the worker of each host through a local process, such as a login.

    A subclass defines `_start_host`. The workers have the key of `MONARCH_KEY_FILE`.
    """

    _delivers_key = False

    def __init__(self) -> None:
        super().__init__()
        self._meshes: dict[str, list[str]] = {}
        self._spares: list[str] = []
        #: For each host that was lost, the host that now has its place.
        self._stand_ins: dict[str, str] = {}
        #: For each host that was logged in to, the local process and the worker's address.
        self._started: dict[str, tuple[_processes.ProcessIdentity, str]] = {}

    @abstractmethod
    def _start_host(self, host: str) -> ProcessState:
        """Starts the worker of `host`, which must end when the returned process does."""

    def add_mesh(self, name: str, hosts: Sequence[str]) -> None:
        self._check_hosts(hosts)
        check_mesh(name, len(hosts))
        self._meshes[name] = list(hosts)

    def add_spares(self, hosts: Sequence[str]) -> None:
        """Adds hosts that are logged in to only if another is lost, and stays out of reach."""
        self._check_hosts(hosts)
        self._spares += hosts

    def _check_hosts(self, hosts: Sequence[str]) -> None:
        if self.active:
            raise RuntimeError("this job has started, so it cannot take more hosts")
        if isinstance(hosts, str) or not all(isinstance(host, str) and host for host in hosts):
            raise TypeError(f'expected a list of hosts such as ["node1", "node2"], not {hosts!r}')

    def _hosts(self) -> list[str]:
        return [host for hosts in self._meshes.values() for host in hosts]

    def _settings(self) -> object:
        return self._meshes, self._spares

    def _check(self, client_script: str | None) -> None:
        super()._check(client_script)
        if not self._meshes:
            raise ValueError("this job has no hosts: call add_mesh first")
        for host, count in Counter(self._hosts() + self._spares).most_common(1):
            if count > 1:
                raise ValueError(f"{host} is listed {count} times")

    def _start(self, client_script: str | None) -> None:
        self._started = {}
        self._stand_ins = {}
        if not self._delivers_key:
            self._key_text = None
        for host in self._hosts():
            self._log_in(host)

    def _log_in(self, host: str) -> None:
        with uninterrupted():
            process = self._start_host(host)
            self._started[host] = _processes.ProcessIdentity.of(process.pid), process.channel

    def _address(self, host: str) -> str:
        """Returns the worker's address. Raises `RuntimeError` if its process has ended."""
        identity, address = self._started[host]
        if not identity.is_alive():
            raise RuntimeError(
                f"the worker of {host} (pid {identity.pid}) has ended: "
                "kill() the job, and start anew"
            )
        return address

    def _addresses(self) -> dict[str, list[str]]:
        self._reload_hosts()
        return {
            name: [self._address(self._stand_ins.get(host, host)) for host in hosts]
            for name, hosts in self._meshes.items()
        }

    def _attach_each_host(self, timeout_s: float) -> list[HostTarget]:
        return [self._attach_host(self._stand_ins.get(host, host)) for host in self._hosts()]

    def _attach_host(self, host: str) -> HostTarget:
        identity, _ = self._started[host]
        if not identity.is_here:
            return MissingHost(host, f"its login was made from {identity.machine}: run this there")
        if not identity.is_alive():
            return MissingHost(host, "its worker has ended")
        try:
            return AttachedHost.at(host, self._address(host), self._key())
        except RuntimeError as error:
            return MissingHost(host, str(error))

    def _replace(self, mesh: str, index: int) -> str:
        """Logs in to the lost host again, and if that fails to one spare after another."""
        original = self._meshes[mesh][index]
        failures: list[str] = []
        while True:
            with self._updating_file() as file, _replacement_lock:
                self._reload_hosts(file)
                if not self.active or self._apply_id in _killed or (self._saved_at and not file):
                    raise RuntimeError("the job has been killed")
                host = self._stand_ins.get(original, original)
                _processes.end([self._started[host][0]])
                if failures:
                    free = (each for each in self._spares if each not in self._started)
                    host = next(free, "")
                    if not host:
                        raise RuntimeError("\n".join(failures))
                self._log_in(host)
                self._stand_ins[original] = host
            try:
                return self._address(host)
            except RuntimeError as error:
                failures.append(str(error))

    def _reload_hosts(self, file: str | None = None) -> None:
        """Reads from the saved job which hosts another script has replaced."""
        if not file and self._saved_at:
            file = self._own_file()
        if file:
            saved = _store.read(file)
            saved = saved._adopted or saved
            self._started = saved._started
            self._stand_ins = saved._stand_ins

    def _identities(self) -> list[_processes.ProcessIdentity]:
        return [identity for identity, _ in self._started.values()]

    def _is_complete(self) -> bool:
        identities = (self._started[self._stand_ins.get(host, host)][0] for host in self._hosts())
        return all(identity.is_here and identity.is_alive() for identity in identities)

    def _is_over(self) -> bool:
        return all(identity.is_here and not identity.is_alive() for identity in self._identities())

    def _kill(self) -> None:
        with _replacement_lock:
            self._reload_hosts()
            _processes.end(self._identities())
            _killed.add(self._apply_id)


class ProcessJob(LoginJob):
    """This job's hosts are workers on this machine, with `env` added to their environment."""

    _delivers_key = True

    def __init__(self, meshes: Mapping[str, int], env: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._env = dict(env or {})
        for name, count in meshes.items():
            self.add_mesh(name, [f"{name}[{i}]" for i in range(check_mesh(name, count))])

    def _settings(self) -> object:
        return self._meshes, self._env

    def _start_host(self, host: str) -> ProcessState:
        wanted = f"ipc://@monarch-job-{os.urandom(8).hex()}"
        with launch(wanted, self._key(), variables=self._env) as (command, descriptors, address):
            worker = _processes.start_detached(
                command, pass_fds=descriptors, env=os.environ | self._env
            )
        return ProcessState(worker.pid, address)
