"""Families and a latent structure that are written with public names only, each against an independent answer."""

import itertools

import numpy as np
import pytest
from item_response import GradedResponse, TwoParameter
from scipy import optimize, stats
from scipy.special import expit, logsumexp
from skew_normal import SkewNormal
from support import same_partition
from von_mises_fisher import VonMisesFisher

import latentkit as lk

pytestmark = pytest.mark.slow

# Section 6 of the Law School Admission Test (Bock and Lieberman, 1970): the count of each pattern, from 00000 up.
LSAT = [3, 6, 2, 11, 1, 1, 3, 4, 1, 8, 0, 16, 0, 3, 2, 15]
LSAT += [10, 29, 14, 81, 3, 28, 15, 80, 16, 56, 21, 173, 11, 61, 28, 298]
PATTERNS = np.array(list(itertools.product([0, 1], repeat=5)))


def test_a_mixture_of_skew_normals_finds_scipys_optimum(rng):
    x = np.r_[stats.skewnorm(4, 0, 1).rvs(600, rng), stats.skewnorm(-3, 9, 2).rvs(400, rng)]

    def loss(free):
        log_proportions = np.log([expit(free[0]), expit(-free[0])])
        densities = stats.skewnorm.logpdf(x[:, None], free[1:3], free[3:5], free[5:7])
        return -logsumexp(log_proportions + densities, axis=1).sum()

    best = optimize.minimize(loss, [0.4, 4, -3, 0, 9, 1, 2])
    choice = lk.select([lk.Mixture(SkewNormal(), k) for k in (1, 2)], x)
    fit = choice.best
    assert (fit.n_params, fit.converged) == (7, True) and fit.log_likelihood == pytest.approx(-best.fun, abs=1e-4)
    found = np.concatenate([fit.estimates[name][:, 0] for name in ("shapes", "locations", "scales")])
    np.testing.assert_allclose(found, best.x[1:], rtol=2e-3, atol=1e-3)
    lk.testing.check_model(fit.model, x)


@pytest.mark.parametrize("d", [2, 3, 40])
def test_the_von_mises_fisher_density_is_scipys(d, rng):
    direction = stats.uniform_direction(d).rvs(random_state=rng)
    for concentration in (0.01, 5, 300, 1e5):
        x = stats.vonmises_fisher(direction, concentration).rvs(4, random_state=rng)
        estimates = {"proportions": [1], "directions": [direction], "concentrations": [concentration]}
        found = lk.from_estimates(lk.Mixture(VonMisesFisher(), 1), estimates).log_prob(x)
        np.testing.assert_allclose(found, stats.vonmises_fisher(direction, concentration).logpdf(x), rtol=1e-8)


def test_far_directions_get_scipys_estimates_in_a_mixture_and_in_a_chain(rng):
    parts = [
        stats.vonmises_fisher(mu, kappa).rvs(n, rng)
        for mu, kappa, n in [([0, 0, 1], 60, 120), ([0.6, 0, -0.8], 25, 80)]
    ]
    x, labels = np.vstack(parts), np.repeat([0, 1], [120, 80])
    directions, concentrations = zip(*map(stats.vonmises_fisher.fit, parts), strict=True)
    for model, n_params in [(lk.Mixture(VonMisesFisher(), 2), 7), (lk.HMM(VonMisesFisher(), 2), 9)]:
        fit = lk.fit(model, x)
        assert fit.n_params == n_params and same_partition(fit.predict(x), labels)
        np.testing.assert_allclose(fit.estimates["directions"], directions, atol=1e-7)
        np.testing.assert_allclose(fit.estimates["concentrations"], concentrations, rtol=1e-6)
    lk.testing.check_model(lk.Mixture(VonMisesFisher(), 2), x)
    with pytest.raises(ValueError, match="row 0 does not have length 1"):
        lk.fit(model, 2 * x)
    with pytest.raises(ValueError, match="directions must have length 1"):
        lk.from_estimates(model, fit.estimates | {"directions": np.ones((2, 3))})


