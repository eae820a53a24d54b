"""A header and any tensors, from one rank to another that does not know their shapes."""

import pickle
from typing import Any

import torch
from torch import Tensor

# The first message has the header's size and its start, which is all of it for most models.
_SIZE_BYTES, _FRAME_BYTES = 8, 4096


class Sender:
    def __init__(self) -> None:
        self._sending: list[Any] = []

    def send(self, group: Any, rank: int, header: Any, tensors: list[Tensor]) -> None:
        """It does not block. The receiver gets the same order of dimensions in memory, on which a
        later `view` may depend."""
        while self._sending and self._sending[0].is_completed():
            self._sending.pop(0).wait()
        orders = [sorted(range(each.dim()), key=each.stride, reverse=True) for each in tensors]
        kinds = [
            (tuple(t.shape), o, t.dtype, t.is_cpu) for t, o in zip(tensors, orders, strict=True)
        ]
        text = pickle.dumps((header, kinds))
        text = (len(text).to_bytes(_SIZE_BYTES, "little") + text).ljust(_FRAME_BYTES)
        frame = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        packed = (t.detach().permute(o).contiguous() for t, o in zip(tensors, orders, strict=True))
        for each in (frame[:_FRAME_BYTES], frame[_FRAME_BYTES:], *packed):
            self._sending += [group.send([each], rank, 0)] if each.numel() else []

    def flush(self) -> None:
        while self._sending:
            self._sending.pop(0).wait()


class Receiver:
    """From one rank. It takes a letter that is `due` while its own rank is busy."""

    def __init__(self, group: Any, rank: int, device: torch.device) -> None:
        self._group, self._rank, self._device = group, rank, device
        self.due = 0
        self._frame: Tensor | None = None
        self._letter: tuple[Any, list[Tensor]] | None = None
        self._receiving: list[Any] = []

    def look(self) -> None:
        """It does not wait for the sender."""
        if self._frame is not None and not self._letter and self._receiving[0].is_completed():
            self._open()

    def take(self) -> tuple[Any, list[Tensor]]:
        if self._frame is None:
            self._frame = self._bytes(_FRAME_BYTES)
        letter = self._letter or self._open()
        self._wait()
        self.due, self._letter = max(self.due - 1, 0), None
        self._frame = self._bytes(_FRAME_BYTES) if self.due else None
        return letter

    def _open(self) -> tuple[Any, list[Tensor]]:
        assert self._frame is not None
        self._wait()
        text = self._frame.numpy().tobytes()
        size = _SIZE_BYTES + int.from_bytes(text[:_SIZE_BYTES], "little")
        rest = self._bytes(max(size - _FRAME_BYTES, 0))
        self._wait()
        header, kinds = pickle.loads(text[_SIZE_BYTES:] + rest.numpy().tobytes())
        self._letter = header, [self._receive(*kind) for kind in kinds]
        return self._letter

    def _bytes(self, count: int) -> Tensor:
        return self._receive([count], [0], torch.uint8, True)

    def _receive(self, shape: Any, order: Any, dtype: torch.dtype, is_cpu: bool) -> Tensor:
        tensor = torch.empty_permuted(
            shape, order, dtype=dtype, device="cpu" if is_cpu else self._device
        )
        if tensor.numel():
            self._receiving.append(self._group.recv([tensor.permute(order)], self._rank, 0))
        return tensor

    def _wait(self) -> None:
        while self._receiving:
            self._receiving.pop(0).wait()
