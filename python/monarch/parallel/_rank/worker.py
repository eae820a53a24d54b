"""This module has what one rank of a trainer does for each command, through all of its plans."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor
from torch.distributed.distributed_c10d import Store

from monarch._base.errors import UsageError
from monarch._base.malloc import release_free_memory, set_low_memory_malloc
from monarch._native import machine_identity, mix_seed
from monarch._training.checkpoint.destinations import RunDirectory
from monarch._training.checkpoint.paths import Location
from monarch._training.checkpoint.resume import claim_and_find_newest
from monarch._training.data.batch_sequence import BatchSequence
from monarch._training.resharding import transfer
from monarch.parallel._batch.batch import Batch
from monarch.parallel._cluster import Cluster
from monarch.parallel._config import ModelBuilder, TrainerConfig
from monarch.parallel._model import attributes
from monarch.parallel._plan import Plan
from monarch.parallel._planning.measure import choose_device
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import generation
from monarch.parallel._rank.buffers.model_buffers import BufferSnapshot
from monarch.parallel._rank.checks.initial_weights import require_equal_copies
from monarch.parallel._rank.checks.split_check import check_before_inferring, check_before_start
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.micro_batch_loader import MicroBatchLoader
from monarch.parallel._rank.micro_batches import Share
from monarch.parallel._rank.planner import RankPlanner
from monarch.parallel._rank.rank_groups import RankGroups
from monarch.parallel._rank.results import (
    BackwardResult,
    ForwardResult,
    Loaded,
    Planned,
    ProcessId,
    StepReport,
)
from monarch.parallel._rank.state import checkpoints, weights
from monarch.parallel._rank.state.background_writer import BackgroundWriter, WriteOutcome
from monarch.parallel._rank.state.position import record_position, resume_position, sampling_of
from monarch.parallel._rank.state.sharded import (
    LoadTarget,
    OptimizerLoader,
    RankState,
    StateMetadata,
    model_destinations,
    restore_own_modules,
    source_sharding,
    target_sharding,
)
from monarch.parallel._rank.state.snapshots import ShardWriter
from monarch.parallel._rank.step import backward
from monarch.parallel._rank.totals import StepTotals
from monarch.parallel._strategy import Strategy

_R = TypeVar("_R")


class TrainerWorker:
    """A `TrainerWorker` owns one rank's process groups and its `TrainingEngine`.

    It builds a new engine for each plan and after each failure, and moves the state into it. Every
    rank of a mesh is given the same commands. After an error on any rank, all must `recover`
    before they do anything else.
    """

    def __init__(self, config: TrainerConfig, rank: int, size: int) -> None:
        if isinstance(config.build, ModelBuilder):
            config.build.import_modules()
        self._config = config
        self._rank = rank
        self._size = size
        self.groups = RankGroups(rank, size)
        self._engine: TrainingEngine | None = None
        #: The state, while there is no engine that has it.
        self._detached_state: RankState | None = None
        #: Why the state is not whole, or "" if it is.
        self.damage = ""
        self._baseline: attributes.AttributeBaseline | None = None
        #: The buffers and attributes before the last command, to go back to if it has failed.
        self.snapshot: BufferSnapshot | None = None
        #: The seed, and what else fixes the order of `data`.
        self._position = StateMetadata(0, seed=config.seed, is_seeded=config.is_seeded)
        self._micro_batch_loader = None
        if config.data is not None:
            sampling = sampling_of(config.data, self._position)
            self._micro_batch_loader = MicroBatchLoader(config.data, sampling)
        self._writer = BackgroundWriter()
        self.shard_writer = ShardWriter()

    def begin_command(self, store: Store, keeps_snapshot: bool) -> None:
        self.groups.store = store
        if not keeps_snapshot:
            self.snapshot = None

    @property
    def unchecked_engine(self) -> TrainingEngine:
        """Returns the engine even if its state is not whole."""
        assert self._engine
        return self._engine

    @property
    def engine(self) -> TrainingEngine:
        """Returns the engine, ready for use. Raises if its state is not whole."""
        if self.damage:
            raise RuntimeError(
                f"the trainer's state is not whole, since {self.damage}: load a checkpoint"
            )
        plan = self.unchecked_engine.layout.plan
        set_low_memory_malloc(self._device.type == "cpu" and 3 * plan.memory > plan.capacity)
        return self.unchecked_engine

    @property
    def baseline(self) -> attributes.AttributeBaseline:
        """Returns the model's attributes as they were when it was built."""
        assert self._baseline
        return self._baseline

    def state(self) -> RankState:
        """Returns the model's state, even if it is not whole."""
        state = RankState.of(self.unchecked_engine, self.baseline)
        state.metadata.has_first_order = self._position.has_first_order
        state.metadata.is_seeded = self._position.is_seeded
        if self._micro_batch_loader:
            state.metadata.bookmark = self._micro_batch_loader.bookmark()
        return state

    def join(self, device: str) -> ProcessId:
        """Forms the group of all ranks, and takes a device."""
        self.groups.reform_world()
        set_low_memory_malloc(self._config.memory is not None)
        self._device = choose_device(self.groups.world, device)
        self._planner = RankPlanner(self._config, self.groups, self._device)
        if self._sequence:
            self._sequence.identify(self.groups.world)
        return machine_identity(), os.getpid()

    def plan(
        self, requested: Strategy | Plan, cluster: Cluster | None, rows: int | None, copies: int
    ) -> Planned | None:
        """Makes or checks a plan, for which it may build and call another model."""
        with self._engine.buffers.preserved() if self._engine else contextlib.nullcontext():
            return self._planner.plan(requested, cluster, rows, copies)

    def start(self, layout: RankLayout) -> None:
        self._engine = engine = self._build(layout)
        engine.partition.initialise()
        require_equal_copies(engine)
        engine.make_optimizers()
        check_before_start(engine)

    def backward(self, batches: list[Batch] | int, share: Share = (0, 1, 1)) -> BackwardResult:
        """Computes the gradients of a share of the rows.

        A number in the place of batches stands for the one at that position of `data`.
        """
        engine = self._engine_after_snapshot()
        assert self.snapshot
        return backward(engine, self._micro_batch_loader, batches, share, self.snapshot)

    def update(self, totals: StepTotals, sums: dict[str, Tensor], rows: int) -> StepReport:
        engine = self.engine
        assert engine.optimizers
        totals.require_even_means()
        rates = engine.optimizers.learning_rates()
        self.snapshot = None
        with self._damaged_on_error("an update of the weights failed"):
            norm = engine.update(totals, sums, rows)
        engine.optimizers.schedule(has_stepped=bool(totals.count))
        busy_seconds = [engine.partition.busy_timer.seconds()]
        return StepReport(
            engine.steps,
            totals.mean,
            norm,
            rates,
            rows,
            totals.tokens,
            totals.metrics,
            busy_seconds,
        )

    def begin_inference(self, number: int) -> None:
        """Prepares for a call that has its own number, and so its own random draws."""
        self._engine_after_snapshot().inference = number

    def forward(self, batch: Batch) -> ForwardResult:
        check_before_inferring(self.engine, batch, with_loss=False)
        return ForwardResult(self.engine.forward(batch), self.engine.layout.analysis.row_axes)

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any], seed: int | None) -> Any:
        engine = self.engine
        if seed is None:
            seed = mix_seed(mix_seed(self._config.seed, engine.steps), engine.inference) >> 1
        return generation.generate(engine, args, kwargs, seed)

    def apply(self, function: Callable[[TrainingEngine], _R]) -> _R:
        """Calls `function` with this rank's engine, which it may change."""
        self._writer.wait()
        return function(self._engine_after_snapshot())

    def set_lr(self, rates: list[float]) -> None:
        assert self.engine.optimizers
        self.engine.optimizers.set_learning_rates(rates)

    def state_dict(self) -> weights.StateDictShard:
        return weights.state_dict_shard(self.engine, self.state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._writer.wait()
        weights.load_state_dict(self.engine, self.state(), state_dict)

    def save_pretrained(self, path: Path, options: dict[str, Any]) -> None:
        weights.save_pretrained(self.engine, self.state(), path, options)

    def save(self, path: Location, samples: int) -> None:
        checkpoints.save(self.engine, *self._state_to_save(samples), path)

    def begin_checkpoint(self, directory: RunDirectory, samples: int) -> WriteOutcome | None:
        """Starts a write in the background, and returns the outcome of the one before it."""
        if self._writer.may_hang_again(self.groups.world):
            return None
        earlier = self.finish_checkpoint()
        engine = self.engine
        captured = checkpoints.capture(engine, *self._state_to_save(samples))
        weights = {f"model.{name}": each for name, each in engine.layout.analysis.weights.items()}
        trained = {key for key, weight in weights.items() if weight.is_trained}
        frozen = weights.keys() - trained
        self._writer.begin(
            directory, captured, trained, frozen, self.groups.world, self.groups.store
        )
        return earlier

    def finish_checkpoint(self) -> WriteOutcome | None:
        return self._writer.finish(self.groups.world)

    def find_checkpoint(self, directory: RunDirectory) -> Location | None:
        """Claims the directory, and returns its newest whole checkpoint."""
        newest = claim_and_find_newest(directory, self.groups.world)
        if self._rank == 0:
            newest.set_aside_damaged(directory, "monarch.parallel")
        return newest.reader.path if newest.reader else None

    def _state_to_save(self, samples: int) -> tuple[RankState, StateMetadata]:
        state = self.state().with_optimizers(with_attributes=False)
        metadata = state.gather_metadata(self.groups.world)
        record_position(metadata, self._config, samples)
        if self._micro_batch_loader:
            metadata.bookmark = self._micro_batch_loader.bookmark(samples)
        return state, metadata

    def load(self, path: Location, resume: bool, is_verified: bool = False) -> Loaded:
        self._writer.wait()
        metadata = checkpoints.read_metadata(self.unchecked_engine, path, is_verified)
        resume_position(metadata, self._config, self._sequence, path, resume)
        with self._damaged_on_error(f"{path} was loaded in part"):
            self._take_position_and_model(metadata)
            checkpoints.load(self.unchecked_engine, self.baseline, path, metadata)
        return Loaded(metadata.steps, metadata.samples)

    def adopt(
        self, metadata: StateMetadata, tensors: Mapping[str, Tensor], may_keep: bool = False
    ) -> None:
        """Takes the state that the same rank of another replica has, under the same plan.

        If the optimizers `may_keep` their `tensors` and change them, that spares a copy.
        """
        self._writer.wait()
        self._take_position_and_model(metadata)
        engine = self.unchecked_engine
        for key, _, (_, destination) in model_destinations(engine, metadata):
            assert destination is not None
            destination.copy_(tensors[key])
        self.baseline.replace(metadata.attributes[0][0], engine.device)
        restore_own_modules(engine, self.baseline, dataclasses.replace(metadata, attributes=[]))
        optimizers = OptimizerLoader(engine, metadata)
        for key, _, (_, destination) in optimizers.destinations():
            assert destination is not None
            given = tensors[key]
            is_alike = (given.device, given.stride()) == (destination.device, destination.stride())
            if may_keep and is_alike:
                destination.data = given
            else:
                destination.copy_(given)
        optimizers.load()
        if self._sequence and metadata.steps:
            self._sequence.catch_up(self.groups.world)

    def _take_position_and_model(self, metadata: StateMetadata) -> None:
        is_other_model = metadata.seed != self._config.seed
        self._take_position(metadata)
        if is_other_model:
            # What a model draws when it is built need not be in its state_dict.
            layout = self._detach(self.state()).layout
            self.groups.reform_world()
            self._attach(self._build(layout))

    def _take_position(self, metadata: StateMetadata) -> None:
        """Adopts the seed and the order of `data` from a checkpoint or from other ranks."""
        assert metadata.seed is not None
        position = StateMetadata(
            0,
            seed=metadata.seed,
            is_seeded=metadata.is_seeded,
            has_first_order=metadata.has_first_order,
        )
        if self._micro_batch_loader and (self._sequence or position != self._position):
            sampling = sampling_of(self._config.data, position)
            self._micro_batch_loader.restart(sampling, metadata.bookmark)
        self._config.seed = metadata.seed
        self._position = position

    @property
    def _sequence(self) -> BatchSequence | None:
        return self._micro_batch_loader.sequence if self._micro_batch_loader else None

    def metadata(self) -> StateMetadata | None:
        """Describes the state that `hand_over` would send. Only rank 0 returns it."""
        metadata = self.portable_state().gather_metadata(self.groups.world)
        return metadata if self._rank == 0 else None

    def switch(self, layout: RankLayout) -> None:
        """Moves the state to another plan on the same ranks.

        The old weights stay until the new plan has run, so a refusal loses nothing. After that,
        each old tensor is freed once it has moved.
        """
        state = self.portable_state()
        metadata = state.gather_metadata(self.groups.world)
        metadata.require_data_ranks(layout)
        self._detach(state)
        self.groups.reform_world()
        engine = self._build(layout)
        for key, entry, destination in model_destinations(engine, metadata):
            transfer(self.groups.world, state.source_shard(key, entry), destination)
        restore_own_modules(engine, self.baseline, metadata)
        check_before_start(engine)
        self.groups.world.barrier().wait()
        self._attach(engine)
        state.optimizers = None
        with self._damaged_on_error("a switch failed halfway"):
            for key, _ in metadata.entries(of_optimizers=False):
                state.tensors.pop(key, None)
            optimizers = OptimizerLoader(engine, metadata)
            for key, entry, destination in optimizers.destinations():
                transfer(self.groups.world, state.source_shard(key, entry), destination)
                state.tensors.pop(key, None)
            optimizers.load()

    def hand_over(self, metadata: StateMetadata, layout: RankLayout, receivers: int) -> None:
        """Sends the state to another mesh, which calls `take_over`. This one keeps it too."""
        state = self.portable_state()
        with self.groups.bridge(self._rank, self._size + receivers) as bridge:
            for key, entry in (*metadata.entries(False), *metadata.entries(True)):
                transfer(
                    bridge,
                    state.source_shard(key, entry),
                    (target_sharding(layout, entry), None),
                    self._size,
                )

    def take_over(
        self, metadata: StateMetadata, old: RankLayout, layout: RankLayout, senders: int
    ) -> None:
        """Builds the model, and receives its state from a mesh that calls `hand_over`."""
        engine = self.build_for(metadata, layout)
        with self.groups.bridge(senders + self._rank, senders + self._size) as bridge:

            def receive(targets: Iterable[LoadTarget]) -> None:
                for _, entry, destination in targets:
                    transfer(bridge, (source_sharding(old, entry), None), destination, senders)

            self.fill(metadata, receive)
        check_before_start(engine)

    def build_for(self, metadata: StateMetadata, layout: RankLayout) -> TrainingEngine:
        """Builds the model of a run that goes on, and leaves its values to `fill`."""
        metadata.require_data_ranks(layout)
        self._take_position(metadata)
        self._engine = self._build(layout)
        return self._engine

    def fill(self, metadata: StateMetadata, read: Callable[[Iterable[LoadTarget]], None]) -> None:
        """Gives a new model this state. `read` fills the weights, and then the optimizers."""
        engine = self.unchecked_engine
        read(model_destinations(engine, metadata))
        restore_own_modules(engine, self.baseline, metadata)
        optimizers = OptimizerLoader(engine, metadata)
        read(optimizers.destinations())
        optimizers.load()

    def recover(self) -> None:
        """Forms new groups, and builds a new engine with the same values and optimizers."""
        self.restore_snapshot()
        if self._engine and not self._detached_state:
            self._detach(self.state())
        state = self._detached_state
        self._baseline = None
        self.groups.reform_world()
        if not state:
            return
        engine = self._build(state.layout)
        for key, _, (_, destination) in model_destinations(engine, state.metadata):
            if destination is not None:
                state.tensors[key] = destination.copy_(state.tensors[key])
        restore_own_modules(engine, self.baseline, state.metadata)
        engine.partition.forget_deferred_model()
        engine.steps = state.metadata.steps
        engine.optimizers = state.optimizers
        if engine.optimizers:
            engine.optimizers.move_to(engine.updated)
        self._attach(engine)

    def close(self) -> None:
        self._writer.close()
        self._engine = self._detached_state = self._micro_batch_loader = None
        self._baseline = self.snapshot = None
        self.groups.close()
        release_free_memory()

    def _engine_after_snapshot(self) -> TrainingEngine:
        """Returns the engine, after a snapshot to which `recover` takes its buffers back."""
        self.snapshot = self.engine.buffers.snapshot()
        return self.unchecked_engine

    def restore_snapshot(self) -> None:
        """Undoes what the last command has done to the buffers and the attributes."""
        snapshot, self.snapshot = self.snapshot, None
        if snapshot and self._engine:
            try:
                self._engine.buffers.restore(snapshot)
            except UsageError as error:
                self.damage = f"a failed call could not be undone ({error})"

    def portable_state(self) -> RankState:
        """Returns all of the state. Raises unless it is whole, and can go to other procs."""
        assert self.engine
        state = self.state().with_optimizers()
        state.metadata.attributes[0][0].require_portable("the model")
        return state

    def _detach(self, state: RankState) -> RankState:
        """Drops the engine, and keeps its state until the next one is attached."""
        self._detached_state = state
        self._engine = self._baseline = None
        return state

    def _attach(self, engine: TrainingEngine) -> None:
        self._engine = engine
        self._detached_state = None

    def _build(self, layout: RankLayout) -> TrainingEngine:
        set_low_memory_malloc(True)
        engine = TrainingEngine(
            self._config, layout, self.groups.lasting, self.groups.world, self._device
        )
        self._baseline = attributes.AttributeBaseline(
            engine.partition.model, self._config.users_loss
        )
        return engine

    @contextlib.contextmanager
    def _damaged_on_error(self, damage: str) -> Iterator[None]:
        """If the block raises, the state counts as not whole, with `damage` as the reason."""
        self.damage = damage
        yield
        self.damage = ""
