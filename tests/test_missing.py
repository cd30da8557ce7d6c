"""Missing cells, against marginal densities from SciPy and against R."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from scipy.special import logsumexp
from support import blobs, em, expected, needs_reference, reference_data, same_partition
from weibull import Weibull
from zero_inflated_poisson import ZeroInflatedPoisson

import latentkit as lk


def holes(x, share=0.2, seed=1):
    """Every row keeps a value."""
    rng = np.random.default_rng(seed)
    missing = rng.random(x.shape) < share
    missing[np.arange(len(x)), rng.integers(x.shape[1], size=len(x))] = False
    return np.where(missing, np.nan, x)


def marginal(x, mean, spread, df=None):
    """Each row's log density over the cells that it has."""
    found = np.zeros(len(x))
    for seen in np.unique(~np.isnan(x), axis=0):
        rows, own = (~np.isnan(x) == seen).all(axis=1), (mean[seen], spread[np.ix_(seen, seen)])
        if seen.any():
            law = stats.multivariate_normal(*own) if df is None else stats.multivariate_t(*own, df=df)
            found[rows] = law.logpdf(x[rows][:, seen])
    return found


def joint(e, x):
    spreads, k = e.get("covariances", e.get("scales")), len(e["means"])
    parts = zip(e["proportions"], e["means"], spreads, e.get("df", [None] * k), strict=True)
    return np.stack([np.log(p) + marginal(x, *rest) for p, *rest in parts], axis=1)


def assert_peak(value, estimates, names):
    """No small change of scale or of place in these estimates gains anything, to first order."""
    rng = np.random.default_rng(0)
    for name in names:
        values = estimates[name]
        direction = values if name in ("covariances", "scales") else rng.standard_normal(values.shape) * np.abs(values)
        ends = [value({**estimates, name: values + step * direction}) for step in (1e-5, -1e-5)]
        assert abs(ends[0] - ends[1]) / 2e-5 < 0.05, name


@pytest.mark.slow
@pytest.mark.parametrize("structure", lk.COVARIANCES)
def test_every_structure_maximises_the_observed_likelihood(structure):
    x, labels = blobs(200, 3, 2)
    x = holes(x)
    fit = lk.select([lk.GaussianMixture(2, structure)], x, init=labels, tol=1e-11).best

    def value(estimates):
        return logsumexp(joint(estimates, x), axis=1).sum()

    assert fit.converged and fit.log_likelihood == pytest.approx(value(fit.estimates), abs=1e-7)
    assert_peak(value, fit.estimates, ["means", "covariances"])
    assert (fit.n_obs, fit.n_missing) == (200, np.isnan(x).sum())


@pytest.mark.slow
@pytest.mark.parametrize(("d", "share"), [(6, 0.1), (20, 0.6), (12, None)])
@pytest.mark.matrix(every=3)
def test_a_step_is_the_textbook_one(d, share):
    """Few and many cells a row, and two patterns that fill whole blocks."""
    x = blobs(1200, d, 2, apart=2)[0]
    start = lk.fit(lk.GaussianMixture(2), x, n_starts=1).estimates
    x = holes(x, share) if share else np.where((np.arange(1200)[:, None] < 900) & (np.arange(d) > 4), np.nan, x)
    log_joint = joint(start, x)
    resp, fit = np.exp(log_joint - logsumexp(log_joint, 1, keepdims=True)), em(lk.GaussianMixture(2), x, start, 1)
    for k, (mean, covariance) in enumerate(zip(start["means"], start["covariances"], strict=True)):
        filled, extra = x.copy(), np.zeros((d, d))
        for row, r in zip(filled, resp[:, k], strict=True):
            m = np.isnan(row)
            slopes = np.linalg.solve(covariance[~m][:, ~m], covariance[~m][:, m]).T
            row[m] = mean[m] + slopes @ (row[~m] - mean[~m])
            extra[np.ix_(m, m)] += r * (covariance[m][:, m] - slopes @ covariance[~m][:, m])
        wanted = np.cov(filled.T, aweights=resp[:, k], ddof=0) + extra / resp[:, k].sum()
        np.testing.assert_allclose(fit.estimates["covariances"][k], wanted, atol=1e-9)
    np.testing.assert_allclose(fit.log_prob(x), logsumexp(joint(fit.estimates, x), axis=1), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["full", "diag"])
