"""The Markov chain of an HMM: its patterns, its M-step, its long run and its paths."""

import bisect
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from latentkit._util.checks import one_of
from latentkit.core import simplex
from latentkit.core.numerics import AnyArray, divide, log, matmul, root

# The least probability of a transition that is allowed. It changes the likelihood by rounding only. It lets a zero
# mean "forbidden", since an allowed transition cannot underflow to zero.
MIN_PROBABILITY = 1e-15
PATTERNS = {"left-to-right": lambda k: np.triu(np.ones((k, k), bool))}

Matrix = Float[Array, "k k"]


def as_pattern(allowed: Any, k: int) -> np.ndarray:
    """The argument `allowed` as a k x k matrix of booleans."""
    if allowed is None:
        return np.ones((k, k), bool)
    if isinstance(allowed, str):
        return PATTERNS[one_of("allowed", allowed, PATTERNS)](k)
    pattern = np.asarray(allowed)
    if pattern.shape != (k, k) or not np.isin(pattern, [0, 1]).all():
        raise ValueError(f"allowed must be 'left-to-right' or a {k} x {k} matrix of True and False, got {allowed!r}.")
    if len(stuck := np.flatnonzero(~pattern.any(axis=1))):
        raise ValueError(f"allowed gives state {stuck[0]} no transition. Let it stay where it is, at least.")
    return pattern.astype(bool)


def refuse_reducible(pattern: np.ndarray) -> None:
    from scipy.sparse.csgraph import connected_components

    if connected_components(pattern, connection="strong")[0] > 1:
        raise ValueError(
            "initial='stationary' needs a chain in which every state can reach every other, and these transitions "
            "do not allow that. Use initial='free'."
        )


def from_counts(counts: Array, previous: Array) -> Array:
    """The M-step for the roots of probabilities, in which the zeros of `previous` stay and no others arise."""
    allowed = previous != 0
    return jnp.where(allowed, jnp.maximum(simplex.from_counts(counts * allowed, previous), MIN_PROBABILITY**0.5), 0)


def long_run(transitions: AnyArray) -> AnyArray:
    """From each state, the long-run share of steps in each state. For NumPy or JAX arrays.

    Staying put half the time changes no share and removes any period. Squaring then subtracts nothing, so the answer
    is accurate however sticky the chain.
    """

    def square(_: int, matrix: AnyArray) -> AnyArray:
        matrix = matrix @ matrix if isinstance(matrix, np.ndarray) else matmul(matrix, matrix)
        return matrix / matrix.sum(axis=1, keepdims=True)

    matrix = (transitions + np.eye(len(transitions), dtype=transitions.dtype)) / 2
    if not isinstance(matrix, np.ndarray):
        return lax.fori_loop(0, 64, square, matrix)
    for count in range(64):
        matrix = square(count, matrix)
    return matrix


class _Candidate(NamedTuple):
    value: Array  # Q
    shares: Array  # the stationary distribution
    roots: Array  # the square roots of the transition probabilities


def stationary_step(previous: Matrix, starts: Float[Array, " k"], counts: Matrix) -> tuple[Float[Array, " k"], Matrix]:
    """The roots of the initial distribution and of transitions A, when the first is the stationary one, s(A).

    It raises Q = sum counts log A + sum starts log s(A), which has no closed-form maximum. With G the gradient of the
    second term, Q is flat where A is proportional to counts + A (G - c) in each row, for any constant c. Steps towards
    that point are halved until they gain.
    """
    k, allowed = len(starts), previous != 0

    def evaluated(roots: Matrix) -> _Candidate:
        transitions = simplex.probabilities(roots)
        shares = long_run(transitions)[0]
        value = (counts * allowed * log(transitions)).sum() + matmul(starts * allowed.any(axis=0), log(shares))
        return _Candidate(value, shares, roots)

    def better(old: _Candidate, new: _Candidate) -> _Candidate:
        return _Candidate(*(jnp.where(new.value >= old.value, b, a) for a, b in zip(old, new, strict=True)))

    def improve(_: int, best: _Candidate) -> _Candidate:
        shares, transitions = best.shares, simplex.probabilities(best.roots)
        adjoint = jnp.linalg.solve(
            np.eye(k, dtype=shares.dtype) - transitions + shares[None], divide(starts, shares, 0)
        )
        gradient = jnp.outer(shares, adjoint)
        c = jnp.where(allowed, gradient, jnp.inf).min(axis=1, keepdims=True) - 1e-3 * starts.sum() * shares[:, None]
        target = simplex.probabilities(from_counts(counts + transitions * (gradient - c), best.roots))

        def shorter(state: tuple[Array, _Candidate]) -> tuple[Array, _Candidate]:
            size, _ = state
            return size / 2, evaluated(root(transitions + size * (target - transitions)))

        def failed(state: tuple[Array, _Candidate]) -> Array:
            size, trial = state
            return (size == 1) | ((size > 0.01) & ~(trial.value >= best.value - rounding))

        rounding = 4 * jnp.finfo(shares.dtype).eps * jnp.abs(best.value)
        trial = lax.while_loop(failed, shorter, (jnp.ones((), shares.dtype), best))[1]
        return better(best._replace(value=best.value - rounding), trial)

    start = better(evaluated(previous), evaluated(from_counts(counts, previous)))
    _, shares, roots = lax.fori_loop(0, 3, improve, start)
    return root(shares), roots


def draw_path(first: np.ndarray, transitions: np.ndarray, rng: np.random.Generator, n: int) -> np.ndarray:
    """`n` states, of which the first has the distribution `first`. `transitions` is a matrix, or one for each step."""
    ends = transitions.cumsum(axis=-1)
    ends = (ends / ends[..., -1:]).tolist()
    state = int(simplex.draw(first[None], rng)[0])
    matrices = ends if transitions.ndim == 3 else itertools.repeat(ends)
    path = [state]
    for matrix, draw in zip(matrices, rng.random(max(n - 1, 0)).tolist(), strict=False):
        state = bisect.bisect(matrix[state], draw)
        path.append(state)
    return np.array(path[:n], int)
