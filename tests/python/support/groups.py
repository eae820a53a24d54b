"""This module makes process groups of any size and layout, out of one pool of procs."""

import itertools
import os
from datetime import timedelta

from hosts import PATIENCE_S, Probe

from monarch.actor import ActorError

HOSTS, PER_HOST = 3, 8
_numbers = itertools.count()


def _join(path, rank, size, timeout_s):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    if dist.is_initialized():
        dist.group.WORLD.abort()
        dist.destroy_process_group()
    store, timeout = dist.FileStore(path, -1), timedelta(seconds=timeout_s)
    dist.init_process_group("monarch", store=store, rank=rank, world_size=size, timeout=timeout)
    return dist.group.WORLD.routes()


class Ranks:
    def __init__(self, members, folder):
        self.members, self._folder = members, folder

    def new_store(self):
        return str(self._folder / f"store{next(_numbers)}")

    def join(self, timeout_s=PATIENCE_S):
        """Each rank's routes."""
        store, size = self.new_store(), len(self.members)
        calls = [self.start(rank, _join, store, rank, size, timeout_s) for rank in range(size)]
        return [call.get(timeout=PATIENCE_S) for call in calls]

    def start(self, rank, function, *args):
        return self.members[rank].run.call_one(function, *args)

    def start_all(self, function, *args, but=()):
        ranks = [rank for rank in range(len(self.members)) if rank not in but]
        return [self.start(rank, function, *args) for rank in ranks]

    def run(self, function, *args, but=()):
        return [call.get(timeout=PATIENCE_S) for call in self.start_all(function, *args, but=but)]

    def errors(self, function, *args, but=()):
        return errors_of(self.start_all(function, *args, but=but))


def errors_of(calls):
    """The type and text of what each has raised."""
    errors = [call.exception(timeout=PATIENCE_S) for call in calls]
    assert all(isinstance(error, ActorError) for error in errors), errors
    return [f"{type(error.exception).__name__}: {error.exception}" for error in errors]


class Pool:
    def __init__(self, cluster, folder):
        self._hosts, self._folder = cluster.attach(cluster.workers(HOSTS)), folder
        self._probes = self._spawn(self._hosts, {"procs": PER_HOST})

    def _spawn(self, hosts, per_host=None):
        procs = hosts.spawn_procs(per_host, preload=["torch", "monarch.distributed"])
        return procs.spawn("ranks", Probe)

    def group(self, layout, doomed=None, **options):
        """`layout` has the host of each rank. The `doomed` rank gets a proc of its own."""
        members = [
            self._spawn(self._hosts.slice(hosts=host))
            if rank == doomed
            else self._probes.slice(hosts=host, procs=layout[:rank].count(host))
            for rank, host in enumerate(layout)
        ]
        ranks = Ranks(members, self._folder)
        for host, routes in zip(layout, ranks.join(**options), strict=True):
            assert routes.count("copy") == 1
            assert [route == "tls" for route in routes] == [other != host for other in layout]
        return ranks
