"""The engine's promises, on built-in models and on models as a user writes them."""

import _thread
import subprocess
import sys
import threading
import time
import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_estimates, blobs, em

import latentkit as lk
from latentkit._compile import runtime
from latentkit._util.threads import parallel_map
from latentkit.data import buffers

X, LABELS = blobs(400, 2, 3, apart=2.5)
THREE = lk.GaussianMixture(3)


class Median(lk.Model):
    """The median by MM: |r| is at most r^2 / (2 |r0|) + |r0| / 2."""

    def init(self, key, batch):
        return {"centre": batch.x.mean() + jax.random.normal(key)}

    def e_step(self, params, batch):
        distance = jnp.sqrt((batch.x[:, 0] - params["centre"]) ** 2 + 1e-12)
        pull = batch.weights / distance
        return (pull @ batch.x[:, 0], pull.sum()), -batch.weights @ distance

    def m_step(self, params, stats):
        return {"centre": stats[0] / stats[1]}


class Exponential(lk.Family):
    def init(self, batch, n_components):
        return {"rates": np.ones((n_components, batch.x.shape[1])) / batch.x.mean(axis=0)}

    def log_prob(self, params, batch):
        return jnp.log(params["rates"]).sum(axis=1, keepdims=True) - params["rates"] @ batch.x.T

    def statistics(self, params, batch, resp):
        return resp.sum(axis=1, keepdims=True), resp @ batch.x

    def m_step(self, params, stats):
        mass, total = stats
        return {"rates": jnp.where(mass > 0, mass / total, params["rates"])}


@pytest.mark.parametrize("n", [101, 300_001])
def test_a_users_model(n, tmp_path):
    x = np.random.default_rng(0).exponential(size=n)
    fit = lk.fit(Median(), x, tol=1e-7)
    assert fit.estimates["centre"] == pytest.approx(np.median(x), abs=1e-4)
    assert fit.bic is None  # it has no parameter count
    fit.save(tmp_path / "median.npz")
    assert lk.load(tmp_path / "median.npz", model=Median()).params == fit.params
    with pytest.raises(ValueError, match="Median, with a part or a network of your own"):
        lk.load(tmp_path / "median.npz")


def test_a_users_family():
    rng = np.random.default_rng(0)
    fit = lk.fit(lk.Mixture(Exponential(), 2), np.r_[rng.exponential(1, 3000), rng.exponential(30, 1000)])
    np.testing.assert_allclose(fit.estimates["rates"].ravel(), [1, 1 / 30], rtol=0.1)


def test_a_wrong_m_step_is_reported_and_not_returned():
    class Wrong(Median):
        def m_step(self, params, stats):
            return {"centre": params["centre"] + 1}

    with pytest.warns(lk.FitWarning, match="decreased"):
        fit = lk.fit(Wrong(), np.arange(11.0), init={"centre": 3.0}, algorithm=lk.EM())
    assert (fit.status, fit.estimates["centre"]) == ("decreased", 5)


def test_a_non_finite_m_step_is_reported_and_not_returned():
    class Broken(Median):
        def m_step(self, params, stats):
            return {"centre": jnp.log(-stats[1])}

    with pytest.warns(lk.FitWarning, match="not finite"):
        fit = lk.fit(Broken(), np.arange(11.0), init={"centre": 3.0})
    assert (fit.status, fit.estimates["centre"]) == ("non_finite", 3)


def test_a_model_that_ignores_weights_is_refused():
    class Unweighted(Median):
        def e_step(self, params, batch):
            return super().e_step(params, batch._replace(weights=jnp.ones(len(batch.x))))

    with pytest.raises(ValueError, match="does not use batch.weights"):
        lk.fit(Unweighted(), np.arange(11.0))


