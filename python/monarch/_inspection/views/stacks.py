"""`monarch stacks` shows every rank's Python stacks, with equal ones together."""

import itertools
import json
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from monarch._inspection.client.formatting import listed, numbers
from monarch._inspection.client.job_client import JobClient, JsonObject, Survey
from monarch._inspection.client.kinds import HostReachability, ProcState
from monarch._inspection.protocol import Question
from monarch._native import Inspect, InspectionResult, Topic

#: A frame is a file, a line and a function.
Frame = tuple[str, int, str]

_STACKS_QUESTION = json.dumps({"ask": Question.STACKS})
# Frames in these files only carry the program's code. Other hosts have other installation paths.
_RUNTIME_FILES = re.compile(
    r"/monarch/((actor|_base|_inspection|_proc|_runtime|_settings)/|_\w+\.py)"
    r"|/python3[^/]*/((threading|selectors|contextlib|queue|runpy)\.py|asyncio/|concurrent/)"
    r"|^<frozen runpy>"
)
# These say why a proc in that state has given no stacks.
_REASONS_FOR_SILENCE = {
    ProcState.RUNNING: "does not answer",
    ProcState.SUSPENDED: "is stopped by a signal",
    ProcState.STARTING: "is starting",
}


def gather(job: JobClient) -> Survey:
    return job.survey(Inspect(Topic.PROCS, question=_STACKS_QUESTION, wants_stacks=True))


def as_text(
    job: JobClient,
    survey: Survey,
    wanted: Callable[[InspectionResult], bool],
    everything: bool = False,
) -> str:
    """Formats the stacks, the rarest first. `everything` adds our own frames and idle threads."""
    # Each thread's label and stack leads to the ranks that have it, by mesh.
    alike: dict[tuple[str, tuple[Frame, ...]], dict[str, list[int]]] = {}
    for result in filter(wanted, survey.results):
        for label, frames in _threads(result):
            shown = tuple(f for f in frames if everything or not _RUNTIME_FILES.search(f[0]))
            is_ours = label.startswith("monarch-") and all("/monarch/" in f[0] for f in shown)
            if everything or not frames or (shown and not is_ours):
                ranks = alike.setdefault((label, shown), defaultdict(list))
                ranks[survey.mesh_name(result)].append(result.rank)
    rarest_first = sorted(alike.items(), key=lambda item: sum(map(len, item[1].values())))
    paragraphs = []
    for (label, shown), ranks in rarest_first:
        names = [
            mesh if mesh == "controller" else f"{mesh}[{numbers(ranks[mesh])}]" for mesh in ranks
        ]
        lines = [f"{', '.join(names)}: {label}", *_traceback_lines(shown, job.directory)]
        paragraphs.append("\n".join(lines))
    if silent := [
        host.index for host in survey.hosts.values() if host.state is HostReachability.SILENT
    ]:
        paragraphs.append(f"{listed('host', silent)}: no answer")
    return "\n\n".join(paragraphs) or "No thread is running the program's code."


def _traceback_lines(frames: tuple[Frame, ...], directory: str) -> Iterator[str]:
    for (file, line, function), equal_frames in itertools.groupby(frames):
        yield f'  File "{file}", line {line}, in {function}'
        if source := linecache.getline(os.path.join(directory, file), line).strip():
            yield f"    {source}"
        if repeats := len(list(equal_frames)) - 1:
            yield f"  [the same, {repeats} more times]"


def _threads(result: InspectionResult) -> Iterator[tuple[str, list[Frame]]]:
    """Gives a label and the frames of each thread and task, or else a reason without frames."""
    if not result.inside:
        state = ProcState(json.loads(result.outside)["state"])
        if state in _REASONS_FOR_SILENCE:
            yield _REASONS_FOR_SILENCE[state], []
        return
    runtime_answer = json.loads(result.inside)
    is_gil_held = runtime_answer["silent"]
    actors = {thread["id"]: f"actor {thread['name']}" for thread in runtime_answer["threads"]}
    stacks = _parse_dump(result.data) if is_gil_held else json.loads(result.data or "[]")
    if not isinstance(stacks, list):  # it has answered with an error
        return
    for stack in stacks:
        label = actors.get(stack["id"]) or stack["name"]
        if "task" in stack:
            label += ", a task that waits"
        if is_gil_held:
            label += " (the GIL is held)"
        if stack["frames"]:
            yield label, [(file, line, function) for file, line, function in stack["frames"]]


def _parse_dump(dump: bytes) -> list[JsonObject]:
    """Parses the output of `faulthandler`, which writes the innermost frame first, in ASCII."""
    stacks = []
    for ident, text in re.findall(r"[Tt]hread (0x[0-9a-f]+) .*\n((?:  .*\n)*)", dump.decode()):
        frames = re.findall(r'  File "(.*)", line (\d+) in (.*)', text)
        frames = [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in frames]
        stacks.append({"id": int(ident, 16), "name": "a thread", "frames": frames[::-1]})
    return stacks


def _unescaped(text: str) -> str:
    escapes = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}"
    return re.sub(escapes, lambda found: chr(int(found[0][2:], 16)), text)
