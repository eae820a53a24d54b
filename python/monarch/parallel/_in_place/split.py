"""This module splits a model that every rank has already, for a loop that runs on all of them."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from monarch._base.errors import UsageError
from monarch._torch.fsdp import set_fsdp_root
from monarch._torch.modules import BUFFERS, PARAMETERS, has_forward_hooks, parameter_dict
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._activation_checkpoint import (
    apply_recompute,
    disable_own_checkpointing,
    is_recomputing,
)
from monarch.parallel._analysis.model_analysis import analyze_model
from monarch.parallel._analysis.results import ModelAnalysis, Request, Storage
from monarch.parallel._analysis.weight_usage import has_hooks
from monarch.parallel._config import TrainerConfig
from monarch.parallel._deferred_init.deferred_model import preserving_rng_state
from monarch.parallel._fsdp import apply_fsdp, unaliased
from monarch.parallel._in_place.forward_hooks import ForwardHooks
from monarch.parallel._model.blocks import (
    Registration,
    register,
    registrations_of,
    replacing_tensors,
)
from monarch.parallel._model.busy_timer import BusyTimer
from monarch.parallel._tensor_parallel.apply import apply_tensor_parallel
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup

_Model = TypeVar("_Model", bound=nn.Module)
#: For each model that has been split, the ranks whose gradients are averaged.
_shard_groups: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def split(model: _Model, device_mesh: DeviceMesh, *, sample: Any) -> _Model:
    """Shards `model` over the mesh's first dimension, and splits its layers over the second.

    All ranks call it, before they make an optimizer. Each parameter becomes a DTensor on that mesh,
    with the first rank's values. `sample` is an input. A second call changes nothing.
    """
    if not isinstance(device_mesh, DeviceMesh) or len(device_mesh.mesh_dim_names or ()) != 2:
        raise UsageError(
            "device_mesh must have two named dimensions, for shards and for tensor parallelism, of "
            f"which either may be 1, not {device_mesh!r}"
        )
    if getattr(model, "_split_over", None) == device_mesh.mesh.tolist():
        return model
    shard_mesh, tensor_mesh = (device_mesh[name] for name in device_mesh.mesh_dim_names or ())
    device = torch.empty(0, device=device_mesh.device_type).device
    analysis = _analyze(model, sample, device, tensor_mesh.size())
    # A checkpoint takes a DTensor's shard for one contiguous range, so a fused matrix cannot be
    # split by heads. It is split as one matrix, and its product is gathered.
    shard_specs = {
        name: dataclasses.replace(each, repeats=1, gathers=True) if each.repeats > 1 else each
        for name, each in analysis.shard_specs[tensor_mesh.size()].items()
    }
    tp_group = TPGroup(
        tensor_mesh.get_group(), tensor_mesh.get_local_rank(), tensor_mesh.size(), BusyTimer(device)
    )
    registrations = registrations_of(model, PARAMETERS)
    for name, own_registrations in registrations.items():
        original = getattr(*own_registrations[0])
        local = _from_first(original, device, shard_mesh, tensor_mesh)
        placement: Placement = Replicate()
        if shard_spec := shard_specs.get(name):
            local = tp_group.shard_of(local, shard_spec.axis, 1).clone()
            placement = Shard(shard_spec.axis)
        if analysis.weights[name].storage is Storage.REPLICATED:  # FSDP will not take it
            dtensor = DTensor.from_local(local, device_mesh, [Replicate(), placement])
        else:
            dtensor = DTensor.from_local(local, tensor_mesh, [placement])
        parameter = nn.Parameter(dtensor, original.requires_grad)
        vars(parameter).update(vars(original))
        register(own_registrations, PARAMETERS, parameter)
        original.__class__ = _outdated(original.__class__)
    for own_registrations in registrations_of(model, BUFFERS).values():
        buffer = _from_first(getattr(*own_registrations[0]), device, shard_mesh, tensor_mesh)
        register(own_registrations, BUFFERS, buffer)
    # Dropout must drop the same elements of a tensor that all tensor ranks compute.
    generators: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    generators.set_rng_state(_from_first(generators.get_rng_state(), device, tensor_mesh).cpu())
    _wrap_blocks(model, analysis, registrations, shard_specs, tp_group, shard_mesh)
    ForwardHooks(model, analysis, shard_mesh, tensor_mesh, device).register()
    _shard_groups[model] = shard_mesh.get_group()
    _watch_optimizers()
    vars(model)["_split_over"] = device_mesh.mesh.tolist()
    return model


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_require_averaged_gradients)


def _require_averaged_gradients(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Refuses a step if a weight outside the split module has different gradients on the ranks.

    Nothing of ours averages those, so the weight's copies would drift apart unless the loop does.
    """
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    outside = [each for each in parameters if each.requires_grad and not isinstance(each, DTensor)]
    if not outside:
        return
    held = {*parameters}
    model = next((each for each in _shard_groups if held.intersection(each.parameters())), None)
    if model is None:
        return
    gradients = (each.grad for each in outside if each.grad is not None)
    norms = (float(each.norm().nan_to_num(0, 0, 0)) for each in gradients)
    # The group may be for GPUs only, so the numbers are compared on the weights' device.
    bounds = outside[0].new_tensor([1, -1], dtype=torch.float64) * sum(norms)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, _shard_groups[model])
    highest_minus_lowest = float(bounds.sum())
    if highest_minus_lowest:
        raise UsageError(
            "the optimizer has weights outside the split module, whose gradients differ from rank "
            "to rank. Split one module that has all trained weights"
        )


