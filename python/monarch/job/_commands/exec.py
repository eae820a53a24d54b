"""This module runs a command on hosts, in procs that last as long as it does."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO

from monarch.actor import Channel, Future, HostMesh, Point, SupervisionError
from monarch.job._commands.runner import CommandRunner, HostCommand, Streams

#: Opens the files for the stdout and stderr of the command at one point.
OutputFiles = Callable[[Point], contextlib.AbstractContextManager[Sequence[BinaryIO]]]
_Path = str | os.PathLike[str]


def exec_command(
    host_mesh: HostMesh,
    cmd: Sequence[_Path],
    env: Mapping[str, str] | None = None,
    workdir: _Path | None = None,
    output_dir: _Path | None = None,
    rank: int | None = None,
    point: Mapping[str, int] | None = None,
    per_host: Mapping[str, int] | None = None,
) -> Future[int]:
    """Runs `cmd` at each point of the hosts and `per_host`, or only at `rank` or `point`.

    The future gives the highest exit status. `output_dir` is on the caller's machine.
    """
    if isinstance(cmd, str | bytes | os.PathLike):
        raise TypeError(f'cmd takes a list of words, such as ["sh", "-c", {os.fspath(cmd)!r}]')
    if not cmd:
        raise ValueError("cmd is empty")
    words = [os.fspath(word) for word in cmd]
    command = HostCommand(words, dict(env or {}), None if workdir is None else os.fspath(workdir))
    points = points_of(host_mesh, per_host, rank, point)
    output_files = None
    if output_dir is not None:
        output_files = files_in(os.path.abspath(output_dir), several=len(points) > 1)
    return start_command(host_mesh, command, points, output_files)


def points_of(
    hosts: HostMesh,
    per_host: Mapping[str, int] | None,
    rank: int | None,
    point: Mapping[str, int] | None,
) -> list[Point]:
    """Returns the points of `hosts` and `per_host` that `rank` or `point` selects, or all."""
    extent = hosts._extent_with(per_host or {})
    if rank is not None and point is not None:
        raise ValueError("give either rank or point")
    if rank is not None and not 0 <= rank < extent.nelements:
        raise ValueError(f"rank {rank} lies outside {extent}")
    fixed = dict(point or {}) if rank is None else dict(Point(rank, extent).items())
    for label, index in fixed.items():
        if label not in extent or not 0 <= index < extent[label]:
            raise ValueError(f"{label}={index} lies outside {extent}")
    return [Point(each, extent) for each in extent.region.as_shape().index(**fixed).ranks()]


def files_in(folder: str, several: bool) -> OutputFiles:
    """Puts the output in `folder`, with a subfolder for each point if there are `several`."""
    if several and "$SUBDIR" not in folder:
        folder = os.path.join(folder, "$SUBDIR")

    @contextlib.contextmanager
    def output_files(point: Point) -> Iterator[Sequence[BinaryIO]]:
        own = folder.replace("$SUBDIR", "_".join(f"{k}_{i}" for k, i in point.items()))
        os.makedirs(own, exist_ok=True)
        with open(f"{own}/stdout.txt", "wb") as out, open(f"{own}/stderr.txt", "wb") as errors:
            yield out, errors

    return output_files


def start_command(
    hosts: HostMesh, command: HostCommand, points: list[Point], output_files: OutputFiles | None
) -> Future[int]:
    """Runs `command` at each point. Without `output_files`, its output is shown as any proc's."""
    first, last = points[0], points[-1]
    ranges = {label: slice(first[label], last[label] + 1) for label in first}
    per_host = {
        label: last[label] - first[label] + 1 for label in first if label not in hosts.extent
    }
    procs = hosts.slice(**{k: ranges[k] for k in hosts.extent}).spawn_procs(per_host, name="exec")
    runners = procs.spawn("runners", CommandRunner)
    port, receiver = Channel[int].open(once=True)
    port.return_undeliverable = False

    async def run_at(point: Point) -> int:
        runner = runners.slice(**{label: point[label] - first[label] for label in point})
        position = {f"MONARCH_RANK_{label}": str(index) for label, index in point.items()}
        position |= {f"MONARCH_SIZE_{label}": str(size) for label, size in point.extent.items()}
        own = dataclasses.replace(command, env={**position, **command.env})
        streams = Streams.PIPED_OUTPUT if output_files else Streams.INHERITED
        with output_files(point) if output_files else contextlib.nullcontext(()) as files:
            await runner.start.call_one(own, streams)
            while not isinstance(answer := await runner.read.call_one(), int):
                write_output(answer, files)
        return answer

    async def run_all() -> int:
        async with procs:
            return max(await asyncio.gather(*map(run_at, points)))

    def run() -> None:
        try:
            answer = functools.partial(port.send, asyncio.run(run_all()))
        except Exception as error:
            answer = functools.partial(port.exception, error)
        with contextlib.suppress(SupervisionError):  # the caller has ended
            answer()

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="monarch-exec", daemon=True).start()
    return receiver.recv()


def write_output(chunks: list[tuple[int, bytes]], files: Sequence[BinaryIO]) -> None:
    for index, data in chunks:
        files[index].write(data)
        files[index].flush()
