"""Known labels, held estimates, priors and the noise component."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import MEASUREMENTS, PENGUINS, blobs, expected, log_joint, needs_reference, reference_data
from weibull import Weibull
from zero_inflated_poisson import ZeroInflatedPoisson

import latentkit as lk

NAN = np.nan
RNG = np.random.default_rng(0)
X, Z = blobs(300, 2, 2, apart=4)
U = RNG.normal(size=(300, 2)) + np.array([5, 0])
LINES = np.where(Z, 2 + U[:, 0], -U[:, 1]) + RNG.normal(size=300)
COUNTS = RNG.poisson(np.exp(0.3 * U[:, 1] + 2 * Z + 0.5))
POSITIVE = RNG.gamma(np.where(Z, 30, 3), 1, (2, 300)).T
ANGLES = RNG.vonmises(2.0 * Z, 6, (2, 300)).T
ANSWERS = RNG.binomial(2, 0.15 + 0.7 * Z, (5, 300)).T
FACTORS = RNG.normal(size=(300, 2)) @ np.kron(np.eye(2), np.ones(3)) + 0.6 * RNG.normal(size=(300, 6))
PATTERN = np.where(np.kron(np.eye(2), np.ones(3)).T > 0, NAN, 0)
SECOND = np.array([np.full((2, 2), NAN), [[2, 0.5], [0.5, 1]]])

HELD = [  # the model, its data and keywords, what is held, and the parameters that this removes
    (lk.GaussianMixture(2), X, {}, {"means": [[0.5, NAN], [NAN, NAN]], "proportions": [0.5, 0.5]}, 2),
    (lk.GaussianMixture(2), X, {}, {"covariances": SECOND, "means": [[NAN, NAN], [NAN, 2]]}, 4),
    (lk.GaussianMixture(2, "tied"), X, {}, {"means": [[0, 0], [3, 3]]}, 4),
    (lk.GaussianMixture(2, "diag"), X, {}, {"covariances": [[[1, NAN], [NAN, NAN]]] * 2}, 2),
    (lk.Mixture(lk.StudentT(), 2), X, {}, {"df": 4, "scales": SECOND}, 5),
    (lk.SoftKMeans(2), X, {}, {"means": [[0, 0], [NAN, NAN]]}, 2),
    (lk.Mixture(lk.Poisson(), 3), COUNTS, {}, {"rates": [[NAN], [0], [NAN]], "proportions": [NAN, 0.05, NAN]}, 2),
    (lk.Mixture(lk.Gamma(), 2), POSITIVE, {}, {"shapes": [[2, NAN], [NAN, 25]], "rates": [[NAN, 1.5], [NAN, 1]]}, 4),
    (
        lk.Mixture(lk.VonMises(), 2),
        ANGLES,
        {},
        {"means": [[0.3, NAN], [NAN, 2]], "concentrations": [[NAN, 3], [NAN, 3]]},
        4,
    ),
    (lk.Mixture(lk.Bernoulli(), 2), ANSWERS > 0, {}, {"probabilities": [[0.5] + [NAN] * 4, [NAN] * 5]}, 1),
    (lk.Mixture(lk.Categorical(), 2), ANSWERS, {}, {"probabilities": [[[0.5, NAN, NAN]] * 5, [[NAN] * 3] * 5]}, 5),
    (lk.Mixture(lk.Independent({0: Weibull(), 1: lk.Gamma()}), 2), POSITIVE, {}, {"0.shape": [[2], [NAN]]}, 1),
    (lk.HMM(lk.Gaussian(), 2), X, {}, {"transitions": [[0.8, NAN], [NAN, NAN]], "initial": [0.5, 0.5]}, 2),
    (lk.HMM(lk.Poisson(), 2, initial="stationary"), COUNTS, {}, {"transitions": [[0.7, 0.3], [0.6, 0.4]]}, 2),
    (lk.FactorAnalysis(2), FACTORS, {}, {"loadings": PATTERN, "means": 0}, 11),
    (lk.FactorAnalysis(2), FACTORS, {}, {"noise": [0.5] + [NAN] * 5}, 1),
    (
        lk.Mixture(lk.LinearRegression(), 2),
        LINES,
        {"covariates": U},
        {"coefficients": [[1, NAN, NAN], [NAN, NAN, 0]], "variances": [NAN, 2]},
        3,
    ),
    (lk.Mixture(lk.LinearRegression(), 1), X, {"covariates": U}, {"coefficients": [[[0, NAN, 1], [NAN] * 3]]}, 2),
    (
        lk.MixtureOfExperts(lk.PoissonRegression(), 2),
        COUNTS,
        {"covariates": U},
        {"coefficients": [[NAN, 0, NAN]] * 2, "gate": [[0, 0, 0], [NAN, 0.2, NAN]]},
        3,
    ),
    (lk.MixtureWithNoise(lk.Gaussian(), 2), X, {}, {"noise_proportion": 0.1}, 1),
]


def slope(fit, data, keywords, name, direction):
    def value(step):
        estimates = {**fit.estimates, name: fit.estimates[name] + step * direction}
        return lk.from_estimates(fit.model, estimates, columns=fit.n_columns).log_prob(data, **keywords).sum()

    return (value(1e-6) - value(-1e-6)) / 2e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "keywords", "fixed", "fewer"),
    HELD,
    ids=lambda v: type(v).__name__ if isinstance(v, lk.Model) else "",
)
@pytest.mark.matrix(every=4)
def test_what_is_not_held_is_maximised(model, data, keywords, fixed, fewer):
    fit = lk.fit(model, data, fixed=fixed, tol=1e-10, n_starts=4, **keywords)
    free = lk.from_estimates(model, fit.estimates, columns=fit.n_columns) if "Weibull" not in repr(model) else None
    assert fit.converged and fit.n_params == (free.n_params if free else 9) - fewer
    for name, values in fit.estimates.items():
        held = np.broadcast_to(np.array(fixed.get(name, NAN), float), values.shape)
        np.testing.assert_allclose(values[~np.isnan(held)], held[~np.isnan(held)], atol=1e-10)
        if (
            name in ("shares", "initial")
            or name.startswith("noise_")
            or ("noise_low" in fit.estimates and name == "proportions")
        ):
            continue
        direction = np.random.default_rng(1).normal(size=values.shape) * np.isnan(held)
        if name in ("covariances", "scales"):
            direction = values * np.isnan(held)
        elif name in ("proportions", "transitions") or (name == "probabilities" and values.ndim == 3):
            weights = values * np.isnan(held)
            direction = weights * (
                direction - (weights * direction).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + 1e-300)
            )
        elif name != "coefficients":
            direction = direction * np.minimum(np.abs(values), np.abs(1 - values))
        assert abs(slope(fit, data, keywords, name, direction)) < 0.02, name


def test_a_fixed_mean_leaves_the_variance_about_it():
    fit = lk.fit(lk.GaussianMixture(1), X, fixed={"means": [[1, 2]]})
    np.testing.assert_allclose(fit.estimates["covariances"][0], (X - [1, 2]).T @ (X - [1, 2]) / 300)
    assert "Fixed: means (2 of 2)" in repr(fit)


def test_the_search_finds_which_group_each_held_value_belongs_to():
    x, labels = blobs(900, 2, 5, apart=15)
    shares = np.bincount(labels)[[3, 0, 4, 1, 2]] / 900
    best = lk.fit(lk.GaussianMixture(5), x).log_likelihood
    for seed in range(3):
        assert lk.fit(lk.GaussianMixture(5), x, fixed={"proportions": shares}, seed=seed).log_likelihood > best - 0.1


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (lk.GaussianMixture(2), {"fixed": {"mean": 0}}, "unknown key 'mean'. Did you mean 'means'"),
        (lk.GaussianMixture(2), {"fixed": {"means": [0, 1]}}, r"must have shape \(2, 2\)"),
        (lk.GaussianMixture(2), {"fixed": {"proportions": [0.7, 0.7]}}, "sum to 1.4"),
        (lk.GaussianMixture(2, "tied"), {"fixed": {"covariances": SECOND}}, "all at once"),
        (lk.GaussianMixture(2, "EII"), {"fixed": {"covariances": [np.eye(2), 2 * np.eye(2)]}}, "structure"),
        (lk.KMeans(2), {"fixed": {"shares": 0.5}}, "cannot hold 'shares'"),
        (lk.KMeans(2), {"prior": True}, "KMeans does not support prior"),
        (lk.HMM(lk.Gaussian(), 2, "left-to-right"), {"fixed": {"transitions": 0.5}}, "forbidden"),
        (ZeroInflatedPoisson(), {"fixed": {"rate": 2}}, "ZeroInflatedPoisson does not support fixed"),
        (ZeroInflatedPoisson(), {"prior": True}, "ZeroInflatedPoisson does not support prior"),
        (ZeroInflatedPoisson(), {"labels": Z}, "ZeroInflatedPoisson does not support labels"),
        (lk.GaussianMixture(2), {"labels": Z + 1}, "go up to 2.*from 0"),
        (lk.GaussianMixture(2), {"labels": Z / 2}, "is 0.5"),
        (lk.GaussianMixture(2), {"labels": np.array(["ab", "Ab"])[Z]}, "looks like"),
    ],
)
def test_refusals(model, keywords, message):
    with pytest.raises(ValueError, match=message):
        lk.fit(model, X, **keywords)


def test_all_labels_give_discriminant_analysis(tmp_path):
    table = pd.read_csv(PENGUINS).dropna()[["species", *MEASUREMENTS]]
    lk.fit(lk.GaussianMixture(3, "tied"), table, labels="species").save(tmp_path / "fit.npz")
    fit, peer = lk.load(tmp_path / "fit.npz"), LinearDiscriminantAnalysis(solver="lsqr")
    assert fit.classes == ("Adelie", "Chinstrap", "Gentoo") and "1 is Chinstrap" in repr(fit)
    wanted = peer.fit(table[MEASUREMENTS], table["species"]).predict_proba(table[MEASUREMENTS])
    np.testing.assert_allclose(fit.posterior(table), wanted, atol=1e-9)
    assert fit.predict(table[:2], labels=["Gentoo", None]).tolist() == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize("model", [lk.GaussianMixture(4), lk.KMeans(4), lk.HMM(lk.Gaussian(), 4)], ids=repr)
@pytest.mark.matrix(every=3)
def test_a_few_labels_name_the_components(model):
    x, truth = blobs(400, 2, 4, apart=15)
    labels = np.full(400, NAN)
    labels[[np.argmax(truth == 3), np.argmax(truth == 0)]] = 0, 2
    found = lk.fit(model, x, labels=labels).predict(x)
    assert (found == np.array([2, 1, 3, 0])[truth]).mean() > 0.99


def test_labels_in_a_chain_rule_paths_out():
    x, labels = np.array([0.0, 1, 2, 0, 1]), np.array([-1, 0, -1, 1, -1])
    e = {"initial": [0.5, 0.5], "transitions": np.array([[0.9, 0.1], [0.3, 0.7]]), "rates": np.array([[0.5], [2]])}
    paths = np.array([path for path in itertools.product([0, 1], repeat=5) if (path[1], path[3]) == (0, 1)])
    scores = np.log(e["transitions"])[paths[:, :-1], paths[:, 1:]].sum(1) + stats.poisson.logpmf(
        x, e["rates"][paths, 0]
    ).sum(1)
    model = lk.from_estimates(lk.HMM(lk.Poisson(), 2), e)
    np.testing.assert_allclose(model.log_prob(x, labels=labels), logsumexp(scores) + np.log(0.5))

    fit, counts = lk.fit(lk.HMM(lk.Poisson(), 2), COUNTS, labels=Z), pd.crosstab(Z[:-1], Z[1:], normalize="index")
    np.testing.assert_allclose(fit.estimates["transitions"], counts)


def test_pseudo_rows_are_the_conjugate_prior():
    fit = lk.fit(lk.HMM(lk.Poisson(), 2), COUNTS, labels=Z, prior=lk.Prior(rows=5, transitions=2))
    np.testing.assert_allclose(
        fit.estimates["rates"][:, 0], (np.bincount(Z, COUNTS) + 5 * COUNTS.mean()) / (np.bincount(Z) + 5)
    )
    counts = pd.crosstab(Z[:-1], Z[1:]).to_numpy() + 2
    np.testing.assert_allclose(fit.estimates["transitions"], counts / counts.sum(axis=1, keepdims=True))
    assert fit.log_likelihood == pytest.approx(fit.log_prob(COUNTS, labels=Z)[0]) and fit.objective < fit.log_likelihood


@pytest.mark.slow
def test_a_prior_mends_ties_few_rows_separation_and_heywood_cases(rng):
    tied = np.r_[np.zeros(60), rng.normal(5, 1, 40)]
    assert lk.fit(lk.GaussianMixture(2), tied, prior=True).estimates["covariances"].min() > 1e-3
    assert lk.fit(lk.GaussianMixture(1), rng.normal(size=(4, 6)), prior=True).converged
    u = np.linspace(-1, 1, 200)
    y = np.where(u < 0, 3 + 2 * u, -3 + u) + 0.1 * rng.normal(size=200)
    gated = lk.fit(lk.MixtureOfExperts(lk.LinearRegression(), 2), y, covariates=u, prior=True)
    assert gated.converged and "separates" not in gated.message and np.abs(gated.estimates["gate"]).max() < 100

    matrix = np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    fit = lk.fit(lk.FactorAnalysis(1), lk.Covariance(matrix, 300), prior=True)

    def loss(theta):
        covariance, noise = np.outer(theta[:3], theta[:3]) + np.diag(np.exp(theta[3:])), np.exp(theta[3:])
        return (
            300 * (np.linalg.slogdet(covariance)[1] + np.trace(np.linalg.solve(covariance, matrix)))
            + 0.1 * (np.log(noise) + 150 / 299 / noise).sum()
        )

    np.testing.assert_allclose(
        fit.estimates["noise"], np.exp(optimize.minimize(loss, np.r_[1, 1, 1, -2, -1, -1]).x[3:]), rtol=1e-3
    )


@pytest.mark.slow
def test_noise_takes_the_outliers(tmp_path, rng):
    x, labels = blobs(400, 2, 3, apart=12)
    x = np.r_[x, rng.uniform(-40, 60, (60, 2))]
    lk.fit(lk.MixtureWithNoise(lk.Gaussian(), 3), x).save(tmp_path / "fit.npz")
    fit = lk.load(tmp_path / "fit.npz")
    e, found = fit.estimates, fit.predict(x)
    joint = np.c_[log_joint(e, x), np.full(460, np.log(e["noise_proportion"] / np.ptp(x, axis=0).prod()))]
    assert (found[:400] == labels).mean() > 0.99 and (found[400:] == 3).mean() > 0.9 and fit.n_params == 19
    np.testing.assert_allclose(fit.posterior(x), np.exp(joint - logsumexp(joint, 1, keepdims=True)), atol=1e-10)
    assert (fit.log_likelihood, fit.hard_log_likelihood) == pytest.approx(
        (logsumexp(joint, 1).sum(), joint.max(1).sum())
    )
    assert (fit.sample(5000)[1] == 3).mean() == pytest.approx(e["noise_proportion"], abs=0.02)
    assert fit.impute([[-35, NAN]])[0, 1] == pytest.approx((x[:, 1].min() + x[:, 1].max()) / 2)


@pytest.mark.slow
@needs_reference
@pytest.mark.parametrize("name", ["prior", "noise", "semi_supervised"])
def test_mclust(name):
    case = expected("gmm_extras.json")[name]
    model, keywords = lk.GaussianMixture(case["k"], case["model"]), {"labels": case.get("known_labels")}
    if name == "noise":
        model = lk.MixtureWithNoise(lk.Gaussian(case["model"]), case["k"], case["noise_density"])
    if "start_labels" in case:
        keywords = {"init": np.where(np.equal(case["start_labels"], case["k"]), -1, case["start_labels"])}
    fit = lk.fit(model, reference_data(case), prior=name == "prior", tol=1e-12, **keywords)
    assert fit.log_likelihood == pytest.approx(case["loglik"], abs=1e-4)
    for ours, theirs in {"proportions": "weights", "means": "means", "covariances": "covariances"}.items():
        np.testing.assert_allclose(fit.estimates[ours], case[theirs], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_unknown_labels_however_they_are_written():
    x, z = blobs(200, 1, 2)
    unknown, model, names = np.arange(200) >= 30, lk.GaussianMixture(2), np.array(["x", "y"])[z]
    wanted = lk.fit(model, x, labels=np.where(unknown, -1, z))
    for labels in (np.ma.array(z, mask=unknown), np.ma.array(names, mask=unknown), np.where(unknown, "nan", names)):
        fit = lk.fit(model, x, labels=labels)
        assert (fit.n_labelled, fit.log_likelihood) == (30, wanted.log_likelihood)
    assert lk.fit(lk.HMM(lk.Gaussian(), 2), [x[:50], x[50:]], labels=[z[:50], z[50:]]).n_labelled == 200
    assert "No row has the label 0" in lk.fit(lk.GaussianMixture(3), x, labels=np.where(unknown, -1, z + 1)).message


@pytest.mark.slow
def test_given_tables_are_matched_by_name():
    table, model = pd.DataFrame(blobs(200, 3, 2)[0], columns=list("abc")), lk.GaussianMixture(2)
    means = pd.DataFrame({"c": [0, 3], "a": [0.2, 4], "b": [0.1, 3.5]})
    np.testing.assert_allclose(lk.fit(model, table, fixed={"means": means}).estimates["means"], means[list("abc")])
    fit = lk.fit(lk.GaussianMixture(1), table, prior=lk.Prior(mean=means.iloc[1], shrinkage=1e9))
    np.testing.assert_allclose(fit.estimates["means"], [[4, 3.5, 3]], atol=1e-4)
    with pytest.raises(ValueError, match="has the names c, x, b, and the data has a, b, c"):
        lk.fit(model, table, init={"means": means.rename(columns={"a": "x"})})
    with pytest.raises(ValueError, match="prior has no transitions, mean"):
        lk.fit(lk.Mixture(lk.Poisson(), 2), np.arange(20), prior=lk.Prior(mean=[100], transitions=50))
