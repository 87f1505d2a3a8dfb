"""Grants from the machine's ledger."""

from __future__ import annotations

import os
import sys

from . import _host, _native
from ._errors import Error
from ._native import Plan, Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._job import Job


class Grant:
    """A part of the machine that no other pinfold job gets. `admit` makes one.

    It lasts until its `with` block ends, `release` is called, or the process exits.
    """

    __module__ = "pinfold"

    def __init__(self, lease: _native.Lease) -> None:
        import atexit

        self._lease = lease
        self._released = False
        self.name: str = lease.name
        self.cpus: frozenset[int] = lease.cpus
        self.plan: Plan = lease.plan
        self.tasks: tuple[Task, ...] = lease.plan.tasks
        _host.held_grants.add(self.name)
        atexit.register(self.release)

    def release(self) -> None:
        """Releases the grant, but undoes no pin. In a forked child it does nothing."""
        import atexit

        if not self._released:
            _host.held_grants.discard(self.name)
        self._released = True
        self._lease.release()
        atexit.unregister(self.release)

    def __enter__(self) -> Grant:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> str:
        raise TypeError("a grant stays with its process: send its plan or one of its tasks")

    def __repr__(self) -> str:
        return f"<Grant {self.name!r} of {self.plan!r}{', released' if self._released else ''}>"

    def _repr_svg_(self) -> str:
        return self.plan._repr_svg_()


def tasks_of(place: Plan | Grant) -> tuple[Task, ...]:
    if not isinstance(place, Plan | Grant):
        raise TypeError(f"expected what plan() or admit() gives, not {type(place).__name__}")
    if isinstance(place, Grant) and place._released:
        raise Error(f"the grant {place.name!r} has been released", "not_found")
    return place.tasks


def admit(
    *, wait: bool = False, timeout: float | None = None, name: str | None = None, **job: Unpack[Job]
) -> Grant:
    """Admits a job to the ledger, on what other jobs leave free. It pins nothing: see `pin`.

    The job has one task unless it says otherwise. Where there is no room, it raises `Refusal` or,
    with `wait` or `timeout`, queues for at most `timeout` seconds. `name` is the job's name in
    `pinfold ledger show`.
    """
    if wait and timeout is None:
        timeout = float("inf")
    sim = _host.simulator(_native.Settings())
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    program = script if script.isprintable() and script not in ("", "-", "-c") else "python"
    host = _host.host(_host.admitting_variables())
    return Grant(host.admit(job, sim._ledger() if sim else None, name, program, timeout))
