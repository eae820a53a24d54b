"""This module runs one rank's passes and updates under one plan. All ranks make the same calls."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._groups.groups import Groups
from monarch._native import Pipeline
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._analysis.trace import autocast
from monarch.parallel._batch.batch import Batch
from monarch.parallel._batch.loss import Loss, LossAdapter
from monarch.parallel._batch.outputs import for_loss, for_trial, for_user
from monarch.parallel._batch.statistics import BatchStatistics, Statistic
from monarch.parallel._config import TrainerConfig
from monarch.parallel._model.all_to_all import AllToAll
from monarch.parallel._model.attributes import AttributeBaseline
from monarch.parallel._model.random_draws import NoNoise, SharedDraws
from monarch.parallel._optimizers.optimizers import Optimizers
from monarch.parallel._optimizers.whole_updates import WholeUpdates
from monarch.parallel._pipeline.channel import StageChannel
from monarch.parallel._pipeline.splitter import StageSplitter, TensorKey
from monarch.parallel._planning.rank_layout import DATA_RANKS, RankLayout
from monarch.parallel._rank.buffers.model_buffers import BufferSync
from monarch.parallel._rank.gradients import GradientReducer
from monarch.parallel._rank.loss_weighting import (
    graph_without_values,
    scale_of_one_process,
    weighted_loss,
    with_own_num_items,
)
from monarch.parallel._rank.micro_batches import (
    EVERYTHING,
    MicroBatch,
    RowSpan,
    slice_batch,
    spans_of,
)
from monarch.parallel._rank.partition import ModelPartition
from monarch.parallel._rank.seeding import branch_generators, call_seed, seed_micro_batch
from monarch.parallel._rank.totals import StepTotals


@dataclass
class _ForwardPass:
    """This is what a micro-batch's forward pass leaves for its backward pass."""

    span: RowSpan
    chunk: int
    #: Where the backward pass starts: at the loss, or at the tensors sent to the next stage.
    roots: list[Tensor] = field(default_factory=list)
    #: The backward pass must reach these too, with gradients of zero, for their collectives.
    extra_roots: list[Tensor] = field(default_factory=list)
    #: The backward pass fills this with the gradients for the previous stage.
    input_gradients: list[Any] = field(default_factory=list)
    #: Only the last chunk has these. It keeps the output only in a trial, or if there is no loss.
    loss: Loss | None = None
    output: Any = None


