"""The CUDA runtime. It is emulated here; test_driver.py runs this file on the stand-in as well."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from minitensor import Context, Device, GlobalCounters, Tensor, TinyJit
from minitensor.backends.cuda import compiler, gpu
from minitensor.backends.cuda.gpu import gpu_for
from minitensor.engine.batches import batches
from minitensor.errors import IndexingError
from minitensor.runtime.allocator import host_array
from minitensor.runtime.backend import backend_of
from minitensor.runtime.block import Block
from minitensor.runtime.commands import Copy
from test.common import BACKENDS, close, devices, forgetting_everything, normal

BYTE = np.dtype(np.uint8)


@pytest.fixture(autouse=True)
def on_cuda():
    with Context(**BACKENDS["CUDA"]):
        yield


def watching(name, device="CUDA"):
    """Counts the calls of one of the driver's methods."""
    context = gpu_for(device).context
    return mock.patch.object(context, name, wraps=getattr(context, name))


def holding(device, values):
    block = Block(device, values.nbytes)
    block.allocator.write(block.address, values, values.dtype)
    return block


def contents(block):
    return block.allocator.read(block.address, (block.nbytes,), BYTE).copy()


def random_bytes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8)


def test_memory_is_aligned_and_reused():
    first = Block("CUDA", 12345)
    address = first.address
    del first
    with watching("allocate") as allocate:
        assert Block("CUDA", 12345).address == address
    assert (address % 16, allocate.call_count) == (0, 0)


def test_values_larger_than_the_ring_of_pinned_pages():
    values = random_bytes((gpu._PAGES + 2) * gpu._PAGE_BYTES + 77)
    assert np.array_equal(contents(holding("CUDA", values)), values)


def test_uploads_take_a_copy_and_do_not_wait():
    source, blocks = np.zeros(300, np.int32), [Block("CUDA", 1200) for _ in range(50)]
    with watching("synchronize") as synchronize:
        for number, block in enumerate(blocks):
            source[:] = number
            block.allocator.write(block.address, source, source.dtype)
    assert synchronize.call_count == 0
    assert [set(contents(x).view(np.int32)) for x in blocks] == [{n} for n in range(50)]


@pytest.mark.parametrize(
    ("to", "source"),
    [("CUDA", x) for x in ("CUDA", "CUDA:1", "CUDA:2", "LLVM")] + [("LLVM", "CUDA")],
)
@pytest.mark.parametrize(
    ("length", "rows", "to_step", "from_step"),
    [(1001, 1, 0, 0), (7, 13, 9, 31), (5, 3, 5, 3 << 20), (3 << 20, 3, 3 << 20, (3 << 20) + 1)],
)
def test_copies_of_rows(to, source, length, rows, to_step, from_step):
    expected = random_bytes(3 + rows * to_step + length, seed=1)
    given = random_bytes(5 + rows * from_step + length)
    target, origin = holding(to, expected), holding(source, given)
    move = Copy(to, source, (1, 3), (2, 5), length, rows, to_step, from_step)
    (batch,) = batches([[move]], {})
    assert batch.run([0, target.address, origin.address]) == 0
    for row in range(rows):
        expected[3 + row * to_step :][:length] = given[5 + row * from_step :][:length]
    assert np.array_equal(contents(target), expected)


@pytest.mark.parametrize("source", ["CUDA:1", "LLVM"])
def test_a_copy_is_made_before_its_source_is_overwritten(source):
    old, new = random_bytes(64), random_bytes(64, seed=1)
    target, origin = holding("CUDA", new), holding(source, old)
    (batch,) = batches([[Copy("CUDA", source, (1, 0), (2, 0), 64)]], {})
    batch.run([0, target.address, origin.address])
    origin.allocator.write(origin.address, new, BYTE)
    assert np.array_equal(contents(origin), new)
    assert np.array_equal(contents(target), old)


