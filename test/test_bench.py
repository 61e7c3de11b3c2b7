"""`python -m bench.gpu`, rehearsed at tiny sizes."""

import json
import math
import os
import re
import signal

import torch

from bench.gpu import measure, report
from bench.gpu.worker import Worker
from minitensor import Context
from test.common import run_python


def test_a_missing_back_end_is_skipped_and_the_next_is_timed_and_profiled(tmp_path):
    options = ["--tiny", "--profile", "--jobs", 1, "--json", tmp_path / "figures.json"]
    done = run_python("-m", "bench.gpu", "softmax-f32", "--backends", "ABSENT,LLVM", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ABSENT: skipped" in done.stdout and "80% of copy" in done.stdout
    found = json.loads((tmp_path / "figures.json").read_text())["LLVM"]["workloads"]
    assert found.keys() == {"copy", "softmax-f32"}
    assert found["softmax-f32"]["bytes"] == 2 * 16 * 128 * 4
    assert [(name[:7], launches) for name, launches, _ in found["softmax-f32"]["kernels"]] == [
        ("softmax", 1)
    ]


def test_a_wrong_result_is_caught_and_meets_no_target(monkeypatch):
    monkeypatch.setitem(measure.OUR_OPS, "add", lambda a, b: a + b * 1.001)
    with Context(DEV="LLVM"):
        figures = measure.Bench("LLVM", tiny=True, emulated=True).check("add-f32")
    assert not figures["right"]
    timed = {"bytes": 8, "seconds": 1.0}
    assert not report.shares("add-f32", figures | timed, timed)["met"]
    assert measure.relative_error(torch.tensor([math.nan]), torch.ones(1)) == math.inf


def test_a_worker_outlives_an_error_and_is_replaced_after_a_hang():
    worker = Worker("LLVM", True, True)
    try:
        assert "KeyError" in worker.ask(200, "check", "no such workload")["failure"]
        os.kill(worker._process.pid, signal.SIGSTOP)
        assert "stopped after" in worker.ask(0.1, "check", "copy")["failure"]
        assert worker.ask(200, "check", "copy")["right"]
    finally:
        worker.close()


def test_on_the_emulator_results_are_checked_and_no_time_is_given(tmp_path):
    names = ["gelu-bf16-odd", "matmul-odd", "embedding-grad", "gpt2"]
    options = ["--backends", "CUDA", "--profile", "--jobs", 1, "--json", tmp_path / "figures.json"]
    done = run_python("-m", "bench.gpu", *names, *options, CUDA_EMULATE="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 of 4 right" in done.stdout
    assert not re.search(r"\b(ms|us|s)\b", done.stdout)
    assert "seconds" not in (tmp_path / "figures.json").read_text()
