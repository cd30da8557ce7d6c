"""The hidden chain of an HMM: p(z) = initial[z_1] prod transitions[z_t-1, z_t]."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit._util.checks import listed, one_of, whole_number
from latentkit.core import simplex
from latentkit.core.batch import Batch
from latentkit.core.constraints import Simplex
from latentkit.core.latent import Marginals
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import COMPONENT, Estimates, Param, Params, Role, Stats, Stored
from latentkit.core.records import Context, Diagnosis, Evidence, Hints, Inputs
from latentkit.latent.markov import transitions as markov
from latentkit.latent.markov.inference import Chain, ChainCounts
from latentkit.latent.markov.starts import chain_strategy
from latentkit.partitions.strategy import Strategy

MAX_STATES = 2048


class ChainParams(NamedTuple):
    initial: AnyArray  # the square roots of the probabilities
    transitions: AnyArray  # square roots too; from by to. With a gate, they only show which transitions are allowed
    shares: AnyArray  # each state's share of the steps at the last M-step. They do not enter the likelihood
    gate: Params = None  # one for each state that is left, along the first axis


class ChainStats(NamedTuple):
    starts: AnyArray  # the weighted count of sequences that begin in each state
    transitions: Stats  # the weighted counts of transitions, or the statistics of a gate
    mass: AnyArray  # the weighted count of steps in each state


class MarkovChain(Chain):
    """The latent structure of a hidden Markov model.

    Args:
        n_components: the number of states.
        allowed: "left-to-right", or a matrix that is False where a transition is forbidden.
        initial: "free", or "stationary" for the chain's own stationary distribution.

    Estimates:
        initial: the probability of each first state.
        transitions: states by states. Row i holds the probabilities of the next state after state i.

    Example:
        >>> model = lk.LatentVariableModel(lk.MarkovChain(3, allowed="left-to-right"), lk.Gaussian())
    """

    allowed: Any = eqx.field(static=True)
    initial: str
    prior_counts: AnyArray = eqx.field(default=None, init=False, repr=False)  # of a Dirichlet prior

    def __init__(self, n_components: int, allowed: Any = None, initial: str = "free") -> None:
        self.n_components = whole_number("n_components", n_components, 1, MAX_STATES)
        pattern = markov.as_pattern(allowed, self.n_components)
        self.allowed = allowed if isinstance(allowed, str | None) else tuple(map(tuple, pattern.tolist()))
        self.initial = one_of("initial", initial, ["free", "stationary"])
        if self._stationary:
            markov.refuse_reducible(pattern)

    def options(self) -> str:
        """The arguments that are not at their defaults, each after a comma."""
        rows = ("".join(str(int(cell)) for cell in row) for row in self.allowed or ())
        allowed = repr(self.allowed) if isinstance(self.allowed, str) else f"[{listed(rows, 8)}]"
        shown = "" if self.allowed is None else f", allowed={allowed}"
        return f"{shown}, initial='stationary'" if self._stationary else shown

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_components}{self.options()})"

    @property
    def _stationary(self) -> bool:
        return self.initial == "stationary"

    @property
    def _pattern(self) -> np.ndarray:
        return markov.as_pattern(self.allowed, self.n_components)

    def parameters(self) -> dict[str, Param]:
        def restriction(estimates: Estimates) -> str | None:
            moved = np.abs(estimates["initial"] @ estimates["transitions"] - estimates["initial"]).max()
            return "the initial distribution is not the stationary one" if moved > 1e-3 else None

        initial = Stored("initial", simplex.probabilities, simplex.roots_of)
        transitions = Stored("transitions", simplex.probabilities, simplex.roots_of)
        first = Param((COMPONENT,), Simplex(), Role.PROPORTIONS, initial, fixable=True)
        allowed = Simplex(None if self.allowed is None else self._pattern)
        return {
            "initial": first._replace(required=False, restriction=restriction) if self._stationary else first,
            "transitions": Param((COMPONENT, COMPONENT), allowed, Role.TRANSITIONS, transitions, fixable=True),
        }

    def inputs(self) -> Inputs:
        return Inputs(prior=("transitions",))

    def hints(self) -> Hints:
        return super().hints()._replace(may_cut_sequences=self.allowed is None)

    def prepare(self, context: Context) -> Self:
        counts = None if context.prior is None else context.prior.transitions * context.live
        return replace(self, prior_counts=counts)

    def specialise(self, params: ChainParams, shared: bool) -> Self:
        """The parameters hold the pattern, so that all patterns share programs."""
        least = min(np.abs(params.initial).min(), np.abs(params.transitions).min())
        return replace(self, dense=bool(least**2 > 1e-100), allowed=None)

    def init(self, capacity: int) -> ChainParams:
        k = self.n_components
        live = np.arange(capacity) < k
        allowed = np.tile(live, (capacity, 1))
        allowed[:k, :k] = self._pattern
        transitions = simplex.probabilities(allowed.astype(float))
        initial = markov.long_run(transitions)[0] if self._stationary else live / k
        return ChainParams(np.sqrt(initial), np.sqrt(transitions), live / k)

    def log_initial(self, params: ChainParams) -> Float[Array, " k"]:
        return simplex.log_probabilities(params.initial)

    def log_transitions(self, params: ChainParams, rows: Batch) -> Float[Array, "k k *n"]:
        return simplex.log_probabilities(params.transitions)

    def log_weights(self, params: ChainParams, batch: Batch) -> Float[Array, "k 1"]:
        return jnp.where(self.live(len(params.shares)), jnp.log(params.shares + 1e-30), -jnp.inf)[:, None]

    def statistics(self, params: ChainParams, batch: Batch, marginals: Marginals) -> ChainStats:
        counts: ChainCounts = marginals.joint
        return ChainStats(counts.starts, counts.transitions, super().statistics(params, batch, marginals))

    def m_step(self, params: ChainParams, stats: ChainStats) -> ChainParams:
        """Baum-Welch: probabilities in proportion to the expected counts."""
        starts, counts = stats.starts, stats.transitions
        if self.prior_counts is not None:
            if not self._stationary:
                starts = starts + self.prior_counts
            counts = counts + self.prior_counts[None]
        if not self._stationary:
            initial = markov.from_counts(starts, params.initial)
            transitions = markov.from_counts(counts, params.transitions)
        elif "transitions" in self.fixed:
            initial, transitions = params.initial, params.transitions
        else:
            initial, transitions = markov.stationary_step(jnp.asarray(params.transitions), starts, counts)
        return self.impose(ChainParams(initial, transitions, stats.mass / stats.mass.sum()))

    def log_prior(self, params: ChainParams) -> Scalar | float:
        """A Dirichlet prior on the transitions that are allowed out of each state, and on a free first state."""
        if (counts := self.prior_counts) is None:
            return 0.0
        roots = jnp.concatenate([params.transitions, params.initial[None]])
        rows = jnp.append(counts > 0, not self._stationary)
        return (jnp.where((roots != 0) & rows[:, None], simplex.log_probabilities(roots), 0) @ counts).sum()

    def _refuse_forbidden(self, transitions: np.ndarray, consequence: str) -> None:
        if len(forbidden := np.argwhere((transitions > 0) & ~self._pattern)):
            source, target = forbidden[0]
            raise ValueError(f"The transition from state {source} to state {target} is forbidden, so {consequence}.")

    def hold(self, fixed: Estimates) -> Self:
        if "transitions" in fixed:
            self._refuse_forbidden(fixed["transitions"], "it can be fixed only at 0")
        chain = super().hold(fixed)
        if not self._stationary:
            return chain
        if "initial" in fixed or np.isnan(chain.fixed["transitions"]).any():
            raise ValueError(
                "With initial='stationary', the transitions can be fixed only as a whole, and initial not."
            )
        transitions = chain.fixed["transitions"]
        markov.refuse_reducible(transitions > 0)
        return super().hold(fixed | {"initial": markov.long_run(transitions)[0]})

    def component_metric(self, params: ChainParams) -> Float[Array, " k"]:
        return jnp.sqrt(jnp.abs(params.shares))

    def metric(self, params: ChainParams) -> ChainParams:
        roots = self.component_metric(params)
        transitions = jnp.broadcast_to(2 * roots[:, None], params.transitions.shape)
        return ChainParams(jnp.full_like(roots, 0.1), transitions, jnp.zeros_like(roots))

    def proportions(self, params: ChainParams) -> np.ndarray:
        return np.asarray(params.shares)

    def take(self, params: ChainParams, components: np.ndarray) -> ChainParams:
        taken = jax.tree.map(lambda leaf: leaf[components], params)
        return taken._replace(transitions=taken.transitions[:, components])

    def strategy(self, params: ChainParams) -> Strategy:
        allowed = np.asarray(params.transitions) != 0
        stays = np.diagonal(allowed)
        leaves = allowed | np.eye(len(allowed), dtype=bool)
        exchangeable = stays.all() == stays.any() and leaves.all() and np.all(params.initial)
        return chain_strategy(None if exchangeable else allowed)

    def diagnose(self, params: ChainParams, evidence: Evidence | None = None) -> Diagnosis:
        zeros = not np.all(params.initial) or ((params.transitions != 0) != self._pattern).any()
        return Diagnosis().with_note("The zeros of init were held." if zeros and not self.fixed else None)

    def _n_free(self, params: ChainParams, name: str) -> int:
        """A probability that starts at zero stays at zero, so it is not counted as a parameter."""
        roots = np.asarray(getattr(params, name))
        return Simplex(roots != 0).n_free(roots.shape, self.fixed.get(name))

    def n_params(self, params: ChainParams) -> int:
        return self._n_free(params, "transitions") + (0 if self._stationary else self._n_free(params, "initial"))

    def from_estimates(self, estimates: Estimates, like: ChainParams) -> ChainParams:
        params = super().from_estimates(estimates, like)
        self._refuse_forbidden(params.transitions, "its probability must be 0")
        if self._stationary:
            markov.refuse_reducible(params.transitions != 0)
            params = params._replace(initial=np.sqrt(markov.long_run(params.transitions**2)[0]))
        return params._replace(shares=np.full(self.n_components, 1 / self.n_components))

    def initial_probabilities(self, params: ChainParams) -> np.ndarray:
        return simplex.probabilities(params.initial)

    def transition_matrix(self, params: ChainParams) -> np.ndarray:
        return simplex.probabilities(params.transitions)
