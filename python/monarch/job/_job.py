"""This module has what all jobs share: starting, saving, reattaching and ending."""

import contextlib
import dataclasses
import os
import shlex
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from monarch._base.say import say
from monarch._runtime.code.workspace import Synced
from monarch._runtime.preemption import BATCH_VARIABLE
from monarch.actor import Future, HostMesh, Point
from monarch.job import _store
from monarch.job._host_targets import AttachedHost, HostTarget, MissingHost
from monarch.job._telemetry import MeshAdminConfig, QueryClient, TelemetryConfig, dashboard_for

_J = TypeVar("_J", bound="JobTrait")
DEFAULT_JOB_PATH = ".monarch/job_state.pkl"
#: In the client script of a batch job, this variable names the file of that job.
ENCLOSING_VARIABLE = "MONARCH_JOB_STATE"

# The `apply_id` of each job that this process has started, until that has given its hosts. An
# error in that time kills the job.
_unconfirmed: set[str | None] = set()
# The hosts that each job has given this process, by `apply_id`.
_attached: dict[str | None, list[HostMesh]] = {}
# The synced workspace of each mesh, by `apply_id` and the mesh's name.
_synced: dict[tuple[str | None, str], Synced] = {}


class JobState:
    """This object has a job's host meshes, each as the attribute of its name."""

    #: These are set by `enable_telemetry` and `enable_admin`.
    telemetry_url: str | None = None
    dashboard_url: str | None = None
    admin_url: str | None = None
    query_engine_client: QueryClient | None = None
    query_engine: QueryClient | None = None

    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = dict(hosts)

    def __getattr__(self, name: str) -> HostMesh:
        hosts: dict[str, HostMesh] = vars(self).get("_hosts", {})
        if name not in hosts:
            raise AttributeError(f"{name!r} is not a mesh of this job, which has {list(hosts)}")
        return hosts[name]

    def __repr__(self) -> str:
        return f"JobState({self._hosts})"


