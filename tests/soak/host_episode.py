"""A host episode is a mesh on workers from its attach to its end, with faults of whole hosts."""

import os
import signal
import threading
import time

import resources
from checks import expect, until, value
from episode import Episode
from fleet import SIZE, Visitor, wait_for_family
from workers import PRELOAD, exists

from monarch.actor import Restart, attach_to_workers

LIVENESS_S = 3
LATENESS_S = 1  # what a busy machine may add before this process acts on a report
STEPS_MAX = 4


class HostEpisode(Episode):
    """Only the controller can play it. Its meshes are flat views, as `Episode` expects."""

    PREFIX = "h"

    def __init__(self, seed, index, folder, peer, fleet, relays):
        super().__init__(seed, index, folder, peer)
        self.fleet, self.relays = fleet, relays
        self.attached, self.lost = [], []  # workers
        self.relayed = []  # the addresses of the workers that are dialled through a relay

    async def act(self):
        rng = self.rng
        await self.attach()
        async with self.traffic():
            await self.find_pids()
        faults = {
            self.kill_worker: 3,
            self.kill_agent: 3,
            self.freeze_briefly: 2,
            self.freeze_too_long: 1,
            self.reset: 6 * bool(self.relayed),
            self.vanish: 2,
            self.die: 1,
        }
        for _ in range(rng.randint(1, STEPS_MAX)):
            if self.living():
                await rng.choices(list(faults), list(faults.values()))[0]()
        await self.end()

    async def attach(self):
        rng = self.rng
        self.spares_left = rng.choice((0, 0, 1, 2))
        size = SIZE - self.spares_left if rng.random() < 0.1 else rng.randint(1, 3)
        weights = [4 if worker in self.fleet.long_lived else 1 for worker in self.fleet.workers]
        self.attached = list(dict.fromkeys(rng.choices(self.fleet.workers, weights, k=1000)))
        del self.attached[size + self.spares_left :]
        has_relays, addresses = rng.random() < 0.4, []
        for worker in self.attached:
            address = worker.address
            if has_relays and worker.is_tcp:
                self.relayed.append(address)
                address = await value(self.relays.open.call_one(address), "a new relay")
            addresses.append(address)
        self.steps.append(f"{addresses} with {self.spares_left} spares")
        self.hosts = attach_to_workers(workers=addresses[:size], spares=addresses[size:])
        await value(self.hosts.initialized, "the attach")

        allowed = rng.choice((0, STEPS_MAX, STEPS_MAX))
        self.together = bool(allowed) and rng.random() < 0.25
        self.per_host = rng.randint(1, 2)
        self.restarts_left = [allowed] * (size * self.per_host)
        self.steps.append(f"{self.per_host} procs each, {allowed} restarts, {self.together=}")
        restart = Restart(allowed, 3600, together=self.together, on_restart=self.back)
        self.procs = self.hosts.spawn_procs(
            {"procs": self.per_host},
            name=self.name,
            preload=PRELOAD,
            restart=restart if allowed else None,
        ).flatten("gpus")
        self.spawn_workers()

    async def end(self):
        has_long_lived = set(self.attached + self.lost) & set(self.fleet.long_lived)
        retires = self.rng.random() < 0.5 and not has_long_lived
        self.steps.append("shutdown" if retires else "stop")
        async with self.traffic(self.living()):
            await value(self.hosts.shutdown() if retires else self.hosts.stop(), "the hosts' end")
        for worker in self.attached if retires else ():
            await until(lambda w=worker: w.process.poll() is not None, f"{worker.address} to exit")
            expect(worker.process.returncode == 0, f"{worker.address} exited with an error")
        for worker in self.lost if retires else ():  # a lost host's worker may have been told too
            worker.process.terminate()
            await until(lambda w=worker: w.process.poll() is not None, f"{worker.address} to exit")
        await self.fleet.rest()
        await value(self.relays.close.call_one(self.relayed), "the end of the relays")

    async def kill_worker(self):
        worker, ranks = self.victim()
        if worker in self.fleet.long_lived:
            return await self.kill_agent()
        self.begin("kill a worker", ranks)
        family = worker.family()
        await self.lose(worker, ranks, worker.process.kill)
        await wait_for_family(family, "a killed worker's processes")
        worker.process.wait()

    async def kill_agent(self):
        worker, ranks = self.victim()
        self.begin("kill an agent", ranks)
        agent = resources.parent(self.pids[ranks[0]])
        family = [resources.parent(agent), agent, *resources.descendants(agent)]
        await self.lose(worker, ranks, lambda: os.kill(agent, signal.SIGKILL))
        await wait_for_family(family, "a killed agent's processes")

    async def freeze_too_long(self):
        worker, ranks = self.victim()
        self.begin("freeze a worker for too long", ranks)
        family, pids = worker.family(), [self.pids[rank] for rank in ranks]
        await self.lose(worker, ranks, lambda: os.kill(worker.pid, signal.SIGSTOP))
        expect(not any(map(exists, pids)), "procs outlived the report of their frozen worker")
        os.kill(worker.pid, signal.SIGCONT)
        await wait_for_family(family, "the processes of a worker that came back")
        async with self.traffic():
            await self.find_pids()

    async def freeze_briefly(self):
        worker, ranks = self.victim()
        self.begin("freeze a worker briefly", ranks)
        seconds, start = self.rng.uniform(0, 0.4) * LIVENESS_S, time.monotonic()

        def thaw():
            os.kill(worker.pid, signal.SIGCONT)
            self.steps.append(f"thawed after {time.monotonic() - start:.2f} s")

        # On a thread, since other episodes may hold up the loop.
        timer = threading.Timer(seconds, thaw)
        os.kill(worker.pid, signal.SIGSTOP)
        timer.start()
        async with self.traffic():
            await until(lambda: not timer.is_alive(), "the thaw")

    async def reset(self):
        targets = self.rng.sample(self.relayed, self.rng.randint(1, len(self.relayed)))
        self.begin("reset connections", targets)
        for _ in range(self.rng.randint(1, 3)):
            async with self.traffic():
                await value(self.relays.reset.call_one(targets), "a reset")

    async def vanish(self):
        """Another controller comes to some of these workers and goes. Only its procs may end."""
        workers = self.rng.sample(self.attached, min(2, len(self.attached)))
        how = self.rng.choice(("kill", "kill", "kill all of", "freeze all of"))
        self.begin(f"{how} another controller", [worker.address for worker in workers])
        ours = {pid for worker in workers for pid in worker.family()}
        visitor = Visitor(workers, f"{LIVENESS_S}s")
        await visitor.arrive()
        theirs = [pid for worker in workers for pid in worker.family() if pid not in ours]
        family = list(resources.descendants(visitor.process.pid))
        async with self.traffic():
            for pid in family if "all" in how else ():
                os.kill(pid, signal.SIGSTOP)
            if "kill" in how:
                self.kill_visitor(visitor, family if "all" in how else ())
        await wait_for_family(theirs, "the procs of a controller that has vanished")
        if "freeze" in how:
            self.kill_visitor(visitor, family)
        await wait_for_family(family, "the processes of a killed controller")

    def kill_visitor(self, visitor, family):
        visitor.process.kill()
        visitor.process.wait()
        for pid in reversed(family):
            os.kill(pid, signal.SIGKILL)

    async def lose(self, worker, ranks, inflict):
        """The host of these ranks is lost. They start again on a spare if they can."""
        moves = bool(self.spares_left and self.restarts_left[ranks[0]])
        self.spares_left = max(0, self.spares_left - 1)
        ending = set(self.living() if self.together and moves else ranks)
        self.replaced |= ending
        self.attached.remove(worker)
        self.lost.append(worker)
        async with self.traffic(ending):
            inflict()
            start = time.monotonic()
            await self.hear(*[("restart" if moves else "failure", rank) for rank in ranks])
            delay = time.monotonic() - start
            expect(delay < LIVENESS_S + LATENESS_S, f"the loss was reported after {delay:.1f} s")
        if not moves:
            self.gone |= set(ranks)
        async with self.traffic():
            await self.find_pids()

    def victim(self):
        """A worker, and the living ranks on it."""
        host = self.rng.choice(self.living()) // self.per_host
        ranks = [rank for rank in self.living() if rank // self.per_host == host]
        workers = {worker.pid: worker for worker in self.attached}
        pid = self.pids[ranks[0]]
        while pid not in workers:
            pid = resources.parent(pid)
        return workers[pid], ranks

    def begin(self, fault, ranks):
        self.steps.append(f"{fault} {list(ranks)}")
        self.tally.update([fault, "host faults"])
