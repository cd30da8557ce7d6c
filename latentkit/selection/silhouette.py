"""The silhouette (Rousseeuw, 1987), from tiles of Euclidean distances that every labelling of the rows shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from latentkit._compile.runtime import compiled
from latentkit._util.checks import whole_number
from latentkit._util.threads import parallel_map, serial_blas, stop_if_cancelled
from latentkit.core.numerics import AnyArray
from latentkit.core.rules import add_by_label
from latentkit.data.buffers import allocate, power_of_two
from latentkit.data.conditions import refuse_reordered
from latentkit.data.dataset import Dataset
from latentkit.data.intake import as_dataset, check_weights
from latentkit.data.tables import as_source

ROWS = OTHERS = 128  # the shape of a tile of distances
TILES = 8  # the most tiles of rows in one compiled call
MOST_EXACT = 50_000  # with more rows than this, the mean is estimated by default
SAMPLE = 4_000  # the number of rows in that estimate
MOST_CELLS = 2048  # the most combinations of labels among labellings that share one computation of the distances


@dataclass(frozen=True)
class MeanSilhouette:
    """What `mean_silhouette` returns.

    Attributes:
        value: the weighted mean of the silhouettes.
        standard_error: the sampling error of that value, or 0 if it is exact.
        n_rows: the number of rows whose silhouettes were computed, each against all rows.
        exact: whether every row was used.
    """

    value: float
    standard_error: float
    n_rows: int
    exact: bool

    def __str__(self) -> str:
        how = (
            "exact"
            if self.exact
            else f"an estimate from {self.n_rows:,} rows, standard error {self.standard_error:.2g}"
        )
        return f"{self.value:.4f} ({how})"


def silhouette(data: Any, labels: Any, *, weights: Any = None, columns: Any = None) -> np.ndarray:
    """Each row's exact silhouette, (b - a) / max(a, b), from Euclidean distances (Rousseeuw, 1987).

    a is the row's mean distance to the rest of its cluster, and b is its least mean distance to another cluster.

    Args:
        data: an array or a table in memory. A row must have all of its values or none.
        labels: one cluster label per row, or the name of a column. There must be at least two clusters.
        weights: one weight per row, or the name of a column. A weight of 2 equals a repeated row.
        columns: the columns to measure distances in. By default, all but those that `labels` and `weights` name.

    Returns:
        One value per row, from -1 to 1. A row alone in its cluster gets 0, and a row with no values gets NaN.

    Example:
        >>> lk.silhouette([[0.0], [2.0], [8.0], [10.0]], [0, 0, 1, 1]).round(2).tolist()
        [0.78, 0.71, 0.71, 0.78]
    """
    dataset, codes, weights = _read(data, labels, weights, columns)
    return dataset.restore(_values(dataset.x, weights, [codes], np.arange(dataset.n))[0], np.nan)


def mean_silhouette(
    data: Any, labels: Any, *, weights: Any = None, columns: Any = None, sample: int | None = None, seed: int = 0
) -> MeanSilhouette:
    """The weighted mean of the rows' silhouettes: exact up to 50,000 rows, and estimated from a sample above that.

    Args:
        data: as for `silhouette`.
        labels: one cluster label per row, or the name of a column.
        weights: one weight per row, or the name of a column.
        columns: the columns to measure distances in.
        sample: about how many rows to estimate the mean from. Each is still compared with all rows. By default it is
            4,000 for large data. The number of rows gives the exact mean.
        seed: the seed for drawing those rows.

    Returns:
        A record with the mean as `value`, its `standard_error` (0 if exact), the `n_rows` used, and `exact`.

    Example:
        >>> print(lk.mean_silhouette([[0.0], [2.0], [8.0], [10.0]], [0, 0, 1, 1]))
        0.7460 (exact)
    """
    dataset, codes, weights = _read(data, labels, weights, columns)
    sample = None if sample is None else whole_number("sample", sample, 2)
    return mean_silhouettes(dataset.x, weights, [codes], whole_number("seed", seed, 0), sample)[0]


def as_codes(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Labels as 0, 1, ..., if they make at least two groups."""
    try:
        codes = np.unique(labels, return_inverse=True)[1]
    except TypeError:
        raise ValueError("The labels are of mixed types.") from None
    if np.count_nonzero(np.bincount(codes, weights)) < 2:
        raise ValueError("A silhouette needs at least two groups, but every row is in one cluster.")
    return codes.astype(np.int32)


