"""All that a replica must have in common with the others: how to copy, compare and restore it."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from monarch._base.errors import UsageError
from monarch._training.tensor_tree import Packed, checksum, fingerprint, local
from monarch.ft._rank.state.attributes import Attributes
from monarch.ft._rank.state.buffers import Buffers
from monarch.ft._rank.state.optimizer_state import load_named_state, named_state, parameters_of

#: What belongs to the user's objects, but is in no `state_dict`.
EXTRAS = "monarch_extras"
#: The same, for what may differ between steps, as when only the leader evaluates.
UNCHECKED = "monarch_unchecked"

Snapshot = dict[str, Packed]


class ReplicatedState:
    def __init__(self, objects: Mapping[str, Any], device: torch.device) -> None:
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise UsageError(
                    f"steps() has no option {name!r}, and cannot keep a {type(each).__name__} as "
                    "state: that needs state_dict() and load_state_dict()"
                )
        self.objects = {name: getattr(each, "_orig_mod", each) for name, each in objects.items()}
        # The wrapper from `torch.compile` changes the keys, so it is used only for its own hooks.
        self._owners = {
            name: each
            for name, each in objects.items()
            if each is not self.objects[name] and _has_state_hooks(each)
        }
        self.modules = {n: each for n, each in self.objects.items() if isinstance(each, nn.Module)}
        self.buffers = Buffers(self.modules, device)
        self._device = device
        self._names: dict[Tensor, str] = {}
        for root, module in self.modules.items():
            for name, parameter in module.named_parameters(prefix="" if root == "model" else root):
                self._names.setdefault(parameter, name)
        self._loose: dict[str, Tensor] = {}
        for name, each in self.objects.items():
            for number, loose in enumerate(parameters_of(each)):
                if loose not in self._names:
                    self._names[loose] = f"{name}.{number}"
                    self._loose[f"{name}.{number}"] = loose
        self.parameters = {name: parameter for parameter, name in self._names.items()}
        self._trained_at_first = {name: p.requires_grad for name, p in self.parameters.items()}
        self._frozen: Snapshot | None = None
        self._attributes = Attributes(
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
        self._buffers_at_first = {k: checksum(v) for k, v in self.buffers.unsaved().items()}
        optimizers = {n: each for n, each in self.objects.items() if isinstance(each, Optimizer)}
        self._groups_at_first = {name: len(each.param_groups) for name, each in optimizers.items()}
        optimized = {parameter for each in optimizers.values() for parameter in parameters_of(each)}
        trained = {each for each in self.objects["model"].parameters() if each.requires_grad}
        if optimized and trained and not optimized & trained:
            raise UsageError(
                "the optimizer has none of the model's parameters. Make it after the model is "
                "split or moved, or else freeze the model with requires_grad_(False)"
            )

    def kinds(self) -> list[str]:
        """The objects' names, and the classes of those whose state would fit another class too."""
        named = (
            f"{name}={type(each).__name__}" if isinstance(each, Optimizer) else name
            for name, each in self.objects.items()
        )
        return sorted("sync" if name == "outer" else name for name in named)

    def require_schedulers(self) -> None:
        """Healing shows that one is missing, as the replicas come to differ. Resuming would not."""
        kept = self.objects.items()
        if all(isinstance(e, nn.Module | Optimizer | GradScaler) or n == "outer" for n, e in kept):
            for name, each in kept:
                if isinstance(each, Optimizer) and hasattr(each.step, "_wrapped_by_lr_sched"):
                    raise UsageError(
                        f"`{name}` has a scheduler that steps() was not given, so it would start "
                        "anew after a checkpoint. Add scheduler=... to steps()"
                    )

    def trees(self) -> dict[str, Any]:
        """Each object's `state_dict`, with nothing copied."""
        if self._frozen is not None:
            return {name: packed.open() for name, packed in self._frozen.items()}
        trees = {name: self._tree(name) for name in self.objects}
        now = {name: parameter.requires_grad for name, parameter in self.parameters.items()}
        switched = {
            name: flag for name, flag in now.items() if flag != self._trained_at_first[name]
        }
        trees[EXTRAS] = {
            "parameters": dict(self._loose),
            "requires_grad": switched,
            "kinds": self.kinds(),
            "groups_at_first": self._groups_at_first,
        }
        trees[UNCHECKED] = {
            "buffers": self.buffers.unsaved() | self.buffers.reshaped(),
            "attributes": self._attributes.changes(),
            "tensors": self._attributes.tensors(),
        }
        return trees

    def drop_what_a_script_rebuilds(self, trees: dict[str, Any]) -> None:
        """A constant that is in no `state_dict`, such as a mask, may be another in the next run."""
        buffers = trees[UNCHECKED]["buffers"]
        for key, at_first in self._buffers_at_first.items():
            if checksum(buffers[key]) == at_first:
                del buffers[key]

    def snapshot(self) -> Snapshot:
        return self._frozen or {name: Packed.of(tree) for name, tree in self.trees().items()}

    def freeze(self) -> None:
        """From now on, what the user does to the objects no longer counts."""
        self._frozen = self.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        trees = {}
        for name, packed in snapshot.items():
            if name in self.modules:
                trees[name] = packed.open()
            elif isinstance(self.objects.get(name), Optimizer):
                trees[name] = packed.open(torch.device("cpu"))
            else:
                trees[name] = packed.open(self._device)
        self.load(trees)

    def load(self, trees: Mapping[str, Any]) -> None:
        unchecked = trees[UNCHECKED]
        self.buffers.set(unchecked["buffers"])  # some have another shape by now
        for name, each in self.objects.items():
            if isinstance(each, Optimizer):
                groups_at_first = trees[EXTRAS]["groups_at_first"][name]
                load_named_state(each, trees[name], self._names, groups_at_first)
            elif name in self.modules:
                self._load_module(name, trees[name])
            else:
                each.load_state_dict(trees[name])
        with torch.no_grad():
            for name, value in trees[EXTRAS]["parameters"].items():
                local(self._loose[name]).copy_(local(value))
        for name, flag in (self._trained_at_first | trees[EXTRAS]["requires_grad"]).items():
            self.parameters[name].requires_grad_(flag)
        modes = unchecked.get("training", {}).items()  # all that format 1 has of the attributes
        self._attributes.set(unchecked.get("attributes") or {n: {"training": m} for n, m in modes})
        self._attributes.set_tensors(unchecked.get("tensors", {}), self._device)
        self.buffers.set(unchecked["buffers"])  # load hooks may have reset them

    @contextlib.contextmanager
    def undoing_changes(self) -> Iterator[None]:
        """For the rest of a step that will be tried again. It has no gradients, so the optimizers
        leave the model alone, but a scheduler or an average would count the step twice."""
        optimizers = [each for each in self.objects.values() if isinstance(each, Optimizer)]
        groups = [group for each in optimizers for group in each.param_groups]
        settings = [
            {k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()}
            for group in groups
        ]
        others = {
            name: Packed.of(each.state_dict())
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
                group |= {k: v for k, v in old.items() if _has_changed(v, group.get(k))}

    def digest(self, only_trained: bool) -> tuple[str, float]:
        """A checksum of each object, and the seconds that it took."""
        began, trees = time.monotonic(), self.trees()
        del trees[UNCHECKED]
        if only_trained:
            trees = {name: trees[name] for name in trees if name in ("model", "outer", EXTRAS)}
        text = " ".join(f"{name}={checksum(tree):08x}" for name, tree in trees.items())
        return text, time.monotonic() - began

    def _tree(self, name: str) -> Any:
        each = self._owners.get(name, self.objects[name])
        return named_state(each, self._names) if isinstance(each, Optimizer) else each.state_dict()

    def _load_module(self, name: str, tree: Any) -> None:
        is_wrapped = any(key.startswith("_orig_mod.") for key in tree)
        if name in self._owners and not is_wrapped:  # it was saved without the hooks
            tree = {f"_orig_mod.{key}": value for key, value in tree.items()}
        self._owners.get(name, self.objects[name]).load_state_dict(tree)


def _has_changed(before: Any, now: Any) -> bool:
    return before is not now and fingerprint(before) != fingerprint(now)


def _has_state_hooks(module: nn.Module) -> bool:
    kinds = "state_dict_pre", "state_dict", "load_state_dict_pre", "load_state_dict_post"
    return any(vars(module).get(f"_{kind}_hooks") for kind in kinds)
