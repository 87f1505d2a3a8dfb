"""Decides which CPUs, memory and devices each task of a job gets, and makes the kernel keep to it.

    import pinfold
    pinfold.pin_rank(gpus=1)  # under torchrun, srun or mpirun

The keywords of `pin_rank`, `plan`, `admit` and `worker_initializer` are the keys of a job file.
"""

# Importing `typing`, `json` or `ctypes` takes longer than pinning does. So the modules of this
# package import those only where they are used, or under a `TYPE_CHECKING` of their own.
from . import _native
from ._audit import Audit, Finding, audit
from ._errors import Error, PlacementWarning, Refusal
from ._host import Simulator, plan, topology
from ._ledger import Grant, admit
from ._native import Plan, Task, Topology
from ._pin import Pin, pin, pin_rank
from ._workers import worker_init_fn, worker_initializer

__version__ = _native.VERSION

__all__ = [
    "Audit",
    "Error",
    "Finding",
    "Grant",
    "Pin",
    "PlacementWarning",
    "Plan",
    "Refusal",
    "Simulator",
    "Task",
    "Topology",
    "admit",
    "audit",
    "pin",
    "pin_rank",
    "plan",
    "topology",
    "worker_init_fn",
    "worker_initializer",
]
