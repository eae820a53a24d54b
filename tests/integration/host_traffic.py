"""Numbered messages to random slices of a mesh, and the check of what arrived."""

import asyncio
import os
import random
import socket
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from monarch.actor import Actor, SupervisionError, context, current_rank, endpoint

GPUS = 2
PATIENCE_S = 60
PAYLOAD_BYTES = [0] * 20 + [100, 100, 3000, 3000, 70_000]
PAUSE_S = 0.02


class Recorder(Actor):
    def __init__(self):
        self.numbers = defaultdict(list)

    @endpoint
    def note(self, sender, number, payload):
        assert payload == bytes([number % 251]) * len(payload)
        self.numbers[sender].append(number)
        return context().actor_instance.rank.rank, number

    @endpoint
    def noted(self):
        return self.numbers

    @endpoint
    def where(self):
        return socket.gethostname(), os.getpid()

    @endpoint
    def greet(self):
        print("hello from rank", current_rank().rank)


@dataclass
class Sent:
    adverb: str
    ranks: list[int]
    error: str | None = None


class Traffic:
    """Sends from its creation until `finish`, without waiting for replies. Needs an event loop."""

    def __init__(self, name, seed, recorders):
        self.name, self.recorders = name, recorders
        self.rng = random.Random(f"{seed}/{name}")
        self.sent, self.calls = [], []  # a message's number is its place in `sent`
        self.is_finishing = False
        self.task = asyncio.create_task(self.flow())

    async def flow(self):
        while not self.is_finishing:
            for _ in range(self.rng.randint(1, 3)):
                self.send()
            await asyncio.sleep(PAUSE_S)

    def pick(self, size):
        start = self.rng.randrange(size)
        strided = slice(start, self.rng.randint(start + 1, size), self.rng.choice((1, 1, 2, 3, 4)))
        return self.rng.choice((slice(0, size), slice(start, start + 1), strided, strided))

    def send(self):
        number, size = len(self.sent), self.recorders.sizes["hosts"]
        hosts, gpus = self.pick(size), self.pick(GPUS)
        adverb = self.rng.choice(("broadcast", "broadcast", "call", "call_one"))
        if adverb == "call_one":
            host, gpu = self.rng.randrange(size), self.rng.randrange(GPUS)
            hosts, gpus = slice(host, host + 1), slice(gpu, gpu + 1)
        ranks = [host * GPUS + gpu for host in range(size)[hosts] for gpu in range(GPUS)[gpus]]
        payload = bytes([number % 251]) * self.rng.choice(PAYLOAD_BYTES)
        note = self.recorders.slice(hosts=hosts, gpus=gpus).note
        future = getattr(note, adverb)(self.name, number, payload)
        self.sent.append(Sent(adverb, ranks))
        if adverb != "broadcast":
            self.calls.append((number, future))

    async def finish(self, survivors):
        """Checks every reply, and what each of these ranks has got. Returns a summary."""
        self.is_finishing = True
        await self.task
        for number, future in self.calls:
            sent = self.sent[number]
            what = f"message {number} of {self.name}, {sent},"
            try:
                result = await asyncio.wait_for(future, PATIENCE_S)
            except asyncio.TimeoutError:
                raise AssertionError(f"{what} hangs") from None
            except SupervisionError as error:
                assert not set(survivors) >= set(sent.ranks), f"{what} raised: {error}"
                sent.error = str(error)
            else:
                replies = list(result.values()) if sent.adverb == "call" else [result]
                assert replies == [(rank, number) for rank in sent.ranks], f"{what} gave {replies}"
        for rank in survivors:
            # This call is behind all of the sender's messages, whichever way they went.
            call = self.recorders.slice(hosts=rank // GPUS, gpus=rank % GPUS).noted.call_one()
            self.audit(rank, (await asyncio.wait_for(call, PATIENCE_S))[self.name])
        failed = sum(sent.error is not None for sent in self.sent)
        return f"{self.name} sent {len(self.sent)} messages; {failed} were calls to lost hosts"

    def audit(self, rank, numbers):
        what = f"rank {rank}, of the messages of {self.name},"
        for earlier, later in pairwise(numbers):
            assert earlier < later, f"{what} got {later} after {earlier}"
        addressed = {number for number, sent in enumerate(self.sent) if rank in sent.ranks}
        assert not (strays := set(numbers) - addressed), f"{what} got those of others: {strays}"
        # A call that raised because of a dead member need not have been sent at all.
        missed = sorted(n for n in addressed - set(numbers) if self.sent[n].error is None)
        assert not missed, f"{what} missed {missed}; the first is {self.sent[missed[0]]}"


class Sender(Actor):
    @endpoint
    async def start(self, *arguments):
        self.traffic = Traffic(*arguments)

    @endpoint
    async def finish(self, survivors):
        return await self.traffic.finish(survivors)

    def _handle_undeliverable_message(self, message):
        return True
