"""A distribution that is only a density, and is fitted by Newton's method."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit._util.checks import estimate
from latentkit.core.batch import Batch
from latentkit.core.constraints import Constraint, as_constraint
from latentkit.core.fixed import count_fixed, overwrite
from latentkit.core.module import replace, title
from latentkit.core.newton import newton_step
from latentkit.core.numerics import AnyArray, divide, take
from latentkit.core.parameters import COMPONENT, Estimates, Param
from latentkit.core.records import Context, Hints
from latentkit.families.distribution.adapter import Adapter, copies

MAX_DRIFT = 0.2  # past this, the Hessian is computed again


class _Unconstrained(NamedTuple):
    """The parameters on an unconstrained scale. `hessian` and `drift` do not enter the density."""

    values: dict[str, AnyArray]  # the free numbers of each parameter
    shapes: dict[str, AnyArray]  # an empty array for each, whose axes after the second are its shape
    hessian: AnyArray  # per row, as it was last computed
    drift: AnyArray  # how far the parameters have moved since then, in standard deviations of a row


class Numerical(Adapter):
    """One Newton step per pass on the free numbers, with the gradient and the Hessian by autodiff.

    The Hessian costs the most, so it is kept while the parameters hardly move.
    """

    # The count of each parameter's free numbers.
    sizes: tuple[tuple[str, int], ...] = eqx.field(default=(), init=False, repr=False, static=True)
    fixed_free: Any = eqx.field(default=None, init=False, repr=False)  # the free numbers of the fixed estimates
    exact = False

    def parameters(self) -> dict[str, Param]:
        names = dict(self.sizes) or self.distribution.constraints
        return {name: Param((COMPONENT, ...), self._constraint(name), fixable=True) for name in names}

    def hints(self) -> Hints:
        return super().hints()._replace(max_init_steps=30)

    def _constraint(self, name: str) -> Constraint:
        return as_constraint(name, self.distribution.constraints.get(name, "real"))

    def values(self, params: _Unconstrained, xp: Any) -> dict[str, Any]:
        return {
            n: self._constraint(n).from_free(xp.asarray(v), params.shapes[n].shape[1:])
            for n, v in params.values.items()
        }

    def _start(self, x: Float[Array, "n d"]) -> _Unconstrained:
        given = self.distribution.start(x)
        if not isinstance(given, dict) or self.distribution.constraints.keys() - given.keys():
            raise ValueError(f"{title(self)}.start must return a dict, with every name that is in its constraints.")
        given = {name: jnp.asarray(value, float) for name, value in given.items()}
        values = {name: self._constraint(name).to_free(value) for name, value in given.items()}
        shapes = {name: jnp.zeros((0, *value.shape)) for name, value in given.items()}
        return _Unconstrained(values, shapes, jnp.eye(sum(map(len, values.values()))), jnp.ones(()))

    def prepare(self, context: Context) -> Self:
        if context.summary is None:
            return self
        values = self.on_rows(Numerical._start, Batch.of(context.summary.sample)).values
        for name, free in values.items():
            if not np.isfinite(free).all():
                kind = self.distribution.constraints.get(name, "finite")
                raise ValueError(f"{title(self)}.start gives a value for {name!r} that is not strictly {kind}.")
        return replace(self, sizes=tuple((name, len(free)) for name, free in values.items()))

    def init(self, batch: Batch, n_components: int) -> _Unconstrained:
        return copies(self.on_rows(Numerical._start, batch), n_components)

    def statistics(self, params: _Unconstrained, batch: Batch, resp: Float[Array, "k n"]) -> tuple[Array, ...]:
        def log_prob(vector: Array, own: _Unconstrained, weights: Array) -> Float[Array, " n"]:
            # A row that a component cannot give has no responsibility, and its derivatives may not be finite.
            x = jnp.where(weights[:, None] > 0, batch.x, take(batch.x, weights.argmax())[None])
            return self.rows_log_prob(own._replace(values=_split(vector, own.values)), x)

        def value(vector: Array, own: _Unconstrained, weights: Array) -> Scalar:
            return weights @ log_prob(vector, own, weights)

        def curvatures(vector: Array, own: _Unconstrained, weights: Array) -> tuple[Array, Array]:
            """The Hessian, and the squared scores, which stand in where a kink leaves it no curvature."""
            return jax.hessian(value)(vector, own, weights), weights @ jax.jacfwd(log_prob)(vector, own, weights) ** 2

        def each(function: Callable[..., Any]) -> Any:
            results = jax.vmap(function)(jax.vmap(_joined)(params.values), params, resp.astype(float))
            live = resp.any(axis=1)
            return jax.tree.map(lambda v: jnp.where(jnp.expand_dims(live, range(1, v.ndim)), v, 0), results)

        stale = batch.init_labels is not None or jnp.max(params.drift) > MAX_DRIFT
        zeros = jnp.zeros(params.hessian.shape), jnp.zeros(params.hessian.shape[:2])
        return resp.sum(axis=1), each(jax.grad(value)), *jax.lax.cond(stale, lambda: each(curvatures), lambda: zeros)

    def m_step(self, params: _Unconstrained, stats: tuple[Array, ...]) -> _Unconstrained:
        def one(
            own: _Unconstrained, free: AnyArray, mass: Scalar, gradient: Array, hessian: Array, squares: Array
        ) -> _Unconstrained:
            fresh = squares.any()
            hessian -= jnp.diag(jnp.where(jnp.abs(jnp.diagonal(hessian)) < 1e-6 * squares, squares, 0))
            hessian = jnp.where(fresh, divide(hessian, mass, 0), own.hessian)
            gradient = divide(gradient, mass, 0)
            hessian = jnp.where(free[None] & free[:, None], hessian, -np.eye(len(gradient)))
            gradient = jnp.where(free, gradient, 0)
            limits = _joined({n: jnp.full(len(v), self._constraint(n).longest_step) for n, v in own.values.items()})
            change, units = newton_step(gradient, hessian, limits)
            moved = jnp.maximum(jnp.abs(change * units), jnp.abs(change / limits)).max()
            drift = jnp.where(fresh | (mass == 0), 0, own.drift) + moved
            return _Unconstrained(_split(_joined(own.values) + change, own.values), own.shapes, hessian, drift)

        if self.fixed_free is None:
            free = np.ones(params.hessian.shape[:2], bool)
        else:
            free = jnp.isnan(jax.vmap(_joined)(self.fixed_free))
        return self.impose(jax.vmap(one)(params, free, *stats))

    def hold(self, fixed: Estimates) -> Self:
        """A value must lie strictly inside its set. Under a joint constraint it is fixed whole, or not at all."""
        n_components = len(next(iter(fixed.values())))
        values = {name: np.full((n_components, size), np.nan) for name, size in self.sizes}
        for name, given in fixed.items():
            constraint = self._constraint(name)
            for k in np.flatnonzero(~np.isnan(given).reshape(n_components, -1).all(axis=1)):
                with np.errstate(all="ignore"):
                    values[name][k] = free = constraint.to_free(np.asarray(given[k]))
                if not np.isfinite(free if constraint.joint else free[~np.isnan(given[k]).ravel()]).all():
                    kind = self.distribution.constraints.get(name)
                    whole = ", and whole" if constraint.joint else ""
                    raise ValueError(f"The fixed {name} must be strictly {kind}{whole}, got {given[k]}.")
        return replace(super().hold(fixed), fixed_free=values)

    def impose(self, params: _Unconstrained) -> _Unconstrained:
        if self.fixed_free is None:
            return params
        return params._replace(values=jax.tree.map(overwrite, params.values, self.fixed_free))

    def shorten(self, old: _Unconstrained, new: _Unconstrained, size: Scalar | float) -> _Unconstrained:
        return new._replace(
            values=jax.tree.map(lambda a, b: a + size * (b - a), old.values, new.values), drift=new.drift + 1 - size
        )

    def metric(self, params: _Unconstrained) -> _Unconstrained:
        scales = jnp.sqrt(jnp.abs(jnp.diagonal(params.hessian, axis1=1, axis2=2))) + 1e-300
        values = jax.vmap(_split)(scales, params.values)
        return _Unconstrained(values, params.shapes, jnp.zeros_like(params.hessian), jnp.zeros_like(params.drift))

    def n_params(self, params: _Unconstrained) -> int:
        return params.hessian[:, 0].size - count_fixed(*jax.tree.leaves(self.fixed_free))

    def estimates(self, params: _Unconstrained) -> Estimates:
        return jax.tree.map(lambda *values: np.stack(values), *self.each(params))

    def from_estimates(self, estimates: Estimates, like: _Unconstrained) -> _Unconstrained:
        values = {}
        for name, empty in like.shapes.items():
            given = estimate(estimates, name, (len(empty), *empty.shape[2:]))
            with np.errstate(all="ignore"):
                free = np.stack([self._constraint(name).to_free(np.asarray(each)) for each in given])
            values[name] = np.nan_to_num(free, posinf=700, neginf=-700)  # on a boundary, as far as a float goes
        return like._replace(values=values)


def _joined(values: dict[str, Any]) -> Array:
    return jnp.concatenate([values[name] for name in sorted(values)])


def _split(vector: Array, like: dict[str, Any]) -> dict[str, Array]:
    names = sorted(like)
    return dict(zip(names, jnp.split(vector, np.cumsum([len(like[name]) for name in names])[:-1]), strict=True))
