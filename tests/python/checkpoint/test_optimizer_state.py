"""An optimizer's state follows its parameters by name, and loads exactly as it was saved."""

import collections

import pytest
import torch
from stateful import Lookahead
from torch import nn
from torch.testing import assert_close

from monarch._training.optimizer_shards import OptimizerShards
from monarch._training.optimizer_state import load_named_state_dict, named_state_dict


def test_a_named_state_dict_loads_in_another_order_and_without_casts():
    names = {torch.zeros(2, dtype=torch.bfloat16): name for name in "ab"}
    first, second = names
    saving, loading = torch.optim.SGD([first, second]), torch.optim.SGD([second, first])
    moment = torch.tensor([1 + 2**-20, 2.0])
    saving.state[first] = {"kind": "mean", "recent": collections.deque([moment], maxlen=2)}
    load_named_state_dict(loading, named_state_dict(saving, names), names)
    state = loading.state[first]
    assert (state["kind"], state["recent"].maxlen, len(loading.state)) == ("mean", 2, 1)
    assert_close(state["recent"][0], moment, rtol=0, atol=0)


@pytest.mark.parametrize("loads_shards", [False, True])
def test_an_optimizer_that_keeps_master_weights_gets_them_back_unrounded(loads_shards):
    parameters = {"weight": nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))}
    weight, master = parameters["weight"], torch.tensor([1 + 2**-20, 2.0])
    # Only shards look into a wrapper's state_dict.
    make = Lookahead if loads_shards else torch.optim.SGD
    saving, loading = make([weight]), make([weight])
    getattr(saving, "inner", saving).state[weight] = {"copies": (master, [master])}
    if loads_shards:
        shards = OptimizerShards.of([saving], parameters, with_attributes=False)
        shards.load_into([loading], parameters, weight.device)
    else:
        names = {weight: "weight"}
        load_named_state_dict(loading, named_state_dict(saving, names), names)
    loaded = getattr(loading, "inner", loading).state[weight]
    assert_close(loaded, {"copies": (master, [master])}, rtol=0, atol=0)
