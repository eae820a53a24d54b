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

from monarch._base.errors import UsageError
from monarch._groups.groups import Groups, gather
from monarch._native import machine_identity, mix_seed
from monarch._training.resharding import transfer
from monarch.parallel._analysis.model_analysis import analyze_model
from monarch.parallel._analysis.results import ModelAnalysis
from monarch.parallel._batch.batch import Batch
from monarch.parallel._cluster import Cluster
from monarch.parallel._config import TrainerConfig
from monarch.parallel._model import attributes
from monarch.parallel._plan import Plan
from monarch.parallel._planning.measure import measure, take_device
from monarch.parallel._planning.problem import check_plan, make_plan, tensor_sizes
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import generation
from monarch.parallel._rank import step as _step
from monarch.parallel._rank.buffers import BufferSnapshot
from monarch.parallel._rank.checks.split_check import check_before_inferring, require_sound
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.feeder import Feeder
from monarch.parallel._rank.malloc import release_free_memory, set_low_memory_malloc
from monarch.parallel._rank.state import checkpoints
from monarch.parallel._rank.state import weights as _weights
from monarch.parallel._rank.state.position import go_on_from, note_position, sampling_of
from monarch.parallel._rank.state.sharded import (
    Catalog,
    NewOptimizers,
    State,
    adopt_own_objects,
    model_destinations,
    source_of,
    target_of,
)
from monarch.parallel._rank.totals import Totals
from monarch.parallel._strategy import Strategy


@dataclass
class StepReport:
    """Of one step, on one rank."""

    steps: int
    loss: float
    gradient_norm: float | None
    learning_rates: list[float]
    busy_seconds: float


