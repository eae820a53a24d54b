"""This module inspects a model and its optimizer without calling the model.

What it finds is enough for data parallelism, even if the model cannot be traced.
"""

import collections
import itertools
from typing import Any

import torch

from monarch._base.errors import UsageError
from monarch._torch.modules import BUFFERS, PARAMETERS
from monarch._torch.tensors import PARAMETER_FLAG
from monarch.parallel._analysis.results import ModelAnalysis, Request, Storage, Weight
from monarch.parallel._batch.loss import LossAdapter
from monarch.parallel._batch.statistics import (
    Statistic,
    batch_norms_of,
    files_with_router_loss,
)
from monarch.parallel._config import TrainerConfig
from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._model.blocks import registrations_of
from monarch.parallel._optimizers.traits import probe_optimizer

#: This package sets these attributes on tensors, so they are not the user's.
_OUR_MARKS = "_notes", PARAMETER_FLAG


def outline_model(
    config: TrainerConfig, model: Any, device: torch.device, request: Request
) -> ModelAnalysis:
    """Returns an analysis in which the model is a single block, and no weight is sharded."""
    weights = {
        name: Weight(tuple(each.shape), each.dtype, each.requires_grad)
        for name, each in model.named_parameters()
    }
    for name, each in model.named_parameters():
        weights[name].attributes = {k: v for k, v in vars(each).items() if k not in _OUR_MARKS}
    if not weights:
        raise UsageError("the model has no parameters")
    for name, registrations in registrations_of(model, PARAMETERS).items():
        if all(getattr(module, "sparse", False) is True for module, _ in registrations):
            weights[name].storage = Storage.TABLE
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for weight in weights.values():
        elements = torch.Size(weight.shape).numel()
        sizes[weight.dtype] += elements if weight.dtype.is_floating_point else 0
    buffers = {name: [0] for name in registrations_of(model, BUFFERS)}
    analysis = ModelAnalysis(weights, buffers, request, sizes.most_common(1)[0][0])
    analysis.sample_rows = config.sample.rows
    _expect_statistics(analysis, model, config.optimizer is not None)
    if config.optimizer is None:
        return analysis
    if not LossAdapter(model, config.loss).has_loss(*config.sample.tree.open()):
        raise UsageError("training needs a loss, or a Hugging Face model and a sample with labels")
    tables = [name for name, each in weights.items() if each.is_table]
    traits = probe_optimizer(config.optimizer, weights, tables, device)
    for name, ratio in traits.state_ratios.items():
        weights[name].is_trained = True
        weights[name].state_ratio = ratio
    for name in traits.coupled_within:
        weights[name].is_updated_whole = True
    if name := traits.coupled_to_others or min(traits.coupled_within & {*tables}, default=""):
        reason = f"the optimizer's update of {name} needs more than each element's own history"
        analysis.unsupported_dimensions |= {"shard": reason, "tensor": reason}
    if traits.coupled_to_others:
        reason = f"the optimizer's update of {traits.coupled_to_others} depends on other parameters"
        analysis.unsupported_dimensions["pipeline"] = reason
    return analysis


def _expect_statistics(analysis: ModelAnalysis, model: Any, trains: bool) -> None:
    """Notes the statistics that the model's layers imply. A trace may add others."""
    norms = batch_norms_of(model)
    if any(each.running_mean is None for each in norms):
        analysis.statistics[Statistic.BATCH_NORM] = True
    elif trains and any(each.training for each in norms):
        analysis.statistics[Statistic.BATCH_NORM] = False
    has_routers = bool(files_with_router_loss(model))
    if has_routers and getattr(getattr(model, "config", None), "output_router_logits", False):
        analysis.statistics[Statistic.ROUTER_LOSS] = True
    analysis.has_batch_norm = bool(norms)
    analysis.may_take_statistics = bool(norms) or has_routers


def find_shared_memory(deferred_model: DeferredModel) -> str:
    """Returns a message about two parameters whose memory overlaps, or "" if none does."""
    spans: dict[Any, list[tuple[int, int, str]]] = collections.defaultdict(list)
    for name, parameter in deferred_model.model.named_parameters():
        view = deferred_model.recorder.view(parameter)
        extent = sum((n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True))
        spans[view.storage].append((view.offset, view.offset + extent, name))
    for in_one_storage in spans.values():
        for (_, last, one), (first, _, other) in itertools.pairwise(sorted(in_one_storage)):
            if first <= last:
                return f"{one} and {other} share memory. To tie them, make them one Parameter"
    return ""
