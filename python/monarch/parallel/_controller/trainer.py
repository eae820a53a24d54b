"""This module has `parallelize` and `plan`, and the handle that `parallelize` returns."""

import atexit
import contextlib
import functools
import math
import numbers
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from monarch import ft
from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._native import Ticket
from monarch._runtime.future import Outcome
from monarch._runtime.serialization.pickling import PickledValue
from monarch._torch.state_dicts import metadata_of
from monarch._training.checkpoint.directory import local_path
from monarch.actor import Future, HostMesh, ProcMesh, SupervisionError, this_proc
from monarch.parallel._analysis.model_analysis import analyze_model
from monarch.parallel._batch.batch import Batch, joined
from monarch.parallel._cluster import Cluster
from monarch.parallel._config import TrainerConfig, batch_in
from monarch.parallel._controller.mesh_driver import MeshDriver
from monarch.parallel._controller.replica_driver import ReplicaDriver
from monarch.parallel._controller.trainer_actor import Driver, Raised, Stats, TrainerActor
from monarch.parallel._deferred_init.deferred_model import preserving_rng_state
from monarch.parallel._plan import Plan
from monarch.parallel._planning.problem import make_plan, tensor_sizes
from monarch.parallel._rank import commands
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.generation import joined_tokens
from monarch.parallel._rank.state.weights import join_state_dict, with_metadata
from monarch.parallel._rank.worker import ForwardResult
from monarch.parallel._replicas.replica_rank import serve_commands
from monarch.parallel._strategy import Strategy

_R = TypeVar("_R")
_T = TypeVar("_T")

StrategyLike = Strategy | Plan | str
PathLike = str | os.PathLike[str]
#: Makes one call of an endpoint of the trainer's actor.
Request = Callable[[TrainerActor], Future[_R | Raised]]

_EXIT_TIMEOUT_S = 10
_REPLICA_OPTIONS = {
    "per_host",
    "hosts_per_replica",
    "spares",
    "preload",
    "progress_timeout",
    "startup_timeout",
    "max_restarts",
}


class Trainer:
    """A `Trainer` is the script's handle to a model that `parallelize` has split over procs.

    Calls start at once and run in order. After one fails, the weights are as they were.
    """

    def __init__(self, actor: TrainerActor, config: TrainerConfig) -> None:
        self._actor: TrainerActor | None = actor
        self._has_optimizer = config.optimizer is not None
        self._data_rows = None if config.data is None else config.data.batch_size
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
        rows = self._data_rows
        if rows is None or y is not None:
            raise UsageError("step needs a batch, unless parallelize was given data")
        self._require_optimizer()
        return self._call(lambda actor: actor.step_on_data.call_one(rows))

    def step_many(self, batches: Sequence[Any]) -> Future[float]:
        """Makes one update on several batches, each `(x, y)` or `x`, whose lengths may differ."""
        if not batches:
            raise UsageError("step_many needs one or more batches")
        return self._step([*map(batch_in, batches)])

    def evaluate(self, x: Any, y: Any = None) -> Future[float]:
        """Gives the mean loss, in evaluation mode."""
        return self._infer(commands.Evaluate(Batch.of(x, y)), _of_rank_0)

    def forward(self, x: Any) -> Future[Any]:
        """Gives the model's result in evaluation mode, on the CPU."""
        return self._infer(commands.Forward(Batch.of(x, None)), _join_results)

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

    def save(self, path: PathLike) -> Future[None]:
        """Writes the weights, optimizer, scheduler and step to a folder that all hosts see."""
        folder = _absolute(path)
        return self._call(lambda actor: actor.save.call_one(folder), only_reads=True)

    def load(self, path: PathLike, *, resume: bool = True) -> Future[int]:
        """Reads what `save` wrote under any strategy, and gives the number of steps so far.

        Without `resume`, the trainer keeps its own seed, and reads `data` from the start.
        """
        folder = _absolute(path)
        return self._call(lambda actor: actor.load.call_one(folder, resume))

    def save_pretrained(self, path: PathLike, **options: Any) -> Future[None]:
        """Calls the Hugging Face model's own method, on rank 0's host."""
        return self._run(commands.SavePretrained(_absolute(path), options), _of_rank_0)

    def switch(
        self, strategy: StrategyLike = "auto", procs: ProcMesh | None = None
    ) -> Future[Plan]:
        """Moves the state to another plan, on the same procs or on others."""
        if not isinstance(procs, ProcMesh | None):
            raise UsageError(f"procs must be a ProcMesh, not {procs!r}")
        requested = None if strategy == "auto" else checked_strategy(strategy)
        return self._call(lambda actor: actor.switch.call_one(requested, procs))

    def procs(self, replica: int) -> list[ProcMesh]:
        """Returns the present procs of one of the `replicas`, as a mesh for each of its hosts."""
        return self._call(lambda actor: actor.procs.call_one(replica)).get()

    def close(self) -> None:
        """Waits for the calls so far, and frees the procs' memory. The procs live on."""
        actor, self._actor = self._actor, None
        if actor is not None and self._finalizer is not None:
            self._finalizer.detach()
            with contextlib.suppress(SupervisionError), _blocking():
                actor.close.call_one().get()
                actor.stop().get()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is KeyboardInterrupt:
            self._actor = None  # so that nothing waits for the calls so far
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy works as long as the original's process has not closed the trainer."""
        if self._finalizer is not None:
            self._finalizer.detach()
        return vars(self) | {"_finalizer": None}

    def _step(self, batches: list[Batch]) -> Future[float]:
        self._require_optimizer()
        # Pickled here, the batches pass through the trainer's actor without being unpickled there.
        return self._call(lambda actor: actor.step.call_one(PickledValue.of(batches)))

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
        if self._actor is None:
            raise RuntimeError("the trainer has been closed")
        return _mapped(request(self._actor), lambda value: value)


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


