"""These tests cover distributed tensors' operations, communication, misuse and failures."""

import asyncio
import copy
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hosts import PATIENCE_S, Probe, run_on
from monarch.mesh_controller import RemoteException
from sample_tensors import fail_on, ranked, stacked
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import monarch
from monarch import inspect, remote
from monarch.actor import Restart, SupervisionError
from monarch.testing import kill

pytestmark = pytest.mark.filterwarnings("ignore:to_mesh broadcasts")


@pytest.fixture(scope="module")
def procs(spawn_for_module):
    return spawn_for_module({"hosts": 2, "gpus": 2}, preload=["monarch.tensor_engine"])


def test_views_and_changes_in_place_act_on_each_procs_own_tensor(procs):
    x, values = ranked(procs, 2, 3)
    assert isinstance(x, monarch.Tensor) and x.mesh == procs and x.stream.name == "main"
    for tensor in x, *values:
        tensor.t()[1:].mul_(2)
        tensor[0, [0, 2]] = -1.0
        tensor.copy_(torch.where(tensor > 4, tensor, 0.5))
    assert_close(stacked(x), values)
    assert x.t_().unsqueeze_(0).shape == (1, 3, 2) and x.stride()[1:] == (1, 3)
    assert_close(stacked(x + 1), values.mT[:, None] + 1)
    with procs.activate():
        out = torch.empty(0)
        assert torch.add(x, 1, out=out) is out and out.shape == x.shape
        assert type(inspect({"a": [out, 3]})["a"][0]) is torch.Tensor


