"""Runs one work on one system, in fresh processes that reach nothing and leave nothing.

The network namespace has only loopback, the host is named for it, and /dev/shm is private. When the
workload ends, times out or loses this process, the kernel ends everything left in its PID
namespace, so no daemon of one system runs during the next one's turn.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

from results import Result
from table import WORKS, System, Work

WORKLOADS = Path(__file__).resolve().parent / "workloads"


def plain_python(directory: Path) -> str:
    """This interpreter with its packages, but without the code in their `.pth` files.

    The development tools bring such files, and they slow the start of every interpreter.
    """
    venv.create(directory, clear=True, symlinks=True)
    package = importlib.util.find_spec("monarch")
    assert package is not None and package.origin is not None
    installed = [path for path in sys.path if path.endswith("-packages")]
    paths = [str(Path(package.origin).parents[1]), *installed]
    (site_packages,) = directory.glob("lib/python*/site-packages")
    (site_packages / "packages.pth").write_text("\n".join(paths))
    return str(directory / "bin" / "python")


def isolated(*command: str) -> list[str]:
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    # The shell stays as process 1, which has signal and reaping rules that a workload must not get.
    script = (
        'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && mount -t tmpfs tmpfs /dev/shm && '
        'hostname localhost && "$@"; exit $?'
    )
    unshare = ["unshare", *as_root, *namespaces, "sh", "-c", script, "sh"]
    return ["setpriv", "--pdeathsig", "KILL", *unshare, *command]


def measure(
    work: Work, systems: list[System], python: str, directory: Path
) -> dict[tuple[str, str], Result]:
    """Results by row and system, for all rows that share the workload.

    The systems share a script. Its log and samples go to `directory`.
    """
    outcome = _run(work, systems, python, directory)

    def result(row: str, system: str) -> Result:
        if isinstance(outcome, Result):
            return outcome
        if work.scripts:
            cell = outcome[system][row]
            return Result.of(**cell) if isinstance(cell, dict) else Result.of(cell)
        return Result.of(outcome[row] if work.shared_workload else outcome)

    return {
        (row.name, system.name): result(row.name, system.name)
        for row in WORKS
        for system in systems
        if row.workload == work.workload and row.applies_to(system)
    }


def _run(work: Work, systems: list[System], python: str, directory: Path) -> Any:
    """What the workload returned, or a `Result` that says why it failed."""
    names = "+".join(system.name for system in systems)
    log = directory / f"{work.workload}.{names}.log"
    samples = log.with_suffix(".json")
    samples.unlink(missing_ok=True)
    script = WORKLOADS / work.script(systems[0])
    command = isolated(python, str(script), work.workload, str(samples))
    with tempfile.TemporaryDirectory(prefix="bench") as scratch, log.open("w") as output:
        environment = {
            **os.environ,
            **work.environment,
            "BENCH_SYSTEM": names,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
            "HOME": scratch,
            "MONARCH_KEY_FILE": f"{scratch}/key",
            "PYTHONDONTWRITEBYTECODE": "",  # or a checkout would be compiled at every start
            "PYTHONPATH": f"{WORKLOADS}:{WORKLOADS.parent}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # at the default of 15, its workers starve on busy cores
            "TMPDIR": scratch,
        }
        try:
            status = subprocess.run(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=work.timeout_s,
            ).returncode
        except subprocess.TimeoutExpired:
            return _failure("still running", f"after {work.timeout_s} s", samples)
    if status != 0 or not samples.exists():
        return _failure(f"exit status {status}", _cause(log.read_text(errors="replace")), samples)
    return json.loads(samples.read_text())


def _failure(outcome: str, cause: str, samples: Path) -> Result:
    stage = " (it had finished measuring)" if samples.exists() else ""
    return Result(error=f"{outcome}{stage}: {cause}")


def _cause(output: str) -> str:
    """The last exception in `output`, or else its last line."""
    lines = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", output, re.MULTILINE)
    return (lines or output.strip().splitlines() or ["no output"])[-1][:200]
