"""The calls that differ between systems, on made-up machines and on this one."""

import ctypes
import os
import re
from unittest import mock

import pytest

from minitensor.base import system
from test.common import ROOT, run_python

V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "33 25 0:29 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "34 25 0:30 {} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "35 25 0:31 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
IN_V1 = "5:cpuset:/other\n4:cpu,cpuacct:{}\n0::/other\n"
MACHINES = {  # the process's cgroups, the mounts, quotas in cores by folder, and the answer
    "no cgroups": ("", "", {}, 64),
    "no quota": ("0::/a/b\n", V2.format("/"), {"a": None, "a/b": None}, 64),
    "its own": ("0::/a/b\n", V2.format("/"), {"a": 8, "a/b": 3}, 3),
    "a parent's": ("0::/a/b/c\n", V2.format("/"), {"a": 2, "a/b": None, "a/b/c": 6}, 2),
    "not a sibling's": ("0::/a/b\n", V2.format("/"), {"a/c": 1, "a/b/d": 1}, 64),
    "a container's": ("0::/\n", V2.format("/"), {"": 4}, 4),
    "a fraction": ("0::/a:b\n", V2.format("/"), {"a:b": 0.3}, 1),
    "more than there are": ("0::/a\n", V2.format("/"), {"a": 100}, 64),
    "a subtree": ("0::/my pod/job\n", V2.format(r"/my\040pod"), {"": 9, "job": 4.5}, 5),
    "outside the mount": ("0::/../b\n", V2.format("/"), {"": 1}, 64),
    "v1": (IN_V1.format("/a/b"), V1.format("/"), {"": None, "a": 5, "a/b": None, "other": 1}, 5),
    "v1 in Docker": (IN_V1.format("/docker/1f"), V1.format("/docker/1f"), {"": 2}, 2),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_thread_count_follows_the_cgroup_and_its_parents(name, tmp_path, monkeypatch):
    groups, mounts, quotas, expected = MACHINES[name]
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    for folder, cores in quotas.items():
        quota = cores and int(cores * 50_000)
        if name.startswith("v1"):
            files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us"] = f"{quota or -1}\n"
            files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us"] = "50000\n"
        else:
            files[f"sys/fs/cgroup/{folder}/cpu.max"] = f"{quota or 'max'} 50000\n"
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(system, "_ROOT", tmp_path)
    monkeypatch.setattr(system, "allowed_cores", lambda: range(64))
    assert system.available_cores.__wrapped__() == expected


def test_this_machine():
    assert 1 <= system.available_cores() <= len(system.allowed_cores()) <= os.cpu_count()
    assert system.memory_bytes() > 1 << 28


def test_a_mac_needs_no_call_of_linux(tmp_path, monkeypatch):
    numbers = {
        b"hw.perflevel0.logicalcpu": ctypes.c_int32(6),
        b"hw.perflevel0.l2cachesize": ctypes.c_int32(12 << 20),
        b"hw.memsize": ctypes.c_int64(16 << 30),
        b"hw.optional.arm.FEAT_DotProd": ctypes.c_int32(1),
    }

    def sysctlbyname(name, value, size, new, new_size):
        if name in numbers:
            ctypes.memmove(value, ctypes.byref(numbers[name]), ctypes.sizeof(numbers[name]))

    fcntl = mock.Mock(["fcntl", "F_FULLFSYNC"])
    with (
        open(tmp_path / "file", "wb") as file,
        mock.patch.multiple(
            system,
            _IS_MACOS=True,
            _ROOT=tmp_path,
            _libc=mock.Mock([], sysctlbyname=sysctlbyname),
            os=mock.Mock(["cpu_count", "fsdecode", "fsync", "readlink"], wraps=os),
            mmap=None,
            fcntl=fcntl,
        ),
    ):
        assert system.available_cores.__wrapped__() == 6
        assert (system.l2_cache_bytes(), system.memory_bytes()) == (12 << 20, 16 << 30)
        assert (system.arm_extensions(), system.process_namespace()) == (["dotprod"], "")
        system.bind_to_cores([0])
        system.ask_for_huge_pages(4096, 4096)
        system.flush_to_disk(file.fileno())
        fcntl.fcntl.assert_called_once_with(file.fileno(), fcntl.F_FULLFSYNC)


def test_one_module_has_every_call_that_only_linux_has():
    names = re.compile(
        r"sched_[gs]et|['\"]/?(proc|sys|dev/shm)/|madvise|MADV_|MAP_(POPULATE|HUGETLB)|SC_\w*PHYS"
        r"|getauxval|prctl|memfd|eventfd|pidfd|epoll|futex|fdatasync|posix_fa|O_TMPFILE|O_DIRECT\b"
        r"|os\.(fsync|pipe2|splice)|malloc_trim|sem_init|pthread_(spin|barrier|setaffinity)"
    )
    files = (x for kind in ("py", "ll", "c", "h") for x in ROOT.glob(f"minitensor/**/*.{kind}"))
    assert [x.name for x in files if names.search(x.read_text())] == ["system.py"]


def test_windows_gets_one_line_that_points_to_wsl():
    windows = "import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None\n"
    done = run_python("-c", f"{windows}import minitensor")
    assert done.returncode == 1 and re.fullmatch(r"minitensor runs on .*WSL.*\n", done.stderr)
    done = run_python("-c", f"{windows}try: import minitensor\nexcept ImportError: 1 / 0")
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")
