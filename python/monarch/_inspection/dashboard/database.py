"""`HistoryDatabase` keeps a job's history in SQLite, in memory, for users' queries."""

import json
import sqlite3
import time
from collections.abc import Iterable, Sequence
from typing import Any

from monarch._inspection.client.history import Event, OutputLine
from monarch._inspection.client.kinds import EventKind
from monarch._inspection.client.snapshot import JobSnapshot

#: A table with more rows loses its oldest.
ROWS_MAX = 200_000
#: A query that gives more rows, or takes longer, fails.
RESULT_ROWS_MAX, QUERY_S_MAX = 100_000, 10

_COMMON = "timestamp_us, mesh, rank"
_METRIC = f"{_COMMON}, name, attributes, value"
_TABLES = {
    "meshes": "timestamp_us, name, sizes",
    "actors": f"{_COMMON}, id, name, host, pid",
    "actor_status_events": f"{_COMMON}, actor_id, actor, status",
    "messages": f"{_COMMON}, id, actor_id, actor, endpoint, duration_us, failed",
    "sent_messages": f"{_COMMON}, id, sender_id, actor_id, endpoint, duration_us, failed",
    "spans": f"{_COMMON}, actor_id, kind, name, number, duration_us, failed",
    "events": f"{_COMMON}, stream, text",
    "metric_gauges": _METRIC,
    "metric_sums": _METRIC,
    "metric_histograms": f"{_METRIC}, count, min, max",
}
# These tables show only the latest snapshot.
_REPLACED_TABLES = "meshes", "actors"
_VIEWS = {
    "message_status_events": (
        "SELECT timestamp_us, mesh, rank, id AS message_id, 'active' AS status FROM messages "
        "UNION ALL SELECT timestamp_us + duration_us, mesh, rank, id, "
        "CASE WHEN failed THEN 'failed' ELSE 'complete' END FROM messages"
    ),
    "span_events": (
        "SELECT timestamp_us, mesh, rank, name, 'enter' AS event FROM spans UNION ALL "
        "SELECT timestamp_us + duration_us, mesh, rank, name, 'exit' FROM spans"
    ),
}
_SQLITE_FUNCTION, _SQLITE_RECURSIVE = 31, 33
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, _SQLITE_FUNCTION, _SQLITE_RECURSIVE}

#: These are new rows, by table.
_Rows = dict[str, list[Sequence[object]]]


