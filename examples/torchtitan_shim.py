"""What TorchTitan 0.3 needs to train on the CPU, with our process group. Import it first."""

import os
from types import SimpleNamespace
from unittest import mock

import torch
import torchft

from monarch.distributed.torchft import ProcessGroupTorchFT

os.environ["HF_HUB_OFFLINE"] = "1"

# Without an accelerator it would assume CUDA, once, on import.
with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
    import torchtitan.tools.utils  # noqa: F401

# Its memory monitor asks the device for these.
vars(torch.cpu).update(
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)

from torchtitan.components.optimizer import OptimizersContainer  # noqa: E402
from torchtitan.distributed import utils  # noqa: E402
from torchtitan.experiments.torchft.optimizer import TorchFTOptimizersContainer  # noqa: E402
from torchtitan.models.common.attention import FusedQKVLinear  # noqa: E402

# This one needs a device index, and a function that torch 2.13 lacks.
utils.set_pg_timeouts = lambda timeout, parallel_dims: None

# It takes the group between replicas from a closed list of names, so ours stands in for "gloo".
torchft.ProcessGroupGloo = ProcessGroupTorchFT

# A rank that heals another takes the model's state alone. This hook would make that a collective.
FusedQKVLinear._split_qkv_on_save = staticmethod(lambda *arguments: None)


class OptimizerThatAwaitsTheQuorum(torchft.Optimizer):
    """The quorum's thread takes the model's state, which reshards it. No forward pass may run."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.manager.wait_quorum()


torchft.Optimizer = OptimizerThatAwaitsTheQuorum


def heal_with_the_current_learning_rate() -> None:
    """TorchTitan sends a cached optimizer state, whose tensors are live but whose rate is old."""
    TorchFTOptimizersContainer.state_dict = OptimizersContainer.state_dict