def test_student_t(structure):
    x = holes(stats.multivariate_t([0, 3, 1], np.eye(3) + 0.5, df=4, seed=0).rvs(300))
    fit = lk.fit(lk.Mixture(lk.StudentT(covariance=structure), 1), x, tol=1e-11)
    assert fit.log_likelihood == pytest.approx(joint(fit.estimates, x).sum(), abs=1e-7)
    assert_peak(lambda e: joint(e, x).sum(), fit.estimates, ["means", "scales", "df"])


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["diagonal", "isotropic"])
def test_factor_analysis(noise):
    rng = np.random.default_rng(0)
    x = holes(rng.normal(size=(300, 2)) @ rng.normal(size=(2, 7)) + rng.normal(size=(300, 7)) + 3)
    fit = lk.fit(lk.FactorAnalysis(2, noise), x)

    def value(e):
        return marginal(x, e["means"], e["loadings"] @ e["loadings"].T + np.diag(e["noise"])).sum()

    assert fit.log_likelihood == pytest.approx(value(fit.estimates), abs=1e-7) and "chi_square" not in fit.diagnostics
    assert_peak(value, fit.estimates, ["means", "loadings"] + ["noise"] * (noise == "diagonal"))
    e = fit.estimates
    normal = {
        "proportions": [1],
        "means": [e["means"]],
        "covariances": [e["loadings"] @ e["loadings"].T + np.diag(e["noise"])],
    }
    np.testing.assert_allclose(fit.impute(x), lk.from_estimates(lk.GaussianMixture(1), normal).impute(x))


def test_k_means_uses_the_cells_that_there_are():
    whole, labels = blobs(300, 4, 3, apart=14)
    fit = lk.fit(lk.KMeans(3), x := holes(whole))
    found, means = fit.predict(x), fit.estimates["means"]
    np.testing.assert_allclose(means, [np.nanmean(x[found == k], axis=0) for k in range(3)])
    np.testing.assert_allclose(fit.distances(x) ** 2, np.nansum((x[:, None] - means) ** 2, axis=2))
    assert fit.inertia == pytest.approx(np.nansum((x - means[found]) ** 2)) and (found == labels).mean() > 0.98


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "law"),
    [
        (lk.Poisson(), stats.poisson(4)),
        (lk.Bernoulli(), stats.bernoulli(0.3)),
        (lk.Categorical(), stats.binom(3, 0.5)),
        (lk.Categorical(range(60)), stats.binom(3, 0.5)),
        (lk.Gamma(), stats.gamma(3)),
        (lk.VonMises(), stats.vonmises(2)),
        (lk.Independent({0: Weibull(), (1, 2): lk.Gamma()}), stats.gamma(3)),
    ],
)
@pytest.mark.matrix(every=3)
def test_independent_columns_are_fitted_to_their_own_cells(family, law):
    x = holes(law.rvs((600, 3), random_state=0).astype(float))
    each = [Weibull(), lk.Gamma(), lk.Gamma()] if isinstance(family, lk.Independent) else [family] * 3
    alone = [lk.fit(lk.Mixture(own, 1), column[~np.isnan(column)]) for own, column in zip(each, x.T, strict=True)]
    assert lk.fit(lk.Mixture(family, 1), x).log_likelihood == pytest.approx(sum(f.log_likelihood for f in alone))


