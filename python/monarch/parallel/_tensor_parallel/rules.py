"""The functions that work on the parts of a `TPTensor`, and where that leaves its axis.

A rule raises `NeedsWhole` before it has changed anything.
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
from monarch.parallel._tensor_parallel.tensor import RULES, NeedsWhole, Rule, TPTensor, part_of

Keywords = dict[str, Any]


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise NeedsWhole


def argument(args: Any, kwargs: Keywords, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def own(tensor: Any, lead: TPTensor, axis: int) -> Any:
    """This rank's part of an operand. `axis` counts from the end, as broadcasting does."""
    if isinstance(tensor, TPTensor):
        require((tensor.axis - tensor.dim(), tensor.repeats) == (axis, lead.repeats))
        return tensor.part
    if isinstance(tensor, list | tuple) and tensors_in(tensor, {}):
        return [own(each, lead, axis) for each in tensor]
    if not isinstance(tensor, Tensor):
        return tensor
    tensor = lead.tp_group.enter(tensor)
    is_broadcast = tensor.dim() < -axis or tensor.shape[axis] <= 1
    return tensor if is_broadcast else part_of(tensor, lead.tp_group, axis, lead.repeats)


def _lead(args: Any, kwargs: Keywords) -> tuple[TPTensor, int]:
    lead = next(each for each in tensors_in(args, kwargs) if isinstance(each, TPTensor))
    return lead, lead.axis - lead.dim()


def _subject(args: Any, kwargs: Keywords) -> TPTensor:
    """For a function with no other split operand than its first."""
    require(args and isinstance(args[0], TPTensor))
    others = tensors_in(args[1:], kwargs)
    require(not any(isinstance(each, TPTensor) or each.requires_grad for each in others))
    return args[0]  # type: ignore[no-any-return]


def _on_parts(function: Any, args: Any, kwargs: Keywords, lead: TPTensor, axis: int) -> Any:
    args = [own(each, lead, axis) for each in args]
    return function(*args, **{name: own(each, lead, axis) for name, each in kwargs.items()})


def _each(result: Any, wrap: Callable[[Tensor], Tensor]) -> Any:
    return wrap(result) if isinstance(result, Tensor) else type(result)([*map(wrap, result)])


@contextlib.contextmanager
def _own_random_numbers(lead: TPTensor, are_needed: object) -> Iterator[None]:
    """The team's generators stay equal, yet each rank's heads get a dropout mask of their own."""
    if not are_needed or torch._C._len_torch_dispatch_stack():  # or a rehearsal has no numbers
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
    return lead.like(_on_parts(function, args, kwargs, lead, axis), axis)


@rule("where")
def _where(function: Any, args: Any, kwargs: Keywords) -> Any:
    require(len(args) + len(kwargs) == 3)
    return _elementwise(function, args, kwargs)


@rule("dropout")
def _dropout(function: Any, args: Any, kwargs: Keywords) -> Any:
    is_on = argument(args, kwargs, 1, "p", 0.5) and argument(args, kwargs, 2, "training", True)
    with _own_random_numbers(_subject(args, kwargs), is_on):
        return _elementwise(function, args, kwargs)


@rule("""bfloat16 bool clone contiguous data detach double empty_like float full_like half ones_like
    to type_as zeros_like""")
def _copying(function: Any, args: Any, kwargs: Keywords) -> Any:
    """Other tensors only give a type."""
    require(args and not any(isinstance(each, TPTensor) for each in kwargs.values()))
    result = function(
        *(each.part if isinstance(each, TPTensor) else each for each in args), **kwargs
    )
    return args[0].like(result, args[0].axis) if isinstance(args[0], TPTensor) else result


@rule("new_empty new_full new_ones new_tensor new_zeros")
def _making(function: Any, args: Any, kwargs: Keywords) -> Any:
    return function(_subject(args, kwargs).part, *args[1:], **kwargs)


@rule("flatten reshape squeeze unflatten unsqueeze view")
def _reshaping(function: Any, args: Any, kwargs: Keywords) -> Any:
    split = _subject(args, kwargs)
    require(not any(isinstance(each, torch.dtype) for each in args) and split.numel())
    shape = list(function(torch.empty(split.shape, device="meta"), *args[1:], **kwargs).shape)
    # In row-major order, the ranks' runs of elements take turns so many times.
    turns = math.prod(split.shape[: split.axis]) * split.repeats
    for axis, size in enumerate(shape):
        if size % (turns * split.tp_group.size) == 0:
            shape[axis] //= split.tp_group.size
            return split.like(split.part.reshape(shape), axis, turns)
        require(turns % size == 0)
        turns //= size
    raise NeedsWhole


