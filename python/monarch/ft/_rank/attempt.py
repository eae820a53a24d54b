"""This module has one rank's work between an order to train and the decision on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from monarch._native import Act, Batching, Order
from monarch._training.sampling import MICRO_BATCH, STEP_START, Span, spans_from
from monarch._training.tensor_tree import PackedTree, new_block
from monarch.ft._protocol import Records
from monarch.ft._rank.cross_replica_group import CrossReplicaGroup
from monarch.ft._rank.data_layout import DataLayout
from monarch.ft._rank.gradients import ReplicaGradients, are_finite
from monarch.ft._rank.recovery import RecoveryTransport
from monarch.ft._rank.shared_sampling import SharedSampling
from monarch.ft._rank.state.buffers import Values
from monarch.ft._rank.state.replicated import ReplicatedState, Snapshot
from monarch.ft._rank.step import Part, Parts
from monarch.ft._rank.supervisor_client import NO_DIGEST, SupervisorClient

_SAMPLES_NAMED_MAX = 64


@dataclass
class LoopContext:
    """A `LoopContext` holds what one rank's loop keeps from step to step."""

    client: SupervisorClient
    cross_group: CrossReplicaGroup
    recovery: RecoveryTransport
    state: ReplicatedState
    gradients: ReplicaGradients
    layout: DataLayout
    batching: Batching
    sampling: SharedSampling
    device: torch.device
    total: int
    global_batch: int
    next_decision: Callable[[], Order]
    #: The number of steps that the state has been through.
    step: int = 0

    def reseed(self, use: int, number: int) -> None:
        self.sampling.agreed.reseed(use, number, self.device)

    def digest_for(self, order: Order, only_trained: bool) -> tuple[str, float]:
        """Returns a digest of the state and the seconds that it took, if the order asks for one."""
        return self.state.digest(only_trained) if order.digest else NO_DIGEST


class Attempt:
    """An `Attempt` is one try at the steps of an order, which count only if they are committed."""

    def __init__(self, loop_context: LoopContext, order: Order, only_trained: bool = False) -> None:
        self._loop_context = loop_context
        self._order = order
        loop_context.cross_group.enter(order)
        self._digest = loop_context.digest_for(order, only_trained)
        loop_context.state.buffers.mark()
        self.records: Records = []
        #: Names the samples whose gradients were not finite.
        self.non_finite_samples = ""
        self.is_cut_short = False
        #: How many samples of each step this replica takes.
        self.sample_count = self._spans(order.step)[0]

    def parts(self, step: int, out_of: int, overlap: bool) -> Parts:
        """Begins that step. The parts' weights are their shares of `out_of` samples.

        With `overlap`, the sum of the gradients starts during the last part's backward pass.
        """
        self._loop_context.gradients.clear()
        self._loop_context.reseed(STEP_START, step)
        spans = self._spans(step)[1]
        return Parts(len(spans), self._generate_parts(step, spans, out_of, overlap))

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
        failure = ""
        buffers: Values = {}
        with loop_context.client.waiting():
            try:
                changed = loop_context.gradients.all_reduce(loop_context.state.buffers.changes())
                buffers = self._buffers_of_leader(loop_context.state.buffers.chosen(changed))
                # A GradScaler skips a step that is not finite by itself.
                if not loop_context.state.has_loss_scaling:
                    is_finite = is_finite and loop_context.gradients.is_sum_finite()
                loop_context.cross_group.group()  # NCCL's results are void if it was aborted
            except dist.DistBackendError as error:
                failure = str(error)
                loop_context.cross_group.abort()
            loop_context.client.report(
                self._order,
                records=self.records,
                failed=bool(failure) or self.is_cut_short,
                finite=is_finite,
                text=failure or self.non_finite_samples,
                count=count or 0.0,
                digest=self._digest,
            )
            decision = loop_context.next_decision()
        entry: Snapshot = {}
        if decision.act is Act.COMMIT:
            loop_context.gradients.assign_sums(
                factor_for(decision.total_count, loop_context.layout)
            )
            loop_context.state.buffers.set(buffers)
            if loop_context.recovery.is_open:
                entry = {"sums": PackedTree.of((loop_context.gradients.sums(), buffers))}
        else:
            loop_context.gradients.clear()
            loop_context.state.buffers.roll_back()
        if decision.act is not Act.RETRY:
            loop_context.step = self._order.until
            if loop_context.recovery.is_open:
                loop_context.recovery.publish(self._order.step, entry)
        return decision.act is Act.COMMIT

    def _spans(self, step: int) -> tuple[int, list[Span]]:
        place = self._order.position, self._order.members, self._loop_context.layout.data_rank
        return self._loop_context.batching.parts(step, *place)

    def _generate_parts(
        self, step: int, spans: list[Span], out_of: int, overlap: bool
    ) -> Iterator[Part]:
        loop_context, order = self._loop_context, self._order
        if prefetcher := loop_context.sampling.prefetcher:
            prefetcher.follow_dataset(step * loop_context.global_batch)
        for number, span in enumerate(spans):
            # Only a replica of one rank may stop early. Several ranks would hear at different times
            # that the attempt is abandoned, and they must run the same parts.
            if loop_context.layout == DataLayout() and number and self.is_abandoned():
                self.is_cut_short = True
                return
            loop_context.client.progress()
            data = None
            if prefetcher:
                place = order.position, order.members, loop_context.layout.data_rank
                upcoming = spans_from(
                    loop_context.batching, range(step, loop_context.total), number, *place
                )
                data = prefetcher.take(span, upcoming)
            is_last = number == len(spans) - 1
            if is_last and overlap:
                loop_context.gradients.expect_last_backward()
            loop_context.reseed(MICRO_BATCH, span[0])
            samples = loop_context.sampling.agreed.samples(*span)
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

    def _buffers_of_leader(self, own: Values) -> Values:
        """Broadcasts the leader's buffers. Their shapes may differ from ours, as a cache's do."""
        if not own:
            return {}
        group = self._loop_context.cross_group.group()
        is_leader = self._order.position == 0
        packed = PackedTree.of(own if is_leader else None)
        skeleton = torch.frombuffer(bytearray(packed.skeleton), dtype=torch.uint8)
        block = packed.block
        sizes = torch.tensor([len(skeleton), len(block)], device="cpu")
        group.broadcast([sizes]).wait()
        if not is_leader:
            skeleton, block = map(new_block, sizes.tolist())
        for work in [group.broadcast([each]) for each in (skeleton, block)]:
            work.wait()
        values: Values = PackedTree(skeleton.numpy().tobytes(), block).open()
        return values


def factor_for(total_count: float, layout: DataLayout) -> float:
    """Returns the factor that divides the sums by the total of `commit(count=...)`, if any.

    Each of a data rank's model ranks has added the same count to that total, and FSDP2 has already
    divided the gradients by the number of data ranks.
    """
    return layout.data_ranks * layout.model_ranks / total_count if total_count else 1.0
