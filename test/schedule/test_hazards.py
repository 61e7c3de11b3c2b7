"""Steps that run side by side still see each write in the program's order."""

import numpy as np

from minitensor import Context, Tensor, parallel, scan
from test.common import close, devices, normal
from test.sharding.test_overlap import copying


def test_a_carry_is_not_replaced_while_it_is_being_sent():
    with Context(DEV="LLVM"), copying("late"):
        xs, there = normal(3, 64), devices(2)[1]

        def step(carry, x):
            new = x.cumsum(0)  # which needs no carry, and so takes its memory
            return new, carry.to(there) - new.to(there)

        _, ys = scan(step, Tensor(xs[0]), Tensor(xs[1:]))
        close(ys, -np.diff([xs[0], *xs[1:].cumsum(1)], axis=0))


def test_the_first_stage_of_a_pipeline_sees_what_the_last_has_written():
    shift, x = Tensor([0.0]), normal(3, 1)

    def last(h):
        shift.assign(h[0])
        return h

    run = parallel.pipeline(
        [lambda h: h + shift, Tensor.neg, last], Tensor.mean, devices(3), None, 3
    )
    with Tensor.no_grad():
        loss = run(Tensor(x))
    outputs = [0.0]
    for row in x[:, 0]:
        outputs.append(-(row + outputs[-1]))
    close(loss, np.mean(outputs[1:]))
