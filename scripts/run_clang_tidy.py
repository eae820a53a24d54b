"""Runs clang-tidy on the given sources, and remembers each result.

A result stands until the source, a header that it includes, its flags, .clang-tidy or clang-tidy
changes. The cache is shared between checkouts, so nothing in it names the checkout's path.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monarch-cpp/clang-tidy"
# For sources that belong to a project of their own, as the examples do.
DEFAULT_COMMAND = [os.environ.get("CXX", "c++"), "-std=c++20", f"-I{ROOT / 'cpp'}"]
FINDING_START = re.compile(r"^(?=\S.*:\d+:\d+: (?:error|warning): )", re.MULTILINE)


def read_commands(build: Path) -> dict[Path, list[str]]:
    """Each source's compiler, and the flags that change how it is parsed."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        flags = [
            word
            for previous, word in zip(["", *words], words, strict=False)
            if word.startswith(("-D", "-I", "-isystem", "-std")) or previous == "-isystem"
        ]
        for source in sources_in(Path(entry["file"])):
            commands[source.resolve()] = [compiler, *flags]
    return commands


def sources_in(unit: Path) -> list[Path]:
    """Returns the sources that a unity build's file includes, or any other file by itself."""
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'^#include "(.*)"$', unit.read_text(), re.MULTILINE)]


def portable(text: str) -> str:
    return text.replace(f"{ROOT}/", "")


@functools.cache
def digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def cache_entry(source: Path, command: list[str], version: str) -> Path | None:
    """None if the source's headers cannot be listed."""
    rule = subprocess.run([*command, "-M", "-MT", "rule", source], capture_output=True, text=True)
    if rule.returncode != 0:
        return None
    inputs = shlex.split(rule.stdout.replace("\\\n", " "))[1:]
    inputs += [str(ROOT / ".clang-tidy"), __file__]
    parts = [version, *command, *(f"{path} {digest(path)}" for path in inputs)]
    return CACHE / hashlib.sha256(portable("\n".join(parts)).encode()).hexdigest()


def check(source: Path, command: list[str], version: str) -> str:
    """The findings in `source` and its headers; empty if there are none."""
    entry = cache_entry(source, command, version)
    if entry and entry.exists():
        return entry.read_text()
    print(portable(f"clang-tidy {source}\n"), end="", flush=True)
    tidy = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(source)]
    result = subprocess.run([*tidy, "--", *command[1:]], capture_output=True, text=True)
    if result.returncode != 0 and not (result.returncode == 1 and result.stdout):
        return f"{source}: clang-tidy ended with status {result.returncode}\n{result.stderr}"
    findings = portable(result.stdout)
    digest.cache_clear()  # a file that was edited during the run must not get this result
    if entry and entry == cache_entry(source, command, version):
        partial = entry.with_suffix(f".{os.getpid()}")
        partial.write_text(findings)
        partial.replace(entry)
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the directory of compile_commands.json")
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()

    commands = read_commands(arguments.build)
    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    sources = sorted({source.resolve() for source in arguments.sources})
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outputs = pool.map(lambda s: check(s, commands.get(s, DEFAULT_COMMAND), version), sources)
        # A finding in a header comes once from each source that includes it.
        findings = {text for output in outputs for text in FINDING_START.split(output) if text}
    print(*sorted(findings), sep="", end="")
    print(f"clang-tidy: {len(findings)} findings in {len(sources)} sources")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
