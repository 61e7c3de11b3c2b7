"""Jobs on several hosts, which are network namespaces, and jobs under Open MPI.

`make test-hosts` runs them. They need root, and `OPEN_MPI` names the prefix of an Open MPI.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from bench import hosts
from test.common import ROOT, close, run_python

OPEN_MPI = Path(os.environ["OPEN_MPI"]) if os.environ.get("OPEN_MPI") else None
LAUNCH = ["-m", "minitensor.launch"]
TIMEOUT = 16

pytestmark = pytest.mark.long
needs_hosts = pytest.mark.skipif(not hosts.is_possible(), reason="needs Linux, root and iproute2")
needs_open_mpi = pytest.mark.skipif(OPEN_MPI is None, reason="OPEN_MPI is not set")
both_mpis = pytest.mark.parametrize(
    "open_mpi", [None, pytest.param(OPEN_MPI, marks=needs_open_mpi)], ids=["mpich", "open_mpi"]
)


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "examples")]))


def losses(output):
    return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def start(network, count, open_mpi, *arguments):
    return subprocess.Popen(
        network.mpiexec(count, sys.executable, *LAUNCH, *arguments, open_mpi=open_mpi),
        cwd=ROOT,
        env={**os.environ, "WORKER_TIMEOUT": str(TIMEOUT)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def read_until(job, words):
    output = ""
    while words not in output:
        line = job.stdout.readline()
        assert line, output
        output += line
    return output


def last_words(job, network):
    """The rest of a job's output, once it has failed and left no process on any host, in time."""
    deadline = time.monotonic() + TIMEOUT
    while (left := network.processes()) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not left and job.wait(1) != 0
    with job:
        return job.stdout.read()


@needs_hosts
@both_mpis
def test_training_loses_a_host_and_resumes_on_the_others(open_mpi, tmp_path):
    (text := tmp_path / "text").write_text("each host trains on its own part. " * 40)
    sizes = "--steps 200 --width 72 --heads 2 --layers 1 --context 8 --batch 6 --sample 1"
    alone = ["examples/train_gpt.py", *sizes.split(), "--text", text, "--lr", "1e-4", "--log"]
    together = [*alone, "--workers", "--save-every", 10, "--checkpoint", tmp_path / "run"]
    expected = losses(run_python(*alone).stdout)
    with hosts.hosts(3) as network:
        network.limit(20e6)  # so that the run cannot be over before the host is lost
        job = start(network, 3, open_mpi, *together)
        before = losses(read_until(job, "step 12:"))
        network.connect(2, is_up=False)
        network.kill(2)
        assert re.search(r"waited over \S+ s for WORKER:2", last_words(job, network))
        network.limit(None)
        output = (job := start(network, 2, open_mpi, *together)).communicate(timeout=300)[0]
        assert job.returncode == 0, output
    after = losses(output)
    assert min(after) >= 10 and max(after) == 199
    for found in (before, after):
        close(list(found.values()), [expected[step] for step in found], 1e-4)


WAITING = """
import sys, time
from minitensor import Device, Tensor
x = Tensor.ones(2, 1 << 20).shard(Device.workers(), 0).contiguous().realize()
x.sum(0).realize()
print("ready")
while True:
    x.sum(0).realize() if sys.argv[1] == "sending" else time.sleep(1)
"""


@needs_hosts
@both_mpis
@pytest.mark.parametrize("state", ["sending", "idle"])
def test_a_cut_link_ends_the_job_on_both_sides(open_mpi, state, tmp_path):
    (script := tmp_path / "script.py").write_text(WAITING)
    with hosts.hosts(2) as network:
        read_until(job := start(network, 2, open_mpi, script, state), "ready")
        sent = network.on(1, "cat", "/sys/class/net/eth0/statistics/tx_bytes")
        assert int(subprocess.check_output(sent)) > 4 << 20  # and not through shared memory
        network.connect(1, is_up=False)
        assert re.search(r"waited over \S+ s for WORKER:1", last_words(job, network))


@needs_hosts
@both_mpis
@pytest.mark.parametrize(("state", "count"), [("sending", 3), ("idle", 2)])
def test_a_killed_host_is_named_and_the_job_fails(open_mpi, state, count, tmp_path):
    (script := tmp_path / "script.py").write_text(WAITING)
    with hosts.hosts(count) as network:
        read_until(job := start(network, count, open_mpi, script, state), "ready")
        network.kill(1)
        named = re.findall(r"the job has lost (\S+) on (\S+):", last_words(job, network))
        assert named == [("WORKER:1", network.names[1])]


@needs_hosts
@both_mpis
@pytest.mark.parametrize(("state", "count"), [("sending", 3), ("idle", 2)])
def test_a_host_whose_daemon_dies_is_named_and_the_job_fails(open_mpi, state, count, tmp_path):
    (script := tmp_path / "script.py").write_text(WAITING)
    with hosts.hosts(count) as network:
        read_until(job := start(network, count, open_mpi, script, state), "ready")
        (rank,) = (x for x in map(psutil.Process, network.processes(1)) if "python" in x.name())
        rank.parent().kill()
        named = re.findall(r"has lost (\S+) on (\S+): MPI's daemon", last_words(job, network))
        assert named == [("WORKER:1", network.names[1])]


@needs_hosts
@both_mpis
@pytest.mark.parametrize("ending", ["pass", "os._exit(3)"])
def test_no_host_is_blamed_for_the_scripts_own_end(open_mpi, ending, tmp_path):
    (script := tmp_path / "script.py").write_text(f"import os\nprint('ready')\n{ending}")
    with hosts.hosts(2) as network:
        read_until(job := start(network, 2, open_mpi, script), "ready")
        if ending == "pass":
            assert (job.communicate(timeout=60)[0], job.returncode) == ("", 0)
            assert not network.processes()
        else:
            assert "the job has lost" not in last_words(job, network)


@pytest.fixture
def under_open_mpi(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", f"{OPEN_MPI}/lib/libmpi.so")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")


@needs_open_mpi
def test_open_mpi_with_more_ranks_than_cores(under_open_mpi, tmp_path):
    checks = ["moves_between_meshes", "overlap_changes_no_bit", "messages_in_pieces", "casts"]
    count = len(os.sched_getaffinity(0)) + 1
    job = [*LAUNCH, "-n", min(count, 3), "test/workers/job.py", tmp_path, *checks]
    done = run_python(*job)
    assert (done.returncode, done.stdout.split()) == (0, checks), done.stderr
    (script := tmp_path / "script.py").write_text(
        "from minitensor import Device\nprint(len(Device.workers()))"
    )
    assert run_python(*LAUNCH, "-n", count, script).stdout == f"{count}\n"


@needs_open_mpi
def test_open_mpi_sends_a_message_over_two_gibibytes(under_open_mpi, tmp_path):
    done = run_python(
        *LAUNCH, "-n", 2, "test/workers/job.py", tmp_path, "a_message_over_two_gibibytes"
    )
    assert done.returncode == 0, done.stderr


@needs_open_mpi
@pytest.mark.parametrize("threads", ["0", "1"])
def test_open_mpis_binding_to_one_core_is_kept_only_with_threads(under_open_mpi, threads, tmp_path):
    (script := tmp_path / "script.py").write_text("import os\nprint(len(os.sched_getaffinity(0)))")
    command = [OPEN_MPI / "bin" / "mpiexec", "-n", "1", sys.executable, *LAUNCH, script]
    cores = int(subprocess.check_output(command, env={**os.environ, "THREADS": threads}))
    assert cores == len(os.sched_getaffinity(0)) if threads == "0" else cores <= 2