def mean_silhouettes(
    x: np.ndarray, weights: np.ndarray, labellings: Sequence[np.ndarray], seed: int, sample: int | None = None
) -> list[MeanSilhouette]:
    """The mean silhouette of each labelling. A sample is stratified by the finest one, so that no group is missed."""
    n, total = len(x), weights.sum()
    if sample is None:
        sample = n if n <= MOST_EXACT else SAMPLE
    if sample + 2 * max(map(np.max, labellings)) + 2 >= n:  # each group adds up to two draws
        means = _values(x, weights, labellings, np.arange(n)) @ weights / total
        return [MeanSilhouette(float(mean), 0.0, n, True) for mean in means]
    strata, rng = max(labellings, key=np.max), np.random.default_rng(seed)
    members = np.split(np.argsort(strata, kind="stable"), np.cumsum(np.bincount(strata))[:-1])
    members = [rows for rows in members if weights[rows].any()]
    shares = np.array([weights[rows].sum() for rows in members]) / total
    draws = [
        rng.choice(rows, max(2, round(sample * share)), p=weights[rows] / weights[rows].sum())
        for rows, share in zip(members, shares, strict=True)
    ]
    values = np.split(_values(x, weights, labellings, np.concatenate(draws)), np.cumsum(list(map(len, draws)))[:-1], 1)
    means = shares @ np.array([part.mean(axis=1) for part in values])
    variances = shares**2 @ np.array([part.var(axis=1, ddof=1) / part.shape[1] for part in values])
    count = sum(map(len, draws))
    return [MeanSilhouette(float(m), float(v**0.5), count, False) for m, v in zip(means, variances, strict=True)]


def _read(data: Any, labels: Any, weights: Any, columns: Any) -> tuple[Dataset, np.ndarray, np.ndarray]:
    refuse_reordered(data, {"labels": labels, "weights": weights})
    source = as_source(data, columns, besides=[labels, weights])
    labels = source.per_row("labels", labels, numeric=False)
    weights = np.ones(len(labels)) if weights is None else source.per_row("weights", weights).astype(float)
    dataset = as_dataset(source, np.dtype(np.float64))
    dataset.refuse_incomplete("A silhouette")
    check_weights(weights, dataset.restore(np.ones(dataset.n, bool), False), source)
    labels, weights = dataset.gather(labels), dataset.gather(weights)
    if labels.dtype.kind in "fO":
        import pandas as pd

        missing = np.flatnonzero(pd.isna(labels))
        if len(missing):
            raise ValueError(f"The label of {dataset.place(missing[0])} is missing.")
    if not weights.any():
        raise ValueError("Every weight is zero.")
    return dataset, as_codes(labels, weights), weights


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Form:
    expanded: bool  # whether squared distances may be expanded into a matrix product


class _Points(NamedTuple):
    z: AnyArray  # rows x columns
    weights: AnyArray
    cells: AnyArray  # each row's combination of labels


