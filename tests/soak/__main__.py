"""`make soak` runs this seeded mix of spawns, calls, stops and faults on real procs and workers.

The seed fixes what each episode does, but not the timing.
"""

import argparse
import asyncio
import faulthandler
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import resources
from checks import PATIENCE_S, Violation, expect, value
from driver import Driver, Owner
from fleet import Fleet, Relays
from host_episode import LIVENESS_S, HostEpisode
from workers import spawn_procs

import monarch.actor
from monarch.config import configure

CONCURRENT_EPISODES = 8
CONCURRENT_HOST_EPISODES = 3  # those on workers
FAULTS_PER_HOST_FAULT = 40
FAULTS_PER_TRAINING_FAULT = 160
IDLE_MESH_SIZE = 16
ROUNDS = 10
WARM_UP_ROUNDS = 6
REST_S = 20  # longer than an idle segment stays in its pool


class Soak:
    """The controller's root owns the even episodes, and an actor in a long-lived proc the odd.

    Episodes on workers run beside them, and are numbered apart.
    """

    def __init__(self, seed, folder, start):
        self.indices, self.host_indices = itertools.count(start), itertools.count(start)
        self.folder, self.tally = folder, Counter()
        self.owner = Owner(seed, folder)
        monarch.actor.unhandled_fault_hook = self.owner.notice
        self.local = monarch.actor.this_proc().spawn("local", Driver, seed, folder)
        self.remote = spawn_procs("remote", 1).spawn("remote", Driver, seed, folder)

    async def run(self, faults, host_faults):
        await value(self.remote.initialized, "the first spawn")
        family = resources.descendants()
        self.agent = [pid for pid, name in family.items() if name == "monarch-host"][-1]
        self.relays = spawn_procs("relays", 1).spawn("relays", Relays)
        self.fleets = [
            Fleet(self.folder) for _ in range(CONCURRENT_HOST_EPISODES if host_faults else 0)
        ]
        for fleet in self.fleets:
            await fleet.rest()
        start = time.monotonic()
        for round_ in range(1, ROUNDS + 1):
            await asyncio.gather(
                *(self.run_episodes(faults * round_ / ROUNDS) for _ in range(CONCURRENT_EPISODES)),
                *(
                    self.run_host_episodes(fleet, host_faults * round_ / ROUNDS)
                    for fleet in self.fleets
                ),
            )
            if round_ in (WARM_UP_ROUNDS, ROUNDS):
                await self.replace_records()
            usage = await self.usage()
            amounts = (f"{name} {'/'.join(map(str, u.values()))}" for name, u in usage.items())
            counts = f"{self.tally['faults']:6} + {self.tally['host faults']:3} faults "
            print(f"{time.monotonic() - start:4.0f} s {counts}", *amounts)
            if round_ == WARM_UP_ROUNDS:
                warm, ranks_when_warm = usage, self.tally["ranks"]
        deadline = time.monotonic() + REST_S
        while grown := resources.growth(warm, usage, ranks_when_warm, self.tally["ranks"]):
            expect(time.monotonic() < deadline, f"a leak since the warm-up: {grown}")
            await asyncio.sleep(0.5)
            usage = await self.usage()
        for fleet in self.fleets:
            await fleet.close()

    async def run_episodes(self, faults):
        while self.tally["faults"] < faults:
            faulthandler.dump_traceback_later(3 * PATIENCE_S, exit=True, file=sys.stdout)
            if (index := next(self.indices)) % 2:
                tally = await self.remote.play.call_one(index, self.local)
            else:
                tally = await self.owner.play(index, self.remote)
            self.tally += tally

    async def run_host_episodes(self, fleet, faults):
        while self.tally["host faults"] < faults:
            faulthandler.dump_traceback_later(3 * PATIENCE_S, exit=True, file=sys.stdout)
            index = next(self.host_indices)
            tally = await self.owner.play(index, self.remote, fleet, self.relays, kind=HostEpisode)
            self.tally += tally

    async def replace_records(self):
        """Fills the agent's records of ended procs with those of procs that did nothing.

        The episodes' records differ so much in size that their sum swings by more than the slack.
        """
        for _ in range(resources.RECORDS_MAX // IDLE_MESH_SIZE):
            idle = spawn_procs("idle", IDLE_MESH_SIZE)
            await value(idle.initialized, "the start of idle procs")
            await value(idle.stop(), "the stop of idle procs")
            self.tally["ranks"] += IDLE_MESH_SIZE

    async def usage(self):
        proc = await value(self.remote.rest.call_one(), "the proc's rest")
        usage = {
            "controller": self.owner.rest(),
            "agent": resources.agent_usage(self.agent),
            "proc": proc,
        }
        if self.fleets:
            [gateway] = filter(resources.is_gateway, resources.descendants())
            usage["gateway"] = resources.usage(gateway)
            for i, worker in enumerate(self.fleets[0].long_lived):
                usage[f"worker{i}"] = resources.usage(worker.pid)
        return usage


async def soak(seed, folder, start, faults, host_faults):
    run = Soak(seed, folder, start)
    try:
        await run.run(faults, host_faults)
    except monarch.actor.ActorError as error:
        raise Violation(str(error.exception)) from None
    await value(monarch.actor.shutdown_context(), "the shutdown")
    expect(not (left := resources.descendants()), f"processes are left: {left}")
    return run.tally


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument(
        "--host-faults", type=int, help=f"by default one for {FAULTS_PER_HOST_FAULT} of the others"
    )
    parser.add_argument("--start", type=int, default=0, help="the first episode")
    options = parser.parse_args()
    if (host_faults := options.host_faults) is None:
        host_faults = options.faults // FAULTS_PER_HOST_FAULT
    folder = Path(tempfile.mkdtemp(prefix="monarch-soak-"))
    os.environ["MONARCH_KEY_FILE"] = str(folder / "key")
    sys.stdout.reconfigure(line_buffering=True)
    print(f"seed {options.seed}; log and journals in {folder}; {'/'.join(resources.SLACK)}")
    with open(folder / "log", "a") as log:  # every restart is logged
        os.dup2(log.fileno(), sys.stderr.fileno())
    resources.adopt_orphans()
    configure(
        stop_actor_timeout="500ms",
        cleanup_timeout="500ms",
        process_exit_timeout="500ms",
        mailbox_bytes=256 << 10,
        liveness_timeout=f"{LIVENESS_S}s",
    )
    try:
        tally = asyncio.run(soak(options.seed, folder, options.start, options.faults, host_faults))
    except Exception as error:
        problem = error if isinstance(error, Violation) else traceback.format_exc()
        print(f"FAILED with seed {options.seed}: {problem}")
        return 1
    print("passed:", ", ".join(f"{count} {name}" for name, count in tally.most_common()))
    if training_faults := options.faults // FAULTS_PER_TRAINING_FAULT:
        script = Path(__file__).with_name("training.py")
        if subprocess.call([sys.executable, script, str(options.seed), str(training_faults)]):
            print(f"FAILED with seed {options.seed}, in training: see the log")
            return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