@pytest.mark.slow
def test_an_hmm_sums_over_missing_steps():
    estimates = {"initial": [0.7, 0.3], "transitions": np.array([[0.9, 0.1], [0.3, 0.7]])}
    estimates |= {"means": np.array([[0.0, 0], [2, 1]]), "covariances": np.array([np.eye(2) + 0.5] * 2)}
    model = lk.from_estimates(lk.HMM(lk.Gaussian(), 2), estimates)
    x = np.array([[np.nan] * 2, [1, np.nan], [np.nan] * 2, [2, 2], [np.nan, 0], [np.nan] * 2])
    emissions = np.stack(
        [marginal(x, *pair) for pair in zip(estimates["means"], estimates["covariances"], strict=True)]
    )
    paths = np.array(list(itertools.product([0, 1], repeat=6)))
    scores = np.log(estimates["initial"])[paths[:, 0]] + emissions[paths, range(6)].sum(axis=1)
    scores += np.log(estimates["transitions"])[paths[:, :-1], paths[:, 1:]].sum(axis=1)
    chances = np.exp(scores - logsumexp(scores)) @ paths
    np.testing.assert_allclose(model.log_prob(x), logsumexp(scores))
    np.testing.assert_allclose(model.posterior(x)[:, 1], chances)
    np.testing.assert_array_equal(model.predict(x), paths[scores.argmax()])
    np.testing.assert_allclose(model.impute(x)[2], chances[2] * estimates["means"][1])

    long = holes(model.sample(600)[0])
    long[5:-5:7] = np.nan
    fit = lk.fit(lk.HMM(lk.Gaussian(), 2), long, tol=1e-10)
    assert fit.n_obs == (~np.isnan(long).all(axis=1)).sum() < 600
    assert_peak(lambda e: lk.from_estimates(fit.model, e).log_prob(long)[0], fit.estimates, ["means", "covariances"])


@pytest.mark.slow
def test_regressions_with_some_responses_missing():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(200, 1))
    y = holes(u @ [[1, 2, 3]] + rng.normal(size=(200, 3)) @ (np.eye(3) + 0.5))
    fit = lk.fit(lk.Mixture(lk.LinearRegression(), 1), y, covariates=u, tol=1e-11)
    together = lk.fit(lk.GaussianMixture(1), np.c_[u, y], tol=1e-11)
    np.testing.assert_allclose(fit.impute(y, covariates=u), together.impute(np.c_[u, y])[:, 1:], atol=1e-4)
    u[3] = np.nan
    with pytest.raises(ValueError, match="covariate 0 is missing in row 3"):
        lk.fit(fit.model, y, covariates=u)


def test_imputing_makes_a_mixture_a_regression():
    table = pd.DataFrame(blobs(300, 2, 2, apart=3)[0], columns=["u", "y"])
    fit, new = lk.fit(lk.GaussianMixture(2), table), pd.DataFrame({"note": "a", "y": np.nan, "u": [0.5, 1.5]}, [7, 3])
    e, resp = fit.estimates, fit.posterior(new)
    slopes = e["covariances"][:, 0, 1] / e["covariances"][:, 0, 0]
    lines = e["means"][:, 1] + slopes * (new[["u"]].to_numpy() - e["means"][:, 0])
    mean = (resp * lines).sum(axis=1)
    pd.testing.assert_frame_equal(fit.impute(new), new.assign(y=mean))
    np.testing.assert_allclose(fit.impute(pl.DataFrame({"u": [0.5], "y": [None]}))["y"], mean[0])

    variances = e["covariances"][:, 1, 1] - slopes * e["covariances"][:, 0, 1]
    draws = fit.impute(np.tile([0.5, np.nan], (4000, 1)), draws=2)
    assert (
        stats.kstest(draws[0][:, 1], lambda y: stats.norm.cdf(y[:, None], lines[0], variances**0.5) @ resp[0]).pvalue
        > 0.01
    )
    assert (draws[0][:, 0] == 0.5).all() and (draws[0][:, 1] != draws[1][:, 1]).all()


def test_draws_from_a_t_widen_with_the_observed_distance():
    estimates = {"proportions": [1], "means": [[0, 0]], "scales": [[[1, 0.5], [0.5, 1]]], "df": [3]}
    model = lk.from_estimates(lk.Mixture(lk.StudentT(), 1), estimates)
    (draws,) = model.impute(np.tile([4, np.nan], (4000, 1)), draws=1)
    assert stats.kstest(draws[:, 1], stats.t(4, 2, (0.75 * 19 / 4) ** 0.5).cdf).pvalue > 0.01


