"""The dashboard in headless Chromium, inside a network namespace that has only loopback.

MONARCH_SCREENSHOT names a file for a picture of the page.
"""

import html
import os
import re
import subprocess
import sys
from pathlib import Path

PAGE_JOB = Path(__file__).with_name("dashboard_job.py")


def render(folder, name, *flags):
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--hide-scrollbars"]
    browser += [f"--user-data-dir={folder}/profile", "--virtual-time-budget=1500", *flags]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    env = os.environ | {"BROWSER_COMMAND": "\n".join(browser), "LOADER_NAME": name}
    env["MONARCH_KEY_FILE"] = str(folder / "key")
    (folder / "train.py").write_text(PAGE_JOB.read_text())
    done = subprocess.run(
        [*isolated, sys.executable, "train.py"], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return (folder / "page.html").read_text()


def test_the_page_shows_health_training_failures_and_logs_as_text(tmp_path):
    name = "<img src=x onerror=alert(1)>"
    page = render(tmp_path, name, "--dump-dom")
    assert "<img" not in re.sub(r'title="[^"]*"', "", page[page.index("<body") :])
    assert page.count(html.escape(name)) >= 3  # in the mesh's title, the actors and the logs
    assert re.findall(r'class="cell (stuck|slow)"[^>]*>(\d+)', page) == [
        ("slow", "5"),
        ("stuck", "11"),
    ]
    assert "2 problems" in page and "was killed by SIGKILL" in page
    assert len(re.search(r'class="curve" points="([^"]*)"', page)[1].split()) > 50
    assert 0 < float(re.search(r"goodput</span><b[^>]*>([\d.]+)%", page)[1]) < 100


def test_the_page_can_be_photographed(tmp_path):
    path = Path(os.environ.get("MONARCH_SCREENSHOT") or tmp_path / "page.png").resolve()
    render(tmp_path, "loaders", f"--screenshot={path}", "--window-size=1280,1000")
    assert path.read_bytes().startswith(b"\x89PNG") and path.stat().st_size > 50_000
