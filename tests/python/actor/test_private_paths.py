"""The private import paths of PyTorch Monarch that existing programs rely on work here too."""

import importlib

import pytest

import monarch.actor

BINDINGS = "monarch._rust_bindings.monarch_hyperactor"


@pytest.mark.parametrize(
    ("path", "name", "public_path"),
    [
        ("monarch._src.actor.actor_mesh", "ActorMesh", "monarch.actor"),
        ("monarch._src.actor.actor_mesh", "current_rank", "monarch.actor"),
        ("monarch._src.actor.actor_mesh", "Channel", "monarch.actor"),
        ("monarch._src.actor.actor_mesh", "Port", "monarch.actor"),
        ("monarch._src.actor.actor_mesh", "PortReceiver", "monarch.actor"),
        ("monarch._src.actor.shape", "Extent", "monarch.actor"),
        ("monarch._src.job.job", "JobTrait", "monarch.job"),
        ("monarch._src.job.job", "SSHJob", "monarch.job"),
        ("monarch._src.job.process", "ProcessJob", "monarch.job"),
        ("monarch._src.spmd.host_mesh", "host_mesh_from_store", "monarch.spmd"),
        (f"{BINDINGS}.config", "configure", "monarch.config"),
        (f"{BINDINGS}.host_mesh", "BootstrapCommand", "monarch.actor"),
        (f"{BINDINGS}.shape", "Shape", "monarch"),
        (f"{BINDINGS}.supervision", "SupervisionError", "monarch.actor"),
        (f"{BINDINGS}.supervision", "MeshFailure", "monarch.actor"),
    ],
)
def test_a_private_path_gives_the_public_object(path, name, public_path):
    private, public = importlib.import_module(path), importlib.import_module(public_path)
    assert getattr(private, name) is getattr(public, name)


def test_slice_is_ndslice():
    from monarch._rust_bindings.monarch_hyperactor.shape import Slice

    assert Slice is monarch.NDSlice


def test_a_decorated_method_is_an_endpoint_property():
    from monarch._src.actor.endpoint import EndpointProperty

    class Pinger(monarch.actor.Actor):
        @monarch.actor.endpoint
        def ping(self):
            pass

    assert isinstance(Pinger.ping, EndpointProperty)


def test_a_path_that_is_not_provided_fails_to_import():
    with pytest.raises(ImportError):
        importlib.import_module("monarch._src.actor.nowhere")


def test_there_is_no_context_until_the_runtime_is_first_used(run_script):
    result = run_script("""
        from monarch._src.actor.actor_mesh import _context
        from monarch.actor import context

        assert _context.get() is None
        assert context() is _context.get()
    """)
    assert result.returncode == 0, result.stderr
