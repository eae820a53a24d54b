"""This module makes the model that Hugging Face's own code sees, which has no weights."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from monarch._base.errors import UsageError
from monarch._runtime.serialization import pickling
from monarch._torch.modules import child_dict
from monarch.parallel._deferred_init.deferred_model import DeferredModel, preserving_rng_state
from monarch.parallel._transformers.remote_model import RemoteModel


def build_without_weights(
    build: Callable[[], nn.Module], seed: int, previous: nn.Module | None
) -> Any:
    """Returns what `model_init` makes, with deferred weights. Raises if it cannot be trained.

    `previous` is the last model from the same function, with which this one must share nothing.
    """
    with preserving_rng_state():
        model = DeferredModel(build, seed).model
        if previous is None:
            previous = DeferredModel(build, seed).model
    shares_modules = {*model.modules()} & {*previous.modules()}
    if shares_modules and {*model.parameters()} & {*previous.parameters()}:
        raise UsageError("model_init must make a new model each time, with its own parameters")
    require_trainable(model)
    return model


def store_model(model: nn.Module, file: Path) -> bytes:
    """Writes a model with its weights, and returns a pickled function that maps it into memory."""
    require_trainable(model)
    torch.save(model, file, pickle_module=cloudpickle)
    return pickling.dumps(functools.partial(_load, file, {*map(type, model.modules())}))


def _load(file: Path, kinds: set[type]) -> Any:
    """`kinds` is there so that the classes are imported before the load, which may be recorded."""
    return torch.load(file, "cpu", mmap=True, weights_only=False)


def require_trainable(model: nn.Module) -> None:
    if not hasattr(model, "save_pretrained"):
        raise UsageError(
            f"model_init must give a Hugging Face or PEFT model, not a {type(model).__name__}. "
            "For any other, use parallelize"
        )
    if any(getattr(each, "gradient_checkpointing", False) for each in model.modules()):
        raise UsageError("turn on activation_checkpointing in args, and not in model_init")


class WrappedModel(nn.Module):
    """A `WrappedModel` is what the stock loops call in the place of the model, as they do DDP.

    Nothing unwraps it, so it shows the model's class and names. A loss may depend on them: label
    smoothing shifts the labels only for the class of a causal language model.
    """

    def __init__(self, remote: RemoteModel, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.module = remote.model
        self._tensors = remote.tensors
        self.forward = forward

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return type(child_dict(self)["module"])

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._tensors.have_gradients = False

    def __getattr__(self, name: str) -> Any:
        module = child_dict(self)["module"]
        return module if name == "module" else getattr(module, name)


class RemoteSavePretrained:
    """A `RemoteSavePretrained` replaces a model's `save_pretrained`, and has the procs save it.

    A copy of the model has weights of its own, and so gets the method of its class back.
    """

    def __init__(self, model: Any, save: Callable[[Any, Any, dict[str, Any]], None]) -> None:
        self._model = model
        self._save = save

    def __call__(self, save_directory: Any, state_dict: Any = None, **options: Any) -> None:
        model = self._model
        if state_dict is None:
            self._save(model, save_directory, options)
        else:
            type(model).save_pretrained(model, save_directory, state_dict=state_dict, **options)

    def __reduce__(self) -> Any:
        return functools.partial, (type(self._model).save_pretrained, self._model)


class RemoteGenerate:
    """A `RemoteGenerate` replaces a model's `generate`, and has the procs generate."""

    def __init__(self, model: Any, generate: Callable[..., Any]) -> None:
        self._model = model
        self._generate = generate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._generate(*args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (type(self._model).generate, self._model)
