"""This module runs workers on machines that the user can log in to with SSH."""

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
from monarch.job._worker_job import Poller, last_lines

# These come after the user's own, since ssh takes the first value that it finds.
_OPTIONS = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=15", "ControlPath=none"]


class SSHJob(LoginJob):
    """This job keeps one `ssh` for each host on this machine. The host's worker ends with it."""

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
        self._ssh_args = [*map(os.fspath, ssh_args)]
        self._port = int(monarch_port)

    def _settings(self) -> object:
        return super()._settings(), self._python, self._ssh_args, self._port

    def _ssh(self, *words: str) -> list[str]:
        return ["ssh", *self._ssh_args, *(f"-o{option}" for option in _OPTIONS), "-T", *words]

    def _log(self, host: str) -> str:
        return os.path.join(self._folder, urllib.parse.quote(host, "@") + ".log")

    def _start_host(self, host: str) -> ProcessState:
        """Logs in, and passes the key through ssh's input, which ssh itself then keeps open."""
        settings = subprocess.run(self._ssh("-G", "--", host), capture_output=True, text=True)
        found = re.search("^hostname (.+)$", settings.stdout, re.MULTILINE)
        if not found:
            raise RuntimeError(f"ssh cannot log in to {host!r}: {settings.stderr.strip()}")
        remote = shlex.join([self._python, "-m", "monarch.job._node", "login", str(self._port)])
        self._make_folder()
        reading, writing = os.pipe()
        # Opened for writing too, the pipe never ends for ssh, even when this script has.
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
        identity, name = self._started[host]
        timeout_s = store.effective()["mesh_attach_config_timeout"]
        poller = Poller(timeout_s, "mesh_attach_config_timeout")
        while identity.is_alive():
            with open(self._log(host), errors="replace") as log:
                if found := re.search(r"listening on \S+(:\d+) with", log.read(1 << 20)):
                    return name + found[1]
            poller.pause(f"{host} has not started its worker{last_lines(log.name)}", quietly=True)
        raise RuntimeError(f"ssh to {host} has ended{last_lines(self._log(host))}")

    def _kill(self) -> None:
        super()._kill()
        shutil.rmtree(self._folder, ignore_errors=True)
