"""The rows for training that survives failures."""

from typing import Any

from table.model import Target, Work, speed, time_within
from units import digits, percent

_WITHOUT_TORCHFT = {"ours": "monarch_training.py", "torchrun": "torchrun_training.py"}
_ALL = _WITHOUT_TORCHFT | dict.fromkeys(("torchft", "torchft-tuned"), "torchft_training.py")
_OURS = {"ours": _ALL["ours"]}
_SCRIPTS_BY_JOB = {
    "sleep": _ALL,
    "gpt": _WITHOUT_TORCHFT,
    "large": _OURS | {name: _ALL[name] for name in ("torchft", "torchft-tuned")},
    "many": _OURS,
}


def row(name: str, title: str, *targets: Target, **fields: Any) -> Work:
    job = name.partition("_")[0]
    return Work(
        name,
        title,
        targets,
        environment={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        shared_workload=f"training_{job}",
        scripts=_SCRIPTS_BY_JOB[job],
        takes_turns=False,
        timeout_s=300,
        **fields,
    )


def _within_steps(count: int, baseline: str) -> Target:
    def judge(time_s: float, step_s: float) -> tuple[str, bool]:
        return f"{digits(time_s / step_s)} steps", time_s <= count * step_s

    return Target(f"At most {count} steps' time", ("ours",), judge, baseline)


def _twice_the_best(ours: float, *theirs: float) -> tuple[str, bool]:
    return f"{digits(min(theirs) / ours)}x", min(theirs) >= 2 * ours


WORKS = (
    row(
        "sleep_step",
        "A step when nothing fails",
        time_within("Within 5% of DDP on the same backend", "torchrun", 1.05),
        note="4 replicas of a small layer with Adam. Each sleeps 100 ms for its 12 samples, so a "
        "death frees no CPU. DDP runs on the `monarch` backend, with `gradient_as_bucket_view`, "
        "and writes no checkpoint in these steps. TorchFT sums one flat tensor on its Gloo group, "
        "as its DDP wrapper raises in the survivors of a kill.",
    ),
    row(
        "sleep_pause",
        "Kill to the survivors' next committed step",
        _within_steps(3, "sleep_step"),
        speed("10x TorchFT's defaults", "torchft", 10),
        speed("Ahead of TorchFT's best settings", "torchft-tuned"),
        note="Until the last survivor commits a step that has no samples of the victim. "
        "monarch-cpp keeps the batch, so that step sleeps 133 ms; TorchFT's shrinks, and sleeps "
        "100 ms. By default (those of its lighthouse command) a survivor that is not next to the "
        "victim in Gloo's ring waits for the group's time-out of 60 s. Tuned, that is 100 ms, with "
        "a heartbeat every 10 ms that expires after 50 ms, a tick of 5 ms and a join time-out of "
        "1 s. Both need 3 replicas for a quorum.",
    ),
    row(
        "sleep_return",
        "Kill to the replica contributing again",
        speed("10x `torchrun` restarting from a checkpoint", "torchrun", 10),
        note="Until its first committed step with samples. monarch-cpp forks a template that has "
        "imported torch, and the others start Python. `torchrun` has `--max-restarts`, looks at "
        "its ranks every 10 ms and restarts them all, from a checkpoint of every step. TorchFT's "
        "replica is started again as soon as it has exited.",
    ),
    row(
        "sleep_lost",
        "Samples a second lost to a kill every 15 s",
        Target("95% are kept", ("ours",), lambda lost: (percent(1 - lost), lost <= 0.05)),
        unit=percent,
        note="Committed samples in the minute from the first kill, against the same system's rate "
        "before it. A kill that falls due during a recovery waits for it, and none follows a "
        "recovery that outlasts the minute.",
    ),
    row(
        "gpt_step",
        "A small GPT: a step when nothing fails",
        note="The model of `monarch demo`, with Adam, on 2 replicas of 16 samples each.",
    ),
    row(
        "gpt_pause",
        "A small GPT: kill to the next committed step",
        note="With monarch-cpp the survivor computes both shares, while the replacement starts.",
    ),
    row("gpt_return", "A small GPT: kill to the replica contributing again"),
    row(
        "large_step",
        "1 GiB of state: a step when nothing fails",
        note="22 layers of 2,048 by 2,048 with Adam, on 2 replicas of 4 samples each. Tuned, "
        "TorchFT sends the state over its process group and not by HTTP, and has a heartbeat "
        "every 10 ms that expires after 300 ms.",
    ),
    row(
        "large_longest",
        "1 GiB of state: the survivor's longest pause",
        _within_steps(3, "large_step"),
        note="The longest time from one of its commits to the next, between a kill and the "
        "replacement's first step with samples. It includes the step itself.",
    ),
    row(
        "large_return",
        "1 GiB of state: kill to the replica contributing again",
        _within_steps(10, "large_step"),
        Target("2x TorchFT's best settings", ("ours", "torchft", "torchft-tuned"), _twice_the_best),
        note="That includes building the model. The target is against the faster of TorchFT's two.",
    ),
    row(
        "many_step",
        "3,000 tensors: a step when nothing fails",
        note="1,500 layers of 32 by 32 with Adam, on 2 replicas of 4 samples each.",
    ),
    row(
        "many_longest",
        "3,000 tensors: the survivor's longest pause",
        _within_steps(3, "many_step"),
    ),
)
