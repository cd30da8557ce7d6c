"""Standard errors, the bootstrap and the likelihood-ratio test, against R and against formulas."""

import numpy as np
import pandas as pd
import pytest
from random_intercept import RandomIntercept
from scipy import stats
from scipy.optimize import approx_fprime
from scipy.special import logsumexp
from support import REFERENCE, blobs, expected, log_likelihood, needs_reference, reference_data
from weibull import Weibull

import latentkit as lk
from latentkit.uncertainty.bootstrap import _matched
from latentkit.uncertainty.fitted import FittedProblem, as_fitted

X, Z = blobs(400, 2, 2, apart=3.5)
EXTRAS = expected("gmm_extras.json")
REGRESSIONS = [case for name in ("regmix.json", "moe.json") for case in (expected(name) or {"fits": []})["fits"]]


def by_differences(objective, estimates, at):
    """The errors of `estimates(point)`, from a likelihood that is written here with its own free parameters."""
    steps = 1e-4 * np.eye(len(at))
    hessian = [
        [sum(a * b * objective(at + a * u + b * v) for a in (1, -1) for b in (1, -1)) / 4e-8 for v in steps]
        for u in steps
    ]
    slopes = approx_fprime(at, estimates, 1e-7)
    return np.sqrt(np.diagonal(slopes @ np.linalg.inv(-np.array(hessian)) @ slopes.T))


def flat(estimates):
    return np.concatenate([np.ravel(values) for values in estimates.values()])


@pytest.mark.slow
@needs_reference
def test_mclust():
    case = EXTRAS["standard_errors"]
    fit = lk.fit(lk.GaussianMixture(2), data := reference_data(case))
    found = {
        "se_observed_information": (fit.standard_errors(data), 1e-4),
        "se_bootstrap": (fit.bootstrap(data).standard_errors, 0.13),  # four errors of a difference of two runs
        "se_parametric_bootstrap": (fit.bootstrap(data, kind="parametric").standard_errors, 0.13),
    }
    for name, (errors, tolerance) in found.items():
        np.testing.assert_allclose(flat(errors), flat({k: np.array(v) for k, v in case[name].items()}), rtol=tolerance)


@pytest.mark.slow
@needs_reference
@pytest.mark.parametrize(
    "case", REGRESSIONS, ids=lambda case: f"{case['data']}-{case['k']}-{len(case['gate_columns'])}"
)
def test_flexmix(case):
    table, wanted = pd.read_csv(REFERENCE / "data" / case["data"]), case["se_observed_information"]
    family = {"gaussian": lk.LinearRegression, "poisson": lk.PoissonRegression, "binomial": lk.LogisticRegression}
    model = lk.MixtureOfExperts(
        family[case["family"]](case["columns"]), case["k"], lk.SoftmaxGate(case["gate_columns"])
    )
    init = {name: case[name] for name in ("coefficients", "gate")} | (
        {"variances": np.square(case["sigma"])} if "sigma" in case else {}
    )
    keywords = {"covariates": list(dict.fromkeys(case["columns"] + case["gate_columns"]))}
    keywords["extras"] = {"trials": case["trials"]} if case.get("trials") else None
    fit = lk.fit(model, table, columns=[case["target"]], init=init, **keywords)
    errors = fit.standard_errors(table)
    if "sigma" in case:
        errors["log_sigma"] = errors["variances"] / fit.estimates["variances"] / 2
    for name, values in wanted.items():
        np.testing.assert_allclose(errors[name], values, rtol=2e-3)


