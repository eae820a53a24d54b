"""One proc of a replica, from its start to the value that it returns."""

import logging
import os
import pickle
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from monarch._base.errors import UsageError
from monarch._base.paths import PACKAGE_FOLDER
from monarch._groups.actor_store import ActorStore
from monarch._runtime.serialization.pickling import Sealed
from monarch._torchrun import env
from monarch._training.rng import seed_all
from monarch.actor import current_rank
from monarch.ft._protocol import RankConfig
from monarch.ft._rank.replica import Replica
from monarch.ft._rank.supervisor_client import SupervisorClient

_stores: list[ActorStore] = []  # torch does not keep them alive


def main(rank_config: RankConfig, function: Sealed) -> None:
    client = SupervisorClient(rank_config, rank_config.first_rank + current_rank().rank)
    try:
        replica = Replica(rank_config, client, _set_up(rank_config, client))
        value = function.open()(replica)
        replica._finish()
        value = _made_whole(value, client.rank)
        if client.rank == 0:
            _deliver(rank_config, value)
        client.tell("returned")
    except UsageError as error:
        client.tell("refused", f"{error}\n{_users_frames(error)}".rstrip())
    except BaseException as error:
        may_be_echo = rank_config.options.ranks > 1 and isinstance(error, RuntimeError)
        where = f"rank {client.rank} " if rank_config.options.ranks > 1 else "it "
        client.tell("raised", f"{where}raised {_describe(error)}", may_be_echo)
    finally:
        client.close()


def _set_up(rank_config: RankConfig, client: SupervisorClient) -> torch.device:
    device, gpu = torch.device("cpu"), rank_config.first_gpu + current_rank().rank
    if rank_config.options.device == "auto" and (count := torch.cuda.device_count()):
        if gpu >= count:
            raise UsageError(
                f"each rank needs a GPU of its own, but this host has {count} for at least "
                f'{gpu + 1}. Use fewer replicas, more hosts, or device="cpu"'
            )
        torch.cuda.set_device(device := torch.device("cuda", gpu))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # the number decides how sums round, so all must have the same
    logging.getLogger("monarch.rdma").setLevel(logging.WARNING)  # healing is no news
    ranks = rank_config.options.ranks
    env.export_rank(rank=client.rank, world_size=ranks, local_rank=gpu)
    _stores.append(ActorStore(client.store, rank_config.replica_id))
    dist.init_process_group("monarch", store=_stores[-1], rank=client.rank, world_size=ranks)
    seed_all(rank_config.options.seed, device)  # so that all ranks build one model and one data set
    return device


def _made_whole(value: Any, rank: int) -> Any:
    """On rank 0, with a whole tensor in the place of each DTensor."""
    shapes = [tuple(each.shape) for each in pytree.tree_leaves(value) if isinstance(each, DTensor)]
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, shapes)
    if not everyones[0]:
        return value
    if any(others != everyones[0] for others in everyones):
        raise UsageError(
            "rank 0 returned DTensors, so the other ranks must return their shards too"
        )

    def gather(tensor: Any) -> torch.Tensor | None:
        whole = tensor.detach().full_tensor()
        return whole.cpu().clone() if rank == 0 else None

    return pytree.tree_map_only(DTensor, gather, value)


def _deliver(rank_config: RankConfig, value: Any) -> None:
    try:
        delivery = rank_config.monitor.deliver.call_one(rank_config.replica_id, value)
    except (TypeError, ValueError, pickle.PicklingError) as error:
        raise UsageError(f"its value cannot be sent to the controller: {error}") from None
    delivery.get()


def _describe(error: BaseException) -> str:
    frames = error.__traceback__ and error.__traceback__.tb_next
    summary = traceback.format_exception_only(error)[0].splitlines()[0]
    return f"{summary}\n{''.join(traceback.format_exception(type(error), error, frames))}".rstrip()


def _users_frames(error: BaseException) -> str:
    frames, ours = traceback.extract_tb(error.__traceback__), f"{PACKAGE_FOLDER}ft/"
    return "".join(traceback.format_list([f for f in frames if not f.filename.startswith(ours)]))
