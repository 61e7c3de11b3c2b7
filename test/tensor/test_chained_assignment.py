"""`x[i][j] = v` writes into `x`, and a write to a view that was kept does not.

This reads Python's bytecode, so run it on each new version. It needs only pytest.
"""

import collections
import functools
import operator
import pickle
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

from minitensor import Tensor
from minitensor.errors import IndexingError

START = np.arange(27, dtype=np.int32).reshape(3, 3, 3)


def passing_through(method):
    @functools.wraps(method)
    def wrapper(*arguments):
        return method(*arguments)

    return wrapper


class Overriding(Tensor):
    def __getitem__(self, key):
        view = super().__getitem__(key)
        self.last_view = view
        return view

    @passing_through
    def __setitem__(self, key, value):
        Tensor.__setitem__(self, key, value)


class Holder:
    def __init__(self, x):
        self.x = x

    def __getitem__(self, key):
        return self.x[key]

    def pick(self, first):
        return self.x[0] if first else self.x[1]

    @property
    def row(self):
        return self.pick(True)

    @functools.cached_property
    def kept_row(self):
        return self.x[0]


def run(source, x, in_function=True):
    """Runs the source with `x`, and gives its variable `row`."""
    source = f"row, i, j, yes, no = None, 0, 1, True, False\n{source}\n"
    if in_function:
        source = f"def f(x):\n{textwrap.indent(source, ' ')} return row\nrow = f(x)"
    names = {"x": x, "Holder": Holder, "Object": SimpleNamespace}
    names |= {"operator": operator, "collections": collections}
    exec(compile(source, "program.py", "exec"), names)
    return names["row"]


@pytest.fixture(params=["function", "module", "subclass", "debugger"])
def running(request):
    """Runs a source with `x` as a new tensor, and gives that and `row`."""
    seen = []

    def debugger(frame, event, argument):
        if frame.f_code.co_name in ("f", "__getitem__", "__setitem__"):
            seen.append(dict(frame.f_locals))
            return debugger

    def go(source):
        x, before = (Overriding if request.param == "subclass" else Tensor)(START), sys.gettrace()
        sys.settrace(debugger if request.param == "debugger" else before)
        try:
            return x, run(source, x, request.param != "module")
        finally:
            sys.settrace(before)

    return go


@pytest.mark.parametrize(
    "source",
    [
        "x[0][1] = -1",
        "x[i][j] = j",
        "x[0][1][2] = -1",
        "x[i:][j:] = -1",
        "x[1:][:1, ::2] = -1",
        "x[0][1] += 50",
        "x[i][i:j] *= -1",
        "x[0][1][2] -= x[1][1][1] if yes else 7",
        "x[0][1], x[1][2] = -1, -2",
        "x[0][1] = x[1][2] = -1",
        "for x[0][1] in (-1, -2): pass",
        "x[0][i if no else j] = -1",
        "x[0][i or j] = -1",
        "x[0][1 if i < j < 2 else 2] = -1",
        "x[0][(k := 2)] = -1",
        "x[0][[k for k in range(3) if k]] = -1",
        "x[0][max(i, j, key=abs)] = -1",
        "(x[0] if yes else x[1])[1] = -1",
        "(x[0] if no else x[1])[1] = -1",
        "(no or x[1])[1] = -1",
        "try: 1 / 0\nexcept ZeroDivisionError: x[0][1] = -1",
        "Object(x=x).x[0][1] = -1",
        "Holder(x)[0][1] = -1",
        "Holder(x).row[1] = -1",
        "Holder(x).pick(no)[1] = -1",
        # Python specialises the instructions of a loop once it is warm.
        "for k in range(70): x[k % 3][1] += 1; Holder(x).row[2] = k",
        pytest.param(
            "".join(f"a{n} = {n}.5\n" for n in range(300)) + "x[0][j] = -1", id="long arguments"
        ),
    ],
)
def test_a_chained_write_does_what_it_does_in_numpy(source, running):
    expected = START.copy()
    run(source, expected)
    assert not np.array_equal(expected, START)
    np.testing.assert_array_equal(running(source)[0].numpy(), expected)


@pytest.mark.parametrize(
    "source",
    [
        "row = x[0]; row[1] = -1",
        "row = x[0]; row[j] = j",
        "row = x[0]; row[j] += 50",
        "row = x[0]; row[i:j] -= 50",
        "(row := x[0])[1] = -1",
        "for row in x: row[1] = -1",
        "rows = [x[0], x[1]]; rows[0][1] = -1; row = rows[0]",
        "rows = {'a': x[0]}; rows.get('a')[1] = -1; row = rows['a']",
        "kept = Object(row=x[0]); kept.row[1] = -1; row = kept.row",
        "def write(row): row[1] = -1; return row\nrow = write(x[0])",
        "row = x[0]; (row if yes else x[1])[1] = -1",
    ],
)
def test_a_write_to_a_kept_view_changes_that_alone(source, running):
    x, row = running(source)
    np.testing.assert_array_equal(x.numpy(), START)
    np.testing.assert_array_equal(row.numpy(), run(source, START.copy()))


@pytest.mark.parametrize(
    "source",
    [
        "list(x)[0][1] = -1",
        "[x[k] for k in range(2)][0][1] = -1",
        "x[0].realize()[1] = -1",
        "Holder(x).kept_row[1] = -1",
        "collections.defaultdict(lambda: x[0])['a'][1] = -1",
        "operator.setitem(x[0], 1, -1)",
        "x[0].__setitem__(1, -1)",
    ],
)
def test_a_write_that_could_be_either_is_refused(source, running):
    with pytest.raises(IndexingError, match=r"cannot tell .* x\[i, j\] = v"):
        running(source)


def test_a_refused_write_names_its_line_and_changes_nothing():
    x = Tensor(START)
    row = x[0]
    with pytest.raises(IndexingError) as caught:
        operator.setitem(row, 1, -1)
    assert str(caught.value).startswith(f"{__file__}:{caught.tb.tb_lineno}: ")
    assert (x.tolist(), row.tolist()) == (START.tolist(), START[0].tolist())


def test_a_view_can_be_pickled():
    assert pickle.loads(pickle.dumps(Tensor(START)[1])).tolist() == START[1].tolist()
