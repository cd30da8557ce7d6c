"""Every public name has help that a user can work from, and its example runs."""

import doctest
import inspect
from dataclasses import fields

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT

import latentkit as lk
from latentkit import sklearn as estimators
from latentkit.fitting.options import Options

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module, names in [
        (lk, lk.__all__),
        (estimators, estimators.__all__),
        (lk.testing, ["check_model", "step_through"]),
    ]
    for name in names
    if callable(value := getattr(module, name))
}
WITH_EXAMPLES = {name: value for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")}


def test_every_public_name_has_an_example():
    assert sorted(PUBLIC.keys() - WITH_EXAMPLES.keys()) == []


@pytest.mark.slow
def test_the_examples_run(tmp_path, monkeypatch):
    """They share a test, since many share their programs."""
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for name, value in WITH_EXAMPLES.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        names = {"np": np, "jnp": jnp, "jax": jax, "eqx": eqx, "lk": lk, "__name__": "__main__"}
        runner.run(doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, 0))
    assert runner.failures == 0 < runner.tries


def test_models_and_families_name_their_arguments_and_estimates():
    for name, value in PUBLIC.items():
        if inspect.isclass(value) and issubclass(value, lk.extend.Module) and not inspect.isabstract(value):
            assert "Estimates:" in value.__doc__, name
            assert all(f" {argument}:" in value.__doc__ for argument in inspect.signature(value).parameters), name


@pytest.mark.parametrize("function", [lk.fit, lk.steps, lk.select, lk.likelihood_ratio_test])
def test_a_signature_shows_the_keywords_and_their_defaults(function):
    parameters = inspect.signature(function).parameters
    assert {each.name for each in fields(Options)} < parameters.keys() and parameters["max_passes"].default == 10_000
    assert all(f" {each.name} (" in lk.fit.__doc__ for each in fields(Options))


def test_a_fit_shows_only_names_that_have_help():
    fit = lk.from_estimates(lk.KMeans(1), {"means": [[0.0]]})
    for name in [name for name in dir(fit) if not name.startswith("_")]:
        if name in vars(fit):
            assert f" {name}:" in lk.Fit.__doc__
        else:
            assert getattr(lk.Fit, name).__doc__, name
            if callable(method := getattr(lk.Fit, name)):
                assert "keywords" not in inspect.signature(method).parameters


def test_the_package_ships_its_types():
    assert (ROOT / "latentkit/py.typed").exists() and '"py.typed"' in (ROOT / "pyproject.toml").read_text()
