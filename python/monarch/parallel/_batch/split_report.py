"""What the checks of a running model have found out about its samples and its loss."""

import enum
from dataclasses import dataclass, field


class Weighting(enum.Enum):
    """How the losses of a batch's parts make up the loss of the batch."""

    #: A mean over whatever the loss itself was seen to divide by, such as the weights of classes.
    DIVISOR = enum.auto()
    #: A mean over the labels that count, or else over the rows that the collator gave.
    TERMS = enum.auto()
    #: A mean over all labels, of a model that can generate but does not shift them.
    UNSHIFTED = enum.auto()
    SAMPLES = enum.auto()
    #: A Hugging Face model's own loss that is no mean, as CTC's is by default.
    SUM = enum.auto()


class Merge(enum.Enum):
    """How the parts' values of a buffer make up that of the batch. A mean or a sum is of their
    changes."""

    MEAN = enum.auto()
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()


@dataclass
class SplitReport:
    """They are the same on all ranks, and last as long as a plan does."""

    #: Why a batch cannot be split at all, or "".
    coupling: str = ""
    weighting: Weighting | None = None
    #: The forms of the batches and of the losses that have been checked.
    batch_forms: set[int] = field(default_factory=set)
    loss_forms: set[int] = field(default_factory=set)
    #: For a form of loss, the places of the divisors that grow with the batch.
    growing_divisors: dict[int, set[int]] = field(default_factory=dict)
    #: For a form of loss, the place of the divisor that it is weighted by, and that of one row.
    weighing_divisors: dict[int, tuple[int, float]] = field(default_factory=dict)
    #: By a buffer's name. Any other takes the value that a batch's first part has left.
    merges: dict[str, Merge] = field(default_factory=dict)
    #: Those others, if that is not the whole batch's value.
    unmerged: set[str] = field(default_factory=set)
    #: The forms of the batches whose evaluation has been checked, on rows that differ.
    inferred_forms: set[int] = field(default_factory=set)
    #: The paths of the model's own generators that draw more for more rows. Each micro-batch but
    #: the first takes another stream of these, or else all data ranks would draw the same noise.
    row_generators: set[tuple[object, ...]] = field(default_factory=set)
    #: Whether a model's own loss can be split only if all rows have equally many labels.
    needs_even_labels: bool = False
    #: Whether `forward` may split a batch. A list with an item for each sample cannot be joined.
    can_join_results: bool = True
