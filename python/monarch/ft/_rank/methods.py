"""The two ways to train: a commit in every step, or one after a round of steps alone."""

import contextlib
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from monarch._training.sampling import STEP_END, STEP_START
from monarch._training.tensor_tree import local, shaped_like
from monarch.ft._options import DiLoCo
from monarch.ft._protocol import Order
from monarch.ft._rank.attempt import Attempt, LoopContext, factor_for
from monarch.ft._rank.data_layout import ShardedModel
from monarch.ft._rank.state.buffers import Values
from monarch.ft._rank.step import Parts, Step
from monarch.ft._rank.supervisor_client import Records

Sums = tuple[dict[str, Tensor], Values]


class EveryStep:
    only_trained = False
    undone = range(0)

    def __init__(self, loop_context: LoopContext) -> None:
        self._loop_context = loop_context

    def train(self, order: Order) -> Iterator[Step]:
        loop_context, attempt = self._loop_context, Attempt(self._loop_context, order)

        def decide(count: float | None) -> bool:
            committed = attempt.conclude(count)
            # `monarch.parallel`, whose model is a `ShardedModel`, changes nothing then.
            if loop_context.step == order.step and not isinstance(
                loop_context.state.objects["model"], ShardedModel
            ):
                rest_of_step.enter_context(loop_context.state.undoing_changes())
            loop_context.reseed(STEP_END, order.step)
            return committed

        def keep(records: Records) -> None:
            if step._decision:
                loop_context.client.tell("recorded", records)
            else:
                attempt.records += records

        parts = attempt.parts(order.step, loop_context.global_batch, overlap=True)
        with contextlib.ExitStack() as rest_of_step:
            yield (step := Step(order.step, order.position == 0, parts, decide, keep))
        step._require_commit()

    def replay(self, order: Order, sums: Sums) -> Iterator[Step]:
        yield from _missed_step(
            self._loop_context, order.step, lambda: _adopt(self._loop_context, order, sums)
        )


class OuterState:
    """DiLoCo's momentum."""

    def __init__(self, sync: DiLoCo, parameters: dict[str, Tensor]) -> None:
        trained = {n: p for n, p in parameters.items() if p.requires_grad and sync.momentum}
        self.velocities = {name: torch.zeros_like(each) for name, each in trained.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.velocities)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.velocities = dict(state)


class Rounds:
    """The change over a round takes the place of a gradient. A failed round is undone whole."""

    only_trained = True  # each replica's optimizer has its own history
    undone = range(0)  # the steps that a `break` has lost

    def __init__(self, loop_context: LoopContext, sync: DiLoCo) -> None:
        self._loop_context, self._sync = loop_context, sync
        self._outer = loop_context.state.objects["outer"] = OuterState(
            sync, loop_context.state.parameters
        )
        # The optimizers that have stepped after every commit so far.
        self._regular = {
            id(e) for e in loop_context.state.objects.values() if isinstance(e, Optimizer)
        }

    def train(self, order: Order) -> Iterator[Step]:
        loop_context, attempt = (
            self._loop_context,
            Attempt(self._loop_context, order, only_trained=True),
        )
        before, start = loop_context.state.snapshot(), self._parameters()
        is_finite = True

        def decide(count: float | None) -> bool:
            nonlocal is_finite
            loop_context.client.progress()
            is_late = attempt.is_cut_short or attempt.is_abandoned()
            own = [count or 0, not attempt.are_own_finite(), is_late]
            dist.all_reduce(votes := torch.tensor(own, dtype=torch.float64, device="cpu"))
            total_count, not_finite, abandoned = votes.tolist()
            is_finite, attempt.is_cut_short = not not_finite, bool(abandoned)
            if not_finite or abandoned:
                loop_context.gradients.clear()
            for parameter in loop_context.state.parameters.values():
                if total_count and parameter.grad is not None:
                    parameter.grad.mul_(factor_for(total_count, loop_context.layout))
            loop_context.reseed(STEP_END, step.index)
            return not (not_finite or abandoned)

        def conclude() -> None:
            with torch.no_grad():
                for name, parameter in loop_context.gradients.trained().items():
                    change = (start[name] - local(parameter)) * (
                        attempt.share / loop_context.global_batch
                    )
                    parameter.grad = shaped_like(parameter, change)
            if attempt.conclude(is_finite=is_finite):
                self._step_outer(start)
            else:
                loop_context.state.restore(before)

        stepped: set[int] = set()
        hook = register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(id(optimizer)))
        try:
            for index in range(order.step, order.until):
                stepped.clear()
                parts = attempt.parts(index, attempt.share, overlap=False)
                step = Step(index, order.position == 0, parts, decide, attempt.records.extend)
                yield step
                if not step._require_commit():
                    break
                self._regular &= stepped
        except GeneratorExit:
            # An exception leaves the loop as a `break` does, and may come before the update.
            if step._decision and step.index + 1 == order.until and stepped >= self._regular:
                conclude()
            else:
                loop_context.state.restore(before)
                self.undone = range(order.step, step.index + bool(step._decision))
            raise
        finally:
            hook.remove()
        conclude()

    def replay(self, order: Order, sums: Sums) -> Iterator[Step]:
        """The steps have no gradients, but a scheduler still counts them."""
        start, reached = self._parameters(), order.step

        def count() -> None:
            nonlocal reached
            reached += 1

        try:
            for index in range(order.step, order.until):
                yield from _missed_step(self._loop_context, index, count)
        finally:
            if reached == order.until:
                _adopt(self._loop_context, order, sums)
                self._step_outer(start)

    def _parameters(self) -> dict[str, Tensor]:
        trained = self._loop_context.gradients.trained().items()
        return {name: local(parameter).detach().clone() for name, parameter in trained}

    def _step_outer(self, start: dict[str, Tensor]) -> None:
        velocities, momentum = self._outer.velocities, self._sync.momentum
        with torch.no_grad():
            for name, change in self._loop_context.gradients.sums().items():
                parameter = self._loop_context.state.parameters[name]
                if momentum:
                    if name not in velocities:
                        velocities[name] = torch.zeros_like(parameter)
                    velocity = local(velocities[name]).mul_(momentum).add_(change)
                    change = change.add(velocity, alpha=momentum)
                local(parameter).copy_(start[name].sub_(change, alpha=self._sync.lr))
        self._loop_context.gradients.clear()


def _adopt(loop_context: LoopContext, order: Order, sums: Sums) -> None:
    loop_context.gradients.adopt(sums[0])
    loop_context.state.buffers.set(sums[1])
    loop_context.step = order.until


def _missed_step(
    loop_context: LoopContext, index: int, apply: Callable[[], None]
) -> Iterator[Step]:
    def decide(count: float | None) -> bool:
        apply()
        loop_context.client.progress()
        loop_context.reseed(STEP_END, index)
        return True

    loop_context.gradients.clear()
    loop_context.reseed(STEP_START, index)
    yield (step := Step(index, False, Parts(), decide, lambda records: None))
    step._require_commit()
