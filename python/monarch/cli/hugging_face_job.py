"""This module describes, for `monarch plan`, the usual way to train a Hugging Face model."""

import functools
from typing import Any

import click
import torch
import transformers

from monarch.parallel import Strategy

#: The first of these that knows a configuration builds the model.
_TASKS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM"


def arguments_for(source: str, batch: int, length: int) -> dict[str, Any]:
    """Returns those of `plan`: text, AdamW, float32 weights, and bfloat16 for computing.

    Only the configuration is read, and no code that comes with it is run.
    """
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise click.ClickException(f"no model's configuration is at {source}: {error}") from None
    mappings = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS)
    kind = next((each[type(config)] for each in mappings if type(config) in each), None)
    if kind is None:
        raise click.ClickException(f"{config.model_type} is no model of text: plan it in a script")
    tokens = torch.ones(1, length, dtype=torch.int64).expand(batch, length)
    return {
        "build_model": functools.partial(kind._from_config, config, dtype=torch.float32),
        "sample": {"input_ids": tokens, "labels": tokens},
        "optimizer": torch.optim.AdamW,
        "strategy": Strategy.auto(precision="bfloat16"),
    }
