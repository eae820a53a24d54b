"""Cuts any `forward` into stages, without rewriting it.

Every stage calls the model from its start. A stage logs the result of each block, and of each of
torch's functions between blocks that depends on a weight. At the next stage's first block it stops,
and sends the log with the tensors that are still needed. That stage takes its results from the log
until it reaches the same point. What depends only on the inputs, such as a mask, each computes.
"""

import re
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from monarch._base.errors import UsageError
from monarch._training.tensor_tree import dumps, loads
from monarch.parallel._deferred_init.recorder import notes_of
from monarch.parallel._model.wrapper_tensor import METADATA, name_of, placeholder, tensors_in

# The stages' generators differ, so these count as depending on a weight.
_RANDOM = re.compile(
    r"rand.*|.*dropout.*|(bernoulli|exponential|multinomial|normal|poisson|uniform|rrelu)_?"
    r"|gumbel_softmax|_standard_gamma|_sample_dirichlet"
)
_PLAIN = type(None), bool, int, float, str

#: A logged tensor's block, its place among the tensors logged since, and what gave it.
Key = tuple[int, int, str]


class Slot(NamedTuple):
    key: Key
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool


@dataclass
class StageActivations:
    #: A name; the result, as a slot's number or a pickle; and which operands became which slots.
    log: list[tuple[str, int | bytes, list[tuple[int, int]]]] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    tensors: dict[int, Tensor] = field(default_factory=dict)


class _Cut(BaseException):
    """Not an Exception, which the model might catch."""


class StageSplitter(TorchFunctionMode):
    """For one call of the model. `unneeded` has, by block, what nothing uses from there on.
    A buffer that code between blocks has changed goes on all the same, for later stages' copies."""

    def __init__(
        self,
        blocks: range,
        device: torch.device,
        arrived: StageActivations | None = None,
        unneeded: Mapping[int, Collection[Key]] | None = None,
        is_buffer: Callable[[Tensor], bool] = lambda tensor: False,
    ) -> None:
        super().__init__()
        self.block, self.is_inside = -1, False
        self.activations = (
            StageActivations(list(arrived.log), list(arrived.slots))
            if arrived
            else StageActivations()
        )
        self.living: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._blocks, self._device, self._unneeded = blocks, device, unneeded or {}
        self._arrived = dict(arrived.tensors) if arrived else {}
        self._unread = self.activations.log[::-1]
        self._count, self._token = 0, object()
        self._is_buffer, self._changed_buffers = is_buffer, list[Tensor]()

    def run(self, call: Callable[[], Any], is_last: bool) -> Any:
        """The model's result on the last stage. On another, `parcel` has its tensors afterwards."""
        try:
            with self:
                result = call()
        except _Cut:
            return None
        if self._unread:
            raise _diverged("its end", self._unread[-1][0])
        if not is_last:
            self._pack(())
        return result

    def call_block(self, index: int, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.is_inside:
            return call(*args, **kwargs)
        self.is_inside = True
        is_on_top = torch.overrides._get_current_function_mode() is self  # type: ignore[no-untyped-call]
        if is_on_top:  # the block's own functions need not come by here
            torch.overrides._pop_mode()  # type: ignore[no-untyped-call]
        try:
            if index >= self._blocks.stop and not self._unread:
                self._pack(self._unneeded.get(index, ()))
                raise _Cut
            if index < self._blocks.start and not self._unread:
                raise _diverged(f"block {index}", "no such call")
            self.block, self._count = index, 0
            return self._step(f"block {index}", call, args, kwargs)
        finally:
            self.is_inside = False
            if is_on_top:
                torch.overrides._push_mode(self)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_inside or (name := name_of(func)) in METADATA:
            return func(*args, **kwargs)
        if _RANDOM.fullmatch(name) or any(map(self._is_derived, tensors_in(args, kwargs))):
            return self._step(name, func, args, kwargs)
        return func(*args, **kwargs)

    def number_of(self, notes: dict[str, Any]) -> int | None:
        token, number = notes.get("slot", (None, None))
        return number if token is self._token else None

    def _is_derived(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or self.number_of(notes_of(tensor)) is not None

    def _step(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        operands = [*args, *kwargs.values(), *tensors_in(args, kwargs)]
        if self._unread:
            return self._replay(name, operands)
        own = [
            (place, each, each._version)
            for place, each in enumerate(operands)
            if isinstance(each, Tensor) and not self._is_derived(each)
        ]
        result = function(*args, **kwargs)
        is_norm = name == "batch_norm"  # which leaves its running values' versions as they are
        written = [(p, t) for p, t, old in own if t._version != old or (is_norm and t.dim() == 1)]
        changed = [(place, self._slot(tensor, name)) for place, tensor in written]
        self._changed_buffers += [each for _, each in written if self._is_buffer(each)]
        places = {id(each): p for p, each in enumerate(operands) if not isinstance(each, _PLAIN)}

        def stand_in(value: Any) -> int | None:
            if id(value) in places and not isinstance(value, tuple):
                return -1 - places[id(value)]
            return self._slot(value, name) if isinstance(value, Tensor) else None

        entry = stand_in(result) if isinstance(result, Tensor) else dumps(result, stand_in)
        assert entry is not None
        self.activations.log.append((name, entry, changed))
        return result

    def _slot(self, tensor: Tensor, name: str) -> int:
        if (number := self.number_of(notes_of(tensor))) is None:
            key, self._count = (self.block, self._count, name), self._count + 1
            self.activations.slots.append(
                Slot(key, tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad)
            )
            self._bind(number := len(self.activations.slots) - 1, tensor)
            notes_of(tensor)["had_autograd"] = torch.is_grad_enabled()
        return number

    def _bind(self, number: int, tensor: Tensor) -> Tensor:
        notes_of(tensor)["slot"] = self._token, number
        self.living[number] = tensor
        return tensor

    def _replay(self, name: str, operands: list[Any]) -> Any:
        logged, entry, changed = self._unread.pop()
        if logged != name:
            raise _diverged(name, logged)
        for place, number in changed:
            if number in self._arrived and self._is_buffer(operands[place]):
                operands[place].data.copy_(self._arrived.pop(number))
                self._changed_buffers.append(operands[place])
            elif number in self._arrived:
                operands[place].copy_(self._arrived.pop(number))
            self._bind(number, operands[place])

        def look_up(number: int) -> Any:
            if number < 0:
                return operands[-1 - number]
            if (known := self.living.get(number)) is not None:
                return known
            if number in self._arrived:
                return self._bind(number, self._arrived.pop(number))
            (_, _, origin), shape, dtype, is_cpu, requires_grad = self.activations.slots[number]
            device = torch.device("cpu") if is_cpu else self._device
            return self._bind(
                number, placeholder(f"a result of {origin}", shape, dtype, device, requires_grad)
            )

        return look_up(entry) if isinstance(entry, int) else loads(entry, look_up)

    def _pack(self, unneeded: Collection[Key]) -> None:
        for number, tensor in sorted(self.living.items()):
            is_needed = self.activations.slots[number].key not in unneeded or self._is_buffer(
                tensor
            )
            if is_needed and not hasattr(tensor, "what"):
                self.activations.tensors[number] = tensor


def _diverged(here: str, there: str) -> UsageError:
    return UsageError(
        f"the model's forward came to {here} on this stage, but to {there} on an earlier one. With "
        "pipeline above 1, no code between blocks may depend on what a block changes in Python"
    )
