"""The machine that calls act on, real or simulated, and plans for any machine."""

from __future__ import annotations

import os

from . import _environment, _native
from ._errors import Error, add_lines
from ._native import Plan, Task, Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from typing_extensions import Unpack

    from ._job import Job

Source = Topology | str | os.PathLike[str]

# The simulators whose `with` blocks are open, innermost last.
_open_simulators: list[Simulator] = []
# The simulators made for PINFOLD_BACKEND=sim, keyed by PINFOLD_TOPOLOGY.
_default_simulators: dict[os.PathLike[str] | None, Simulator] = {}


def simulator(settings: _native.Settings) -> Simulator | None:
    if _open_simulators:
        return _open_simulators[-1]
    if not settings.simulates:
        return None
    source = settings.topology
    if source not in _default_simulators:
        machine = source or _native.Host(settings, None, {}).topology()
        try:
            _default_simulators.setdefault(source, Simulator(machine))
        except Error as error:
            if origin := settings.cite("topology"):
                add_lines(error, [origin])
            raise
    return _default_simulators[source]


class GrantPin:
    """A pin to a grant. Until that is released, later plans and pins stay inside it."""

    def __init__(self, cpus: frozenset[int], variables: _environment.Variables) -> None:
        self.cpus, self.variables, self.process = cpus, variables, os.getpid()


# The active pins to grants, innermost last, and the names of the grants not yet released.
grant_pins: list[GrantPin] = []
held_grants: set[str] = set()


def _current_grant_pin() -> GrantPin | None:
    live = (pin for pin in reversed(grant_pins) if pin.variables.get("PINFOLD_JOB") in held_grants)
    return next(live, None)


def starting_variables() -> _environment.Variables:
    """The values that the next plan or pin sees for the variables that pins have changed."""
    grant_pin = _current_grant_pin()
    return _environment.originals() | (grant_pin.variables if grant_pin else {})


def within_grant(job: Mapping[str, object]) -> Mapping[str, object]:
    """Limits a job without `within` to the CPUs of the pin to a grant, if there is one."""
    grant_pin = _current_grant_pin()
    if grant_pin is None or job.get("within") is not None:
        return job
    return {**job, "within": grant_pin.cpus}


def admitting_variables() -> _environment.Variables:
    """The values that `admit` sees.

    In the process that pinned itself to a grant, `admit` takes a second grant beside it. In a
    forked child it divides that grant.
    """
    grant_pin = _current_grant_pin()
    is_inherited = grant_pin and grant_pin.process != os.getpid()
    return starting_variables() if is_inherited else _environment.originals()


def host(variables: _environment.Variables | None = None) -> _native.Host:
    """The native context for one call, in which `variables` override `os.environ`."""
    settings = _native.Settings()
    sim = simulator(settings)
    originals = starting_variables() if variables is None else variables
    return _native.Host(settings, sim._sim if sim else None, originals)


def topology(source: Source | None = None) -> Topology:
    """This machine, or the one that `source` describes.

    `source` is a directory that holds `sys/`, an archive of one, hwloc's XML, pinfold's JSON, or a
    description such as `pack:2 numa:2 core:8 pu:2`.
    """
    if source is None:
        return host().topology()
    if isinstance(source, Topology):
        return source
    return _native.load(source)


def plan(machine: Source | None = None, **job: Unpack[Job]) -> Plan:
    """Plans a job on a machine, by default this one. It ignores other jobs.

    Raises `Refusal` if the job does not fit.
    """
    if machine is None:
        return host().plan(None, within_grant(job))
    return host().plan(topology(machine), job)


class Simulator:
    """A simulated Linux kernel on any machine, for tests.

    Inside its `with` block, every call of pinfold acts on it and on a ledger of its own. No real
    thread moves, but variables and thread pools change as they would on that machine.
    """

    __module__ = "pinfold"

    def __init__(self, machine: Source) -> None:
        self.topology = topology(machine)
        self._sim = _native.Sim(self.topology)
        self._directory: str | None = None

    def __enter__(self) -> Simulator:
        _open_simulators.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open_simulators.remove(self)

    def __repr__(self) -> str:
        return f"<Simulator of {self.topology!r}>"

    def affinity(self, thread: int | None = None) -> frozenset[int]:
        """The CPUs of a simulated thread or process, by default the caller."""
        return self._sim.affinity(thread)

    def policy(self, thread: int | None = None) -> str:
        """The memory policy of a simulated thread or process, such as `bind:1`."""
        return self._sim.policy(thread)

    def take_calls(self) -> list[str]:
        """The system calls that would have changed something, since this was last called."""
        return self._sim.take_calls()

    def start_thread(self) -> int:
        """Starts a simulated thread, which inherits the caller's placement, and returns its id."""
        return self._sim.start_thread()

    def spawn(self, task: Task) -> int:
        """Starts a simulated process with a task's placement, and returns its id."""
        return self._sim.spawn(task)

    def set_online(self, cpu: int, online: bool) -> None:
        """Takes a CPU offline, or brings it back."""
        if cpu not in self.topology.cpus:
            raise Error(f"the machine has no CPU {cpu}", "not_found")
        self._sim.set_online(cpu, online)

    def deny_policies(self, denied: bool = True) -> None:
        """Makes the calls for memory policies fail, as Docker's default seccomp profile does."""
        self._sim.deny_policies(denied)

    def _ledger(self) -> str:
        if self._directory is None:
            import tempfile
            import weakref

            self._directory = tempfile.mkdtemp(prefix="pinfold-")
            weakref.finalize(self, _remove, self._directory, os.getpid())
        return os.path.join(self._directory, "ledger.json")


def _remove(directory: str, owner: int) -> None:
    import shutil

    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)
