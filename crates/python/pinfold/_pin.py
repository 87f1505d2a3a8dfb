"""Pinning this process from inside."""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from . import _environment, _host, _native
from ._errors import Error, warn
from ._ledger import Grant, tasks_of
from ._libraries import OMP_THREADS, Libraries, user_thread_variables
from ._native import Plan, Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from typing_extensions import Unpack

    from ._job import Job


class Pin:
    """This process, pinned to `task` until the `with` block ends or `undo` is called."""

    __module__ = "pinfold"

    def __init__(self, host: _native.Host, placed: _native.Placed) -> None:
        self.task: Task = placed.task
        self._host = host
        self._undos: list[Callable[[], object]] = [placed.undo]
        _active_pins.append(self)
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

        # Reset the variables that only an earlier pin set, since they describe another task.
        variables = _host.starting_variables() | ours
        before = _environment.change(variables)
        self._undos.append(lambda: _environment.change(before))
        if ours.get("PINFOLD_JOB"):
            grant_pin = _host.GrantPin(self.task.cpus, variables)
            _host.grant_pins.append(grant_pin)
            self._undos.append(lambda: _host.grant_pins.remove(grant_pin))
        already_read: dict[str, list[str]] = {}
        for name, value in variables.items():
            if value != before[name] and (runtime := libraries.has_read(name)):
                already_read.setdefault(runtime, []).append(name)
        notes += [
            f"{runtime} has already read {' and '.join(names)}, so this process keeps the GPUs "
            "and the numbers that it had: pin before the first call that uses or counts GPUs"
            for runtime, names in already_read.items()
        ]

        threads = int(ours.get(OMP_THREADS) or placed.threads)
        self._undos.append(libraries.resize_pools(threads, user_thread_variables(ours)))
        for note in notes + _forkserver_notes():
            warn(note)

    @property
    def stray_bytes(self) -> int:
        """The process's memory on NUMA nodes other than the task's. A pin moves no pages."""
        return self._host.stray_bytes(self.task)

    def undo(self) -> None:
        """Restores the threads' CPUs, the memory policy, the variables and the pools' sizes.

        Any later pins that are still in force are undone too.
        """
        if self in _active_pins:
            self._end()
            for note in _forkserver_notes():
                warn(note)

    def _end(self) -> None:
        while self in _active_pins:
            _active_pins.pop()._restore()

    def _restore(self) -> None:
        undos, self._undos = self._undos, []
        try:
            # Restore the CPUs first, so that a pool that grows starts its threads on the old ones.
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


# The pins that have not been undone, innermost last.
_active_pins: list[Pin] = []
# The affinity of each thread that is in the middle of a fork under a pin.
_forking: dict[int, set[int]] = {}


def _before_fork() -> None:
    if _active_pins:
        _forking[get_ident()] = os.sched_getaffinity(0)


def _after_fork_in_child() -> None:
    """Pins the child again, since LLVM's and Intel's OpenMP reset its affinity at a fork."""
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
    """Pins this process to a task, or to the only task of a plan or a grant.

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
    """Pins this process to its share of the host, as `pinfold exec` does under a launcher.

    All ranks of a host must give the same keywords. Without a launcher it is the only rank.
    """
    host = _host.host()
    return Pin(host, host.pin_rank(_host.within_grant(job)))
