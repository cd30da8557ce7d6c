"""The inputs of a regression or a gate: an intercept, chosen covariates and lags."""

from collections.abc import Iterable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from latentkit._util.checks import listed, whole_number
from latentkit.core.batch import Batch
from latentkit.core.fixed import project
from latentkit.core.module import Node, replace
from latentkit.core.numerics import AnyArray, matmul, namespace
from latentkit.core.parameters import Axis, Over
from latentkit.core.records import Context
from latentkit.data.moments import as_correlations, moments
from latentkit.data.schema import Schema
from latentkit.data.summary import Summary

MAX_LAGS = 1000


class Design(Node):
    """The design matrix of a regression or a gate: an intercept, the chosen covariates and then the lags.

    In a fit, the inputs are centred and whitened into features, so that no step depends on their units or on how nearly
    collinear they are. A direction in which they do not vary at all gets a feature that is always zero.

    Args:
        uses: the names or positions of the covariates to use. By default all of them.
        lags: how many earlier values of the modelled columns to add.
    """

    uses: tuple[str | int, ...] | None = eqx.field(static=True)
    lags: int
    positions: tuple[int, ...] = eqx.field(default=(), init=False, repr=False, static=True)  # among the covariates
    names: tuple[str, ...] = eqx.field(default=(), init=False, repr=False, static=True)  # the intercept first
    origin: AnyArray = eqx.field(default=None, init=False, repr=False)
    whitener: AnyArray = eqx.field(default=None, init=False, repr=False)  # features x inputs
    unwhitener: AnyArray = eqx.field(default=None, init=False, repr=False)  # its inverse, where it has one

    def __init__(self, uses: Any = None, lags: int = 0) -> None:
        if isinstance(uses, str) or not isinstance(uses, Iterable | None):
            uses = [uses]
        self.uses = None if uses is None else tuple(int(c) if isinstance(c, int | np.integer) else str(c) for c in uses)
        self.lags = whole_number("lags", lags, 0, MAX_LAGS)

    def arguments(self) -> list[str]:
        """The arguments that are not at their defaults, as they would be written in a call."""
        uses = [] if self.uses is None else [f"uses={list(self.uses)}"]
        return [*uses, f"lags={self.lags}"] if self.lags else uses

    def prepare(self, context: Context) -> Self:
        """The design with the names of its inputs and, in a fit, their whitening."""
        named = self.named(context.schema)
        return named if context.summary is None else named._whitened(context.summary)

    @property
    def axis(self) -> Axis:
        """The axis of an estimate that has a coefficient for each input."""
        labels = np.array(self.names, object) if self.names else None
        return Axis(Over.INPUTS, self.size or None, labels, n_lags=self.lags)

    def named(self, schema: Schema) -> Self:
        covariates = schema.covariate_schema
        chosen = range(covariates.n_columns) if self.uses is None else self.uses
        positions = tuple(covariates.position(column, "covariate") for column in chosen)
        responses = schema.take(range(schema.n_columns)).names or ()
        lagged = [f"{name} lag {lag + 1}" for lag in range(self.lags) for name in responses]
        return replace(
            self, positions=positions, names=("intercept", *(covariates.take(positions).names or ()), *lagged)
        )

    @property
    def size(self) -> int:
        """The number of features, including the intercept."""
        return len(self.names)

    def inputs(self, rows: Any) -> AnyArray:
        """The inputs without the intercept, as rows by inputs. `rows` is a batch, or the conditions of a summary."""
        parts = [rows.covariates[:, np.array(self.positions)]] if self.positions else []
        if self.lags:
            parts.append(rows.lags[:, : self.lags].reshape(len(rows.lags), -1))
        return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts, axis=1)

    def _whitened(self, summary: Summary) -> Self:
        if self.size == 1:
            return self
        origin, covariance = moments(self.inputs(summary.conditions), None)
        spreads, correlations = as_correlations(covariance)
        varies = spreads > 4 * np.finfo(float).eps * np.abs(origin)
        inverse = varies / np.where(varies, spreads, 1)
        values, vectors = np.linalg.eigh(correlations * np.outer(varies, varies))
        rounding = np.finfo(float).eps * (1 + np.abs(origin) * inverse).max()
        kept = values > max(1e-14, 4 * rounding**2) * self.size
        roots = np.sqrt(np.where(kept, values, 1))
        whitener = (vectors * kept / roots).T * inverse
        unwhitener = vectors * (kept * roots) * spreads[:, None]
        return replace(self, origin=origin, whitener=whitener, unwhitener=unwhitener)

    @property
    def varying(self) -> AnyArray:
        """Which features are not always zero."""
        if self.whitener is None:
            return np.ones(self.size, bool)
        xp = namespace(self.whitener)
        return xp.append(True, (self.whitener != 0).any(axis=1))

    @property
    def tied(self) -> np.ndarray:
        """Which coefficients are not identified, because inputs are collinear. The intercept is first."""
        if self.varying.all():
            return np.zeros(self.size, bool)
        lost = np.eye(self.size - 1) - self.unwhitener @ self.whitener
        shifted = np.abs(lost @ self.origin) > 1e-8 * (np.abs(lost) @ np.abs(self.origin))
        tied = np.abs(np.diagonal(lost)) > 1e-8
        return np.append((shifted & tied).any(), tied)

    def collinearity(self) -> str | None:
        """A sentence that names the collinear inputs, or None if there are none."""
        if self.varying.all():
            return None
        tied = np.flatnonzero(self.tied[1:])
        return (
            f"The covariates {listed(repr(self.names[j + 1]) for j in tied)} are collinear or constant, so other "
            "coefficients give the same fit. Leave the redundant ones out."
        )

    def features(self, batch: Batch) -> Float[Array, "f n"]:
        """The transposed design matrix: a row of ones, and then the whitened inputs."""
        ones = jnp.ones((1, len(batch.x)))
        if self.size == 1:
            return ones
        inputs = jnp.asarray(self.inputs(batch), float).T
        inputs = inputs if self.whitener is None else matmul(self.whitener, inputs - self.origin[:, None])
        return jnp.concatenate([ones, inputs])

    def in_units(self, coefficients: AnyArray) -> AnyArray:
        """Convert coefficients of the features, which lie along the last axis, to coefficients of the inputs."""
        if self.whitener is None:
            return coefficients
        slopes = coefficients[..., 1:] @ self.whitener
        xp = np if isinstance(slopes, np.ndarray) else jnp
        intercepts = coefficients[..., :1] - (slopes @ self.origin)[..., None]
        return xp.concatenate([intercepts, slopes], axis=-1)

    def constrained(
        self, values: Float[Array, "m f"], fixed: AnyArray, covariance: AnyArray = None
    ) -> Float[Array, "m f"]:
        """The nearest coefficients under `covariance` that have the `fixed` values, given in the inputs' units."""
        if fixed is None:
            return values
        rows = jnp.kron(jnp.eye(len(values)), self.in_units(jnp.eye(self.size)).T)
        covariance = jnp.eye(values.size) if covariance is None else covariance
        return project(values.ravel(), covariance, rows, fixed.ravel()).reshape(values.shape)

    def from_units(self, coefficients: np.ndarray) -> np.ndarray:
        """The inverse of `in_units`."""
        if self.whitener is None:
            return coefficients
        slopes = coefficients[..., 1:]
        return np.concatenate(
            [coefficients[..., :1] + (slopes @ self.origin)[..., None], slopes @ self.unwhitener], axis=-1
        )


def squeezed(values: np.ndarray) -> np.ndarray:
    """The values without their second axis, if it has only one response or class."""
    return values[:, 0] if values.shape[1] == 1 else values


def unsqueezed(values: AnyArray) -> AnyArray:
    """The inverse of `squeezed`."""
    return values.reshape(len(values), -1, values.shape[-1])
