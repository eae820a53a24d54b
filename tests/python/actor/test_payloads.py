"""What arrives is equal to what was sent, and is the receiver's own."""

import os
import threading
import time

import numpy as np
import pytest
import torch

from monarch.actor import Actor, ActorError, current_rank, endpoint, this_host, this_proc
from monarch.config import configured

LARGE = 300_000  # elements: well into shared memory


class Keeper(Actor):
    def __init__(self, first=None):
        self.kept = [] if first is None else [first]

    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def keep(self, value):
        self.kept.append(value)

    @endpoint
    def add_rank(self):
        self.kept[-1] += current_rank().rank + 1

    @endpoint
    def sums(self):
        return [float(value.sum()) for value in self.kept]

    @endpoint
    def zeros(self, size):
        return bytes(size)

    @endpoint
    def sum_in_a_fork_after_release(self, path):
        """The child outlives the parent's hold on the array, and reads it when `path` appears."""
        array = self.kept.pop()
        if os.fork() == 0:
            while not os.path.exists(path):
                time.sleep(0.01)
            os.symlink(str(array.sum()), f"{path}.sum")
            os._exit(0)


@pytest.fixture(scope="module")
def procs():
    mesh = this_host().spawn_procs({"gpus": 2}, preload=["torch"])
    yield mesh
    mesh.stop().get()


@pytest.fixture
def keepers(procs):
    mesh = procs.spawn("keepers", Keeper)
    yield mesh
    mesh.stop().get()


@pytest.fixture
def keeper(keepers):
    return keepers.slice(gpus=0)


def segments():
    with open("/proc/self/maps") as maps:
        return sum("monarch-segment" in line for line in maps)


TENSORS = {
    "scalar": lambda: torch.tensor(3.5),
    "empty": lambda: torch.zeros(0, 4),
    "bool": lambda: torch.arange(7) % 2 == 0,
    "bfloat16": lambda: torch.randn(LARGE).bfloat16(),
    "conjugate": lambda: torch.randn(5, dtype=torch.complex64).conj(),
    "transposed": lambda: torch.randn(300, 500).T,
    "channels_last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "gaps": lambda: torch.arange(LARGE)[5::3],
    "offset": lambda: torch.arange(LARGE)[1001:],
    "expanded": lambda: torch.arange(3.0).expand(4, 3),
    "requires_grad": lambda: torch.randn(3, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.randn(LARGE)),
    "autograd_zeros": lambda: torch._efficientzerotensor(3),
    "sparse": lambda: torch.eye(4).to_sparse(),
}


@pytest.mark.parametrize("kind", TENSORS)
def test_a_tensor_arrives_equal(keeper, kind):
    sent = TENSORS[kind]()
    got = keeper.echo.call_one(sent).get()
    torch.testing.assert_close(got, sent, rtol=0, atol=0)
    assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
    if kind in ("transposed", "channels_last"):
        assert got.stride() == sent.stride()


def test_a_module_keeps_its_tied_weights_and_attributes(keeper):
    model = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 200))
    model[1].weight = model[0].weight
    model.register_buffer("marked", torch.ones(2))
    model.marked.note = "kept"
    got = keeper.echo.call_one(model).get()
    assert got[1].weight is got[0].weight
    assert got.marked.note == "kept"
    assert torch.equal(got(torch.ones(200)), model(torch.ones(200)))


@pytest.mark.parametrize("size", [0, 1, 65_000, 65_536, 262_144, 3_000_001])
def test_bytes_and_arrays_of_any_size_arrive_equal(keepers, size):
    data = os.urandom(size)
    array = np.asfortranarray(np.arange(size * 2).reshape(size, 2))
    for got in keepers.echo.call((data, bytearray(data), array, array[::2])).get().values():
        assert got[:2] == (data, data)
        np.testing.assert_array_equal(got[2], array)
        np.testing.assert_array_equal(got[3], array[::2])


@pytest.mark.parametrize("size", [10, LARGE])
def test_each_receiver_of_a_cast_changes_only_its_own_copy(keepers, size):
    sent = torch.zeros(size)
    keepers.keep.broadcast(sent)
    sent += 100
    keepers.add_rank.call().get()
    assert keepers.sums.call().get().values() == [[size], [2 * size]]


