"""This workload times TRL's `SFTTrainer` on a mesh, and the stock one under `torchrun` with FSDP2.

Both train the same model on the same samples, and must end with the same loss.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import tokenizers
import torch
import transformers
import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sampling

PROCS, ROWS, TOKENS, VOCABULARY = 2, 4, 16, 1024
STEPS, WARM_STEPS, TURNS = 24, 4, 2
LLAMA = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 6}
LOSS_ERROR_MAX = 1e-3  # relative


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.instants: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.instants.append(time.perf_counter())


def save_model(folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=8, **LLAMA)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(number): number for number in range(VOCABULARY)})
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    ).save_pretrained(folder)


def make_trainer(kind: Any, folder: Path, rows: int, **options: Any) -> Any:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(2, VOCABULARY, (ROWS * STEPS, TOKENS), generator=generator)
    args = trl.SFTConfig(
        str(folder / "output"), per_device_train_batch_size=rows, max_steps=STEPS, use_cpu=True,
        bf16=False, gradient_checkpointing=False, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    dataset = datasets.Dataset.from_dict({"input_ids": ids.tolist()})
    return kind(str(folder), args=args, train_dataset=dataset, **options)


def timed(trainer: Any) -> tuple[list[float], float]:
    """Trains, and returns each warm step's seconds and the mean loss."""
    trainer.add_callback(clock := Clock())
    loss = trainer.train().training_loss
    return [end - start for start, end in itertools.pairwise(clock.instants[WARM_STEPS:])], loss


def on_a_mesh(folder: Path) -> tuple[list[float], float]:
    from monarch.actor import this_host
    from monarch.parallel.trl import SFTTrainer

    procs = this_host().spawn_procs({"procs": PROCS}, preload=["monarch.parallel.trl"])
    try:
        return timed(make_trainer(SFTTrainer, folder, ROWS, procs=procs))
    finally:
        procs.stop().get()


def under_torchrun(folder: Path) -> tuple[list[float], float]:
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={PROCS}"
    command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, folder]
    subprocess.run(command, check=True)
    return json.loads((folder / "result.json").read_text())


def stock_rank(folder: Path) -> None:
    """Accelerate offers FSDP only on accelerators, so it is applied here, in the place of DDP."""
    trainer = make_trainer(trl.SFTTrainer, folder, ROWS // PROCS)
    mesh = init_device_mesh("cpu", (PROCS,))
    for module in *trainer.model.model.layers, trainer.model:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)

    class NoWrapper:
        def __new__(cls, model: Any, **options: Any) -> Any:
            return model

    with mock.patch.object(torch.nn.parallel, "DistributedDataParallel", NoWrapper):
        result = timed(trainer)
    if mesh.get_rank() == 0:
        (folder / "result.json").write_text(json.dumps(result))


def trl_sft() -> dict[str, Any]:
    save_model(folder := Path(tempfile.mkdtemp()))
    times: dict[str, list[float]] = {"ours": [], "fsdp-fast": []}
    for _ in range(TURNS):
        (ours, our_loss), (stock, stock_loss) = on_a_mesh(folder), under_torchrun(folder)
        assert math.isclose(our_loss, stock_loss, rel_tol=LOSS_ERROR_MAX), (our_loss, stock_loss)
        times["ours"] += ours
        times["fsdp-fast"] += stock
    return {system: {"trl_sft": each} for system, each in times.items()}


if __name__ == "__main__":
    if "RANK" in os.environ:
        stock_rank(Path(sys.argv[1]))
    else:
        sampling.main(globals())
