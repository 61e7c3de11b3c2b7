"""Runs under the launcher. Each check compares workers with one process, and prints its name."""

import os
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from models import GPT

from minitensor import (
    Context,
    Device,
    GlobalCounters,
    Mesh,
    Tensor,
    TinyJit,
    dtypes,
    nn,
    parallel,
    while_loop,
)
from minitensor.backends.mpi import remote, transport
from minitensor.errors import DeviceError, IndexingError
from test.backends.cases import gemm
from test.backends.looping import PYTHONS, bad_index_in_a_loop, looping
from test.common import close, normal
from test.overlapping import trained
from test.programs import LOOPS

WORKERS = Device.workers()
COUNT = len(WORKERS)
TOKENS = np.random.default_rng(0).integers(0, 11, (5, 12, 4))


def raised(kind, call):
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind.__name__}")


def training(mesh, shard=lambda model, mesh: None):
    Tensor.manual_seed(0)
    model = GPT(11, 4, 12, 2, 1)
    weights = [weight.to_(mesh) for weight in nn.state.get_parameters(model)]
    shard(model, mesh)
    opt = nn.optim.SGD(weights, 0.1, momentum=0.9)

    @TinyJit
    @Tensor.train()
    def step(tokens):
        opt.zero_grad()
        loss = model(tokens).dropout(0.1).sparse_categorical_crossentropy(tokens).backward()
        opt.step()
        return loss

    return [step(Tensor(batch).shard(mesh, dp=0)).item() for batch in TOKENS], step, weights


