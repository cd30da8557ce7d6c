"""The laws of each family, on one small program of its own and with no engine.

The program gives the statistics for any responsibilities, the M-step for any statistics, and the log densities.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from skew_normal import SkewNormal
from weibull import Weibull

import latentkit as lk
from latentkit.extend import Context, as_family, emission
from latentkit.fitting.options import Options

N, K = 90, 2
RNG = np.random.default_rng(0)
Z = np.arange(N) % K
NORMAL = RNG.standard_t(6, (N, 3)) + RNG.normal(size=(N, 1)) + 2 * Z[:, None]
POSITIVE, COUNTS = RNG.gamma(3 + 4 * Z[:, None], size=(N, 2)), RNG.binomial(2, 0.3 + 0.3 * Z[:, None], (N, 2))
COVARIATE = RNG.normal(size=N)


class Case(NamedTuple):
    family: object
    x: np.ndarray
    covariates: np.ndarray | None = None
    missing: bool = True


CASES = [
    *(Case(lk.Gaussian(structure), NORMAL, missing=structure != "VEE") for structure in ("VVV", "EEI", "VEE")),
    Case(lk.StudentT(), NORMAL, missing=False),
    Case(lk.FactorAnalyser(1), NORMAL, missing=False),
    Case(lk.Poisson(), COUNTS),
    Case(lk.Bernoulli(), COUNTS > 0),
    Case(lk.Categorical(), COUNTS),
    Case(lk.Gamma(), POSITIVE),
    Case(lk.VonMises(), NORMAL / 3),
    Case(lk.Independent({0: lk.Gamma(), 1: lk.Poisson()}), np.c_[POSITIVE[:, 0], COUNTS[:, 0]]),
    Case(lk.LinearRegression(), NORMAL[:, :2], COVARIATE, False),
    Case(lk.PoissonRegression(), COUNTS[:, :1], COVARIATE, False),
    Case(lk.LogisticRegression(), COUNTS[:, :1], COVARIATE, False),
    Case(Weibull(), POSITIVE[:, :1], missing=False),
    Case(SkewNormal(), POSITIVE, missing=False),
]


class Trial:
    """A prepared family, a few steps from its start. Its last component is padding, and never has any mass."""

    def __init__(self, case):
        x, model = case.x.astype(float), lk.Mixture(case.family, K)
        x[::7, -1] = np.nan if case.missing else x[::7, -1]
        (data,) = Options.of({"covariates": case.covariates}, [model]).datasets([model], x)
        family = as_family(case.family).prepare(Context(data.schema))
        self.family = family = family.prepare(Context(data.schema, data.summary, None, np.array([1.0, 1.0, 0.0])))
        self.batch, self.resp = lk.Batch.from_rows(data), np.vstack([0.05 + 0.9 * np.eye(K)[Z].T, np.zeros(N)])

        @jax.jit
        def program(params, batch, resp, size):
            stats = emission.statistics(family, params, batch, resp)
            return (
                emission.log_prob(family, params, batch),
                stats,
                family.shorten(params, family.m_step(params, stats), size),
            )

        self.program, self.path = program, [jax.tree.map(np.asarray, family.init(self.batch, K + 1))]
        for size in (0.1, 0.3, 0.5, 1.0, 1.0, 1.0, 1.0):  # a generalised step may overshoot from afar
            self.path.append(self.run(self.path[-1], size=size)[2])
        self.params = self.path[-1]

    def run(self, params, resp=None, batch=None, size=1.0):
        with jax.enable_x64(True):
            found = self.program(params, batch or self.batch, self.resp if resp is None else resp, size)
            return jax.tree.map(np.asarray, found)

    def stats(self, resp=None, batch=None):
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(self.run(self.params, resp, batch)[1])])

    def live(self, params):
        return jax.tree.map(lambda leaf: leaf[:K], params)

    def estimates(self, params):
        return self.family.estimates(self.live(params))


trial_for = functools.cache(lambda i: Trial(CASES[i]))


@pytest.fixture(params=range(len(CASES)), ids=lambda i: repr(CASES[i].family))
def trial(request):
    return trial_for(request.param)


def test_laws(trial):
    """They share a test so that each program is compiled by one worker only."""
    for law in (statistics_are_weighted_sums, steps_ascend, estimates_go_there_and_back, the_count_is_the_rank):
        law(trial)


def statistics_are_weighted_sums(trial):
    resp, rows, close = trial.resp, np.arange(N), functools.partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-9)
    close(trial.stats(resp * (rows < 31)[None]) + trial.stats(resp * (rows >= 31)[None]), trial.stats())
    # Row 1 is replaced by a copy of row 0, and that must equal a weight of 2 for row 0 and of 0 for row 1.
    copied, weights = np.r_[0, 0, rows[2:]], np.r_[2.0, 0.0, np.ones(N - 2)]
    close(trial.stats(resp[:, copied], trial.batch.select(lambda v: v[copied])), trial.stats(resp * weights[None]))
    if (observed := trial.batch.observed) is not None:
        other = trial.batch._replace(x=np.where(observed, trial.batch.x, trial.batch.x.max(axis=0)))
        close(trial.stats(batch=other), trial.stats())
        close(trial.run(trial.params, batch=other)[0], trial.run(trial.params)[0])


def steps_ascend(trial):
    """For given responsibilities, each step raises the weighted log-likelihood, and the padding stays finite."""
    values = [(trial.resp * trial.run(params)[0])[:K].sum() for params in trial.path]
    assert values[-1] > values[0] and (np.diff(values) > -1e-9).all()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trial.params))


def estimates_go_there_and_back(trial):
    estimates = trial.estimates(trial.params)
    assert estimates.keys() == trial.family.parameters().keys()
    for name, param in trial.family.parameters().items():
        sizes = {lk.extend.Over.COMPONENTS: K, lk.extend.Over.COLUMNS: trial.batch.x.shape[1]}
        param.constraint.check(name, param.read(estimates, name, sizes))
    again = trial.family.from_estimates(estimates, trial.live(trial.path[0]))
    padded = jax.tree.map(lambda new, old: np.concatenate([new, old[K:]]), again, trial.params)
    np.testing.assert_allclose(trial.run(padded)[0][:K], trial.run(trial.params)[0][:K], rtol=1e-9, atol=1e-9)


def the_count_is_the_rank(trial):
    """Reweighting the rows moves the fitted densities in as many directions as there are free parameters."""
    rng, count = np.random.default_rng(1), trial.family.n_params(trial.live(trial.params))

    def densities(change):
        return trial.run(trial.run(trial.params, trial.resp * (1 + change))[2])[0][:K].ravel()

    slopes = [densities(change) - densities(-change) for change in 1e-5 * rng.normal(size=(count + 5, K + 1, N))]
    values = np.linalg.svd(slopes, compute_uv=False)
    assert np.count_nonzero(values > 1e-7 * values[0]) == count
