"""Torch's ways to train run on the backend "monarch", and give what one process gives."""

import functools

import pytest
from hosts import PATIENCE_S, Probe, run_on

from monarch.actor import this_host
from monarch.spmd import setup_torch_elastic_env

training = pytest.importorskip("training", exc_type=ModuleNotFoundError)

PRELOAD = ["torch", "training"]


def start(procs):
    setup_torch_elastic_env(procs)
    return procs.spawn("ranks", Probe)


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        procs = this_host().spawn_procs({"gpus": training.RANKS}, preload=PRELOAD)
        yield procs, procs.spawn("ranks", Probe)
        procs.stop().get(timeout=PATIENCE_S)


@pytest.fixture
def run(mesh):
    """Runs a function on each rank of a new default group, and returns the results."""
    procs, ranks = mesh

    def run(function, *args, backend="monarch"):
        setup_torch_elastic_env(procs)
        in_world = functools.partial(training.in_world, backend=backend)
        return list(run_on(ranks, in_world, function, *args))

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [
        training.ddp_plain,
        training.ddp_with_bucket_views,
        training.ddp_with_unused_parameters,
        training.ddp_with_a_python_hook,
        training.ddp_with_a_hook_that_waits_in_its_callbacks,
        training.ddp_with_a_sparse_embedding,
        training.fsdp2,
        training.fsdp2_reducing_in_bfloat16,
        training.hsdp,
        training.tensor_parallel,
        training.tensor_parallel_under_fsdp2,
        training.gpipe,
        training.one_forward_one_backward,
        training.compiled_ddp,
        training.compiled_tensor_parallel,
    ],
)
def test_gradients_match_those_of_one_process(run, way):
    run(way)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_collectives_run_inside_a_compiled_graph(run, compiler):
    run(training.compiled_collectives, compiler)


def test_a_dtensor_keeps_its_values_between_any_two_layouts(run):
    run(training.redistribute)


@pytest.mark.parametrize("in_background", [False, True], ids=["save", "async_save"])
def test_training_resumes_from_a_checkpoint_in_another_layout(run, tmp_path, in_background):
    run(training.reshard_through_a_checkpoint, str(tmp_path), in_background)


@pytest.mark.slow
@pytest.mark.parametrize("hook", [False, True], ids=["built_in", "python_hook"])
def test_a_death_in_ddp_s_backward_is_an_error_that_names_the_rank(mesh, spawn_procs, faults, hook):
    ranks = start(spawn_procs({"gpus": training.RANKS}, preload=PRELOAD))
    *survivors, doomed = (
        ranks.slice(gpus=rank).run.call_one(
            training.in_world, training.ddp_whose_last_rank_dies_in_backward, hook
        )
        for rank in range(training.RANKS)
    )
    for survivor in survivors:
        assert "rank 3 (" in survivor.get(timeout=PATIENCE_S)
    assert doomed.exception(timeout=PATIENCE_S)
    assert list(faults.get(timeout=PATIENCE_S).crashed_ranks) == [3]


@pytest.mark.parametrize(
    ("default", "asked", "given"),
    [
        ("monarch", None, "monarch"),
        ("monarch", "gloo", "gloo"),
        ("gloo", "monarch", "monarch"),
        ("cpu:monarch,cuda:nccl", None, "monarch"),
    ],
)
def test_subgroups_work_beside_gloo_and_end_alone(run, default, asked, given):
    pairs = [(given, "pair 0", [0, 2], 2), (given, "pair 1", [1, 3], 4)]
    assert run(training.subgroups, asked, backend=default) == pairs * 2


def test_objects_travel(run):
    run(training.objects)


def test_a_batch_of_sends_and_receives_does_not_wait_for_itself(run):
    assert run(training.pass_round_a_ring) == [[3], [0], [1], [2]]


@pytest.mark.parametrize("async_ops", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("device", [None, training.torch.device("cpu")], ids=str)
def test_coalesced_collectives_are_done_when_their_batch_is(run, device, async_ops):
    run(training.coalesce, device, async_ops)


def test_every_overload_of_the_group_s_methods_does_what_it_does_on_gloo(run):
    assert run(training.call_in_every_form) == run(training.call_in_every_form, backend="gloo")


@pytest.mark.slow
def test_a_call_s_own_timeout_replaces_the_group_s(run):
    for error in run(training.barrier_that_one_rank_misses):
        assert "waited 0.5 s for rank 0" in error
