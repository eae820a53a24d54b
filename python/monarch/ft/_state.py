"""All that a replica must have in common with the others: how to copy, compare and restore it."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monarch.ft._buffers import Buffers
from monarch.ft._options import Refusal
from monarch.ft._packing import Packed, checksum, local

#: What belongs to the user's objects, but is in no `state_dict`.
EXTRAS = "monarch_extras"
#: The same, for what may differ between steps, as when only the leader evaluates.
UNCHECKED = "monarch_unchecked"

Snapshot = dict[str, Packed]


class State:
    def __init__(self, objects: Mapping[str, Any], device: torch.device) -> None:
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise Refusal(
                    f"steps() has no option {name!r}, and cannot keep a {type(each).__name__} as "
                    "state: that needs state_dict() and load_state_dict()"
                )
        self.objects = {name: getattr(each, "_orig_mod", each) for name, each in objects.items()}
        self.modules = {n: each for n, each in self.objects.items() if isinstance(each, nn.Module)}
        self.buffers = Buffers(self.modules, device)
        self._device = device
        self._names: dict[Tensor, str] = {}
        for root, module in self.modules.items():
            for name, parameter in module.named_parameters(prefix="" if root == "model" else root):
                self._names.setdefault(parameter, name)
        self._loose: dict[str, Tensor] = {}
        for name, each in self.objects.items():
            for number, loose in enumerate(_parameters_of(each)):
                if loose not in self._names:
                    self._names[loose] = f"{name}.{number}"
                    self._loose[f"{name}.{number}"] = loose
        self.parameters = {name: parameter for parameter, name in self._names.items()}
        self._trained_at_first = {name: p.requires_grad for name, p in self.parameters.items()}
        self._frozen: Snapshot | None = None
        self._submodules = {
            name: module
            for root, top in self.modules.items()
            for name, module in top.named_modules(prefix=root)
        }
        self._modes_at_first = {name: each.training for name, each in self._submodules.items()}
        self._buffers_at_first = {k: checksum(v) for k, v in self.buffers.unsaved().items()}
        optimizers = {n: each for n, each in self.objects.items() if isinstance(each, Optimizer)}
        self._groups_at_first = {name: len(each.param_groups) for name, each in optimizers.items()}
        optimized = {
            parameter for each in optimizers.values() for parameter in _parameters_of(each)
        }
        trained = {each for each in self.objects["model"].parameters() if each.requires_grad}
        if optimized and trained and not optimized & trained:
            raise Refusal(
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

    def trees(self) -> dict[str, Any]:
        """Each object's `state_dict`, with nothing copied."""
        if self._frozen is not None:
            return {name: packed.open() for name, packed in self._frozen.items()}
        trees = {name: self._tree(each) for name, each in self.objects.items()}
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
        modes = {name: each.training for name, each in self._submodules.items()}
        trees[UNCHECKED] = {
            "buffers": self.buffers.unsaved(),
            "training": dict(modes.items() - self._modes_at_first.items()),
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
        for name, each in self.objects.items():
            if isinstance(each, Optimizer):
                self._load_optimizer(each, trees[name], trees[EXTRAS]["groups_at_first"][name])
            else:
                each.load_state_dict(trees[name])
        with torch.no_grad():
            for name, value in trees[EXTRAS]["parameters"].items():
                local(self._loose[name]).copy_(local(value))
        for name, flag in (self._trained_at_first | trees[EXTRAS]["requires_grad"]).items():
            self.parameters[name].requires_grad_(flag)
        for name, mode in (self._modes_at_first | trees[UNCHECKED]["training"]).items():
            self._submodules[name].training = mode
        self.buffers.set(trees[UNCHECKED]["buffers"])

    def digest(self, only_trained: bool) -> tuple[str, float]:
        """A checksum of each object, and the seconds that it took."""
        began, trees = time.monotonic(), self.trees()
        del trees[UNCHECKED]
        if only_trained:
            trees = {name: trees[name] for name in trees if name in ("model", "outer", EXTRAS)}
        text = " ".join(f"{name}={checksum(tree):08x}" for name, tree in trees.items())
        return text, time.monotonic() - began

    def _tree(self, each: Any) -> Any:
        """An optimizer's has names in the place of numbers, which depend on the layout."""
        tree = each.state_dict()
        if not isinstance(each, Optimizer) or not _is_usual(tree):
            return tree
        strangers = [p for p in _parameters_of(each) if p not in self._names]
        if strangers:
            raise Refusal("the optimizer has got a parameter that steps() was not given at first")
        return _relabel(tree, dict(enumerate(self._names[p] for p in _parameters_of(each))))

    def _load_optimizer(self, optimizer: Optimizer, tree: Any, groups_at_first: int) -> None:
        if not _is_usual(tree):
            return optimizer.load_state_dict(tree)
        if len(optimizer.param_groups) >= groups_at_first:  # the others were added in the loop
            for group in tree["param_groups"][len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [self.parameters[n] for n in group["params"]]})
        names = [self._names[parameter] for parameter in _parameters_of(optimizer)]
        stored = [name for group in tree["param_groups"] for name in group["params"]]
        if sorted(stored) != sorted(names):
            different = sorted({*stored} ^ {*names})[:5]
            raise Refusal(f"the optimizer's state is for other parameters, such as {different}")
        groups = list(zip(optimizer.param_groups, tree["param_groups"], strict=True))
        for own, group in groups:  # torch pairs the parameters by position
            group["params"] = [self._names[parameter] for parameter in own["params"]]
            group |= {k: group[k].to(v.device) for k, v in own.items() if isinstance(v, Tensor)}
        optimizer.load_state_dict(_relabel(tree, {name: n for n, name in enumerate(names)}))
        # Torch has rounded the state to its parameter's type, such as fp32 moments to bf16.
        for name, values in tree["state"].items():
            loaded = optimizer.state[self.parameters[name]]
            for key, value in values.items() if isinstance(values, dict) else ():
                if isinstance(value, Tensor) and value.dtype != loaded[key].dtype:
                    loaded[key] = value.to(loaded[key].device)
        return None


def _parameters_of(each: Any) -> list[Tensor]:
    groups = getattr(each, "param_groups", ()) if isinstance(each, Optimizer) else ()
    return [parameter for group in groups for parameter in group["params"]]


def _is_usual(tree: Any) -> bool:
    return "state" in tree and "param_groups" in tree


def _relabel(tree: dict[str, Any], labels: Mapping[Any, Any]) -> dict[str, Any]:
    return tree | {
        "state": {labels.get(key, key): value for key, value in tree["state"].items()},
        "param_groups": [
            group | {"params": [labels[key] for key in group["params"]]}
            for group in tree["param_groups"]
        ],
    }
