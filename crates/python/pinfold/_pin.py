"""Pinning this process from inside."""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from . import _environment, _host, _native
from ._errors import Error, warn
from ._ledger import Grant, tasks_of
from ._libraries import COUNT, Libraries, users_counts
from ._native import Plan, Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from typing_extensions import Unpack

    from ._job import Job


class Pin:
    """This process in the place of `task`. It stays there until its `with` block ends, if any."""

    __module__ = "pinfold"

    def __init__(self, host: _native.Host, placed: _native.Placed) -> None:
        self.task: Task = placed.task
        self._host = host
        self._undos: list[Callable[[], object]] = [placed.undo]
        _in_force.append(self)
        try:
            self._finish(placed)
        except BaseException:
            self._end()
            raise

    def _finish(self, placed: _native.Placed) -> None:
        libraries, notes, ours = Libraries(), placed.notes, placed.variables
        if libraries.openmp_binds():
            notes.append(
                "OpenMP chose CPUs for its threads before the pin, and may move them back there: "
                "pin before importing torch or NumPy, or unset OMP_PROC_BIND and OMP_PLACES"
            )

        # What an earlier pin set and this one does not would describe the wrong task.
        variables = _host.starting_variables() | ours
        before = _environment.change(variables)
        self._undos.append(lambda: _environment.change(before))
        if ours.get("PINFOLD_JOB"):
            confinement = _host.Confinement(self.task.cpus, variables)
            _host.confinements.append(confinement)
            self._undos.append(lambda: _host.confinements.remove(confinement))
        unread: dict[str, list[str]] = {}
        for name, value in variables.items():
            if value != before[name] and (runtime := libraries.has_read(name)):
                unread.setdefault(runtime, []).append(name)
        notes += [
            f"{runtime} has already read {' and '.join(names)}, so this process keeps the GPUs "
            "and the numbers that it had: pin before the first call that uses or counts GPUs"
            for runtime, names in unread.items()
        ]

        threads = int(ours.get(COUNT) or placed.threads)
        self._undos.append(libraries.resize_pools(threads, users_counts(ours)))
        for note in notes + _forkserver_notes():
            warn(note)

    @property
    def stray_bytes(self) -> int:
        """How much of the process's memory is on other nodes than the task's. Pins move no page."""
        return self._host.stray_bytes(self.task)

    def undo(self) -> None:
        """Restores the threads' CPUs, the memory policy, the variables and the pools' sizes.

        Later pins that are still in force end with it.
        """
        if self in _in_force:
            self._end()
            for note in _forkserver_notes():
                warn(note)

    def _end(self) -> None:
        while self in _in_force:
            _in_force.pop()._restore()

    def _restore(self) -> None:
        undos, self._undos = self._undos, []
        try:
            # First, so that a pool that grows starts its threads on the old CPUs.
            for undo in undos[:1]:
                undo()
        finally:
            for undo in undos[1:]:
                undo()

    def __enter__(self) -> Pin:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<Pin to {self.task!r}{'' if self._undos else ', undone'}>"

    def _repr_svg_(self) -> str:
        return self.task._repr_svg_()


# Innermost last.
_in_force: list[Pin] = []
# The CPUs of each thread that is forking under a pin.
_forking: dict[int, set[int]] = {}


def _before_fork() -> None:
    if _in_force:
        _forking[get_ident()] = os.sched_getaffinity(0)


def _after_fork_in_child() -> None:
    """LLVM's and Intel's OpenMP have just given the child the CPUs from before the pin."""
    if cpus := _forking.pop(get_ident(), None):
        os.sched_setaffinity(0, cpus)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _forking.pop(get_ident(), None),
    after_in_child=_after_fork_in_child,
)


def _forkserver_notes() -> list[str]:
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if getattr(server, "_forkserver_pid", None) is None:
        return []
    return [
        "multiprocessing's fork server is running, and its workers keep the CPUs and variables "
        "that it started with: give their pool a worker_initializer"
    ]


def pin(place: Task | Plan | Grant) -> Pin:
    """Puts this process in the place of a task, or of the only task of a plan or a grant.

    It moves every thread, sets the memory policy and the task's variables, and resizes the thread
    pools that are loaded. If the kernel grants less, it changes nothing and raises `Error`.
    """
    if not isinstance(place, Task):
        tasks = tasks_of(place)
        if len(tasks) != 1:
            message = f"the job has {len(tasks)} tasks: pin one of them, as in `.tasks[0]`"
            raise Error(message, "invalid_input")
        place = tasks[0]
    host = _host.host()
    return Pin(host, host.pin(place))


def pin_rank(**job: Unpack[Job]) -> Pin:
    """Puts this process in its share of the host, as `pinfold exec` does under a launcher.

    All ranks of a host must give the same keywords. Without a launcher it is the only rank.
    """
    host = _host.host()
    return Pin(host, host.pin_rank(_host.confined(job)))
