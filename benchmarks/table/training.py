"""The rows for training that survives failures."""

from typing import Any

from table.model import Target, Work, speed, time_within
from units import digits, percent

_WITHOUT_TORCHFT = {"ours": "monarch_training.py", "torchrun": "torchrun_training.py"}
_ALL = _WITHOUT_TORCHFT | dict.fromkeys(("torchft", "torchft-tuned"), "torchft_training.py")


def row(name: str, title: str, *targets: Target, **fields: Any) -> Work:
    job = name.partition("_")[0]
    return Work(
        name,
        title,
        targets,
        environment={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        shared_workload=f"training_{job}",
        scripts=_ALL if job == "sleep" else _WITHOUT_TORCHFT,
        takes_turns=False,
        timeout_s=300,
        **fields,
    )


def _within_three_steps(pause: float, step: float) -> tuple[str, bool]:
    return f"{digits(pause / step)} steps", pause <= 3 * step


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
        Target("At most 3 steps' time", ("ours",), _within_three_steps, "sleep_step"),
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
)
