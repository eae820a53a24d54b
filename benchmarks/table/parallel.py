"""The rows for models that are split by a plan."""

from typing import Any

from table.model import Target, Work, growth_within, saving, speed, time_within
from units import mebibytes, percent, seconds

_ON_GLOO = "ddp", "fsdp-lean", "fsdp-fast"
_PEERS = {"activations": ("best", "by-hand"), "state": ("best", *_ON_GLOO)}


def row(
    model: str, name: str, title: str, *targets: Target, peers: tuple[str, ...] = (), **fields: Any
) -> Work:
    return Work(
        name,
        title,
        targets,
        without=tuple(each for each in _PEERS[model] if each not in peers),
        environment={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        shared_workload=model,
        scripts=dict.fromkeys(("ours", *_PEERS[model]), "parallel_plans.py"),
        timeout_s=400,
        **fields,
    )


def planner_rows(model: str, title: str, **notes: str) -> list[Work]:
    def error(name: str, what: str, most: float) -> Work:
        target = Target(f"Within {most:.0%}", ("ours",), lambda e: (percent(e), e <= most))
        heading, note = f"{title}: worst prediction of {what}", notes.get(name, "")
        return row(model, f"{model}_{name}", heading, target, unit=percent, note=note)

    return [
        row(
            model,
            f"{model}_chosen",
            f"{title}: a step of the chosen plan",
            time_within("Within 10% of the best candidate", "best", 1.1),
            peers=("best",),
            note=notes["chosen"],
        ),
        error("bytes", "bytes", 0.05),
        error("memory", "peak memory", 0.15),
        error("seconds", "step time", 0.25),
    ]


def costs_under(percent_more: int, system: str = "by-hand") -> Target:
    def judge(ours: float, theirs: float) -> tuple[str, bool]:
        holds = ours < (1 + percent_more / 100) * theirs
        return f"{ours / theirs - 1:+.1%} of {seconds(theirs)}", holds

    return Target(f"Costs under {percent_more}% more", ("ours", system), judge)


def fit_row(
    name: str,
    title: str,
    target: Target,
    *peers: str,
    script: str = "parallel_fit.py",
    **fields: Any,
) -> Work:
    return Work(
        name,
        title,
        (target,),
        environment={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        scripts=dict.fromkeys(("ours", *peers), script),
        timeout_s=400,
        **fields,
    )


def pause_row(width: int, note: str) -> Work:
    return fit_row(
        f"checkpoint_pause-{width}",
        f"Training's pause for a checkpoint, width {width:,}",
        time_within("At most 1.5x one memcpy of a rank's state", "floor", 1.5),
        "floor",
        "by-hand",
        floor="memcpy",
        note=note,
    )


def resume_row(steps: int, *targets: Target, note: str = "") -> Work:
    return Work(
        f"stream_resume-{steps}",
        f"Going on with a stream at step {steps:,}",
        targets,
        shared_workload="stream_resume",
        scripts={"ours": "parallel_data.py"},
        timeout_s=900,
        note=note,
    )


def by_hand_row(dimension: str, pieces: str, note: str = "") -> Work:
    return row(
        "activations",
        f"by_hand_{dimension}",
        f"A step of `{dimension}=2`, and of {pieces}",
        costs_under(3),
        peers=("by-hand",),
        note=note,
    )


WORKS = (
    *planner_rows(
        "activations",
        "Large activations",
        chosen="A GPT with 4 layers of width 128 (0.9M parameters), on 32 rows of 128 tokens. The "
        "candidates are the plan and its runners-up: one for each of `data`, `shard`, `tensor` and "
        "`pipeline`, with the micro-batches and cuts that the planner finds best for it.",
        bytes="Here and below, the error is a share of what was measured, for the candidate where "
        "it is largest. Bytes are those of both ranks' calls to the backend in a step: of n ranks, "
        "each sends 2(n-1)/n of an all-reduce, (n-1)/n of an all-gather or a reduce-scatter, and "
        "all of a send.",
        memory="The most bytes in tensors at once during a step, on the fuller proc, with weights "
        "and optimizer state. A wrapper around torch's allocator counts them, in all threads.",
    ),
    *planner_rows(
        "state",
        "Large state",
        chosen="The same GPT with 6 layers of width 512 (19M parameters), on 4 rows of 16 tokens.",
    ),
    row(
        "state",
        "gloo_peak",
        "Large state: peak memory",
        saving("15% less than DDP on Gloo", "ddp", 15),
        peers=_ON_GLOO,
        unit=mebibytes,
        note="monarch-cpp runs the chosen plan, with no cap on memory. DDP has its defaults. FSDP2 "
        "has `fully_shard` on every block: lean frees a block's weights after its forward pass, "
        "and fast keeps them for the backward pass.",
    ),
    row(
        "state",
        "gloo_communication",
        "Large state: time in communication",
        saving("30% less than DDP on Gloo", "ddp", 30),
        peers=_ON_GLOO,
        note="The time that a rank spends in a step's collectives, sends and receives, as the mean "
        "of both ranks. It includes waiting for the other rank, and so a pipeline's idle time. In "
        "these steps every collective runs to its end when it is called, so none hides behind "
        "computation, as DDP's would with cores to spare. The next row has ordinary steps.",
    ),
    row("state", "gloo_step", "Large state: a step", peers=_ON_GLOO),
    by_hand_row(
        "data",
        "DDP",
        note="The model with large activations, and the same plan written with torch's own pieces, "
        "on the `monarch` backend. By hand, the ranks run their own loop, have the batch already "
        "and do not average the loss. monarch-cpp's step is `trainer.step(x, y).get()` in the "
        "controller. DDP has `gradient_as_bucket_view`.",
    ),
    by_hand_row("shard", "FSDP2"),
    by_hand_row("tensor", "`parallelize_module`"),
    by_hand_row("pipeline", "`Schedule1F1B`"),
    fit_row(
        "fit_step",
        "A step of `fit`, and of DDP",
        costs_under(2),
        "by-hand",
        note="The model with large activations on 44 rows, under `data=2`. The trainer was given "
        "hosts, so it takes snapshots, whose pauses a median leaves out. It also loads each batch "
        "and reports each loss, which the loop by hand does not.",
    ),
    pause_row(
        512,
        note="The model with large state under `shard=2`: 115 MB in 306 tensors on each rank, and "
        "both ranks copy at once. By hand is `dcp.async_save` of FSDP2's state. The first "
        "checkpoint, which also allocates the copy, is left out for all three.",
    ),
    pause_row(1536, note="The same model, wider: 1 GB in as many tensors on each rank."),
    fit_row(
        "trainer_start",
        "From `parallelize` until the first step can begin",
        time_within("At most 1.5x building the model in one process", "floor", 1.5),
        "floor",
        floor="one build",
        note="A Llama of 135M parameters with random weights, on 2 procs that have done their "
        "imports. It includes measuring the mesh, planning, and checking the split of the batch.",
    ),
    resume_row(100),
    resume_row(
        100_000,
        growth_within("At most 1.5x the time at step 100", "stream_resume-100", 1.5),
        note="From `parallelize` to the end of the next step, for a model of one weight on one "
        "warm proc. The stream is a Hugging Face data set of 21 JSONL files, not shuffled.",
    ),
    fit_row(
        "trl_sft",
        "A step of TRL's `SFTTrainer`",
        speed("2x stock TRL with FSDP2 on Gloo", "fsdp-fast", 2),
        "fsdp-fast",
        script="parallel_trl.py",
        note="A Llama with 6 layers of width 512 (20M parameters), on 4 rows of 16 tokens, in "
        "float32 and without recomputation. monarch-cpp runs the plan that it chooses. The stock "
        "trainer runs under `torchrun`. Accelerate offers no FSDP on CPUs, so the workload calls "
        "`fully_shard` on each block itself. The two take turns of 24 steps.",
    ),
)
