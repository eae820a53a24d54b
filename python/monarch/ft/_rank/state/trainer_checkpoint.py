"""This module lets a run go on from a checkpoint that a trainer of `monarch.parallel` has saved.

The tensors have the same keys there. The skeleton is a dict of the fields of the trainer's
`StateMetadata`, from which this module builds the state dicts of a model, an optimizer and a
scheduler.
"""

import collections
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from monarch._base.errors import UsageError
from monarch._base.stored_pickles import load_stored
from monarch._torch.state_dicts import EXTRA_STATE, metadata_of, set_metadata
from monarch._training.checkpoint.reader import CheckpointReader
from monarch._training.optimizer_shards import OptimizerShards
from monarch._training.tensor_tree import TensorTree
from monarch.ft._rank.state.replicated import EXTRAS, UNCHECKED, ReplicatedState
from monarch.ft._rank.state.sharded import TensorLoader


def sampling_record(reader: CheckpointReader, global_batch: int) -> dict[str, Any]:
    """Returns the trainer's sampling in the form in which a run records its own."""
    manifest = reader.manifest
    if manifest.format == 1:
        raise _refusal(reader, "it has format 1. A trainer can load it, and save it in format 2")
    sampling = manifest.sampling
    # A trainer without `data` was given its batches, so it has no position in a data set.
    has_data = sampling["dataset_size"] is not None or manifest.details.get("bookmark")
    if has_data and manifest.samples != manifest.step * global_batch:
        raise _refusal(
            reader,
            f"it has read {manifest.samples} samples in {manifest.step} steps, so "
            f"global_batch={global_batch} would skip or repeat some",
        )
    origin = {
        "run": "",
        "replica": 0,
        "generator": sampling["order_seed"],
        "drop_last": sampling["epoch_size"] is not None,
    }
    return {"sampling": sampling | {"global_batch": global_batch}, "origin": origin}


def read_trees(
    reader: CheckpointReader, state: ReplicatedState, mesh: DeviceMesh
) -> dict[str, Any]:
    """Returns the trees for `state.load`. It is collective."""
    fields = load_stored(reader.skeleton())
    settings = fields["optimizers"]
    others = {name: each for name, each in state.objects.items() if name != "model"}
    # A trainer lists its optimizers, and then their schedulers.
    names = sorted(others, key=lambda name: not isinstance(others[name], Optimizer))
    given_kinds = [type(others[name]).__name__ for name in names]
    stored_kinds = settings["kinds"] if settings else []
    if given_kinds != stored_kinds:
        raise _refusal(reader, f"it holds {stored_kinds}, but steps() was given {given_kinds}")
    if len(settings["members"]) > 1:
        raise _refusal(reader, "it has several optimizers")
    by_rank = fields["state_dicts"], fields["common_states"]
    if fields["other_extra_states"] or any(len(each) > 1 for each in by_rank):
        raise _refusal(reader, "some of its state differs by rank")

    tensors = TensorLoader(state, mesh).load(reader)
    model_tensors: dict[str, Tensor] = {}
    optimizer = OptimizerShards(fields["common_states"][0], fields["parameter_states"])
    for key, (name, label, _, _) in fields["tensors"].items():
        if label:
            optimizer.tensors.setdefault(name, {})[label] = tensors[key]
        else:
            model_tensors[name] = tensors[key]
    trees = {
        "model": _model_state_dict(state.modules["model"], fields, model_tensors),
        names[0]: _optimizer_state_dict(reader, state, optimizer, settings["members"][0]),
        EXTRAS: state.trees()[EXTRAS],
        UNCHECKED: {"buffers": {}, "attributes": {}, "tensors": {}},
    }
    return trees | dict(zip(names[1:], settings["schedulers"], strict=True))


def _model_state_dict(
    model: nn.Module, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    state_dict: dict[str, Any] = collections.OrderedDict()
    present = model.state_dict(keep_vars=True)
    set_metadata(state_dict, metadata_of(present))
    if fields["state_dicts"]:  # the model saves and loads in its own way
        for key, (name, value) in fields["state_dicts"][0].items():
            state_dict[key] = value if name is None else tensors[name]
        return state_dict
    state_dict.update(tensors)
    # A trainer saves a tied weight only under its first name.
    first_names = {
        id(each): name for name, each in (*model.named_parameters(), *model.named_buffers())
    }
    for key, value in present.items():
        if first_names.get(id(value)) in tensors:
            state_dict.setdefault(key, tensors[first_names[id(value)]])
    for (module, key), (buffer, _) in fields["late_buffers"].items():
        state_dict[f"{module}.{key}".lstrip(".")] = buffer
    for module, value in fields["extra_states"].items():
        state_dict[f"{module}.{EXTRA_STATE}".lstrip(".")] = value
    return state_dict


def _optimizer_state_dict(
    reader: CheckpointReader,
    state: ReplicatedState,
    optimizer: OptimizerShards,
    groups: list[list[str]],
) -> dict[str, Any]:
    state_dict = optimizer.as_named_state_dict(groups)
    if state_dict is None:
        raise _refusal(reader, "its optimizer's state_dict has more than each parameter's state")
    for name, parameter_state in state_dict["state"].items():
        parameter = state.parameters.get(name)
        if isinstance(parameter, DTensor):
            for tensor in TensorTree.of(parameter_state).leaves:
                if tensor.dim() and tensor.shape != parameter.shape:
                    raise _refusal(reader, f"the optimizer's state of {name} cannot be sharded")
    return state_dict


def _refusal(reader: CheckpointReader, cause: str) -> UsageError:
    return UsageError(
        f"{reader.path} is from monarch.parallel, and the run cannot go on from it: {cause}. To "
        "begin with its weights, read them with dcp.load and use another checkpoint_dir"
    )
