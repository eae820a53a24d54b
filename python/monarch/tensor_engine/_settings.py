"""This module reads and applies torch's global settings that change what an operator computes.

The procs follow the script's settings.
"""

import contextlib
from typing import Any, NamedTuple

import torch

from monarch._torch.settings import SETTINGS, attention_settings, older_setting

_GETTERS = [each.get for each in SETTINGS]

Values = list[Any]
DEFAULTS: Values = [each.default for each in SETTINGS]


class SettingsDelta(NamedTuple):
    """These are the settings that the script has changed.

    Only they are sent, so that a proc keeps whatever else it has set for itself.
    """

    older: dict[str, Any]  # by name
    by_number: dict[int, Any]  # by position in `SETTINGS`

    def followed_by(self, later: "SettingsDelta") -> "SettingsDelta":
        return SettingsDelta(self.older | later.older, self.by_number | later.by_number)


def current() -> Values:
    return [get() for get in _GETTERS]


def changes(before: Values, now: Values) -> SettingsDelta:
    by_number = {number: value for number, value in enumerate(now) if value != before[number]}
    older = {}
    for number in by_number:
        if name := SETTINGS[number].older:
            with contextlib.suppress(RuntimeError):  # the script uses only the newer form
                older[name] = older_setting(name).get()
    # Applying an older setting overwrites all that it covers, so those are sent too.
    for number, setting in enumerate(SETTINGS):
        if setting.older in older:
            by_number[number] = now[number]
    return SettingsDelta(older, by_number)


def apply(worker: object, changes: SettingsDelta) -> None:
    """Runs on a worker, as a command."""
    for name, value in changes.older.items():
        older_setting(name).set(value)
    for number, value in changes.by_number.items():
        SETTINGS[number].set(value)


def of_the_controller() -> Values:
    """Returns the settings that decide which operators the script issues."""
    return [
        *attention_settings(),
        torch.backends.mha.get_fastpath_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
    ]
