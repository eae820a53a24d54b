"""The backend "monarch" gives the right result on every rank, or an error that names the cause."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from collectives import FOLDS, Case, gather_into_one, sum_of_noise, wrong_results
from groups import HOSTS, Pool, errors_of
from hosts import PATIENCE_S, SLACK_S, listeners
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

cloudpickle.register_pickle_by_value(sys.modules[__name__])

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int16", "int32", "int64"]
COMPLEX = ["complex64", "complex128"]
REDUCING = ["all_reduce", "reduce", "reduce_scatter", "reduce_scatter_single"]
MOVING = ["barrier", "broadcast", "gather", "scatter", "all_to_all", "all_to_all_single"]
MOVING += ["all_gather", "all_gather_single", "all_gather_in_place", "send_and_receive"]
RULES = [(dtype, how) for dtype in INTEGERS for how in FOLDS]
RULES += [(dtype, how) for dtype in FLOATS for how in FOLDS if not how.startswith("B")]
RULES += [(dtype, how) for dtype in COMPLEX for how in ("SUM", "AVG")]
RULES += [("bool", how) for how in FOLDS if how != "AVG"]

ONE_HOST, A_HOST_EACH, UNEVEN_HOSTS = [0, 0, 0], [0, 1, 2], [0, 1, 0, 2, 0, 1]
layouts = pytest.mark.parametrize(
    "layout", [ONE_HOST, A_HOST_EACH, UNEVEN_HOSTS], ids=["one host", "a host each", "uneven hosts"]
)


@pytest.fixture(scope="module")
def pool(shared_cluster, tmp_path_factory):
    return Pool(shared_cluster, tmp_path_factory.mktemp("stores"))


@st.composite
def cases(draw):
    verb = draw(st.sampled_from(REDUCING + MOVING))
    dtype, reduction = draw(st.sampled_from(RULES))
    return Case(
        verb,
        dtype,
        size=draw(st.integers(0, 70) | st.integers(0, 100_000)),
        reduction=reduction if verb in REDUCING else "SUM",
        root=draw(st.integers(0, 7)),
        is_async=draw(st.booleans()),
        is_strided=draw(st.booleans()),
    )


@pytest.mark.slow
@settings(max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(0, HOSTS - 1), min_size=1, max_size=8), st.lists(cases(), max_size=8))
def test_any_collectives_on_any_layout_equal_a_local_computation(pool, layout, program):
    assert pool.group(layout).run(wrong_results, program) == [[]] * len(layout)


@pytest.mark.slow
def test_a_storage_that_is_freed_during_an_operation_gives_its_data_or_an_error(pool):
    def exchange(size=1 << 24):
        sent, total = torch.full([size], 3.0), torch.ones(size)
        if dist.get_rank() == 1:
            dist.recv(torch.zeros(1), 0, tag=1)  # until both have been freed
            dist.recv(sent.zero_(), 0)
            dist.all_reduce(total)
            return sent.unique().tolist(), total.unique().tolist()
        sending, adding = dist.isend(sent, 1), dist.all_reduce(total, async_op=True)
        sent.untyped_storage().resize_(0)
        total.untyped_storage().resize_(0)
        dist.send(torch.zeros(1), 1, tag=1)
        sending.wait()
        with pytest.raises(dist.DistBackendError, match="resized or moved"):
            adding.wait()

    assert pool.group([0, 0]).run(exchange)[1] == ([3], [2])


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="needs torch 2.14")
@layouts
def test_a_gather_into_one_tensor_has_each_ranks_part_in_order(pool, layout):
    def gather():
        whole = torch.zeros(dist.get_world_size(), 2) if dist.get_rank() == 1 else None
        dist.gather_single(torch.full([2], float(dist.get_rank())), whole, dst=1)
        return whole is not None and whole.tolist()

    assert pool.group(layout).run(gather)[1] == [[rank] * 2 for rank in range(len(layout))]


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, HOSTS])
@pytest.mark.parametrize("size", range(1, 9))
def test_every_collective_is_right_for_empty_and_odd_sizes(pool, size, hosts):
    program = [
        Case(verb, "float32", elements, root=size - 1, is_async=elements == 1)
        for verb in REDUCING + MOVING
        for elements in (0, 1, 4099)
    ]
    ranks = pool.group([rank % hosts for rank in range(size)])
    assert ranks.run(wrong_results, program) == [[]] * size


@pytest.mark.slow
@layouts
def test_tensors_of_many_frames_are_right(pool, layout):
    program = [Case(verb, "bfloat16", 600_001, root=1) for verb in REDUCING + MOVING]
    assert pool.group(layout).run(wrong_results, program) == [[]] * len(layout)


@layouts
def test_every_reduction_of_every_type_is_right(pool, layout):
    program = [Case("all_reduce", dtype, 1001, how) for dtype, how in RULES]
    program += [Case("broadcast", dtype, 9) for dtype in ("float8_e4m3fn", "uint16", "uint64")]
    assert pool.group(layout).run(wrong_results, program) == [[]] * len(layout)


@pytest.mark.parametrize("layout", [[0] * 7, [0, 1, 0, 2, 0, 1, 0]], ids=["one host", "several"])
def test_every_rank_gets_the_same_bits_and_halves_are_rounded_once(pool, layout):
    ranks = pool.group(layout)
    for dtype, error_max in [("float32", 3), ("bfloat16", 0.5), ("float16", 0.5)]:
        for size in (1000, 200_003):
            digests, errors = zip(*ranks.run(sum_of_noise, dtype, size), strict=True)
            assert len(set(digests)) == 1
            assert max(errors) <= error_max


def test_a_premultiplied_sum_is_scaled(pool):
    def scaled():
        total = torch.ones(3)
        dist.all_reduce(total, dist._make_nccl_premul_sum(0.25))
        return total.tolist()

    assert pool.group(ONE_HOST).run(scaled) == [[0.75] * 3] * 3


def test_messages_match_by_tag_and_sender_and_a_receive_may_name_no_sender(pool):
    def exchange():
        rank, box = dist.get_rank(), torch.zeros(1)
        if rank:
            works = [dist.isend(torch.tensor([rank * 10.0 + tag]), 0, tag=tag) for tag in (1, 2, 2)]
            return all(work.wait() for work in works)
        seen = [(dist.recv(box, src, tag=2), box.item()) for src in (2, 1, 1, 2)]
        return seen + sorted((dist.recv(box, tag=1), box.item()) for _ in range(2))

    wanted = [(2, 22), (1, 12), (1, 12), (2, 22), (1, 11), (2, 21)]
    assert pool.group([0, 0, 1]).run(exchange) == [wanted, True, True]


def test_an_async_collective_goes_on_while_its_caller_holds_the_gil(pool, tmp_path):
    def overlap(done):
        total = torch.ones(1 << 20)
        work = dist.all_reduce(total, async_op=True)
        if dist.get_rank():
            work.wait()
            return done.touch()
        import ctypes

        access = ctypes.PyDLL(None).access  # which keeps the GIL
        interval = sys.getswitchinterval()
        sys.setswitchinterval(PATIENCE_S)
        while access(bytes(done), os.F_OK):
            pass
        sys.setswitchinterval(interval)
        return work.get_future().wait()[0].sum().item()

    assert pool.group([0, 1]).run(overlap, tmp_path / "done") == [2 << 20, None]


@pytest.mark.parametrize("views", ["ttt", "tnt", "ntn"])
def test_queued_collectives_see_each_other_s_results_whatever_the_strides(pool, views):
    def queue():
        whole = torch.full((300, 400), 10.0 * dist.get_rank() + 1)
        first, second, third = (whole.t() if view == "t" else whole for view in views)
        works = [dist.broadcast(first, 0, async_op=True), dist.all_reduce(second, async_op=True)]
        dist.all_reduce(third)
        for work in works:
            work.wait()
        return whole.unique().tolist()

    assert pool.group([0, 0]).run(queue) == [[4], [4]]


def test_a_tensor_that_nobody_keeps_lives_until_its_collective_ends(pool):
    def abandon():
        if dist.get_rank() == 1:
            dist.recv(torch.zeros(1), 0)
            dist.all_reduce(total := torch.ones(1 << 22))
            return total.unique().tolist()
        dist.all_reduce(torch.ones(1 << 22), async_op=True)
        other = torch.full((1 << 22,), 7.0)
        dist.send(torch.zeros(1), 1)
        return other

    other, total = pool.group([0, 0]).run(abandon)
    assert total == [2] and other.unique().tolist() == [7]


def test_a_group_on_one_host_opens_no_port(pool):
    assert listeners(*pool.group([0, 0, 0, 0, 0, 0, 0, 0]).run(os.getpid)[6:]) == []


def add(size=10, dtype=torch.float32, **options):
    dist.all_reduce(total := torch.ones(size, dtype=dtype), **options)
    return total[0].item()


def add_forever(size):
    while True:
        add(size)


DISAGREEMENTS = {
    "size": (lambda: add(11), "11 float32"),
    "size of another algorithm": (lambda: add(1 << 20), "1048576 float32"),
    "type": (lambda: add(dtype=torch.int32), "10 int32"),
    "reduction": (lambda: add(op=dist.ReduceOp.MAX), "(max)"),
    "operation": (lambda: dist.broadcast(torch.ones(10), 0), "broadcast"),
}


@layouts
@pytest.mark.parametrize("about", DISAGREEMENTS)
def test_ranks_that_disagree_all_learn_who_and_about_what(pool, layout, about):
    ranks, (odd_call, words) = pool.group(layout), DISAGREEMENTS[about]
    calls = [ranks.start(2, odd_call), *ranks.start_all(add, but=[2])]
    for error in errors_of(calls) + ranks.errors(add):
        assert error.startswith("DistBackendError: the ranks disagree")
        assert "rank 2 (" in error and words in error and "all_reduce (sum) of 10 float32" in error


def test_a_size_that_only_two_ranks_know_fails_all_of_them(pool):
    def exchange():
        outputs = [torch.ones(2 + (dist.get_rank() == 2 and rank == 1)) for rank in range(3)]
        dist.all_to_all(outputs, [torch.ones(2)] * 3)

    for error in pool.group(A_HOST_EACH).errors(exchange):
        assert "rank 1 sends 2 elements to rank 2, which expects 3" in error


def test_a_receive_of_another_size_fails_both_ends(pool):
    def exchange():
        dist.recv(torch.ones(5), 0) if dist.get_rank() else dist.send(torch.ones(4), 1)

    for error in pool.group([0, 1]).errors(exchange):
        assert "send of 4 float32" in error and "recv of 5 float32" in error


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: add(op=dist.ReduceOp.BAND), "there is no band of float32"),
        (lambda: gather_into_one(torch.ones(5), torch.ones(2)), "equal parts for 2 ranks"),
        (lambda: gather_into_one(torch.ones(6), torch.ones(2)), "not 2 and 3"),
        (lambda: dist.all_gather([torch.ones(2)], torch.ones(2)), "each of 2 ranks"),
        (lambda: dist.broadcast(torch.ones(2), 2), "not 2"),
    ],
)
def test_a_call_that_makes_no_sense_is_refused_and_the_group_goes_on(pool, mistake, words):
    ranks = pool.group([0, 0])
    [error] = ranks.errors(mistake, but=[0])
    assert words in error
    assert ranks.run(add) == [2, 2]


@pytest.mark.slow
@layouts
@pytest.mark.parametrize("size", [10, 1 << 20])
def test_a_rank_that_is_killed_in_mid_collective_is_named_on_all_others(pool, layout, size, faults):
    def add_and_die():
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGKILL]).start()
        add_forever(size)

    ranks = pool.group(layout, doomed=2)
    calls = ranks.start_all(add_forever, size, but=[2])
    ranks.start(2, add_and_die).exception(timeout=PATIENCE_S)
    died = time.monotonic()
    assert all(error.startswith("DistBackendError: rank 2 (") for error in errors_of(calls))
    assert time.monotonic() - died < 1 + SLACK_S
    faults.get(timeout=PATIENCE_S)


def test_a_receive_from_a_dead_rank_ends(pool, faults):
    ranks = pool.group(UNEVEN_HOSTS, doomed=3)
    named = ranks.start(4, lambda: dist.recv(torch.ones(1), 3))
    unnamed = ranks.start(5, lambda: dist.recv(torch.ones(1)))
    ranks.start(3, os._exit, 1)
    assert all("rank 3 (" in error for error in errors_of([named, unnamed]))
    faults.get(timeout=PATIENCE_S)


@layouts
def test_a_rank_that_has_left_fails_only_what_it_has_not_taken_part_in(pool, layout):
    ranks = pool.group(layout)
    last = ranks.start(1, lambda: (add(1 << 20), dist.destroy_process_group())[0])
    assert ranks.run(add, 1 << 20, but=[1]) == [last.get()] * (len(layout) - 1)
    assert all("rank 1 (" in error and "left" in error for error in ranks.errors(add, but=[1]))


@pytest.mark.slow
@layouts
def test_a_rank_that_never_calls_is_named_at_the_time_out(pool, layout):
    ranks = pool.group(layout)
    ranks.run(lambda: dist.group.WORLD.set_timeout(timedelta(seconds=0.5)))
    for error in ranks.errors(add, but=[2]):
        assert "waited 0.5 s for rank 2 (" in error


def test_the_time_out_of_one_rank_finds_the_frozen_rank_that_it_does_not_wait_for(pool):
    ranks = pool.group(UNEVEN_HOSTS)
    frozen = ranks.run(os.getpid)[4]
    ranks.start(3, lambda: dist.group.WORLD.set_timeout(timedelta(seconds=0.5)))
    os.kill(frozen, signal.SIGSTOP)
    try:
        assert all("s for rank 4 (" in error for error in ranks.errors(add, but=[4]))
    finally:
        os.kill(frozen, signal.SIGCONT)


@pytest.mark.slow
def test_a_rank_that_never_joins_is_named_at_the_time_out(pool):
    def join(path):
        from monarch.distributed import ProcessGroupMonarch

        ProcessGroupMonarch(dist.FileStore(path, -1), dist.get_rank(), 3, timedelta(seconds=1))

    ranks = pool.group([0, 1])
    errors = ranks.errors(join, ranks.new_store())
    assert any("ranks [2] did not join" in error for error in errors), errors


@layouts
def test_an_abort_ends_every_rank_and_the_rest_form_the_group_again(pool, layout):
    def reform(path, members):
        rank = members.index(dist.group.WORLD.rank())
        dist.group.WORLD.reform(dist.FileStore(path, -1), rank, len(members))
        return dist.get_rank(), dist.get_world_size(), dist.group.WORLD.errored(), add(1 << 20)

    ranks = pool.group(layout)
    calls = ranks.start_all(add, but=[1])
    ranks.start(1, lambda: dist.group.WORLD.abort()).get(timeout=PATIENCE_S)
    assert all("rank 1 (" in error and "aborted" in error for error in errors_of(calls))
    assert all("aborted" in text for text in ranks.run(lambda: str(dist.group.WORLD.errored())))
    members = [rank for rank in reversed(range(len(layout))) if rank != 1]
    size = len(members)
    assert ranks.run(reform, ranks.new_store(), members, but=[1]) == [
        (rank, size, None, size) for rank in reversed(range(size))
    ]


def test_another_thread_can_abort_a_collective_that_waits(pool):
    def wait_and_abort():
        threading.Timer(0.05, dist.group.WORLD.abort).start()
        add()

    [error] = pool.group([0, 1]).errors(wait_and_abort, but=[1])
    assert "aborted" in error


@pytest.mark.slow
def test_groups_leave_no_thread_descriptor_or_memory_behind(pool, wait_until):
    def usage():
        with open("/proc/self/maps") as maps:
            shared = maps.read().count("memfd:")
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), shared

    def after_groups(count):
        for _ in range(count):
            ranks = pool.group([0, 0, 1])
            ranks.run(lambda: dist.barrier(async_op=True).get_future().wait() and None)
            ranks.run(lambda: dist.destroy_process_group())
        return ranks

    def is_no_more(now, then):
        return all(
            n <= t for pair in zip(now, then, strict=True) for n, t in zip(*pair, strict=True)
        )

    before = after_groups(1).run(usage)
    ranks = after_groups(10)
    wait_until(lambda: is_no_more(ranks.run(usage), before))  # /proc lists a joined thread briefly
