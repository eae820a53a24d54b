"""What a remote function or an endpoint gives, as the controller expects it and as it really is."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from monarch._native import TensorRef
from monarch._runtime.serialization.pickling import dumps
from monarch.tensor_engine._arguments import OpaqueRef, Parcel, unpack
from monarch.tensor_engine._controller.process_groups import groups_among
from monarch.tensor_engine._controller.shape_inference import base_of, without_elements
from monarch.tensor_engine._controller.tasks import Output
from monarch.tensor_engine._controller.tensor import Tensor, wrap
from monarch.tensor_engine._layout import Layout

_HELD = torch.Tensor, OpaqueRef


class _Gap:
    """In the place of an output."""


class _Cut(torch.autograd.Function):
    """Otherwise a backward pass would leave out this path without a word."""

    @staticmethod
    def forward(ctx: Any, what: str, result: TensorRef, *arguments: Tensor) -> Tensor:
        ctx.what = what
        return wrap(result)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            f"{ctx.what} ran on the procs, so it has no gradient: give it one with "
            "monarch.grad_function, or detach its arguments"
        )


class Expectation(NamedTuple):
    value: Any  # with a `_Gap` for each output
    outputs: list[Output]
    written: frozenset[int]  # inputs

    @staticmethod
    def of(result: Any, inputs: list[Any], versions: list[int]) -> "Expectation":
        outputs: list[Output] = [
            (Layout.of(leaf), base_of(leaf, inputs))
            if isinstance(leaf, torch.Tensor)
            else (None, -1)
            for leaf in _held_in(result)
        ]
        changed = (n for n, now in enumerate(versions_of(inputs)) if now != versions[n])
        return Expectation(
            pytree.tree_map_only(_HELD, lambda _: _Gap, result), outputs, frozenset(changed)
        )

    def plain_values(self) -> list[Any]:
        """The parts of the result that are neither outputs nor None."""
        leaves = pytree.tree_leaves(self.value)
        return [leaf for leaf in leaves if leaf is not None and leaf is not _Gap]

    def filled(self, what: str, refs: list[TensorRef], arguments: Parcel) -> Any:
        made, groups = iter(refs), groups_among(arguments.parts)
        trained = [each for each in arguments.parts if getattr(each, "requires_grad", False)]

        def fill(leaf: Any) -> Any:
            if leaf is not _Gap:
                return leaf
            if (ref := next(made)).layout:
                is_cut = trained and torch.is_grad_enabled()
                return _Cut.apply(what, ref, *trained) if is_cut else wrap(ref)  # type: ignore[no-untyped-call]
            opaque = OpaqueRef()
            opaque._ref, opaque._groups = ref, groups
            return opaque

        return pytree.tree_map(fill, self.value)


NOTHING = Expectation(None, [], frozenset())


def _held_in(result: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, _HELD)]


def require_plain_values(what: str, result: Any, expected: list[Any]) -> None:
    """The script has gone on with the expected ones."""
    leaves = pytree.tree_leaves(result)
    given = [leaf for leaf in leaves if leaf is not None and not isinstance(leaf, _HELD)]
    if not are_equal(given, expected):
        raise RuntimeError(
            f"{what} gave the values {given!r:.80}, where {expected!r:.80} were expected. Return "
            "them as tensors, or ask for them with .call()"
        )


def are_equal(ones: list[Any], others: list[Any]) -> bool:
    with contextlib.suppress(ValueError):  # from arrays
        if ones == others:
            return True
    return [*map(dumps, ones)] == [*map(dumps, others)]


def versions_of(inputs: list[Any]) -> list[int]:
    return [each._version if isinstance(each, torch.Tensor) else 0 for each in inputs]


@contextlib.contextmanager
def noting_changes(inputs: list[Any]) -> Iterator[None]:
    """An error then also taints the inputs that were changed without a declaration."""
    before = versions_of(inputs)
    try:
        yield
    except BaseException as error:
        changed = [n for n, now in enumerate(versions_of(inputs)) if now != before[n]]
        vars(error)["_changed_inputs"] = changed
        raise


def propagated(propagate: Callable[..., Any], parcel: Parcel) -> Expectation:
    """The parcel has the arguments."""
    with without_elements() as fake:
        inputs = [fake(p._ref.layout) if isinstance(p, Tensor) else p for p in parcel.parts]
        versions = versions_of(inputs)
        args, kwargs = unpack(parcel.data, inputs)
        return Expectation.of(propagate(*args, **kwargs), inputs, versions)


def lent(inputs: list[Any]) -> list[Any]:
    """Users' code may change a tensor's shape or flags, which must not reach the stream's own."""
    return [each.detach() if isinstance(each, torch.Tensor) else each for each in inputs]


def conformed(
    what: str, result: Any, inputs: list[Any], outputs: list[Output], may_be_kept: bool = False
) -> list[Any]:
    """The result's tensors, sharing no memory that the controller does not know of."""
    leaves = _held_in(result) if outputs else []
    may_be_kept |= any(isinstance(each, OpaqueRef) for each in (*inputs, *leaves))
    if len(leaves) != len(outputs):
        raise RuntimeError(f"{what} gave {len(leaves)} tensors, where {len(outputs)} were expected")
    made: list[Any] = []
    for leaf, (layout, base) in zip(leaves, outputs, strict=True):
        if layout is None and not isinstance(leaf, OpaqueRef):
            raise TypeError(f"{what} gave a tensor, where an OpaqueRef was expected")
        if layout is not None:
            leaf = layout.impose_on(leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, what)
            if base < 0 and (may_be_kept or base_of(leaf, inputs + made) >= 0):
                leaf = layout.empty(leaf.device).copy_(leaf)
        made.append(leaf)
    return made
