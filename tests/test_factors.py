"""Factor analysis, probabilistic PCA and mixtures of factor analysers."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp
from support import assert_same_estimates, em, same_partition

import latentkit as lk

PATTERN = np.kron(np.eye(2), [[0.9], [0.8], [0.7], [0.6]])
ESTIMATES = {
    "means": np.arange(8),
    "loadings": PATTERN,
    "noise": np.full(8, 0.4),
    "factor_correlations": [[1, 0.4], [0.4, 1]],
}
X, FACTORS = lk.from_estimates(lk.FactorAnalysis(2, rotation="oblimin"), ESTIMATES).sample(2000)
TWO = lk.FactorAnalysis(2)


def covariance_of(estimates):
    loadings = estimates["loadings"]
    return loadings @ estimates.get("factor_correlations", np.eye(loadings.shape[1])) @ loadings.T + np.diag(
        estimates["noise"]
    )


@pytest.mark.parametrize("rotation", [None, "varimax", "promax", "oblimin"])
def test_a_rotation_changes_the_scores_and_not_the_fit(rotation, tmp_path):
    fit = lk.fit(lk.FactorAnalysis(2, rotation=rotation), X)
    (means, loadings, *_), covariance = fit.estimates.values(), covariance_of(fit.estimates)
    np.testing.assert_allclose(fit.log_prob(X), stats.multivariate_normal(means, covariance).logpdf(X))
    assert fit.log_likelihood == pytest.approx(fit.log_prob(X).sum(), rel=1e-12)
    np.testing.assert_allclose(covariance, covariance_of(lk.fit(TWO, X, seed=5).estimates), atol=1e-5)
    np.testing.assert_allclose(np.diag(covariance), X.var(axis=0), rtol=1e-5)
    structure = loadings @ fit.estimates.get("factor_correlations", np.eye(2))
    np.testing.assert_allclose(fit.predict(X), (X - means) @ np.linalg.solve(covariance, structure), atol=1e-9)
    np.testing.assert_allclose(fit.diagnostics["communalities"], 1 - fit.estimates["noise"] / np.diag(covariance))
    assert_same_estimates(lk.fit(fit.model, X, seed=3).estimates, fit.estimates, 1e-4)
    assert fit.n_params == 8 + 16 - 1 + 8
    if rotation in ("promax", "oblimin"):
        assert np.abs(np.sort(loadings, axis=1) - np.sort(PATTERN, axis=1)).max() < 0.07
        assert fit.estimates["factor_correlations"][0, 1] == pytest.approx(0.4, abs=0.06)
    fit.save(tmp_path / "fit.npz")
    loaded = lk.load(tmp_path / "fit.npz")
    np.testing.assert_array_equal(loaded.predict(X), fit.predict(X))
    assert (loaded.diagnostics, repr(loaded)) == (fit.diagnostics, repr(fit))


@pytest.mark.parametrize(("n", "d"), [(2000, 8), (30, 400)])
def test_probabilistic_pca_equals_its_closed_form(n, d):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 3)) @ rng.normal(size=(3, d)) + rng.normal(size=(n, d))
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    noise, fit = values[:-2].mean(), lk.fit(lk.FactorAnalysis(2, "isotropic"), x)
    np.testing.assert_allclose(fit.estimates["noise"], noise, rtol=1e-6)
    loadings = (vectors[:, -2:] * np.sqrt(values[-2:] - noise))[:, ::-1]
    np.testing.assert_allclose(fit.estimates["loadings"], loadings * np.sign(loadings.sum(axis=0)), atol=2e-4)
    best = -n / 2 * (d * np.log(2 * np.pi * np.e) + np.log(values[-2:]).sum() + (d - 2) * np.log(noise))
    assert fit.log_likelihood == pytest.approx(best, abs=1e-6)


def test_a_covariance_or_correlation_matrix_gives_the_same_fit():
    table, rows = pd.DataFrame(X, columns=list("abcdefgh")), lk.fit(TWO, X)
    matrix = lk.fit(TWO, lk.Covariance(table.cov(ddof=0), 2000, means=table.mean()))
    assert_same_estimates(matrix.estimates, rows.estimates, 1e-5)
    assert (matrix.bic, matrix.n_obs, matrix.columns) == (pytest.approx(rows.bic), 2000, tuple("abcdefgh"))
    standard = lk.fit(TWO, lk.Covariance(np.corrcoef(X.T), 2000))
    np.testing.assert_allclose(
        standard.estimates["loadings"] * X.std(axis=0)[:, None], rows.estimates["loadings"], atol=1e-5
    )
    assert standard.diagnostics["p_value"] == pytest.approx(rows.diagnostics["p_value"], abs=1e-6)


def test_weights_are_repeats_and_every_step_ascends():
    counts, start = np.arange(2000) % 3, {"means": np.zeros(8), "loadings": np.eye(8, 2) + 0.1, "noise": np.ones(8)}
    weighted = em(TWO, X, start, 8, weights=counts)
    assert_same_estimates(weighted.estimates, em(TWO, X.repeat(counts, axis=0), start, 8).estimates, 1e-8)
    assert (np.diff(weighted.history) >= 0).all()


def test_select_chooses_the_number_and_marks_too_many():
    choice = lk.select([lk.FactorAnalysis(k) for k in (1, 2, 3, 5)], X)
    assert choice.best.model.n_components == 2
    assert "The limit is 4" in choice.table.loc[3, "reason"]


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    factors, spreads = rng.normal(size=(60, 2)), rng.uniform(0.3, 3, 700)
    x = factors @ rng.normal(size=(2, 700)) + spreads * rng.normal(size=(60, 700))
    fit = lk.fit(TWO, x)
    assert fit.converged and "chi_square" not in fit.diagnostics
    assert fit.log_likelihood == pytest.approx(
        stats.multivariate_normal(x.mean(axis=0), covariance_of(fit.estimates)).logpdf(x).sum()
    )
    assert np.corrcoef(fit.estimates["noise"] ** 0.5, spreads)[0, 1] > 0.95


def test_a_column_in_other_units():
    r = np.random.RandomState(0)
    x = (r.randn(300, 1) * [0.9, 0.8, 0.7, 0.6, 0.5] + 0.6 * r.randn(300, 5)) * [1, 1, 1, 1, 1000]
    fit = lk.fit(lk.FactorAnalysis(1), x)
    np.testing.assert_allclose(
        fit.estimates["noise"] / x.var(axis=0), [0.3189, 0.3737, 0.4778, 0.5673, 0.5389], atol=2e-3
    )
    assert fit.log_likelihood == pytest.approx(-3714.960, abs=0.01)


def test_a_heywood_case_is_named():
    z = np.random.RandomState(0).randn(300, 3)
    x = np.linalg.qr(z - z.mean(0))[0] * 300**0.5 @ np.linalg.cholesky([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]]).T
    fit = lk.fit(lk.FactorAnalysis(1), x)
    assert fit.converged and "Heywood case in column 0:" in fit.message and fit.diagnostics["heywood"] == [0]
    np.testing.assert_allclose(fit.estimates["noise"], [0, 0.36, 0.36], atol=1e-4)
    assert fit.log_likelihood == pytest.approx(-970.549, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [lk.Mixture, lk.HMM])
@pytest.mark.matrix(every=2)
def test_a_mixture_of_factor_analysers(kind):
    rng, labels = np.random.default_rng(0), np.arange(600) // 100 % 2
    x = np.where(labels[:, None], 1.0, np.resize([1, -1], 8)) * rng.normal(0, 3, (600, 1)) + rng.normal(
        0, 0.3, (600, 8)
    )
    x[:, 0] += 4 * labels
    fit = lk.fit(kind(lk.FactorAnalysis(1), 2), x, n_starts=8)
    assert fit.converged and same_partition(fit.predict(x), labels)
    if kind is lk.Mixture:
        shares, means, loadings, noise = fit.estimates.values()
        parts = [
            stats.multivariate_normal(m, w @ w.T + np.diag(v)).logpdf(x)
            for m, w, v in zip(means, loadings, noise, strict=True)
        ]
        assert fit.log_likelihood == pytest.approx(logsumexp(np.log(shares)[:, None] + parts, axis=0).sum())
        assert fit.n_params == 1 + 2 * 24


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: lk.fit(TWO, X[:, :4]), "The limit is 1"),
        (lambda: lk.fit(TWO, X[:3]), "in 3 rows. The limit is 1"),
        (lambda: lk.fit(TWO, np.c_[X, np.full(2000, 0.1)]), "column 8 is constant"),
        (lambda: lk.fit(TWO, np.cov(X.T)), "lk.Covariance"),
        (lambda: lk.fit(lk.KMeans(2), lk.Covariance(np.eye(3), 9)), "only factor analysis"),
        (lambda: lk.select([TWO], lk.Covariance(np.cov(X.T), 99), criterion="cv"), "needs rows"),
        (lambda: lk.Covariance([[1, 2], [2, 1]], 9), "negative eigenvalue"),
        (lambda: lk.Covariance([[1, 0], [0.5, 1]], 9), "not symmetric"),
        (lambda: lk.FactorAnalysis(2, rotation="Varimax"), "Did you mean 'varimax'"),
    ],
)
def test_bad_input_is_named(work, message):
    with pytest.raises(ValueError, match=message):
        work()


def test_probabilistic_pca_keeps_faint_factors_and_its_own_constraint():
    x = X * np.r_[3000, np.ones(7)]
    values = np.linalg.eigvalsh(np.cov(x.T, bias=True))
    np.testing.assert_allclose(
        lk.fit(lk.FactorAnalysis(3, "isotropic"), x).estimates["noise"], values[:-3].mean(), rtol=1e-6
    )
    model = lk.FactorAnalysis(2, "isotropic")
    assert lk.fit(model, X, init=lk.fit(TWO, X)).log_likelihood == pytest.approx(lk.fit(model, X).log_likelihood)


def test_labelled_means_go_by_name():
    table = pd.DataFrame(X, columns=list("abcdefgh"))
    np.testing.assert_array_equal(lk.Covariance(table.cov(), 9, means=table.mean()[::-1]).means, table.mean())
