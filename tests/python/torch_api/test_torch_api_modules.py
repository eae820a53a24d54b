"""Torch's private API for modules, optimizers and loaders does what `monarch._torch` expects."""

import collections
import importlib

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.optim import optimizer as torch_optimizer
from torch.utils.data import DataLoader

from monarch._torch import dataloader, dynamo, modules, optimizers, state_dicts


def hook(*args, **kwargs):
    pass


def count_in(dicts):
    return sum(len(each) for each in dicts)


def test_writing_to_a_modules_dicts_changes_its_attributes():
    norm = nn.BatchNorm1d(2)
    assert modules.parameter_dict(norm) is getattr(norm, modules.PARAMETERS)
    assert modules.buffer_dict(norm) is getattr(norm, modules.BUFFERS)
    tensor = torch.zeros(2)
    modules.parameter_dict(norm)["weight"] = modules.buffer_dict(norm)["running_var"] = tensor
    assert norm.weight is tensor and norm.running_var is tensor
    assert modules.child_dict(nn.Sequential(norm)) == {"0": norm}


def test_a_module_is_constructed_only_after_its_init():
    assert modules.is_constructed(nn.Module())
    assert not modules.is_constructed(object.__new__(nn.Module))


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_says_whether_it_is_persistent(persistent):
    module = nn.Module()
    module.register_buffer("table", torch.zeros(1), persistent=persistent)
    assert modules.is_persistent_buffer(module, "table") == persistent


def test_batch_norms_have_a_base_of_their_own():
    kinds = nn.BatchNorm2d, nn.SyncBatchNorm, nn.LazyBatchNorm1d, nn.InstanceNorm1d
    assert [issubclass(kind, modules.BatchNormBase) for kind in kinds] == [True, True, True, False]


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_forward_hooks_are_found_by_their_handles(kind):
    module = nn.Module()
    assert not modules.has_forward_hooks(module)
    handle = getattr(module, f"register_{kind}_hook")(hook, with_kwargs=True)
    assert modules.has_forward_hooks(module)
    assert modules.forward_hook_dict(module) == ({handle.id: hook} if kind == "forward" else {})
    found = [
        (vars(module)[hooks], vars(module)[flags])
        for hooks, flags in modules.FORWARD_HOOK_REGISTRIES.items()
    ]
    assert ({handle.id: hook}, {handle.id: True}) in found


def test_all_that_a_call_depends_on_is_in_the_dicts():
    module = nn.PReLU()
    module.child = nn.Module()
    module.register_buffer("table", torch.zeros(1))
    for kind in "forward", "forward_pre", "full_backward", "full_backward_pre":
        getattr(module, f"register_{kind}_hook")(hook)
    assert [*map(len, modules.dicts_used_by_call(module))] == [1] * 7


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_global_module_hooks_are_found(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    before = count_in(modules.GLOBAL_MODULE_HOOKS)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(hook):
        assert count_in(modules.GLOBAL_MODULE_HOOKS) == before + 1


def test_an_overridden_call_runs_outside_the_hooks():
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, result: [*result, "hook"])
    default = modules.default_call_of(module)
    assert not modules.has_call_override(module)
    modules.override_call(module, lambda log: [*default(log), "override"])
    assert modules.has_call_override(module) and module([]) == ["hook", "override"]
    modules.override_call(module, None)
    assert module([]) == ["hook"]
    module.compile(backend="eager")
    assert vars(module)[modules.CALL_OVERRIDE] is not None


def test_a_compiled_module_is_unwrapped():
    module = nn.Linear(1, 1)
    compiled = torch.compile(module, backend="eager")
    assert isinstance(compiled, dynamo.compiled_module_type())
    assert dynamo.uncompiled(compiled) is module and dynamo.uncompiled(module) is module
    assert importlib.import_module(dynamo.DYNAMO_MODULE).OptimizedModule is type(compiled)


def test_the_compiler_gives_up_with_its_own_error():
    def fail(graph, inputs):
        raise ValueError

    with pytest.raises(dynamo.compiler_error_type()):
        torch.compile(lambda tensor: tensor + 1, backend=fail)(torch.ones(1))


def test_the_compiler_skips_a_package_that_it_must_never_trace(tmp_path, monkeypatch):
    (tmp_path / "never_traced").mkdir()
    (tmp_path / "never_traced/__init__.py").write_text("def add(tensor): return tensor + 1")
    monkeypatch.syspath_prepend(tmp_path)
    add = importlib.import_module("never_traced").add
    dynamo.never_trace("never_traced")
    with pytest.raises(dynamo.compiler_error_type(), match="skip"):
        torch.compile(lambda tensor: add(tensor), backend="eager", fullgraph=True)(torch.ones(1))


