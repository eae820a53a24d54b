"""This module notes in an analysis which layers of experts the ranks can spread."""

from collections.abc import Collection, Mapping

import torch

from monarch.parallel._analysis.results import ModelAnalysis, Storage
from monarch.parallel._analysis.trace import Trace, Tracer
from monarch.parallel._deferred_init.replay import RecordedStorage
from monarch.parallel._experts.layers import ExpertLayer, Kind, examine, parent_name


def add_experts(
    analysis: ModelAnalysis,
    tracer: Tracer,
    trace: Trace,
    names: Mapping[RecordedStorage, str],
    rows: int,
    stateful: Collection[int],
    optional: Collection[torch.nn.Module],
) -> None:
    """`optional` has the modules that only some batches call."""
    analysis.expert_layers = tracer.expert_layers
    narrow_type = torch.bfloat16 if analysis.precision else None
    used_outside = _used_outside(tracer.expert_layers, trace, names)
    for name, layer in tracer.expert_layers.items():
        calls = trace.expert_calls.of_experts[name], trace.expert_calls.of_parents[name]
        examine(layer, *calls, tracer.recorder.operations, names, rows, narrow_type)
        layer.is_stateful = layer.block in stateful
        if name in used_outside:
            layer.obstacle = "its weights are used outside of its own calls"
        if not layer.obstacle:
            is_optional = tracer.model.get_submodule(name) in optional
            layer.obstacle = _obstacle(analysis, name, layer, is_optional)
        if not layer.obstacle:
            for weight in layer.weights:
                analysis.weights[weight].expert_layer = name
    if not analysis.spread_layers():
        reasons = (f"{name}: {each.obstacle}" for name, each in analysis.expert_layers.items())
        none = "the model has no Transformers experts, and no ModuleList that is named for experts"
        analysis.unsupported_dimensions.setdefault("expert", next(reasons, none))


def _used_outside(
    layers: Mapping[str, ExpertLayer], trace: Trace, names: Mapping[RecordedStorage, str]
) -> set[str]:
    """Returns the layers whose weights other code reads, which would see only some experts."""
    layer_of = {weight: name for name, layer in layers.items() for weight in layer.weights}
    inside = {
        name: {number for call in calls for number in call.operations}
        for name, calls in trace.expert_calls.of_experts.items()
    }
    return {
        name
        for operation in trace.forward()
        for view in operation.inputs
        if (name := layer_of.get(names.get(view.storage, "")))
        and operation.number not in inside[name]
    }


def _obstacle(analysis: ModelAnalysis, name: str, layer: ExpertLayer, is_optional: bool) -> str:
    block = analysis.blocks[layer.block]
    caller = parent_name(name) if layer.kind is Kind.LISTED else name
    if is_optional or not (block == "" or f"{caller}.".startswith(f"{block}.")):
        return "it is not inside a layer that every batch goes through"
    weights = (analysis.weights.get(each) for each in layer.weights)
    if not all(each and each.storage is Storage.BLOCK for each in weights):
        return "its weights are tied, have hooks or are of several types"
    if any(each.startswith(f"{name}.") for each in analysis.buffers):
        return "its experts have buffers"
    return ""