class HistoryDatabase:
    """This database has the tables of docs/inspecting.md. Only one thread may use it at a time."""

    def __init__(self, retention_s: float) -> None:
        self._retention_s = retention_s
        self._db = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0)
        for name, columns in _TABLES.items():
            self._db.execute(f"CREATE TABLE {name} ({columns})")
            self._db.execute(f"CREATE INDEX {name}_by_time ON {name} (timestamp_us)")
        for name, select in _VIEWS.items():
            self._db.execute(f"CREATE VIEW {name} AS {select}")
        # A metric gets a new row only if its count of updates has changed.
        self._update_counts: dict[object, int] = {}

    def add(
        self, snapshot: JobSnapshot, events: Iterable[Event], lines: Iterable[OutputLine]
    ) -> None:
        rows: _Rows = {name: [] for name in _TABLES}
        for event in events:
            _add_event(event, rows)
        for line in lines:
            stream = "stderr" if line.is_error else "stdout"
            rows["events"].append((round(line.time * 1e6), line.mesh, line.rank, stream, line.text))
        self._add_snapshot(snapshot, rows)
        with self._db:
            for table, new_rows in rows.items():
                if table in _REPLACED_TABLES:
                    self._db.execute(f"DELETE FROM {table}")
                else:
                    self._trim(table, (snapshot.time - self._retention_s) * 1e6)
                placeholders = ", ".join("?" * len(_TABLES[table].split(",")))
                self._db.executemany(f"INSERT INTO {table} VALUES ({placeholders})", new_rows)

    def _add_snapshot(self, snapshot: JobSnapshot, rows: _Rows) -> None:
        now_us = round(snapshot.time * 1e6)
        update_counts: dict[object, int] = {}
        for mesh in snapshot.meshes.values():
            sizes = json.dumps(dict(zip(mesh["labels"], mesh["sizes"], strict=True)))
            rows["meshes"].append((round(mesh["at"] * 1e6), mesh["name"], sizes))
        for proc in snapshot.procs:
            common = now_us, proc.mesh, proc.rank
            host = snapshot.hosts[proc.host].name
            for actor in proc.actors:
                rows["actors"].append((*common, actor["id"], actor["name"], host, proc.pid))
            for metric in proc.program.get("metrics", ()):
                key = proc.mesh, proc.rank, metric["name"], json.dumps(metric["attributes"])
                update_counts[key] = metric["count"]
                if self._update_counts.get(key) == metric["count"]:
                    continue
                row = [now_us, *key, float(metric["value"])]
                if metric["kind"] == "histogram":
                    row += metric["count"], metric["min"], metric["max"]
                rows[f"metric_{metric['kind']}s"].append(row)
        self._update_counts = update_counts

    def _trim(self, table: str, oldest_us: float) -> None:
        self._db.execute(f"DELETE FROM {table} WHERE timestamp_us < ?", [oldest_us])
        self._db.execute(
            f"DELETE FROM {table} WHERE rowid <= (SELECT max(rowid) FROM {table}) - ?", [ROWS_MAX]
        )

    def query(self, sql: str) -> dict[str, Any]:
        """Runs a query, which can only read. If it fails, raises `ValueError` with the cause."""
        deadline = time.monotonic() + QUERY_S_MAX
        denied_actions = []

        def authorize(action: int, *_: object) -> int:
            if action in _READING:
                return sqlite3.SQLITE_OK
            denied_actions.append(action)
            return sqlite3.SQLITE_DENY

        self._db.set_authorizer(authorize)
        self._db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        try:
            cursor = self._db.execute(sql)
            found = cursor.fetchmany(RESULT_ROWS_MAX + 1)
            columns = [each[0] for each in cursor.description or ()]
            cursor.close()
        except (sqlite3.Error, sqlite3.Warning, MemoryError) as error:
            cause = str(error)
            if denied_actions:
                cause = "only SELECT is allowed"
            elif time.monotonic() > deadline:
                cause = f"it took over {QUERY_S_MAX} s"
            raise ValueError(f"the query failed: {cause}") from None
        finally:
            self._db.set_authorizer(lambda *_: sqlite3.SQLITE_OK)
            self._db.set_progress_handler(None, 0)
        if len(found) > RESULT_ROWS_MAX:
            raise ValueError(f"the query gives over {RESULT_ROWS_MAX:,} rows: add a LIMIT")
        if len({*columns}) < len(columns):
            raise ValueError(f"the query gives the columns {columns}: name them apart with AS")
        return {"columns": columns, "rows": [dict(zip(columns, row, strict=True)) for row in found]}


def _add_event(event: Event, rows: _Rows) -> None:
    common = round(event.began_us), event.mesh, event.rank
    actor = event.actor, event.actor_name
    outcome = round(event.took_us), event.failed
    if event.activity is EventKind.HANDLER:
        rows["messages"].append((*common, event.call, *actor, event.name, *outcome))
    elif event.activity is EventKind.CALL:
        call = event.call, event.actor, event.other, event.name
        rows["sent_messages"].append((*common, *call, *outcome))
    elif event.activity is EventKind.ENDING:
        status = "failed" if event.failed else "stopped"
        rows["actor_status_events"].append((*common, *actor, status))
    else:
        span = event.actor, event.activity.value, event.name, event.other
        rows["spans"].append((*common, *span, *outcome))
    if event.name == "__init__":
        rows["actor_status_events"].append((*common, *actor, "created"))
