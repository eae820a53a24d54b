"""State in globals, classes, closures and TorchScript changes as it does in one process."""

import outer_state
import pytest
import torch
from models import PRELOAD, assert_same_steps, assert_same_weights
from stateful import Averaging, case_of, picky_loss, spoilt
from torch import nn

from monarch.actor import ActorError
from monarch.parallel import Strategy

pytestmark = pytest.mark.slow

LAYERS = {
    name: getattr(outer_state, name)
    for name in (
        *("InClass", "InClassTensor", "InGlobal", "InGlobalDict", "InHelperClass", "InClosure"),
        *("InDefault", "Numbered", "scripted"),
    )
}


@pytest.fixture
def procs(spawn_procs):
    """These are new, since a variable outlives its trainer there, as it does in one process."""
    outer_state.reset()
    return spawn_procs({"ranks": 2}, preload=PRELOAD)


def assert_same_through_failures_and_switches(case, procs, expected_case=None):
    batches = case.batches(4)
    with case.start(procs, Strategy(data=2, micro_batches=2)) as trainer:
        alone = (expected_case or case).alone()
        assert_same_steps(trainer, alone, batches[:1])
        with pytest.raises(ActorError, match="a bad target"):
            trainer.step(*spoilt(batches[0])).get()
        assert_same_steps(trainer, alone, batches[1:2])
        assert_same_weights(trainer, alone)
        trainer.switch(Strategy(data=2, precision="bfloat16")).get()
        trainer.switch(Strategy(data=2)).get()
        assert_same_steps(trainer, alone, batches[2:])
        assert_same_weights(trainer, alone)


@pytest.mark.parametrize("name", [*LAYERS, "by value"])
def test_a_variable_changes_once_a_batch_and_survives_failures_and_switches(name, procs):
    layer = LAYERS.get(name) or outer_state.sent_by_value()
    assert_same_through_failures_and_switches(case_of(layer, Averaging), procs)


def test_a_loss_that_counts_its_calls_does_so_once_a_batch(procs):
    def case_with_new_loss():
        calls = []

        def warming_loss(output, y):
            calls.append(1)
            return picky_loss(output, y) * len(calls) / 4

        case = case_of(lambda: nn.Linear(4, 4), Averaging)
        case.options["loss"] = warming_loss
        return case

    assert_same_through_failures_and_switches(case_with_new_loss(), procs, case_with_new_loss())


def test_a_variable_of_one_stage_moves_to_other_procs(procs, four_procs):
    layer = outer_state.sent_by_value()
    case = case_of(layer, Averaging)
    case.build = lambda: nn.Sequential(layer(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    batches = case.batches(3)
    with case.start(procs, Strategy(pipeline=2)) as trainer:
        alone = case.alone()
        assert_same_steps(trainer, alone, batches[:1])
        trainer.switch(Strategy(pipeline=2, shard=2), four_procs).get()
        assert_same_steps(trainer, alone, batches[1:2])
        trainer.switch(Strategy(data=4)).get()
        assert_same_steps(trainer, alone, batches[2:])


def test_the_counts_of_a_schedule_and_a_step_hook_survive_a_switch(procs):
    def counting(parameters):
        optimizer, steps = torch.optim.SGD(parameters, lr=0.1), [0]

        def decay(*_):
            steps[0] += 1
            optimizer.param_groups[0]["weight_decay"] = steps[0] / 10

        optimizer.register_step_pre_hook(decay)
        return optimizer

    def scheduler(optimizer):
        calls = 0

        def factor(_):
            nonlocal calls
            calls += 1
            return 1 / calls

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    case = case_of(lambda: nn.Linear(4, 4), counting)
    case.options["scheduler"] = scheduler
    assert_same_through_failures_and_switches(case, procs)


def test_a_forward_that_freezes_a_weight_is_refused_at_that_step(procs):
    class Freezing(nn.Linear):
        def forward(self, x):
            if len(x) == 7:
                self.requires_grad_(False)
            return super().forward(x)

    case = case_of(lambda: nn.Linear(4, 4), Averaging)
    case.build = lambda: nn.Sequential(Freezing(4, 4), nn.Linear(4, 4))
    alone, batches = case.alone(), case.batches(2)
    with case.start(procs.slice(ranks=0), Strategy(micro_batches=1)) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        with pytest.raises(ValueError, match=r"has changed requires_grad of 0\.weight"):
            trainer.step(*batches[1]).get()
        assert_same_weights(trainer, alone)


def test_no_stage_begins_between_blocks_that_share_a_variable(procs):
    with pytest.raises(Exception, match="calls would change on only one stage"):
        case_of(outer_state.InClass, Averaging).start(procs, Strategy(pipeline=2))


def test_a_loss_that_reads_what_forward_leaves_in_the_scripts_variable_is_refused(procs):
    penalties = []

    class Penalised(nn.Linear):
        def forward(self, x):
            penalties.append(x.square().mean())
            return super().forward(x)

    def loss(output, y):
        total = picky_loss(output, y) + sum(penalties)
        penalties.clear()
        return total

    case = case_of(lambda: Penalised(4, 4), Averaging)
    with pytest.raises(Exception, match="the loss has its own copy"):
        case.start(procs, Strategy(data=2), loss=loss)
