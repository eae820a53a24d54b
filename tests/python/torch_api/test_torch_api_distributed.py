"""Torch's private API for groups, DTensors, FSDP2 and DDP does what `monarch._torch` expects."""

from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from monarch._torch import c10d, c10d_status, ddp, dtensor, fsdp, patches
from monarch.distributed import ProcessGroupMonarch

CPU = torch.device("cpu")


@pytest.fixture
def world(monkeypatch):
    """Gives a default group of one rank on gloo."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture
def mesh(world):
    patches.keep_device_guard()
    return DeviceMesh.from_group(world, "cpu")


def test_the_default_group_has_a_store(world):
    c10d.default_store().set("key", "value")
    assert world.get_group_store().get("key") == b"value"


def test_a_registered_group_serves_torchs_functions_until_it_is_unregistered(world):
    group = ProcessGroupMonarch(dist.HashStore(), 0, 1)
    assert not c10d.is_registered(group)
    c10d.register_group(group, "monarch", {0: 0})
    try:
        assert c10d.is_registered(group) and dist.get_process_group_ranks(group) == [0]
        assert dist.get_backend_config(group) == "cpu:monarch,cuda:monarch"
        total = c10d.functional_collectives.all_reduce(torch.ones(1), "sum", group.group_name)
        assert c10d.functional_collectives.wait_tensor(total) == 1
        store = dist.HashStore()
        c10d.set_registered_store(group, store)
        assert dist.distributed_c10d._get_process_group_store(group) is store
        assert dist.get_backend(group) == "monarch"
    finally:
        c10d.unregister_group(group)
        group.shutdown()
    assert not c10d.is_registered(group)
    c10d.unregister_group(group)


def test_flat_and_functional_collectives_run(world):
    own, gathered, scattered = torch.ones(2), torch.zeros(2), torch.zeros(2)
    c10d.all_gather_flat(world, gathered, own, c10d.AllgatherOptions()).wait()
    c10d.reduce_scatter_flat(world, scattered, gathered).wait()
    functional = c10d.functional_collectives
    result = functional.all_gather_into_tensor(scattered, 1, world.group_name)
    assert functional.wait_tensor(result).equal(own)


def test_a_group_is_made_of_one_backend(world):
    options = dist.ProcessGroupGloo._Options()
    c10d.set_options_timeout(options, timedelta(seconds=7))  # it takes no unknown attribute
    backend = c10d.backend_of(world, CPU)
    assert isinstance(backend, dist.ProcessGroupGloo)
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    c10d.set_only_backend(group, CPU, dist.ProcessGroup.BackendType.GLOO, backend)
    assert c10d.devices_of(group) == [CPU] and c10d.backend_of(group, CPU) is backend
    group.allreduce([torch.ones(1)]).wait()


@pytest.mark.parametrize("function", [c10d.start_coalescing, c10d.end_coalescing])
def test_coalescing_reaches_the_backend(world, function):
    with pytest.raises(RuntimeError, match=r"(?i)coalescing"):  # gloo has none
        function(world, CPU)


def test_nccls_backend_has_what_we_ask_of_it():
    """A torch for the CPU has no such backend, but its stubs describe one."""
    assert c10d.ErrorType.TIMEOUT != c10d.ErrorType.SUCCESS
    if dist.is_nccl_available():
        assert hasattr(dist.ProcessGroupNCCL, "_is_initialized")
    else:
        stubs = (Path(torch.__file__).parent / "_C/_distributed_c10d.pyi").read_text()
        assert "def _is_initialized(" in stubs.partition("class ProcessGroupNCCL")[2]


def test_a_gloo_group_says_how_far_it_has_come(world):
    assert c10d_status.registered_groups() == [(world, world.group_name, "gloo", 0)]
    assert c10d_status.is_gloo(world)
    before = c10d_status.operation_count(world)
    for _ in range(2):
        dist.all_reduce(torch.ones(1))
    assert c10d_status.operation_count(world) == before + 2
    assert c10d_status.recorded_collective_count(world.group_name) >= 2
    assert c10d_status.recorded_collective_count("no such group") is None


def test_a_dtensor_is_its_local_tensor_and_its_spec(mesh):
    tensor = DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)])
    local = dtensor.local_tensor_of(tensor)
    assert type(local) is torch.Tensor and dtensor.local_shard(tensor) is local
    assert dtensor.is_dtensor(tensor) and not dtensor.is_dtensor(local)
    assert len(dtensor.pieces_of(tensor)) == 1 and not dtensor.is_replica(tensor)
    other = DTensor(2 * local, dtensor.spec_of(tensor), requires_grad=False)
    assert other.placements == tensor.placements and other.full_tensor().sum() == 12


def test_fsdp_has_a_record_of_each_parameter(mesh):
    layer = fully_shard(nn.Linear(2, 2), mesh=mesh)
    [group] = fsdp.parameter_groups_of(layer)
    assert group.mesh_info.mesh == mesh
    assert {each.sharded_param for each in group.fsdp_params} == {*layer.parameters()}
    for record in group.fsdp_params:
        assert isinstance(record, fsdp.parameter_record_types())
        assert fsdp.module_of_record(record) is layer
    assert fsdp.parameter_groups_of(fully_shard(nn.ReLU(), mesh=mesh)) == []


def test_fsdps_root_is_set_and_its_log_of_forward_passes_is_cleared(mesh):
    model = nn.Sequential(fully_shard(nn.Linear(2, 2), mesh=mesh))
    fsdp.set_fsdp_root(fully_shard(model, mesh=mesh))
    state = model[0]._get_fsdp_state()
    assert state._is_root is False
    model(torch.ones(1, 2))
    [group] = fsdp.parameter_groups_of(model[0])
    logs = state._comm_ctx.post_forward_order, group._post_forward_indices
    assert all(logs)
    fsdp.clear_post_forward_order(model[0])
    assert not any(logs)


def test_ddp_builds_its_buckets_without_a_forward_pass(world):
    parameters = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))]
    wrapper = nn.parallel.DistributedDataParallel(
        nn.ParameterList(parameters), gradient_as_bucket_view=True
    )
    ddp.build_buckets(wrapper, parameters, torch.zeros_like)
    assert not wrapper.reducer._rebuild_buckets()  # it does so only once
    first, second = (parameter.grad for parameter in parameters)
    assert first.untyped_storage() is second.untyped_storage()
    assert not first.any() and not second.any()
