"""Torch's private API for tensors and their storages does what `monarch._torch` expects."""

import collections
import ctypes
import subprocess
import sys

import torch
from torch import nn

from monarch._torch import pytree, storage, tensors
from monarch._torch.dispatch import make_subclass


class Marked(torch.Tensor):
    pass


def test_the_modules_that_every_proc_may_load_do_not_import_torch():
    names = "c10d_status, dtensor, dynamo, fsdp, patches, storage, tensors"
    source = f"import sys; from monarch._torch import {names}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", source], check=True)


def test_the_version_counts_changes_also_through_a_view():
    tensor = torch.zeros(4)
    before = tensors.version_of(tensor)
    tensor[:2].add_(1)
    assert tensors.version_of(tensor) == before + 1


def test_only_a_view_has_a_base():
    tensor = torch.zeros(4)
    assert tensors.view_base_of(tensor[:2]) is tensor and tensors.view_base_of(tensor) is None


def test_a_tensors_gradient_hooks_are_in_two_dicts():
    tensor = torch.zeros(1, requires_grad=True)
    assert tensors.gradient_hook_dicts(tensor) == (None, None)
    tensor.register_hook(abs)
    tensor.register_post_accumulate_grad_hook(print)
    assert [[*each.values()] for each in tensors.gradient_hook_dicts(tensor)] == [[abs], [print]]


def test_a_flag_makes_a_subclass_a_parameter():
    tensor = make_subclass(Marked, torch.zeros(1), True)
    assert type(tensor) is Marked and tensor.requires_grad and tensor.is_leaf
    assert not isinstance(tensor, nn.Parameter)
    setattr(tensor, tensors.PARAMETER_FLAG, True)
    assert isinstance(tensor, nn.Parameter)


def test_autograds_zeros_are_told_from_others():
    assert tensors.is_zero_tensor(torch._efficientzerotensor(2))
    assert not tensors.is_zero_tensor(torch.zeros(2))


def test_the_lazy_flags_change_the_values():
    tensor = torch.tensor([1 + 2j])
    tensors.set_lazy_flags(tensor, True, False)
    assert tensor.clone().item() == 1 - 2j
    tensors.set_lazy_flags(tensor, False, True)
    assert tensor.clone().item() == -1 - 2j


def test_a_backward_pass_holds_the_tensors_that_it_needs():
    factor = torch.ones(2)
    assert not tensors.is_held_by_torch(factor)
    product = factor * torch.ones(2, requires_grad=True)
    assert tensors.is_held_by_torch(factor)
    product.sum().backward()
    assert not tensors.is_held_by_torch(factor)


def test_a_sparse_tensor_has_values_but_no_storage():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    assert tensors.sparse_values(sparse).tolist() == [1, 2]
    assert not tensors.has_storage(sparse) and tensors.has_storage(torch.zeros(1))


def test_a_lazy_clone_shares_memory_until_a_write():
    tensor = torch.zeros(4)
    clone = tensors.lazy_clone(tensor)
    assert tensors.read_only_address(clone) == tensors.read_only_address(tensor)
    tensor.add_(1)
    assert tensors.read_only_address(clone) != tensors.read_only_address(tensor)
    assert not clone.any()


def test_many_tensors_are_zeroed_at_once():
    some = [torch.ones(2), torch.ones(3)]
    tensors.zero_all(some)
    assert not torch.cat(some).any()


def test_many_tensors_are_copied_at_once():
    targets = torch.zeros(2, 2, 3)
    sources = [torch.arange(6.0).view(3, 2).t(), torch.ones(()).expand(2, 3)]
    tensors.copy_all(targets.unbind(), sources)
    assert torch.equal(targets, torch.stack(sources))


def test_a_subclass_is_rebuilt_from_its_plain_tensor_and_its_attributes():
    instance = torch.ones(2).as_subclass(Marked).requires_grad_()
    instance.note = "kept"
    plain = tensors.as_plain_tensor(instance)
    assert type(plain) is torch.Tensor and plain.requires_grad
    assert plain.data_ptr() == instance.data_ptr()
    rebuild, arguments = tensors.reduce_as_subclass(instance, torch.clone, (plain,))
    copy = rebuild(*arguments)
    assert type(copy) is Marked and copy.note == "kept" and copy.tolist() == [1, 1]


def test_a_subclass_with_its_own_pickling_is_recognised():
    assert not tensors.has_own_pickling(Marked) and tensors.has_own_pickling(nn.Parameter)


def test_only_a_gpus_typed_storage_is_reduced_as_a_copy():
    class OnGpu:
        device = collections.namedtuple("Device", "type")("cuda")

        def cpu(self):
            return torch.ones(2).untyped_storage()

    typed = torch.zeros(2)._typed_storage()
    assert tensors.reduce_gpu_storage(typed) is None
    typed._untyped_storage = OnGpu()
    rebuild, arguments = tensors.reduce_gpu_storage(typed)
    assert torch.empty(0).set_(rebuild(*arguments)).tolist() == [1, 1]


def test_views_have_one_storage_id_and_count_as_its_users():
    tensor, other = torch.zeros(4), torch.zeros(4)
    identity = storage.storage_id(tensor.untyped_storage())
    assert identity != storage.storage_id(other.untyped_storage())
    assert storage.use_count(identity) == 2
    view = tensor[1:]
    assert storage.storage_id(view.untyped_storage()) == identity
    assert storage.use_count(identity) == 3


def test_a_typed_storage_gives_its_untyped_one():
    tensor = torch.zeros(2)
    own = tensor.untyped_storage()
    assert storage.untyped(tensor._typed_storage()) is own and storage.untyped(own) is own


def test_guard_words_hold_a_storages_address_and_size():
    own = torch.zeros(25).untyped_storage()
    words = [ctypes.c_size_t.from_address(address) for address in storage.guard_words(own)]
    assert {word.value for word in words} == {own.data_ptr(), 100}
    own.resize_(200)
    assert {word.value for word in words} == {own.data_ptr(), 200}


def test_the_owner_keeps_the_memory_that_a_resized_storage_has_left():
    own = torch.full((4,), 7, dtype=torch.uint8).untyped_storage()
    address = own.data_ptr()
    owner = storage.owner_of_memory(own)
    assert owner is not own and own.data_ptr() == address
    assert storage.storage_id(storage.owner_of_memory(own)) == storage.storage_id(owner)
    own.resize_(0)
    assert ctypes.string_at(address, 4) == bytes([7] * 4)


def test_nested_containers_are_flattened_mapped_and_rebuilt():
    tree = {"a": [1, "x"], "b": (2,)}
    leaves, structure = pytree.tree_flatten(tree)
    assert leaves == pytree.tree_leaves(tree) == [1, "x", 2]
    assert pytree.tree_unflatten(leaves, structure) == tree
    assert pytree.tree_map(lambda leaf: leaf * 2, tree) == {"a": [2, "xx"], "b": (4,)}
    assert pytree.tree_map_only(int, lambda leaf: -leaf, tree) == {"a": [-1, "x"], "b": (-2,)}


def test_discarding_random_words_leaves_the_state_that_drawing_them_does():
    drawing, discarding = (torch.Generator().manual_seed(3) for _ in range(2))
    for count in 1, 622, 1, 624, 625, 100_000:
        torch.rand(count, generator=drawing)
        tensors.discard_random_words(discarding, count)
        assert discarding.get_state().equal(drawing.get_state())
