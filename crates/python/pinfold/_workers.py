"""Initializers for the workers of pools and of DataLoaders."""

from __future__ import annotations

import os

from . import _environment, _host, _native
from ._errors import Error, warn
from ._ledger import Grant, tasks_of
from ._libraries import Libraries, user_thread_variables
from ._native import Plan, Task, Topology
from ._pin import pin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from threading import Thread
    from typing import Any

    from typing_extensions import Unpack

    from ._job import Job

_RETRY_SECONDS = 0.05


def worker_initializer(
    place: Plan | Grant | None = None, /, **job: Unpack[Job]
) -> Callable[[], Task]:
    """An `initializer` for a pool of processes or threads that pins each worker to its own task.

    The tasks are those of a plan or a grant. With a job's keywords instead, the tasks divide the
    CPUs and GPUs that this process has now. A worker that replaces another gets the same task.
    """
    if place is None:
        if all(job.get(key) is None for key in ("tasks", "gpus", "cpu_list")):
            raise Error("say how many workers there are, as in `tasks=4`", "invalid_input")
        host = _host.host(variables={})
        place = host.plan(host.topology_within_affinity(), job)
    elif job:
        raise TypeError("give either a plan or a job's keywords")
    # Check here: if a worker's initializer raises, a `Pool` starts new workers for ever.
    lacking = set().union(*(task.cpus for task in tasks_of(place))) - _host.topology().allowed_cpus
    plan = place.plan if isinstance(place, Grant) else place
    if lacking and not plan.job.get("best_effort"):
        raise Error(f"the plan has CPU {min(lacking)}, which is not allowed here", "does_not_fit")
    if "max_millicpus" in plan.job and not plan.job.get("best_effort"):
        raise Error("a pin cannot enforce `max_millicpus`, which needs a cgroup", "unsupported")
    return _TaskInitializer(plan)


class _TaskInitializer:
    """Gives each worker a task that no other worker has.

    A worker process holds task n by locking byte n of an unlinked file. The kernel frees that lock
    however the worker ends, and the worker's children do not inherit it.
    """

    def __init__(self, plan: Plan) -> None:
        import tempfile
        import threading
        import weakref

        self._plan, self._owner = plan, os.getpid()
        simulator = _host.simulator(_native.Settings())
        self._simulated = simulator.topology if simulator else None
        # TMPDIR may be on a cluster's file system, which may have no locks.
        directory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.TemporaryFile(dir=directory) as file:
            self._file = os.dup(file.fileno())
        weakref.finalize(self, _close, self._file, self._owner)
        self._threads: dict[int, Thread] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> tuple[Plan, Any, Topology | None]:
        from multiprocessing.reduction import DupFd

        return self._plan, DupFd(self._file), self._simulated

    def __setstate__(self, state: tuple[Plan, Any, Topology | None]) -> None:
        self._plan, self._file, self._owner = state[0], state[1].detach(), 0
        if state[2] is not None:
            _host.Simulator(state[2]).__enter__()

    def __call__(self) -> Task:
        if os.getpid() == self._owner:
            task = self._claim(self._take_for_thread)
            for note in _host.host().pin_thread(task):
                warn(note)
            return task
        task = self._claim(self._take_for_process)
        # Treat the parent's pin as the starting state, as it is for a spawned worker.
        _environment.forget_changes()
        _host.grant_pins.clear()
        return pin(task).task

    def _claim(self, take: Callable[[int], bool]) -> Task:
        import time

        tasks, warned = self._plan.tasks, False
        while True:
            for index, task in enumerate(tasks):
                if take(index):
                    return task
            # Wait instead of raising, which would make a `Pool` start new workers for ever.
            if not warned:
                warn(f"the pool has more workers than its {len(tasks)} tasks, so this one is idle")
            warned = True
            time.sleep(_RETRY_SECONDS)

    def _take_for_process(self, index: int) -> bool:
        import fcntl

        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _take_for_thread(self, index: int) -> bool:
        import threading

        with self._lock:
            own, holder = threading.current_thread(), self._threads.get(index)
            if holder and holder is not own and holder.is_alive():
                return False
            self._threads[index] = own
            return True


def _close(file: int, owner: int) -> None:
    """Closes the file only in the process that made it, since a worker would lose its lock."""
    if os.getpid() == owner:
        os.close(file)


def worker_init_fn(role: str = "loader") -> Callable[[int], None]:
    """A `worker_init_fn` that keeps a DataLoader's workers on the CPUs of one of the task's roles.

    The role comes from an earlier pin, or from `pinfold run` or `pinfold exec`.
    """
    cpus = os.environ.get(f"PINFOLD_ROLE_{role.upper()}")
    if not cpus:
        raise Error(
            f"the task has no role {role!r}: pin it with `roles={{{role!r}: 1}}` first, "
            f"or start it with `--role {role}=1`",
            "not_found",
        )
    return _RoleInitializer(sorted(_native.cpu_set(cpus)))


class _RoleInitializer:
    def __init__(self, cpus: list[int]) -> None:
        self._cpus = cpus

    def __call__(self, worker: int) -> None:
        _host.host().pin_cpus(self._cpus)
        # The workers share the role, so each gets one thread, as in torch's own pool.
        Libraries().resize_pools(1, user_thread_variables(ours=["OMP_NUM_THREADS"]))
