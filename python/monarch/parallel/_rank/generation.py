"""This module runs a model's own `generate` on all ranks in step."""

import copy
import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._analysis.trace import autocast
from monarch.parallel._batch.outputs import for_user, is_cache
from monarch.parallel._rank.engine import TrainingEngine

#: An empty tensor of this shape stands for the cache in a result that is sent between stages.
_CACHE_MARKER = (0,) * 5


def generate(engine: TrainingEngine, args: Any, kwargs: dict[str, Any], seed: int) -> Any:
    """Generates for this copy of the model's share of the prompts.

    One rank of each copy that has a share returns its first row, its result, and the token that
    pads that. All other ranks return None.
    """
    model: Any = engine.partition.model
    if not hasattr(model, "generate"):
        raise UsageError(f"{type(model).__name__} has no generate method")
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if engine.pipeline and getattr(getattr(inner, "config", None), "is_encoder_decoder", False):
        raise UsageError("an encoder-decoder model cannot generate with pipeline above 1")
    inputs = TensorTree.of((args, kwargs))
    padding = _padding_token(inner, kwargs)
    rows = {len(each) if each.dim() else 0 for each in inputs.leaves}
    own_copy = engine.layout.index(engine.rank, "data")
    copies = engine.layout.size("data")
    first = 0
    count = rows.pop() if len(rows) == 1 else 0
    is_plain = all(_suits_any_rows(each, count) for each in (*args, *kwargs.values()))
    if padding is not None and count >= copies and is_plain:
        first, end = count * own_copy // copies, count * (own_copy + 1) // copies
        inputs = inputs.map(lambda each: each[first:end])
    elif own_copy:  # the prompts cannot be divided, so the first copy takes them all
        with engine.evaluating():
            return None
    args, kwargs = inputs.map(lambda each: each.to(engine.device)).open()
    results = []

    def work() -> list[Tensor]:
        with autocast(engine.device, engine.layout.analysis.precision):
            results.append(model.generate(*args, **kwargs))
        return []

    forward = _with_whole_results(inner.forward) if engine.layout.splits_sequence else inner.forward
    forward = _through_stages(engine, forward) if engine.pipeline else forward
    with engine.evaluating(), mock.patch.object(inner, "forward", forward):
        torch.manual_seed(seed + first)  # all stages pick the same tokens
        engine.partition.root(work)
    if engine.rank != own_copy * engine.layout.stride("data"):
        return None
    result = TensorTree.of(results[0], lambda each: isinstance(each, Tensor) or is_cache(each))
    return first, result.map(lambda each: None if is_cache(each) else each.cpu()), padding


def _suits_any_rows(argument: Any, rows: int) -> bool:
    """Returns whether an argument is sure to stay valid when the prompts are divided.

    A list may have an item for each prompt, and a function may tell the prompts by their numbers.
    """
    if isinstance(argument, list | tuple):
        return len(argument) != rows and all(_suits_any_rows(each, -1) for each in argument)
    is_config = hasattr(argument, "max_new_tokens")
    return is_config or isinstance(argument, Tensor | bool | int | float | str | None)


def _padding_token(model: Any, kwargs: dict[str, Any]) -> int | None:
    """Returns the padding token, or None unless the result is Hugging Face's tensor of tokens."""
    configs = [
        each
        for each in (kwargs.get("generation_config"), vars(model).get("generation_config"))
        if each
    ]

    def setting(name: str) -> Any:
        values = (kwargs.get(name), *(getattr(each, name, None) for each in configs))
        return next((each for each in values if each is not None), None)

    if not configs or setting("return_dict_in_generate") or (setting("num_beams") or 1) > 1:
        return None
    token = next((t for t in map(setting, ("pad_token_id", "eos_token_id")) if t is not None), 0)
    return int(token[0] if isinstance(token, list) else token)


def _with_whole_results(forward: Any) -> Any:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        return for_user(forward(*args, **kwargs))

    return run


def _through_chunks(engine: TrainingEngine, call: Any, cache: Any) -> Any:
    """Each chunk's call must find the cache as it was, since its length gives the positions."""
    chunks = len(engine.partition.chunks)
    if cache is None or chunks == 1:
        return [engine.through_stages(call, chunk)[0] for chunk in range(chunks)][-1]
    before, grown = [*cache.layers], {}
    for chunk in range(chunks):
        cache.layers = [*map(copy.copy, before)]
        result = engine.through_stages(call, chunk)[0]
        for number, layer in enumerate(cache.layers):
            if number >= len(before) or layer.get_seq_length() != before[number].get_seq_length():
                grown[number] = layer
    cache.layers = [grown.get(number, each) for number, each in enumerate(cache.layers)]
    return result


def _through_stages(engine: TrainingEngine, forward: Any) -> Any:
    """Returns a `forward` that gives every stage the last one's result, with its own cache."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        assert engine.pipeline
        cache = next(filter(is_cache, kwargs.values()), None)
        kinds = {type(layer).__name__ for layer in cache.layers} if cache is not None else set()
        if unsupported := {kind for kind in kinds if not kind.startswith("Dynamic")}:
            raise UsageError(
                f"pipeline above 1 needs a dynamic cache to generate, not a {min(unsupported)}"
            )
        before = [layer.get_seq_length() for layer in cache.layers] if cache is not None else []
        result = _through_chunks(engine, functools.partial(forward, *args, **kwargs), cache)
        tree = None
        if engine.is_last_stage:
            found = TensorTree.of(result, lambda each: isinstance(each, Tensor) or is_cache(each))
            tree = found.map(lambda each: torch.zeros(_CACHE_MARKER) if is_cache(each) else each)
        tree = engine.pipeline.broadcast_result(tree)
        if cache is not None:
            _keep_length(cache, before, next(t for t in (*args, *_tokens(kwargs)) if t is not None))
        return tree.map(lambda each: cache if each.shape == _CACHE_MARKER else each).open()

    return run


def _tokens(kwargs: dict[str, Any]) -> list[Any]:
    return [kwargs.get("input_ids"), kwargs.get("inputs_embeds")]


def _keep_length(cache: Any, before: list[int], tokens: Tensor) -> None:
    """Grows the cache of the other stages' layers too, by one number for each token.

    The model takes its positions and its masks from the cache's length.
    """
    filler = torch.zeros(len(tokens), 1, tokens.shape[1], 1, device=tokens.device)
    for number, layer in enumerate(cache.layers):
        if layer.get_seq_length() == (before[number] if number < len(before) else 0):
            layer.update(filler, filler)


def joined_tokens(results: list[tuple[int, TensorTree, int | None]]) -> Any:
    """Concatenates what `generate` has returned on the ranks, padded to one length."""
    if len(results) == 1:
        return results[0][1].open()
    outputs = [tree.open() for _, tree, _ in sorted(results, key=lambda each: each[0])]
    length = max(each.shape[1] for each in outputs)
    _, _, padding = results[0]
    pad = torch.nn.functional.pad
    return torch.cat([pad(each, (0, length - each.shape[1]), value=padding) for each in outputs])