@pytest.mark.parametrize("size", [10, LARGE])
def test_a_cast_that_includes_the_senders_own_proc_is_still_copied(procs, size):
    class Caster(Actor):
        @endpoint
        def cast(self, keepers, size):
            keepers.keep.call(np.zeros(size)).get()
            keepers.slice(gpus=0).add_rank.call().get()
            return keepers.sums.call().get().values()

    keepers = procs.spawn("keepers", Keeper)
    caster = procs.slice(gpus=0).spawn("caster", Caster)
    assert caster.cast.call_one(keepers, size).get() == [[size], [0]]


def test_an_actor_in_the_callers_process_gets_a_copy():
    sent = np.zeros(LARGE)
    keeper = this_proc().spawn("keeper", Keeper, sent)
    keeper.add_rank.call_one().get()
    assert keeper.sums.call_one().get() == [LARGE]
    assert sent.sum() == 0
    keeper.stop().get()


def test_kept_tensors_outnumber_the_pool_and_are_never_overwritten(keeper):
    size = 20_000
    for number in range(400):
        keeper.keep.broadcast(torch.full((size,), float(number)))
    assert keeper.sums.call_one().get() == [number * size for number in range(400)]


def test_a_full_pool_falls_back_to_copying(keeper):
    sent = torch.randn(3 * LARGE)
    with configured(segment_pool_bytes=1):
        assert torch.equal(keeper.echo.call_one(sent).get(), sent)


def test_released_segments_are_reused(keeper):
    sent = torch.randn(LARGE)
    keeper.echo.call_one(sent).get()
    before = segments()
    for _ in range(100):
        keeper.echo.call_one(sent).get()
    assert segments() <= before + 4


def test_a_result_outlives_the_proc_that_sent_it(spawn_procs):
    procs = spawn_procs()
    got = procs.spawn("keeper", Keeper).echo.call_one(np.arange(LARGE)).get()
    procs.stop().get()
    np.testing.assert_array_equal(got, np.arange(LARGE))


def test_memory_that_a_forked_child_still_reads_is_not_reused(keeper, tmp_path, wait_until):
    go = tmp_path / "go"
    keeper.keep.call_one(np.ones(777_777)).get()
    keeper.sum_in_a_fork_after_release.call_one(str(go)).get()
    for _ in range(5):
        keeper.echo.call_one(np.zeros(777_777)).get()
    go.touch()
    wait_until(lambda: os.path.islink(f"{go}.sum"))
    assert os.readlink(f"{go}.sum") == "777777.0"


def test_an_oversize_message_fails_alone_and_names_both_sizes(spawn_procs):
    with configured(codec_max_frame_length=100_000):
        keeper = spawn_procs().spawn("keeper", Keeper)
        with pytest.raises(ValueError, match=r"2000\d\d bytes.* 100000"):
            keeper.echo.call_one(bytes(200_000))
        with pytest.raises(ActorError, match=r"2000\d\d bytes.* 100000"):
            keeper.zeros.call_one(200_000).get()
        assert keeper.echo.call_one(1).get() == 1


def test_an_unpicklable_argument_fails_alone(keeper):
    with pytest.raises(TypeError, match="lock"):
        keeper.echo.call_one([threading.Lock()])
    assert keeper.echo.call_one(1).get() == 1


def test_a_tensor_whose_storage_was_freed_is_refused(keeper):
    freed = torch.ones(LARGE)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        keeper.echo.call_one(freed)


def test_an_arriving_instance_does_not_reset_what_an_actor_keeps_in_its_class(run_script):
    done = run_script("""
        import numpy as np
        from monarch.actor import Actor, endpoint, this_host

        SEEN, TABLE = [], np.zeros(3)

        class Stats:
            total = 0

            def note(self):
                SEEN.append(TABLE[0])

        class Counter(Actor):
            @endpoint
            def count(self, stats=None):
                Stats.total += 1
                Stats().note()
                return Stats.total, len(SEEN)

        procs = this_host().spawn_procs()
        counter = procs.spawn("counter", Counter)
        print(counter.count.call_one().get(), counter.count.call_one(Stats()).get())
        print(procs.spawn("second", Counter).count.call_one(Stats()).get())
    """)
    assert done.stdout == "(1, 1) (2, 2)\n(3, 3)\n", done.stderr


