"""What the regression families share."""

from typing import Self

import jax
import numpy as np

from latentkit.core.family import Family
from latentkit.core.module import Module, replace
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import COMPONENT, Axis, Estimates, Param, Params, Role
from latentkit.core.records import Collapse, Context, Diagnosis, Evidence, Inputs
from latentkit.families.regression.design import Design, unsqueezed


class Conditional(Module):
    """A module that depends on covariates or lags, through a `Design`."""

    design: Design

    @property
    def uses(self) -> tuple[str | int, ...] | None:
        return self.design.uses

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.design.arguments())})"

    def inputs(self) -> Inputs:
        return Inputs(covariates=self.uses != (), lags=self.design.lags)

    def prepare(self, context: Context) -> Self:
        return replace(self, design=self.design.prepare(context))

    def diagnose(self, params: Params, evidence: Evidence | None = None) -> Diagnosis:
        return Diagnosis().with_note(self.design.collinearity())


class Regression(Conditional, Family):
    """`coefficients` are components by inputs, with an axis between for several responses or classes."""

    def _coefficients(self, between: Axis) -> Param:
        axes = COMPONENT, between._replace(optional=True), self.design.axis
        return Param(axes, role=Role.COEFFICIENTS, fixable=True)

    def hold(self, fixed: Estimates) -> Self:
        if "coefficients" in fixed and not self.design.varying.all():
            raise ValueError(f"Coefficients cannot be fixed here. {self.design.collinearity()}")
        return super().hold(fixed)

    @property
    def _fixed_coefficients(self) -> AnyArray:
        """The fixed coefficients, as components by responses by inputs, or None."""
        return unsqueezed(self.fixed["coefficients"]) if "coefficients" in self.fixed else None

    def _imposed(self, coefficients: AnyArray) -> AnyArray:
        fixed = self._fixed_coefficients
        return coefficients if fixed is None else jax.vmap(self.design.constrained)(coefficients, fixed)

    def _too_few_rows(self, mass: np.ndarray, n_extra: int) -> Collapse | None:
        """A component needs more rows than it has coefficients, or it passes through them exactly."""
        fixed = self._fixed_coefficients
        n_fixed = 0 if fixed is None else (~np.isnan(fixed)).sum(axis=2).min(axis=1)
        needs = np.broadcast_to(self.design.varying.sum() + n_extra - n_fixed, mass.shape)
        k = int((mass - needs).argmin())
        least = needs[k]
        if mass[k] >= least - 0.1:
            return None
        return Collapse(k, f"holds {mass[k]:.1f} rows, too few for its coefficients: it needs at least {least}")
