"""This module controls the random draws in a model's `forward`, by function modes.

Most draws are each row's own noise, and need nothing. But some are made once for a whole batch, and
a trace or a check of the model needs the same result each time.
"""

import random
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monarch._native import mix_seed
from monarch.parallel._model.wrapper_tensor import name_of

#: A call site is the file and the line of the user's code that asks for a draw.
CallSite = tuple[str, int]

#: The global generators besides torch's.
GENERATORS: dict[str, Any] = {"random": random, "numpy": numpy.random}

_UNIFORM = frozenset({"rand", "rand_like", "uniform_"})
_NORMAL = frozenset({"randn", "randn_like", "normal_"})
_BERNOULLI = frozenset({"bernoulli", "bernoulli_"})
_DRAWS = _UNIFORM | _NORMAL | _BERNOULLI | {"normal", "randint", "randperm", "multinomial"}
#: The only argument of these functions that is a plain float is the probability of dropout.
_DROPOUTS = frozenset(
    """dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
    feature_dropout scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh
    rnn_relu""".split()  # noqa: SIM905
)
#: These replace uniform draws. HIGH keeps a layer that is skipped if `rand < drop`, and LOW one
#: that runs only if `rand < keep`.
HIGH, LOW = 0.99, 0.01


def _call_site() -> CallSite:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("monarch.", "torch.")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class SharedDraws(TorchFunctionMode):
    """This mode gives the draws at `sites` the same values on all ranks that have the same seed.

    One process draws once for a whole batch whether LayerDrop skips a layer. Shard ranks gather
    each layer's weights together, so they must all decide alike.
    """

    def __init__(self, sites: Collection[CallSite], seed: int, device: torch.device) -> None:
        super().__init__()
        self._sites, self._seed, self._device = sites, seed, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) not in _DRAWS:
            return func(*args, **kwargs or {})
        return torch.compiler.disable(self._draw)(func, args, kwargs or {})  # type: ignore[no-untyped-call]

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _call_site() not in self._sites:
            return func(*args, **kwargs)
        self._seed = mix_seed(self._seed, 0)
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(self._seed)
            if gpus:
                torch.cuda.manual_seed(self._seed)
            return func(*args, **kwargs)


class RecordedDraws(TorchFunctionMode):
    """This mode records the shapes that a trace draws between blocks.

    It also sets each uniform draw of a number or a vector to `uniform`, so that LayerDrop skips no
    layer.
    """

    def __init__(self, uniform: float, is_inside_block: Callable[[], bool]) -> None:
        super().__init__()
        self._uniform, self._is_inside_block = uniform, is_inside_block
        self.shapes: dict[CallSite, set[tuple[int, ...]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (name := name_of(func)) in _DRAWS and not self._is_inside_block():
            self.shapes.setdefault(_call_site(), set()).add(tuple(result.shape))
            if name in _UNIFORM and result.dim() <= 1:
                result.detach().fill_(self._uniform)
        return result


class NoNoise(TorchFunctionMode):
    """This mode turns dropout off and common draws into constants, to make calls comparable."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _DROPOUTS:
            args = [0.0 if type(each) is float else each for each in args]
            kwargs = kwargs | dict.fromkeys(kwargs.keys() & {"p", "dropout", "dropout_p"}, 0.0)
        result = func(*args, **kwargs)
        if name == "uniform_" and len(args) > 2:
            return _filled(result, args[1] + HIGH * (args[2] - args[1]))
        if name in _UNIFORM or name in _NORMAL:
            return _filled(result, HIGH)
        return _filled(result, 1) if name in _BERNOULLI else result


def _filled(tensor: Tensor, value: float) -> Tensor:
    tensor.detach().fill_(value)
    return tensor
