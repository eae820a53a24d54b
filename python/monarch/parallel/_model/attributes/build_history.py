"""This module lets a process build a model many times, as if each time were the first."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from monarch._training.variables import variables_of_users_modules
from monarch.parallel._model.attributes.records import (
    ContentsRecord,
    VariableRecord,
    container_records,
    walk_model,
)


class BuildHistory:
    """A history remembers what the last model may have done to the variables of its process.

    Blocks that number themselves from a class's counter would otherwise differ between the ranks,
    since the first rank also builds a model to plan with.
    """

    def __init__(self) -> None:
        self._before_build: list[ContentsRecord] = []
        self._after_build: list[ContentsRecord] = []

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Undoes what the last model and its build did, and notes what the block changes."""
        self.undo_calls()
        _put_back(self._before_build)
        self._after_build = []
        variables = [*map(VariableRecord, variables_of_users_modules())]
        contents = [each for one in variables for each in container_records(one.subject.get())]
        try:
            yield
        finally:
            self._before_build = [each for each in (*variables, *contents) if each.has_changed()]

    def note_built(self, model: nn.Module, loss: Any) -> None:
        walked = walk_model(model, loss, only_variables=True)
        self._after_build = [each for *_, own in walked for each in own]

    def undo_calls(self) -> None:
        """Gives the variables the values that they had when the last model was new."""
        _put_back(self._after_build)


def _put_back(records: list[ContentsRecord]) -> None:
    for record in records:
        if record.has_changed():
            record.put(record.saved)
