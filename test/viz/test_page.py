"""The page of `VIZ`, driven in Chromium with clicks and keys, and checked against the scripts."""

import contextlib
import itertools
import json
import os
import random
import re
import sys
from unittest import mock

import pytest

from minitensor import Context, GlobalCounters, Tensor, scan
from minitensor.engine import executable
from minitensor.schedule import passes
from minitensor.uop import rewrite
from minitensor.uop.opcodes import Ops
from minitensor.viz import peaks
from minitensor.viz.page import VizPage
from test.common import BACKENDS, run_python
from test.viz.browser import Script, Viewer, chromium, number

PRODUCT = """
    from minitensor import Tensor
    two = "LLVM", "LLVM:1"
    a = Tensor.randn(64, 128).shard(two, 1)
    b = Tensor.randn(128, 32).shard(two, 0)
    c = a @ b
    d = c.softmax(1)
    large = d > 0.5
    e = large.where(c, d)
    e.numpy()
"""
TRAINING = """
    from minitensor import Tensor, TinyJit, nn
    two = "LLVM", "LLVM:1"

    class Layer:
        def __init__(self):
            self.weight = Tensor.randn(96, 96).to(two)

        def __call__(self, x):
            y = x @ self.weight
            return y.softmax()

    layers = [Layer() for _ in range(16)]
    optimizer = nn.optim.SGD([layer.weight for layer in layers], momentum=0.9)

    @TinyJit
    def train_step(x):
        optimizer.zero_grad()
        x = x.sequential(layers[:4])
        x = x.sequential(layers[4:])
        loss = x.square().mean()
        loss.backward()
        optimizer.step()
        return loss

    for rows in (130, 128, 128, 128):  # the first call has a plan of its own, and more work
        train_step(Tensor.randn(rows, 96).shard(two, 0)).item()
    for _ in range(30):
        Tensor.ones(3).sum().item()
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def view(browser):
    """Opens a page, offline. It must log no error and ask for no other file."""
    opened = []

    def open_page(script, **options):
        opened.append(Viewer(browser, getattr(script, "page", script), **options))
        return opened[-1]

    yield open_page
    for viewer in opened:
        viewer.page.close()
    assert not [problem for viewer in opened for problem in viewer.problems]


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("viz") / "product.py", PRODUCT)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("viz") / "train.py", TRAINING)


@pytest.fixture
def script(tmp_path):
    return lambda source, **settings: Script(tmp_path / "script.py", source, **settings)


def test_each_kernel_and_collective_shows_its_line_of_the_script(view, product):
    viewer, shown = view(product), []
    viewer.press("Home")
    for _ in viewer.rows():
        row, (place, source) = viewer.chosen, viewer.stack[-1]
        assert (viewer.title, row["Line"]) == (row["Kernel or collective"], place)
        assert source == product.source(place)
        shown.append((re.sub(r"_[\dx]+$", "", viewer.title), source[0]))
        viewer.press("ArrowDown")
    assert sorted(shown[:2]) == [("randn", "a"), ("randn", "b")]
    on_product = ["matmul", "reduce_scatter", "sum_parts", "all_gather"]
    assert shown[2:] == [*((name, "c") for name in on_product), ("softmax_gt_where", "d")]
    assert viewer.text("#plans").startswith(f"numpy at {product.place('e.numpy')}:")


def edges_behind_boxes(viewer):
    return viewer.page.evaluate(
        """() => {
            const boxes = [...document.querySelectorAll(".node rect")].map(x => x.getBoundingClientRect());
            return [...document.querySelectorAll(".edge")].filter(edge => {
                for (let at = 2; at < edge.getTotalLength(); at += 4) {
                    const { x, y } = edge.getPointAtLength(at).matrixTransform(edge.getScreenCTM());
                    if (boxes.some(b => b.left < x && x < b.right && b.top + 1 < y && y < b.bottom - 1)) return true;
                }
            }).length;
        }"""  # noqa: E501
    )


def graph_data(script):
    """Each pass of the main plan that changed the graph, as the file has it."""
    data = json.loads(re.search(r'application/json">(.*?)</script>', script.page.read_text())[1])
    return {x["name"]: x["nodes"] for x in data["plans"][data["main"]]["passes"] if x["nodes"]}


def test_a_node_with_three_inputs_has_three_edges(view, product):
    viewer = view(product)
    viewer.press("2")
    viewer.filter(f"WHERE {product.place('where')}")
    edges = viewer.page.locator(f".edge[data-to='{viewer.chosen['#']}']")
    sources = edges.evaluate_all("xs => xs.map(x => x.dataset.from)")
    lines = [viewer.page.locator(f"#node-{x}").text_content() for x in sources]
    assert len(lines) == 3
    for text, line in zip(["large =", "c =", "d ="], lines, strict=True):
        assert product.place(text) in line


def test_in_a_large_graph_every_input_has_an_edge_and_none_passes_behind_a_box(view, training):
    viewer = view(training)
    viewer.press("2")
    for name, nodes in graph_data(training).items():
        viewer.tab(name)
        drawn = viewer.page.locator(".node").evaluate_all("xs => xs.map(x => +x.dataset.node)")
        edges = viewer.page.locator(".edge[data-from]").evaluate_all(
            "xs => xs.map(x => [+x.dataset.from, +x.dataset.to])"
        )
        # More than four inputs that are not drawn share one mark, which counts them.
        hidden = {at: [x for x in nodes[at][-1] if x not in drawn] for at in drawn}
        counted = {at: sources for at, sources in hidden.items() if len(sources) > 4}
        expected = [[x, at] for at in drawn for x in nodes[at][-1] if x not in counted.get(at, ())]
        assert sorted(edges) == sorted(expected) and 10 < len(drawn) < len(nodes)
        marks = [x for x in viewer.page.locator(".port").all_text_contents() if x.endswith(" more")]
        assert sorted(marks) == sorted(f"{len(sources)} more" for sources in counted.values())
        assert edges_behind_boxes(viewer) == 0
    viewer.page.get_by_role("button", name="Draw more").click()
    assert viewer.page.locator(".node").count() > len(drawn)


def test_a_node_stays_chosen_through_the_passes_and_leads_to_its_kernel_and_back(view, product):
    viewer, line = view(product), product.place("a @ b")
    viewer.tab("Graph")
    viewer.filter("DOT")
    viewer.press("Escape")
    written, passes = viewer.title, [*graph_data(product), "fuse and order"]
    assert {"as written", "insert reshards", "lower to devices"} < set(passes)
    for name in passes[1:]:
        viewer.press("]")
        assert viewer.text("[aria-label=Pass] [aria-selected=true]") == name
        assert viewer.chosen["Line"] == viewer.stack[-1][0] == line
        assert re.search("DOT|matmul_64x32x64", viewer.page.locator(".node.chosen").text_content())
    viewer.press("[ " * len(passes))
    assert viewer.title == written
    viewer.page.locator(".node.chosen").dblclick()
    assert viewer.chosen["Kernel or collective"] == viewer.title == "matmul_64x32x64"
    viewer.press("Enter")
    assert viewer.title == written
    viewer.page.get_by_role("button", name="matmul_64x32x64").click()
    viewer.page.go_back()
    viewer.page.locator(".node.chosen").wait_for()
    viewer.page.reload()
    assert viewer.title == written


@pytest.mark.long
def test_every_node_of_a_program_is_followed_to_one_of_its_own_line(view, product):
    viewer = view(product)
    viewer.press("2")
    viewer.filter(product.place("softmax"))
    viewer.press("Enter")
    count = len(viewer.rows())
    for _ in range(count):
        op = viewer.title.split()[1]
        viewer.tab("lower to devices")
        assert (viewer.title.split()[1], viewer.stack[-1][0]) == (op, product.place("softmax"))
        viewer.tab("as written")
        viewer.page.locator(".table").press("ArrowDown")
    assert count >= 5


def test_every_change_to_the_graph_is_that_of_a_pass_that_the_page_has(tmp_path):
    """A pass that did not report would leave the next one, or a kernel, nodes from nowhere."""
    reported, started = [], []
    on_pass, stages = VizPage.on_pass, passes.find_stages

    def noting(self, name, root, fired):
        reported.append(root)
        on_pass(self, name, root, fired)

    def rewriting(root, *arguments, **options):
        started.append(root is reported[-1] or not options.get("name"))
        return rewrite.graph_rewrite(root, *arguments, **options)

    def scheduling(parts):
        known = set(rewrite.toposort([reported[-1]]))
        started.append(all(x in known or x.op is Ops.CONTIGUOUS for x in rewrite.toposort(parts)))
        return stages(parts)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(VizPage, "on_pass", noting))
        patches.enter_context(mock.patch.object(passes, "find_stages", scheduling))
        for name, module in list(sys.modules.items()):
            if re.match(r"minitensor\.(engine|sharding|schedule)", name) and hasattr(
                module, "graph_rewrite"
            ):
                patches.enter_context(mock.patch.object(module, "graph_rewrite", rewriting))
        patches.enter_context(Context(VIZ=tmp_path / "page.html", DEV="NULL"))
        x = Tensor.empty(64, 64).shard(["NULL", "NULL:1"], 1).requires_grad_()
        w = Tensor.empty(64, 64).to(x.device)
        y = scan(lambda h, _: ((h @ w).relu().cumsum(0), None), x @ x.T, length=3)[0]
        (y.sum() + y.max()).backward().realize(*(x[n : n + 2] * n for n in range(60)))
    assert len(started) > 5 and all(started)


def test_the_graph_pans_and_zooms(view, product):
    viewer = view(product)
    viewer.press("2")

    def box():
        return viewer.boxes(".node.chosen rect")[0]

    start, title, mouse = box(), viewer.title, viewer.page.mouse
    mouse.move(start["x"] + 9, start["y"] + 9)
    mouse.down()
    mouse.move(start["x"] + 69, start["y"] + 49, steps=3)
    mouse.up()
    assert (box()["x"] - start["x"], box()["y"] - start["y"]) == pytest.approx((60, 40), abs=1)
    mouse.wheel(0, -300)
    viewer.page.wait_for_timeout(200)
    assert box()["width"] > 1.5 * start["width"] and viewer.title == title
    viewer.press("f")
    (canvas,), fitted = viewer.boxes(".canvas"), box()
    assert all(canvas["top"] < x["top"] < canvas["bottom"] for x in viewer.boxes(".node"))
    viewer.press("Shift+ArrowLeft")
    assert box()["x"] > fitted["x"] + 50
    viewer.press("+")
    assert box()["width"] > 1.3 * fitted["width"]


def test_it_opens_on_the_steady_step_by_name(view, training):
    viewer = view(training)
    assert re.match(r"train_step: .*, 3 runs", viewer.page.locator(":checked").text_content())
    options = viewer.page.locator("#plans option").all_text_contents()
    assert sum(x.startswith("train_step, first call:") for x in options) == 1
    (small,) = (x for x in options if x.startswith(f"item at {training.place('ones(3)')}:"))
    viewer.page.locator("#plans").select_option(label=small)
    assert "30 runs" in small and viewer.chosen["Line"] == training.place("ones(3)")


def test_sorting_filtering_and_choosing_leave_nothing_out_and_nothing_jumps(view, training):
    viewer = view(training)
    data = json.loads(re.search(r'json">(.*?)</script>', training.page.read_text())[1])
    steps = data["plans"][data["main"]]["steps"]
    slowest = max(range(len(steps)), key=lambda at: steps[at]["seconds"])
    viewer.press("End")
    viewer.page.get_by_role("button", name="Time", exact=True).click()
    times = [number(row["Time"]) for row in viewer.rows()]
    assert viewer.rows()[0] == viewer.chosen and viewer.chosen["#"] == str(slowest)
    assert times == sorted(times, reverse=True) and len(times) < len(steps)

    # A click on a row that is half out of sight moves nothing, and its source starts at the top.
    viewer.page.locator(".table").evaluate("x => x.scrollTo(0, 250)")
    viewer.page.locator(".form").evaluate("x => x.scrollTo(90, 900)")
    viewer.page.wait_for_timeout(100)
    before, (table,) = [row["#"] for row in viewer.rows()], viewer.boxes(".table")
    viewer.page.mouse.click(200, table["bottom"] - 3)
    assert [row["#"] for row in viewer.rows()] == before and viewer.chosen["#"] == before[-1]
    assert viewer.page.locator(".form").evaluate("x => x.scrollTop + x.scrollLeft") == 0

    viewer.filter(f"matmul_64 {training.place('layers[:4]')}")
    forward = [row for row in viewer.rows() if row["Line"] == training.place("x @")]
    assert viewer.text("#count") == f"4 of {len(steps)}" and viewer.rows() == forward
    assert viewer.chosen == forward[0] and "define void @kernel_matmul" in viewer.text(".form")
    viewer.tab("Loops")
    assert "RANGE" in viewer.text(".form")
    viewer.filter("(no such[")
    assert viewer.text("#count").startswith("0 of") and "Nothing matches" in viewer.text(".table")


def test_the_keyboard_reaches_every_header_row_and_node(view, product):
    viewer, stops = view(product), set()
    for _ in range(30):
        viewer.press("Tab")
        stops.add(viewer.page.evaluate("(x = document.activeElement).ariaLabel ?? x.textContent"))
    headers = [name for name, cell in viewer.rows()[0].items() if cell is not None]
    assert {*headers, "Plan", "Kernels", "Filter", "Source", "Show its node"} <= stops
    viewer.page.get_by_role("button", name="Line", exact=True).press("Enter")
    assert viewer.chosen["Line"] == product.place("a = ")

    viewer.press("2 / Enter Home")
    nodes, seen = graph_data(product)["as written"], []
    for _ in nodes:
        seen.append(int(viewer.page.locator(".node.chosen").get_attribute("data-node")))
        viewer.press("ArrowDown")
    assert seen == list(range(len(nodes)))
    viewer.press("2 ArrowUp")
    source = int(viewer.chosen["#"])
    assert source in nodes[-1][-1]
    viewer.press("ArrowDown")
    assert source in nodes[int(viewer.chosen["#"])][-1]
    viewer.press("?")
    assert "Zoom in" in viewer.text("dialog")


@pytest.mark.parametrize(
    "width", [1280, 360, *(pytest.param(x, marks=pytest.mark.long) for x in (1024, 780, 600))]
)
def test_a_narrow_window_keeps_the_line_whole(view, training, width):
    viewer = view(training, width=width)
    for key in "12345":
        viewer.press(key)
        cut = viewer.page.locator(".row .place").evaluate_all(
            """places => places.filter(x => x.textContent).map(x => !x.checkVisibility()
                || [...x.children].some(part => part.scrollWidth > part.clientWidth)
                || x.getBoundingClientRect().right > innerWidth)"""
        )
        assert cut and not any(cut)
        assert viewer.page.evaluate("document.documentElement.scrollWidth") <= width


CONTRAST = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = colour => {
        context.fillStyle = colour;
        context.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map(x => ((x / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = x => {
        const box = x.closest(".node, .interval")?.querySelector("rect");
        if (box) return getComputedStyle(box).fill;
        const own = getComputedStyle(x).backgroundColor;
        return own === "rgba(0, 0, 0, 0)" ? behind(x.parentElement) : own;
    };
    const ratios = [...document.querySelectorAll("body *:not(title, option)")]
        .filter(x => x.checkVisibility() && [...x.childNodes].some(y => y.nodeType === 3))
        .map(x => luminance(getComputedStyle(x)[x instanceof SVGElement ? "fill" : "color"]) / luminance(behind(x)));
    return [luminance(behind(document.body)), Math.min(...ratios.map(x => Math.max(x, 1 / x)))];
}"""  # noqa: E501


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_can_be_read_in_light_and_dark(view, training, scheme):
    viewer = view(training, scheme=scheme)
    for key in "12345":
        viewer.press(key)
        background, least = viewer.page.evaluate(CONTRAST)
        assert (background < 0.1) == (scheme == "dark") and least >= 4.5
    viewer.press("t")
    assert (viewer.page.evaluate(CONTRAST)[0] < 0.1) != (scheme == "dark")


