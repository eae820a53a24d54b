"""The controllers of `test_hosts.py`: `host_scenarios.py NETWORK SCENARIO [SEED]`.

Each runs in the controller's namespace, and inflicts its own faults on the pickled network.
Hosts 0, 4, 8 and so on are the tops of the tree, and each relays for the three after it.
"""

import asyncio
import pickle
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from host_traffic import GPUS, PATIENCE_S, Recorder, Sender, Traffic

import monarch.actor
from monarch.actor import Restart, attach_to_workers
from monarch.config import configure

PORT = 26600
FANOUT = 8
SUBTREE = 4
LIVENESS_S = 6
SHORT_OUTAGE_S = 0.45 * LIVENESS_S  # up to a half is survived, and healing takes a moment


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def ranks_of(hosts):
    return [host * GPUS + gpu for host in sorted(hosts) for gpu in range(GPUS)]


def wait_until(predicate, what):
    deadline = time.monotonic() + PATIENCE_S
    while not predicate():
        assert time.monotonic() < deadline, f"waited {PATIENCE_S} s for {what}"
        time.sleep(0.01)


@dataclass
class Notice:
    rank: int
    report: str
    time: float
    was_running: bool  # its proc, at that time


class Job:
    """Two recorders on each host, and what the controller has been told of them."""

    def __init__(self, network, spares=0, liveness_s=LIVENESS_S):
        self.network, self.pids = network, []
        self.deaths, self.restarts, self.strays = [], [], []
        monarch.actor.unhandled_fault_hook = lambda failure: self.hear(failure, self.deaths)
        if liveness_s:
            configure(liveness_timeout=f"{liveness_s}s")
        addresses = [f"tcp://{host.name}:{PORT}" for host in network.hosts]
        self.size = len(addresses) - spares
        self.hosts = attach_to_workers(
            workers=addresses[: self.size], spares=addresses[self.size :]
        )
        self.hosts.initialized.get(PATIENCE_S)
        restart = Restart(on_restart=lambda failure: self.hear(failure, self.restarts))
        self.procs = self.hosts.spawn_procs({"gpus": GPUS}, restart=restart if spares else None)
        self.recorders = self.procs.spawn("recorders", Recorder)
        assert self.locate() == [network.hosts[rank // GPUS].name for rank in self.ranks()]

    def ranks(self, without=()):
        return ranks_of(set(range(self.size)) - set(without))

    def namespaces(self, hosts):
        return [self.network.hosts[host] for host in hosts]

    def locate(self):
        """The name of each rank's host."""
        names, self.pids = zip(*self.recorders.where.call().get(PATIENCE_S).values(), strict=True)
        return list(names)

    def hear(self, failure, notices):
        now = time.monotonic()
        if failure.mesh_name == "root":  # a broadcast has come back from a dead rank
            return
        if failure.mesh_name == "senders" or not self.pids:
            return self.strays.append(failure.report())
        for rank in failure.crashed_ranks:
            notices.append(Notice(rank, failure.report(), now, is_running(self.pids[rank])))

    def expect(self, notices, hosts):
        """Each rank on these hosts is reported once, after its proc has gone, and no other is."""
        ranks = ranks_of(hosts)
        wait_until(lambda: len(notices) >= len(ranks) or self.strays, f"reports of hosts {hosts}")
        assert not self.strays, self.strays
        wrong = [notice.report for notice in notices if notice.rank not in ranks]
        assert not wrong, f"only hosts {hosts} were lost: {wrong}"
        assert sorted(notice.rank for notice in notices) == ranks
        assert not (early := [notice for notice in notices if notice.was_running]), early

    def ping(self, without=()):
        recorders = self.recorders.flatten("rank")
        for call in [recorders.slice(rank=r).where.call_one() for r in self.ranks(without)]:
            call.get(PATIENCE_S)


def links(network):
    def check(after):
        peers = {address for address, _ in network.controller.connections()}
        assert len(network.controller.connections()) <= FANOUT, f"after {after}: {peers}"
        assert peers == {host.address for host in network.hosts[::SUBTREE]}, f"after {after}"
        assert not network.controller.listening_ports()
        for host in network.hosts:
            connections = host.connections()
            assert len(connections) <= SUBTREE, f"{host.name} after {after}: {connections}"
            assert host.listening_ports() == {PORT}

    job = Job(network)
    check("the spawn")
    job.ping()
    job.recorders.slice(hosts=slice(1, None, 3)).where.call().get(PATIENCE_S)
    check("calls")
    job.recorders.greet.call().get(PATIENCE_S)
    check("output")
    job.procs.stop().get(PATIENCE_S)
    assert not any(map(is_running, job.pids))
    check("the stop")
    job.hosts.stop().get(PATIENCE_S)
    job.expect(job.deaths, [])
    wait_until(lambda: not any(host.connections() for host in network.hosts), "links to close")


class Storm:
    """Each kind of fault hits a leaf, a relay and a whole subtree, in an order set by the seed."""

    def __init__(self, job, seed):
        self.job, self.network = job, job.network
        self.rng, self.lost = random.Random(seed), set()
        tops = self.rng.sample(range(0, job.size, SUBTREE), 2)
        #: A relay and a leaf, which are never lost. The leaf's relay may be.
        self.senders = [tops[0], tops[1] + self.rng.randrange(1, SUBTREE)]

    def rage(self):
        kinds = self.reset, self.outage, self.partition, self.kill
        plan = [(kind, shape) for kind in kinds for shape in ("leaf", "relay", "subtree")]
        plan += [(self.reset, "controller"), (self.outage, "controller"), (self.reset, "all")]
        self.rng.shuffle(plan)
        for kind, shape in plan:
            hosts = self.victims(shape, is_fatal=kind in (self.partition, self.kill))
            print(f"{kind.__name__}: {shape} {hosts}")
            kind(hosts, self.job.namespaces(hosts) or [self.network.controller])
            self.job.expect(self.job.deaths, self.lost)
            self.job.ping(without=self.lost)

    def victims(self, shape, is_fatal):
        everyone = range(self.job.size)
        choices = {
            "leaf": [[host] for host in everyone if host % SUBTREE],
            "relay": [[host] for host in everyone[::SUBTREE]],
            "subtree": [list(everyone[top : top + SUBTREE]) for top in everyone[::SUBTREE]],
            "controller": [[]],
            "all": [sorted(set(everyone) - self.lost)],
        }[shape]
        spared = set(self.senders if is_fatal else ())
        return self.rng.choice(
            [c for c in choices if not spared & set(c) and not self.lost & set(c[:1])]
        )

    def reset(self, hosts, namespaces):
        count = 0
        for _ in range(3):
            count += sum(namespace.reset_connections() for namespace in namespaces)
            time.sleep(self.rng.random() / 5)
        assert count, "no connection was reset: the kernel may lack CONFIG_INET_DIAG_DESTROY"

    def outage(self, hosts, namespaces):
        duration = self.rng.uniform(0.4, 1) * SHORT_OUTAGE_S
        self.network.partition(namespaces)
        time.sleep(duration)
        self.network.heal()

    def partition(self, hosts, namespaces):
        self.lost |= set(hosts)
        self.network.partition(namespaces)
        self.job.expect(self.job.deaths, self.lost)
        self.network.heal()

    def kill(self, hosts, namespaces):
        self.lost |= set(hosts)
        for namespace in namespaces:
            namespace.kill()


def storm(network, seed):
    job = Job(network)
    faults = Storm(job, seed)
    print(f"seed {seed}; hosts {faults.senders} send too")
    senders = {
        f"host{host}": job.procs.slice(hosts=host, gpus=0).spawn("senders", Sender)
        for host in faults.senders
    }
    network.set_loss(2)
    for name, sender in senders.items():
        sender.start.call_one(name, seed, job.recorders).get(PATIENCE_S)

    async def send():
        traffic = Traffic("the controller", seed, job.recorders)
        await asyncio.to_thread(faults.rage)
        survivors = job.ranks(without=faults.lost)
        theirs = [sender.finish.call_one(survivors) for sender in senders.values()]
        print(await traffic.finish(survivors), *[await summary for summary in theirs], sep="\n")

    asyncio.run(send())
    assert network.packets_lost() > 0
    for sender in senders.values():
        sender.stop().get(PATIENCE_S)
    job.hosts.stop().get(PATIENCE_S)
    job.expect(job.deaths, faults.lost)


def lossy_burst(network):
    job = Job(network, liveness_s=None)
    network.set_loss(1)
    sizes = [100_000 if number % 50 == 0 else 1000 for number in range(1000)]
    calls = [job.recorders.note.call("burst", n, bytes([n % 251]) * s) for n, s in enumerate(sizes)]
    for number, call in enumerate(calls):
        assert list(call.get(PATIENCE_S).values()) == [(rank, number) for rank in job.ranks()]
    for noted in job.recorders.noted.call().get(PATIENCE_S).values():
        assert noted["burst"] == list(range(len(calls)))
    assert network.packets_lost() > 100
    job.hosts.stop().get(PATIENCE_S)
    job.expect(job.deaths, [])


def silent_subtree(network):
    job, lost = Job(network), range(8, 12)
    network.partition(job.namespaces(lost))
    start = time.monotonic()
    call = job.recorders.where.call()
    error = call.exception(PATIENCE_S)
    assert isinstance(error, monarch.actor.SupervisionError) and "silent" in str(error), error
    job.expect(job.deaths, lost)
    delays = [notice.time - start for notice in job.deaths]
    assert min(delays) > LIVENESS_S / 2 and max(delays) < LIVENESS_S, delays

    network.heal()
    job.ping(without=lost)
    again = attach_to_workers(
        workers=[f"tcp://{namespace.name}:{PORT}" for namespace in job.namespaces(lost)]
    )
    places = again.spawn_procs().spawn("again", Recorder).where.call().get(PATIENCE_S).values()
    assert [name for name, _ in places] == [namespace.name for namespace in job.namespaces(lost)]
    stale = job.recorders.slice(hosts=lost[0]).where.call()
    assert isinstance(stale.exception(PATIENCE_S), monarch.actor.SupervisionError)
    job.expect(job.deaths, lost)


def silent_controller(network):
    # A host has a twentieth of it to kill its procs, and here all share one machine's cores.
    liveness_s = 24
    job = Job(network, liveness_s=liveness_s)
    network.partition([network.controller])
    start = time.monotonic()
    wait_until(lambda: not any(map(is_running, job.pids)), "the procs to end")
    assert time.monotonic() - start < liveness_s
    job.expect(job.deaths, range(job.size))
    assert (delay := job.deaths[-1].time - start) < liveness_s, delay


def spares(network):
    job = Job(network, spares=2)
    relay, leaf, last = 4, 13, 8
    old_view, before = job.recorders.slice(hosts=relay), job.locate()
    job.recorders.note.call("before", 0, b"").get(PATIENCE_S)

    network.partition(job.namespaces([relay]))
    job.expect(job.restarts, [relay])
    network.heal()
    network.hosts[leaf].kill()
    job.expect(job.restarts, [relay, leaf])

    after, moved = job.locate(), ranks_of([relay, leaf])
    assert [rank for rank in job.ranks() if after[rank] != before[rank]] == moved
    assert {after[rank] for rank in moved} == {
        namespace.name for namespace in network.hosts[job.size :]
    }
    noted = job.recorders.noted.call().get(PATIENCE_S).values()
    assert [rank for rank, numbers in enumerate(noted) if not numbers] == moved
    replies = old_view.note.call("after", 1, b"").get(PATIENCE_S).values()
    assert list(replies) == [(rank, 1) for rank in ranks_of([relay])]
    job.expect(job.deaths, [])

    network.hosts[last].kill()  # no spare is left
    job.expect(job.deaths, [last])
    job.ping(without=[last])
    job.expect(job.restarts, [relay, leaf])


def shutdown(network):
    job = Job(network)
    job.hosts.shutdown().get(PATIENCE_S)
    assert not any(map(is_running, job.pids))
    job.expect(job.deaths, [])


if __name__ == "__main__":
    _, path, scenario, *arguments = sys.argv
    globals()[scenario](pickle.loads(Path(path).read_bytes()), *arguments)
