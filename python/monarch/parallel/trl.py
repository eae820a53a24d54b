"""This module has TRL's `SFTTrainer` and `DPOTrainer`, with their models on a mesh.

TRL's constructor prepares the model and the data as it always does. Our `Trainer` then takes the
model over, and the ranks run TRL's own `compute_loss`.
"""

import collections
import functools
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from trl.trainer import dpo_trainer, sft_trainer

from monarch._base.errors import UsageError
from monarch.actor import HostMesh, ProcMesh
from monarch.parallel._controller.trainer import StrategyLike
from monarch.parallel._transformers.versions import require_supported
from monarch.parallel.transformers import Trainer

require_supported("trl")

__all__ = ["DPOTrainer", "SFTTrainer"]

_IGNORED = -100
#: These losses of DPO compare the pairs of a batch, or are a mean over its tokens.
_WHOLE_BATCH_LOSSES = {"aot", "aot_unpaired", "sft"}


class _BelowTRL(Trainer):
    """This is the `Trainer` whose constructor TRL's calls, with a model that has its weights."""

    _takes_model = True
    _on_mesh: dict[str, Any]

    def __init__(self, **stock: Any) -> None:
        if any(stock.get("optimizers") or ()):
            raise UsageError("the procs make the optimizers: give optimizer_cls_and_kwargs")
        for name in ("activation_offloading", "sync_ref_model"):
            if getattr(stock["args"], name, False):
                raise UsageError(f"{name} cannot be used: it would not reach the procs")
        super().__init__(**vars(self).pop("_on_mesh"), **stock)


class _AboveTRL:
    """This mixin comes before TRL's trainer, whose metrics it brings back from the ranks."""

    _stock: Any

    def __init__(
        self: Any,
        *args: Any,
        procs: ProcMesh | HostMesh,
        strategy: StrategyLike = "auto",
        options: Mapping[str, Any] | None = None,
        **stock: Any,
    ) -> None:
        self._on_mesh = {"procs": procs, "strategy": strategy, "options": options}
        module: Any = sys.modules[self._stock.__module__]
        on_cpu = functools.partial(module.create_model_from_path, device_map=None)
        with mock.patch.object(module, "create_model_from_path", on_cpu):
            super().__init__(*args, **stock)
        if getattr(self, "ref_model", None) is not None:
            self.ref_model = self.accelerator.unwrap_model(self.ref_model, keep_fp32_wrapper=False)
        self._take_over_model()

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if prediction_loss_only and self._attributes:
            return self._evaluate_on_procs(self._prepare_inputs(inputs), None), None, None
        return self._stock.prediction_step(self, model, inputs, prediction_loss_only, ignore_keys)

    def _has_stock_loss(self: Any) -> bool:
        """Tells whether the loss is TRL's own, without a router's, which spans the batch."""
        names = {"compute_loss", "_compute_loss"} & vars(self._stock).keys()
        is_own = all(getattr(self, n).__func__ is getattr(self._stock, n) for n in names)
        has_others = self.compute_loss_func or self.label_smoother or self.aux_loss_enabled
        return is_own and not (has_others or self._is_vision_dataset)

    def _with_metrics(
        self: Any, model: nn.Module, inputs: Any, count: Any, weights: Mapping[str, Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        """Calls TRL's loss on a rank. A metric has the weight of its name, or else that of ""."""
        noted: dict[str, list[float]] = collections.defaultdict(list)
        self._metrics, self._total_train_tokens = {"train": noted, "eval": noted}, 0
        loss = self.compute_loss(model, inputs, num_items_in_batch=count)
        del self._metrics, self._total_train_tokens
        tokens = noted.pop("num_tokens", [0])[0]
        metrics = {"num_tokens": (tokens, weights[""])}  # the shares add up to 1
        for name, values in noted.items():
            weight = weights.get(name, weights[""])
            metrics[name] = sum(values) / len(values) * weight, weight
        return loss, metrics

    def _take_metrics(self: Any, metrics: dict[str, float], mode: str) -> None:
        self._total_train_tokens += round(metrics.pop("num_tokens", 0))
        for name, value in metrics.items():
            self._metrics[mode][name].append(value)
        self._metrics[mode]["num_tokens"] = [self._total_train_tokens]


class SFTTrainer(_AboveTRL, sft_trainer.SFTTrainer, _BelowTRL):  # type: ignore[misc]
    """This is TRL's `SFTTrainer`, which also takes `procs`, `strategy` and `options`."""

    _stock = sft_trainer.SFTTrainer

    def _rows_of(self, inputs: Mapping[str, Any]) -> tuple[Mapping[str, Any], Tensor] | None:
        if not self._has_stock_loss() or "shift_labels" in inputs:
            return None
        tokens = (inputs["labels"][:, 1:] != _IGNORED).sum(1)
        return (inputs, tokens / tokens.sum()) if tokens.any() else None

    def _loss_on_rank(self, model: nn.Module, inputs: Any, count: Any, share: Tensor) -> Any:
        loss, metrics = self._with_metrics(model, inputs, count, {"": share})
        return loss * share if count is None else loss, metrics


class DPOTrainer(_AboveTRL, dpo_trainer.DPOTrainer, _BelowTRL):  # type: ignore[misc]
    """This is TRL's `DPOTrainer`, which also takes `procs`, `strategy` and `options`."""

    _stock = dpo_trainer.DPOTrainer

    def _rows_of(self, inputs: Mapping[str, Any]) -> tuple[Mapping[str, Any], Tensor] | None:
        """TRL's batch has the chosen texts and then the rejected ones. A row here has a pair."""
        if not self._has_stock_loss() or _WHOLE_BATCH_LOSSES.intersection(self.loss_types):
            return None
        pairs = len(inputs["input_ids"]) // 2
        paired = {
            key: torch.stack(each.chunk(2), 1) if each.dim() == 2 else each
            for key, each in inputs.items()
        }
        return paired, torch.full([pairs], 1 / pairs)

    def _loss_on_rank(self, model: nn.Module, inputs: Any, count: Any, share: Tensor) -> Any:
        if inputs["input_ids"].dim() == 3:
            inputs = {k: torch.cat(v.unbind(1)) if v.dim() == 3 else v for k, v in inputs.items()}
        chosen, rejected = (each.sum() for each in inputs["completion_mask"][:, 1:].chunk(2))
        weights = {
            "": share,
            "entropy": chosen + rejected,
            "logits/chosen": chosen,
            "logits/rejected": rejected,
            "mean_token_accuracy": chosen,
        }
        loss, metrics = self._with_metrics(model, inputs, count, weights)
        return loss * share, metrics
