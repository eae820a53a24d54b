"""A `Batch` is the input of a step, which can be cut into rows. `joined` joins their results."""

import collections
import contextlib
import dataclasses
import types
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._training.tensor_tree import TensorTree

_ATOMS = type(None), bool, int, float, str, bytes, type, types.ModuleType


class RaggedBatchError(UsageError):
    """A batch's tensors do not agree on its rows, so it cannot be cut."""


class Items(tuple[Any, ...]):
    """`Items` is a batch of more than an `x` and a `y`, which only `compute_loss` can take."""


@dataclass
class Batch:
    """A `Batch` holds a model's input `x` and its targets `y`.

    The first dimension of each tensor counts the samples, unless it is 1: then all share it.
    """

    tree: TensorTree
    rows: int
    #: If a collator made it of `rows` samples, how many rows that gave. Such a batch is never cut.
    terms: int | None = None
    #: If it is set, a step's loss is the sum of its batches' losses, each times its weight.
    weight: float | None = None
    #: The paths of the sequences that are as long as the batch, and so may belong to its samples.
    lookalikes: frozenset[str] = frozenset()
    #: A checksum of the paths of its tensors.
    form: int = 0
    #: A whole batch is one micro-batch as it was given, and counts as one row. For a sample, this
    #: is how many such make a step, or -1 if that is not known. It is 0 for any other batch.
    whole: int = 0

    @classmethod
    def of(cls, x: Any, y: Any) -> "Batch":
        tree = TensorTree.of((x, y), _is_array)
        members = [*_members({"x": x, "y": y})]
        arrays = [(path, each) for path, each in members if _is_array(each)]
        sizes = {len(each) for each in tree.leaves if each.ndim}
        rows = max(sizes - {1}, default=1)
        if not sizes or 0 in sizes:
            raise UsageError(
                "a batch needs a tensor with one or more samples in its first dimension"
            )
        if len(sizes - {1}) > 1:
            listing = ", ".join(f"{path} has {len(each)}" for path, each in arrays if each.ndim)
            raise RaggedBatchError(
                f"the first dimension of a batch's tensors must count its samples, but {listing}. "
                "Give one that all samples share a first dimension of 1. For ragged ones, give "
                "parallelize a DataLoader as data, or give step_many a micro-batch for each rank"
            )
        lookalikes = frozenset(
            path for path, each in members if path and rows > 1 and _has_item_for_each(each, rows)
        )
        form = zlib.crc32(repr([path for path, _ in arrays]).encode())
        return cls(tree, rows, lookalikes=lookalikes, form=form)

    @classmethod
    def collated(cls, x: Any, y: Any, samples: int) -> "Batch":
        """Takes what a collator made of so many samples, whatever its shapes are.

        Its `terms` are the rows of `y`, or else of `x`, where the tensors agree on those.
        """
        terms = samples
        for side in (x, y):
            sizes = {len(each) for each in TensorTree.of(side, _is_array).leaves if each.ndim}
            if len(sizes) == 1:
                terms = sizes.pop()
        return cls(TensorTree.of((x, y), _is_array), samples, terms)

    @classmethod
    def ready_made(cls, x: Any, y: Any, per_step: int = -1) -> "Batch":
        """Takes a micro-batch that is never cut, whatever its shapes are."""
        ids = x.get("input_ids") if isinstance(x, Mapping) else None
        batch = cls.collated(x, y, len(ids) if isinstance(ids, Tensor) else 1)
        return dataclasses.replace(batch, rows=1, whole=per_step)

    @classmethod
    def cut_or_whole(cls, x: Any, y: Any) -> "Batch":
        """Takes a batch as `of` does, unless it is ragged. Two tensors alone must agree."""
        if _is_array(x) and _is_array(y):
            return cls.of(x, y)
        with contextlib.suppress(RaggedBatchError):
            batch = cls.of(x, y)
            ids = x.get("input_ids") if isinstance(x, Mapping) else None
            # One row of text may come with many rows of patches, or with its sequences' bounds.
            if not (isinstance(ids, Tensor) and ids.dim() == 2 and len(ids) != batch.rows):
                return batch
        return cls.ready_made(x, y)

    def as_whole(self) -> "Batch":
        whole = self if self.whole else Batch.ready_made(*self.tree.open())
        return dataclasses.replace(whole, weight=self.weight)

    def rows_to_plan(self, procs: int) -> int:
        """Returns how many rows a step has, if this is its sample."""
        return procs if self.whole < 0 else self.whole or self.rows

    def require_clear(self, sample: "Batch") -> None:
        """Refuses a sequence that is as long as the batch, since it may belong to the samples.

        It is known to be shared by all of them if `sample` has one of that length too, though
        `sample` has another number of rows.
        """
        unclear = set(self.lookalikes)
        if unclear and sample.rows > 1:
            x, y = sample.tree.open()
            unclear -= {
                path
                for path, each in _members({"x": x, "y": y})
                if path not in sample.lookalikes and _has_item_for_each(each, self.rows)
            }
        if unclear:
            raise UsageError(
                f"{min(unclear)} is a list as long as the batch, so it is not clear whether to "
                "split it. If so, make it one tensor or array, or give parallelize a DataLoader as "
                "data. If not, give a sample with another number of rows"
            )

    def take(self, first: int, count: int) -> "Batch":
        """Returns `count` rows, as views."""
        if self.whole:
            return self
        assert self.terms is None

        def cut(leaf: Any) -> Any:
            return leaf[first : first + count] if leaf.ndim and len(leaf) == self.rows else leaf

        return Batch(self.tree.map(cut), count)

    def numbers(self) -> list[Any]:
        """Lists its tensors, and its NumPy arrays of numbers."""
        return [e for e in self.tree.leaves if isinstance(e, Tensor) or e.dtype.kind in "biuf"]

    def on(self, device: torch.device) -> tuple[Any, Any]:
        """Returns copies of `x` and `y` on the device, which the model may change."""

        def moved(leaf: Any) -> Any:
            return leaf.detach().to(device, copy=True) if isinstance(leaf, Tensor) else leaf.copy()

        return self.tree.map(moved).open()  # type: ignore[no-any-return]


