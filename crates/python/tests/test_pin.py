import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pinfold
import pytest
from conftest import GPU_HOST, command, cpu_set
from threadpoolctl import threadpool_info, threadpool_limits

ALL = os.sched_getaffinity(0)
FIRST, LAST = min(ALL), max(ALL)


@contextmanager
def thread():
    stop = threading.Event()
    started = threading.Thread(target=stop.wait)
    started.start()
    try:
        yield started.native_id
    finally:
        stop.set()
        started.join()


def affinities():
    return {int(id): os.sched_getaffinity(int(id)) for id in os.listdir("/proc/self/task")}


def test_every_thread_moves_and_gets_its_own_cpus_back():
    with thread() as narrow, thread():
        os.sched_setaffinity(narrow, {FIRST})
        before, variables = affinities(), dict(os.environ)
        pinned = pinfold.pin(pinfold.plan(within=LAST))
        with thread() as later:
            with pinned:
                assert all(cpus == {LAST} for cpus in affinities().values())
                assert os.environ["PINFOLD_TASK_CPUS"] == str(LAST)
                assert pinfold.topology().inherited_cpus == ALL
            assert affinities() == before | {later: ALL}
        assert os.environ == variables


def test_a_pin_without_a_with_block_stays(script):
    script(f"""
        import gc, os, pinfold
        pinfold.pin(pinfold.plan(within={LAST}))
        gc.collect()
        assert os.sched_getaffinity(0) == {{{LAST}}}
    """)


def test_a_forked_child_undoes_only_its_own_pin(script):
    script(f"""
        import os, pinfold
        with pinfold.pin(pinfold.plan(within={LAST})):
            child = os.fork()
            if child:
                assert os.waitpid(child, 0)[1] == 0
                assert os.sched_getaffinity(0) == {{{LAST}}}
        assert os.sched_getaffinity(0) == {ALL}
    """)


def test_a_child_that_is_forked_beside_busy_threads_can_pin(script):
    script(
        """
        import os, threading, pinfold
        plan, stop = pinfold.plan(), threading.Event()
        def busy():
            while not stop.is_set():
                pinfold.pin(plan).undo()
                pinfold.admit(cores=1, wait=True).release()
        thread = threading.Thread(target=busy)
        thread.start()
        for _ in range(20):
            if not (child := os.fork()):
                pinfold.pin_rank()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        thread.join()
        """,
        PINFOLD_BACKEND="sim",
        PINFOLD_TOPOLOGY="core:4 pu:1",
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )


