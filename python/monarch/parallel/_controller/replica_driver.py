"""A planned model as one replica of `monarch.ft`. Each of the trainer's commands is a step there,
so it is tried again if a replica dies, and a replacement catches up through the same sequence."""

import contextlib
import dataclasses
import functools
import math
import pickle
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import PrefixStore

from monarch import ft
from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._runtime.serialization.pickling import Sealed, dumps
from monarch.actor import ProcMesh, SupervisionError, this_proc
from monarch.ft._options import Options
from monarch.ft._rank.data_layout import Shards
from monarch.ft._results import TrainingError
from monarch.parallel._controller.command_log import CHANGES, CommandLog
from monarch.parallel._controller.trainer_actor import Driver, Stats
from monarch.parallel._rank.failures import Failed, values_of
from monarch.parallel._rank.state.sharded import NewOptimizers, adopt_own_objects
from monarch.parallel._rank.totals import Totals
from monarch.parallel._rank.worker import TrainerWorker

_SHARES = 1 << 20  # of a batch, whatever its rows
_CLOSING_S = 10


class ReplicaDriver(Driver):
    def __init__(self, config: Sealed, device: str, replicas: int, options: dict[str, Any]) -> None:
        super().__init__()
        self._config, self._device, self._replicas, self._options = (
            config,
            device,
            replicas,
            options,
        )
        self._run: Any = None
        self._command_log = this_proc().spawn(
            "desk", CommandLog, Options(replicas, **options).ranks
        )

    def start(self, hosts: Any, requested: Any, cluster: Any) -> None:
        copies = math.ceil(self._replicas * self._options.get("hosts_per_replica", 1) / len(hosts))
        planning = requested, cluster, self._replicas, copies
        train = functools.partial(_serve, self._command_log, self._config, self._device, planning)
        self._run = ft.start(train, self._replicas, non_finite="skip", **self._options)
        self._wait(self._command_log.submit.call_one())
        self.layout = self._command_log.agree.call_one(None, True).get()  # type: ignore[assignment]
        self.command("")  # which all replicas have joined

    def command(self, method: str, *arguments: Any) -> list[Any]:
        return self._wait(self._command_log.submit.call_one(method, arguments))

    def take_seed(self, seed: int) -> None:
        self._command_log.seed.call_one(seed).get()

    def switch(self, *arguments: Any) -> None:
        raise UsageError("replicas keep their plan: save, and load into another trainer")

    def stats(self) -> Stats:
        return dataclasses.replace(
            super().stats(), replicas=[] if self._run.done() else self._run.members
        )

    def procs(self, replica: int) -> list[ProcMesh]:
        return list(self._run.procs(check_int("replica", replica, 0, self._replicas - 1)))

    def close(self) -> None:
        if self._run and not self._run.done():
            with self._run, contextlib.suppress(TimeoutError, TrainingError, SupervisionError):
                self._run.stop()
                self._command_log.close.call_one().get()
                self._run.result(_CLOSING_S * hasattr(self, "layout"))

    def _wait(self, future: Any) -> list[Any]:
        while True:
            with contextlib.suppress(TimeoutError):
                return values_of(future.get(timeout=0.1))
            if self._run.done():
                future.cancel()
                self._run.result()
                raise RuntimeError("the trainer has been closed")


def _serve(
    command_log: CommandLog, config: Sealed, device: str, planning: Any, replica: ft.Replica
) -> None:
    member = _Member(command_log, config, replica)
    member.start(str(replica.device) if device == "auto" else device, *planning)
    shards, is_new = _Shards(member.worker), True
    for step in replica.steps(1 << 40, _SHARES, model=shards, optimizer=_Rest(member.worker)):
        with replica._client.waiting():
            method, arguments = command_log.fetch.call_one(step.index).get()
        shards.write_back()  # what healing, or the leader's last command, has brought
        before = shards.copies() if method == "step" else {}
        if is_new and len(step.parts):
            command_log.joined.broadcast(replica.index)
            is_new = False
        is_asked = method in CHANGES
        for part in step.parts:  # one, unless it only follows the others
            is_asked = is_asked or step.is_leader
            if method == "step":
                member.backward(step.index, shards, arguments, part.samples)
        if method == "step":
            member.update(step, shards, before)
            continue
        if is_asked:
            with replica.busy():
                value = member.attempt(method, *arguments) if method else None
            shards.refresh()
            member.answer(step.index, value)
        step.commit()


