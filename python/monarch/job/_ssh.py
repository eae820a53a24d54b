"""Workers on machines that the user can log in to."""

import os
import re
import shlex
import shutil
import subprocess
import urllib.parse
from collections.abc import Sequence

from monarch._settings import store
from monarch.job import _processes
from monarch.job._login import LoginJob, ProcessState
from monarch.job._worker_job import Wait, last_lines

# After the user's own, since ssh takes the first value that it finds.
_OPTIONS = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=15", "ControlPath=none"]


class SSHJob(LoginJob):
    """One `ssh` for each host stays on this machine, and its worker ends when it does."""

    _delivers_key = True

    def __init__(
        self,
        python_exe: str = "python",
        ssh_args: Sequence[str] = (),
        monarch_port: int = 22222,
        transport: str = "tcp",
    ) -> None:
        super().__init__()
        if transport not in ("tcp", "tls"):
            raise ValueError(f'transport is "tcp", which is always encrypted, not {transport!r}')
        if isinstance(ssh_args, str):
            raise TypeError(f"ssh_args takes a list of words, such as {shlex.split(ssh_args)}")
        # A login starts in the home folder, and the path is quoted.
        self._python = re.sub("^~/", "./", os.fspath(python_exe))
        self._ssh_args, self._port = [*map(os.fspath, ssh_args)], int(monarch_port)

    def _settings(self) -> object:
        return super()._settings(), self._python, self._ssh_args, self._port

    def _ssh(self, *words: str) -> list[str]:
        return ["ssh", *self._ssh_args, *(f"-o{option}" for option in _OPTIONS), "-T", *words]

    def _log(self, host: str) -> str:
        return os.path.join(self._folder, urllib.parse.quote(host, "@") + ".log")

    def _start_host(self, host: str) -> ProcessState:
        """The key goes through ssh's input, which ssh itself then keeps open."""
        settings = subprocess.run(self._ssh("-G", "--", host), capture_output=True, text=True)
        if not (found := re.search("^hostname (.+)$", settings.stdout, re.MULTILINE)):
            raise RuntimeError(f"ssh cannot log in to {host!r}: {settings.stderr.strip()}")
        remote = shlex.join([self._python, "-m", "monarch.job._node", "login", str(self._port)])
        self._make_folder()
        reading, writing = os.pipe()
        with (
            open(reading),
            open(writing),
            open(f"/proc/self/fd/{reading}", "r+b", buffering=0) as endless,
            open(self._log(host), "wb") as log,
        ):
            endless.write(b"%s\n" % self._key_text)
            login = _processes.start_detached(
                self._ssh("--", host, remote), stdin=endless, stdout=log, stderr=log
            )
        name = f"[{found[1]}]" if ":" in found[1] else found[1]
        return ProcessState(login.pid, f"tcp://{name}")

    def _address(self, host: str) -> str:
        mark, name = self._started[host]
        wait = Wait(store.effective()["mesh_attach_config_timeout"], "mesh_attach_config_timeout")
        while mark.is_alive():
            with open(self._log(host), errors="replace") as log:
                if found := re.search(r"listening on \S+(:\d+) with", log.read(1 << 20)):
                    return name + found[1]
            wait.pause(f"{host} has not started its worker{last_lines(log.name)}", quietly=True)
        raise RuntimeError(f"ssh to {host} has ended{last_lines(self._log(host))}")

    def _kill(self) -> None:
        super()._kill()
        shutil.rmtree(self._folder, ignore_errors=True)
