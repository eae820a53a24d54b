"""This workload times going on with a streamed Hugging Face data set, early and late in a run."""

import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
from monarch.actor import this_host
from monarch.parallel import Strategy, parallelize
from torch.utils.data import DataLoader

import sampling

STEPS = 100, 100_000
BATCH = 2
FILES, LINES = 21, 10_000
TURNS = 7


def collate(rows: list[dict[str, float]]) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.tensor([[row["x"]] for row in rows])
    return x, 2 * x


def stream_resume() -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp())
    files = [folder / f"{number:02}.jsonl" for number in range(FILES)]
    for file in files:
        lines = (json.dumps({"x": x, "text": "word " * 40}) for x in torch.rand(LINES).tolist())
        file.write_text("\n".join(lines))
    names = [*map(str, files)]
    stream = datasets.load_dataset("json", data_files=names, split="train", streaming=True)
    procs = this_host().spawn_procs({"procs": 1}, preload=["monarch.parallel", "datasets"])

    def train(checkpoints: Path, steps: int) -> float:
        """Returns the seconds from `parallelize` until the trainer has made so many steps."""
        began = time.perf_counter()
        with parallelize(
            lambda: torch.nn.Linear(1, 1), procs, strategy=Strategy(), device="cpu",
            data=DataLoader(stream, BATCH, collate_fn=collate), loss=torch.nn.functional.mse_loss,
            optimizer=lambda params: torch.optim.SGD(params, 0.01), checkpoint_dir=checkpoints,
        ) as trainer:  # fmt: skip
            trainer.fit(steps - 1, progress=False).get()
            trainer.step().get()
            return time.perf_counter() - began

    times: dict[int, list[float]] = {steps: [] for steps in STEPS}
    for steps in STEPS:
        train(folder / str(steps), steps)
    for turn in range(TURNS):
        for steps in STEPS:
            copy = shutil.copytree(folder / str(steps), folder / f"{steps}-{turn}")
            times[steps].append(train(copy, steps + 1))
    return {"ours": {f"stream_resume-{steps}": each for steps, each in times.items()}}


if __name__ == "__main__":
    sampling.main(globals())
