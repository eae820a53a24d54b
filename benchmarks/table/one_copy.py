"""The rows for a trainer that survives with one sharded copy."""

from typing import Any

from table.model import Target, Work
from table.parallel import costs_under
from units import digits, percent

_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def row(name: str, title: str, *targets: Target, scripts: dict[str, str], **fields: Any) -> Work:
    return Work(
        name, title, targets, environment=_ENVIRONMENT, scripts=scripts, timeout_s=600, **fields
    )


def _loses_three_times_as_many(ours: float, theirs: float) -> tuple[str, bool]:
    return f"{digits(theirs / ours)}x", theirs >= 3 * ours


_KEEPS_90 = Target("90% are kept", ("ours",), lambda lost: (percent(1 - lost), lost <= 0.1))

WORKS = (
    row(
        "protected_step",
        "A step with snapshots, and without",
        costs_under(3, "floor"),
        scripts=dict.fromkeys(("ours", "floor"), "one_copy.py"),
        floor="The same trainer on procs that it is given, which takes no snapshots",
        note="A GPT with 1 GiB of weights and AdamW's state, under `shard=2` on one host. Each "
        "sample is the mean over a turn of 16 steps, with all pauses.",
    ),
    row(
        "kills",
        "Samples a second lost to a kill every 60 s",
        _KEEPS_90,
        Target("`torchrun` loses 3x as many", ("ours", "launcher"), _loses_three_times_as_many),
        scripts={"ours": "one_copy.py", "launcher": "one_copy_torchrun.py"},
        takes_turns=False,
        unit=percent,
        note="The same model, for four minutes with four kills, against the mean of the same run's "
        "undisturbed steps. They fall at 1/8, 7/8, 3/8 and 5/8 of the time from one snapshot or "
        "checkpoint to the next. `torchrun` restarts FSDP2 on the `monarch` backend, and looks at "
        "its ranks every 10 ms. Each rank writes its own shards with `torch.save` to a local disk, "
        "without `fsync`, at the interval that Young's formula gives for the last write's time.",
    ),
    row(
        "kills_on_hosts-2",
        "The same on two hosts",
        _KEEPS_90,
        scripts={"ours": "one_copy_hosts.py"},
        between_hosts=True,
        unit=percent,
        note="Each snapshot also crosses the network under TLS, on the cores that train.",
    ),
)