def _close_at_exit(actor: TrainerActor) -> None:
    with contextlib.suppress(SupervisionError, TimeoutError):
        actor.close.call_one().get(timeout=_EXIT_TIMEOUT_S)


def _stop_later(actor: TrainerActor) -> None:
    actor.close_and_stop.broadcast()


def _spawn_actor(make_driver: Callable[[], Driver]) -> TrainerActor:
    return this_proc().spawn("monarch.parallel", TrainerActor, make_driver)


def parallelize(
    build_model: Callable[[], torch.nn.Module],
    procs: ProcMesh | HostMesh,
    *,
    sample: Any = None,
    optimizer: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    strategy: StrategyLike = "auto",
    scheduler: Callable[..., Any] | None = None,
    clip: float | None = None,
    data: Any = None,
    seed: int | None = None,
    memory_per_proc: int | str | None = None,
    cluster: Cluster | None = None,
    device: str = "auto",
    replan: bool = False,
    replicas: int | None = None,
    **replica_options: Any,
) -> Trainer:
    """Plans, builds and checks the model on `procs`. What cannot work is refused here."""
    config = TrainerConfig.of(
        build_model, sample, optimizer, scheduler, loss, clip, seed, memory_per_proc, data
    )
    requested = checked_strategy(strategy)
    if not re.fullmatch(r"auto|cpu|cuda:\d+", str(device)):
        raise UsageError(f'device must be "auto", "cpu" or a GPU like "cuda:0", not {device!r}')
    make_driver: Callable[[], Driver]
    if replicas is None:
        if replica_options:
            raise TypeError(f"without replicas, parallelize has no option {min(replica_options)!r}")
        if not isinstance(procs, ProcMesh):
            raise UsageError(f"procs must be a ProcMesh, from spawn_procs, not {procs!r}")
        size = len(procs)
        make_driver = functools.partial(
            MeshDriver, procs, PickledValue.of(config), str(device), replan
        )
    else:
        options = _replica_options(procs, replica_options, str(device))
        if replan or optimizer is None:
            raise UsageError(
                "replicas need an optimizer, and keep their plan, so replan is not for them"
            )
        size = ft.Options(replicas, **options).ranks
        make_driver = functools.partial(
            ReplicaDriver, PickledValue.of(config), str(device), replicas, options
        )
    tensor_sizes(requested, size)
    if not isinstance(cluster, Cluster | None):
        raise UsageError(f'cluster must be a Cluster, like Cluster.of("8xH100"), not {cluster!r}')
    if cluster is not None and len(cluster.devices) != size:
        raise UsageError(
            f"the cluster has {len(cluster.devices)} devices, but there are {size} procs"
        )
    actor = _spawn_actor(make_driver)
    trainer = Trainer(actor, config)
    with contextlib.ExitStack() as unless_started:
        unless_started.enter_context(trainer)
        with _blocking():
            trainer._call(lambda actor: actor.start.call_one(requested, cluster)).get()
        unless_started.pop_all()
    if replicas:
        # They would not end by themselves when the runtime stops its actors.
        atexit.register(_close_at_exit, actor)
    return trainer


def plan(
    build_model: Callable[[], torch.nn.Module],
    on: Cluster | ProcMesh,
    *,
    sample: Any,
    optimizer: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    strategy: Strategy | str = "auto",
    memory_per_proc: int | str | None = None,
    device: str = "auto",
) -> Plan:
    """Returns what `parallelize` would choose, on procs that it measures or for a `Cluster`."""
    config = TrainerConfig.of(
        build_model, sample, optimizer, loss=loss, memory_per_proc=memory_per_proc
    )
    requested = checked_strategy(strategy)
    if not isinstance(requested, Strategy):
        raise UsageError("strategy is a plan already")
    if isinstance(on, ProcMesh):
        actor = _spawn_actor(
            functools.partial(MeshDriver, on, PickledValue.of(config), device, False)
        )
        with Trainer(actor, config) as trainer:
            return trainer._call(lambda actor: actor.plan_only.call_one(requested)).get()
    if not isinstance(on, Cluster):
        raise UsageError(
            f'a plan is for a ProcMesh, or for one like Cluster.of("8xH100"), not {on!r}'
        )
    with preserving_rng_state():
        sizes = tensor_sizes(requested, len(on.devices))
        analysis = analyze_model(config, torch.device("cpu"), requested.precision, sizes)
    return make_plan(analysis, on.capped(config.memory), config.sample.rows, requested)


def checked_strategy(strategy: StrategyLike) -> Strategy | Plan:
    if not isinstance(strategy, Strategy | Plan) and strategy != "auto":
        raise UsageError(f'strategy must be "auto", a Strategy or a Plan, not {strategy!r}')
    return Strategy.auto() if isinstance(strategy, str) else strategy


def _replica_options(hosts: object, given: dict[str, Any], device: str) -> dict[str, Any]:
    """Returns the keyword arguments for `ft.start`."""
    if unknown := given.keys() - _REPLICA_OPTIONS:
        raise TypeError(f"parallelize has no option {min(unknown)!r}")
    if not isinstance(hosts, HostMesh):
        raise UsageError(
            "replicas start their own procs, in order to replace them. Give hosts in the place "
            'of procs, and the shape of one: this_host(), replicas=2, per_host={"gpus": 4}'
        )
    preload = [serve_commands.__module__, *given.get("preload", ())]
    return given | {
        "hosts": hosts,
        "preload": preload,
        "device": "auto" if device == "auto" else "cpu",
    }


def _absolute(path: PathLike) -> Path:
    if not os.fspath(path):
        raise UsageError("the path is empty")
    return local_path(path).resolve()
