"""`DEBUG=2`, `PROFILE`, `CHECK_NAN`, and what a tensor shows of itself."""

import itertools
import json
import re
import sys
from unittest import mock

import numpy as np
import pytest
from models import GPT

from minitensor import Context, GlobalCounters, Mesh, Tensor, TinyJit, nn, parallel
from minitensor.base.observers import without_observers
from minitensor.base.settings import DEBUG, Switch
from minitensor.errors import NanError
from test.common import close, devices, normal, run_python


def here(offset=0):
    return f"test_inspection.py:{sys._getframe(1).f_lineno + offset}"


@pytest.mark.parametrize("kind", ["LLVM", "CPU", "CL", "NULL"])
def test_each_kernel_and_collective_has_a_name_and_a_line_in_replays_too(kind, capsys):
    two, layer = devices(2, kind), nn.Linear(24, 40)
    weights = [weight.to_(two) for weight in nn.state.get_parameters(layer)]
    opt, x = nn.optim.SGD(weights), Tensor.ones(16, 24).shard(two, 0)

    @TinyJit
    def step(x):
        opt.zero_grad()
        y = layer(x).gelu().contiguous()
        y.softmax().square().sum().backward()
        opt.step()

    lines = here(-4), here(-3), here(-2)
    with Context(DEBUG=2):
        for _ in range(3):
            capsys.readouterr()
            step(x)
    out, text = capsys.readouterr()
    figures = r" +\d+\.\d us +\S+ GFLOP/s +\S+ GB/s"
    for pattern in [
        rf"^{kind},{kind}:1 +matmul_bias_gelu_8x40x24{figures} \S*{lines[0]}$",
        rf" softmax\w+{figures} \S*{lines[1]}$",
        rf" matmul_grad_24x40x8{figures} \S*{lines[0]}$",
        rf" reduce_scatter{figures} 4000 bytes sent \S*test_inspection.py:\d+$",
        rf" sgd_960{figures} \S*{lines[2]}$",
    ]:
        assert re.search(pattern, text, re.MULTILINE), text
    assert not out and "\x1b" not in text and "plan:" not in text


def test_colour_on_a_terminal_and_names_for_a_graph_from_before(capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    y = (Tensor(normal(9, 7)) @ Tensor(normal(7, 5)) + Tensor(normal(5))).exp()
    with Context(DEBUG=2), mock.patch.object(sys.stderr, "isatty", lambda: True):
        y.realize()
    assert re.search(rf"\x1b\[36mmatmul_bias_exp_9x5x7 .*{here(-1)}", capsys.readouterr().err)


def test_equal_graphs_from_two_lines_each_show_their_own(capsys):
    x = Tensor(normal(5))
    with Context(DEBUG=2):
        x.exp().realize()
        x.exp().realize()
    assert re.findall(r"test_inspection.py:\d+", capsys.readouterr().err) == [here(-2), here(-1)]


@pytest.mark.parametrize("off", [0, "0", "", "false", None])
def test_settings_that_are_off(off):
    with Context(PROFILE=off, VIZ=off):
        assert not Switch.on


def test_a_setting_that_is_switched_off_during_unwatched_work_stays_off():
    with Context(DEBUG=2):
        with without_observers():
            DEBUG.value = 0  # as another thread may
        assert not Switch.on


def test_the_trace_has_tracks_compile_times_and_memory(tmp_path, capsys):
    with Context(PROFILE=tmp_path / "trace.json"):
        x = Tensor(normal(64, 33)).shard(devices(2), 0)
        for _ in range(3):
            (x.T @ x).realize()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [(tracks[e["tid"]], e["name"]) for e in events if e["ph"] == "X"]
    assert set(tracks.values()) == {"compiler", *x.device}
    assert slices.count((x.device[1], "matmul_33x33x32")) == 3 and ("compiler", "compile") in slices
    assert any(e["ph"] == "C" and e["args"]["bytes"] >= 64 * 33 * 2 for e in events)
    for track in tracks:  # Perfetto drops slices that overlap
        own = [e for e in events if e["ph"] == "X" and e["tid"] == track]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in itertools.pairwise(own))
    assert re.search(r" +3 +\S+ +\S+  matmul_33x33x32  \S*test_inspection", capsys.readouterr().err)


