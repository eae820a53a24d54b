"""This module is the only writer of the environment variables that torchrun gives a rank.

The `export_` functions set them in this process, which is then the rank. The `for_` functions
return them to `monarch run`, which starts its ranks as children.
"""

import os
import signal
from dataclasses import dataclass

from monarch._torchrun.errors import LaunchError
from monarch._torchrun.options import LaunchOptions

_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"


@dataclass(frozen=True)
class NodeAssignment:
    """The rendezvous assigns these numbers to a node, for one start of all ranks."""

    group_rank: int
    group_world_size: int
    first_rank: int
    world_size: int
    first_role_rank: int
    role_world_size: int
    master_address: str
    master_port: int
    #: True if node 0's launcher serves torch's store. Otherwise rank 0 does.
    uses_agent_store: bool
    restart_count: int
    max_restarts: int


def export_rank(
    *, rank: int, world_size: int, local_rank: int, local_world_size: int | None = None
) -> None:
    """Sets RANK, WORLD_SIZE, LOCAL_RANK and, if it is given, LOCAL_WORLD_SIZE."""
    os.environ.update(_rank_variables(rank, world_size, local_rank))
    if local_world_size is not None:
        os.environ["LOCAL_WORLD_SIZE"] = str(local_world_size)


def export_mesh_rank(
    *, rank: int, world_size: int, local_world_size: int, master_address: str, master_port: int
) -> None:
    """Sets all that `init_process_group` reads, for nodes of equal size whose rank 0 serves."""
    group_rank, local_rank = divmod(rank, local_world_size)
    export_rank(
        rank=rank, world_size=world_size, local_rank=local_rank, local_world_size=local_world_size
    )
    assignment = NodeAssignment(
        group_rank=group_rank,
        group_world_size=world_size // local_world_size,
        first_rank=rank - local_rank,
        world_size=world_size,
        first_role_rank=rank - local_rank,
        role_world_size=world_size,
        master_address=master_address,
        master_port=master_port,
        uses_agent_store=False,
        restart_count=0,
        max_restarts=0,
    )
    os.environ.update(_group_variables(assignment, local_rank), ROLE_NAME="rank")
    # A worker that torchrun has started passes this on. With it, no rank would start the store.
    os.environ.pop(_USE_AGENT_STORE, None)


def export_run_without_restarts() -> None:
    """Sets what torchrun says about a run that has no name and no `--max-restarts`."""
    os.environ.update(_restart_variables(0, 0), TORCHELASTIC_RUN_ID="none")


def for_node(options: LaunchOptions, local_world_size: int) -> dict[str, str]:
    """Returns the whole environment that a node's ranks share. `for_rank` adds to it."""
    if options.virtual_local_rank and len(_visible_gpus(local_world_size)) < local_world_size:
        raise LaunchError(
            f"--virtual-local-rank: CUDA_VISIBLE_DEVICES has under {local_world_size} GPUs"
        )
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if local_world_size > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    signal_names = ",".join(signal.Signals(number).name for number in options.signals)
    return {
        **defaults,
        **os.environ,
        "LOCAL_WORLD_SIZE": str(local_world_size),
        "ROLE_NAME": options.role,
        "TORCHELASTIC_RUN_ID": options.rendezvous.run_id,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": signal_names,
    }


def for_rank(
    options: LaunchOptions, assignment: NodeAssignment, local_rank: int, error_file: str
) -> dict[str, str]:
    """Returns the variables that differ between ranks, or between restarts."""
    variables = {
        **_rank_variables(assignment.first_rank + local_rank, assignment.world_size, local_rank),
        **_group_variables(assignment, local_rank),
        **_restart_variables(assignment.restart_count, assignment.max_restarts),
        _USE_AGENT_STORE: str(assignment.uses_agent_store),
        "TORCHELASTIC_ERROR_FILE": error_file,
    }
    if options.virtual_local_rank:
        variables["LOCAL_RANK"] = "0"
        variables["CUDA_VISIBLE_DEVICES"] = _visible_gpus(local_rank + 1)[local_rank]
    return variables


def _rank_variables(rank: int, world_size: int, local_rank: int) -> dict[str, str]:
    return {"RANK": str(rank), "WORLD_SIZE": str(world_size), "LOCAL_RANK": str(local_rank)}


def _group_variables(assignment: NodeAssignment, local_rank: int) -> dict[str, str]:
    return {
        "GROUP_RANK": str(assignment.group_rank),
        "GROUP_WORLD_SIZE": str(assignment.group_world_size),
        "ROLE_RANK": str(assignment.first_role_rank + local_rank),
        "ROLE_WORLD_SIZE": str(assignment.role_world_size),
        "MASTER_ADDR": assignment.master_address,
        "MASTER_PORT": str(assignment.master_port),
    }


def _restart_variables(restart_count: int, max_restarts: int) -> dict[str, str]:
    return {
        "TORCHELASTIC_RESTART_COUNT": str(restart_count),
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
    }


def _visible_gpus(default_count: int) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(default_count))))
    return [gpu.strip() for gpu in listed.split(",")]
