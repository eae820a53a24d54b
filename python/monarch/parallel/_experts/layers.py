"""This module finds a model's layers of experts, and sees in a trace whether they can be spread."""

import contextlib
import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from monarch.parallel._deferred_init.replay import Operation, RecordedStorage
from monarch.parallel._tensor_parallel.tensor import ShardSpec

#: Torch's grouped product needs each row of a matrix to begin at a multiple of 16 bytes.
ALIGNMENT = 8


class Kind(enum.Enum):
    """This says how a layer of experts is called."""

    #: With the tokens, the experts that each has chosen, and their weights, as Transformers' are.
    ROUTED = enum.auto()
    #: With a copy of all tokens for each expert, as Llama 4's is.
    DENSE = enum.auto()
    #: The module that has the list calls each expert with its tokens.
    LISTED = enum.auto()


@dataclass
class ExpertLayer:
    """This describes one module that has all experts of a layer."""

    kind: Kind
    count: int
    #: For each of its weights, the expert that it belongs to, or None if it has all of them.
    weights: dict[str, int | None]
    #: Why the ranks cannot each have some of the experts, or "".
    obstacle: str = "the sample does not reach it"
    block: int = 0
    #: The bytes of the tokens that it gets for one row, and to how many experts each goes.
    routed_bytes: float = 0
    experts_per_token: int = 1
    #: The last size and the type of what a listed expert returns.
    result: tuple[int, torch.dtype] = (0, torch.float32)
    #: Whether the module that has the list changes a buffer or an attribute.
    is_stateful: bool = False


def find_expert_layers(model: nn.Module) -> dict[str, ExpertLayer]:
    layers = {}
    for name, module in model.named_modules():
        if not (name and (kind := _kind_of(name, module))):
            continue
        weights: dict[str, int | None] = {}
        if kind is Kind.LISTED:
            for index, (key, expert) in enumerate(module.named_children()):
                weights |= {each: index for each, _ in expert.named_parameters(f"{name}.{key}")}
        else:
            weights = {each: None for each, _ in module.named_parameters(name)}
        count: Any = len([*module.children()]) if kind is Kind.LISTED else module.num_experts
        layers[name] = ExpertLayer(kind, count, weights)
    return layers


def parent_name(name: str) -> str:
    return name.rpartition(".")[0]


def _kind_of(name: str, module: nn.Module) -> Kind | None:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        experts = [*module.children()]
        words = name.rpartition(".")[2], *(type(each).__name__ for each in experts[:1])
        is_named = any("expert" in each.lower() for each in words)
        has_weights = all(next(each.parameters(), None) is not None for each in experts)
        return Kind.LISTED if is_named and len(experts) > 1 and has_weights else None
    count = vars(module).get("num_experts")
    if name.endswith(".base_layer"):  # PEFT adds an adapter to all experts' weights in each call
        return None
    if not count or {each.shape[:1] for each in module.parameters()} != {(count,)}:
        return None
    # Only Transformers' interface promises that an expert's number selects nothing but its weights.
    if "has_gate" in vars(module) and hasattr(module, "down_proj"):
        return Kind.ROUTED
    return Kind.DENSE if type(module).__name__ == "Llama4TextExperts" else None


@dataclass
class Call:
    """This is one call of a module in a trace."""

    arguments: list[Any]
    #: The numbers of its operations.
    operations: range = range(0)
    result: Any = None