@pytest.mark.slow
def test_a_structure_with_a_curved_constraint():
    fit = lk.fit(lk.GaussianMixture(2, "EVE"), X)
    axes = np.linalg.eigh(fit.estimates["covariances"][0])[1]
    logs = np.log(np.diagonal(axes.T @ fit.estimates["covariances"] @ axes, axis1=1, axis2=2))

    def estimates(at):
        turn = axes @ [[np.cos(at[5]), -np.sin(at[5])], [np.sin(at[5]), np.cos(at[5])]]
        covariances = [turn * np.exp(at[6] + shape * np.array([1, -1])) @ turn.T for shape in at[7:]]
        return {"proportions": np.array([at[0], 1 - at[0]]), "means": at[1:5].reshape(2, 2), "covariances": covariances}

    at = np.r_[
        fit.estimates["proportions"][0], fit.estimates["means"].ravel(), 0, logs.mean(), logs[:, 0] - logs.mean()
    ]
    wanted = by_differences(lambda at: log_likelihood(estimates(at), X), lambda at: flat(estimates(at)), at)
    np.testing.assert_allclose(flat(fit.standard_errors(X)), wanted, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["VII", "VEI", "VEE", "EEV", "EVV"])
@pytest.mark.matrix(every=5)
def test_structures_agree_with_their_parametric_bootstrap(structure):
    x = lk.fit(model := lk.GaussianMixture(2, structure), blobs(300, 3, 2)[0], n_starts=1).sample(2000)[0]
    fit = lk.fit(model, x, n_starts=2)
    errors, drawn = fit.standard_errors(x), fit.bootstrap(x, 400, kind="parametric").standard_errors
    np.testing.assert_allclose(flat(errors), flat(drawn), rtol=0.17)
    assert (flat(errors.notes) == flat(drawn.notes)).all()


@pytest.mark.slow
@pytest.mark.parametrize("initial", ["free", "stationary"])
@pytest.mark.matrix(every=2)
def test_an_hmm(initial):
    truth = {"initial": [0.6, 0.4], "transitions": [[0.8, 0.2], [0.3, 0.7]], "rates": [[2.0], [7.0]]}
    x = lk.from_estimates(lk.HMM(lk.Poisson(), 2), truth).sample([15] * 30)[0].reshape(30, 15, 1)
    fit = lk.fit(lk.HMM(lk.Poisson(), 2, initial=initial), x, n_starts=2)

    def estimates(at):
        first = at[4] if initial == "free" else at[1] / (at[0] + at[1])
        moves = np.array([[1 - at[0], at[0]], [at[1], 1 - at[1]]])
        return {"initial": np.array([first, 1 - first]), "transitions": moves, "rates": at[2:4]}

    def objective(at):
        first, moves, rates = estimates(at).values()
        now = np.log(first) + stats.poisson.logpmf(x[:, 0], rates)
        for t in range(1, 15):
            now = logsumexp(now[:, :, None] + np.log(moves), axis=1) + stats.poisson.logpmf(x[:, t], rates)
        return logsumexp(now, axis=1).sum()

    at = np.r_[fit.estimates["transitions"][[0, 1], [1, 0]], fit.estimates["rates"][:, 0], fit.estimates["initial"][0]]
    wanted = by_differences(objective, lambda at: flat(estimates(at)), at[: 4 + (initial == "free")])
    np.testing.assert_allclose(flat(fit.standard_errors(x)), wanted, rtol=1e-3)
    for other in (fit.standard_errors(x, sandwich=True), fit.bootstrap(x, 300).standard_errors):
        np.testing.assert_allclose(flat(other), wanted, rtol=0.4)
    if initial == "free":
        one = lk.fit(fit.model, x.ravel(), n_starts=2)
        errors = one.standard_errors(x.ravel())
        assert np.isnan(errors["initial"]).all() and set(errors.notes["initial"]) == {"on a boundary"}
        assert np.isfinite(errors["transitions"]).all()
        with pytest.raises(ValueError, match="at least 10 .*parametric"):
            one.bootstrap(x.ravel())


@pytest.mark.slow
@pytest.mark.parametrize("rotation", [None, "varimax", "oblimin"])
@pytest.mark.matrix(every=2)
def test_rotated_factors(rotation):
    loadings = np.array([[0.9, 0.8, 0.7, 0.1, 0.2, 0.1], [0.1, 0.2, 0.0, 0.6, 0.5, 0.6]]).T
    x = lk.from_estimates(lk.FactorAnalysis(2), {"loadings": loadings, "noise": np.full(6, 0.3)}).sample(3000)[0]
    fit = lk.fit(lk.FactorAnalysis(2, rotation=rotation), x)
    np.testing.assert_allclose(flat(fit.standard_errors(x)), flat(fit.bootstrap(x, 400).standard_errors), rtol=0.2)


