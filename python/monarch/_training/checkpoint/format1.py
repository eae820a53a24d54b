"""These functions turn the two manifests of format 1 into the fields of the present one.

In format 1, `monarch.ft` and `monarch.parallel` each had a manifest of their own. Each of the two
packages has a module of this name too, for what its `objects.pickle` held.
"""

from typing import Any

#: The name of the manifest that `monarch.parallel` wrote.
TRAINER_MANIFEST = "trainer.json"


def upgrade_ft_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"writer": "monarch.ft"}


def upgrade_trainer_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """The position in the data is not in this manifest, but only in `objects.pickle`."""
    if fields["format"] != 1:
        raise ValueError(f"{TRAINER_MANIFEST} belongs to format 1, not {fields['format']!r}")
    return {
        "format": 1,
        "writer": "monarch.parallel",
        "step": fields["steps"],
        "samples": 0,
        "sampling": {},
        "files": fields.get("files", {}),
    }
