"""What is wrong with the placement of running processes."""

from __future__ import annotations

from . import _host
from ._native import Plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Finding:
    """One thing that is wrong. `kind` names it, as in `overlap`, and `details` has its numbers."""

    __module__ = "pinfold"

    def __init__(self, message: str, details: dict[str, Any]) -> None:
        self.message = message
        self.kind: str = details.pop("kind")
        self.details = details

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"<Finding {self.message}>"


class Audit:
    """What `audit` saw. `findings` is empty if all is well.

    `processes` has the same entries as `pinfold audit --format json`. `gone` has the ids of the
    processes that ended during the audit.
    """

    __module__ = "pinfold"

    def __init__(self, seen: dict[str, Any], messages: list[str]) -> None:
        self.findings: list[Finding] = list(map(Finding, messages, seen["findings"]))
        self.processes: list[dict[str, Any]] = seen["processes"]
        self.gone: list[int] = seen["gone"]

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings)) or "nothing is misplaced"

    def __repr__(self) -> str:
        return f"<Audit processes={len(self.processes)} findings={self.findings}>"


def audit(*pids: int, plan: Plan | None = None) -> Audit:
    """Watches these processes and their descendants for 0.2 s.

    Without `pids` it watches all of the user's other processes.
    With a `plan`, any drift from it is a finding too.
    """
    return Audit(*_host.host().audit(pids, plan))
