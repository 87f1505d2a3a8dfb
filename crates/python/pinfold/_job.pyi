# `cargo xtask schemas` writes this from schemas/job.json. Only type checkers read it.
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

class Job(TypedDict, total=False):
    arenas: Mapping[str, Any] | None
    banks: Mapping[str, Any] | None
    best_effort: bool | None
    bind: str | None
    cores: int | None
    cpu_list: Iterable[str | int | Iterable[int]] | None
    cpus: int | None
    device_near: Mapping[str, str | int | Iterable[int]] | None
    distribute: str | None
    gpu_list: Iterable[str] | None
    gpu_visibility: str | None
    gpus: int | None
    host_lists: Iterable[Mapping[str, Any]] | None
    host_order: str | None
    huge_memory: str | float | None
    huge_page_size: str | float | None
    max_millicpus: int | None
    mem_policy: str | None
    memory: str | float | None
    millicpus: int | None
    nics: int | None
    node_list: Iterable[str | int | Iterable[int]] | None
    oversubscribe: bool | None
    prefer_one: str | None
    require_linked: bool | None
    require_one: str | None
    reserve: str | int | Iterable[int] | None
    roles: Mapping[str, int] | None
    share_devices: bool | None
    smt: int | None
    task_gpus: Iterable[Iterable[str]] | None
    tasks: int | None
    tasks_per_host: str | int | Iterable[int] | None
    version: int | None
    whole_cores: bool | None
    within: str | int | Iterable[int] | None
