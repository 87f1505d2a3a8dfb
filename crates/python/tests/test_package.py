import importlib.metadata

import pinfold
import pytest
from conftest import COMMAND, command


def test_the_command_is_the_real_binary():
    assert COMMAND.read_bytes()[:4] == b"\x7fELF"
    assert command("--version") == f"pinfold {pinfold.__version__}\n"


def test_one_wheel_serves_every_python_and_needs_nothing():
    wheel = importlib.metadata.distribution("pinfold")
    assert "Tag: cp310-abi3-" in wheel.read_text("WHEEL")
    assert not wheel.requires
    assert {"py.typed", "_native.pyi", "_job.pyi"} <= {file.name for file in wheel.files}


def test_importing_and_pinning_load_no_other_module(script):
    script("""
        import os, sys
        before = set(sys.modules)
        import pinfold
        pinfold.pin_rank(cpus=1)
        new = {name for name in set(sys.modules) - before if not name.startswith("pinfold")}
        assert new <= {"__future__"}, new
    """)


def test_a_panic_is_an_error():
    with pytest.raises(pinfold.Error, match="a bug in pinfold: on purpose") as caught:
        pinfold._native.panic("on purpose")
    assert caught.value.kind == "system"