def test_labels_and_nested_parts_are_imputed():
    rng = np.random.default_rng(0)
    z = np.arange(400) // 20 % 2
    table = pd.DataFrame(
        {"kind": np.array(["a", "b"])[z], "size": 8 * z + rng.choice([-1, 1], 400) + rng.normal(0, 0.2, 400)}
    )
    family = lk.Independent({"kind": lk.Categorical(), "size": lk.Mixture(lk.Gaussian(), 2)})
    fit = lk.fit(lk.Mixture(family, 2), table, init=z)
    filled = fit.impute(pd.DataFrame({"kind": [None, "b"], "size": [7.0, None]}))
    assert filled["kind"].tolist() == ["b", "b"] and filled["size"][1] == pytest.approx(
        table["size"][z == 1].mean(), abs=0.01
    )


@pytest.mark.slow
def test_the_search_finds_far_groups_through_the_holes():
    x, labels = blobs(600, 2, 4, apart=40)
    fit = lk.fit(lk.GaussianMixture(4), x := holes(x, 0.5))
    assert fit.converged and same_partition(fit.predict(x), labels)


def test_what_cannot_be_done_is_refused_by_name():
    x = np.abs(blobs(50, 2)[0])
    x[4, 1] = np.nan

    class Mine(lk.Gamma):
        def log_prob(self, params, batch):
            return super().log_prob(params, batch._replace(observed=None))

    for model in (lk.Mixture(Weibull(), 2), ZeroInflatedPoisson(), lk.Mixture(Mine(), 2)):
        with pytest.raises(ValueError, match=r"row 4, column 1 is missing.*(Weibull|ZeroInflated|Mine)"):
            lk.fit(model, x)
    with pytest.raises(ValueError, match="silhouette needs distances between complete rows"):
        lk.select([lk.KMeans(2)], x, criterion="silhouette")
    with pytest.raises(ValueError, match="row 4, column 1 is missing, and later rows need it as a lag"):
        lk.fit(lk.HMM(lk.LinearRegression(lags=1), 2), x)
    with pytest.raises(ValueError, match="Column 2 has no values"):
        lk.fit(lk.KMeans(2), np.c_[x, np.full(50, np.nan)])
    with pytest.raises(ValueError, match="No row has values in both columns 0, 1"):
        lk.fit(lk.GaussianMixture(1), np.where(np.arange(50)[:, None] % 2 == [0, 1], x, np.nan))


@needs_reference
def test_airquality():
    case = expected("missing.json")
    fit = lk.fit(lk.GaussianMixture(1), reference_data(case))
    assert (fit.n_obs, fit.n_missing, fit.n_params) == (case["n"], case["n_missing_cells"], case["n_params"])
    assert fit.log_likelihood == pytest.approx(case["loglik"], abs=1e-6)
    np.testing.assert_allclose(fit.estimates["covariances"][0], case["covariance"], rtol=1e-4)


@needs_reference
def test_election():
    cases = [case for case in expected("lca.json")["fits"] if case["data"] == "election.csv"]
    for case in cases:
        fit = lk.fit(lk.Mixture(lk.Categorical(), case["k"]), reference_data(case))
        assert fit.n_missing and fit.log_likelihood >= case["loglik"] - 0.01 and fit.n_params == case["n_params"]
    assert cases


@pytest.mark.slow
def test_check_model_catches_a_family_that_only_claims_to_heed_the_mask():
    class Careless(lk.Poisson):
        missing_cells = True

        def statistics(self, params, batch, resp):
            return batch.counts(resp), resp @ batch.x

    x = holes(np.random.default_rng(0).poisson(4, (100, 3)))
    lk.testing.check_model(lk.Mixture(lk.Poisson(), 1), x)
    with pytest.raises(AssertionError, match="stands in for a missing cell"):
        lk.testing.check_model(lk.Mixture(Careless(), 1), x)


@pytest.mark.slow
def test_imputing_keeps_the_types_that_can_hold_the_values():
    x, z = blobs(200, 2, 2)
    grade = pd.Categorical.from_codes(np.where(np.arange(200) % 9, z, -1), ["low", "high"], ordered=True)
    table = pd.DataFrame(
        {"a": np.where(np.arange(200) % 7, x[:, 0], np.nan).astype("f4"), "b": x[:, 1], "grade": grade}
    )
    family = lk.Independent({("a", "b"): lk.Gaussian(), "grade": lk.Categorical()})
    filled = lk.fit(lk.Mixture(family, 2), table).impute(table)
    assert filled.dtypes.tolist() == table.dtypes.tolist() and filled.notna().all(axis=None)
