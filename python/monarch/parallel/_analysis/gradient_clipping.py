"""This module finds hooks and `autograd.Function`s that clip the gradient of an activation.

Any other backward pass is linear, so a micro-batch can start it at any scale. One that clips needs
the scale that a single process would have.
"""

import enum

from monarch.parallel._analysis.trace import Trace

_BY_VALUE = frozenset(
    {"clamp", "clamp_min", "clamp_max", "hardtanh", "minimum", "maximum", "sign", "tanh"}
    | {"gt", "ge", "lt", "le"}
)
_BY_NORM = frozenset({"linalg_vector_norm", "norm", "renorm"})
#: Quantization divides by these before it clamps, so the scale does not matter to it.
_EXTREMES = frozenset({"amax", "max"})

NEEDS_WHOLE_BATCH = (
    "the model clips the gradient of an activation {}, so the batch cannot be split. Use a "
    "strategy with data, shard and micro_batches of 1, or clip the weights' gradients with clip="
)


class Clipping(enum.Enum):
    """This says whether a gradient is clipped element by element, or as a whole."""

    BY_VALUE = enum.auto()
    BY_NORM = enum.auto()


def find_clipping(trace: Trace) -> Clipping | None:
    """Hooks on parameters do not count, since they are run on the whole batch's gradient."""
    operations = [each for each in trace.operations if each.location.is_backward]
    if not operations:
        return None
    gradients = {view.storage for view in operations[0].outputs.values()}
    found = None
    for operation in operations:
        reads_gradient = any(view.storage in gradients for view in operation.reads)
        if operation.location.is_for_weight or not reads_gradient:
            continue
        name = operation.function.overloadpacket.__name__.removesuffix("_")
        if name in _EXTREMES:
            break
        if name in _BY_NORM:
            return Clipping.BY_NORM
        if name in _BY_VALUE:
            found = Clipping.BY_VALUE
        gradients |= {view.storage for view in (*operation.outputs.values(), *operation.changes)}
    return found
