"""This module has the handle that `parallelize` returns."""

import contextlib
import importlib.util
import math
import numbers
import os
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from torch.utils.data import DataLoader

from monarch import ft
from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._base.local_value import LocalValue
from monarch._native import Ticket
from monarch._runtime.future import Outcome
from monarch._runtime.serialization.pickling import PickledValue
from monarch._torch.dataloader import has_own_iteration
from monarch._torch.state_dicts import metadata_of
from monarch._training.checkpoint.paths import Location, local_path, location_of
from monarch.actor import Future, ProcMesh, SupervisionError, this_proc
from monarch.parallel._batch.batch import Batch, joined
from monarch.parallel._cluster import Cluster
from monarch.parallel._config import TrainerConfig, batch_in
from monarch.parallel._controller.driver import Driver, Stats
from monarch.parallel._controller.fit import Callback, FitOptions
from monarch.parallel._controller.interrupts import FitControl, FitFuture
from monarch.parallel._controller.progress import StepRecord
from monarch.parallel._controller.trainer_actor import Raised, TrainerActor, callback_thread
from monarch.parallel._plan import Plan
from monarch.parallel._rank import commands
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.generation import joined_tokens
from monarch.parallel._rank.results import ForwardResult
from monarch.parallel._rank.state.weights import join_state_dict, with_metadata
from monarch.parallel._strategy import Strategy
from monarch.rdma import WeightStore

_R = TypeVar("_R")
_T = TypeVar("_T")

StrategyLike = Strategy | Plan | str
PathLike = str | os.PathLike[str]
#: Makes one call of an endpoint of the trainer's actor.
Request = Callable[[TrainerActor], Future[_R | Raised]]


