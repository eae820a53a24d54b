"""What every system trains, and the line that a replica logs for each committed step."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Job(NamedTuple):
    replicas: int
    share: int  # a replica's samples in a step, while all are alive
    calm_steps: int  # before the first kill
    kill_gap_s: float


JOBS = {
    "sleep": Job(4, 12, 60, 15.0),
    "gpt": Job(2, 16, 150, 2.0),
    "large": Job(2, 4, 8, 2.0),
    "many": Job(2, 4, 30, 2.0),
}
SLEEP_STEP_S = 0.1
STEPS_MAX = 10**6  # never reached: the replicas are killed


class Commit(NamedTuple):
    replica: int
    pid: int
    step: int
    samples: int  # this replica's
    batch: int  # all replicas'
    weights: float  # their sum, after the step
    instant: float


def scratch(name: str) -> Path:
    return Path(os.environ["TMPDIR"], name)


class Sleeper(nn.Linear):
    """Its computation is a sleep for each sample, so a death frees no CPU for the others."""

    def forward(self, windows: Tensor) -> Tensor:
        time.sleep(len(windows) * SLEEP_STEP_S / JOBS["sleep"].share)
        return super().forward(windows / 64).square().mean()


class Residuals(nn.Module):
    """A stack of square layers. With Adam, its state is three times its weights."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, windows: Tensor) -> Tensor:
        width = self.layers[0].in_features
        rows = nn.functional.pad(windows / 64, (0, width - windows.shape[1]))
        for layer in self.layers:
            rows = torch.add(rows, layer(rows), alpha=1 / len(self.layers))
        return rows.square().mean()


class Learner:
    def __init__(self, job: str, replica: int) -> None:
        torch.manual_seed(0)
        self.replica = replica
        if job == "gpt":
            from monarch.demo.model import GPT  # which the peers' interpreters lack

            self.model: nn.Module = GPT(64)
        elif job == "large":
            self.model = Residuals(22, 2048)  # 1.03 GiB of state
        elif job == "many":
            self.model = Residuals(1500, 32)  # 3,000 parameters
        else:
            self.model = Sleeper(65, 256)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self._windows = torch.randint(64, (1009, 65))
        self._log = os.open(scratch("commits"), os.O_WRONLY | os.O_APPEND)

    def windows(self, first: int, count: int) -> Tensor:
        return self._windows[torch.arange(first, first + count) % len(self._windows)]

    def log(self, step: int, samples: int, batch: int) -> None:
        """Right after the optimizer's step."""
        instant = time.monotonic()
        weights = sum(each.detach().sum().item() for each in self.model.parameters())
        commit = Commit(self.replica, os.getpid(), step, samples, batch, weights, instant)
        os.write(self._log, f"{json.dumps(commit)}\n".encode())