def lanes(viewer):
    """For each lane, its bars' names and ends."""
    return viewer.page.locator(".track").evaluate_all(
        """lanes => Object.fromEntries(lanes.map(lane => [lane.ariaLabel,
            [...lane.querySelectorAll(".interval")].map(x => [
                x.firstChild.textContent.split("\\n")[0],
                +x.children[1].getAttribute("x"), x.children[1].getBBox().width])]))"""
    )


def clocked(start, stream=lambda launch: ""):
    """Each launch takes a millisecond, from the time that `start` gives for its name."""
    real = executable.Run

    def run(launch, _, seconds, is_emulated):
        each = dict.fromkeys(seconds, 1e-3)
        return real(launch, 1e-3 * start(launch.name), each, False, stream(launch))

    return mock.patch.object(executable, "Run", run)


def test_the_timeline_has_a_lane_for_each_device_and_stream(view, product):
    viewer = view(product)
    viewer.tab("Timeline")
    found = lanes(viewer)
    assert list(found) == ["LLVM compute", "LLVM copy", "LLVM:1 compute", "LLVM:1 copy"]
    assert [bar[0] for bar in found["LLVM:1 copy"]] == ["reduce_scatter", "all_gather"]
    assert found["LLVM compute"] == found["LLVM:1 compute"]
    viewer.page.locator(".track").last.locator(".interval").first.click()
    assert (viewer.title, viewer.stack[-1][0]) == ("reduce_scatter", product.place("a @ b"))
    viewer.press("ArrowRight")
    assert viewer.title == viewer.chosen["Kernel or collective"] == "all_gather"
    viewer.press("ArrowUp End")
    assert viewer.title.startswith("softmax")
    width = viewer.boxes(".marker")[0]["width"]
    viewer.press("+ +")
    assert viewer.boxes(".marker")[0]["width"] > 1.5 * width


