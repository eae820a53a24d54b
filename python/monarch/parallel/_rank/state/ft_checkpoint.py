"""This module lets a trainer load a checkpoint that a run of `monarch.ft` has saved.

The tensors have the same keys there. The skeleton has the `state_dict` of each object that the run
was given, from which this module takes those of the model, the optimizer and the scheduler.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._base.stored_pickles import load_stored
from monarch._torch.state_dicts import EXTRA_STATE
from monarch._training.checkpoint.reader import CheckpointReader
from monarch._training.optimizer_shards import OptimizerShards, group_settings
from monarch._training.optimizer_state import has_only_parameter_state
from monarch._training.sharded_state import TensorPieces
from monarch._training.tensor_tree import TensorTree, leaves, loads_stored
from monarch.parallel._optimizers.optimizers import Optimizers
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state import whole_model
from monarch.parallel._rank.state.sharded import StateMetadata, TensorEntry

#: The tree in which a run keeps notes on its objects. The names of its own trees begin alike.
_RUN_PREFIX = "monarch_"
_RUN_EXTRAS = "monarch_extras"


def read_metadata(engine: TrainingEngine, reader: CheckpointReader) -> StateMetadata:
    """Describes the run's state as a trainer would. It is collective, and changes nothing."""
    manifest = reader.manifest
    if manifest.format == 1:
        raise _refusal(reader, "it has format 1")
    if rank_local := manifest.details["rank_local"]:
        raise _refusal(reader, f"it has state that differs by rank, such as {rank_local}")
    if whole_model.saves_in_its_own_way(engine.partition.model):
        raise _refusal(reader, "the model has its own state_dict, or a hook on it")
    sampling = {key: value for key, value in manifest.sampling.items() if key != "global_batch"}
    metadata = StateMetadata(
        manifest.step,
        seed=sampling["seed"],
        samples=manifest.samples,
        dataset_size=sampling["dataset_size"],
        sampling=sampling,
        is_seeded=sampling["order_seed"] is None and sampling["loading_seed"] is None,
    )
    trees = _StoredTrees(reader)
    _add_model(metadata, engine, trees)
    used = {"model"}
    if engine.optimizers:
        used |= _add_optimizer(metadata, engine, engine.optimizers, trees)
        if unused := sorted(trees.object_names() - used):
            metadata.resume_obstacle = f"it also holds {unused}, for which a trainer has no place"
    return metadata


class _StoredTrees:
    """`_StoredTrees` are a run's state dicts, with a meta tensor for each stored tensor."""

    def __init__(self, reader: CheckpointReader) -> None:
        self.reader = reader
        self.placeholders = {
            key: torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            for key, stored in reader.stored_tensors().items()
        }
        self._keys = {id(tensor): key for key, tensor in self.placeholders.items()}
        pickled = load_stored(reader.skeleton())["trees"]
        self.by_name: dict[str, Any] = loads_stored(pickled, self.placeholders.__getitem__)

    def object_names(self) -> set[str]:
        return {name for name in self.by_name if not name.startswith(_RUN_PREFIX)}

    def key_of(self, value: Any) -> str | None:
        return self._keys.get(id(value))

    def with_values(self, value: Any, sharded: set[int] | None = None) -> Any:
        """Copies `value`, and reads all its tensors whole, unless their ids are in `sharded`."""
        tree = TensorTree.of(value, lambda each: id(each) in self._keys)
        loaded = {
            id(each): torch.empty_like(each, device="cpu")
            for each in tree.leaves
            if id(each) not in (sharded or ())
        }
        self.reader.read_into({self._keys[i]: TensorPieces.of(each) for i, each in loaded.items()})
        return tree.map(lambda each: loaded.get(id(each), each)).open()


