"""This module sets up one proc of a replica, calls the user's function and reports its end."""

import logging
import os
import pickle
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from monarch._base.errors import UsageError
from monarch._base.paths import PACKAGE_FOLDER
from monarch._groups.store_client import ActorStore
from monarch._runtime.serialization.pickling import PickledValue
from monarch._torch import pytree
from monarch._torchrun import env
from monarch._training.rng import seed_all
from monarch.actor import current_rank
from monarch.ft._protocol import RankConfig
from monarch.ft._rank.replica import Replica
from monarch.ft._rank.supervisor_client import SupervisorClient

# A controller that is suspended takes no value, which is no stall of the replica.
_DELIVERY_S_MAX = 365 * 24 * 3600
# Torch does not keep the store of the default group alive.
_stores: list[ActorStore] = []


def main(rank_config: RankConfig, function: PickledValue) -> None:
    client = SupervisorClient(rank_config, rank_config.first_rank + current_rank().rank)
    supervisor = rank_config.supervisor
    try:
        replica = Replica(rank_config, client, _set_up(rank_config, client))
        value = function.open()(replica)
        replica._finish()
        value = _gather_dtensors(value, client.rank)
        if client.rank == 0:
            with client.busy(_DELIVERY_S_MAX):
                _deliver(rank_config, value)
        supervisor.rank_returned.broadcast(client.replica_id, client.rank)
    except UsageError as error:
        reason = f"{error}\n{_users_frames(error)}".rstrip()
        supervisor.rank_refused.broadcast(client.replica_id, reason)
    except BaseException as error:
        may_be_secondary = rank_config.options.ranks > 1 and isinstance(error, RuntimeError)
        who = f"rank {client.rank}" if rank_config.options.ranks > 1 else "it"
        cause = f"{who} raised {_describe(error)}"
        supervisor.rank_raised.broadcast(client.replica_id, cause, may_be_secondary)
    finally:
        client.close()


def _set_up(rank_config: RankConfig, client: SupervisorClient) -> torch.device:
    """Takes a device, forms the replica's default group and seeds the generators."""
    device = torch.device("cpu")
    gpu = rank_config.first_gpu + current_rank().rank
    if rank_config.options.device == "auto" and (count := torch.cuda.device_count()):
        if gpu >= count:
            raise UsageError(
                f"each rank needs a GPU of its own, but this host has {count} for at least "
                f'{gpu + 1}. Use fewer replicas, more hosts, or device="cpu"'
            )
        device = torch.device("cuda", gpu)
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # the number decides how sums round, so all must have the same
    logging.getLogger("monarch.rdma").setLevel(logging.WARNING)  # or it would log each healing
    ranks = rank_config.options.ranks
    env.export_rank(rank=client.rank, world_size=ranks, local_rank=gpu)
    _stores.append(ActorStore(rank_config.supervisor, rank_config.replica_id))
    dist.init_process_group("monarch", store=_stores[-1], rank=client.rank, world_size=ranks)
    seed_all(rank_config.options.seed, device)  # so that all ranks build one model and one data set
    return device


def _gather_dtensors(value: Any, rank: int) -> Any:
    """Returns `value`, which on rank 0 gets a full tensor in the place of each DTensor."""
    shapes = [tuple(each.shape) for each in pytree.tree_leaves(value) if isinstance(each, DTensor)]
    all_shapes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(all_shapes, shapes)
    if not all_shapes[0]:
        return value
    if any(others != all_shapes[0] for others in all_shapes):
        raise UsageError(
            "rank 0 returned DTensors, so the other ranks must return their shards too"
        )

    def gather(tensor: Any) -> torch.Tensor | None:
        whole = tensor.detach().full_tensor()
        return whole.cpu().clone() if rank == 0 else None

    return pytree.tree_map_only(DTensor, gather, value)


def _deliver(rank_config: RankConfig, value: Any) -> None:
    try:
        delivery = rank_config.monitor.replica_returned.call_one(rank_config.replica_id, value)
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise UsageError(f"its value cannot be sent to the controller: {error}") from None
    delivery.get()


def _describe(error: BaseException) -> str:
    frames = error.__traceback__ and error.__traceback__.tb_next
    summary = traceback.format_exception_only(error)[0].splitlines()[0]
    return f"{summary}\n{''.join(traceback.format_exception(type(error), error, frames))}".rstrip()


def _users_frames(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = f"{PACKAGE_FOLDER}ft/"
    return "".join(traceback.format_list([f for f in frames if not f.filename.startswith(ours)]))
