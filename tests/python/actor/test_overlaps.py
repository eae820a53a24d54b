"""The tensors and arrays of a message share on arrival what they shared in the sender."""

import pickle

import numpy as np
import pytest
import torch
from hosts import Probe
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch._runtime.serialization import pickling


class Marked(torch.Tensor):
    pass


def read_only(array):
    array.flags.writeable = False
    return array


# Each takes a matrix with an even number of columns. The test writes through the first view.
VIEWS = {
    "data": lambda x: [x, x.data],
    "parameters": lambda x: [torch.nn.Parameter(x), torch.nn.Parameter(x.T)],
    "rows": lambda x: [x[1:4], x[3:], x[0]],
    "shifted": lambda x: [x[:, :-1], x[:, 1:]],
    "row and column": lambda x: [x[2], x[:, 3]],
    "one column twice": lambda x: [x[:, 3], x[:, 3]],
    "expanded": lambda x: [x[:, 1], x[:, 1].expand(2, -1), x[0]],
    "other types": lambda x: [x[1:], x.view(torch.uint8)[0, 3:], x.view(torch.uint8).ravel()[5:]],
    "conjugate": lambda x: [x, x.view(torch.complex64).conj()],
    "conjugate column": lambda x: [x[1], x.view(torch.complex64).conj()[:, 1]],
    "subclass": lambda x: [x[1:].as_subclass(Marked), x.T.as_subclass(Marked)],
    "arrays": lambda x: [x.numpy(), x.numpy().T, x.numpy()[::-1, ::2], read_only(x.numpy()[1])],
    "array row and column": lambda x: [x.numpy()[2], x.numpy()[::-1, 3]],
    "array twice": lambda x: [x.numpy(), read_only(x.numpy())],
    "array of dates": lambda x: [x.numpy()[1:], x.numpy().view("M8[s]")],
    "array and tensor": lambda x: [x.numpy()[1:], x],
}


def write_and_read(views):
    with torch.no_grad():
        views[0] += 1000
    return [(type(view), view.dtype, view.tolist()) for view in views]


@pytest.fixture(scope="module")
def probe(spawn_for_module):
    return spawn_for_module(preload=["torch"]).spawn("probe", Probe)


def matrix(rows):
    return torch.arange(rows * 64.0).reshape(rows, 64)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [6, 600])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_write_shows_in_the_other_views_as_it_does_at_home(probe, kind, rows):
    sent = VIEWS[kind](matrix(rows))
    there_and_back = probe.run.call_one(list, sent).get()
    stored = pickle.loads(pickling.dumps(sent))
    expected = write_and_read(sent)
    assert write_and_read(there_and_back) == expected
    assert write_and_read(stored) == expected


def test_a_constructors_arguments_share_and_each_receiver_has_its_own(spawn_procs):
    class Holder(Probe):
        def __init__(self, whole, part):
            whole += 1
            self.seen = float(part.sum())

    whole = np.zeros(100_000)
    holders = spawn_procs({"gpus": 2}).spawn("holders", Holder, whole, whole[::10])
    assert holders.numbers.call().get().values() == [10_000, 10_000]
    assert not whole.any()


def test_arrays_share_across_hosts(shared_cluster, two_workers):
    def write(whole, part):
        whole += 1
        return whole, part

    whole = np.zeros(100_000)
    for whole_back, part in (
        shared_cluster.probes(two_workers).run.call(write, whole, whole[5:]).get().values()
    ):
        whole_back += 1
        assert (part == 2).all()


def test_tied_weights_have_one_storage_and_get_their_own_gradients(probe):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3, bias=False) for _ in range(2)))
    model[1].weight = torch.nn.Parameter(model[0].weight.T)
    (got,) = probe.run.call_one(list, [model]).get()
    assert got[0].weight.is_set_to(got[1].weight.T)
    for each in model, got:
        each(torch.ones(3)).sum().backward()
        torch.optim.SGD(each.parameters(), lr=1).step()
    torch.testing.assert_close(got.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["row and column", "one column twice", "array row and column"])
def test_small_views_do_not_bring_the_storage_between_them(kind):
    large = torch.zeros(1000, 1000)
    assert len(pickling.dumps(VIEWS[kind](large))) < 10_000


def test_views_that_only_interleave_arrive_packed_and_apart(probe):
    columns = probe.run.call_one(list, torch.zeros(4, 5000).unbind(1)).get()
    assert {(each.stride(), each.untyped_storage().nbytes()) for each in columns} == {((1,), 16)}


_slices = st.builds(slice, st.integers(0, 3), st.integers(3, 8), st.sampled_from([1, 2, 3]))


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(_slices, _slices, st.booleans(), st.booleans()), min_size=2, max_size=5))
def test_any_views_of_a_matrix_share_exactly_what_they_did(cuts):
    whole, sent = torch.arange(64.0).reshape(8, 8), []
    for rows, columns, is_transposed, is_array in cuts:
        view = (whole.T if is_transposed else whole)[rows, columns]
        sent.append(view.numpy() if is_array else view)
    got = pickle.loads(pickling.dumps(sent))
    for _ in cuts:
        assert write_and_read(got) == write_and_read(sent)
        got.append(got.pop(0))
        sent.append(sent.pop(0))
