"""These tasks make one stream wait for another on the same proc, and pass it tensors."""

import torch

from monarch.tensor_engine._worker.shared_state import StreamSignal
from monarch.tensor_engine._worker.worker import TaskContext, TaskResult, unconditional


@unconditional
def send_signal(context: TaskContext, signal_id: int) -> None:
    event = torch.cuda.current_stream().record_event() if context.worker.uses_gpu else None
    context.worker.shared.send_signal(signal_id, StreamSignal(context.inputs, context.fault, event))


@unconditional
def await_signal(context: TaskContext, signal_id: int) -> TaskResult:
    """Its outputs are aliases of the inputs of `send_signal`."""
    signal = context.worker.shared.await_signal(signal_id)
    if signal.event:
        context.worker.own_device(torch.device("cuda"))
        signal.event.wait()
    if signal.fault or not context.is_member:
        return signal.fault
    tensors = [tensor for tensor in signal.tensors if tensor is not None]
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream())
    return [tensor.detach() for tensor in tensors]
