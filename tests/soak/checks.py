"""This module has the error for a broken promise, and waits that raise it for a hang."""

import asyncio
import time
from concurrent.futures import CancelledError

from monarch.actor import ActorError, SupervisionError

PATIENCE_S = 60
POLL_INTERVAL_S = 0.005


class Violation(Exception):
    pass


def expect(holds, otherwise):
    if not holds:
        raise Violation(otherwise)


async def outcome(future, what):
    """The future's value or its typed error."""
    try:
        return await asyncio.wait_for(future, PATIENCE_S)
    except (ActorError, SupervisionError, CancelledError) as error:
        return error
    except asyncio.TimeoutError:
        try:
            await asyncio.to_thread(future.get, 0)  # its error says what the callees are doing
            state = "the future had ended, but its waiter was not woken"
        except Exception as error:
            state = repr(error)
        raise Violation(f"hang in {what}: {state}") from None


async def value(future, what):
    result = await outcome(future, what)
    expect(not isinstance(result, Exception), f"{what} raised: {result}")
    return result


async def until(predicate, what):
    deadline = time.monotonic() + PATIENCE_S
    while not predicate():
        expect(time.monotonic() < deadline, f"hang: waited {PATIENCE_S} s for {what}")
        await asyncio.sleep(POLL_INTERVAL_S)
