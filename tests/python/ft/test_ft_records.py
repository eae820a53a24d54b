"""Records reach the controller whatever they hold, however many there are, and however late."""

import io
import pickle
import random
import sys
import tempfile
import threading
import tracemalloc

import cloudpickle
import pytest
import replicas
import torch

from monarch import ft
from monarch.config import configured
from monarch.ft import _record_values, _spill_log
from monarch.ft._controller import record_log
from monarch.ft._controller.record_log import RecordLog

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class CannotBeUnpickled(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def add(log, step, replica=0, rank=0, **values):
    log.add(replica, rank, [(step, _record_values.encode(values, 0))])
    return ft.Record(step, replica, rank, values)


@pytest.fixture
def small_bounds(monkeypatch):
    monkeypatch.setattr(_spill_log, "MEMORY_BYTES_MAX", 1000)
    monkeypatch.setattr(record_log, "_BLOCK_ENTRIES", 16)


def test_spilled_records_read_as_a_list_does(small_bounds):
    log = RecordLog()
    expected = [add(log, step, loss=step / 2, blob=bytes(step)) for step in range(300)]
    view = log.view()
    add(log, 300)
    assert view == expected and len(view) == 300 and view != expected[1:]
    assert view[-1] == expected[-1] and view[5:200:7] == expected[5:200:7]
    assert view + expected == expected + view == expected * 2
    assert pickle.loads(pickle.dumps(view)) == expected and repr(view) == repr(expected)
    with pytest.raises(IndexError):
        view[300]
    assert {step: loss for step, loss in log.losses(10).items() if step < 300} == {
        step: step / 2 for step in range(0, 300, 31)
    }


def test_a_rewind_and_the_final_order_leave_earlier_views_alone(small_bounds):
    log, draw = RecordLog(), random.Random(0).randrange
    came = [add(log, n // 10 + draw(8), draw(3), draw(2), n=n) for n in range(500)]
    before = log.view()
    log.drop_from(30)
    kept = [each for each in came if each.step < 30] + [add(log, 0, n=500)]
    log.sort()
    assert log.view() == sorted(kept, key=lambda each: (each.step, each.replica, each.rank))
    assert before == came


def test_the_memory_for_records_is_bounded():
    log = RecordLog()
    tracemalloc.start()
    try:
        for step in range(100):
            add(log, step, blob=bytes([step]) * 2**20)
        log.sort()
        assert [record["blob"][-1] for record in log.view()] == [*range(100)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * _spill_log.MEMORY_BYTES_MAX


def test_records_that_the_disk_does_not_take_stay_in_memory(small_bounds, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    log = RecordLog()
    expected = [add(log, step, blob=bytes(step)) for step in range(100)]
    assert log.view() == expected
    assert "No space left on device" in capsys.readouterr().err


@pytest.mark.slow
def test_a_bad_or_large_value_costs_only_itself(capfd):
    def at(point, replica, step):
        if point == "before commit":
            step.record(
                self=1,
                lock=threading.Lock(),
                error=CannotBeUnpickled(1, 2),
                huge=torch.zeros(2**19),
                large=torch.full((100_000,), step.index, dtype=torch.float32),
            )

    # The large values of one step's three replicas do not fit into one message.
    with configured(codec_max_frame_length=2**20):
        result = replicas.run(replicas.trainer(3, at), 3)
    assert result.failures == []
    replicas.assert_counted_once(result)
    records = [record for record in result.records if "self" in record.values]
    assert len(records) == 9
    for record in records:
        assert record["large"].eq(record.step).all()
        assert "cannot be pickled" in record["lock"].cause
        assert "cannot be unpickled" in record["error"].cause
        assert "codec_max_frame_length" in record["huge"].cause
    assert capfd.readouterr().err.count("step.record(error=...) gives a LostValue") == 1


@pytest.mark.slow
def test_training_goes_on_while_the_controller_is_suspended(run_script):
    done = run_script("""
        import os, signal
        import monarch
        from monarch import ft

        monarch.configure(send_queue_bytes=2 << 20, mailbox_bytes=1 << 20)
        controller = os.getpid()

        def train(replica):
            import torch

            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters())
            for step in replica.steps(70, global_batch=1, model=model, optimizer=optimizer):
                for part in step.parts:
                    step.record(picture=torch.full((2**18,), step.index, dtype=torch.float32))
                step.commit()
                if step.index in (2, 65):
                    os.kill(controller, signal.SIGSTOP if step.index == 2 else signal.SIGCONT)

        result = ft.run(train, 1)
        assert [record["picture"][-1] for record in result.records] == [*range(70)]
        assert result.failures == []
    """)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_replica_whose_output_waits_for_the_controller_has_not_stalled(monkeypatch):
    class Terminal(io.StringIO):
        def write(self, text):
            is_reading.wait()
            return len(text)

    def at(point, replica, step):
        if point == "top" and replica.index == 0 and step.index == 2:
            print(("x" * 999 + "\n") * 20_000)

    is_reading = threading.Event()
    monkeypatch.setattr(sys, "stdout", Terminal())
    options = replicas.OPTIONS | {"progress_timeout": 1, "startup_timeout": 100}
    with ft.start(replicas.trainer(4, at), 2, **options) as run:
        try:
            run.wait(2)
            has_gone_on = run.wait(3, timeout=3)
        finally:
            is_reading.set()
        assert not has_gone_on and run.result(100).failures == []
