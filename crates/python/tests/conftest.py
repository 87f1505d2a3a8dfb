"""The tests run against the installed wheel, on a machine with at least two CPUs."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
# Two packages of 8 cores with 2 threads, each with 2 GPUs.
GPU_HOST = ROOT / "fixtures/machines/gpu4-switched.json"
COMMAND = Path(sys.executable).with_name("pinfold")
KEPT = ("PATH", "HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH", "PYTEST_CURRENT_TEST")


@pytest.fixture(autouse=True)
def _isolate(tmp_path):
    """Hides the machine's ledger, the user's settings and any launcher's variables from a test."""
    saved = dict(os.environ)
    os.environ.clear()
    os.environ.update({name: saved[name] for name in KEPT if name in saved})
    os.environ["PINFOLD_LEDGER"] = str(tmp_path / "ledger/ledger.json")
    os.environ["PINFOLD_SYSTEM_CONFIG"] = str(tmp_path / "config.toml")
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(saved)


@pytest.fixture
def start(tmp_path):
    """Starts a script in a process of its own, where warnings of pinfold are errors."""
    started = []

    def start(code, *arguments, **variables):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text(textwrap.dedent(code))
        process = subprocess.Popen(
            [sys.executable, "-W", "error::UserWarning", path, *arguments],
            env=os.environ | variables,
            cwd=tmp_path,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def script(start):
    """Runs a script to its end, and returns what it printed."""

    def script(code, *arguments, **variables):
        process = start(code, *arguments, **variables)
        output, errors = process.communicate(timeout=120)
        assert (process.returncode, errors) == (0, "")
        return output

    return script


def command(*arguments, **variables):
    """What the wheel's own `pinfold` prints."""
    return subprocess.check_output([COMMAND, *arguments], env=os.environ | variables, text=True)


def cpu_set(text):
    ranges = (part.partition("-") for part in text.split(","))
    return {cpu for low, _, high in ranges for cpu in range(int(low), int(high or low) + 1)}
