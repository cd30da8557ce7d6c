"""Finite mixtures: p(x) = sum_k proportion_k p(x | component k)."""

from typing import Any

import numpy as np

from latentkit._util.checks import counted
from latentkit.core.family import Family
from latentkit.core.latent_model import LatentAndFamily, LatentVariableModel
from latentkit.core.records import Diagnosis, Evidence
from latentkit.families.gaussian.family import Gaussian
from latentkit.families.nested import MixtureFamily
from latentkit.latent.proportions import Proportions

COINCIDE = 0.01  # the largest difference, in standardised parameters, between components that count as one


class Mixture(LatentVariableModel):
    """A mixture of distributions from one family.

    Args:
        family: the distribution within each component: a `Family`, a `Distribution`, or factor analysis.
        n_components: the number of components.
        equal_proportions: whether the proportions are all the same, and are not estimated.

    Estimates:
        proportions: one for each component. The estimates of the family follow.

    Example:
        >>> fit = lk.fit(lk.Mixture(lk.Poisson(), 2), [0, 1, 0, 2, 1, 9, 12, 8, 11])
        >>> fit.predict([[1], [10]]).tolist()
        [0, 1]
    """

    latent: Proportions

    def __init__(self, family: Any, n_components: int, equal_proportions: bool = False) -> None:
        super().__init__(Proportions(n_components, equal_proportions), family)

    @property
    def equal_proportions(self) -> bool:
        return self.latent.equal

    def __repr__(self) -> str:
        equal = ", equal_proportions=True" if self.equal_proportions else ""
        return f"Mixture({self.family!r}, {self.n_components}{equal})"

    def as_family(self) -> Family:
        """The mixture as the distribution within each component of another model."""
        if self.equal_proportions:
            raise ValueError(f"{self!r} cannot serve as a family: there, a mixture's proportions are estimated.")
        return MixtureFamily(self.family, self.n_components)

    def diagnose(self, params: LatentAndFamily, evidence: Evidence | None = None) -> Diagnosis:
        return super().diagnose(params).with_note(self._redundancy(params))

    def _redundancy(self, params: LatentAndFamily) -> str | None:
        """Components that coincide are a fixed point of EM, though seldom a maximum."""
        hints = self.family.hints()
        if hints.n_outcomes is not None:
            n_params = self.n_params(params) or 0
            if n_params >= hints.n_outcomes:
                return (
                    f"The model is not identified: it has {n_params} parameters and a row has only {hints.n_outcomes} "
                    "possible values, so other estimates fit just as well. Use fewer components or more columns."
                )
        if hints.standardised is None:
            return None
        # Along a direction that favours no column, components that coincide are neighbours.
        points = hints.standardised(params.family)
        points = points[np.argsort(points @ np.sqrt(np.arange(2, 2 + points.shape[1])))]
        distinct = 1 + np.count_nonzero(np.abs(np.diff(points, axis=0)).max(axis=1) > COINCIDE)
        if distinct == len(points):
            return None
        return f"Some components coincide: the fit has {counted(int(distinct), 'distinct component')}."


class GaussianMixture(Mixture):
    """A mixture of multivariate normal distributions. It is short for `Mixture(Gaussian(covariance), n_components)`.

    Args:
        n_components: the number of components.
        covariance: "full", "tied", "diag", "spherical" or one of the 14 codes in `COVARIANCES`.

    Estimates:
        proportions: one for each component.
        means: components by columns.
        covariances: components by columns by columns, whatever the structure.

    Example:
        >>> x = np.random.default_rng(0).normal([[0], [6]] * 100, 1)
        >>> lk.fit(lk.GaussianMixture(2), x).estimates["means"].shape
        (2, 1)
    """

    def __init__(self, n_components: int, covariance: str = "full") -> None:
        super().__init__(Gaussian(covariance), n_components)

    @property
    def covariance(self) -> str:
        assert isinstance(self.family, Gaussian)
        return self.family.covariance

    def __repr__(self) -> str:
        return f"GaussianMixture({self.n_components}, {self.covariance!r})"
