"""This module cuts any `forward` into pipeline stages, without rewriting it.

Every stage calls the model from its start. A stage logs the result of each block, and of each of
torch's functions between blocks that depends on a weight. At the next stage's first block it stops,
and sends the log with the tensors that are still needed. That stage takes its results from the log
until it reaches the same point. Each stage computes for itself what depends only on the inputs,
such as a mask.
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
from monarch._torch.dispatch import pop_function_mode, push_function_mode, top_function_mode
from monarch._torch.tensors import version_of
from monarch._training.tensor_tree import dumps, loads
from monarch.parallel._deferred_init.recorder import notes_of
from monarch.parallel._model.wrapper_tensor import (
    METADATA,
    is_placeholder,
    name_of,
    placeholder,
    tensors_in,
)

# The stages' generators differ, so the results of these functions are logged too.
_RANDOM = re.compile(
    r"rand.*|.*dropout.*|(bernoulli|exponential|multinomial|normal|poisson|uniform|rrelu)_?"
    r"|gumbel_softmax|_standard_gamma|_sample_dirichlet"
)
_PLAIN = type(None), bool, int, float, str

#: A key identifies a logged tensor across calls of the model: the latest block, the number of
#: tensors logged since that began, and the name of the function that gave it.
TensorKey = tuple[int, int, str]


class LoggedTensor(NamedTuple):
    """This describes a tensor in the log, so that a later stage can make a placeholder for it."""

    key: TensorKey
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool


#: An entry of the log has the name of a call; its result, as the number of a logged tensor or as a
#: pickle; and for each operand that it changed in place, that operand's position and number.
LogEntry = tuple[str, int | bytes, list[tuple[int, int]]]


@dataclass
class StageActivations:
    """This is what one stage sends to the next: the log, and the tensors that are still needed."""

    log: list[LogEntry] = field(default_factory=list)
    logged_tensors: list[LoggedTensor] = field(default_factory=list)
    #: The values, by their index in `logged_tensors`.
    tensors: dict[int, Tensor] = field(default_factory=dict)


class _EndOfStage(BaseException):
    """This ends the model's call at the end of a stage. The model might catch an `Exception`."""


