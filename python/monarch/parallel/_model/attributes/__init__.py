"""This package saves, restores and transfers the plain attributes of a model's modules.

A plain attribute is one that is no parameter, buffer or submodule: a counter, a cache, a config.
`records` copies the objects that such attributes lead to, `snapshots` undoes changes to them, and
`changes` carries changes to the same model in another process. The globals, class attributes and
closures that the model's code uses count as its attributes, and `build_history` resets them.
"""

from monarch.parallel._model.attributes.build_history import BuildHistory
from monarch.parallel._model.attributes.changes import AttributeBaseline, AttributeChanges
from monarch.parallel._model.attributes.snapshots import Snapshot, generators_of, restore, snapshot

__all__ = [
    "AttributeBaseline",
    "AttributeChanges",
    "BuildHistory",
    "Snapshot",
    "generators_of",
    "restore",
    "snapshot",
]
