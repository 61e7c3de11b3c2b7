"""Real MPI jobs: their results, and how they end."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from test.common import ROOT, close, run_python

CHECKS = [
    "data_tensor_and_fully_sharded_parallelism",
    "the_mixed_custom_kernel",
    "moves_between_meshes",
    "messages_in_pieces",
    "casts",
    "data_that_never_passes_through_the_script",
    "quantized_weights",
    "debug_output",
    "loops",
]
LAUNCH = ["-m", "minitensor.launch"]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "examples")]))


@pytest.mark.parametrize("count", [2, 3, 4])
def test_workers_give_one_processes_results(count, tmp_path):
    done = run_python(
        *LAUNCH, "-n", count, "test/workers/job.py", tmp_path, *CHECKS, CAST_FANOUT="2", VERIFY="1"
    )
    assert (done.returncode, done.stdout.split()) == (0, CHECKS), done.stderr
    assert re.search(r"WORKER.* all_gather", done.stderr)


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.long)])
def test_overlap_changes_no_bit(count, tmp_path):
    done = run_python(
        *LAUNCH, "-n", count, "test/workers/job.py", tmp_path, "overlap_changes_no_bit"
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.long
def test_overlap_through_the_hosts_memory_changes_no_bit(tmp_path):
    job = ["test/workers/job.py", tmp_path, "overlap_changes_no_bit"]
    done = run_python(*LAUNCH, "-n", 2, *job, DEV="CUDA", CUDA_EMULATE="2")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("count", [2, *(pytest.param(n, marks=pytest.mark.long) for n in (3, 4))])
def test_pipelines_and_split_sequences(count, tmp_path):
    checks = ["pipelines", "attention_along_the_sequence"]
    done = run_python(*LAUNCH, "-n", count, "test/workers/job.py", tmp_path, *checks)
    assert (done.returncode, done.stdout.split()) == (0, checks), done.stderr


@pytest.mark.parametrize("kinds", [("LLVM", "CL", "CPU"), ("CUDA", "CPU", "CUDA")], ids="-".join)
def test_under_mpiexec_each_rank_has_its_own_back_end(kinds, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_EMULATE", "2")
    checks = [*CHECKS[1:3], "work_that_processors_and_gpus_schedule_differently"]
    command = [sys.executable, *LAUNCH, "test/workers/job.py", tmp_path]
    ranks = [["-n", "1", "-env", "DEV", kind, *command, *checks] for kind in kinds]
    mpiexec = [Path(sys.executable).with_name("mpiexec"), *ranks[0], ":", *ranks[1], ":", *ranks[2]]
    done = subprocess.run(mpiexec, capture_output=True, text=True, timeout=300, cwd=ROOT)
    assert (done.returncode, done.stdout.split()) == (0, checks), done.stderr


PROLOGUE = """
import os, signal, sys, time
from minitensor import Device, Mesh, Tensor, parallel
mesh = Mesh(Device.workers(), dp=len(Device.workers()))
processes = parallel.cast(mesh, lambda rank: os.getpid())
print(*processes.values(), flush=True)
"""


def start(count, *arguments, **environment):
    command = [sys.executable, *LAUNCH, "-n", str(count), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        command, cwd=ROOT, env={**os.environ, "CAST_FANOUT": "2", **environment}, **pipes
    )


def is_alive(process):
    try:
        return psutil.Process(int(process)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ended(job, processes):
    """The job's output, once it has failed and left no process behind."""
    job.wait(30)
    deadline = time.monotonic() + 5
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert job.returncode != 0 and not any(map(is_alive, processes))
    return job.stdout.read()


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("raise ValueError('no data')", r"line 7, in <module>.*ValueError: no data"),
        ("sys.exit('giving up')", "giving up"),
        (
            "parallel.cast(mesh, lambda rank: [0][rank // 2])",
            r"WORKER:2 \(and 1 more\) failed.*IndexError",
        ),
        (
            "parallel.cast(mesh.slice(dp=2), lambda rank: time.sleep(99))",
            "2 s for WORKER:2.*WORKER_TIMEOUT",
        ),
        (
            "os.kill(processes[3], signal.SIGSTOP); Tensor.ones(9).shard(mesh, dp=0).sum().item()",
            "for WORKER:3",
        ),
        ("os.kill(processes[1], signal.SIGKILL); time.sleep(99)", "WORKER:1 has ended.*Killed"),
    ],
    ids=["exception", "exit", "worker exception", "stuck", "stopped", "killed"],
)
def test_a_failure_ends_the_whole_job(ending, words, tmp_path):
    patient = "from minitensor import Context\nwith Context(WORKER_TIMEOUT=2): " * (
        "for W" in words
    )
    (script := tmp_path / "script.py").write_text(PROLOGUE + patient + ending)
    job = start(4, script)
    assert re.search(words, ended(job, job.stdout.readline().split()), re.DOTALL)


