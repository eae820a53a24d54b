"""Watches a job, and serves what it sees on loopback to those who have the token."""

import contextlib
import hmac
import json
import secrets
import threading
import time
from collections import deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from monarch._inspection.client import snapshot
from monarch._inspection.client.diagnosis import Watch
from monarch._inspection.client.history import Line, Reader
from monarch._inspection.client.probe import Job, JobEnded
from monarch._inspection.client.rates import Rates
from monarch._inspection.dashboard import prometheus
from monarch._inspection.dashboard.archive import Archive
from monarch._inspection.dashboard.view import view
from monarch._inspection.views import status as _status

#: Of one look, the newest events are kept. Each proc has an equal share.
EVENTS_MAX = 20_000
SQL_BYTES_MAX = 1 << 20
_INTERVAL_S = 1.0
_LINES_SHOWN = 300
_FILES = {"": "text/html", "page.js": "text/javascript", "page.css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


class Observer:
    def __init__(self, job: Job, retention_s: float) -> None:
        self._job, self._reader, self._watch = job, Reader(job), Watch()
        self._archive, self._lock = Archive(retention_s), threading.RLock()
        self._lines: deque[Line] = deque(maxlen=_LINES_SHOWN)
        self._earlier: snapshot.JobSnapshot | None = None
        self.look()

    def look(self) -> None:
        with self._lock:
            picture = snapshot.take(self._job)
            share = max(EVENTS_MAX // len(picture.procs), 16)
            lines = self._reader.lines(share)[1]
            self._archive.add(picture, self._reader.decoded(self._reader.events(share)), lines)
            self._lines += lines
            self.seen = picture, self._watch.diagnose(picture)
            if not self._earlier or picture.time - self._earlier.time > _INTERVAL_S / 2:
                self.view = view(*self.seen, Rates(picture, self._earlier), self._lines)
                self._earlier = picture

    def query(self, sql: str) -> dict[str, Any]:
        with self._lock:
            self.look()
            return self._archive.query(sql)


class _Server(ThreadingHTTPServer):
    observer: Observer
    token = secrets.token_urlsafe(24)

    def handle_error(self, *_: object) -> None:
        """A browser has gone away."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def do_GET(self) -> None:
        observer, page = self.server.observer, self._page()
        if page in _FILES:
            self._send(_FILES[page], Path(__file__).with_name(page or "page.html").read_text())
        elif page == "view":
            self._send("application/json", json.dumps(observer.view))
        elif page == "status":
            self._send("application/json", json.dumps(_status.as_json(*observer.seen)))
        elif page == "metrics":
            self._send("text/plain; version=0.0.4", prometheus.as_text(*observer.seen))
        else:
            self._refuse(page)

    def do_POST(self) -> None:
        if (page := self._page()) != "query":
            return self._refuse(page)
        try:
            if not 0 <= (length := int(self.headers["Content-Length"] or 0)) <= SQL_BYTES_MAX:
                raise ValueError(f"a query may have {SQL_BYTES_MAX:,} bytes")
            found = self.server.observer.query(self.rfile.read(length).decode())
        except (ValueError, JobEnded) as error:
            return self._send("text/plain", str(error), HTTPStatus.BAD_REQUEST)
        return self._send("application/json", json.dumps(found, default=bytes.hex))

    def _page(self) -> str | None:
        """None without the token."""
        token, slash, page = self.path.partition("?")[0].removeprefix("/").partition("/")
        is_right = hmac.compare_digest(token.encode(), self.server.token.encode())
        return (page if slash else "/") if is_right else None

    def _refuse(self, page: str | None) -> None:
        if page is None:
            self._send(
                "text/plain", "Use the whole address that was printed.", HTTPStatus.FORBIDDEN
            )
        elif page == "/":
            self._send("text/plain", "", HTTPStatus.FOUND, Location=f"/{self.server.token}/")
        else:
            self._send("text/plain", "There is no such page.", HTTPStatus.NOT_FOUND)

    def _send(self, kind: str, text: str, status: int = HTTPStatus.OK, **more: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | own | more).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """A request's line has the token."""


def serve(job: Job, port: int, retention_s: float) -> None:
    """Prints the address, and returns when the job has ended."""
    try:
        server = _Server(("127.0.0.1", port), _Handler)
    except OSError:
        server = _Server(("127.0.0.1", 0), _Handler)
    with server, contextlib.suppress(JobEnded):
        server.observer = Observer(job, retention_s)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(f"http://127.0.0.1:{server.server_port}/{server.token}/", flush=True)
        while True:
            began = time.thread_time()
            server.observer.look()
            # A large job is looked at less often, so that this takes a fifth of a core at most.
            time.sleep(max(_INTERVAL_S, 4 * (time.thread_time() - began)))
