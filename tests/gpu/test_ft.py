"""Commits, aborts, healing and checkpoints with the model on a GPU."""

import sys

import cloudpickle
import pytest
import torch
from replicas import FAULTS, assert_all_equal, first_time
from torch import nn

from monarch import ft

cloudpickle.register_pickle_by_value(sys.modules[__name__])

GPUS = torch.cuda.device_count()
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def trainer(total, dtype, marker=None, fault="kill"):
    def train(replica):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 1024))
        model.to(replica.device, dtype)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for step in replica.steps(total, 32, 8, model=model, optimizer=optimizer):
            for part in step.parts:
                rows = torch.randn(len(part.samples), 64, device=replica.device, dtype=dtype)
                loss = model(rows).square().mean() * part.weight
                loss.backward()
                step.record(loss=loss, gpu=replica.device.index)
            if marker and (step.index, replica.index) == (5, 1) and first_time(marker):
                FAULTS[fault]()  # the other is waiting in NCCL
            if step.commit():
                assert all(each.grad.device == replica.device for each in model.parameters())
                optimizer.step()
        return model.state_dict()

    return train


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@DTYPES
def test_a_failure_aborts_the_sum_and_the_replacement_heals_on_its_gpu(tmp_path, dtype, fault):
    result = ft.run(trainer(200, dtype, tmp_path / "once", fault), 2, progress_timeout=5)
    assert [failure.replica for failure in result.failures] == [1]
    assert result.replicas == [0, 1]
    assert_all_equal(result.values)
    assert all(record["gpu"] == record.replica for record in result.records)
    assert result.records[-1]["loss"] < result.records[0]["loss"]


@DTYPES
def test_a_run_resumes_from_its_checkpoint_to_the_same_bits(tmp_path, dtype):
    ft.run(trainer(4, dtype), 1, checkpoint_dir=tmp_path)
    resumed = ft.run(trainer(8, dtype), 1, checkpoint_dir=tmp_path)
    assert_all_equal(resumed.values + ft.run(trainer(8, dtype), 1).values)


def test_more_ranks_than_gpus_are_refused():
    with pytest.raises(ft.TrainingError, match="a GPU of its own"):
        ft.run(trainer(1, torch.float32), GPUS + 1)
