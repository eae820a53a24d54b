"""This module finds how tensor and context ranks would split a traced model, and at what cost."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping

from monarch._runtime.errors import summarize
from monarch.parallel._analysis.cut_points import CutPoints
from monarch.parallel._analysis.like_blocks import find_like_blocks, with_like_blocks
from monarch.parallel._analysis.profile import BlockCost, profile
from monarch.parallel._analysis.results import ModelAnalysis, Request
from monarch.parallel._analysis.timing import OpTimer
from monarch.parallel._analysis.trace import Trace, Tracer
from monarch.parallel._batch.batch import Batch
from monarch.parallel._deferred_init.replay import RecordedStorage
from monarch.parallel._experts.layers import Kind, fused_shard_specs
from monarch.parallel._tensor_parallel.dry_run import DryRun, DryRunGroup, DryRunner
from monarch.parallel._tensor_parallel.search import Role, find_roles, is_thin, search_splits
from monarch.parallel._tensor_parallel.tensor import ShardSpec

#: Unless memory is short, a sequence is split only if each rank gets so many of its positions.
_TENSOR_POSITIONS_MIN, _CONTEXT_POSITIONS_MIN = 256, 4096
#: Sequence parallelism is chosen unless it sends so many times the bytes.
_SENT_RATIO_MAX = 1.25


class SplitAnalyzer:
    """A split analyzer adds to an analysis the splits and costs for each size that is requested.

    `trace` is of the model as one process runs it. The `stateful` blocks cannot be recomputed.
    """

    def __init__(
        self,
        analysis: ModelAnalysis,
        tracer: Tracer,
        trace: Trace,
        batch: Batch,
        cut_points: CutPoints,
        stateful: Collection[int],
        timer: OpTimer | None,
    ) -> None:
        self._analysis = analysis
        self._tracer = tracer
        self._trace = trace
        self._batch = batch
        self._cut_points = cut_points
        self._stateful = stateful
        self._timer = timer
        self._like: dict[int, int] = {}
        self._runner = DryRunner(tracer.model, tracer.blocks, tracer.recorder)

    def add_all(self, names: Mapping[RecordedStorage, str], splittable: Collection[str]) -> None:
        """`names` has the weights by their storages. It leaves the tracer skipping like blocks."""
        analysis, request = self._analysis, self._analysis.request
        plain = DryRun({}, self._trace, {}, [], [])
        analysis.costs[1, 1] = self._costs(plain)
        roles = find_roles(self._tracer.model, self._trace.forward(), names, splittable)
        if analysis.head and f"{analysis.head}.weight" in splittable:
            roles[f"{analysis.head}.weight"] = Role(0, True)
        self._like = find_like_blocks(
            analysis, self._tracer.model, self._trace, names, roles, self._stateful
        )
        self._tracer.skipped = {analysis.blocks[index] for index in self._like}
        running = {
            name for name, each in analysis.weights.items() if each.blocks[0] not in self._like
        }
        own_roles = {name: role for name, role in roles.items() if name in running}
        for size in sorted(request.tensor_sizes | {1}):
            try:
                dry_run = plain if size == 1 else self._search(size, own_roles, running)
            except Exception as error:
                reason = f"the model fails with split weights: {summarize(error)}"
                analysis.unsupported_dimensions["tensor"] = reason
                break
            if size > 1:
                specs = with_like_blocks(dry_run.shard_specs, analysis.blocks, self._like)
                analysis.shard_specs[size] = specs
                analysis.costs[size, 1] = self._costs(dry_run)
                analysis.unsplit[size] = self._reasons(specs, roles, splittable, size)
                self._add_sequence(size, dry_run, request)
            if size in request.tensor_sizes:
                self._add_contexts(size, dry_run.shard_specs, request)

    def _search(self, size: int, roles: dict[str, Role], running: set[str]) -> DryRun[Trace]:
        fused: dict[str, ShardSpec] = {}
        for name, layer in self._analysis.expert_layers.items():
            if layer.kind is not Kind.LISTED and not layer.obstacle and running >= {*layer.weights}:
                fused |= fused_shard_specs(name, self._tracer.model.get_submodule(name), size)
        trace = functools.partial(self._tracer.run, self._batch)
        return search_splits(self._runner, trace, roles, fused, size)

    def _add_sequence(self, size: int, without: DryRun[Trace], request: Request) -> None:
        analysis = self._analysis
        is_long = analysis.length >= size * _TENSOR_POSITIONS_MIN
        is_optional = request.sequence is None
        if request.sequence is False or not analysis.sequence_blocks:
            return
        if is_optional and not (is_long or request.is_thorough):
            analysis.could_split_more = True
            return
        if dry_run := self._split_sequence("sequence", without.shard_specs, size, True, 1):
            sent, before = (
                sum(c.sent_bytes for c in run.collectives) for run in (dry_run, without)
            )
            if not is_optional or sent <= _SENT_RATIO_MAX * before:
                analysis.sequence_sizes.add(size)
                analysis.costs[size, 1] = self._costs(dry_run)

    def _add_contexts(self, size: int, specs: dict[str, ShardSpec], request: Request) -> None:
        analysis = self._analysis
        for context in sorted(request.context_sizes - {1}):
            if "context" in analysis.unsupported_dimensions or request.procs % (size * context):
                continue
            if len(request.context_sizes) > 1:
                fewest = 1 if request.is_thorough else _CONTEXT_POSITIONS_MIN
                if analysis.length < context * fewest:
                    analysis.could_split_more = True
                    continue
            splits_sequence = size in analysis.sequence_sizes
            if dry_run := self._split_sequence("context", specs, size, splits_sequence, context):
                analysis.costs[size, context] = self._costs(dry_run)

    def _split_sequence(
        self, option: str, specs: dict[str, ShardSpec], size: int, by_tensor: bool, context: int
    ) -> DryRun[Trace] | None:
        """Makes a dry run. If that fails, it notes why the strategy cannot have this option."""
        analysis = self._analysis
        if option in analysis.unsupported_dimensions:
            return None
        group = DryRunGroup(size, self._tracer.recorder, by_tensor)
        trace: Callable[[], Trace] = functools.partial(self._tracer.run, self._batch)
        try:
            dry_run = self._runner.run(trace, specs, group, context, analysis.sequence_blocks)
        except Exception as error:
            reason = f"the model fails with a split sequence: {summarize(error)}"
        else:
            if not dry_run.kept:
                return dry_run
            reason = "the model keeps an activation after its call, as in an attribute"
        analysis.unsupported_dimensions[option] = reason
        return None

    def _costs(self, dry_run: DryRun[Trace]) -> list[BlockCost]:
        view, weights = self._tracer.recorder.view, self._analysis.weights
        held = dict(self._tracer.model.named_parameters()) | dry_run.shards
        gradients = {
            view(each.grad).storage: weights[name].is_table
            for name, each in held.items()
            if each.grad is not None
        }
        costs = profile(
            dry_run.trace,
            self._batch.rows,
            self._cut_points,
            [view(each).storage for each in held.values()],
            gradients,
            dry_run.collectives,
            self._timer,
            self._analysis.request.is_for_absent_gpus or self._tracer.device.type != "cpu",
        )
        for index, source in self._like.items():
            own, costs[index] = costs[index], copy.copy(costs[source])
            costs[index].arriving_bytes = own.arriving_bytes
            costs[index].returning_bytes = own.returning_bytes
        for index in self._stateful:  # recomputing it would update its buffers or attributes twice
            costs[index].recomputable_bytes = costs[index].selective_bytes = 0
        return costs

    def _reasons(
        self,
        specs: Collection[str],
        roles: Mapping[str, Role],
        splittable: Collection[str],
        size: int,
    ) -> dict[str, str]:
        """Says why each matrix that stays whole does so."""
        analysis = self._analysis
        fused = {
            name: layer.obstacle or f"{size} ranks cannot share the features of its experts"
            for layer in analysis.expert_layers.values()
            for name, index in layer.weights.items()
            if index is None
        }

        def reason(name: str, shape: tuple[int, ...]) -> str:
            if name in fused:
                return fused[name]
            if name in roles:
                if (side := shape[roles[name].axis]) % size:
                    return f"{size} does not divide {side}"
                return "the model also needs it whole"
            if analysis.weights[name].has_hooks:
                return "its hook needs the whole gradient"
            if name not in splittable:
                return "it is used outside of its block"
            if len(shape) == 2 and is_thin(shape):
                return "it is too thin to gain"
            return "it is in no plain matrix product"

        return {
            name: reason(name, weight.shape)
            for name, weight in analysis.weights.items()
            if len(weight.shape) > 1 and name not in specs
        }
