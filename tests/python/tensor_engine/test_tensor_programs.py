"""Whole programs give the same results on distributed tensors as on local ones."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from hosts import TESTS_PATH, Probe, run_on, status
from models import GPT
from torch.testing import assert_close

import monarch
from monarch.actor import Point

SEEDS = os.environ.get("MONARCH_TEST_SEEDS", " ".join(map(str, range(6)))).split()
SIDE = 2  # of the mesh in each dimension, and of the tensors in their first

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[..., 1:],
    lambda x: x[..., ::2],
    lambda x: x[-1],
    lambda x: x[None],
    lambda x: x.reshape(-1),
    lambda x: x.contiguous(),
    lambda x: x.detach(),
    lambda x: x.chunk(2)[-1],
]
UNARY = [
    torch.sin,
    torch.relu,
    lambda x: x.cumsum(-1),
    lambda x: x.softmax(0),
    lambda x: x.sort()[0],
]
UNARY += [lambda x: torch.stack([x, -x]), lambda x: x.sum(-1, keepdim=True), lambda x: x.flip(0)]
BINARY = [torch.add, torch.maximum, lambda x, y: torch.where(x > y, x, y * 0.5)]
BINARY += [lambda x, y: x.add_(y.clone()).tanh_(), lambda x, y: x.copy_(y.clone())]
CHANGES = [
    torch.Tensor.mul_,
    torch.Tensor.fill_,
    torch.Tensor.clamp_min_,
    lambda x, _: x.unsqueeze_(0),
]


class Program:
    """Each value is a distributed tensor, and a local one for each of its procs' points."""

    def __init__(self, procs, seed):
        self.random, self.values = random.Random(seed), []
        self.meshes = [procs, *(procs.slice(hosts=n) for n in range(SIDE)), procs.slice(gpus=1)]

    def points(self, mesh):
        return [dict(Point(rank, mesh.extent)) for rank in range(len(mesh))]

    def make(self):
        mesh, number = self.random.choice(self.meshes), self.random.random()
        shape = SIDE, *self.random.choices([1, 2, 3, 4], k=self.random.randrange(3))
        with mesh.activate():
            base = torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape)
            tensor = (base + mesh.rank_tensor(list(mesh.sizes)) * 7 + number).cos()
        base = torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape)
        return tensor, [(base + rank * 7 + number).cos() for rank in range(len(mesh))]

    def apply(self, function, *values):
        locals_ = zip(*(own for _, own in values), strict=True)
        return function(*(tensor for tensor, _ in values)), [function(*each) for each in locals_]

    def reduce(self, tensor, own):
        dim, points = self.random.choice(tensor.mesh.names), self.points(tensor.mesh)
        how = self.random.choice(["sum", "avg", "max", "stack"])
        scatter = len(tensor) == SIDE and tensor.dim() > 1 and self.random.random() < 0.5
        combine = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "stack": lambda x, _: x}
        results = []
        for point in points:
            peers = [own[points.index(point | {dim: n})] for n in range(SIDE)]
            parts = [each[point[dim]] if scatter else each for each in peers]
            results.append(combine[how](torch.stack(parts), 0))
        if how == "stack" or scatter or self.random.random() < 0.5:
            return tensor.reduce(dim, how, scatter), results
        return tensor.reduce_(dim, how), [*map(torch.Tensor.copy_, own, results)]

    def move(self, tensor, own):
        target = self.random.choice(self.meshes)
        fixed = [
            n for n in tensor.mesh.names if n not in target.sizes or self.random.random() < 0.3
        ]
        fixed = {name: self.random.randrange(SIDE) for name in fixed}
        points = self.points(tensor.mesh)
        sources = ({n: (point | fixed)[n] for n in points[0]} for point in self.points(target))
        copies = [
            own[points.index(p)].clone(memory_format=torch.contiguous_format) for p in sources
        ]
        return tensor.slice_mesh(**fixed).to_mesh(target), copies

    def step(self):
        choose, number = self.random.choice, self.random.uniform(-1, 1)
        value = tensor, _ = choose(self.values) if self.values else self.make()
        alike = [v for v in self.values if (v[0].mesh, v[0].shape) == (tensor.mesh, tensor.shape)]
        change = choose(CHANGES)
        actions = [
            self.make,
            lambda: self.apply(choose(VIEWS), value),
            lambda: self.apply(choose(UNARY), value),
            lambda: self.apply(choose(BINARY), value, choose([value, *alike])),
            lambda: self.apply(lambda x: change(x, number), value),
            lambda: self.reduce(*value),
            lambda: self.move(*value),
        ]
        result = self.random.choices(actions, [1, 4, 2, 3, 3, 2, 2])[0]()
        if 0 < result[0].dim() < 5 and result[0].numel():
            self.values.append(result)
        while len(self.values) > 10:
            self.values.pop(self.random.randrange(len(self.values)))

    def check(self):
        for tensor, own in self.values:
            fetched = [monarch.fetch_shard(tensor, point) for point in self.points(tensor.mesh)]
            assert_close([future.get() for future in fetched], own)


@pytest.fixture(scope="module")
def two_hosts(shared_cluster):
    variables = {"PYTHONPATH": TESTS_PATH}
    hosts = shared_cluster.attach(shared_cluster.workers(SIDE, env=variables))
    return hosts.spawn_procs({"gpus": SIDE}, preload=["monarch.tensor_engine"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_what_local_tensors_do(two_hosts, seed):
    program = Program(two_hosts, seed)
    for _ in range(15):
        for _ in range(20):
            program.step()
        program.check()


@pytest.mark.parametrize("wrap", [lambda step: step, monarch.replayed], ids=["eager", "replayed"])
def test_a_transformer_trains_on_two_hosts_to_the_losses_of_one_process(two_hosts, wrap):
    batches = torch.randint(16, (7, 4, 2, 9), generator=torch.Generator().manual_seed(1))

    def train(batches, average, wrap):
        torch.manual_seed(0)
        model = GPT()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True, eps=1e-5)

        @wrap
        def step(ids):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            loss.backward()
            for parameter in model.parameters():
                average(parameter.grad)
            optimizer.step()
            return average(loss.detach())

        return [step(ids).item() for ids in batches], getattr(step, "replays", 4)

    with two_hosts.activate():
        own = monarch.replicate(batches).index_select(1, two_hosts.rank_tensor(["hosts", "gpus"]))
        losses, replays = train(own[:, 0], lambda tensor: tensor.reduce_((), "avg"), wrap)
    expected, _ = train(batches.flatten(1, 2), lambda tensor: tensor, lambda step: step)
    assert losses == pytest.approx(expected, rel=1e-4) and replays == 4


@pytest.mark.slow
def test_memory_stays_flat_over_ten_thousand_steps(spawn_procs):
    procs = spawn_procs({"gpus": 2}, preload=["monarch.tensor_engine"])
    pids = [os.getpid(), *run_on(procs.spawn("probes", Probe), os.getpid)]
    sizes = []
    with procs.activate():
        model = torch.nn.Linear(64, 64, bias=False)
        for index in range(10_000):
            loss = model(torch.randn(8, 64)).square().mean()
            loss.backward()
            model.weight.data.sub_(model.weight.grad.reduce("gpus"), alpha=1 / (100 + index))
            model.weight.grad = None
            if index % 2000 == 1999:
                assert monarch.inspect(loss) < 1
                sizes.append([int(status(pid, "RssAnon")) for pid in pids])
    assert all(last - first < 2048 for first, last in zip(sizes[1], sizes[-1], strict=True)), sizes
