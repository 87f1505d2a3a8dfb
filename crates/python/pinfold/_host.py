"""The machine that calls act on, real or simulated, and plans for any machine."""

from __future__ import annotations

import os

from . import _environment, _native
from ._errors import Error
from ._native import Plan, Task, Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from typing_extensions import Unpack

    from ._job import Job

Source = Topology | str | os.PathLike[str]

# The simulators whose `with` blocks are open, innermost last.
_entered: list[Simulator] = []
# Those that PINFOLD_BACKEND=sim has asked for, by PINFOLD_TOPOLOGY.
_of_settings: dict[os.PathLike[str] | None, Simulator] = {}


def simulator(settings: _native.Settings) -> Simulator | None:
    if _entered:
        return _entered[-1]
    if not settings.simulates:
        return None
    source = settings.topology
    if source not in _of_settings:
        machine = source or _native.Host(settings, None, {}).topology()
        _of_settings.setdefault(source, Simulator(machine))
    return _of_settings[source]


class Confinement:
    """A pin to a grant. Until that is released, later plans and pins stay inside it."""

    def __init__(self, cpus: frozenset[int], variables: _environment.Variables) -> None:
        self.cpus, self.variables, self.process = cpus, variables, os.getpid()


# Those of the pins in force, innermost last, and the names of the grants that are held.
confinements: list[Confinement] = []
held: set[str] = set()


def _confinement() -> Confinement | None:
    live = (one for one in reversed(confinements) if one.variables.get("PINFOLD_JOB") in held)
    return next(live, None)


def starting_variables() -> _environment.Variables:
    """What the variables that pins have changed count as, for the next plan or pin."""
    confinement = _confinement()
    return _environment.originals() | (confinement.variables if confinement else {})


def confined(job: Mapping[str, object]) -> Mapping[str, object]:
    confinement = _confinement()
    if confinement is None or job.get("within") is not None:
        return job
    return {**job, "within": confinement.cpus}


def admitting_variables() -> _environment.Variables:
    """A grant's own process can take another beside it. A forked child divides it."""
    confinement = _confinement()
    is_inherited = confinement and confinement.process != os.getpid()
    return starting_variables() if is_inherited else _environment.originals()


def host(variables: _environment.Variables | None = None) -> _native.Host:
    """It sees `variables`, by default the starting ones, in place of those in `os.environ`."""
    settings = _native.Settings()
    sim = simulator(settings)
    originals = starting_variables() if variables is None else variables
    return _native.Host(settings, sim._sim if sim else None, originals)


def topology(source: Source | None = None) -> Topology:
    """This machine, or the one that `source` describes.

    That is a directory that holds `sys/`, an archive of one, hwloc's XML, pinfold's JSON, or a
    description such as `pack:2 numa:2 core:8 pu:2`.
    """
    if source is None:
        return host().topology()
    if isinstance(source, Topology):
        return source
    return _native.load(source)


def plan(machine: Source | None = None, **job: Unpack[Job]) -> Plan:
    """Plans a job on a machine, by default this one. It takes no notice of other jobs.

    Raises `Refusal` if the job does not fit.
    """
    if machine is None:
        return host().plan(None, confined(job))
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
        _entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.remove(self)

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
        """Starts a simulated thread, which inherits the caller's place, and gives its id."""
        return self._sim.start_thread()

    def spawn(self, task: Task) -> int:
        """Starts a simulated process in a task's place, and gives its id."""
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
