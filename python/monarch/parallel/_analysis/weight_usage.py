"""This module finds, in a trace, which blocks use or change each weight and buffer."""

import collections
import math
from typing import Any

import torch
from torch import nn

from monarch._base.errors import UsageError
from monarch._torch.modules import BUFFERS, PARAMETERS, has_forward_hooks
from monarch._torch.operators import TO_COPY
from monarch._torch.tensors import gradient_hook_dicts
from monarch.parallel._analysis.profile import LOOKUPS, aten
from monarch.parallel._analysis.results import ModelAnalysis, Storage, Weight
from monarch.parallel._analysis.trace import Trace, Tracer
from monarch.parallel._deferred_init.recorder import notes_of
from monarch.parallel._deferred_init.replay import RecordedStorage
from monarch.parallel._model.blocks import registrations_of

#: A router for hundreds of experts is no larger.
_SMALL_ELEMENTS_MAX = 1 << 22


def has_hooks(parameter: Any) -> bool:
    return any(gradient_hook_dicts(parameter))


def assign_storage(
    analysis: ModelAnalysis,
    tracer: Tracer,
    trace: Trace,
    names: dict[RecordedStorage, str],
    rows: int,
) -> set[str]:
    """Fills in the blocks of each weight and buffer, and the storage of each weight.

    Returns the weights that tensor parallelism may split: those that are used only inside the
    blocks that they belong to.
    """
    users: dict[str, set[int]] = collections.defaultdict(set)
    used_between_blocks = set()
    not_just_looked_up = set()
    for operation in trace.forward():
        for name in (names[view.storage] for view in operation.inputs if view.storage in names):
            users[name].add(operation.location.block)
            if not operation.location.is_inside:
                used_between_blocks.add(name)
            if operation.function.overloadpacket in LOOKUPS and name in analysis.weights:
                weight = analysis.weights[name]
                row_bytes = weight.shape[-1] * weight.dtype.itemsize
                lookups = torch.Size(operation.inputs[1].shape).numel()
                weight.lookup_bytes += row_bytes * lookups / rows
            elif operation.reads:
                not_just_looked_up.add(name)

    analysis.has_other_paths = not analysis.weights.keys() <= users.keys()
    model = tracer.model
    everywhere = list(range(len(analysis.blocks)))
    blocks = [model.get_submodule(name) for name in analysis.blocks]
    enclosing_blocks: dict[nn.Module, set[int]] = collections.defaultdict(set)
    for index, block in enumerate(blocks):
        for module in block.modules():
            enclosing_blocks[module].add(index)

    splittable = set()
    registrations = registrations_of(model, PARAMETERS) | registrations_of(model, BUFFERS)
    for name in (*analysis.weights, *analysis.buffers):
        owners = {index for module, _ in registrations[name] for index in enclosing_blocks[module]}
        is_enclosed = name not in used_between_blocks and users[name] <= owners and bool(owners)
        if name in analysis.buffers:
            analysis.buffers[name] = sorted(owners) if is_enclosed else everywhere
            continue
        weight = analysis.weights[name]
        weight.blocks = sorted(owners if is_enclosed else users[name]) or everywhere
        # A hook would see the DTensors of `split`.
        is_hooked = analysis.request.is_in_place and any(
            has_forward_hooks(blocks[i]) for i in owners
        )
        if weight.is_table:
            if name in not_just_looked_up:
                reason = f"{name} has sparse gradients, and is used for more than looking up rows"
                analysis.unsupported_dimensions.setdefault("shard", reason)
            continue
        weight.has_hooks = has_hooks(getattr(*registrations[name][0]))
        if weight.has_hooks:
            continue  # which need the full gradient
        if is_enclosed and not is_hooked:
            splittable.add(name)
        # FSDP takes no scalars, and needs one type for all weights that it trains together.
        if weight.shape and all(weight.shape) and weight.dtype == _sharded_type(analysis, weight):
            is_private = len(owners) == 1 and all(
                enclosing_blocks[module] for module, _ in registrations[name]
            )
            # The loss uses the head's weights after their block has returned.
            is_private &= not (analysis.head and everywhere[-1] in owners)
            weight.storage = Storage.BLOCK if is_enclosed and is_private else Storage.STAGE
    return splittable


def find_narrow_weights(
    analysis: ModelAnalysis, model: nn.Module, trace: Trace, names: dict[RecordedStorage, str]
) -> None:
    """Notes the weights that autocast only ever uses in bfloat16, or that are only looked up.

    A small weight that is used otherwise, as a norm's is, keeps its precision by not being sharded.
    """
    used, used_wide = set(), set()
    registrations = registrations_of(model, PARAMETERS)
    for operation in trace.forward():
        packet = operation.function.overloadpacket
        is_cast = packet is TO_COPY and operation.outputs[0].dtype is torch.bfloat16
        for name in (names[view.storage] for view in operation.reads if view.storage in names):
            used.add(name)
            modules = (module for module, _ in registrations[name])
            is_lookup = packet is aten.embedding and any(
                isinstance(m, nn.Embedding) for m in modules
            )
            if not (is_cast or is_lookup):
                used_wide.add(name)
    for name, weight in analysis.weights.items():
        is_known = name in used or isinstance(registrations[name][0][0], nn.Linear)
        is_wide = weight.dtype is torch.float32
        weight.is_narrow = weight.dtype is torch.bfloat16 or (
            is_wide and is_known and name not in used_wide
        )
        is_small = math.prod(weight.shape) <= _SMALL_ELEMENTS_MAX
        if (
            is_wide
            and is_small
            and not (weight.is_narrow or weight.is_table or weight.expert_layer)
        ):
            weight.storage = Storage.REPLICATED


def _sharded_type(analysis: ModelAnalysis, weight: Weight) -> torch.dtype:
    return analysis.dtype if weight.is_trained else weight.dtype


def find_changed_tensors(
    analysis: ModelAnalysis, tracer: Tracer, trace: Trace, names: dict[RecordedStorage, str]
) -> set[int]:
    """Notes the buffers that `forward` changes, and returns the blocks that change any.

    It refuses a model whose `forward` changes a weight.
    """
    now = dict(tracer.model.named_parameters()) | dict(tracer.model.named_buffers())
    changes = {
        (names[view.storage], operation.location.block)
        for operation in trace.forward()
        for view in operation.changes
        if view.storage in names
    }
    for storage, name in names.items():
        was_replaced = name in now and tracer.recorder.view(now[name]).storage is not storage
        if not was_replaced:
            continue
        created_at = notes_of(now[name]).get("created_at")
        if created_at and not created_at.is_inside:
            changes.add((name, created_at.block))
        else:
            changes |= {(name, block) for block in analysis.buffers.get(name, [0])}
    analysis.changing_buffers = {name for name, _ in changes}
    if weights := analysis.changing_buffers & analysis.weights.keys():
        raise UsageError(
            f"the model's forward changes {min(weights)}, so its copies would drift apart. Do that "
            "in the optimizer's step, or make it a buffer"
        )
    if not changes:
        return set()
    for operation in trace.forward():
        for name in (names[view.storage] for view in operation.inputs if view.storage in names):
            last = max((block for each, block in changes if each == name), default=0)
            reason = f"{name} is used before that, and changed after"
            for cut in range(operation.location.block + 1, last + 1):
                analysis.forbidden_cuts.setdefault(cut, reason)
    return {block for _, block in changes}