class _Member:
    def __init__(self, command_log: CommandLog, config: Sealed, replica: ft.Replica) -> None:
        self._command_log, self._index, self._rank = command_log, replica.index, replica.rank
        self._world: Any = dist.group.WORLD
        self._life = gather(self._world, uuid.uuid4().hex)[0]
        self._config, self._attempts = config.open(), 0
        if (seed := command_log.seed.call_one(None).get()) is not None:
            self._config.seed = seed
        self.worker = TrainerWorker(self._config, self._rank, dist.get_world_size())

    def start(self, device: str, requested: Any, cluster: Any, replicas: int, copies: int) -> None:
        def do(*command: Any) -> Any:
            if isinstance(value := self.attempt(*command), Failed):
                self.answer(-1, value)
                self._command_log.fetch.call_one(1 << 62).get()  # until the run is ended
            return value

        do("join", device)
        known = (
            None if self._rank else self._command_log.agree.call_one(None, self._index > 0).get()
        )
        if not gather(self._world, known is not None)[0]:
            planned = do(
                "plan", requested, cluster, math.ceil(self._config.sample.rows / replicas), copies
            )
            known = planned and self._command_log.agree.call_one(planned[0], True).get()
        do("start", gather(self._world, known)[0])
        self.answer(-1, None)
        if self._rank == 0:
            self._command_log.welcome.broadcast(self._index, self._life)

    def attempt(self, method: str, *arguments: Any) -> Any:
        """If it fails on any rank, all recover and give a `Failed`."""
        value = None
        try:
            value = self._run(method, *arguments)
        except Exception as error:
            value = Failed.of(error, self._rank)
        dist.all_reduce(failures := torch.tensor([isinstance(value, Failed)], device="cpu"))
        if not failures:
            return value
        self._run("recover")
        return value if isinstance(value, Failed) else _echo(self._rank)

    def backward(self, number: int, shards: "_Shards", arguments: Any, share: Any) -> None:
        first = share.start % _SHARES
        done = self.attempt("backward", *arguments, (first, first + len(share), _SHARES))
        if isinstance(done, Failed):
            self._command_log.blame.call_one(number, done).get()
        shards.offer(done)

    def update(self, step: ft.Step, shards: "_Shards", before: dict[str, Tensor]) -> None:
        """An error in any replica's backward pass leaves all of them as they were `before`."""
        if not step.commit():
            return shards.write_back()
        totals, sums, rows = shards.take()
        steps = self.worker.present.steps
        value = (
            _echo(self._rank) if totals.has_failed else self.attempt("update", totals, sums, rows)
        )
        shards.refresh()
        if self.worker.present.steps == steps:
            shards._buffers.update(before)
            shards.write_back()
        return self.answer(step.index, value)

    def answer(self, number: int, value: Any) -> None:
        self._command_log.answer.call_one(number, self._life, self._rank, value).get()

    def _run(self, method: str, *arguments: Any) -> Any:
        self._attempts += 1
        store = PrefixStore(f"trainer/{self._attempts}", self._world.get_group_store())
        return self.worker.run(store, method, *arguments)


def _echo(rank: int) -> Failed:
    return Failed.of(dist.DistBackendError("the command has failed on another rank"), rank)


