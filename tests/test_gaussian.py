"""Laws of the Gaussian family, and answers from SciPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm
from sklearn.mixture import GaussianMixture
from support import assert_same_estimates, blobs, em, log_joint, log_likelihood

import latentkit as lk
from latentkit.families.gaussian import forms

X, LABELS = blobs(240, 3, 3, apart=3)


def loss(covariances, x, labels):
    """What the M-step minimises for a hard partition."""
    scatters = [np.cov(x[labels == k].T, bias=True) for k in range(len(covariances))]
    parts = zip(np.bincount(labels), scatters, covariances, strict=True)
    return sum(n * (np.linalg.slogdet(c)[1] + np.trace(np.linalg.solve(c, s))) for n, s, c in parts)


def nudged(covariances, code, rng):
    """Covariances a small random step away, within the structure."""
    k, d, _ = covariances.shape

    def draw(letter, *shape):
        return np.broadcast_to(
            1e-3 * (letter != "I") * rng.standard_normal((k if letter == "V" else 1, *shape)), (k, *shape)
        )

    blend = covariances if code[2] == "V" else covariances[:1] + np.pi * covariances[1:2]
    axes = np.eye(d)[None] if code[2] == "I" else np.linalg.eigh(blend)[1]
    values = np.diagonal(axes.mT @ covariances @ axes, axis1=1, axis2=2)
    shape, turn = draw(code[1], d), draw(code[2], d, d)
    values = values * np.exp(draw(code[0], 1) + shape - shape.mean(axis=1, keepdims=True))
    axes = axes @ expm(turn - turn.mT)
    return axes * values[:, None] @ axes.mT


@pytest.mark.slow
@pytest.mark.parametrize("code", lk.COVARIANCES)
def test_structure(code):
    """The M-step has the structure and is a minimum within it; every pass ascends; weights are repeats."""
    model, rng = lk.GaussianMixture(3, code), np.random.default_rng(0)
    first = em(model, X, LABELS, 1)
    covariances = lk.from_estimates(model, first.estimates).estimates["covariances"]  # refuses a broken structure
    best = loss(covariances, X, LABELS)
    assert all(loss(nudged(covariances, code, rng), X, LABELS) > best for _ in range(50))
    assert first.log_likelihood == pytest.approx(log_likelihood(first.estimates, X), rel=1e-12)

    shuffled = rng.permutation(LABELS)
    assert np.diff(em(model, X, shuffled, 60).history).min() > -1e-9

    weights = rng.integers(0, 3, len(X))
    repeated = em(model, X.repeat(weights, axis=0), LABELS.repeat(weights), 5)
    weighted = em(model, X, LABELS, 5, weights=weights)
    assert_same_estimates(weighted.estimates, repeated.estimates, 1e-6)
    assert weighted.bic == pytest.approx(repeated.bic, abs=1e-5)


@pytest.mark.slow
def test_a_sweep_shares_programs_and_gives_the_same_answers(compilations):
    models = [lk.GaussianMixture(3, code) for code in lk.COVARIANCES]
    choice = lk.select(models, X, init=LABELS)
    assert compilations.count("jit(_burst)") <= 2
    for model, fit in zip(models, choice.fits, strict=True):
        assert fit.log_likelihood == pytest.approx(lk.fit(model, X, init=LABELS).log_likelihood, abs=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("covariance", "n", "d"),
    [("full", 70_001, 3), ("full", 3_000, 40), ("tied", 3_000, 40), ("diag", 900, 300), ("spherical", 500, 1)],
)
@pytest.mark.matrix(every=2)
def test_passes_equal_scikit_learns(covariance, n, d):
    x, _ = blobs(n, d, 3, apart=3)
    start = {"proportions": np.ones(3) / 3, "means": x[:3], "covariances": np.tile(50 * np.eye(d), (3, 1, 1))}
    precisions = {
        "full": np.eye(d) * np.ones((3, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((3, d)),
        "spherical": np.ones(3),
    }
    settings = {"weights_init": np.ones(3) / 3, "means_init": x[:3], "precisions_init": precisions[covariance] / 50}
    peer = GaussianMixture(3, covariance_type=covariance, reg_covar=0, tol=0, max_iter=4, **settings).fit(x)
    fit = em(lk.GaussianMixture(3, covariance), x, start, 4)
    np.testing.assert_allclose(fit.estimates["means"], peer.means_, atol=1e-9)
    np.testing.assert_allclose(fit.log_prob(x), peer.score_samples(x), rtol=1e-9)
    np.testing.assert_allclose(fit.posterior(x), peer.predict_proba(x), atol=1e-8)
    assert fit.log_likelihood == pytest.approx(peer.score(x) * n, rel=1e-11)


@pytest.mark.parametrize("form", [forms.Centred, forms.Banded, forms.ExpandedFull, forms.ExpandedDiagonal, forms.Tied])
@pytest.mark.parametrize(
    ("dtype", "aparts", "error"), [("float64", [3, 500, 1e7], 1e-7), ("float32", [3, 50, 1e3], 3e-3)]
)
def test_every_form_is_accurate_near_and_far(form, dtype, aparts, error):
    @jax.jit
    def compute(params, x, resp):
        chosen = form(params, x.dtype)
        return chosen.log_prob(x), chosen.moments(chosen.statistics(x, resp))

    labels, aligned = np.arange(200) % 2, form is forms.ExpandedDiagonal
    covariance = np.diag([1.0, 2]) if aligned else np.array([[1, 0.6], [0.6, 2]])
    whitener = np.linalg.inv(np.linalg.cholesky(covariance))
    for apart in aparts:
        means = np.array([[0.1, 0.2], [apart, apart]])
        x = (np.random.default_rng(0).standard_normal((200, 2)) + means[labels]).astype(dtype)
        params = forms.GaussianParams(means, np.array([np.diag(whitener) if aligned else whitener] * 2))
        with jax.enable_x64(True):
            log_prob, (_, mass, first, second) = jax.tree.map(
                np.asarray, compute(params, x, np.eye(2, dtype=dtype)[labels].T)
            )
        wanted = log_joint({"proportions": [1, 1], "means": means, "covariances": [covariance] * 2}, x).T
        np.testing.assert_allclose(log_prob, wanted, rtol=error / 100, atol=error)
        scatter = sum(np.cov(x[labels == k].T.astype(float), bias=True) for k in (0, 1))
        shift = first / mass[:, None]
        if aligned:
            np.testing.assert_allclose((second / 100 - shift**2).sum(0), np.diag(scatter), atol=error)
        else:
            np.testing.assert_allclose((second / 100 - shift[:, None] * shift[..., None]).sum(0), scatter, atol=error)


@pytest.mark.parametrize("code", ["VVV", "VEE", "VEI"])
def test_units_and_origin_change_only_the_units(code):
    units, origin = np.array([1e-7, 1, 1e9]), np.array([0, 1e5, 0])
    plain, scaled = (lk.fit(lk.GaussianMixture(3, code), x) for x in (X, X * units + origin))
    assert scaled.log_likelihood == pytest.approx(plain.log_likelihood - len(X) * np.log(units).sum(), abs=1e-5)
    np.testing.assert_allclose((scaled.estimates["means"] - origin) / units, plain.estimates["means"], atol=1e-3)


@pytest.mark.slow
def test_float32_reaches_the_float64_answer():
    x, _ = blobs(200_000, 3, 3, apart=4)
    single, double = (lk.fit(lk.GaussianMixture(3), x, dtype=dtype) for dtype in ("float32", "float64"))
    assert log_likelihood(single.estimates, x) == pytest.approx(double.log_likelihood, abs=0.05)
    assert single.log_likelihood == pytest.approx(double.log_likelihood, abs=0.2)
    assert single.posterior(x[:5]).dtype == np.float32


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_samples_have_the_models_moments(covariance):
    fit = em(lk.GaussianMixture(3, covariance), X, LABELS, 1)
    x, labels = fit.sample(200_000)
    np.testing.assert_allclose(np.bincount(labels) / len(x), fit.estimates["proportions"], atol=0.005)
    for k in range(3):
        np.testing.assert_allclose(x[labels == k].mean(axis=0), fit.estimates["means"][k], atol=0.03)
        np.testing.assert_allclose(np.cov(x[labels == k].T), fit.estimates["covariances"][k], atol=0.05)


@pytest.mark.slow
def test_methods_work_under_a_users_float32_jit():
    x, labels = blobs(300, 2, 2, apart=2_000)
    model, batch = lk.GaussianMixture(2), lk.Batch(jnp.asarray(x), jnp.ones(300))

    @jax.jit
    def step(params):
        stats, objective = model.e_step(params, batch)
        return model.m_step(params, stats), objective

    params, objective = model.init(jax.random.key(0), batch), None
    for _ in range(30):
        params, objective = step(params)
    assert objective.dtype == jnp.float32
    assert objective == pytest.approx(em(model, x, labels, 1).log_likelihood, abs=0.02)
