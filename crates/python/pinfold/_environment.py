"""Changes to `os.environ`, and what it was before them."""

from __future__ import annotations

import os

# A value of None stands for a variable that is not set.
Variables = dict[str, str | None]

# For each variable that a pin has changed: what it was, and what the pin made it.
_changed: dict[str, tuple[str | None, str | None]] = {}


def originals() -> Variables:
    """What the variables were before any pin, unless the program has set them since.

    Plans start from these. Otherwise a process pinned to one GPU could never take another.
    """
    changed = list(_changed.items())
    return {name: old for name, (old, new) in changed if os.environ.get(name) == new}


def adopt() -> None:
    """Makes the present environment the original one."""
    _changed.clear()


def change(variables: Variables) -> Variables:
    """Sets and removes variables, and gives the values that they had."""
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
