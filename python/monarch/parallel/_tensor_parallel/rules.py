"""This module has a rule for each torch function that can work on the shards of a `TPTensor`.

A rule computes this rank's shard of the result, and says along which axis that is split. If it
cannot, it raises `NeedsGather` before it has changed anything.
"""

import contextlib
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from monarch._native import mix_seed
from monarch.parallel._model.wrapper_tensor import name_of, tensors_in
from monarch.parallel._tensor_parallel.group import NeedsGather
from monarch.parallel._tensor_parallel.tensor import RULES, SEQUENCE_AXIS, Rule, TPTensor

Keywords = dict[str, Any]


def rule(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the functions whose names are in `names`, separated by spaces."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise NeedsGather


def argument(args: Any, kwargs: Keywords, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def local_operand(tensor: Any, lead: TPTensor, axis: int) -> Any:
    """Returns what this rank needs of an operand, to combine it with the shard of `lead`.

    `axis` counts from the end, as in broadcasting.
    """
    if lead.tp_group.has_split(tensor):
        require((tensor.axis - tensor.dim(), tensor.repeats) == (axis, lead.repeats))
        require(tensor.tp_group.parts == lead.tp_group.parts)
        return tensor.local
    if isinstance(tensor, list | tuple) and tensors_in(tensor, {}):
        return [local_operand(each, lead, axis) for each in tensor]
    if not isinstance(tensor, Tensor):
        return tensor
    tensor = lead.tp_group.copy_to_region(tensor)
    is_broadcast = tensor.dim() < -axis or tensor.shape[axis] <= 1
    return tensor if is_broadcast else lead.tp_group.shard_of(tensor, axis, lead.repeats)


def _lead(args: Any, kwargs: Keywords) -> tuple[TPTensor, int]:
    """Returns the first split operand, and its axis as counted from the end.

    One that context ranks have split comes before all that only tensor ranks have.
    """
    split = (each for each in tensors_in(args, kwargs) if isinstance(each, TPTensor))
    lead = min(split, key=lambda each: type(each) is TPTensor)
    return lead, lead.axis - lead.dim()


def _only_operand(args: Any, kwargs: Keywords) -> TPTensor:
    """Returns the first argument. No other may be split, or need a gradient."""
    require(args and isinstance(args[0], TPTensor))
    others = tensors_in(args[1:], kwargs)
    require(not any(isinstance(each, TPTensor) or each.requires_grad for each in others))
    return args[0]  # type: ignore[no-any-return]


def _on_shards(function: Any, args: Any, kwargs: Keywords, lead: TPTensor, axis: int) -> Any:
    args = [local_operand(each, lead, axis) for each in args]
    return function(
        *args, **{name: local_operand(each, lead, axis) for name, each in kwargs.items()}
    )


def _wrap_results(result: Any, wrap: Callable[[Tensor], Tensor]) -> Any:
    return wrap(result) if isinstance(result, Tensor) else type(result)([*map(wrap, result)])


@contextlib.contextmanager
def own_random_numbers(lead: TPTensor, are_needed: object) -> Iterator[None]:
    """Gives each rank's heads their own dropout mask, while the ranks' generators stay equal."""
    if not (are_needed and lead.tp_group.has_values):
        yield
        return
    seed = mix_seed(int(torch.randint(2**62, (), device="cpu")), lead.tp_group.rank)
    gpus = torch.cuda.default_generators
    generator = gpus[lead.device.index] if lead.is_cuda else torch.default_generator
    shared = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(shared)


_ARITHMETIC = "add sub mul div truediv floordiv pow mod neg and or xor invert eq ne lt le gt ge"
_ELEMENTWISE = f"""{_ARITHMETIC} abs addcdiv addcmul celu clamp clamp_max clamp_min clip cos elu erf
    exp expm1 gelu hardsigmoid hardswish hardtanh isfinite isinf isnan leaky_relu lerp log log1p
    log_sigmoid logical_and logical_not logical_or masked_fill maximum minimum mish nan_to_num
    reciprocal relu relu6 rsqrt rsub selu sigmoid sign silu sin softplus softsign sqrt square tanh
    true_divide"""


@rule(" ".join(f"{name} {name}_" for name in _ELEMENTWISE.split()))
@rule(" ".join(f"__{name}__ __r{name}__ __i{name}__" for name in _ARITHMETIC.split()))
def _elementwise(function: Any, args: Any, kwargs: Keywords) -> Any:
    lead, axis = _lead(args, kwargs)
    name = name_of(function)
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    require(not in_place or args[0] is lead)
    return lead.with_local(_on_shards(function, args, kwargs, lead, axis), axis)


@rule("where")
def _where(function: Any, args: Any, kwargs: Keywords) -> Any:
    require(len(args) + len(kwargs) == 3)
    return _elementwise(function, args, kwargs)


@rule("dropout")
def _dropout(function: Any, args: Any, kwargs: Keywords) -> Any:
    is_on = argument(args, kwargs, 1, "p", 0.5) and argument(args, kwargs, 2, "training", True)
    with own_random_numbers(_only_operand(args, kwargs), is_on):
        return _elementwise(function, args, kwargs)


@rule("""bfloat16 bool clone contiguous data detach double empty_like float full_like half ones_like
    requires_grad_ to type type_as zeros_like""")
def _copying(function: Any, args: Any, kwargs: Keywords) -> Any:
    """These copy or convert their first argument. Any other tensor only gives a type."""
    require(args and not any(isinstance(each, TPTensor) for each in kwargs.values()))
    result = function(
        *(each.local if isinstance(each, TPTensor) else each for each in args), **kwargs
    )
    is_split = isinstance(args[0], TPTensor) and isinstance(result, Tensor)
    return args[0].with_local(result, args[0].axis) if is_split else result


@rule("new_empty new_full new_ones new_tensor new_zeros")
def _creating(function: Any, args: Any, kwargs: Keywords) -> Any:
    return function(_only_operand(args, kwargs).local, *args[1:], **kwargs)


@rule("flatten reshape squeeze unflatten unsqueeze view")
def _reshaping(function: Any, args: Any, kwargs: Keywords) -> Any:
    tensor = _only_operand(args, kwargs)
    require(not any(isinstance(each, torch.dtype) for each in args) and tensor.numel())
    shape = list(function(torch.empty(tensor.shape, device="meta"), *args[1:], **kwargs).shape)
    # In row-major order, the ranks' runs of elements alternate this many times.
    alternations = math.prod(tensor.shape[: tensor.axis]) * tensor.repeats
    for axis, size in enumerate(shape):
        if size % (alternations * tensor.tp_group.parts) == 0:
            shape[axis] = tensor.tp_group.local_size(size)
            return tensor.with_local(tensor.local.reshape(shape), axis, alternations)
        require(alternations % size == 0)
        alternations //= size
    raise NeedsGather


@rule("T mT moveaxis movedim permute swapaxes swapdims t transpose")
def _permuting(function: Any, args: Any, kwargs: Keywords) -> Any:
    tensor = _only_operand(args, kwargs)
    # The split axis is the only one of size 2, which shows where it has gone.
    sizes = [2 if axis == tensor.axis else 1 for axis in range(tensor.dim())]
    marked = torch.empty(sizes, device="meta")
    axis = function(marked, *args[1:], **kwargs).shape.index(2)
    return tensor.with_local(function(tensor.local, *args[1:], **kwargs), axis)


@rule("expand")
def _expanding(function: Any, args: Any, kwargs: Keywords) -> Any:
    tensor = _only_operand(args, kwargs)
    _, axis = _lead(args, kwargs)
    shape = list(function(torch.empty(tensor.shape, device="meta"), *args[1:], **kwargs).shape)
    shape[axis] = -1
    return tensor.with_local(tensor.local.expand(shape), axis)


def _across(function: Any, args: Any, kwargs: Keywords, dims: Any) -> Any:
    """Applies a function that works along `dims` and may remove them, if none of them is split."""
    tensor = _only_operand(args, kwargs)
    require(dims is not None and not isinstance(dims, Tensor))
    dims = [dim % tensor.dim() for dim in ([dims] if isinstance(dims, int) else dims)]
    require(dims and tensor.axis not in dims)
    earlier = sum(dim < tensor.axis for dim in dims)

    def wrap(local: Tensor) -> TPTensor:
        has_removed_dims = local.dim() < tensor.dim()
        return tensor.with_local(local, tensor.axis - earlier if has_removed_dims else tensor.axis)

    return _wrap_results(function(tensor.local, *args[1:], **kwargs), wrap)


@rule("""amax amin cumsum index_select log_softmax logsumexp max min narrow select softmax std
    unbind var""")
def _along_second_argument(function: Any, args: Any, kwargs: Keywords) -> Any:
    dims = argument(args, kwargs, 1, "dim", 0 if name_of(function) == "unbind" else None)
    require(not isinstance(dims, bool))
    return _across(function, args, kwargs, dims)


@rule("topk")
def _topk(function: Any, args: Any, kwargs: Keywords) -> Any:
    return _across(function, args, kwargs, argument(args, kwargs, 2, "dim", -1))


@rule("normalize")
def _normalize(function: Any, args: Any, kwargs: Keywords) -> Any:
    return _across(function, args, kwargs, argument(args, kwargs, 2, "dim", 1))


@rule("sum mean")
def _summing(function: Any, args: Any, kwargs: Keywords) -> Any:
    tensor = _only_operand(args, kwargs)
    dims = argument(args, kwargs, 1, "dim")
    listed = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    if tensor.axis not in [dim % tensor.dim() for dim in listed]:
        return _across(function, args, kwargs, dims)
    group = tensor.tp_group
    # The graph of a loss must show what its mean is over, alike on all ranks.
    require(len(listed) < tensor.dim() or not group.splits_sequence)
    own = function(tensor.local, *args[1:], **kwargs)
    if name_of(function) != "mean":
        return group.reduce_from_region(own)
    return group.reduce_from_region(own * group.share if group.share > 1 else own) / group.parts


@rule("repeat")
def _tiling(function: Any, args: Any, kwargs: Keywords) -> Any:
    tensor = _only_operand(args, kwargs)
    _, axis = _lead(args, kwargs)
    local = function(tensor.local, *args[1:], **kwargs)
    require(tensor.local.shape[axis])
    times = local.shape[axis] // tensor.local.shape[axis]
    return tensor.with_local(local, axis, tensor.repeats * times)


@rule("repeat_interleave")
def _repeating(function: Any, args: Any, kwargs: Keywords) -> Any:
    tensor = _only_operand(args, kwargs)
    require(isinstance(argument(args, kwargs, 1, "repeats"), int) and "output_size" not in kwargs)
    require(argument(args, kwargs, 2, "dim") is not None)
    return tensor.with_local(function(tensor.local, *args[1:], **kwargs), tensor.axis)


def _narrow_fused(tensor: TPTensor, first: int, size: int) -> TPTensor:
    """Narrows a fused tensor to some of its matrices, such as the query of a fused QKV."""
    piece = tensor.shape[tensor.axis] // tensor.repeats
    require(size > 0 and first % piece == 0 and size % piece == 0)
    local = tensor.local.narrow(tensor.axis, *map(tensor.tp_group.local_size, (first, size)))
    return tensor.with_local(local, tensor.axis, size // piece)


@rule("chunk split")
def _chunking(function: Any, args: Any, kwargs: Keywords) -> Any:
    tensor = _only_operand(args, kwargs)
    dim = argument(args, kwargs, 2, "dim", 0)
    if dim % tensor.dim() != tensor.axis:
        return _across(function, args, kwargs, dim)
    metas = function(torch.empty(tensor.shape, device="meta"), *args[1:], **kwargs)
    sizes = [meta.shape[dim] for meta in metas]
    piece = tensor.shape[dim] // tensor.repeats
    require(all(size > 0 and size % piece == 0 for size in sizes))
    shards = tensor.local.split([*map(tensor.tp_group.local_size, sizes)], dim)  # type: ignore[no-untyped-call]
    return tuple(
        tensor.with_local(p, dim, size // piece) for p, size in zip(shards, sizes, strict=True)
    )


@rule("__getitem__")
def _indexing(function: Any, args: Any, kwargs: Keywords) -> Any:
    tensor = _only_operand(args, kwargs)
    index = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    require(all(each is None or type(each) in (int, slice, type(...)) for each in index))
    at = index.index(...) if ... in index else len(index)
    named = sum(each is not None and each is not ... for each in index)
    index[at : at + 1] = [slice(None)] * (tensor.dim() - named)
    position = [n for n, each in enumerate(index) if each is not None][tensor.axis]
    require(isinstance(index[position], slice))
    first, end, step = index[position].indices(tensor.shape[tensor.axis])
    require(step == 1)
    narrowed = _narrow_fused(tensor, first, end - first)
    index[position] = slice(None)
    axis = sum(not isinstance(each, int) for each in index[:position])
    return narrowed.with_local(narrowed.local[tuple(index)], axis)


@rule("cat concat concatenate stack")
def _concatenating(function: Any, args: Any, kwargs: Keywords) -> Any:
    require(args and "axis" not in kwargs)
    lead, axis = _lead(args, kwargs)
    dim = argument(args, kwargs, 1, "dim", 0)
    if name_of(function) == "stack":
        is_new_dim_later = dim % (lead.dim() + 1) > lead.axis
        after = axis - 1 if is_new_dim_later else axis
    else:
        require(dim % lead.dim() != lead.axis)
        after = axis
    return lead.with_local(_on_shards(function, args, kwargs, lead, axis), after)


@rule("layer_norm rms_norm")
def _norm(function: Any, args: Any, kwargs: Keywords) -> Any:
    lead, axis = _lead(args, kwargs)
    require(args and lead is args[0] and -axis > len(argument(args, kwargs, 1, "normalized_shape")))
    return lead.with_local(_on_shards(function, args, kwargs, lead, axis), axis)


@rule("scaled_dot_product_attention")
def _attention(function: Any, args: Any, kwargs: Keywords) -> Any:
    lead, axis = _lead(args, kwargs)
    require(axis < -2)
    with own_random_numbers(lead, argument(args, kwargs, 4, "dropout_p")):
        return lead.with_local(_on_shards(function, args, kwargs, lead, axis), axis)


@rule("einsum")
def _einsum(function: Any, args: Any, kwargs: Keywords) -> Any:
    require(isinstance(args[0], str) and "->" in args[0] and "." not in args[0])
    operands = tensors_in(args, kwargs)
    lead, _ = _lead(args, kwargs)
    inputs, output = args[0].replace(" ", "").split("->")
    terms = list(zip(inputs.split(","), operands, strict=True))
    subscript = next(term for term, each in terms if each is lead)[lead.axis]
    require(subscript in output and all(term.count(subscript) < 2 for term, _ in terms))
    # An operand without that subscript gets an axis before all of its own, and so is broadcast.
    shards = [local_operand(each, lead, term.find(subscript) - len(term)) for term, each in terms]
    return lead.with_local(function(args[0], *shards), output.index(subscript))


def _product(
    x: Tensor, weight: Tensor, bias: Any, out_axis: int, apply: Callable[..., Tensor]
) -> Any:
    """Computes a linear layer with `apply(x, weight, bias)`.

    `out_axis` is the axis of `weight`, counted from its end, that the result has.
    """
    require(weight.dim() == 2 and (bias is None or bias.dim() == 1))
    lead, axis = _lead((weight, x, bias), {})
    tp_group = lead.tp_group
    if lead is weight and lead.axis - 2 == out_axis:
        # Column-parallel: each rank computes some features of the result.
        own_bias = local_operand(bias, lead, -1)
        local = apply(tp_group.to_region(tp_group.cast_for_product(x)), lead.local, own_bias)
        if lead.shard_spec and lead.shard_spec.gathers:
            return tp_group.gather_from_region(local, local.dim() - 1, lead.repeats)
        tp_group.on_column_product(lead.shard_spec)
        return tp_group.wrap(local, -1, lead.repeats)
    require(not tp_group.has_split(bias))
    if lead is x and axis != -1:
        # The input is split along another axis, such as its heads, and the weight is replicated.
        shared = (
            each if each is None else tp_group.copy_to_region(each) for each in (weight, bias)
        )
        return lead.with_local(apply(lead.local, *shared), axis)
    # Row-parallel: each rank multiplies some features of the input, and the results are summed.
    if isinstance(x, TPTensor) and (x.axis - x.dim(), x.repeats) != (-1, lead.repeats):
        tp_group.on_gather([x])
        x = x.full_tensor()
    partial = apply(local_operand(x, lead, -1), local_operand(weight, lead, -3 - out_axis), None)
    total: Tensor
    has_sequence = partial.dim() == 3 and partial.shape[SEQUENCE_AXIS] % tp_group.size == 0
    if lead is weight and lead.shard_spec and tp_group.splits_sequence and has_sequence:
        own = tp_group.scatter_from_region(partial, SEQUENCE_AXIS, 1)
        total = tp_group.wrap(own, SEQUENCE_AXIS, 1)
    else:
        total = tp_group.reduce_from_region(partial)
    tp_group.on_row_product(lead.shard_spec)
    return total if bias is None else total + bias.to(total.dtype)


@rule("linear")
def _linear(function: Any, args: Any, kwargs: Keywords) -> Any:
    x, weight, bias = (argument(args, kwargs, *n) for n in enumerate(("input", "weight", "bias")))
    return _product(x, weight, bias, -2, function)


@rule("addmm")
def _addmm(function: Any, args: Any, kwargs: Keywords) -> Any:
    require(len(args) == 3 and not kwargs)
    return _product(*args[1:], args[0], -1, lambda x, w, b: functional.linear(x, w.t(), b))  # type: ignore[call-arg]


@rule("__matmul__ baddbmm bmm matmul mm")
def _matmul(function: Any, args: Any, kwargs: Keywords) -> Any:
    if len(args) == 2 and args[1].dim() == 2:
        return _product(*args, None, -1, lambda x, weight, _: function(x, weight))  # type: ignore[call-arg]
    lead, axis = _lead(args, kwargs)
    if lead.tp_group.splits_sequence and len(args) == 2 and lead is args[0] and axis == -2:
        # Each rank's queries meet all keys.
        require(args[1].dim() > 1)
        return lead.with_local(function(lead.local, lead.tp_group.to_region(args[1])), axis)
    require(axis < -2 and all(each.dim() > 1 for each in tensors_in(args, kwargs)))
    return lead.with_local(_on_shards(function, args, kwargs, lead, axis), axis)


@rule("embedding")
def _embedding(function: Any, args: Any, kwargs: Keywords) -> Any:
    """Each rank looks up the rows that it has, and the results are summed."""
    require(len(args) == 2 and not isinstance(args[0], TPTensor) and type(args[1]) is TPTensor)
    ids, weight = args
    require((weight.axis, weight.repeats) == (0, 1) and kwargs.get("max_norm") is None)
    require(not kwargs.get("scale_grad_by_freq"))
    tp_group = weight.tp_group
    rows = len(weight.local)
    first = tp_group.rank * rows
    padding = kwargs.get("padding_idx")
    if padding is not None:
        padding %= len(weight)
        padding = padding - first if padding // rows == tp_group.rank else None
    # The first and the last rank take the ids that are out of range, and so raise as one process
    # would.
    is_own = (ids // rows).clamp(0, tp_group.size - 1) == tp_group.rank
    found = function((ids - first) * is_own, weight.local, padding)
    return tp_group.reduce_from_region(found * is_own.unsqueeze(-1))


@rule("multi_head_attention_forward")
def _multi_head_attention(function: Any, args: Any, kwargs: Keywords) -> Any:
    """Runs torch's own code, which calls only functions that have rules.

    It runs a copy that ignores `__torch_function__`, which would hand the call back to this rule.
    """
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    copy = types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
    return copy(*args, **kwargs)