class _Shards(Shards):
    """What `monarch.ft` sums and heals. It stays the same object when the engine is rebuilt."""

    def __init__(self, worker: TrainerWorker) -> None:
        super().__init__()
        self._worker, engine = worker, worker.present
        weights = engine.layout.analysis.weights
        self.elements = sum(math.prod(each.shape) for each in weights.values())
        self._weights: dict[str, nn.Parameter] = {}
        self.holders = nn.ModuleList()
        for name, shard in engine.stage.shards.items():
            # It sums a sparse Embedding's gradient as a sparse one.
            self.holders.append(holder := nn.Embedding(0, 0, sparse=weights[name].is_table))
            self._weights[name] = holder.weight = nn.Parameter(shard, weights[name].is_trained)
        self._trained = sum(each.is_trained for each in weights.values())
        # Its gradient carries the totals, the rows and the number of replicas that gave them.
        size = len(Totals.of([], [False] * self._trained).vector) + 2
        self.totals = nn.Parameter(torch.zeros(size, dtype=torch.float64, device="cpu"))
        self._buffer_names = [*engine.stage.buffers()]
        self.refresh()

    def refresh(self) -> None:
        stage = self._worker.present.stage
        for name, parameter in self._weights.items():
            parameter.data = stage.shards[name]
        buffers = stage.buffers()
        for number, name in enumerate(self._buffer_names):
            self.register_buffer(str(number), buffers.get(name))
        # As a buffer, the leader's attributes reach all replicas, and an attempt's are undone.
        changes = self._worker.origin.changes(stage.own_modules())
        self._own_attributes = bytearray(dumps(changes))
        pickled = torch.frombuffer(self._own_attributes, dtype=torch.uint8).clone()
        self.register_buffer("attributes", pickled, persistent=False)

    def copies(self) -> dict[str, Tensor]:
        return {name: each.clone() for name, each in self._buffers.items() if each is not None}

    def offer(self, done: Any) -> None:
        self.refresh()
        failure: Any = Totals.of([], [False] * self._trained, has_failed=True), {}, 0
        totals, sums, rows = failure if isinstance(done, Failed) else done
        self.totals.grad = torch.cat([totals.vector, totals.vector.new_tensor([rows, 1])])
        for name, gradient in sums.items():
            self._weights[name].grad = gradient

    def take(self) -> tuple[Totals, dict[str, Tensor], int]:
        self.write_back()
        vector = self.totals.grad
        assert vector is not None
        sums = {name: each.grad for name, each in self._weights.items() if each.grad is not None}
        return Totals(vector[:-2]), sums, round(float(vector[-2] / vector[-1]))

    def write_back(self) -> None:
        for number, name in enumerate(self._buffer_names):
            self._worker.present.stage.set_buffer(name, self.get_buffer(str(number)))
        pickled = bytearray(self.get_buffer("attributes").cpu().numpy().data)
        if pickled != self._own_attributes:
            self._worker.origin.replace(pickle.loads(pickled), self._worker.present.device)
            self._own_attributes = pickled


class _Rest:
    """The rest of a rank's state, for healing."""

    def __init__(self, worker: TrainerWorker) -> None:
        self._worker = worker

    def state_dict(self) -> dict[str, Any]:
        state = self._worker.state().with_optimizers()
        state.own.attributes = []
        tensors = {key: state.tensors[key] for key, _ in state.own.entries(of_optimizers=True)}
        return {"catalog": state.own, "steps": state.own.steps, "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        worker, engine, catalog = self._worker, self._worker.present, state["catalog"]
        if catalog.seed != engine.config.seed:
            raise RuntimeError("a checkpoint with another seed was loaded while this replica began")
        worker.take_position(catalog)
        adopt_own_objects(engine, worker.origin, catalog)
        optimizers = NewOptimizers(engine, catalog)
        for key, _, (_, destination) in optimizers.destinations():
            assert destination is not None
            destination.copy_(state["tensors"][key])
        optimizers.load()
