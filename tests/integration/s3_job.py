"""Trains with checkpoints at a URL, and prints the steps that it has made."""

import itertools
import json
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from monarch.actor import this_host
from monarch.parallel import Strategy, parallelize


def build():
    """Each rank's file is large enough for an upload in parts."""
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4)))


def optimizer(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4, eps=1e-5)


def loader():
    x = torch.randn(20, 2048, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x.flip(1)), 4)


def weights_alone(steps):
    torch.manual_seed(0)
    adamw = optimizer((model := build()).parameters())
    for x, y in itertools.islice(itertools.cycle(loader()), steps):
        adamw.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        adamw.step()
    return model.state_dict()


if __name__ == "__main__":
    url, procs, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    with parallelize(
        build, this_host(), per_host={"procs": procs}, strategy=Strategy(shard=procs),
        data=loader(), optimizer=optimizer, loss=nn.functional.mse_loss,
        checkpoint_dir=url, checkpoint_every=2, keep=2,
    ) as trainer:  # fmt: skip
        print(json.dumps([each.step for each in trainer.fit(steps, progress=False).get()]))
