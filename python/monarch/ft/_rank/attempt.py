"""One rank's work between an order to train and its verdict."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from monarch._native import Batching
from monarch._training.sampling import PART, STEP_START, Span, spans_from
from monarch._training.tensor_tree import Packed, new_block
from monarch.ft._protocol import Order
from monarch.ft._rank.cross_replica_group import Lane
from monarch.ft._rank.data_layout import Layout
from monarch.ft._rank.gradients import Gradients, are_finite
from monarch.ft._rank.recovery import Feed
from monarch.ft._rank.shared_sampling import SharedSampling
from monarch.ft._rank.state.buffers import Values
from monarch.ft._rank.state.replicated import Snapshot, State
from monarch.ft._rank.step import Part, Parts
from monarch.ft._rank.supervisor_client import Line, Records

_SAMPLES_NAMED_MAX = 64


@dataclass
class Tools:
    """What a loop keeps from step to step."""

    line: Line
    lane: Lane
    feed: Feed
    state: State
    gradients: Gradients
    layout: Layout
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
    def __init__(self, tools: Tools, order: Order, only_trained: bool = False) -> None:
        self._tools, self._order = tools, order
        tools.lane.enter(order)
        self._digest = tools.state.digest(only_trained) if order.digest else ("", 0.0)
        tools.state.buffers.mark()
        self.records: Records = []
        self.culprit = ""  # the samples that were not finite
        self.is_cut_short = False
        self.share = self._spans(order.step)[0]

    def parts(self, step: int, out_of: int, overlap: bool) -> Parts:
        """Begins that step. The weights are shares of `out_of` samples."""
        self._tools.gradients.clear()
        self._tools.reseed(STEP_START, step)
        spans = self._spans(step)[1]
        return Parts(len(spans), self._deal(step, spans, out_of, overlap))

    def is_abandoned(self) -> bool:
        return self._tools.line.abandoned >= self._order.scope

    def are_own_finite(self) -> bool:
        gradients = (each.grad for each in self._tools.state.parameters.values())
        return are_finite(each for each in gradients if each is not None)

    def conclude(self, count: float | None = None, is_finite: bool = True) -> bool:
        """Sums, reports and waits for the verdict. After True, the parameters have the sums as
        their gradients, and the buffers are the leader's."""
        tools, failure = self._tools, ""
        buffers: Values = {}
        with tools.line.waiting():
            try:
                changed = tools.gradients.add_up(tools.state.buffers.changes())
                buffers = self._leaders(tools.state.buffers.chosen(changed))
                if not tools.state.has_loss_scaling:  # which skips such a step by itself
                    is_finite = is_finite and tools.gradients.is_sum_finite()
                tools.lane.group()  # NCCL's results are void if it was aborted
            except dist.DistBackendError as error:
                failure = str(error)
                tools.lane.abort()
            tools.line.report(
                self._order,
                records=self.records,
                failed=bool(failure) or self.is_cut_short,
                finite=is_finite,
                text=failure or self.culprit,
                count=count or 0.0,
                digest=self._digest,
            )
            verdict = tools.next_verdict()
        entry: Snapshot = {}
        if verdict.act == "commit":
            tools.gradients.hand_out(factor_for(verdict.total_count, tools.layout))
            tools.state.buffers.set(buffers)
            if tools.feed.is_open:
                entry = {"sums": Packed.of((tools.gradients.sums(), buffers))}
        else:
            tools.gradients.clear()
            tools.state.buffers.roll_back()
        if verdict.act != "retry":
            tools.step = self._order.until
            if tools.feed.is_open:
                tools.feed.publish(self._order.step, entry)
        return verdict.act == "commit"

    def _spans(self, step: int) -> tuple[int, list[Span]]:
        place = self._order.position, self._order.members, self._tools.layout.data_rank
        return self._tools.batching.parts(step, *place)

    def _deal(self, step: int, spans: list[Span], out_of: int, overlap: bool) -> Iterator[Part]:
        tools, order = self._tools, self._order
        if prefetcher := tools.sampling.prefetcher:
            prefetcher.follow_dataset(step * tools.global_batch)
        for number, span in enumerate(spans):
            # Ranks of one replica hear of it at different times, and must run the same parts.
            if tools.layout == Layout() and number and self.is_abandoned():
                self.is_cut_short = True
                return
            tools.line.progress()
            data = None
            if prefetcher:
                place = order.position, order.members, tools.layout.data_rank
                future = spans_from(tools.batching, range(step, tools.total), number, *place)
                data = prefetcher.take(span, future)
            is_last = number == len(spans) - 1
            if is_last and overlap:
                tools.gradients.expect_last_backward()
            tools.reseed(PART, span[0])
            samples = tools.sampling.agreed.samples(*span)
            yield Part(samples, span[1] * tools.layout.data_ranks / out_of, is_last, data)
            if order.careful and not self.culprit and not self.are_own_finite():
                named = ", ".join(map(str, samples[:_SAMPLES_NAMED_MAX]))
                self.culprit = f"samples {named}{', ...' * (len(samples) > _SAMPLES_NAMED_MAX)}"

    def _leaders(self, own: Values) -> Values:
        """Shapes may differ, as those of a cache do."""
        if not own:
            return {}
        group = self._tools.lane.group()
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


def factor_for(total_count: float, layout: Layout) -> float:
    """Each of a data rank's model ranks has counted the same, and FSDP2 has averaged."""
    return layout.data_ranks * layout.model_ranks / total_count if total_count else 1.0
