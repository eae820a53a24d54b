"""The rows for the cost of supervising many replicas."""

from table.model import Target, Work, growth_within
from units import seconds


def row(replicas: int, *targets: Target, note: str = "") -> Work:
    return Work(
        f"supervisor_cpu-{replicas}",
        f"The supervisor's CPU time in a step, {replicas:,} replicas of 8 ranks",
        targets,
        note=note,
        shared_workload="supervisor_cpu",
        scripts={"ours": "supervisor_cost.py"},
        timeout_s=240,
    )


WORKS = (
    row(128),
    row(
        2048,
        Target("Under 10 ms", ("ours",), lambda time_s: (seconds(time_s), time_s < 0.01)),
        growth_within("At most 20x that for 128 replicas", "supervisor_cpu-128", 20),
        note="Production code with model ranks: all threads of the supervisor's process, in steps "
        "of a second, with heartbeats and a record from each rank. Its relays, one for 512 ranks, "
        "run in other processes and are not counted. Nor are the rare steps that compare "
        "checksums, whose reports are not merged.",
    ),
)