@serial_blas
def _values(x: np.ndarray, weights: np.ndarray, labellings: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """The silhouettes of `rows`, each against all of `x`, as an array of labellings by rows.

    Distances are summed once, for each combination of labels that occurs. Any labelling's groups are unions of those.
    """
    cells = labellings[0]
    for codes in labellings[1:]:
        cells = np.unique(cells.astype(np.int64) * (codes.max() + 1) + codes, return_inverse=True)[1]
        if cells.max() >= MOST_CELLS:
            half = len(labellings) // 2
            return np.vstack([_values(x, weights, part, rows) for part in (labellings[:half], labellings[half:])])
    groups = np.zeros((len(labellings), _padded_size(cells.max() + 1, 16)), np.int32)
    groups[:, cells] = labellings
    masses = np.stack([np.bincount(codes, weights, _padded_size(groups.max() + 1, 16)) for codes in labellings])
    n, size = len(x), _padded_size(len(x), 4096)  # only the real tiles are touched

    def padded(values: np.ndarray, dtype: type) -> np.ndarray:
        buffer = allocate((size, *values.shape[1:]), dtype, 0)
        buffer[:n], buffer[n : n + OTHERS] = values, 0
        return buffer

    all_rows = _Points(padded(x, float), padded(weights, float), padded(cells, np.int32))
    centre = x.mean(axis=0, dtype=float)
    form = _Form(all(_expandable(x, centre, codes) for codes in labellings))
    if form.expanded:
        all_rows.z[:n] -= centre

    def some(start: int) -> np.ndarray:
        stop_if_cancelled()
        chosen = rows[start : start + step]
        picks = np.resize(chosen, (TILES, ROWS))
        counts = np.int32(-(-len(chosen) // ROWS)), np.int32(-(-n // OTHERS))
        values = _tiles(_Points(*(part[picks] for part in all_rows)), all_rows, groups, masses, counts, form)
        return np.asarray(values).reshape(-1, len(labellings))[: len(chosen)]

    step = ROWS * int(np.clip(2**18 // n, 1, TILES))  # short calls, so that Ctrl-C is answered
    return np.concatenate(parallel_map(some, range(0, len(rows), step))).T


def _padded_size(needed: int, least: int) -> int:
    """A power of two, so that nearby sizes share a program."""
    return max(least, power_of_two(needed))


def _expandable(x: np.ndarray, centre: np.ndarray, codes: np.ndarray) -> bool:
    """Whether every group is wide enough, for the data's extent, to survive the rounding of |a|^2 + |b|^2 - 2 a.b."""
    sample = slice(None, None, 1 + len(x) // 2**14)
    z, codes = x[sample] - centre, codes[sample]
    first = np.zeros(codes.max() + 1, int)
    first[codes] = np.arange(len(z))
    squares = np.bincount(codes, ((z - z[first[codes]]) ** 2).sum(axis=1))
    spreads = squares[squares > 0] / np.bincount(codes)[squares > 0]
    return bool((z**2).sum(axis=1).max() < 1e6 * spreads.min(initial=np.inf))


@compiled
def _tiles(
    rows: _Points, all_rows: _Points, groups: AnyArray, masses: AnyArray, counts: tuple[AnyArray, AnyArray], form: _Form
) -> jax.Array:
    def one_tile(tile: jax.Array, out: jax.Array) -> jax.Array:
        mine = _Points(*(part[tile] for part in rows))
        across, my_norms = -2 * mine.z.T, (mine.z**2).sum(axis=1)

        def add(index: jax.Array, totals: jax.Array) -> jax.Array:
            others = _Points(*(lax.dynamic_slice_in_dim(part, index * OTHERS, OTHERS) for part in all_rows))
            if form.expanded:
                norms = (others.z**2).sum(axis=1)[:, None] + my_norms[None]
                squares = norms + others.z @ across
                # What rounding leaves of a distance of zero would be magnified by the root.
                squares = jnp.where(squares > 16 * np.finfo(float).eps * norms, squares, 0)
            else:
                squares = ((others.z[:, :, None] - mine.z.T[None]) ** 2).sum(axis=1)
            return add_by_label(totals, jnp.sqrt(squares), others.weights, others.cells)

        totals = lax.fori_loop(0, counts[1], add, jnp.zeros((groups.shape[1], ROWS)))
        return out.at[tile].set(jax.vmap(partial(_from_totals, totals, mine))(groups, masses).T)

    return lax.fori_loop(0, counts[0], one_tile, jnp.zeros((TILES, ROWS, len(masses))))


def _from_totals(by_cell: jax.Array, mine: _Points, groups: jax.Array, mass: jax.Array) -> jax.Array:
    """Silhouettes from each row's weighted sum of distances to each cell.

    A row of weight 3 counts as three rows, so two of them are among its own peers.
    """
    totals, labels = jnp.zeros((len(mass), ROWS)).at[groups].add(by_cell), groups[mine.cells]
    own = jnp.arange(len(mass))[:, None] == labels[None]
    peers = mass[labels] - jnp.minimum(mine.weights, 1)
    a = jnp.where(own, totals, 0).sum(axis=0) / peers
    b = jnp.where(own | (mass == 0)[:, None], jnp.inf, totals / mass[:, None]).min(axis=0)
    return jnp.where((peers > 1e-12 * mass[labels]) & (jnp.maximum(a, b) > 0), (b - a) / jnp.maximum(a, b), 0)
