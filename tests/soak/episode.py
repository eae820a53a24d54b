"""An episode is one mesh from its spawn to its stop, with faults and a model of their effects."""

import asyncio
import itertools
import os
import random
import sys
from collections import Counter
from contextlib import asynccontextmanager

import journal
from checks import expect, until, value
from traffic import BURST_MAX, Burst, some_ranks, view_of
from workers import WORKERS, abort, exists, spawn_owned, spawn_procs

from monarch import testing
from monarch.actor import Restart

STEPS_MAX = 8
DEATHS = "kill", "crash", "exit", "freeze and kill"
FAILURES = "raise", "SystemExit", "abort"


def inflict(fault, actors):
    match fault:
        case "kill" | "freeze and kill":
            testing.kill(actors)
        case "crash":
            testing.crash(actors)
        case "exit":
            actors.run.broadcast(os._exit, 7)
        case "raise":
            actors.run.broadcast(int, "not a number")
        case "SystemExit":
            actors.run.broadcast(sys.exit)
        case "abort":
            actors.run.broadcast(abort)


class Episode:
    """Its choices depend on the seed and the index alone. Its caller owns its meshes."""

    PREFIX = "e"

    def __init__(self, seed, index, folder, peer):
        self.rng = random.Random(f"{seed}/{index}")
        self.name = f"{self.PREFIX}{index}"
        self.path = f"{folder}/{self.name}"  # pathlib would intern each name, and grow the heap
        self.peer = peer  # a second sender, in another process
        self.numbers = itertools.count(0, BURST_MAX)
        self.sent, self.steps, self.tally = [], [], Counter()
        self.heard, self.expected, self.reports = [], [], []
        self.pids, self.all_pids = {}, set()
        self.gone = set()  # ranks that have failed for good
        self.replaced = set()  # ranks whose restart the peer may not know of yet

    async def play(self):
        open(self.path, "x").close()
        await self.act()
        await self.wait_for_exits(self.all_pids)
        await self.hear()
        journal.audit(self.path, self.sent)
        os.remove(self.path)
        return self.tally + Counter(ranks=len(self.procs), messages=len(self.sent))

    async def act(self):
        await self.rng.choices((self.flat, self.nested, self.stillborn), (15, 4, 1))[0]()

    async def flat(self):
        rng = self.rng
        size, allowed, together = rng.randint(1, 4), rng.choice((0, 1, 3, 9)), rng.random() < 0.25
        backoff = rng.choice((0, 0, 0.001))
        restart = Restart(allowed, 3600, together=together, backoff=backoff, on_restart=self.back)
        self.steps.append(f"{size} procs, {allowed} restarts, {together=}, {backoff=}")
        self.restarts_left, self.together = [allowed] * size, together
        self.procs = spawn_procs(self.name, size, restart if allowed else None)
        self.spawn_workers()
        async with self.traffic():
            await self.find_pids()
        for _ in range(rng.randint(1, STEPS_MAX)):
            if self.living():
                await rng.choices((self.die, self.fail, self.pause), (5, 2, 2))[0]()
        async with self.traffic(self.living()):
            if self.living() and rng.random() < 0.05:
                self.begin("freeze and stop", ranks := self.victims())
                testing.freeze(view_of(self.procs, ranks))
            await value(self.procs.stop(), "the stop")

    async def nested(self):
        """A chain of owners with workers at its end. A failure anywhere climbs to the top."""
        rng = self.rng
        self.procs = spawn_procs(self.name, 1)
        self.spawn_workers()
        chain = [self.workers]
        for size in [1] * rng.randint(0, 1) + [rng.randint(1, 2)]:
            spawning = chain[-1].run.call_one(spawn_owned, "owned", size, rng.choice(WORKERS))
            await self.find_pids()
            self.workers = await value(spawning, "a nested spawn")
            chain.append(self.workers)
            self.tally["ranks"] += size
        async with self.traffic():
            await self.find_pids()
        level, fault = rng.randrange(len(chain)), rng.choice((*DEATHS, *FAILURES, None))
        self.steps.append(f"level {level} of a chain of {len(chain)}")
        if fault:
            victim = chain[level].slice(gpus=0)
            self.begin(fault, [0])
            if fault == "freeze and kill":
                testing.freeze(victim)
            async with self.traffic(self.living()):
                inflict(fault, victim)
                await self.hear(("failure", 0))
        async with self.traffic(self.living()):
            await value(self.procs.stop(), "the stop")

    async def stillborn(self):
        self.steps.append("a stop during the start")
        self.procs = spawn_procs(self.name, self.rng.randint(1, 3))
        self.spawn_workers()
        async with self.traffic(self.living()):
            await value(self.procs.stop(), "the stop")

    async def die(self):
        fault, ranks = self.rng.choice(DEATHS), self.victims(alone=self.together)
        self.begin(fault, ranks)
        restarted = {rank for rank in ranks if self.restarts_left[rank]}
        ending = set(self.living() if self.together and restarted else ranks)
        pids = [self.pids[rank] for rank in ending]
        self.replaced |= ending
        if fault == "freeze and kill":
            testing.freeze(view_of(self.procs, ranks))
        async with self.traffic(ending):
            inflict(fault, view_of(self.workers, ranks))
            await self.hear(*[("restart" if r in restarted else "failure", r) for r in ranks])
        for rank in restarted:
            self.restarts_left[rank] -= 1
        self.gone |= set(ranks) - restarted
        await self.wait_for_exits(pids)
        async with self.traffic():
            await self.find_pids()

    async def fail(self):
        fault, ranks = self.rng.choice(FAILURES), self.victims()
        self.begin(fault, ranks)
        async with self.traffic(ranks):
            inflict(fault, view_of(self.workers, ranks))
            await self.hear(*[("failure", rank) for rank in ranks])
        if self.gone or self.rng.random() < 0.3:
            self.gone |= set(ranks)
            return
        self.steps.append("new actors")
        async with self.traffic(self.living()):
            await value(self.workers.stop(), "the stop of the actors")
        self.spawn_workers()
        await self.find_pids()

    async def pause(self):
        ranks = self.victims()
        self.begin("freeze and resume", ranks)
        testing.freeze(view_of(self.procs, ranks))
        async with self.traffic():
            await asyncio.sleep(self.rng.random() / 50)
            testing.resume(view_of(self.procs, ranks))

    def spawn_workers(self):
        Worker = self.rng.choice(WORKERS)
        self.steps.append(Worker.__name__)
        self.workers = self.procs.spawn(f"{self.name}-{len(self.steps)}", Worker)

    def living(self):
        return [rank for rank in range(len(self.workers)) if rank not in self.gone]

    def victims(self, alone=False):
        ranks = some_ranks(self.rng, len(self.workers))
        if alone or self.gone & set(ranks):
            rank = self.rng.choice(self.living())
            return range(rank, rank + 1)
        return ranks

    def begin(self, fault, ranks):
        """Counts one fault, however many ranks it hits."""
        self.steps.append(f"{fault} {list(ranks)}")
        self.tally.update([fault, "faults"])

    async def find_pids(self):
        for rank in self.living():
            call = self.workers.slice(gpus=rank).run.call_one(os.getpid)
            self.pids[rank] = await value(call, f"a call to the healthy rank {rank}")
        self.all_pids.update(self.pids.values())

    async def wait_for_exits(self, pids):
        await until(lambda: not any(map(exists, pids)), f"the processes {pids} to end")

    @asynccontextmanager
    async def traffic(self, at_risk=()):
        """Both senders have messages under way when the block starts."""
        safe, gone = set(self.living()) - set(at_risk), set(self.gone)

        def burst(sender, safe, gone):
            return (
                self.rng.random(),
                self.path,
                sender,
                next(self.numbers),
                self.workers,
                safe,
                gone,
            )

        theirs = self.peer.burst.call_one(*burst("peer", safe - self.replaced, gone))
        ours = Burst(*burst("owner", safe, gone))
        if self.rng.random() < 0.5:
            await asyncio.sleep(0.001)
        yield
        self.sent += await ours.finish()
        self.sent += await value(theirs, "the peer's burst")

    def back(self, failure):
        self.heard += [("restart", rank) for rank in failure.crashed_ranks]

    def failed(self, failure):
        self.reports.append(failure.report())
        self.heard += [("failure", rank) for rank in failure.crashed_ranks]

    async def hear(self, *notices):
        self.expected += notices
        await until(lambda: len(self.heard) >= len(self.expected), f"the notices {notices}")
        same = sorted(self.heard) == sorted(self.expected)
        expect(same, f"the owner heard {self.heard}, not {self.expected}")
