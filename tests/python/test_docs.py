"""The examples in the README and under docs/ run, and print what the page says they print."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A python block and, if nothing but blank lines comes between, the text block with its output.
EXAMPLE = re.compile(
    r"^```python\n(?P<source>.*?)^```\n(?:\n*```text\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)


def examples():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for match in EXAMPLE.finditer(text):
            line = text.count("\n", 0, match.start()) + 1
            yield pytest.param(match["source"], match["output"], id=f"{page.name}:{line}")


@pytest.mark.parametrize(("source", "output"), list(examples()))
def test_an_example_runs_and_prints_what_its_page_shows(run_script, source, output):
    result = run_script(source)
    assert result.returncode == 0, result.stderr
    if output is not None:
        assert result.stdout == output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_missed(page):
    text = page.read_text(encoding="utf-8")
    assert len(EXAMPLE.findall(text)) == text.count("```py")


@pytest.mark.parametrize("module", ["monarch", "monarch.actor", "monarch.config", "monarch.spmd"])
def test_the_reference_has_every_public_name(module):
    pages = [ROOT / "docs" / "api.md", ROOT / "docs" / "configuration.md"]
    words = {word for page in pages for word in re.findall(r"\w+", page.read_text("utf-8"))}
    assert set(importlib.import_module(module).__all__) <= words
