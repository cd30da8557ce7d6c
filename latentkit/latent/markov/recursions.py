"""Forward-backward and Viterbi on plain arrays, for models of one's own. They can be traced by JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Scalar

from latentkit.core.batch import Batch
from latentkit.core.numerics import NEVER, AnyArray, possible
from latentkit.latent.markov import sweeps
from latentkit.latent.markov.lanes import Slice
from latentkit.latent.markov.sweeps import ChainMarginals, Potentials


class Smoothed(NamedTuple):
    """What `forward_backward` returns.

    Attributes:
        log_likelihood: the sum over all the sequences.
        posterior: the probability of each state at each step, as steps by states.
        start_counts: the expected number of sequences that begin in each state.
        transition_counts: the expected number of transitions from each state (row) to each state (column).
    """

    log_likelihood: Scalar
    posterior: Float[Array, "n k"]
    start_counts: Float[Array, " k"]
    transition_counts: Float[Array, "k k"]


def _checked(
    log_initial: AnyArray, log_transitions: AnyArray, log_emissions: AnyArray, groups: AnyArray
) -> tuple[Array, Array, Array, Array | None]:
    """The three arrays, and the number of each step's sequence."""
    initial, transitions, emissions = (
        jnp.asarray(each, float) for each in (log_initial, log_transitions, log_emissions)
    )
    if initial.ndim != 1 or transitions.shape != initial.shape * 2 or emissions.shape[1:] != initial.shape:
        raise ValueError(
            "log_initial, log_transitions and log_emissions must have the shapes (k,), (k, k) and (steps, k); got "
            f"{initial.shape}, {transitions.shape} and {emissions.shape}."
        )
    if not len(emissions) or (groups is not None and np.shape(groups) != emissions.shape[:1]):
        raise ValueError("log_emissions needs at least one step, and groups an id for each step.")
    if groups is None:
        return initial, transitions, emissions, None
    ids = groups if isinstance(groups, jax.Array) else np.asarray(groups)  # JAX might round two ids into one
    return initial, transitions, emissions, jnp.cumsum(jnp.append(0, jnp.asarray(ids[1:] != ids[:-1])))


def _as_chain(initial: Array, transitions: Array, emissions: Array, numbers: Array | None) -> tuple[Potentials, Batch]:
    chain = Potentials(initial, lambda _: jnp.maximum(transitions, NEVER), lambda rows: rows.x.T)
    return chain, Batch(emissions, jnp.ones(len(emissions)), groups=numbers)


def _any_nan(*arrays: Array) -> Array:
    return jnp.stack([jnp.isnan(each).any() for each in arrays]).any()


@jax.jit
def _smoothed(initial: Array, transitions: Array, emissions: Array, numbers: Array | None) -> Smoothed:
    chain, batch = _as_chain(initial, transitions, emissions, numbers)
    rows = sweeps.by_row(lambda _, found: found.resp.T, len(batch.x))
    sums = sweeps.summed(lambda piece, found: (piece.batch.weights @ found.value, found.starts, found.transitions))

    def visit(piece: Slice, found: ChainMarginals) -> Any:
        return rows.visit(piece, found), sums.visit(piece, found)

    def collect(total: Any, piece: Slice, new: Any) -> Any:
        return rows.collect(total[0], piece, new[0]), sums.collect(total[1], piece, new[1])

    both = sweeps.Visitor(visit, lambda shapes: (rows.empty(shapes[0]), sums.empty(shapes[1])), collect)
    posterior, (total, *counts) = sweeps.smooth(chain, batch, both)
    has_nan = _any_nan(initial, transitions, emissions)
    valid = possible(total) & ~has_nan
    total = jnp.where(valid, total, jnp.where(has_nan, jnp.nan, -jnp.inf))
    return Smoothed(total, *(jnp.where(valid, each, jnp.nan) for each in (posterior, *counts)))


@jax.jit
def _decoded(initial: Array, transitions: Array, emissions: Array, numbers: Array | None) -> Int[Array, " n"]:
    chain, batch = _as_chain(initial, transitions, emissions, numbers)
    path, values = sweeps.decode(chain, batch, sweeps.by_row(lambda _, found: (found.path, found.value), len(batch.x)))
    return jnp.where(possible(values.sum()) & ~_any_nan(initial, transitions, emissions), path, -1)


def forward_backward(
    log_initial: AnyArray, log_transitions: AnyArray, log_emissions: AnyArray, groups: AnyArray = None
) -> Smoothed:
    """The posterior of the states of a hidden Markov chain (Baum and others, 1970), in JAX's own precision.

    Args:
        log_initial: log p(first state), one for each state.
        log_transitions: log p(next state | state), with one row per state and one column per next state.
        log_emissions: log p(values | state), as steps by states.
        groups: an id for each step. A new sequence begins wherever it changes.

    Returns:
        A named tuple of `log_likelihood` (summed over the sequences), `posterior` (steps by states), and the expected
        `start_counts` (one per state) and `transition_counts` (states by states).
        If no path is possible, the first is minus infinity and the others are NaN.

    Example:
        >>> stay = np.log([[0.9, 0.1], [0.1, 0.9]])
        >>> lk.forward_backward(np.log([0.5, 0.5]), stay, np.log([[0.8, 0.2], [0.3, 0.7]])).posterior.shape
        (2, 2)
    """
    return _smoothed(*_checked(log_initial, log_transitions, log_emissions, groups))


def viterbi(
    log_initial: AnyArray, log_transitions: AnyArray, log_emissions: AnyArray, groups: AnyArray = None
) -> Int[Array, " n"]:
    """The most probable path of states (Viterbi, 1967).

    Args:
        log_initial: log p(first state), one for each state.
        log_transitions: log p(next state | state), with one row per state and one column per next state.
        log_emissions: log p(values | state), as steps by states.
        groups: an id for each step. A new sequence begins wherever it changes.

    Returns:
        The state at each step. All are -1 if no path is possible, or an argument holds NaN.

    Example:
        >>> stay = np.log([[0.9, 0.1], [0.1, 0.9]])
        >>> lk.viterbi(np.log([0.5, 0.5]), stay, np.log([[0.8, 0.2], [0.3, 0.7]])).tolist()
        [0, 0]
    """
    return _decoded(*_checked(log_initial, log_transitions, log_emissions, groups))
