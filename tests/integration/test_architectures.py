"""Transformers' architectures train under each dimension as in one process."""

import functools

import pytest
import torch
from architectures import ARCHITECTURES, GROUPS
from models import PRELOAD, even

from monarch.actor import this_host
from monarch.parallel import Cluster, Strategy, parallelize, plan

DIMENSIONS = "data", "shard", "tensor", "pipeline"
#: These need something of a model: experts, or layers with attention over a batch of sequences.
OPTIONAL = {
    "expert": Strategy(expert=2),
    "context": Strategy(context=2),
    "sequence": Strategy(tensor=2, sequence=True),
}
HYBRIDS_WITH_EXPERTS = {"minimax", "jamba", "granitemoehybrid", "qwen3_next"}
#: ALBERT calls one layer many times, so that is no block.
WITHOUT_SEQUENCES = {"resnet", "regnet", "convnext", "mobilenet_v1", "albert"}
#: Its activation is an `autograd.Function`.
REFUSED = {("bloom", "context")}


@pytest.fixture(scope="module")
def procs():
    procs = this_host().spawn_procs({"ranks": 2}, preload=PRELOAD)
    yield procs
    procs.stop().get()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


def in_one_process(architecture, batches):
    torch.manual_seed(0)
    model = architecture.build()
    optimizer, losses = sgd(model.parameters()), []
    start = {name: each.clone() for name, each in model.state_dict().items()}
    for batch in batches:
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, start, model.state_dict()


def differing_updates(start, expected, found):
    """An update that is nothing but rounding, as of a key's bias, is measured by the largest."""
    updates = {name: (expected[name].double() - start[name].double()).norm() for name in start}
    floor = 1e-5 * max(updates.values())
    errors = {name: (found[name].double() - expected[name].double()).norm() for name in start}
    return {
        name: float(error / updates[name])
        for name, error in errors.items()
        if not error <= 2e-3 * updates[name] + floor + 2e-7 * start[name].double().norm()
    }


def cells():
    for group, members in GROUPS.items():
        for name in (each.name for each in members):
            yield from ((name, each) for each in DIMENSIONS)
            if group == "experts" or name in HYBRIDS_WITH_EXPERTS:
                yield name, "expert"
            if name not in WITHOUT_SEQUENCES:
                yield from ((name, each) for each in ("context", "sequence"))


@pytest.mark.parametrize(("name", "dimension"), [*cells()])
def test_each_weight_s_update_is_that_of_one_process(procs, name, dimension):
    architecture, generator = ARCHITECTURES[name], torch.Generator().manual_seed(1)
    batches = [architecture.batch(rows, generator) for rows in (6, 5)]
    options = {"sample": batches[0], "optimizer": sgd, "cluster": even(2), "seed": 0}
    options["strategy"] = OPTIONAL.get(dimension) or Strategy(**{dimension: 2})
    if (name, dimension) in REFUSED:
        with pytest.raises(ValueError, match="cannot work"):
            parallelize(architecture.build, procs, **options)
        return
    losses, start, expected = in_one_process(architecture, batches)
    with parallelize(architecture.build, procs, **options) as trainer:
        assert [trainer.step(each).get() for each in batches] == pytest.approx(losses, rel=1e-4)
        assert differing_updates(start, expected, trainer.state_dict().get()) == {}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_can_be_planned_at_its_real_widths(name):
    architecture = ARCHITECTURES[name]
    made = plan(
        functools.partial(architecture.build, real_widths=True),
        Cluster.of("2x8xB200"),
        sample=architecture.batch(4, torch.Generator().manual_seed(1)),
        optimizer=sgd,
        strategy=Strategy(shard=4, tensor=2, pipeline=2),
    )
    assert len(made.stages) == 2 and made.seconds > 0
