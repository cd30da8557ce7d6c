"""Plots show the fit's own numbers."""

import io
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import is_valid_linkage, linkage
from scipy.stats import norm
from support import MEASUREMENTS, PENGUINS

import latentkit as lk
from latentkit.partitions import hierarchy

plt.switch_backend("agg")
TABLE = pd.read_csv(PENGUINS).dropna()
X = TABLE[MEASUREMENTS]


@pytest.fixture(autouse=True)
def close():
    yield
    plt.close("all")


def titles(figure):
    figure.savefig(io.BytesIO(), dpi=30)
    return " | ".join(ax.get_title("left") for ax in figure.axes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "columns", "keywords", "expected"),
    [
        (lk.GaussianMixture(3), MEASUREMENTS, {"init": "diana"}, "ellipses.*start's tree, by diana.*converged"),
        (lk.KMeans(3), MEASUREMENTS, {}, "Clusters.*Silhouettes"),
        (lk.HMM(lk.Gaussian(), 2), MEASUREMENTS[:1], {}, "states.*Transition"),
        (lk.FactorAnalysis(1), MEASUREMENTS, {}, "loadings"),
        (lk.Mixture(lk.Categorical(), 2), ["species", "island", "sex"], {}, "probabilities of labels"),
        (lk.MixtureOfExperts(lk.LinearRegression(), 2), MEASUREMENTS[:1], {"covariates": MEASUREMENTS[1:3]}, "Gate"),
    ],
)
def test_each_model_gets_what_suits_it(model, columns, keywords, expected, tmp_path):
    fit = lk.fit(model, TABLE, columns=columns, n_starts=1, **keywords)
    assert pd.Series([titles(fit.plot())]).str.contains(f"(?s){expected}").item()
    fit.save(tmp_path / "fit.npz")
    loaded = lk.load(tmp_path / "fit.npz")
    assert titles(loaded.plot(TABLE)) == titles(fit.plot()) and "converged" in titles(loaded.plot())


def test_ellipses_are_two_deviations_from_the_means():
    fit, ax = lk.fit(lk.GaussianMixture(3), X, n_starts=1), plt.subplots()[1]
    assert fit.plot(show=MEASUREMENTS[:1:-1], ax=ax) is ax.figure and ax.get_xlabel() == MEASUREMENTS[3]
    for line, mean, covariance in zip(ax.lines, *map(fit.estimates.get, ["means", "covariances"]), strict=True):
        offsets = line.get_xydata() - mean[[3, 2]]
        np.testing.assert_allclose((offsets @ np.linalg.inv(covariance[:1:-1, :1:-1]) * offsets).sum(axis=1), 4)
    with pytest.raises(ValueError, match="loadings plot needs factor analysis. This fit offers: clusters"):
        fit.plot(kind="loadings")


def test_the_density_is_the_models_and_a_sample_is_declared():
    fit = lk.fit(lk.GaussianMixture(1), x := np.random.default_rng(0).normal(size=5000))
    figure = fit.plot(kind="density")
    grid, drawn = figure.axes[0].lines[-1].get_data()
    np.testing.assert_allclose(drawn, norm.pdf(grid, x.mean(), x.std()))
    assert "of 5,000 rows" in titles(figure) and pickle.loads(pickle.dumps(fit))._internal.plot_sample is None


def test_a_selection_is_drawn_by_k_and_displays_as_html():
    choice = lk.select([lk.GaussianMixture(k) for k in (3, 1, 2)], X, n_starts=1)
    sizes, scores = choice.plot().axes[0].lines[0].get_data()
    assert list(sizes) == [1, 2, 3] and list(scores) == [choice.fits[i].bic for i in (1, 2, 0)]
    assert choice._repr_html_().count("<tr>") == 4


@pytest.mark.parametrize("method", hierarchy.METHODS)
def test_the_top_of_a_tree(method):
    z = np.random.default_rng(0).normal(size=(40, 2))
    merges, sizes = hierarchy.top(method, z, 6)
    assert is_valid_linkage(merges) and sizes.tolist() == np.bincount(hierarchy.cut(method, z, 6)).tolist()
    assert (np.diff(merges[:, 2]) >= 0).all()
    if method != "diana":
        np.testing.assert_array_equal(merges[:, 2], linkage(z, method)[-5:, 2])
