"""Splits a model that every rank has already, for a loop that runs on all of them."""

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
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from monarch._base.errors import UsageError
from monarch.parallel._analysis.model_analysis import ModelAnalysis, analyze_model, has_hooks
from monarch.parallel._batch.batch import TensorTree
from monarch.parallel._config import TrainerConfig
from monarch.parallel._deferred_init.deferred_model import keeping_generators
from monarch.parallel._in_place.forward_hooks import Calls, is_recomputing
from monarch.parallel._model.blocks import Place, places_of, unaliased
from monarch.parallel._model.busy_timer import Stopwatch
from monarch.parallel._tensor_parallel.apply import (
    for_recomputation,
    recomputed,
    standing_in,
    with_splits,
)
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup, TPTensor, part_of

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
    analysis = _dissect(model, sample, device, tensor_mesh.size())
    # In a checkpoint a DTensor is one box on each rank, so a fused matrix cannot be dealt by heads.
    shard_specs = {
        name: dataclasses.replace(each, repeats=1, gathers=True) if each.repeats > 1 else each
        for name, each in analysis.shard_specs[tensor_mesh.size()].items()
    }
    tp_group = TPGroup(
        tensor_mesh.get_group(), tensor_mesh.get_local_rank(), tensor_mesh.size(), Stopwatch(device)
    )
    places = places_of(model, "_parameters")
    for name, homes in places.items():
        whole = getattr(*homes[0])
        own, placement = _from_first(whole, device, shard_mesh, tensor_mesh), Replicate()
        if shard_spec := shard_specs.get(name):
            own = part_of(own, tp_group, shard_spec.axis, 1).clone()
            placement = Shard(shard_spec.axis)  # type: ignore[assignment]
        if analysis.weights[name].storage == "whole":  # which FSDP does not take
            spread = DTensor.from_local(own, device_mesh, [Replicate(), placement])
        else:
            spread = DTensor.from_local(own, tensor_mesh, [placement])
        parameter = nn.Parameter(spread, whole.requires_grad)
        vars(parameter).update(vars(whole))
        for module, key in homes:
            module._parameters[key] = parameter
        whole.__class__ = _outdated(whole.__class__)
    for homes in places_of(model, "_buffers").values():
        buffer = _from_first(getattr(*homes[0]), device, shard_mesh, tensor_mesh)
        for module, key in homes:
            module._buffers[key] = buffer
    # Dropout on what all tensor ranks compute must drop the same.
    generators: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    generators.set_rng_state(_from_first(generators.get_rng_state(), device, tensor_mesh).cpu())
    _dress(model, analysis, places, shard_specs, tp_group, shard_mesh)
    Calls(model, analysis, shard_mesh, tensor_mesh, device).watch()
    _shard_groups[model] = shard_mesh.get_group()
    _watch_optimizers()
    vars(model)["_split_over"] = device_mesh.mesh.tolist()
    return model


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_require_averaged_gradients)


def _require_averaged_gradients(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Nothing of ours averages those of a weight beside the split module, so its copies would
    drift apart unless the loop does."""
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
    own = outside[0].new_tensor([1, -1], dtype=torch.float64) * sum(norms)
    dist.all_reduce(own, dist.ReduceOp.MAX, _shard_groups[model])
    if float(own.sum()):
        raise UsageError(
            "the optimizer has weights outside the split module, whose gradients differ from rank "
            "to rank. Split one module that has all trained weights"
        )


@functools.cache
def _outdated(kind: type) -> Any:
    """The class of a parameter that `split` has replaced, and that would never be trained."""

    def refuse(*arguments: Any) -> None:
        raise UsageError(
            "this parameter is from before split, which has replaced it. Make the optimizer "
            "afterwards, and split one module that has all users of a tied weight"
        )

    def as_before(parameter: Any, protocol: Any) -> Any:
        return nn.Parameter, (parameter.data, parameter.requires_grad)

    members = {"grad": property(refuse, refuse), "__reduce_ex__": as_before}
    return type(kind.__name__, (kind,), members)


def _dissect(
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

    def total(output: Any, _: None) -> tuple[Tensor, int]:
        sums = (each.sum() for each in TensorTree.of(output).leaves if each.is_floating_point())
        return sum(sums, torch.zeros((), device=device)), 1

    # Some splits are unsafe only for gradients, and what is frozen now may be trained later.
    for trains_all in (True, False):
        trains = trains_all or any(each.requires_grad for each in model.parameters())
        config = dataclasses.replace(
            TrainerConfig.of(
                nn.Module, (sample, None), torch.optim.SGD if trains else None, loss=total
            ),
            build=functools.partial(_twin, model, trains_all),  # a pickle would copy it all
        )
        with keeping_generators(), torch.inference_mode(False):
            analysis = analyze_model(config, device, None, [tensor_size])
        if not (reason := analysis.obstacles.get("shard") or analysis.obstacles.get("tensor")):
            break
    else:
        raise UsageError(f"the model cannot be split: {reason}")
    for name, weight in analysis.weights.items():
        if weight.storage == "table":
            raise UsageError(f"{name} has sparse gradients, which only parallelize can shard")
    return analysis


class _Cloning(TorchFunctionMode):
    """A tensor's own `__deepcopy__` goes through its storage, which a blueprint cannot record."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
        )


