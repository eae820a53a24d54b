"""This module has what each rank runs in test_training.py, and compares with one process."""

import copy
import inspect
import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from collectives import gather_into_one, scatter_from_one
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import monarch.distributed  # noqa: F401

RANKS = 4
WIDTH = 7  # which the ranks cannot share equally
STEPS = 3  # DDP lays its buckets out anew for the second


def in_world(function, *args, backend="monarch"):
    """A group of its own for each test, so that one's failure is not the next one's."""
    torch.set_num_threads(1)
    dist.init_process_group(backend, timeout=timedelta(seconds=45))
    try:
        return function(*args)
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # it holds meshes that name the old groups


def layers(count=2, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH))
            for _ in range(count)
        )
    )


def batch(step):
    return torch.randn(2, 16, WIDTH, generator=torch.Generator().manual_seed(step))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.to_dense()


def assert_same_gradients(model, alone, **tolerance):
    for own, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert (own.grad is None) == (expected.grad is None)
        if own.grad is not None:
            assert expected.grad.to_dense().any()
            assert_close(whole(own.grad), expected.grad.to_dense(), **tolerance)


def train_beside(model, alone, share=None, shares=RANKS, batch=batch, **tolerance):
    """`model` gets one share of each batch, and `alone` all of it."""
    share = dist.get_rank() if share is None else share
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, alone)]
    for step in range(STEPS):
        inputs, targets = batch(step)
        mse_loss(model(inputs.chunk(shares)[share]), targets.chunk(shares)[share]).backward()
        mse_loss(alone(inputs), targets).backward()
        assert_same_gradients(model, alone, **tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def ddp(**options):
    # The ranks start from different weights, and each tensor gets a bucket.
    return DistributedDataParallel(layers(seed=dist.get_rank()), bucket_cap_mb=1e-5, **options)


def ddp_plain():
    train_beside(ddp(), layers())


def ddp_with_bucket_views():
    train_beside(ddp(gradient_as_bucket_view=True), layers())


def ddp_with_a_python_hook():
    model = ddp()
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train_beside(model, layers(), atol=1e-3, rtol=1e-2)


def ddp_with_a_hook_that_waits_in_its_callbacks():
    """At full rank, PowerSGD loses nothing."""
    model = DistributedDataParallel(layers())
    state = powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=WIDTH, start_powerSGD_iter=2, min_compression_rate=0.1
    )
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train_beside(model, layers(), atol=1e-3, rtol=1e-2)
    assert state.p_memory_dict


class Branches(nn.Module):
    """The first rank's rows take one layer, the others' another, and none takes the third."""

    def __init__(self):
        super().__init__()
        self.layers = layers(3)

    def forward(self, rows):
        shares = [(dist.get_rank(), rows)] if len(rows) < 16 else enumerate(rows.chunk(RANKS))
        return torch.cat([self.layers[min(rank, 1)](share) for rank, share in shares])


def ddp_with_unused_parameters():
    train_beside(DistributedDataParallel(Branches(), find_unused_parameters=True), Branches())


def ddp_with_a_sparse_embedding():
    def words(step):
        generator = torch.Generator().manual_seed(step)
        return torch.randint(20, [16], generator=generator), batch(step)[1]

    dense = layers(1)  # which also seeds the embedding
    alone = nn.Sequential(nn.Embedding(20, WIDTH, sparse=True), dense)
    train_beside(DistributedDataParallel(copy.deepcopy(alone)), alone, batch=words)


def sharded(model, mesh, **options):
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def flat_mesh():
    return init_device_mesh("cpu", (RANKS,))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def fsdp2():
    train_beside(sharded(layers(), flat_mesh()), layers())


def fsdp2_reducing_in_bfloat16():
    policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)
    train_beside(sharded(layers(), flat_mesh(), mp_policy=policy), layers(), atol=3e-3, rtol=2e-2)


def hsdp():
    train_beside(sharded(layers(), square()), layers())