HANDLER_IN_A_STEP = """
from minitensor.backends.mpi.transport import Transport
x = Tensor([1, 2]).shard(mesh, dp=0).realize()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
Transport.greatest = lambda *_: signal.raise_signal(signal.SIGTERM)
x.sum().item()
"""


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("parallel.cast(mesh, lambda rank: rank and os._exit(0))", "process of WORKER:1 has ended"),
        (HANDLER_IN_A_STEP, "WORKER:0 failed in the middle of a step: SystemExit: 3"),
        pytest.param(
            "time.sleep(1); os.kill(os.getppid(), 9); time.sleep(99)", "", marks=pytest.mark.long
        ),
    ],
    ids=["worker exits with 0", "handler exits in a step", "daemon killed"],
)
def test_a_rank_that_leaves_ends_the_job_at_once(ending, words, tmp_path):
    (script := tmp_path / "script.py").write_text(PROLOGUE + ending)
    job = start(2, script)
    assert words in ended(job, job.stdout.readline().split())


@pytest.mark.long
def test_a_rank_that_cannot_start_ends_the_job(tmp_path):
    (script := tmp_path / "script.py").write_text("print('ran')")
    broken = "import minitensor.launch as x; x._own_device = lambda rank: 1 / 0; x.main()"
    ranks = [["-n", "1", sys.executable, *how, script] for how in (LAUNCH, ["-c", broken])]
    mpiexec = [Path(sys.executable).with_name("mpiexec"), *ranks[0], ":", *ranks[1]]
    done = subprocess.run(mpiexec, capture_output=True, text=True, timeout=60, cwd=ROOT)
    assert done.returncode and re.search("WORKER:1 did not start.*ZeroDiv", done.stderr, re.DOTALL)


@pytest.mark.long
def test_a_job_that_is_suspended_or_warned_of_its_end_goes_on(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"{PROLOGUE}signal.signal(signal.SIGUSR1, lambda *_: print('warned'))\n"
        "print('busy')\n"
        "parallel.cast(mesh, lambda rank: [time.sleep(0.1) for _ in range(10 * rank)])\n"
        "print(Tensor([1, 2]).shard(mesh, dp=0).sum().item())"
    )
    job = start(2, script, WORKER_TIMEOUT="3")
    processes = list(map(int, job.stdout.readline().split()))
    assert job.stdout.readline() == "busy\n"
    for pause, number in ((0.2, signal.SIGSTOP), (5, signal.SIGCONT), (0, signal.SIGUSR1)):
        time.sleep(pause)
        for process in processes:
            os.kill(process, number)
    assert (job.communicate(timeout=60)[0], job.returncode) == ("warned\n3\n", 0)


def test_a_stuck_worker_three_hops_down_is_the_one_that_is_named(tmp_path):
    (script := tmp_path / "script.py").write_text(
        PROLOGUE + "from minitensor import Context\nwith Context(WORKER_TIMEOUT=3):\n"
        "    parallel.cast(mesh.slice(dp=3), lambda rank: time.sleep(99))"
    )
    job = start(8, script)
    assert re.findall(r"s for (WORKER:\d)", ended(job, job.stdout.readline().split())) == [
        "WORKER:3"
    ]


def test_a_setting_that_lets_no_command_through_still_ends_the_job(tmp_path):
    (script := tmp_path / "script.py").write_text(PROLOGUE)
    assert "CAST_FANOUT must be" in ended(start(2, script, CAST_FANOUT="1"), [])


LATE = """
import atexit, threading

def total(when):
    print(when, Tensor([1, 2]).shard(mesh, dp=0).sum().item())

if (child := os.fork()) == 0:
    sys.exit(7)
print("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
atexit.register(total, "handler")
threading.Thread(target=lambda: (threading.main_thread().join(), total("thread"))).start()
"""


def test_workers_outlast_the_scripts_children_threads_and_exit_handlers(tmp_path):
    (script := tmp_path / "script.py").write_text(PROLOGUE + LATE)
    quiet = "ignore:This process:DeprecationWarning"  # from 3.12 on, of any fork beside threads
    done = run_python(*LAUNCH, "-n", 2, script, WORKER_TIMEOUT="20", PYTHONWARNINGS=quiet)
    assert done.stdout.splitlines()[1:] == ["child 7", "thread 3", "handler 3"]
    assert (done.returncode, done.stderr) == (0, "")


