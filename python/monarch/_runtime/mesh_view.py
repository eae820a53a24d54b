"""This module has the operations that every kind of mesh shares, such as slicing."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import SupportsIndex, TypeVar

from monarch._native import Extent, Point, Shape

_V = TypeVar("_V", bound="MeshView")
# A table in a notebook is cut off at these sizes.
_COLUMNS_MAX = 16
_CELLS_MAX = 512


class MeshView:
    """A view gives some members named dimensions. Each operation is local, and makes a new view."""

    _shape: Shape

    def _with_shape(self: _V, shape: Shape) -> _V:
        raise NotImplementedError

    def slice(self: _V, /, **dims: SupportsIndex | builtins.slice) -> _V:
        """An int picks one index and removes the dimension. A slice keeps the dimension."""
        shape = self._shape
        for label, index in dims.items():
            if label not in shape.extent:
                raise TypeError(f"no dimension {label!r} in {self.extent}")
            if isinstance(index, builtins.slice):
                shape = shape.select(label, index)
            elif 0 <= operator.index(index) < shape.extent[label]:
                shape = shape.at(label, operator.index(index))
            else:
                raise IndexError(f"{label}={index} lies outside {self.extent}")
        return self._with_shape(shape)

    def split(self: _V, /, **dims: Sequence[str] | int) -> _V:
        """`split(gpus=("node", "lane"), lane=2)` turns `{gpus: 8}` into `{node: 4, lane: 2}`."""
        parts = {}
        sizes = {}
        for label, value in dims.items():
            if isinstance(value, int):
                if label in self.extent and not any(label in _names(v) for v in dims.values()):
                    raise ValueError(f"{label!r} is a dimension: give the names of its parts")
                sizes[label] = value
            elif isinstance(value, str):
                raise ValueError(f"split {label!r} into a sequence of names, not into {value!r}")
            else:
                parts[label] = list(value)
        return self._with_shape(self._shape.split(parts, sizes))

    def rename(self: _V, /, **names: str) -> _V:
        return self.split(**{old: (new,) for old, new in names.items()})

    def flatten(self: _V, name: str) -> _V:
        """Returns a view with one dimension for all members, which must be contiguous."""
        return self._with_shape(self._shape.flatten(name))

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """Returns the number of members, the size of one dimension, or the product of several."""
        sizes = self.sizes
        labels = list(sizes) if dim is None else dim
        if isinstance(labels, str):
            labels = [labels]
        for label in labels:
            if label not in sizes:
                raise KeyError(f"no dimension {label!r} in {self.extent}")
        return math.prod(sizes[label] for label in labels)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.extent.items())

    @property
    def extent(self) -> Extent:
        return self._shape.extent

    def __len__(self) -> int:
        return len(self._shape)

    def _cell(self, position: int) -> str:
        """Returns what a notebook shows for one member."""
        return str(self._shape.ndslice[position])

    def _repr_html_(self) -> str:
        from html import escape

        title = repr(self).partition(":\n")[0] if len(self) <= _CELLS_MAX else str(self.extent)
        head, *rows = _rows(self._shape, self._cell, _COLUMNS_MAX, _CELLS_MAX // _COLUMNS_MAX)
        lines = ["".join(f"<th>{escape(cell)}</th>" for cell in head)]
        for label, *cells in rows:
            lines.append(
                f"<th>{escape(label)}</th>" + "".join(f"<td>{escape(c)}</td>" for c in cells)
            )
        return (
            f"<table><caption>{escape(title)}</caption><tr>{'</tr><tr>'.join(lines)}</tr></table>"
        )


def _names(value: Sequence[str] | int) -> Sequence[str]:
    return () if isinstance(value, int) else value


def _rows(
    shape: Shape, cell: Callable[[int], str], columns_max: int, rows_max: int
) -> list[list[str]]:
    """Returns a table with headings, and a column for each index of the last dimension."""
    *outer, last = shape.labels or [""]
    width = math.prod(shape.extent.sizes[-1:])
    shown = range(min(width, columns_max))
    more = ["…"] if width > columns_max else []
    rows = [["", *(f"{last}={index}" if last else "" for index in shown), *more]]
    starts = range(0, len(shape), width or 1)
    for first in starts[:rows_max]:
        point = Point(first, shape.extent)
        label = ", ".join(f"{name}={point[name]}" for name in outer)
        rows.append([label, *(cell(first + index) for index in shown), *more])
    if len(starts) > rows_max:
        rows.append(["…"])
    return rows


def table_of(shape: Shape) -> str:
    rows = _rows(shape, lambda position: str(shape.ndslice[position]), len(shape), len(shape))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
