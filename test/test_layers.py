"""The package's layers import only from the layers before them."""

import ast

import pytest

from test.common import ROOT, run_python

LAYERS = [
    {"errors", "config", "counters", "dtype", "download", "folders", "helpers", "mesh", "target"},
    {"uop"},
    {"autodiff", "sharding", "schedule", "codegen", "runtime"},
    {"engine"},
    {"tensor"},
    {"jit", "nn", "parallel"},
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names}
# These only give tinygrad's import paths, and nothing of ours imports them.
RE_EXPORTS = {
    "minitensor.__init__",
    "minitensor.device",
    "minitensor.engine.jit",
    "minitensor.uop.ops",
}
MODULES = {
    ".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.glob("minitensor/**/*.py")
}


@pytest.mark.parametrize("module", sorted(MODULES.keys() - RE_EXPORTS))
def test_imports_respect_the_layers(module):
    own, tree = module.split(".")[1], ast.parse(MODULES[module].read_text())
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    for statement in (node for node in statements if node.module.startswith("minitensor")):
        assert statement.module not in RE_EXPORTS
        for alias in statement.names:
            other = f"{statement.module}.{alias.name}".split(".")[1]
            assert LAYER_OF[other] <= LAYER_OF[own]
            assert other == own or not LAYER_OF[other] == LAYER_OF[own] == 2


def test_importing_loads_no_other_package_than_numpy():
    lazy = {"llvmlite", "ml_dtypes", "tqdm", "platformdirs", "safetensors"}
    script = f"import sys, minitensor; print({lazy} & set(sys.modules))"
    assert run_python("-c", script).stdout == "set()\n"
