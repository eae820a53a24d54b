"""`parallelize`, and the handle that it returns."""

import atexit
import contextlib
import math
import numbers
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._native import Ticket
from monarch._runtime.future import Outcome
from monarch._runtime.serialization.pickling import Sealed
from monarch._training.checkpoint.directory import local_path
from monarch.actor import Future, HostMesh, ProcMesh, SupervisionError, this_proc
from monarch.ft._options import Options
from monarch.parallel._analysis.model_analysis import analyze_model
from monarch.parallel._batch.batch import Batch, joined
from monarch.parallel._cluster import Cluster
from monarch.parallel._config import TrainerConfig, batch_in
from monarch.parallel._controller.replica_driver import ReplicaDriver
from monarch.parallel._controller.trainer_actor import MeshDriver, Stats, TrainerActor
from monarch.parallel._deferred_init.deferred_model import keeping_generators
from monarch.parallel._plan import Plan
from monarch.parallel._planning.problem import make_plan, tensor_sizes
from monarch.parallel._rank.generation import joined_tokens
from monarch.parallel._rank.state.weights import assemble, with_metadata
from monarch.parallel._strategy import Strategy

StrategyLike = Strategy | Plan | str
_EXIT_PATIENCE_S = 10
PathLike = str | os.PathLike[str]


