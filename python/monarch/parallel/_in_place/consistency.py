"""This module checks that the ranks of a model from `split` do what its collectives count on.

The user's loop runs on each rank. The ranks of a tensor group must have the same batch and the same
random numbers, and all ranks must call the same blocks.
"""

import operator
import random
import zlib
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from monarch._base.errors import UsageError
from monarch._torch.c10d import devices_of
from monarch._training.tensor_tree import leaves

#: A fingerprint looks at about this many elements of a floating-point tensor.
_SAMPLED_MAX = 1 << 16
#: The relative difference that is allowed, since each rank may have used other kernels.
_ROUNDING = 1e-2
_MODULUS = 2**31 - 1
_SAME_BATCH = (
    "Share out the samples by the mesh's first dimension only, and seed whatever changes them "
    "alike within a tensor group"
)


class ConsistencyChecks:
    """These checks compare the ranks. All ranks raise each error, so that none is left waiting."""

    def __init__(self, shard_mesh: DeviceMesh, tensor_mesh: DeviceMesh, device: torch.device):
        self._groups = [each.get_group() for each in (tensor_mesh, shard_mesh) if each.size() > 1]
        self._tp_group = tensor_mesh.get_group() if tensor_mesh.size() > 1 else None
        on_cpu = all(torch.device("cpu") in devices_of(each) for each in self._groups)
        self._device = device
        self._collective_device = torch.device("cpu") if on_cpu else device
        #: A checksum of the names of the blocks that this call of the model has run.
        self._path = 0

    def before_block(self, name: str) -> None:
        """Checks that all ranks call this block.

        On a GPU that would keep FSDP from gathering ahead, so there it is left to `after_call`.
        """
        self._path = zlib.crc32(name.encode(), self._path)
        if self._collective_device.type == "cpu":
            self._require_same_path()

    def before_call(self, inputs: Any) -> None:
        """Checks a tensor group's inputs, and gives its ranks the first one's random state."""
        self._path = 0
        if self._tp_group is None:
            return
        states = self._generator_states()
        tensors = [each for _, each in leaves(inputs) if type(each) is Tensor]
        have_other_inputs, have_other_states = self._differ(tensors, _checksum(states))
        if have_other_inputs:
            raise UsageError(f"the ranks of a tensor group have different inputs. {_SAME_BATCH}")
        if have_other_states:
            dist.broadcast_object_list(states, group=self._tp_group, group_src=0)
            self._set_generator_states(states)

    def after_call(self, result: Any) -> None:
        """Checks the blocks that were called, and later the gradients that the result is given."""
        self._require_same_path()
        tensors = [e for _, e in leaves(result) if type(e) is Tensor and e.grad_fn is not None]
        if self._tp_group is not None and tensors:
            torch.autograd.graph.register_multi_grad_hook(tensors, self._require_same_gradients)

    def _require_same_gradients(self, gradients: Any) -> None:
        if self._differ([each for each in gradients if each is not None])[0]:
            raise UsageError(
                "the ranks of a tensor group have computed different losses from the model's "
                f"result, as with different targets. {_SAME_BATCH}"
            )

    def _require_same_path(self) -> None:
        highest, negated_lowest = self._maxima([self._path, -self._path], self._groups)
        if highest != -negated_lowest:
            raise UsageError(
                "the model has called different blocks on different ranks, so their shards cannot "
                "be gathered. Put the choice inside one module, or make it alike on all ranks"
            )

    def _differ(self, tensors: list[Tensor], other: int = 0) -> list[float]:
        """Returns whether the tensors differ within any tensor group, and whether `other` does."""
        own = [*_fingerprint(tensors), other]
        bounds = self._maxima([*own, *(-each for each in own)], [self._tp_group])
        highest, negated_lowest = bounds[: len(own)], bounds[len(own) :]
        exact_range, projection_range, _, other_range = map(operator.add, highest, negated_lowest)
        largest_norm = highest[2]
        found = [exact_range > 0 or projection_range > _ROUNDING * largest_norm, other_range > 0]
        return self._maxima(found, self._groups[1:])

    def _maxima(self, values: list[Any], groups: list[Any]) -> list[float]:
        vector = torch.tensor(values, dtype=torch.float64, device=self._collective_device)
        for group in groups:
            dist.all_reduce(vector, dist.ReduceOp.MAX, group)
        return vector.tolist()

    def _generator_states(self) -> list[Any]:
        states = [random.getstate(), numpy.random.get_state(), torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state())
        return states

    def _set_generator_states(self, states: list[Any]) -> None:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(states[3])


def _checksum(states: list[Any]) -> int:
    python, (_, keys, position, *_), *torch_states = states
    checksum = zlib.crc32(keys, hash((python[1], position)) % _MODULUS)
    for each in torch_states:
        checksum = zlib.crc32(each.numpy(), checksum)
    return checksum


def _fingerprint(tensors: list[Tensor]) -> tuple[int, float, float]:
    """Returns a checksum of shapes and integers, a projection of the floats, and their norm."""
    exact = zlib.crc32(repr([tuple(each.shape) for each in tensors]).encode())
    projection = squares = 0.0
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_complex():
            continue
        flat = tensor.detach().reshape(-1)
        if not flat.is_floating_point():
            exact = zlib.crc32(flat.cpu().contiguous().numpy().data, exact)
            continue
        flat = flat[:: len(flat) // _SAMPLED_MAX | 1].cpu().double().nan_to_num(0, 0, 0)
        directions = torch.arange(len(flat), dtype=torch.float64, device="cpu").square().cos()
        projection += float(flat @ directions)
        squares += float(flat @ flat)
    return exact, projection, squares**0.5