def test_the_compiler_traces_the_access_to_a_modules_parameters():
    module = nn.Linear(1, 1)
    compiled = torch.compile(
        lambda: modules.parameter_dict(module)["bias"] + 1, backend="eager", fullgraph=True
    )
    assert compiled() == module.bias + 1


def test_wrappers_put_known_parts_into_names():
    wrapped = torch.compile(checkpoint_wrapper(nn.Linear(1, 1)), backend="eager")
    *_, (path, _) = wrapped.named_modules()
    assert {*path.split("."), FSDP_WRAPPED_MODULE} == state_dicts.WRAPPER_NAMES
    for name in state_dicts.WRAPPER_HOOK_MODULES:
        importlib.import_module(name)


@pytest.mark.parametrize(
    "kind", ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"]
)
def test_the_hooks_of_saving_and_loading_are_found(kind):
    module = nn.Module()
    assert not state_dicts.has_state_dict_hooks(module)
    getattr(module, f"register_{kind}_hook")(hook)
    assert state_dicts.has_state_dict_hooks(module)
    dicts = state_dicts.load_hook_dicts if "load" in kind else state_dicts.save_hook_dicts
    [registered] = [each for some in dicts(module) for each in some.values()]
    assert state_dicts.unwrap_hook(registered) is hook


def test_saving_and_loading_go_through_the_known_methods():
    module, calls = nn.Module(), []
    for name in *state_dicts.SAVE_METHODS, *state_dicts.LOAD_METHODS:

        def logged(*args, name=name):
            calls.append(name)
            return getattr(nn.Module, name)(module, *args)

        setattr(module, name, logged)
    module.load_state_dict(module.state_dict())
    assert calls == [*state_dicts.SAVE_METHODS, *state_dicts.LOAD_METHODS]


def test_extra_state_has_a_known_key():
    class Stateful(nn.Module):
        def get_extra_state(self):
            return 1

    assert Stateful().state_dict() == {state_dicts.EXTRA_STATE: 1}


def test_metadata_tells_a_module_which_version_it_loads():
    norm, seen = nn.BatchNorm1d(1), []
    metadata = state_dicts.metadata_of(norm.state_dict())
    assert metadata == {"": state_dicts.default_metadata(norm)} == {"": {"version": 2}}
    state = collections.OrderedDict(norm.state_dict())
    assert state_dicts.metadata_of(state) is None
    state_dicts.set_metadata(state, {"": {"version": 7}})
    norm.register_load_state_dict_pre_hook(lambda *args: seen.append(args[3]["version"]))
    norm.load_state_dict(state)
    assert seen == [7]


def test_a_scheduler_leaves_its_marks_on_the_optimizer():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert not optimizers.has_scheduler(optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizers.has_scheduler(scheduler.optimizer)
    before = {*vars(optimizer)}
    optimizer.step()
    assert {*vars(optimizer)} - before == {optimizers.STEPPED_FLAG}


@pytest.mark.parametrize("when", ["pre", "post"])
def test_an_optimizers_own_hooks_and_the_global_ones_are_found(when):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    getattr(optimizer, f"register_step_{when}_hook")(hook)
    assert count_in(optimizers.step_hook_dicts(optimizer)) == 1
    before = count_in(optimizers.GLOBAL_OPTIMIZER_HOOKS)
    with getattr(torch_optimizer, f"register_optimizer_step_{when}_hook")(hook):
        assert count_in(optimizers.GLOBAL_OPTIMIZER_HOOKS) == before + 1


def test_a_loaders_index_sampler_gives_batches_if_it_makes_any():
    assert [*dataloader.index_sampler_of(DataLoader(range(3), 2))] == [[0, 1], [2]]
    assert [*dataloader.index_sampler_of(DataLoader(range(3), None))] == [0, 1, 2]


def test_a_loaders_iteration_is_reached_below_a_subclass():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    loader = Doubling(range(3), None)
    assert dataloader.has_own_iteration(loader) and not dataloader.has_own_iteration(DataLoader([]))
    assert [*dataloader.new_iterator(loader)] == [0, 1, 2]
    dataloader.replace_new_iterator(loader, lambda: iter([5]))
    assert [*loader] == [10]


def test_a_loader_with_persistent_workers_forgets_its_iterator():
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    for first in 5, 6:
        dataloader.replace_new_iterator(loader, lambda first=first: iter([first]))
        dataloader.forget_iterator(loader)
        assert [*loader] == [first]
