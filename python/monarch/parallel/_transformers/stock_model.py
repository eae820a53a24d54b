"""This module makes the model that Hugging Face's own code sees, which has no weights."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from monarch._base.errors import UsageError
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
    if not hasattr(model, "save_pretrained"):
        raise UsageError(
            f"model_init must give a Hugging Face or PEFT model, not a {type(model).__name__}. "
            "For any other, use parallelize"
        )
    if any(getattr(each, "gradient_checkpointing", False) for each in model.modules()):
        raise UsageError("turn on activation_checkpointing in args, and not in model_init")
    return model


class WrappedModel(nn.Module):
    """A `WrappedModel` is what the stock loops call in the place of the model, as they do DDP."""

    def __init__(self, remote: RemoteModel, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.module = remote.model
        self._tensors = remote.tensors
        self.forward = forward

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
