"""An offer copies what there is room for, and the reader takes the rest from where it lies."""

import sys

import numpy
import pytest
import torch
from torch import nn

from monarch import rdma
from monarch._torch.state_dicts import loads_by_copying
from monarch._training.equality import are_equal
from monarch._training.tensor_tree import digest
from monarch.ft._rank.offer import Offer, Places, read

CPU = torch.device("cpu")
LARGE = 600, 200  # which is more than is copied without room


def carried(value, sent=None, received=None, room_bytes=0):
    """Returns what a reader gets, the offer, and how many bytes were moved."""
    offer = Offer(value, sent or Places(), room_bytes)
    before = sum(rdma.stats().bytes_by_route.values())
    try:
        copy = read(offer.description, received or Places(), CPU)
    finally:
        offer.withdraw()
    return copy, offer, sum(rdma.stats().bytes_by_route.values()) - before


@pytest.mark.parametrize("room_bytes", [0, 1 << 30])
def test_tensors_of_every_layout_arrive(room_bytes):
    large = torch.randn(LARGE)
    value = {
        "parameter": nn.Parameter(large.clone()),
        "transposed": large.t(),
        "gaps": torch.randn(600, 400)[:, ::2],
        "expanded": torch.randn(200).expand(LARGE),
        "conjugate": torch.randn(LARGE, dtype=torch.complex64).conj(),
        "small": [torch.tensor(3), torch.ones(3, dtype=torch.bfloat16), torch.empty(0, 2)],
        "other": (torch.eye(2).to_sparse(), "text"),
    }
    copy, offer, _ = carried(value, room_bytes=room_bytes)
    assert are_equal(copy, value | {"parameter": large})
    assert copy["transposed"].stride() == (1, 200)
    assert offer.has_loans == (offer.copied_bytes < large.nbytes) == (room_bytes == 0)


def test_weights_are_read_in_place_and_only_once_and_not_if_they_are_frozen_and_equal():
    sent = {name: torch.randn(LARGE) for name in ("trained", "frozen", "average")}
    own = {name: torch.randn(LARGE) for name in sent} | {"frozen": sent["frozen"].clone()}
    received = Places(own)
    value = sent | {"tied": sent["trained"].detach()}
    copy, offer, moved_bytes = carried(value, Places(sent, {"frozen", "average"}), received)
    assert are_equal(copy, value) and are_equal(own, sent) and received.were_written
    assert copy["tied"].data_ptr() == copy["trained"].data_ptr() == own["trained"].data_ptr()
    assert moved_bytes == offer.copied_bytes + 2 * own["trained"].nbytes


def test_a_model_with_its_own_loading_code_is_not_written_behind_its_back():
    model = nn.Sequential(nn.Linear(200, 600), nn.BatchNorm1d(600))
    assert loads_by_copying(model)
    model[0].register_load_state_dict_pre_hook(lambda module, *_: module.reset_parameters())
    assert not loads_by_copying(model)
    sent, own = {"weight": torch.ones(LARGE)}, {"weight": torch.zeros(LARGE)}
    copy, *_ = carried(sent, Places(sent), Places(own, are_writable=False))
    assert copy["weight"].all() and not own["weight"].any()


def test_no_python_runs_for_each_tensor():
    def python_calls(count):
        value = {f"{n}": {"moment": torch.ones(3), "step": torch.tensor(n)} for n in range(count)}
        events = []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            copy, *_ = carried(value)
            assert digest(copy) == digest(value)
        finally:
            sys.setprofile(None)
        return events.count("call")

    few = python_calls(3)
    assert python_calls(3000) < few + 300


def test_a_digest_shows_any_change_of_a_value_or_of_its_place_but_not_of_its_layout():
    ones = torch.ones(7, 9)
    flipped = [ones.clone() for _ in range(ones.numel())]
    for index, each in enumerate(flipped):
        each.view(-1)[index] = -1
    others = [[1, 2], [2, 1], {"a": 1}, {"b": 1}, 1.5, "1.5", None, numpy.ones(2), numpy.zeros(2)]
    values = [ones, -ones, *flipped, *others]
    assert len({digest(each) for each in values}) == len(values)
    assert digest(flipped[1].t().contiguous().t()) == digest(flipped[1])
    assert digest({"a": 1, "b": ones, "c": object()}) == digest({"b": ones, "a": 1})
