"""Two replicas of TorchTitan's debug Llama train on the CPU, and one is killed and heals.

    scripts/run_with_torchft.sh torchtitan examples/torchtitan_llama.py

Each replica is two procs under FSDP2. Our backend carries the shards within a replica, and the
gradients between replicas. The supervisor is that of torchft_replicas.py. See docs/torchft.md.
"""

import torchtitan_shim  # isort: split

import argparse
import json
import logging
import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed import init_process_group
from torchft_replicas import Job, digest, supervise
from torchtitan.experiments.torchft.llama3.config_registry import llama3_torchft_debugmodel
from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer
from torchtitan.models.common.attention import ScaledDotProductAttention

from monarch import testing
from monarch.actor import Actor, Endpoint, ProcMesh, endpoint

REPLICAS = 2
RANKS = 2


def write_assets(folder: Path) -> None:
    """Texts that count upwards from some number, and a tokenizer with a token for each number."""
    numbers = [str(number) for number in range(100)]
    vocabulary = {word: token for token, word in enumerate(["<s>", "</s>", "?", *numbers])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(ends))

    starts = random.Random(0).choices(range(80), k=2000)
    lines = (json.dumps({"text": " ".join(numbers[start : start + 20])}) for start in starts)
    (folder / "texts").mkdir()
    (folder / "texts/train.jsonl").write_text("\n".join(lines))


def make_config(index: int, folder: Path) -> FaultTolerantTrainer.Config:
    config = llama3_torchft_debugmodel()
    for layer in config.model_spec.model.layers:  # flex attention has no backward on the CPU
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.hf_assets_path = str(folder)
    config.dataloader.dataset_path = str(folder / "texts")
    config.dump_folder = str(folder / f"replica{index}")
    config.profiler.enable_profiling = False
    config.activation_checkpoint = None
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a newer torch

    training = config.training
    training.local_batch_size, training.seq_len = 2, 32
    training.mixed_precision_param = "float32"
    training.disable_cuda_graphs = True
    training.steps = 1000  # the length of the schedule; the supervisor ends the run before that
    config.lr_scheduler.decay_ratio = None  # so the rate changes in every step

    # Healing is part of checkpointing. Nothing needs to be on disk for it.
    config.checkpoint.enable = config.checkpoint.load_only = True
    config.checkpoint.enable_ft_dataloader_checkpoints = False

    tolerance = config.fault_tolerance
    tolerance.replica_id, tolerance.group_size = index, REPLICAS
    tolerance.process_group = "gloo"  # ours: see the shim
    tolerance.process_group_timeout_ms = 30_000
    tolerance.semi_sync_method = None  # average the gradients in every step
    return config


class Trainer(FaultTolerantTrainer):
    """TorchTitan's own loop, which asks `go_on` after each step."""

    go_on: Callable[[int, float], bool]
    loss: float | None = None

    def forward_backward_step(self, **batch: Any) -> torch.Tensor:
        share = super().forward_backward_step(**batch)
        self.loss = share.item() * RANKS  # it was divided by the tokens of all ranks
        return share

    def should_continue_training(self) -> bool:
        return self.loss is None or self.go_on(self.ft_manager.manager.current_step(), self.loss)


class Replica(Actor):
    def __init__(self, index: int, folder: Path, stock_healing: bool) -> None:
        torch.set_num_threads(1)
        logging.disable(logging.INFO)
        init_process_group("monarch")  # TorchTitan keeps a group that it finds
        if not stock_healing:
            torchtitan_shim.heal_with_the_current_learning_rate()
        self.index, self.config = index, make_config(index, folder)

    @endpoint
    def train(self, lighthouse: str, report: Endpoint) -> str:
        os.environ["TORCHFT_LIGHTHOUSE"] = lighthouse
        trainer = Trainer(self.config)
        trainer.go_on = lambda step, loss: report.call_one(self.index, step, loss).get()
        print("gradients cross replicas by", trainer.ft_manager.replicate_pg.getBackendName())
        trainer.train()
        return digest(shard.to_local() for shard in trainer.model_parts[0].parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stock-healing", action="store_true", help="heal as TorchTitan does")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_assets(Path(folder))
        os.environ["HF_HOME"] = f"{folder}/cache"
        job = Job(
            Replica,
            REPLICAS,
            faults=[(kill_one_rank, 1)],
            silence_max_s=90,
            preload=["torch", "torchtitan_shim", llama3_torchft_debugmodel.__module__],
            ranks=RANKS,
            arguments=(Path(folder), options.stock_healing),
        )
        sys.exit(0 if supervise(job) else 1)


def kill_one_rank(procs: ProcMesh) -> None:
    testing.kill(procs.slice(ranks=1))


if __name__ == "__main__":
    main()
