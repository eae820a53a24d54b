"""These tests cover spans, metrics, `monarch trace` and the history of a job that fails."""

import collections
import json
import os
import stat

import pytest

from monarch._native import Shape, Slice
from monarch.actor import ValueMesh, this_host


def read(path):
    trace = json.loads(path.read_text())
    entries = trace["traceEvents"]
    procs = {e["pid"]: e["args"]["name"].split()[0] for e in entries if e["name"] == "process_name"}
    slices = [e | {"proc": procs[e["pid"]]} for e in entries if e["ph"] == "X"]
    ends = collections.defaultdict(list)
    for each in slices:  # Perfetto drops slices that do not nest
        stack = ends[each["tid"]]
        stack[:] = [end for end in stack if end > each["ts"] + 0.01]
        assert not stack or each["ts"] + each["dur"] <= stack[-1] + 0.01
        stack.append(each["ts"] + each["dur"])
    return trace, slices


@pytest.mark.slow
def test_one_timeline_has_every_kind_of_event_and_links_calls_to_handlers(
    start_inspected, tmp_path
):
    target = start_inspected("""
        import torch, torch.distributed as dist
        from monarch import ft
        from monarch.rdma import RDMABuffer
        from monarch.spmd import setup_torch_elastic_env

        @traced
        def augment():
            with span('a "quoted" name'):
                pass

        class Worker(Actor):
            @endpoint
            async def work(self, buffer):
                augment()
                await self.fetch(buffer)
                import monarch.distributed
                dist.init_process_group("monarch")
                dist.all_reduce(torch.ones(256))

            @traced(name="fetching")
            async def fetch(self, buffer):
                await buffer.read_into(torch.empty(512))

            @concurrent_endpoint
            async def nap(self, seconds):
                await asyncio.sleep(seconds)

        def train(replica):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters())
            for step in replica.steps(3, global_batch=1, model=model, optimizer=optimizer):
                for part in step.parts:
                    model(torch.ones(1)).sum().backward()
                step.commit()

        procs = hosts.spawn_procs(name="pool", preload=["torch"])
        setup_torch_elastic_env(procs)
        workers, kept = procs.spawn("workers", Worker), torch.ones(512)
        workers.work.call(RDMABuffer(kept)).get()
        [each.get() for each in [workers.nap.call(0.05) for _ in range(3)]]
        ft.run(train, 1)
        workers.nap.broadcast(1000)
        stay()
    """)
    target.run("trace", "-o", path := tmp_path / "trace.json", "--seconds=0.2")
    trace, slices = read(path)
    seen = collections.Counter((each["proc"], each["name"]) for each in slices)
    for proc in "pool[0]", "pool[1]":
        names = "work", "augment", 'a "quoted" name', "fetching", "read", "nap (unfinished)"
        assert [seen[proc, name] for name in (*names, "nap")] == [1] * len(names) + [3]
    details = [(each["name"], each["args"]) for each in slices]
    assert ("all_reduce", {"bytes": 1024}) in details and ("read", {"bytes": 2048}) in details
    assert [args["step"] for name, args in details if name == "step"] == [0, 1, 2]

    starts = {(each["tid"], each["ts"]): each for each in slices}
    flows = collections.defaultdict(dict)
    for each in (e for e in trace["traceEvents"] if e["ph"] in "sf"):
        flows[each["id"]][each["ph"]] = starts[each["tid"], each["ts"]]
    links = [(f["s"], f["f"]) for f in flows.values() if f["f"]["name"] == "work"]
    assert [(call["name"], handler["proc"]) for call, handler in links] == [
        ("call workers.work", "pool[0]"),
        ("call workers.work", "pool[1]"),
    ]
    assert all(call["ts"] < handler["ts"] < call["ts"] + call["dur"] for call, handler in links)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_history_is_bounded_and_keeps_the_newest(start_inspected, tmp_path):
    source = """
        hosts.spawn_procs()
        for number in range(20_000):
            with span(f"é{number}" + "é" * 99):
                pass
        stay()
    """
    start_inspected(source, local=True).run("trace", "-o", path := tmp_path / "trace.json")
    assert [int(each["name"].strip("é")) for each in read(path)[1]] == [*range(3616, 20_000)]


FAILING = """
    import os
    from monarch.actor import *

    class Crasher(Actor):
        @endpoint
        def step(self, is_last):
            with span("loading"):
                print("loaded", flush=True)
            if is_last and current_rank().rank == 1:
                os.kill(os.getpid(), 9)

    crashers = this_host().spawn_procs({"gpus": 2}, name="pool").spawn("crashers", Crasher)
    for is_last in False, True:
        crashers.step.call(is_last).get()
"""


def test_a_failed_job_saves_the_last_events_of_the_dead_too(run_script, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for number in range(12):
        (logs / f"failure-20000101-000000-{number:02}.json").touch()
    result = run_script(FAILING, MONARCH_LOG_DIR=logs)
    files = sorted(logs.iterdir())
    assert result.returncode == 1 and len(files) == 10
    assert result.stderr.count(f"the job's last events are in {files[-1]}") == 1
    trace, slices = read(files[-1])
    assert [e["name"] for e in slices if e["proc"] == "pool[1]"] == [
        "__init__",
        "step",
        "loading",
        "loading",
    ]
    assert "SIGKILL during crashers.step" in trace["otherData"]["status"]["failures"][0]["summary"]
    assert {line["text"] for line in trace["otherData"]["output"]} == {"loaded"}


def test_a_folder_that_cannot_be_written_hides_no_failure(run_script, tmp_path):
    result = run_script(FAILING, MONARCH_LOG_DIR=os.devnull + "/logs")
    assert (
        result.returncode == 1 and "SIGKILL" in result.stderr and "were not saved" in result.stderr
    )


def test_spans_and_metrics_reach_opentelemetry_if_the_program_uses_it(run_script):
    result = run_script("""
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider, export
        from opentelemetry.sdk.trace import TracerProvider
        from monarch.actor import get_meter, span

        metrics.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
        trace.set_tracer_provider(TracerProvider())
        with span("loading"):
            print(trace.get_current_span().name)
        get_meter().create_counter("tokens").add(7, {"split": "train"})
        [metric] = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        print(metric.name, metric.data.data_points[0].value)
    """)
    assert result.stdout == "loading\ntokens 7\n", result.stderr


def test_a_notebook_shows_a_mesh_as_a_bounded_table_of_text():
    values = ValueMesh(Shape(["hosts", "<b>"], Slice.new_row_major([2, 2])), ["<i>", 1, 2, 3])
    table = values._repr_html_()
    assert "<th>hosts=1</th><td>2</td><td>3</td>" in table and "&lt;i&gt;" in table
    assert "<b>" not in table and "<caption>HostMesh" in this_host()._repr_html_()
    huge = ValueMesh(Shape(["a", "b"], Slice.new_row_major([300, 300])), range(90_000))
    assert huge._repr_html_().count("<td>") < 600