class Trainer:
    """Calls start at once and run in order. After one fails, the weights are as they were."""

    def __init__(self, actor: Any, config: TrainerConfig) -> None:
        self._actor: Any = actor
        self._trains = config.optimizer is not None
        self._data_rows = None if config.data is None else config.data.batch_size
        self._closer: Any = weakref.finalize(self, _stop_later, actor)
        self._closer.atexit = False

    @property
    def plan(self) -> Plan:
        """It waits for the calls so far."""
        return self._ask("plan").get()  # type: ignore[no-any-return]

    def step(self, x: Any = None, y: Any = None) -> Future[float]:
        """One update on the whole batch, or with no arguments on the next of `data`. Gives the
        mean loss."""
        if x is not None:
            return self._step([Batch.of(x, y)])
        if self._data_rows is None or y is not None:
            raise UsageError("step needs a batch, unless parallelize was given data")
        self._require_optimizer()
        return self._ask("step_on_data", self._data_rows)

    def step_many(self, batches: Sequence[Any]) -> Future[float]:
        """One update on several batches, each `(x, y)` or `x`, whose lengths may differ."""
        if not batches:
            raise UsageError("step_many needs one or more batches")
        return self._step([*map(batch_in, batches)])

    def evaluate(self, x: Any, y: Any = None) -> Future[float]:
        """The mean loss, in evaluation mode."""
        return self._ask("infer", "evaluate", Batch.of(x, y), finish=lambda ranks: ranks[0])

    def forward(self, x: Any) -> Future[Any]:
        """The model's result, in evaluation mode, on the CPU."""

        def join(ranks: list[Any]) -> Any:
            parts = sorted((part for own, _ in ranks for part in own), key=lambda part: part[0])
            return joined([part[1:] for part in parts], ranks[0][1])

        return self._ask("infer", "forward", Batch.of(x, None), finish=join)

    def generate(self, *args: Any, seed: int | None = None, **kwargs: Any) -> Future[Any]:
        """The model's own `generate`. Without `seed`, each call samples with another."""
        seed = None if seed is None else check_int("seed", seed, 0)

        def join(ranks: list[Any]) -> Any:
            return joined_tokens([each for each in ranks if each is not None])

        return self._ask("infer", "generate", args, kwargs, seed, finish=join)

    def set_lr(self, lr: float | Sequence[float]) -> Future[None]:
        """One rate for all parameter groups, or one for each."""
        self._require_optimizer()
        rates = lr if isinstance(lr, list | tuple) else [lr]
        if not all(
            isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in rates
        ):
            raise UsageError(f"lr must be a number from 0, or a list of them, not {lr!r}")
        return self._command("set_lr", [*map(float, rates)])  # type: ignore[arg-type]

    def stats(self) -> Future[Stats]:
        return self._ask("stats")

    def state_dict(self) -> Future[dict[str, Any]]:
        """With the model's own names and whole shapes, on the CPU."""
        return self._command("state_dict", finish=assemble)

    def load_state_dict(self, weights: Mapping[str, Any]) -> Future[None]:
        """The optimizer's state stays as it is."""
        return self._command(
            "load_state_dict", with_metadata(weights, getattr(weights, "_metadata", None))
        )

    def save(self, path: PathLike) -> Future[None]:
        """Weights, optimizer, scheduler and step, in a folder that all hosts see."""
        return self._ask("save", _absolute(path))

    def load(self, path: PathLike, *, resume: bool = True) -> Future[int]:
        """What `save` wrote, under any strategy. Gives the number of steps so far. Without
        `resume`, the trainer keeps its own seed, and reads `data` from the start."""
        return self._ask("load", _absolute(path), resume)

    def save_pretrained(self, path: PathLike, **options: Any) -> Future[None]:
        """The Hugging Face model's own method, on rank 0's host."""
        return self._command("save_pretrained", _absolute(path), options)

    def switch(
        self, strategy: StrategyLike = "auto", procs: ProcMesh | None = None
    ) -> Future[Plan]:
        """Moves the state to another plan, on the same procs or on others."""
        if not isinstance(procs, ProcMesh | None):
            raise UsageError(f"procs must be a ProcMesh, not {procs!r}")
        return self._ask("switch", None if strategy == "auto" else _requested(strategy), procs)

    def procs(self, replica: int) -> list[ProcMesh]:
        """With `replicas`: that one's procs now, a mesh for each of its hosts."""
        return self._ask("procs", replica).get()  # type: ignore[no-any-return]

    def close(self) -> None:
        """Waits for the calls so far, and frees the procs' memory. The procs live on."""
        actor, self._actor = self._actor, None
        if actor is not None and self._closer is not None:
            self._closer.detach()
            with contextlib.suppress(SupervisionError), _blocking():
                actor.do.call_one("close").get()
                actor.stop().get()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is KeyboardInterrupt:
            self._actor = None
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy works as long as the original's process has not closed it."""
        if self._closer is not None:
            self._closer.detach()
        return vars(self) | {"_closer": None}

    def _step(self, batches: list[Batch]) -> Future[float]:
        self._require_optimizer()
        return self._ask("step", batches)

    def _require_optimizer(self) -> None:
        if not self._trains:
            raise UsageError("parallelize was given no optimizer")

    def _command(
        self, *command: Any, finish: Callable[[Any], Any] = lambda ranks: ranks[0]
    ) -> Future[Any]:
        return self._ask("command", *command, finish=finish)

    def _ask(self, *call: Any, finish: Callable[[Any], Any] = lambda value: value) -> Future[Any]:
        if self._actor is None:
            raise RuntimeError("the trainer has been closed")
        future: Future[Any] = self._actor.do.call_one(*call)
        read = future._read

        def unwrap(ticket: Ticket) -> Outcome:
            was_run, outcome = read(ticket)
            succeeded, value = outcome if was_run else (False, outcome)
            return succeeded, finish(value) if succeeded else value

        future._read = unwrap
        return future


def _end_replicas(actor: Any) -> None:
    with contextlib.suppress(SupervisionError, TimeoutError):
        actor.do.call_one("close").get(timeout=_EXIT_PATIENCE_S)