def graded_log_prob(discriminations, thresholds, x):
    """Of each row, by the trapezoid rule on a fine grid. NaN is an item that was not answered."""
    grid = np.linspace(-8, 8, 161)
    above = expit(discriminations[:, None, None] * grid[None, None] - thresholds[:, :, None])
    probabilities = -np.diff(above, axis=1, prepend=1, append=0)  # items by answers by abilities
    own = probabilities[np.arange(x.shape[1]), np.nan_to_num(x).astype(int)]
    return np.log(np.where(np.isnan(x)[..., None], 1, own).prod(axis=1) @ stats.norm.pdf(grid) * 0.1)


def test_the_two_parameter_model_on_the_law_school_test(tmp_path):
    def loss(free):
        return -graded_log_prob(free[:5], free[5:, None], PATTERNS) @ LSAT

    best = optimize.minimize(loss, np.ones(10), jac="3-point")
    fit = lk.fit(TwoParameter(), PATTERNS, weights=LSAT)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-4) and (fit.n_params, fit.n_obs) == (10, 1000)
    np.testing.assert_allclose(
        np.r_[fit.estimates["discriminations"], fit.estimates["thresholds"][:, 0]], best.x, atol=2e-3
    )

    # R's ltm package reports these.
    assert fit.log_likelihood == pytest.approx(-2466.653, abs=1e-3)
    np.testing.assert_allclose(fit.estimates["discriminations"], [0.825, 0.723, 0.890, 0.689, 0.657], atol=2e-3)

    steps = 1e-3 * np.eye(10)
    differences = [
        [loss(best.x + a + b) - loss(best.x + a - b) - loss(best.x - a + b) + loss(best.x - a - b) for a in steps]
        for b in steps
    ]
    wanted = np.sqrt(np.diag(np.linalg.inv(np.array(differences) / 4e-6)))
    errors = fit.standard_errors(PATTERNS, weights=LSAT)
    np.testing.assert_allclose(np.r_[errors["discriminations"], errors["thresholds"][:, 0]], wanted, rtol=5e-3)

    abilities = fit.posterior(PATTERNS) @ fit.model.latent.nodes
    assert abilities.argmin() == 0 and abilities.argmax() == 31
    fit.save(tmp_path / "items.npz")
    np.testing.assert_array_equal(
        lk.load(tmp_path / "items.npz", model=TwoParameter()).log_prob(PATTERNS), fit.log_prob(PATTERNS)
    )


def test_the_graded_model_with_unanswered_items(rng):
    estimates = {"discriminations": [0.8, 1.2, 1.6, 1.0], "thresholds": [[-1, 1], [-2, 0], [0, 1.5], [-0.5, 0.5]]}
    x = lk.from_estimates(GradedResponse(3), estimates).sample(600)[0]
    lk.testing.check_model(GradedResponse(3), x)
    x[rng.random(x.shape) < 0.1] = np.nan

    def loss(free):
        return -graded_log_prob(free[:4], free[4:].reshape(4, 2), x).sum()

    start = np.r_[estimates["discriminations"], np.ravel(estimates["thresholds"])]
    best, fit = optimize.minimize(loss, start, method="L-BFGS-B", tol=1e-12), lk.fit(GradedResponse(3), x)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-3) and fit.n_params == 12
    np.testing.assert_allclose(
        np.r_[fit.estimates["discriminations"], fit.estimates["thresholds"].ravel()], best.x, atol=5e-3
    )
    assert np.isin(fit.impute(x, draws=1)[0], [0, 1, 2]).all()
    with pytest.raises(ValueError, match="thresholds must be in rising order"):
        lk.from_estimates(GradedResponse(3), estimates | {"thresholds": [[1, -1]] * 4})
    with pytest.raises(ValueError, match="from 0 to 1"):
        lk.fit(TwoParameter(), x)
