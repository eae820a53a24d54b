"""The rows for experts, long sequences and large vocabularies, and for plans of published runs."""

from typing import Any

from table.model import Target, Work, saving, speed
from units import digits, mebibytes, percent, seconds

_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
#: These are the `RUNS` of workloads/published_runs.py, in their order.
_PUBLISHED = (
    "Llama 3.1 8B on 8 GPUs",
    "Llama 3.1 8B on 128",
    "Llama 3.1 8B on 64, `tensor=8`",
    "Llama 3.1 70B on 256, `tensor=8`",
    "MPT 7B on 8",
    "MPT 7B on 512",
    "MPT 7B on 8, 64k tokens",
    "MPT 7B on 8 A100s",
    "MPT 30B on 8",
    "MPT 70B on 64",
    "GPT 32B on 384, `tensor=8`",
    "GPT 177B on 2,304, `tensor=8`, `pipeline=6`",
    "Llama 3 405B on 8,192",
    "Llama 3 405B on 16,384",
    "Llama 3 70B on 64, `context=2`",
    "Llama 3.1 405B on 512, 1F1B",
    "Llama 3.1 405B on 512, interleaved",
    "Llama 3.1 8B on 8, `context=8`, 256k tokens",
    "Qwen3 30B-A3B on 8, `expert=8`",
    "gpt-oss 120B on 64, `expert=64`",
    "DeepSeek-V3 on 256, `expert=64`, `pipeline=4`",
)


def row(name: str, title: str, *targets: Target, peer: str = "ours", **fields: Any) -> Work:
    is_prediction = name.startswith(("published", "chosen"))
    script = "planner_accuracy.py" if is_prediction else "large_models.py"
    scripts = dict.fromkeys(("ours", peer), script)
    return Work(
        name, title, targets, environment=_ENVIRONMENT, scripts=scripts, timeout_s=600, **fields
    )


def _times(ratio: float) -> str:
    return f"{digits(ratio)}x"


def _share_row(name: str, title: str, text: str, most: float, **fields: Any) -> Work:
    target = Target(text, ("ours",), lambda share: (percent(share), share <= most))
    return row(name, title, target, unit=percent, shared_workload=name.partition("_")[0], **fields)


def _chosen_rows(billions: int, title: str) -> list[Work]:
    def chosen(name: str, what: str, target: Target, **fields: Any) -> Work:
        workload = f"chosen-{billions}"
        heading = f"{title}: {what}"
        return row(f"chosen_{name}-{billions}", heading, target, shared_workload=workload, **fields)

    def within(text: str, most: float) -> Target:
        return Target(text, ("ours",), lambda ratio: (_times(ratio), ratio <= most))

    in_time = Target("Under 10 s", ("ours",), lambda took: (seconds(took), took < 10))
    return [
        chosen("planning", "planning, with the traces", in_time),
        chosen(
            "against_plan",
            "the chosen plan against the published one, both predicted",
            within("No slower", 1),
            unit=_times,
        ),
        chosen(
            "against_time",
            "its predicted step against the published time",
            within("Within 1.25x", 1.25),
            unit=_times,
        ),
    ]


WORKS = (
    row(
        "vocabulary_peak",
        "A vocabulary of 128k: peak memory",
        saving("Half of stock FSDP2's", "fsdp-lean", 50),
        peer="fsdp-lean",
        unit=mebibytes,
        shared_workload="vocabulary",
        note="A Llama with 2 layers of width 128 under `shard=2`, on 2 rows of 512 tokens, with "
        "a plain `cross_entropy`. FSDP2 has `fully_shard` on each layer and on the model.",
    ),
    row(
        "vocabulary_step",
        "A vocabulary of 128k: a step",
        peer="fsdp-lean",
        shared_workload="vocabulary",
    ),
    row(
        "gathered",
        "Bytes gathered in a bfloat16 step under `shard`",
        saving("Half of those of float32", "floor", 50, rounded=True),
        peer="floor",
        floor="float32",
        unit=mebibytes,
    ),
    row(
        "experts",
        "A step of a mixture of experts",
        speed("2x Transformers' own expert parallelism on Gloo", "transformers", 2),
        peer="transformers",
        note="A Qwen3-MoE with 6 layers of width 256 and 8 experts under `expert=2`, on 4 rows of "
        "16 tokens. Transformers has `fsdp_size=2` and `ep_size=2`.",
    ),
    _share_row(
        "dimensions_bytes",
        "Experts and sequences: worst prediction of bytes",
        "Within 5%",
        0.05,
        note="A Qwen3-MoE with 4 layers of width 128, on 8 rows of 256 tokens, is really run under "
        "`expert`, `context`, `sequence`, `interleave` and selective recomputation.",
    ),
    _share_row(
        "dimensions_memory", "Experts and sequences: worst prediction of memory", "Within 15%", 0.15
    ),
    _share_row(
        "dimensions_seconds", "Experts and sequences: worst prediction of time", "Within 25%", 0.25
    ),
    *_chosen_rows(405, "Llama 3 405B on 16,384 declared H100s"),
    *_chosen_rows(671, "DeepSeek-V3 on 256 declared H100s"),
    _share_row(
        "published_error",
        "Published runs: median error of the predicted step",
        "At most 25%",
        0.25,
        note="Over the runs of the sources on which no constant was fitted.",
    ),
    _share_row(
        "published_ratios",
        "Published runs: median error of the ratios between them",
        "At most 10%",
        0.1,
        note="Four pairs: 8B and MPT 7B on few and on many GPUs, 405B under two schedules, and "
        "405B on 8,192 and on 16,384.",
    ),
    _share_row("published_misfits", "Published runs that are predicted not to fit", "None", 0),
    *(
        row(f"published_run-{number}", f"Predicted: {title}", shared_workload="published")
        for number, title in enumerate(_PUBLISHED)
    ),
)
