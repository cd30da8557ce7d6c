"""Regression families, gates and mixtures of experts."""

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from chains import all_paths
from scipy import stats
from scipy.special import expit, log_softmax, logsumexp, softmax
from sklearn import linear_model
from support import assert_same_estimates, em, same_partition

import latentkit as lk

RNG = np.random.default_rng(0)
U = RNG.normal(size=(600, 2))
DESIGN = np.c_[np.ones(600), U]
ESTIMATES = {"coefficients": [[3, 1, 0], [-2, -1, 2]], "variances": [0.25, 1], "gate": [[0, 0, 0], [-0.5, 2, 0]]}
EXPERTS = lk.MixtureOfExperts(lk.LinearRegression(), 2)
TRUTH = lk.from_estimates(EXPERTS, ESTIMATES)
Y, LABELS = TRUTH.sample(covariates=U, seed=1)
TABLE = pd.DataFrame({"u": U[:, 0], "v": U[:, 1], "y": Y[:, 0]})


def one(family, y, **keywords):
    return lk.fit(lk.Mixture(family, 1), y, covariates=U, **keywords)


@pytest.fixture(scope="module")
def fit():
    return lk.fit(EXPERTS, TABLE, covariates=["u", "v"])


def test_one_linear_component_is_least_squares(rng):
    y = DESIGN @ rng.normal(size=(3, 2)) + rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 2]], 600)
    fit, best = one(lk.LinearRegression(), y), np.linalg.lstsq(DESIGN, y)[0]
    covariance = np.cov((y - DESIGN @ best).T, bias=True)
    assert_same_estimates(
        fit.estimates, {"proportions": np.ones(1), "coefficients": best.T[None], "covariances": covariance[None]}, 1e-10
    )
    assert fit.log_likelihood == pytest.approx(
        stats.multivariate_normal(cov=covariance).logpdf(y - DESIGN @ best).sum()
    )
    assert fit.n_params == 9


def test_one_poisson_component_with_an_offset_is_scikit_learns(rng):
    exposure = rng.uniform(1, 5000, 600)
    y = rng.poisson(exposure * np.exp(DESIGN @ [-3, 1.5, -0.5]))
    fit = one(lk.PoissonRegression(), y, extras={"offset": np.log(exposure)})
    peer = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(U, y / exposure, exposure)
    np.testing.assert_allclose(fit.estimates["coefficients"][0], np.r_[peer.intercept_, peer.coef_], atol=1e-7)
    assert fit.log_likelihood == pytest.approx(stats.poisson.logpmf(y, exposure * peer.predict(U)).sum())
    np.testing.assert_allclose(fit.predict_mean(covariates=U), peer.predict(U), rtol=1e-6)


@pytest.mark.parametrize("classes", [["no", "yes"], ["a", "b", "c"]])
def test_one_logistic_component_is_scikit_learns(classes, rng):
    y = np.array(classes)[
        np.argmax(DESIGN @ rng.normal(size=(3, len(classes))) + rng.gumbel(size=(600, len(classes))), 1)
    ]
    fit, peer = one(lk.LogisticRegression(), y), linear_model.LogisticRegression(C=np.inf, tol=1e-10).fit(U, y)
    chances = peer.predict_proba(U)
    np.testing.assert_allclose(fit.predict_mean(U), chances[:, 1] if len(classes) == 2 else chances, atol=1e-5)
    assert fit.n_params == 3 * (len(classes) - 1)
    assert set(fit.sample(covariates=U)[0].ravel()) == set(classes)


def test_counts_out_of_trials(rng):
    trials = rng.integers(0, 20, 600)
    y = rng.binomial(trials, expit(DESIGN @ [0.5, 1, -1]))
    fit = one(lk.LogisticRegression(), y, extras={"trials": trials})
    chances = expit(DESIGN @ fit.estimates["coefficients"][0])
    np.testing.assert_allclose(DESIGN.T @ (y - trials * chances), 0, atol=1e-4)
    assert fit.log_likelihood == pytest.approx(stats.binom.logpmf(y, trials, chances).sum())
    np.testing.assert_allclose(fit.predict_variance(U, extras={"trials": trials}), trials * chances * (1 - chances))


