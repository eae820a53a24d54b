"""Each patch in `monarch._torch.patches` still reaches the code of torch that it is meant for."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import manual_seed, nn
from torch.distributed import distributed_c10d

from monarch._torch import patches


@pytest.fixture
def restore(monkeypatch):
    """Gives a function that has an attribute put back after the test."""
    return lambda owner, name: monkeypatch.setattr(owner, name, getattr(owner, name))


def test_a_batch_of_sends_is_observed_before_it_starts(restore):
    def stop(operations):
        raise LookupError(operations)

    restore(distributed_c10d, "_check_p2p_op_list")
    patches.observe_p2p_batches(stop)
    operation = object.__new__(dist.P2POp)  # its constructor needs a group
    vars(operation).update(group=None, tensor=torch.zeros(1))
    with pytest.raises(LookupError) as raised:
        dist.batch_isend_irecv([operation])
    assert raised.value.args == ([operation],)
    with pytest.raises(ValueError):
        dist.batch_isend_irecv(["no operation"])


def test_seeding_is_observed_also_through_a_name_that_was_imported_before(restore):
    restore(torch.random, "_seed_custom_device")
    seeds = []
    patches.observe_manual_seed(seeds.append)
    with torch.random.fork_rng([]):
        manual_seed(5)
    assert seeds == [5]


def test_fork_rng_goes_through_the_replaced_functions(restore):
    for module in torch, torch.random:
        restore(module, "get_rng_state")
        restore(module, "set_rng_state")
    restored = []
    patches.replace_rng_state_functions(lambda: "state", restored.append)
    with torch.random.fork_rng([]):
        pass
    assert restored == ["state"]


def test_the_rendezvous_makes_its_store_through_the_wrapped_constructor(restore):
    def refuse(store, *args, **options):
        raise LookupError

    restore(dist.TCPStore, "__init__")
    patches.wrap_tcp_store_constructor(lambda construct: refuse)
    with pytest.raises(LookupError):
        next(dist.rendezvous("tcp://127.0.0.1:1", rank=0, world_size=1))


def test_ddp_needs_no_group_while_it_only_wraps():
    layer = nn.Linear(1, 1)
    with patches.ddp_that_only_wraps():
        assert nn.parallel.DistributedDataParallel(layer, device_ids=[0]).module is layer
    with pytest.raises(ValueError, match="process group"):
        nn.parallel.DistributedDataParallel(layer)


def test_a_modules_attributes_are_intercepted_only_in_the_context():
    module, written = nn.Identity(), []
    with patches.intercepting_module_attributes(
        lambda _, name, value: written.append((name, value)), lambda _, name: name
    ):
        module.count = 1
        read = module.training
    assert written == [("count", 1)] and read == "training"
    assert module.training is True and not hasattr(module, "count")


def test_the_device_guard_is_made_on_a_thread_that_stays_where_torch_needs_that(monkeypatch):
    if torch.__version__ < "2.13":
        assert callable(torch._C._ensureCUDADeviceGuardSet)
    threads = []

    def note_thread():
        threads.append(threading.current_thread())

    monkeypatch.setattr(torch._C, "_ensureCUDADeviceGuardSet", note_thread, raising=False)
    monkeypatch.setattr(torch, "__version__", "2.11.0")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    patches.keep_device_guard.__wrapped__()
    [thread] = threads
    assert thread.is_alive() and thread.daemon
