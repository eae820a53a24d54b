"""What all jobs share: starting, saving, reattaching and ending."""

import contextlib
import dataclasses
import os
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from monarch._base.say import say
from monarch._runtime.code.workspace import Synced
from monarch._runtime.preemption import BATCH_VARIABLE
from monarch.actor import Future, HostMesh
from monarch.job import _store
from monarch.job._telemetry import MeshAdminConfig, QueryClient, TelemetryConfig, dashboard_for

_J = TypeVar("_J", bound="JobTrait")
DEFAULT_JOB_PATH = ".monarch/job_state.pkl"
#: In a batch job's client: the file of the job that it runs in.
ENCLOSING_VARIABLE = "MONARCH_JOB_STATE"

# The `apply_id` of each job that this process has started, until it has given its hosts.
_unproven: set[str | None] = set()
# The hosts that each job has given this process.
_attached: dict[str | None, list[HostMesh]] = {}
_synced: dict[tuple[str | None, str], Synced] = {}  # the workspace of each of its meshes


class JobState:
    """A job's host meshes, each as the attribute of its name."""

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
    """Named groups of hosts, which outlive the script until they are killed."""

    _telemetry: TelemetryConfig | None = None
    _admin: MeshAdminConfig | None = None

    def __init__(self) -> None:
        self._apply_id: str | None = None
        self._adopted: JobTrait | None = None
        self._saved_at: str | None = None
        self._ends_with_client = False

    @abstractmethod
    def _create(self, client_script: str | None) -> None:
        """Asks for the hosts, and need not wait for them. If it raises, it leaves nothing."""

    @abstractmethod
    def _state(self) -> JobState:
        """Waits for the hosts, and attaches to them."""

    @abstractmethod
    def can_run(self, spec: "JobTrait") -> bool:
        """Whether this saved job is alive, and has what `spec` asks for."""

    @abstractmethod
    def _kill(self) -> None: ...

    def _is_over(self) -> bool:
        """True if nothing of it is left. A saved job is then forgotten without a word."""
        return False

    @property
    def active(self) -> bool:
        return self.apply_id is not None

    @property
    def apply_id(self) -> str | None:
        return (self._adopted or self)._apply_id

    def apply(self, client_script: str | None = None, *, persist: bool = False) -> None:
        """Starts it, unless it runs. With a script as its client, it ends when that does, unless
        it is to `persist`."""
        if self.active or self._adopt_enclosing(DEFAULT_JOB_PATH):
            return
        if client_script is None:
            self._begin(None)
            return
        with _store.locked(DEFAULT_JOB_PATH):
            saved = _saved_in(DEFAULT_JOB_PATH)
            self._ends_with_client = not persist
            self._begin(os.fspath(client_script))
            with self._killed_on_error():
                self._take_place_of(saved, DEFAULT_JOB_PATH)
        _unproven.discard(self.apply_id)

    def state(self, cached_path: str | os.PathLike[str] | None = DEFAULT_JOB_PATH) -> JobState:
        """Its hosts. A job saved in `cached_path` is used if it fits; else this one starts."""
        path = None if cached_path is None else os.fspath(cached_path)
        with self._killed_on_error():
            if self.active or not self._adopt_enclosing(path):
                self._start_or_adopt(path)
            state = (self._adopted or self)._state()
            if isinstance(state, JobState):
                _attached.setdefault(self.apply_id, []).extend(state._hosts.values())
                for name, hosts in state._hosts.items():
                    if isinstance(hosts, HostMesh):
                        hosts._synced = _synced.setdefault((self.apply_id, name), hosts._synced)
            if self.apply_id in _unproven:  # `_state` may have learned something
                with self._updating_file():
                    _unproven.discard(self.apply_id)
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
        """From the next `state`, the dashboard runs for as long as this script does."""
        self._telemetry = dataclasses.replace(config or TelemetryConfig(), **options)
        self._admin = mesh_admin_config or self._admin
        return self

    def enable_admin(self: _J, config: MeshAdminConfig | None = None, **options: Any) -> _J:
        self._admin = dataclasses.replace(config or MeshAdminConfig(), **options)
        return self

    def kill(self) -> None:
        """Stops this script's procs there, ends the job and removes its saved state."""
        running = self._adopted or self
        owned = [h for h in _attached.pop(self.apply_id, ()) if getattr(h, "_is_owner", False)]
        for hosts in reversed(owned):  # a relay comes before those that it leads to
            outcome(hosts.stop())
        if self.active and not running._encloses_us():
            # Under the lock, or another script would replace the hosts as they end.
            with running._holding_file() as file:
                running._kill()
                if file:
                    _store.remove(os.path.realpath(file))
        _unproven.discard(self.apply_id)
        self._apply_id = self._adopted = self._saved_at = None

    def dumps(self) -> bytes:
        """It holds the job's key."""
        return _store.encode(self)

    def dump(self, filename: str | os.PathLike[str]) -> None:
        _store.write(os.fspath(filename), self.dumps())

    def remote_mount(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("folders cannot be mounted: use HostMesh.sync_workspace")

    def gather_mount(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError("folders cannot be mounted: let an actor return the files")

    def _begin(self, client_script: str | None) -> None:
        import uuid

        self._apply_id = str(uuid.uuid4())
        try:
            self._create(client_script)
        except BaseException:
            self._apply_id, self._ends_with_client = None, False
            raise
        _unproven.add(self._apply_id)

    def _start_or_adopt(self, path: str | None) -> None:
        if path is None:
            return None if self.active else self._begin(None)
        if self.active and (self._saved_at or self.apply_id not in _unproven):
            return None
        with _store.locked(path):
            saved = _saved_in(path)
            if not self.active:
                self._adopted = self._first_fit(saved, path)
            if not self.active:
                self._ends_with_client = False
                self._begin(None)
            if saved is None or saved is not self._adopted:
                (self._adopted or self)._take_place_of(saved, path)
        return None

    def _first_fit(self, saved: "JobTrait | None", path: str) -> "JobTrait | None":
        def fits(job: JobTrait | None) -> bool:
            if job is None or job._ends_with_client:
                return False
            try:
                return job.can_run(self)
            except AttributeError:
                if type(job).__name__ == type(self).__name__:
                    raise
                return False  # it expects its own kind

        if fits(saved):
            return saved
        for file in _store.set_aside(path):
            with contextlib.suppress(_store.DamagedJobError):
                if fits(job := _saved_in(file)):
                    return job
                if job and job._is_over():
                    job._kill()
                    _store.remove(file)
        return None

    def _take_place_of(self, saved: "JobTrait | None", path: str) -> None:
        if saved and saved._is_over():
            saved._kill()
        elif saved:
            os.rename(os.path.realpath(path), file := _store.aside(path, str(saved.apply_id)))
            if not saved._ends_with_client:
                say(
                    f"this script uses another job than the {type(saved).__name__} in {path}. "
                    f"It is left running: end it with `monarch kill {shlex.quote(file)}`"
                )
        self._saved_at = os.path.realpath(path)
        self.dump(path)
        _store.remove(_store.aside(path, str(self.apply_id)))

    def _own_file(self) -> str | None:
        """Call it under the lock."""
        assert self._saved_at
        for file in (self._saved_at, _store.aside(self._saved_at, str(self.apply_id))):
            with contextlib.suppress(OSError, _store.DamagedJobError):
                if _store.read(file).apply_id == self.apply_id:
                    return file
        return None

    @contextlib.contextmanager
    def _holding_file(self) -> Iterator[str | None]:
        """Gives the file that it is saved in, if any."""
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
            if self.apply_id in _unproven:
                try:
                    self.kill()
                except NotImplementedError:  # it has only attached to what was there
                    pass
                except Exception as error:
                    say(f"the job that failed to start could not be ended either: {error}")
            raise

    def _adopt_enclosing(self, path: str | None) -> bool:
        path = os.environ.get(ENCLOSING_VARIABLE) or path
        if os.environ.get(BATCH_VARIABLE) == "1" and path:
            self._adopted = _saved_in(path)
        return self._adopted is not None

    def _encloses_us(self) -> bool:
        """Such a job ends with this process, and takes its exit status."""
        path = os.environ.get(ENCLOSING_VARIABLE)
        return bool(self._ends_with_client and path and str(self.apply_id) in path)


def _saved_in(path: str) -> JobTrait | None:
    try:
        job = job_load(path)
    except FileNotFoundError:
        return None
    if job._adopted:
        job._adopted._saved_at = job._saved_at
    return (job._adopted or job) if job.active else None


def job_loads(data: bytes) -> JobTrait:
    return _checked(_store.decode(data, "this data"))


def job_load(filename: str | os.PathLike[str] = DEFAULT_JOB_PATH) -> JobTrait:
    """In a batch job's client, the default is the job that it runs in."""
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
    """A file's name as it is, or else a script and its arguments, quoted as in a shell."""
    words = [client_script] if os.path.exists(client_script) else shlex.split(client_script)
    if words[:1] != ["-m"] and not (words and os.path.exists(words[0])):
        raise FileNotFoundError(f"the client script {client_script!r} does not exist")
    return [python, *words]


def outcome(future: Future[Any]) -> Any:
    """Its value or its error. Jobs block by contract, so an event loop gets no warning."""
    if ticket := future._ticket:
        ticket.wait(None)
        future._settle(ticket)
    return future._outcome[1]
