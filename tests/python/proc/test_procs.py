"""These tests cover how procs start, nest and stop."""

import asyncio
import gc
import os
import pickle
import sys
import threading

import pytest

from monarch.actor import (
    Actor,
    ActorError,
    BootstrapCommand,
    ProcId,
    SupervisionError,
    Uid,
    context,
    current_rank,
    default_bootstrap_cmd,
    endpoint,
    get_or_spawn_controller,
    this_host,
    this_proc,
)


class Runner(Actor):
    def __init__(self, tag=None):
        self.tag = tag

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def get_tag(self):
        return self.tag


class Unbuildable(Actor):
    def __init__(self):
        raise ValueError("no blueprint")

    @endpoint
    def ping(self):
        pass


def run_on(procs, function, *args):
    """What `function` returns in each proc."""
    return procs.spawn("runner", Runner).run.call(function, *args).get().values()


def is_gone(pid):
    return not os.path.exists(f"/proc/{pid}")


def test_each_member_is_a_process_of_its_own(spawn_procs):
    procs = spawn_procs({"hosts": 2, "gpus": 2})
    assert list(procs.sizes.items()) == [("hosts", 2), ("gpus", 2)]
    assert procs.initialized.get() is True
    assert len({os.getpid(), *run_on(procs, os.getpid)}) == 5


@pytest.mark.parametrize("per_host", [None, {}])
def test_no_dimensions_means_one_proc(spawn_procs, per_host):
    procs = spawn_procs(per_host)
    assert (procs.sizes, len(procs), len(run_on(procs, os.getpid))) == ({}, 1, 1)


def test_this_host_and_this_proc_have_no_dimensions():
    assert this_host().sizes == this_proc().sizes == {}
    assert this_host() == this_host()
    assert this_host().initialized.get() is True


def test_this_proc_is_the_callers_process(spawn_procs):
    def pids():
        return {os.getpid(), *run_on(this_proc(), os.getpid)}

    assert pids() == {os.getpid()}
    assert [len(found) for found in run_on(spawn_procs({"gpus": 2}), pids)] == [1, 1]


def test_host_dimensions_come_first_and_cannot_be_repeated():
    hosts = this_host().flatten("hosts")
    with pytest.raises(ValueError):
        hosts.spawn_procs({"hosts": 2})
    procs = hosts.spawn_procs({"gpus": 2})
    assert list(procs.sizes.items()) == [("hosts", 1), ("gpus", 2)]
    procs.stop().get()


@pytest.mark.parametrize("size", [0, -1, 1_000_000])
def test_an_impossible_number_of_procs_is_refused_at_once(spawn_procs, size):
    with pytest.raises(ValueError, match=str(size)):
        spawn_procs({"gpus": size})
    assert run_on(spawn_procs(), abs, -1) == [1]


def test_procs_inherit_the_environment_but_do_not_run_the_script(run_script):
    result = run_script(
        """
        import os, sys
        from monarch.actor import Actor, endpoint, this_host

        print("script ran")

        class Inspector(Actor):
            @endpoint
            def look(self):
                return os.environ["COLOUR"], os.getcwd(), "torch" in sys.modules

        inspector = this_host().spawn_procs().spawn("inspector", Inspector)
        assert inspector.look.call_one().get() == ("teal", os.getcwd(), False)
        """,
        COLOUR="teal",
    )
    assert (result.returncode, result.stdout.count("script ran")) == (0, 1), result.stderr


