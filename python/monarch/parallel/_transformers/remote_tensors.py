"""This module has parameters and buffers in the controller, whose values are on the procs.

Each fetches its value when something uses it. What is changed in that value goes back to the procs.
"""

import contextlib
import copy
import functools
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._torch import pytree
from monarch._torch.dispatch import make_subclass, no_subclass_torch_function
from monarch._torch.modules import BUFFERS, PARAMETERS
from monarch._torch.tensors import PARAMETER_FLAG, version_of
from monarch._training.resharding import piece_view
from monarch.parallel._model.blocks import registrations_of
from monarch.parallel._model.wrapper_tensor import METADATA, name_of
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state.sharded import source_sharding

#: Calls a function with each rank's engine, and gives the results.
OnRanks = Callable[[Callable[[TrainingEngine], Any]], list[Any]]

_WITHOUT_VALUES = METADATA | {"requires_grad_", "__set__"}
_NO_GRADIENTS = (
    "the gradient of {} is on the procs, where a callback cannot use it. Its norm is in the logs. "
    "For more, register a hook on the parameter in model_init"
)


class RemoteTensor(Tensor):
    """A `RemoteTensor` is on the meta device, but names the CPU, where its value arrives."""

    _remote: tuple["RemoteTensors", str]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = [] if name_of(func) in _WITHOUT_VALUES else pytree.tree_leaves((args, kwargs))
        own = [each for each in leaves if isinstance(each, cls)]
        if not own or own[0]._remote[0].is_meta:
            with no_subclass_torch_function():
                return func(*args, **kwargs or {})
        args, kwargs = pytree.tree_map_only(cls, cls._value, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return next((each for each in own if each._value() is result), result)

    def _value(self) -> Tensor:
        tensors, name = self._remote
        return tensors.value(name)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("meta" if self._remote[0].is_meta else "cpu")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise UsageError(
                f"{self._remote[1]} cannot get another shape or type on the procs: do that in "
                "model_init"
            )
        if value is not self:
            self.detach().copy_(value.detach())

    @property
    def grad(self) -> Tensor | None:
        tensors, name = self._remote
        if tensors.have_gradients and self.requires_grad:
            raise UsageError(_NO_GRADIENTS.format(name))
        return None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.grad is not value:
            raise UsageError(_NO_GRADIENTS.format(self._remote[1]))

    def register_hook(self, hook: Any) -> Any:
        raise UsageError(
            f"the procs would not run a hook on {self._remote[1]}: add it in model_init"
        )

    register_post_accumulate_grad_hook = register_hook

    def _copy(self) -> Tensor:
        value = self.detach().clone()
        return nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self._copy(),)


class RemoteTensors:
    """`RemoteTensors` replaces a model's parameters and buffers, and caches their values."""

    def __init__(self, model: nn.Module, on_ranks: OnRanks) -> None:
        self._on_ranks = on_ranks
        #: Whether a plain process would have gradients at this moment.
        self.have_gradients = False
        #: Whether the tensors act as meta tensors, and fetch nothing.
        self.is_meta = False
        self._tensors: dict[str, Tensor] = {}
        #: What has been fetched, with its checksum at the time.
        self._values: dict[str, tuple[Tensor, int]] = {}
        for kind in (PARAMETERS, BUFFERS):
            for name, places in registrations_of(model, kind).items():
                old = getattr(*places[0])
                meta = torch.empty(old.shape, dtype=old.dtype, device="meta")
                self._tensors[name] = new = make_subclass(RemoteTensor, meta, old.requires_grad)
                vars(new).update(vars(old), _remote=(self, name))
                vars(new)[PARAMETER_FLAG] = kind == PARAMETERS
                vars(new).pop("_notes", None)
                for module, key in places:
                    getattr(module, kind)[key] = new

    def value(self, name: str) -> Tensor:
        if name not in self._values:
            value = self._fetch(name)
            self._values[name] = value, _checksum(value)
        return self._values[name][0]

    def edited(self) -> dict[str, Tensor]:
        """Finds changed values by checksum, as a version misses edits through `.data` or NumPy."""
        values = self._values.items()
        return {name: value for name, (value, before) in values if _checksum(value) != before}

    def send(self) -> None:
        if edited := self.edited():
            self._on_ranks(functools.partial(_store, edited))
            self._values |= {name: (value, _checksum(value)) for name, value in edited.items()}

    def invalidate(self) -> None:
        """Drops the values, which have changed on the procs. Views that the user holds follow."""
        storages = {
            name: weakref.ref(value.untyped_storage()) for name, (value, _) in self._values.items()
        }
        self._values = {}
        for name, reference in storages.items():
            storage = reference()
            if storage is not None:
                new = self._fetch(name)
                if new.nbytes == storage.nbytes():
                    value = new.new_empty(0).set_(storage).view(new.shape).copy_(new)
                    self._values[name] = value, _checksum(value)

    @contextlib.contextmanager
    def without_values(self) -> Iterator[None]:
        """Has the tensors fetch nothing while an optimizer is made, which may allocate state."""
        versions = {name: version_of(each) for name, each in self._tensors.items()}
        self.is_meta = True
        try:
            yield
        finally:
            self.is_meta = False
        for name, each in self._tensors.items():
            if version_of(each) != versions[name]:
                raise UsageError(f"create_optimizer changes {name}: do that in model_init")

    def _fetch(self, name: str) -> Tensor:
        held = [each for each in self._on_ranks(functools.partial(_pieces, name)) if each]
        with torch.inference_mode(False):
            whole = torch.empty(held[0][0], dtype=self._tensors[name].dtype, device="cpu")
            for offset, piece in (each for _, pieces in held for each in pieces):
                piece_view(whole, offset, piece.shape).copy_(piece)
        return whole


def _checksum(value: Tensor) -> int:
    return zlib.crc32(value.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


def _pieces(name: str, engine: TrainingEngine) -> Any:
    """Returns the full shape, and by offset the pieces that this rank is the first to hold."""
    tensor = (engine.partition.shards | engine.partition.buffers()).get(name)
    if tensor is None:
        return None
    weight = engine.layout.analysis.weights.get(name)
    shape = weight.shape if weight else tuple(tensor.shape)
    sharding = source_sharding(engine.layout, (name, "", shape, tensor.dtype))
    pieces = sharding.pieces(engine.rank) if sharding.is_first_holder(engine.rank) else []
    return shape, [(p.offset, piece_view(tensor, p.local_offset, p.size).cpu()) for p in pieces]


def _store(values: dict[str, Tensor], engine: TrainingEngine) -> None:
    stage = engine.partition
    for name in values.keys() & stage.shards.keys():
        for piece in engine.layout.sharding(name).pieces(engine.rank):
            source = piece_view(values[name], piece.offset, piece.size)
            piece_view(stage.shards[name], piece.local_offset, piece.size).copy_(source)
    for name in values.keys() & stage.buffers().keys():
        stage.set_buffer(name, values[name].to(engine.device, copy=True))
