"""These tests cover extents, points, strided slices, shapes, and the views of every mesh."""

import pickle
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import monarch
from monarch import NDSlice, Shape
from monarch.actor import Extent, Point, ValueMesh

EXTENT = Extent(["hosts", "gpus"], [2, 4])

examples = settings(deadline=None, database=None)
all_sizes = st.dictionaries(st.sampled_from("abcd"), st.integers(1, 6), min_size=1)
bounds = st.none() | st.integers(-8, 8)
ranges = st.builds(slice, bounds, bounds, st.none() | st.integers(1, 3))


def dense_shape(**sizes):
    return Shape(list(sizes), NDSlice.new_row_major(list(sizes.values())))


def numbered(**sizes):
    """A mesh and an array of the same sizes, both holding 0, 1, 2, ..."""
    shape = dense_shape(**sizes)
    array = np.arange(len(shape)).reshape(list(sizes.values()))
    return ValueMesh(shape, list(range(len(shape)))), array


def assert_same(mesh, labels, array):
    assert list(mesh.sizes.items()) == list(zip(labels, array.shape, strict=True))
    assert mesh.values() == array.ravel().tolist()
    for point, value in mesh.items():
        assert value == array[tuple(point[label] for label in labels)]


def indices(size):
    """Integers and slices that select something from a dimension."""
    return st.integers(0, size - 1) | ranges.filter(lambda chosen: range(size)[chosen])


def draw_view(data, mesh, array):
    """The same random selection from the mesh and from the array."""
    optional = {label: indices(size) for label, size in mesh.sizes.items()}
    chosen = data.draw(st.fixed_dictionaries({}, optional=optional))
    labels = [label for label in mesh.sizes if not isinstance(chosen.get(label), int)]
    index = tuple(chosen.get(label, slice(None)) for label in mesh.sizes)
    return mesh.slice(**chosen), labels, np.asarray(array[index])


def test_an_extent_maps_labels_to_sizes_in_order():
    assert monarch.Extent is Extent
    assert (EXTENT.labels, EXTENT.sizes, EXTENT.nelements) == (["hosts", "gpus"], [2, 4], 8)
    assert (len(EXTENT), list(EXTENT), list(EXTENT.keys())) == (2, EXTENT.labels, EXTENT.labels)
    assert dict(EXTENT) == dict(**EXTENT) == {"hosts": 2, "gpus": 4}
    assert str(EXTENT) == "{hosts: 2, gpus: 4}"
    assert Extent([], []).nelements == 1


def test_a_point_maps_labels_to_row_major_coordinates():
    point = Point(6, EXTENT)
    assert (point.rank, point.extent, point["gpus"], point.size("gpus")) == (6, EXTENT, 2, 4)
    assert (len(point), list(point), list(point.keys())) == (2, EXTENT.labels, EXTENT.labels)
    assert dict(point) == dict(**point) == {"hosts": 1, "gpus": 2}
    assert "gpus" in point and list(point.items()) == [("hosts", 1), ("gpus", 2)]
    assert str(point) == repr(point) == "{'hosts': 1/2, 'gpus': 2/4}"
    assert len(Point(0, Extent([], []))) == 0


def test_sizes_must_match_their_labels_and_a_rank_its_extent():
    with pytest.raises(ValueError):
        Extent(["hosts"], [2, 4])
    with pytest.raises(ValueError):
        Shape(["hosts"], NDSlice.new_row_major([2, 4]))
    with pytest.raises(ValueError):
        Point(8, EXTENT)["gpus"]


@pytest.mark.parametrize("labelled", [EXTENT, Point(0, EXTENT)])
def test_looking_up_an_unknown_label_names_it(labelled):
    with pytest.raises(ValueError, match="cpus"):
        labelled["cpus"]


@pytest.mark.parametrize(
    ("value", "other"),
    [
        (EXTENT, Extent(["gpus", "hosts"], [4, 2])),
        (Point(1, EXTENT), Point(2, EXTENT)),
        (Point(1, EXTENT), Point(1, Extent(["gpus"], [8]))),
        (NDSlice(offset=1, sizes=[2], strides=[3]), NDSlice(offset=0, sizes=[2], strides=[3])),
        (dense_shape(a=2), dense_shape(b=2)),
        (dense_shape(a=2).region, dense_shape(a=3).region),
    ],
)
def test_value_types_pickle_and_compare_by_value(value, other):
    assert pickle.loads(pickle.dumps(value)) == value
    assert value != other


