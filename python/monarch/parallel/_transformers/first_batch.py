"""This module takes a sample batch from the data of Hugging Face's `Trainer`, for the planner."""

import copy
from collections.abc import Mapping
from typing import Any
from unittest import mock

import transformers
from torch.utils.data import IterableDataset

from monarch._base.errors import UsageError
from monarch.parallel._deferred_init.deferred_model import preserving_rng_state


def first_batch(trainer: transformers.Trainer) -> Mapping[str, Any]:
    """Returns the first batch for training, or else for evaluation, and leaves no trace of that.

    A stream is copied first, since it may give each sample only once.
    """
    trains = trainer.train_dataset is not None
    data: Any = trainer.train_dataset if trains else trainer.eval_dataset
    if isinstance(data, dict):
        data = next(iter(data.values()))
    if isinstance(data, IterableDataset):
        try:
            data = copy.deepcopy(data)
        except TypeError as error:
            raise UsageError(
                f"the procs start with a batch, but the data cannot be copied ({error}). "
                'Give options={"sample": batch}'
            ) from None
    with preserving_rng_state(), mock.patch.object(trainer, "train_dataset", data):
        loader = trainer.get_train_dataloader() if trains else trainer.get_test_dataloader(data)
        batch = next(iter(loader))
    if trainer.accelerator.gradient_state.active_dataloader is loader:
        loader.end()  # or an evaluation would take it for its own
    return trainer._prepare_inputs(batch)
