"""Distributed tensors on a real GPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import monarch
from monarch.actor import this_host


def test_a_replayed_step_a_checkpoint_and_a_stream_equal_local_results():
    """In a script of its own, since other tests need a controller that has not used the GPU."""
    subprocess.run([sys.executable, __file__], check=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("bootstrap", [None, torch.cuda.is_available])
def test_each_proc_takes_its_own_gpu_even_if_the_driver_has_started(bootstrap):
    def gpu_of_a_new_tensor():
        return str(torch.cuda.get_device_properties(torch.ones(1, device="cuda").device).uuid)

    procs = this_host().spawn_procs({"gpus": 2}, bootstrap=bootstrap)
    with procs.activate():
        gpus = monarch.remote(gpu_of_a_new_tensor).call().get().values()
    procs.stop().get()
    assert len(set(gpus)) == 2


def main():
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = checkpoint(model, x, use_reentrant=False).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return torch.stack([step(torch.randn(4, 8, device="cuda")) for _ in range(6)])

    procs = this_host().spawn_procs({"gpus": 1})
    with procs.activate():
        losses = train(monarch.replayed).reduce("gpus")
        alias, borrow = (stream := monarch.Stream("side")).borrow(losses)
        with borrow, stream.activate():
            doubled = monarch.inspect(alias * 2)
    assert_close(doubled, 2 * train(lambda step: step).cpu())


if __name__ == "__main__":
    main()
