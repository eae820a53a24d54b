"""Importing this package adds the backend "monarch" to `torch.distributed`."""

from typing import Any

import torch.distributed

from monarch._torch import patches
from monarch._torch.dynamo import never_trace
from monarch.distributed import _gpu
from monarch.distributed._group import ProcessGroupMonarch

__all__ = ["ProcessGroupMonarch"]


def _create(arguments: Any, pg_options: Any) -> ProcessGroupMonarch:
    return ProcessGroupMonarch(
        arguments.store,
        arguments.group_rank,
        arguments.group_size,
        arguments.timeout,
        nccl_options=pg_options,
    )


torch.distributed.Backend.register_backend(
    "monarch", _create, extended_api=True, devices=["cpu", "cuda"]
)
patches.observe_p2p_batches(_gpu.announce_batch)
# `torch.compile` must call a group, as it does one in C++, and not trace it.
never_trace(__name__)
