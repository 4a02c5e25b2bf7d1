"""The package's import order, and the location of platform-specific code."""

import ast
import re
from pathlib import Path

import pytest

import jaxpca

PACKAGE = Path(jaxpca.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))
# Each may import from itself and from those in later groups.
LAYERS = [
    ["__init__"],
    ["sklearn", "nnx", "linen", "equinox", "plot", "_saving", "_stored_names"],
    ["select", "layers", "stream", "kernel"],
    ["_estimators"],
    ["_transforms"],
    ["_statistics"],
    ["_core"],
    ["solvers"],
    ["_inputs"],
    ["_operators"],
    ["_linalg"],
    ["_backends"],
    ["_arrays"],
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def get_layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def list_imports(path):
    """The dotted paths that a module imports from the package, without `jaxpca.`."""
    nodes = [
        node
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom)
    ]
    paths = [f"{node.module}.{alias.name}".split(".") for node in nodes for alias in node.names]
    return [parts[1:] for parts in paths if parts[0] == "jaxpca"]


def test_imports_follow_layer_order():
    violations = [
        (path.name, parts)
        for path in MODULES
        for parts in list_imports(path)
        if parts[0] != get_layer(path) and DEPTHS[parts[0]] <= DEPTHS[get_layer(path)]
    ]
    assert violations == []


def test_no_module_imports_a_private_name_of_another_public_subpackage():
    violations = [
        (path.name, parts)
        for path in MODULES
        for layer, *parts in list_imports(path)
        if layer != get_layer(path) and any(part.startswith("_") for part in parts)
    ]
    assert violations == []


@pytest.mark.parametrize(
    "pattern",
    [
        "platform_dependent",
        "default_backend\\(\\) ==",
        "\\.platform\\b",
        "__version_info__",
        "OpenBLAS",
    ],
)
def test_platform_specific_code_is_confined_to_backends(pattern):
    outside = [path for path in MODULES if get_layer(path) != "_backends"]
    assert [path.name for path in outside if re.search(pattern, path.read_text("utf-8"))] == []
