"""This module merges PEFT's LoRA adapters into the shards of the weights that they adapt."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._native import Piece
from monarch._training.resharding import piece_view


@dataclass
class Adapter:
    """An `Adapter` adds `scaling * B @ A` to a weight, or the transpose of that."""

    key_of_a: str
    key_of_b: str
    scaling: float
    is_transposed: bool


@dataclass
class LoraMerge:
    """A `LoraMerge` says how the keys and weights of a PEFT model become those of its base."""

    #: The base model's key for each key that stays.
    keys: dict[str, str]
    #: The active adapters, by the key of their weight.
    adapters: dict[str, list[Adapter]]
    #: The name of the base model, with a dot, unless it is the model itself.
    prefix: str

    def merged(
        self, key: str, shard: Tensor, pieces: Sequence[Piece], factors: Mapping[str, Tensor]
    ) -> Tensor:
        """Returns a shard with its adapters, as a copy on the CPU. `factors` are whole."""
        if not self.adapters.get(key):
            return shard
        merged = shard.to(torch.promote_types(shard.dtype, torch.float32), copy=True)
        for adapter in self.adapters[key]:
            left, right = factors[adapter.key_of_b].to(merged), factors[adapter.key_of_a].to(merged)
            if adapter.is_transposed:
                left, right = right.T, left.T
            for piece in pieces:
                (row, column), (rows, columns) = piece.offset, piece.size
                piece_view(merged, piece.local_offset, piece.size).addmm_(
                    left[row : row + rows],
                    right[:, column : column + columns],
                    alpha=adapter.scaling,
                )
        return merged.to("cpu", shard.dtype)


def plan_merge(model: nn.Module, keys: Sequence[str]) -> LoraMerge | None:
    """Returns None unless all adapters are plain LoRA on linear layers, which merge by pieces."""
    peft: Any = sys.modules.get("peft")
    modules: dict[str, Any] = dict(model.named_modules())
    if not (peft and any(isinstance(m, peft.tuners.lora.LoraLayer) for m in modules.values())):
        raise UsageError("merge_lora needs a model with LoRA adapters from PEFT")
    base = modules[""].get_base_model() if isinstance(model, peft.PeftModel) else model
    prefix = next(f"{name}.".lstrip(".") for name, module in modules.items() if module is base)
    wrappers = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.other.AuxiliaryTrainingWrapper
    merge = LoraMerge({}, {}, prefix)
    #: For each wrapper, the name of the module inside it that takes its place.
    kept: dict[str, str] = {}
    for name, module in modules.items():
        if type(module) is peft.tuners.lora.Linear and _is_plain(module):
            kept[name] = "base_layer"
            merge.adapters[f"{name}.base_layer.weight"] = [
                Adapter(
                    f"{name}.lora_A.{each}.weight",
                    f"{name}.lora_B.{each}.weight",
                    float(module.scaling[each]),
                    module.fan_in_fan_out,
                )
                for each in module.active_adapters
                if each in module.lora_A
            ]
        elif type(module) is peft.utils.ModulesToSaveWrapper and len(module.active_adapters) == 1:
            kept[name] = f"modules_to_save.{module.active_adapters[0]}"
        elif isinstance(module, wrappers):
            return None
    for key in keys:
        parts = key.split(".")
        owners = (".".join(parts[:count]) for count in range(1, len(parts)))
        wrapper = next((each for each in owners if each in kept), None)
        if wrapper is None:
            merge.keys[key] = key.removeprefix(prefix)
        elif key.startswith(inner := f"{wrapper}.{kept[wrapper]}."):
            merge.keys[key] = f"{wrapper}.{key.removeprefix(inner)}".removeprefix(prefix)
    return merge


def _is_plain(layer: Any) -> bool:
    has_extras = layer.lora_variant or any(layer.lora_bias.values())
    return not (has_extras or layer.merged or layer.disable_adapters)