def _add_model(metadata: StateMetadata, engine: TrainingEngine, trees: _StoredTrees) -> None:
    extra_states = {}
    for key, value in trees.by_name["model"].items():
        module, _, last = key.rpartition(".")
        if last == EXTRA_STATE:
            extra_states[module] = value
            continue
        stored_key = trees.key_of(value)
        if stored_key is None:
            raise _refusal(trees.reader, f"{key} in its model's state_dict is no dense tensor")
        if engine.partition.keys.get(key, key) == key:  # a tied weight counts under its first name
            metadata.tensors[stored_key] = TensorEntry(key, "", tuple(value.shape), value.dtype)
    metadata.extra_states = trees.with_values(extra_states)


def _add_optimizer(
    metadata: StateMetadata, engine: TrainingEngine, optimizers: Optimizers, trees: _StoredTrees
) -> set[str]:
    """Adds the optimizer and its scheduler, and returns the names that they had in the run."""
    own = optimizers.settings()
    # A run lists an optimizer as `NAME=CLASS`, and any other object by its name.
    stored = dict(kind.split("=") for kind in trees.by_name[_RUN_EXTRAS]["kinds"] if "=" in kind)
    own_classes = own["kinds"][: len(own["members"])]
    if len(stored) != 1 or [*stored.values()] != own_classes:
        raise _refusal(trees.reader, f"it is of {[*stored.values()]}, not of {own_classes}")
    [name] = stored
    state_dict = trees.by_name[name]
    if not has_only_parameter_state(state_dict):
        raise _refusal(trees.reader, "its optimizer's state_dict has more than parameters' state")
    groups = [sorted(group["params"]) for group in state_dict["param_groups"]]
    if groups != [sorted(members) for members in own["members"][0]]:
        raise _refusal(trees.reader, "its optimizer has other parameters, or other groups of them")
    scheduler_names = [_scheduler_name(trees, each) for each in own["schedulers"]]

    weights = engine.layout.analysis.weights
    parameters = {n: torch.empty(weights[n].shape, device="meta") for n in state_dict["state"]}
    sharded = _sharded_tensors(state_dict, parameters, trees)
    schedulers = [trees.by_name[each] for each in scheduler_names]
    state_dict, schedulers = trees.with_values((state_dict, schedulers), sharded)
    shards = OptimizerShards.of_named_state_dict(state_dict, parameters)
    for parameter, tensors in shards.tensors.items():
        for label, tensor in tensors.items():
            key = f"{name}.state.{parameter}.{label}"
            if not (tensor.is_meta and key in trees.placeholders):
                raise _refusal(
                    trees.reader, f"the optimizer's state of {parameter} cannot be sharded"
                )
            metadata.tensors[key] = TensorEntry(parameter, label, tuple(tensor.shape), tensor.dtype)
    metadata.parameter_states = shards.entries
    metadata.common_states = [shards.common]
    metadata.optimizers = own | {
        "groups": [*map(group_settings, state_dict["param_groups"])],
        "schedulers": schedulers,
    }
    return {name, *scheduler_names}


def _scheduler_name(trees: _StoredTrees, own_state: Mapping[str, Any]) -> str:
    """Finds the scheduler by the keys of its state, since a run does not note its class."""
    names = [
        name
        for name in trees.object_names()
        if isinstance(trees.by_name[name], dict) and trees.by_name[name].keys() == own_state.keys()
    ]
    if len(names) != 1:
        raise _refusal(trees.reader, "it has no scheduler of this kind, or several")
    return names[0]


def _sharded_tensors(
    state_dict: Mapping[str, Any], parameters: Mapping[str, Tensor], trees: _StoredTrees
) -> set[int]:
    """Returns the ids of the stored tensors that are shaped like their parameters."""
    return {
        id(leaf)
        for name, state in state_dict["state"].items()
        for _, leaf in leaves(state)
        if trees.key_of(leaf) and leaf.dim() and leaf.shape == parameters[name].shape
    }


def _refusal(reader: CheckpointReader, cause: str) -> UsageError:
    return UsageError(
        f"{reader.path} is from monarch.ft, and a trainer cannot load it: {cause}. To begin with "
        "its weights, read them with dcp.load and give them to load_state_dict"
    )