@examples
@given(all_sizes, st.data())
def test_an_ndslice_holds_what_the_same_strides_give_in_numpy(sizes, data):
    index = tuple(data.draw(ranges.filter(range(size).__getitem__)) for size in sizes.values())
    whole = numbered(**sizes)[1]
    view = whole[index]
    strides = [stride // view.itemsize for stride in view.strides]
    members = view.ravel().tolist()
    ndslice = NDSlice(offset=members[0], sizes=list(view.shape), strides=strides)
    assert (ndslice.offset, ndslice.sizes, ndslice.strides) == (members[0], [*view.shape], strides)
    assert (list(ndslice), len(ndslice), ndslice.ndim) == (members, view.size, view.ndim)
    assert ndslice[1:3] == tuple(members[1:3])
    for position, coordinates in enumerate(map(list, np.ndindex(view.shape))):
        member = members[position]
        assert ndslice[position] == ndslice.get(position) == ndslice.nditem(coordinates) == member
        assert (ndslice.index(member), ndslice.coordinates(member)) == (position, coordinates)
    for outsider in set(range(whole.size + 1)) - set(members):
        with pytest.raises(ValueError):
            ndslice.index(outsider)
        with pytest.raises(ValueError):
            ndslice.coordinates(outsider)


def test_an_ndslice_refuses_positions_outside_it():
    ndslice = NDSlice.new_row_major([2, 3])
    with pytest.raises(ValueError):
        ndslice.get(6)
    with pytest.raises(IndexError):
        ndslice[6]
    with pytest.raises(TypeError):
        ndslice[-1]


@pytest.mark.parametrize("strides", [[1, 1], [2, 1], [3]])
def test_a_layout_that_repeats_a_member_or_lacks_a_stride_is_refused(strides):
    with pytest.raises(ValueError):
        NDSlice(offset=0, sizes=[2, 3], strides=strides)


def test_equal_ndslices_hash_alike():
    assert NDSlice.new_row_major([2, 3]) in {NDSlice(offset=0, sizes=[2, 3], strides=[3, 1])}


def test_from_list_finds_the_longest_runs():
    assert [list(run) for run in NDSlice.from_list([7, 8, 20, 22, 24])] == [[7, 8], [20, 22, 24]]


@examples
@given(st.sets(st.integers(0, 40)).map(sorted))
def test_from_list_covers_exactly_the_list(ranks):
    assert [rank for run in NDSlice.from_list(ranks) for rank in run] == ranks


def test_a_shape_is_an_ndslice_with_labels():
    shape = dense_shape(a=2, b=3)
    assert (shape.labels, shape.ndslice) == (["a", "b"], NDSlice.new_row_major([2, 3]))
    assert (shape.extent, len(shape), str(shape)) == (Extent(["a", "b"], [2, 3]), 6, "{a=2,b=3}")
    assert shape.coordinates(5) == {"a": 1, "b": 2}
    assert list(shape.index(a=1, b=0).ranks()) == [3]
    assert (Shape.unity().labels, len(Shape.unity())) == ([], 1)


@examples
@given(all_sizes, st.data())
def test_at_and_select_agree_with_numpy(sizes, data):
    shape, array = dense_shape(**sizes), numbered(**sizes)[1]
    for label, size in sizes.items():
        index = data.draw(indices(size))
        array = array[(slice(None),) * shape.labels.index(label) + (index,)]
        shape = shape.at(label, index) if isinstance(index, int) else shape.select(label, index)
        assert (shape.extent.sizes, list(shape.ranks())) == ([*array.shape], array.ravel().tolist())


@pytest.mark.parametrize(
    ("label", "index", "error"),
    [("z", 0, ValueError), ("a", 2, ValueError), ("a", -1, OverflowError)],
)
def test_at_refuses_what_the_shape_lacks(label, index, error):
    with pytest.raises(error):
        dense_shape(a=2).at(label, index)


def test_a_region_maps_base_ranks_to_points_of_the_view():
    shape = dense_shape(a=2, b=4).select("b", slice(2, 4))
    region = shape.region
    assert (region.labels, region.slice(), region.as_shape()) == (["a", "b"], shape.ndslice, shape)
    assert region.point_of_base_rank(6) == Point(2, shape.extent)
    with pytest.raises(ValueError):
        region.point_of_base_rank(5)
    assert EXTENT.region == dense_shape(hosts=2, gpus=4).region


def test_views_of_a_huge_shape_do_not_visit_its_members():
    start = time.process_time()
    view = dense_shape(a=10**6, b=10**6, c=10**6).at("a", 5).select("b", slice(1, None, 2))
    last = 6 * 10**12 - 1
    assert len(view) == view.extent.nelements == 5 * 10**11
    assert (view.ndslice[len(view) - 1], view.ndslice.index(last)) == (last, len(view) - 1)
    assert view.region.point_of_base_rank(last).rank == len(view) - 1
    assert pickle.loads(pickle.dumps(view)) == view
    assert time.process_time() - start < 1


@examples
@given(all_sizes, st.data())
def test_slices_of_slices_agree_with_numpy(sizes, data):
    mesh, array = numbered(**sizes)
    for _ in range(3):
        mesh, labels, array = draw_view(data, mesh, array)
        assert_same(mesh, labels, array)


@examples
@given(all_sizes, st.data())
def test_splitting_any_view_agrees_with_reshape(sizes, data):
    mesh, labels, array = draw_view(data, *numbered(**sizes))
    for axis, (label, size) in enumerate(mesh.sizes.items()):
        inner = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
        known = data.draw(st.sampled_from([{"inner": inner}, {"outer": size // inner}]))
        assert_same(
            mesh.split(**{label: ("outer", "inner")}, **known),
            [*labels[:axis], "outer", "inner", *labels[axis + 1 :]],
            array.reshape(*array.shape[:axis], -1, inner, *array.shape[axis + 1 :]),
        )


@examples
@given(all_sizes, st.data())
def test_renaming_any_view_changes_only_its_labels(sizes, data):
    mesh, labels, array = draw_view(data, *numbered(**sizes))
    names = {label: label.upper() for label in labels if data.draw(st.booleans())}
    assert_same(mesh.rename(**names), [names.get(label, label) for label in labels], array)


@examples
@given(all_sizes, st.data())
def test_flatten_agrees_with_ravel_or_refuses_a_view_with_gaps(sizes, data):
    mesh, _, array = draw_view(data, *numbered(**sizes))
    if not array.flags.c_contiguous:
        with pytest.raises(ValueError):
            mesh.flatten("all")
    elif 1 not in array.shape:  # numpy ignores the stride of a dimension of size 1
        assert_same(mesh.flatten("all"), ["all"], array.ravel())


@pytest.mark.parametrize(
    ("operation", "arguments", "error"),
    [
        ("slice", {"cpus": 0}, TypeError),
        ("slice", {"gpus": 8}, IndexError),
        ("slice", {"gpus": -1}, IndexError),
        ("slice", {"gpus": slice(3, 3)}, ValueError),
        ("slice", {"gpus": slice(8, 12)}, ValueError),
        ("slice", {"gpus": slice(None, None, -1)}, ValueError),
        ("split", {"gpus": ("x", "y")}, ValueError),
        ("split", {"gpus": ("x", "y"), "x": 3}, ValueError),
        ("split", {"gpus": ("x", "y"), "x": 2, "y": 2}, ValueError),
        ("split", {"gpus": ("x", "hosts"), "x": 2}, ValueError),
        ("split", {"gpus": ("x", "y"), "x": 2, "z": 2}, ValueError),
        ("split", {"gpus": "xy", "x": 2}, ValueError),
        ("rename", {"gpus": "hosts"}, ValueError),
        ("rename", {"cpus": "x"}, ValueError),
        ("size", {"dim": "cpus"}, KeyError),
    ],
)
def test_an_impossible_view_raises(operation, arguments, error):
    mesh, _ = numbered(hosts=2, gpus=8)
    with pytest.raises(error):
        getattr(mesh, operation)(**arguments)


def test_rename_can_swap_labels():
    mesh, array = numbered(a=2, b=3)
    assert_same(mesh.rename(a="b", b="a"), ["b", "a"], array)


def test_a_mesh_reports_its_sizes():
    mesh, _ = numbered(a=2, b=3, c=4)
    assert (len(mesh), mesh.size(), mesh.size("b"), mesh.size(["a", "c"])) == (24, 24, 3, 8)
    assert mesh.extent == Extent(["a", "b", "c"], [2, 3, 4])
