"""The plug-in models in models/, each against an independent answer, and under the laws."""

import numpy as np
import pandas as pd
import pytest
from bayesian_regression import BayesianRegression
from bradley_terry import BradleyTerry
from censored_regression import CensoredRegression
from dawid_skene import dawid_skene
from over_relaxed import OverRelaxed
from quantile_regression import QuantileRegression
from random_intercept import RandomIntercept
from scipy import linalg, optimize, stats
from scipy.special import expit, gammaln
from sklearn import linear_model
from state_space import StateSpace
from support import MEASUREMENTS, PENGUINS, REFERENCE, blobs, expected, needs_reference, same_partition
from variational_mixture import VariationalMixture
from weibull import Weibull
from zero_inflated_poisson import ZeroInflatedPoisson

import latentkit as lk

U = np.random.default_rng(0).normal(size=(300, 2))
DESIGN = np.c_[np.ones(300), U]


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def checked_fit(model, data, **keywords):
    lk.testing.check_model(model, data, **keywords)
    return lk.fit(model, data, **keywords)


def maximum(function, start):
    return -optimize.minimize(lambda v: -function(v), start, tol=1e-9).fun


def test_zero_inflated_poisson(rng):
    x = rng.poisson(3, 500) * (rng.random(500) > 0.3)

    def log_likelihood(v):
        return np.log(expit(v[0]) * (x == 0) + expit(-v[0]) * stats.poisson.pmf(x, np.exp(v[1]))).sum()

    assert checked_fit(ZeroInflatedPoisson(), x).log_likelihood == pytest.approx(maximum(log_likelihood, [0, 1]))


@pytest.mark.slow
def test_weibull(rng):
    x = np.r_[2 * rng.weibull(1.5, 400), 10 * rng.weibull(6, 200)]
    shape, _, scale = stats.weibull_min.fit(x, floc=0)
    one = lk.fit(lk.Mixture(Weibull(), 1), x).estimates
    assert [one["shape"].item(), one["scale"].item()] == pytest.approx([shape, scale], rel=1e-4)

    def log_likelihood(v):
        densities = stats.weibull_min.pdf(x[:, None], np.exp(v[1:3]), scale=np.exp(v[3:]))
        return np.log(densities @ expit([v[0], -v[0]])).sum()

    fit = checked_fit(lk.Mixture(Weibull(), 2), x)
    assert (fit.log_likelihood, fit.n_params) == (pytest.approx(maximum(log_likelihood, np.log([2, 1.5, 6, 2, 10]))), 5)


def test_censored_regression(rng):
    true = DESIGN @ [1, 2, -1] + rng.normal(0, 1.5, 300)
    y, censored = np.minimum(true, 2), true > 2

    def log_likelihood(v):
        given = stats.norm(DESIGN @ v[:3], np.exp(v[3]))
        return np.where(censored, given.logsf(y), given.logpdf(y)).sum()

    fit = checked_fit(CensoredRegression(), y, covariates=U, extras={"censored": censored})
    assert fit.log_likelihood == pytest.approx(maximum(log_likelihood, [1, 2, -1, 0]))


def test_bayesian_regression(rng):
    y = U @ [0.5, -0.2] + rng.normal(size=300)
    fit = checked_fit(BayesianRegression(), y, covariates=U)
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = linear_model.BayesianRidge(fit_intercept=False, tol=1e-12, **flat).fit(U, y)
    assert [fit.estimates["alpha"], fit.estimates["beta"]] == pytest.approx([peer.lambda_, peer.alpha_], rel=1e-3)
    evidence = stats.multivariate_normal(cov=U @ U.T / peer.lambda_ + np.eye(300) / peer.alpha_).logpdf(y)
    assert (fit.objective, fit.bic) == (pytest.approx(evidence), None)
    assert "log-likelihood" not in repr(fit)


def test_random_intercept(rng):
    ids = rng.integers(40, size=300)
    y, same = DESIGN @ [1, 2, -1] + rng.normal(0, 2, 40)[ids] + rng.normal(size=300), ids[:, None] == ids

    def log_likelihood(v):
        root = linalg.cholesky(np.exp(v[0]) * same + np.exp(v[1]) * np.eye(300), lower=True)
        white, inputs = (linalg.solve_triangular(root, each, lower=True) for each in (y, DESIGN))
        return stats.norm.logpdf(white - inputs @ np.linalg.lstsq(inputs, white)[0]).sum() - np.log(np.diag(root)).sum()

    fit = checked_fit(RandomIntercept(), y, covariates=U, groups=ids)
    assert fit.log_likelihood == pytest.approx(maximum(log_likelihood, [1, 0]))


def test_dawid_skene(rng):
    truth, skills = rng.integers(3, size=400), np.array([0.9, 0.8, 0.6, 0.5, 0.7])
    ratings = np.where(rng.random((400, 5)) < skills, truth[:, None], rng.integers(3, size=(400, 5)))
    complete = lk.fit(dawid_skene(3), ratings, init=truth)
    classes = lk.fit(lk.Mixture(lk.Categorical(), 3), ratings, init=truth)
    assert [complete.log_likelihood, complete.n_params] == pytest.approx([classes.log_likelihood, classes.n_params])
    ratings[rng.random((400, 5)) < 0.3] = -1
    fit = checked_fit(dawid_skene(3), ratings, init=truth)
    assert fit.n_params == 2 + 3 * 5 * 2
    np.testing.assert_allclose(
        np.einsum("kjk->j", fit.estimates["confusion"]) / 3, skills + (1 - skills) / 3, atol=0.07
    )


