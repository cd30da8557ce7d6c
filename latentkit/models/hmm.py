"""Hidden Markov models: p(x) = sum over paths z of initial[z_1] prod transitions[z_t-1, z_t] prod p(x_t | z_t)."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit.checks import one_of
from latentkit.engine.batch import Batch
from latentkit.engine.chains.contract import Chain, ChainStats
from latentkit.engine.chains.sweeps import Potentials
from latentkit.engine.contract import Estimates, Params, Stats, replace
from latentkit.families import simplex
from latentkit.families.wrapper import weighted_scales
from latentkit.models import markov
from latentkit.models.components import Components

MAX_STATES = 2048


class HMMParams(NamedTuple):
    initial: Any  # the roots of the probabilities
    transitions: Any  # likewise; from, to
    shares: Any  # of the steps in each state at the last M-step. They do not enter the likelihood
    family: Params


class HMM(Components, Chain):
    """A chain of `n_components` hidden states, each of which emits from `family`.

    `allowed` is "left-to-right", or a matrix that is False where a transition is forbidden. `initial` is "free", or
    "stationary" for the chain's own stationary distribution.
    """

    allowed: Any = eqx.field(static=True)
    initial: str
    dense: bool  # whether every transition and first state is known to be possible; set by `specialise`
    latent_estimates: ClassVar[tuple[str, ...]] = ("initial", "transitions")

    def __init__(self, family: Any, n_components: int, allowed: Any = None, initial: str = "free") -> None:
        super().__init__(family, n_components, MAX_STATES)
        pattern = markov.as_pattern(allowed, self.n_components)
        self.allowed = allowed if isinstance(allowed, str | None) else tuple(map(tuple, pattern.tolist()))
        self.initial, self.dense = one_of("initial", initial, ["free", "stationary"]), False
        if initial == "stationary":
            markov.refuse_reducible(pattern)

    def __repr__(self) -> str:
        allowed = repr(self.allowed) if isinstance(self.allowed, str) else "[...]"
        options = f", allowed={allowed}" * (self.allowed is not None) + ", initial='stationary'" * self._stationary
        return f"HMM({self.family!r}, {self.n_components}{options})"

    @property
    def _stationary(self) -> bool:
        return self.initial == "stationary"

    def least_distinct_rows(self) -> int:
        """States that emit the same few symbols can still differ in what follows them."""
        return 1 if self.measure == "discrete" else self.n_components

    def specialise(self, params: HMMParams) -> Self:
        least = min(np.abs(params.initial).min(), np.abs(params.transitions).min())
        return replace(self, dense=bool(least**2 > 1e-100), allowed=None)  # the parameters hold the pattern

    def blank(self, batch: Batch, capacity: int) -> HMMParams:
        k = self.n_components
        live = np.arange(capacity) < k
        allowed = np.tile(live, (capacity, 1))
        allowed[:k, :k] = markov.as_pattern(self.allowed, k)
        transitions = simplex.probabilities(allowed.astype(float))
        initial = markov.long_run(transitions)[0] if self._stationary else live / k
        return HMMParams(np.sqrt(initial), np.sqrt(transitions), live / k, self.family.init(batch, capacity))

    def _live(self, params: HMMParams) -> Array:
        return jnp.arange(len(params.shares)) < self.n_components

    def potentials(self, params: HMMParams) -> Potentials:
        log_initial, log_transitions = map(simplex.log_probabilities, (params.initial, params.transitions))
        present = jnp.where(self._live(params), 0, -jnp.inf)
        return Potentials(log_initial, log_transitions, lambda rows: self._log_joint(present, params, rows), self.dense)

    def log_joint(self, params: HMMParams, batch: Batch) -> Float[Array, "k n"]:
        return self._log_joint(jnp.where(self._live(params), jnp.log(params.shares + 1e-30), -jnp.inf), params, batch)

    def statistics(self, params: HMMParams, batch: Batch, resp: Float[Array, "k n"]) -> Stats:
        return self.family.statistics(params.family, batch, resp)

    def m_step(self, params: HMMParams, stats: ChainStats) -> HMMParams:
        """Baum-Welch: probabilities in proportion to the expected counts."""
        if self._stationary:
            initial, transitions = markov.stationary_step(jnp.asarray(params.transitions), stats.starts, stats.moves)
        else:
            initial, transitions = map(markov.from_counts, stats[:2], params[:2])
        shares = stats.mass / stats.mass.sum()
        return HMMParams(initial, transitions, shares, self.family.m_step(params.family, stats.emissions))

    def scales(self, params: HMMParams) -> HMMParams:
        roots = jnp.sqrt(jnp.abs(params.shares))
        transitions = jnp.broadcast_to(2 * roots[:, None], params.transitions.shape)
        family = weighted_scales(self.family, params.family, roots)
        return HMMParams(jnp.full_like(roots, 0.1), transitions, jnp.zeros_like(roots), family)

    def proportions(self, params: HMMParams) -> np.ndarray:
        return np.asarray(params.shares)

    def take(self, params: HMMParams, components: np.ndarray) -> HMMParams:
        taken = jax.tree.map(lambda leaf: leaf[components], params)
        return taken._replace(transitions=taken.transitions[:, components])

    def pattern(self, params: HMMParams) -> np.ndarray | None:
        allowed = np.asarray(params.transitions) != 0
        stays, leaves = np.diagonal(allowed), allowed | np.eye(len(allowed), dtype=bool)
        return None if stays.all() == stays.any() and leaves.all() and np.all(params.initial) else allowed

    def n_params(self, params: HMMParams) -> int | None:
        count = self.family.n_params(params.family)
        initial = 0 if self._stationary else np.count_nonzero(params.initial) - 1
        return (
            None if count is None else int(count + initial + np.count_nonzero(params.transitions) - self.n_components)
        )

    def stationary(self, params: HMMParams) -> np.ndarray:
        """The long-run share of steps in each state. If the chain has several, the one that its start leads to."""
        return simplex.probabilities(params.initial) @ markov.long_run(simplex.probabilities(params.transitions))

    def ahead(self, params: HMMParams, states: Float[np.ndarray, "s k"], steps: int) -> Float[np.ndarray, "s t k"]:
        """From the distribution of the present state, those of the next `steps`."""
        transitions = simplex.probabilities(params.transitions)
        return np.stack([states := states @ transitions for _ in range(steps)], axis=1)

    def sample(
        self, params: HMMParams, rng: np.random.Generator, n: int, first: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """One sequence. `first` is the distribution of its first state, if that is not the initial one."""
        initial: Any = simplex.probabilities(params.initial) if first is None else first
        path = markov.draw_path(initial, simplex.probabilities(params.transitions), rng, n)
        return self.family.sample(params.family, rng, path), path

    def estimates(self, params: HMMParams) -> Estimates:
        initial, transitions = (simplex.probabilities(np.asarray(roots)) for roots in params[:2])
        return {"initial": initial, "transitions": transitions, **self.family.estimates(params.family)}

    def from_estimates(self, estimates: Mapping[str, Any], like: HMMParams) -> HMMParams:
        k = self.n_components
        transitions = simplex.from_estimate(estimates, "transitions", (k, k))
        for i, j in np.argwhere((transitions != 0) & ~markov.as_pattern(self.allowed, k))[:1]:
            raise ValueError(f"The transition from state {i} to state {j} is forbidden, so its probability must be 0.")
        if self._stationary:
            markov.refuse_reducible(transitions != 0)
            initial = np.sqrt(markov.long_run(transitions**2)[0])
        else:
            initial = simplex.from_estimate(estimates, "initial", (k,))
        return HMMParams(initial, transitions, np.full(k, 1 / k), self.family.from_estimates(estimates, like.family))

    def violation(self, estimates: Estimates) -> str | None:
        if (
            self._stationary
            and np.abs(estimates["initial"] @ estimates["transitions"] - estimates["initial"]).max() > 1e-3
        ):
            return "the initial distribution is not the stationary one"
        return self.family.violation(estimates)
