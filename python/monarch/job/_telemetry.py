"""This module runs `monarch dashboard` beside a script, in a process of its own."""

import json
import os
import sys
from dataclasses import dataclass
from typing import Any

from monarch._runtime.process import Process
from monarch._runtime.process import current as current_process

_TIMEOUT_S = 60
_urls: dict[Process, str] = {}


@dataclass
class TelemetryConfig:
    """These are the settings of `JobTrait.enable_telemetry`."""

    retention_secs: float = 3600
    include_dashboard: bool = False
    dashboard_port: int = 8265
    snapshot_interval_secs: float = 30.0  # has no effect: the dashboard looks once a second


@dataclass
class MeshAdminConfig:
    """These are the settings of `JobTrait.enable_admin`."""

    admin_addr: str | None = None  # only its port is used

    def __post_init__(self) -> None:
        if self.admin_addr and not self.admin_addr.rpartition(":")[2].isdecimal():
            raise ValueError(
                f"admin_addr must end in a port, as 127.0.0.1:1729 does, not {self.admin_addr!r}"
            )


@dataclass(repr=False)
class QueryClient:
    """This client runs SQL queries on the history that the dashboard keeps."""

    _url: str

    def query(self, sql: str) -> dict[str, Any]:
        """Returns the `columns`, and the `rows` as dicts. Raises `ValueError` for a bad query."""
        import http.client

        _, _, host, path = self._url.split("/", 3)
        connection = http.client.HTTPConnection(host, timeout=_TIMEOUT_S)
        try:
            connection.request("POST", f"/{path}/query", sql.encode())
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status != 200:
            raise ValueError(text)
        return dict(json.loads(text))


def dashboard_for(
    telemetry: TelemetryConfig | None, admin: MeshAdminConfig | None
) -> dict[str, Any]:
    """Starts the dashboard unless it runs, and returns the attributes to set on a `JobState`."""
    process = current_process()
    if process not in _urls:
        port = 0
        if telemetry and telemetry.include_dashboard:
            port = telemetry.dashboard_port
        elif admin and admin.admin_addr:
            port = int(admin.admin_addr.rpartition(":")[2])
        _urls[process] = _start(process, port, (telemetry or TelemetryConfig()).retention_secs)
    url = _urls[process]
    found: dict[str, Any] = {"admin_url": f"{url}/status"}
    if telemetry:
        client = QueryClient(url)
        found |= {"telemetry_url": url, "query_engine_client": client, "query_engine": client}
        found["dashboard_url"] = f"{url}/" if telemetry.include_dashboard else None
    return found


def _start(process: Process, port: int, retention_s: float) -> str:
    import subprocess

    options = f"--job={os.getpid()}", f"--port={port}", f"--retention={retention_s}"
    command = [sys.executable, "-m", "monarch", "dashboard", *options]
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, cwd="/", start_new_session=True
    )

    def end() -> None:
        child.kill()
        child.wait()

    process.before_closing.append(end)
    assert child.stdout
    with child.stdout:
        if url := child.stdout.readline().decode().strip():
            return url.removesuffix("/")
    raise RuntimeError(f"the dashboard could not start, and exited with status {child.wait()}")