class StageSplitter(TorchFunctionMode):
    """This mode runs one stage's share of one call of the model.

    `unneeded` has, for a block, the tensors that nothing uses from there on. A buffer that code
    between blocks has changed is sent all the same, to update the later stages' copies.
    """

    def __init__(
        self,
        blocks: range,
        device: torch.device,
        arrived: StageActivations | None = None,
        unneeded: Mapping[int, Collection[TensorKey]] | None = None,
        is_buffer: Callable[[Tensor], bool] = lambda tensor: False,
    ) -> None:
        super().__init__()
        #: The latest block, and whether the model is inside it.
        self.block = -1
        self.is_inside = False
        arrived = arrived or StageActivations()
        self.activations = StageActivations(list(arrived.log), list(arrived.logged_tensors))
        #: The logged tensors that the model still refers to, by number.
        self.living: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.blocks = blocks
        self._device = device
        self._unneeded = unneeded or {}
        self._is_buffer = is_buffer
        self._arrived = dict(arrived.tensors)
        #: The earlier stages' entries that are still to be replayed, the next one last.
        self._unread = self.activations.log[::-1]
        self._logged_in_block = 0
        #: This tells this call's notes on a tensor from those of earlier calls.
        self._token = object()
        #: These references keep the changed buffers in `living`.
        self._changed_buffers: list[Tensor] = []

    def run(self, call: Callable[[], Any], is_last: bool) -> Any:
        """Calls the model, and returns its result on the last stage.

        On any other stage, `activations` is ready to be sent afterwards.
        """
        try:
            with self:
                result = call()
        except _EndOfStage:
            return None
        if self._unread:
            raise _diverged("its end", self._unread[-1][0])
        if not is_last:
            self._collect_needed(())
        return result

    def call_block(self, index: int, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs this stage's block, replays an earlier stage's, or stops at a later stage's."""
        if self.is_inside:
            return call(*args, **kwargs)
        self.is_inside = True
        is_on_top = top_function_mode() is self
        # The functions inside the block need not go through this mode.
        if is_on_top:
            pop_function_mode()
        try:
            if index >= self.blocks.stop and not self._unread:
                self._collect_needed(self._unneeded.get(index, ()))
                raise _EndOfStage
            if index < self.blocks.start and not self._unread:
                raise _diverged(f"block {index}", "no such call")
            self.block = index
            self._logged_in_block = 0
            return self._run_or_replay(f"block {index}", call, args, kwargs)
        finally:
            self.is_inside = False
            if is_on_top:
                push_function_mode(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_inside or (name := name_of(func)) in METADATA:
            return func(*args, **kwargs)
        if _RANDOM.fullmatch(name) or any(map(self._is_derived, tensors_in(args, kwargs))):
            return self._run_or_replay(name, func, args, kwargs)
        return func(*args, **kwargs)

    def number_of(self, notes: dict[str, Any]) -> int | None:
        """Returns the number of the tensor with these notes, if this call has logged it."""
        token, number = notes.get("logged", (None, None))
        return number if token is self._token else None

    def _is_derived(self, tensor: Tensor) -> bool:
        """Returns whether it is a weight or is logged, so that what it gives is logged too."""
        return isinstance(tensor, nn.Parameter) or self.number_of(notes_of(tensor)) is not None

    def _run_or_replay(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        operands = [*args, *kwargs.values(), *tensors_in(args, kwargs)]
        if self._unread:
            return self._replay(name, operands)
        unlogged = [
            (position, operand, version_of(operand))
            for position, operand in enumerate(operands)
            if isinstance(operand, Tensor) and not self._is_derived(operand)
        ]
        result = function(*args, **kwargs)
        changed = []
        for position, operand, version in unlogged:
            # Batch normalisation changes its running values, but not their versions.
            if version_of(operand) != version or (name == "batch_norm" and operand.dim() == 1):
                changed.append((position, self._log_tensor(operand, name)))
                if self._is_buffer(operand):
                    self._changed_buffers.append(operand)
        positions = {id(each): p for p, each in enumerate(operands) if not isinstance(each, _PLAIN)}

        def persistent_id(value: Any) -> int | None:
            """A negative number stands for an operand, and any other for a logged tensor."""
            if id(value) in positions and not isinstance(value, tuple):
                return -1 - positions[id(value)]
            return self._log_tensor(value, name) if isinstance(value, Tensor) else None

        is_tensor = isinstance(result, Tensor)
        entry = persistent_id(result) if is_tensor else dumps(result, persistent_id)
        assert entry is not None
        self.activations.log.append((name, entry, changed))
        return result

    def _log_tensor(self, tensor: Tensor, name: str) -> int:
        """Returns the tensor's number in the log, to which it is added if it is new."""
        if (known := self.number_of(notes_of(tensor))) is not None:
            return known
        key = self.block, self._logged_in_block, name
        self._logged_in_block += 1
        number = len(self.activations.logged_tensors)
        self.activations.logged_tensors.append(
            LoggedTensor(
                key, tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad
            )
        )
        self._bind(number, tensor)
        notes_of(tensor)["had_autograd"] = torch.is_grad_enabled()
        return number

    def _bind(self, number: int, tensor: Tensor) -> Tensor:
        notes_of(tensor)["logged"] = self._token, number
        self.living[number] = tensor
        return tensor

    def _replay(self, name: str, operands: list[Any]) -> Any:
        logged, entry, changed = self._unread.pop()
        if logged != name:
            raise _diverged(name, logged)
        for position, number in changed:
            if number in self._arrived and self._is_buffer(operands[position]):
                operands[position].data.copy_(self._arrived.pop(number))
                self._changed_buffers.append(operands[position])
            elif number in self._arrived:
                operands[position].copy_(self._arrived.pop(number))
            self._bind(number, operands[position])

        def look_up(number: int) -> Any:
            if number < 0:
                return operands[-1 - number]
            if (known := self.living.get(number)) is not None:
                return known
            if number in self._arrived:
                return self._bind(number, self._arrived.pop(number))
            (_, _, origin), shape, dtype, is_cpu, requires_grad = self.activations.logged_tensors[
                number
            ]
            device = torch.device("cpu") if is_cpu else self._device
            return self._bind(
                number, placeholder(f"a result of {origin}", shape, dtype, device, requires_grad)
            )

        return look_up(entry) if isinstance(entry, int) else loads(entry, look_up)

    def _collect_needed(self, unneeded: Collection[TensorKey]) -> None:
        for number, tensor in sorted(self.living.items()):
            key = self.activations.logged_tensors[number].key
            is_needed = key not in unneeded or self._is_buffer(tensor)
            if is_needed and not is_placeholder(tensor):
                self.activations.tensors[number] = tensor


def _diverged(here: str, there: str) -> UsageError:
    return UsageError(
        f"the model's forward came to {here} on this stage, but to {there} on an earlier one. With "
        "pipeline above 1, no code between blocks may depend on what a block changes in Python"
    )
