"""A small language model, its data and the plain loop that `fit` must agree with."""

import itertools

import torch
from models import GPT, Alone, adamw, decay, even
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from monarch.parallel import parallelize

BATCH = 6
TOKENS = torch.randint(0, 20, (48, 8), generator=torch.Generator().manual_seed(0))


def loader(rows=TOKENS, batch_size=BATCH):
    return DataLoader(TensorDataset(rows[:, :-1], rows[:, 1:]), batch_size)


def loss_of(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def loss_and_accuracy(logits, y):
    return loss_of(logits, y), {"accuracy": (logits.argmax(-1) == y).float().mean()}


OPTIONS = {"optimizer": adamw, "loss": loss_of, "scheduler": decay, "clip": 0.5}


def start(on, ranks, **changes):
    options = {"data": loader(), "cluster": even(ranks), **OPTIONS}
    return parallelize(changes.pop("build", GPT), on, **options | changes)


def alone_after(steps, after_step=lambda alone, step: None, build=GPT):
    """Returns the plain loop after so many steps, and its losses."""
    alone, losses = Alone(build, **OPTIONS), []
    for x, y in itertools.islice(itertools.cycle(loader()), steps):
        losses.append(alone.step(x, y))
        after_step(alone, len(losses))
    return alone, losses


def steps_in(folder):
    return sorted(int(each.name[5:]) for each in folder.glob("step-*"))
