"""Normal rows with missing cells.

With r = x - mean set to zero in the missing cells m, and P the precision, those cells have the conditional mean
-P_mm^-1 (P r)_m and the conditional covariance P_mm^-1. The density of the observed cells is that of the completed row
divided by that of the missing cells at their conditional mean. So only the small missing block of P is inverted.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from latentkit.core.numerics import AnyArray, matmul, small_inverses, take
from latentkit.families.gaussian import forms
from latentkit.families.gaussian.forms import GaussianParams, log_constant
from latentkit.families.gaussian.structures import whiten

HALF_LOG_2PI = math.log(2 * math.pi) / 2
MAX_BLOCK_VALUES = 2**19  # the limit on the entries of the missing blocks that are in memory at once

Offsets = Float[Array, "k d n"]
Resp = Float[Array, "k n"]


class Sums(NamedTuple):
    """The expected moments of the complete rows, about each component's own mean."""

    mass: AnyArray
    first: AnyArray
    second: AnyArray


class MissingCells:
    """The missing cells of one block, under zero-mean normals with these whiteners."""

    def __init__(self, whiteners: AnyArray, observed: Bool[Array, "n d"]) -> None:
        self.whiteners, self.missing = jnp.asarray(whiteners, float), ~jnp.asarray(observed).T
        self.aligned = self.whiteners.ndim == 2
        self.k, self.d = self.whiteners.shape[:2]
        self.constant = log_constant(GaussianParams(np.zeros((self.k, self.d)), self.whiteners))[:, None]
        self.precision = self.whiteners**2 if self.aligned else matmul(self.whiteners.mT, self.whiteners)

    def completed(self, offsets: Offsets) -> tuple[Offsets, Resp]:
        """The offsets with conditional means in the missing cells, and the observed cells' log density at zero."""
        offsets = jnp.where(self.missing[None], 0, offsets)
        if self.aligned:
            return offsets, self.constant - matmul(jnp.log(jnp.abs(self.whiteners)) - HALF_LOG_2PI, self.missing * 1.0)
        projections = matmul(self.precision, offsets)

        def one_pattern() -> tuple[Offsets, Resp]:
            covariance, log_det = self._of_first_row()
            return matmul(covariance, projections), jnp.broadcast_to(log_det[:, None], (self.k, projections.shape[2]))

        def row_by_row(size: int, missing: Array, projections: Offsets) -> tuple[Offsets, Resp]:
            columns, covariance, log_det = self._of_each_row(size, missing)
            own = jnp.take_along_axis(projections, jnp.minimum(columns, self.d - 1)[None], 1, mode="promise_in_bounds")
            shifts = (covariance * jnp.where((columns < self.d)[None], own, 0).swapaxes(0, 1)[None]).sum(axis=1)
            places = columns[:, None] == np.arange(self.d, dtype=np.int32)[None, :, None]
            return _total(jnp.where(places[:, None], shifts[:, :, None], 0)), log_det

        shifts, log_det = self._by_size(one_pattern, row_by_row, projections, _side_by_side)
        return offsets - shifts, self.constant + HALF_LOG_2PI * self.missing.sum(axis=0)[None] - log_det / 2

    def squared(self, completed: Offsets) -> Resp:
        """The squared Mahalanobis distance of the observed cells."""
        white = self.whiteners[:, :, None] * completed if self.aligned else matmul(self.whiteners, completed)
        return (white**2).sum(axis=1)

    def conditional_covariance(self, resp: Resp) -> Array:
        """The weighted sum of the conditional covariances; only its diagonal, for aligned axes."""
        if self.aligned:
            return matmul(resp, self.missing.T * 1.0) / self.precision

        def row_by_row(size: int, missing: Array, resp: Resp) -> Array:
            columns, covariance, _ = self._of_each_row(size, missing)
            values = (covariance * resp[None, None]).swapaxes(2, 3).reshape(-1, self.k)
            side = self.d + 1
            sums = jnp.zeros((side**2, self.k)).at[self._cells(columns).ravel()].add(values, mode="promise_in_bounds")
            return sums.T.reshape(self.k, side, side)[:, :-1, :-1]

        def one_pattern() -> Array:
            return resp.sum(axis=1)[:, None, None] * self._of_first_row()[0]

        return self._by_size(one_pattern, row_by_row, resp, lambda parts: parts.sum(axis=0))

    def drawn(self, offsets: Offsets, key: PRNGKeyArray | None, noise_scale: AnyArray = 1.0) -> Offsets:
        """The completed offsets. With a key, a draw: noise is added, minus its regression on its observed cells."""
        if key is None:
            return self.completed(offsets)[0]
        noise = jax.random.normal(key, offsets.shape, float) * noise_scale
        noise = noise / self.whiteners[:, :, None] if self.aligned else jnp.linalg.solve(self.whiteners, noise)
        return self.completed(offsets - noise)[0] + noise

    def _by_size(self, one_pattern: Callable[[], Any], row_by_row: Callable[..., Any], values: Array, join: Any) -> Any:
        """Call `row_by_row` with room for the largest number of cells that any row lacks.

        If many cells are missing, and the same ones in every row, call `one_pattern` instead.
        """
        sizes = sorted({min(2**power, self.d) for power in range(1, (self.d - 1).bit_length() + 1)} or {1})

        def branch(size: int) -> Any:
            n = values.shape[-1]
            rows = math.gcd(n, 1 << max(MAX_BLOCK_VALUES // (self.k * size * max(size, self.d)), 1).bit_length() - 1)
            if rows == n or n * self.k * size * max(size, self.d) <= MAX_BLOCK_VALUES:
                return row_by_row(size, self.missing, values)
            blocks = (jnp.moveaxis(v.reshape(*v.shape[:-1], -1, rows), -2, 0) for v in (self.missing, values))
            return jax.tree.map(join, lax.map(lambda pair: row_by_row(size, *pair), tuple(blocks)))

        index = (self.missing.sum(axis=0).max() > np.array(sizes)).sum()
        branches = [lambda size=size: branch(size) for size in sizes]
        if self.d <= 4:
            return lax.switch(index, branches)
        same = (index > 0) & (self.missing == self.missing[:, :1]).all()
        return lax.switch(jnp.where(same, len(sizes), index), [*branches, one_pattern])

    def _of_first_row(self) -> tuple[Float[Array, "k d d"], Float[Array, " k"]]:
        """For the first row's missing cells: P_mm^-1, padded with zeros to d x d, and log |P_mm|."""
        both = (self.missing[:, :1] & self.missing[:, 0][None])[None]
        root = whiten(jnp.where(both, self.precision, np.eye(self.d)[None]))
        return matmul(root.mT, root) * both, -2 * jnp.log(forms.diagonal(root)).sum(axis=1)

    def _cells(self, columns: Array) -> Array:
        return columns[:, None] * (self.d + 1) + columns[None]

    def _of_each_row(self, size: int, missing: Bool[Array, "d n"]) -> tuple[Array, Float[Array, "m m k n"], Resp]:
        """Each row's missing columns, padded with d; P_mm^-1; and log |P_mm|."""
        ranks = matmul(np.tri(self.d, dtype=np.float32), missing.astype(np.float32))
        columns = (ranks[None] <= np.arange(size, dtype=np.float32)[:, None, None]).sum(axis=1, dtype=np.int32)
        table = jnp.pad(self.precision, ((0, 0), (0, 1), (0, 1))).reshape(self.k, -1).T
        padding = np.eye(size)[:, :, None] * (columns == self.d)[None]
        return columns, *small_inverses(take(table, self._cells(columns)).swapaxes(2, 3) + padding[:, :, None])


def _total(terms: Array) -> Array:
    """The sum over the first axis. A short one is written out, so that XLA fuses it with its terms."""
    return terms.sum(axis=0) if len(terms) > 4 else sum((terms[i] for i in range(1, len(terms))), terms[0])


def _side_by_side(blocks: Array) -> Array:
    blocks = jnp.moveaxis(blocks, 0, -2)
    return blocks.reshape(*blocks.shape[:-2], -1)


class Incomplete:
    """Densities and moments of a block with missing cells. One that happens to have none takes the `usual` form."""

    def __init__(self, params: GaussianParams, usual: forms.Form, x: Array, observed: Bool[Array, "n d"]) -> None:
        self.params, self.usual, self.x, self.observed = params, usual, x, observed
        self.cells, self.quick = MissingCells(params.whiteners, observed), jnp.all(observed)

    def offsets(self) -> Offsets:
        return self.x.T[None] - self.params.means[:, :, None]

    def _terms(self) -> tuple[Resp, Resp]:
        completed, peak = self.cells.completed(self.offsets())
        return peak, self.cells.squared(completed)

    def _quick_terms(self) -> tuple[Resp, Resp]:
        log_prob = self._quick_log_prob()
        return jnp.broadcast_to(self.cells.constant, log_prob.shape), 2 * (self.cells.constant - log_prob)

    def _quick_log_prob(self) -> Resp:
        return self.usual.log_prob(self.x).astype(float)

    def _quick_sums(self, resp: Resp, unscaled_resp: Resp) -> Sums:
        stats = self.usual.statistics(self.x, resp.astype(self.x.dtype))
        return about(self.usual.moments(jax.tree.map(lambda leaf: leaf.astype(float), stats)), self.params.means)

    def terms(self) -> tuple[Resp, Resp]:
        """The log density at the mean, and the squared distance from it."""
        return lax.cond(self.quick, self._quick_terms, self._terms)

    def log_prob(self) -> Resp:
        def general() -> Resp:
            peak, squared = self._terms()
            return peak - squared / 2

        return lax.cond(self.quick, self._quick_log_prob, general).astype(self.x.dtype)

    def statistics(self, resp: Resp, unscaled_resp: Resp | None = None) -> Sums:
        """`unscaled_resp` weights the conditional covariances. By default `resp` does."""
        resp = resp.astype(float)
        unscaled = resp if unscaled_resp is None else unscaled_resp.astype(float)

        def general() -> Sums:
            offsets = self.cells.completed(self.offsets())[0]
            weighted = offsets * resp[:, None]
            second = (weighted * offsets).sum(axis=2) if self.cells.aligned else matmul(weighted, offsets.mT)
            return Sums(resp.sum(axis=1), weighted.sum(axis=2), second + self.cells.conditional_covariance(unscaled))

        return lax.cond(self.quick, lambda: self._quick_sums(resp, unscaled), general)


class IncompleteDiagonal(Incomplete):
    """With aligned axes a missing cell just drops out, so the expanded form needs only the mask as further features."""

    def __init__(self, params: GaussianParams, usual: forms.Form, x: Array, observed: Bool[Array, "n d"]) -> None:
        super().__init__(params, usual, x, observed)
        self.form = form = forms.ExpandedDiagonal(params, float)
        z = jnp.where(observed, x - form.origin[None], 0)
        self.quick = form.safe
        self.features = jnp.concatenate([z, z * z, observed.astype(float)], axis=1)
        self.peaks = jnp.log(jnp.abs(params.whiteners)) - HALF_LOG_2PI
        precision = self.cells.precision
        constants = self.peaks - precision * form.offsets**2 / 2
        self.natural = jnp.concatenate([precision * form.offsets, -precision / 2, constants], axis=1)

    def _quick_log_prob(self) -> Resp:
        return matmul(self.natural, self.features.T)

    def _quick_terms(self) -> tuple[Resp, Resp]:
        peak = matmul(self.peaks, self.observed.T * 1.0)
        return peak, 2 * (peak - self._quick_log_prob())

    def _quick_sums(self, resp: Resp, unscaled_resp: Resp) -> Sums:
        first, second, counts = jnp.split(matmul(resp, self.features), 3, axis=1)
        mass = resp.sum(axis=1)
        if unscaled_resp is resp:
            unexplained = (mass[:, None] - counts) / self.cells.precision
        else:
            unexplained = self.cells.conditional_covariance(unscaled_resp)
        offsets = self.form.offsets
        return Sums(mass, first - counts * offsets, second - offsets * (2 * first - counts * offsets) + unexplained)


def about(moments: forms.MomentSums, origin: AnyArray) -> Sums:
    """The same moments about another origin."""
    old, mass, first, second = moments
    shift = old - origin
    half = first + mass[:, None] * shift / 2
    cross = half * shift if second.ndim == 2 else half[:, :, None] * shift[:, None]
    return Sums(mass, first + mass[:, None] * shift, second + (2 * cross if second.ndim == 2 else cross + cross.mT))
