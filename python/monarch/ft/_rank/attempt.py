"""One rank's work between an order to train and its verdict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from monarch._native import Batching
from monarch._training.sampling import PART, STEP_START, Span, spans_from
from monarch._training.tensor_tree import Packed, new_block
from monarch.ft._protocol import Order
from monarch.ft._rank.cross_replica_group import CrossReplicaGroup
from monarch.ft._rank.data_layout import DataLayout
from monarch.ft._rank.gradients import Gradients, are_finite
from monarch.ft._rank.recovery import RecoveryTransport
from monarch.ft._rank.shared_sampling import SharedSampling
from monarch.ft._rank.state.buffers import Values
from monarch.ft._rank.state.replicated import ReplicatedState, Snapshot
from monarch.ft._rank.step import Part, Parts
from monarch.ft._rank.supervisor_client import Records, SupervisorClient

_SAMPLES_NAMED_MAX = 64


@dataclass
class LoopContext:
    """What a loop keeps from step to step."""

    client: SupervisorClient
    cross_group: CrossReplicaGroup
    recovery: RecoveryTransport
    state: ReplicatedState
    gradients: Gradients
    layout: DataLayout
    batching: Batching
    sampling: SharedSampling
    device: torch.device
    total: int
    global_batch: int
    next_verdict: Callable[[], Order]
    step: int = 0  # that the state belongs to

    def reseed(self, use: int, number: int) -> None:
        self.sampling.agreed.reseed(use, number, self.device)


class Attempt:
    def __init__(self, loop_context: LoopContext, order: Order, only_trained: bool = False) -> None:
        self._loop_context, self._order = loop_context, order
        loop_context.cross_group.enter(order)
        self._digest = loop_context.state.digest(only_trained) if order.digest else ("", 0.0)
        loop_context.state.buffers.mark()
        self.records: Records = []
        self.culprit = ""  # the samples that were not finite
        self.is_cut_short = False
        self.share = self._spans(order.step)[0]

    def parts(self, step: int, out_of: int, overlap: bool) -> Parts:
        """Begins that step. The weights are shares of `out_of` samples."""
        self._loop_context.gradients.clear()
        self._loop_context.reseed(STEP_START, step)
        spans = self._spans(step)[1]
        return Parts(len(spans), self._deal(step, spans, out_of, overlap))

    def is_abandoned(self) -> bool:
        return self._loop_context.client.abandoned >= self._order.scope

    def are_own_finite(self) -> bool:
        gradients = (each.grad for each in self._loop_context.state.parameters.values())
        return are_finite(each for each in gradients if each is not None)

    def conclude(self, count: float | None = None, is_finite: bool = True) -> bool:
        """Sums, reports and waits for the verdict. After True, the parameters have the sums as
        their gradients, and the buffers are the leader's."""
        loop_context, failure = self._loop_context, ""
        buffers: Values = {}
        with loop_context.client.waiting():
            try:
                changed = loop_context.gradients.add_up(loop_context.state.buffers.changes())
                buffers = self._leaders(loop_context.state.buffers.chosen(changed))
                if not loop_context.state.has_loss_scaling:  # which skips such a step by itself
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
                text=failure or self.culprit,
                count=count or 0.0,
                digest=self._digest,
            )
            verdict = loop_context.next_verdict()
        entry: Snapshot = {}
        if verdict.act == "commit":
            loop_context.gradients.hand_out(factor_for(verdict.total_count, loop_context.layout))
            loop_context.state.buffers.set(buffers)
            if loop_context.recovery.is_open:
                entry = {"sums": Packed.of((loop_context.gradients.sums(), buffers))}
        else:
            loop_context.gradients.clear()
            loop_context.state.buffers.roll_back()
        if verdict.act != "retry":
            loop_context.step = self._order.until
            if loop_context.recovery.is_open:
                loop_context.recovery.publish(self._order.step, entry)
        return verdict.act == "commit"

    def _spans(self, step: int) -> tuple[int, list[Span]]:
        place = self._order.position, self._order.members, self._loop_context.layout.data_rank
        return self._loop_context.batching.parts(step, *place)

    def _deal(self, step: int, spans: list[Span], out_of: int, overlap: bool) -> Iterator[Part]:
        loop_context, order = self._loop_context, self._order
        if prefetcher := loop_context.sampling.prefetcher:
            prefetcher.follow_dataset(step * loop_context.global_batch)
        for number, span in enumerate(spans):
            # Ranks of one replica hear of it at different times, and must run the same parts.
            if loop_context.layout == DataLayout() and number and self.is_abandoned():
                self.is_cut_short = True
                return
            loop_context.client.progress()
            data = None
            if prefetcher:
                place = order.position, order.members, loop_context.layout.data_rank
                future = spans_from(
                    loop_context.batching, range(step, loop_context.total), number, *place
                )
                data = prefetcher.take(span, future)
            is_last = number == len(spans) - 1
            if is_last and overlap:
                loop_context.gradients.expect_last_backward()
            loop_context.reseed(PART, span[0])
            samples = loop_context.sampling.agreed.samples(*span)
            yield Part(samples, span[1] * loop_context.layout.data_ranks / out_of, is_last, data)
            if order.careful and not self.culprit and not self.are_own_finite():
                named = ", ".join(map(str, samples[:_SAMPLES_NAMED_MAX]))
                self.culprit = f"samples {named}{', ...' * (len(samples) > _SAMPLES_NAMED_MAX)}"

    def _leaders(self, own: Values) -> Values:
        """Shapes may differ, as those of a cache do."""
        if not own:
            return {}
        group = self._loop_context.cross_group.group()
        packed = Packed.of(own if self._order.position == 0 else None)
        skeleton = torch.frombuffer(bytearray(packed.skeleton), dtype=torch.uint8)
        sizes = torch.tensor([len(skeleton), len(packed.block)], device="cpu")
        group.broadcast([sizes]).wait()
        blocks = (
            [skeleton, packed.block]
            if self._order.position == 0
            else map(new_block, sizes.tolist())
        )
        skeleton, block = blocks
        for work in [group.broadcast([each]) for each in (skeleton, block)]:
            work.wait()
        values: Values = Packed(skeleton.numpy().tobytes(), block).open()
        return values


def factor_for(total_count: float, layout: DataLayout) -> float:
    """Each of a data rank's model ranks has counted the same, and FSDP2 has averaged."""
    return layout.data_ranks * layout.model_ranks / total_count if total_count else 1.0