def unpacked(item: Any) -> tuple[Any, Any]:
    """Returns `x` and `y`, from `(x, y)`, `(x,)` or an `x` that is no tuple or list."""
    if type(item) not in (tuple, list):
        return item, None
    if len(item) not in (1, 2):
        return Items(item), None
    return item[0], item[1] if len(item) == 2 else None


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | numpy.ndarray)


def _members(value: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yields the value and all that its items and its attributes lead to, each with its path."""
    seen = set() if seen is None else seen
    if isinstance(value, _ATOMS) or (id(value) in seen and not _is_array(value)):
        return
    seen.add(id(value))
    yield path, value
    inner: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Mapping):
        inner = value.items()
    elif isinstance(value, list | tuple | collections.deque):
        inner = enumerate(value)
    elif dataclasses.is_dataclass(value):
        inner = ((each.name, getattr(value, each.name)) for each in dataclasses.fields(value))
    elif not (_is_array(value) or callable(value)):
        inner = getattr(value, "__dict__", {}).items()
    for key, member in inner:
        yield from _members(member, f"{path}.{key}".strip("."), seen)


def _has_item_for_each(value: Any, rows: int) -> bool:
    """Tells whether it has `rows` items, unless those are inputs that each have all the samples."""
    if _is_array(value) or isinstance(value, Mapping) or not isinstance(value, Collection):
        return False
    if len(value) != rows:
        return False
    return not any(
        _is_array(each) and each.ndim and len(each) == rows for _, each in _members(value)
    )


def joined(parts: Sequence[tuple[TensorTree, int, float]], row_axes: list[list[int]]) -> Any:
    """Joins the model's results for consecutive rows into the result for all of them.

    Each part has a result, its number of rows and its weight. A scalar tensor becomes the parts'
    weighted mean. `row_axes` lists for each tensor the axes that grew with the sample's rows.
    """
    trees, rows, weights = zip(*parts, strict=True)
    if not all(tree.is_like(trees[0]) for tree in trees):
        raise UsageError(
            "the model's results differ between parts of the batch in more than their tensors, "
            "which they did not for the sample. Return tensors, or give forward one row at a time"
        )
    if len(row_axes) != len(trees[0].leaves):
        row_axes = [[0]] * len(trees[0].leaves)

    def join(axes: list[int], *tensors: Tensor) -> Tensor:
        first = tensors[0]
        if first.dim() == 0:
            terms = (each * weight for each, weight in zip(tensors, weights, strict=True) if weight)
            return sum(terms, first.new_zeros(())) / (sum(weights) or torch.nan)
        if not axes and all(torch.equal(each, first) for each in tensors):
            return first
        sizes = [each.shape[axes[0]] for each in tensors] if len(axes) == 1 else [0] * len(rows)
        if not all(size * rows[0] == sizes[0] * n > 0 for size, n in zip(sizes, rows, strict=True)):
            raise UsageError(
                f"the model gives a tensor of {tuple(first.shape)} for {rows[0]} samples. To be "
                "joined, each result needs one dimension for the samples"
            )
        return torch.cat(tensors, axes[0])

    if len(trees) == 1:
        return trees[0].open()
    leaves = [*map(join, row_axes, *(tree.leaves for tree in trees))]
    return TensorTree(trees[0].skeleton, leaves).open()
