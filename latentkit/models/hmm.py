"""Hidden Markov models: p(x) = sum over paths z of initial[z_1] prod transitions[z_t-1, z_t] prod p(x_t | z_t)."""

from typing import Any

from latentkit._util.checks import one_of
from latentkit.core.latent_model import LatentVariableModel
from latentkit.latent.gates import Gate
from latentkit.latent.markov.chain import MarkovChain
from latentkit.latent.markov.gated import GatedMarkovChain


class HMM(LatentVariableModel):
    """A Markov chain of hidden states, each of which emits from one family.

    Args:
        family: the distribution of a step's values in each state.
        n_components: the number of states.
        allowed: "left-to-right", or a matrix that is False where a transition is forbidden.
        initial: "free", or "stationary" for the chain's own stationary distribution.
        gate: if given, a row's covariates give the probabilities of the transition out of it.

    Estimates:
        initial: the probability of each first state.
        transitions: states by states. Row i holds the probabilities of the next state after state i. With a gate, the
            gate's estimates for each state take its place. The estimates of the family follow.

    Example:
        >>> fit = lk.fit(lk.HMM(lk.Poisson(), 2), [0, 1, 0, 2, 1, 0, 9, 12, 8, 11])
        >>> fit.estimates["transitions"].shape
        (2, 2)
    """

    latent: MarkovChain

    def __init__(
        self, family: Any, n_components: int, allowed: Any = None, initial: str = "free", gate: Gate | None = None
    ) -> None:
        if gate is None:
            chain = MarkovChain(n_components, allowed, initial)
        elif one_of("initial", initial, ["free", "stationary"]) == "stationary":
            raise ValueError(
                "Transitions that depend on covariates have no stationary distribution. Use initial='free'."
            )
        else:
            chain = GatedMarkovChain(n_components, allowed, gate)
        super().__init__(chain, family)

    @property
    def allowed(self) -> Any:
        return self.latent.allowed

    @property
    def initial(self) -> str:
        return self.latent.initial

    @property
    def gate(self) -> Gate | None:
        return self.latent.gate if isinstance(self.latent, GatedMarkovChain) else None

    def __repr__(self) -> str:
        return f"HMM({self.family!r}, {self.n_components}{self.latent.options()})"
