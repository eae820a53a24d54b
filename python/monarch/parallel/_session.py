"""One rank's life through its plans. Every rank of a mesh is given the same commands."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from monarch._native import machine_identity
from monarch.distributed._groups import Groups, gather
from monarch.parallel import _checkpoints, _generation, _stepping, _weights
from monarch.parallel._anatomy import Anatomy, dissect
from monarch.parallel._cluster import Cluster
from monarch.parallel._engine import Engine
from monarch.parallel._feeding import Feeder
from monarch.parallel._heap import be_thrifty, give_back
from monarch.parallel._layout import Layout
from monarch.parallel._measuring import measure, take_device
from monarch.parallel._nest import Batch
from monarch.parallel._plan import Plan
from monarch.parallel._planning import check_plan, make_plan, tensor_sizes
from monarch.parallel._recipe import Recipe
from monarch.parallel._soundness import require_sound
from monarch.parallel._state import (
    Catalog,
    State,
    model_rooms,
    optimizer_rooms,
    source_of,
    target_of,
)
from monarch.parallel._strategy import Strategy
from monarch.parallel._totals import Totals
from monarch.parallel._transfer import transfer


@dataclass
class Report:
    """Of one step, on one rank."""

    steps: int
    loss: float
    gradient_norm: float | None
    learning_rates: list[float]
    busy_seconds: float


class Session:
    """After any error, all ranks must `recover` before they do anything else."""

    def __init__(self, recipe: Recipe, rank: int, size: int) -> None:
        self._recipe, self._rank, self._size = recipe, rank, size
        self._stores: list[Store] = []  # torch does not keep them alive
        self._groups: list[Groups] = []
        self._engine: Engine | None = None
        self._kept: State | None = None  # while there is no engine that has it
        self._damage = ""
        self._anatomies: dict[str | None, Anatomy] = {}
        self._measured: dict[torch.dtype, Cluster] = {}
        self._feeder = None if recipe.data is None else Feeder(recipe.data, recipe.seed)

    def run(self, store: Store, method: str, *arguments: Any) -> Any:
        """`store` is new to each command."""
        self._store = store
        try:
            return getattr(self, method)(*arguments)
        except BaseException:
            for groups in self._groups:
                groups.abort()
            raise

    @property
    def present(self) -> Engine:
        """Even if its state is not whole."""
        assert self._engine
        return self._engine

    @property
    def engine(self) -> Engine:
        if self._damage:
            raise RuntimeError(
                f"the trainer's state is not whole, since {self._damage}: load a checkpoint"
            )
        plan = self.present.layout.plan
        be_thrifty(self._device.type == "cpu" and 3 * plan.memory > plan.capacity)
        return self.present

    def join(self, device: str) -> tuple[str, int]:
        self._regroup()
        be_thrifty(self._recipe.memory is not None)
        self._device = take_device(self._world, device)
        return machine_identity(), os.getpid()

    def plan(
        self,
        wish: Strategy | Plan,
        cluster: Cluster | None,
        rows: int | None = None,
        copies: int = 1,
    ) -> tuple[Layout, Cluster | None] | None:
        """On rank 0. A cluster that is not given is measured."""
        strategy = wish.strategy if isinstance(wish, Plan) else wish
        sizes, precision = tensor_sizes(wish, self._size), strategy.precision
        anatomy = self._anatomies.get(precision)
        if self._rank == 0 and not (
            anatomy and ({*sizes} <= {*anatomy.costs} or "tensor" in anatomy.obstacles)
        ):
            known = [*anatomy.costs] if anatomy else []
            is_measured = bool(self._measured) or (cluster is None and not isinstance(wish, Plan))
            timed = is_measured and self._device.type == "cpu" and precision is None
            anatomy = dissect(self._recipe, self._device, precision, [*sizes, *known], timed)
            self._anatomies[precision] = anatomy
        if cluster is None and not isinstance(wish, Plan):
            own = anatomy and (torch.bfloat16 if precision else anatomy.dtype)
            dtype = gather(self._world, own)[0]
            if dtype not in self._measured:
                with self._passing_groups(self._rank) as groups:
                    self._measured[dtype] = measure(
                        groups, self._world, self._device, dtype, copies
                    )
            cluster = self._measured[dtype]
        if anatomy is None:
            return None
        if isinstance(wish, Plan):
            check_plan(anatomy, wish)
            return Layout(anatomy, wish), cluster
        assert cluster
        capped, rows = cluster.capped(self._recipe.memory), rows or self._recipe.sample.rows
        return Layout(anatomy, make_plan(anatomy, capped, rows, wish)), cluster

    def start(self, layout: Layout) -> None:
        self._engine = engine = self._build(layout)
        engine.stage.initialise()
        engine.make_optimizers()
        require_sound(engine)

    def step(self, batches: list[Batch] | int) -> Report:
        return self.update(*self.backward(batches))

    def backward(
        self, batches: list[Batch] | int, share: tuple[int, int, int] = (0, 1, 1)
    ) -> tuple[Totals, dict[str, Tensor], int]:
        """Over the rows from `share[0]` to `share[1]`, out of `share[2]`. Also gives all rows.
        A number stands for the batch at that position of `data`."""
        return _stepping.backward(self.engine, self._feeder, batches, share)

    def update(self, totals: Totals, sums: dict[str, Tensor], rows: int) -> Report:
        engine = self.engine
        assert engine.optimizers
        totals.require_even_means()
        rates = engine.optimizers.learning_rates()
        with self._changing("an update of the weights failed"):
            norm = engine.update(totals, sums, rows)
        engine.optimizers.schedule(has_stepped=bool(totals.count))
        return Report(engine.steps, totals.mean, norm, rates, engine.stage.stopwatch.seconds())

    def evaluate(self, batch: Batch) -> float:
        return self.engine.evaluate(batch)

    def forward(self, batch: Batch) -> Any:
        return self.engine.forward(batch), self.engine.layout.anatomy.row_axes

    def generate(self, args: Any, kwargs: dict[str, Any], seed: int) -> Any:
        return _generation.generate(self.engine, args, kwargs, seed)

    def apply(self, function: Callable[[Engine], Any]) -> Any:
        """Calls `function` with this rank's engine, which it may change."""
        return function(self.engine)

    def set_lr(self, rates: list[float]) -> None:
        assert self.engine.optimizers
        self.engine.optimizers.set_learning_rates(rates)

    def state_dict(self) -> _weights.Contribution:
        return _weights.contribute(self.engine)

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        _weights.adopt(self.engine, weights)

    def save_pretrained(self, path: Path, options: dict[str, Any]) -> None:
        _weights.save_pretrained(self.engine, path, options)

    def save(self, path: Path, samples: int) -> None:
        _checkpoints.save(self.engine, path, samples)

    def load(self, path: Path) -> tuple[int, int]:
        engine = self.present
        catalog = _checkpoints.read_catalog(engine, path)
        with self._changing(f"{path} was loaded in part"):
            _checkpoints.load(engine, path, catalog)
        return catalog.steps, catalog.samples

    def catalog(self) -> Catalog | None:
        catalog = State.of(self.engine).catalog(self._world)
        return catalog if self._rank == 0 else None

    def switch(self, layout: Layout) -> None:
        """The old weights stay until the new plan has run, so a refusal loses nothing. After that,
        each old tensor is freed once it has moved."""
        catalog = State.of(self.engine).catalog(self._world)
        state = self._retire()
        self._regroup()
        engine = self._build(layout)
        for key, entry, room in model_rooms(engine, catalog):
            transfer(self._world, state.held(key, entry), room)
        require_sound(engine)
        self._world.barrier().wait()
        self._engine, self._kept = engine, None
        with self._changing("a switch failed halfway"):
            for key, _ in catalog.entries(of_optimizers=False):
                state.tensors.pop(key, None)
            for key, entry, room in optimizer_rooms(engine, catalog):
                transfer(self._world, state.held(key, entry), room)
                state.tensors.pop(key, None)

    def hand_over(self, catalog: Catalog, layout: Layout, receivers: int) -> None:
        """To another mesh, which calls `take_over`."""
        state = State.of(self.engine)
        with self._bridge(self._rank, self._size + receivers) as bridge:
            for key, entry in (*catalog.entries(False), *catalog.entries(True)):
                transfer(
                    bridge, state.held(key, entry), (target_of(layout, entry), None), self._size
                )

    def take_over(self, catalog: Catalog, old: Layout, layout: Layout, senders: int) -> None:
        self._engine = engine = self._build(layout)
        with self._bridge(senders + self._rank, senders + self._size) as bridge:
            for rooms in (model_rooms, optimizer_rooms):
                for _, entry, room in rooms(engine, catalog):
                    transfer(bridge, (source_of(old, entry), None), room, senders)
        require_sound(engine)

    def recover(self) -> None:
        """New groups and a new model, around the same values."""
        state = self._kept or (self._engine and self._retire())
        self._regroup()
        if not state:
            return
        engine = self._build(state.layout)
        for rooms in (model_rooms, optimizer_rooms):
            for key, _, (_, room) in rooms(engine, state.own):
                if room is not None:
                    state.tensors[key] = room.copy_(state.tensors[key])
        self._engine, self._kept = engine, None

    def close(self) -> None:
        self._engine = self._kept = self._feeder = None
        self._leave()
        give_back()

    def _retire(self) -> State:
        self._kept, self._engine = State.of(self.present), None
        return self._kept

    def _leave(self) -> None:
        while self._groups:
            self._groups.pop().close()
        self._stores.clear()
        # Modules and their hooks refer to each other, and one cycle can hide another behind C++.
        for _ in range(3):
            if not gc.collect():
                break

    def _regroup(self) -> None:
        self._leave()
        self._groups.append(Groups(self._store, self._rank))
        self._stores.append(self._store)
        self._world = self._groups[0].form("world", range(self._size))

    def _build(self, layout: Layout) -> Engine:
        be_thrifty(True)
        return Engine(self._recipe, layout, self._groups[0], self._world, self._device)

    @contextlib.contextmanager
    def _bridge(self, rank: int, size: int) -> Iterator[Any]:
        with self._passing_groups(rank) as groups:
            yield (bridge := groups.form("bridge", range(size)))
            bridge.barrier().wait()

    @contextlib.contextmanager
    def _passing_groups(self, rank: int) -> Iterator[Groups]:
        """For this command. After an error they stay, to be aborted."""
        self._groups.append(groups := Groups(self._store, rank))
        yield groups
        self._groups.pop().close()

    @contextlib.contextmanager
    def _changing(self, damage: str) -> Iterator[None]:
        self._damage = damage
        yield
        self._damage = ""
