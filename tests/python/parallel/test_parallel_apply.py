"""The functions that apply a plan to a block, which `parallelize` and `split` both use."""

import pytest
import torch
from torch import nn

from monarch.parallel._activation_checkpoint import apply_recompute, is_recomputing
from monarch.parallel._fsdp import unaliased
from monarch.parallel._model.busy_timer import BusyTimer
from monarch.parallel._tensor_parallel.apply import apply_tensor_parallel
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup, TPTensor


class Logging(nn.Linear):
    """It notes, for each call, whether that was a recomputation."""

    def __init__(self):
        super().__init__(2, 2)
        self.calls = []

    def forward(self, x):
        self.calls.append(is_recomputing())
        return super().forward(x).tanh()


@pytest.mark.parametrize(
    ("only_while_training", "is_training", "calls"),
    [(False, False, [False, True]), (True, True, [False, True]), (True, False, [False])],
)
def test_a_recomputed_block_runs_again_in_the_backward_pass(
    only_while_training, is_training, calls
):
    block = Logging().train(is_training)
    x = torch.randn(3, 2)
    (expected,) = torch.autograd.grad(block(x).sum(), block.weight)
    block.calls.clear()
    apply_recompute(block, only_while_training=only_while_training)
    block(x).sum().backward()
    assert block.calls == calls
    assert torch.equal(block.weight.grad, expected)


class EqualRanks(TPGroup):
    """This is the first of two ranks that have the same shards."""

    def __init__(self):
        super().__init__(None, 0, 2, BusyTimer(torch.device("cpu")))

    def _all_reduce(self, tensor):
        tensor.mul_(2)

    def _all_gather(self, gathered, own):
        gathered.copy_(own.repeat(2))


def test_a_split_block_sees_full_shapes_and_returns_full_tensors():
    layer = nn.Linear(4, 3, bias=False)
    block, shard = nn.Sequential(layer), layer.weight
    seen = []
    layer.register_forward_pre_hook(lambda module, args: seen.append(module.weight))
    assert apply_tensor_parallel(block, {(layer, "weight"): ShardSpec("0.weight", 0)}, EqualRanks())
    x = torch.randn(5, 4)
    result = block(x)
    assert isinstance(seen[0], TPTensor) and seen[0].shape == (6, 4)
    assert type(result) is torch.Tensor and layer.weight is shard
    torch.testing.assert_close(result, x @ shard.repeat(2, 1).T)
    assert layer(x).shape == (5, 6)  # as when the model's own checkpoint calls it again


def test_a_block_without_split_weights_is_left_as_it_is():
    block, other = nn.Linear(2, 2), nn.Linear(2, 2)
    shard_specs = {(other, "weight"): ShardSpec("other.weight", 0)}
    assert not apply_tensor_parallel(block, shard_specs, EqualRanks())
    assert "forward" not in vars(block)


def test_a_hook_on_a_sharded_block_s_result_survives_a_change_in_place():
    base = torch.ones(4, requires_grad=True) * 2
    (result,) = unaliased([base.view(2, 2)])
    gradients = []
    result.register_hook(gradients.append)
    result.mul_(3).sum().backward()
    assert result.data_ptr() == base.data_ptr()
    assert [each.tolist() for each in gradients] == [[[3, 3], [3, 3]]]
