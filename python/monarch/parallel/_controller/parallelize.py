"""This module has `parallelize`, which starts a trainer, and `plan`."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from monarch import ft
from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._runtime import preemption
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import HostMesh, ProcMesh
from monarch.parallel._analysis.model_analysis import analyze_model
from monarch.parallel._cluster import Cluster
from monarch.parallel._config import TrainerConfig
from monarch.parallel._controller.checkpoints import CheckpointOptions
from monarch.parallel._controller.driver import Driver, DriverOptions
from monarch.parallel._controller.elastic_driver import ElasticDriver
from monarch.parallel._controller.mesh_driver import MeshDriver
from monarch.parallel._controller.replica_driver import ReplicaDriver
from monarch.parallel._controller.trainer import (
    PathLike,
    StrategyLike,
    Trainer,
    checked_strategy,
    checkpoint_location,
)
from monarch.parallel._deferred_init.deferred_model import preserving_rng_state
from monarch.parallel._plan import Plan
from monarch.parallel._planning.requests import best_plan, request_for
from monarch.parallel._rank.micro_batch_loader import stride_of
from monarch.parallel._replicas.start import serve_commands
from monarch.parallel._strategy import Strategy

_REPLICA_OPTIONS = {
    "per_host",
    "hosts_per_replica",
    "spares",
    "preload",
    "progress_timeout",
    "startup_timeout",
    "max_restarts",
}


def parallelize(
    build_model: Callable[[], torch.nn.Module],
    procs: ProcMesh | HostMesh,
    *,
    sample: Any = None,
    optimizer: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    compute_loss: Callable[[Any, Any], Any] | None = None,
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
    checkpoint_dir: PathLike | None = None,
    checkpoint_every: int | None = None,
    keep: int = 3,
    **replica_options: Any,
) -> Trainer:
    """Plans, builds and checks the model on `procs`. What cannot work is refused here.

    Given hosts, the trainer starts its own procs there, and replaces them when they die.
    """
    config = TrainerConfig.of(
        build_model,
        sample,
        optimizer,
        scheduler,
        loss,
        clip,
        seed,
        memory_per_proc,
        data,
        compute_loss,
    )
    requested = checked_strategy(strategy)
    if not re.fullmatch(r"auto|cpu|cuda:\d+", str(device)):
        raise UsageError(f'device must be "auto", "cpu" or a GPU like "cuda:0", not {device!r}')
    if unknown := replica_options.keys() - _REPLICA_OPTIONS:
        raise TypeError(f"parallelize has no option {min(unknown)!r}")
    options = DriverOptions(
        PickledValue.of(config),
        str(device),
        None if config.data is None else stride_of(config.data),
        _checkpoint_options(checkpoint_dir, checkpoint_every, keep, optimizer is not None),
    )
    make_driver: Callable[[], Driver]
    if isinstance(procs, HostMesh):
        if replan:
            raise UsageError("replan needs procs, from spawn_procs, in the place of hosts")
        run_options = _run_options(procs, replicas, replica_options, str(device))
        size = run_options.ranks
        make_driver = functools.partial(ElasticDriver, run_options, options)
        if replicas is not None:
            run_options.preload = [serve_commands.__module__, *run_options.preload]
            make_driver = functools.partial(ReplicaDriver, run_options, options)
    elif replicas is not None:
        raise UsageError(
            "replicas start their own procs, in order to replace them. Give hosts in the place "
            'of procs, and the shape of one: this_host(), replicas=2, per_host={"gpus": 4}'
        )
    elif not isinstance(procs, ProcMesh):
        raise UsageError(f"procs must be a HostMesh, or a ProcMesh from spawn_procs, not {procs!r}")
    elif replica_options:
        raise TypeError(f"given procs, parallelize has no option {min(replica_options)!r}")
    else:
        size = len(procs)
        make_driver = functools.partial(MeshDriver, procs, options, replan)
    request_for(requested, size)
    if not isinstance(cluster, Cluster | None):
        raise UsageError(f'cluster must be a Cluster, like Cluster.of("8xH100"), not {cluster!r}')
    if cluster is not None and len(cluster.devices) != size:
        raise UsageError(
            f"the cluster has {len(cluster.devices)} devices, but there are {size} procs"
        )
    trainer = Trainer(make_driver, config)
    with contextlib.ExitStack() as unless_started:
        unless_started.enter_context(trainer)
        trainer._start(requested, cluster)
        unless_started.pop_all()
    if options.checkpoints:
        preemption.catch_signals()
    if options.checkpoints or isinstance(procs, HostMesh):
        # Replicas would not end by themselves when the runtime stops its actors.
        trainer._close_at_exit(has_checkpoints=options.checkpoints is not None)
    return trainer


def plan(
    build_model: Callable[[], torch.nn.Module],
    on: Cluster | ProcMesh,
    *,
    sample: Any,
    optimizer: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    compute_loss: Callable[[Any, Any], Any] | None = None,
    strategy: Strategy | str = "auto",
    memory_per_proc: int | str | None = None,
    device: str = "auto",
) -> Plan:
    """Returns what `parallelize` would choose, on procs that it measures or for a `Cluster`."""
    config = TrainerConfig.of(
        build_model,
        sample,
        optimizer,
        loss=loss,
        memory_per_proc=memory_per_proc,
        compute_loss=compute_loss,
    )
    requested = checked_strategy(strategy)
    if not isinstance(requested, Strategy):
        raise UsageError("strategy is a plan already")
    if isinstance(on, ProcMesh):
        options = DriverOptions(PickledValue.of(config), device)
        with Trainer(functools.partial(MeshDriver, on, options), config) as trainer:
            return trainer._call(lambda actor: actor.plan_only.call_one(requested)).get()
    if not isinstance(on, Cluster):
        raise UsageError(
            f'a plan is for a ProcMesh, or for one like Cluster.of("8xH100"), not {on!r}'
        )
    analyze = functools.partial(analyze_model, config, torch.device("cpu"))
    rows = config.sample.rows_to_plan(len(on.devices))
    with preserving_rng_state():
        request = request_for(requested, len(on.devices))
        analysis = analyze(dataclasses.replace(request, is_for_absent_gpus=on.devices[0].is_gpu))
        return best_plan(analysis, analyze, on.capped(config.memory), rows, requested)[1]


def _run_options(
    hosts: HostMesh, replicas: int | None, given: dict[str, Any], device: str
) -> ft.Options:
    """Without `replicas`, the only one has all hosts that are no spares."""
    if replicas is None:
        spares = given.get("spares", 0)
        count = (
            0 if isinstance(spares, HostMesh) else check_int("spares", spares, 0, len(hosts) - 1)
        )
        given = {"hosts_per_replica": len(hosts) - count} | given
    return ft.Options(
        1 if replicas is None else replicas,
        hosts=hosts,
        device="auto" if device == "auto" else "cpu",
        non_finite="skip",
        **given,
    )


def _checkpoint_options(
    checkpoint_dir: PathLike | None, every: int | None, keep: int, has_optimizer: bool
) -> CheckpointOptions | None:
    if checkpoint_dir is None:
        if every is not None:
            raise UsageError("checkpoint_every needs a checkpoint_dir")
        return None
    if not has_optimizer:
        raise UsageError("checkpoint_dir needs an optimizer. To read a checkpoint, call load")
    every = None if every is None else check_int("checkpoint_every", every)
    return CheckpointOptions(checkpoint_location(checkpoint_dir), every, check_int("keep", keep))
