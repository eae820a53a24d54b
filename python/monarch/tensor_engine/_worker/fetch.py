"""These tasks send values back to the controller.

A fetch is two tasks. The first computes a value and calls `keep_for_fetch`. The second is `answer`.
"""

from typing import Any

from monarch.tensor_engine._aliases import copy_together
from monarch.tensor_engine._arguments import unpack
from monarch.tensor_engine._worker.commands import operator_named
from monarch.tensor_engine._worker.worker import TaskContext, unconditional


def keep_for_fetch(context: TaskContext, value: Any) -> None:
    context.worker.fetched = [value]


@unconditional
def answer(context: TaskContext) -> None:
    """Makes the batch return the kept value, or a fault that this worker knows it to depend on."""
    worker = context.worker
    kept, worker.fetched = worker.fetched, None
    fault = context.fault
    if fault is None and context.is_member and kept is None:  # the first task has raised
        fault = worker.last_fault
    if fault:
        worker.answer = fault, None
    elif context.is_member:
        assert kept is not None
        worker.answer = None, kept[0]


def copy_to_cpu(context: TaskContext) -> None:
    copies = copy_together(context.inputs, lambda tensor: tensor.to("cpu", copy=True))
    keep_for_fetch(context, copies)


def evaluate(context: TaskContext, packed_call: bytes) -> None:
    function, args, kwargs = unpack(packed_call, context.inputs)
    keep_for_fetch(context, function(*args, **kwargs))


def call_operator(name: str, *args: Any, **kwargs: Any) -> Any:
    """Lets `evaluate` call an operator, which cannot be pickled."""
    return operator_named(name)(*args, **kwargs)
