"""What differs between operating systems. Each function is for Linux first, and then for macOS.

The rest of the package makes only calls that POSIX has.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import math
import mmap
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

_IS_MACOS = sys.platform == "darwin"
_ROOT = Path("/")  # where /proc and /sys are

# By LLVM's name for an Arm extension: Linux's word of hardware capabilities with its bit, and
# macOS's name. LLVM's own look at the host misses these.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_EXTENSIONS = {
    "dotprod": (_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "bf16": (_AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
}

_libc = ctypes.CDLL(None)


def _read(path: Path | str) -> str:
    """A file of the kernel's. Empty if this system lacks it."""
    try:
        return os.fsdecode((_ROOT / path).read_bytes())
    except OSError:
        return ""


def _sysctl(name: str) -> int:
    """One of macOS's numbers. Zero if this machine lacks it."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    _libc.sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, None)
    return value.value


def allowed_cores(process: int = 0) -> list[int]:
    """The cores that a process (0 is this) may run on. On a Mac, as many as are fast."""
    if not _IS_MACOS:
        return sorted(os.sched_getaffinity(process))
    return list(range(_sysctl("hw.perflevel0.logicalcpu") or os.cpu_count() or 1))


def bind_to_cores(cores: Sequence[int]) -> None:
    """Keeps this thread, and those that it starts, on some cores. macOS leaves no such choice."""
    if not _IS_MACOS:
        os.sched_setaffinity(0, cores)


def ancestors() -> Iterator[tuple[int, str]]:
    """The id and the name of this process's parent, of its parent, and so on. macOS gives none."""
    process = os.getppid()
    while status := _read(f"proc/{process}/stat"):
        name, _, fields = status.partition("(")[2].rpartition(")")
        yield process, name
        process = int(fields.split()[1])


def children(process: int) -> list[int]:
    """The ids of the processes that another has started. macOS gives none."""
    found = []
    for status in (_ROOT / "proc").glob("[0-9]*/stat"):
        if _read(status).rpartition(")")[2].split()[1:2] == [str(process)]:
            found.append(int(status.parent.name))
    return found


@functools.cache
def available_cores() -> int:
    """How many threads can run at once: one for each allowed core, within every cgroup's quota."""
    return min([len(allowed_cores()), *filter(None, map(_quota_in_cores, _cpu_cgroups()))])


def _cpu_cgroups() -> Iterator[Path]:
    """The folder of this process's cgroup, and those of its parents as far as they are mounted."""
    own = {}  # by the type of file system: cgroup2, or cgroup for version 1
    for line in _read("proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read("proc/self/mountinfo").splitlines():
        place, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind in own and (kind == "cgroup2" or "cpu" in options.split(",")):
            top, mount_point = map(_unescaped, place.split(" ")[3:5])
            # A mount may show only a subtree, as in a container.
            if own[kind].is_relative_to(top) and ".." not in own[kind].parts:
                below = own[kind].relative_to(top)
                yield from (_ROOT / mount_point.lstrip("/") / x for x in (below, *below.parents))


def _unescaped(path: str) -> str:
    """The table of mounts writes a space as `\\040`."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _quota_in_cores(cgroup: Path) -> int | None:
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # version 2 has the first alone
    match " ".join(_read(cgroup / name) for name in names).split():
        case [quota, period] if quota.isdecimal():  # not "max" or -1
            return math.ceil(int(quota) / int(period))
    return None


def l2_cache_bytes() -> int | None:
    """The size of a core's second-level cache, which other cores may share."""
    if not _IS_MACOS:
        size = _read("sys/devices/system/cpu/cpu0/cache/index2/size").strip().removesuffix("K")
        return int(size) << 10 if size.isdecimal() else None
    return _sysctl("hw.perflevel0.l2cachesize") or _sysctl("hw.l2cachesize") or None


def arm_extensions() -> list[str]:
    """Those with dot instructions that this Arm processor has, by LLVM's names."""
    if not _IS_MACOS:
        word_of = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", _libc))
        return [x for x, (word, bit, _) in _ARM_EXTENSIONS.items() if word_of(word) >> bit & 1]
    return [x for x, (_, _, name) in _ARM_EXTENSIONS.items() if _sysctl(name)]


def memory_bytes() -> int:
    """The machine's physical memory."""
    if not _IS_MACOS:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return _sysctl("hw.memsize")


def ask_for_huge_pages(address: int, size: int) -> None:
    """Only advice. macOS has none to give."""
    if not _IS_MACOS:
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def process_namespace() -> str:
    """Differs between containers that number their processes apart. macOS has none."""
    try:
        return os.readlink(_ROOT / "proc/self/ns/pid")
    except OSError:
        return ""


def stderr_of(process: int) -> str:
    """A link to another process's standard error, for as long as it lives. macOS has none."""
    return "" if _IS_MACOS else f"/proc/{process}/fd/2"


def flush_to_disk(descriptor: int) -> None:
    """Returns once a power cut would leave the file whole."""
    os.fsync(descriptor)
    if _IS_MACOS:  # whose fsync stops at the drive's own cache
        with contextlib.suppress(OSError):  # a network file system cannot do more
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined]
