"""A model that is built on the meta device gets the very values of one that is built as usual."""

import numpy
import pytest
import torch
from torch import nn

from monarch.parallel._deferred_init.deferred_model import DeferredModel

CPU = torch.device("cpu")


class Initialisers(nn.Module):
    def __init__(self):
        super().__init__()
        self.rejecting = nn.Linear(33, 701)
        nn.init.trunc_normal_(self.rejecting.weight, std=1)
        self.streamed = nn.Embedding(300_007, 7)
        self.halves = nn.Embedding(120_001, 9, dtype=torch.bfloat16)
        self.padded = nn.Embedding(10, 4, padding_idx=2)
        self.generator = torch.Generator().manual_seed(5)
        self.own = nn.Parameter(torch.randn(5, 3, generator=self.generator).t_())
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.reseeded = nn.Linear(3, 3)
        self.copied = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2
        )
        self.orthogonal = nn.Linear(8, 8)
        nn.init.orthogonal_(self.orthogonal.weight)
        self.orthogonal.bias.data = torch.tensor([1.0] * 8)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
        self.converted = nn.Conv2d(3, 4, 3).to(torch.float16, memory_format=torch.channels_last)
        self.called = nn.BatchNorm1d(3)
        self.called(torch.randn(4, 3))
        self.rates = torch.rand(3).tolist()
        self.register_buffer("array", torch.from_numpy(numpy.random.rand(4)), persistent=False)
        self.last = nn.LSTM(4, int(torch.randint(3, 9, ())))


def test_any_tensor_of_a_deferred_model_has_its_bits_in_any_order():
    eager = DeferredModel(Initialisers, 3, deferred=False).model
    deferred = DeferredModel(Initialisers, 3)
    expected = dict(eager.named_parameters()) | dict(eager.named_buffers())
    found = dict(deferred.model.named_parameters()) | dict(deferred.model.named_buffers())
    assert found.keys() == expected.keys() and deferred.model.rates == eager.rates
    assert torch.equal(deferred.model.generator.get_state(), eager.generator.get_state())
    for name in reversed(found):
        assert torch.equal(deferred.materialize(found[name], CPU), expected[name]), name
    assert max(len(rows) for _, rows in deferred.rows(found["streamed.weight"])) < 150_000


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_only_the_wanted_rows_of_a_random_weight_are_drawn(dtype):
    def build():
        sizes = [(3001, 1000), (5003, 999), (4096, 1024)]
        return nn.Sequential(*(kind(*size, dtype=dtype) for size in sizes for kind in kinds))

    kinds = nn.Embedding, nn.Linear
    torch.manual_seed(2)
    expected = build()
    deferred = DeferredModel(build, 2)
    for index in 5, 2, 4, 1:
        weight = expected[index].weight
        wanted = range(len(weight) // 2, len(weight) // 2 + 5)
        drawn = set()
        for first, rows in deferred.rows(deferred.model[index].weight, [wanted]):
            assert rows.equal(weight[first : first + len(rows)])
            drawn |= {*range(first, first + len(rows))}
        assert drawn >= {*wanted} and 0 not in drawn