def _twin(model: nn.Module, trains_all: bool) -> nn.Module:
    with _Cloning():
        twin = copy.deepcopy(model)
    if trains_all:
        for parameter in twin.train().parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    _take_over_checkpointing(twin)
    return twin


def _take_over_checkpointing(model: nn.Module) -> set[nn.Module]:
    """Hugging Face's layers would recompute themselves without their parts of the weights. This
    stops them, and gives all that is inside them. The model around them still keeps no cache."""
    flagged = {each for each in model.modules() if getattr(each, "gradient_checkpointing", False)}
    layers: list[Any] = [each for each in flagged if flagged & {*each.modules()} == {each}]
    for layer in layers:
        layer.gradient_checkpointing = False
    return {each for layer in layers for each in layer.modules()}


def _from_first(tensor: Tensor, device: torch.device, *meshes: DeviceMesh) -> Tensor:
    own = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    for mesh in meshes:
        dist.broadcast(own, group=mesh.get_group(), group_src=0)
    return own


def _dress(
    model: nn.Module,
    analysis: ModelAnalysis,
    places: dict[str, list[Place]],
    shard_specs: dict[str, ShardSpec],
    tp_group: TPGroup,
    shard_mesh: DeviceMesh,
) -> None:
    def around(shard_spec: ShardSpec, part: Tensor) -> Tensor:
        return TPTensor.around(part, tp_group, shard_spec.axis, 1, shard_spec)

    makers = {
        place: functools.partial(around, shard_spec)
        for name, shard_spec in shard_specs.items()
        for place in places[name]
    }
    storages = {place: analysis.weights[name].storage for name in places for place in places[name]}
    ignored = {getattr(*place) for place, storage in storages.items() if storage == "whole"}
    shard = functools.partial(
        fully_shard, mesh=shard_mesh, reshard_after_forward=True, ignored_params=ignored
    )
    outer, checkpointed = dict.fromkeys(storages), _take_over_checkpointing(model)
    for block in map(model.get_submodule, analysis.blocks):
        inside = {*block.modules()}
        own = [place for place in storages if place[0] in inside]
        for layer, forward in for_recomputation(block, makers).items():
            layer.forward = forward
        for layer in {module for module, _ in own} - {block}:
            layer.forward = _within_block(layer, own)
        block.forward = _with_locals(with_splits(block, block.forward, makers, tp_group), own)
        if inside & checkpointed:
            block.forward = recomputed(block.forward, only_while_training=block)
        # The root keeps a block that shares a weight, or whose hooks might read one.
        has_hooks = block._forward_pre_hooks or block._forward_hooks
        if not (block is model or has_hooks or any(storages[each] == "stage" for each in own)):
            shard(block)
            for place in own:
                if storages[place] == "block":
                    del outer[place]
    model.forward = _with_locals(model.forward, [*outer])
    shard(model)
    model._get_fsdp_state()._lazy_init()  # type: ignore[operator]  # or a block called first is root


def _within_block(layer: nn.Module, places: list[Place]) -> Callable[..., Any]:
    """A `forward` that a `checkpoint` inside the layer's block can call again."""
    inside, forward = {*layer.modules()}, layer.forward
    own = [place for place in places if place[0] in inside]
    module, key = own[0]
    with_locals = _with_locals(forward, own)

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(module._parameters[key], DTensor):
            return forward(*args, **kwargs)
        if not is_recomputing():
            raise UsageError(
                f"a {type(layer).__name__} has been called outside of its block, which gathers its "
                "weights. Call it in the forward of the module that was split"
            )
        return with_locals(*args, **kwargs)

    return run


def _with_locals(forward: Callable[..., Any], places: list[Place]) -> Callable[..., Any]:
    makers = dict.fromkeys(places, _local)

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with standing_in(makers):
            return unaliased(forward(*args, **kwargs))

    return run


def _local(weight: Tensor) -> Tensor:
    """This tensor rank's part."""
    if not isinstance(weight, DTensor):
        return weight
    if weight.device_mesh.ndim == 1:
        return weight.to_local()
    # FSDP has not gathered it, and will not average its gradient.
    placement = weight.placements[1]
    gathered = weight.redistribute(placements=[Replicate(), placement])
    return gathered.to_local(grad_placements=[Partial("avg"), placement])
