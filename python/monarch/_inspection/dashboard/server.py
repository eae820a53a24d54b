"""The dashboard's server polls a job, and answers on loopback those who have its token."""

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

from monarch._inspection.client.diagnosis import SeriesDiagnoser
from monarch._inspection.client.history import HistoryReader, OutputLine
from monarch._inspection.client.job_client import JobClient, JobEnded
from monarch._inspection.client.rates import Rates
from monarch._inspection.client.snapshot import JobSnapshot, take
from monarch._inspection.dashboard import prometheus
from monarch._inspection.dashboard.database import HistoryDatabase
from monarch._inspection.dashboard.page_data import page_data
from monarch._inspection.views import status

#: One poll keeps at most so many events, the newest. Each proc has an equal share.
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


class JobPoller:
    """A poller keeps all that the dashboard serves about a job. Any thread may call it."""

    def __init__(self, job: JobClient, retention_s: float) -> None:
        self._job = job
        self._reader = HistoryReader(job)
        self._diagnoser = SeriesDiagnoser()
        self._database = HistoryDatabase(retention_s)
        self._lock = threading.RLock()
        self._lines: deque[OutputLine] = deque(maxlen=_LINES_SHOWN)
        self._shown: JobSnapshot | None = None  # the one that `page_data` is from
        self.poll()

    def poll(self) -> None:
        with self._lock:
            snapshot = take(self._job)
            share = max(EVENTS_MAX // len(snapshot.procs), 16)
            _, lines = self._reader.lines(share)
            self._database.add(snapshot, self._reader.decoded(self._reader.events(share)), lines)
            self._lines += lines
            diagnoses = self._diagnoser.diagnose(snapshot)
            self.latest = snapshot, diagnoses
            # Queries poll too, and rates over a short time would be noisy.
            if not self._shown or snapshot.time - self._shown.time > _INTERVAL_S / 2:
                rates = Rates(snapshot, self._shown)
                self.page_data = page_data(snapshot, diagnoses, rates, self._lines)
                self._shown = snapshot

    def query(self, sql: str) -> dict[str, Any]:
        with self._lock:
            self.poll()
            return self._database.query(sql)


class _DashboardServer(ThreadingHTTPServer):
    """This server's pages are all below a random token, which is the first part of the path."""

    poller: JobPoller
    token = secrets.token_urlsafe(24)

    def handle_error(self, *_: object) -> None:
        """Prints nothing, since an error here means that a browser has gone away."""


class _RequestHandler(BaseHTTPRequestHandler):
    """A handler answers one HTTP request."""

    server: _DashboardServer
    timeout = 30

    def do_GET(self) -> None:
        poller, page = self.server.poller, self._page()
        if page in _FILES:
            self._send(_FILES[page], Path(__file__).with_name(page or "page.html").read_text())
        elif page == "view":
            self._send("application/json", json.dumps(poller.page_data))
        elif page == "status":
            self._send("application/json", json.dumps(status.as_json(*poller.latest)))
        elif page == "metrics":
            self._send("text/plain; version=0.0.4", prometheus.as_text(*poller.latest))
        else:
            self._refuse(page)

    def do_POST(self) -> None:
        page = self._page()
        if page != "query":
            return self._refuse(page)
        try:
            length = int(self.headers["Content-Length"] or 0)
            if not 0 <= length <= SQL_BYTES_MAX:
                raise ValueError(f"a query may have {SQL_BYTES_MAX:,} bytes")
            found = self.server.poller.query(self.rfile.read(length).decode())
        except (ValueError, JobEnded) as error:
            return self._send("text/plain", str(error), HTTPStatus.BAD_REQUEST)
        return self._send("application/json", json.dumps(found, default=bytes.hex))

    def _page(self) -> str | None:
        """Returns the path after the token, "/" if no slash follows that, or None without it."""
        token, slash, page = self.path.partition("?")[0].removeprefix("/").partition("/")
        if not hmac.compare_digest(token.encode(), self.server.token.encode()):
            return None
        return page if slash else "/"

    def _refuse(self, page: str | None) -> None:
        if page is None:
            self._send(
                "text/plain", "Use the whole address that was printed.", HTTPStatus.FORBIDDEN
            )
        elif page == "/":
            self._send("text/plain", "", HTTPStatus.FOUND, Location=f"/{self.server.token}/")
        else:
            self._send("text/plain", "There is no such page.", HTTPStatus.NOT_FOUND)

    def _send(self, media_type: str, text: str, code: int = HTTPStatus.OK, **more: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(code)
        content = {"Content-Type": f"{media_type}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | content | more).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Logs nothing, since a request's line has the token."""


def serve(job: JobClient, port: int, retention_s: float) -> None:
    """Prints the address, and returns when the job has ended."""
    try:
        server = _DashboardServer(("127.0.0.1", port), _RequestHandler)
    except OSError:
        server = _DashboardServer(("127.0.0.1", 0), _RequestHandler)
    with server, contextlib.suppress(JobEnded):
        server.poller = JobPoller(job, retention_s)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(f"http://127.0.0.1:{server.server_port}/{server.token}/", flush=True)
        while True:
            began = time.thread_time()
            server.poller.poll()
            # A large job is polled less often, so that this takes a fifth of a core at most.
            time.sleep(max(_INTERVAL_S, 4 * (time.thread_time() - began)))