@rule("T mT moveaxis movedim permute swapaxes swapdims t transpose")
def _permuting(function: Any, args: Any, kwargs: Keywords) -> Any:
    split = _subject(args, kwargs)
    marked = torch.empty([1 + (axis == split.axis) for axis in range(split.dim())], device="meta")
    axis = function(marked, *args[1:], **kwargs).shape.index(2)
    return split.like(function(split.part, *args[1:], **kwargs), axis)


@rule("expand")
def _expanding(function: Any, args: Any, kwargs: Keywords) -> Any:
    split, axis = _subject(args, kwargs), _lead(args, kwargs)[1]
    shape = list(function(torch.empty(split.shape, device="meta"), *args[1:], **kwargs).shape)
    shape[axis] = -1
    return split.like(split.part.expand(shape), axis)


def _across(function: Any, args: Any, kwargs: Keywords, dims: Any) -> Any:
    """For a function that works along `dims`, and may remove them."""
    split = _subject(args, kwargs)
    require(dims is not None and not isinstance(dims, Tensor))
    dims = [dim % split.dim() for dim in ([dims] if isinstance(dims, int) else dims)]
    require(dims and split.axis not in dims)
    earlier = sum(dim < split.axis for dim in dims)
    return _each(
        function(split.part, *args[1:], **kwargs),
        lambda part: split.like(part, split.axis - earlier * (part.dim() < split.dim())),
    )


@rule("""amax amin cumsum index_select log_softmax logsumexp max min select softmax std unbind
    var""")
def _along_second_argument(function: Any, args: Any, kwargs: Keywords) -> Any:
    dims = argument(args, kwargs, 1, "dim", 0 if name_of(function) == "unbind" else None)
    require(not isinstance(dims, bool))
    return _across(function, args, kwargs, dims)


@rule("normalize")
def _normalize(function: Any, args: Any, kwargs: Keywords) -> Any:
    return _across(function, args, kwargs, argument(args, kwargs, 2, "dim", 1))


@rule("sum mean")
def _adding(function: Any, args: Any, kwargs: Keywords) -> Any:
    split, dims = _subject(args, kwargs), argument(args, kwargs, 1, "dim")
    listed = [dims] if isinstance(dims, int) else dims or range(split.dim())
    if split.axis not in [dim % split.dim() for dim in listed]:
        return _across(function, args, kwargs, dims)
    total = split.tp_group.add_up(function(split.part, *args[1:], **kwargs))
    return total / split.tp_group.size if name_of(function) == "mean" else total


@rule("repeat_interleave")
def _repeating(function: Any, args: Any, kwargs: Keywords) -> Any:
    split = _subject(args, kwargs)
    require(isinstance(argument(args, kwargs, 1, "repeats"), int) and "output_size" not in kwargs)
    require(argument(args, kwargs, 2, "dim") is not None)
    return split.like(function(split.part, *args[1:], **kwargs), split.axis)


