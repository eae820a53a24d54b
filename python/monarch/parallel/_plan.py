"""This module defines a plan, which is the planner's result, and the JSON file that stores one."""

import dataclasses
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from monarch._base.checks import check_int, check_positive
from monarch._base.errors import UsageError
from monarch._training.checkpoint.paths import local_path
from monarch.parallel._plan_display import format_plan
from monarch.parallel._strategy import DIMENSIONS, Recompute, Strategy

FORMAT = 2
_FILE_BYTES_MAX = 64 << 20


@dataclass(frozen=True)
class Block:
    """A block is one module that a plan treats as a whole, such as a transformer layer."""

    name: str
    recompute: Recompute
    reshard: bool


@dataclass(frozen=True)
class Stage:
    """A stage is the blocks that the same procs execute in a pipeline.

    They are consecutive, or in an interleaved pipeline form several runs, which are its *chunks*.
    """

    blocks: list[Block]
    seconds: float
    #: The bytes of each kind, at the peak of the stage's fullest proc.
    memory: dict[str, float]


@dataclass(frozen=True)
class RunnerUp:
    """A runner-up is a strategy that the planner has considered, with the reason that it lost."""

    strategy: Strategy
    seconds: float
    memory: float
    fits: bool
    reason: str


@dataclass(frozen=True, repr=False)
class Plan:
    """A plan holds all that the planner has chosen, and what it expects of one step."""

    strategy: Strategy
    #: How many rows of the sample each data rank takes.
    rows: list[int]
    stages: list[Stage]
    #: For each embedding table, the shard rank that has all of it, or None if it is split by row.
    tables: dict[str, int | None]
    splits: dict[str, str]
    #: The seconds of one step, by what they are spent on.
    breakdown: dict[str, float]
    sent_bytes: float
    cluster: str
    #: The bytes of memory that the cluster's smallest device has.
    capacity: float
    search_seconds: float
    runners_up: list[RunnerUp]
    #: What the plan means for statistics of the whole batch. These are not saved in the file.
    notes: list[str] = dataclasses.field(default_factory=list, compare=False)

    @property
    def seconds(self) -> float:
        return sum(self.breakdown.values())

    @property
    def memory(self) -> float:
        """The highest peak of any proc, in bytes."""
        return max(sum(stage.memory.values()) for stage in self.stages)

    def stages_of(self, blocks: Sequence[str]) -> list[int]:
        """Returns the number of the stage that has each of these blocks."""
        numbers = {each.name: n for n, stage in enumerate(self.stages) for each in stage.blocks}
        return [numbers[name] for name in blocks]

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = dataclasses.asdict(self)
        del fields["notes"]
        text = json.dumps({"format": FORMAT} | fields, indent=1)
        path = local_path(path)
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
            if (version := fields.pop("format")) not in (1, FORMAT):
                raise ValueError(
                    f"it has the format {version!r}, and this release reads 1 to {FORMAT}"
                )
            return _checked(_from_fields(fields))
        except KeyError as error:
            raise UsageError(f"{path} is not a plan: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"{path} is not a plan: {error}") from None

    def __repr__(self) -> str:
        return f"<Plan for {self.strategy}>"

    def __str__(self) -> str:
        return format_plan(self)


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
    """Validates a plan that was read from a file, which may have been edited by hand."""
    names = *DIMENSIONS, "micro_batches", "interleave"
    data, shard, _, pipeline, expert, context, *_ = (
        check_int(name, getattr(plan.strategy, name)) for name in names
    )
    data_ranks = data * shard * expert
    if len(plan.rows) != data_ranks or not sum(check_int("rows", n, 0, 2**24) for n in plan.rows):
        raise ValueError(f"rows needs a number for each of {data_ranks} data ranks, not all 0")
    if len(plan.stages) != pipeline or not all(stage.blocks for stage in plan.stages):
        raise ValueError(f"pipeline={pipeline} needs so many stages, each with a block")
    blocks = [block for stage in plan.stages for block in stage.blocks]
    for block in blocks:
        kinds = [*map(type, dataclasses.astuple(block))]
        if kinds != [str, str if block.recompute == "selective" else bool, bool]:
            raise ValueError(
                f"a block has a name, and true or false twice, unlike {block}. "
                'Only recompute may be "selective"'
            )
    for name, owner in plan.tables.items():
        if owner is not None:
            check_int(f"the shard rank of {name}", owner, 0, shard * expert * context - 1)
    check_positive("capacity", plan.capacity)
    for name, figure in _figures(plan):
        if not isinstance(figure, int | float):
            raise ValueError(f"{name} must be a number, not {figure!r}")
    str(plan)  # raises for any other field that cannot be shown
    return plan


def _figures(plan: Plan) -> Iterator[tuple[str, object]]:
    """Yields the times and sizes that a plan reports, each with its place in the file."""
    yield "sent_bytes", plan.sent_bytes
    yield "search_seconds", plan.search_seconds
    for kind, seconds in plan.breakdown.items():
        yield f"breakdown.{kind}", seconds
    for index, stage in enumerate(plan.stages):
        yield f"stages[{index}].seconds", stage.seconds
        for kind, size in stage.memory.items():
            yield f"stages[{index}].memory.{kind}", size
    for index, other in enumerate(plan.runners_up):
        yield f"runners_up[{index}].seconds", other.seconds
        yield f"runners_up[{index}].memory", other.memory