def test_bubbles_and_overlap_show(view, script):
    source = """
        from minitensor import Tensor
        first = [Tensor([1.0, 2.0], "LLVM").exp(), Tensor([1.0, 2.0], "LLVM").sin()]
        Tensor.realize(first[0].to("LLVM:1").log(), first[1].to("LLVM:1").cos())
    """
    clock = itertools.count(0, 7)  # six idle milliseconds of the host's after each
    with clocked(lambda name: next(clock)):
        viewer = view(script(source))
    viewer.press("3")
    assert viewer.text(".note").startswith(
        "6 ms. Devices are idle for 50% of it, and overlap two streams for 0%"
    )
    viewer.tab("As scheduled")
    assert viewer.text(".note").startswith("5 ms. Devices are idle for 40%")
    assert "these share their cores" in viewer.text(".note")
    found = lanes(viewer)
    (_, left, width), bubble = found["LLVM compute"][0], found["LLVM:1 compute"][0][1]
    assert bubble - left == pytest.approx(2 * width, abs=1)

    starts = {"exp_2": 0, "sin_2": 0.5, "copy": 1.5, "log_2": 2, "cos_2": 3}
    with clocked(starts.get, lambda launch: "side" * (launch.name == "sin_2")):
        viewer = view(script(source))
    viewer.press("3")
    found = lanes(viewer)
    ((_, first, width),), ((_, second, _),) = found["LLVM compute"], found["LLVM side"]
    assert second - first == pytest.approx(width / 2, abs=1)
    assert "overlap two streams for 13%" in viewer.text(".note")


