"""This module reads a trainer's checkpoint of format 1.

Its skeleton has no seed and no sampling. Its optimizer state was taken from the optimizers' `state`
attribute, not from their `state_dict`, so that is where it goes back.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from monarch.parallel._optimizers.optimizers import Optimizers

#: By parameter and key: the state that is not shaped like the parameter, and if it was on a GPU.
OptimizerValues = dict[str, dict[str, tuple[Any, bool]]]


def upgrade_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the skeleton's fields into those of a `StateMetadata`."""
    upgraded = {**fields, "has_first_order": True}
    upgraded["format_1_values"] = upgraded.pop("values")
    return upgraded


def load_optimizers(
    optimizers: Optimizers,
    values: OptimizerValues,
    tensors: Mapping[str, Mapping[str, Tensor]],
    device: torch.device,
) -> None:
    for name in optimizers.parameters:
        state = optimizers.live_state_of(name)
        state.update(tensors.get(name, {}))
        for key, (value, was_on_gpu) in values.get(name, {}).items():
            state[key] = value.to(device) if was_on_gpu else value
