"""Inference for any latent structure that is a Markov chain along each sequence."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar

from latentkit.core.batch import Batch
from latentkit.core.latent import Emissions, EmissionsAt, Latent, Marginals, ObjectiveAt, Visit
from latentkit.core.numerics import AnyArray, log, narrow_log, possible
from latentkit.core.parameters import Params
from latentkit.core.records import Hints, Units
from latentkit.core.rules import Draw, Edit, Either, Mode, Posterior, Rule, Tempered
from latentkit.latent.markov import sweeps
from latentkit.latent.markov import transitions as markov
from latentkit.latent.markov.lanes import Slice
from latentkit.latent.markov.sweeps import ChainMarginals, Potentials


class ChainCounts(NamedTuple):
    """The `joint` of a chain's marginals. The counts include the rows' weights.

    Attributes:
        starts: the expected number of sequences that begin in each state.
        transitions: the expected number of transitions from each state (first axis) to each state (second axis). If
            their probabilities differ by row, a third axis runs over the transitions out of the rows of `previous`.
        previous: the row before each row.
    """

    starts: Float[Array, " k"]
    transitions: Float[Array, "k k *n"]
    previous: Batch


def _nanoseconds_per_step(per_row: float, n_states: int) -> float:
    """The cost of a step: two sweeps over the emissions, and the transfer matrices that join the lanes."""
    return 2 * per_row + 12 * n_states + 0.07 * min(n_states, 16) ** 3


class Chain(Latent):
    """A latent structure whose states follow a Markov chain along each sequence. All inference is done here.

    Write `log_initial` and `log_transitions`, and a `statistics` that reads the `ChainCounts` in `marginals.joint`.
    `log_weights` takes the rows one at a time, and serves only for starts and moves.
    """

    units: ClassVar[Units] = Units.SEQUENCES
    # A promise that every transition and first state is possible, which is faster.
    dense: bool = eqx.field(default=False, init=False, repr=False)

    @abstractmethod
    def log_initial(self, params: Params) -> Float[Array, " k"]:
        """log p(first state)."""

    @abstractmethod
    def log_transitions(self, params: Params, rows: Batch) -> Float[Array, "k k *n"]:
        """log p(next state | state), as states by next states. If it depends on `rows`, they are a third axis."""

    def hints(self) -> Hints:
        return super().hints()._replace(sequence_cost=_nanoseconds_per_step)

    def _potentials(self, params: Params, emissions: Emissions) -> Potentials:
        initial = self.log_initial(params)
        present = jnp.where(self.live(len(initial)), 0, -jnp.inf)[:, None]

        def log_emissions(rows: Batch) -> Float[Array, "k n"]:
            log_prob = emissions(rows)
            return jnp.asarray(present, log_prob.dtype) + log_prob

        return Potentials(initial, lambda rows: self.log_transitions(params, rows), log_emissions, self.dense)

    def infer(self, params: Params, batch: Batch, emissions: Emissions, rule: Rule, visit: Visit) -> Any:
        def of_slice(piece: Slice, found: ChainMarginals) -> Any:
            counts = ChainCounts(found.starts, found.transitions, piece.previous)
            return visit(piece.batch, Marginals(found.resp, found.value, counts))

        chain, visitor = self._potentials(params, emissions), sweeps.summed(of_slice)
        match rule:
            case Posterior():
                return sweeps.smooth(chain, batch, visitor)
            case Mode():
                return sweeps.decode(chain, batch, visitor)
            case Draw(key=key):
                return sweeps.decode(chain, batch, visitor, _for_window(key, batch))
            case Tempered(beta=beta):
                return self._tempered(chain, batch, of_slice, beta)
            case Either(condition=condition, first=first, second=second):
                branches = (
                    lambda rule=rule: self.infer(params, batch, emissions, rule, visit) for rule in (first, second)
                )
                return lax.cond(condition, *branches)
            case Edit() as edit:
                return sweeps.count(
                    chain, batch, visitor, lambda rows: edit(self.log_joint(params, rows, emissions), rows), edit.shares
                )
        raise ValueError(f"{type(rule).__name__} assigns rows one at a time, so it cannot serve a Markov chain.")

    def _tempered(self, chain: Potentials, batch: Batch, visit: sweeps.Visit, beta: AnyArray) -> Any:
        """Paths in proportion to p(rows, path)^beta. The value is as for a mixture, with paths for components."""
        initial, transitions, emissions, dense = chain
        tempered = Potentials(
            beta * initial, lambda rows: beta * transitions(rows), lambda rows: beta * emissions(rows), dense
        )

        def with_mass(piece: Slice, found: ChainMarginals) -> Any:
            return visit(piece, found), piece.batch.weights.sum(dtype=float)

        (stats, value), n_steps = sweeps.smooth(tempered, batch, sweeps.summed(with_mass))
        log_paths = n_steps * narrow_log(jnp.asarray(self.n_components, float))
        return stats, (value - log_paths) / beta + log_paths

    def gradient(self, params: Params, batch: Batch, emissions: EmissionsAt, objective: ObjectiveAt) -> Params:
        """By Fisher's identity, the gradient of the expected complete-data log-likelihood at a fixed posterior."""

        def visit(piece: Slice, found: ChainMarginals) -> Params:
            def expected(at: Params) -> Scalar:
                chain, rows = self._potentials(at.latent, emissions(at)), piece.batch
                # A state that a label rules out has no responsibility, and 0 times its infinite term would be NaN.
                values = (found.resp * chain.log_emissions(rows._replace(known=None))).sum(axis=0)
                of_transitions = (found.transitions * chain.log_transitions(piece.previous)).sum()
                return (found.starts * chain.log_initial).sum() + of_transitions + objective(at, rows, values)

            return jax.grad(expected)(params)

        return sweeps.smooth(self._potentials(params.latent, emissions(params)), batch, sweeps.summed(visit))

    def _rows(self, sweep: Any, params: Params, batch: Batch, emissions: Emissions, visit: Any, *arguments: Any) -> Any:
        return sweep(self._potentials(params, emissions), batch, sweeps.by_row(visit, len(batch.x)), *arguments)

    def by_row(self, params: Params, batch: Batch, emissions: Emissions, function: Callable[..., Any]) -> Any:
        def visit(piece: Slice, found: ChainMarginals) -> Any:
            log_resp = log(found.resp + jnp.finfo(found.resp.dtype).tiny)
            log_resp = jnp.where(self.live(len(log_resp))[:, None], log_resp, -jnp.inf)
            return function(log_resp + found.value[None], piece.batch)

        return self._rows(sweeps.smooth, params, batch, emissions, visit)

    def log_prob(self, params: Params, batch: Batch, emissions: Emissions) -> Float[Array, " n"]:
        return self._rows(sweeps.smooth, params, batch, emissions, lambda _, found: found.value)

    def predict(self, params: Params, batch: Batch, emissions: Emissions) -> Int[Array, " n"]:
        """The most probable path (Viterbi, 1967)."""
        return self._rows(sweeps.decode, params, batch, emissions, _path)

    def posterior(self, params: Params, batch: Batch, emissions: Emissions, rule: Rule) -> Float[Array, "n k"]:
        return self._rows(sweeps.smooth, params, batch, emissions, lambda _, found: _rows_first(found.resp, found))

    def draw_path(self, params: Params, batch: Batch, emissions: Emissions, seed: Any) -> Int[Array, " n"]:
        return self._rows(sweeps.decode, params, batch, emissions, _path, _for_window(jax.random.key(seed), batch))

    def filtered(self, params: Params, batch: Batch, emissions: Emissions) -> Float[Array, "n k"]:
        return self._rows(
            sweeps.filter_only, params, batch, emissions, lambda _, found: _rows_first(found.filtered, found)
        )

    def predicted(self, params: Params, batch: Batch, emissions: Emissions) -> Float[Array, "n k"]:
        return self._rows(
            sweeps.filter_only, params, batch, emissions, lambda _, found: _rows_first(found.predicted, found)
        )

    def initial_probabilities(self, params: Params) -> np.ndarray:
        """The distribution of the first state."""
        with jax.enable_x64(True):
            return np.exp(self.log_initial(params))

    def transition_matrix(self, params: Params) -> np.ndarray:
        """The probabilities of the transitions, where those do not depend on the rows."""
        with jax.enable_x64(True):
            return np.exp(self.log_transitions(params, Batch.of(np.zeros((1, 0)))))

    def given_covariates(self, params: Params, batch: Batch) -> Float[Array, "n k k"] | None:
        """The probabilities of the transition out of each row, or None if they are the same for all."""
        log_transitions = self.log_transitions(params, batch)
        return None if log_transitions.ndim == 2 else jnp.exp(log_transitions).transpose(2, 0, 1)

    def draw(self, params: Params, rng: np.random.Generator, n: int, given: Any, first: Any) -> np.ndarray:
        first = self.initial_probabilities(params) if first is None else first
        return markov.draw_path(first, self.transition_matrix(params) if given is None else given, rng, n)

    def stationary(self, params: Params) -> np.ndarray:
        """The long-run share of steps in each state. If the chain has several, the one that its start leads to."""
        return self.initial_probabilities(params) @ markov.long_run(self.transition_matrix(params))

    def ahead(self, params: Params, states: np.ndarray, steps: int) -> np.ndarray:
        """From sequences by states, the distributions of the next steps: sequences by steps by states."""
        transitions, found = self.transition_matrix(params), [states]
        for _ in range(steps):
            found.append(found[-1] @ transitions)
        return np.stack(found[1:], axis=1)


def _path(_: Slice, found: ChainMarginals) -> Int[Array, " n"]:
    assert found.path is not None
    return jnp.where(possible(found.value), found.path, -1)


def _rows_first(probabilities: AnyArray, found: ChainMarginals) -> Float[Array, "n k"]:
    return jnp.where(possible(found.value)[None], probabilities, jnp.nan).T


def _for_window(key: PRNGKeyArray, batch: Batch) -> PRNGKeyArray:
    if batch.start is None or batch.extent is None:
        return key
    return jax.random.fold_in(key, batch.start + batch.extent.first.astype(batch.start.dtype))
