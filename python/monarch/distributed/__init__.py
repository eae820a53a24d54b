"""Importing this adds the backend "monarch" to `torch.distributed`."""

import torch.distributed

from monarch.distributed import _gpu
from monarch.distributed._group import ProcessGroupMonarch

__all__ = ["ProcessGroupMonarch"]

torch.distributed.Backend.register_backend("monarch", ProcessGroupMonarch, devices=["cpu", "cuda"])
_gpu.notice_batches()
