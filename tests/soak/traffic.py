"""This module sends bursts of numbered messages to random slices, with every way to call."""

import random
import zlib
from concurrent.futures import CancelledError

from checks import expect, outcome
from journal import Sent

from monarch.actor import SupervisionError

ADVERBS = "call", "call_one", "choose", "stream", "broadcast"
PAYLOAD_BYTES = 0, 0, 0, 10, 100, 1000, 60_000, 70_000, 300_000
BURST_MAX = 8


def some_ranks(rng, size):
    start = rng.randrange(size)
    return range(start, rng.randint(start + 1, size), rng.choice((1, 1, 2)))


def view_of(mesh, ranks):
    return mesh.slice(gpus=slice(ranks.start, ranks.stop, ranks.step))


class Burst:
    """Sends at once. `safe` are the ranks that must answer, and `gone` those that must not."""

    def __init__(self, seed, path, sender, first_number, workers, safe, gone):
        self.rng = random.Random(seed)
        self.path, self.workers, self.safe, self.gone = path, workers, safe, gone
        count = self.rng.randint(1, BURST_MAX)
        self.pending = [self.send(sender, first_number + i) for i in range(count)]

    def send(self, sender, number):
        rng = self.rng
        adverb, ranks = rng.choice(ADVERBS), some_ranks(rng, len(self.workers))
        if adverb == "call_one":
            ranks = ranks[:1]
        payload = bytes([number % 251]) * rng.choice(PAYLOAD_BYTES)
        method = getattr(view_of(self.workers, ranks).note, adverb)
        result = method(self.path, sender, number, payload, zlib.crc32(payload))
        sent = Sent(sender, number, ranks, set(), adverb == "choose")
        if adverb == "broadcast":
            sent.certain = self.safe & set(ranks)
            return sent, adverb, payload, [], False
        if adverb == "stream":
            return sent, adverb, payload, list(result), False
        return sent, adverb, payload, [result], rng.random() < 0.15 and result.cancel()

    async def finish(self):
        """Checks every outcome, and returns what was sent."""
        for sent, adverb, payload, futures, cancelled in self.pending:
            what = f"{adverb} of {sent}"
            for future in futures:
                result = await outcome(future, what)
                if cancelled:
                    expect(isinstance(result, CancelledError), f"{what} outlived its cancel")
                elif isinstance(result, SupervisionError):
                    expect(not self.safe >= set(sent.ranks), f"{what} failed: {result}")
                else:
                    expect(not isinstance(result, Exception), f"{what} raised {result!r}")
                    replies = result.values() if adverb == "call" else [result]
                    ranks = [rank for rank, *_ in replies]
                    expect(adverb != "call" or ranks == list(sent.ranks), f"{what} gave {ranks}")
                    for rank, *reply in replies:
                        expect(reply == [sent.number, True, payload], f"{what}: a wrong reply")
                        expect(rank not in self.gone | sent.certain, f"{what}: {rank} answered")
                        sent.certain.add(rank)
        for rank in self.safe:  # so that its broadcasts have run before the next fault
            view = self.workers.slice(gpus=rank)
            result = await outcome(view.run.call_one(int), f"a call behind a burst to {rank}")
            expect(result == 0, f"the healthy rank {rank} failed: {result}")
        return [sent for sent, *_ in self.pending]
