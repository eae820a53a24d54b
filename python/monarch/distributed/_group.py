"""The process group that torch calls."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from monarch._native import ANY_RANK, Verb
from monarch.distributed import _gpu
from monarch.distributed._engine import NO_RULE, Engine, Rule, Work, rule_of

Tensors = Sequence[Tensor]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _for_cpu(method: _Method) -> _Method:
    """The method gets CPU tensors. Others go to the method of the same name in NCCL's group."""

    @functools.wraps(method)
    def route(self: "ProcessGroupMonarch", *arguments: Any) -> Any:
        tensor = arguments[0] if isinstance(arguments[0], Tensor) or arguments[0] else arguments[1]
        while not isinstance(tensor, Tensor):
            tensor = tensor[0]
        if tensor.is_cpu:
            return method(self, *arguments)
        if tensor.is_meta:
            return Work(self._engine, [], [])
        return self._gpu_group().forward(method.__name__, *arguments)

    return cast(_Method, route)


class ProcessGroupMonarch(dist.ProcessGroup):
    """Blocks until all `size` ranks have made theirs on the same store."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta = timedelta(minutes=30)
    ) -> None:
        super().__init__(rank, size)
        self._timeout = timeout
        self._name = self._description = ""
        self._form(store, rank, size)

    def _form(self, store: dist.Store, rank: int, size: int) -> None:
        self._engine = Engine(store, rank, size, self._timeout)
        self._store, self._rank, self._size = store, rank, size
        self._gpu: list[_gpu.GpuGroup] = []  # made on first use
        self._close = weakref.finalize(self, _close, self._engine, self._gpu, os.getpid())

    def reform(self, store: dist.Store, rank: int, size: int) -> None:
        """Leaves the group, and forms it again with whoever else does so on `store`."""
        self.shutdown()
        self._form(store, rank, size)

    def abort(self) -> None:
        """Ends every operation of the group, on every rank, with an error. Any thread may call it."""
        self._engine.native.abort("aborted the group")
        self._close()

    def shutdown(self) -> None:
        self._close()

    def errored(self) -> Exception | None:
        """The failure that has ended the group, if this rank knows of one."""
        failure = self._engine.native.failure()
        return dist.DistBackendError(failure) if failure else None

    def routes(self) -> list[str]:
        """To each rank: "copy", "shared_memory" or "tls"."""
        return list(self._engine.routes)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._engine.native.set_timeout(timeout.total_seconds())
        for gpu in self._gpu:
            gpu.backend._set_default_timeout(timeout)

    def _gpu_group(self) -> _gpu.GpuGroup:
        if not self._close.alive:
            raise self.errored() or dist.DistBackendError("the group was destroyed")
        if not self._gpu:
            store = dist.PrefixStore(f"monarch/gpu/{self._engine.forming}", self._store)
            self._gpu.append(
                _gpu.GpuGroup(self._engine.native, store, self._rank, self._size, self._timeout)
            )
        return self._gpu[0]

    def _run(
        self,
        verb: Verb,
        calls: Sequence[tuple[Tensors, Tensors]],
        opts: Any,
        root: int = 0,
        rule: Rule = NO_RULE,
    ) -> Work:
        """Each call is the inputs and the outputs of one operation."""
        engine, awaited = self._engine, not getattr(opts, "asyncOp", True)
        tasks = [engine.start(verb, *call, root, rule, 0, awaited) for call in calls]
        if awaited:
            for task in tasks:
                engine.wait(task)
        return Work(engine, tasks, [tensor for _, outputs in calls for tensor in outputs])

    def barrier(self, opts: Any = None) -> Work:
        if self._gpu and torch.cuda.is_initialized():  # as NCCL's does
            torch.cuda.current_stream().synchronize()
        return self._run(Verb.BARRIER, [((), ())], opts)

    @_for_cpu
    def broadcast(self, tensors: Tensors, opts: Any = 0) -> Work:
        return self._run(Verb.BROADCAST, [((), _listed(tensors))], opts, _root(opts))

    @_for_cpu
    def reduce(self, tensors: Tensors, opts: Any = 0) -> Work:
        return self._run(Verb.REDUCE, [((), _listed(tensors))], opts, _root(opts), _rule(opts))

    @_for_cpu
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensors = _listed(tensors)
        if tensors[0].is_sparse:
            return self._add_sparse(tensors[0], _rule(opts))
        return self._run(Verb.ALL_REDUCE, [((), tensors)], opts, 0, _rule(opts))

    @_for_cpu
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._run(Verb.ALL_REDUCE, [((), [each]) for each in tensors], opts, 0, _rule(opts))

    @_for_cpu
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self._run(Verb.ALL_GATHER, [(inputs, self._each(outputs[0]))], opts)

    @_for_cpu
    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(Verb.ALL_GATHER, [([input], [output])], opts)

    @_for_cpu
    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run(Verb.ALL_GATHER, _paired(inputs, outputs), opts)

    @_for_cpu
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        columns = zip(inputs, zip(*outputs, strict=True), strict=True)
        return self._run(
            Verb.ALL_GATHER, [([one], self._each(all_)) for one, all_ in columns], opts
        )

    @_for_cpu
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        return self._run(
            Verb.REDUCE_SCATTER, [(self._each(inputs[0]), outputs)], opts, 0, _rule(opts)
        )

    @_for_cpu
    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(Verb.REDUCE_SCATTER, [([input], [output])], opts, 0, _rule(opts))

    @_for_cpu
    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run(Verb.REDUCE_SCATTER, _paired(inputs, outputs), opts, 0, _rule(opts))

    @_for_cpu
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = 0) -> Work:
        parts = self._each(outputs[0]) if _root(opts) == self._rank else ()
        return self._run(Verb.GATHER, [(inputs, parts)], opts, _root(opts))

    @_for_cpu
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = 0) -> Work:
        parts = self._each(inputs[0]) if _root(opts) == self._rank else ()
        return self._run(Verb.SCATTER, [(parts, outputs)], opts, _root(opts))

    @_for_cpu
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run(Verb.ALL_TO_ALL, [(self._each(inputs), self._each(outputs))], opts)

    @_for_cpu
    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        parts = self._split(input, input_sizes), self._split(output, output_sizes)
        work = self._run(Verb.ALL_TO_ALL, [parts], opts)
        work.outputs = [output]
        return work

    @_for_cpu
    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return Work(self._engine, [self._engine.start(Verb.SEND, tensors, (), peer, tag=tag)], [])

    @_for_cpu
    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        task = self._engine.start(Verb.RECEIVE, (), tensors, peer, tag=tag)
        return Work(self._engine, [task], tensors)

    @_for_cpu
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, ANY_RANK, tag)

    # The names that torch has used since 2.13.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def _each(self, parts: Tensors) -> Tensors:
        if len(parts) != self._size:
            raise ValueError(f"expected a tensor for each of {self._size} ranks, not {len(parts)}")
        return parts

    def _split(self, tensor: Tensor, sizes: list[int]) -> Tensors:
        rows = len(tensor)
        sizes = sizes or [rows // self._size] * self._size
        if sum(sizes) != rows or min(sizes) < 0:
            raise ValueError(f"a tensor of {rows} rows cannot be split into {sizes}")
        return self._each(tensor.detach().split_with_sizes(sizes))

    def _add_sparse(self, tensor: Tensor, rule: Rule) -> Work:
        """Every rank gathers all entries, and adds them in the same order. It blocks."""
        if rule != NO_RULE:
            raise ValueError("sparse tensors can only be summed")

        def gathered(own: Tensor, counts: list[int]) -> Tensor:
            parts = [own.new_empty(count, *own.shape[1:]) for count in counts]
            self.allgather([parts], [own]).wait()
            return torch.cat(parts)

        own = tensor.detach().coalesce()
        counts = gathered(torch.tensor([len(own.values())]), [1] * self._size).tolist()
        indices, values = gathered(own.indices().T, counts).T, gathered(own.values(), counts)
        with torch.no_grad():
            tensor.copy_(
                torch.sparse_coo_tensor(
                    indices, values, own.shape, check_invariants=True
                ).coalesce()
            )
        return Work(self._engine, [], [tensor])

    # What torch would otherwise ask of a backend, of which a group written in Python has none.

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    getRank, getSize = rank, size

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "monarch"

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in ["cpu", "cuda"][: 1 + _gpu.is_available()]]

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "cpu" else self._gpu_group().backend


def _close(engine: Engine, gpu: list[_gpu.GpuGroup], pid: int) -> None:
    if pid == os.getpid():
        for each in gpu:
            each.close()
        engine.close()


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _paired(inputs: Tensors, outputs: Tensors) -> list[tuple[Tensors, Tensors]]:
    return [([one], [other]) for one, other in zip(inputs, outputs, strict=True)]


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else int(opts.rootRank)


def _rule(opts: Any) -> Rule:
    if opts is None or isinstance(opts, int):
        return NO_RULE
    return rule_of(opts.reduceOp if hasattr(opts, "reduceOp") else dist.ReduceOp(opts))