def test_the_script_gets_its_arguments_as_they_are_and_the_timeout_may_be_infinite(tmp_path):
    (script := tmp_path / "script.py").write_text(
        PROLOGUE + "Tensor([1, 2]).shard(mesh, dp=0).realize()\nprint(*sys.argv[1:])"
    )
    done = run_python(*LAUNCH, "-n", 2, script, "--", "-n", "x", WORKER_TIMEOUT="inf")
    assert (done.stdout.splitlines()[1:], done.stderr) == (["-- -n x"], "")


def test_ctrl_c_ends_the_whole_job(tmp_path):
    (script := tmp_path / "script.py").write_text(PROLOGUE + "while True: parallel.cast(mesh, abs)")
    job = start(2, script)
    processes = job.stdout.readline().split()
    job.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in ended(job, processes)


KILLED_WHILE_SAVING = """
import os, runpy, signal, sys
from minitensor import Device, Mesh, parallel

def arm(rank):
    from minitensor.nn import sharded_save
    opened, files = sharded_save._opened, []
    def opening(path):
        files.append(path)
        if len(set(files)) == 2 and files.count(path) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return opened(path)
    sharded_save._opened = opening if rank == 1 else opened
    return os.getpid()

print(*parallel.cast(Mesh(Device.workers()), arm).values(), flush=True)
sys.path.append("examples")
runpy.run_path("examples/train_gpt.py", run_name="__main__")
"""


def test_a_worker_killed_while_saving_and_a_resumed_run_on_other_workers(tmp_path):
    def losses(output):
        return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    (text := tmp_path / "text").write_text("a worker writes its own part. " * 40)
    sizes = "--steps 8 --width 8 --heads 2 --layers 1 --context 8 --batch 6 --sample 1"
    options = [*sizes.split(), "--text", text, "--lr", "0.3", "--log"]
    saving = [*options, "--workers", "--fsdp", "--save-every", 3, "--checkpoint", tmp_path / "run"]
    (script := tmp_path / "script.py").write_text(KILLED_WHILE_SAVING)
    job = start(2, script, *saving)
    processes = job.stdout.readline().split()
    while (line := job.stdout.readline()) and "step 4" not in line:
        pass
    assert "step 6" not in ended(job, processes) and list(tmp_path.glob(".run.*.partial"))

    resumed = losses(run_python(*LAUNCH, "-n", 3, "examples/train_gpt.py", *saving).stdout)
    expected = losses(run_python("examples/train_gpt.py", *options).stdout)
    assert list(resumed) == [3, 4, 5, 6, 7]
    close(list(resumed.values()), [expected[step] for step in resumed], 1e-4)


def test_a_launch_that_falls_apart_under_slurm_names_the_option_of_srun(tmp_path):
    (script := tmp_path / "script.py").write_text("print('ran')")
    slurm = {"SLURM_PROCID": "1", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}
    done = run_python(*LAUNCH, script, **slurm)
    assert (done.returncode, done.stdout) == (1, "") and "`srun --mpi=pmi2`" in done.stderr
    assert run_python(*LAUNCH, "-n", 1, script, **slurm).stdout == "ran\n"


@pytest.mark.long
@pytest.mark.parametrize("attempt", range(8))
def test_the_reason_always_reaches_the_user_and_names_the_stopped_rank(attempt, tmp_path):
    work = "Tensor.ones(9).shard(mesh, dp=0).sum().item()" if attempt % 2 else "time.sleep(99)"
    (script := tmp_path / "script.py").write_text(
        f"{PROLOGUE}from minitensor import Context\nwith Context(WORKER_TIMEOUT=4):\n"
        f"    os.kill(processes[1], signal.SIGSTOP)\n    {work}"
    )
    job = start(3, script)
    assert re.search(r"s for WORKER:1", ended(job, job.stdout.readline().split()))


def test_the_launchers_own_mistakes():
    assert "no file" in run_python(*LAUNCH, "-n", 2, "absent.py").stderr
    assert "name the script" in run_python(*LAUNCH, "-n", 2).stderr
    done = run_python(*LAUNCH, "-n", 2, "test/workers/job.py", DEV="CL", CL_DEVICE="abacus")
    assert done.returncode and done.stderr.count("names no OpenCL device") == 1
