"""This module prepares a model's results, which may be split or lazy, for their uses."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from monarch._training.tensor_tree import TensorTree
from monarch.parallel._batch.lazy_logits import LazyLogits
from monarch.parallel._model.wrapper_tensor import WrapperTensor
from monarch.parallel._tensor_parallel.tensor import whole


def for_user(output: Any) -> Any:
    """Returns it with plain tensors only."""
    return _mapped(
        output, lambda each: each.computed() if type(each) is LazyLogits else whole(each)
    )


def for_loss(output: Any) -> Any:
    """Returns it with no split tensors. Logits that are lazy stay so."""
    return _mapped(output, whole)


def for_trial(output: Any) -> Any:
    """Puts the head's input in the place of lazy logits, since it shows the same dependencies."""
    return _mapped(output, lambda t: whole(t.product.hidden if type(t) is LazyLogits else t))


def _mapped(output: Any, function: Callable[[Any], Tensor]) -> Any:
    if isinstance(output, Tensor):
        return function(output)
    # A cache must stay the object that it is.
    tree = TensorTree.of(output, lambda each: isinstance(each, Tensor) or is_cache(each))
    if not any(isinstance(each, WrapperTensor) for each in tree.leaves):
        return output
    return tree.map(lambda each: each if is_cache(each) else function(each)).open()


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length") and hasattr(value, "layers")
