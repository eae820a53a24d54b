"""These workloads time a step of `fit`, the pause for a checkpoint, and a trainer's start."""

import dataclasses
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from monarch.actor import Actor, endpoint, this_host
from monarch.parallel import Strategy, parallelize
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader, TensorDataset

import parallel_by_hand as by_hand
import sampling
from parallel_models import JOBS, Job, loss, optimizer
from parallel_plans import ON_GLOO, PRELOAD, PROCS, ByHand, Contender, Rows, race

CHECKPOINTS = 5
STARTS = 3
LLAMA_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def start(job: Job, strategy: Strategy, **options: Any) -> Any:
    x, y = job.batch()
    return parallelize(
        job.build, this_host(), per_host={"procs": PROCS}, preload=PRELOAD, device="cpu",
        data=DataLoader(TensorDataset(x, y), len(x)), optimizer=optimizer, loss=loss,
        strategy=strategy, **options,
    )  # fmt: skip


class Fitted(Contender):
    """This contender is `fit`, on procs of the trainer's own."""

    def __init__(self, job: Job) -> None:
        self.trainer = start(job, Strategy(data=PROCS))
        self.times_s = []
        self._steps = 0

    def run(self, steps: int) -> list[float]:
        self._steps += steps
        records = self.trainer.fit(self._steps).get()
        self.loss = records[-1].loss
        return [*itertools.accumulate(each.seconds for each in records)]


def fit_step() -> Rows:
    job = dataclasses.replace(JOBS["activations"], rows=44)
    fitted = Fitted(job)
    with fitted.trainer:
        plain = ByHand(job, by_hand.following(fitted.trainer.plan), "monarch")
        race([fitted, plain], turns=20)
    return {"ours": {"fit_step": fitted.times_s}, "by-hand": {"fit_step": plain.times_s}}


class SavingRank(by_hand.Rank):
    """This rank of a loop by hand can save its state, or only copy as many bytes."""

    @endpoint
    def async_save(self, folder: str) -> float:
        dist.barrier()
        began = time.perf_counter()
        model, state = get_state_dict(self._model, self._optimizer)
        future = dcp.async_save({"model": model, "optimizer": state}, checkpoint_id=folder)
        pause_s = time.perf_counter() - began
        future.result()
        return pause_s

    @endpoint
    def memcpy(self) -> float:
        weight_bytes = sum(each.to_local().nbytes for each in self._model.parameters())
        source, target = torch.ones(2, 3 * weight_bytes, dtype=torch.uint8)  # with AdamW's state
        dist.barrier()
        began = time.perf_counter()
        target.copy_(source)
        return time.perf_counter() - began


def checkpoint_pause(width: int) -> Rows:
    job, folder = dataclasses.replace(JOBS["state"], width=width), Path(tempfile.mkdtemp())
    procs = this_host().spawn_procs({"procs": PROCS}, preload=PRELOAD)
    ranks = procs.spawn("rank", SavingRank, job, ON_GLOO["fsdp-lean"], "gloo", f"{folder}/store")
    ranks.run.call(1).get()
    pauses: dict[str, list[float]] = {"ours": [], "floor": [], "by-hand": []}
    options = {"checkpoint_dir": folder / "ours", "checkpoint_every": 1, "keep": 1}
    with start(job, Strategy(shard=PROCS), **options) as trainer:
        for step in range(1, CHECKPOINTS + 2):
            began = time.perf_counter()
            trainer.step().get()
            pauses["ours"].append(time.perf_counter() - began - trainer.stats().get().seconds)
            while [each.name for each in folder.glob("ours/step-*")] != [f"step-{step:08}"]:
                time.sleep(0.02)
            pauses["floor"].append(max(ranks.memcpy.call().get().values()))
            pauses["by-hand"].append(max(ranks.async_save.call(f"{folder}/dcp").get().values()))
    # The first of ours also allocates the memory that the later ones reuse.
    return {system: {f"checkpoint_pause-{width}": each[1:]} for system, each in pauses.items()}


def build_llama() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**LLAMA_135M))


class Builder(Actor):
    @endpoint
    def build(self) -> float:
        began = time.perf_counter()
        build_llama()
        return time.perf_counter() - began


def trainer_start() -> Rows:
    preload = [*PRELOAD, "transformers.models.llama.modeling_llama"]
    procs = this_host().spawn_procs({"procs": PROCS}, preload=preload)
    builder = procs.slice(procs=0).spawn("builder", Builder)
    ids = torch.randint(0, 1000, (4, 16))
    times: dict[str, list[float]] = {"ours": [], "floor": []}
    for _ in range(STARTS):
        began = time.perf_counter()
        sample = {"input_ids": ids, "labels": ids}
        with parallelize(build_llama, procs, sample=sample, optimizer=optimizer, device="cpu"):
            times["ours"].append(time.perf_counter() - began)
        times["floor"].append(builder.build.call_one().get())
    return {system: {"trainer_start": each} for system, each in times.items()}


if __name__ == "__main__":
    sampling.main(globals())
