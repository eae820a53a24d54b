"""This module makes a trainer's plans on its ranks."""

import functools

import torch

from monarch._groups.groups import gather
from monarch.parallel._analysis.model_analysis import analyze_model
from monarch.parallel._analysis.results import ModelAnalysis, Request
from monarch.parallel._cluster import Cluster
from monarch.parallel._config import TrainerConfig
from monarch.parallel._plan import Plan
from monarch.parallel._planning.measure import measure
from monarch.parallel._planning.problem import check_plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._planning.requests import best_plan, request_for
from monarch.parallel._rank.rank_groups import RankGroups
from monarch.parallel._rank.results import Planned
from monarch.parallel._strategy import Strategy


class RankPlanner:
    """A `RankPlanner` measures the mesh and, on rank 0, analyzes the model, each only once."""

    def __init__(self, config: TrainerConfig, groups: RankGroups, device: torch.device) -> None:
        self._config = config
        self._groups = groups
        self._device = device
        self._analyses: list[ModelAnalysis] = []
        self._measured: dict[torch.dtype, Cluster] = {}

    def plan(
        self,
        requested: Strategy | Plan,
        cluster: Cluster | None,
        rows: int | None = None,
        copies: int = 1,
    ) -> Planned | None:
        """Makes a plan, or checks the one that is given. Only rank 0 returns it.

        A cluster that is needed and not given is measured. Replicas give the `rows` of their share
        of a batch, and how many `copies` of the mesh share a host.
        """
        request = request_for(requested, self._groups.size)
        must_measure = cluster is None and not isinstance(requested, Plan)
        analyze = functools.partial(self._analyze, must_measure or bool(self._measured))
        analysis = analyze(request) if self._groups.rank == 0 else None
        if must_measure:
            own_dtype = analysis and (torch.bfloat16 if request.precision else analysis.dtype)
            cluster = self._measure(gather(self._groups.world, own_dtype)[0], copies)
        if analysis is None:
            return None
        if isinstance(requested, Plan):
            check_plan(analysis, requested)
            return Planned(RankLayout(analysis, requested), cluster)
        assert cluster
        # Replicas always split the batch.
        was_left_open = rows is None and not requested._splits_batches()
        capped = cluster.capped(self._config.memory)
        rows = rows or self._config.sample.rows_to_plan(self._groups.size)
        analysis, plan = best_plan(analysis, analyze, capped, rows, requested)
        return Planned(RankLayout(analysis, plan, was_left_open), cluster)

    def _analyze(self, is_measured: bool, request: Request) -> ModelAnalysis:
        """Returns an analysis that covers the request, a new one if need be."""
        for known in self._analyses:
            if known.serves(request):
                return known
        is_timed = is_measured and self._device.type == "cpu" and request.precision is None
        self._analyses.append(analyze_model(self._config, self._device, request, is_timed))
        return self._analyses[-1]

    def _measure(self, dtype: torch.dtype, copies: int) -> Cluster:
        if dtype not in self._measured:
            with self._groups.temporary(self._groups.rank) as groups:
                self._measured[dtype] = measure(
                    groups, self._groups.world, self._device, dtype, copies
                )
        return self._measured[dtype]
