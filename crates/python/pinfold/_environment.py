"""Changing `os.environ`, and remembering the original values."""

from __future__ import annotations

import os

# A value of None stands for a variable that is not set.
Variables = dict[str, str | None]

# For each variable that a pin has changed: its original value, and the value that the pin set.
_changed: dict[str, tuple[str | None, str | None]] = {}


def originals() -> Variables:
    """The values from before any pin, except of variables that the program has set since.

    Plans start from these. Otherwise a process pinned to one GPU could never take another.
    """
    changed = list(_changed.items())
    return {name: old for name, (old, new) in changed if os.environ.get(name) == new}


def forget_changes() -> None:
    """Treats the present environment as the original one from now on."""
    _changed.clear()


def change(variables: Variables) -> Variables:
    """Sets and removes variables, and returns the values that they had."""
    first, before = originals(), {}
    for name, value in variables.items():
        before[name] = os.environ.get(name)
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
        original = first.get(name, before[name])
        if value == original:
            _changed.pop(name, None)
        else:
            _changed[name] = (original, value)
    return before
