"""This module defines `Strategy`, in which the user says how a model is to be split."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

from monarch._base.checks import check_int
from monarch._base.errors import UsageError

DIMENSIONS = "data", "shard", "tensor", "pipeline", "expert", "context"
#: What a block computes again in its backward pass: nothing, all, or all but its matrix products.
Recompute = bool | Literal["selective"]


@dataclass(frozen=True, repr=False)
class Strategy:
    """A strategy gives the size of each kind of parallelism, and options for memory and speed.

    The six sizes multiply to the number of procs. The planner chooses whatever is None.
    """

    data: int | None = 1
    shard: int | None = 1
    tensor: int | None = 1
    pipeline: int | None = 1
    _: KW_ONLY
    expert: int | None = 1
    context: int | None = 1
    micro_batches: int | None = None
    interleave: int | None = 1
    sequence: bool | None = None
    recompute: Recompute | None = None
    reshard: bool | None = None
    precision: Literal["bfloat16"] | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        for name in (*DIMENSIONS, "micro_batches", "interleave"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), most=2**20)
        for name in ("sequence", "reshard", "compile"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise UsageError(f"{name} must be True or False, not {value!r}")
        if not (isinstance(self.recompute, bool | None) or self.recompute == "selective"):
            raise UsageError(
                f'recompute must be True, False or "selective", not {self.recompute!r}'
            )
        if self.pipeline == 1 and (self.interleave or 1) > 1:
            raise UsageError(f"interleave={self.interleave} needs a pipeline above 1")
        if self.tensor == 1 and self.sequence:
            raise UsageError(
                "sequence=True splits over the tensor ranks, so it needs tensor above 1"
            )
        if self.precision not in (None, "bfloat16"):
            raise UsageError(f'precision must be "bfloat16" or None, not {self.precision!r}')

    @classmethod
    def auto(cls, **fixed: Any) -> "Strategy":
        """Returns a strategy that leaves the sizes that are not named to the planner."""
        sizes: dict[str, Any] = dict.fromkeys((*DIMENSIONS, "interleave"))
        return cls(**sizes | fixed)

    def _splits_batches(self) -> bool:
        return bool({self.data, self.shard, self.expert, self.micro_batches} - {None, 1})

    def __repr__(self) -> str:
        settings = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"Strategy({', '.join(settings)})"
