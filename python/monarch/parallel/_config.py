"""This module validates the arguments of `parallelize`, and holds them for the ranks."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from monarch._base.checks import check_int, check_positive
from monarch._base.errors import UsageError
from monarch._runtime.serialization import pickling
from monarch._training.data.loaders import loader_of
from monarch._training.data.sampling import has_plain_order
from monarch.parallel._batch.batch import Batch, unpacked
from monarch.parallel._batch.loader_sample import CountingLoader, sample_of
from monarch.parallel._batch.model_loss import ModelLoss
from monarch.parallel._cluster import bytes_in
from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._model.attributes import BuildHistory


@dataclass
class ModelBuilder:
    """This is the user's `build_model`, pickled.

    Each call uses a new copy of it, because it may hold a model that splitting would change.
    """

    pickled: bytes

    def import_modules(self) -> None:
        """Imports what it names, so that this need not happen while a build is being recorded."""
        pickle.loads(self.pickled)

    def __call__(self) -> Any:
        return pickle.loads(self.pickled)()


@dataclass
class TrainerConfig:
    """This holds the model, the optimizer, the loss and the data that the user has given."""

    build: Callable[[], Any]
    sample: Batch
    optimizer: Callable[..., Any] | None
    scheduler: Callable[..., Any] | None
    loss: Callable[..., Any] | None
    clip: float | None
    seed: int
    memory: float | None
    data: Any
    #: The first batch of `data`, or without that the sample.
    first_loaded: Batch
    #: Whether the user has given the seed. If not, a checkpoint's seed replaces it.
    is_seeded: bool
    history: BuildHistory = field(default_factory=BuildHistory)

    @property
    def users_loss(self) -> Any:
        """Returns `loss` or `compute_loss`, as the user gave it."""
        return self.loss.function if isinstance(self.loss, ModelLoss) else self.loss

    def build_model(self, deferred: bool = True) -> DeferredModel:
        """Builds the model as if this process had built and called none before."""
        with self.history.building():
            built = DeferredModel(self.build, self.seed, deferred)
        self.history.note_built(built.model, self.users_loss)
        return built

    @classmethod
    def of(
        cls,
        build_model: Any,
        sample: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        loss: Any = None,
        clip: float | None = None,
        seed: int | None = None,
        memory_per_proc: int | str | None = None,
        data: Any = None,
        compute_loss: Any = None,
    ) -> "TrainerConfig":
        if isinstance(build_model, nn.Module) or not callable(build_model):
            raise UsageError(
                f"build_model must be a function that makes the model, not a "
                f"{type(build_model).__name__}: that way no process needs to hold all of it"
            )
        examples = {
            "optimizer": (optimizer, "lambda params: AdamW(params, lr=3e-4)"),
            "scheduler": (scheduler, "lambda optimizer: StepLR(optimizer, 100)"),
            "loss": (loss, "torch.nn.functional.mse_loss"),
            "compute_loss": (compute_loss, "lambda model, batch: model(**batch).loss"),
        }
        for name, (given, example) in examples.items():
            if given is not None and (
                not callable(given) or (name == "loss" and isinstance(given, type))
            ):
                raise UsageError(f"{name} must be a function, such as {example}")
        if compute_loss is not None:
            if loss is not None:
                raise UsageError("give either loss or compute_loss, which calls the model itself")
            loss = compute_loss if isinstance(compute_loss, ModelLoss) else ModelLoss(compute_loss)
        if optimizer is None and (scheduler or clip):
            raise UsageError("a scheduler, or clip, needs an optimizer")
        first_loaded = None
        if data is not None:
            if not hasattr(data, "batch_size"):
                raise UsageError(
                    "data must be a DataLoader, whose batch_size is that of a whole step"
                )
            data = loader_of(data)
            if has_plain_order(data):
                check_int("the length of data", len(data.dataset))
            try:
                first_loaded = sample_of(data)
            except Exception as error:
                # With a sample, an error of the data set is left to the step that meets it.
                if sample is None or isinstance(error, CountingLoader):
                    raise
        if sample is None and data is None:
            raise UsageError(
                "parallelize needs sample=(x, y), the largest batch that it will be given"
            )
        sample = first_loaded if sample is None else batch_in(sample)
        sample.require_clear(sample)
        return cls(
            ModelBuilder(pickling.dumps(build_model)),
            sample,
            optimizer,
            scheduler,
            loss,
            None if clip is None else check_positive("clip", clip),
            0 if seed is None else check_int("seed", seed, 0, 2**64 - 1),
            None if memory_per_proc is None else bytes_in("memory_per_proc", memory_per_proc),
            data,
            first_loaded or sample,
            seed is not None,
        )


def batch_in(item: Any) -> Batch:
    """Makes a batch of `(x, y)`, `(x,)` or `x`."""
    return item if isinstance(item, Batch) else Batch.cut_or_whole(*unpacked(item))
