"""This module sends a header and tensors to a rank that does not know their shapes in advance."""

import pickle
from typing import Any

import torch
from torch import Tensor

# A message starts with a frame of fixed size, which has the header's length and its first bytes.
# For most models that is all of the header.
_SIZE_BYTES, _FRAME_BYTES = 8, 4096


class StageSender:
    """A sender posts messages without blocking, and keeps track of those that are under way."""

    def __init__(self) -> None:
        self._sending: list[Any] = []

    def send(self, group: Any, rank: int, header: Any, tensors: list[Tensor]) -> None:
        """Starts to send a message.

        The receiver gets each tensor with its dimensions in the same order in memory, on which a
        later `view` may depend.
        """
        while self._sending and self._sending[0].is_completed():
            self._sending.pop(0).wait()
        orders = [sorted(range(each.dim()), key=each.stride, reverse=True) for each in tensors]
        layouts = [
            (tuple(t.shape), o, t.dtype, t.is_cpu) for t, o in zip(tensors, orders, strict=True)
        ]
        text = pickle.dumps((header, layouts))
        text = (len(text).to_bytes(_SIZE_BYTES, "little") + text).ljust(_FRAME_BYTES)
        frame = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        packed = (t.detach().permute(o).contiguous() for t, o in zip(tensors, orders, strict=True))
        for tensor in (frame[:_FRAME_BYTES], frame[_FRAME_BYTES:], *packed):
            if tensor.numel():
                self._sending.append(group.send([tensor], rank, 0))

    def flush(self) -> None:
        """Waits until all messages have been sent."""
        while self._sending:
            self._sending.pop(0).wait()


class StageReceiver:
    """A receiver takes one rank's messages. It can fetch the next one during a computation."""

    def __init__(self, group: Any, rank: int, device: torch.device) -> None:
        self._group, self._rank, self._device = group, rank, device
        #: How many messages are known to come. Only for those is a receive posted ahead.
        self.expected = 0
        self._frame: Tensor | None = None
        self._message: tuple[Any, list[Tensor]] | None = None
        self._receiving: list[Any] = []

    def poll(self) -> None:
        """Starts to receive the next message's tensors, if its frame has come."""
        if self._frame is not None and not self._message and self._receiving[0].is_completed():
            self._read_header()

    def receive(self) -> tuple[Any, list[Tensor]]:
        """Waits for the next message, and returns its header and its tensors."""
        if self._frame is None:
            self._frame = self._post_bytes(_FRAME_BYTES)
        message = self._message or self._read_header()
        self._wait()
        self._message = None
        self.expected = max(self.expected - 1, 0)
        self._frame = self._post_bytes(_FRAME_BYTES) if self.expected else None
        return message

    def _read_header(self) -> tuple[Any, list[Tensor]]:
        assert self._frame is not None
        self._wait()
        text = self._frame.numpy().tobytes()
        size = _SIZE_BYTES + int.from_bytes(text[:_SIZE_BYTES], "little")
        remainder = self._post_bytes(max(size - _FRAME_BYTES, 0))
        self._wait()
        header, layouts = pickle.loads(text[_SIZE_BYTES:] + remainder.numpy().tobytes())
        self._message = header, [self._post_receive(*layout) for layout in layouts]
        return self._message

    def _post_bytes(self, count: int) -> Tensor:
        return self._post_receive([count], [0], torch.uint8, True)

    def _post_receive(self, shape: Any, order: Any, dtype: torch.dtype, is_cpu: bool) -> Tensor:
        tensor = torch.empty_permuted(
            shape, order, dtype=dtype, device="cpu" if is_cpu else self._device
        )
        if tensor.numel():
            self._receiving.append(self._group.recv([tensor.permute(order)], self._rank, 0))
        return tensor

    def _wait(self) -> None:
        while self._receiving:
            self._receiving.pop(0).wait()
