"""This module is the base of the jobs whose hosts are workers."""

import contextlib
import functools
import operator
import os
import signal
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator

from monarch._base.say import say
from monarch._runtime.network import key as keys
from monarch.actor import HostMesh, SupervisionError, attach_with_key
from monarch.job._job import JobState, JobTrait, outcome

_POLL_S_MIN, _POLL_S_MAX = 0.02, 2.0


class WorkerJob(JobTrait):
    """This kind of job has a worker on each host, gives them a key, and replaces lost ones."""

    def __init__(self) -> None:
        super().__init__()
        #: The text of the job's own key. Without one, its workers have the user's.
        self._key_text: bytes | None = None
        #: The job's private folder, which is beside the user's own key.
        self._folder = ""

    @abstractmethod
    def _settings(self) -> object:
        """Returns a value that is equal for two jobs if either can be used for the other."""

    @abstractmethod
    def _start(self, client_script: str | None) -> None:
        """Asks for the hosts, as `_create` does. If it raises, `_kill` is called."""

    @abstractmethod
    def _addresses(self) -> dict[str, list[str]]:
        """Waits until each host of each mesh has a worker that listens."""

    @abstractmethod
    def _replace(self, mesh: str, index: int) -> str:
        """Waits for a worker to replace a lost one. Each call has its own thread."""

    def _relay(self, addresses: dict[str, list[str]]) -> str | None:
        """Returns the one worker that this process can dial, if it cannot dial them all."""
        return None

    def _is_complete(self) -> bool:
        """Tells whether the job can still give all its hosts."""
        return not self._is_over()

    def _check(self, client_script: str | None) -> None:
        """Raises if the job cannot be started. It is called before anything is."""
        if client_script is not None:
            raise RuntimeError(
                f"a {type(self).__name__} cannot run a client script: call state() in that script"
            )

    def can_run(self, spec: JobTrait) -> bool:
        if not (isinstance(spec, WorkerJob) and self._is_same_kind(spec)):
            return False
        return self.active and spec._settings() == self._settings() and self._is_complete()

    def _create(self, client_script: str | None) -> None:
        self._check(client_script)
        self._key_text = os.urandom(32).hex().encode()
        self._folder = os.path.join(
            os.path.dirname(keys.default_path()), "jobs", str(self._apply_id)
        )
        try:
            self._start(client_script)
        except BaseException:
            with contextlib.suppress(Exception):
                self._kill()
            raise

    def _key(self) -> keys.Key:
        return keys.derive(self._key_text, "the job's own") if self._key_text else keys.load(None)

    def _state(self) -> JobState:
        addresses = self._addresses()
        key = self._key()
        via = None
        if relay := self._relay(addresses):
            via = attach_with_key([relay], [], key)
            self._note_attached(via)
            wait_until_attached(via)
        meshes = {
            name: attach_with_key([*listed], [], key, functools.partial(self._replace, name), via)
            for name, listed in addresses.items()
        }
        for mesh in meshes.values():
            wait_until_attached(mesh)
        return JobState(meshes)

    def _make_folder(self) -> None:
        for folder in os.path.dirname(os.path.dirname(self._folder)), self._folder:
            os.makedirs(folder, mode=0o700, exist_ok=True)


def wait_until_attached(hosts: HostMesh) -> None:
    error = outcome(hosts.initialized)
    if isinstance(error, SupervisionError):
        raise RuntimeError(str(error)) from None


def check_mesh(name: object, hosts: int) -> int:
    if not isinstance(name, str) or not name or name.startswith("_"):
        raise ValueError(f"a mesh's name is text that starts with no underscore, not {name!r}")
    if isinstance(hosts, bool) or not hasattr(hosts, "__index__") or hosts < 1:
        raise ValueError(f"the mesh {name!r} needs a whole number of hosts from 1, not {hosts!r}")
    return operator.index(hosts)


class Poller:
    """A poller paces a loop that asks a scheduler, and tells the user why the wait goes on."""

    def __init__(self, timeout_s: float | None, setting: str) -> None:
        """`setting` is the name under which the user can change `timeout_s`."""
        self._began = time.monotonic()
        self._timeout_s = timeout_s
        self._setting = setting
        self._pause_s = _POLL_S_MIN
        self._shown = ""

    def pause(self, reason: str, quietly: bool = False) -> None:
        """Sleeps a little longer each time. Raises `RuntimeError` when the time is up."""
        if self._timeout_s is not None and time.monotonic() - self._began > self._timeout_s:
            raise RuntimeError(
                f"gave up after {self._timeout_s:g} s (see {self._setting}): {reason}"
            )
        if reason != self._shown and not quietly:
            say(reason)
            self._shown = reason
        time.sleep(self._pause_s)
        self._pause_s = min(1.3 * self._pause_s, _POLL_S_MAX)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C, which would lose the id of what is being started."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def last_lines(path: str, count: int = 10) -> str:
    """Returns the end of a log, indented to follow a message, or nothing if there is no log."""
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 4096, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    return "".join(f"\n  {line}" for line in lines[-count:])