@pytest.mark.parametrize(("overlap", "length"), [(1, 4), (0, 5)])
def test_the_timeline_opens_on_the_overlap_that_the_plan_has(view, script, overlap, length):
    """Four products, of which the first is sent away while the others are computed."""
    source = """
        from minitensor import Tensor
        w = Tensor([[1.0, 2.0], [3.0, 4.0]]).realize()
        sent = (first := w @ w).to("CUDA:1")
        Tensor.realize(sent, first @ w @ w @ w)
    """
    with clocked(lambda name: 0):
        viewer = view(script(source, **BACKENDS["CUDA"], OVERLAP=overlap))
    viewer.press("3")
    assert viewer.text(".note").startswith(f"{length} ms.")
    found = lanes(viewer)
    ((_, copy, _),), kernels = found["CUDA:1 copy"], [bar[1] for bar in found["CUDA compute"]]
    assert (copy in kernels) == bool(overlap)


def test_a_script_that_is_edited_or_loses_its_folder_still_shows_its_lines(
    view, script, monkeypatch
):
    monkeypatch.chdir(os.getcwd())  # to come back
    run = script("""
        import os, tempfile
        from minitensor import Tensor
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            Tensor([1.0, 2.0]).exp().realize()
        open(__file__, "w").close()
    """)
    assert view(run).stack[-1] == [run.place("exp"), run.source(run.place("exp"))]


