"""This module reads how far torch's own process groups have come, for the inspection of a job.

It does not import torch, which the inspected process may never have loaded.
"""

import json
import sys
from typing import Any, NamedTuple


class RegisteredGroup(NamedTuple):
    """This is what torch's record has about one process group."""

    group: Any
    name: str
    backend: str
    lowest_global_rank: int


def registered_groups() -> list[RegisteredGroup]:
    world: Any = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    if not world:
        return []
    return [
        RegisteredGroup(group, name, world.pg_map[group][0], min(world.pg_group_ranks[group]))
        for group, name in list(world.pg_names.items())
    ]


def operation_count(group: Any) -> int | None:
    """Returns how many operations the group has begun, or None if its backend does not count."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def is_gloo(group: Any) -> bool:
    return "gloo" in group._get_backend_name()


def recorded_collective_count(group_name: str) -> int | None:
    """Asks torch's flight recorder how many collectives a gloo group has begun."""
    dump = json.loads(sys.modules["torch"]._C._distributed_c10d._dump_fr_trace_json(True, False))
    entries = (each for each in dump.get("entries", ()) if each["process_group"][0] == group_name)
    return max((int(each["collective_seq_id"]) for each in entries), default=None)
