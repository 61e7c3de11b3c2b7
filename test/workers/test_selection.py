"""`Selection` against plain sets of ranks, and the tree that messages to one go down."""

import math
import pickle
import random

import numpy as np
import pytest

from minitensor import Device, Mesh, Tensor, parallel
from minitensor.backends.mpi import tree
from minitensor.errors import DeviceError, ShardingError


def random_selection(rng):
    shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
    ranks = rng.randint(0, 3) + rng.choice([1, 1, 2]) * np.arange(math.prod(shape))
    if rng.random() < 0.2:
        rng.shuffle(ranks)
    grid = ranks.reshape(shape[::-1]).T if rng.random() < 0.3 else ranks.reshape(shape)
    mesh = Mesh([f"WORKER:{n}" for n in grid.ravel()], **dict(zip("abcd", shape, strict=False)))

    def index(size):
        ends = (rng.choice([None, rng.randint(-size, size)]) for _ in range(2))
        return rng.choice(
            [
                rng.randrange(-size, size),
                slice(*ends, rng.choice([1, 1, 2, 3, -1, -2])),
                slice(None),
            ]
        )

    chosen, expected = parallel.Selection(), set()
    for _ in range(rng.randint(1, 6)):
        indices = tuple(map(index, shape))
        chosen |= mesh.slice(**dict(zip("abcd", indices, strict=False)))
        expected |= set(np.ravel(grid[indices]).tolist())
    return chosen, expected, int(ranks.max()) + 1


def delivered(chosen, size, fanout):
    """The depth at which each rank gets a message, and how many the controller sends."""
    depths, pending = {}, [(0, 0)]
    while pending:
        rank, depth = pending.pop()
        assert rank not in depths
        depths[rank], below = depth, tree.children(rank, chosen, size, fanout)
        assert len(below) <= fanout and (below or rank in chosen or rank == 0)
        pending += [(child, depth + 1) for child in below]
    return depths, len(tree.children(0, chosen, size, fanout))


@pytest.mark.parametrize("seed", range(4))
def test_a_selection_is_the_set_of_its_slices_ranks(seed):
    rng = random.Random(seed)
    for _ in range(150):
        chosen, expected, size = random_selection(rng)
        assert chosen.ranks == tuple(sorted(expected))
        assert chosen == parallel.Selection(expected) == pickle.loads(pickle.dumps(chosen))
        assert hash(chosen) == hash(parallel.Selection(expected))
        assert {rank for rank in range(size + 2) if rank in chosen} == expected
        assert expected <= delivered(chosen, size, rng.randint(2, 5))[0].keys()


def test_4096_ranks_on_paper():
    mesh = Mesh([f"WORKER:{n}" for n in range(4096)], dp=64, pp=8, tp=8)
    slices = [
        mesh.slice(),
        mesh.slice(tp=3) | mesh.slice(dp=slice(1, 60, 7), pp=2),
        mesh.slice(dp=63, pp=7, tp=7),
    ]
    for chosen in slices:
        depths, sent = delivered(chosen, 4096, 16)
        assert sent <= 16 and max(depths.values()) <= 3 and set(chosen) <= depths.keys()
        assert len(pickle.dumps(chosen)) < 250
    assert len(depths) == 4
    one_by_one = parallel.Selection()
    for row in range(64):
        one_by_one |= mesh.slice(dp=row, tp=0) | mesh.slice(dp=row, tp=0, pp=1)
    assert pickle.dumps(one_by_one) == pickle.dumps(mesh.slice(tp=0))


def test_mistakes():
    mesh = Mesh(["WORKER:0", "WORKER:1"], dp=2)
    for axes, words in [
        ({"tp": 0}, "no axis named"),
        ({"dp": 2}, "size 2"),
        ({"dp": 0.5}, "size 2"),
    ]:
        with pytest.raises(ShardingError, match=words):
            mesh.slice(**axes)
    for use in (
        Device.workers,
        lambda: Tensor([1], "WORKER"),
        lambda: Tensor([1]).to(mesh),
        lambda: parallel.cast(mesh, print),
    ):
        with pytest.raises(DeviceError, match=r"python -m minitensor\.launch -n 2 "):
            use()
