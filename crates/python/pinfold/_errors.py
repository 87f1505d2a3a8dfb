"""Errors and warnings."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any


class Error(Exception):
    """Any failure of pinfold.

    `kind` says what can be done about it, as in `invalid_input` or `permission_denied`. Messages
    change between releases, and kinds do not.
    """

    __module__ = "pinfold"

    def __init__(self, message: str, kind: str = "system") -> None:
        # Pickle calls the class with the message alone, and then restores the attributes.
        super().__init__(message)
        self.kind = kind


class Refusal(Error):
    """A job that does not fit.

    `reason` names what is lacking, as in `too_few_cpus`, and `details` has its numbers. Each item
    of `suggestions` is a dict of keywords to change, with which the job would fit.
    """

    __module__ = "pinfold"

    def __init__(
        self, message: str, kind: str = "does_not_fit", refusal: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message, kind)
        refusal = refusal or {}
        reason = refusal.get("reason", {})
        self.reason: str = reason.get("name", "unknown")
        self.details: dict[str, Any] = reason.get("details", {})
        self.suggestions: list[dict[str, Any]] = [
            _keywords(suggestion) for suggestion in refusal.get("suggestions", [])
        ]


def add_lines(error: BaseException, lines: list[str]) -> None:
    """Adds lines to the message of an `Error`. Any other exception stays as it is."""
    if isinstance(error, Error):
        error.args = ("\n".join([str(error), *lines]),)


def _keywords(suggestion: dict[str, Any]) -> dict[str, Any]:
    """A suggestion as keywords. A nested key, as in `arenas.budget`, gives the whole `arenas`."""
    keywords = {}
    for change in suggestion["changes"]:
        key, inner, _ = change["key"].partition(".")
        keywords[key] = suggestion["job"][key] if inner else change["value"]
    return keywords


class PlacementWarning(UserWarning):
    """Something that does not stop a job, and that its user should know."""

    __module__ = "pinfold"


def warn(message: str) -> None:
    """Warns at the line that called into this package."""
    import warnings

    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PlacementWarning, stacklevel=level)
