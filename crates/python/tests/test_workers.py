import os

import pinfold
import pytest
from conftest import GPU_HOST

METHODS = ["fork", "spawn", "forkserver"]
SIMULATED = {"PINFOLD_BACKEND": "sim", "PINFOLD_TOPOLOGY": str(GPU_HOST)}
HEAD = """
        import multiprocessing, os, signal, sys, threading, warnings
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        import pinfold

        warnings.simplefilter("ignore", DeprecationWarning)

        def setup(initializer, meeting):
            global barrier
            barrier = meeting
            initializer()

        def place(_):
            barrier.wait(60)
            return os.getpid(), sorted(os.sched_getaffinity(0)), dict(os.environ)

        def die(_):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("method", METHODS)
def test_each_worker_has_its_own_share_and_its_replacement_the_same(script, method):
    script(f"""{HEAD}
        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            plan = pinfold.plan(tasks=2, cpus=1)
            shares = sorted(sorted(task.cpus) for task in plan.tasks)
            arguments = (pinfold.worker_initializer(plan), context.Barrier(2))
            with context.Pool(2, setup, arguments) as pool:
                first = {{pid: cpus for pid, cpus, _ in pool.map(place, range(2), 1)}}
                assert sorted(first.values()) == shares
                pool.apply_async(die, [0])
                second = {{pid: cpus for pid, cpus, _ in pool.map(place, range(2), 1)}}
                [dead], [new] = first.keys() - second.keys(), second.keys() - first.keys()
                assert second[new] == first[dead]
            with context.Pool(2, setup, arguments, maxtasksperchild=1) as pool:
                for _ in range(2):
                    assert sorted(cpus for _, cpus, _ in pool.map(place, range(2), 1)) == shares
    """)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_keywords_divide_what_a_rank_has(script, method):
    said = script(
        f"""{HEAD}
        if __name__ == "__main__":
            pinfold.pin_rank(gpus=2)
            context = multiprocessing.get_context("{method}")
            arguments = (pinfold.worker_initializer(gpus=1), context.Barrier(2))
            with ProcessPoolExecutor(2, context, setup, arguments) as pool:
                for _, _, variables in pool.map(place, range(2)):
                    print(variables["CUDA_VISIBLE_DEVICES"], variables["PINFOLD_TASK_CPUS"])
        """,
        OMPI_COMM_WORLD_LOCAL_RANK="1",
        OMPI_COMM_WORLD_LOCAL_SIZE="2",
        **SIMULATED,
    )
    assert sorted(said.splitlines()) == ["2 8-11,24-27", "3 12-15,28-31"]


def test_threads_are_pinned_one_by_one(script):
    script(f"""{HEAD}
        before, plan = os.sched_getaffinity(0), pinfold.plan(tasks=2, cpus=1)
        arguments = (pinfold.worker_initializer(plan), threading.Barrier(2))
        for _ in range(2):
            with ThreadPoolExecutor(2, "", setup, arguments) as pool:
                seen = {{frozenset(cpus) for _, cpus, _ in pool.map(place, range(2))}}
            assert seen == {{task.cpus for task in plan.tasks}}
        assert os.sched_getaffinity(0) == before
    """)


def test_a_worker_too_many_says_so_and_takes_no_work(start):
    pool = start(f"""{HEAD}
        def pid(_):
            return os.getpid()

        warnings.simplefilter("always", pinfold.PlacementWarning)
        pool = multiprocessing.get_context("fork").Pool(2, pinfold.worker_initializer(tasks=1))
        input()
        assert len(set(pool.map(pid, range(20), 1))) == 1
        pool.close()
        pool.join()
    """)
    assert "more workers than its 1 tasks" in pool.stderr.readline()
    pool.communicate("\n", timeout=60)
    assert pool.returncode == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_worker_is_on_its_role(script, method):
    script(f"""{HEAD}
        if __name__ == "__main__":
            task = pinfold.pin_rank(cpus=2, roles={{"loader": 1}}).task
            context = multiprocessing.get_context("{method}")
            with context.Pool(1, pinfold.worker_init_fn("loader"), [0]) as pool:
                assert pool.apply(os.sched_getaffinity, [0]) == task.roles["loader"]
            assert os.sched_getaffinity(0) == task.cpus
    """)


def test_mistakes_show_before_any_worker_starts():
    with pytest.raises(pinfold.Error, match="no role 'loader'"):
        pinfold.worker_init_fn()
    with pytest.raises(pinfold.Error, match="how many workers"):
        pinfold.worker_initializer(cores=1)
    with pytest.raises(pinfold.Refusal):
        pinfold.worker_initializer(tasks=2, cpus=len(os.sched_getaffinity(0)))
    with pytest.raises(TypeError):
        pinfold.worker_initializer(pinfold.plan(), tasks=1)


def test_pins_that_end_out_of_order_leave_nothing_behind():
    before = os.sched_getaffinity(0), dict(os.environ)
    first, second = map(pinfold.pin, pinfold.plan(tasks=2, cpus=1).tasks)
    first.undo()
    assert (os.sched_getaffinity(0), dict(os.environ)) == before
    second.undo()
    assert (os.sched_getaffinity(0), dict(os.environ)) == before


def test_a_plan_for_another_machine_is_refused_before_any_worker_starts():
    with pytest.raises(pinfold.Error, match="not allowed here"):
        pinfold.worker_initializer(pinfold.plan("core:4096 pu:1", tasks=2))


def test_a_simulator_reaches_spawned_workers_and_a_fork_server_gives_a_warning(script):
    script("""
        import multiprocessing, os, pinfold
        if __name__ == "__main__":
            with pinfold.Simulator("core:4 pu:1"):
                share = pinfold.worker_initializer(tasks=1, cores=1)
                with multiprocessing.get_context("forkserver").Pool(1, share) as pool:
                    assert pool.apply(os.sched_getaffinity, [0]) == os.sched_getaffinity(0)
            try:
                pinfold.pin_rank()
            except pinfold.PlacementWarning as warning:
                assert "fork server" in str(warning)
            else:
                raise AssertionError
    """)


def test_a_quota_is_refused_before_any_worker_starts():
    with pytest.raises(pinfold.Error, match="needs a cgroup"):
        pinfold.worker_initializer(tasks=1, max_millicpus=500)