@functools.cache
def _outdated(kind: type) -> Any:
    """Returns the class for a parameter that `split` has replaced, which raises if trained."""

    def refuse(*arguments: Any) -> None:
        raise UsageError(
            "this parameter is from before split, which has replaced it. Make the optimizer "
            "afterwards, and split one module that has all users of a tied weight"
        )

    def reduce_as_parameter(parameter: Any, protocol: Any) -> Any:
        return nn.Parameter, (parameter.data, parameter.requires_grad)

    members = {"grad": property(refuse, refuse), "__reduce_ex__": reduce_as_parameter}
    return type(kind.__name__, (kind,), members)


def _analyze(
    model: nn.Module, sample: Any, device: torch.device, tensor_size: int
) -> ModelAnalysis:
    if isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "dynamo_ctx"):
        raise UsageError(f"split needs the model itself, not a {type(model).__name__} around it")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise UsageError(f"{name} is a DTensor already, and not from a split over this mesh")
        if has_hooks(parameter):
            raise UsageError(
                f"{name} has a hook, and split replaces it: register the hook afterwards"
            )
        if parameter.is_meta:
            raise UsageError(f"{name} is on the meta device, but split needs its values")

    def sum_of_outputs(output: Any, _: None) -> tuple[Tensor, int]:
        sums = (each.sum() for each in TensorTree.of(output).leaves if each.is_floating_point())
        return sum(sums, torch.zeros((), device=device)), 1

    request = Request(tensor_sizes=frozenset({tensor_size}), sequence=False, is_in_place=True)
    # Some splits are unsafe only for gradients, and what is frozen now may be trained later.
    for trains_all in (True, False):
        trains = trains_all or any(each.requires_grad for each in model.parameters())
        config = dataclasses.replace(
            TrainerConfig.of(
                nn.Module, (sample, None), torch.optim.SGD if trains else None, loss=sum_of_outputs
            ),
            # A pickled builder would copy all of the weights.
            build=functools.partial(_copy_for_analysis, model, trains_all),
        )
        with preserving_rng_state(), torch.inference_mode(False):
            analysis = analyze_model(config, device, request)
        reason = analysis.unsupported_dimensions.get(
            "shard"
        ) or analysis.unsupported_dimensions.get("tensor")
        if not reason:
            break
    else:
        raise UsageError(f"the model cannot be split: {reason}")
    for name, weight in analysis.weights.items():
        if weight.is_table:
            raise UsageError(f"{name} has sparse gradients, which only parallelize can shard")
    return analysis