@pytest.mark.parametrize("way", ["run", "timed"])
def test_a_copy_that_was_interrupted_never_writes_into_memory_that_is_reused(way):
    old, new = random_bytes(64), random_bytes(64, seed=1)
    target, origin, context = holding("CUDA", old), holding("CUDA:1", old), gpu_for("CUDA").context
    (batch,) = batches([[Copy("CUDA", "CUDA:1", (1, 0), (2, 0), 64)]], {})

    def interrupted(*arguments, real=context.copy_from):
        real(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(context, "copy_from", interrupted), pytest.raises(KeyboardInterrupt):
        getattr(batch, way)([0, target.address, origin.address])
    target.allocator.write(target.address, new, BYTE)
    with context:
        context.synchronize_all()
    assert np.array_equal(contents(target), new)


def test_a_graphs_copies_follow_the_table_and_are_left_out_when_their_ends_meet():
    commands = [[Copy("CUDA", "CUDA", (n + 1, 0), (n, 0), 32)] for n in (3, 2, 1)]
    (batch,) = batches(commands, {})
    rng = np.random.default_rng(0)
    blocks = [Block("CUDA", 32) for _ in range(4)]
    for _ in range(60):
        expected = [random_bytes(32, seed) for seed in rng.integers(0, 1000, 4)]
        for block, values in zip(blocks, expected, strict=True):
            block.allocator.write(block.address, values, BYTE)
        chosen = rng.integers(0, 4, 4)
        batch.run([0, *(blocks[at].address for at in chosen)])
        for n in (2, 1, 0):
            expected[chosen[n + 1]] = expected[chosen[n]]
        assert np.array_equal([contents(block) for block in blocks], expected)


def layers(x, weights):
    for weight in weights:
        x = (x @ weight).tanh()
    return x


def test_a_replay_is_one_graph_in_which_only_changed_nodes_are_updated():
    arrays = [normal(24, 24, seed=n) / 5 for n in range(6)]
    weights, given = [Tensor(x) for x in arrays], [normal(8, 24, seed=n) for n in range(7)]
    inputs, step = [Tensor(x) for x in given], TinyJit(lambda x: layers(x, weights))
    context, graphs = gpu_for("CUDA").context, []

    def graph(*arguments, make=context.graph):
        graphs.append(mock.Mock(wraps=make(*arguments)))
        return graphs[-1]

    with forgetting_everything(), mock.patch.object(context, "graph", graph):
        results = [step(x) for x in inputs[:4]]
        (replayed,) = graphs
        replayed.reset_mock()
        with watching("launch") as launch:
            results += [step(x) for x in inputs[4:]]
        assert (len(graphs), launch.call_count, replayed.launch.call_count) == (1, 0, 3)
        assert replayed.update.call_count == 3 * 2  # the input's kernel and the result's
        step(inputs[0]).realize()
        replayed.reset_mock()
        step(inputs[0]).realize()
        assert (replayed.update.call_count, replayed.launch.call_count) == (0, 1)
    for result, x in zip(results, given, strict=True):
        for weight in arrays:
            x = np.tanh(x @ weight)
        close(result, x)


def test_replays_draw_new_random_numbers():
    def draws():
        Tensor.manual_seed(3)
        step = TinyJit(lambda: Tensor.rand(9, 5).contiguous().cumsum(0).contiguous().sum(1))
        return [result.numpy() for result in [step() for _ in range(5)]]

    with Context(DEV="LLVM", JIT=0):
        expected = draws()
    close(draws(), expected)


def test_a_replay_after_other_work_has_taken_more_scratch_and_staging():
    step = TinyJit(lambda a, b: a.cat(b).sort()[0].contiguous() * 2)
    for size in (3, 3, 3, 700, 3, 2000, 3):
        a, b = normal(size, seed=size), normal(4, seed=size)
        run = step if size == 3 else step.__wrapped__
        close(run(Tensor(a), Tensor(b)), np.sort(np.concatenate([a, b])) * 2)
        gc.collect()
        gpu_for("CUDA").empty_cache()


def test_a_bad_index_stops_a_replay_before_it_writes():
    table, total = Tensor(np.arange(10.0, dtype=np.float32)), Tensor([0.0])

    @TinyJit
    def add(indices):
        total.assign(total + table[indices].contiguous().sum().contiguous())

    for _ in range(4):
        add(Tensor([1, 2]))
    with pytest.raises(IndexingError, match="size 10"):
        add(Tensor([1, 10]))
    add(Tensor([3, 4]))
    assert total.item() == 19


def test_an_interrupted_check_does_not_blame_the_next_one():
    table, launch = Tensor([1.0, 2.0]), gpu_for("CUDA").context.launch

    def interrupted(*arguments):
        launch(*arguments)
        raise KeyboardInterrupt

    with (
        mock.patch.object(gpu_for("CUDA").context, "launch", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        table[Tensor([5])].realize()
    assert table[Tensor([1])].tolist() == [2.0]


def test_without_memory_for_a_graph_a_step_still_runs():
    weights, x = [Tensor(np.eye(4, dtype=np.float32))] * 3, normal(2, 4)
    step = TinyJit(lambda x: layers(x, weights))
    with mock.patch.object(gpu_for("CUDA").context, "graph", side_effect=MemoryError) as graph:
        for _ in range(4):
            close(step(Tensor(x)), np.tanh(np.tanh(np.tanh(x))))
    assert graph.called


def test_too_large_a_tensor_is_a_memory_error():
    kept = Tensor([1.0, 2.0]) * 2
    with pytest.raises(MemoryError, match="on CUDA"):
        Tensor.ones(1 << 40).contiguous().realize()
    assert kept.tolist() == [2.0, 4.0]


def test_many_kernels_are_compiled_in_threads_and_come_back_from_the_disk(tmp_path):
    def sums():
        parts = [Tensor(np.ones(n, np.float32)).sum() for n in range(2, 14)]
        Tensor.realize(*parts)
        assert [x.item() for x in parts] == list(range(2, 14))

    context, threads = gpu_for("CUDA").context, []

    def noting(*arguments, compile=context.compile):
        threads.append(threading.current_thread())
        return compile(*arguments)

    with (
        forgetting_everything(tmp_path),
        mock.patch.object(compiler.system, "available_cores", return_value=3),
        mock.patch.object(type(context), "compile", staticmethod(noting)),
    ):
        sums()
    assert len(threads) == 3 and threading.current_thread() not in threads
    before = GlobalCounters.compile_count
    with forgetting_everything(tmp_path):
        sums()
    assert GlobalCounters.compile_count == before


def test_modules_that_nothing_uses_are_unloaded():
    with watching("unload") as unload:
        for size in (3, 4):
            with forgetting_everything():
                assert (Tensor(np.ones(size, np.float32)).exp2() * 7).tolist() == [14] * size
            gc.collect()
    assert unload.called


def test_any_thread_can_use_any_gpu():
    def work(n):
        return (Tensor(normal(5, 6, seed=n), devices(3)[n % 3]) * 2).sum(0).to("CUDA").numpy()

    with ThreadPoolExecutor(4) as threads:
        close(
            list(threads.map(work, range(12))), [normal(5, 6, seed=n).sum(0) * 2 for n in range(12)]
        )


def test_the_host_runs_ahead_of_the_gpu_but_not_far():
    if not backend_of("CUDA").is_emulated:
        pytest.skip("only the emulator's streams run as late as they can")
    count = Tensor([0]).realize()
    step = TinyJit(lambda: count.assign(count + 1).realize())
    for _ in range(40):
        step()
    (block,) = count.uop.memory.blocks
    done = host_array(block.address, (1,), np.int32)
    assert done[0] == 40 - gpu._BATCHES_AHEAD
    Device["CUDA"].synchronize()
    assert done[0] == 40


def test_times_are_shown_and_emulated_ones_say_so(capsys, tmp_path):
    with Context(DEBUG=2, PROFILE=tmp_path / "trace.json"):
        assert Tensor(np.ones(8, np.float32)).shard(devices(2), axis=0).sum().item() == 8
    lines = [x for x in capsys.readouterr().err.splitlines() if " us " in x]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [x["name"] for x in events if "operations" in x.get("args", ())]
    assert lines and names
    assert {"(emulated)" in x for x in lines + names} == {backend_of("CUDA").is_emulated}
