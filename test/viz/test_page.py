"""The page of `VIZ`, as headless Chromium shows it."""

import html
import re
import subprocess

import pytest
from models import GPT

from minitensor import Context, Tensor, UOp, nn
from minitensor.uop.records import KernelInfo
from test.common import devices

MARKUP = '</script><b id="injected">&amp;'


def shown(page, view=""):
    """The page's body once its script has run, without that script and its data."""
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    profile, address = f"--user-data-dir={page.parent / 'profile'}", f"{page.as_uri()}#{view}"
    done = subprocess.run(
        ["chromium", *options, profile, "--dump-dom", address],
        capture_output=True,
        text=True,
        timeout=120,
    )
    return done.stdout.partition("<body>")[2].partition('<script id="data"')[0]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("viz") / "page.html"
    model, tokens = GPT(16, 8, 16, 2, 2), Tensor.randint(4, 8, high=16).shard(devices(2), 0)
    tokens.realize(*(weight.to_(devices(2)) for weight in nn.state.get_parameters(model)))

    def kernel(out):
        return out[0].store(1).sink(arg=KernelInfo(name=MARKUP))

    with Context(VIZ=path):
        model(tokens).sparse_categorical_crossentropy(tokens).backward().realize()
        code = compile("Tensor.empty(1).custom_kernel(fxn=kernel)[0].realize()", MARKUP, "exec")
        exec(code, {"Tensor": Tensor, "UOp": UOp, "kernel": kernel})
    return path


def test_it_lists_a_plans_kernels_with_the_costliest_ones_source(page):
    body = shown(page, "plan=0")
    assert re.search(r"matmul_bias_gelu_\w+</td><td class=\"number sorts\">\d+\.\d<", body)
    assert "all_gather" in body and "models.py:" in body and "define void @kernel_" in body
    assert not re.search(r"(src|href)=|url\(|@import", page.read_text().partition('id="data"')[0])


def test_a_pass_shows_its_rules_placements_and_a_bounded_part_of_the_graph(page):
    body = shown(page, "plan=0&pass=1")
    assert "fit_sources" in body and "S(0)" in body and "P(sum)" in body
    assert 1 < body.count("<rect") <= 36 and body.count("<tr") == 401


def test_nothing_is_kept_of_plans_before_the_last_32(tmp_path):
    with Context(VIZ=(path := tmp_path / "page.html")):
        for size in range(7001, 7034):
            Tensor.empty(size, device="NULL").exp().realize()
    text = path.read_text()
    assert "exp_7002" in text and "exp_7001" not in text and "[7001]" not in text


@pytest.mark.parametrize("view", ["plan=1", "plan=1&pass=0&item=2"])
def test_names_and_paths_stay_text(page, view):
    body = shown(page, view)
    assert html.escape(MARKUP, quote=False) in body and '<b id="injected"' not in body
