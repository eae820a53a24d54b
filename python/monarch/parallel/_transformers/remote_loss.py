"""This module runs the `compute_loss` of Hugging Face's `Trainer` on the ranks.

There it is the method of a copy of the trainer, whose attributes are unpickled when it uses them.
Each batch carries those that have changed since the start, so a rank keeps no state for it.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from monarch._base.errors import UsageError
from monarch._torch.dispatch import no_dispatch_modes, no_torch_function
from monarch._torch.tensors import version_of
from monarch._training.equality import are_equal
from monarch._training.tensor_tree import TensorTree, checksum, dumps, loads
from monarch.parallel._deferred_init.recorder import DeferredTensor
from monarch.parallel._transformers.remote_tensors import RemoteTensor

#: Beside the model's inputs, a batch has a `LossContext` and each row's share of the batch's mean.
CONTEXT, SHARES = "monarch_context", "monarch_shares"

_KEPT_HERE = {
    *("train_dataset", "eval_dataset", "optimizer", "lr_scheduler", "callback_handler"),
    *("model", "model_wrapped", "model_init", "accelerator", "_eval_dataloaders"),
}
#: An attribute with a larger pickle is unpickled only once, and is not pickled again to compare.
_SMALL_BYTES_MAX = 1 << 16
#: Larger tensors reach the ranks through a file, and must not change.
_SENT_BYTES_MAX = 1 << 24
_MARKED_ELEMENTS = 16

#: An attribute's pickle, or else why it cannot be used on the ranks.
Pickled = bytes | str


@dataclass
class LossContext:
    """A `LossContext` has what the loss of one batch needs beside its inputs."""

    #: A pickle of the attributes that differ from those at the start, each `Pickled`.
    changes: bytes
    num_items: float | None
    #: What the loss is multiplied by, as for the accumulation of gradients.
    weight: float
    #: It begins the names of this batch's metrics.
    prefix: str


class TrainerAttributes:
    """`TrainerAttributes` pickles a trainer's attributes, and later finds those that changed.

    `ours` names those that belong to this package. Large tensors go to a file from `new_file`.
    """

    def __init__(self, trainer: Any, ours: set[str], new_file: Callable[[], Path]) -> None:
        self._trainer = trainer
        self._left_out = ours | _KEPT_HERE
        self._modules = {id(each): name for name, each in trainer.model.named_modules()}
        tensors: list[Tensor] = []
        pickles = {}
        #: For each attribute: its value, its pickle if that is small, and its tensors with a mark.
        self._first: dict[str, tuple[Any, Pickled | None, list[Tensor], object]] = {}
        for name, value in self._present().items():
            start = len(tensors)
            pickles[name] = self._pickled(value, tensors)
            small = self._pickled(value, []) if len(pickles[name]) <= _SMALL_BYTES_MAX else None
            self._first[name] = value, small, tensors[start:], _marks(tensors[start:])
        stored: Path | list[Tensor]
        if sum(each.nbytes for each in tensors) > _SENT_BYTES_MAX:
            torch.save(tensors, stored := new_file())
        else:
            stored = copy.deepcopy([each if each.is_leaf else each.detach() for each in tensors])
        self.loss = RemoteLoss(type(trainer), pickles, stored)

    def changes(self) -> bytes:
        changed: dict[str, Pickled] = {}
        for name, value in self._present().items():
            first, small, first_tensors, marks = self._first.get(name, (None, "", [], None))
            tensors: list[Tensor] = []
            if small is None and value is first:
                is_same, tensors = True, first_tensors
            else:
                is_same = self._pickled(value, tensors) == small
            if is_same and _marks(tensors) == marks:
                continue
            if sum(each.nbytes for each in tensors) > _SENT_BYTES_MAX:
                changed[name] = "it has changed in training, and is too large to send each time"
            else:
                changed[name] = self._pickled(value, None)
        return dumps(changed, lambda _: None)

    def _present(self) -> dict[str, Any]:
        found = {k: v for k, v in vars(self._trainer).items() if k not in self._left_out}
        found["state"] = state = copy.copy(found["state"])
        state.log_history = None  # which would make each step cost more than the last
        return found

    def _pickled(self, value: Any, tensors: list[Tensor] | None) -> Pickled:
        """Pickles with references to the trainer and the model, and to `tensors` if it is given."""
        if isinstance(value, Dataset | DataLoader):
            return "data stays in the script"
        indices: dict[int, int] = {}

        def reference_to(each: Any) -> Any:
            if each is self._trainer:
                return "trainer", None
            if id(each) in self._modules:
                return "model", self._modules[id(each)]
            if isinstance(each, RemoteTensor):
                return "model", each._remote[1]
            if tensors is None or not isinstance(each, Tensor):
                return None
            if id(each) not in indices:
                indices[id(each)] = len(tensors)
                tensors.append(each)
            return "tensor", indices[id(each)]

        try:
            return dumps(value, reference_to)
        except Exception as error:  # which matters only if the loss uses it
            return f"it cannot be pickled: {error}"


class RemoteLoss:
    """A `RemoteLoss` is the `compute_loss` for `parallelize`. Its results are added up."""

    def __init__(self, kind: type, pickles: dict[str, Pickled], tensors: Path | list[Tensor]):
        self._kind = kind
        self._pickles = pickles
        self._stored = tensors
        self._tensors: list[Tensor] | None = None
        self._large: dict[str, Any] = {}

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> Any:
        inputs = dict(batch)
        context, shares = inputs.pop(CONTEXT), inputs.pop(SHARES)
        pickles = self._pickles | loads(context.changes, lambda _: None)
        trainer: Any = object.__new__(_lazy_subclass(self._kind))
        originals: dict[str, Any] = {}

        def load(name: str) -> None:
            with no_torch_function(), no_dispatch_modes():
                value = self._load(name, pickles[name], trainer, shares.device)
                is_tracked = len(pickles[name]) <= _SMALL_BYTES_MAX and name not in (
                    "args",
                    "state",
                )
                is_copied = is_tracked and not (callable(value) or isinstance(value, Tensor))
                copied = (
                    self._load(name, pickles[name], trainer, shares.device) if is_copied else value
                )
                vars(trainer)[name], originals[name] = value, copied

        logged: dict[str, Any] = {}
        provided = {
            "_unloaded": {name: functools.partial(load, name) for name in pickles},
            "model": model,
            "model_wrapped": model,
            "accelerator": _OneProcess(shares.device),
            "log": lambda logs, start_time=None: logged.update(logs),
        }
        vars(trainer).update(provided)
        versions = [*map(version_of, self._tensors or ())]
        num_items = context.num_items
        count = None if num_items is None else torch.tensor(num_items, device=shares.device)
        with model.register_forward_hook(_in_full_precision):
            loss, metrics = trainer._loss_on_rank(model, inputs, count, shares.sum())
        if not isinstance(shares, DeferredTensor):
            if versions and versions != [*map(version_of, self._tensors or ())]:
                raise _change_refused("a tensor of the trainer")
            for name in vars(trainer).keys() - provided.keys():
                value, original = vars(trainer)[name], originals.get(name, trainer)
                if value is not original and not are_equal(value, original):
                    raise _change_refused(f"self.{name}")
        vars(trainer).clear()  # which would keep the model alive until a collection
        metrics |= {f"log/{name}": value for name, value in logged.items()}
        return loss * context.weight, {context.prefix + k: each for k, each in metrics.items()}

    def _load(self, name: str, pickled: Pickled, trainer: Any, device: torch.device) -> Any:
        if isinstance(pickled, str):
            raise UsageError(f"compute_loss runs on the procs and uses self.{name}, but {pickled}")
        if name in self._large and pickled is self._pickles[name]:
            return self._large[name]
        kinds = set()

        def look_up(reference: tuple[str, Any]) -> Any:
            kind, key = reference
            kinds.add(kind)
            if kind == "tensor":
                return self._tensors_on(device)[key]
            if kind == "trainer":
                return trainer
            return functools.reduce(getattr, filter(None, key.split(".")), trainer.model)

        value = loads(pickled, look_up)
        if name == "args":
            vars(value)["_setup_devices"] = device  # which its `device` gives
        elif isinstance(value, Tensor) and not kinds:
            value = value.to(device)
        if (
            len(pickled) > _SMALL_BYTES_MAX
            and kinds <= {"tensor"}
            and pickled is self._pickles.get(name)
        ):
            self._large[name] = value
        return value

    def _tensors_on(self, device: torch.device) -> list[Tensor]:
        if self._tensors is None:
            stored = self._stored
            tensors = torch.load(stored, "cpu", mmap=True) if isinstance(stored, Path) else stored
            for each in tensors:
                each.data = each.data.to(device)
                each.requires_grad_(False)  # no optimizer of the procs has it
            self._tensors = tensors
        return self._tensors


class _OneProcess:
    """`_OneProcess` is the `accelerator` on a rank, which computes a batch as one process would."""

    num_processes = 1
    process_index = local_process_index = 0
    is_main_process = is_local_main_process = True
    parallelism_config = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def gather(self, value: Any) -> Any:
        # A metric's value would make a trace compute the whole forward pass.
        is_metric = isinstance(value, DeferredTensor) and not value.requires_grad
        return torch.ones_like(value) if is_metric else value

    gather_for_metrics = gather

    def unwrap_model(self, model: nn.Module, **options: Any) -> nn.Module:
        return model

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"compute_loss runs on the procs, whose accelerator has no {name}")


@functools.cache
def _lazy_subclass(kind: type) -> type:
    """Returns a subclass whose objects call `_unloaded[name]` before they give that attribute."""

    def get(self: Any, name: str) -> Any:
        attributes = object.__getattribute__(self, "__dict__")
        if name not in attributes and name in attributes.get("_unloaded", ()):
            attributes["_unloaded"][name]()
        elif name not in attributes and name in _KEPT_HERE:
            raise UsageError(f"compute_loss runs on the procs, which have no self.{name}")
        return object.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": get})


def _change_refused(what: str) -> UsageError:
    return UsageError(
        f"compute_loss changes {what}, but it runs on the procs, so the change would be lost. Give "
        "numbers to self.log, keep state in a buffer of the model, or set it in __init__"
    )


def _in_full_precision(model: nn.Module, args: Any, output: Any) -> Any:
    """Under mixed precision, Accelerate gives a loss the model's results as float32."""
    if not any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return output
    return TensorTree.of(output).map(lambda t: t.float() if t.dtype is torch.bfloat16 else t).open()


def _marks(tensors: list[Tensor]) -> object:
    """Sums up tensors cheaply. The values show a change through `.data`, which has no version."""
    heads = [each.detach().reshape(-1)[:_MARKED_ELEMENTS] for each in tensors]
    return [(id(each), version_of(each)) for each in tensors], checksum(heads)