def test_changes_in_a_module_that_is_pickled_by_value_arrive(run_script, tmp_path):
    (tmp_path / "local.py").write_text("SCALE = 1\ndef scale():\n    return SCALE\n")
    done = run_script("""
        import cloudpickle, local
        from local import scale
        from monarch.actor import Actor, endpoint, this_host

        cloudpickle.register_pickle_by_value(local)

        class Job:
            def run(self):
                return scale()

        class Runner(Actor):
            @endpoint
            def run(self, job):
                return job.run()

        runner = this_host().spawn_procs().spawn("runner", Runner)
        for local.SCALE in (1, 2):
            print(runner.run.call_one(Job()).get())
    """)
    assert done.stdout.split() == ["1", "2"], done.stderr


@pytest.mark.slow
def test_a_dataset_from_main_works_in_a_loaders_workers(run_script):
    done = run_script("""
        import multiprocessing, torch
        from monarch.actor import Actor, endpoint, this_host

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return index * index

        def make(_):
            return Squares()

        class Reader(Actor):
            @endpoint
            def read(self):
                with multiprocessing.Pool(1) as pool:
                    (dataset,) = pool.map(make, [0])
                return [int(x) for x in torch.utils.data.DataLoader(dataset, num_workers=1)]

        print(this_host().spawn_procs().spawn("reader", Reader).read.call_one().get())
    """)
    assert done.stdout == "[0, 1, 4, 9]\n", done.stderr


def test_a_class_from_main_is_sent_again_whenever_it_has_changed(run_script):
    done = run_script("""
        import enum
        from dataclasses import dataclass, field
        import numpy as np
        from monarch.actor import Actor, endpoint, this_host

        SCALE, TABLE, ARRAY = 1, {"x": [0]}, np.zeros(1)

        class Colour(enum.Enum):
            RED = 1

        @dataclass
        class Base:
            offset = 0

        @dataclass
        class Record(Base):
            value: int
            colour: Colour = Colour.RED
            tags: list[str] = field(default_factory=list)

            def total(self):
                return self.value * SCALE + self.offset + sum(TABLE["x"])

        class Opaque:
            def total(self):
                return int(ARRAY[0])

        class Reader(Actor):
            @endpoint
            def read(self, record):
                return record.total(), record

        reader = this_host().spawn_procs().spawn("reader", Reader)

        def show(record):
            for _ in range(2):
                total, back = reader.read.call_one(record).get()
                assert type(back) is type(record) and vars(back) == vars(record)
            print(total)

        show(Record(1))
        SCALE = 2
        show(Record(1))
        Base.offset = 10
        show(Record(1))
        TABLE["x"].append(100)
        show(Record(1))
        Record.total = lambda self: LATER if self.value else -1
        show(Record(0))
        LATER = 5
        show(Record(1))
        Record.total.__code__ = (lambda self: 6).__code__
        show(Record(1))
        show(Opaque())
        ARRAY[0] = 7
        show(Opaque())
    """)
    assert done.stdout.split() == ["1", "2", "12", "112", "-1", "5", "6", "0", "7"], done.stderr


def test_a_pickled_tensor_can_be_collected_in_a_cycle(run_script):
    result = run_script("""
        import gc, torch
        from monarch._runtime.serialization.overlaps import OverlapRegion
        from monarch._runtime.serialization.pickling import PickledValue, dump

        gc.collect()
        gc.disable()  # so that the collector clears the objects in the order of their making
        for make in (
            lambda: dump(torch.ones(3))[1][0],
            lambda: dump(PickledValue(b"", [memoryview(bytearray(3))]))[1][0],
            lambda: OverlapRegion(memoryview(bytearray(3)), False).memory,
        ):
            cycle = [make()]
            cycle.append(cycle)
            del cycle
            gc.collect()
    """)
    assert (result.returncode, result.stderr) == (0, "")
