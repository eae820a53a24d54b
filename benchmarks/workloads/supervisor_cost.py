"""The CPU time that the supervisor of `monarch.ft` takes for a step, with modelled ranks.

The supervisor is the real actor, in a proc of its own, and only the starting of procs is replaced.
One other proc plays the ranks, which encode their reports, records and heartbeats as real ones do,
and passes those through real native relays. Each relay has its own channel, and they answer one
after the other, so that the supervisor is woken for each. A monitor reads all that it is sent.
"""

import asyncio
import itertools
import pickle
import time

from monarch import _native
from monarch._native import Act, Order
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Actor, Channel, endpoint, this_host, this_proc
from monarch.ft._monitor_feed import FeedReader
from monarch.ft._options import Options
from monarch.ft._protocol import MonitorInterface, RankPorts, join_records, split_records
from monarch.ft._relay.actor import Attach
from monarch.ft._supervisor.routes import _Relay
from monarch.ft._supervisor.supervisor import Supervisor

import sampling

RANKS = 8
STEP_S = 1.0
WARM_UP_STEPS = 3
STEPS_PER_SAMPLE = 4
SAMPLES = 6
# Digests of this cost are compared every 200 s, so they fall outside the measured steps.
DIGEST_S = 1.0


class ModelledSupervisor(Supervisor):
    def __init__(self, options, monitor, model):
        super().__init__(PickledValue.of(None), options, monitor)
        self._model = model

    @endpoint
    async def cpu_seconds(self):
        """Returns the time of all threads of this process."""
        return time.process_time()

    async def _run_replica(self, replica_id, handle):
        self._routes._run_relay = self._run_relay
        handle._slots = self._allocator.allocate()
        self._model.start_replica.broadcast(replica_id, handle.index)

    async def _run_relay(self, section, host):
        relay_id = next(self._routes._numbers)
        intervals = self._dispatcher.heartbeat_interval, self._dispatcher.relay_interval
        port = await self._model.start_relay.call_one(relay_id, *intervals)
        await self._routes._use(section, _Relay(relay_id, port), asyncio.Future())


class ModelReplica:
    """Its ranks do the same at the same time."""

    def __init__(self, replica_id, index):
        self.id, self.index = replica_id, index
        self.parcels = 0
        self.training = None

    def report(self, relay, order):
        digest = ("equal", DIGEST_S) if order.digest else ("", 0.0)
        values = [(order.step, pickle.dumps({"loss": 0.25}))] if order.act is Act.TRAIN else []
        for rank in range(RANKS):
            records = join_records(self.index, rank, values)
            fields = False, True, "", 512.0, 0, *digest, False, None, records
            relay.receive(_native.encode_report(self.id, rank, order.id, *fields))

    def beat(self, relay):
        for rank in range(RANKS):
            fields = self.parcels, self.training is None, False, 0.0, self.parcels, 0
            relay.receive(_native.encode_heartbeat(self.id, rank, *fields))


class Model(Actor):
    """It plays all replicas and their relays."""

    def __init__(self):
        self.replicas = {}
        self.tasks = []
        # What is sent to ranks before their relay has started is sent again through it.
        self.unread, self.unread_receiver = Channel.open()

    @endpoint
    async def meet(self, supervisor):
        self.supervisor = supervisor

    @endpoint
    async def start_replica(self, replica_id, index):
        self.replicas[replica_id] = ModelReplica(replica_id, index)
        ports = RankPorts(self.unread, self.unread)
        for rank in range(RANKS):
            self.supervisor.rank_ready.broadcast(replica_id, rank, ports, 10**6, 1, 64, "model")

    @endpoint
    async def start_relay(self, relay_id, heartbeat_interval, relay_interval):
        port, messages = Channel.open()
        relay = _native.Relay(relay_id, RANKS, heartbeat_interval, relay_interval)
        attached = []
        work = self.obey(relay, attached, messages), self.beat(relay, attached, heartbeat_interval)
        self.tasks += map(asyncio.create_task, work)
        return port

    async def obey(self, relay, attached, messages):
        while True:
            message = await messages.recv()
            if isinstance(message, Attach):
                relay.attach(message.replica_id)
                attached.append(self.replicas[message.replica_id])
                continue
            for replica_id, number, orders, _, _ in relay.expect(message[0]):
                replica = self.replicas[replica_id]
                if number > replica.parcels:
                    replica.parcels = number
                    for order in Order.decode(orders):
                        if order.act is Act.TRAIN:
                            replica.training = order
                        elif order.id:
                            replica.report(relay, order)
            self.flush(relay)
            if any(replica.training for replica in attached):
                await asyncio.sleep(STEP_S)
                for replica in attached:
                    replica.report(relay, replica.training)
                    replica.training = None
                self.flush(relay)

    async def beat(self, relay, attached, interval):
        while True:
            for replica in attached:
                replica.beat(relay)
            self.flush(relay)
            await asyncio.sleep(interval)

    def flush(self, relay):
        if feedback := relay.flush():
            self.supervisor.feed_back.broadcast(feedback)


class CountingMonitor(MonitorInterface):
    """It sends the step, the members and the number of records of each commit to a port."""

    def __init__(self, commits):
        self.commits = commits
        self.feed = FeedReader()

    @endpoint
    def receive(self, chunk):
        for method, args, _ in self.feed.reports(chunk):
            if method == "committed":
                until, members, records, _ = args
                self.commits.send((until, len(members), sum(1 for _ in split_records(records))))
            elif method != "rewound":
                self.commits.send((method, args))


def cpu_per_step(replicas):
    port, commits = Channel.open()
    monitor = this_proc().spawn("monitor", CountingMonitor, port)
    meshes = [this_host().spawn_procs() for _ in range(2)]
    model = meshes[0].spawn("model", Model)
    options = Options(replicas, per_host={"gpus": RANKS})
    supervisor = meshes[1].spawn("supervisor", ModelledSupervisor, options, monitor, model)
    model.meet.call_one(supervisor).get()
    supervisor.begin.call_one(supervisor).get()
    samples = []
    for step in range(1, WARM_UP_STEPS + SAMPLES * STEPS_PER_SAMPLE + 1):
        sampling.check(commits.recv().get(), (step, replicas, replicas * RANKS))
        if step >= WARM_UP_STEPS and (step - WARM_UP_STEPS) % STEPS_PER_SAMPLE == 0:
            samples.append(supervisor.cpu_seconds.call_one().get())
    for procs in meshes:
        procs.stop().get()
    return [(late - early) / STEPS_PER_SAMPLE for early, late in itertools.pairwise(samples)]


def supervisor_cpu():
    return {"ours": {f"supervisor_cpu-{count}": cpu_per_step(count) for count in (128, 2048)}}


if __name__ == "__main__":
    sampling.main(globals())