def test_memory_shows_the_tensors_alive_at_the_peak(view, script):
    run = script("""
        from minitensor import Tensor
        import numpy as np
        x, w = Tensor(np.ones((1000, 10), "f")), Tensor(np.ones((10, 250), "f"))
        wide = x @ w
        wider = wide @ Tensor(np.ones((250, 500), "f"))
        narrow = wider @ Tensor(np.ones((500, 5), "f"))
        narrow.realize()
    """)
    viewer = view(run)
    viewer.tab("Memory")
    inputs = 40_000 + 10_000 + 500_000 + 10_000
    assert viewer.text("#view [role=status]").startswith(
        "3.56 MB in 6 tensors alive at the peak, step 1"
    )
    largest = [(row["Size"], row["Tensor"], row["Line"]) for row in viewer.rows()[:2]]
    assert largest == [
        ("2 MB", "float32[1000,500]", run.place("wider =")),
        ("1 MB", "float32[1000,250]", run.place("wide =")),
    ]
    viewer.press("ArrowRight")
    assert sum(number(row["Size"]) for row in viewer.rows()) == inputs + 4 * 1000 * (500 + 5)
    viewer.page.get_by_role("button", name="Peak").click()
    viewer.page.locator(".row").nth(1).click()
    assert viewer.stack[-1][0] == run.place("wide =")