@pytest.mark.slow
def test_what_has_no_error_is_marked():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1)) * [1, 0.8, 0.7, 0.6] + rng.normal(size=(300, 4)) * [0, 1, 1, 1]
    x[:, 0] += 0.1 * (x[:, 1:] - x[:, :1] * [0.8, 0.7, 0.6]).sum(axis=1)
    errors = (fit := lk.fit(lk.FactorAnalysis(1), x)).standard_errors(x)
    assert fit.diagnostics["heywood"] == [0] and errors.notes["noise"].tolist() == ["on a boundary", "", "", ""]

    items = (rng.random((500, 2)) < np.array([0.2, 0.8])[rng.integers(2, size=(500, 1))]) * 1
    errors = lk.fit(lk.Mixture(lk.Bernoulli(), 2), items).standard_errors(items)
    assert np.isnan(flat(errors)).all() and "not identified" in errors.notes["proportions"]

    items = (rng.random((500, 5)) < np.array([[0, 0.1, 0.1, 0.1, 0.1], [0.8] * 5])[labels := np.arange(500) % 2]) * 1
    errors = lk.fit(lk.Mixture(lk.Bernoulli(), 2), items, labels=labels).standard_errors(items, labels=labels)
    shares = np.array([items[labels == k].mean(axis=0) for k in (0, 1)])
    np.testing.assert_allclose(
        errors["probabilities"], np.where(shares, np.sqrt(shares * (1 - shares) / 250), np.nan), rtol=1e-4
    )


@pytest.mark.slow
def test_collinear_and_separated_coefficients_are_marked():
    inputs = np.c_[X[:, 0], 2 * X[:, 0], X[:, 1]]
    fit = lk.fit(lk.Mixture(lk.LinearRegression(), 1), y := np.sin(np.arange(400)), covariates=inputs)
    for errors in (fit.standard_errors(y, covariates=inputs), fit.bootstrap(y, 20, covariates=inputs).standard_errors):
        assert errors.notes["coefficients"].tolist() == [["", "not identified", "not identified", ""]]
    fit = lk.fit(lk.Mixture(lk.LogisticRegression(), 1), y := 1 * (X[:, 0] > 1), covariates=X[:, :1])
    assert np.isnan(fit.bootstrap(y, 20, covariates=X[:, :1]).standard_errors["coefficients"]).all()


@pytest.mark.parametrize(("origin", "unit"), [(1.7e12, 1), (0, 1e-20)])
def test_origin_and_units(origin, unit):
    x = np.random.default_rng(0).normal(size=200)
    fit = lk.fit(lk.GaussianMixture(1), y := origin + unit * x)
    wanted = [0, unit * x.std() / 200**0.5, unit**2 * x.var() / 10]
    np.testing.assert_allclose(flat(fit.standard_errors(y)), wanted, rtol=0.01)
    np.testing.assert_allclose(flat(fit.bootstrap(y, 300).standard_errors), wanted, rtol=0.2)


def test_our_draws_have_nothing_to_do_with_the_users_own():
    uniform = np.random.default_rng(0).random(1000)
    fit = lk.fit(lk.Mixture(lk.Bernoulli(), 1), x := 1 * (uniform < 0.3))
    assert np.ptp(fit.bootstrap(x, 20).draws["probabilities"]) < 0.1
    assert abs(np.corrcoef(uniform, lk.fit(lk.GaussianMixture(2), X).sample(1000)[1])[0, 1]) < 0.1


