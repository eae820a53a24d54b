"""This package splits an ordinary model over a mesh, by a plan that it makes and explains."""

from monarch.parallel._batch.statistics import gather_batch, sum_batch
from monarch.parallel._cluster import Cluster, Device, Link
from monarch.parallel._controller.driver import Stats
from monarch.parallel._controller.parallelize import parallelize, plan
from monarch.parallel._controller.progress import StepRecord
from monarch.parallel._controller.trainer import Trainer
from monarch.parallel._in_place.split import split
from monarch.parallel._plan import Plan
from monarch.parallel._strategy import Strategy

__all__ = [
    "Cluster",
    "Device",
    "Link",
    "Plan",
    "Stats",
    "StepRecord",
    "Strategy",
    "Trainer",
    "gather_batch",
    "parallelize",
    "plan",
    "split",
    "sum_batch",
]