def test_an_update_in_place_is_counted_once(view, script):
    source = """
        from minitensor import Tensor
        import numpy as np
        x = Tensor(np.ones(250_000, "f"))
        {} = x + 1
        {}.realize()
    """
    for name, size in (("x", "1 MB"), ("y", "2 MB")):
        viewer = view(script(source.format(name, name)))
        viewer.press("4")
        assert f"Peak: {size}" in viewer.text("#view") and f"{size} allocated" in viewer.text(
            "#view"
        )


def test_each_kernel_has_its_share_of_the_peak(view, script):
    source = """
        from minitensor import Tensor
        import numpy as np
        a, long = Tensor(np.ones((100, 100), "f")), Tensor(np.ones(50_000, "f"))
        Tensor.realize(a @ a, long + 1)
    """
    with (
        clocked(lambda name: 0),
        mock.patch.object(peaks, "_measured", return_value=peaks.Peaks(8e9, 1e9)),
    ):
        viewer = view(script(source))
    shares = {row["Kernel or collective"]: row["Of peak"] for row in viewer.rows()}
    assert shares == {"matmul_100x100x100": "25% FMA", "add_50000": "40% mem"}


def test_measuring_the_peaks_is_no_part_of_the_users_work(tmp_path):
    peaks._measured.cache_clear()
    x = Tensor([1.0, 2.0], "LLVM").realize()
    GlobalCounters.reset()
    held = GlobalCounters.mem_used_per_device["LLVM"]
    with Context(VIZ=tmp_path / "page.html"):
        x.exp().realize()
    assert (GlobalCounters.kernel_count, GlobalCounters.global_ops) == (1, 2)
    assert GlobalCounters.mem_peak_per_device["LLVM"] < held + 10_000
    assert peaks._measured.cache_info().currsize == 1 and min(peaks.peaks_of(["LLVM"])) > 0


def test_the_lines_have_the_time_of_what_they_call(view, training):
    viewer = view(training)
    viewer.press("5")
    rows = viewer.rows()
    assert all(row["Source"] == training.source(row["Line"]) for row in rows)
    at = [row["Line"] for row in rows].index(training.place("layers[:4]"))
    outer, *inner = rows[at : at + 3]
    assert {row["Line"] for row in inner} == {training.place("x @"), training.place("y.softmax")}
    assert number(outer["Time"]) == pytest.approx(sum(number(x["Time"]) for x in inner), rel=0.02)
    viewer.page.locator(".row").nth(at).dblclick()
    assert viewer.text("#count").startswith(f"{outer['Steps']} of")


def test_a_loops_kernels_show_their_lines_and_calls(view, script):
    run = script("""
        from minitensor import Tensor, scan
        w = Tensor.rand(8, 8).realize()
        def cell(h, _):
            return (h @ w).tanh(), None
        scan(cell, w, length=5)[0].realize()
    """)
    viewer = view(run)
    viewer.filter("matmul")
    assert viewer.chosen["Kernel or collective"].startswith("│ matmul_tanh")
    assert [place for place, _ in viewer.stack[-2:]] == [run.place("[0]"), run.place("h @ w")]
    assert "Time of 5 calls" in viewer.text(".figures")
    viewer.press("Escape 3")
    assert sum(name.startswith("matmul") for name, *_ in lanes(viewer)["LLVM compute"]) == 5
    viewer.press("2 ] ] ] ] ] ] ] ] 4 5")


def test_devices_that_only_count_have_graphs_and_memory_but_no_times(view, script):
    source = "from minitensor import Tensor\n(Tensor.empty(9, 9) @ Tensor.rand(9, 9)).realize()"
    viewer = view(script(source, DEV="NULL", NULL_TARGET="sm_80"))
    assert viewer.chosen["Time"] == "" and viewer.title.startswith("matmul")
    viewer.press("3 +")
    assert "no times" in viewer.text("#view")
    viewer.press("Escape 2 4 5")


