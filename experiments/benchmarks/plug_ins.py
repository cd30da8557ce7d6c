"""Models as a user writes them, against the built-in ones, plain NumPy and a loop over scikit-learn."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from measure import duration, header, per_pass, row, timed, times
from scipy import special
from sklearn.mixture import GaussianMixture

import latentkit as lk


class PoissonDensity(lk.Distribution):
    constraints = {"rates": "positive"}  # noqa: RUF012

    def log_prob(self, params: Any, x: Any) -> Any:
        return stats.poisson.logpmf(x, params["rates"]).sum()

    def start(self, x: Any) -> Any:
        return {"rates": x.mean(axis=0)}


class NormalDensity(lk.Distribution):
    constraints = {"variances": "positive"}  # noqa: RUF012

    def log_prob(self, params: Any, x: Any) -> Any:
        return stats.norm.logpdf(x, params["means"], jnp.sqrt(params["variances"])).sum()

    def start(self, x: Any) -> Any:
        return {"means": x.mean(axis=0), "variances": x.var(axis=0)}


class Poisson(PoissonDensity):
    def statistics(self, x: Any) -> Any:
        return x

    def from_mean(self, mean: Any) -> Any:
        return {"rates": mean}


class Normal(NormalDensity):
    def statistics(self, x: Any) -> Any:
        return x, x**2

    def from_mean(self, mean: Any) -> Any:
        return {"means": mean[0], "variances": mean[1] - mean[0] ** 2}


def numpy_pass(x: np.ndarray, estimates: dict[str, np.ndarray]) -> Any:
    """The same EM, with matrix products."""
    if "rates" in estimates:
        rates = estimates["rates"]
        log_joint = x @ np.log(rates).T - rates.sum(axis=1) - special.gammaln(x + 1).sum(axis=1, keepdims=True)
    else:
        means, variances = estimates["means"], estimates["variances"]
        constant = (means**2 / variances + np.log(2 * np.pi * variances)).sum(axis=1)
        log_joint = x @ (means / variances).T - (x**2 @ (1 / variances).T + constant) / 2
    log_joint += np.log(estimates["proportions"])
    top = log_joint.max(axis=1, keepdims=True)
    resp = np.exp(log_joint - top)
    totals = resp.sum(axis=1, keepdims=True)
    resp /= totals
    return (np.log(totals) + top).sum(), resp.sum(axis=0), resp.T @ x, "rates" in estimates or resp.T @ x**2


def distributions(seed: int) -> None:
    columns = "Own pass", "Built-in", "Over the built-in", "NumPy", "Faster by", "Default fit", "From the density alone"
    header("A user's Distribution on a million rows", "Family, columns, K", *columns, "Over", "Log-likelihood gained")
    rng = np.random.default_rng(seed)
    for d, k in [(1, 3), (4, 5), (8, 4)]:
        labels = rng.integers(k, size=10**6)
        counts = rng.poisson((3 + rng.permuted(np.tile(12.0 * np.arange(k)[:, None], d), axis=0))[labels]).astype(float)
        values = rng.standard_normal((10**6, d)) + 4 * rng.permuted(np.tile(np.arange(k)[:, None], d), axis=0)[labels]
        for own, density, built_in, x in [
            (Poisson(), PoissonDensity(), lk.Poisson(), counts),
            (Normal(), NormalDensity(), lk.Gaussian("diag"), values),
        ]:

            def passes(count: int, family: Any, x: np.ndarray = x, k: int = k, labels: np.ndarray = labels) -> lk.Fit:
                return lk.fit(lk.Mixture(family, k), x, init=labels, algorithm=lk.EM(), tol=0, max_passes=count)

            ours, theirs = (per_pass(partial(passes, family=family), most=10) for family in (own, built_in))
            plain = timed(partial(numpy_pass, x, passes(1, own).estimates))[0]
            (closed, fit), (numerical, other) = (
                timed(partial(lk.fit, lk.Mixture(f, k), x), 2, 20) for f in (own, density)
            )
            cells = duration(ours), duration(theirs), times(ours / theirs), duration(plain), times(plain / ours)
            gained = f"{other.log_likelihood - fit.log_likelihood:+.3f}"
            row(
                f"{type(own).__name__}, {d}, {k}",
                *cells,
                duration(closed),
                duration(numerical),
                times(numerical / closed),
                gained,
            )


def many_fits(seed: int) -> None:
    columns = "latentkit", "First call", "scikit-learn", "Faster by", "Mean log-likelihood gained"
    header(
        "10,000 mixtures of 200 rows, K=2, to a gain of 0.0001; scikit-learn's time is from 500 of them",
        "Mapped by",
        *columns,
    )
    rng, model = np.random.default_rng(seed), lk.GaussianMixture(2)
    data = rng.standard_normal((10_000, 200, 2)) + 2.5 * (rng.random((10_000, 200, 1)) < 0.4)
    start = {"proportions": [0.5, 0.5], "means": np.array([[-1.0, 0], [3, 2]]), "covariances": [np.eye(2)] * 2}
    options = {"weights_init": [0.5, 0.5], "means_init": start["means"], "precisions_init": start["covariances"]}
    peer = partial(
        GaussianMixture, 2, tol=1e-4 / 200, max_iter=1000, reg_covar=0, init_params="random_from_data", **options
    )
    theirs, scores = timed(lambda: [200 * peer().fit(x).lower_bound_ for x in data[:500]], 1)
    one = partial(lk.solve, model, lk.from_estimates(model, start).params, tol=1e-4)
    with jax.enable_x64(True):
        for name, mapped in {"lax.map": partial(jax.lax.map, one), "vmap": jax.vmap(one)}.items():
            work = partial(lambda call: np.asarray(call(data).objective), jax.jit(mapped))
            first, (ours, found) = timed(work, 1)[0], timed(work, 2)
            row(
                name,
                duration(ours),
                duration(first),
                duration(20 * theirs),
                times(20 * theirs / ours),
                f"{np.mean(found[:500] - scores):+.0e}",
            )


SECTIONS = [distributions, many_fits]