def test_wild_jumps_cannot_lower_the_objective():
    class Wild(lk.Algorithm):
        def propose(self, memory, step):
            return memory, step.mapped + 3 * jnp.sin(1e3 * jnp.nan_to_num(step.x, neginf=0)), step.plain

    fit = lk.fit(THREE, X, init=LABELS, algorithm=Wild())
    assert np.diff(fit.history).min() > -1e-9
    assert fit.log_likelihood >= lk.fit(THREE, X, init=LABELS).log_likelihood - 1e-5


def test_squarem_ascends_and_saves_passes():
    plain, fast = (lk.fit(THREE, X, init=LABELS, algorithm=algorithm) for algorithm in (lk.EM(), lk.Squarem()))
    assert np.diff(fast.history).min() > -1e-9
    assert fast.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-6)
    assert fast.n_passes < plain.n_passes / 2


@pytest.mark.parametrize("algorithm", [lk.EM(), lk.Squarem()], ids=["EM", "Squarem"])
def test_the_gain_left_at_convergence_is_under_the_tolerance(algorithm):
    for seed in range(10):
        x, labels = blobs(1500, 2, 3, apart=2.5, seed=seed)
        fit = lk.fit(THREE, x, init=labels, algorithm=algorithm, tol=1e-3)
        assert lk.fit(THREE, x, init=labels, algorithm=algorithm, tol=1e-9).log_likelihood - fit.log_likelihood < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("n", [400, 120_000])
def test_passes_are_counted_exactly(n):
    x, labels = blobs(n, 2, 3, apart=2.5)
    three, five = em(THREE, x, labels, 3), em(THREE, x, labels, 5)
    more = em(THREE, x, three, 2)
    assert (three.n_passes, more.n_passes, five.n_passes, em(THREE, x, None, 4).n_passes) == (3, 2, 5, 4)
    assert_same_estimates(more.estimates, five.estimates, 1e-10)
    np.testing.assert_allclose(more.history, five.history[2:], rtol=1e-12)
    assert five.history[-1] == five.objective == pytest.approx(five.log_likelihood, rel=1e-12)


@pytest.mark.parametrize("init", [LABELS, None], ids=["labels", "search"])
def test_steps_end_where_fit_does(init):
    fit, path = lk.fit(THREE, X, init=init), list(lk.steps(THREE, X, init=init))
    np.testing.assert_array_equal([step.objective for step in path], path[-1].history)
    assert [step.converged for step in path] == [False] * (len(path) - 1) + [True]
    np.testing.assert_array_equal(path[-1].history, fit.history)


def test_one_start_does_not_depend_on_the_algorithm():
    starts = [
        next(lk.steps(THREE, X, n_starts=1, seed=3, algorithm=algorithm)) for algorithm in (lk.EM(), lk.Squarem())
    ]
    assert_same_estimates(starts[0].estimates, starts[1].estimates, 1e-12)
    assert starts[0].search.n_moves == 0


@pytest.mark.parametrize("n", [400, 120_000])
def test_the_same_seed_gives_the_same_bits(n):
    x, _ = blobs(n, 2, 3, apart=3)
    assert_same_estimates(lk.fit(THREE, x, seed=5).estimates, lk.fit(THREE, x, seed=5).estimates, 0)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(250, 255, 257, 1030), (120_000, 131_072, 131_073, 300_000)])
def test_seeds_tolerances_and_row_counts_compile_nothing(sizes, compilations):
    x, _ = blobs(max(sizes), 2, 3)
    lk.fit(THREE, x[: sizes[0]])
    compilations.clear()
    for seed, n in enumerate(sizes):
        lk.fit(THREE, x[:n], seed=seed, tol=10.0**-seed, max_passes=500 + seed)
    assert compilations == []


