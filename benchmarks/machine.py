"""The hardware and versions that a run's figures belong to."""

import datetime
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

_PRINT_VERSIONS = """
import importlib.metadata, platform, sys
found = {d.name: d.version for d in importlib.metadata.distributions()}
packages = [f"{name} {found[name]}" for name in sys.argv[1:] if name in found]
print(*packages, f"Python {platform.python_version()}", sep=", ")
"""


def describe(pythons: dict[str, str]) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    setup = {
        "Date": datetime.date.today().isoformat(),
        "Machine": f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'a CPU'} "
        f"({platform.machine()}), {memory_gib:.0f} GiB, Linux {platform.release()}",
        "Ours and the floors": _versions(sys.executable, "monarch-cpp", "torch"),
    }
    if "peers" in pythons:
        setup["Peers"] = _versions(pythons["peers"], "torchmonarch", "ray", "torch")
    if "torchft" in pythons:
        setup["TorchFT"] = _versions(pythons["torchft"], "torchft", "torch")
    if shutil.which("mpichversion"):
        lines = subprocess.check_output(["mpichversion", "--version", "--device"], text=True)
        setup["MPICH"] = ", ".join(line.split()[-1] for line in lines.splitlines())
    return setup


def _versions(python: str, *packages: str) -> str:
    return subprocess.check_output([python, "-c", _PRINT_VERSIONS, *packages], text=True).strip()
