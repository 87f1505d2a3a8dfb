import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pinfold
import pytest
from conftest import GPU_HOST, command, cpu_set

ALL = os.sched_getaffinity(0)
pytestmark = pytest.mark.filterwarnings("ignore:waiting")


def listed(part="jobs"):
    return json.loads(command("ledger", "show", "--format", "json"))[part]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def files():
    return list(Path(os.environ["PINFOLD_LEDGER"]).parent.glob("ledger.json.*"))


def test_a_grant_keeps_the_command_away_and_does_not_pin():
    with pinfold.admit(cpus=1, name="mine") as grant:
        assert os.sched_getaffinity(0) == ALL
        assert [job["name"] for job in listed()] == ["mine"]
        other = command("run", "--cpus", "1", "--", "printenv", "PINFOLD_TASK_CPUS")
        assert cpu_set(other).isdisjoint(grant.cpus)
        with pinfold.pin(grant):
            assert os.sched_getaffinity(0) == grant.tasks[0].cpus
            inner = command("run", "--cpus", "1", "--", "printenv", "PINFOLD_TASK_CPUS")
            assert cpu_set(inner) == grant.cpus
    assert listed() == []
    grant.release()
    with pytest.raises(pinfold.Error, match="has been released"):
        pinfold.pin(grant)


def test_a_full_machine_refuses_or_times_out():
    with pinfold.admit(cpus=len(ALL), name="holder"):
        with pytest.raises(pinfold.Refusal, match="holder") as caught:
            pinfold.admit(cpus=1)
        assert (caught.value.kind, caught.value.details["available"]) == ("in_use", 0)
        with (
            pytest.warns(pinfold.PlacementWarning, match="waiting"),
            pytest.raises(pinfold.Error, match="holder") as caught,
        ):
            pinfold.admit(cpus=1, timeout=0.1)
        assert (caught.value.kind, listed("waiting")) == ("timed_out", [])
        with pytest.raises(pinfold.Refusal) as caught:
            pinfold.admit(cpus=len(ALL) + 1, wait=True)
        assert caught.value.kind == "does_not_fit"
        with pytest.raises(pinfold.Error, match="`timeout`"):
            pinfold.admit(cpus=1, timeout=-1)


def test_waiting_lets_other_threads_run():
    holder = pinfold.admit(cpus=len(ALL))
    releaser = threading.Thread(target=lambda: (until(lambda: listed("waiting")), holder.release()))
    releaser.start()
    with pinfold.admit(cpus=len(ALL), wait=True) as grant:
        assert grant.cpus == ALL
    releaser.join()


def test_ctrl_c_leaves_the_queue(start):
    with pinfold.admit(cpus=len(ALL)):
        before = files()
        waiter = start("""
            import signal, warnings, pinfold
            signal.signal(signal.SIGINT, signal.default_int_handler)
            warnings.simplefilter("ignore")
            try:
                pinfold.admit(cpus=1, wait=True)
            except KeyboardInterrupt:
                print("interrupted", flush=True)
                input()
        """)
        until(lambda: listed("waiting"))
        waiter.send_signal(signal.SIGINT)
        assert waiter.stdout.readline() == "interrupted\n"
        assert (listed("waiting"), set(files())) == ([], set(before))


def test_a_grant_outlives_its_object_and_forked_children_but_not_its_process(start):
    holder = start(
        """
        import gc, os, sys, pinfold
        pinfold.admit(cpus=1, name="unnamed")
        gc.collect()
        with pinfold.admit(cpus=1, name="forked"):
            if not (child := os.fork()):
                sys.exit()
            print(os.waitpid(child, 0)[1], flush=True)
            input()
        """
    )
    assert holder.stdout.readline() == "0\n"
    assert [job["name"] for job in listed()] == ["unnamed", "forked"]
    holder.communicate("\n")
    assert files() == []


def test_a_living_child_does_not_delay_a_release(script):
    script(
        """
        import os, pinfold
        wait, done = os.pipe()
        with pinfold.admit():
            if not (child := os.fork()):
                os.read(wait, 1)
                os._exit(0)
        pinfold.admit().release()
        os.write(done, b".")
        """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )


def test_a_killed_holder_holds_nothing(start):
    holder = start("import pinfold; pinfold.admit(); print(flush=True); input()")
    holder.stdout.readline()
    assert listed()[0]["program"] == "script0.py"
    holder.kill()
    with pinfold.admit(cpus=len(ALL), timeout=60) as grant:
        assert grant.cpus == ALL


def test_removed_files_come_back_and_a_release_from_outside_is_no_error():
    with pinfold.admit(cpus=1, name="kept"):
        for file in files():
            file.unlink(missing_ok=True)
        until(listed)
        command("ledger", "release", "kept")
    assert listed() == []


def test_a_simulator_has_its_own_ledger_and_a_job_has_one_task(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    with pinfold.Simulator(GPU_HOST), pinfold.admit(cores=8, gpus=1) as first:
        with pinfold.pin(first), pinfold.admit(cores=8, gpus=1, wait=True) as second:
            assert len(first.tasks) == len(second.tasks) == 1
            assert first.cpus.isdisjoint(second.cpus)
            assert first.tasks[0].gpus != second.tasks[0].gpus
        assert files() == []


def test_later_calls_stay_inside_a_grant_until_it_is_released():
    with pinfold.admit(cpus=1), pinfold.admit(cpus=1) as grant, pinfold.pin(grant):
        assert pinfold.plan().tasks[0].cpus == grant.cpus
        with pinfold.pin_rank(cpus=1):
            assert (os.sched_getaffinity(0), os.environ["PINFOLD_JOB"]) == (grant.cpus, grant.name)
        grant.release()
        assert pinfold.plan().tasks[0].cpus == ALL


def test_a_fractional_job_keeps_its_cpus_from_later_grants():
    with pinfold.admit(millicpus=500), pytest.raises(pinfold.Refusal):
        pinfold.admit(cpus=1)


def test_waiting_sees_the_machine_that_admitting_does(script):
    script("""
        import os, pinfold
        with pinfold.admit(cpus=1) as first:
            os.sched_setaffinity(0, first.cpus)
            assert pinfold.admit(cpus=1, timeout=30).cpus.isdisjoint(first.cpus)
    """)


def test_the_keeper_is_not_a_thread_to_warn_of(script):
    script("""
        import pinfold
        with pinfold.admit(cpus=1, mem_policy="local") as grant, pinfold.pin(grant):
            pass
    """)


def test_a_forked_child_divides_the_grant(script):
    script("""
        import os, pinfold, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with pinfold.admit(cpus=1) as grant, pinfold.pin(grant):
            if (child := os.fork()) == 0:
                os._exit(pinfold.admit(cpus=1).cpus != grant.cpus)
            assert os.waitpid(child, 0)[1] == 0
    """)
