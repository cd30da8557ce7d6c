"""Every family against SciPy, and the laws that it must obey in a mixture and in a chain."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp
from support import assert_same_estimates, em

import latentkit as lk
from latentkit.core.numerics import log
from latentkit.families.poisson import log_factorial

SCALES = np.array([[[1, 0.5], [0.5, 2]], [[0.5, -0.2], [-0.2, 1]]])
LONG = np.random.default_rng(0).dirichlet(np.full(40, 0.3), (2, 2))


def student(e, x):
    return np.array([stats.multivariate_t(*p).logpdf(x) for p in zip(e["means"], e["scales"], e["df"], strict=True)])


def categorical(e, x):
    return np.log(e["probabilities"][:, np.arange(x.shape[1]), x.astype(int)]).sum(axis=2)


def columnwise(function, *names):
    return lambda e, x: function(x[None], *(e[name][:, None] for name in names)).sum(axis=2)


def mixed(e, x):
    return stats.poisson.logpmf(x[:, 1], e["1.rates"]) + stats.gamma.logpdf(
        x[None, :, ::2], e["0+2.shapes"][:, None], scale=1 / e["0+2.rates"][:, None]
    ).sum(axis=2)


CASES = {
    "poisson": (lk.Poisson(), {"rates": [[1, 80], [6, 60]]}, columnwise(stats.poisson.logpmf, "rates")),
    "bernoulli": (
        lk.Bernoulli(),
        {"probabilities": [[0.1, 0.2, 0.9, 0.5], [0.8, 0.9, 0.3, 0.6]]},
        columnwise(stats.bernoulli.logpmf, "probabilities"),
    ),
    "categorical": (
        lk.Categorical(),
        {"probabilities": [[[0.7, 0.2, 0.1]] * 3, [[0.1, 0.3, 0.6], [0.2, 0.7, 0.1], [0.1, 0.1, 0.8]]]},
        categorical,
    ),
    "long alphabet": (lk.Categorical(range(40)), {"probabilities": LONG}, categorical),
    "gamma": (
        lk.Gamma(),
        {"shapes": [[0.4, 3], [20, 5]], "rates": [[1, 2], [4, 0.5]]},
        columnwise(lambda x, shape, rate: stats.gamma.logpdf(x, shape, scale=1 / rate), "shapes", "rates"),
    ),
    "von mises": (
        lk.VonMises(),
        {"means": [[3, 0], [-1, 1]], "concentrations": [[8, 0.5], [3, 200]]},
        columnwise(stats.vonmises.logpdf, "concentrations", "means"),
    ),
    "student": (lk.StudentT(), {"means": [[0, 0], [6, 3]], "scales": SCALES, "df": [3, 6]}, student),
    "student, tied": (lk.StudentT(4, "tied"), {"means": [[0, 0], [6, 3]], "scales": SCALES[[0, 0]]}, student),
    "mixed": (
        lk.Independent({(0, 2): lk.Gamma(), 1: lk.Poisson()}),
        {"0+2.shapes": [[2, 3], [9, 1]], "0+2.rates": [[1, 2], [1, 3]], "1.rates": [[2], [7]]},
        mixed,
    ),
}
CHAIN = {"initial": [0.6, 0.4], "transitions": [[0.9, 0.1], [0.15, 0.85]]}


def known(name, kind=lk.Mixture):
    family, estimates, _ = CASES[name]
    latent = CHAIN if kind is lk.HMM else {"proportions": [0.6, 0.4]}
    return lk.from_estimates(kind(family, 2), {**latent, **estimates})


@pytest.mark.parametrize("name", CASES)
def test_the_density_is_scipys(name):
    truth = known(name)
    x = truth.sample(300)[0]
    expected = logsumexp(np.log([[0.6], [0.4]]) + CASES[name][2](truth.estimates, x), axis=0)
    np.testing.assert_allclose(truth.log_prob(x), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [lk.Mixture, lk.HMM])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.matrix(every=4)
def test_the_default_fit_is_a_maximum_and_survives_saving(name, kind, tmp_path):
    truth = known(name, kind)
    x = truth.sample(600, seed=1)[0]
    fit = lk.fit(truth.model, x, n_starts=6)
    assert fit.converged
    assert (np.diff(fit.history) > -1e-9).all()
    # Twice the gain over the truth is about chi-squared, which holds only if samples agree with the density.
    assert 0 < 2 * (fit.log_likelihood - truth.log_prob(x).sum()) < stats.chi2.ppf(0.9999, fit.n_params)
    fit.save(tmp_path / "fit.npz")
    loaded = lk.load(tmp_path / "fit.npz")
    assert repr(loaded) == repr(fit)
    np.testing.assert_array_equal(loaded.log_prob(x), fit.log_prob(x))
    assert len(fit.table()) == sum(values.size for values in fit.estimates.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.matrix(every=4)
def test_a_fixed_point_of_the_m_step_has_no_gradient(name):
    truth = known(name)
    x = truth.sample(600, seed=1)[0]
    fit = lk.fit(truth.model, x, init=truth, tol=1e-12)
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(lambda params: fit.model.log_prob(params, lk.Batch.of(x)).sum()))(fit.params).family
    if name.startswith("student"):  # less the entries that are held, or that are zero in a triangle
        whiteners = np.tril(gradient.normal.whiteners)
        gradient = (
            gradient.normal.means,
            *((whiteners.sum(axis=0),) if "tied" in name else (whiteners, gradient.log_df)),
        )
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.matrix(every=4)
def test_weights_are_repeats_and_float32_agrees(name):
    truth = known(name)
    x, weights = truth.sample(200)[0], np.arange(200) % 3
    repeated = em(truth.model, np.repeat(x, weights, axis=0), truth, 2)
    assert_same_estimates(em(truth.model, x, truth, 2, weights=weights).estimates, repeated.estimates, 1e-9)
    narrow = em(truth.model, x, truth, 2, weights=weights, dtype="float32")
    assert narrow.log_likelihood == pytest.approx(repeated.log_likelihood, rel=1e-5)


def test_the_fast_functions_are_exact():
    values, counts = np.r_[np.geomspace(1e-307, 1e307, 999), 1 + np.geomspace(1e-15, 1, 99)], np.r_[:200, 1e6, 1e12]
    with jax.enable_x64(True):
        np.testing.assert_allclose(log(values), np.log(values), rtol=1e-15)
        np.testing.assert_allclose(
            log_factorial(jax.numpy.asarray(counts)), gammaln(counts + 1), rtol=1e-15, atol=1e-15
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "value", "message"),
    [
        (lk.Poisson(), -1, "whole number"),
        (lk.Poisson(), 2.5, "whole number"),
        (lk.Bernoulli(), 2, "0 or 1"),
        (lk.Gamma(), 0, "positive"),
        (lk.VonMises(), 90, "radians"),
        (lk.Categorical([0, 1]), 2, "not in the alphabet"),
        (lk.Independent({"a": lk.Gaussian(), "b": lk.Poisson()}), -3, "whole number"),
    ],
    ids=repr,
)
def test_a_value_outside_the_support_is_named_in_fitting_and_in_prediction(family, value, message):
    rng = np.random.default_rng(0)
    good = pd.DataFrame(rng.integers(2, size=(40, 2)) + 1.0 * isinstance(family, lk.Gamma), columns=["a", "b"])
    bad = good.copy()
    bad.loc[3], bad.loc[17, "b"] = np.nan, value
    with pytest.raises(ValueError, match=f"row 17, column 'b'.*{message}"):
        lk.fit(lk.Mixture(family, 1), bad)
    with pytest.raises(ValueError, match=f"row 17, column 'b'.*{message}"):
        lk.fit(lk.Mixture(family, 1), good).predict(bad)


@pytest.fixture(scope="module")
def answers():
    codes = known("categorical").sample(500)[0].astype(int)
    table = pd.DataFrame(np.array(["agree", "disagree", "unsure"])[codes], columns=["p", "q", "r"])
    return table.assign(r=codes[:, 2].clip(0, 1) * 5), np.c_[codes[:, :2], codes[:, 2].clip(0, 1)]


def test_text_labels_give_what_their_codes_give(answers, tmp_path):
    table, codes = answers
    model = lk.Mixture(lk.Categorical(), 2)
    fit = lk.fit(model, table)
    assert_same_estimates(fit.estimates, lk.fit(model, codes).estimates, 1e-12)
    assert fit.alphabets == (("agree", "disagree", "unsure"),) * 2 + ((0, 5),)
    assert fit.n_params == 1 + 2 * (2 + 2 + 1)
    assert fit.table().query("row == 'r'")["column"].tolist() == [0, 5, 0, 5]
    assert set(fit.sample(200)[0].ravel()) == {"agree", "disagree", "unsure", 0, 5}

    fit.save(tmp_path / "fit.npz")
    some = table[table["p"] != "agree"]  # which alone would have another alphabet
    untidy = some[["r", "q", "p"]].astype({"q": "category", "r": float}).assign(p=some["p"] + " ")
    np.testing.assert_array_equal(lk.load(tmp_path / "fit.npz").posterior(untidy), fit.posterior(table)[some.index])
    assert em(model, untidy, fit, 0).log_likelihood == pytest.approx(fit.log_prob(some).sum())


def test_a_declared_alphabet_sets_the_order_and_the_count(answers):
    fit = lk.fit(lk.Mixture(lk.Categorical({"q": ["unsure", "never", "disagree", "agree"]}), 1), answers[0])
    shares = answers[0]["q"].value_counts(normalize=True)
    assert fit.estimates["probabilities"][0, 1] == pytest.approx(
        [shares["unsure"], 0, shares["disagree"], shares["agree"]]
    )
    assert fit.n_params == 2 + 3 + 1


@pytest.mark.slow
def test_independent_picks_its_columns_by_name(answers):
    table = answers[0].assign(size=np.random.default_rng(0).normal(size=500))
    model = lk.Mixture(lk.Independent({"size": lk.Gaussian(), ("q", "p"): lk.Categorical()}), 1)
    fit = lk.fit(model, table)
    apart = lk.fit(lk.GaussianMixture(1), table["size"]), lk.fit(lk.Mixture(lk.Categorical(), 1), table[["p", "q"]])
    assert fit.log_likelihood == pytest.approx(sum(part.log_likelihood for part in apart))
    assert (fit.columns, fit.n_params) == (("size", "q", "p"), 6)
    assert "sd size" in repr(fit) and "q+p.probabilities p unsure" in repr(fit)
    with pytest.raises(ValueError, match="0 families for column 'r'"):
        lk.fit(model, table, columns=["size", "p", "q", "r"])
    with pytest.raises(ValueError, match="different columns"):
        lk.select([model, lk.Mixture(lk.Categorical(), 1)], table)


def test_a_model_with_more_parameters_than_outcomes_says_so():
    x = known("bernoulli").sample(300)[0][:, :2]
    assert "not identified" in lk.fit(lk.Mixture(lk.Bernoulli(), 2), x).message


@pytest.mark.slow
def test_repeated_rows_are_fitted_once_with_the_same_answer():
    truth = known("bernoulli")
    x = truth.sample(50_000)[0]
    fit = lk.fit(truth.model, x)
    assert (fit.search.n_rows, fit.n_obs) == (16, 50_000)
    assert fit.log_likelihood == pytest.approx(lk.fit(truth.model, x, init=truth).log_likelihood, abs=0.01)


@pytest.mark.slow
def test_student_t_shrugs_off_wild_rows_and_copes_with_light_tails():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(0, 1, (200, 2)), rng.normal(6, 1, (100, 2))]
    light = lk.fit(lk.Mixture(lk.StudentT(), 2), x)
    assert light.converged and light.log_likelihood > lk.fit(lk.GaussianMixture(2), x).log_likelihood - 0.1
    wild = lk.fit(lk.Mixture(lk.StudentT(), 2), np.r_[x, [[1e6, -1e6], [-300, 50]]])
    np.testing.assert_allclose(wild.estimates["means"], [[0, 0], [6, 6]], atol=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("family", [lk.Gamma(), lk.VonMises(), lk.StudentT()], ids=repr)
def test_a_component_on_tied_values_is_collapsed(family):
    x = np.r_[np.full(60, 2.5), np.random.default_rng(0).uniform(0.5, 1.5, 60)]
    with pytest.warns(lk.FitWarning, match="collapsed"):
        assert lk.fit(lk.Mixture(family, 2), x, init=np.arange(120) // 60).status == "collapsed"


def test_a_start_with_another_alphabet_is_refused():
    fit = lk.fit(lk.Mixture(lk.Categorical(), 1), list("ACGTTA"))
    with pytest.raises(ValueError, match=r"init has the alphabet \(A, C, G, T\)"):
        lk.fit(lk.Mixture(lk.Categorical("GTAC"), 1), list("ACGTTA"), init=fit)


def test_labels_that_look_alike_are_not_split_unasked():
    assert lk.fit(lk.Mixture(lk.Categorical(), 1), ["caf\u00e9", "cafe\u0301", "a", "A"]).alphabets == (
        ("A", "a", "caf\u00e9"),
    )
    for other in ("UP", "up.", "\uff55\uff50"):
        with pytest.raises(ValueError, match="in row 2, column 0 looks like 'up'"):
            lk.fit(lk.Mixture(lk.Categorical(), 1), ["up", "down", other])
