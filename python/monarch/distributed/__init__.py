"""Importing this package adds the backend "monarch" to `torch.distributed`."""

from typing import Any

import torch.distributed

from monarch._base.on_import import when_imported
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
_gpu.patch_batch_isend_irecv()
# `torch.compile` must call a group, as it does one in C++, and not trace it.
when_imported("torch._dynamo", lambda dynamo: dynamo.trace_rules.add(__name__))
