"""Nothing waits for ever, and the runtime copes with its surroundings."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import jax.scipy.linalg as linalg
import numpy as np
import pytest
from jax import lax
from support import assert_same_estimates, blobs

import latentkit as lk
from latentkit._compile import lapack, runtime
from latentkit._compile.rewriting import rewritten, with_bounded_loops
from latentkit._util import threads
from latentkit.streams import readers

needs_the_workaround = pytest.mark.skipif(not lapack.DEADLOCKS, reason="this jaxlib does not deadlock")
_ROOTS = np.random.default_rng(0).normal(size=(40, 8, 8))
MATRICES = (_ROOTS @ _ROOTS.mT / 8 + np.eye(8)).astype("float32")
CALLS = {
    "cholesky": jnp.linalg.cholesky,
    "cho_solve": lambda a: linalg.cho_solve(linalg.cho_factor(a), a + 1),
    "det": jnp.linalg.det,
    "eig": lambda a: jnp.linalg.eigvals(a).real,
    "eigh": jnp.linalg.eigvalsh,
    "expm": linalg.expm,
    "hessenberg": linalg.hessenberg,
    "inv": jnp.linalg.inv,
    "lstsq": lambda a: jnp.linalg.lstsq(a, a + 1)[0],
    "lu_solve": lambda a: linalg.lu_solve(linalg.lu_factor(a), a + 1),
    "pinv": jnp.linalg.pinv,
    "pivoted qr": lambda a: linalg.qr(a, pivoting=True)[1],
    "qr": lambda a: jnp.linalg.qr(a)[0],
    "schur": lambda a: linalg.schur(a)[0],
    "slogdet": lambda a: jnp.linalg.slogdet(a)[1],
    "solve": lambda a: jnp.linalg.solve(a, a + 1),
    "solve_triangular": lambda a: linalg.solve_triangular(a, a + 1),
    "svd": jnp.linalg.svdvals,
    "tridiagonal": lambda a: lax.linalg.tridiagonal(a)[1],
    "tridiagonal_solve": lambda a: lax.linalg.tridiagonal_solve(a[0], a[1] + 9, a[2], a),
    "in a branch": lambda a: lax.cond(True, jnp.linalg.inv, jnp.copy, a),
}


def batched_calls(function, *arguments):
    """The calls to LAPACK, as XLA is given them, that have a batch of matrices."""
    calls = [line for line in function.lower(*arguments).as_text().split("\n") if "custom_call @lapack_" in line]
    assert calls
    return [line for line in calls if "tensor<40x" in line]


def model_with(call):
    class Model(lk.Model):
        """The mean of one column, which makes the call for each row."""

        def init(self, key, batch):
            return jnp.zeros(())

        def e_step(self, mean, batch):
            results = jax.vmap(call)(MATRICES * (1 + mean**2))
            x, weights = batch.x[:, 0], batch.weights
            return (weights @ x, weights.sum()), 1e-9 * results.sum() - weights @ (x - mean) ** 2

        def m_step(self, mean, stats):
            return stats[0] / stats[1]

    return Model()


@needs_the_workaround
@pytest.mark.parametrize("name", CALLS)
def test_no_batch_reaches_lapack_in_a_fit(name):
    function = jax.vmap(CALLS[name])
    program = runtime._Programs().get(function, False)
    assert batched_calls(jax.jit(function), MATRICES) and not batched_calls(program, MATRICES)
    np.testing.assert_allclose(program(MATRICES), function(MATRICES), rtol=1e-3, atol=1e-4)


@needs_the_workaround
@pytest.mark.parametrize("name", CALLS)
def test_no_batch_reaches_lapack_in_solve(name):
    x = np.float32([[1], [2], [6]])
    assert not batched_calls(jax.jit(lambda x: lk.solve(model_with(CALLS[name]), 0.0, x).objective), x)


@needs_the_workaround
@pytest.mark.parametrize("name", ["cholesky", "det", "eigh", "inv", "pinv", "qr", "solve", "solve_triangular", "svd"])
@pytest.mark.slow
def test_the_workaround_holds_under_vmap_and_grad(name):
    def plain(a):
        return (CALLS[name](a) ** 2).sum()

    def guarded(a):
        return lapack.call_guarded(lambda: plain(a))

    for transform in (lambda f: jax.vmap(jax.grad(f)), lambda f: jax.grad(lambda a: jax.vmap(f)(a).sum())):
        program = jax.jit(transform(guarded))
        assert not batched_calls(program, MATRICES)
        np.testing.assert_allclose(program(MATRICES), jax.jit(transform(plain))(MATRICES), rtol=1e-3, atol=1e-4)


def test_a_jaxlib_that_does_not_deadlock_keeps_its_batches(monkeypatch):
    monkeypatch.setattr(lapack, "DEADLOCKS", False)
    program = jax.make_jaxpr(jnp.linalg.inv)(MATRICES)
    assert rewritten(program) is program


def test_both_of_two_nested_loops_are_bounded():
    def power(x):
        def twice(pair):
            return pair[0] + 1, lax.while_loop(lambda p: p[0] < 2, lambda p: (p[0] + 1, p[1] * x), (0, pair[1]))[1]

        return lax.while_loop(lambda pair: pair[0] < 3, twice, (0, 1.0))[1]

    assert jax.grad(lambda x: with_bounded_loops(power, x))(2.0) == 6 * 2**5


def printed(code, **environment):
    command = [sys.executable, "-W", "ignore", "-c", "import numpy as np, latentkit as lk\n" + code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


@pytest.mark.slow
def test_drawn_imputations_finish():
    code = """
