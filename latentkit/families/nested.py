"""A mixture as a family, so that each state of an HMM can emit from a mixture."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentkit._util.checks import whole_number
from latentkit.core import emission, simplex
from latentkit.core.batch import Batch
from latentkit.core.composite import Child, Composite
from latentkit.core.constraints import Simplex
from latentkit.core.family import Family, as_family
from latentkit.core.latent_model import MAX_COMPONENTS, by_component
from latentkit.core.module import Module
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import COMPONENT, Axis, Over, Param, Params, Stats, Stored
from latentkit.core.records import Collapse, Hints, Inputs, Moments
from latentkit.core.rules import Posterior, one_hot
from latentkit.data.summary import Summary

PREFIX = "mixture."


class NestedParams(NamedTuple):
    shares: AnyArray  # the square roots of the proportions; components by subcomponents
    family: Params  # with those two axes in front


class _Shares(Module):
    """The proportions of the subcomponents within each component."""

    size: int

    def parameters(self) -> dict[str, Param]:
        axes = COMPONENT, Axis(Over.SUBCOMPONENTS, self.size)
        roots = Stored(None, simplex.probabilities, simplex.roots_of)
        return {"proportions": Param(axes, Simplex(), stored=roots, fixable=True)}

    def inputs(self) -> Inputs:
        return Inputs()

    def metric(self, params: Array) -> Array:
        return jnp.full_like(params, 2)


class MixtureFamily(Composite, Family):
    """Each component is itself a mixture. Whatever the family ties is tied over all subcomponents of all components.

    `HMM(Mixture(family, size), k)` is short for `HMM(MixtureFamily(family, size), k)`.

    Args:
        family: the distribution within each subcomponent.
        size: the number of subcomponents in each component.

    Estimates:
        mixture.proportions: components by subcomponents.
        mixture.<name>: each estimate of the family, with those two axes in front.

    Example:
        >>> model = lk.HMM(lk.MixtureFamily(lk.Gaussian("diag"), 2), 3)
    """

    shares: _Shares
    family: Family

    def __init__(self, family: Any, size: int) -> None:
        self.family = as_family(family)
        self.shares = _Shares(whole_number("size", size, 1, MAX_COMPONENTS))
        if self.family.hints().n_subcomponents > 1:
            raise ValueError("A mixture of mixtures within a component is just a larger mixture. Use one.")

    @property
    def size(self) -> int:
        return self.shares.size

    def __repr__(self) -> str:
        return f"Mixture({self.family!r}, {self.size})"

    @property
    def _inner(self) -> Child:
        return Child(self.family, PREFIX, n_subcomponents=self.size)

    def children(self) -> dict[str, Child]:
        return {"shares": Child(self.shares, PREFIX), "family": self._inner}

    def _family_params(self, params: NestedParams) -> Params:
        """The family's parameters, with the subcomponents of all components on one axis."""
        return self._inner.merged(params.family)

    def hints(self) -> Hints:
        inner = super().hints()

        def sort_key(params: NestedParams) -> np.ndarray:
            locations = self._inner.unmerged(inner.sort_key(params))
            return np.einsum("km,kmd->kd", simplex.probabilities(params.shares), locations)

        return inner._replace(n_subcomponents=self.size, sort_key=sort_key, standardised=None, n_outcomes=None)

    def init(self, batch: Batch, n_components: int) -> NestedParams:
        roots = np.full((n_components, self.size), self.size**-0.5)
        return NestedParams(roots, self._inner.unmerged(self.family.init(batch, n_components * self.size)))

    def _within(self, params: NestedParams, batch: Batch) -> tuple[Float[Array, "m k n"], Float[Array, "k n"]]:
        """The posterior of the subcomponents within each component, and the component's log density."""
        log_prob = self._inner.unmerged(emission.log_prob(self.family, self._family_params(params), batch)).swapaxes(
            0, 1
        )
        log_joint = log_prob + simplex.log_probabilities(params.shares).T.astype(log_prob.dtype)[:, :, None]
        resp, value = Posterior()(log_joint.reshape(self.size, -1), batch)
        return resp.reshape(log_joint.shape), value.reshape(log_joint.shape[1:])

    def log_prob(self, params: NestedParams, batch: Batch) -> Float[Array, "k n"]:
        return self._within(params, batch)[1]

    def statistics(self, params: NestedParams, batch: Batch, resp: Float[Array, "k n"]) -> tuple[Array, Stats]:
        within = self._within(params, batch)[0]
        if batch.init_subcomponents is not None and batch.init_labels is not None:
            given = one_hot(batch.init_subcomponents % self.size, within[:, 0])[:, None]
            within = jnp.where(one_hot(batch.init_labels, resp)[None] > 0, given, within)
        joint = within.swapaxes(0, 1) * resp[:, None]
        return joint.sum(axis=2), emission.statistics(
            self.family, self._family_params(params), batch, self._inner.merged(joint)
        )

    def m_step(self, params: NestedParams, stats: tuple[Array, Stats]) -> NestedParams:
        family = self.family.m_step(self._family_params(params), stats[1])
        return self.join(params, [self.shares.impose(simplex.from_counts(stats[0], params.shares)), family])

    def metric(self, params: NestedParams) -> NestedParams:
        shares, family = self.split(super().metric(params))
        return self.join(params, [shares, by_component(family, jnp.abs(params.shares).ravel())])

    def collapse(self, params: NestedParams, mass: np.ndarray, summary: Summary) -> Collapse | None:
        masses = mass[:, None] * simplex.probabilities(params.shares)
        found = self.family.collapse(self._family_params(params), masses.ravel(), summary)
        if found is None:
            return None
        return Collapse(found.component // self.size, f"has a subcomponent that {found.cause}")

    def conditional_params(self, params: NestedParams, batch: Batch) -> Any:
        return self.family.conditional_params(self._family_params(params), batch)

    def moments(self, params: NestedParams, conditions: Any) -> Moments | None:
        if (inner := self.family.moments(self._family_params(params), conditions)) is None:
            return None
        split = (values.reshape(*values.shape[:-2], -1, self.size, values.shape[-1]) for values in inner)
        return Moments(*split).mixed(simplex.probabilities(params.shares))

    def sample_given(
        self, params: NestedParams, rng: np.random.Generator, labels: np.ndarray, conditions: Any, history: Any
    ) -> np.ndarray:
        subcomponents = labels * self.size + simplex.draw(simplex.probabilities(params.shares)[labels], rng)
        return self.family.sample_given(self._family_params(params), rng, subcomponents, conditions, history)

    def conditional_values(
        self, params: NestedParams, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "n k m"], Any]:
        return self._within(params, batch)[0].T, self.family.conditional_values(self._family_params(params), batch, key)

    def impute(
        self, params: NestedParams, values: Any, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        resp = (resp[:, :, None] * values[0]).reshape(len(resp), -1)
        resp = resp if rng is None else np.eye(resp.shape[1])[simplex.draw(resp, rng)]
        return self.family.impute(self._family_params(params), values[1], resp, rng)
