"""`coalescing()` makes a block of operations one message, which is sent whole or not at all."""

import contextlib
from collections.abc import Iterator

from monarch.tensor_engine._controller.engine import (
    all_queues,
    issue_lock,
    sync_settings,
    update_fast_path_limits,
)
from monarch.tensor_engine._controller.instruction_queue import issue_state


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Sends the block's operations as one message at its end, or not at all if it raises."""
    with issue_lock.exclusive():
        sync_settings()
        # A replay is one message anyway.
        with contextlib.nullcontext() if issue_state.recorder else _holding_back():
            yield


@contextlib.contextmanager
def _holding_back() -> Iterator[None]:
    issue_state.coalescing_depth += 1
    undo_log_length = len(issue_state.undo_log)
    marks = {}
    try:
        update_fast_path_limits()
        for queue in all_queues():
            with queue.lock:  # which waits for a flush that is under way
                marks[queue] = queue.native.mark()
        try:
            yield
        except BaseException:
            issue_state.discard_count += 1
            for queue in all_queues():
                queue.native.discard_from(*marks.get(queue, (0, 0)))
            while len(issue_state.undo_log) > undo_log_length:
                undo = issue_state.undo_log.pop()
                undo()
            raise
    finally:
        issue_state.coalescing_depth -= 1
        update_fast_path_limits()
        if not issue_state.coalescing_depth:
            issue_state.undo_log.clear()
            for queue in all_queues():
                if queue.native.length:
                    queue.flush()
