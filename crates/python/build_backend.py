"""Maturin's build backend, with the `pinfold` command added to the wheel.

Maturin builds either a module or a binary. So cargo builds the binary first, and it is put into
the directory from which maturin takes a wheel's scripts.

`pip install --config-settings profile=dev .` builds both without optimisation.
"""

import json
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, prepare_metadata_for_build_wheel

__all__ = ["build_editable", "build_sdist", "build_wheel", "prepare_metadata_for_build_wheel"]

DATA = Path("pinfold._native.data")

Settings = dict[str, Any] | None


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _with_command(maturin.build_wheel, wheel_directory, config_settings)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    return _with_command(maturin.build_editable, wheel_directory, config_settings)


def _with_command(build: Callable[[str, Settings], str], directory: str, settings: Settings) -> str:
    settings = dict(settings or {})
    profile = settings.pop("profile", None)
    if profile:
        arguments = maturin.get_maturin_pep517_args(settings)
        settings["maturin.build-args"] = [*arguments, "--profile", profile]
    command = _build_command(profile or "release")
    try:
        (DATA / "scripts").mkdir(parents=True, exist_ok=True)
        shutil.copy(command, DATA / "scripts")
        return build(directory, settings)
    finally:
        shutil.rmtree(DATA, ignore_errors=True)


def _build_command(profile: str) -> str:
    if not shutil.which("cargo"):
        raise SystemExit("building pinfold needs Rust, and cargo is not on the PATH")
    cargo = ["cargo", "build", "--locked", "--bin=pinfold", f"--profile={profile}"]
    cargo += ["--package=pinfold-cli", "--message-format=json-render-diagnostics"]
    lines = subprocess.run(cargo, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return str(next(filter(None, (json.loads(line).get("executable") for line in lines))))
