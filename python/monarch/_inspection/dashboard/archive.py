"""A job's history in SQLite, in memory."""

import json
import sqlite3
import time
from collections.abc import Iterable
from typing import Any

from monarch._inspection.client.history import Event, Line
from monarch._inspection.client.snapshot import JobSnapshot

#: Past these, a table loses its oldest rows, and a query fails.
ROWS_MAX, RESULT_ROWS_MAX, QUERY_S_MAX = 200_000, 100_000, 10

_PLACE = "timestamp_us, mesh, rank"
_METRIC = f"{_PLACE}, name, attributes, value"
_TABLES = {
    "meshes": "timestamp_us, name, sizes",
    "actors": f"{_PLACE}, id, name, host, pid",
    "actor_status_events": f"{_PLACE}, actor_id, actor, status",
    "messages": f"{_PLACE}, id, actor_id, actor, endpoint, duration_us, failed",
    "sent_messages": f"{_PLACE}, id, sender_id, actor_id, endpoint, duration_us, failed",
    "spans": f"{_PLACE}, actor_id, kind, name, number, duration_us, failed",
    "events": f"{_PLACE}, stream, text",
    "metric_gauges": _METRIC,
    "metric_sums": _METRIC,
    "metric_histograms": f"{_METRIC}, count, min, max",
}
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
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, 31, 33}  # and functions, and recursion


class Archive:
    """One thread at a time."""

    def __init__(self, retention_s: float) -> None:
        self._retention_s = retention_s
        self._db = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0)
        for name, columns in _TABLES.items():
            self._db.execute(f"CREATE TABLE {name} ({columns})")
            self._db.execute(f"CREATE INDEX {name}_by_time ON {name} (timestamp_us)")
        for name, select in _VIEWS.items():
            self._db.execute(f"CREATE VIEW {name} AS {select}")
        self._metrics: dict[object, object] = {}  # as they were last stored

    def add(self, picture: JobSnapshot, events: Iterable[Event], lines: Iterable[Line]) -> None:
        rows: dict[str, list[tuple[Any, ...]]] = {name: [] for name in _TABLES}
        for event in events:
            table, *values = _row_of(event)
            rows[table].append((round(event.began_us), event.mesh, event.rank, *values))
            if event.name == "__init__":
                born = event.actor, event.actor_name, "created"
                rows["actor_status_events"].append(
                    (round(event.began_us), event.mesh, event.rank, *born)
                )
        for line in lines:
            stream = "stderr" if line.is_error else "stdout"
            rows["events"].append((round(line.time * 1e6), line.mesh, line.rank, stream, line.text))
        self._add_present(picture, rows)
        with self._db:
            for table, own in rows.items():
                if table in ("meshes", "actors"):
                    self._db.execute(f"DELETE FROM {table}")
                else:
                    self._trim(table, (picture.time - self._retention_s) * 1e6)
                marks = ", ".join("?" * len(_TABLES[table].split(",")))
                self._db.executemany(f"INSERT INTO {table} VALUES ({marks})", own)

    def _add_present(self, picture: JobSnapshot, rows: dict[str, list[tuple[Any, ...]]]) -> None:
        now_us, stored = round(picture.time * 1e6), {}
        for mesh in picture.meshes.values():
            sizes = json.dumps(dict(zip(mesh["labels"], mesh["sizes"], strict=True)))
            rows["meshes"].append((round(mesh["at"] * 1e6), mesh["name"], sizes))
        for proc in picture.procs:
            place, host = (now_us, proc.mesh, proc.rank), picture.hosts[proc.host].name
            rows["actors"] += ((*place, a["id"], a["name"], host, proc.pid) for a in proc.actors)
            for each in proc.program.get("metrics", ()):
                key = proc.mesh, proc.rank, each["name"], json.dumps(each["attributes"])
                stored[key] = each["count"]
                more = (
                    each[name] for name in ("count", "min", "max") if each["kind"] == "histogram"
                )
                if self._metrics.get(key) != each["count"]:
                    rows[f"metric_{each['kind']}s"].append(
                        (now_us, *key, float(each["value"]), *more)
                    )
        self._metrics = stored  # type: ignore[assignment]

    def _trim(self, table: str, oldest_us: float) -> None:
        self._db.execute(f"DELETE FROM {table} WHERE timestamp_us < ?", [oldest_us])
        self._db.execute(
            f"DELETE FROM {table} WHERE rowid <= (SELECT max(rowid) FROM {table}) - ?", [ROWS_MAX]
        )

    def query(self, sql: str) -> dict[str, Any]:
        """It can only read. Raises `ValueError` with the cause."""
        deadline = time.monotonic() + QUERY_S_MAX
        self._db.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
        )
        self._db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        try:
            cursor = self._db.execute(sql)
            found = cursor.fetchmany(RESULT_ROWS_MAX + 1)
            columns = [each[0] for each in cursor.description or ()]
            cursor.close()
        except (sqlite3.Error, sqlite3.Warning, MemoryError) as error:
            causes = {
                "interrupted": f"it took over {QUERY_S_MAX} s",
                "not authorized": "only SELECT is allowed",
            }
            raise ValueError(f"the query failed: {causes.get(str(error), error)}") from None
        finally:
            self._db.set_authorizer(lambda *_: sqlite3.SQLITE_OK)
            self._db.set_progress_handler(None, 0)
        if len(found) > RESULT_ROWS_MAX:
            raise ValueError(f"the query gives over {RESULT_ROWS_MAX:,} rows: add a LIMIT")
        if len({*columns}) < len(columns):
            raise ValueError(f"the query gives the columns {columns}: name them apart with AS")
        return {"columns": columns, "rows": [dict(zip(columns, row, strict=True)) for row in found]}


def _row_of(event: Event) -> tuple[Any, ...]:
    end = round(event.took_us), event.failed
    if event.activity == "handler":
        return "messages", event.call, event.actor, event.actor_name, event.name, *end
    if event.activity == "call":
        return "sent_messages", event.call, event.actor, event.other, event.name, *end
    if event.activity == "ending":
        return (
            "actor_status_events",
            event.actor,
            event.actor_name,
            "failed" if event.failed else "stopped",
        )
    return "spans", event.actor, event.activity, event.name, event.other, *end
