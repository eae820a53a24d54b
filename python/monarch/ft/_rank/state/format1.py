"""This module reads a run's checkpoint of format 1.

Its skeleton is rank 0's trees alone. It has no rank-local state and no layouts of DTensors, and of
the modules' plain attributes it has only `training`.
"""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from monarch._training.checkpoint.reader import CheckpointReader
from monarch._training.tensor_tree import loads_stored
from monarch.ft._rank.state.replicated import UNCHECKED, ReplicatedState
from monarch.ft._rank.state.sharded import TensorLoader


def read_trees(
    reader: CheckpointReader, state: ReplicatedState, mesh: DeviceMesh
) -> dict[str, Any]:
    """Returns the trees in their present form. It is collective."""
    tensors = TensorLoader(state, mesh).load(reader)
    trees: dict[str, Any] = loads_stored(reader.skeleton(), tensors.__getitem__)
    modes = trees[UNCHECKED].pop("training")
    trees[UNCHECKED]["attributes"] = {name: {"training": mode} for name, mode in modes.items()}
    trees[UNCHECKED]["tensors"] = {}
    return trees
