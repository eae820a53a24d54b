"""One rank's share of training and evaluating, under one plan. All ranks make the same calls."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from monarch._native import deal, mix_seed
from monarch.distributed._groups import Groups
from monarch.ft._data import seed_all
from monarch.ft._options import Refusal
from monarch.parallel._criterion import Criterion, Loss
from monarch.parallel._gradients import Gradients
from monarch.parallel._layout import Layout
from monarch.parallel._nest import Batch, Nest
from monarch.parallel._optimizers import Optimizers
from monarch.parallel._pipeline import Pipeline, one_forward_one_backward
from monarch.parallel._recipe import Recipe
from monarch.parallel._relay import Parcel, Relay
from monarch.parallel._stage import Stage
from monarch.parallel._totals import Totals
from monarch.parallel._trace import autocast


@dataclass
class Part:
    """A micro-batch. A rank with no rows left runs the first ones, which count for nothing."""

    batch: Batch
    first: int
    counts: bool = True


@dataclass
class _Flight:
    """A forward pass, whose backward pass is still to come."""

    roots: list[Tensor]
    arrivals: list[Any]
    loss: Loss | None = None
    output: Any = None


class Engine:
    def __init__(
        self, recipe: Recipe, layout: Layout, groups: Groups, world: Any, device: torch.device
    ) -> None:
        self.recipe, self.layout, self.groups = recipe, layout, groups
        self.world, self.device, self.rank = world, device, groups.rank
        # Before any of the user's code: a rank that waits to form a group hears of no failure.
        for name, members in layout.groups(self.rank).items():
            groups.form(name, members)
        self.stage = Stage(recipe, layout, groups, device)
        self.criterion = Criterion(self.stage.model, recipe.loss)
        self.pipeline = Pipeline(groups, device) if layout.size("pipeline") > 1 else None
        self.is_last = self.stage.number == layout.size("pipeline") - 1
        #: Whether its losses and results are the ones that count, of its data rank's.
        self.speaks = self.is_last and layout.index(self.rank, "tensor") == 0
        self.steps = 0
        #: The number of the call that infers, from 1, or 0 in training. Each draws its own numbers.
        self.inference = 0
        self.optimizers: Optimizers | None = None
        cut, uses = self.stage.blocks.stop, layout.anatomy.last_uses
        self._unneeded = {cut: {key for key, last_use in uses.items() if last_use < cut}}
        self.are_buffers_shared = True

    def make_optimizers(self) -> None:
        """Once the weights have their values, which an optimizer may copy."""
        self.stage.forget_blueprint()
        self.optimizers = None  # and their memory
        if make := self.recipe.optimizer:
            weights, shards = self.layout.anatomy.weights, self.stage.shards
            self.optimizers = Optimizers(make, self.recipe.scheduler, weights, shards, self.device)

    @functools.cached_property
    def gradients(self) -> Gradients:
        return Gradients(self.stage, self.layout, self.groups)

    def spans(self, rows: int) -> list[tuple[int, int]]:
        plan, data_rank = self.layout.plan, self.layout.index(self.rank, "data", "shard")
        count = self.layout.size("micro_batches")
        return deal(rows, plan.rows, count, self.layout.anatomy.rows_min, data_rank)

    def parts(self, batch: Batch, offset: int = 0) -> list[Part]:
        filler = batch.take(0, min(self.layout.anatomy.rows_min, batch.rows))
        return [
            Part(batch.take(first, count) if count else filler, offset + first, count > 0)
            for first, count in self.spans(batch.rows)
        ]

    def backward(self, parts: list[Part], rows: int) -> tuple[Totals, dict[str, Tensor]]:
        """The gradient of the sum of the losses, divided by `rows`."""
        gradients, layout = self.gradients, self.layout
        self.inference = 0
        gradients.begin(len(parts))
        if self.pipeline:
            self.pipeline.expect(len(parts))
        self.are_buffers_shared = False
        waiting, losses = collections.deque(parts), []
        flights: collections.deque[_Flight] = collections.deque()
        passes = one_forward_one_backward(len(parts), self.stage.number, layout.size("pipeline"))
        rewind = self.stage.mark_buffers() if len(parts) > 1 else lambda: None
        with self.criterion.without_caches(), torch.enable_grad():
            for is_forward in passes:
                if self.pipeline:
                    self.pipeline.look()
                if is_forward:
                    is_first, part = len(waiting) == len(parts), waiting.popleft()
                    rewind()  # so that they change once in a step
                    with self.stage.stopwatch.timing() if is_first else contextlib.nullcontext():
                        flights.append(self._forward(part, with_loss=True))
                    continue
                flight = flights.popleft()
                roots, seeds = self._seeds(flight, layout.size("data", "shard") / rows)
                losses += [flight.loss] if flight.loss and self.speaks else []
                arrivals = flight.arrivals
                del flight
                gradients.backward(roots, seeds, is_last=not (flights or waiting))
                if self.pipeline and self.stage.number:
                    self.pipeline.send_gradients(arrivals)
                del roots, seeds, arrivals
        self._finish()
        sums = gradients.take()
        return self._add_up(losses, gradients.used()), sums

    def update(self, totals: Totals, sums: dict[str, Tensor], rows: int) -> float | None:
        """Returns the gradient's norm, if it is clipped. A batch with no terms changes nothing."""
        assert self.optimizers
        norm = None
        if totals.count:
            used = dict(zip(self.gradients.names, totals.used, strict=True))
            sums = {name: each for name, each in sums.items() if used[name]}
            factor = rows / totals.count
            if self.stage.hooks:
                sums, factor = self.gradients.through_hooks(sums, factor), 1
            if self.recipe.clip:
                norm = self.gradients.norm(sums, self.world) * factor
                factor *= min(self.recipe.clip / (norm + 1e-6), 1)
            with torch.no_grad():
                for each in sums.values() if factor != 1 else ():
                    each.mul_(factor)
            self.optimizers.step(sums)
        self.steps += 1
        return norm

    def infer(self, parts: list[Part], with_loss: bool) -> Iterator[tuple[Part, Any, Loss | None]]:
        """Each part with its result and its loss, which only the last stage has."""
        with self.evaluating(), self.criterion.without_caches():
            for part in parts:
                flight = self._forward(part, with_loss)
                if self.pipeline:
                    self.pipeline.flush()
                yield part, flight.output, flight.loss

    def evaluate(self, batch: Batch) -> float:
        losses = [
            loss for _, _, loss in self.infer(self.parts(batch), True) if loss and self.speaks
        ]
        totals = self._add_up(losses, [])
        totals.require_even_means()
        return totals.mean

    def forward(self, batch: Batch) -> list[tuple[int, Nest, int, float]]:
        """This rank's results, each with its first row, its rows and its weight."""
        return [
            (
                part.first,
                Nest.of(output).map(Tensor.cpu),
                part.batch.rows,
                self.criterion.count(part.batch),
            )
            for part, output, _ in self.infer(self.parts(batch), False)
            if part.counts and self.speaks
        ]

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.share_buffers()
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

    def share_buffers(self) -> None:
        """Batch statistics are those of the first data rank, as under DDP."""
        if not self.are_buffers_shared and self.layout.size("data", "shard") > 1:
            group = self.groups["data+shard"]
            for name, buffer in self.stage.buffers().items():
                if name in self.stage.keys and not buffer.is_sparse:
                    group.broadcast([value := buffer.detach().contiguous()]).wait()
                    self.stage.set_buffer(name, value)
        self.are_buffers_shared = True

    def reseed(self, number: int) -> None:
        """Equal within a tensor group. Python's and NumPy's generators are so on all stages too."""
        seed = mix_seed(mix_seed(self.recipe.seed, self.steps), number)
        if self.inference:
            seed = mix_seed(seed, self.inference)
        seed_all(seed)
        torch.default_generator.manual_seed(own := mix_seed(seed, self.stage.number))
        if self.device.type == "cuda":
            torch.cuda.manual_seed(own)

    def through_stages(self, call: Callable[[], Any]) -> tuple[Any, list[Any], Parcel | None]:
        """The result on the last stage, the gradients of what came, and what was sent on."""
        if not self.pipeline:
            return call(), [], None
        arrived = None
        arrivals: list[Any] = []
        if self.stage.number:
            with self.stage.stopwatch.paused():
                arrived, arrivals = self.pipeline.receive()
        unneeded = self._unneeded if torch.is_grad_enabled() else None
        self.stage.relay = relay = Relay(self.stage.blocks, self.device, arrived, unneeded)
        try:
            result = relay.run(call, self.is_last)
        finally:
            self.stage.relay = None
        if self.is_last:
            return result, arrivals, None
        self.pipeline.send(relay.parcel)
        return None, arrivals, relay.parcel

    def _forward(self, part: Part, with_loss: bool) -> _Flight:
        flight, criterion = _Flight([], []), self.criterion
        x, y = part.batch.on(self.device)
        if with_loss and not criterion.has_loss(x, y):
            raise Refusal("this needs a loss, or a Hugging Face model and a batch with labels")
        self.reseed(part.first)

        def work() -> list[Tensor]:
            with (
                self.stage.stopwatch.running(),
                autocast(self.device, self.layout.anatomy.precision),
            ):
                output, flight.arrivals, sent = self.through_stages(criterion.call(x, y))
                if sent:
                    return [each for each in sent.tensors.values() if each.requires_grad]
                if not torch.is_grad_enabled():
                    flight.output = output
                return self._weigh(flight, part, output, y) if with_loss else []

        flight.roots = self.stage.root(work)
        return flight

    def _weigh(self, flight: _Flight, part: Part, output: Any, y: Any) -> list[Tensor]:
        count = self.criterion.count(part.batch)
        if not torch.is_grad_enabled():  # autograd's record shows what a mean is over
            output = Nest.of(output).map(lambda t: t.detach().requires_grad_(t.is_floating_point()))
            output = output.open()
        with torch.enable_grad():
            loss = self.criterion.loss(output, y, count)
        loss.count = float(loss.count) * part.counts
        roots = [loss.value]
        if not loss.count:
            loss.factor = 0
            if not loss.value.isfinite():  # 0 / 0, whose gradient may be so too
                roots = [each for each in Nest.of(output).leaves if each.dim()] or roots
        loss.detach()
        flight.loss = loss
        return [each for each in roots if each.requires_grad]

    def _seeds(self, flight: _Flight, scale: float) -> tuple[list[Tensor], list[Tensor]]:
        if flight.loss:
            factor = flight.loss.factor * scale
            return flight.roots, [torch.full_like(each, factor) for each in flight.roots]
        assert self.pipeline
        pairs = zip(flight.roots, self.pipeline.receive_gradients(), strict=True)
        kept = [(root, gradient) for root, gradient in pairs if gradient is not None]
        return [root for root, _ in kept], [gradient for _, gradient in kept]

    def _finish(self) -> None:
        self.stage.rest()
        if self.pipeline:
            self.pipeline.flush()

    def _add_up(self, losses: list[Loss], used: list[bool]) -> Totals:
        totals = Totals.of(losses, used)
        dist.all_reduce(totals.vector, group=self.world)
        return totals