class JobTrait(ABC):
    """A job is a set of named host meshes, which outlive the script until the job is killed."""

    _telemetry: TelemetryConfig | None = None
    _admin: MeshAdminConfig | None = None

    def __init__(self) -> None:
        # Saved jobs hold these attributes and those of the subclasses, so their names must stay.
        self._apply_id: str | None = None
        #: The saved job that this one uses instead of starting hosts of its own.
        self._adopted: JobTrait | None = None
        self._saved_at: str | None = None
        self._ends_with_client = False

    @abstractmethod
    def _create(self, client_script: str | None) -> None:
        """Asks for the hosts, and need not wait for them. If it raises, it must leave nothing."""

    @abstractmethod
    def _state(self) -> JobState:
        """Waits for the hosts, and attaches to them."""

    @abstractmethod
    def can_run(self, spec: "JobTrait") -> bool:
        """Tells whether this saved job is alive, and has what `spec` asks for."""

    @abstractmethod
    def _kill(self) -> None: ...

    def _is_over(self) -> bool:
        """Tells whether nothing of the job is left. A saved job is then forgotten silently."""
        return False

    def _attach_each_host(self, timeout_s: float) -> list[HostTarget]:
        """Attaches to each host by itself, so that one that is missing hides no other.

        This default has only `_state` to go by, which gives all hosts or none, and may ask the
        scheduler for those that are missing.
        """
        try:
            meshes = self._state_within(timeout_s)._hosts
        except Exception as error:
            return [MissingHost(f"the {type(self).__name__}", error)]
        return [
            AttachedHost(f"{name}[{rank}]", hosts.slice(**Point(rank, hosts.extent)))
            for name, hosts in meshes.items()
            for rank in range(len(hosts))
        ]

    @property
    def active(self) -> bool:
        return self.apply_id is not None

    @property
    def apply_id(self) -> str | None:
        return (self._adopted or self)._apply_id

    def apply(self, client_script: str | None = None, *, persist: bool = False) -> None:
        """Starts the job, unless it runs.

        With a `client_script`, the job runs that script, and ends with it unless `persist` is set.
        """
        if self.active or self._adopt_enclosing(DEFAULT_JOB_PATH):
            return
        if client_script is None:
            self._begin(None)
            return
        with _store.locked(DEFAULT_JOB_PATH):
            saved = running_job_in(DEFAULT_JOB_PATH)
            self._ends_with_client = not persist
            self._begin(os.fspath(client_script))
            with self._killed_on_error():
                self._take_place_of(saved, DEFAULT_JOB_PATH)
        _unconfirmed.discard(self.apply_id)

    def state(self, cached_path: str | os.PathLike[str] | None = DEFAULT_JOB_PATH) -> JobState:
        """Returns the hosts. It uses the job saved in `cached_path` if that fits, or starts."""
        path = None if cached_path is None else os.fspath(cached_path)
        with self._killed_on_error():
            if self.active or not self._adopt_enclosing(path):
                self._start_or_adopt(path)
            state = (self._adopted or self)._state()
            if isinstance(state, JobState):
                for name, hosts in state._hosts.items():
                    self._note_attached(hosts)
                    if isinstance(hosts, HostMesh):
                        hosts._synced = _synced.setdefault((self.apply_id, name), hosts._synced)
            if self.apply_id in _unconfirmed:  # `_state` may have changed what is to be saved
                with self._updating_file():
                    _unconfirmed.discard(self.apply_id)
        if isinstance(state, JobState) and (self._telemetry or self._admin):
            vars(state).update(dashboard_for(self._telemetry, self._admin))
        return state

    def enable_telemetry(
        self: _J,
        config: TelemetryConfig | None = None,
        *,
        mesh_admin_config: MeshAdminConfig | None = None,
        **options: Any,
    ) -> _J:
        """Makes the next `state` start the dashboard, which runs as long as this script."""
        self._telemetry = dataclasses.replace(config or TelemetryConfig(), **options)
        self._admin = mesh_admin_config or self._admin
        return self

    def enable_admin(self: _J, config: MeshAdminConfig | None = None, **options: Any) -> _J:
        self._admin = dataclasses.replace(config or MeshAdminConfig(), **options)
        return self

    def kill(self) -> None:
        """Stops this script's procs there, ends the job and removes its saved state."""
        running = self._adopted or self
        attached = _attached.pop(self.apply_id, ())
        owned = [hosts for hosts in attached if getattr(hosts, "_is_owner", False)]
        for hosts in reversed(owned):  # a relay comes before those that it leads to
            outcome(hosts.stop())
        if self.active and not running._encloses_us():
            # Without the lock, another script could replace the hosts as they end.
            with running._holding_file() as file:
                running._kill()
                if file:
                    _store.remove(os.path.realpath(file))
        _unconfirmed.discard(self.apply_id)
        self._apply_id = self._adopted = self._saved_at = None

    def dumps(self) -> bytes:
        """Returns the job as bytes, which include its key."""
        return _store.encode(self)

    def dump(self, filename: str | os.PathLike[str]) -> None:
        _store.write(os.fspath(filename), self.dumps())

    def remote_mount(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("folders cannot be mounted: use HostMesh.sync_workspace")

    def gather_mount(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("folders cannot be mounted: let an actor return the files")

    def _note_attached(self, hosts: HostMesh) -> None:
        """Makes `kill` stop this script's procs on `hosts`."""
        _attached.setdefault(self.apply_id, []).append(hosts)

    def _is_same_kind(self, other: "JobTrait") -> bool:
        """Compares names, since a class that was saved by value is loaded as a new class."""
        return type(other).__name__ == type(self).__name__

    def _state_within(self, timeout_s: float) -> JobState:
        import concurrent.futures

        state: concurrent.futures.Future[JobState] = concurrent.futures.Future()

        def attach() -> None:
            try:
                state.set_result(self._state())
            except Exception as error:
                state.set_exception(error)

        threading.Thread(target=attach, daemon=True).start()
        if not concurrent.futures.wait([state], timeout_s).done:
            raise RuntimeError(
                f"it has not given all its hosts within {timeout_s:g} s (see --timeout)"
            )
        return state.result()

    def _begin(self, client_script: str | None) -> None:
        import uuid

        self._apply_id = str(uuid.uuid4())
        try:
            self._create(client_script)
        except BaseException:
            self._apply_id = None
            self._ends_with_client = False
            raise
        _unconfirmed.add(self._apply_id)

    def _start_or_adopt(self, path: str | None) -> None:
        if path is None:
            if not self.active:
                self._begin(None)
            return
        if self.active and (self._saved_at or self.apply_id not in _unconfirmed):
            return
        with _store.locked(path):
            saved = running_job_in(path)
            if not self.active:
                self._adopted = self._first_fit(saved, path)
            if not self.active:
                self._ends_with_client = False
                self._begin(None)
            if saved is None or saved is not self._adopted:
                (self._adopted or self)._take_place_of(saved, path)

    def _first_fit(self, saved: "JobTrait | None", path: str) -> "JobTrait | None":
        """Returns `saved`, or a job set aside, if it can run this one. Clears away ended jobs."""

        def fits(job: JobTrait | None) -> bool:
            if job is None or job._ends_with_client:
                return False
            try:
                return job.can_run(self)
            except AttributeError:
                if self._is_same_kind(job):
                    raise
                return False  # its `can_run` expects a job of its own kind

        if fits(saved):
            return saved
        for file in _store.files_set_aside(path):
            with contextlib.suppress(_store.DamagedJobError):
                job = running_job_in(file)
                if fits(job):
                    return job
                if job and job._is_over():
                    job._kill()
                    _store.remove(file)
        return None

    def _take_place_of(self, saved: "JobTrait | None", path: str) -> None:
        """Saves this job in `path`. The job that was there is set aside if it still runs."""
        if saved and saved._is_over():
            saved._kill()
        elif saved:
            file = _store.aside_path(path, str(saved.apply_id))
            os.rename(os.path.realpath(path), file)
            if not saved._ends_with_client:
                say(
                    f"this script uses another job than the {type(saved).__name__} in {path}. "
                    f"It is left running: end it with `monarch kill {shlex.quote(file)}`"
                )
        self._saved_at = os.path.realpath(path)
        self.dump(path)
        _store.remove(_store.aside_path(path, str(self.apply_id)))

    def _own_file(self) -> str | None:
        """Finds this job's file, which another script may have set aside. Hold the lock."""
        assert self._saved_at
        for file in (self._saved_at, _store.aside_path(self._saved_at, str(self.apply_id))):
            with contextlib.suppress(OSError, _store.DamagedJobError):
                if _store.read(file).apply_id == self.apply_id:
                    return file
        return None

    @contextlib.contextmanager
    def _holding_file(self) -> Iterator[str | None]:
        """Takes the lock, and gives the file in which this job is saved, if there is one."""
        with _store.locked(self._saved_at) if self._saved_at else contextlib.nullcontext():
            yield self._saved_at and self._own_file()

    @contextlib.contextmanager
    def _updating_file(self) -> Iterator[str | None]:
        with self._holding_file() as file:
            yield file
            if file:
                self.dump(file)

    @contextlib.contextmanager
    def _killed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.apply_id in _unconfirmed:
                try:
                    self.kill()
                except NotImplementedError:  # it has only attached to what was there
                    pass
                except Exception as error:
                    say(f"the job that failed to start could not be ended either: {error}")
            raise

    def _adopt_enclosing(self, path: str | None) -> bool:
        """In the client script of a batch job, adopts that job. Returns whether it has."""
        path = os.environ.get(ENCLOSING_VARIABLE) or path
        if os.environ.get(BATCH_VARIABLE) == "1" and path:
            self._adopted = running_job_in(path)
        return self._adopted is not None

    def _encloses_us(self) -> bool:
        """Tells whether this process is the job's client, with whose exit status it will end."""
        path = os.environ.get(ENCLOSING_VARIABLE)
        return bool(self._ends_with_client and path and str(self.apply_id) in path)


def running_job_in(path: str) -> JobTrait | None:
    """Loads the job that is saved in `path`. Returns None if there is none, or it never started."""
    try:
        job = job_load(path)
    except FileNotFoundError:
        return None
    if job._adopted:
        job._adopted._saved_at = job._saved_at
    return (job._adopted or job) if job.active else None


def meshes_of(state: JobState) -> dict[str, HostMesh]:
    """Returns the meshes by name. It is no method, because a mesh may have any name."""
    return state._hosts


def has_ended(job: JobTrait) -> bool:
    return job._is_over()


def attach_each_host(job: JobTrait, timeout_s: float) -> list[HostTarget]:
    """Attaches to each host of a running job by itself, and says why any is missing."""
    return job._attach_each_host(timeout_s)


def job_loads(data: bytes) -> JobTrait:
    return _checked(_store.decode(data, "this data"))


def job_load(filename: str | os.PathLike[str] = DEFAULT_JOB_PATH) -> JobTrait:
    """Loads a saved job. In a batch job's client, the default is the job that it runs in."""
    if filename == DEFAULT_JOB_PATH:
        filename = os.environ.get(ENCLOSING_VARIABLE) or filename
    job = _checked(_store.read(os.fspath(filename)))
    job._saved_at = os.path.realpath(filename)
    return job


def _checked(job: object) -> JobTrait:
    if not isinstance(job, JobTrait):
        raise TypeError(f"expected a saved job, but found a {type(job).__name__}")
    return job


def client_command(python: str, client_script: str) -> list[str]:
    """Takes `client_script` as a file's name, or else as a command line quoted as in a shell."""
    words = [client_script] if os.path.exists(client_script) else shlex.split(client_script)
    exists = bool(words) and (words[0] == "-m" or os.path.exists(words[0]))
    if not exists:
        raise FileNotFoundError(f"the client script {client_script!r} does not exist")
    return [python, *words]


def outcome(future: Future[Any]) -> Any:
    """Waits for a future, and returns its value or its error.

    Jobs block by contract, so unlike `get` this does not warn on an event loop.
    """
    if ticket := future._ticket:
        ticket.wait(None)
        future._settle(ticket)
    return future._outcome[1]
