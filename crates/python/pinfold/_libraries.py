"""The thread pools and GPU runtimes that are loaded already. Nothing here loads one."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from ctypes import CDLL
    from typing import Any

OMP_THREADS = "OMP_NUM_THREADS"

# LLVM's and Intel's runtimes save the process's affinity when they start. They apply it to their
# new threads, and to every forked child.
_LLVM_AND_INTEL = ("libomp", "libiomp")
_OPENMP = ("libgomp", *_LLVM_AND_INTEL)
# NumPy's and SciPy's wheels rename the functions of their OpenBLAS.
_OPENBLAS = [f"{a}openblas_%s_num_threads{b}" for a in ("", "scipy_") for b in ("", "64_", "_64")]
# For each kind of pool: its libraries' name prefixes, its variable, and its getters and setters.
_POOLS: list[tuple[tuple[str, ...], str, list[tuple[str, str]]]] = [
    (_OPENMP, OMP_THREADS, [("omp_get_max_threads", "omp_set_num_threads")]),
    (
        ("libopenblas", "libscipy_openblas", "libblas"),
        "OPENBLAS_NUM_THREADS",
        [(name % "get", name % "set") for name in _OPENBLAS],
    ),
    (
        ("libmkl_rt", "libmkl_intel_lp64", "libmkl_intel_ilp64"),
        "MKL_NUM_THREADS",
        [("MKL_Get_Max_Threads", "MKL_Set_Num_Threads")],
    ),
    (
        ("libblis",),
        "BLIS_NUM_THREADS",
        [("bli_thread_get_num_threads", "bli_thread_set_num_threads")],
    ),
]
_CUDA = ("libcuda.so",)
_CUDA_ERROR_NOT_INITIALIZED = 3
_WANTED = _CUDA + tuple(prefix for prefixes, _, _ in _POOLS for prefix in prefixes)


class Libraries:
    """The shared libraries that are loaded when this is made."""

    def __init__(self) -> None:
        try:
            with open("/proc/self/maps", "rb", buffering=0) as file:
                maps = os.fsdecode(file.read())
        except OSError:
            maps = ""
        self._paths: list[str] = []
        if any(f"/{prefix}" in maps for prefix in _WANTED):
            paths = {line[line.find("/") :] for line in maps.split("\n") if "/lib" in line}
            self._paths = sorted(paths)

    def _open(self, prefixes: tuple[str, ...]) -> Iterator[CDLL]:
        for path in self._paths:
            if path.rpartition("/")[2].startswith(prefixes):
                try:
                    import ctypes

                    library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
                except (ImportError, OSError):
                    continue
                yield library

    def resize_pools(self, threads: int, user_set: Iterable[str]) -> Callable[[], None]:
        """Resizes each pool, unless a variable in `user_set` sizes it. Returns an undo function."""
        user_set = set(user_set)
        pools: list[tuple[Callable[[], int], Callable[[int], object]]] = []
        torch: Any = sys.modules.get("torch")
        # A module that is still being imported lacks the function.
        has_torch = hasattr(torch, "set_num_threads")
        # torch's pool is OpenMP's, and takes its size from MKL's variable first.
        is_openmp_sized = has_torch and "MKL_NUM_THREADS" in user_set
        if OMP_THREADS not in user_set:
            if has_torch and not is_openmp_sized:
                pools.append((torch.get_num_threads, torch.set_num_threads))
            for prefixes, variable, functions in _POOLS:
                if variable in user_set or (prefixes is _OPENMP and is_openmp_sized):
                    continue
                for library in self._open(prefixes):
                    found = (pair for pair in functions if hasattr(library, pair[1]))
                    pools += [(library[get], library[put]) for get, put in found]
        # Resizing one pool can resize another, so all are read first.
        own = os.sched_getaffinity(0)
        sizes = [(put, get()) for get, put in pools]
        for put, size in sizes:
            if size != threads:
                put(threads)
        self._start_openmp_on(own)

        def undo() -> None:
            own = os.sched_getaffinity(0)
            for put, size in sizes:
                put(size)
            self._start_openmp_on(own)

        return undo

    def _start_openmp_on(self, cpus: set[int]) -> None:
        """Starts OpenMP's threads with an empty parallel region, and moves them to `cpus`."""
        for runtime in self._open(_LLVM_AND_INTEL):
            if hasattr(runtime, "GOMP_parallel") and not self.openmp_binds():
                older = set(os.listdir("/proc/self/task"))
                runtime.GOMP_parallel(runtime.omp_get_thread_num, None, 0, 0)
                for thread in {"0", *os.listdir("/proc/self/task")} - older:
                    try:  # noqa: SIM105, as importing contextlib is slow
                        os.sched_setaffinity(int(thread), cpus)
                    except ProcessLookupError:
                        pass

    def openmp_binds(self) -> bool:
        """Whether an OpenMP runtime will move its threads to places that it has chosen already."""
        binding_variables = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
        # The call initialises Intel's runtime, so make it only if a variable asks for binding.
        return any(name in os.environ for name in binding_variables) and any(
            hasattr(library, "omp_get_proc_bind") and library.omp_get_proc_bind()
            for library in self._open(_OPENMP)
        )

    def has_read(self, variable: str) -> str | None:
        """The GPU runtime that has started, and so will not see a change of this variable."""
        if variable.startswith("CUDA_") and self._has_cuda_started():
            return "CUDA"
        if variable.endswith("_VISIBLE_DEVICES") and _is_open("/dev/kfd"):
            return "ROCm"
        if variable.startswith("ZE_") and _has_torch_started("xpu"):
            return "Level Zero"
        return None

    def _has_cuda_started(self) -> bool:
        # Ask the driver: `torch.cuda.is_available()` starts it without marking torch initialised.
        for driver in self._open(_CUDA):
            import ctypes

            count = ctypes.byref(ctypes.c_int())
            if hasattr(driver, "cuDeviceGetCount"):
                return bool(driver.cuDeviceGetCount(count) != _CUDA_ERROR_NOT_INITIALIZED)
        return _has_torch_started("cuda")


def user_thread_variables(ours: Iterable[str]) -> list[str]:
    """The variables that size a pool and that the user has set, as opposed to `ours`."""
    names = (variable for _, variable, _ in _POOLS if variable not in ours)
    return [name for name in names if os.environ.get(name, "").strip()]


def _has_torch_started(device: str) -> bool:
    is_initialized = getattr(sys.modules.get(f"torch.{device}"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _is_open(path: str) -> bool:
    if not os.path.exists(path):
        return False
    return any(
        os.path.realpath(f"/proc/self/fd/{fd}") == path for fd in os.listdir("/proc/self/fd")
    )
