"""Distributions, `solve`, and the help that authors of models get."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy import special
from scipy import stats as scipy_stats
from support import assert_same_estimates, blobs, em
from test_families import CASES, known

import latentkit as lk
from latentkit._compile.runtime import compiled

X, LABELS = blobs(300, 2, 2, apart=4.0)
COUNTS = np.random.default_rng(0).poisson(np.where(np.arange(300) // 30 % 2, 9, 2))[:, None]


class Poisson(lk.Distribution):
    def log_prob(self, rate, x):
        return stats.poisson.logpmf(x, rate).sum()

    def statistics(self, x):
        return x

    def from_mean(self, mean):
        return mean


class Normal(lk.Distribution):
    def log_prob(self, params, x):
        return stats.multivariate_normal.logpdf(x, params["means"], params["covariances"])

    def statistics(self, x):
        return x, jnp.outer(x, x)

    def from_mean(self, mean):
        return {"means": mean[0], "covariances": mean[1] - jnp.outer(mean[0], mean[0])}


class NumericalNormal(lk.Distribution):
    constraints = {"covariances": "positive definite"}  # noqa: RUF012
    log_prob = Normal.log_prob

    def start(self, x):
        return {"means": x.mean(axis=0), "covariances": jnp.cov(x.T)}


class Answers(lk.Distribution):
    constraints = {"first": "simplex", "second": "unit"}  # noqa: RUF012

    def log_prob(self, params, x):
        return jnp.log(params["first"][x[0].astype(int)]) + stats.bernoulli.logpmf(x[1], params["second"])

    def start(self, x):
        return {"first": jnp.ones(3) / 3, "second": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [lk.Mixture, lk.HMM, lk.MixtureOfExperts])
@pytest.mark.parametrize(
    ("own", "built_in", "x"),
    [(Poisson(), lk.Poisson(), COUNTS), (NumericalNormal(), lk.Gaussian(), X)],
    ids=["closed", "numerical"],
)
@pytest.mark.matrix(every=4)
def test_a_distribution_equals_the_built_in_family_in_every_model(kind, own, built_in, x):
    keywords = {"n_starts": 4, "covariates": np.sin(np.arange(300) / 10) if kind is lk.MixtureOfExperts else None}
    ours, theirs = (lk.fit(kind(family, 2), x, **keywords) for family in (own, built_in))
    assert ours.converged and (np.diff(ours.history) > -1e-9).all()
    assert ours.bic == pytest.approx(theirs.bic, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("own", [Normal(), NumericalNormal()], ids=repr)
def test_a_symmetric_matrix_is_counted_once_and_the_fit_is_saved(own, tmp_path):
    model = lk.Mixture(own, 2)
    fit, built_in = lk.fit(model, X * [1, 1e4], n_starts=4), lk.fit(lk.GaussianMixture(2), X * [1, 1e4])
    assert fit.n_params == built_in.n_params
    assert_same_estimates(fit.estimates, built_in.estimates, 1e-4)
    fit.save(tmp_path / "fit.npz")
    np.testing.assert_array_equal(lk.load(tmp_path / "fit.npz", model=model).log_prob(X), fit.log_prob(X))
    with pytest.raises(ValueError, match="but the model passed"):
        lk.load(tmp_path / "fit.npz", model=lk.Mixture(Poisson(), 2))


@pytest.mark.slow
def test_simplex_and_unit_constraints():
    x = np.c_[np.arange(100) % 7 % 3, np.arange(100) < 30]
    fit = lk.fit(lk.Mixture(Answers(), 1), x)
    np.testing.assert_allclose(fit.estimates["first"][0], np.bincount(x[:, 0]) / 100, atol=1e-6)
    assert (fit.estimates["second"][0], fit.n_params) == (pytest.approx(0.3, abs=1e-6), 3)
    with pytest.raises(ValueError, match="second must be from 0 to 1"):
        lk.from_estimates(fit.model, {**fit.estimates, "second": [1.2]}, columns=2)


@pytest.mark.slow
def test_solve_under_jit_and_vmap_equals_fit():
    model, batches = lk.GaussianMixture(2), np.stack([blobs(200, 2, 2, seed=seed)[0] for seed in range(3)])
    start = em(model, batches[0], blobs(200, 2, 2)[1], 1)
    with jax.enable_x64(True):
        solutions = jax.jit(jax.vmap(lambda x: lk.solve(model, start.params, lk.Batch.of(x), tol=1e-9)))(batches)
    assert np.all(solutions.converged)
    np.testing.assert_allclose(solutions.objective, [lk.fit(model, x, init=start).log_likelihood for x in batches])
    narrow = jax.jit(lambda x: lk.solve(model, model.init(jax.random.key(0), lk.Batch.of(x)), x))(batches[0])
    assert narrow.converged and narrow.objective == pytest.approx(np.asarray(solutions.objective)[0], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("model", [lk.GaussianMixture(2), lk.HMM(lk.Gaussian("diag"), 2)], ids=repr)
@pytest.mark.matrix(every=2)
def test_solve_at_a_fixed_length_has_a_gradient(model):
    start = em(model, X, LABELS, 1)

    def result(scale):
        solution = lk.solve(model, start.params, scale * X, max_passes=5, tol=0)
        return solution.objective + solution.params.family.means.sum(), solution.n_passes

    with jax.enable_x64(True):
        function = jax.jit(jax.value_and_grad(result, has_aux=True))
        (value, passes), slope = function(1.2)
        difference = (function(1.2 + 1e-6)[0][0] - function(1.2 - 1e-6)[0][0]) / 2e-6
        assert (int(passes), float(slope)) == (5, pytest.approx(float(difference), rel=1e-6))
    five = em(model, 1.2 * X, start, 5)
    assert float(np.asarray(value)) == pytest.approx(five.log_likelihood + five.estimates["means"].sum())


class Student(lk.Model):
    """A t with four degrees of freedom, in which a mistake can be planted."""

    mistake: str = ""

    def init(self, key, batch):
        return {"location": batch.x.mean(), "variance": batch.x.var()}

    def log_prob(self, params, batch):
        return stats.t.logpdf(batch.x[:, 0], 4, params["location"], params["variance"] ** 0.5)

    def e_step(self, params, batch):
        w, offsets = batch.weights, batch.x[:, 0] - params["location"]
        if self.mistake == "numpy":
            offsets = np.asarray(offsets)
        if self.mistake == "if" and params["variance"] < 0:
            offsets = -offsets
        u = 5 / (4 + offsets**2 / params["variance"])
        sums = {"n": w.sum(), "u": w @ u, "first": (w * u) @ offsets, "second": (w * u) @ offsets**2}
        sums |= {
            "forgotten weight": {"second": u @ offsets**2},
            "mean for a sum": {"first": sums["first"] / w.sum()},
            "squared weight": {"u": w**2 @ u},
        }.get(self.mistake, {})
        return sums, w @ self.log_prob(params, batch)

    def m_step(self, params, sums):
        shift, variance = sums["first"] / sums["u"], (sums["second"] - sums["first"] ** 2 / sums["u"]) / sums["n"]
        right = {"location": params["location"] + shift, "variance": variance}
        return right | {
            "wrong formula": {"variance": variance**0.5},
            "stuck": {"location": params["location"], "variance": sums["second"] / sums["n"]},
            "shape": {"variance": variance[None]},
            "never updated": {"variance": params["variance"]},
        }.get(self.mistake, {})

    def sample(self, params, rng, n):
        spread = params["variance"] ** (1 if self.mistake == "sample" else 0.5)
        return params["location"] + spread * rng.standard_t(4, (n, 1)), np.zeros(n)


HEAVY = 3 + 4 * np.random.default_rng(0).standard_t(4, 300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("forgotten weight", r"weight zero change nothing: stats\['second'\].*batch.weights"),
        ("mean for a sum", r"blocks add up: stats\['first'\].*not a mean"),
        ("squared weight", r"weight of 2 equals a repeated row: stats\['u'\]"),
        ("wrong formula", r"every step ascends.*params\['variance'\]"),
        ("stuck", r"zero gradient.*params\['location'\]"),
        ("never updated", r"zero gradient.*params\['variance'\]"),
        ("shape", r"shapes and dtypes are stable: params\['variance'\]"),
        ("sample", r"samples agree with the density.*params\['variance'\]"),
    ],
)
def test_planted_mistakes_are_caught(mistake, message):
    with pytest.raises(AssertionError, match=message):
        lk.testing.check_model(Student(mistake), HEAVY)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("forgotten weight", r"stats\['second'\] does not use batch.weights"),
        ("mean for a sum", r"stats\['first'\] does not use batch.weights"),
        ("numpy", r"Student.e_step \(.*test_authoring.py, line \d+\) passes a traced value to NumPy"),
        ("if", "Student.e_step .* Python if"),
        ("shape", "Student.m_step changed the parameters' shapes"),
    ],
)
def test_a_fit_refuses_the_usual_slips(mistake, message):
    with pytest.raises(ValueError, match=message):
        lk.fit(Student(mistake), HEAVY)


def test_stepping_through_needs_no_compilation():
    lk.testing.check_model(Student(), HEAVY)
    passes = list(itertools.islice(lk.testing.step_through(Student("if"), HEAVY), 4))
    assert passes[-1].objective == pytest.approx(em(Student(), HEAVY, passes[0].params, 3).objective)


WIDE = np.c_[X, X @ np.ones((2, 3)) + np.random.default_rng(0).normal(size=(300, 3))]
BUILT_IN = [
    *((lk.GaussianMixture(2, code), X, {}) for code in ("full", "VEI", "EVE")),
    *((known(name).model, known(name).sample(300)[0], {}) for name in CASES),
    (lk.KMeans(2), X, {}),
    (lk.SoftKMeans(2), X, {}),
    (lk.HMM(lk.Poisson(), 2), COUNTS, {}),
    (lk.HMM(lk.Poisson(), 2, initial="stationary"), COUNTS, {"lengths": [30] * 10}),
    (lk.HMM(lk.Poisson(), 2, gate=lk.SoftmaxGate()), COUNTS, {"covariates": X}),
    (lk.HMM(lk.GaussianMixture(2), 2), COUNTS + X[:, :1], {}),
    (lk.MixtureOfExperts(lk.LinearRegression(), 2), X[:, 0], {"covariates": X[:, 1]}),
    (lk.Mixture(lk.PoissonRegression(), 2), COUNTS, {"covariates": X}),
    (lk.Mixture(lk.LogisticRegression(), 2), COUNTS, {"covariates": X, "extras": {"trials": 30}}),
    (lk.FactorAnalysis(1), WIDE, {}),
    (lk.Mixture(lk.FactorAnalysis(1), 2), WIDE, {}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "data", "keywords"), BUILT_IN, ids=[repr(case[0]) for case in BUILT_IN])
@pytest.mark.matrix(every=4)
def test_built_in_models_obey_the_laws(model, data, keywords):
    assert lk.testing.check_model(model, data, **keywords) is None


def test_rewritten_functions_keep_their_values_and_their_edges():
    x = np.r_[np.geomspace(1e-300, 1e290, 300), np.linspace(0.01, 30, 300)]
    edges = np.r_[x, -np.geomspace(1e-300, 0.999, 99), 0, -1, -2.5, np.inf, np.nan]
    for ours, theirs in [(jnp.log, np.log), (jnp.log1p, np.log1p), (jax.lax.lgamma, special.gammaln)]:
        for values in (x, edges):
            with np.errstate(all="ignore"):
                wanted = theirs(values)
            np.testing.assert_allclose(
                compiled(ours)(values), wanted, rtol=1e-13, atol=2e-14 * (theirs is special.gammaln)
            )


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["wide", "sparse"])
def test_a_closed_form_is_counted_and_fitted_where_a_sample_does_not_show_every_column(shape):
    rng = np.random.default_rng(0)
    x = rng.poisson(5, (40, 100)) if shape == "wide" else rng.poisson(np.r_[[4] * 3, [0.0004] * 7], (20_000, 10))
    fit = lk.fit(lk.Mixture(Poisson(), 1), x)
    assert fit.n_params == x.shape[1]
    np.testing.assert_allclose(fit.estimates["params"][0], x.mean(axis=0))


class Shifted(lk.Distribution):
    """Laplace has a kink at its location, and gamma has no density below it."""

    kind: str
    constraints = {"scale": "positive"}  # noqa: RUF012

    def log_prob(self, params, x):
        arguments = (3,) * (self.kind == "gamma")
        return getattr(stats, self.kind).logpdf(x, *arguments, params["location"], params["scale"]).sum()

    def start(self, x):
        return {"location": x.min() - 1, "scale": x.std()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["laplace", "gamma"])
def test_a_density_with_a_kink_or_an_edge(kind):
    x, peer = 5 + np.random.default_rng(0).gamma(3, 2, 500), getattr(scipy_stats, kind)
    best = peer.logpdf(x, *peer.fit(x, **({"f0": 3} if kind == "gamma" else {}))).sum()
    assert lk.fit(lk.Mixture(Shifted(kind), 1), x).log_likelihood == pytest.approx(best, abs=0.01)


@pytest.mark.slow
def test_whole_numbers_are_taken_as_floats():
    solution = lk.solve(Student(), {"location": 0, "variance": 1}, COUNTS)
    assert solution.params["location"] == pytest.approx(lk.fit(Student(), COUNTS).estimates["location"], abs=0.01)
    assert np.isfinite(next(lk.testing.step_through(lk.Mixture(Poisson(), 1), COUNTS)).objective)


class Rayleigh(lk.Distribution):
    def log_prob(self, scale, x):
        return jnp.sum(jnp.log(x / scale**2) - x**2 / (2 * scale**2))

    def statistics(self, x):
        return x**2

    def from_mean(self, mean):
        return jnp.sqrt(mean / 2)

    def moments(self, scale):
        return scale * np.sqrt(np.pi / 2), (2 - np.pi / 2) * scale**2


SPEEDS = np.random.default_rng(0).rayleigh(np.repeat([1.0, 6.0], 150))


def test_a_distribution_with_moments_imputes():
    fit = lk.fit(lk.Mixture(Rayleigh(), 2), SPEEDS, n_starts=1)
    assert fit.impute(np.array([1, np.nan])) == pytest.approx(
        [1, fit.estimates["proportions"] @ fit.params.family[:, 0] * np.sqrt(np.pi / 2)]
    )


def test_a_row_outside_the_support_is_named():
    class Inverse(Rayleigh):
        def statistics(self, x):
            return 1 / x

    x = np.r_[SPEEDS, 0]
    with pytest.raises(ValueError, match=r"No component can give row 300 \(0.0\)"):
        lk.fit(lk.Mixture(Rayleigh(), 2), x, n_starts=1)
    with pytest.raises(AssertionError, match="some row has no probability"):
        lk.testing.check_model(lk.Mixture(Rayleigh(), 2), x)
    with pytest.raises(ValueError, match=r"statistics is not finite for the row \(0.0\)"):
        lk.fit(lk.Mixture(Inverse(), 2), x)
