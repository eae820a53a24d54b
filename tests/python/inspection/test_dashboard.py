"""These tests cover the dashboard's server, its Prometheus page and its SQL."""

import http.client
import json
import re
import subprocess
from urllib.parse import urlsplit

from hosts import PATIENCE_S
from prometheus_client.parser import text_string_to_metric_families

COUNTING = """
    tokens = get_meter().create_counter("tokens.seen")

    class Counter(Actor):
        @endpoint
        def count(self, fails):
            with span("counting"):
                tokens.add(5, {"split": 'a "b"\\n'})
                get_meter().create_histogram("sizes").record(3)
                get_meter().create_gauge("level").set(float("inf"))
                print("counted")
            assert not fails

    counters = hosts.spawn_procs({"gpus": 2}, name="pool").spawn("counters", Counter)
    for fails in False, False, True:
        counters.count.call(fails).exception()
"""


def fetch(url, method="GET"):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=PATIENCE_S)
    connection.request(method, parts.path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_it_needs_its_token_serves_prometheus_and_ends_with_the_job(start_inspected):
    target = start_inspected(COUNTING + "    stay()")
    with subprocess.Popen(
        target.command("dashboard", "--port=0"), stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().strip()
            base, token = re.fullmatch(r"(http://127\.0\.0\.1:\d+)/([\w-]{32})/", url).groups()
            for path in "/", "/status", f"/{token[:-1]}/view", "//metrics":
                assert fetch(base + path)[0] == fetch(base + path, "POST")[0] == 403
            assert fetch(url + "../server.py")[0] == 404
            assert not re.search(r"(src|href)=\"(?!page\.|data:)", fetch(url)[1])
            assert json.loads(fetch(url + "status")[1])["job"]["pid"] == target.pid
            [_, pool] = json.loads(fetch(url + "view")[1])["meshes"]
            assert [cell["rank"] for cell in pool["cells"]] == [0, 1, 2, 3]
            families = text_string_to_metric_families(fetch(url + "metrics")[1])
            samples = [each for family in families for each in family.samples]
        finally:
            target.job.process.kill()
        assert server.wait(PATIENCE_S) == 0

    def values(name, **labels):
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    assert values("monarch_calls_total", endpoint="count") == [3] * 4
    assert values("monarch_errors_total", endpoint="count", rank="3") == [1]
    assert values("tokens_seen", split='a "b"\n') == [15] * 4 and values("sizes_sum") == [9] * 4


def test_a_job_starts_it_and_answers_sql(start_inspected):
    source = """
    from monarch.job import LocalJob
    assert LocalJob().state(None).query_engine_client is None
    state = LocalJob().enable_telemetry(include_dashboard=True, dashboard_port=0).state(None)
    assert state.dashboard_url and state.admin_url and state.telemetry_url
    """
    queries = """
    def rows(sql):
        return [tuple(row.values()) for row in state.query_engine_client.query(sql)["rows"]]

    assert rows("SELECT count(*), sum(failed) FROM messages WHERE endpoint = 'count'") == [(6, 2)]
    assert rows("SELECT count(*) FROM sent_messages JOIN messages USING (id)") == [(6,)]
    assert rows("SELECT name, rank FROM actors") == [("counters", 0), ("counters", 1)]
    assert rows("SELECT sizes FROM meshes WHERE name = 'pool'") == [('{"gpus": 2}',)]
    assert rows("SELECT max(value) FROM metric_sums") == [(15,)]
    assert rows("SELECT max(count), max(max) FROM metric_histograms") == [(3, 3)]
    assert rows("SELECT count(*) FROM span_events WHERE name = 'counting'") == [(12,)]
    assert rows("SELECT count(*) FROM message_status_events WHERE status = 'failed'") == [(2,)]
    assert rows("SELECT DISTINCT text FROM events") == [("counted",)]
    counters.stop().get()
    statuses = rows("SELECT status FROM actor_status_events WHERE rank = 1")
    assert statuses == [("created",), ("stopped",)]
    for sql in "DROP TABLE spans", "ATTACH 'stolen.db' AS other", "SELEC 1", "SELECT 1; SELECT 2":
        try:
            rows(sql)
        except ValueError as error:
            print(error)
    print("ready")
    """
    target = start_inspected(source + COUNTING + queries, local=True)
    assert target.job.wait() == 0 and target.job.stdout.count("the query failed") == 4
    assert target.job.stdout.count("only SELECT is allowed") == 2
    assert not (target.job.folder / "stolen.db").exists()
