"""A directory imports only from those below it, and no modules import each other in a cycle."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import fastlin

PACKAGE = Path(fastlin.__file__).parent
LAYERS = """
    serialization kernels parallel linalg inputs streaming moments matrix solvers fixed_effects
    inference grouped model_selection export estimators formulas plot __main__
""".split()  # noqa: SIM905 - from the lowest up

PATHS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}
MODULES = {name.removesuffix(".__init__") for name in PATHS}


def list_imported_names(source, package):
    """Yield the dotted name of everything that the source imports, in any form or scope."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("fastlin", "fl"):
            yield f"fastlin.{node.attr}"
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            function = ast.unparse(node.func)
            if function.endswith(("import_module", "__import__", "sys.modules.get")):
                yield resolve_name(node.args[0].value, package)


def find_module(name):
    """Return the module that defines a dotted name. Public names count as estimators."""
    if name.removeprefix("fastlin.") in {*fastlin.__all__} - {"plot"}:
        return "fastlin.estimators"
    return name if name in MODULES else find_module(name.rpartition(".")[0])


def find_imports(source, package):
    names = list_imported_names(source, package)
    return {find_module(name) for name in names if name.split(".")[0] == "fastlin"} - {"fastlin"}


def read_modules():
    for name, path in PATHS.items():
        yield name.removesuffix(".__init__"), path.read_text("utf-8"), name.rpartition(".")[0]


@pytest.fixture(scope="module")
def graph():
    return {name: find_imports(text, package) - {name} for name, text, package in read_modules()}


def get_layer(module):
    return LAYERS.index(module.split(".")[1])


@pytest.mark.parametrize(
    "source",
    [
        "import fastlin.plot.fits",
        "import fastlin.plot as plotting",
        "from fastlin import plot",
        "from fastlin.plot.fits import fit",
        "from ..plot import fits",
        "from .. import plot",
        "def f():\n    from fastlin.plot import fit",
        "import fastlin\nfastlin.plot.fit",
        "from fastlin import Ridge",
        "importlib.import_module('fastlin.plot')",
        "__import__('fastlin.plot')",
    ],
)
def test_every_import_form_is_detected(source):
    (module,) = find_imports(source, "fastlin.solvers")
    assert get_layer(module) > LAYERS.index("solvers")


def test_no_module_imports_a_layer_above_its_own(graph):
    upward = [
        (module, imported)
        for module in MODULES - {"fastlin"}
        for imported in graph[module]
        if get_layer(imported) > get_layer(module)
    ]
    assert upward == []


def test_there_is_no_import_cycle(graph):
    assert {*graphlib.TopologicalSorter(graph).static_order()} == MODULES


def test_tests_mirror_the_package():
    directories = {path.parent.name for path in Path(__file__).parents[1].glob("**/test_*.py")}
    assert directories == {*LAYERS} - {"__main__"} | {"integration"}
