"""Every rank's Python stacks, with equal ones together."""

import itertools
import json
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from monarch._inspection.client.formatting import listed, numbers
from monarch._inspection.client.probe import Job, Survey
from monarch._native import Finding, Inspect, Topic

Frame = tuple[str, int, str]
_MACHINERY = re.compile(
    r"/monarch/(actor/|_\w+\.py|insight/)"
    r"|/python3[^/]*/((threading|selectors|contextlib|queue|runpy)\.py|asyncio/|concurrent/)"
    r"|^<frozen runpy>"
)
_SILENCES = {
    "running": "does not answer",
    "suspended": "is stopped by a signal",
    "starting": "is starting",
}


def gather(job: Job) -> Survey:
    return job.survey(Inspect(Topic.PROCS, question='{"ask": "stacks"}', wants_stacks=True))


def as_text(
    job: Job, survey: Survey, wanted: Callable[[Finding], bool], everything: bool = False
) -> str:
    """The rarest come first. `everything` includes the runtime's frames and idle threads."""
    alike: dict[tuple[str, tuple[Frame, ...]], dict[str, list[int]]] = {}
    for finding in filter(wanted, survey.findings):
        for label, frames in _threads(finding):
            own = tuple(f for f in frames if everything or not _MACHINERY.search(f[0]))
            is_ours = label.startswith("monarch-") and all("/monarch/" in f[0] for f in own)
            if everything or not frames or (own and not is_ours):
                ranks = alike.setdefault((label, own), defaultdict(list))
                ranks[survey.name_of(finding)].append(finding.rank)
    parts = []
    for (label, own), ranks in sorted(
        alike.items(), key=lambda item: sum(map(len, item[1].values()))
    ):
        who = ", ".join(m if m == "controller" else f"{m}[{numbers(r)}]" for m, r in ranks.items())
        lines = [f"{who}: {label}"]
        for (file, line, function), run in itertools.groupby(own):
            lines.append(f'  File "{file}", line {line}, in {function}')
            if source := linecache.getline(os.path.join(job.directory, file), line).strip():
                lines.append(f"    {source}")
            if repeats := len(list(run)) - 1:
                lines.append(f"  [the same, {repeats} more times]")
        parts.append("\n".join(lines))
    if silent := [host.index for host in survey.hosts.values() if host.state == "silent"]:
        parts.append(f"{listed('host', silent)}: no answer")
    return "\n\n".join(parts) or "No thread is running the program's code."


def _threads(finding: Finding) -> Iterator[tuple[str, list[Frame]]]:
    if not finding.inside:
        if why := _SILENCES.get(json.loads(finding.outside)["state"]):
            yield why, []
        return
    inside = json.loads(finding.inside)
    actors = {each["id"]: f"actor {each['name']}" for each in inside["threads"]}
    stacks: Any = _parsed(finding.data) if inside["silent"] else json.loads(finding.data or "[]")
    for each in stacks if isinstance(stacks, list) else ():
        label = actors.get(each["id"]) or each["name"]
        label += ", a task that waits" * ("task" in each) + " (the GIL is held)" * inside["silent"]
        if each["frames"]:
            yield label, [(file, line, function) for file, line, function in each["frames"]]


def _parsed(dump: bytes) -> Any:
    """From Python's fault handler, which writes the innermost frame first, in ASCII."""
    stacks = []
    for ident, text in re.findall(r"[Tt]hread (0x[0-9a-f]+) .*\n((?:  .*\n)*)", dump.decode()):
        frames = re.findall(r'  File "(.*)", line (\d+) in (.*)', text)
        frames = [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in frames]
        stacks.append({"id": int(ident, 16), "name": "a thread", "frames": frames[::-1]})
    return stacks


def _unescaped(text: str) -> str:
    escapes = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}"
    return re.sub(escapes, lambda found: chr(int(found[0][2:], 16)), text)
