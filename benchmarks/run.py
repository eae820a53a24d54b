"""Measures monarch-cpp, its peers and the floors, and judges the targets.

Writes results.md, results.json, the charts and every sample and log to build/bench/.
Exits with 1 if a workload failed. A missed target is reported, but is no error.
"""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Container, Mapping
from pathlib import Path

import chart
import isolation
import machine
import report
from results import Result, Run
from table import SECTIONS, SYSTEMS, WORKS, System, Work

ROOT = Path(__file__).resolve().parent.parent
OUTPUT = ROOT / "build" / "bench"
PAGE = ROOT / "docs" / "performance.md"
CHART_NAME = "performance-{}.svg"


def parse_arguments() -> argparse.Namespace:
    works, systems = [work.name for work in WORKS], [system.name for system in SYSTEMS]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--peers-python", type=os.path.abspath, help="a Python with requirements-peers.txt")
    add("--torchft-python", type=os.path.abspath, help="a Python with requirements-torchft.txt")
    add("--only", nargs="+", choices=works, default=works, metavar="WORK", help=", ".join(works))
    for name in SECTIONS:
        text = f"only the section {name}, and the others that are named"
        add(f"--{name}", action="append_const", const=name, dest="sections", help=text)
    add("--between-hosts", action="store_true", help="only the rows with several hosts")
    add("--systems", nargs="+", choices=systems, default=systems)
    add("--publish", action="store_true", help="put each whole section in docs/performance.md")
    add("--reuse", action="store_true", help="report the last run again, without measuring")
    arguments = parser.parse_args()
    arguments.only = [
        work.name
        for name in arguments.sections or SECTIONS
        for work in SECTIONS[name]
        if work.name in arguments.only and (work.between_hosts or not arguments.between_hosts)
    ]

    needed = {
        system
        for work in WORKS
        for system in SYSTEMS
        if work.name in arguments.only and system.name in arguments.systems
        if work.applies_to(system)
    }
    venvs = sorted({system.venv for system in needed if system.venv})
    arguments.pythons = {venv: getattr(arguments, f"{venv}_python") or "" for venv in venvs}
    lacking = [venv for venv in venvs if not os.access(arguments.pythons[venv], os.X_OK)]
    needs_mpich = any(system.name == "mpich" for system in needed)
    if arguments.reuse:
        if not (OUTPUT / "results.json").exists():
            parser.error(f"--reuse found no run in {OUTPUT}")
    elif lacking:
        parser.error(f"give a program as --{lacking[0]}-python, or see --systems")
    elif not (shutil.which("unshare") and shutil.which("setpriv")):
        parser.error("`unshare` or `setpriv` is missing: install util-linux")
    elif needs_mpich and not all(map(shutil.which, ("mpicc", "mpiexec", "mpichversion"))):
        parser.error("MPICH is missing: install mpich and libmpich-dev, or see --systems")
    if arguments.publish:
        if not whole_sections(dict.fromkeys(arguments.only, arguments.systems)):
            parser.error("--publish needs all the rows and systems of a section")
        for start, end in map(markers, SECTIONS):
            if not PAGE.exists() or end not in PAGE.read_text().partition(start)[2]:
                parser.error(f"--publish needs {start} and then {end} in {PAGE}")
    return arguments


def markers(section: str) -> tuple[str, str]:
    return f"<!-- {section}:start -->", f"<!-- {section}:end -->"


def whole_sections(systems_by_work: Mapping[str, Container[str]]) -> list[str]:
    return [
        name
        for name, section in SECTIONS.items()
        if all(
            system.name in systems_by_work.get(work.name, ())
            for work in section
            for system in filter(work.applies_to, SYSTEMS)
        )
    ]


def companions(work: Work, system: System, chosen: list[System]) -> list[System]:
    """The systems that take turns with `system` in one workload, and itself."""
    if not (work.scripts and work.takes_turns):
        return [system]
    place = work.script(system), system.venv
    return [other for other in chosen if (work.script(other), other.venv) == place]


def measure(works: list[str], systems: list[str], pythons: dict[str, str]) -> Run:
    """Goes row by row, so that the figures in a ratio are taken seconds apart."""
    run = Run(machine.describe(pythons), {})
    raw = OUTPUT / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    our_python = isolation.plain_python(OUTPUT / "venv")
    chosen = [system for system in SYSTEMS if system.name in systems]
    found: dict[tuple[str, str], Result] = {}
    for work in WORKS:
        for system in chosen:
            if work.name in works and work.applies_to(system):
                python = pythons.get(system.venv, our_python)
                start = time.monotonic()
                if (work.name, system.name) not in found:
                    found |= isolation.measure(work, companions(work, system, chosen), python, raw)
                result = found[work.name, system.name]
                run.results.setdefault(work.name, {})[system.name] = result
                outcome = f"{report.figures(work, result)} {result.error}"
                took_s = time.monotonic() - start
                print(f"{work.name:23}{system.name:14}[{took_s:3.0f} s] {outcome}", file=sys.stderr)
    return run


def publish(run: Run, texts: dict[str, str]) -> None:
    if not (sections := whole_sections(run.results)):
        sys.exit("Not published: this run has no whole section.")
    for name in sections:
        start, end = markers(name)
        before, _, rest = PAGE.read_text().partition(start)
        PAGE.write_text(f"{before}{start}\n{texts[name]}{end}{rest.partition(end)[2]}")
        shutil.copy(OUTPUT / CHART_NAME.format(name), PAGE.parent)
    print("Published:", *sections, file=sys.stderr)


def main() -> int:
    arguments = parse_arguments()
    if arguments.reuse:
        run = Run.load(OUTPUT / "results.json")
    else:
        run = measure(arguments.only, arguments.systems, arguments.pythons)
        if not run.results:
            sys.exit("Nothing to measure: the chosen works do not apply to the chosen systems.")
        run.save(OUTPUT / "results.json")
    texts = {}
    for name, section in SECTIONS.items():
        if any(work.name in run.results for work in section):
            texts[name] = report.markdown(run, section, CHART_NAME.format(name))
            chart.draw(run, section, OUTPUT / CHART_NAME.format(name))
    text = "\n".join(texts.values())
    (OUTPUT / "results.md").write_text(text)
    print(text)
    if arguments.publish:
        publish(run, texts)
    return int(any(result.error for row in run.results.values() for result in row.values()))


if __name__ == "__main__":
    sys.exit(main())
