"""Measures monarch-cpp, torchmonarch, Ray, Gloo, MPICH and the floors, and judges the targets.

Writes results.md, results.json, performance.svg and every sample and log to build/bench/.
Exits with 1 if a workload failed. A missed target is reported, but is no error.
"""

import argparse
import os
import shutil
import sys
import time
from pathlib import Path

import chart
import isolation
import machine
import report
from results import Result, Run
from table import SYSTEMS, WORKS, System, Work, data_plane

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "build" / "bench"
PAGE = ROOT / "docs" / "performance.md"
CHART_NAME = "performance.svg"
START, END = "<!-- bench:start -->", "<!-- bench:end -->"


def parse_arguments() -> argparse.Namespace:
    works, systems = [work.name for work in WORKS], [system.name for system in SYSTEMS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peers-python", type=os.path.abspath, help="a Python with requirements-peers.txt")
    add("--only", nargs="+", choices=works, default=works, metavar="WORK", help=", ".join(works))
    add("--between-hosts", action="store_true", help="only the rows with several hosts")
    add("--data-plane", action="store_true", help="only collectives and one-sided transfers")
    add("--systems", nargs="+", choices=systems, default=systems)
    add("--publish", action="store_true", help="update docs/performance.md and its chart")
    add("--reuse", action="store_true", help="report the last run again, without measuring")
    arguments = parser.parse_args()
    if arguments.between_hosts:
        arguments.only = [w.name for w in WORKS if w.between_hosts and w.name in arguments.only]
    if arguments.data_plane:
        arguments.only = [w.name for w in data_plane.WORKS if w.name in arguments.only]

    needed = {
        system
        for work in WORKS
        for system in SYSTEMS
        if work.name in arguments.only and system.name in arguments.systems
        if work.applies_to(system)
    }
    needs_peers = any(system.is_peer for system in needed)
    needs_mpich = any(system.name == "mpich" for system in needed)
    if arguments.reuse:
        if not (OUTPUT / "results.json").exists():
            parser.error(f"--reuse found no run in {OUTPUT}")
    elif needs_peers and not arguments.peers_python:
        parser.error("give --peers-python, or leave the peers out with --systems ours floor")
    elif arguments.peers_python and not os.access(arguments.peers_python, os.X_OK):
        parser.error(f"--peers-python: {arguments.peers_python} is not a program")
    elif not (shutil.which("unshare") and shutil.which("setpriv")):
        parser.error("`unshare` or `setpriv` is missing: install util-linux")
    elif needs_mpich and not all(map(shutil.which, ("mpicc", "mpiexec", "mpichversion"))):
        parser.error("MPICH is missing: install mpich and libmpich-dev, or see --systems")
    if arguments.publish:
        if (set(arguments.only), set(arguments.systems)) != (set(works), set(systems)):
            parser.error("--publish needs a whole run: choose no rows and no systems")
        if not PAGE.exists() or END not in PAGE.read_text().partition(START)[2]:
            parser.error(f"--publish needs {START} and then {END} in {PAGE}")
    return arguments


def companions(work: Work, system: System, chosen: list[System]) -> list[System]:
    """The systems that take turns with `system` in one workload, and itself."""
    if not work.scripts:
        return [system]
    place = work.script(system), system.is_peer
    return [other for other in chosen if (work.script(other), other.is_peer) == place]


def measure(works: list[str], systems: list[str], peers_python: str | None) -> Run:
    """Goes row by row, so that the figures in a ratio are taken seconds apart."""
    run = Run(machine.describe(peers_python), {})
    raw = OUTPUT / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    our_python = isolation.plain_python(OUTPUT / "venv")
    chosen = [system for system in SYSTEMS if system.name in systems]
    found: dict[tuple[str, str], Result] = {}
    for work in WORKS:
        for system in chosen:
            if work.name in works and work.applies_to(system):
                python = peers_python if system.is_peer and peers_python else our_python
                start = time.monotonic()
                if (work.name, system.name) not in found:
                    found |= isolation.measure(work, companions(work, system, chosen), python, raw)
                result = found[work.name, system.name]
                run.results.setdefault(work.name, {})[system.name] = result
                outcome = f"{report.figures(work, result)} {result.error}"
                took_s = time.monotonic() - start
                print(f"{work.name:23}{system.name:13}[{took_s:3.0f} s] {outcome}", file=sys.stderr)
    return run


def publish(run: Run, text: str) -> None:
    for work in WORKS:
        for system in filter(work.applies_to, SYSTEMS):
            if system.name not in run.results.get(work.name, {}):
                sys.exit(f"Not published: this run left out {work.name} on {system.name}.")
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(f"{before}{START}\n{text}{END}{rest.partition(END)[2]}")
    shutil.copyfile(OUTPUT / CHART_NAME, PAGE.with_name(CHART_NAME))


def main() -> int:
    arguments = parse_arguments()
    if arguments.reuse:
        run = Run.load(OUTPUT / "results.json")
    else:
        run = measure(arguments.only, arguments.systems, arguments.peers_python)
        if not run.results:
            sys.exit("Nothing to measure: the chosen works do not apply to the chosen systems.")
        run.save(OUTPUT / "results.json")
    text = report.markdown(run, CHART_NAME)
    (OUTPUT / "results.md").write_text(text)
    chart.draw(run, OUTPUT / CHART_NAME)
    print(text)
    if arguments.publish:
        publish(run, text)
    return int(any(result.error for row in run.results.values() for result in row.values()))


if __name__ == "__main__":
    sys.exit(main())
