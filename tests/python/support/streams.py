"""Streams as users write them, and what a `DataLoader` gives of them in one process."""

import itertools
import os
import random

import torch
from torch.utils.data import IterableDataset, get_worker_info


def own_numbers(count):
    worker = get_worker_info()
    return range(worker.id, count, worker.num_workers) if worker else range(count)


class Numbers(IterableDataset):
    """It shares itself out among the workers, and notes in `log` each number that it reads."""

    def __init__(self, count, log=None):
        self.count, self.log = count, log

    def __iter__(self):
        return map(self.read, own_numbers(self.count))

    def read(self, number):
        if self.log:
            with open(self.log, "a") as file:
                print(number, os.getpid(), file=file)
        return number


class Resumable(Numbers):
    taken = 0

    def __iter__(self):
        for number in own_numbers(self.count)[self.taken :]:
            self.taken += 1
            yield self.read(number)
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


class NeverRewinds(Resumable):
    """After `load_state_dict`, each of its epochs begins at that state."""

    start = 0

    def __iter__(self):
        self.taken = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["taken"]


class Buffered(Resumable):
    """Its state leaves out its buffer and its generator, and each epoch has another order."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        generator, buffer = random.Random(self.epoch), []
        for number in super().__iter__():
            buffer.append(number)
            if len(buffer) > 20:
                yield buffer.pop(generator.randrange(len(buffer)))
        yield from buffer


def first_batches(loader, count):
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return list(itertools.islice(epochs, count))


def regression(numbers):
    """Collates numbers into a batch whose loss depends on each of them."""
    x = torch.tensor(numbers, dtype=torch.float64)[:, None] * torch.arange(1, 7)
    return x.sin(), x.cos()