LAUNCHERS = {
    "none": {},
    "torchrun": {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "RANK": "3", "WORLD_SIZE": "4"}
    | {"TORCHELASTIC_RUN_ID": "x", "OMP_NUM_THREADS": "1"},
    "mpirun": {"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_pin_rank_does_what_exec_does(launcher):
    show = "import json, os; print(json.dumps([sorted(os.sched_getaffinity(0)), {**os.environ}]))"
    inside = subprocess.check_output(
        [sys.executable, "-c", f"import pinfold; pinfold.pin_rank(cpus=1); {show}"],
        env=os.environ | LAUNCHERS[launcher],
    )
    outside = command(
        "exec", "--cpus", "1", "--", sys.executable, "-c", show, **LAUNCHERS[launcher]
    )
    assert json.loads(inside) == json.loads(outside)


def test_pins_nest_and_each_starts_from_the_original_variables():
    os.environ.update(LAUNCHERS["mpirun"], CUDA_VISIBLE_DEVICES="3,1")
    original = dict(os.environ)
    with pinfold.Simulator(GPU_HOST) as sim, pinfold.pin_rank(gpus=1, roles={"io": 1}) as first:
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"
        assert cpu_set(os.environ["PINFOLD_ROLE_IO"]) == first.task.roles["io"]
        pinned = dict(os.environ)
        with pinfold.pin_rank(gpus=1, roles={"io": 1}) as again:
            assert (again.task, os.environ) == (first.task, pinned)
        with pinfold.pin(pinfold.plan(gpus=1).tasks[1]):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"
            assert "PINFOLD_ROLE_IO" not in os.environ
            assert sim.affinity() == sim.topology.nodes[0]
        assert (os.environ, sim.affinity()) == (pinned, sim.topology.nodes[1])
    assert os.environ == original


def test_the_policy_is_set_and_undone_and_earlier_threads_are_named():
    with pinfold.Simulator(GPU_HOST) as sim:
        task = pinfold.plan(tasks=2, mem_policy="bind").tasks[1]
        with pinfold.pin(task):
            assert sim.policy() == "bind:1"
        assert sim.policy() == "first-touch"
        earlier = sim.start_thread()
        with pytest.warns(pinfold.PlacementWarning, match=r"running already \(1\)"):
            pinned = pinfold.pin(task)
        with pinned:
            assert (sim.affinity(earlier), sim.policy(earlier)) == (task.cpus, "first-touch")
    assert os.sched_getaffinity(0) == ALL


@pytest.mark.parametrize("fault", ["offline", "seccomp", "warning"])
def test_a_pin_that_fails_changes_nothing(fault):
    variables = dict(os.environ)
    with pinfold.Simulator(GPU_HOST) as sim:
        earlier = sim.start_thread()
        task = pinfold.plan(gpus=1, mem_policy="bind").tasks[3]
        if fault == "offline":
            sim.set_online(min(task.cpus), False)
        sim.deny_policies(fault == "seccomp")
        before = sim.affinity()
        with pytest.raises((pinfold.Error, pinfold.PlacementWarning)) as caught:
            pinfold.pin(task)
        kind = {"offline": "not_granted", "seccomp": "permission_denied"}.get(fault)
        assert getattr(caught.value, "kind", None) == kind
        assert sim.affinity() == sim.affinity(earlier) == before
        assert (sim.policy(), os.environ) == ("first-touch", variables)


def test_best_effort_warns_of_what_it_drops():
    with pinfold.Simulator(GPU_HOST) as sim:
        sim.deny_policies()
        with pytest.warns(pinfold.PlacementWarning, match="memory policy dropped"):
            pinned = pinfold.pin_rank(cores=1, mem_policy="bind", best_effort=True)
        with pinned:
            assert sim.affinity() == {0, 16}


def test_only_one_task_can_be_pinned():
    with pytest.raises(pinfold.Error, match="has 2 tasks"):
        pinfold.pin(pinfold.plan(GPU_HOST, tasks=2))
    with pytest.raises(TypeError):
        pinfold.pin({0})


def blas_threads():
    np.ones((2, 2)) @ np.ones((2, 2))
    [blas] = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    return blas["num_threads"]


@pytest.mark.parametrize(
    ("job", "variables", "threads"),
    [
        ({"cores": 3}, {}, 3),
        ({"cpus": 4}, {}, 4),
        ({"cores": 3, "roles": {"loader": 1}}, {}, 2),
        ({"cores": 3}, LAUNCHERS["torchrun"], 3),
        ({"cores": 3}, {"OMP_NUM_THREADS": "5"}, 5),
        ({"cores": 3}, {"OPENBLAS_NUM_THREADS": "5"}, 5),
    ],
)
def test_numpys_pool_follows_the_task_unless_the_user_sized_it(job, variables, threads):
    os.environ.update(variables)
    with threadpool_limits(5), pinfold.Simulator(GPU_HOST):
        with pinfold.pin_rank(**job):
            assert blas_threads() == threads
        assert blas_threads() == 5


def test_a_real_openmp_runtime_is_resized_and_its_own_binding_is_named(script):
    load = "import ctypes, pinfold, warnings; omp = ctypes.CDLL('libgomp.so.1')"
    machine = {"PINFOLD_BACKEND": "sim", "PINFOLD_TOPOLOGY": str(GPU_HOST)}
    resized = f"""
        {load}
        omp.omp_set_num_threads(7)
        with pinfold.pin_rank(cores=3):
            print(omp.omp_get_max_threads())
        print(omp.omp_get_max_threads())
    """
    assert script(resized, **machine) == "3\n7\n"
    bound = f"""
        {load}
        try:
            pinfold.pin_rank()
        except pinfold.PlacementWarning as warning:
            print(warning)
    """
    assert "OpenMP chose CPUs" in script(bound, OMP_PROC_BIND="close", **machine)


def test_it_says_when_cuda_has_read_its_variables(script, tmp_path):
    driver = """
        static int started;
        int cuInit(unsigned flags) { started = 1; return 0; }
        int cuDeviceGetCount(int *count) { *count = 4; return started ? 0 : 3; }
    """
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=driver, text=True, check=True)
    said = script(
        """
        import ctypes, pinfold
        driver = ctypes.CDLL("./libcuda.so.1")
        task = pinfold.plan(gpus=1).tasks[2]
        with pinfold.pin(task):
            driver.cuInit(0)
            pinfold.pin(task)
        pinfold.pin_rank(cores=1)
        try:
            pinfold.pin(task)
        except pinfold.PlacementWarning as warning:
            print(warning)
        """,
        PINFOLD_BACKEND="sim",
        PINFOLD_TOPOLOGY=str(GPU_HOST),
    )
    assert said.startswith("CUDA has already read CUDA_DEVICE_ORDER and CUDA_VISIBLE_DEVICES")


def test_audit_finds_drift_from_a_plan():
    with pinfold.Simulator("core:4 pu:1") as sim:
        plan = pinfold.plan(tasks=2)
        pids = [sim.spawn(task) for task in plan.tasks]
        assert pinfold.audit(*pids, plan=plan).findings == []
        audit = pinfold.audit(*pids, plan=pinfold.plan(tasks=2, cores=1))
        assert [process["pid"] for process in audit.processes] == pids
        finding = audit.findings[0]
        assert (finding.kind, finding.details["planned"]) == ("cpu-drift", "0")
        assert str(audit).startswith(f"drift: process {pids[0]} (rank 0) has CPUs 0-1")
        with pytest.raises(pinfold.Error, match="no such process"):
            pinfold.audit(999)


def test_audit_sees_this_process():
    with pinfold.pin(pinfold.plan(within=LAST)):
        assert pinfold.audit(os.getpid()).processes[0]["cpus"] == str(LAST)


@pytest.mark.parametrize(
    "pin", [pinfold.pin_rank, lambda **job: pinfold.pin(pinfold.plan(tasks=1, **job))]
)
def test_a_quota_is_refused_or_dropped_with_a_warning(pin):
    with pinfold.Simulator("core:4 pu:1"):
        with pytest.raises(pinfold.Error, match="needs a cgroup") as caught:
            pin(max_millicpus=500)
        assert caught.value.kind == "unsupported"
        with pytest.warns(pinfold.PlacementWarning, match="needs a cgroup"):
            pinned = pin(max_millicpus=500, best_effort=True)
        with pinned:
            assert pinned.task.cpus == {0, 1, 2, 3}


def test_a_pin_warns_that_it_creates_no_banks():
    with (
        pinfold.Simulator("core:4 pu:1"),
        pytest.warns(pinfold.PlacementWarning, match="banks"),
        pinfold.pin(pinfold.plan(tasks=1, banks={})),
    ):
        pass
