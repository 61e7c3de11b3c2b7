"""The standard's own tests of each operator. Each passes, or its file is refused by name."""

import copy

import numpy as np
import onnx
import pytest

from minitensor.nn.onnx import reader, registry
from test.common import ROOT
from test.onnx.node_cases import all_cases, is_plain, refusal

DOCS = (ROOT / "docs" / "onnx.md").read_text()


def check(cases):
    """Runs them, and gives the cause for each that is refused."""
    refused = {}
    for case in cases:
        try:
            refused[case.name] = refusal(case)
        except BaseException as error:
            error.add_note(case.name)
            raise
    return {name: cause for name, cause in refused.items() if cause}


def test_the_last_case_of_each_operator():
    single = [case for case in all_cases() if len(case.model.graph.node) == 1 and is_plain(case)]
    cases = {case.model.graph.node[0].op_type: case for case in single}
    assert len(cases) > 180 and len(check(cases.values())) < 12


@pytest.mark.long
def test_all_cases_pass_or_are_refused_and_few_are_refused():
    refused, plain = check(all_cases()), [case.name for case in all_cases() if is_plain(case)]
    assert len(plain) > 2000 and len(refused.keys() & plain) < 0.05 * len(plain)
    assert all("not supported" in cause or "only be" in cause for cause in refused.values())
    assert f"{len(set(plain) - set(refused)):,} of the {len(plain):,}" in " ".join(DOCS.split())


def test_a_wrong_value_fails_a_case():
    case = copy.deepcopy(next(case for case in all_cases() if case.name == "test_add"))
    case.data_sets[0][1][0].flat[7] *= np.float32(1.01)
    with pytest.raises(AssertionError):
        refusal(case)


def test_the_docs_name_each_operator_that_is_refused():
    names = [schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain]
    lacked = [x for x in names if not reader._operator("", x, registry.LAST_OPSET)]
    listed = DOCS.partition("## What is refused")[2].partition("\n## ")[0]
    assert lacked and [name for name in lacked if f"`{name}`" not in listed] == []
    theirs = [name for domain, name in registry.OPERATORS if domain == registry.MICROSOFT]
    assert [name for name in theirs if f"`{name}`" not in DOCS] == []
