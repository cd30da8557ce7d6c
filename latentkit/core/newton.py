"""Newton's method on unconstrained numbers, for M-steps with no closed form."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from latentkit.core.batch import Batch
from latentkit.core.composite import Child, Composite
from latentkit.core.constraints import Constraint
from latentkit.core.model import Model, constraints_of
from latentkit.core.module import Module, named_leaves, replace, title
from latentkit.core.numerics import matmul
from latentkit.core.parameters import Estimates, Param, Params

LEAST_CURVATURE = 1e-8  # relative to that along the axes
FARTHEST = 40.0  # in a logarithm or a logit, for a start that lies on a boundary
MOST_FREE = 500  # parameters, since the Hessian costs their square


def newton_step(
    gradient: Float[Array, " p"], hessian: Float[Array, "p p"], limits: Float[Array, " p"]
) -> tuple[Float[Array, " p"], Float[Array, " p"]]:
    """A step uphill that passes none of the `limits`, and the root of the curvature along each axis.

    Where the function curves upwards, the size of the curvature still gives a step uphill.
    """
    units = jnp.sqrt(jnp.abs(jnp.diagonal(hessian))) + 1e-150
    curvatures, axes = jnp.linalg.eigh(hessian / jnp.outer(units, units))
    change = matmul(axes, matmul(axes.T, gradient / units) / jnp.maximum(jnp.abs(curvatures), LEAST_CURVATURE)) / units
    return change / jnp.maximum(jnp.abs(change / limits).max(), 1), units


class _Derivatives(NamedTuple):
    gradient: Any
    hessian: Any


class WithFixedValues(Composite, Model):
    """A model that declares `constraints`, with some of its estimates fixed.

    Its own M-step knows nothing of them, and to overwrite its result would leave the free estimates short of their
    optimum: a variance about a free mean is not the variance about a fixed one. So each pass takes a Newton step on
    the objective itself.
    """

    model: Model
    exact = False  # pyright: ignore[reportIncompatibleMethodOverride, reportAssignmentType]
    missing_cells = True

    @classmethod
    def of(cls, model: Model, fixed: Estimates, params: Params) -> "WithFixedValues":
        if (size := sum(leaf.size for _, leaf in named_leaves(params))) > MOST_FREE:
            raise ValueError(
                f"{title(model)} has {size:,} parameters, past the limit of {MOST_FREE} for fixed= by Newton's "
                "method. Describe them in a parameters method as fixable, and heed self.fixed in m_step."
            )
        constraints = dict(zip(dict(named_leaves(params)), cls(model)._constraints(params), strict=True))
        if fixed.keys() - constraints.keys():
            raise ValueError(f"{title(model)} renames its parameters in estimates, so it must write hold and impose.")
        checked = {name: constraints[name].check_fixed(name, values) for name, values in fixed.items()}
        for name, values in checked.items():
            if (constraints[name].distance_to_boundary(values) == 0).any():
                raise ValueError(
                    f"The fixed {name} lies on a boundary, where Newton's method cannot work. Fix it just inside, or "
                    "describe it in a parameters method as fixable, and heed self.fixed in m_step."
                )
        return cls(replace(model, _fixed=checked))

    @property
    def __wrapped__(self) -> Model:
        return self.model

    @property
    def units(self) -> Any:
        return self.model.units

    def children(self) -> dict[str, Child]:
        return {"model": Child(self.model)}

    def split(self, params: Params) -> list[Params]:
        return [params]

    def join(self, params: Params, parts: Any) -> Params:
        return parts[0]

    def diagnose(self, params: Params, evidence: Any = None) -> Any:
        return self.model.diagnose(params, evidence)

    def _constraints(self, params: Params) -> list[Constraint]:
        described = self.model.parameters()
        return [described.get(name, Param()).constraint for name, _ in named_leaves(params)]

    def _to_free(self, params: Params) -> list[Array]:
        pairs = zip(self._constraints(params), jax.tree.leaves(params), strict=True)
        free = (constraint.to_free(jnp.asarray(leaf, float)) for constraint, leaf in pairs)
        return [jnp.nan_to_num(each, nan=0, posinf=FARTHEST, neginf=-FARTHEST) for each in free]

    def _moved(self, params: Params, change: Float[Array, " p"]) -> Params:
        """The parameters after a change in their free numbers, with the fixed values put back."""
        free, (leaves, structure) = self._to_free(params), jax.tree.flatten(params)
        changes = jnp.split(change, np.cumsum([len(each) for each in free])[:-1])
        parts = zip(self._constraints(params), free, changes, leaves, strict=True)
        moved = [
            constraint.from_free(own + step, leaf.shape).astype(leaf.dtype) for constraint, own, step, leaf in parts
        ]
        return self.model.impose(jax.tree.unflatten(structure, moved))

    def _derivatives(self, params: Params, gradient: Any) -> _Derivatives:
        """In the free numbers, of a function whose `gradient` in the parameters is given."""

        def slope(change: Array) -> tuple[Array, Array]:
            moved, pull_back = jax.vjp(lambda step: self._moved(params, step), change)
            (found,) = pull_back(gradient(moved))
            return found, found

        hessian, first = jax.jacfwd(slope, has_aux=True)(jnp.zeros(sum(map(len, self._to_free(params)))))
        return _Derivatives(first, hessian)

    def init(self, key: PRNGKeyArray, batch: Batch) -> Params:
        return self.model.init(key, batch)

    def e_step(self, params: Params, batch: Batch) -> tuple[_Derivatives, Scalar]:
        return self._derivatives(params, lambda at: self.gradient(at, batch)), self.model.e_step(params, batch)[1]

    def gradient(self, params: Params, batch: Batch) -> Params:
        return self.model.gradient(params, batch)

    def m_step(self, params: Params, stats: _Derivatives) -> Params:
        prior = self._derivatives(params, jax.grad(lambda at: jnp.asarray(self.log_prior(at), float)))
        pairs = zip(self._constraints(params), self._to_free(params), strict=True)
        limits = jnp.concatenate([jnp.full(len(free), constraint.longest_step) for constraint, free in pairs])
        gradient, hessian = jax.tree.map(jnp.add, stats, prior)
        # A number that only fixed entries depend on has no derivatives. It gets a curvature of its own, and stays.
        idle = (gradient == 0) & (jnp.diagonal(hessian) == 0)
        # Standard errors differentiate this step at the optimum, where the Hessian has no effect on it. The derivative
        # of its eigenvectors would not be finite there if two eigenvalues were equal.
        hessian = jax.lax.stop_gradient(hessian - jnp.diag(1.0 * idle))
        return self._moved(params, newton_step(gradient, hessian, limits)[0])

    def shorten(self, old: Params, new: Params, size: Scalar | float) -> Params:
        return self._moved(old, size * (jnp.concatenate(self._to_free(new)) - jnp.concatenate(self._to_free(old))))


def needs_newton(model: Model) -> bool:
    """Whether `fixed=` is to go by `WithFixedValues`, since the model declares constraints and nothing more."""
    own_way = type(model).hold is not Module.hold or any(each.fixable for each in model.parameters().values())
    return constraints_of(model) is not None and not own_way
