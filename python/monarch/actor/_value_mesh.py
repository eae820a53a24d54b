"""This module has the mesh of values that a call to a mesh of actors returns."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from monarch._native import Point, Shape, Slice
from monarch._runtime.mesh_view import MeshView

_R = TypeVar("_R")
_CELL_CHARACTERS_MAX = 200


class ValueMesh(MeshView, Generic[_R]):
    """A value mesh has one value for each member of a mesh. `values` are in row-major order."""

    def __init__(self, shape: Shape, values: Iterable[_R]) -> None:
        self._values = list(values)
        if len(self._values) != len(shape):
            raise ValueError(
                f"expected {len(shape)} values for {shape.extent}, "
                f"but the list contains {len(self._values)}"
            )
        self._shape = Shape(shape.labels, Slice.new_row_major(shape.extent.sizes))

    @classmethod
    def from_indexed(cls, shape: Shape, pairs: Iterable[tuple[int, _R]]) -> "ValueMesh[_R]":
        """Makes one from `(rank, value)` pairs in any order. The last pair for a rank wins."""
        by_rank = dict(pairs)
        for rank in by_rank:
            if not 0 <= rank < len(shape):
                raise ValueError(f"rank {rank} lies outside {shape.extent}")
        return cls(shape, (by_rank[rank] for rank in sorted(by_rank)))

    @staticmethod
    def _over(shape: Shape, values: list[_R]) -> "ValueMesh[_R]":
        """Makes a view whose ranks are indices into `values`, without a copy or a check."""
        mesh: ValueMesh[_R] = object.__new__(ValueMesh)
        mesh._shape = shape
        mesh._values = values
        return mesh

    def _with_shape(self, shape: Shape) -> "ValueMesh[_R]":
        return self._over(shape, self._values)

    def values(self) -> list[_R]:
        return [self._values[rank] for rank in self._shape.ranks()]

    def items(self) -> Iterator[tuple[Point, _R]]:
        extent = self.extent
        return ((Point(rank, extent), value) for rank, value in enumerate(self.values()))

    __iter__ = items

    def item(self, /, **coordinates: int) -> _R:
        """Returns the value at one coordinate for each dimension."""
        if coordinates.keys() != set(self._shape.labels):
            raise KeyError(f"give one index for each of {self.extent}, not {coordinates}")
        return self.slice(**coordinates).get(0)

    def get(self, rank: int) -> _R:
        """Returns the value at a row-major position."""
        if not 0 <= rank < len(self):
            raise ValueError(f"rank {rank} lies outside {self.extent}")
        return self._values[self._shape.ndslice[rank]]

    def __getitem__(self, point: Point) -> _R:
        if not isinstance(point, Point):
            raise TypeError("index a ValueMesh with a Point, or use get(rank) or item(**indices)")
        return self.item(**dict(point.items()))

    def _cell(self, position: int) -> str:
        text = repr(self.get(position))
        return text if len(text) <= _CELL_CHARACTERS_MAX else text[:_CELL_CHARACTERS_MAX] + "…"

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueMesh, (self._shape, self.values())

    def __repr__(self) -> str:
        pairs = "".join(f"\n  {pair!r}" for pair in self.items())
        return f"ValueMesh({self.extent}):{pairs}"
