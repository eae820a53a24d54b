"""Jobs whose hosts are workers: their key, their attachment and their replacement."""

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
from monarch._runtime.network import key as _key
from monarch.actor import HostMesh, SupervisionError
from monarch.actor._workers import attach_with_key
from monarch.job._job import JobState, JobTrait, _attached, outcome

_POLL_S_MIN, _POLL_S_MAX = 0.02, 2.0


class WorkerJob(JobTrait):
    def __init__(self) -> None:
        super().__init__()
        #: The text of the job's own key. Without one, its workers have the user's.
        self._key_text: bytes | None = None
        self._folder = ""  # for this user alone, beside their own key

    @abstractmethod
    def _settings(self) -> object:
        """Equal for two jobs that can stand in for each other."""

    @abstractmethod
    def _start(self, client_script: str | None) -> None:
        """As `_create`, but if it raises, `_kill` is called."""

    @abstractmethod
    def _addresses(self) -> dict[str, list[str]]:
        """Waits until each host of each mesh has a worker that listens."""

    @abstractmethod
    def _replace(self, mesh: str, index: int) -> str:
        """Waits for a worker that listens, in place of a lost one. Each has its own thread."""

    def _relay(self, addresses: dict[str, list[str]]) -> str | None:
        """The one worker that this process can dial, if it cannot dial them all."""
        return None

    def _is_whole(self) -> bool:
        return not self._is_over()

    def _check(self, client_script: str | None) -> None:
        """Raises for what cannot be started, before anything is."""
        if client_script is not None:
            raise RuntimeError(
                f"a {type(self).__name__} cannot run a client script: call state() in that script"
            )

    def can_run(self, spec: JobTrait) -> bool:
        if not (isinstance(spec, WorkerJob) and type(spec).__name__ == type(self).__name__):
            return False
        return self.active and spec._settings() == self._settings() and self._is_whole()

    def _create(self, client_script: str | None) -> None:
        self._check(client_script)
        self._key_text = os.urandom(32).hex().encode()
        self._folder = os.path.join(
            os.path.dirname(_key.default_path()), "jobs", str(self._apply_id)
        )
        try:
            self._start(client_script)
        except BaseException:
            with contextlib.suppress(Exception):
                self._kill()
            raise

    def _key(self) -> _key.Key:
        return _key.derive(self._key_text, "the job's own") if self._key_text else _key.load(None)

    def _state(self) -> JobState:
        addresses, key = self._addresses(), self._key()
        via = None
        if relay := self._relay(addresses):
            via = attach_with_key([relay], [], key)
            _attached.setdefault(self.apply_id, []).append(via)
            _await(via)
        meshes = {
            name: attach_with_key([*own], [], key, functools.partial(self._replace, name), via)
            for name, own in addresses.items()
        }
        for mesh in meshes.values():
            _await(mesh)
        return JobState(meshes)

    def _make_folder(self) -> None:
        for folder in os.path.dirname(os.path.dirname(self._folder)), self._folder:
            os.makedirs(folder, mode=0o700, exist_ok=True)


def _await(hosts: HostMesh) -> None:
    if isinstance(error := outcome(hosts.initialized), SupervisionError):
        raise RuntimeError(str(error)) from None


def check_mesh(name: object, hosts: int) -> int:
    if not isinstance(name, str) or not name or name.startswith("_"):
        raise ValueError(f"a mesh's name is text that starts with no underscore, not {name!r}")
    if isinstance(hosts, bool) or not hasattr(hosts, "__index__") or hosts < 1:
        raise ValueError(f"the mesh {name!r} needs a whole number of hosts from 1, not {hosts!r}")
    return operator.index(hosts)


class Wait:
    """Paces a loop that polls a scheduler, and shows why it goes on."""

    def __init__(self, timeout_s: float | None, setting: str) -> None:
        self._began, self._timeout_s, self._setting = time.monotonic(), timeout_s, setting
        self._pause_s, self._shown = _POLL_S_MIN, ""

    def pause(self, reason: str, quietly: bool = False) -> None:
        """Raises `RuntimeError` when the time is up."""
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
    """Of a log, indented to follow a message. Empty if there is none."""
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 4096, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    return "".join(f"\n  {line}" for line in lines[-count:])