class TrainerWorker:
    """After any error, all ranks must `recover` before they do anything else."""

    def __init__(self, config: TrainerConfig, rank: int, size: int) -> None:
        self._config, self._rank, self._size = config, rank, size
        self._stores: list[Store] = []  # torch does not keep them alive
        self._groups: list[Groups] = []
        self._engine: TrainingEngine | None = None
        self._kept: State | None = None  # while there is no engine that has it
        self._damage = ""
        self._analyses: dict[str | None, ModelAnalysis] = {}
        self._measured: dict[torch.dtype, Cluster] = {}
        self._origin: attributes.Origin | None = None
        #: The buffers and attributes before the last command, to go back to if it has failed.
        self._mark: BufferSnapshot | None = None
        #: The seed, and what else fixes the order of `data`.
        self._position = Catalog(0, seed=config.seed, is_seeded=config.is_seeded)
        self._feeder = self._new_feeder()

    def run(self, store: Store, method: str, *arguments: Any) -> Any:
        """`store` is new to each command."""
        self._store = store
        if method not in ("update", "recover"):
            self._mark = None
        try:
            return getattr(self, method)(*arguments)
        except BaseException:
            for groups in self._groups:
                groups.abort()
            raise

    @property
    def present(self) -> TrainingEngine:
        """Even if its state is not whole."""
        assert self._engine
        return self._engine

    @property
    def engine(self) -> TrainingEngine:
        if self._damage:
            raise RuntimeError(
                f"the trainer's state is not whole, since {self._damage}: load a checkpoint"
            )
        plan = self.present.layout.plan
        set_low_memory_malloc(self._device.type == "cpu" and 3 * plan.memory > plan.capacity)
        return self.present

    @property
    def origin(self) -> attributes.Origin:
        assert self._origin
        return self._origin

    def state(self) -> State:
        """The model's, even if it is not whole."""
        state = State.of(self.present, self.origin)
        state.own.has_first_order = self._position.has_first_order
        state.own.is_seeded = self._position.is_seeded
        return state

    def join(self, device: str) -> tuple[str, int]:
        self._regroup()
        set_low_memory_malloc(self._config.memory is not None)
        self._device = take_device(self._world, device)
        return machine_identity(), os.getpid()

    def plan(
        self,
        requested: Strategy | Plan,
        cluster: Cluster | None,
        rows: int | None = None,
        copies: int = 1,
    ) -> tuple[RankLayout, Cluster | None] | None:
        """On rank 0. A cluster that is not given is measured."""
        strategy = requested.strategy if isinstance(requested, Plan) else requested
        sizes, precision = tensor_sizes(requested, self._size), strategy.precision
        analysis = self._analyses.get(precision)
        if self._rank == 0 and not (
            analysis and ({*sizes} <= {*analysis.costs} or "tensor" in analysis.obstacles)
        ):
            known = [*analysis.costs] if analysis else []
            is_measured = bool(self._measured) or (
                cluster is None and not isinstance(requested, Plan)
            )
            timed = is_measured and self._device.type == "cpu" and precision is None
            analysis = analyze_model(self._config, self._device, precision, [*sizes, *known], timed)
            self._analyses[precision] = analysis
        if cluster is None and not isinstance(requested, Plan):
            own = analysis and (torch.bfloat16 if precision else analysis.dtype)
            dtype = gather(self._world, own)[0]
            if dtype not in self._measured:
                with self._passing_groups(self._rank) as groups:
                    self._measured[dtype] = measure(
                        groups, self._world, self._device, dtype, copies
                    )
            cluster = self._measured[dtype]
        if analysis is None:
            return None
        if isinstance(requested, Plan):
            check_plan(analysis, requested)
            return RankLayout(analysis, requested), cluster
        assert cluster
        is_open = rows is None and not requested._splits_batches()  # replicas always split it
        capped, rows = cluster.capped(self._config.memory), rows or self._config.sample.rows
        return RankLayout(analysis, make_plan(analysis, capped, rows, requested), is_open), cluster

    def start(self, layout: RankLayout) -> None:
        self._engine = engine = self._build(layout)
        engine.stage.initialise()
        engine.make_optimizers()
        require_sound(engine)

    def step(self, batches: list[Batch] | int) -> StepReport:
        return self.update(*self.backward(batches))

    def backward(
        self, batches: list[Batch] | int, share: tuple[int, int, int] = (0, 1, 1)
    ) -> tuple[Totals, dict[str, Tensor], int]:
        """Over the rows from `share[0]` to `share[1]`, out of `share[2]`. Also gives all rows.
        A number stands for the batch at that position of `data`."""
        engine = self._marked()
        assert self._mark
        return _step.backward(engine, self._feeder, batches, share, self._mark)

    def update(self, totals: Totals, sums: dict[str, Tensor], rows: int) -> StepReport:
        engine = self.engine
        assert engine.optimizers
        totals.require_even_means()
        rates = engine.optimizers.learning_rates()
        self._mark = None
        with self._changing("an update of the weights failed"):
            norm = engine.update(totals, sums, rows)
        engine.optimizers.schedule(has_stepped=bool(totals.count))
        return StepReport(engine.steps, totals.mean, norm, rates, engine.stage.stopwatch.seconds())

    def infer(self, number: int, method: str, *arguments: Any) -> Any:
        """A call that has its own `number`, and so its own random numbers."""
        self._marked().inference = number
        return getattr(self, method)(*arguments)

    def evaluate(self, batch: Batch) -> float:
        check_before_inferring(self.engine, batch, with_loss=True)
        return self.engine.evaluate(batch)

    def forward(self, batch: Batch) -> Any:
        check_before_inferring(self.engine, batch, with_loss=False)
        return self.engine.forward(batch), self.engine.layout.analysis.row_axes

    def generate(self, args: Any, kwargs: dict[str, Any], seed: int | None) -> Any:
        engine = self.engine
        if seed is None:
            seed = mix_seed(mix_seed(self._config.seed, engine.steps), engine.inference) >> 1
        return generation.generate(engine, args, kwargs, seed)

    def apply(self, function: Callable[[TrainingEngine], Any]) -> Any:
        """Calls `function` with this rank's engine, which it may change."""
        return function(self._marked())

    def set_lr(self, rates: list[float]) -> None:
        assert self.engine.optimizers
        self.engine.optimizers.set_learning_rates(rates)

    def state_dict(self) -> _weights.Contribution:
        return _weights.contribute(self.engine, self.state())

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        _weights.adopt(self.engine, self.state(), weights)

    def save_pretrained(self, path: Path, options: dict[str, Any]) -> None:
        _weights.save_pretrained(self.engine, self.state(), path, options)

    def save(self, path: Path, samples: int) -> None:
        engine, state = self.engine, self.state().with_optimizers(with_attributes=False)
        catalog = state.catalog(self._world)
        note_position(catalog, self._config, samples)
        checkpoints.save(engine, state, catalog, path)

    def load(self, path: Path, resume: bool) -> tuple[int, int, int]:
        """Gives the steps, the position in `data`, and the seed."""
        catalog = checkpoints.read_catalog(self.present, path)
        go_on_from(catalog, self._config, path, resume)
        with self._changing(f"{path} was loaded in part"):
            is_other_model = catalog.seed != self._config.seed
            self.take_position(catalog)
            if is_other_model:  # what it draws when it is built need not be in its state_dict
                layout = self._retire().layout
                self._regroup()
                self._engine, self._kept = self._build(layout), None
            checkpoints.load(self.present, self.origin, path, catalog)
        return catalog.steps, catalog.samples, self._config.seed

    def take_position(self, catalog: Catalog) -> None:
        assert catalog.seed is not None
        position = Catalog(
            0,
            seed=catalog.seed,
            is_seeded=catalog.is_seeded,
            has_first_order=catalog.has_first_order,
        )
        if position != self._position:
            self._config.seed, self._position = catalog.seed, position
            self._feeder = self._new_feeder()

    def _new_feeder(self) -> Feeder | None:
        data = self._config.data
        return None if data is None else Feeder(data, sampling_of(data, self._position))

    def catalog(self) -> Catalog | None:
        catalog = self._moving_state().catalog(self._world)
        return catalog if self._rank == 0 else None

    def switch(self, layout: RankLayout) -> None:
        """The old weights stay until the new plan has run, so a refusal loses nothing. After that,
        each old tensor is freed once it has moved."""
        state = self._moving_state()
        catalog = state.catalog(self._world)
        catalog.require_data_ranks(layout)
        self._kept, self._engine, self._origin = state, None, None
        self._regroup()
        engine = self._build(layout)
        for key, entry, destination in model_destinations(engine, catalog):
            transfer(self._world, state.held(key, entry), destination)
        adopt_own_objects(engine, self.origin, catalog)
        require_sound(engine)
        self._world.barrier().wait()
        self._engine, self._kept, state.optimizers = engine, None, None
        with self._changing("a switch failed halfway"):
            for key, _ in catalog.entries(of_optimizers=False):
                state.tensors.pop(key, None)
            optimizers = NewOptimizers(engine, catalog)
            for key, entry, destination in optimizers.destinations():
                transfer(self._world, state.held(key, entry), destination)
                state.tensors.pop(key, None)
            optimizers.load()

    def hand_over(self, catalog: Catalog, layout: RankLayout, receivers: int) -> None:
        """To another mesh, which calls `take_over`."""
        state = self._moving_state()
        with self._bridge(self._rank, self._size + receivers) as bridge:
            for key, entry in (*catalog.entries(False), *catalog.entries(True)):
                transfer(
                    bridge, state.held(key, entry), (target_of(layout, entry), None), self._size
                )

    def take_over(
        self, catalog: Catalog, old: RankLayout, layout: RankLayout, senders: int
    ) -> None:
        catalog.require_data_ranks(layout)
        self.take_position(catalog)
        self._engine = engine = self._build(layout)
        with self._bridge(senders + self._rank, senders + self._size) as bridge:
            for _, entry, destination in model_destinations(engine, catalog):
                transfer(bridge, (source_of(old, entry), None), destination, senders)
            adopt_own_objects(engine, self.origin, catalog)
            optimizers = NewOptimizers(engine, catalog)
            for _, entry, destination in optimizers.destinations():
                transfer(bridge, (source_of(old, entry), None), destination, senders)
        optimizers.load()
        require_sound(engine)

    def recover(self) -> None:
        """New groups and a new model, around the same values and with the same optimizers."""
        self._rewind()
        state = self._kept or (self._engine and self._retire())
        self._origin = None
        self._regroup()
        if not state:
            return
        engine = self._build(state.layout)
        for key, _, (_, destination) in model_destinations(engine, state.own):
            if destination is not None:
                state.tensors[key] = destination.copy_(state.tensors[key])
        adopt_own_objects(engine, self.origin, state.own)
        engine.stage.forget_deferred_model()
        engine.steps, engine.optimizers = state.own.steps, state.optimizers
        if engine.optimizers:
            engine.optimizers.move_to(engine.stage.shards)
        self._engine, self._kept = engine, None

    def close(self) -> None:
        self._engine = self._kept = self._feeder = self._origin = self._mark = None
        self._leave()
        release_free_memory()

    def _marked(self) -> TrainingEngine:
        self._mark = self.engine.buffers.mark()
        return self.present

    def _rewind(self) -> None:
        mark, self._mark = self._mark, None
        if mark and self._engine:
            try:
                self._engine.buffers.rewind(mark)
            except UsageError as error:
                self._damage = f"a failed call could not be undone ({error})"

    def _moving_state(self) -> State:
        assert self.engine
        state = self.state().with_optimizers()
        state.own.attributes[0][0].require_portable("the model")
        return state

    def _retire(self) -> State:
        self._kept, self._engine, self._origin = self.state(), None, None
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

    def _build(self, layout: RankLayout) -> TrainingEngine:
        set_low_memory_malloc(True)
        engine = TrainingEngine(self._config, layout, self._groups[0], self._world, self._device)
        self._origin = attributes.Origin(engine.stage.model)
        return engine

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
