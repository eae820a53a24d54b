"""A picture in Prometheus's text format."""

import re
from collections import defaultdict
from collections.abc import Iterator

from monarch._inspection.client.diagnosis import Problem
from monarch._inspection.client.snapshot import JobSnapshot, Proc

#: A family, its type, what is added to its name, labels and a value.
Sample = tuple[str, str, str, dict[str, object], float]
_ENDPOINTS = {"calls": "calls_total", "errors": "errors_total", "total": "handler_seconds_total"}


def as_text(picture: JobSnapshot, problems: list[Problem]) -> str:
    samples: list[Sample] = [("monarch_problems", "gauge", "", {}, len(problems))]
    for proc in picture.procs:
        place = {"mesh": proc.mesh, "rank": proc.rank}
        samples += ((*head, labels | place, value) for *head, labels, value in _of_proc(proc))  # type: ignore[misc]
    families = defaultdict(list)
    kinds: dict[str, str] = {}
    for name, kind, suffix, labels, value in samples:
        pairs = ",".join(f'{_name(key)}="{_escaped(text)}"' for key, text in labels.items())
        if kinds.setdefault(name := _name(name), kind) == kind:
            families[name].append(f"{name}{suffix}{{{pairs}}} {float(value)!r}\n")
    return "".join(
        f"# TYPE {name} {kinds[name]}\n{''.join(lines)}" for name, lines in families.items()
    )


def _of_proc(proc: Proc) -> Iterator[Sample]:
    yield "monarch_proc_up", "gauge", "", {}, not proc.has_ended
    yield "monarch_proc_memory_bytes", "gauge", "", {}, proc.memory_bytes
    yield "monarch_proc_restarts_total", "counter", "", {}, proc.restarts
    for actor in proc.actors:
        own = {"actor": actor["name"], "actor_id": actor["id"]}
        yield "monarch_queued", "gauge", "", own, actor["queued"]
        for each in actor["endpoints"]:
            for key, name in _ENDPOINTS.items():
                yield (
                    f"monarch_{name}",
                    "counter",
                    "",
                    own | {"endpoint": each["method"]},
                    each[key],
                )
    for each in proc.program.get("metrics", ()):
        own = {"exported_" * (k in ("mesh", "rank")) + k: v for k, v in each["attributes"].items()}
        if each["kind"] == "histogram":
            yield each["name"], "summary", "_sum", own, each["value"]
            yield each["name"], "summary", "_count", own, each["count"]
        else:
            yield (
                each["name"],
                "gauge" if each["kind"] == "gauge" else "untyped",
                "",
                own,
                each["value"],
            )
    for run in proc.program.get("training", ()):
        yield "monarch_training_step", "gauge", "", {"run": run["run"]}, run["step"]
        yield "monarch_training_goodput", "gauge", "", {"run": run["run"]}, run["goodput"]


def _name(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_]|^(?=\d)|^$", "_", text)


def _escaped(value: object) -> str:
    return str(value).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