def test_a_job_writes_one_trace_at_exit_with_a_track_for_each_worker(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from minitensor import *\nTensor.rand(9).shard(Device.workers(), 0).sum().item()"
    )
    trace, page = tmp_path / "trace", tmp_path / "no" / "page"
    done = run_python("-m", "minitensor.launch", "-n", 2, script, PROFILE=str(trace), VIZ=str(page))
    names = {e["args"].get("name") for e in json.loads(trace.read_text())["traceEvents"]}
    assert {"WORKER", "WORKER:1"} <= names and done.returncode == 0
    assert done.stderr.count("the trace is in") == done.stderr.count("cannot write the page") == 1


@pytest.mark.parametrize("jit", [0, 1])
def test_the_first_nan_is_named_and_nothing_is_updated(make, jit):
    w = make([1.0, 2.0]).requires_grad_()
    opt = nn.optim.SGD([w], 0.0)

    @TinyJit
    def step(x, y):
        opt.zero_grad()
        logs = (w * x).log()
        roots = (w * y).square().sqrt()
        loss = (logs * 2 + roots).sum().backward()
        opt.step()
        return loss

    forward, backward, good = here(-6), here(-5), make([1.0, 1.0])
    with Context(CHECK_NAN=1, JIT=jit):
        for _ in range(3):
            step(good, good)
        with pytest.raises(NanError, match=rf"{forward}: log made a NaN.*\(2,\)"):
            step(make([1.0, -1.0]), good)
        with pytest.raises(FloatingPointError, match=f"{backward}: the gradient of square made"):
            step(good, make([0.0, 1.0]))
        opt.zero_grad()
    assert w.tolist() == [1, 2]


def test_nans_inside_ops_and_in_the_data_raise_nothing():
    def results():
        Tensor.manual_seed(0)
        model, x = GPT(7, 6, 8, 2, 1), Tensor([0.0, -200.0, 1e-30], requires_grad=True)
        tokens, holes = Tensor.randint(2, 6, high=7), Tensor([1.0, np.nan])
        loss = (
            model(tokens).sparse_categorical_crossentropy(tokens) + (x.softplus() + x.asinh()).sum()
        )
        weights = [x, *nn.state.get_parameters(model)]
        loss.backward()
        nn.optim.LAMB(weights).step()
        return [loss, x, holes.exp() * 2, (holes > 0).where(holes, np.nan)]

    with Context(CHECK_NAN=1):
        checked = [result.numpy() for result in results()]
    for actual, expected in zip(checked, results(), strict=True):
        close(actual, expected)


def test_repr_and_picture_compute_nothing():
    mesh, before = Mesh(devices(40, "NULL"), dp=20, tp=2), GlobalCounters.kernel_count
    x = Tensor.rand(4, 6, 3).shard(devices(2, "CPU"), 2) + 1
    assert repr(x) == (
        "Tensor(shape=(4, 6, 3), dtype=dtypes.float32, device=('CPU', 'CPU:1'), placement=(S(2)))"
    )
    assert "placement=(R)" in repr(Tensor.ones(2))
    assert parallel.picture(x).splitlines()[::2] == [
        "(4, 6, 3) | 0:2 | 2:3",
        "0:4, 0:6  | CPU | CPU:1",
    ]
    rows = parallel.picture(Tensor.rand(40).shard(mesh, dp=0)).splitlines()
    assert len(rows) == 8 and rows[-1].split() == ["38:40", "|", "NULL:38", "NULL:39"]
    assert "NULL and 39 more" in parallel.picture(Tensor.rand(()).to(mesh))
    assert GlobalCounters.kernel_count == before
