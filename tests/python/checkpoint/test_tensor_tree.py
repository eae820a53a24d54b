"""A tensor tree takes the tensors out of any value, and puts them or others back."""

import types

import torch

from monarch._training.equality import are_equal
from monarch._training.tensor_tree import PackedTree, TensorTree


def test_a_tensor_that_occurs_twice_is_one_leaf():
    shared = torch.ones(2)
    tree = TensorTree.of({"a": shared, "b": types.SimpleNamespace(inner=[shared, 3])})
    doubled = tree.map(lambda each: each * 2).open()
    assert len(tree.leaves) == 1
    assert doubled["a"] is doubled["b"].inner[0] and doubled["a"].tolist() == [2, 2]


def test_trees_are_alike_if_only_their_tensors_differ():
    def tree(size, note):
        return TensorTree.of(types.SimpleNamespace(x=torch.ones(size), notes={note, "b"}))

    assert tree(1, "a").is_like(tree(2, "a"))
    assert not tree(1, "a").is_like(tree(1, "c"))


def test_a_packed_tree_is_a_copy_that_keeps_types_and_strides():
    value = [torch.arange(6.0).view(2, 3).t(), torch.tensor(True), torch.eye(2).to_sparse(), "text"]
    packed = PackedTree.of(value)
    assert are_equal(packed.open(), value)
    assert packed.open()[0].stride() == (1, 3)
    value[0].zero_()
    packed.open(torch.device("cpu"))[0].zero_()
    assert packed.open()[0].sum() == 15
