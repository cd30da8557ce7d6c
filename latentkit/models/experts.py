"""Mixtures of experts (Jacobs and others, 1991): p(y | x) = sum_k gate_k(x) p(y | x, expert k)."""

from typing import Any

from latentkit.core.composite import Child
from latentkit.core.family import Family
from latentkit.core.latent_model import LatentVariableModel
from latentkit.latent.gated import GatedProportions
from latentkit.latent.gates import Gate


class MixtureOfExperts(LatentVariableModel):
    """Experts from one family, weighted by a gate on the covariates.

    Args:
        expert: the family, which is usually a regression.
        n_components: the number of experts.
        gate: the model of each expert's probability, given the covariates. By default `SoftmaxGate()`.

    Estimates:
        Those of the family, such as "coefficients", and then those of the gate. For `SoftmaxGate` that is "gate", as
        components by inputs.

    Example:
        >>> model = lk.MixtureOfExperts(lk.LinearRegression(), 2)  # then lk.fit(model, y, covariates=x)
    """

    latent: GatedProportions

    def __init__(self, expert: Any, n_components: int, gate: Gate | None = None) -> None:
        super().__init__(GatedProportions(n_components, gate), expert)

    @property
    def expert(self) -> Family:
        return self.family

    @property
    def gate(self) -> Gate:
        return self.latent.gate

    def __repr__(self) -> str:
        gate = "" if repr(self.gate) == "SoftmaxGate()" else f", gate={self.gate!r}"
        return f"MixtureOfExperts({self.family!r}, {self.n_components}{gate})"

    def children(self) -> dict[str, Child]:
        """The experts are shown before the gate."""
        return {"family": Child(self.family), "latent": Child(self.latent)}