rng = np.random.default_rng(0)
known = {"proportions": np.full(6, 1 / 6), "means": rng.normal(0, 4, (6, 24)), "covariances": [np.eye(24) + 0.3] * 6}
fit = lk.from_estimates(lk.GaussianMixture(6), known)
x = fit.sample(9000)[0]
x[rng.random(x.shape) < 0.04] = np.nan
print(np.isfinite(fit.impute(x, draws=5)).all())
"""
    assert printed(code) == "True"


@pytest.mark.slow
def test_a_forked_child_works_before_a_fit_and_says_to_spawn_after_one():
    code = """
import multiprocessing
x = np.arange(20.0) ** 2
def fitted(): return lk.fit(lk.KMeans(2), x, n_starts=1)
def inertia(): return fitted().inertia
def select(): return lk.select([lk.KMeans(2)], x)
def predict(): return fit.predict(x[:, None])
def in_a_child(work):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try: return pool.apply_async(work).get(100)
        except RuntimeError as error: return "spawn" in str(error)
lk.fit
before, fit = in_a_child(inertia), fitted()
print(before == fit.inertia, *map(in_a_child, [inertia, select, predict]))
"""
    assert printed(code) == "True True True True"


def test_the_thread_count_can_be_set(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # which loky treats as it does a container's quota
    monkeypatch.delenv("LATENTKIT_NUM_THREADS", raising=False)
    assert threads.thread_count() == 1
    monkeypatch.setenv("LATENTKIT_NUM_THREADS", "3")
    assert threads.thread_count() == 3
    monkeypatch.setenv("LATENTKIT_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="LATENTKIT_NUM_THREADS"):
        threads.thread_count()


def test_compiler_options_that_xla_refuses_are_left_out(monkeypatch):
    monkeypatch.setattr(runtime, "_programs", runtime._Programs())
    monkeypatch.setattr(runtime, "COMPILER_OPTIONS", runtime.COMPILER_OPTIONS | {"xla_gone": 1, "xla_lost": True})
    assert runtime.compiled(lambda x: 3 * x)(np.ones(2)).tolist() == [3, 3]
    assert runtime._programs.refused == {"xla_gone", "xla_lost"}


@pytest.mark.slow
def test_a_memory_map_does_all_that_an_array_does(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", x := blobs()[0])
    mapped, model, weights = np.load(tmp_path / "x.npy", mmap_mode="r"), lk.GaussianMixture(2), 1 + np.arange(300) % 2
    fit = lk.fit(model, x)
    assert_same_estimates(lk.fit(model, mapped).estimates, fit.estimates, 0)
    monkeypatch.setattr(readers, "LARGE", 0)  # even a map that is streamed is loaded when the work needs that
    for work in (
        lambda data: fit.standard_errors(data)["means"],
        lambda data: lk.select([model], data, criterion="silhouette", n_starts=1).table["silhouette"],
        lambda data: lk.fit(model, data, survey_weights=weights, n_starts=1).bic,
        fit.impute,
    ):
        np.testing.assert_array_equal(work(mapped), work(x))