def split_by_columns_and_rows(model, mesh):
    for layer in model:
        parallelize_module(layer, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def tensor_parallel():
    train_beside(split_by_columns_and_rows(layers(), flat_mesh()), layers(), 0, 1)


def tensor_parallel_under_fsdp2():
    mesh = square()
    model = sharded(split_by_columns_and_rows(layers(), mesh["inner"]), mesh["outer"])
    train_beside(model, layers(), mesh.get_local_rank("outer"), 2)


def pipeline(schedule):
    rank, alone = dist.get_rank(), layers(RANKS)
    part = copy.deepcopy(alone[rank])
    steps = schedule(PipelineStage(part, rank, RANKS, torch.device("cpu")), 8, mse_loss)
    for step in range(STEPS):
        inputs, targets = batch(step)
        steps.step(*[inputs][: rank == 0], target=targets if rank == RANKS - 1 else None)
        mse_loss(alone(inputs), targets).backward()
        assert_same_gradients(part, alone[rank])
        part.zero_grad()
        alone.zero_grad()


def gpipe():
    pipeline(ScheduleGPipe)


def one_forward_one_backward():
    pipeline(Schedule1F1B)


def compiled_ddp():
    torch.compiler.reset()
    train_beside(torch.compile(DistributedDataParallel(layers()), backend="aot_eager"), layers())


def compiled_tensor_parallel():
    torch.compiler.reset()
    model = split_by_columns_and_rows(layers(1), flat_mesh())
    train_beside(torch.compile(model, backend="aot_eager", fullgraph=True), layers(1), 0, 1)


def compiled_collectives(backend):
    gather = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor
    scatter = getattr(functional, "reduce_scatter_single", None) or functional.reduce_scatter_tensor

    def exchange(own):
        total = functional.all_reduce(own, "sum", dist.group.WORLD)
        everyones = gather(total, 0, dist.group.WORLD)
        return scatter(everyones, "sum", 0, dist.group.WORLD)

    torch.compiler.reset()
    rows = batch(0)[0]
    result = torch.compile(exchange, backend=backend, fullgraph=True)(rows[dist.get_rank()].clone())
    assert_close(result, RANKS * rows[:RANKS].sum(0))


def redistribute():
    mesh, full = square(), batch(0)[0, :9]
    ways = Shard(0), Shard(1), Replicate()
    layouts = [(outer, inner) for outer in ways for inner in ways]
    for source in layouts:
        tensor = distribute_tensor(full if dist.get_rank() == 0 else full * 0, mesh, source)
        for target in layouts:
            expected = distribute_tensor(full, mesh, target, src_data_rank=None)
            assert torch.equal(tensor.redistribute(mesh, target).to_local(), expected.to_local())
    parts = DTensor.from_local(full * (dist.get_rank() + 1), mesh, [Partial(), Partial()])
    for target in layouts:
        assert_close(parts.redistribute(mesh, target).full_tensor(), full * 10)


def reshard_through_a_checkpoint(folder, in_background):
    def step(model, optimizer, number):
        inputs, targets = batch(number)
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    def with_optimizer(model):
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def state_of(trained):
        return dict(zip(("model", "optimizer"), get_state_dict(*trained), strict=True))

    alone, saved = with_optimizer(layers()), with_optimizer(sharded(layers(), flat_mesh()))
    step(*saved, 0)
    if in_background:
        saving = checkpoint.async_save(
            state_of(saved), checkpoint_id=folder, process_group=dist.new_group()
        )
        step(*saved, 5)  # which must not reach the checkpoint
        saving.result()
    else:
        checkpoint.save(state_of(saved), checkpoint_id=folder)

    loaded = with_optimizer(split_by_columns_and_rows(layers(seed=1), square()["inner"]))
    state = state_of(loaded)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(*loaded, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step(*loaded, 1)
    for number in 0, 1:
        step(*alone, number)
    for own, expected in zip(loaded[0].parameters(), alone[0].parameters(), strict=True):
        assert_close(whole(own), expected)


def ddp_whose_last_rank_dies_in_backward(hook):
    """The error of the backward pass."""
    model = ddp()
    if hook:
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    train_beside(model, layers())
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        model.module[0][0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    try:
        model(batch(0)[0]).sum().backward()
    except RuntimeError as error:
        return str(error)


# The parts of torch.distributed that training code uses around its steps.


def sum_of_ranks(group=None):
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=group)
    return total.item()


def subgroups(backend):
    """The backend, the description, the members and the sum of this rank's pair."""
    pairs = [
        dist.new_group(ranks, backend=backend, group_desc=f"pair {ranks[0]}")
        for ranks in ([0, 2], [1, 3])
    ]
    own = pairs[dist.get_rank() % 2]
    assert dist.distributed_c10d._resolve_process_group(own.group_name) is own
    found = own.name(), own.group_desc, dist.get_process_group_ranks(own), sum_of_ranks(own)
    dist.destroy_process_group(own)
    assert sum_of_ranks() == 6
    return found


def objects():
    rank = dist.get_rank()
    gathered, told, dealt, heard = [None] * RANKS, [{"from": rank}], [None], [None]
    dist.all_gather_object(gathered, "x" * rank)
    dist.broadcast_object_list(told, src=2)
    dist.scatter_object_list(dealt, [[n] * n for n in range(RANKS)] if rank == 1 else None, src=1)
    at_root = [None] * RANKS if rank == 3 else None
    dist.gather_object(-rank, at_root, dst=3)
    if rank % 2:
        assert dist.recv_object_list(heard, src=rank - 1) == rank - 1
    else:
        dist.send_object_list([("hello", rank)], dst=rank + 1)
    assert gathered == ["", "x", "xx", "xxx"]
    assert (told, dealt) == ([{"from": 2}], [[rank] * rank])
    assert at_root == ([0, -1, -2, -3] if rank == 3 else None)
    assert heard == [("hello", rank - 1) if rank % 2 else None]


def pass_round_a_ring():
    """Every rank sends first, and more than a pipe holds."""
    rank = dist.get_rank()
    sent, received = torch.full([4 << 20], float(rank)), torch.empty(4 << 20)
    operations = [
        dist.P2POp(dist.isend, sent, (rank + 1) % RANKS),
        dist.P2POp(dist.irecv, received, (rank - 1) % RANKS),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return received.unique().tolist()


def coalesce(device, async_ops):
    rank = dist.get_rank()

    def together(call, *columns):
        with dist._coalescing_manager(device=device, async_ops=async_ops) as batch:
            for arguments in zip(*columns, strict=True):
                call(*arguments)
        batch.wait()

    sums = [torch.full([size], rank) for size in (1, 1 << 20)]
    together(dist.all_reduce, sums)
    assert [each.unique().tolist() for each in sums] == [[6], [6]]
    gathered = [torch.empty(RANKS, dtype=torch.int64) for _ in range(2)]
    together(gather_into_one, gathered, torch.tensor([[rank], [-rank]]))
    assert torch.stack(gathered).tolist() == [[0, 1, 2, 3], [0, -1, -2, -3]]
    shares = [torch.empty(1, dtype=torch.int64) for _ in range(2)]
    together(scatter_from_one, shares, gathered)
    assert torch.cat(shares).tolist() == [4 * rank, -4 * rank]


def call_in_every_form():
    """What the methods of the group leave in their tensors, for comparison with Gloo."""
    group, rank, results = dist.group.WORLD, dist.get_rank(), []
    most, minute = dist.ReduceOp.MAX, timedelta(minutes=1)
    options = dist.AllreduceOptions()
    options.reduceOp = most
    forms = [
        lambda one, many: group.allreduce(one),
        lambda one, many: group.allreduce([one]),
        lambda one, many: group.allreduce(one, most),
        lambda one, many: group.allreduce([one], dist.ReduceOp(most), minute),
        lambda one, many: group.allreduce(tensor=one, op=most, timeout=None),
        lambda one, many: group.allreduce(tensors=[one], opts=options),
        lambda one, many: group.allreduce_coalesced(many),
        lambda one, many: group.broadcast([one]),
        lambda one, many: group.broadcast(one, 2),
        lambda one, many: group.broadcast(root=1, tensor=one, timeout=minute),
        lambda one, many: group.allgather(many, one),
        lambda one, many: group.allgather(output_tensors=[many], input_tensors=[one]),
        lambda one, many: group.allgather_coalesced([[each] for each in many], input_list=[one]),
        lambda one, many: group.gather(many if rank == 1 else [], one, 1),
        lambda one, many: group.scatter(one, many if rank == 3 else [], root=3),
        lambda one, many: group.reduce_scatter(output=one, input=many, op=most),
        lambda one, many: group._allgather_base(input=one[:1], output=many[0]),
        lambda one, many: group._reduce_scatter_base(outputTensor=one[:1], inputTensor=many[0]),
        lambda one, many: group.alltoall_base(many[0], one, [], []),
        lambda one, many: group.alltoall_base(many[0], one, [1] * 4, [1] * 4, timeout=minute),
        lambda one, many: group.barrier(),
        lambda one, many: group.barrier(minute),
        lambda one, many: (
            group.recv([one], srcRank=rank - 1, tag=3)
            if rank % 2
            else group.send(tensors=[one], dstRank=rank + 1, tag=3)
        ),
    ]
    for form in forms:
        one, *many = tensors = [torch.arange(4.0) * (n + 1) + 100 * rank for n in range(5)]
        form(one, many).wait()
        results.append(torch.stack(tensors).tolist())
    one = torch.tensor(float(rank))
    group.reduce(one, 1, most).wait()
    return results, one.item() if rank == 1 else None


def barrier_that_one_rank_misses():
    if dist.get_rank() == 0:
        while not dist.group.WORLD.errored():
            time.sleep(0.005)
        return str(dist.group.WORLD.errored())
    try:
        if "timeout" in inspect.signature(dist.barrier).parameters:
            dist.barrier(timeout=timedelta(seconds=0.5))
        else:  # as in torch 2.11
            dist.group.WORLD.barrier(timeout=timedelta(seconds=0.5)).wait()
    except dist.DistBackendError as error:
        return str(error)
