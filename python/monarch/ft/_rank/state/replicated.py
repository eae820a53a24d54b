"""`ReplicatedState` copies, compares and restores all that a replica shares with the others."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from monarch._base.errors import UsageError
from monarch._torch.dtensor import local_shard
from monarch._torch.dynamo import uncompiled
from monarch._torch.optimizers import has_scheduler
from monarch._torch.state_dicts import has_state_dict_hooks, loads_by_copying
from monarch._training.optimizer_state import (
    is_named,
    load_named_state_dict,
    named_state_dict,
    parameters_of,
)
from monarch._training.tensor_tree import PackedTree, digest, fingerprint, is_plain
from monarch.ft._rank.offer import Places
from monarch.ft._rank.state.attributes import AttributeTracker
from monarch.ft._rank.state.buffers import Buffers

#: The name of the tree for what belongs to the user's objects, but is in no `state_dict`.
EXTRAS = "monarch_extras"
#: The name of the tree for such state that replicas do not compare. It may differ between steps,
#: as when only the leader evaluates.
UNCHECKED = "monarch_unchecked"
#: The name under which `LocalSGD` and `DiLoCo` add their own state to the user's objects.
_OUTER = "outer"

#: A copy of each tree, by its name.
Snapshot = dict[str, PackedTree]


class ReplicatedState:
    """A `ReplicatedState` is the objects that `steps` was given, such as a model and an optimizer.

    It sees each of them as a *tree*, which is that object's `state_dict`.
    """

    def __init__(self, objects: Mapping[str, Any], device: torch.device) -> None:
        for name, given in objects.items():
            if not (hasattr(given, "state_dict") and hasattr(given, "load_state_dict")):
                raise UsageError(
                    f"steps() has no option {name!r}, and cannot keep a {type(given).__name__} as "
                    "state: that needs state_dict() and load_state_dict()"
                )
        self._device = device
        self.objects = {name: uncompiled(each) for name, each in objects.items()}
        # The wrapper from `torch.compile` changes the keys, so it is used only for its own hooks.
        self._hooked_wrappers = {
            name: given
            for name, given in objects.items()
            if given is not self.objects[name] and has_state_dict_hooks(given)
        }
        self.modules = {n: each for n, each in self.objects.items() if isinstance(each, nn.Module)}
        self.buffers = Buffers(self.modules, device)

        self._names: dict[Tensor, str] = {}
        for root, module in self.modules.items():
            for name, parameter in module.named_parameters(prefix="" if root == "model" else root):
                self._names.setdefault(parameter, name)
        #: The optimizers' parameters that are in no module.
        self._loose_parameters: dict[str, Tensor] = {}
        for name, optimizer in self._optimizers().items():
            for index, tensor in enumerate(parameters_of(optimizer)):
                if tensor not in self._names:
                    self._names[tensor] = f"{name}.{index}"
                    self._loose_parameters[f"{name}.{index}"] = tensor
        self.parameters = {name: parameter for parameter, name in self._names.items()}

        self._initial_requires_grad = {n: each.requires_grad for n, each in self.parameters.items()}
        self._frozen: Snapshot | None = None
        self._attributes = AttributeTracker(
            {
                name: module
                for root, top in self.modules.items()
                for name, module in top.named_modules(prefix=root)
            }
        )
        scalers = [e for e in objects.values() if isinstance(e, GradScaler) and e.is_enabled()]
        self.has_loss_scaling = bool(scalers)
        for scaler in scalers:  # it starts in its first `scale`, which a step without parts lacks
            scaler.scale(torch.ones((), device=device))
        self._initial_buffer_checksums = {
            key: digest(value) for key, value in self.buffers.non_persistent().items()
        }
        self._initial_group_counts = {
            name: len(optimizer.param_groups) for name, optimizer in self._optimizers().items()
        }
        self._require_optimized_model()

    def kinds(self) -> list[str]:
        """Lists the objects' names. An optimizer's has its class, as its state would fit others."""
        named = (
            f"{name}={type(each).__name__}" if isinstance(each, Optimizer) else name
            for name, each in self.objects.items()
        )
        return sorted("sync" if name == _OUTER else name for name in named)

    def require_schedulers(self) -> None:
        """Refuses an optimizer whose scheduler is not among the objects.

        Healing would show that it is missing, as the replicas come to differ. Resuming would not.
        """
        may_have_scheduler = any(
            name != _OUTER and not isinstance(each, nn.Module | Optimizer | GradScaler)
            for name, each in self.objects.items()
        )
        if may_have_scheduler:
            return
        for name, optimizer in self._optimizers().items():
            if has_scheduler(optimizer):
                raise UsageError(
                    f"`{name}` has a scheduler that steps() was not given, so it would start "
                    "anew after a checkpoint. Add scheduler=... to steps()"
                )

    def trees(self) -> dict[str, Any]:
        """Returns each object's `state_dict`, with `EXTRAS` and `UNCHECKED`. It copies nothing."""
        if self._frozen is not None:
            return {name: packed.open() for name, packed in self._frozen.items()}
        trees = self._compared_trees()
        trees[UNCHECKED] = {
            "buffers": self.buffers.non_persistent() | self.buffers.reshaped(),
            "attributes": self._attributes.changed_values(),
            "tensors": self._attributes.changed_tensors(),
        }
        return trees

    def _compared_trees(self) -> dict[str, Any]:
        trees = {name: self._tree(name) for name in self.objects}
        changed_requires_grad = {
            name: parameter.requires_grad
            for name, parameter in self.parameters.items()
            if parameter.requires_grad != self._initial_requires_grad[name]
        }
        trees[EXTRAS] = {
            "parameters": dict(self._loose_parameters),
            "requires_grad": changed_requires_grad,
            "kinds": self.kinds(),
            "groups_at_first": self._initial_group_counts,
        }
        return trees

    def drop_unchanged_buffers(self, trees: dict[str, Any]) -> None:
        """Leaves constants such as a mask out of a checkpoint, as the next run may build others."""
        buffers = trees[UNCHECKED]["buffers"]
        for key, initial_checksum in self._initial_buffer_checksums.items():
            if digest(buffers[key]) == initial_checksum:
                del buffers[key]

    def weights(self, to_write: bool = False) -> Places:
        """Returns this rank's shards of the parameters."""
        shards = {n: local_shard(each) for n, each in self.parameters.items() if is_plain(each)}
        frozen = {name for name, each in self.parameters.items() if not each.requires_grad}
        loaders = (self.modules | self._hooked_wrappers).values()
        return Places(shards, frozen, to_write and all(map(loads_by_copying, loaders)))

    def snapshot(self) -> Snapshot:
        return self._frozen or {name: PackedTree.of(tree) for name, tree in self.trees().items()}

    def freeze(self) -> None:
        """Keeps the present state, so that what the user does to the objects no longer counts."""
        self._frozen = self.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        trees = {}
        for name, packed in snapshot.items():
            if name in self.modules:  # a module copies what it loads, so views will do
                trees[name] = packed.open()
            elif isinstance(self.objects.get(name), Optimizer):  # it moves its state by itself
                trees[name] = packed.open(torch.device("cpu"))
            else:
                trees[name] = packed.open(self._device)
        self.load(trees)

    def load(self, trees: Mapping[str, Any]) -> None:
        extras, unchecked = trees[EXTRAS], trees[UNCHECKED]
        self.buffers.set(unchecked["buffers"])  # first, since some have another shape
        for name, target in self.objects.items():
            if isinstance(target, Optimizer):
                self._load_optimizer(target, trees[name], extras["groups_at_first"][name])
            elif name in self.modules:
                self._load_module(name, trees[name])
            else:
                target.load_state_dict(trees[name])
        with torch.no_grad():
            for name, value in extras["parameters"].items():
                local_shard(self._loose_parameters[name]).copy_(local_shard(value))
        for name, flag in (self._initial_requires_grad | extras["requires_grad"]).items():
            self.parameters[name].requires_grad_(flag)
        self._attributes.set_values(unchecked["attributes"])
        self._attributes.set_tensors(unchecked["tensors"], self._device)
        self.buffers.set(unchecked["buffers"])  # again, since load hooks may have reset them

    @contextlib.contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """Undoes what the rest of a step changes, for a step that will be tried again.

        That step has no gradients, so the optimizers leave the model alone. But a scheduler or a
        moving average would count it twice.
        """
        groups = [group for each in self._optimizers().values() for group in each.param_groups]
        settings = [
            {k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()}
            for group in groups
        ]
        others = {
            name: PackedTree.of(each.state_dict())
            for name, each in self.objects.items()
            if name != "model" and not isinstance(each, Optimizer)
        }
        try:
            yield
        finally:
            for name, before in others.items():
                if fingerprint(self.objects[name].state_dict()) != fingerprint(before.open()):
                    self.objects[name].load_state_dict(before.open(self._device))
            for group, old in zip(groups, settings, strict=True):
                group.update({k: v for k, v in old.items() if _has_changed(v, group.get(k))})

    def digest(self, only_trained: bool) -> tuple[str, float]:
        """Returns a checksum of each object, and the seconds that it took to compute them."""
        began = time.monotonic()
        trees = self._compared_trees() if self._frozen is None else self.trees()
        trees.pop(UNCHECKED, None)
        if only_trained:
            trees = {name: trees[name] for name in trees if name in ("model", _OUTER, EXTRAS)}
        text = " ".join(f"{name}={digest(tree):016x}" for name, tree in trees.items())
        return text, time.monotonic() - began

    def _optimizers(self) -> dict[str, Optimizer]:
        return {name: each for name, each in self.objects.items() if isinstance(each, Optimizer)}

    def _require_optimized_model(self) -> None:
        optimized = {p for each in self._optimizers().values() for p in parameters_of(each)}
        trained = {each for each in self.objects["model"].parameters() if each.requires_grad}
        if optimized and trained and not optimized & trained:
            raise UsageError(
                "the optimizer has none of the model's parameters. Make it after the model is "
                "split or moved, or else freeze the model with requires_grad_(False)"
            )

    def _tree(self, name: str) -> Any:
        source = self._hooked_wrappers.get(name, self.objects[name])
        if not isinstance(source, Optimizer):
            return source.state_dict()
        if any(parameter not in self._names for parameter in parameters_of(source)):
            raise UsageError(
                "the optimizer has got a parameter that steps() was not given at first"
            )
        return named_state_dict(source, self._names)

    def _load_optimizer(self, optimizer: Optimizer, tree: Any, initial_group_count: int) -> None:
        group_count = len(optimizer.param_groups)
        if is_named(tree) and group_count >= initial_group_count:
            for group in tree["param_groups"][group_count:]:  # the loop has added these
                named = {name: self.parameters[name] for name in group["params"]}
                members = named.items() if "param_names" in group else named.values()
                optimizer.add_param_group({"params": list(members)})
        load_named_state_dict(optimizer, tree, self._names)

    def _load_module(self, name: str, tree: Any) -> None:
        has_wrapper_keys = any(key.startswith("_orig_mod.") for key in tree)
        if name in self._hooked_wrappers and not has_wrapper_keys:  # it was saved without hooks
            tree = {f"_orig_mod.{key}": value for key, value in tree.items()}
        self._hooked_wrappers.get(name, self.objects[name]).load_state_dict(tree)


def _has_changed(before: Any, now: Any) -> bool:
    return before is not now and fingerprint(before) != fingerprint(now)
