"""The design that the folders show: imports point one way, and built-in models use nothing that users cannot."""

import ast
import graphlib
import importlib
import inspect

import equinox as eqx
import jax
import pytest
from support import ROOT

import latentkit as lk
from latentkit.core.description import arguments_of
from latentkit.models.catalogue import BUILT_IN
from latentkit.results.saving import describe

# Each may import only those before it. docs/engine.md has the same list.
LAYERS = [
    *["_util", "data", "partitions", "core", "_compile", "execution", "reading", "streams", "engine"],
    *["families", "latent", "models", "extend", "results", "fitting", "selection", "uncertainty", "reports", "plots"],
    *["api", "testing", "sklearn", "experiment", "cli", "__main__"],
]
MATHEMATICS = {"families", "latent", "models"}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "latentkit").rglob("*.py")
}


def imports_in(path):
    """Each module of the package that the file imports anywhere, lazily or for types too, and the name taken."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names if node.module in FILES else ():
                inner = f"{node.module}.{alias.name}"
                yield (inner, None) if inner in FILES else (node.module, alias.name)


IMPORTS = {module: list(imports_in(path)) for module, path in FILES.items() if module != "latentkit"}


def layer_of(module):
    """The public namespace counts as the layer that it is the front of."""
    return "api" if module == "latentkit" else module.split(".")[1]


def test_imports_point_one_way():
    upward = [
        f"{module} imports {other}"
        for module, imports in IMPORTS.items()
        for other, _ in imports
        if LAYERS.index(layer_of(other)) > LAYERS.index(layer_of(module))
    ]
    assert not upward
    graph = {module: {other for other, _ in imports} for module, imports in IMPORTS.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)  # it raises for a cycle


def test_the_docs_list_the_layers_in_order():
    table = (ROOT / "docs/engine.md").read_text(encoding="utf-8").partition("## Layout")[2]
    listed = [
        line.split("`")[1].removesuffix("/").removesuffix(".py")
        for line in table.splitlines()
        if line.startswith("| `")
    ]
    assert listed == LAYERS[:-1]


def test_built_in_models_use_only_public_names():
    public = [getattr(lk, name) for name in lk.__all__] + [getattr(lk.extend, name) for name in lk.extend.__all__]
    for module, imports in IMPORTS.items():
        for other, name in imports if layer_of(module) in MATHEMATICS else ():
            if layer_of(other) not in MATHEMATICS:
                value = (
                    importlib.import_module(other) if name is None else getattr(importlib.import_module(other), name)
                )
                assert any(value is each for each in public), f"{module} uses {other} {name}"


@pytest.mark.parametrize("path", sorted((ROOT / "models").glob("*.py")), ids=lambda path: path.name)
def test_the_examples_use_only_public_names(path):
    for module, name in imports_in(path):
        assert module == "latentkit" or (module == "latentkit.extend" and name in lk.extend.__all__)


def test_every_public_module_can_be_saved_by_name():
    classes = [
        each for each in map(lk.__getattr__, lk.__all__) if inspect.isclass(each) and not inspect.isabstract(each)
    ]
    assert {each.__name__: each for each in classes if issubclass(each, lk.extend.Module)} == BUILT_IN


@pytest.mark.parametrize("base", [lk.Model, lk.Family])
def test_the_contract_is_small(base):
    assert len([name for name in dir(base) if not name.startswith("_")]) < 30


def test_each_argument_of_a_built_in_module_can_be_read_back():
    """Saving relies on that."""
    values = {"n_components": 2, "n_factors": 1, "family": lk.Gaussian(), "expert": lk.Poisson(), "size": 2}
    values |= {"latent": lk.Proportions(2), "families": {0: lk.Poisson()}}
    values["network"] = eqx.nn.Linear(1, 2, key=jax.random.key(0))
    for name, kind in BUILT_IN.items():
        required = [key for key, each in inspect.signature(kind).parameters.items() if each.default is each.empty]
        module = kind(**{key: values[key] for key in required})
        assert repr(kind(**arguments_of(module))) == repr(module)
        assert ("arguments" in describe(module)) == ("network" not in required), name