@dataclass
class ExpertCalls:
    """This has, by the modules' names, the calls of each layer's experts and of its parent."""

    of_experts: dict[str, list[Call]] = field(default_factory=dict)
    of_parents: dict[str, list[Call]] = field(default_factory=dict)

    @contextlib.contextmanager
    def watching(
        self, model: nn.Module, layers: Mapping[str, ExpertLayer], operations: Sequence[Operation]
    ) -> Iterator[None]:
        def watch(module: nn.Module, calls: list[Call]) -> None:
            def before(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
                described = [*map(_described, (*args, *kwargs.values()))]
                calls.append(Call(described, range(len(operations), 0)))

            def after(_: nn.Module, args: Any, result: Any) -> None:
                calls[-1].operations = range(calls[-1].operations.start, len(operations))
                calls[-1].result = _described(result)

            stack.enter_context(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(after))

        with contextlib.ExitStack() as stack:
            for name, layer in layers.items():
                module = model.get_submodule(name)
                self.of_experts[name], self.of_parents[name] = [], []
                watch(model.get_submodule(parent_name(name)), self.of_parents[name])
                for each in module.children() if layer.kind is Kind.LISTED else [module]:
                    watch(each, self.of_experts[name])
            yield


def _described(value: Any) -> tuple[torch.Size, torch.dtype] | None:
    """A trace must not keep the tensor alive."""
    return (value.shape, value.dtype) if isinstance(value, Tensor) else None


def examine(
    layer: ExpertLayer,
    calls: list[Call],
    parent_calls: list[Call],
    operations: Sequence[Operation],
    names: Mapping[RecordedStorage, str],
    rows: int,
    narrow_type: torch.dtype | None,
) -> None:
    """Fills in what a trace shows of a layer. `names` has the model's weights and buffers."""
    if not (calls and parent_calls and calls[0].operations):
        return
    layer.block = operations[calls[0].operations.start].location.block
    if layer.kind is Kind.LISTED:
        layer.obstacle = _obstacle_of_list(layer, calls, parent_calls, operations, names)
    else:
        count = 3 if layer.kind is Kind.ROUTED else 1
        is_usual = all(
            [each and len(each[0]) for each in call.arguments] == [2] * count for call in calls
        )
        layer.obstacle = "" if is_usual else "it is not called with a matrix of tokens"
    if layer.obstacle:
        return
    for call in calls:
        shape, dtype = call.arguments[0]
        if narrow_type and layer.kind is not Kind.LISTED:
            dtype = narrow_type
        layer.routed_bytes += shape.numel() * dtype.itemsize / rows
    if layer.kind is Kind.ROUTED:
        layer.experts_per_token = calls[0].arguments[1][0][-1]


def _obstacle_of_list(
    layer: ExpertLayer,
    calls: list[Call],
    parent_calls: list[Call],
    operations: Sequence[Operation],
    names: Mapping[RecordedStorage, str],
) -> str:
    for one in calls:
        given = one.arguments[0] if len(one.arguments) == 1 else None
        if not (given and one.result and given[0] and given[0][:-1] == one.result[0][:-1]):
            return "an expert must take one tensor of tokens, and return one"
    results = {(call.result[0][-1], call.result[1]) for call in calls}
    if len(results) > 1 or len({call.arguments[0][1] for call in calls}) > 1:
        return "its experts take or return tokens of different kinds"
    (layer.result,) = results
    call_at = {number: call for call in calls for number in call.operations}
    if not all(any(n in each.operations for each in parent_calls) for n in call_at):
        return "its experts are called outside of the module that has them"
    for parent_call in parent_calls:
        made: set[RecordedStorage] = set()
        derived: dict[RecordedStorage, Call] = {}
        for operation in operations[parent_call.operations.start : parent_call.operations.stop]:
            call = call_at.get(operation.number)
            sources = [derived[v.storage] for v in operation.reads if v.storage in derived]
            if call and any(each is not call for each in sources):
                return "an expert's input depends on another's result"
            if any(v.storage not in made and v.storage not in names for v in operation.changes):
                return "the module that has the experts changes its input in place"
            made |= {view.storage for view in operation.outputs.values()}
            if source := call or next(iter(sources), None):
                written = *operation.outputs.values(), *operation.changes
                derived |= dict.fromkeys((view.storage for view in written), source)
    return ""


def fused_shard_specs(name: str, module: Any, size: int) -> dict[str, ShardSpec]:
    """Returns how so many tensor ranks split each expert of a fused layer, if they can."""
    is_dense = "has_gate" not in vars(module)
    is_transposed, has_gate = is_dense or module.is_transposed, is_dense or module.has_gate
    inner_axis = 1 if is_transposed else 2
    width = module.down_proj.shape[inner_axis]
    repeats = 2 if is_dense or (has_gate and module.is_concatenated) else 1
    up = "gate_up_proj" if has_gate else "up_proj"
    axes = {up: (3 - inner_axis, repeats), f"{up}_bias": (1, repeats), "down_proj": (inner_axis, 1)}
    own = {key for key, _ in module.named_parameters()}
    if width % (size * ALIGNMENT // 2) or own - {*axes, "down_proj_bias"}:
        return {}
    if not is_dense and (
        getattr(module, "has_post_expert_norm", False)
        or not _works_on_shards(module, width * (1 + has_gate), repeats, size)
    ):
        return {}
    return {f"{name}.{key}": ShardSpec(f"{name}.{key}", *axes[key]) for key in own & axes.keys()}


def _works_on_shards(module: Any, width: int, repeats: int, size: int) -> bool:
    """Tries whether the activation between an expert's two products mixes no features."""
    activation = getattr(module, "_apply_gate" if module.has_gate else "act_fn")
    values = torch.linspace(-3, 3, 2 * width, device="cpu").sin().view(2, width)
    shards = values.view(2, repeats, size, -1).unbind(2)
    try:
        joined = torch.cat([activation(each.flatten(1).clone()) for each in shards], 1)
        return torch.allclose(joined, activation(values), atol=1e-6)
    except (RuntimeError, ValueError):
        return False