def data_tensor_and_fully_sharded_parallelism():
    expected = training(Mesh(["LLVM"], dp=1))[0]
    both = Mesh(WORKERS, dp=COUNT // 2, tp=2) if COUNT == 4 else Mesh(WORKERS, dp=1, tp=COUNT)
    close(training(both, lambda model, mesh: model.split_weights(mesh, "tp"))[0], expected)
    close(training(Mesh(WORKERS, dp=COUNT), parallel.fully_shard)[0], expected)
    losses, step, weights = training(mesh := Mesh(WORKERS, dp=COUNT))
    close(losses, expected)

    batch, wrong = (
        Tensor(x).shard(mesh, dp=0).realize()
        for x in (TOKENS[0], TOKENS[0] + (np.arange(12) == 11)[:, None] * 11)
    )
    GlobalCounters.reset()
    step(batch)
    assert GlobalCounters.messages_sent == min(COUNT - 1, 2)
    before = [[part.numpy() for part in weight.shards] for weight in weights[:2]]
    assert "size 11" in raised(IndexingError, lambda: step(wrong))
    for weight, parts in zip(weights, before, strict=False):
        assert all(np.array_equal(part.numpy(), parts[0]) for part in weight.shards)

    def holdings():
        return parallel.cast(mesh, lambda rank: len(remote.held))

    held = holdings()
    for _ in range(20):
        step(batch)
    assert holdings() == held


def overlap_changes_no_bit():
    expected = trained(["LLVM"], "data")
    for strategy in ("data", "full"):
        actual = trained(WORKERS, strategy)
        with Context(OVERLAP=0):
            plain = trained(WORKERS, strategy)
        for ours, same, near in zip(actual, plain, expected, strict=True):
            assert ours.tobytes() == same.tobytes()
            close(ours, near)


def messages_in_pieces():
    def cut_at(rank, size):
        transport.MOST_BYTES = size

    mesh, usual = Mesh(WORKERS), transport.MOST_BYTES
    parallel.cast(mesh, cut_at, 4096)
    for length in (1023, 1024, 3000):
        values = normal(COUNT, length)
        close(Tensor(values).shard(WORKERS, 0).to(WORKERS).shards[-1], values, 0)
        answers = parallel.cast(mesh, lambda rank, data: data, values.tobytes())
        assert set(answers.values()) == {values.tobytes()}
    parallel.cast(mesh, cut_at, usual)


def a_message_over_two_gibibytes():
    count = (1 << 29) + 3
    x = Tensor.arange(count, dtype=dtypes.int32, device=WORKERS[0]).realize()
    assert x.to(WORKERS[1]).realize()[:: 1 << 28].tolist() == [0, 1 << 28, 1 << 29]


def the_mixed_custom_kernel():
    a, b = normal(4 * COUNT, 16), normal(16, 16)
    out = Tensor(Tensor.empty(4, 16, device=WORKERS).uop.multi(0), device=WORKERS)
    rows, weights = Tensor(a).shard_(WORKERS, axis=0), Tensor(b).to(WORKERS)
    close(out.custom_kernel(rows, weights, fxn=gemm)[0], a @ b)


def loops():
    with Context(DEV="LLVM"), mock.patch.dict(LOOPS, PYTHONS):
        expected = looping(("LLVM",))
    for where in (WORKERS, WORKERS[-1:]):
        for actual, wanted in zip(looping(where), expected, strict=True):
            close(actual, wanted)
        assert "index 7 is out of range" in bad_index_in_a_loop(where)
    doubled = TinyJit(lambda x: while_loop(lambda x: x.max() < 1000, lambda x: x * 2, x))
    for settings in ({}, {"DEBUG": 2}):
        kernels = []
        for start in (1000, 500, 250):
            x = Tensor([start] * COUNT).shard(WORKERS, 0).realize()
            GlobalCounters.reset()
            with Context(**settings):
                assert doubled(x).tolist() == [1000] * COUNT
            kernels.append(GlobalCounters.kernel_count)
        assert kernels[2] - kernels[1] == kernels[1] - kernels[0] >= COUNT


def moves_between_meshes():
    values = normal(3, 5, 7)
    x = Tensor(values).shard(WORKERS, axis=2).shard(WORKERS[::-1], axis=1)
    close(x.shard(WORKERS[1:], axis=0) + 1, values + 1)
    close(x.max(1).to("CPU"), values.max(1))
    close(Tensor(values, WORKERS[-1]) * 2, values * 2)
    assert f"{COUNT} ranks" in raised(DeviceError, lambda: x.to(f"WORKER:{COUNT}"))
    huge = Tensor.ones(1 << 42, device=WORKERS[-1]).cumsum(0)[-1].to(WORKERS)
    for _ in range(2):  # a read that failed leaves no value behind
        assert f"WORKER:{COUNT - 1}" in raised(MemoryError, huge.item)


def work_that_processors_and_gpus_schedule_differently():
    index = np.random.default_rng(0).integers(0, 11, (COUNT, 300))
    values, long, heads = normal(COUNT, 300), normal(COUNT, 5000), normal(COUNT, 20, 8)

    def results(place):
        base, exact = place(values[:, :11]), place(heads).double()
        return [
            base.scatter_reduce(1, place(index), place(values), "sum"),
            place(long).sort(1)[1],
            exact.scaled_dot_product_attention(exact, exact),
        ]

    with Context(DEV="LLVM", NOOPT=1):
        expected = [x.numpy() for x in results(Tensor)]
    for actual, wanted in zip(
        results(lambda x: Tensor(x).shard(WORKERS, 0)), expected, strict=True
    ):
        close(actual, wanted)


def casts():
    mesh = Mesh(WORKERS, dp=COUNT)
    chosen = mesh.slice(dp=slice(1, None, 2)) | mesh.slice(dp=-1)

    def note(rank, entry):
        os.environ["SEEN"] = os.environ.get("SEEN", "") + entry
        return os.environ["SEEN"]

    for selection, entry in [(mesh, "a"), (chosen, "b"), ([mesh.slice(dp=0), chosen, chosen], "c")]:
        parallel.cast(selection, note, entry)
    seen = {rank: "abc" if rank in chosen else "a" if rank else "ac" for rank in range(COUNT)}
    assert parallel.cast(mesh, note, "") == seen
    assert len(set(parallel.cast(mesh, lambda rank: os.getpid()).values())) == COUNT

    text = raised(ZeroDivisionError, lambda: parallel.cast(mesh, lambda rank: 1 / (rank - 1)))
    assert "WORKER:1 failed" in text and "1 / (rank - 1)" in text
    assert "only the script" in raised(
        DeviceError, lambda: parallel.cast(mesh, lambda rank: Tensor([1], "WORKER"))
    )
    assert "cannot be sent" in raised(
        DeviceError, lambda: parallel.cast(mesh, print, (n for n in ""))
    )

    def fail(rank):  # extension modules have such classes
        raise type("Foreign", (KeyError,), {"__module__": "builtins"})

    assert "Foreign" in raised(KeyError, lambda: parallel.cast(mesh, fail))

    unread = Tensor([1.0, 2.0]).shard(mesh, dp=0).sum().to("LLVM")
    Tensor([0.0]).to(mesh).realize()  # so that the workers are owed the end of a lease
    assert set(parallel.cast(mesh, lambda rank, x: x.item(), unread).values()) == {3}

    before = parallel.cast(chosen, lambda rank: time.process_time())
    time.sleep(1)
    after = parallel.cast(chosen, lambda rank: time.process_time())
    assert all(after[rank] - before[rank] < 0.25 for rank in chosen)


def data_that_never_passes_through_the_script():
    def load(index):
        return np.full((index[0].stop - index[0].start, 2), os.getpid(), np.int64)

    processes = list(parallel.cast(Mesh(WORKERS), lambda rank: os.getpid()).values())
    x = Tensor.from_shards(load, (COUNT, 2), Mesh(WORKERS, dp=COUNT), dp=0)
    assert x.dtype is dtypes.int64 and x[:, 0].tolist() == processes

    path, shapes = Path(sys.argv[1], "state.safetensors"), [(5, 7, 3), (2,), (), (0, 3)]

    def state(where):
        Tensor.manual_seed(1)
        found = {
            str(shape): Tensor.randn(shape).shard(where, len(shape) // 2 if shape else None)
            for shape in shapes
        }
        return found | {"low": Tensor.rand(9, 4).bfloat16().shard(where, 1), "here": Tensor([True])}

    GlobalCounters.reset()
    nn.state.safe_save(state(WORKERS), path, {"note": "x"})
    stored = nn.state.safe_load(path)
    other = {
        key: x.zeros_like().shard(WORKERS[::-1], 0 if x.shape else None)
        for key, x in state("LLVM").items()
    }
    nn.state.load_state_dict(other, stored)
    assert GlobalCounters.bytes_moved == 0
    for key, expected in state("LLVM").items():
        assert stored[key].tolist() == other[key].tolist() == expected.tolist()


def quantized_weights():
    path, x = Path(sys.argv[1], "packed.safetensors"), normal(2, 96)
    weight = nn.quantize(Tensor(normal(40, 96)).shard(WORKERS, 1), bits=4)
    values = weight.numpy()
    close(values, normal(40, 96), 0.1)
    nn.state.safe_save({"w": weight}, path)
    for w in (weight, nn.state.safe_load(path)["w"].shard(WORKERS, 0)):
        close(Tensor(x, WORKERS) @ w.T, x @ values.T)
    assert path.stat().st_size < values.size


def pipelines():
    count = 2 if COUNT == 4 else COUNT
    mesh, loss_fn = (
        Mesh(WORKERS, pp=count, dp=COUNT // count),
        Tensor.sparse_categorical_crossentropy,
    )

    def losses(is_pipeline, jit):
        Tensor.manual_seed(0)
        stages = [nn.Embedding(11, 11), *(nn.Linear(11, 11) for _ in range(count - 1))]
        opt = nn.optim.SGD(nn.state.get_parameters(stages), 0.5, momentum=0.9)
        run = is_pipeline and parallel.pipeline(stages, loss_fn, mesh, "pp", 5, batch_axis="dp")

        def step(x):
            opt.zero_grad()
            loss = run(x, x) if run else loss_fn(x.sequential(stages), x).backward()
            opt.step()
            return loss

        step = TinyJit(step) if jit else step
        return [step(Tensor(batch)).item() for batch in TOKENS[:3]]

    expected = losses(False, False)
    close(losses(True, True), expected)
    close(losses(True, False), expected)


def attention_along_the_sequence():
    def results(x):
        out = x.requires_grad_().scaled_dot_product_attention(x.sin(), x.cos(), is_causal=True)
        return out.stack(*out.square().sum().gradient(x))

    x = normal(1, 1, 31, 8)
    close(results(Tensor(x).shard(WORKERS, 2)), results(Tensor(x)))


def debug_output():
    with Context(DEBUG=2):
        Tensor.ones(8).shard(WORKERS, 0).sum().item()


for check in sys.argv[2:]:
    globals()[check]()
    print(check)
