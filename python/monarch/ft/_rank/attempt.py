"""This module has one rank's work between an order to train and the decision on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from monarch._base.errors import UsageError
from monarch._native import Act, Batching, Order
from monarch._training.data.sampling import MICRO_BATCH, STEP_START, Span, spans_from
from monarch.ft._protocol import Records
from monarch.ft._rank.buckets import are_finite
from monarch.ft._rank.data_layout import DataLayout
from monarch.ft._rank.gradients import ReplicaGradients
from monarch.ft._rank.replication import Replication
from monarch.ft._rank.shared_sampling import SharedSampling
from monarch.ft._rank.state.buffers import Values
from monarch.ft._rank.state.replicated import ReplicatedState
from monarch.ft._rank.step import Part, Parts
from monarch.ft._rank.supervisor_client import SupervisorClient

_SAMPLES_NAMED_MAX = 64


@dataclass
class LoopContext:
    """A `LoopContext` holds what one rank's loop keeps from step to step."""

    client: SupervisorClient
    replication: Replication
    state: ReplicatedState
    gradients: ReplicaGradients
    layout: DataLayout
    batching: Batching
    sampling: SharedSampling
    device: torch.device
    total: int
    global_batch: int
    micro_batch: int
    #: The number of steps that the state has been through.
    step: int = 0

    def reseed(self, use: int, number: int) -> None:
        self.sampling.agreed.reseed(use, number, self.device)


class Attempt:
    """An `Attempt` is one try at the steps of an order, which count only if they are committed."""

    def __init__(self, loop_context: LoopContext, order: Order) -> None:
        self._loop_context = loop_context
        self._order = order
        self._report = loop_context.replication.begin_attempt(order)
        loop_context.state.buffers.mark()
        self.records: Records = []
        #: Names the samples whose gradients were not finite.
        self.non_finite_samples = ""
        self.is_cut_short = False
        #: How many samples of each step this replica takes.
        self.sample_count = loop_context.batching.parts(order.step, *self._place)[0]

    def parts(self, step: int, is_alone: bool) -> Parts:
        """Begins that step.

        If the replica `is_alone` in it, the parts' weights are their shares of its own samples.
        Otherwise the sum of the gradients starts during the last part's backward pass.
        """
        loop_context = self._loop_context
        loop_context.gradients.clear()
        if sequence := loop_context.sampling.sequence:
            rows = sequence.rows(step, dist.group.WORLD)
            own, spans = self._share_of(rows)
            loaded = sequence.load(lambda n: self._share_of(n)[1], dist.group.WORLD)
            spans = [(step * loop_context.global_batch + first, count) for first, count in spans]
        else:
            rows = loop_context.global_batch
            own, spans = loop_context.batching.parts(step, *self._place)
            loaded = self._load(step, spans)
        loop_context.reseed(STEP_START, step)
        parts = self._generate_parts(spans, loaded, own if is_alone else rows, not is_alone)
        return Parts(len(spans), parts)

    def is_abandoned(self) -> bool:
        return self._loop_context.client.last_abandoned_scope >= self._order.scope

    def are_own_gradients_finite(self) -> bool:
        gradients = (each.grad for each in self._loop_context.state.parameters.values())
        return are_finite(each for each in gradients if each is not None)

    def conclude(self, count: float | None = None, is_finite: bool = True) -> bool:
        """Sums the gradients, reports, and returns whether the coordinator commits the attempt.

        If it does, the parameters have the sums as their gradients, and the leader's buffers have
        replaced ours.
        """
        loop_context = self._loop_context
        replication, gradients = loop_context.replication, loop_context.gradients
        report = self._report
        report.records = self.records
        report.failed = self.is_cut_short
        report.finite = is_finite
        report.text = self.non_finite_samples
        report.count = count or 0.0
        buffers: Values = {}

        def exchange() -> None:
            changed = gradients.all_reduce(loop_context.state.buffers.changes())
            if own := loop_context.state.buffers.chosen(changed):
                # The leader's may have other shapes than ours, as a cache's do.
                buffers.update(replication.cross_group.broadcast(own, source=0))
            # A GradScaler skips a step that is not finite by itself.
            if not loop_context.state.has_loss_scaling:
                report.finite = is_finite and gradients.is_sum_finite()

        decision = replication.conclude(self._order, report, exchange)
        if decision.act is Act.COMMIT:
            gradients.assign_sums(factor_for(decision.total_count, loop_context.layout))
            loop_context.state.buffers.set(buffers)
            replication.publish(
                self._order,
                lambda: ({"sums": (gradients.flat_sums(), buffers)}, gradients.places()),
            )
        else:
            gradients.clear()
            loop_context.state.buffers.roll_back()
        if decision.act is Act.SKIP:
            replication.publish(self._order)
        if decision.act is not Act.RETRY:
            loop_context.step = self._order.until
        return decision.act is Act.COMMIT

    @property
    def _place(self) -> tuple[int, int, int]:
        return self._order.position, self._order.members, self._loop_context.layout.data_rank

    def _share_of(self, rows: int) -> tuple[int, list[Span]]:
        """Returns this replica's number of samples in a batch of `rows`, and this rank's spans."""
        loop_context = self._loop_context
        try:
            batching = Batching(rows, loop_context.micro_batch, loop_context.layout.data_ranks)
        except ValueError as error:
            raise UsageError(f"data has given a short batch: {error}. Use drop_last") from None
        return batching.parts(0, *self._place)

    def _load(self, step: int, spans: list[Span]) -> Iterator[tuple[Sequence[int], Any]]:
        loop_context = self._loop_context
        if prefetcher := loop_context.sampling.prefetcher:
            prefetcher.follow_dataset(step * loop_context.global_batch)
        for number, span in enumerate(spans):
            data = None
            if prefetcher:
                steps = range(step, loop_context.total)
                upcoming = spans_from(loop_context.batching, steps, number, *self._place)
                data = prefetcher.take(span, upcoming)
            yield loop_context.sampling.agreed.samples(*span), data

    def _generate_parts(
        self,
        spans: list[Span],
        loaded: Iterator[tuple[Sequence[int], Any]],
        out_of: int,
        overlap: bool,
    ) -> Iterator[Part]:
        loop_context, order = self._loop_context, self._order
        for number, span in enumerate(spans):
            # Only a replica of one rank may stop early. Several ranks would hear at different times
            # that the attempt is abandoned, and they must run the same parts.
            if loop_context.layout == DataLayout() and number and self.is_abandoned():
                self.is_cut_short = True
                return
            loop_context.client.progress()
            samples, data = next(loaded)
            is_last = number == len(spans) - 1
            if is_last and overlap:
                loop_context.gradients.expect_last_backward()
            loop_context.reseed(MICRO_BATCH, span[0])
            yield Part(samples, span[1] * loop_context.layout.data_ranks / out_of, is_last, data)
            if (
                order.check_each_part
                and not self.non_finite_samples
                and not self.are_own_gradients_finite()
            ):
                named = ", ".join(map(str, samples[:_SAMPLES_NAMED_MAX]))
                if len(samples) > _SAMPLES_NAMED_MAX:
                    named += ", ..."
                self.non_finite_samples = f"samples {named}"


def factor_for(total_count: float, layout: DataLayout) -> float:
    """Returns the factor that divides the sums by the total of `commit(count=...)`, if any.

    Each of a data rank's model ranks has added the same count to that total, and FSDP2 has already
    divided the gradients by the number of data ranks.
    """
    return layout.data_ranks * layout.model_ranks / total_count if total_count else 1.0
