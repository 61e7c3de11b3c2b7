"""Random loops give what unrolled Python gives, on one device or several."""

import os
import random
from unittest import mock

import pytest

from minitensor import Context, Mesh
from test import programs
from test.backends.looping import PYTHONS
from test.common import devices

MESHES = [Mesh(devices(2), a=2), Mesh(devices(3), a=3), Mesh(devices(4), a=2, b=2)]
STEPS = [programs.loop] * 4 + [programs.loop_while, programs.matmul]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 24))))
def test_random_loops_match_unrolled_python(seed):
    mesh, rng = MESHES[seed % len(MESHES)], random.Random(-seed)

    def place(x):
        return x.shard(mesh, **{name: rng.choice([None, *range(x.ndim)]) for name in mesh.names})

    with Context(DEV="LLVM", NOOPT=1), mock.patch.dict(programs.LOOPS, PYTHONS):
        expected = programs.run(seed, length=2, steps=STEPS)
    found = programs.run(seed, place if seed % 2 else lambda x: x, length=2, steps=STEPS)
    programs.assert_same(found, expected)