class Trainer:
    """A `Trainer` is the script's handle to a model that `parallelize` has split over procs.

    Calls start at once and run in order. After one fails, the weights are as they were.
    """

    def __init__(self, make_driver: Callable[[], Driver], config: TrainerConfig) -> None:
        actor = this_proc().spawn("monarch.parallel", TrainerActor, make_driver)
        self._actor: TrainerActor | None = actor
        with _blocking():
            self._fits = FitControl(actor, actor.spawn_deputy.call_one().get())
        self._id = uuid.uuid4().hex
        #: Whether this handle is in the actor's process.
        self._is_original = True
        self._has_optimizer = config.optimizer is not None
        self._has_data = config.data is not None
        self._is_ragged = bool(config.sample.whole)
        #: Ends the actor when this handle is dropped. A copy of the handle has none.
        self._finalizer: Any = weakref.finalize(self, _stop_later, actor)
        self._finalizer.atexit = False

    @property
    def plan(self) -> Plan:
        """Gives the present plan, after waiting for the calls so far."""
        return self._call(lambda actor: actor.plan.call_one(), only_reads=True).get()

    def step(self, x: Any = None, y: Any = None) -> Future[float]:
        """Makes one update on the whole batch, and gives the mean loss.

        With no arguments, it takes the next batch of `data`.
        """
        if x is not None:
            return self._step([Batch.of(x, y)])
        if not self._has_data or y is not None:
            raise UsageError("step needs a batch, unless parallelize was given data")
        self._require_optimizer()
        return self._call(lambda actor: actor.step.call_one(None))

    def fit(
        self,
        steps: int,
        *,
        evaluate: Any = None,
        evaluate_every: int | None = None,
        callbacks: Sequence[Callback] = (),
        callback_every: int = 1,
        progress: bool = True,
        tensorboard: PathLike | None = None,
    ) -> Future[list[StepRecord]]:
        """Trains on `data` until the trainer has so many steps in all, and gives their records.

        `evaluate` is a `DataLoader` or a batch. The ranks wait while the `callbacks` run, each with
        the latest record, and those may call this trainer. Ctrl-C in `get` stops the fit and saves.
        """
        self._require_optimizer()
        self._refuse_in_callback("fit")
        if not self._has_data:
            raise UsageError("fit needs the data= of parallelize")
        if evaluate is None and evaluate_every is not None:
            raise UsageError("evaluate_every needs evaluate=")
        if not (isinstance(callbacks, Sequence) and all(map(callable, callbacks))):
            raise UsageError(f"callbacks must be a list of functions, not {callbacks!r}")
        if tensorboard is not None and not importlib.util.find_spec("tensorboard"):
            raise UsageError("tensorboard= needs that package: pip install tensorboard")
        options = FitOptions(
            id=uuid.uuid4().hex,
            steps=check_int("steps", steps, 0),
            evaluate=None if evaluate is None else _evaluation_source(evaluate),
            evaluate_every=None
            if evaluate_every is None
            else check_int("evaluate_every", evaluate_every),
            callbacks=LocalValue(list(callbacks)) if self._is_original else list(callbacks),
            callback_every=check_int("callback_every", callback_every),
            progress=progress,
            tensorboard=None if tensorboard is None else absolute_path(tensorboard),
        )
        future = self._call(lambda actor: actor.fit.call_one(options, self._id))
        return FitFuture(future, options.id, self._fits)

    def stop(self) -> None:
        """Ends a `fit` after the step under way. A callback or any other thread may call it."""
        with _blocking():
            self._fits.stop()

    def step_many(self, batches: Sequence[Any]) -> Future[float]:
        """Makes one update on several batches, each `(x, y)` or `x`, whose lengths may differ.

        If one of them or the sample is ragged, none is cut, and each goes whole to one data rank.
        """
        if not batches:
            raise UsageError("step_many needs one or more batches")
        given = [*map(batch_in, batches)]
        return self._step([each.as_whole() for each in given] if self._is_ragged else given)

    def evaluate(self, x: Any, y: Any = None) -> Future[float]:
        """Gives the mean loss of a batch or of a whole `DataLoader`, in evaluation mode."""
        is_loader = isinstance(x, DataLoader) and y is None
        source = _evaluation_source(x) if is_loader else Batch.cut_or_whole(x, y)
        return self._infer(commands.Evaluate(source), lambda results: results[0].loss)

    def forward(self, x: Any) -> Future[Any]:
        """Gives the model's result in evaluation mode, on the CPU."""
        return self._forward(Batch.cut_or_whole(x, None))

    def generate(self, *args: Any, seed: int | None = None, **kwargs: Any) -> Future[Any]:
        """Calls the model's own `generate`. Without `seed`, each call samples with another."""
        seed = None if seed is None else check_int("seed", seed, 0)
        return self._infer(commands.Generate(args, kwargs, seed), _join_generated)

    def set_lr(self, lr: float | Sequence[float]) -> Future[None]:
        """Sets one rate for all parameter groups, or one for each."""
        self._require_optimizer()
        rates: Sequence[Any] = lr if isinstance(lr, list | tuple) else [lr]
        if not all(
            isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in rates
        ):
            raise UsageError(f"lr must be a number from 0, or a list of them, not {lr!r}")
        return self._run(commands.SetLearningRates([*map(float, rates)]), _of_rank_0)

    def stats(self) -> Future[Stats]:
        return self._call(lambda actor: actor.stats.call_one(), only_reads=True)

    def state_dict(self) -> Future[dict[str, Any]]:
        """Gives the weights on the CPU, with the model's own names and whole shapes."""
        return self._run(commands.StateDict(), join_state_dict, only_reads=True)

    def load_state_dict(self, weights: Mapping[str, Any]) -> Future[None]:
        """Replaces the weights. The optimizer's state stays as it is."""
        state_dict = with_metadata(weights, metadata_of(weights))
        return self._run(commands.LoadStateDict(state_dict), _of_rank_0)

    def publish(
        self, store: WeightStore, *, version: int | None = None, merge_lora: bool = False
    ) -> Future[int]:
        """Makes the weights a new version in the store, and gives its number.

        With `merge_lora`, the version is one of PEFT's base model, with the adapters added to it.
        """
        if not isinstance(store, WeightStore):
            raise UsageError(f"store must be a WeightStore, not {store!r}")
        number = None if version is None else check_int("version", version, most=2**63 - 1)
        command = commands.Publish(store, number, merge_lora)
        published = self._run(command, lambda numbers: numbers[0] or 0, only_reads=True)
        return self._fits.awaited_at_exit(published)

    def save(self, path: PathLike) -> Future[None]:
        """Writes the weights, optimizer, scheduler and step to a shared folder or a URL."""
        folder = checkpoint_location(path)
        saved = self._call(lambda actor: actor.save.call_one(folder), only_reads=True)
        return self._fits.awaited_at_exit(saved)

    def load(self, path: PathLike, *, resume: bool = True) -> Future[int]:
        """Reads what `save` wrote under any strategy, and gives the number of steps so far.

        Without `resume`, the trainer keeps its own seed, and reads `data` from the start.
        """
        folder = checkpoint_location(path)
        return self._call(lambda actor: actor.load.call_one(folder, resume))

    def save_pretrained(self, path: PathLike, **options: Any) -> Future[None]:
        """Calls the Hugging Face model's own method, on rank 0's host."""
        saved = self._run(commands.SavePretrained(absolute_path(path), options), _of_rank_0)
        return self._fits.awaited_at_exit(saved)

    def switch(
        self, strategy: StrategyLike = "auto", procs: ProcMesh | None = None
    ) -> Future[Plan]:
        """Moves the state to another plan, on the same procs or on others."""
        if not isinstance(procs, ProcMesh | None):
            raise UsageError(f"procs must be a ProcMesh, not {procs!r}")
        requested = None if strategy == "auto" else checked_strategy(strategy)
        return self._call(lambda actor: actor.switch.call_one(requested, procs))

    def procs(self, replica: int = 0) -> list[ProcMesh]:
        """Returns the present procs of a trainer that was given hosts, as a mesh for each host.

        It does not wait for earlier calls.
        """
        self._open_actor()
        return _mapped(self._fits.deputy.procs.call_one(replica), lambda value: value).get()

    def close(self) -> None:
        """Waits for the calls so far, saves if there is a `checkpoint_dir`, and frees the memory.

        Procs that the trainer was given live on.
        """
        self._refuse_in_callback("close")
        actor, self._actor = self._actor, None
        if actor is not None and self._finalizer is not None:
            self._finalizer.detach()
            with contextlib.suppress(SupervisionError), _blocking():
                try:
                    _mapped(actor.close.call_one(), lambda value: value).get()
                except ft.TrainingError:
                    actor.stop().get()
                    raise
                actor.stop().get()
            self._fits.note_closed()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is not None:
            with _blocking():
                self._fits.stop()
                self._fits.hurry()
        if kind is KeyboardInterrupt and not self._fits.has_wound_down:
            actor, self._actor = self._actor, None  # so that nothing waits for the calls so far
            if actor is not None and self._finalizer is not None:
                self._finalizer.detach()
                _stop_later(actor)
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy works as long as the original's process has not closed the trainer."""
        if self._finalizer is not None:
            self._finalizer.detach()
        return vars(self) | {"_finalizer": None, "_is_original": False}

    def _start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        with _blocking():
            self._call(lambda actor: actor.start.call_one(requested, cluster, actor)).get()

    def _close_at_exit(self, has_checkpoints: bool) -> None:
        self._fits.end_with_script(has_checkpoints)

    def _step(self, batches: list[Batch]) -> Future[float]:
        self._require_optimizer()
        # Pickled here, the batches pass through the trainer's actor without being unpickled there.
        return self._call(lambda actor: actor.step.call_one(PickledValue.of(batches)))

    def _forward(self, batch: Batch) -> Future[Any]:
        return self._infer(commands.Forward(batch), _join_results)

    def _apply(self, function: Callable[[TrainingEngine], _R]) -> Future[list[_R]]:
        """Calls a function with each rank's engine, and gives the results."""
        return self._run(commands.Apply(function), list)

    def _require_optimizer(self) -> None:
        if not self._has_optimizer:
            raise UsageError("parallelize was given no optimizer")

    def _run(
        self, command: Command[_R], combine: Callable[[list[_R]], _T], only_reads: bool = False
    ) -> Future[_T]:
        return _mapped(self._call(lambda actor: actor.run.call_one(command), only_reads), combine)

    def _infer(self, command: Command[_R], combine: Callable[[list[_R]], _T]) -> Future[_T]:
        return _mapped(self._call(lambda actor: actor.infer.call_one(command)), combine)

    def _call(self, request: Request[_R], only_reads: bool = False) -> Future[_R]:
        """Every call goes through here. `only_reads` tells a subclass that it runs no model."""
        return _mapped(request(self._open_actor()), lambda value: value)

    def _open_actor(self) -> TrainerActor:
        if self._is_in_callback:  # the script may already be waiting in `close`
            return self._fits.deputy
        if self._actor is None:
            raise RuntimeError("the trainer has been closed")
        return self._actor

    @property
    def _is_in_callback(self) -> bool:
        return getattr(callback_thread, "trainer_id", None) == self._id

    def _refuse_in_callback(self, method: str) -> None:
        if self._is_in_callback:
            raise UsageError(f"a callback cannot call {method}. To end the fit, call stop")


