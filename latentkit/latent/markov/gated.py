"""A Markov chain whose transitions depend on the covariates."""

import operator
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit._util.checks import whole_number
from latentkit.core.batch import Batch
from latentkit.core.latent import Marginals
from latentkit.core.module import replace
from latentkit.core.parameters import COMPONENT, Estimates, Param, Params
from latentkit.core.records import Context, Diagnosis, Evidence, Hints, Inputs
from latentkit.latent.gates import Gate, SoftmaxGate, as_gate
from latentkit.latent.markov import transitions as markov
from latentkit.latent.markov.chain import ChainParams, ChainStats, MarkovChain

MAX_GATED_STATES = 32


class GatedMarkovChain(MarkovChain):
    """A Markov chain in which a row's covariates give the probabilities of the transition out of it.

    Args:
        n_components: the number of states.
        allowed: "left-to-right", or a matrix that is False where a transition is forbidden.
        gate: by default `SoftmaxGate()`. It has separate parameters for the transitions out of each state.

    Estimates:
        initial: the probability of each first state.
        gate: for `SoftmaxGate`, states by states by inputs. Every estimate of a gate has the state that is left as
            a further first axis.

    Example:
        >>> model = lk.LatentVariableModel(lk.GatedMarkovChain(2), lk.Poisson())
    """

    gate: Gate
    exact = False

    def __init__(self, n_components: int, allowed: Any = None, gate: Gate | None = None) -> None:
        super().__init__(whole_number("n_components", n_components, 1, MAX_GATED_STATES), allowed)
        self.gate = SoftmaxGate() if gate is None else as_gate(gate)

    def options(self) -> str:
        return f"{super().options()}, gate={self.gate!r}"

    def parameters(self) -> dict[str, Param]:
        gate = {
            name: own._replace(axes=(COMPONENT, *own.axes), fixable=False)
            for name, own in self.gate.parameters().items()
        }
        return {"initial": super().parameters()["initial"], **gate}

    def inputs(self) -> Inputs:
        return self.gate.inputs()

    def hints(self) -> Hints:
        gate = self.gate.hints()
        return super().hints()._replace(max_init_steps=gate.max_init_steps, gradient_based=gate.gradient_based)

    def prepare(self, context: Context) -> Self:
        if context.prior is not None:
            raise ValueError("An HMM with a gate does not support prior=.")
        return replace(self, gate=self.gate.prepare(context))

    def specialise(self, params: ChainParams, shared: bool) -> Self:
        return replace(super().specialise(params, shared), dense=False)

    def hold(self, fixed: Estimates) -> Self:
        if fixed.keys() & self.gate.parameters().keys():
            raise ValueError("An HMM cannot hold its gate fixed.")
        return super().hold(fixed)

    def init(self, capacity: int) -> ChainParams:
        return super().init(capacity)._replace(gate=_stacked([self.gate.init(self.n_components, capacity)] * capacity))

    def log_transitions(self, params: ChainParams, rows: Batch) -> Float[Array, "k k n"]:
        return jax.vmap(lambda own, allowed: self.gate.log_prob(own, rows, allowed))(
            params.gate, params.transitions != 0
        )

    def statistics(self, params: ChainParams, batch: Batch, marginals: Marginals) -> ChainStats:
        stats = super().statistics(params, batch, marginals)
        of_each_state = jax.vmap(self.gate.statistics, (0, None, 0, 0))
        gate = of_each_state(params.gate, marginals.joint.previous, stats.transitions, params.transitions != 0)
        return stats._replace(transitions=gate)

    def m_step(self, params: ChainParams, stats: ChainStats) -> ChainParams:
        gate = jax.vmap(self.gate.m_step)(params.gate, stats.transitions, params.transitions != 0)
        initial = markov.from_counts(stats.starts, params.initial)
        return self.impose(ChainParams(initial, params.transitions, stats.mass / stats.mass.sum(), gate))

    def shorten(self, old: ChainParams, new: ChainParams, size: Scalar | float) -> ChainParams:
        return new._replace(gate=self.gate.shorten(old.gate, new.gate, size))

    def metric(self, params: ChainParams) -> ChainParams:
        return super().metric(params)._replace(gate=self.gate.metric(params.gate))

    def take(self, params: ChainParams, components: np.ndarray) -> ChainParams:
        taken = super().take(params, components)
        return taken._replace(gate=_stacked([self.gate.take(own, components) for own in _unstacked(taken.gate)]))

    def diagnose(self, params: ChainParams, evidence: Evidence | None = None) -> Diagnosis:
        return self.gate.diagnose(params.gate).joined(super().diagnose(params))

    def n_params(self, params: ChainParams) -> int:
        n_allowed = (np.asarray(params.transitions) != 0).sum(axis=1)
        return sum(map(self.gate.count, n_allowed.tolist())) + self._n_free(params, "initial")

    def estimates(self, params: ChainParams) -> Estimates:
        return super().estimates(params) | _stacked(list(map(self.gate.estimates, _unstacked(params.gate))))

    def from_estimates(self, estimates: Estimates, like: ChainParams) -> ChainParams:
        given = {name: estimates[name] for name in self.gate.parameters()}
        one = _unstacked(like.gate)[0]
        gate = _stacked([self.gate.from_estimates(own, one) for own in _unstacked(given)])
        return super().from_estimates(estimates, like)._replace(gate=gate)

    def transition_matrix(self, params: ChainParams) -> np.ndarray:
        raise ValueError("These transitions depend on covariates. Use sample(after=..., covariates=...) instead.")


def _stacked(trees: list[Params]) -> Params:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _unstacked(tree: Params) -> list[Params]:
    return [jax.tree.map(operator.itemgetter(i), tree) for i in range(len(jax.tree.leaves(tree)[0]))]