class TrainingEngine:
    """An engine runs the forward passes, backward passes and updates of one rank's partition."""

    def __init__(
        self,
        config: TrainerConfig,
        layout: RankLayout,
        groups: Groups,
        world: Any,
        device: torch.device,
    ) -> None:
        self.config = config
        self.layout = layout
        self.groups = groups
        self.world = world
        self.device = device
        self.rank = groups.rank
        # This comes before any of the user's code, which may fail: a rank that waits to form a
        # group would not hear of that.
        for name, members in layout.groups(self.rank).items():
            groups.form(name, members)._skip_resize_guard()  # no code of the user's uses them
        self.partition = ModelPartition(config, layout, groups, device)
        self.loss_adapter = LossAdapter(self.partition.model, config.loss)
        self.pipeline = None
        if layout.size("pipeline") > 1:
            wrapper = self.partition.wrapper
            self.pipeline = StageChannel(groups, device, wrapper.tp_group, wrapper.context_group)
        self.is_last_stage = self.partition.stage_index == layout.size("pipeline") - 1
        #: This is true on one rank for each data rank: the first of those on the last stage.
        self.reports_loss = self.is_last_stage and not layout.index(self.rank, "context", "tensor")
        self.steps = 0
        #: The number of the present inference call, from 1, or 0 in training. It goes into seeds.
        self.inference = 0
        self._is_training = False
        self.optimizers: Optimizers | None = None
        self._whole_updates = None
        if layout.updated_whole:
            everyone = AllToAll(world, self.rank, world.size(), self.partition.busy_timer)
            updates = layout.updates_of(self.rank)
            self._whole_updates = WholeUpdates(updates, self.partition.shards, everyone, device)
        #: The weights that get no update for now, although the optimizer has them.
        self.frozen: Collection[str] = ()
        #: The attributes as they were at the last `watch`, until their changes are fetched.
        self.watched: AttributeBaseline | None = None
        analysis = layout.analysis
        #: The logged tensors that no later stage needs. If a call may take another path, the trace
        #: cannot tell which those are.
        self._unneeded: dict[int, set[TensorKey]] = {}
        if not (analysis.shared_draws or analysis.shared_generators or analysis.has_other_paths):
            for end in (chunk.stop for chunk in self.partition.chunks):
                self._unneeded[end] = {
                    key for key, last in analysis.last_uses.items() if last < end
                }
        has_data_ranks = layout.size(*DATA_RANKS) > 1
        self.buffers = BufferSync(
            self.partition,
            layout,
            groups[layout.data_ranks_group] if has_data_ranks else None,
            device,
        )
        self.statistics = BatchStatistics(
            self.partition.model,
            groups["statistics"] if has_data_ranks and analysis.may_take_statistics else None,
            analysis.has_batch_norm,
        )
        if Statistic.BATCH_NORM in analysis.statistics:
            # Otherwise one rank could wait in a gather while another waits for a statistic.
            self.partition.before_gather = self.statistics.require_same_point

    @property
    def updated(self) -> dict[str, Tensor]:
        """The tensors on which this rank's optimizers work."""
        return self._whole_updates.updated if self._whole_updates else self.partition.shards

    def make_optimizers(self) -> None:
        """Call it on all ranks once the weights have their values, which an optimizer may copy."""
        self.partition.forget_deferred_model()
        self.optimizers = None  # this frees the old ones' state first
        if make := self.config.optimizer:
            if self._whole_updates:
                self._whole_updates.gather_weights()
            weights, shards = self.layout.analysis.weights, self.updated
            self.optimizers = Optimizers(make, self.config.scheduler, weights, shards, self.device)

    def watch(self, baseline: AttributeBaseline | None = None) -> None:
        """Has the first rank of each stage note its attributes, unless it is given them."""
        if self.rank % self.layout.stride("pipeline") == 0:
            self.watched = baseline or AttributeBaseline(self.partition.model)

    @functools.cached_property
    def gradients(self) -> GradientReducer:
        return GradientReducer(self.partition, self.layout, self.groups)

    def backward(
        self, micro_batches: list[MicroBatch], rows: int
    ) -> tuple[StepTotals, dict[str, Tensor]]:
        """Runs a step's forward and backward passes, in the order of the pipeline's schedule.

        It returns the step's totals, and the gradient of the sum of its losses divided by `rows`.
        """
        gradients, layout = self.gradients, self.layout
        self.inference = 0
        self._is_training = True
        count, chunks = len(micro_batches), len(self.partition.chunks)
        gradients.begin(count * chunks)
        if self.pipeline:
            self.pipeline.expect(count, chunks)
        upcoming = self.buffers.iterate(micro_batches)
        unfinished: dict[tuple[int, int], _ForwardPass] = {}
        losses: list[Loss] = []
        data_ranks = layout.size(*DATA_RANKS)
        first_span = micro_batches[0].span
        is_unsplit = data_ranks == 1 and first_span.rows * first_span.loss_weight == rows
        schedule = Pipeline(layout.size("pipeline"), chunks, count)
        with self.loss_adapter.without_caches(), torch.enable_grad():
            before = self.buffers.snapshot() if chunks > 1 else None
            for action in schedule.schedule(self.partition.stage_index):
                number, chunk = action.micro_batch, action.chunk
                if self.pipeline:
                    self.pipeline.poll()
                if action.is_forward:
                    micro_batch = micro_batches[number] if before else next(upcoming)
                    with self.partition.busy_timer.timing(number == chunk == 0):
                        unfinished[number, chunk] = self._forward(
                            micro_batch, chunk, with_loss=True
                        )
                    continue
                forward_pass = unfinished.pop((number, chunk))
                if (loss := forward_pass.loss) and self.reports_loss:
                    losses.append(loss)
                scale = data_ranks / rows  # DDP and FSDP divide by the data ranks
                if layout.analysis.clipping and loss:
                    scale = scale_of_one_process(loss, forward_pass.span, rows, is_unsplit)
                self._backward(forward_pass, scale, ends_chunk=number == count - 1)
            if before is None:
                next(upcoming, None)  # its end merges the last batch's buffers
            elif self.buffers.has_changed(before):
                raise UsageError(
                    "the model has changed a buffer or an attribute, which it did not for the "
                    "sample, and each chunk would change it again. Use interleave=1"
                )
        self._finish()
        sums = gradients.take()
        self._require_same_weights_trained()
        signatures = {each.signature for each in losses if each.count}
        checked = layout.split_report.loss_signatures
        totals = self._all_reduce_totals(losses, gradients.used(), not signatures <= checked)
        checked |= signatures
        if layout.analysis.clipping:
            # The passes had the scale of one process, which `update` does not expect.
            for gradient in sums.values():
                gradient.mul_(totals.count / rows if is_unsplit else data_ranks)
        return totals, sums

    def _require_same_weights_trained(self) -> None:
        """FSDP would not follow such a change, and no other rank's model would get it."""
        assert self.optimizers
        weights = self.layout.analysis.weights
        for name, parameter in self.partition.parameters.items():
            if parameter.requires_grad != weights[name].is_trained:
                is_thawed = not weights[name].requires_grad and name in self.optimizers.trained
                if is_thawed or not parameter.requires_grad:
                    raise UsageError(
                        f"the model has changed requires_grad of {name}, but the plan fixes which "
                        "weights are trained. To pause a part, run it under torch.no_grad(), or "
                        "detach its weights"
                    )

    def update(self, totals: StepTotals, sums: dict[str, Tensor], rows: int) -> float | None:
        """Steps the optimizers, unless the batch has no terms. Returns the norm if it clips."""
        assert self.optimizers
        norm = None
        if totals.count:
            used = dict(zip(self.gradients.names, totals.used, strict=True))
            sums = {
                name: each for name, each in sums.items() if used[name] and name not in self.frozen
            }
            factor = rows / totals.count
            if self.partition.hooks:
                sums = self.gradients.run_hooks(sums, factor)
                factor = 1
            if self.config.clip:
                norm = self.gradients.norm(sums, self.world) * factor
                factor *= min(self.config.clip / (norm + 1e-6), 1)
            if factor != 1:
                with torch.no_grad():
                    for gradient in sums.values():
                        gradient.mul_(factor)
            if self._whole_updates:
                self._whole_updates.gather_weights()
                self.optimizers.step(self._whole_updates.gather_gradients(sums))
                self._whole_updates.scatter_weights()
            else:
                self.optimizers.step(sums)
        self.steps += 1
        return norm

    def micro_batches_to_infer(self, batch: Batch, with_loss: bool) -> list[MicroBatch]:
        if with_loss or self.layout.split_report.can_join_results:
            spans = spans_of(self.layout, self.rank, batch.rows, EVERYTHING, is_training=False)
        else:
            # Every data rank runs the whole batch, and the first one's result counts.
            is_first = self.layout.index(self.rank, *DATA_RANKS) == 0
            spans = [RowSpan(0, batch.rows, 0, loss_weight=float(is_first))]
        return slice_batch(batch, spans)

    def infer(
        self, micro_batches: list[MicroBatch], with_loss: bool
    ) -> Iterator[tuple[MicroBatch, Any, Loss | None]]:
        """Yields each micro-batch with its result and its loss, which only the last stage has."""
        with self.evaluating(), self.loss_adapter.without_caches():
            for micro_batch in self.buffers.iterate(micro_batches):
                for chunk in range(len(self.partition.chunks)):
                    forward_pass = self._forward(micro_batch, chunk, with_loss)
                if self.pipeline:
                    self.pipeline.flush()
                yield micro_batch, forward_pass.output, forward_pass.loss

    def trial_forward(
        self, micro_batch: MicroBatch, with_loss: bool, may_fail: bool
    ) -> tuple[Any, Loss | None]:
        """Returns the result and the loss of a forward pass without noise or batch statistics.

        With `may_fail`, an error on the last stage is ignored, and there is then no loss.
        """
        self.statistics.is_suspended = True
        try:
            with self.loss_adapter.without_caches():
                for chunk in range(len(self.partition.chunks)):
                    forward_pass = self._forward(
                        micro_batch, chunk, with_loss, is_trial=True, may_fail=may_fail
                    )
        finally:
            self.statistics.is_suspended = False
        self._finish()
        return forward_pass.output, forward_pass.loss

    def evaluate(self, micro_batches: list[MicroBatch]) -> StepTotals:
        """Returns the totals of the batch of which these are this rank's micro-batches."""
        results = self.infer(micro_batches, with_loss=True)
        losses = [loss for _, _, loss in results if loss and self.reports_loss]
        totals = self._all_reduce_totals(losses, [])
        totals.require_even_means()
        return totals

    def forward(self, batch: Batch) -> list[tuple[int, TensorTree, int, float]]:
        """Returns this rank's results, each with its first row, its rows and its weight."""
        results = []
        split_report = self.layout.split_report
        micro_batches = self.micro_batches_to_infer(batch, with_loss=False)
        for micro_batch, output, _ in self.infer(micro_batches, with_loss=False):
            if micro_batch.span.loss_weight and self.reports_loss:
                tree = TensorTree.of(output).map(Tensor.cpu)
                joinable = self.loss_adapter.for_joining(
                    tree, micro_batch.batch, batch, split_report
                )
                results.append((micro_batch.span.first, *joinable))
        return results

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts the model in evaluation mode, without gradients, until the context ends."""
        self._is_training = False
        modes = {module: module.training for module in self.partition.model.modules()}
        self.partition.model.eval()
        # Attention's fast path reads the weights by itself, so it needs them unsplit and present.
        was_fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(
            was_fast and self.layout.size("tensor", "pipeline", "context") == 1
        )
        try:
            with torch.no_grad():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)
            for module, mode in modes.items():
                module.training = mode
        self._finish()

    def through_stages(
        self, call: Callable[[], Any], chunk: int
    ) -> tuple[Any, list[Any], list[Tensor] | None]:
        """Runs one chunk's share of a call of the model.

        It returns the result of the model's last chunk, the list that will have the gradients of
        what this chunk has received, and those of the tensors that it has sent on which need one.
        """
        if not self.pipeline:
            return call(), [], None
        blocks = self.partition.chunks[chunk]
        arrived = None
        input_gradients: list[Any] = []
        if blocks.start:
            with self.partition.busy_timer.paused():
                arrived, input_gradients = self.pipeline.receive()
        unneeded = self._unneeded if torch.is_grad_enabled() else None
        self.partition.splitter = splitter = StageSplitter(
            blocks, self.device, arrived, unneeded, self.buffers.is_on_several_stages
        )
        try:
            result = splitter.run(call, self._is_last(chunk))
        finally:
            self.partition.splitter = None
        if self._is_last(chunk):
            return result, input_gradients, None
        return None, input_gradients, self.pipeline.send(splitter.activations)

    def _is_last(self, chunk: int) -> bool:
        return self.is_last_stage and chunk == len(self.partition.chunks) - 1

    def _forward(
        self,
        micro_batch: MicroBatch,
        chunk: int,
        with_loss: bool,
        is_trial: bool = False,
        may_fail: bool = False,
    ) -> _ForwardPass:
        forward_pass = _ForwardPass(micro_batch.span, chunk)
        adapter, partition = self.loss_adapter, self.partition
        report = self.layout.split_report
        x, y = micro_batch.batch.on(self.device)
        if with_loss and not adapter.has_loss(x, y):
            raise UsageError("this needs a loss, or a Hugging Face model and a batch with labels")
        x = with_own_num_items(adapter, report, micro_batch, x)
        modes = self._prepare_forward(micro_batch.span, chunk, is_trial)
        if with_loss and adapter.calls_model and not torch.is_grad_enabled():
            modes.append(graph_without_values())  # which shows what the loss's means are over
        if with_loss and partition.head:
            modes.append(partition.head.deferring())

        def work() -> list[Tensor]:
            """Returns the roots of the backward pass."""
            with contextlib.ExitStack() as stack:
                stack.callback(partition.wrapper.tp_group.clear_cache)
                if may_fail and self._is_last(chunk):
                    stack.enter_context(contextlib.suppress(Exception))
                for mode in modes:
                    stack.enter_context(mode)
                call = adapter.call(x, y, with_loss)
                output, forward_pass.input_gradients, sent = self.through_stages(call, chunk)
                if sent is not None:
                    return sent
                if is_trial:
                    is_loss = with_loss and adapter.calls_model
                    forward_pass.output = self.statistics.gathered if is_loss else for_trial(output)
                elif not with_loss:
                    forward_pass.output = for_user(output)
                if with_loss:
                    if self.layout.splits_sequence and adapter.takes_results:
                        output = for_loss(output)
                    forward_pass.loss, roots = weighted_loss(
                        adapter, report, micro_batch, output, (x, y), is_trial, self.statistics
                    )
                    return roots
            return []

        forward_pass.roots = partition.root(work) if partition.fsdp_modules else work()
        forward_pass.extra_roots = self.statistics.roots
        self.statistics.roots = []
        return forward_pass

    def _prepare_forward(self, span: RowSpan, chunk: int, is_trial: bool) -> list[Any]:
        """Seeds the generators, and returns the contexts for the model's call, outermost first."""
        analysis = self.layout.analysis
        seed = call_seed(self.config.seed, self.steps, self.inference)
        position = chunk * self.layout.size("pipeline") + self.partition.stage_index
        batch_seed = seed_micro_batch(seed, span, position, self.device, analysis.shared_generators)
        if not is_trial:
            branch_generators(self.partition.model, self.layout.split_report.row_generators, span)
        modes = [self.partition.busy_timer.running(), autocast(self.device, analysis.precision)]
        if analysis.may_take_statistics:
            self.statistics.has_real_rows = span.loss_weight > 0
            self.statistics.on_use = functools.partial(self._require_planned, span)
            has_batch_norm = Statistic.BATCH_NORM in analysis.statistics
            modes.append(self.statistics.taking(must_end_together=has_batch_norm))
        if analysis.shared_draws:
            modes.append(SharedDraws(analysis.shared_draws, batch_seed, self.device))
        if is_trial:
            modes.append(NoNoise())
        return modes

    def _require_planned(self, span: RowSpan, statistic: Statistic) -> None:
        if span.is_partial and not self.layout.analysis.statistics_in(self._is_training):
            raise UsageError(
                f"the model now takes {statistic.value} over the batch, which it did not when it "
                "was planned, so the plan's micro-batches would change it. Turn it on in "
                "build_model"
            )

    def _backward(self, forward_pass: _ForwardPass, scale: float, ends_chunk: bool) -> None:
        roots, root_gradients = self._root_gradients(forward_pass, scale)
        # A root that has got no gradient is not needed, and would keep its activations alive.
        forward_pass.roots = forward_pass.extra_roots = []
        self.statistics.has_real_rows = forward_pass.span.loss_weight > 0
        self.gradients.backward(roots, root_gradients, forward_pass.chunk, ends_chunk)
        if self.pipeline and self.partition.chunks[forward_pass.chunk].start:
            self.pipeline.send_gradients(forward_pass.input_gradients)

    def _root_gradients(
        self, forward_pass: _ForwardPass, scale: float
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the tensors at which the backward pass starts, and the gradient of each."""
        if forward_pass.loss:
            factor = forward_pass.loss.factor * scale
            gradients = [torch.full_like(each, factor) for each in forward_pass.roots]
            gradients += map(torch.zeros_like, forward_pass.extra_roots)
            return [*forward_pass.roots, *forward_pass.extra_roots], gradients
        assert self.pipeline
        pairs = zip(forward_pass.roots, self.pipeline.receive_gradients(), strict=True)
        kept = [(root, gradient) for root, gradient in pairs if gradient is not None]
        return [root for root, _ in kept], [gradient for _, gradient in kept]

    def _finish(self) -> None:
        self.partition.reshard()
        if self.pipeline:
            self.pipeline.flush()

    def _all_reduce_totals(
        self, losses: list[Loss], used: list[bool], has_new_loss: bool = False
    ) -> StepTotals:
        totals = StepTotals.of(losses, used, has_new_loss=has_new_loss)
        totals.all_reduce(self.world)
        return totals
