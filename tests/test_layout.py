"""Imports run one way, and the dependencies that are declared are the ones in use."""

import ast
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from qtool.formats.builtins import BUILTINS
from qtool.targets import TARGETS
from tests.support.paths import ROOT

LAYERS = """cli api analysis reports search techniques plan options workloads solvers evaluation targets runtime data
    transforms formats operators model numerics kernels"""
ORDER = [*LAYERS.split(), "workers", "progress", "lazy", "arguments", "errors", "text"]
PACKAGE = ROOT / "qtool"
MODULE_OF = {
    "litert-lm-api": "litert_lm",
    "circle-schema": "circle_schema",
    "markdown-it-py": "markdown_it",
    "pillow": "PIL",
}


def imports_in(path):
    """Every dotted name that the files at or under `path` import, however late."""
    for file in path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def libraries_in(path):
    own = {"benchmarks", "qtool", "scripts", "setup", "tests"}
    return {name.partition(".")[0] for name in imports_in(path)} - sys.stdlib_module_names - own


def modules_of(requirements):
    names = (re.match(r"[\w-]+", requirement)[0] for requirement in requirements)
    return {MODULE_OF.get(name, name.replace("-", "_")) for name in names}


def test_every_part_of_the_package_has_its_place():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts - {"__init__", "__main__"} == set(ORDER)


@pytest.mark.parametrize("layer", ORDER)
def test_a_layer_imports_only_from_those_below_it(layer):
    used = {name.split(".")[1] for name in imports_in(PACKAGE / layer) if name.startswith("qtool.")}
    assert used <= {*ORDER[ORDER.index(layer) :], "__version__"}


def circles_in(imports):
    """The groups of modules that import one another."""
    names = sorted(imports)
    edges = np.array([[b in imports[a] for b in names] for a in names])
    _, groups = connected_components(edges, connection="strong")
    members = ([name for name, own in zip(names, groups, strict=True) if own == group] for group in set(groups))
    return sorted(circle for circle in members if len(circle) > 1)


def imports_by_module():
    files = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    # A package's lazy exports are spelled out as imports only for the type checker.
    return {
        module: {name if name in files else name.rpartition(".")[0] for name in imports_in(file)}
        for module, file in files.items()
        if "on_first_use(" not in file.read_text("utf-8")
    }


def test_a_circle_is_noticed():
    assert circles_in({"a": {"b"}, "b": {"c"}, "c": {"a", "d"}, "d": set()}) == [["a", "b", "c"]]


def test_no_modules_import_one_another_however_late():
    circles = circles_in(imports_by_module())
    assert circles == []


def test_the_architecture_page_lists_the_layers_in_this_order():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert re.findall(r"(?m)^\| `(\w+)(?:/|\.py)` \|", page) == ORDER


def modules_outside(*packages):
    for file in PACKAGE.rglob("*.py"):
        if not file.relative_to(PACKAGE).as_posix().startswith(packages):
            yield file.relative_to(PACKAGE).as_posix(), ast.parse(file.read_text("utf-8"))


def words_in(node):
    texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str))
    return {word for text in texts for word in text.split()}


def branches_on_targets(tree):
    """The lines that compare anything with a target's name, or pick a target by a name in the code."""
    for node in ast.walk(tree):
        tests = (
            isinstance(node, ast.Compare | ast.MatchValue)
            or getattr(getattr(node, "func", None), "attr", "") == "startswith"
        )
        picks = isinstance(node, ast.Subscript) and getattr(node.value, "id", "") == "TARGETS"
        asks_name = isinstance(node, ast.Compare) and "target.name" in ast.unparse(node)
        literals = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)} if tests or picks else ()
        if asks_name or TARGETS.keys() & literals:
            yield node.lineno


@pytest.mark.parametrize(
    "code",
    ['if name == "onert": pass', "x = target.name in SOME", 'TARGETS["litert"].rules', 'name.startswith("litert")'],
)
def test_a_branch_on_a_target_is_noticed(code):
    assert set(branches_on_targets(ast.parse(code))) == {1}


def test_only_targets_branch_on_a_target():
    """`numerics` has no targets: its variants of the arithmetic are named after the programs that use them."""
    modules = modules_outside("targets/", "numerics/")
    assert [f"{name}:{line}" for name, tree in modules for line in branches_on_targets(tree)] == []


def test_few_lists_of_operators_stand_outside_their_records():
    """Those that remain map an operator to the code that handles its pattern."""
    lists = [
        f"{name}:{node.lineno}"
        for name, tree in modules_outside("operators/", "targets/", "formats/")
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign) and len(words_in(node) & BUILTINS.keys()) > 1
    ]
    assert 0 < len(lists) <= 8, lists


def test_numerics_imports_nothing_but_numpy():
    script = """
import sys
before = set(sys.modules)
from qtool.numerics import *
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert {name for name in imported if not name.startswith("_")} == {"numpy", "qtool"}


def test_the_declared_dependencies_are_those_in_use():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project, for_worker = declared["project"], modules_of(declared["dependency-groups"]["mediapipe"])
    required = modules_of(project["dependencies"])
    extras = {name: modules_of(requirements) for name, requirements in project["optional-dependencies"].items()}
    optional = extras["h5"] | extras["lm"] | extras["litert-lm"] | extras["micro"] | extras["onert"]

    assert libraries_in(PACKAGE) == required | optional
    assert libraries_in(ROOT / "tests") <= required | optional | extras["test"] | for_worker
