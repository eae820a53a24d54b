"""This module seeds the random generators for each micro-batch.

A seed depends on the run's seed, the step and the micro-batch's rows, and on no earlier draw. So a
step draws the same numbers when it is run again, as after a failure or from a checkpoint.
"""

from collections.abc import Collection

import torch
from torch import nn

from monarch._native import mix_seed
from monarch._training.rng import seed_all
from monarch.parallel._model.attributes import generators_of
from monarch.parallel._model.random_draws import GENERATORS
from monarch.parallel._rank.micro_batches import RowSpan

# These are mixed into a seed to say what it is for. No row has such a number.
_SHARED, _INFERENCE = 2**64 - 1, 2**64 - 2


def call_seed(run_seed: int, steps: int, inference: int) -> int:
    """Returns the seed of a training step, or that of the inference call with a number above 0."""
    seed = mix_seed(run_seed, steps)
    return mix_seed(mix_seed(seed, _INFERENCE), inference) if inference else seed


def seed_micro_batch(
    seed: int, span: RowSpan, stage: int, device: torch.device, shared_generators: Collection[str]
) -> int:
    """Seeds the global generators, and returns the seed for draws that are made once for a batch.

    Torch's generators are then equal within a tensor group. Python's and NumPy's are so on all
    stages too, and those in `shared_generators` also on all data ranks.
    """
    batch_seed = mix_seed(mix_seed(seed, _SHARED), span.batch_start)
    rows_seed = mix_seed(seed, span.first)
    stage_seed = mix_seed(rows_seed, stage)
    seed_all(rows_seed)
    torch.default_generator.manual_seed(stage_seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(stage_seed)
    for name in shared_generators:
        GENERATORS[name].seed(batch_seed % 2**32)
    return batch_seed


def branch_generators(model: nn.Module, paths: set[tuple[object, ...]], span: RowSpan) -> None:
    """Gives the model's generators at `paths` a new stream, unless the span starts its batch."""
    if paths and span.first != span.batch_start:
        generators = generators_of(model)
        for path in paths & generators.keys():
            generators[path].branch(span.first)
