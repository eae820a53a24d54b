"""A plan, and its file."""

import dataclasses
import json
import os
import uuid
from dataclasses import dataclass
from typing import Any

from monarch._base.checks import check_int, check_positive
from monarch._base.errors import UsageError
from monarch._training.checkpoint.directory import local_path
from monarch.parallel._strategy import DIMENSIONS, Strategy

FORMAT = 1
_FILE_BYTES_MAX = 64 << 20


@dataclass(frozen=True)
class Block:
    name: str
    recompute: bool
    reshard: bool


@dataclass(frozen=True)
class Stage:
    blocks: list[Block]
    seconds: float
    memory: dict[str, float]  # at its peak, on its fullest proc


@dataclass(frozen=True)
class RunnerUp:
    strategy: Strategy
    seconds: float
    memory: float
    fits: bool
    reason: str


@dataclass(frozen=True, repr=False)
class Plan:
    """All that the planner has chosen, and what it expects of one step."""

    strategy: Strategy
    rows: list[int]  # of the sample, on each data rank
    stages: list[Stage]
    tables: dict[str, int | None]  # the shard rank that has all of one, or None if split by row
    splits: dict[str, str]
    breakdown: dict[str, float]  # of the seconds
    sent_bytes: float
    cluster: str
    capacity: float  # the bytes that its smallest device has
    search_seconds: float
    runners_up: list[RunnerUp]
    #: What it means for the quantities of a whole batch. They come from the model, not from a file.
    notes: list[str] = dataclasses.field(default_factory=list, compare=False)

    @property
    def seconds(self) -> float:
        return sum(self.breakdown.values())

    @property
    def memory(self) -> float:
        """The highest peak of any proc, in bytes."""
        return max(sum(stage.memory.values()) for stage in self.stages)

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = dataclasses.asdict(self)
        del fields["notes"]
        text, path = json.dumps({"format": FORMAT} | fields, indent=1), local_path(path)
        partial = path.with_name(f".partial-{uuid.uuid4().hex}")
        try:
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        with open(local_path(path), "rb") as file:
            data = file.read(_FILE_BYTES_MAX + 1)
        try:
            if len(data) > _FILE_BYTES_MAX:
                raise ValueError("it is larger than 64 MiB")
            fields = dict(json.loads(data))
            if (version := fields.pop("format")) != FORMAT:
                raise ValueError(f"it has the format {version!r}, and this release reads {FORMAT}")
            return _checked(_from_fields(fields))
        except KeyError as error:
            raise UsageError(f"{path} is not a plan: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"{path} is not a plan: {error}") from None

    def __repr__(self) -> str:
        return f"<Plan for {self.strategy}>"

    def __str__(self) -> str:
        from monarch.parallel._plan_display import show

        return show(self)


def _from_fields(fields: dict[str, Any]) -> Plan:
    stages = [
        Stage(**each | {"blocks": [Block(**block) for block in each["blocks"]]})
        for each in fields["stages"]
    ]
    others = [
        RunnerUp(**each | {"strategy": Strategy(**each["strategy"])})
        for each in fields["runners_up"]
    ]
    fields.update(strategy=Strategy(**fields["strategy"]), stages=stages, runners_up=others)
    return Plan(**fields)


def _checked(plan: Plan) -> Plan:
    """It may have been edited by hand."""
    data, shard, _, pipeline, _ = (
        check_int(name, getattr(plan.strategy, name)) for name in (*DIMENSIONS, "micro_batches")
    )
    if len(plan.rows) != data * shard or not sum(check_int("rows", n, 0, 2**24) for n in plan.rows):
        raise ValueError(f"rows needs a number for each of {data * shard} data ranks, not all 0")
    if len(plan.stages) != pipeline or not all(stage.blocks for stage in plan.stages):
        raise ValueError(f"pipeline={pipeline} needs so many stages, each with a block")
    for block in (block for stage in plan.stages for block in stage.blocks):
        if [*map(type, dataclasses.astuple(block))] != [str, bool, bool]:
            raise ValueError(f"a block has a name, and true or false twice, unlike {block}")
    for name, owner in plan.tables.items():
        if owner is not None:
            check_int(f"the shard rank of {name}", owner, 0, shard - 1)
    check_positive("capacity", plan.capacity)
    str(plan)  # which does arithmetic on all the figures
    return plan