@contextlib.contextmanager
def _blocking() -> Iterator[None]:
    """For what has no future that an event loop could await."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this blocks the running event loop")
        yield


def _stop_later(actor: Any) -> None:
    actor.leave.broadcast()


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
    """Plans, builds and checks the model on `procs`. It raises now what cannot work."""
    config = TrainerConfig.of(
        build_model, sample, optimizer, scheduler, loss, clip, seed, memory_per_proc, data
    )
    requested = _requested(strategy)
    if not re.fullmatch(r"auto|cpu|cuda:\d+", str(device)):
        raise UsageError(f'device must be "auto", "cpu" or a GPU like "cuda:0", not {device!r}')
    driver: tuple[Any, ...]
    if replicas is None:
        if replica_options:
            raise TypeError(f"without replicas, parallelize has no option {min(replica_options)!r}")
        if not isinstance(procs, ProcMesh):
            raise UsageError(f"procs must be a ProcMesh, from spawn_procs, not {procs!r}")
        size, driver = len(procs), (MeshDriver, Sealed.of(config), str(device), replan)
    else:
        options = _replica_options(procs, replicas, replica_options, str(device))
        if replan or optimizer is None:
            raise UsageError(
                "replicas need an optimizer, and keep their plan, so replan is not for them"
            )
        size = Options(replicas, **options).ranks
        driver = ReplicaDriver, Sealed.of(config), str(device), replicas, options
    tensor_sizes(requested, size)
    if not isinstance(cluster, Cluster | None):
        raise UsageError(f'cluster must be a Cluster, like Cluster.of("8xH100"), not {cluster!r}')
    if cluster is not None and len(cluster.devices) != size:
        raise UsageError(
            f"the cluster has {len(cluster.devices)} devices, but there are {size} procs"
        )
    trainer = Trainer(this_proc().spawn("monarch.parallel", TrainerActor, *driver), config)
    with contextlib.ExitStack() as unless_started:
        unless_started.enter_context(trainer)
        with _blocking():
            trainer._ask("start", procs, requested, cluster).get()
        unless_started.pop_all()
    if replicas:  # which would not end by themselves, when the runtime stops its actors
        atexit.register(_end_replicas, trainer._actor)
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
    """What `parallelize` would choose, on procs that it measures or for a declared cluster."""
    config = TrainerConfig.of(
        build_model, sample, optimizer, loss=loss, memory_per_proc=memory_per_proc
    )
    if not isinstance(requested := _requested(strategy), Strategy):
        raise UsageError("strategy is a plan already")
    if isinstance(on, ProcMesh):
        actor = this_proc().spawn(
            "monarch.parallel", TrainerActor, MeshDriver, Sealed.of(config), device, False
        )
        with Trainer(actor, config) as trainer:
            return trainer._ask("only_plan", on, requested).get()  # type: ignore[no-any-return]
    if not isinstance(on, Cluster):
        raise UsageError(
            f'a plan is for a ProcMesh, or for one like Cluster.of("8xH100"), not {on!r}'
        )
    with keeping_generators():
        sizes = tensor_sizes(requested, len(on.devices))
        analysis = analyze_model(config, torch.device("cpu"), requested.precision, sizes)
    return make_plan(analysis, on.capped(config.memory), config.sample.rows, requested)


def _requested(strategy: StrategyLike) -> Strategy | Plan:
    if not isinstance(strategy, Strategy | Plan) and strategy != "auto":
        raise UsageError(f'strategy must be "auto", a Strategy or a Plan, not {strategy!r}')
    return Strategy.auto() if isinstance(strategy, str) else strategy


def _replica_options(
    hosts: Any, replicas: int, given: dict[str, Any], device: str
) -> dict[str, Any]:
    allowed = (
        "per_host hosts_per_replica spares preload progress_timeout startup_timeout max_restarts"
    )
    if strangers := given.keys() - allowed.split():
        raise TypeError(f"parallelize has no option {min(strangers)!r}")
    if not isinstance(hosts, HostMesh):
        raise UsageError(
            "replicas start their own procs, in order to replace them. Give hosts in the place "
            'of procs, and the shape of one: this_host(), replicas=2, per_host={"gpus": 4}'
        )
    preload = ["monarch.parallel._controller.replica_driver", *given.get("preload", ())]
    return given | {
        "hosts": hosts,
        "preload": preload,
        "device": "auto" if device == "auto" else "cpu",
    }


def _absolute(path: PathLike) -> Path:
    if not os.fspath(path):
        raise UsageError("the path is empty")
    return local_path(path).resolve()