@pytest.mark.slow
def test_state_space(rng):
    sequences = []
    for n in (60, 1, 35, 80):
        z = linalg.toeplitz(0.8 ** np.arange(n), np.eye(n)[0]) @ rng.normal(size=n)
        sequences.append(np.outer(z, [1, -0.5]) + rng.normal(0, [0.7, 1], (n, 2)))

    def log_likelihood(v):
        total = 0
        for x in sequences:
            root = linalg.toeplitz(v[0] ** np.arange(len(x)), np.eye(len(x))[0])
            covariance = np.kron(root @ root.T, np.outer(v[1:3], v[1:3])) + np.diag(np.tile(np.exp(v[3:]), len(x)))
            factor = linalg.cholesky(covariance, lower=True)
            total += (
                stats.norm.logpdf(linalg.solve_triangular(factor, x.ravel(), lower=True)).sum()
                - np.log(np.diag(factor)).sum()
            )
        return total

    fit = checked_fit(StateSpace(1), sequences)
    assert fit.log_likelihood == pytest.approx(maximum(log_likelihood, [0.8, 1, -0.5, -0.7, 0]))


@pytest.mark.slow
def test_variational_mixture(rng):
    labels = np.arange(300) % 3
    x = rng.normal(0, 0.3, (300, 2)) + np.array([[-1.5, 0], [1.5, 0], [0, 2]])[labels]
    # With one component the posterior is exact, and the bound is the evidence.
    rates = 1 + ((x**2).sum(axis=0) - x.sum(axis=0) ** 2 / 301) / 2
    evidence = (gammaln(151) - 151 * np.log(rates) - np.log(301) / 2 - 150 * np.log(2 * np.pi)).sum()
    assert lk.fit(VariationalMixture(1), x).objective == pytest.approx(evidence)
    fit = checked_fit(VariationalMixture(6), x)
    assert (fit.estimates["counts"] > 1).sum() == 3 and same_partition(fit.predict(x), labels)


def test_bradley_terry_is_a_logistic_regression(rng):
    pairs = np.array([rng.permutation(5)[:2] for _ in range(400)])
    signs = np.eye(5)[pairs[:, 0]] - np.eye(5)[pairs[:, 1]]
    won = rng.random(400) < expit(signs @ np.arange(5) / 2)
    fit = checked_fit(BradleyTerry(5), np.where(won[:, None], pairs, pairs[:, ::-1]))
    peer = linear_model.LogisticRegression(C=np.inf, fit_intercept=False, tol=1e-10).fit(signs[:, 1:], won)
    np.testing.assert_allclose(fit.estimates["log_strengths"][1:], peer.coef_[0], atol=1e-3)


@needs_reference
def test_bradley_terry_on_baseball():
    case = expected("mm.json")["bradley_terry"]
    table = pd.read_csv(REFERENCE / "data" / case["data"])
    games = table.iloc[:, :2].map(case["teams"].index).to_numpy()
    fit = lk.fit(BradleyTerry(7), np.r_[games, games[:, ::-1]], weights=table.iloc[:, 2:4].to_numpy().T.ravel())
    assert fit.log_likelihood == pytest.approx(case["plain"]["loglik"], abs=1e-6)
    np.testing.assert_allclose(fit.estimates["log_strengths"], case["plain"]["log_strengths"], atol=1e-3)


def test_quantile_regression(rng):
    y = DESIGN @ [1, 2, -1] + rng.standard_t(3, 300)
    peer = linear_model.QuantileRegressor(quantile=0.8, alpha=0).fit(U, y)
    fit = checked_fit(QuantileRegression(0.8), y, covariates=U)
    np.testing.assert_allclose(fit.estimates["coefficients"], np.r_[peer.intercept_, peer.coef_], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", [lk.GaussianMixture(2), lk.HMM(lk.Gaussian(), 2), lk.FactorAnalysis(1)], ids=repr)
def test_over_relaxed_em_runs_on_every_model(model):
    x = blobs(400, 3, 2, apart=2.0)[0]
    plain, fast = (lk.fit(model, x, algorithm=algorithm, n_starts=1) for algorithm in (lk.EM(), OverRelaxed()))
    assert fast.converged and (np.diff(fast.history) > -1e-9).all()
    assert fast.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-5)


@pytest.mark.slow
def test_a_numerical_start_does_not_overshoot_on_tight_data():
    """The shapes are near 30, far from the start's 1, and unguarded Newton steps ended at a likelihood of -1e9."""
    x = pd.read_csv(PENGUINS)[MEASUREMENTS]
    fits = [lk.fit(lk.Mixture(Weibull(), 3), x, n_starts=1, seed=seed) for seed in range(4)]
    assert all(fit.converged and fit.log_likelihood > -5500 for fit in fits)


def test_a_users_density_that_spikes_on_ties_is_collapsed():
    x = np.r_[np.round(np.random.default_rng(0).weibull(5, 200) * 50), np.full(30, 80.0)]
    with pytest.warns(lk.FitWarning, match="tied values"):
        lk.fit(lk.Mixture(Weibull(), 2), x, init=(x == 80).astype(int), max_passes=60)


def test_a_subclass_of_a_built_in_family_is_checked_too():
    class Careless(lk.Poisson):
        def statistics(self, params, batch, resp):
            return resp.sum(axis=1, keepdims=True) + 1, resp @ batch.x

    with pytest.raises(ValueError, match="does not use batch.weights"):
        lk.fit(lk.Mixture(Careless(), 2), np.arange(9.0))
