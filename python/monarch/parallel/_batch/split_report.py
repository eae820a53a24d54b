"""This module defines what the checks have found out about splitting a model's batches."""

import enum
from dataclasses import dataclass, field


class Weighting(enum.Enum):
    """This says how the losses of a batch's micro-batches make up the loss of the batch."""

    #: A mean over whatever the loss itself was seen to divide by, such as the weights of classes.
    DIVISOR = enum.auto()
    #: A mean over the labels that count, or else over the rows that the collator gave.
    TERMS = enum.auto()
    #: A mean over all labels, of a model that can generate but does not shift them.
    UNSHIFTED = enum.auto()
    #: A mean over the samples.
    SAMPLES = enum.auto()
    #: A Hugging Face model's own loss that is no mean, as CTC's is by default.
    SUM = enum.auto()


class Merge(enum.Enum):
    """This says how the micro-batches' values of a buffer make up that of the batch.

    A mean or a sum is taken of their changes.
    """

    MEAN = enum.auto()
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()


@dataclass
class SplitReport:
    """This report is the same on all ranks, and lasts as long as a plan does.

    A signature is a checksum: that of a batch covers its structure, and that of a loss its terms.
    """

    #: Why a batch cannot be split at all, or "".
    coupling: str = ""
    weighting: Weighting | None = None
    #: The signatures of the batches that have been checked for training, and for inference.
    trained_signatures: set[int] = field(default_factory=set)
    inferred_signatures: set[int] = field(default_factory=set)
    #: The signatures of the losses that have been checked.
    loss_signatures: set[int] = field(default_factory=set)
    #: For a loss's signature, the indices of the divisors that grow with the batch.
    growing_divisors: dict[int, set[int]] = field(default_factory=dict)
    #: For a loss's signature, the index of the divisor that weighs it, and its value for one row.
    weighing_divisors: dict[int, tuple[int, float]] = field(default_factory=dict)
    #: The rule for each buffer that has one. Any other keeps what the first micro-batch has left.
    merges: dict[str, Merge] = field(default_factory=dict)
    #: The buffers without a rule, for which that value is not the whole batch's.
    unmerged: set[str] = field(default_factory=set)
    #: The paths of the model's own generators that draw more for more rows. Each micro-batch but
    #: the first takes another stream of these, or else all data ranks would draw the same noise.
    row_generators: set[tuple[object, ...]] = field(default_factory=set)
    #: Whether a model's own loss can be split only if all rows have equally many labels.
    needs_even_labels: bool = False
    #: Whether `forward` may split a batch. A list with an item for each sample cannot be joined.
    can_join_results: bool = True