def test_predictions_follow_from_the_estimates(fit):
    gate, lines, variances = (fit.estimates[name] for name in ("gate", "coefficients", "variances"))
    chances, means = softmax(DESIGN @ gate.T, axis=1), DESIGN @ lines.T
    log_prob = logsumexp(np.log(chances) + stats.norm.logpdf(Y, means, variances**0.5), axis=1)
    np.testing.assert_allclose(fit.log_prob(TABLE), log_prob)
    np.testing.assert_allclose(fit.gate_probabilities(TABLE), chances)
    mean = (chances * means).sum(axis=1)
    for given in [{"covariates": U}, {"covariates": TABLE[["v", "u"]]}, {"data": TABLE[["v", "u"]]}, {"data": U}]:
        np.testing.assert_allclose(fit.predict_mean(**given), mean)
    np.testing.assert_allclose(fit.predict_variance(U), (chances * (variances + means**2)).sum(axis=1) - mean**2)
    draws = fit.sample(40_000, covariates=U[:1])[0]
    assert [draws.mean(), draws.var()] == pytest.approx([mean[0], fit.predict_variance(U)[0]], rel=0.05, abs=0.05)
    assert (fit.converged, fit.n_params, gate[0].tolist()) == (True, 11, [0, 0, 0])
    assert 0 < 2 * (fit.log_likelihood - TRUTH.log_prob(Y, covariates=U).sum()) < stats.chi2.ppf(0.9999, 11)
    with pytest.raises(ValueError, match="use predict_mean"):
        fit.predict(covariates=U)


def test_saving_keeps_the_covariates(fit, tmp_path):
    fit.save(tmp_path / "fit.npz")
    loaded = lk.load(tmp_path / "fit.npz")
    assert repr(loaded) == repr(fit)
    np.testing.assert_array_equal(loaded.predict_mean(TABLE[["v", "u"]]), fit.predict_mean(U))


def test_units_and_origins_do_not_matter(fit):
    other = lk.fit(EXPERTS, Y * 1e-6, covariates=U * [1e5, 1e-4] + [1.7e9, 0])
    assert other.log_likelihood == pytest.approx(fit.log_likelihood + 600 * np.log(1e6), abs=1e-5)


def test_weights_are_repeats():
    counts = np.arange(600) % 3
    repeated = em(EXPERTS, Y.repeat(counts, 0), ESTIMATES, 3, covariates=U.repeat(counts, 0))
    assert_same_estimates(
        em(EXPERTS, Y, ESTIMATES, 3, covariates=U, weights=counts).estimates, repeated.estimates, 1e-9
    )