def test_procs_have_the_controllers_import_path(spawn_procs, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    assert run_on(spawn_procs(), lambda: __import__("only_here").ANSWER) == [42]


def mark():
    os.environ["MARKS"] = os.environ.get("MARKS", "") + "x"


async def mark_through_an_actor():
    await this_proc().spawn("marker", Runner).run.call_one(mark)


@pytest.mark.parametrize("bootstrap", [mark, mark_through_an_actor])
def test_bootstrap_runs_once_in_each_proc_before_any_actor(spawn_procs, bootstrap):
    procs = spawn_procs({"gpus": 2}, bootstrap=bootstrap)
    assert run_on(procs, os.getenv, "MARKS") == ["x", "x"]


def test_a_failed_bootstrap_is_raised_by_initialized(spawn_procs):
    def bootstrap():
        raise ValueError("no driver")

    with pytest.raises(ActorError, match="no driver"):
        spawn_procs(bootstrap=bootstrap).initialized.get()


def test_with_env_merges_into_a_copy():
    command = BootstrapCommand("program", "name", ["-x"], {"A": "1", "B": "2"})
    copy = command.with_env({"B": "3"})
    assert (copy.program, copy.arg0, copy.args) == ("program", "name", ["-x"])
    assert (command.env, copy.env) == ({"A": "1", "B": "2"}, {"A": "1", "B": "3"})
    assert default_bootstrap_cmd().program == sys.executable


def test_a_bootstrap_command_affects_only_its_own_spawn(spawn_procs):
    command = default_bootstrap_cmd().with_env({"COLOUR": "teal"})
    assert run_on(spawn_procs(bootstrap_command=command), os.getenv, "COLOUR") == ["teal"]
    assert run_on(spawn_procs(), os.getenv, "COLOUR") == [None]


def test_a_bootstrap_command_can_depend_on_the_point(spawn_procs):
    def command(point):
        return default_bootstrap_cmd().with_env({"WHO": f"{point['gpus']} by {os.getpid()}"})

    procs = spawn_procs({"gpus": 2}, bootstrap_command=command)
    assert run_on(procs, os.getenv, "WHO") == [f"{gpu} by {os.getpid()}" for gpu in range(2)]


def test_proc_bind_pins_each_proc(spawn_procs):
    allowed = os.sched_getaffinity(0)
    cpus = [max(allowed), min(allowed)]
    procs = spawn_procs({"gpus": 2}, proc_bind=[{"cpus": str(cpu)} for cpu in cpus])
    assert run_on(procs, os.sched_getaffinity, 0) == [{cpu} for cpu in cpus]


def test_proc_bind_needs_one_entry_for_each_proc(spawn_procs):
    with pytest.raises(ValueError):
        spawn_procs({"gpus": 2}, proc_bind=[{"cpus": "0"}])


def test_spawn_checks_its_arguments_in_the_caller(spawn_procs):
    procs = spawn_procs()
    with pytest.raises(ValueError):
        procs.spawn("plain", dict)
    with pytest.raises(TypeError):
        procs.spawn("runner", Runner, colour="teal")
    with pytest.raises(TypeError):
        procs.spawn("runner", Runner, threading.Lock())
    assert procs.spawn("runner", Runner).initialized.get() is None


def test_reusing_a_name_makes_an_independent_mesh(spawn_procs):
    procs = spawn_procs()
    twins = [procs.spawn("twin", Runner, tag=tag) for tag in "ab"]
    assert [twin.get_tag.call_one().get() for twin in twins] == ["a", "b"]


def test_a_view_of_procs_spawns_on_its_members_only(spawn_procs):
    procs = spawn_procs({"gpus": 4})
    odd = procs.split(gpus=("pairs", "side"), side=2).slice(side=1).rename(pairs="odd")
    assert run_on(odd, os.getpid) == run_on(procs, os.getpid)[1::2]
    assert run_on(odd, lambda: dict(current_rank())) == [{"odd": 0}, {"odd": 1}]


def test_only_a_single_proc_has_a_host_mesh(spawn_procs):
    procs = spawn_procs({"gpus": 2})
    assert len(procs.slice(gpus=1).host_mesh) == 1
    with pytest.raises(NotImplementedError):
        _ = procs.host_mesh


def test_procs_that_an_actor_spawned_end_with_it(spawn_procs, wait_until):
    procs = spawn_procs()
    [children] = run_on(procs, lambda: this_host().spawn_procs({"gpus": 2}))
    pids = {*run_on(procs, os.getpid), *run_on(procs, run_on, children, os.getpid)[0]}
    assert len(pids) == 3
    procs.stop().get()
    wait_until(lambda: all(map(is_gone, pids)))


def test_stop_finalises_the_interpreters_and_can_be_repeated(spawn_procs, tmp_path, wait_until):
    def touch_at_exit():
        __import__("atexit").register((tmp_path / str(os.getpid())).touch)
        return os.getpid()

    procs = spawn_procs({"gpus": 2})
    pids = run_on(procs, touch_at_exit)
    assert procs.stop("done").get() is None
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == sorted(pids)
    wait_until(lambda: all(map(is_gone, pids)))
    assert procs.stop().get() is None


def test_stop_starts_without_being_awaited(spawn_procs, wait_until):
    procs = spawn_procs()
    [pid] = run_on(procs, os.getpid)
    procs.stop()
    wait_until(lambda: is_gone(pid))


def test_procs_stopped_while_starting_take_no_more_actors(spawn_procs):
    procs = spawn_procs({"gpus": 2})
    early = procs.spawn("early", Runner)
    procs.stop().get()
    with pytest.raises(SupervisionError):
        early.get_tag.call().get()
    with pytest.raises(RuntimeError):
        procs.spawn("late", Runner)


def test_async_with_stops_the_procs_for_good(spawn_procs, wait_until):
    async def main():
        async with spawn_procs() as procs:
            pid = await procs.spawn("runner", Runner).run.call_one(os.getpid)
        with pytest.raises(RuntimeError):
            async with procs:
                pass
        return pid

    pid = asyncio.run(main())
    wait_until(lambda: is_gone(pid))


def test_a_reference_can_spawn_but_not_stop(spawn_procs):
    procs = spawn_procs({"gpus": 1})
    pids = run_on(procs, os.getpid)
    for reference in (procs.slice(gpus=0), pickle.loads(pickle.dumps(procs))):
        with pytest.raises(ValueError):
            reference.stop().get()
        assert run_on(reference, os.getpid) == pids


def test_dropping_every_handle_stops_nothing():
    pickled = pickle.dumps(this_proc().spawn("runner", Runner, "alive"))
    gc.collect()
    assert pickle.loads(pickled).get_tag.call_one().get() == "alive"


def test_a_controller_is_built_once_in_the_clients_process(spawn_procs):
    def ask():
        controller = get_or_spawn_controller("registry", Runner, os.getpid()).get()
        return controller.get_tag.call_one().get(), controller.run.call_one(os.getpid).get()

    [(winner, pid)] = set(run_on(spawn_procs({"gpus": 3}), ask))
    controller = get_or_spawn_controller("registry", Unbuildable).get()
    assert (controller.sizes, controller.get_tag.call_one().get()) == ({}, winner)
    assert pid == os.getpid()


def test_a_failed_controller_is_reported_to_later_requests(wait_until):
    def request():
        return get_or_spawn_controller("unbuildable", Unbuildable).exception()

    error = wait_until(request)
    assert isinstance(error, ActorError)
    assert "no blueprint" in str(error)


def test_identifiers_survive_a_trip_through_text():
    uid = Uid.instance("trainer")
    assert (uid.label, Uid.anonymous().label, ProcId(uid).label) == ("trainer", None, "trainer")
    assert len({uid, Uid.instance("trainer"), Uid.instance(), Uid.anonymous()}) == 4
    for identifier in (uid, Uid.anonymous(), ProcId(uid)):
        assert type(identifier).from_string(str(identifier)) in {identifier}
        with pytest.raises(ValueError):
            type(identifier).from_string("not an <id")


def test_each_proc_has_its_own_id(spawn_procs):
    procs = spawn_procs({"gpus": 2})
    first, second = (run_on(procs, lambda: context().actor_instance.proc_id) for _ in range(2))
    assert first == second
    assert len({context().actor_instance.proc_id, *first}) == 3
