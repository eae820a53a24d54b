"""The journal records what ran where, in a file that outlives the procs that write it."""

from collections import defaultdict
from dataclasses import dataclass

from checks import expect


@dataclass
class Sent:
    sender: str
    number: int
    ranks: range
    #: The ranks that must have run it.
    certain: set[int]
    #: It went to one of `ranks`, not to all.
    chosen: bool


def record(path, actor, rank, sender, number):
    with open(path, "ab", buffering=0) as file:
        file.write(f"{actor} {rank} {sender} {number}\n".encode())


def audit(path, messages):
    latest, ran_at = {}, defaultdict(list)
    with open(path) as file:
        lines = file.readlines()
    for line in lines:
        actor, rank, sender, number = line.split()
        ranks = ran_at[sender, int(number)]
        expect(int(rank) not in ranks, f"message {number} of {sender} ran twice at rank {rank}")
        ranks.append(int(rank))
        before = latest.get((actor, rank, sender), -1)
        expect(before < int(number), f"rank {rank} ran {number} of {sender} after {before}")
        latest[actor, rank, sender] = int(number)
    for sent in messages:
        ranks = ran_at.pop((sent.sender, sent.number), [])
        fits = sent.certain <= set(ranks) <= set(sent.ranks)
        expect(fits and not (sent.chosen and len(ranks) > 1), f"{sent} ran at ranks {ranks}")
    expect(not ran_at, f"messages ran that nobody sent: {dict(ran_at)}")
