"""This module defines `Strategy`, in which the user says how a model is to be split."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

from monarch._base.checks import check_int
from monarch._base.errors import UsageError

DIMENSIONS = "data", "shard", "tensor", "pipeline"


@dataclass(frozen=True, repr=False)
class Strategy:
    """A strategy gives the size of each kind of parallelism, and options for memory and speed.

    The four sizes multiply to the number of procs. The planner chooses whatever is None.
    """

    data: int | None = 1
    shard: int | None = 1
    tensor: int | None = 1
    pipeline: int | None = 1
    _: KW_ONLY
    micro_batches: int | None = None
    recompute: bool | None = None
    reshard: bool | None = None
    precision: Literal["bfloat16"] | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        for name in (*DIMENSIONS, "micro_batches"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), most=2**20)
        for name in ("recompute", "reshard", "compile"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise UsageError(f"{name} must be True or False, not {value!r}")
        if self.precision not in (None, "bfloat16"):
            raise UsageError(f'precision must be "bfloat16" or None, not {self.precision!r}')

    @classmethod
    def auto(cls, **fixed: Any) -> "Strategy":
        """Returns a strategy that leaves the sizes that are not named to the planner."""
        sizes: dict[str, Any] = dict.fromkeys(DIMENSIONS)
        return cls(**sizes | fixed)

    def _splits_batches(self) -> bool:
        return bool({self.data, self.shard, self.micro_batches} - {None, 1})

    def __repr__(self) -> str:
        settings = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"Strategy({', '.join(settings)})"
