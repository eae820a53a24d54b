"""A user's checkpoint or saved job still opens when the names in it have moved."""

import io
import pickle
import types

import pytest

import monarch.actor
from monarch._base.stored_pickles import NEW_NAMES, StoredUnpickler, load_stored

# Files of format 1 can hold these names: all that was public, by the module that defined it, and
# what those objects were pickled with. Never change an entry.
FORMAT_1 = {
    "actor._actor_mesh": "ActorMesh",
    "actor._channel": "Channel Port PortReceiver",
    "actor._class_versions": "_fill",
    "actor._command": "BootstrapCommand default_bootstrap_cmd",
    "actor._context": "ActorRecord Context context current_actor_name current_rank current_size",
    "actor._definition": "Actor EndpointProperty Interface _EndpointDecorator",
    "actor._endpoint": "Accumulator Endpoint as_endpoint send",
    "actor._errors": "ActorError MeshFailure SupervisionError _rebuild_actor_error",
    "actor._faults": "exit_on_fault",
    "actor._future": "Future",
    "actor._host_mesh": "HostMesh this_host",
    "actor._ids": "ActorId ProcId Uid",
    "actor._meter": "Meter _instrument get_meter",
    "actor._pickling": "_load_code",
    "actor._preemption": "Preempted delay_preemption",
    "actor._proc_mesh": "ProcMesh this_proc",
    "actor._process": "shutdown_context",
    "actor._restart": "Restart",
    "actor._root": "get_or_spawn_controller",
    "actor._spans": "span traced",
    "actor._tensors": "_rebuild _set_attributes",
    "actor._value_mesh": "ValueMesh",
    "actor._worker_loop": "hosts_from_config run_worker_loop_forever",
    "actor._workers": "attach attach_to_workers enable_transport",
    "actor._workspace": "Copy Synced",
    "config._enums": "ChannelTransport Encoding",
    "config._parametrize": "parametrize_config parametrize_config_pointwise",
    "config._store": "clear_runtime_config configure configured get_global_config "
    "get_runtime_config",
    "distributed._group": "ProcessGroupMonarch",
    "ft._options": "DiLoCo LocalSGD",
    "ft._replica": "Replica",
    "ft._results": "Failure Record Result TrainingError",
    "ft._run": "Run run start",
    "ft._step": "Part Step",
    "job._contexts": "load_current_job set_current_job",
    "job._exec": "exec_command",
    "job._forward": "PortForwarder",
    "job._job": "JobState JobTrait job_load job_loads",
    "job._local": "LocalJob",
    "job._login": "LoginJob ProcessJob ProcessState",
    "job._processes": "Mark",
    "job._shell": "shell",
    "job._slurm": "SlurmJob",
    "job._ssh": "SSHJob",
    "job._store": "DamagedJobError",
    "job._telemetry": "MeshAdminConfig TelemetryConfig",
    "job._worker_job": "WorkerJob",
    "job.kubernetes._config": "KubeConfig",
    "job.kubernetes._job": "KubernetesJob",
    "job.kubernetes._mesh": "ImageSpec Mesh",
    "job.spmd": "SPMDJob",
    "parallel._cluster": "Cluster Device Link",
    "parallel._conductor": "Stats",
    "parallel._in_place": "split",
    "parallel._plan": "Block Plan RunnerUp Stage",
    "parallel._strategy": "Strategy",
    "parallel._trainer": "Trainer parallelize plan",
    "rdma._buffer": "RDMAAction RDMABuffer",
    "rdma._service": "RDMAReadTransferWarning RDMAStats RDMATcpFallbackWarning RDMATransferError "
    "RDMAWriteTransferWarning get_rdma_backend is_ibverbs_available is_rdma_available stats",
    "rdma._weights.store": "WeightStore",
    "spmd._actor": "SPMDActor",
    "spmd._elastic": "setup_torch_elastic_env setup_torch_elastic_env_async",
    "spmd._host_mesh": "host_mesh_from_store",
    "tensor_engine._autograd": "grad_function",
    "tensor_engine._communication": "reduce reduce_ slice_mesh to_mesh",
    "tensor_engine._engine": "coalescing",
    "tensor_engine._errors": "RemoteException",
    "tensor_engine._fetch": "fetch_shard inspect",
    "tensor_engine._groups": "RemoteProcessGroup",
    "tensor_engine._issuing": "replicate",
    "tensor_engine._mesh": "DeviceMesh get_active_mesh",
    "tensor_engine._parcel": "OpaqueRef",
    "tensor_engine._remote": "Remote call_on_shard_and_fetch remote",
    "tensor_engine._replay": "replayed",
    "tensor_engine._streams": "Stream get_active_stream",
    "tensor_engine._tensor": "Tensor",
    "tools.config": "Workspace",
}


def find(module, name):
    """Looks a name up as a pickle of protocol 4 or later does."""
    header = pickle.PROTO + b"\4"
    return load_stored(header + pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.STOP)


@pytest.mark.parametrize("module", FORMAT_1)
def test_every_name_of_format_1_leads_to_a_class_or_a_function(module):
    for name in FORMAT_1[module].split():
        found = find(f"monarch.{module}", name)
        assert callable(found) and not isinstance(found, types.ModuleType), name


def test_every_entry_of_the_tables_leads_somewhere():
    for old_name in NEW_NAMES:
        assert callable(find(*old_name.rsplit(".", 1))), old_name


def test_a_method_is_found_through_its_moved_class():
    assert find("monarch.actor._ids", "Uid.anonymous") is monarch.actor.Uid.anonymous


def test_an_object_of_a_moved_class_is_rebuilt():
    command = monarch.actor.BootstrapCommand("python", None, ["-u"], {})
    present = pickle.dumps(command, 2)
    former = present.replace(type(command).__module__.encode(), b"monarch.actor._command")
    assert former != present
    assert StoredUnpickler(io.BytesIO(former)).load() == command


def test_a_name_that_never_existed_is_an_error():
    with pytest.raises(ImportError):
        find("monarch.actor._tensors", "nothing")
