"""How much more memory this process may take: the least that the machine, its containers and its own limits leave."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

_KIB = 1024
_UNREADABLE = (OSError, KeyError, ValueError)


class _CgroupFiles(NamedTuple):
    """One version of Linux's control groups. Cached files can be dropped, so they do not count as `used`."""

    controller: str
    limit: str
    used: tuple[str, ...]


_CGROUPS = (
    _CgroupFiles("", "memory.max", ("anon", "shmem")),
    _CgroupFiles("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)
_PROCESS_LIMITS = {"Max address space": "VmSize", "Max data size": "VmData"}
"""`ulimit -v` and `ulimit -d`, each with the figure that it limits."""


def on_device(device: torch.device) -> int | None:
    """In bytes, where the system tells."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + cached
    return on_host()


def on_host(root: Path = Path("/")) -> int | None:
    """In bytes. `root` is where `proc` and `sys` are."""
    try:
        on_machine = _sizes(root / "proc/meminfo")["MemAvailable"]
    except _UNREADABLE:
        return _physical_memory()
    return max(0, min([on_machine, *_under_process_limits(root), *_in_cgroups(root)]))


def _sizes(path: Path) -> dict[str, int]:
    """The lines such as `VmSize: 1024 kB`, in bytes."""
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].removesuffix(":"): int(row[1]) * _KIB for row in rows if row[-1:] == ["kB"]}


def _under_process_limits(root: Path) -> Iterator[int]:
    with suppress(*_UNREADABLE):
        used = _sizes(root / "proc/self/status")
        for line in (root / "proc/self/limits").read_text().splitlines():
            name, _, figures = line.partition("  ")
            if name in _PROCESS_LIMITS and (soft_limit := figures.split()[0]).isdecimal():
                yield int(soft_limit) - used[_PROCESS_LIMITS[name]]


def _in_cgroups(root: Path) -> Iterator[int]:
    """A limit may be on any group around ours, as Slurm's is. A container sees its own group as the outermost."""
    with suppress(*_UNREADABLE):
        rows = (line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines())
        ours = {controller: Path(path.lstrip("/")) for _, controller, path in rows}
        for files in (each for each in _CGROUPS if each.controller in ours):
            for group in (ours[files.controller], *ours[files.controller].parents):
                with suppress(*_UNREADABLE):  # "max" is no number, and no limit
                    yield _left_in(root / "sys/fs/cgroup" / files.controller / group, files)


def _left_in(group: Path, files: _CgroupFiles) -> int:
    limit = int((group / files.limit).read_text())
    usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return limit - sum(int(usage.get(key, 0)) for key in files.used)


def _physical_memory() -> int | None:
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