def _pieces(split: TPTensor, first: int, size: int) -> TPTensor:
    """Such as the query, from the query, key and value."""
    piece = split.shape[split.axis] // split.repeats
    require(size > 0 and first % piece == 0 and size % piece == 0)
    part = split.part.narrow(split.axis, first // split.tp_group.size, size // split.tp_group.size)
    return split.like(part, split.axis, size // piece)


@rule("chunk split")
def _dividing(function: Any, args: Any, kwargs: Keywords) -> Any:
    split, dim = _subject(args, kwargs), argument(args, kwargs, 2, "dim", 0)
    if dim % split.dim() != split.axis:
        return _across(function, args, kwargs, dim)
    metas = function(torch.empty(split.shape, device="meta"), *args[1:], **kwargs)
    sizes = [meta.shape[dim] for meta in metas]
    piece = split.shape[dim] // split.repeats
    require(all(size > 0 and size % piece == 0 for size in sizes))
    parts = split.part.split([size // split.tp_group.size for size in sizes], dim)  # type: ignore[no-untyped-call]
    return tuple(split.like(p, dim, size // piece) for p, size in zip(parts, sizes, strict=True))


@rule("__getitem__")
def _indexing(function: Any, args: Any, kwargs: Keywords) -> Any:
    split = _subject(args, kwargs)
    index = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    require(all(each is None or type(each) in (int, slice, type(...)) for each in index))
    at = index.index(...) if ... in index else len(index)
    named = sum(each is not None and each is not ... for each in index)
    index[at : at + 1] = [slice(None)] * (split.dim() - named)
    position = [place for place, each in enumerate(index) if each is not None][split.axis]
    require(isinstance(index[position], slice))
    first, end, step = index[position].indices(split.shape[split.axis])
    require(step == 1)
    narrowed = _pieces(split, first, end - first)
    index[position] = slice(None)
    axis = sum(not isinstance(each, int) for each in index[:position])
    return narrowed.like(narrowed.part[tuple(index)], axis)


@rule("cat concat concatenate stack")
def _joining(function: Any, args: Any, kwargs: Keywords) -> Any:
    require(args and "axis" not in kwargs)
    (lead, axis), dim = _lead(args, kwargs), argument(args, kwargs, 1, "dim", 0)
    if name_of(function) == "stack":
        after = axis - (dim % (lead.dim() + 1) > lead.axis)
    else:
        require(dim % lead.dim() != lead.axis)
        after = axis
    return lead.like(_on_parts(function, args, kwargs, lead, axis), after)


@rule("layer_norm rms_norm")
def _norm(function: Any, args: Any, kwargs: Keywords) -> Any:
    lead, axis = _lead(args, kwargs)
    require(args and lead is args[0] and -axis > len(argument(args, kwargs, 1, "normalized_shape")))
    return lead.like(_on_parts(function, args, kwargs, lead, axis), axis)


@rule("scaled_dot_product_attention")
def _attention(function: Any, args: Any, kwargs: Keywords) -> Any:
    lead, axis = _lead(args, kwargs)
    require(axis < -2)
    with _own_random_numbers(lead, argument(args, kwargs, 4, "dropout_p")):
        return lead.like(_on_parts(function, args, kwargs, lead, axis), axis)


@rule("einsum")
def _einsum(function: Any, args: Any, kwargs: Keywords) -> Any:
    require(isinstance(args[0], str) and "->" in args[0] and "." not in args[0])
    operands, (lead, _) = tensors_in(args, kwargs), _lead(args, kwargs)
    inputs, output = args[0].replace(" ", "").split("->")
    terms = list(zip(inputs.split(","), operands, strict=True))
    letter = next(term for term, each in terms if each is lead)[lead.axis]
    require(letter in output and all(term.count(letter) < 2 for term, _ in terms))
    # An operand without the letter is given an axis before all of its own.
    parts = [own(each, lead, term.find(letter) - len(term)) for term, each in terms]
    return lead.like(function(args[0], *parts), output.index(letter))


def _product(x: Tensor, weight: Tensor, bias: Any, out: int, apply: Callable[..., Tensor]) -> Any:
    """`out` is the axis of `weight`, from its end, that the result has."""
    require(weight.dim() == 2 and (bias is None or bias.dim() == 1))
    if isinstance(weight, TPTensor) and weight.axis - 2 == out:
        tp_group, shard_spec = weight.tp_group, weight.shard_spec
        if isinstance(x, TPTensor):
            tp_group.note("gather", [x])
            x = x.whole()
        part = apply(tp_group.enter(x), weight.part, own(bias, weight, -1))
        result = TPTensor.around(part, tp_group, -1, weight.repeats)
        if shard_spec and shard_spec.gathers:
            return result.whole()
        tp_group.note("column", shard_spec)
        return result
    require(not isinstance(bias, TPTensor))
    lead, axis = _lead((weight, x), {})
    if lead is x and axis != -1:
        shared = (each if each is None else lead.tp_group.enter(each) for each in (weight, bias))
        return lead.like(apply(lead.part, *shared), axis)
    if isinstance(x, TPTensor) and (x.axis - x.dim(), x.repeats) != (-1, lead.repeats):
        lead.tp_group.note("gather", [x])
        x = x.whole()
    total = lead.tp_group.add_up(apply(own(x, lead, -1), own(weight, lead, -3 - out), None))
    lead.tp_group.note("row", lead.shard_spec)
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
    require(axis < -2 and all(each.dim() > 1 for each in tensors_in(args, kwargs)))
    return lead.like(_on_parts(function, args, kwargs, lead, axis), axis)


@rule("embedding")
def _embedding(function: Any, args: Any, kwargs: Keywords) -> Any:
    """Each rank looks up the rows that it has."""
    require(len(args) == 2 and not isinstance(args[0], TPTensor))
    ids, weight = args
    require((weight.axis, weight.repeats) == (0, 1) and kwargs.get("max_norm") is None)
    require(not kwargs.get("scale_grad_by_freq"))
    tp_group, rows = weight.tp_group, len(weight.part)
    first, padding = tp_group.rank * rows, kwargs.get("padding_idx")
    if padding is not None:
        padding = (
            padding % len(weight) - first
            if padding % len(weight) // rows == tp_group.rank
            else None
        )
    # The outer ranks take the ids that are out of range, and so raise as one process would.
    is_own = (ids // rows).clamp(0, tp_group.size - 1) == tp_group.rank
    found = function((ids - first) * is_own, weight.part, padding)
    return tp_group.add_up(found * is_own.unsqueeze(-1))


@rule("multi_head_attention_forward")
def _multi_head_attention(function: Any, args: Any, kwargs: Keywords) -> Any:
    """Its own code has only functions with rules, but would hand the call back to us."""
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    twin = types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
    return twin(*args, **kwargs)