def test_a_newton_step_that_overshoots_is_shortened(rng):
    y = rng.binomial(1, expit(DESIGN @ [0, 0.5, 0]))
    model, init = lk.Mixture(lk.LogisticRegression(), 1), {"proportions": [1], "coefficients": [[3, 0, 0]]}
    fit = lk.fit(model, y, covariates=U, init=init, algorithm=lk.EM())
    assert (np.diff(fit.history) > -1e-10).all() and (np.diff(fit.history)[:6] == 0).any()
    assert fit.log_likelihood == pytest.approx(one(lk.LogisticRegression(), y).log_likelihood, abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("expert", [lk.Gaussian(), lk.Categorical()], ids=repr)
def test_clustering_with_covariates(expert, rng):
    x = 3 * LABELS[:, None] + rng.normal(size=(600, 4))
    fit = lk.fit(
        lk.MixtureOfExperts(expert, 2, lk.SoftmaxGate(uses=[0])),
        x > 1.5 if expert.measure == "discrete" else x,
        covariates=U,
        n_starts=4,
    )
    assert (
        fit.converged
        and (fit.predict(x > 1.5 if expert.measure == "discrete" else x, covariates=U) == LABELS).mean() > 0.97
    )
    np.testing.assert_allclose(fit.estimates["gate"][1], [-0.5, 2], atol=0.4)


def test_collinear_covariates_are_named_and_not_counted(fit):
    wider = lk.fit(EXPERTS, TABLE.assign(w=U.sum(axis=1), c=7.0), covariates=["u", "v", "w", "c"], n_starts=4)
    assert "'u', 'v', 'w', 'c' are collinear or constant" in wider.message
    assert [wider.log_likelihood, wider.n_params] == pytest.approx([fit.log_likelihood, fit.n_params])


def test_a_gate_that_separates_perfectly_says_so():
    u = np.linspace(-1, 1, 200)
    y = np.where(u < 0, 3 + 2 * u, -3 + u) + 0.1 * np.random.RandomState(0).randn(200)
    fit = lk.fit(EXPERTS, y, covariates=u)
    np.testing.assert_allclose(
        np.sort(fit.estimates["coefficients"], axis=0), [[-2.963, 0.942], [2.991, 1.970]], atol=0.01
    )
    assert 174.2 < fit.log_likelihood <= 174.2535 and np.isfinite(fit.estimates["gate"]).all()
    assert fit.converged and "gate separates" in fit.message


@pytest.mark.parametrize("separated", ["all rows", "one group"])
def test_a_logistic_regression_that_separates_says_so(separated, rng):
    flag = U[:, 0] > (0 if separated == "all rows" else 1.5)
    y = flag if separated == "all rows" else flag | (rng.random(600) < 0.4)
    fit = lk.fit(lk.Mixture(lk.LogisticRegression(), 1), y, covariates=np.c_[flag, U[:, 1]])
    assert fit.converged and "separate its outcomes" in fit.message and np.isfinite(fit.estimates["coefficients"]).all()
    assert "separate" not in one(lk.LogisticRegression(), rng.random(600) < 0.4).message


def test_a_line_through_tied_values_is_collapsed():
    r = np.random.RandomState(0)
    u = r.rand(200)
    y = np.where(r.rand(200) < 0.6, 0, 1 + 2 * u + 0.3 * r.randn(200))
    with pytest.warns(lk.FitWarning, match="collapsed: component 0"):
        fit = lk.fit(lk.Mixture(lk.LinearRegression(), 2), y, covariates=u)
    np.testing.assert_allclose(fit.estimates["coefficients"][1], [0.955, 2.054], atol=0.01)


def test_an_expert_with_few_rows_is_named():
    with pytest.warns(lk.FitWarning, match="component 1 holds 2.0 rows, too few"):
        fit = lk.fit(EXPERTS, np.r_[50, 90, Y[2:, 0]], covariates=U, init=(np.arange(600) < 2).astype(int))
    assert all(np.isfinite(values).all() for values in fit.estimates.values())


@pytest.mark.slow
def test_lags_never_cross_into_the_next_sequence(rng):
    sequences = [rng.normal(size=n).cumsum() + 100 * i for i, n in enumerate([50, 2, 1, 80, 3])]
    inputs = np.vstack([np.c_[np.ones(len(s) - 2), s[1:-1], s[:-2]] for s in sequences if len(s) > 2])
    best = np.linalg.lstsq(inputs, np.concatenate([s[2:] for s in sequences]))[0]
    fit = lk.fit(lk.HMM(lk.LinearRegression(lags=2), 1), sequences)
    np.testing.assert_allclose(fit.estimates["coefficients"][0], best, atol=1e-9)
    means = fit.predict_mean(sequences)
    np.testing.assert_allclose(means[~np.isnan(means)], inputs @ best)
    assert fit.n_obs == len(inputs) and fit.log_prob(sequences)[1:3].tolist() == [0, 0]


@pytest.mark.slow
def test_a_switching_autoregression_is_recovered_and_its_order_chosen():
    chain = {"initial": [1, 0], "transitions": [[0.97, 0.03], [0.05, 0.95]]}
    model = lk.HMM(lk.LinearRegression(lags=2), 2)
    truth = lk.from_estimates(model, {**chain, "coefficients": [[1, 1.2, -0.5], [0, -0.6, 0]], "variances": [1, 0.3]})
    x = truth.sample(1500, after=np.zeros(3))[0]
    choice = lk.select([lk.HMM(lk.LinearRegression(lags=p), 2) for p in (1, 2)], x, n_starts=4)
    assert [fit.n_obs for fit in choice.fits] == [1498, 1498]
    np.testing.assert_allclose(choice.best.estimates["coefficients"], truth.estimates["coefficients"], atol=0.15)


@pytest.mark.slow
def test_gated_transitions_equal_enumeration():
    rng, model = (
        np.random.default_rng(1),
        lk.HMM(lk.Poisson(), 3, [[1, 1, 0], [0, 1, 1], [1, 1, 1]], gate=lk.SoftmaxGate()),
    )
    gate, rates, initial = rng.normal(size=(3, 3, 3)), np.array([[1.0], [3], [6]]), np.array([0.5, 0.3, 0.2])
    known, y, u = lk.from_estimates(model, {"initial": initial, "gate": gate, "rates": rates}), rng.poisson(3, 6), U[:6]
    moves = log_softmax(np.where(model.allowed, np.einsum("ijc,tc->tij", gate, DESIGN[:6]), -np.inf), axis=2)
    paths, scores = all_paths((np.log(initial), np.zeros((3, 3)), stats.poisson.logpmf(y[:, None], rates.T)))
    scores += moves[np.arange(5), paths[:, :-1], paths[:, 1:]].sum(axis=1)
    copies = {"data": np.tile(y, 50), "covariates": np.tile(u, (50, 1)), "lengths": [6] * 50}
    np.testing.assert_allclose(known.log_prob(**copies), logsumexp(scores))
    assert (known.predict(**copies).reshape(50, 6) == paths[scores.argmax()]).all()
    np.testing.assert_allclose(
        known.posterior(**copies)[-6:], np.einsum("p,ptk->tk", softmax(scores), np.eye(3)[paths]), atol=1e-12
    )
    np.testing.assert_allclose(known.gate_probabilities(u), np.exp(moves), atol=1e-15)
    assert known.n_params == 2 + 4 * 3 + 3

    y = known.sample(covariates=U)[0]
    fit = lk.fit(model, y, covariates=U, init=known)
    assert fit.converged and 0 < 2 * (fit.log_likelihood - known.log_prob(y, covariates=U)[0]) < stats.chi2.ppf(
        0.9999, 17
    )


def mlp(outputs):
    return eqx.nn.MLP(2, outputs, 8, 1, jax.nn.tanh, key=jax.random.key(0))


@pytest.mark.slow
def test_a_network_gate_finds_a_ring(tmp_path, rng):
    inside = (U**2).sum(axis=1) < 1.4
    y = np.where(inside, 4 + U[:, 0], -U[:, 0]) + rng.normal(0, 0.3, 600)
    model = lk.MixtureOfExperts(lk.LinearRegression(), 2, lk.NetworkGate(mlp(2)))
    fit = lk.fit(model, y, covariates=U)
    assert fit.converged and (np.diff(fit.history) > -1e-9).all()
    assert same_partition(
        fit.gate_probabilities(U).argmax(axis=1)[np.abs((U**2).sum(axis=1) - 1.4) > 0.2],
        inside[np.abs((U**2).sum(axis=1) - 1.4) > 0.2],
    )
    fit.save(tmp_path / "fit.npz")
    np.testing.assert_array_equal(lk.load(tmp_path / "fit.npz", model=model).predict_mean(U), fit.predict_mean(U))
    with pytest.raises(ValueError, match="Pass it"):
        lk.load(tmp_path / "fit.npz")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*max_passes")
@pytest.mark.parametrize("optimiser", [optax.adam(0.02), optax.sgd(30.0)], ids=["adam", "far too bold"])
def test_network_experts_never_lower_the_objective(optimiser, rng):
    y = np.where(LABELS, np.sin(2 * U[:, 0]) + 5, U[:, 1] ** 2 / 2) + rng.normal(0, 0.2, 600)
    model = lk.MixtureOfExperts(lk.NetworkRegression(mlp(1), optimiser), 2)
    fit = lk.fit(model, y, covariates=U, init=LABELS, max_passes=1500)
    assert (np.diff(fit.history) > -1e-9).all() and fit.history[-1] > fit.history[0]
    assert fit.log_prob(y, covariates=U).sum() == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (EXPERTS, {}, "needs covariates"),
        (lk.GaussianMixture(2), {"covariates": U}, "uses no covariates"),
        (EXPERTS, {"covariates": U[:9]}, "each of the 600 rows"),
        (
            EXPERTS,
            {"covariates": TABLE[["u"]].where(TABLE.index.to_series() != 7)},
            "covariate 'u' is missing in row 7",
        ),
        (EXPERTS, {"covariates": ["u", "y"]}, "both modelled and a covariate"),
        (lk.Mixture(lk.LinearRegression(["U"]), 2), {"covariates": "u"}, "Did you mean 'u'"),
        (lk.Mixture(lk.PoissonRegression(), 2), {"extras": {"ofset": U[:, 0]}}, "Did you mean 'offset'"),
        (lk.Mixture(lk.LogisticRegression(), 2), {"extras": {"trials": 2}}, "row 3 has more successes than trials"),
        (lk.MixtureOfExperts(lk.Poisson(), 3, lk.NetworkGate(mlp(2))), {"covariates": U}, "must give 3 values"),
    ],
)
def test_bad_input_is_named(model, keywords, message):
    with pytest.raises(ValueError, match=message):
        lk.fit(model, TABLE.assign(y=np.arange(600) % 4), columns="y", **keywords)


