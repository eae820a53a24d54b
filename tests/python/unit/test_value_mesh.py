"""A ValueMesh holds one value for each member of a mesh."""

import pickle

import pytest

from monarch import NDSlice, Shape
from monarch.actor import Point, ValueMesh

SHAPE = Shape(["hosts", "gpus"], NDSlice.new_row_major([2, 3]))


@pytest.fixture
def letters():
    return ValueMesh(SHAPE, list("abcdef"))


def test_iteration_pairs_values_with_points_of_the_view(letters):
    column = letters.slice(gpus=1)
    pairs = [(Point(0, column.extent), "b"), (Point(1, column.extent), "e")]
    assert list(column) == list(column.items()) == pairs
    assert column.values() == ["b", "e"]


def test_item_takes_one_coordinate_for_each_dimension(letters):
    assert letters.item(gpus=0, hosts=1) == letters.slice(hosts=1, gpus=0).item() == "d"
    with pytest.raises(IndexError):
        letters.item(hosts=2, gpus=0)
    with pytest.raises(KeyError):
        letters.item(hosts=0)
    with pytest.raises(KeyError):
        letters.item(hosts=0, gpus=0, cpus=0)
    with pytest.raises(KeyError):
        letters.slice(hosts=0, gpus=slice(1)).item()


def test_get_takes_a_position_in_the_view(letters):
    assert (letters.get(4), letters.slice(hosts=1).get(0)) == ("e", "d")
    with pytest.raises(ValueError):
        letters.get(6)


def test_a_point_indexes_its_mesh(letters):
    view = letters.slice(gpus=slice(1, 3))
    assert [view[point] for point, _ in view] == list("bcef")


def test_the_values_must_fill_the_shape():
    with pytest.raises(ValueError):
        ValueMesh(SHAPE, list("abc"))


def test_from_indexed_orders_by_rank_and_keeps_the_last_duplicate():
    pairs = [(2, "c"), (0, "old"), (1, "b"), (0, "a")]
    assert ValueMesh.from_indexed(SHAPE.at("hosts", 0), pairs).values() == list("abc")


@pytest.mark.parametrize("ranks", [[0, 2], [0, 1, 2, 3]])
def test_from_indexed_refuses_a_gap_or_a_rank_outside_the_shape(ranks):
    with pytest.raises(ValueError):
        ValueMesh.from_indexed(SHAPE.at("hosts", 0), [(rank, "x") for rank in ranks])


def test_a_view_survives_pickling(letters):
    view = letters.slice(gpus=slice(1, 3))
    assert list(pickle.loads(pickle.dumps(view))) == list(view)


def test_repr_shows_the_extent_and_every_pair(letters):
    assert repr(letters).startswith(f"ValueMesh({letters.extent}):")
    assert all(repr(point) in repr(letters) and repr(v) in repr(letters) for point, v in letters)
