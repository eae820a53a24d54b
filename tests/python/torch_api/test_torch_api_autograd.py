"""Torch's private API for autograd's graph does what `monarch._torch` expects."""

import torch
from torch.nn import functional

from monarch._torch import autograd


def leaf(*shape):
    return torch.ones(*shape, requires_grad=True)


def test_a_backward_pass_knows_its_node_and_the_nodes_number():
    tensor = leaf(2)
    number = autograd.next_sequence_number()
    result = tensor.sum()
    seen = []
    result.grad_fn.register_prehook(
        lambda _: seen.append((autograd.in_backward(), autograd.current_node()))
    )
    result.backward()
    assert seen == [(True, result.grad_fn)]
    assert autograd.sequence_number_of(result.grad_fn) == number
    assert not autograd.in_backward() and autograd.current_node() is None


def test_a_node_has_the_shapes_of_its_results():
    first, _ = leaf(5).split(3)
    assert [[*each.shape] for each in autograd.results_of(first.grad_fn)] == [[3], [2]]


def test_reductions_and_mean_losses_are_recognised():
    mean_loss = functional.mse_loss(leaf(3), torch.zeros(3)).grad_fn
    sum_loss = functional.mse_loss(leaf(3), torch.zeros(3), reduction="sum").grad_fn
    mean, total = leaf(3).mean().grad_fn, leaf(3).sum().grad_fn
    assert all(map(autograd.is_reduction, (mean_loss, sum_loss, mean, total)))
    assert not autograd.is_reduction(leaf(()).sum().grad_fn)
    assert not autograd.is_reduction(leaf(3).neg().grad_fn)
    assert [*map(autograd.is_mean_loss, (mean_loss, sum_loss, mean))] == [True, False, False]
    assert autograd.saved_input(mean_loss).numel() == autograd.saved_element_count(mean) == 3


def test_a_product_and_a_quotient_keep_their_constants():
    constant = torch.tensor(4.0)
    assert autograd.saved_input((constant * leaf(1)).grad_fn) == 4
    assert autograd.saved_other((leaf(1) * constant).grad_fn) == 4
    assert autograd.saved_other((leaf(1) / 4).grad_fn) == 4
    assert autograd.saved_input(leaf(1).neg().grad_fn) is None


def test_cross_entropy_keeps_what_it_divides_by():
    target, weights = torch.tensor([0, 1, -100]), torch.tensor([2.0, 3.0])
    node = autograd.NllLossNode(functional.cross_entropy(leaf(3, 2), target, weights).grad_fn)
    assert node.total_weight == 5 and node.ignore_index == -100
    assert node.target.equal(target) and node.class_weights.equal(weights)
    unweighted = functional.cross_entropy(leaf(3, 2), target).grad_fn
    assert autograd.NllLossNode(unweighted).class_weights is None
