"""`monarch doctor`: checks each host, and says how to fix what it finds."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from monarch.cli._errors import one_line, reported

if TYPE_CHECKING:
    from monarch.cli._host_checks import Finding
    from monarch.cli._host_targets import HostTarget

_TOPICS = "network", "versions", "limits", "GPUs", "RDMA"
_COLOURS = {"ok": "green", "warning": "yellow", "FAULT": "red"}
_NAMES_SHOWN_MAX = 4  # on a line that finds nothing wrong


@click.command()
@click.option("--worker", "workers", multiple=True, metavar="ADDRESS", help="Check this worker.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.1, 3600),
    default=10,
    show_default=True,
    help="Seconds for a host to answer.",
)
@reported()
def doctor(workers: tuple[str, ...], timeout: float) -> None:
    """Check the network, versions, limits, GPUs and RDMA of each host.

    The hosts are the given workers, or those of the running job, or else this machine.
    """
    from monarch.cli import _host_targets
    from monarch.cli.contexts import saved_job
    from monarch.config import configure
    from monarch.job import DEFAULT_JOB_PATH

    configure(mesh_attach_config_timeout=f"{round(timeout * 1000)}ms")
    if workers:
        patients = _host_targets.workers(list(workers))
    elif job := saved_job(DEFAULT_JOB_PATH):
        patients = _host_targets.of_job(job, timeout)
    else:
        patients = _host_targets.this_machine()
    names: defaultdict[Finding, list[str]] = defaultdict(list)
    for name, finding in _examine(patients, timeout):
        names[finding].append(name)
    for finding in sorted(names, key=lambda each: _TOPICS.index(each.topic)):
        topic, level, text, fix = finding
        who = _folded(names[finding], _NAMES_SHOWN_MAX if level == "ok" else None)
        click.echo(f"{click.style(f'{level:8}', fg=_COLOURS[level])}{topic:9}{who}: {text}")
        if fix:
            click.echo(f"{'':17}fix: {fix}")
    sys.exit(int(any(finding.level == "FAULT" for finding in names)))


def _examine(patients: "list[HostTarget]", timeout_s: float) -> "Iterator[tuple[str, Finding]]":
    from monarch.cli._host_checks import TOOL_TIMEOUT_S, Finding, HostChecks

    visits = []
    for patient in patients:
        if isinstance(patient.host, str):
            fix = "`monarch kill`, and start the job anew; a running script replaces a lost host"
            yield patient.name, Finding("network", "FAULT", patient.host, fix)
        else:
            examiner = patient.host.spawn_procs(name="doctor").spawn("examiner", HostChecks)
            visits.append(
                (patient, patient.host.initialized, examiner, examiner.examine.call_one())
            )
    deadline, reached, versions = time.monotonic() + timeout_s + TOOL_TIMEOUT_S, [], {}
    for (name, _, address), attached, examiner, answer in visits:
        fix = "start the worker there, open its port, and give it this key and this Python version"
        try:
            attached.get(max(deadline - time.monotonic(), 0))
            fix = "install this version of monarch-cpp for the worker's Python, and restart it"
            versions[name], findings = answer.get(max(deadline - time.monotonic(), 0))
        except Exception as error:
            text = " ".join(one_line(error).split()).rpartition("attach failed: ")[2]
            text = text.replace(f"host 0 ({address})", "it")  # so that like hosts fold
            yield name, Finding("network", "FAULT", text, fix)
            continue
        yield name, Finding("network", "ok", "it answers, and starts procs")
        yield from ((name, finding) for finding in findings)
        if address.startswith("tcp://"):
            reached.append((name, address, examiner))
    yield from _compare(versions)
    ring = zip(reached, reached[1:] + reached[:1], strict=True) if len(reached) > 1 else ()
    for name, to, dialling in [(a[0], b[0], a[2].dial.call_one(b[1], timeout_s)) for a, b in ring]:
        if cause := dialling.exception(2 * timeout_s + 1) or dialling.get():
            fix = "open that port between the hosts; more than 8 cannot do without it"
            yield name, Finding("network", "warning", f"it cannot reach {to}: {cause}", fix)


def _compare(found: dict[str, dict[str, str]]) -> "Iterator[tuple[str, Finding]]":
    """Our own version must be this machine's. Torch's must only agree among the hosts."""
    from statistics import mode

    from monarch.cli._host_checks import Finding, versions

    def release(own: dict[str, str]) -> str:
        return own["torch"].partition("+")[0]

    ours = versions()["monarch-cpp"]
    usual = mode([release(own) for own in found.values() if release(own) != "absent"] or ["absent"])
    for name, own in found.items():
        text = ", ".join(f"{package} {version}" for package, version in own.items())
        if own["monarch-cpp"] != ours:
            fix = f"install monarch-cpp {ours}, which this machine has"
            yield name, Finding("versions", "FAULT", text, fix)
        elif release(own) != usual:
            fix = f"install torch {usual}, which other hosts have"
            yield (
                name,
                Finding("versions", "warning" if release(own) == "absent" else "FAULT", text, fix),
            )
        else:
            yield name, Finding("versions", "ok", text)


def _folded(names: list[str], most: int | None) -> str:
    """As in node[1-3]."""
    runs: list[list[tuple[str, str, str]]] = []
    for name in names:
        found = re.fullmatch(r"([\w.@-]*?)\[?(\d+)\]?", name)
        stem, number = found.groups() if found else (name, "")
        last = runs[-1][-1] if runs else ("", "", "")
        if number and last[2] and last[1] == stem and int(last[2]) + 1 == int(number):
            runs[-1].append((name, stem, number))
        else:
            runs.append([(name, stem, number)])
    shown = [f"{r[0][1]}[{r[0][2]}-{r[-1][2]}]" if len(r) > 1 else r[0][0] for r in runs[:most]]
    more = len(names) - sum(map(len, runs[:most]))
    return ", ".join(shown) + (f" and {more} more" if more else "")
