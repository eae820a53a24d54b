"""This module maps each of torch's collectives to operations of a `CpuGroup` or a `GpuGroup`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from monarch._native import ANY_RANK, Verb
from monarch._torch.c10d import AllgatherOptions
from monarch.distributed._cpu import SUM, CpuGroup, PendingOperation, ReduceRule, rule_of
from monarch.distributed._gpu import GpuGroup
from monarch.distributed._signatures import Signature
from monarch.distributed._tensors import Tensors
from monarch.distributed._work import Work

_Method = Callable[..., dist.Work]
_LISTS = list, tuple


def _collective(
    options: type[Any], *operands: str, shorthands: str = ""
) -> Callable[[_Method], _Method]:
    """Makes a method take every overload of a collective, and tensors on any device.

    The method itself gets CPU tensors, in the full form of this `Signature`. Calls with other
    tensors go to the method of the same name in NCCL's group.
    """
    signature = Signature(options, *operands, shorthands=shorthands)

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def route(self: "Collectives", *arguments: Any, **keywords: Any) -> dist.Work:
            if keywords or not arguments or type(arguments[-1]) is not options:
                arguments = signature.to_full_form(arguments, keywords)
            for operand in arguments:  # the first tensor decides, and a list may be empty
                while type(operand) in _LISTS and operand:
                    operand = operand[0]
                if isinstance(operand, Tensor):
                    if operand.is_cpu:
                        break
                    return self._forward(method.__name__, operand, *arguments)
            return method(self, *arguments)

        return route

    return decorate


class Collectives(dist.ProcessGroup):
    """`Collectives` implements the operations of torch's `ProcessGroup`.

    Parameters have torch's names, since callers may give them as keywords.
    """

    _cpu: CpuGroup
    _gpu: GpuGroup
    _coalesced: list[PendingOperation] | None = None

    @_collective(dist.BarrierOptions, shorthands="timeout")
    def barrier(self, opts: Any) -> Work:
        self._gpu.synchronize()
        return self._run(Verb.BARRIER, (), (), opts)

    @_collective(dist.BroadcastOptions, "*tensors tensor", shorthands="root timeout")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._run(Verb.BROADCAST, (), tensors, opts, opts.rootRank)

    @_collective(dist.ReduceOptions, "*tensors tensor", shorthands="root op timeout")
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._run(Verb.REDUCE, (), tensors, opts, opts.rootRank, rule_of(opts))

    @_collective(dist.AllreduceOptions, "*tensors tensor", shorthands="op timeout")
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._all_reduce_sparse(tensors[0], rule_of(opts))
        return self._run(Verb.ALL_REDUCE, (), tensors, opts, 0, rule_of(opts))

    @_collective(dist.AllreduceCoalescedOptions, "*tensors")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        calls = [((), [each]) for each in tensors]
        return self._run_each(Verb.ALL_REDUCE, calls, opts, rule_of(opts))

    @_collective(
        AllgatherOptions,
        "**output_tensors",
        "*input_tensors input_tensor",
        shorthands="timeout",
    )
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._run(Verb.ALL_GATHER, inputs, self._one_list(outputs), opts)

    @_collective(AllgatherOptions, "output", "input")
    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._run(Verb.ALL_GATHER, [input], [output], opts)

    @_collective(AllgatherOptions, "*outputs", "*inputs")
    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._run_each(Verb.ALL_GATHER, _paired(inputs, outputs), opts)

    @_collective(AllgatherOptions, "**output_lists", "*input_list")
    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        columns = zip(inputs, zip(*outputs, strict=True), strict=True)
        calls = [([own], self._one_each(of_all_ranks)) for own, of_all_ranks in columns]
        return self._run_each(Verb.ALL_GATHER, calls, opts)

    @_collective(
        dist.ReduceScatterOptions,
        "*output_tensors output",
        "**input_tensors input",
        shorthands="op timeout",
    )
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        parts = self._one_list(inputs)
        return self._run(Verb.REDUCE_SCATTER, parts, outputs, opts, 0, rule_of(opts))

    @_collective(dist.ReduceScatterOptions, "outputTensor", "inputTensor")
    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self._run(Verb.REDUCE_SCATTER, [input], [output], opts, 0, rule_of(opts))

    @_collective(dist.ReduceScatterOptions, "*outputs", "*inputs")
    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._run_each(Verb.REDUCE_SCATTER, _paired(inputs, outputs), opts, rule_of(opts))

    @_collective(
        dist.GatherOptions,
        "**output_tensors",
        "*input_tensors input_tensor",
        shorthands="root timeout",
    )
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts = self._one_list(outputs) if opts.rootRank == self.rank() else ()
        return self._run(Verb.GATHER, inputs, parts, opts, opts.rootRank)

    @_collective(dist.GatherOptions, "output", "input")
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        parts = [output] if opts.rootRank == self.rank() else []
        return self._run(Verb.GATHER, [input], parts, opts, opts.rootRank)

    @_collective(
        dist.ScatterOptions,
        "*output_tensors output_tensor",
        "**input_tensors",
        shorthands="root timeout",
    )
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        parts = self._one_list(inputs) if opts.rootRank == self.rank() else ()
        return self._run(Verb.SCATTER, parts, outputs, opts, opts.rootRank)

    @_collective(dist.AllToAllOptions, "*output_tensors", "*input_tensors", shorthands="timeout")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._run(Verb.ALL_TO_ALL, self._one_each(inputs), self._one_each(outputs), opts)

    @_collective(
        dist.AllToAllOptions,
        "output",
        "input",
        "output_split_sizes",
        "input_split_sizes",
        shorthands="timeout",
    )
    def alltoall_base(
        self, output: Tensor, input: Tensor, output_rows: list[int], rows: list[int], opts: Any
    ) -> Work:
        parts = self._split(input, rows), self._split(output, output_rows)
        work = self._run(Verb.ALL_TO_ALL, *parts, opts)
        work.outputs = [output]
        return work

    # These are the names that torch has used since 2.13.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base
    gather_into_tensor = gather_single

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> dist.Work:
        if tensors and not tensors[0].is_cpu:
            return self._forward_p2p("send", tensors, dstRank, tag)
        return self._work([self._cpu.start(Verb.SEND, tensors, (), dstRank, tag=tag)], ())

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> dist.Work:
        if tensors and not tensors[0].is_cpu:
            return self._forward_p2p("recv", tensors, srcRank, tag)
        pending = self._cpu.start(Verb.RECEIVE, (), tensors, srcRank, tag=tag)
        return self._work([pending], tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, ANY_RANK, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        """On the CPU each operation still starts at once, but one `Work` stands for them all."""
        self._coalesced = self._coalesced or []
        if device.type != "cpu":
            self._gpu.begin_batch()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        operations, self._coalesced = self._coalesced or [], None
        on_gpu = None if device.type == "cpu" else self._gpu.end_batch()
        return on_gpu if on_gpu and not operations else Work(self._cpu, operations, (), on_gpu)

    def _forward(self, method: str, tensor: Tensor, *arguments: Any) -> dist.Work:
        """NCCL has no `Work` for a synchronous call, but torch's C++ expects one from us."""
        work = None if tensor.is_meta else self._gpu.forward(method, tensor, arguments)
        return work or Work(self._cpu, [], ())

    def _forward_p2p(self, method: str, tensors: Tensors, peer: int, tag: int) -> dist.Work:
        """In a batch there is no `Work` but the last, which torch allows for."""
        if tensors[0].is_meta:
            return Work(self._cpu, [], ())
        if not 0 <= peer < self.size():
            raise ValueError(f"on a GPU, {method} needs one of {self.size()} ranks, not {peer}")
        return cast(dist.Work, self._gpu.forward(method, tensors[0], (tensors, peer, tag), peer))

    def _run(
        self,
        verb: Verb,
        inputs: Tensors,
        outputs: Tensors,
        opts: Any,
        root: int = 0,
        rule: ReduceRule = SUM,
    ) -> Work:
        cpu = self._cpu
        if opts.asyncOp:
            pending = cpu.start(verb, inputs, outputs, root, rule, opts.timeout)
            return self._work([pending], outputs)
        cpu.run(verb, inputs, outputs, root, rule, opts.timeout)
        return Work(cpu, [], outputs)

    def _run_each(
        self,
        verb: Verb,
        calls: Sequence[tuple[Tensors, Tensors]],
        opts: Any,
        rule: ReduceRule = SUM,
    ) -> Work:
        """Runs one operation for each pair of inputs and outputs in `calls`."""
        works = [self._run(verb, *call, opts, 0, rule) for call in calls]
        operations = [pending for work in works for pending in work.operations]
        return Work(self._cpu, operations, [tensor for work in works for tensor in work.outputs])

    def _work(self, operations: list[PendingOperation], outputs: Tensors) -> Work:
        if self._coalesced is not None:
            self._coalesced += operations
        return Work(self._cpu, operations, outputs)

    def _one_list(self, lists: Sequence[Tensors]) -> Tensors:
        if len(lists) != 1:
            raise ValueError(f"expected one list of tensors, not {len(lists)}")
        return self._one_each(lists[0])

    def _one_each(self, parts: Tensors) -> Tensors:
        if len(parts) != self.size():
            raise ValueError(f"expected a tensor for each of {self.size()} ranks, not {len(parts)}")
        return parts

    def _split(self, tensor: Tensor, sizes: list[int]) -> Tensors:
        rows = len(tensor)
        sizes = sizes or [rows // self.size()] * self.size()
        if sum(sizes) != rows or min(sizes) < 0:
            raise ValueError(f"a tensor of {rows} rows cannot be split into {sizes}")
        return self._one_each(tensor.detach().split_with_sizes(sizes))

    def _all_reduce_sparse(self, tensor: Tensor, rule: ReduceRule) -> Work:
        """Every rank gathers all entries, and adds them in the same order. It blocks."""
        if rule != SUM:
            raise ValueError("sparse tensors can only be summed")

        def gathered(own: Tensor, counts: list[int]) -> Tensor:
            of_all_ranks = own.new_empty(sum(counts), *own.shape[1:])
            parts = of_all_ranks.split_with_sizes(counts)
            self._cpu.run(Verb.ALL_GATHER, [own], parts)
            return of_all_ranks

        own = tensor.detach().coalesce()
        count = torch.tensor([len(own.values())], device="cpu")
        counts = gathered(count, [1] * self.size()).tolist()
        indices, values = gathered(own.indices().T, counts).T, gathered(own.values(), counts)
        total = torch.sparse_coo_tensor(
            indices, values, own.shape, device="cpu", check_invariants=True
        )
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Work(self._cpu, [], [tensor])


def _paired(inputs: Tensors, outputs: Tensors) -> list[tuple[Tensors, Tensors]]:
    return [([one], [other]) for one, other in zip(inputs, outputs, strict=True)]
