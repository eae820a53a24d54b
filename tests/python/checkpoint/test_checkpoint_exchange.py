"""`monarch.ft` and `monarch.parallel` go on from each other's checkpoints, or say why not."""

import shutil
import sys
from pathlib import Path

import cloudpickle
import pytest
import replicas
import torch
from models import even
from replicas import BATCH, X, Y, alone, loss_of, run, with_optimizer
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from monarch import ft
from monarch.parallel import Strategy, parallelize

cloudpickle.register_pickle_by_value(sys.modules[__name__])

STORED = Path(__file__).parents[1] / "stored"


class Scaled(nn.Linear):
    """Its result depends on a buffer and on extra state, which only a checkpoint can give it."""

    def __init__(self, scale):
        super().__init__(6, 6)
        self.register_buffer("shift", torch.tensor(scale / 10))
        self.register_buffer("empty", torch.zeros(0, 3))
        self.scale = torch.tensor(scale)

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]

    def forward(self, x):
        return super().forward(x) * self.scale + self.shift


def build(scale=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 6), Scaled(scale), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 6)
    )
    model[4].weight = model[3].weight
    return model.double()


def training(total, scale=1.0, batch=BATCH):
    def train(replica):
        state = with_optimizer(replicas.split(build(scale), replica, "fsdp"))
        for step in replica.steps(total, batch, dataset_size=len(X), **state):
            for part in step.parts:
                (loss_of(state["model"], part.samples) * part.weight).backward()
            if step.commit():
                replicas.update(**state)
        return state["model"].state_dict()

    return train


def start_trainer(procs, **changes):
    options = {
        "data": DataLoader(TensorDataset(X, Y), BATCH),
        "loss": mse_loss,
        "optimizer": lambda parameters: torch.optim.Adam(parameters, lr=0.01),
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
        "clip": 0.5,
    }
    strategy = Strategy(shard=2, pipeline=2)
    return parallelize(build, procs, strategy=strategy, cluster=even(4), **options | changes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run(training(3, scale=0.5), 1, per_host={"gpus": 2}, checkpoint_dir=folder)
    return folder


@pytest.mark.slow
def test_a_run_moves_to_a_trainer_and_back_with_the_result_of_one_process(
    saved, four_procs, tmp_path
):
    with start_trainer(four_procs) as trainer:
        assert trainer.load(saved / "step-00000003").get() == 3
        trainer.step(), trainer.step()
        assert_close(trainer.state_dict().get(), alone(5, build(0.5)))
        trainer.save(tmp_path / "step-00000005").get()
        with pytest.raises(ValueError, match=r"a run of monarch\.ft may need"):
            trainer.save(saved / "step-00000003").get()
    with pytest.raises(ft.TrainingError, match="115 samples in 5 steps, so global_batch=8 would"):
        run(training(7, batch=8), 1, checkpoint_dir=tmp_path)
    result = run(training(7), 1, per_host={"gpus": 2}, checkpoint_dir=tmp_path, keep=1)
    assert_close(result.values[0], alone(7, build(0.5)))
    assert sorted(each.name for each in tmp_path.glob("step-*")) == [
        "step-00000005",
        "step-00000007",
    ]


def test_a_trainer_refuses_a_run_that_it_cannot_go_on_with(saved, four_procs):
    path = saved / "step-00000003"
    with start_trainer(four_procs, optimizer=torch.optim.AdamW) as trainer:
        for other, cause in [
            (saved / "absent", "absent does not exist"),
            (path, r"it is of \['Adam'\], not of \['AdamW'\]"),
            (STORED / "checkpoint-format-1/step-00000007", "it has format 1"),
            (STORED / "checkpoint-format-2/step-00000002", "state that differs by rank"),
        ]:
            with pytest.raises(ValueError, match=cause):
                trainer.load(other).get()
    with start_trainer(four_procs, scheduler=None) as trainer:
        with pytest.raises(ValueError, match=r"also holds \['scheduler'\].*resume=False"):
            trainer.load(path).get()
        assert_close(trainer.state_dict().get(), build().state_dict())
        trainer.load(path, resume=False).get()
        assert_close(trainer.state_dict().get(), alone(3, build(0.5)))


def test_a_run_refuses_a_trainers_checkpoint_of_another_optimizer(tmp_path):
    shutil.copytree(STORED / "trainer-format-2", tmp_path / "step-2")
    with pytest.raises(
        ft.TrainingError, match=r"it holds \['Lookahead'\], but steps\(\) was given"
    ):
        run(replicas.trainer(4), 1, checkpoint_dir=tmp_path)


def test_a_run_refuses_a_trainers_checkpoint_of_format_1_and_leaves_it_whole(tmp_path):
    path = shutil.copytree(STORED / "trainer-format-1", tmp_path / "step-00000002")
    files = sorted(path.iterdir())
    with pytest.raises(ft.TrainingError, match="it has format 1"):
        run(replicas.trainer(4), 1, checkpoint_dir=tmp_path)
    assert sorted(path.iterdir()) == files