def test_memory_is_one_copy_of_the_data_and_a_constant():
    x, _ = blobs(3_000_000, 2, 3)
    lk.fit(THREE, x[:200_000])
    tracemalloc.start()
    lk.fit(THREE, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes + 25e6


def test_the_users_jax_and_data_are_left_alone():
    x = X.copy()
    for _ in lk.steps(THREE, x, init=LABELS):
        assert not jax.config.jax_enable_x64
    np.testing.assert_array_equal(x, X)
    assert jnp.ones(1).dtype == jnp.float32


def test_importing_the_package_does_not_import_jax():
    subprocess.run(
        [sys.executable, "-c", "import sys, latentkit.cli.commands; assert not {'jax', 'pandas'} & sys.modules.keys()"],
        check=True,
    )


@pytest.mark.parametrize("n", [400, 120_000])
def test_ctrl_c_ends_a_fit_that_would_run_for_days(n, interruptible):
    x, labels = blobs(n, 2, 3)
    before = em(THREE, x, labels, 2)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        em(THREE, x, labels, 10**12)
        time.sleep(1)
    assert_same_estimates(em(THREE, x, labels, 2).estimates, before.estimates, 0)


def test_an_error_in_one_thread_is_raised():
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda i: 1 / (i - 7), range(20))


def test_programs_are_dropped_before_they_exhaust_the_memory_maps(monkeypatch, compilations):
    monkeypatch.setattr(runtime, "_programs", runtime._Programs())
    double = runtime.compiled(lambda x: 2 * x)
    assert [double(np.ones(n)).tolist() for n in (1, 2)] == [[2], [2, 2]]
    before = len(compilations)
    double(np.ones(1))
    assert len(compilations) == before
    runtime._programs.size = runtime._Programs.BUDGET + 1
    double(np.ones(1))
    assert len(compilations) == before + 1


class SubjectMeans(lk.Model):
    """The mean over subjects of each one's mean, which is right only if no block splits a subject."""

    def init(self, key, batch):
        return {"mean": batch.x.mean()}

    def _rows(self, batch):
        sizes, totals = (jnp.zeros(len(batch.x)).at[batch.groups].add(v) for v in (1.0, batch.x[:, 0]))
        return (totals / sizes.clip(1))[batch.groups], 1 / sizes[batch.groups]

    def log_prob(self, params, batch):
        means, shares = self._rows(batch)
        return -shares * (means - params["mean"]) ** 2

    def e_step(self, params, batch):
        means, shares = self._rows(batch)
        weights = batch.weights * shares
        return (weights.sum(), weights @ means), batch.weights @ self.log_prob(params, batch)

    def m_step(self, params, stats):
        return {"mean": stats[1] / stats[0]}


@pytest.mark.parametrize(("n_groups", "longest"), [(40, 30), (6000, 300)])
def test_no_block_or_window_splits_a_group(n_groups, longest):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(n_groups), rng.integers(1, longest, n_groups)))
    x = rng.normal(size=len(ids)) + ids % 7
    means = np.bincount(ids, x) / np.bincount(ids)
    fit = lk.fit(SubjectMeans(), x, groups=ids)
    assert fit.estimates["mean"] == pytest.approx(means.mean(), rel=1e-12)
    first_seen = list(dict.fromkeys(ids.tolist()))
    np.testing.assert_allclose(fit.log_prob(x, groups=ids), -((means[first_seen] - means.mean()) ** 2), atol=1e-10)


def test_progress_is_shown_on_request_and_not_in_a_pipe(capsys):
    lk.fit(THREE, X)
    assert capsys.readouterr().err == ""
    lk.fit(THREE, X, progress=True)
    assert "objective" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        (THREE, {"weights": np.linspace(1, 2, 400)}),
        (lk.HMM(lk.Gaussian(), 2), {"lengths": [150, 250]}),
        (Median(), {"lengths": [8] * 50}),
    ],
    ids=["rows", "sequences", "groups"],
)
def test_what_the_spare_rows_hold_changes_nothing(model, keywords, monkeypatch):
    def fitted(byte):
        dirty = {"empty": lambda size, dtype: np.full(size, byte, dtype)}
        monkeypatch.setattr(buffers, "np", SimpleNamespace(**vars(np) | dirty))
        return lk.fit(model, X[:, :1], n_starts=1, **keywords).objective

    assert fitted(0) == fitted(0xFF) == fitted(0x7E)  # zeros, NaN and huge values