class _Cloning(TorchFunctionMode):
    """This mode deep-copies tensors by `clone`, since copying a storage cannot be recorded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _copy_for_analysis(model: nn.Module, trains_all: bool) -> nn.Module:
    with _Cloning():
        copied = copy.deepcopy(model)
    if trains_all:
        for parameter in copied.train().parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    disable_own_checkpointing(copied)
    return copied


def _from_first(tensor: Tensor, device: torch.device, *meshes: DeviceMesh) -> Tensor:
    """Returns a copy of the tensor, with the values of the first rank of these meshes."""
    own = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    for mesh in meshes:
        dist.broadcast(own, group=mesh.get_group(), group_src=0)
    return own


def _wrap_blocks(
    model: nn.Module,
    analysis: ModelAnalysis,
    registrations: dict[str, list[Registration]],
    shard_specs: dict[str, ShardSpec],
    tp_group: TPGroup,
    shard_mesh: DeviceMesh,
) -> None:
    """Applies tensor parallelism, recomputation and FSDP to each block, and FSDP to the model."""
    specs = {each: spec for name, spec in shard_specs.items() for each in registrations[name]}
    storages = {
        each: analysis.weights[name].storage
        for name in registrations
        for each in registrations[name]
    }
    ignored = {getattr(*each) for each in storages if storages[each] is Storage.REPLICATED}
    of_root = dict.fromkeys(storages)
    checkpointed = disable_own_checkpointing(model)
    for block in map(model.get_submodule, analysis.blocks):
        inside = {*block.modules()}
        own = [(module, key) for module, key in storages if module in inside]
        apply_tensor_parallel(block, specs, tp_group)
        for layer in {module for module, _ in own} - {block}:
            layer.forward = _within_block(layer, own)
        block.forward = _with_locals(block.forward, own)
        if inside & checkpointed:
            apply_recompute(block, only_while_training=True)
        # The root gathers for a block that shares a weight, or whose hooks might read one.
        is_hooked = has_forward_hooks(block)
        shares_a_weight = any(storages[each] is Storage.STAGE for each in own)
        if block is model or is_hooked or shares_a_weight:
            continue
        apply_fsdp(block, shard_mesh, reshard_after_forward=True, ignored=ignored)
        for registration in own:
            if storages[registration] is Storage.BLOCK:
                del of_root[registration]
    model.forward = _with_locals(model.forward, [*of_root])
    apply_fsdp(model, shard_mesh, reshard_after_forward=True, ignored=ignored)
    set_fsdp_root(model)


def _within_block(layer: nn.Module, registrations: list[Registration]) -> Callable[..., Any]:
    """Returns a `forward` for the layer that a `checkpoint` inside its block can call again."""
    forward = layer.forward
    inside = {*layer.modules()}
    own = [(module, key) for module, key in registrations if module in inside]
    module, key = own[0]
    with_locals = _with_locals(forward, own)

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(parameter_dict(module)[key], DTensor):
            return forward(*args, **kwargs)
        if not is_recomputing():
            raise UsageError(
                f"a {type(layer).__name__} has been called outside of its block, which gathers its "
                "weights. Call it in the forward of the module that was split"
            )
        return with_locals(*args, **kwargs)

    return run


def _with_locals(
    forward: Callable[..., Any], registrations: list[Registration]
) -> Callable[..., Any]:
    """Returns a `forward` that sees these parameters as plain tensors, and not as DTensors."""
    replacements = dict.fromkeys(registrations, _local)

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with replacing_tensors(replacements):
            return unaliased(forward(*args, **kwargs))

    return run


def _local(weight: Tensor) -> Tensor:
    """Returns this tensor rank's shard of a weight, as a plain tensor."""
    if not isinstance(weight, DTensor):
        return weight
    if weight.device_mesh.ndim == 1:
        return weight.to_local()
    # FSDP has not gathered it, and will not average its gradient.
    placement = weight.placements[1]
    gathered = weight.redistribute(placements=[Replicate(), placement])
    return gathered.to_local(grad_placements=[Partial("avg"), placement])
