"""These workloads run Transformers' models with a large vocabulary, experts or bfloat16."""

import os
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from monarch.actor import this_host
from monarch.parallel import Strategy
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import parallel_by_hand as by_hand
import sampling
from parallel_plans import PRELOAD, PROCS, ByHand, Planned, Rows, planner_rows, race, start


@dataclass(frozen=True)
class Job:
    """This is a decoder with layers of one width, and its batch."""

    kind: str
    layers: int
    width: int
    rows: int
    length: int
    words: int = 256

    def build(self) -> nn.Module:
        sizes = {"hidden_size": self.width, "intermediate_size": 4 * self.width, "head_dim": 32}
        sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads"], self.width // 32)
        if self.kind == "qwen3_moe":
            sizes |= {"num_experts": 8, "num_experts_per_tok": 2}
            sizes["moe_intermediate_size"] = self.width // 2
        config = transformers.CONFIG_MAPPING[self.kind](
            num_hidden_layers=self.layers, vocab_size=self.words, use_cache=False, **sizes
        )
        return transformers.AutoModelForCausalLM.from_config(config)

    def batch(self) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(1)
        ids = torch.randint(self.words, (self.rows, self.length + 1), generator=generator)
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def following(job: Any, *strategies: Strategy) -> list[Planned]:
    """Returns a trainer for each strategy. The mesh is measured only once."""
    procs = this_host().spawn_procs({"procs": PROCS}, preload=PRELOAD)
    with start(job, procs, strategies[0]) as trainer:
        plans = [trainer.plan, *(trainer.switch(each).get() for each in strategies[1:])]
    procs.stop().get()
    return [Planned(job, plan) for plan in plans]


def with_fsdp(model: Any) -> tuple[nn.Module, by_hand.Passes]:
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=by_hand.world_mesh())
    return model, by_hand.on_own_rows(model)


def with_own_expert_parallelism(model: Any) -> tuple[nn.Module, by_hand.Passes]:
    rank = str(dist.get_rank())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(PROCS)}
    model.save_pretrained(folder := f"{tempfile.gettempdir()}/experts")  # only rank 0 writes
    dist.barrier()
    config = transformers.distributed.DistributedConfig(fsdp_size=PROCS, ep_size=PROCS)
    spread = type(model).from_pretrained(folder, distributed_config=config).train()
    return spread, by_hand.on_own_rows(spread)


def vocabulary() -> Rows:
    job: Any = Job("llama", layers=2, width=128, rows=2, length=512, words=128256)
    (ours,) = following(job, Strategy(shard=2, micro_batches=1, recompute=False))
    both = {"ours": ours, "fsdp-lean": ByHand(job, with_fsdp, "gloo")}
    race([*both.values()], turns=1)
    return {
        name: {"vocabulary_peak": [max(each.peaks_bytes())], "vocabulary_step": each.times_s}
        for name, each in both.items()
    }


def gathered() -> Rows:
    job = Job("llama", layers=4, width=256, rows=2, length=16, words=8192)
    options: dict[str, Any] = {"shard": 2, "micro_batches": 1, "reshard": True}
    pair = following(job, Strategy(precision="bfloat16", **options), Strategy(**options))
    return {
        name: {"gathered": [each.watch_step().gathered_bytes]}
        for name, each in zip(("ours", "floor"), pair, strict=True)
    }


def experts() -> Rows:
    job: Any = Job("qwen3_moe", layers=6, width=256, rows=4, length=16)
    (ours,) = following(job, Strategy(expert=2))
    both = {"ours": ours, "transformers": ByHand(job, with_own_expert_parallelism, "gloo")}
    race([*both.values()], turns=6)
    return {name: {"experts": each.times_s} for name, each in both.items()}


def dimensions() -> Rows:
    planned = following(
        Job("qwen3_moe", layers=4, width=128, rows=8, length=256),
        Strategy(expert=2),
        Strategy(context=2),
        Strategy(tensor=2, sequence=True),
        Strategy(pipeline=2, interleave=2),
        Strategy(shard=2, recompute="selective"),
    )
    race([*planned], turns=3)
    rows = planner_rows("dimensions", planned)["ours"]
    del rows["dimensions_chosen"]
    return {"ours": rows}


if __name__ == "__main__":
    sampling.main(globals())
