"""What this process's Python says when it is inspected. It runs on the root actor's thread."""

import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from monarch._base.frames import innermost, outwards, peek
from monarch._runtime import process
from monarch._runtime.telemetry import meter
from monarch._runtime.telemetry.status import other_groups, reporters

Frames = list[tuple[str, int, str]]  # the file, line and function of each, the innermost last


def answer(text: str) -> str:
    try:
        question = json.loads(text)
        return json.dumps(_TOPICS[question.pop("ask")](**question), default=str)
    except Exception as error:  # a question must never harm the job
        return json.dumps({"error": repr(error)})


def _status() -> dict[str, Any]:
    parts = {name: report() for name, report in list(reporters.items())}
    parts |= {"metrics": meter.readings(), "torch_groups": list(_torch_groups())}
    parts["sleepers"] = list(_sleepers())
    cuda = sys.modules.get("torch.cuda")
    if getattr(cuda, "_initialized", False) and cuda:
        parts["gpu_bytes"] = sum(map(cuda.memory_reserved, range(cuda.device_count())))
    return parts


def _torch_groups() -> Iterator[dict[str, Any]]:
    """Each has counts of its `operations`, and if that is known, of the collectives among them."""
    world: Any = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    groups = dict(other_groups)
    for group, name in list(world.pg_names.items()) if world else ():
        if "monarch" not in world.pg_map[group][0]:
            place = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
            groups[f"{place} {name} {min(world.pg_group_ranks[group])}"] = group
    for name, group in groups.items():
        try:
            begun = operations = group._get_sequence_number_for_group()
        except RuntimeError:  # from a backend that does not count
            continue
        if operations and "gloo" in group._get_backend_name():
            is_still, _operations[name] = _operations.get(name) == operations, operations
            begun = _gloo_collectives(group.group_name, operations) if is_still else None
        counts = {"operations": operations, "begun": begun}
        yield {"name": name, "rank": group.rank(), "ranks": group.size()} | counts


_operations: dict[str, int] = {}  # at the last question


@functools.lru_cache(64)
def _gloo_collectives(group: str, operations: int) -> int | None:
    """Its own count includes sends and receives. The flight recorder's is slow, but does not."""
    dump = json.loads(sys.modules["torch"]._C._distributed_c10d._dump_fr_trace_json(True, False))
    own = (each for each in dump.get("entries", ()) if each["process_group"][0] == group)
    return max((int(each["collective_seq_id"]) for each in own), default=None)


def _stacks() -> list[dict[str, Any]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = [
        {"id": ident, "name": names.get(ident, "thread"), "frames": _frames(frame)}
        for ident, frame in innermost().items()
    ]
    for ident, loop in _loops().items():
        for task in sys.modules["asyncio.tasks"].all_tasks(loop):
            if not getattr(task.get_coro(), "cr_running", True):
                frames = list(_awaits(task.get_coro()))
                stacks.append(
                    {"id": ident, "name": names.get(ident), "frames": frames, "task": True}
                )
    return stacks


def _frames(frame: FrameType) -> Frames:
    return [*map(_place, outwards(frame))][::-1]


def _place(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def _awaits(coroutine: Any) -> Iterator[tuple[str, int, str]]:
    while frame := peek(coroutine, "cr_frame"):
        yield _place(frame)
        coroutine = coroutine.cr_await


def _loops() -> dict[int, Any]:
    """The event loop that each thread is running."""
    return {
        ident: peek(frame, "f_locals")["self"]
        for ident, top in innermost().items()
        for frame in outwards(top)
        if frame.f_code.co_name == "run_forever" and "asyncio" in frame.f_code.co_filename
    }


def _follow(pid: int) -> None:
    process.current().followers.add(pid)


def _sleepers() -> Iterator[int]:
    """The threads whose handlers all only sleep, whatever other tasks there wait for."""
    for ident, loop in _loops().items():
        chains = [list(_awaits(t.get_coro())) for t in sys.modules["asyncio.tasks"].all_tasks(loop)]
        handlers = [chain[-1] for chain in chains if chain and chain[0][2] == "_run_async"]
        if handlers and all(name == "sleep" and "asyncio" in file for file, _, name in handlers):
            yield ident


def _debug(**order: Any) -> Any:
    from monarch._inspection.proc import debugger

    return debugger.obey(**order)


_TOPICS: dict[str, Callable[..., Any]] = {
    "status": _status,
    "stacks": _stacks,
    "debug": _debug,
    "follow": _follow,
}
