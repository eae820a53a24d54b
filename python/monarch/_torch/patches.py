"""This module holds every change that we make to torch's own functions and classes.

Each one says why there is no plainer way. Importing this module does not import torch.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from monarch._base.on_import import when_imported


def observe_p2p_batches(observe: Callable[[list[Any]], None]) -> None:
    """Has `batch_isend_irecv` show its `P2POp`s to `observe`, before it starts the first.

    Before torch 2.14, it coalesces only for torch's own groups, and shows the whole batch only to
    the check of its arguments that is wrapped here.
    """
    from torch.distributed import distributed_c10d

    check = distributed_c10d._check_p2p_op_list

    def check_and_observe(operations: list[Any]) -> None:
        check(operations)
        observe(operations)

    vars(distributed_c10d)["_check_p2p_op_list"] = check_and_observe


def observe_manual_seed(observe: Callable[[int], None]) -> None:
    """Has `torch.manual_seed` pass its seed on to `observe`, once it has seeded the devices.

    The user may have imported that function by name already, so this wraps one that it calls.
    """
    import torch

    seed_custom_device = torch.random._seed_custom_device

    def seed_and_observe(seed: int) -> None:
        seed_custom_device(seed)
        observe(seed)

    torch.random._seed_custom_device = seed_and_observe


def replace_rng_state_functions(get: Callable[[], Any], set_: Callable[[Any], None]) -> None:
    """Replaces `torch.get_rng_state` and `torch.set_rng_state`.

    `fork_rng` and activation checkpointing save and restore the CPU's generator through these, and
    no mode sees the calls.
    """
    import torch

    for module in torch, torch.random:
        vars(module).update(get_rng_state=get, set_rng_state=set_)


def wrap_tcp_store_constructor(wrap: Callable[[Callable[..., None]], Callable[..., None]]) -> None:
    """Replaces `TCPStore.__init__` with what `wrap` makes of it, once torch is imported.

    The store's server listens on all interfaces unless it is given a socket, and no setting changes
    that. The class itself is changed, because the user may have imported its name already.
    """

    def patch(_: object) -> None:
        store_type = sys.modules["torch.distributed"].TCPStore
        store_type.__init__ = wrap(store_type.__init__)

    when_imported("torch.distributed.rendezvous", patch)


@contextlib.contextmanager
def ddp_that_only_wraps() -> Iterator[None]:
    """In this context a new `DistributedDataParallel` does nothing but hold its `module`.

    The real constructor needs a process group and real weights, and the user's code calls it.
    """
    from unittest import mock

    from torch import nn

    def only_wrap(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(wrapper)
        wrapper.module = module

    with mock.patch.object(nn.parallel.DistributedDataParallel, "__init__", only_wrap):
        yield


@contextlib.contextmanager
def intercepting_module_attributes(
    write: Callable[[Any, str, Any], None], read: Callable[[Any, str], Any] | None
) -> Iterator[None]:
    """In this context `write` is the `__setattr__` of modules, and `read` any `__getattribute__`.

    Torch has hooks for a module's parameters, buffers and children, but none for plain attributes.
    """
    from unittest import mock

    from torch import nn

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(nn.Module, "__setattr__", write))
        if read is not None:
            stack.enter_context(mock.patch.object(nn.Module, "__getattribute__", read))
        yield


@functools.cache
def keep_device_guard() -> None:
    """Has torch make its CUDA device guard on a thread that never ends.

    Without a GPU, torch 2.11 for CUDA keeps a global dummy guard in the memory of the first thread
    that uses a DTensor. It crashes once that thread has ended, as an actor's does.
    """
    import torch

    def hold() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        is_set.set()
        threading.Event().wait()

    if torch.__version__ < "2.13" and torch.version.cuda and not torch.cuda.is_available():
        is_set = threading.Event()
        threading.Thread(target=hold, name="monarch-device-guard", daemon=True).start()
        is_set.wait()
