"""The package as a whole: its layers, its import paths and its reference."""

import ast
import graphlib
import importlib
import os
import re
import tomllib
from collections import Counter

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from docs import make_reference
from minitensor import Tensor, helpers, registry
from minitensor.tensor.core import Core
from test import quick
from test.common import ROOT, run_python

LAYERS = [
    {"base", "dtype", "errors", "helpers", "registry"},
    {"uop"},
    {"autodiff", "sharding", "schedule", "codegen", "runtime"},
    {"engine"},
    {"backends"},
    {"tensor", "amp", "trace"},
    {"jit", "nn", "parallel", "planner", "launch", "viz", "__main__"},
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names}
# These only give import paths, tinygrad's or those in old pickles. Nothing of ours imports them.
RE_EXPORTS = {
    "minitensor.__init__",
    "minitensor.device",
    "minitensor.engine.jit",
    "minitensor.mesh",
    "minitensor.parallel.machine",
    "minitensor.parallel.prediction",
    "minitensor.uop.ops",
}
FOLDERS = ("minitensor", "test", "examples", "bench", "docs")
SOURCES = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.[pl][yl]")]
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


def imported_by(source):
    """Our modules that a source imports anywhere: also in a function, or for annotations alone."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            outer = [node.module] if isinstance(node, ast.ImportFrom) else []
            for alias in node.names:
                paths = [".".join([*outer, alias.name]), *outer]
                files = (file for path in paths for file in (path, f"{path}.__init__"))
                found.update([file for file in files if file in MODULES][:1])
    return found


IMPORTS = {name: imported_by(path.read_text()) for name, path in MODULES.items()}


def test_no_modules_import_each_other():
    hidden = "def f(): import minitensor.nn\nif TYPE_CHECKING: from minitensor.dtype import DType"
    assert imported_by(hidden) == {"minitensor.nn.__init__", "minitensor.dtype"}
    assert {"minitensor.registry", "minitensor.base.mesh"} <= IMPORTS["minitensor.runtime.backend"]
    graphlib.TopologicalSorter(IMPORTS).prepare()  # it raises with a cycle of any length


OUR_KINDS = {  # without those that tests register
    kind
    for kind, backend in registry._backends.items()
    if (backend if isinstance(backend, str) else type(backend).__module__).startswith("minitensor.")
}


def kinds_named_in(source):
    """In strings and as variables. Docstrings and comments do not count."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [x.value for x in nodes if isinstance(x, ast.Constant) and x not in docstrings]
    texts += [x.id if isinstance(x, ast.Name) else getattr(x, "attr", "") for x in nodes]
    words = {word for text in texts if isinstance(text, str) for word in re.findall(r"\w+", text)}
    return words & OUR_KINDS


def test_only_the_back_ends_and_their_registry_know_a_kind_of_device():
    assert kinds_named_in('"""CPU"""\nif kind == "CL": print(f"WORKER:{n}")') == {"CL", "WORKER"}
    others = {name for name in MODULES if name.split(".")[1] not in ("backends", "registry")}
    named = {name: kinds_named_in(MODULES[name].read_text()) for name in others}
    assert {name: kinds for name, kinds in named.items() if kinds} == {}
    importers = {x for x in others if any(".backends." in name for name in IMPORTS[x])}
    assert importers == {"minitensor.launch"}  # the command that starts the MPI back end


def test_the_bases_of_tensor_do_not_form_a_chain():
    assert {family.__bases__ for family in Tensor.__bases__} == {(Core,)}
    assert Core.__bases__ == (object,)
    files = {name for name in MODULES if name.startswith("minitensor.tensor.ops.")}
    others = {"minitensor.tensor.ops.__init__", "minitensor.tensor.ops.mixin"}
    assert sorted(family.__module__ for family in Tensor.__bases__) == sorted(files - others)


def test_each_method_of_tensor_is_defined_once():
    """So the order of the bases means nothing, and what `OpsMixin` only declares does exist."""
    classes = (Core, *Tensor.__bases__)
    members = [item for x in classes for item in vars(x).items()]
    counts = Counter(name for name, x in members if hasattr(x, "__get__"))
    del counts["__hash__"]  # Python drops it from the class that defines `==`, which so repeats it
    assert [name for name, count in counts.items() if count > 1] == []
    nodes = ast.walk(ast.parse(MODULES["minitensor.tensor.ops.mixin"].read_text()))
    declared = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert "reshape" in declared and declared <= {name for x in classes for name in vars(x)}


def test_importing_loads_no_other_package_than_numpy():
    lazy = {
        "httpx2",
        "llvmlite",
        "ml_dtypes",
        "tqdm",
        "platformdirs",
        "safetensors",
        "pyopencl",
        "mpi4py",
        "highspy",
    }
    script = f"import sys, minitensor; print({lazy} & set(sys.modules))"
    assert run_python("-c", script).stdout == "set()\n"


def test_a_plain_program_loads_no_planner_no_gpu_code_and_no_other_back_end():
    script = "import sys, minitensor as m; (m.Tensor([1.0]) * 2).item(); print(*sys.modules)"
    loaded = run_python("-c", script, DEV="LLVM").stdout.split()
    assert "minitensor.backends.cpu.llvm" in loaded
    unneeded = r"minitensor\.(planner|codegen\.(gpu|render\.(?!llvm))|backends\.(?!cpu))"
    assert [name for name in loaded if re.match(unneeded, name)] == []


def test_the_api_reference_is_up_to_date():
    assert make_reference.PAGE.read_text() == make_reference.page(), "run `make docs`"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=os.path.basename
)
def test_a_pages_links_files_and_make_targets_exist(page):
    text = re.sub(r"(?s)```python.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in (re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles)
    for path in re.findall(r"[` ]((?:\w+/)+\w+\.(?:py|ll))\b", text):
        assert any(str(x).endswith(f"/{path}") for x in SOURCES), path
    targets = re.findall(r"(?m)^([\w -]+):", (ROOT / "Makefile").read_text())
    assert set(re.findall(r"(?m)(?:^|`)make ([\w-]+)(?:`|  | ARGS)", text)) <= {
        *" ".join(targets).split()
    }


def test_the_lock_file_has_a_version_that_fits_each_requirement():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locked = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / "requirements.lock").read_text()))
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            assert locked[canonicalize_name(wanted.name)] in wanted.specifier, "run `make lock`"


def test_the_quick_sample_names_tests_that_exist():
    for file, _, function in (name.partition("::") for name in quick.SHARES):
        assert f"def {function or 'test_'}" in (ROOT / "test" / file).read_text(), function


def test_tinygrads_import_paths():
    for module, names in {
        "minitensor.tensor": "Tensor",
        "minitensor.device": "Device",
        "minitensor.engine.jit": "TinyJit",
        "minitensor.dtype": "dtypes DType AddrSpace",
        "minitensor.uop.ops": "UOp Ops UPat PatternMatcher graph_rewrite KernelInfo AxisType",
        "minitensor.helpers": "getenv fetch colored trange tqdm prod partition dedup get_child "
        "Timing Profiling Context ContextVar GlobalCounters CI DEBUG BEAM JIT TRAINING",
    }.items():
        assert set(names.split()) <= set(dir(importlib.import_module(module)))


def test_the_printing_helpers(capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    with helpers.Timing("took "), helpers.Profiling(frac=1.0):
        assert helpers.colored("ok", "GREEN") == "\x1b[92mok\x1b[0m"
    assert re.search(r"\(colored\).*took +\d+\.\d\d ms", capsys.readouterr().out, re.DOTALL)
