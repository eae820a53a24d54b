"""This module finds the batches that lead a model along different paths, as with or without images.

A module that only some paths call is no block. Its weights then stay gathered for a whole call, so
ranks whose micro-batches take different paths still meet in the same collectives.
"""

import contextlib
import re
from collections.abc import Mapping

from monarch.parallel._batch.batch import Batch
from monarch.parallel._batch.loader_sample import LoadedBatch

_TRACED_ROWS = 2
#: How many of a loader's first samples are collated alone, to see what inputs each has.
_PROBED_ROWS = 8
#: The names of the inputs that Hugging Face's multimodal models can do without.
_MEDIA = re.compile(r"pixel_|image|video|audio|input_features|feature_attention|aspect_ratio")


def batches_to_trace(sample: Batch) -> tuple[Batch, list[Batch]]:
    """Returns a few rows of the sample that have the most inputs, and batches that have fewer."""
    rows = min(_TRACED_ROWS, sample.rows)
    first, others = 0, []
    if isinstance(sample, LoadedBatch):
        alone: dict[int, tuple[int, Batch]] = {}
        for row in range(min(_PROBED_ROWS, sample.rows)):
            with contextlib.suppress(Exception):  # a collator may need several samples
                batch = sample.take(row, 1)
                inputs = sum(0 not in each.shape for each in batch.tree.leaves)
                alone.setdefault(inputs, (row, batch))
        if len(alone) > 1:
            first = min(alone.pop(max(alone))[0], sample.rows - rows)
            others = [batch for _, batch in alone.values()]
    traced = sample.take(first, rows)
    x, y = traced.tree.open()
    if isinstance(x, Mapping) and "input_ids" in x and any(_MEDIA.match(str(key)) for key in x):
        text = {key: value for key, value in x.items() if not _MEDIA.match(str(key))}
        others.append(Batch.collated(text, y, rows))
    return traced, others