def test_how_the_data_was_read_is_remembered_or_asked_for():
    table = pd.DataFrame({"x": X[:, 0], "y": X[:, 1], "g": np.arange(400) // 8})
    one, two = (lk.fit(lk.GaussianMixture(k), table, columns=["x"], groups="g") for k in (1, 2))
    with pytest.raises(ValueError, match="had 50 groups"):
        one.standard_errors(table, sandwich=True)
    with pytest.raises(ValueError, match="what this fit's"):
        lk.fit(lk.GaussianMixture(1), table, columns=["y"]).summary(one.standard_errors(table, groups="g"))
    test = lk.likelihood_ratio_test(one, two, table, groups="g", n_draws=2)
    assert test.statistic == pytest.approx(2 * (two.log_likelihood - one.log_likelihood))
    matrix = lk.Covariance(np.eye(4) + 0.5, 300)
    with pytest.raises(ValueError, match="no rows to resample"):
        lk.fit(lk.FactorAnalysis(1), matrix).bootstrap(matrix)


@pytest.mark.slow
def test_fixed_values_and_missing_cells():
    x = np.where(np.random.default_rng(0).random(X.shape) < [0.3, 0], np.nan, X)
    fit = lk.fit(lk.GaussianMixture(1, "diag"), x, fixed={"means": [[np.nan, 0.0]]})
    errors, counts, variances = (
        fit.standard_errors(x),
        (x == x).sum(axis=0),
        np.diagonal(fit.estimates["covariances"][0]),
    )
    np.testing.assert_allclose(errors["means"][0], np.sqrt(variances / counts) * [1, 0], rtol=1e-5)
    np.testing.assert_allclose(errors["covariances"][0], np.diag(variances * np.sqrt(2 / counts)), rtol=1e-5)
    with pytest.raises(ValueError, match="Pass the data that was fitted"):
        fit.standard_errors(x[1:])
    with pytest.raises(ValueError, match="hard assignments"):
        lk.fit(lk.KMeans(2), X).standard_errors(X)


@pytest.mark.slow
def test_survey_weights_and_clusters():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": X[:, 0], "w": rng.uniform(500, 4000, 400), "g": np.arange(400) // 8})
    table["y"] = table["x"] + rng.normal(size=400) * np.exp(table["x"] / 3)
    model, design = lk.Mixture(lk.LinearRegression(), 1), np.c_[np.ones(400), table["x"]]
    fit = lk.fit(model, table, columns=["y"], covariates=["x"], survey_weights="w")
    assert fit.n_obs == 400

    def sandwich(fit, weights, size):
        scores = design * (weights * (table["y"] - design @ fit.estimates["coefficients"][0])).to_numpy()[:, None]
        return np.linalg.norm(
            np.linalg.solve(design.T * np.array(weights) @ design, scores.reshape(-1, size, 2).sum(axis=1).T), axis=1
        )

    wanted = sandwich(fit, table["w"], 1)
    np.testing.assert_allclose(fit.standard_errors(table, survey_weights="w")["coefficients"][0], wanted, rtol=1e-5)
    np.testing.assert_allclose(
        fit.bootstrap(table, survey_weights="w").standard_errors["coefficients"][0], wanted, rtol=0.1
    )
    fit = lk.fit(model, table, columns=["y"], covariates=["x"])
    errors = fit.standard_errors(table, groups="g", sandwich=True)
    np.testing.assert_allclose(errors["coefficients"][0], sandwich(fit, np.ones(400), 8), rtol=1e-5)


@pytest.mark.slow
def test_models_of_ones_own():
    x = 1e4 * np.random.default_rng(0).weibull(2, 500)
    fit = lk.fit(lk.Mixture(Weibull(), 1), x)
    errors, at = fit.standard_errors(x), np.log(np.r_[fit.estimates["shape"].ravel(), fit.estimates["scale"].ravel()])
    wanted = by_differences(
        lambda at: stats.weibull_min(np.exp(at[0]), scale=np.exp(at[1])).logpdf(x).sum(), np.exp, at
    )
    np.testing.assert_allclose(np.r_[errors["shape"].ravel(), errors["scale"].ravel()], wanted, rtol=1e-3)

    groups, rng = np.arange(400) // 4, np.random.default_rng(0)
    keywords, y = (
        {"covariates": X[:, :1], "groups": groups},
        X[:, 0] + rng.normal(size=100)[groups] + rng.normal(size=400),
    )
    fit = lk.fit(RandomIntercept(), y, **keywords)
    drawn = flat(fit.bootstrap(y, 400, **keywords).standard_errors)
    np.testing.assert_allclose(flat(fit.standard_errors(y, sandwich=True, **keywords)), drawn, rtol=0.15)
    np.testing.assert_allclose(flat(fit.standard_errors(y, **keywords)), drawn, rtol=0.3)


@pytest.mark.slow
def test_the_bootstrap_repeats_counts_weights_and_compiles_nothing_new(compilations):
    fit = lk.fit(lk.GaussianMixture(2), X, weights=np.full(400, 4))
    first = fit.bootstrap(X, 5, weights=np.full(400, 4))
    compilations.clear()
    drawn = fit.bootstrap(X, 300, weights=np.full(400, 4))
    assert not compilations and (drawn.draws["means"][:5] == first.draws["means"]).all()
    np.testing.assert_allclose(
        drawn.standard_errors["means"], lk.fit(fit.model, X).standard_errors(X)["means"] / 2, rtol=0.25
    )
    table = fit.table(drawn)
    assert (table["low"] < table["value"]).all() and (table["value"] < table["high"]).all()
    assert "means[1, 0]" in fit.summary(drawn) and "97.5%" in fit.summary(drawn)


def test_components_that_change_places_are_matched():
    fit = lk.fit(lk.GaussianMixture(2), X)
    subject = FittedProblem(fit, as_fitted(fit, X, {}, True), compress=False)
    swapped = subject.problem.layout.ravel(fit.model.take(subject.problem.params(subject.x), np.array([1, 0])), np)
    points = [subject.x * (1 + 1e-3 * i) for i in range(1, 5)]
    np.testing.assert_allclose(_matched(subject, [*points, swapped])[-1], flat(fit.estimates))


@pytest.mark.slow
def test_a_parametric_bootstrap_of_an_autoregression():
    y = np.zeros(600)
    for t, noise in enumerate(np.random.default_rng(0).normal(size=599)):
        y[t + 1] = 0.6 * y[t] + noise
    fit = lk.fit(lk.Mixture(lk.LinearRegression(lags=2), 1), y)
    drawn = fit.bootstrap(y, 400, kind="parametric")
    np.testing.assert_allclose(drawn.draws["coefficients"].mean(axis=0), fit.estimates["coefficients"], atol=0.015)
    np.testing.assert_allclose(flat(drawn.standard_errors), flat(fit.standard_errors(y)), rtol=0.15)


@pytest.mark.slow
def test_the_ratio_is_chi_square_where_theory_says_so():
    x = np.random.default_rng(0).normal(size=(200, 3))
    test = lk.likelihood_ratio_test(lk.GaussianMixture(1, "diag"), lk.GaussianMixture(1), x, n_draws=300)
    assert test.statistic == pytest.approx(-200 * np.linalg.slogdet(np.corrcoef(x.T))[1])
    assert stats.kstest(test.null, stats.chi2(3).cdf).pvalue > 0.01
    with pytest.raises(ValueError, match="smaller model comes first"):
        lk.likelihood_ratio_test(test.larger, test.smaller, x)


@pytest.mark.slow
@needs_reference
@pytest.mark.parametrize("number", [0, 1])
def test_the_number_of_components_as_in_mclust(number):
    case, data = EXTRAS["bootstrap_lrt"]["tests"][number], reference_data(EXTRAS["bootstrap_lrt"])
    test = lk.likelihood_ratio_test(
        *(lk.GaussianMixture(case[k], "EEE") for k in ("k_null", "k_alternative")), data, n_draws=39
    )
    assert test.statistic == pytest.approx(case["statistic"], abs=0.05) and test.p_value == 1 / 40
