"""This module runs the checks of `monarch doctor` on all hosts, compares them, and prints them."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import click

from monarch._runtime.network import key
from monarch._runtime.network.addresses import to_dial
from monarch.actor import this_host
from monarch.cli import _host_checks
from monarch.cli._errors import one_line
from monarch.cli._host_checks import ABSENT, TOOL_TIMEOUT_S, Finding, HostChecks, Level, Topic
from monarch.job import (
    DEFAULT_JOB_PATH,
    AttachedHost,
    HostTarget,
    MissingHost,
    attach_each_host,
    contexts,
)

_COLOURS = {Level.OK: "green", Level.WARNING: "yellow", Level.FAULT: "red"}
_RANGES_SHOWN_MAX = 4  # on a line that finds nothing wrong

#: The name of a host, and what was found there.
HostFinding = tuple[str, Finding]


def targets_to_check(workers: Sequence[str], timeout_s: float) -> list[HostTarget]:
    """Returns the `workers`, or else the running job's hosts, or else this machine."""
    if workers:
        own_key = key.load(None)
        addresses = dict.fromkeys(map(to_dial, workers))
        return [AttachedHost.at(address, address, own_key) for address in addresses]
    if job := contexts.saved_job(DEFAULT_JOB_PATH):
        return attach_each_host(job, timeout_s)
    return [AttachedHost("this machine", this_host())]


def check_hosts(targets: list[HostTarget], timeout_s: float) -> Iterator[HostFinding]:
    """Checks all hosts at the same time, and then checks them against each other."""
    started = []
    for target in targets:
        if isinstance(target, MissingHost):
            reason = target.reason if isinstance(target.reason, str) else one_line(target.reason)
            fix = "`monarch kill`, and start the job anew; a running script replaces a lost host"
            yield target.name, Finding(Topic.NETWORK, Level.FAULT, reason, fix)
        else:
            checks = target.mesh.spawn_procs(name="doctor").spawn("checks", HostChecks)
            started.append((target, target.mesh.initialized, checks, checks.run.call_one()))
    deadline = time.monotonic() + timeout_s + TOOL_TIMEOUT_S
    versions = {}
    on_network = []
    for host, attached, checks, answer in started:
        fix = "start the worker there, open its port, and give it this key and this Python version"
        try:
            attached.get(max(deadline - time.monotonic(), 0))
            fix = "install this version of monarch-cpp for the worker's Python, and restart it"
            versions[host.name], findings = answer.get(max(deadline - time.monotonic(), 0))
        except Exception as error:
            yield host.name, Finding(Topic.NETWORK, Level.FAULT, _describe(error, host), fix)
            continue
        yield host.name, Finding(Topic.NETWORK, Level.OK, "it answers, and starts procs")
        for finding in findings:
            yield host.name, finding
        if host.address.startswith("tcp://"):
            on_network.append((host, checks))
    yield from _compare_versions(versions)
    if len(on_network) > 1:
        yield from _check_ring(on_network, timeout_s)


def show(findings: Iterable[HostFinding]) -> bool:
    """Prints each finding once, with all hosts that have it. Returns whether any is a fault."""
    names: defaultdict[Finding, list[str]] = defaultdict(list)
    for name, finding in findings:
        names[finding].append(name)
    for finding in sorted(names, key=lambda each: list(Topic).index(each.topic)):
        hosts = _fold_names(
            names[finding], _RANGES_SHOWN_MAX if finding.level is Level.OK else None
        )
        level = click.style(f"{finding.level.value:8}", fg=_COLOURS[finding.level])
        click.echo(f"{level}{finding.topic.value:9}{hosts}: {finding.text}")
        if finding.fix:
            click.echo(f"{'':17}fix: {finding.fix}")
    return any(finding.level is Level.FAULT for finding in names)


def _describe(error: Exception, host: AttachedHost) -> str:
    """Leaves the host's address out, so that hosts with the same fault share a line."""
    text = " ".join(one_line(error).split()).rpartition("attach failed: ")[2]
    return text.replace(f"host 0 ({host.address})", "it")


def _check_ring(
    hosts: list[tuple[AttachedHost, HostChecks]], timeout_s: float
) -> Iterator[HostFinding]:
    """Has each host dial the worker of the next."""
    dials = []
    for index, (host, checks) in enumerate(hosts):
        peer, _ = hosts[(index + 1) % len(hosts)]
        dials.append((host, peer, checks.dial.call_one(peer.address, timeout_s)))
    for host, peer, dial in dials:
        if cause := dial.exception(2 * timeout_s + 1) or dial.get():
            text = f"it cannot reach {peer.name}: {cause}"
            fix = "open that port between the hosts; more than 8 cannot do without it"
            yield host.name, Finding(Topic.NETWORK, Level.WARNING, text, fix)


def _compare_versions(by_host: dict[str, dict[str, str]]) -> Iterator[HostFinding]:
    """Requires this machine's version of monarch-cpp, and of torch the one that most hosts have."""
    ours = _host_checks.versions()["monarch-cpp"]
    releases = {name: versions["torch"].partition("+")[0] for name, versions in by_host.items()}
    installed = [release for release in releases.values() if release != ABSENT]
    usual = statistics.mode(installed) if installed else ABSENT
    for name, versions in by_host.items():
        text = ", ".join(f"{package} {version}" for package, version in versions.items())
        if versions["monarch-cpp"] != ours:
            fix = f"install monarch-cpp {ours}, which this machine has"
            yield name, Finding(Topic.VERSIONS, Level.FAULT, text, fix)
        elif releases[name] != usual:
            level = Level.WARNING if releases[name] == ABSENT else Level.FAULT
            fix = f"install torch {usual}, which other hosts have"
            yield name, Finding(Topic.VERSIONS, level, text, fix)
        else:
            yield name, Finding(Topic.VERSIONS, Level.OK, text)


@dataclass
class _NameRange:
    """These are names with one stem and consecutive numbers. A name without a number is alone."""

    first_name: str
    stem: str
    numbers: list[str]

    def is_followed_by(self, stem: str, number: str) -> bool:
        last = self.numbers[-1]
        return bool(last and number) and stem == self.stem and int(last) + 1 == int(number)

    def __str__(self) -> str:
        if len(self.numbers) == 1:
            return self.first_name
        return f"{self.stem}[{self.numbers[0]}-{self.numbers[-1]}]"


def _fold_names(names: list[str], ranges_max: int | None) -> str:
    """Writes consecutive names as ranges, such as node[1-3]."""
    ranges: list[_NameRange] = []
    for name in names:
        found = re.fullmatch(r"([\w.@-]*?)\[?(\d+)\]?", name)
        stem, number = found.groups() if found else (name, "")
        if ranges and ranges[-1].is_followed_by(stem, number):
            ranges[-1].numbers.append(number)
        else:
            ranges.append(_NameRange(name, stem, [number]))
    shown = ranges[:ranges_max]
    text = ", ".join(map(str, shown))
    hidden = len(names) - sum(len(each.numbers) for each in shown)
    return f"{text} and {hidden} more" if hidden else text
