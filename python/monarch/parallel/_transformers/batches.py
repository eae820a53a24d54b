"""This module turns the inputs of Hugging Face's `Trainer` into batches for the procs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from monarch.parallel._batch.batch import Batch
from monarch.parallel._transformers.remote_loss import CONTEXT, SHARES, LossContext


def batch_of(inputs: Mapping[str, Any], config: Any) -> Batch:
    """Returns a batch that can be cut into its rows, or else a whole one."""
    batch = Batch.cut_or_whole(dict(inputs), None)
    ids, token = inputs.get("input_ids"), getattr(config, "image_token_id", None)
    # There may be as many images as rows, and yet not one for each.
    has_uneven_images = (
        isinstance(ids, Tensor) and token is not None and len((ids == token).sum(-1).unique()) > 1
    )
    return batch.as_whole() if batch.lookalikes or has_uneven_images else batch


def batch_for_own_loss(
    inputs: Mapping[str, Any],
    rows: tuple[Mapping[str, Any], Tensor] | None,
    context: LossContext,
    config: Any,
) -> Batch:
    """`rows` has the inputs in a form that may be cut, with each row's share, if there is one."""
    if rows is not None:
        batch = batch_of({**rows[0], CONTEXT: context, SHARES: rows[1]}, config)
        if not batch.whole:
            return batch
    return Batch.ready_made({**inputs, CONTEXT: context, SHARES: torch.ones(1)}, None)