@pytest.mark.parametrize(("share", "k"), [(0.3, 2), (1, 1)])
def test_rows_that_lie_exactly_on_a_line_are_named(share, k):
    y = np.where(np.arange(600) < share * 600, 2 * U[:, 0] + 1, Y[:, 0] + 9)
    with pytest.warns(lk.FitWarning, match="collapsed.*exactly"):
        fit = lk.fit(lk.Mixture(lk.LinearRegression(), k), y, covariates=U[:, 0])
    np.testing.assert_allclose(fit.estimates["coefficients"][-1], [1, 2])


def test_a_table_of_covariates_gives_its_extras_and_is_never_mismatched(fit):
    table = TABLE.assign(y=np.arange(600) % 5, exposure=U[:, 1] / 2)
    counts = lk.fit(
        lk.Mixture(lk.PoissonRegression(), 1), table, columns="y", covariates="u", extras={"offset": "exposure"}
    )
    np.testing.assert_array_equal(counts.predict_mean(covariates=table), counts.predict_mean(table))
    with pytest.raises(ValueError, match="no column 'u'"):
        counts.predict_mean(table["v"])
    with pytest.raises(ValueError, match="same index in another order"):
        lk.fit(EXPERTS, TABLE["y"], covariates=TABLE[["u", "v"]][::-1])
    with pytest.raises(ValueError, match="init has the covariates u, v, but"):
        lk.fit(EXPERTS, TABLE["y"], covariates=table[["u", "v", "exposure"]], init=fit)
