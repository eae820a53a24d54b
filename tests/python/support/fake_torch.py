"""As much of a GPU build of torch as `monarch.rdma` uses, over a fake driver."""

import ctypes
import sys
from types import SimpleNamespace

from fake_gpu import FakeGpu

strided = "strided"
version = SimpleNamespace(hip=None)
cuda = SimpleNamespace(cuda_stream=0, current_stream=lambda device: cuda)
driver = None


def install(vendor, path):
    """For the rest of this process's life."""
    global driver
    driver, version.hip = FakeGpu(path), "6.0" if vendor == "hip" else None
    sys.modules["torch"] = sys.modules[__name__]


class Tensor:
    """Bytes on a GPU, some way into their allocation."""

    layout, is_nested, is_cpu, is_cuda = strided, False, False, True
    LEAD = 512

    def __init__(self, data, gpu=0, shareable=True):
        self.nbytes, self.device = len(data), SimpleNamespace(index=gpu)
        self._start = driver.allocate(self.LEAD + len(data), gpu, shareable)
        self._words = (ctypes.c_size_t * 8)()
        driver.write(self.data_ptr(), bytes(data))

    def untyped_storage(self):
        return SimpleNamespace(
            _cdata=ctypes.addressof(self._words),
            data_ptr=lambda: self._start,
            nbytes=lambda: self.LEAD + self.nbytes,
            tensor=self,
        )

    def data_ptr(self):
        return self._start + self.LEAD

    def storage_offset(self):
        return self.LEAD

    def element_size(self):
        return 1

    def is_contiguous(self):
        return True

    def is_conj(self):
        return False

    is_neg = is_conj

    def read(self):
        return driver.read(self.data_ptr(), self.nbytes)