def test_activation_nests_and_ends(procs):
    with pytest.raises(ValueError, match="no mesh is active"):
        monarch.get_active_mesh()
    with procs.activate() as mesh:
        with procs.slice(hosts=1).activate():
            assert torch.ones(1).mesh is mesh.slice(hosts=1)
            with monarch.no_mesh.activate():
                assert type(torch.ones(1)) is torch.Tensor
        assert torch.tensor([1, 2]).mesh is monarch.get_active_mesh() is mesh
    assert type(torch.ones(1)) is torch.Tensor
    assert procs.to_table().split() == [
        "gpus=0",
        "gpus=1",
        "hosts=0",
        "0",
        "1",
        "hosts=1",
        "2",
        "3",
    ]
    variables = remote(lambda: [os.environ[n] for n in ("RANK", "LOCAL_RANK")])
    with procs.activate():
        assert variables.call().get().item(hosts=1, gpus=0) == ["2", "0"]
    assert stacked(procs.rank_tensor(["gpus", "hosts"])).tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_module_trains_as_it_does_locally(procs, optimizer):
    def train():
        torch.manual_seed(3)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        model = copy.deepcopy(model.double())
        update = optimizer(model.parameters(), lr=0.01)
        for _ in range(3):
            update.zero_grad()
            model(torch.randn(5, 4, dtype=torch.float64)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            update.step()
        with torch.inference_mode():
            return model.eval()(torch.ones(2, 4).double()), model.state_dict()

    with procs.activate():
        distributed = train()
    assert_close(inspect(distributed, hosts=1, gpus=1), train())


def test_a_number_is_read_only_if_all_procs_agree(procs):
    x, values = ranked(procs, 1)
    assert x.reduce(()).item() == values.sum() and x.reduce(()).tolist() == [values.sum()]
    with pytest.raises(RuntimeError, match="differs between procs"):
        bool(x > 1)
    with pytest.raises(NotImplementedError, match=r"nonzero.*depends on its elements"):
        x.nonzero()


FORMS = {
    ("sum", False): lambda v: v.sum(1, keepdim=True).expand_as(v),
    ("avg", True): lambda v: v.mean(1),
    ("sum", True): lambda v: v.sum(1),
    ("max", False): lambda v: v.amax(1, keepdim=True).expand_as(v),
    ("product", True): lambda v: v.prod(1),
    ("stack", False): lambda v: v[:, None].expand(2, 2, 2, 2, 3),
    ("stack", True): lambda v: v.transpose(1, 2),
}


@pytest.mark.parametrize(("reduction", "scatter"), FORMS)
def test_a_reduction_and_its_gradient_are_those_of_the_whole(procs, reduction, scatter):
    x, values = ranked(procs, 2, 3)
    with torch.no_grad():
        plain = x.reduce("gpus", reduction, scatter)
    result = x.requires_grad_().reduce("gpus", reduction, scatter)
    expected = FORMS[reduction, scatter](values.requires_grad_().view(2, 2, 2, 3)).flatten(0, 1)
    assert_close([stacked(plain), stacked(result)], [expected.detach()] * 2)
    weights, local_weights = ranked(procs, *result.shape)
    (result * weights).sum().backward()
    (expected * local_weights).sum().backward()
    assert_close(stacked(x.grad), values.grad)


def test_tensors_and_their_gradients_move_between_meshes(procs):
    first, second = procs.slice(hosts=0), procs.slice(hosts=1)
    x, values = ranked(first, 3)
    moved = x.requires_grad_().to_mesh(second)
    spread = moved.slice_mesh(gpus=1).to_mesh(procs)
    assert moved.mesh == second
    assert_close((stacked(moved), stacked(spread)), (values, values[1].expand(4, 3)))
    with first.activate():
        (spread[1:] * procs.rank_tensor(["hosts", "gpus"])).sum().backward()
    assert stacked(x.grad).tolist() == [[0, 0, 0], [0, 6, 6]]
    with pytest.warns(UserWarning, match="broadcasts"):
        assert_close(stacked(x.to_mesh(procs)), values.repeat(2, 1))


@pytest.mark.parametrize(
    ("misuse", "error", "cause"),
    [
        (lambda x, p: x + torch.ones(2, 3), TypeError, "LOCAL_TENSOR: other"),
        (lambda x, p: x + ranked(p.slice(gpus=0), 3)[0], TypeError, "WRONG_MESH: other"),
        (lambda x, p: x @ x, RuntimeError, "same reduction dim|cannot be multiplied"),
        (lambda x, p: (x[0].drop(), -x), TypeError, r"DROPPED.*test_tensors.py:\d+"),
        (lambda x, p: x.reduce("cpus"), KeyError, "cpus"),
        (lambda x, p: x.reduce(["gpus", "gpus"]), ValueError, "repeated"),
        (lambda x, p: x.reduce("gpus", "mean"), ValueError, "not one of"),
        (lambda x, p: x.reduce((), "stack"), ValueError, "one dimension"),
        (lambda x, p: x.t().reduce("gpus", scatter=True), TypeError, "first size must be 2"),
        (lambda x, p: x.reduce("gpus", out=x[0]), ValueError, "out has the shape"),
        (lambda x, p: x.reduce_("gpus", scatter=True), ValueError, "cannot scatter"),
        (lambda x, p: x.reduce("gpus", "band"), TypeError, "does not apply"),
        (lambda x, p: x.to_mesh(p.slice(hosts=0)), ValueError, "each dimension"),
        (lambda x, p: inspect(x, hosts=0), ValueError, r"\['gpus'\] are missing"),
        (lambda x, p: inspect(x, hosts=0, gpus=0, cpus=0), KeyError, "cpus"),
        (lambda x, p: x.normal_(generator=torch.Generator()), TypeError, "manual_seed"),
        (lambda x, p: pickle.dumps(x), TypeError, "monarch.inspect"),
    ],
)
def test_misuse_is_caught_at_the_call(procs, misuse, error, cause):
    with pytest.raises(error, match=cause):
        misuse(ranked(procs, 2, 3)[0], procs)


def test_a_failure_taints_what_depends_on_it_and_nothing_else(procs):
    first, second = procs.slice(hosts=0), procs.slice(hosts=1)
    x, values = ranked(first, 2)
    view, kept = (target := x.clone())[:1], x * 2
    bad = fail_on(x, rank=1)
    target.add_(bad.reduce("gpus"))
    for tensor in bad, view, (view + 1).to_mesh(second), bad.reduce_(()):
        with pytest.raises(
            RemoteException, match=r"(?s)fail_on\(x, rank=1\).*a bad sample"
        ) as caught:
            inspect(tensor, gpus=0)
    assert caught.value.rank == 1 and "in check" in caught.value.worker_error_string
    assert caught.value.controller_frames[-1].name == "fail_on"
    assert_close(stacked(kept.reduce(()).to_mesh(second))[0], 2 * values.sum(0))


def test_an_operators_own_error_shows_the_controllers_line(procs):
    with procs.activate():
        picked = torch.ones(3).index_select(0, procs.rank_tensor(["hosts", "gpus"]))
        too_large = torch.empty(2**50)
    with pytest.raises(RemoteException, match=r"(?s)rank 3.*picked = .*out of range"):
        inspect(picked)
    with pytest.raises(RemoteException, match="allocate"):
        inspect(too_large[:1].reduce("gpus"))


@pytest.mark.parametrize("restart", [None, Restart(1)])
def test_a_dead_proc_makes_fetches_raise(spawn_procs, faults, restart):
    procs = spawn_procs({"gpus": 2}, preload=["monarch.tensor_engine"], restart=restart)
    with procs.activate():
        x = torch.ones(2)
        assert inspect(x.reduce("gpus")).tolist() == [2, 2]
        kill(procs.slice(gpus=1))
        with pytest.raises(SupervisionError):
            monarch.fetch_shard(x.reduce("gpus")).get(PATIENCE_S)
    if restart:
        with pytest.raises(SupervisionError):
            inspect(x)
        with procs.activate():
            assert inspect(torch.ones(2).reduce("gpus")).tolist() == [2, 2]
    assert procs.stop().get(timeout=8) is None


def live_bytes():
    import gc

    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


def test_workers_act_and_free_without_being_asked(procs, wait_until):
    probes = procs.slice(hosts=0, gpus=0).spawn("probes", Probe)
    [before] = run_on(probes, live_bytes)
    with procs.activate():
        one, other = torch.zeros(2**20), torch.zeros(2**20)
    view = other[1:]
    wait_until(lambda: run_on(probes, live_bytes)[0] > before + 2**23)
    del one
    other.drop()
    wait_until(lambda: run_on(probes, live_bytes)[0] < before + 2**20)
    assert view.dropped


def test_the_controller_runs_ahead_within_a_bound(procs, tmp_path):
    def wait(path):
        while not path.exists():
            time.sleep(0.01)

    issued = []
    with procs.activate():
        x = torch.zeros(1)
        remote(wait, propagate="inspect")(tmp_path / "go")
    thread = threading.Thread(target=lambda: [issued.append(x.add_(1)) for _ in range(30000)])
    thread.start()
    count = -1
    while count != (count := len(issued)):
        thread.join(0.5)
    (tmp_path / "go").touch()
    thread.join()
    assert 100 < count < 22000 and inspect(x).item() == 30000


def test_a_coalescing_block_is_sent_whole_or_not_at_all(procs):
    x, values = ranked(procs, 2)
    with monarch.coalescing():
        x.add_(1)
        with pytest.raises(NotImplementedError, match="coalescing"), monarch.coalescing():
            lost = x.mul_(5).reduce("gpus")
            inspect(x)
        x.add_(1)
    assert_close(stacked(x), values + 2)
    with pytest.raises(RemoteException, match=r"coalescing\(\) block that raised"):
        inspect(lost)


def test_a_stream_runs_beside_the_main_one_and_borrows_in_order(procs, tmp_path):
    def wait(x, path):
        while not path.exists():
            time.sleep(0.01)
        return x.mul_(2)

    x, values = ranked(procs, 2)
    other, free = monarch.Stream("other"), x + 1
    alias, borrow = other.borrow(x, mutable=True)
    with other.activate():
        remote(wait, propagate=lambda x, path: x.mul_(2))(alias, tmp_path / "go")
        total = alias.reduce("gpus").to_mesh(procs, stream=free.stream)
        with pytest.raises(TypeError, match="WRONG_STREAM"):
            free.neg()
    with pytest.raises(TypeError, match="BORROWED"):
        x.neg()
    with pytest.raises(RuntimeError, match="borrowed already"):
        other.borrow(x, mutable=True)
    (tmp_path / "go").touch()
    borrow.drop()
    assert_close((stacked(x), stacked(total)[0]), (2 * values, 2 * values[:2].sum(0)))
    assert alias.dropped

    alias, borrow = other.borrow(x)
    with borrow:
        assert_close(stacked(-x), -2 * values)
        with pytest.raises(TypeError, match=r"MUTATING_BORROW.*would be mutated"):
            x[0].zero_()
        with other.activate(), pytest.raises(TypeError, match="MUTATING_BORROW"):
            alias.zero_()
    with pytest.warns(UserWarning, match="never dropped"):
        alias = other.borrow(x, mutable=True)[0]
    alias, borrow = other.borrow(x, mutable=True)
    with borrow, other.activate():
        alias.add_(fail_on(alias, rank=2))
    with pytest.raises(RemoteException, match="a bad sample"):
        inspect(x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("drop", [nn.Dropout(), lambda x: x * (torch.rand(64) > 0.5)])
def test_activation_checkpointing_redraws_the_same_numbers(procs, drop, reentrant):
    with procs.activate():
        x = torch.ones(64, requires_grad=True)
        y = checkpoint(drop, x, use_reentrant=reentrant)
        later = torch.rand(64)
    y.sum().backward()
    assert_close(stacked(x.grad), stacked(y))
    assert not isinstance(torch.ones(1), monarch.Tensor)
    with procs.activate():
        assert not torch.equal(stacked(torch.rand(64)), stacked(later))


def test_a_transfer_can_be_differentiated_twice(procs):
    with procs.slice(hosts=0).activate():
        q = torch.full((), 2.0, requires_grad=True)
    loss = (q.to_mesh(procs.slice(hosts=1)) ** 3).to_mesh(q.mesh) + q**2
    [slope] = torch.autograd.grad(loss, q, create_graph=True)
    assert (slope.item(), torch.autograd.grad(slope, q)[0].item()) == (16, 14)


def test_complex_products_and_tied_tensors_reduce_rightly(procs):
    with procs.activate():
        z, tied = torch.tensor(1 + 2j), torch.ones(())
    assert z.reduce("hosts", "product").item() == -3 + 4j
    with pytest.raises(TypeError, match="does not apply"):
        z.reduce("hosts", "min")
    monarch.reduce_([tied, tied], "hosts")
    assert f"{tied:.1f}" == "2.0"


def test_each_thread_and_task_has_its_own_active_mesh(procs):
    async def make(mesh):
        with mesh.activate():
            await asyncio.sleep(0)
            await asyncio.sleep(0.01 * (mesh is halves[1]))
            return torch.ones(1).mesh

    async def make_both():
        return await asyncio.gather(*map(make, halves))

    halves = [procs.slice(hosts=n) for n in range(2)]
    assert asyncio.run(make_both()) == halves
    assert not isinstance(torch.ones(1), monarch.Tensor)
    with procs.activate(), ThreadPoolExecutor() as pool:
        pool.submit(monarch.no_mesh.activate).result()
        assert torch.ones(1).mesh == procs


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm, lambda n: nn.GroupNorm(2, n)])
def test_norms_work_as_a_first_layer_and_under_autocast(procs, norm):
    def gradient(model, x):
        with torch.autocast("cpu"):
            (model(x) * x).sum().backward()
        return model[1].weight.grad

    x, model = torch.randn(8, 4), nn.Sequential(norm(4), nn.Linear(4, 4), norm(4))
    with procs.activate():
        twin = nn.Sequential(norm(4), nn.Linear(4, 4), norm(4))
        twin.load_state_dict(monarch.replicate(model.state_dict()))
        found = gradient(twin, monarch.replicate(x))
    assert_close(monarch.inspect(found), gradient(model, x), rtol=0.02, atol=0.02)  # bfloat16


def test_a_discarded_block_changes_no_shape(procs):
    x, values = ranked(procs, 2, 3)
    with pytest.raises(ZeroDivisionError), monarch.coalescing():
        x.t_()
        raise ZeroDivisionError
    assert_close(stacked(x.sum(0)), values.sum(1))


def test_one_name_is_one_stream():
    assert monarch.Stream("loading") is monarch.Stream("loading") is not monarch.get_active_stream()
