"""Opens pickles in users' checkpoints and saved jobs, which may name modules that have moved."""

import io
import pickle
from typing import Any

#: The modules that format 1 can name, and where their contents are now.
_MOVED_MODULES = {
    "monarch.actor._tensors": "monarch._runtime.serialization.tensors",
    "monarch.actor._pickling": "monarch._runtime.serialization.pickling",
    "monarch.actor._class_versions": "monarch._runtime.serialization.class_versions",
    "monarch.actor._command": "monarch._runtime.command",
    "monarch.config._enums": "monarch._settings.enums",
}


class StoredUnpickler(pickle.Unpickler):
    """An unpickler that finds this package's functions and classes under their former names too."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED_MODULES.get(module, module), name)


def load_stored(data: bytes) -> Any:
    return StoredUnpickler(io.BytesIO(data)).load()
