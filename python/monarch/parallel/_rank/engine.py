"""One rank's share of training and evaluating, under one plan. All ranks make the same calls."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._groups.groups import Groups
from monarch._native import mix_seed
from monarch._training.rng import seed_all
from monarch.parallel._analysis.gradient_clipping import NEEDS_WHOLE_BATCH
from monarch.parallel._analysis.trace import autocast
from monarch.parallel._batch.batch import Batch, TensorTree
from monarch.parallel._batch.loss import ITEMS, Criterion, Loss
from monarch.parallel._batch.statistics import BATCH_NORM, BatchStatistics
from monarch.parallel._config import TrainerConfig
from monarch.parallel._model.attributes import generators_of
from monarch.parallel._model.random_draws import GENERATORS, NoNoise, SharedDraws
from monarch.parallel._optimizers.optimizers import Optimizers
from monarch.parallel._pipeline.schedule import Pipeline, one_forward_one_backward
from monarch.parallel._pipeline.splitter import StageActivations, StageSplitter
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.buffers import Buffers
from monarch.parallel._rank.gradients import Gradients
from monarch.parallel._rank.micro_batches import EVERYTHING, MicroBatch, RowSpan, cut, spans_of
from monarch.parallel._rank.partition import ModelPartition
from monarch.parallel._rank.totals import Totals

# What a seed is for, apart from the numbers of rows.
_SHARED, _INFERENCE = 2**64 - 1, 2**64 - 2


@dataclass
class _Flight:
    """A forward pass, whose backward pass is still to come."""

    span: RowSpan
    roots: list[Tensor] = field(default_factory=list)
    arrivals: list[Any] = field(default_factory=list)
    loss: Loss | None = None
    output: Any = None
    #: The roots that its backward pass needs besides the loss.
    extra_roots: list[Tensor] = field(default_factory=list)


class TrainingEngine:
    def __init__(
        self,
        config: TrainerConfig,
        layout: RankLayout,
        groups: Groups,
        world: Any,
        device: torch.device,
    ) -> None:
        self.config, self.layout, self.groups = config, layout, groups
        self.world, self.device, self.rank = world, device, groups.rank
        # Before any of the user's code: a rank that waits to form a group hears of no failure.
        for name, members in layout.groups(self.rank).items():
            groups.form(name, members)._engine.may_be_resized = False  # only we use them
        self.stage = ModelPartition(config, layout, groups, device)
        self.criterion = Criterion(self.stage.model, config.loss)
        self.pipeline = Pipeline(groups, device) if layout.size("pipeline") > 1 else None
        self.is_last = self.stage.number == layout.size("pipeline") - 1
        #: Whether its losses and results are the ones that count, of its data rank's.
        self.reports_loss = self.is_last and layout.index(self.rank, "tensor") == 0
        self.steps = 0
        #: The number of the call that infers, from 1, or 0 in training. Each draws its own numbers.
        self.inference = 0
        self._is_training = False
        self.optimizers: Optimizers | None = None
        end, uses = self.stage.blocks.stop, layout.analysis.last_uses
        self._unneeded = {end: {key for key, last_use in uses.items() if last_use < end}}
        analysis, has_data_ranks = layout.analysis, layout.size("data", "shard") > 1
        if analysis.shared_draws or analysis.shared_generators:  # which may skip their last user
            self._unneeded = {}
        #: The weights that get no update for now, although the optimizer has them.
        self.frozen: Collection[str] = ()
        self.buffers = Buffers(
            self.stage, layout, groups["data+shard"] if has_data_ranks else None, device
        )
        self.statistics = BatchStatistics(
            self.stage.model,
            groups["statistics"] if has_data_ranks and analysis.may_take_statistics else None,
            analysis.has_batch_norm,
        )
        if (
            BATCH_NORM in analysis.statistics
        ):  # or ranks on different paths would wait for each other
            self.stage.before_gather = self.statistics.agree

    def make_optimizers(self) -> None:
        """Once the weights have their values, which an optimizer may copy."""
        self.stage.forget_deferred_model()
        self.optimizers = None  # and their memory
        if make := self.config.optimizer:
            weights, shards = self.layout.analysis.weights, self.stage.shards
            self.optimizers = Optimizers(make, self.config.scheduler, weights, shards, self.device)

    @functools.cached_property
    def gradients(self) -> Gradients:
        return Gradients(self.stage, self.layout, self.groups)

    def backward(self, parts: list[MicroBatch], rows: int) -> tuple[Totals, dict[str, Tensor]]:
        """The gradient of the sum of the losses, divided by `rows`."""
        gradients, layout = self.gradients, self.layout
        self.inference, self._is_training = 0, True
        gradients.begin(len(parts))
        if self.pipeline:
            self.pipeline.expect(len(parts))
        waiting, started, losses = self.buffers.around(parts), 0, []
        flights: collections.deque[_Flight] = collections.deque()
        data_ranks = layout.size("data", "shard")
        is_unsplit = data_ranks == 1 and parts[0].span.rows * parts[0].span.share == rows
        passes = one_forward_one_backward(len(parts), self.stage.number, layout.size("pipeline"))
        with self.criterion.without_caches(), torch.enable_grad():
            for is_forward in passes:
                if self.pipeline:
                    self.pipeline.look()
                if is_forward:
                    part, started = next(waiting), started + 1
                    with (
                        self.stage.stopwatch.timing() if started == 1 else contextlib.nullcontext()
                    ):
                        flights.append(self._forward(part, with_loss=True))
                    continue
                flight = flights.popleft()
                scale = data_ranks / rows  # DDP and FSDP divide by the data ranks
                if layout.analysis.clipping and flight.loss:
                    scale = _scale_of_one_process(flight.loss, flight.span, rows, is_unsplit)
                roots, seeds = self._seeds(flight, scale)
                losses += [flight.loss] if flight.loss and self.reports_loss else []
                arrivals, self.statistics.counts = flight.arrivals, flight.span.share > 0
                del flight
                gradients.backward(roots, seeds, is_last=not flights and started == len(parts))
                if self.pipeline and self.stage.number:
                    self.pipeline.send_gradients(arrivals)
                del roots, seeds, arrivals
            next(waiting, None)  # which settles the buffers
        self._finish()
        sums = gradients.take()
        forms, known = {each.form for each in losses if each.count}, layout.split_report.loss_forms
        totals = self._add_up(losses, gradients.used(), has_new_loss=not forms <= known)
        known |= forms
        for each in sums.values() if layout.analysis.clipping else ():
            each.mul_(totals.count / rows if is_unsplit else data_ranks)
        return totals, sums

    def update(self, totals: Totals, sums: dict[str, Tensor], rows: int) -> float | None:
        """Returns the gradient's norm, if it is clipped. A batch with no terms changes nothing."""
        assert self.optimizers
        norm = None
        if totals.count:
            used = dict(zip(self.gradients.names, totals.used, strict=True))
            sums = {
                name: each for name, each in sums.items() if used[name] and name not in self.frozen
            }
            factor = rows / totals.count
            if self.stage.hooks:
                sums, factor = self.gradients.through_hooks(sums, factor), 1
            if self.config.clip:
                norm = self.gradients.norm(sums, self.world) * factor
                factor *= min(self.config.clip / (norm + 1e-6), 1)
            with torch.no_grad():
                for each in sums.values() if factor != 1 else ():
                    each.mul_(factor)
            self.optimizers.step(sums)
        self.steps += 1
        return norm

    def infer(self, batch: Batch, with_loss: bool) -> Iterator[tuple[MicroBatch, Any, Loss | None]]:
        """Each part with its result and its loss, which only the last stage has."""
        if with_loss or self.layout.split_report.can_join_results:
            parts = cut(batch, spans_of(self.layout, self.rank, batch.rows, EVERYTHING, False))
        else:
            is_first = self.layout.index(self.rank, "data", "shard") == 0
            parts = cut(batch, [RowSpan(0, batch.rows, 0, float(is_first))])
        with self.evaluating(), self.criterion.without_caches():
            for part in self.buffers.around(parts):
                flight = self._forward(part, with_loss)
                if self.pipeline:
                    self.pipeline.flush()
                yield part, flight.output, flight.loss

    def try_out(self, part: MicroBatch, with_loss: bool, may_fail: bool) -> tuple[Any, Loss | None]:
        """The result and the loss of a forward pass with no noise, and no statistics of the batch.
        With `may_fail`, an error on the last stage gives neither."""
        self.statistics.is_suspended = True
        try:
            with self.criterion.without_caches():
                flight = self._forward(part, with_loss, is_trial=True, may_fail=may_fail)
        finally:
            self.statistics.is_suspended = False
        self._finish()
        return flight.output, flight.loss

    def evaluate(self, batch: Batch) -> float:
        losses = [loss for _, _, loss in self.infer(batch, True) if loss and self.reports_loss]
        totals = self._add_up(losses, [])
        totals.require_even_means()
        return totals.mean

    def forward(self, batch: Batch) -> list[tuple[int, TensorTree, int, float]]:
        """This rank's results, each with its first row, its rows and its weight."""
        results, split_report = [], self.layout.split_report
        for part, output, _ in self.infer(batch, False):
            if part.span.share and self.reports_loss:
                tree = TensorTree.of(output).map(Tensor.cpu)
                joinable = self.criterion.for_joining(tree, part.batch, batch, split_report)
                results.append((part.span.first, *joinable))
        return results

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._is_training = False
        modes = {module: module.training for module in self.stage.model.modules()}
        self.stage.model.eval()
        was_fast = torch.backends.mha.get_fastpath_enabled()  # which reads whole weights by itself
        torch.backends.mha.set_fastpath_enabled(
            was_fast and self.layout.size("tensor", "pipeline") == 1
        )
        try:
            with torch.no_grad():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fast)
            for module, mode in modes.items():
                module.training = mode
        self._finish()

    def reseed(self, span: RowSpan) -> int:
        """Equal within a tensor group. Python's and NumPy's generators are so on all stages too.
        Gives the seed for what is drawn once for a batch."""
        seed = mix_seed(self.config.seed, self.steps)
        if self.inference:
            seed = mix_seed(mix_seed(seed, _INFERENCE), self.inference)
        shared, seed = mix_seed(mix_seed(seed, _SHARED), span.unit), mix_seed(seed, span.first)
        seed_all(seed)
        torch.default_generator.manual_seed(own := mix_seed(seed, self.stage.number))
        if self.device.type == "cuda":
            torch.cuda.manual_seed(own)
        for name in self.layout.analysis.shared_generators:
            GENERATORS[name].seed(shared % 2**32)
        return shared

    def through_stages(
        self, call: Callable[[], Any]
    ) -> tuple[Any, list[Any], StageActivations | None]:
        """The result on the last stage, the gradients of what came, and what was sent on."""
        if not self.pipeline:
            return call(), [], None
        arrived = None
        arrivals: list[Any] = []
        if self.stage.number:
            with self.stage.stopwatch.paused():
                arrived, arrivals = self.pipeline.receive()
        unneeded = self._unneeded if torch.is_grad_enabled() else None
        self.stage.splitter = splitter = StageSplitter(
            self.stage.blocks, self.device, arrived, unneeded, self.buffers.is_relayed
        )
        try:
            result = splitter.run(call, self.is_last)
        finally:
            self.stage.splitter = None
        if self.is_last:
            return result, arrivals, None
        self.pipeline.send(splitter.activations)
        return None, arrivals, splitter.activations

    def _forward(
        self, part: MicroBatch, with_loss: bool, is_trial: bool = False, may_fail: bool = False
    ) -> _Flight:
        flight, criterion = _Flight(part.span), self.criterion
        x, y = part.batch.on(self.device)
        if with_loss and not criterion.has_loss(x, y):
            raise UsageError("this needs a loss, or a Hugging Face model and a batch with labels")
        if part.whole and criterion.takes_items(x):  # the part's loss is then a mean like any other
            x = dict(x) | {ITEMS: torch.tensor(float(x[ITEMS]) * (self._portion(part) or 1))}
        modes = self._modes(part, is_trial)

        def work() -> list[Tensor]:
            with contextlib.ExitStack() as stack:
                if may_fail and self.is_last:
                    stack.enter_context(contextlib.suppress(Exception))
                for mode in modes:
                    stack.enter_context(mode)
                output, flight.arrivals, sent = self.through_stages(criterion.call(x, y))
                if sent:
                    return [each for each in sent.tensors.values() if each.requires_grad]
                if is_trial or not torch.is_grad_enabled():
                    flight.output = output
                return self._weigh(flight, part, output, x, y, is_trial) if with_loss else []
            return []

        flight.roots = self.stage.root(work) if self.stage.sharded else work()
        flight.extra_roots, self.statistics.roots = self.statistics.roots, []
        return flight

    def _modes(self, part: MicroBatch, is_trial: bool) -> list[Any]:
        """What the model runs under, the outermost first."""
        analysis, seed = self.layout.analysis, self.reseed(part.span)
        if not is_trial:
            self._branch_generators(part.span)
        modes = [self.stage.stopwatch.running(), autocast(self.device, analysis.precision)]
        if analysis.may_take_statistics:
            self.statistics.counts = part.span.share > 0
            self.statistics.on_use = functools.partial(self._require_foreseen, part.span)
            modes.append(
                self.statistics.taking(must_end_together=BATCH_NORM in analysis.statistics)
            )
        if analysis.shared_draws:
            modes.append(SharedDraws(analysis.shared_draws, seed, self.device))
        return [*modes, NoNoise()] if is_trial else modes

    def _branch_generators(self, span: RowSpan) -> None:
        if (paths := self.layout.split_report.row_generators) and span.first != span.unit:
            generators = generators_of(self.stage.model)
            for path in paths & generators.keys():
                generators[path].branch(span.first)

    def _require_foreseen(self, span: RowSpan, statistic: str) -> None:
        if span.is_fraction and not self.layout.analysis.statistics_in(self._is_training):
            raise UsageError(
                f"the model now takes {statistic} over the batch, which it did not when it was "
                "planned, so the plan's micro-batches would change it. Turn it on in build_model"
            )

    def _portion(self, part: MicroBatch) -> float:
        """Of its batch's terms."""
        assert part.whole
        weighting = self.layout.split_report.weighting
        total = self.criterion.count(part.whole, weighting)
        return self.criterion.count(part.batch, weighting) / total if total else 0

    def _weigh(
        self, flight: _Flight, part: MicroBatch, output: Any, x: Any, y: Any, is_trial: bool
    ) -> list[Tensor]:
        if not torch.is_grad_enabled():  # autograd's record shows what a mean is over
            output = TensorTree.of(output).map(
                lambda t: t.detach().requires_grad_(t.is_floating_point())
            )
            output = output.open()
        with torch.enable_grad():
            loss = self.criterion.loss(output, y)
        roots = [loss.value]
        loss.detach()
        if part.whole and self.criterion.takes_items(x):
            loss.divisors = []  # that one differs from batch to batch, and rightly so
        loss.count = float(loss.count)
        if not is_trial:
            loss = self.criterion.weigh(loss, part.batch, self.layout.split_report)
        if part.whole and part.whole.weight is not None and not is_trial:
            portion = 1 if loss.is_summed else self._portion(part)
            loss.factor, loss.is_summed = part.whole.weight * portion, True
        if 0 < (share := part.span.share) < 1:  # this replica has the whole batch
            loss.divisors = [(each * share, must) for each, must in loss.divisors if must]
        loss.count, loss.factor = loss.count * share, loss.factor * share
        if not loss.count:
            loss.factor = 0
            if not loss.value.isfinite():  # 0 / 0, whose gradient may be so too
                roots = [each for each in TensorTree.of(output).leaves if each.dim()] or roots
        flight.loss = loss
        return [each for each in roots if each.requires_grad]

    def _seeds(self, flight: _Flight, scale: float) -> tuple[list[Tensor], list[Tensor]]:
        if flight.loss:
            factor, extra = flight.loss.factor * scale, flight.extra_roots
            seeds = [torch.full_like(each, factor) for each in flight.roots]
            return [*flight.roots, *extra], [*seeds, *map(torch.zeros_like, extra)]
        assert self.pipeline
        pairs = zip(flight.roots, self.pipeline.receive_gradients(), strict=True)
        kept = [(root, gradient) for root, gradient in pairs if gradient is not None]
        return [root for root, _ in kept], [gradient for _, gradient in kept]

    def _finish(self) -> None:
        self.stage.rest()
        if self.pipeline:
            self.pipeline.flush()

    def _add_up(self, losses: list[Loss], used: list[bool], has_new_loss: bool = False) -> Totals:
        totals = Totals.of(losses, used, has_new_loss=has_new_loss)
        dist.all_reduce(totals.vector, group=self.world)
        return totals


def _scale_of_one_process(loss: Loss, span: RowSpan, rows: int, is_unsplit: bool) -> float:
    """The factor that gives a part's backward pass the gradients that one process would have."""
    if is_unsplit:
        return 1 if loss.is_summed else 1 / (loss.count or 1)
    if loss.is_summed or loss.count != span.rows * span.share:
        raise UsageError(NEEDS_WHOLE_BATCH.format("and its loss is no mean over the samples"))
    return 1 / rows
