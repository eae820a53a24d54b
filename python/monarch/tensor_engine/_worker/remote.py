"""These tasks call remote functions with a proc's real tensors."""

import pkgutil
from collections.abc import Callable
from pickle import loads
from typing import Any

from monarch._base.say import say
from monarch._runtime.serialization.pickling import PickledValue, dumps
from monarch.tensor_engine._arguments import unpack
from monarch.tensor_engine._errors import describe
from monarch.tensor_engine._layout import Output
from monarch.tensor_engine._results import ResultSpec, are_equal, plain_values_in, versions_of
from monarch.tensor_engine._worker.fetch import keep_for_fetch
from monarch.tensor_engine._worker.process_groups import repairing_groups
from monarch.tensor_engine._worker.user_code import (
    aliases_of,
    conformed_outputs,
    tainting_changed_inputs,
)
from monarch.tensor_engine._worker.worker import TaskContext, TaskResult, unconditional

#: A call has the function's name and pickle, the packed arguments, and the ids of the process
#: groups that it may use.
RemoteCall = tuple[str, bytes, bytes, list[int]]


class FunctionWrapper:
    """This is the base of `Remote`, by which a worker knows to call the function inside one."""

    _function: Callable[..., Any] | str


@unconditional
def run(
    context: TaskContext, call: RemoteCall, outputs: list[Output], plain_values: bytes | None
) -> TaskResult:
    """Runs a call whose result spec the controller knows.

    `plain_values` is the pickle of those that the script has gone on with, or None if it does not
    use the result.
    """
    if not context.is_member:
        return None
    name = call[0]
    try:
        result = _invoke(context, call)
        if plain_values is not None and not context.fault:
            _require_plain_values(name, result, loads(plain_values))
    except Exception as error:
        if not outputs:  # so nobody could fetch the error
            say(f"{name} failed:\n{describe(error)}")
        raise
    return None if context.fault else conformed_outputs(name, result, context.inputs, outputs)


@unconditional
def run_and_fetch_result(context: TaskContext, call: RemoteCall) -> None:
    if context.is_member:
        keep_for_fetch(context, PickledValue(dumps(_invoke(context, call)), []))


@unconditional
def run_and_fetch_spec(context: TaskContext, call: RemoteCall) -> None:
    """Sends back the result's spec, and keeps the result itself for `adopt_result`."""
    if not context.is_member:
        return
    if context.fault:
        _invoke(context, call)
        return
    versions = versions_of(context.inputs)
    result = _invoke(context, call)
    keep_for_fetch(context, dumps(ResultSpec.of(result, context.inputs, versions)))
    context.worker.unadopted_result = result


def adopt_result(context: TaskContext, name: str, outputs: list[Output]) -> TaskResult:
    worker = context.worker
    result, worker.unadopted_result = worker.unadopted_result, None
    return conformed_outputs(name, result, context.inputs, outputs)


def _invoke(context: TaskContext, call: RemoteCall) -> Any:
    """After a fault it skips the function, but still takes part in repairing the groups."""
    _, pickled_function, packed_arguments, group_ids = call
    with repairing_groups(context, group_ids), tainting_changed_inputs(context.inputs):
        if context.fault is not None:
            return None
        context.worker.use_gpu_if_any()
        function: Any = loads(pickled_function)
        if isinstance(function, str):
            function = pkgutil.resolve_name(function)
        if isinstance(function, FunctionWrapper):
            function = function._function
        args, kwargs = unpack(packed_arguments, aliases_of(context.inputs))
        return function(*args, **kwargs)


def _require_plain_values(name: str, result: Any, expected: list[Any]) -> None:
    given = plain_values_in(result)
    if not are_equal(given, expected):
        raise RuntimeError(
            f"{name} gave the values {given!r:.80}, where {expected!r:.80} were expected. Return "
            "them as tensors, or ask for them with .call()"
        )
