"""The examples in the README and under docs/ run, and print what the page says they print."""

import ast
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A python block and, if nothing but blank lines comes between, the block with its output: `text`
# for a script that succeeds, and `stderr` for one that ends in a fatal failure.
EXAMPLE = re.compile(
    r"^```python\n(?P<source>.*?)^```\n(?:\n*```(?P<kind>text|stderr)\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)
PLACES = re.compile(r'File ".*", line \d+|\(\S+, pid \d+\)|failure-[\d-]+')


def examples():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for match in EXAMPLE.finditer(text):
            line = text.count("\n", 0, match.start()) + 1
            yield pytest.param(*match.group("source", "kind", "output"), id=f"{page.name}:{line}")


def _assert_imports_exist(source):
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    for node in imports:
        if node.module.startswith("monarch"):
            module = importlib.import_module(node.module)
            assert all(hasattr(module, name.name) for name in node.names)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "kind", "output"), list(examples()))
def test_an_example_runs_and_prints_what_its_page_shows(run_script, tmp_path, source, kind, output):
    if source.startswith("# On a cluster:"):
        return _assert_imports_exist(source)
    result = run_script(source, cwd=tmp_path)
    assert result.returncode == (1 if kind == "stderr" else 0), result.stderr
    if kind == "text":
        assert result.stdout == output
    elif kind == "stderr":
        assert PLACES.sub("", result.stderr) == PLACES.sub("", output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_is_missed(page):
    text = page.read_text(encoding="utf-8")
    assert len(EXAMPLE.findall(text)) == text.count("```py")


@pytest.mark.parametrize(
    "module",
    [
        "",
        *[
            ".actor",
            ".config",
            ".distributed",
            ".ft",
            ".job",
            ".parallel",
            ".rdma",
            ".spmd",
            ".tensor_engine",
            ".testing",
        ],
    ],
)
def test_the_reference_has_every_public_name(module):
    others = "README", "architecture", "compatibility", "performance", "tutorial"
    pages = [page for page in PAGES if page.stem not in others]
    words = {word for page in pages for word in re.findall(r"\w+", page.read_text("utf-8"))}
    assert set(importlib.import_module(f"monarch{module}").__all__) <= words
