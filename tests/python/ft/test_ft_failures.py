"""Whatever fails, the survivors go on, a replacement heals, and the weights are the same."""

import collections
import os
import pdb
import sys
import time

import cloudpickle
import pytest
import replicas
from hosts import PATIENCE_S, SLACK_S
from replicas import OPTIONS, alone, assert_all_equal, assert_counted_once, once, run, trainer

from monarch import ft, testing

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.mark.slow
def test_without_failures_replicas_equal_one_process():
    result = run(trainer(12), 3)
    assert (result.replicas, result.steps, result.failures) == ([0, 1, 2], 12, [])
    assert_all_equal(result.values, alone(12))
    assert_counted_once(result)


@pytest.mark.parametrize("point", ["top", "part", "before commit", "after commit"])
def test_a_replica_heals_to_the_same_weights_moments_and_rate(tmp_path, point):
    result = run(trainer(60, once(tmp_path, point, 1, 7), pause_s=0.004), 2)
    assert_all_equal(result.values, alone(60))
    assert_counted_once(result)
    seen = collections.defaultdict(list)
    for record in result.records:
        if "rate" in record.values:
            seen[record.step].append(record.values)
    assert all(values == [values[0]] * len(values) for values in seen.values())
    [failure] = result.failures
    assert (failure.kind, failure.replica) == ("died", 1) and "SIGKILL" in failure.cause
    assert 0 < failure.pause_seconds < 3
    assert result.replicas == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("segfault", "died", "SIGSEGV"),
        ("exit", "died", "status 3"),
        ("raise", "raised", "ZeroDivisionError: a bug"),
        ("freeze", "stalled", "made no progress"),
        ("hold the GIL", "stalled", "made no progress"),
        ("hang", "stalled", "made no progress"),
    ],
)
def test_survivors_commit_soon_after_any_fault(tmp_path, fault, kind, words):
    result = run(trainer(20, once(tmp_path, "part", 0, 5, fault)), 3, progress_timeout=1.5)
    [failure] = result.failures
    assert (failure.kind, failure.replica, failure.step) == (kind, 0, 5)
    assert words in failure.cause
    assert failure.pause_seconds < 3 + (1.5 if kind == "stalled" else 0)
    assert_all_equal(result.values, alone(20))
    assert len(result.values) == 3


@pytest.mark.slow
def test_a_replica_that_freezes_in_a_commit_is_the_one_evicted_and_never_runs_again(wait_until):
    def at(point, replica, step):
        if point == "before commit" and step.index >= 3 and replica.index != 1:
            time.sleep(0.2 * (step.index < 6))  # so replica 1 is mostly in commit()
        if point == "top":
            step.record(pid=os.getpid())

    with ft.start(trainer(10, at), 3, progress_timeout=1.5, **OPTIONS) as handle:
        assert handle.wait(4, PATIENCE_S)
        [frozen] = handle.procs(1)
        testing.freeze(frozen)
        [failure] = wait_until(lambda: handle.failures)
        testing.resume(frozen)
        result = handle.result(PATIENCE_S)
    assert (failure.kind, failure.replica, len(result.failures)) == ("stalled", 1, 1)
    pids = [(r.step, r["pid"]) for r in result.records if r.replica == 1 and "pid" in r.values]
    assert all(step < failure.step for step, pid in pids if pid == pids[0][1])
    assert_all_equal(result.values, alone(10))
    assert_counted_once(result)


class Pause(pdb.Pdb):
    def interaction(self, *where):
        time.sleep(1.5)
        self.set_continue()


@pytest.mark.slow
@pytest.mark.parametrize("excuse", ["all are slow", "busy", "breakpoint", "first step", "parts"])
def test_slow_is_not_stalled(excuse):
    def at(point, replica, step):
        is_due = point == "before commit" and step.index == 3
        if excuse == "all are slow" and is_due:
            time.sleep(1.5)
        elif replica.index == 0:
            return
        elif excuse == "busy" and is_due:
            with replica.busy():
                replicas.ctypes.PyDLL(None).usleep(1_500_000)
        elif excuse == "breakpoint" and is_due:
            Pause().set_trace()
        elif excuse == "first step" and point in ("start", "top") and not (step and step.index):
            time.sleep(1.5)
        elif excuse == "parts" and point == "part" and step.index == 3:
            time.sleep(0.5)

    assert run(trainer(5, at), 2, progress_timeout=1).failures == []


@pytest.mark.slow
def test_a_joiner_catches_up_in_the_loop_while_the_others_go_on(tmp_path):
    class Slow:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            time.sleep(0.5 * (tmp_path / "top 0 3").exists())

    def at(point, replica, step):
        once(tmp_path, "top", 0, 3)(point, replica, step)
        if point == "after commit" and not step.parts:
            assert not step.is_leader
            (tmp_path / f"missed {step.index}").touch()

    result = run(trainer(80, at, pause_s=0.005, slow=Slow()), 3)
    missed = sorted(int(path.name.split()[1]) for path in tmp_path.glob("missed *"))
    assert len(missed) > 3 and missed == list(range(missed[0], missed[-1] + 1))
    assert_all_equal(result.values, alone(80))
    assert_counted_once(result)


