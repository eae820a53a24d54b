"""This module gives torch's fake tensors, which infer the layouts of results without any values."""

from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode

#: An operator on fake tensors raises one of these if its result depends on the inputs' values.
DATA_DEPENDENT_ERRORS = (
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
)
#: It raises one of these if there is no rule for the operator or for such a tensor.
UNSUPPORTED_ERRORS = (
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
)
#: Torch logs here each error of an operator on fake tensors, before it raises that error.
FAKE_TENSOR_LOGGER = fake_tensor.log
