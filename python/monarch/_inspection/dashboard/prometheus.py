"""This module formats a snapshot in Prometheus's text format."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from monarch._inspection.client.diagnosis import Diagnosis
from monarch._inspection.client.job_client import JsonObject
from monarch._inspection.client.snapshot import JobSnapshot, ProcStatus

# These are the families of an endpoint's counters.
_ENDPOINT_FAMILIES = {
    "calls": "monarch_calls_total",
    "errors": "monarch_errors_total",
    "total": "monarch_handler_seconds_total",
}
# Every sample of a proc has these labels, so a user's own of these names are renamed.
_RESERVED_LABELS = "mesh", "rank"


class _Sample(NamedTuple):
    """A sample is one line of the page."""

    family: str
    type: Literal["counter", "gauge", "summary", "untyped"]
    labels: dict[str, object]
    value: float
    suffix: str = ""  # after the family's name


def as_text(snapshot: JobSnapshot, diagnoses: list[Diagnosis]) -> str:
    samples = [_Sample("monarch_problems", "gauge", {}, len(diagnoses))]
    for proc in snapshot.procs:
        labels = {"mesh": proc.mesh, "rank": proc.rank}
        samples += (each._replace(labels=each.labels | labels) for each in _samples_of(proc))
    lines_by_family = defaultdict(list)
    types: dict[str, str] = {}
    for sample in samples:
        family = _valid_name(sample.family)
        if types.setdefault(family, sample.type) != sample.type:
            continue  # a family can have only one type
        pairs = ",".join(f'{_valid_name(k)}="{_escaped(v)}"' for k, v in sample.labels.items())
        lines_by_family[family].append(
            f"{family}{sample.suffix}{{{pairs}}} {float(sample.value)!r}\n"
        )
    return "".join(
        f"# TYPE {family} {types[family]}\n{''.join(lines)}"
        for family, lines in lines_by_family.items()
    )


def _samples_of(proc: ProcStatus) -> Iterator[_Sample]:
    yield _Sample("monarch_proc_up", "gauge", {}, not proc.has_ended)
    yield _Sample("monarch_proc_memory_bytes", "gauge", {}, proc.memory_bytes)
    yield _Sample("monarch_proc_restarts_total", "counter", {}, proc.restarts)
    for actor in proc.actors:
        labels = {"actor": actor["name"], "actor_id": actor["id"]}
        yield _Sample("monarch_queued", "gauge", labels, actor["queued"])
        for counters in actor["endpoints"]:
            endpoint_labels = labels | {"endpoint": counters["method"]}
            for key, family in _ENDPOINT_FAMILIES.items():
                yield _Sample(family, "counter", endpoint_labels, counters[key])
    for metric in proc.program.get("metrics", ()):
        yield from _samples_of_metric(metric)
    for run in proc.program.get("training", ()):
        yield _Sample("monarch_training_step", "gauge", {"run": run["run"]}, run["step"])
        yield _Sample("monarch_training_goodput", "gauge", {"run": run["run"]}, run["goodput"])


def _samples_of_metric(metric: JsonObject) -> Iterator[_Sample]:
    labels = {
        f"exported_{name}" if name in _RESERVED_LABELS else name: value
        for name, value in metric["attributes"].items()
    }
    if metric["kind"] == "histogram":
        yield _Sample(metric["name"], "summary", labels, metric["value"], "_sum")
        yield _Sample(metric["name"], "summary", labels, metric["count"], "_count")
    elif metric["kind"] == "gauge":
        yield _Sample(metric["name"], "gauge", labels, metric["value"])
    else:
        yield _Sample(metric["name"], "untyped", labels, metric["value"])


def _valid_name(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_]|^(?=\d)|^$", "_", text)


def _escaped(value: object) -> str:
    return str(value).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