@pytest.mark.slow
def test_a_bug_that_kills_every_attempt_ends_the_run_with_its_error(tmp_path):
    def at(point, replica, step):
        if point == "part" and step.index == 6 and step.is_leader:
            replicas.fail()

    for options in {}, {"checkpoint_dir": tmp_path, "checkpoint_every": 2}:
        with pytest.raises(
            ft.TrainingError, match=r"(?s)step 6.*in fail.*ZeroDivisionError: a bug"
        ):
            run(trainer(10, at), 2, **options)


def test_a_bug_before_the_loop_ends_the_run_and_is_shown_once(capfd):
    with pytest.raises(ft.TrainingError, match=r"(?s)before the first step.*a bug"):
        run(lambda replica: replicas.fail(), 2, max_restarts=2)
    assert capfd.readouterr().err.count("Traceback") == 1


def test_total_loss_without_a_checkpoint_is_an_error(tmp_path):
    with pytest.raises(
        ft.TrainingError, match="lost at step 5, and there is no checkpoint_dir"
    ) as e:
        run(trainer(10, once(tmp_path, "top", None, 5)), 2)
    assert len(e.value.result.failures) == 2


def test_a_replica_that_diverges_is_healed_and_two_that_differ_end_the_run(tmp_path):
    def train(replica):
        state = replicas.with_optimizer(replicas.build())
        for step in replica.steps(6, 6, **state):
            for part in step.parts:
                (replicas.loss_of(state["model"], part.samples) * part.weight).backward()
            if step.commit():
                replicas.update(**state)
            if (step.index, replica.index) == (5, 1):
                state["optimizer"].param_groups[0]["lr"] *= 2 if step.parts else 1
        return state["optimizer"].param_groups[0]["lr"]

    result = run(train, 3)
    assert [(failure.kind, failure.replica) for failure in result.failures] == [("diverged", 1)]
    assert result.values == [pytest.approx(0.01 * 0.99**6)] * 3
    with pytest.raises(ft.TrainingError, match=r"(?s)states differ at step 6.*optimizer="):
        run(train, 2)


def poisoned(sample, times=None):
    def train(replica):
        state = replicas.with_optimizer(replicas.build())
        for step in replica.steps(6, replicas.BATCH, replicas.MICRO, **state):
            for part in step.parts:
                is_bad = sample in part.samples and (times is None or replicas.first_time(times))
                factor = float("inf") if is_bad else part.weight
                (replicas.loss_of(state["model"], part.samples) * factor).backward()
            if step.commit():
                replicas.update(**state)
        return state["model"].state_dict()

    return train


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_is_never_committed(tmp_path):
    with pytest.raises(
        ft.TrainingError, match=r"step 3 .* twice:\n  replica 1: samples 85, 86, 87,"
    ):
        run(poisoned(86), 2)
    assert_all_equal(run(poisoned(86), 2, non_finite="skip").values, alone(6, but=[3]))
    result = run(poisoned(86, tmp_path / "once"), 2)
    assert_all_equal(result.values, alone(6))
    assert [failure.kind for failure in result.failures] == ["non_finite"]


def test_a_run_can_grow_shrink_and_stop(wait_until):
    with ft.start(trainer(10**6, pause_s=0.002), 2, **OPTIONS) as handle:
        for count in 4, 1, 3:
            handle.resize(count)
            wait_until(lambda count=count: handle.members == list(range(count)))
        with pytest.raises(TimeoutError, match="goes on"):
            handle.result(0.01)
        handle.stop()
        result = handle.result(PATIENCE_S)
    assert (result.replicas, result.failures) == ([0, 1, 2], [])
    assert_all_equal(result.values, alone(result.steps))
    assert_counted_once(result)


@pytest.mark.slow
@pytest.mark.parametrize("who", [[0, 1, 2], [1]])
def test_a_break_ends_the_run_at_that_step_for_all(tmp_path, who):
    def at(point, replica, step):
        return "break" if point == "bottom" and step.index == 4 and replica.index in who else None

    result = run(trainer(100, at), 3, checkpoint_dir=tmp_path)
    assert (result.steps, result.replicas, result.failures) == (5, [0, 1, 2], [])
    assert_all_equal(result.values, alone(5))
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000005"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "kill", "kill the supervisor"])
def test_nothing_outlives_a_run(start_job, wait_until, ending):
    job = start_job("""
        import os, time, torch
        from monarch import ft, testing

        def train(replica):
            model = torch.nn.Linear(2, 2)
            optimizer = torch.optim.SGD(model.parameters())
            for step in replica.steps(10, 2, model=model, optimizer=optimizer):
                print("training")
                while not (step.is_leader and os.path.exists("go")):
                    time.sleep(0.01)
                testing.kill(replica._client.supervisor)

        ft.run(train, replicas=2)
    """)
    wait_until(lambda: job.stdout.count("training") == 2)
    began = time.monotonic()
    if ending == "kill the supervisor":
        (job.folder / "go").touch()
    else:
        job.process.send_signal(2 if ending == "interrupt" else 9)
    assert job.wait() != 0
    assert time.monotonic() - began < 2 + SLACK_S
    assert ("its supervisor failed" in job.stderr) == (ending == "kill the supervisor")
