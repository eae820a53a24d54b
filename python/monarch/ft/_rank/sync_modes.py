"""This module has the two ways to keep replicas in sync: in every step, or after a round."""

import contextlib
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from monarch._native import Order
from monarch._torch.dtensor import local_shard
from monarch._training.data.sampling import STEP_END, STEP_START
from monarch._training.tensor_tree import shaped_like
from monarch.ft._options import DiLoCo
from monarch.ft._protocol import Records
from monarch.ft._rank.attempt import Attempt, LoopContext, factor_for
from monarch.ft._rank.gradients import FlatSums
from monarch.ft._rank.state.buffers import Values
from monarch.ft._rank.step import Parts, Step

#: A commit's sums of gradients, and the leader's buffers.
Sums = tuple[FlatSums, Values]


class SyncEveryStep:
    """`SyncEveryStep` sums the replicas' gradients in each step, as data parallelism does."""

    audits_only_trained = False
    undone = range(0)

    def __init__(self, loop_context: LoopContext) -> None:
        self._loop_context = loop_context

    def train(self, order: Order) -> Iterator[Step]:
        loop_context = self._loop_context
        attempt = Attempt(loop_context, order)

        def decide(count: float | None) -> bool:
            committed = attempt.conclude(count)
            # If the step is to be tried again, what the rest of the loop's body changes is undone.
            if loop_context.step == order.step:
                rest_of_step.enter_context(loop_context.state.undoing_changes())
            loop_context.reseed(STEP_END, order.step)
            return committed

        def keep(records: Records) -> None:
            if step._decision:
                client = loop_context.client
                client.supervisor.rank_recorded.broadcast(client.replica_id, client.rank, records)
            else:
                attempt.records += records

        parts = attempt.parts(order.step, is_alone=False)
        step = Step(order.step, order.position == 0, parts, decide, keep)
        with contextlib.ExitStack() as rest_of_step:
            yield step
        step._require_commit()

    def replay(self, order: Order, sums: Sums) -> Iterator[Step]:
        yield from _missed_step(
            self._loop_context, order.step, lambda: _adopt(self._loop_context, order, sums)
        )


class OuterState:
    """An `OuterState` holds the momentum of DiLoCo's outer optimizer."""

    def __init__(self, sync: DiLoCo, parameters: dict[str, Tensor]) -> None:
        trained = {n: p for n, p in parameters.items() if p.requires_grad and sync.momentum}
        self.velocities = {name: torch.zeros_like(each) for name, each in trained.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.velocities)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.velocities = dict(state)


class SyncInRounds:
    """`SyncInRounds` lets replicas train alone for a round of steps, as LocalSGD and DiLoCo do.

    The weights' change over the round takes the place of a gradient. A failed round is undone.
    """

    audits_only_trained = True  # since each replica's optimizer has its own history
    undone = range(0)  # the steps that a `break` has lost

    def __init__(self, loop_context: LoopContext, sync: DiLoCo) -> None:
        self._loop_context = loop_context
        self._sync = sync
        self._outer = loop_context.state.objects["outer"] = OuterState(
            sync, loop_context.state.parameters
        )
        # The ids of the optimizers that have stepped after every commit so far.
        self._always_stepped = {
            id(e) for e in loop_context.state.objects.values() if isinstance(e, Optimizer)
        }

    def train(self, order: Order) -> Iterator[Step]:
        loop_context = self._loop_context
        attempt = Attempt(loop_context, order)
        before = loop_context.state.snapshot()
        start = self._copy_parameters()
        is_finite = True

        def decide(count: float | None) -> bool:
            nonlocal is_finite
            loop_context.client.progress()
            is_late = attempt.is_cut_short or attempt.is_abandoned()
            own = [count or 0, not attempt.are_own_gradients_finite(), is_late]
            votes = torch.tensor(own, dtype=torch.float64, device="cpu")
            dist.all_reduce(votes)
            total_count, not_finite, abandoned = votes.tolist()
            is_finite = not not_finite
            attempt.is_cut_short = bool(abandoned)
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
                    change = (start[name] - local_shard(parameter)) * (
                        attempt.sample_count / loop_context.global_batch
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
                parts = attempt.parts(index, is_alone=True)
                step = Step(index, order.position == 0, parts, decide, attempt.records.extend)
                yield step
                if not step._require_commit():
                    break
                self._always_stepped &= stepped
        except GeneratorExit:
            # An exception leaves the loop as a `break` does, and may come before the update.
            if step._decision and step.index + 1 == order.until and stepped >= self._always_stepped:
                conclude()
            else:
                loop_context.state.restore(before)
                end = step.index + 1 if step._decision else step.index
                self.undone = range(order.step, end)
            raise
        finally:
            hook.remove()
        conclude()

    def replay(self, order: Order, sums: Sums) -> Iterator[Step]:
        """Yields the round's steps without gradients, since a scheduler still counts them."""
        start = self._copy_parameters()
        reached = order.step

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

    def _copy_parameters(self) -> dict[str, Tensor]:
        trained = self._loop_context.gradients.trained().items()
        return {name: local_shard(parameter).detach().clone() for name, parameter in trained}

    def _step_outer(self, start: dict[str, Tensor]) -> None:
        velocities = self._outer.velocities
        momentum = self._sync.momentum
        with torch.no_grad():
            for name, change in self._loop_context.gradients.sums().items():
                parameter = self._loop_context.state.parameters[name]
                if momentum:
                    if name not in velocities:
                        velocities[name] = torch.zeros_like(parameter)
                    velocity = local_shard(velocities[name]).mul_(momentum).add_(change)
                    change = change.add(velocity, alpha=momentum)
                local_shard(parameter).copy_(start[name].sub_(change, alpha=self._sync.lr))
        self._loop_context.gradients.clear()


SyncMode = SyncEveryStep | SyncInRounds


def _adopt(loop_context: LoopContext, order: Order, sums: Sums) -> None:
    loop_context.gradients.adopt(sums[0])
    loop_context.state.buffers.set(sums[1])
    loop_context.step = order.until


def _missed_step(
    loop_context: LoopContext, index: int, apply: Callable[[], None]
) -> Iterator[Step]:
    """Yields a step that has no parts, and whose commit calls `apply`."""

    def decide(count: float | None) -> bool:
        apply()
        loop_context.client.progress()
        loop_context.reseed(STEP_END, index)
        return True

    loop_context.gradients.clear()
    loop_context.reseed(STEP_START, index)
    step = Step(index, False, Parts(), decide, lambda records: None)
    yield step
    step._require_commit()