def _mapped(future: Future[_R | Raised], function: Callable[[_R], _T]) -> Future[_T]:
    """Changes a new future so that it gives `function(value)`, or the error in a `Raised`."""
    read = future._read

    def read_and_map(ticket: Ticket) -> Outcome:
        succeeded, value = read(ticket)
        if isinstance(value, Raised):
            return False, value.error
        return succeeded, function(value) if succeeded else value

    future._read = read_and_map
    return cast("Future[_T]", future)


def _of_rank_0(results: list[_R]) -> _R:
    return results[0]


def _join_results(results: list[ForwardResult]) -> Any:
    parts = sorted((part for result in results for part in result.parts), key=lambda part: part[0])
    return joined([part[1:] for part in parts], results[0].row_axes)


def _join_generated(results: list[Any]) -> Any:
    return joined_tokens([each for each in results if each is not None])


@contextlib.contextmanager
def _blocking() -> Iterator[None]:
    """Allows a blocking wait, in a function that gives an event loop no future to await."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this blocks the running event loop")
        yield


def _stop_later(actor: TrainerActor) -> None:
    actor.close_and_stop.broadcast()


def _evaluation_source(source: Any) -> Any:
    """Returns a `DataLoader` whose batches can be shared out, or else a `Batch`."""
    if not isinstance(source, DataLoader):
        return batch_in(source)
    if source.batch_sampler is None or has_own_iteration(source):
        raise UsageError(
            "the samples to evaluate on are shared out before they are collated, so that needs a "
            "plain DataLoader with a batch_size. Prepare each batch in its collate_fn"
        )
    return source


def checked_strategy(strategy: StrategyLike) -> Strategy | Plan:
    if not isinstance(strategy, Strategy | Plan) and strategy != "auto":
        raise UsageError(f'strategy must be "auto", a Strategy or a Plan, not {strategy!r}')
    return Strategy.auto() if isinstance(strategy, str) else strategy


def absolute_path(path: PathLike) -> Path:
    if not os.fspath(path):
        raise UsageError("the path is empty")
    return local_path(path).resolve()


def checkpoint_location(path: PathLike) -> Location:
    if not os.fspath(path):
        raise UsageError("the path is empty")
    location = location_of(path)
    return location.resolve() if isinstance(location, Path) else location
