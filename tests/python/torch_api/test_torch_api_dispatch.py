"""Torch's private API for modes, operators and settings does what `monarch._torch` expects."""

import logging

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from monarch._torch import dispatch, fake_tensors, operators, settings, tensors

aten = torch.ops.aten


class OperatorLog(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op.overloadpacket)
        return op(*args, **kwargs or {})


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


class Wrapper(torch.Tensor):
    __torch_function__ = dispatch.DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise LookupError(op)


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise LookupError(function)


@pytest.mark.parametrize(
    "context", [dispatch.no_dispatch, dispatch.no_dispatch_modes, tensors.without_dispatch]
)
def test_a_dispatch_mode_can_be_bypassed(context):
    with OperatorLog() as log:
        assert dispatch.dispatch_modes() == [log] and dispatch.count_dispatch_modes() == 1
        with context():
            torch.ones(1)
        torch.zeros(1)
    assert log.seen == [aten.zeros] and dispatch.count_dispatch_modes() == 0


def test_a_wrapper_has_a_layout_and_sees_operators_without_modes():
    wrapper = dispatch.make_wrapper_subclass(
        Wrapper, (2, 3), (1, 2), 4, dtype=torch.int8, device="cpu", storage_size=1 << 60
    )
    assert (wrapper.shape, wrapper.stride(), wrapper.storage_offset()) == ((2, 3), (1, 2), 4)
    assert wrapper.untyped_storage().nbytes() == 1 << 60
    with dispatch.no_dispatch_modes(), pytest.raises(LookupError, match="neg"):
        wrapper.neg()


def test_a_wrappers_layout_is_changed_unseen():
    wrapper, larger = (dispatch.make_wrapper_subclass(Wrapper, (size,)) for size in (2, 9))
    dispatch.set_wrapper_layout(wrapper, larger.untyped_storage(), 1, (2, 4), (4, 1))
    assert (wrapper.shape, wrapper.stride(), wrapper.storage_offset()) == ((2, 4), (4, 1), 1)


def test_torch_function_is_bypassed_for_subclasses_or_for_modes_too():
    tensor = torch.ones(1).as_subclass(Intercepting)
    with FunctionLog() as log:
        with dispatch.no_subclass_torch_function():
            torch.neg(tensor)
        with dispatch.no_torch_function():
            torch.abs(tensor)
    assert log.seen == [torch.neg]


def test_a_function_mode_is_popped_and_pushed_again():
    with FunctionLog() as log:
        assert dispatch.top_function_mode() is log
        assert dispatch.pop_function_mode() is log
        assert dispatch.top_function_mode() is None
        torch.ones(1)
        dispatch.push_function_mode(log)
        torch.zeros(1)
    assert log.seen == [torch.zeros]


def test_autocast_is_bypassed():
    matrix = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with dispatch.no_autocast():
            assert (matrix @ matrix).dtype == torch.float32
        assert (matrix @ matrix).dtype == torch.bfloat16


def test_below_autograd_no_graph_and_no_view_is_tracked():
    leaf = torch.ones(2, requires_grad=True)
    with dispatch.below_autograd():
        view = leaf.view(1, 2)
    assert view.grad_fn is None and tensors.view_base_of(view) is None


def test_public_functions_become_the_private_operators():
    tensor, indices = torch.ones(1), torch.zeros(1, 1, dtype=torch.long)
    tables = [torch.ones(2, 2, requires_grad=flag) for flag in (True, False)]
    with OperatorLog() as log:
        tensor.to(torch.float64)
        tensor.item()
        for table in tables:
            functional.embedding_bag(indices, table)
    assert log.seen[:2] == [operators.TO_COPY, operators.ITEM]
    assert {*operators.EMBEDDING_BAGS} <= {*log.seen}
    assert all(operators.is_embedding_bag(str(op.default)) for op in operators.EMBEDDING_BAGS)
    assert not operators.is_embedding_bag(str(aten.embedding.default))


def test_an_unsafe_view_shares_memory_but_has_no_base():
    tensor = torch.ones(2, requires_grad=True) * 2
    view = operators.UNSAFE_VIEW(tensor, (2,))
    assert view.data_ptr() == tensor.data_ptr() and tensors.view_base_of(view) is None


def test_an_overload_has_a_schema_and_a_native_function():
    schema = operators.schema_of(aten.add_.Tensor)
    assert schema.name == "aten::add_" and len(schema.returns) == 1
    assert schema.arguments[0].alias_info.is_write and schema.arguments[-1].kwarg_only
    assert operators.native_function_of(aten.neg.default)(torch.ones(1)).item() == -1
    for op in aten._foreach_add.List, aten._fused_adamw_.default:
        assert operators.schema_of(op).name.startswith(operators.ELEMENTWISE_LIST_PREFIXES)


def test_composite_operators_are_told_from_those_with_kernels():
    assert operators.is_composite(aten.reshape.default)
    assert not operators.is_composite(aten.mm.default)


def test_a_custom_operator_names_the_module_that_defines_it():
    @torch.library.custom_op("torch_api_test::twice", mutates_args=())
    def twice(tensor: torch.Tensor) -> torch.Tensor:
        return tensor * 2

    assert operators.defining_module_of(torch.ops.torch_api_test.twice.default) == __name__
    assert operators.defining_module_of(aten.mm.default) == "torch"


def test_fake_tensors_infer_shapes_and_refuse_what_needs_values():
    mode = fake_tensors.FakeTensorMode(allow_non_fake_inputs=True)
    fake = fake_tensors.FakeTensor(mode, torch.empty(2, 3, device="meta"), torch.device("cpu"))
    assert (fake @ fake.T).shape == (2, 2) and fake.is_cpu
    for needs_values in fake.nonzero, fake.sum().item:
        with pytest.raises(fake_tensors.DATA_DEPENDENT_ERRORS):
            needs_values()
    with torch.library._scoped_library("torch_api_fake", "DEF") as library:
        library.define("opaque(Tensor tensor) -> Tensor")
        library.impl("opaque", torch.clone, "CPU")
        with pytest.raises(fake_tensors.UNSUPPORTED_ERRORS):
            torch.ops.torch_api_fake.opaque(fake)
    assert isinstance(fake_tensors.FAKE_TENSOR_LOGGER, logging.Logger)


@pytest.mark.parametrize("number", range(len(settings.SETTINGS)))
def test_each_setting_has_its_default_and_takes_it(number):
    setting = settings.SETTINGS[number]
    assert setting.get() == setting.default
    setting.set(setting.default)
    assert setting.get() == setting.default
    if setting.older:
        assert settings.older_setting(setting.older).get() in ("highest", True)


def test_the_settings_follow_the_public_switches(monkeypatch):
    before = [setting.get() for setting in settings.SETTINGS]
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert [setting.get() for setting in settings.SETTINGS] != before
    before = settings.attention_settings()
    with sdpa_kernel(SDPBackend.MATH):
        assert settings.attention_settings() != before
