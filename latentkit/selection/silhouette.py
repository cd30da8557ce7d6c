"""The silhouette (Rousseeuw, 1987), from tiles of Euclidean distances that every labelling of the rows shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from latentkit.checks import whole_number
from latentkit.data.buffers import allocate, power_of_two
from latentkit.data.conditions import refuse_reordered
from latentkit.data.dataset import Dataset
from latentkit.data.intake import as_dataset, check_weights
from latentkit.data.tables import as_source
from latentkit.engine.rules import add_by_label
from latentkit.engine.runtime import compiled
from latentkit.threads import parallel_map, serial_blas, stop_if_cancelled

ROWS = OTHERS = 128  # a tile of distances
TILES = 8  # of rows in one compiled call
MOST_EXACT = 50_000  # rows; past this, a mean is estimated by default
SAMPLE = 4_000  # rows in that estimate
MOST_CELLS = 2048  # combinations of labels, among the labellings that share one computation of the distances


@dataclass(frozen=True)
class MeanSilhouette:
    value: float
    standard_error: float  # 0 when exact
    n_rows: int  # whose silhouettes were computed, each against all rows
    exact: bool

    def __str__(self) -> str:
        how = (
            "exact"
            if self.exact
            else f"an estimate from {self.n_rows:,} rows, standard error {self.standard_error:.2g}"
        )
        return f"{self.value:.4f} ({how})"


def silhouette(data: Any, labels: Any, *, weights: Any = None, columns: Any = None) -> np.ndarray:
    """Each row's exact silhouette, (b - a) / max(a, b).

    a is the row's mean distance to the rest of its group, and b its least mean distance to another group. A row alone
    in its group gets 0, and a row with no values NaN. `labels` and `weights` may name columns of a table.
    """
    dataset, codes, weights = _read(data, labels, weights, columns)
    return dataset.restore(_values(dataset.x, weights, [codes], np.arange(dataset.n))[0], np.nan)


def mean_silhouette(
    data: Any, labels: Any, *, weights: Any = None, columns: Any = None, sample: int | None = None, seed: int = 0
) -> MeanSilhouette:
    """The weighted mean silhouette: exact up to 50,000 rows, and past that, or with `sample` rows, an estimate."""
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
    """For an estimate, rows are drawn within each group of the finest labelling, so that no group is missed."""
    n, total = len(x), weights.sum()
    sample = sample or (n if n <= MOST_EXACT else SAMPLE)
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

        for row in np.flatnonzero(pd.isna(labels))[:1]:
            raise ValueError(f"The label of {dataset.place(row)} is missing.")
    if not weights.any():
        raise ValueError("Every weight is zero.")
    return dataset, as_codes(labels, weights), weights


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Form:
    expanded: bool  # whether squared distances may be expanded into a matrix product


class _Rows(NamedTuple):
    z: Any  # rows x columns
    weights: Any
    cells: Any  # each row's combination of labels


@serial_blas
def _values(x: np.ndarray, weights: np.ndarray, labellings: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Labellings by `rows`: those rows' silhouettes, each against all of `x`.

    Distances are summed once, for each combination of labels that occurs. Any labelling's groups are unions of those.
    """
    cells = labellings[0]
    for codes in labellings[1:]:
        cells = np.unique(cells.astype(np.int64) * (codes.max() + 1) + codes, return_inverse=True)[1]
        if cells.max() >= MOST_CELLS:
            half = len(labellings) // 2
            return np.vstack([_values(x, weights, part, rows) for part in (labellings[:half], labellings[half:])])
    groups = np.zeros((len(labellings), _room(cells.max() + 1, 16)), np.int32)
    groups[:, cells] = labellings
    masses = np.stack([np.bincount(codes, weights, _room(groups.max() + 1, 16)) for codes in labellings])
    n, size = len(x), _room(len(x), 4096)  # only the real tiles are touched

    def padded(values: np.ndarray, dtype: Any) -> np.ndarray:
        buffer = allocate((size, *values.shape[1:]), dtype, 0)
        buffer[:n], buffer[n : n + OTHERS] = values, 0
        return buffer

    everyone = _Rows(padded(x, float), padded(weights, float), padded(cells, np.int32))
    centre = x.mean(axis=0, dtype=float)
    form = _Form(all(_expandable(x, centre, codes) for codes in labellings))
    if form.expanded:
        everyone.z[:n] -= centre

    def some(start: int) -> np.ndarray:
        stop_if_cancelled()
        chosen = rows[start : start + step]
        picks = np.resize(chosen, (TILES, ROWS))
        counts = np.int32(-(-len(chosen) // ROWS)), np.int32(-(-n // OTHERS))
        values = _tiles(_Rows(*(part[picks] for part in everyone)), everyone, groups, masses, counts, form)
        return np.asarray(values).reshape(-1, len(labellings))[: len(chosen)]

    step = ROWS * int(np.clip(2**18 // n, 1, TILES))  # short calls, so that Ctrl-C is answered
    return np.concatenate(parallel_map(some, range(0, len(rows), step))).T


def _room(needed: Any, least: int) -> int:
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
def _tiles(rows: _Rows, everyone: _Rows, groups: Any, masses: Any, counts: tuple[Any, Any], form: _Form) -> Any:
    def one_tile(tile: Any, out: Any) -> Any:
        mine = _Rows(*(part[tile] for part in rows))
        across, my_norms = -2 * mine.z.T, (mine.z**2).sum(axis=1)

        def add(index: Any, totals: Any) -> Any:
            others = _Rows(*(lax.dynamic_slice_in_dim(part, index * OTHERS, OTHERS) for part in everyone))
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


def _from_totals(by_cell: Any, mine: _Rows, groups: Any, mass: Any) -> Any:
    """From each row's weighted sum of distances to each cell. Of a row of weight 3, two repeats count as others."""
    totals, labels = jnp.zeros((len(mass), ROWS)).at[groups].add(by_cell), groups[mine.cells]
    own = jnp.arange(len(mass))[:, None] == labels[None]
    company = mass[labels] - jnp.minimum(mine.weights, 1)
    a = jnp.where(own, totals, 0).sum(axis=0) / company
    b = jnp.where(own | (mass == 0)[:, None], jnp.inf, totals / mass[:, None]).min(axis=0)
    return jnp.where((company > 1e-12 * mass[labels]) & (jnp.maximum(a, b) > 0), (b - a) / jnp.maximum(a, b), 0)
