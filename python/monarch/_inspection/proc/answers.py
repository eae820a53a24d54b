"""This module gives the Python side's answers to an inspection, on the root actor's thread."""

import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from monarch._base.frames import innermost, outwards, peek
from monarch._inspection.protocol import DebugOrder, Question
from monarch._runtime import process
from monarch._runtime.telemetry import meter
from monarch._runtime.telemetry.status import other_groups, reporters
from monarch._torch import c10d_status

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task

#: A location is the file, the line and the function of one frame.
Location = tuple[str, int, str]


def answer(text: str) -> str:
    """Takes a question and returns its answer, both as JSON."""
    try:
        arguments = json.loads(text)
        question = Question(arguments.pop("ask"))
        return json.dumps(_ANSWERS[question](**arguments), default=str)
    except Exception as error:  # a question must never harm the job
        return json.dumps({"error": repr(error)})


def _status() -> dict[str, Any]:
    status = {name: report() for name, report in list(reporters.items())}
    status["metrics"] = meter.readings()
    status["torch_groups"] = list(_torch_groups())
    status["sleepers"] = list(_sleeping_threads())
    cuda: Any = sys.modules.get("torch.cuda")
    if hasattr(cuda, "is_initialized") and cuda.is_initialized():  # it may be half imported
        status["gpu_bytes"] = sum(map(cuda.memory_reserved, range(cuda.device_count())))
    return status


_last_operation_counts: dict[str, int] = {}  # of each gloo group, at the previous question


def _torch_groups() -> Iterator[dict[str, Any]]:
    """Describes each process group of another backend than ours.

    "operations" counts all that it has begun, and "begun" only the collectives, if that is known.
    """
    groups = dict(other_groups)
    master = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    for entry in c10d_status.registered_groups():
        if "monarch" not in entry.backend:
            groups[f"{master} {entry.name} {entry.lowest_global_rank}"] = entry.group
    for name, group in groups.items():
        operations = c10d_status.operation_count(group)
        if operations is None:
            continue
        collectives: int | None = operations
        if operations and c10d_status.is_gloo(group):
            is_standing_still = _last_operation_counts.get(name) == operations
            _last_operation_counts[name] = operations
            collectives = None
            if is_standing_still:
                collectives = _gloo_collectives(group.group_name, operations)
        yield {
            "name": name,
            "rank": group.rank(),
            "ranks": group.size(),
            "operations": operations,
            "begun": collectives,
        }


@functools.lru_cache(64)
def _gloo_collectives(group: str, operations: int) -> int | None:
    """Asks torch's flight recorder, because gloo's own count includes sends and receives.

    That is slow, so the result is cached for as long as `operations` stays the same.
    """
    return c10d_status.recorded_collective_count(group)


def _stacks() -> list[dict[str, Any]]:
    """Returns the frames of each thread and each suspended task, with the innermost last."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks: list[dict[str, Any]] = []
    for thread, frame in innermost().items():
        frames = [_location(each) for each in outwards(frame)][::-1]
        stacks.append({"id": thread, "name": names.get(thread, "thread"), "frames": frames})
    for thread, loop in _running_loops().items():
        for task in _tasks_of(loop):
            if not getattr(task.get_coro(), "cr_running", True):
                frames = _await_chain(task)
                name = names.get(thread)
                stacks.append({"id": thread, "name": name, "frames": frames, "task": True})
    return stacks


def _location(frame: FrameType) -> Location:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def _await_chain(task: "Task[Any]") -> list[Location]:
    chain = []
    coroutine: Any = task.get_coro()
    while frame := peek(coroutine, "cr_frame"):
        chain.append(_location(frame))
        coroutine = coroutine.cr_await
    return chain


def _running_loops() -> "dict[int, AbstractEventLoop]":
    """Returns the event loop that each thread is running."""
    return {
        thread: peek(frame, "f_locals")["self"]
        for thread, top in innermost().items()
        for frame in outwards(top)
        if frame.f_code.co_name == "run_forever" and "asyncio" in frame.f_code.co_filename
    }


def _tasks_of(loop: "AbstractEventLoop") -> "set[Task[Any]]":
    import asyncio  # there is a loop, so it has been imported

    return asyncio.all_tasks(loop)


def _sleeping_threads() -> Iterator[int]:
    """Yields each thread whose running endpoints are all in `asyncio.sleep`."""
    for thread, loop in _running_loops().items():
        chains = [_await_chain(task) for task in _tasks_of(loop) if _is_request(task)]
        waits = [chain[-1] for chain in chains if chain]
        if waits and all(name == "sleep" and "asyncio" in file for file, _, name in waits):
            yield thread


def _is_request(task: "Task[Any]") -> bool:
    from monarch._runtime.execution.async_runner import AsyncRunner  # it imports asyncio

    return getattr(task.get_coro(), "cr_code", None) is AsyncRunner.handle_async_request.__code__


def _debug(client: str, order: str, session: int = 0, line: str = "") -> dict[str, Any]:
    from monarch._inspection.proc import debugger  # pdb is slow to import

    return debugger.carry_out(client, DebugOrder(order), session, line)


def _follow(pid: int) -> None:
    process.current().followers.add(pid)


_ANSWERS: dict[Question, Callable[..., Any]] = {
    Question.STATUS: _status,
    Question.STACKS: _stacks,
    Question.DEBUG: _debug,
    Question.FOLLOW: _follow,
}