def test_a_script_that_computes_nothing_replaces_the_old_page_and_says_so(view, tmp_path):
    (page := tmp_path / "page.html").write_text("an old page")
    done = run_python("-c", "import minitensor as m; m.Tensor.ones(3) + 1", VIZ=str(page))
    assert "nothing was computed" in done.stderr
    assert "Nothing was computed" in view(page).text("#view")


def test_an_empty_page_does_not_replace_what_a_child_process_wrote(tmp_path):
    with Context(VIZ=(page := tmp_path / "page.html")):
        page.write_text("the child's")
    assert page.read_text() == "the child's"


def test_names_and_paths_stay_text(view, tmp_path):
    markup = '<script><b id="injected">&amp;{{page.css}}'
    source = f"""
        from minitensor import Tensor
        from minitensor.uop.ops import KernelInfo
        def kernel(out):
            return out[0].store(1).sink(arg=KernelInfo(name={f"</script>{markup}"!r}))
        Tensor.empty(1).custom_kernel(fxn=kernel)[0].realize()  # </script>{markup}
    """
    viewer = view(Script(tmp_path / f"{markup}.py", source))
    assert viewer.title == f"</script>{markup}" and viewer.stack[-1][0] == f"{markup}.py:5"
    for key in "12345":
        viewer.press(key)
        assert markup in viewer.text("main") and viewer.page.locator("#injected").count() == 0


@pytest.mark.parametrize(
    "address", ["plan=99&view=x&pass=-4&node=7.x&step=1e9", "plan=length&node=constructor"]
)
def test_an_address_from_an_older_page_opens_the_defaults(view, product, address):
    viewer = view(product)
    title = viewer.title
    viewer.page.goto(f"{product.page.as_uri()}#{address}")
    viewer.page.reload()
    assert viewer.title == title


def test_the_latest_32_plans_are_kept_and_the_steady_step(tmp_path):
    with Context(VIZ=(path := tmp_path / "page.html"), DEV="NULL"):
        for _ in range(2):
            Tensor.empty(9999, 9).sin().realize()
        for rank in range(1, 34):
            Tensor.empty(7000 + rank, *[1] * rank).exp().realize()
    text = path.read_text()
    assert (
        "sin_9999x9" in text
        and "exp_7003" in text
        and "7002" not in text[text.index('id="data"') :].partition("</script>")[0]
    )


def test_sizes_that_keep_changing_each_get_a_plan(view, script):
    viewer = view(
        script("""
        from minitensor import Tensor
        import numpy as np
        for rows in (100, 110, 120, 130, 250):
            Tensor(np.ones((rows, 1000), "f")).exp().sum(1).realize()
        """)
    )
    viewer.press("4")
    assert viewer.page.locator("#plans option").count() == 5
    assert viewer.rows()[0]["Tensor"] == "float32[250,1000]" and viewer.rows()[0]["Size"] == "1 MB"


@pytest.mark.long
def test_the_gpt_example_opens_on_its_steady_step(view, tmp_path):
    arguments = "examples/train_gpt.py --devices 2 --steps 4 --sample 20".split()  # noqa: SIM905
    page = tmp_path / "page.html"
    assert run_python(*arguments, VIZ=str(page)).returncode == 0
    viewer = view(page)
    assert re.match(r"train_step: .*, 3 runs", viewer.page.locator(":checked").text_content())
    viewer.filter("attention")
    assert "scaled_dot_product_attention" in viewer.stack[-1][1]
    viewer.press("Escape 2")
    for _ in viewer.page.locator("[aria-label=Pass] button").all():
        assert edges_behind_boxes(viewer) == 0
        assert "scaled_dot_product_attention" in viewer.stack[-1][1]
        viewer.press("]")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_keys_and_clicks_breaks_the_page(view, training, seed):
    viewer, rng = view(training, width=[1280, 700][seed % 2]), random.Random(seed)
    keys = "1 2 2 3 4 5 [ ] ] + - f / a Escape Enter Enter Tab Tab Home End PageDown"
    keys += " ArrowUp ArrowDown ArrowLeft ArrowRight" * 2
    for _ in range(250):
        if rng.random() < 0.25:
            viewer.page.mouse.click(rng.randrange(1280), rng.randrange(90, 760))
        else:
            viewer.press(rng.choice(keys.split()))
    assert viewer.title
