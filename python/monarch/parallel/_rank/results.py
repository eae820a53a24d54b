"""This module has what a rank answers to the commands."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from monarch._training.tensor_tree import TensorTree
from monarch.parallel._cluster import Cluster
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.totals import StepTotals

#: The identity of a machine, and the id of a process there.
ProcessId = tuple[str, int]
#: The totals and the gradients of one replica's share of a step, and the rows of the whole step.
BackwardResult = tuple[StepTotals, dict[str, Tensor], int]


class Planned(NamedTuple):
    """`Planned` has a plan's layout, and the cluster that it was made for if one was needed."""

    layout: RankLayout
    cluster: Cluster | None


class Loaded(NamedTuple):
    """`Loaded` says where training goes on after a checkpoint was read."""

    steps: int
    samples: int  # the position in `data`


class ForwardResult(NamedTuple):
    """A `ForwardResult` has one rank's share of the model's result."""

    #: Each has the first of its rows, the result for them, their number and their weight.
    parts: list[tuple[int, TensorTree, int, float]]
    #: For each tensor of the result, the axes that count the rows.
    row_axes: list[list[int]]


@dataclass
class StepReport:
    """A `StepReport` describes one step on one rank."""

    steps: int
    loss: float
    gradient_norm: float | None
    learning_rates: list[float]
    samples: int
    tokens: int
    metrics: dict[str, float]
    #: The time of this rank's own work, or from `Train` on one mesh, that of each rank.
    busy_seconds: list[float]
    #: From `Train`: the time since the step before it.
    seconds: float = 0.0
