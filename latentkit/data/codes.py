"""Codes such as -99 and 999, which stand for a missing value in many files, and would be fitted as a group."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from latentkit.checks import listed
from latentkit.data.buffers import slabs
from latentkit.data.dataset import Dataset
from latentkit.data.schema import Schema
from latentkit.threads import parallel_map

_NINES = [10**digits - 1 for digits in range(2, 10)]
_LONG = [nines - less for nines in _NINES for less in (0, 1, 2, 3)] + [n // 9 * k for n in _NINES for k in (6, 7, 8)]
_LONG += [9.99, 99.9, 99.99, 999.9, 999.99, 999.25, 9999.9, 9999.99, 99999.9, 32767, 32768, 65535, 2**31 - 1, 2**31]
CODES = np.array([*_LONG, *(-code for code in _LONG), -1, -7, -8, -9, -9.9, 8, 9], float)
COMMON = 0.03  # the share of rows that the top of a rating scale has, and the tail of a count lacks


def refuse_codes(data: Dataset) -> None:
    """Raise if a modelled column or a covariate has a code that lies far from its other values, and that recurs."""
    found = list(_suspects(data.x, data.conditions.observed, data.schema))
    if data.conditions.covariates is not None:
        found += _suspects(data.conditions.covariates, None, data.schema.covariate_schema)
    # The same code once in each of several columns recurs too.
    found = [each for each in found if sum(count for _, code, count, _ in found if code == each[1]) > 1]
    if found:
        (name, code, count, rest), codes = found[0], list(dict.fromkeys(f"{each[1]:.10g}" for each in found))
        raise ValueError(
            f"Column {name} holds {code:.10g} in {count:,} of its rows, far from its other values, which run from "
            f"{rest[0]:g} to {rest[-1]:g}. That looks like a code for a missing value. Declare it: --missing "
            f"{' '.join(codes[:6])}, or missing=[{listed(codes, 6)}] when reading the file, or replace it by NaN. If "
            "it is a real value, give --keep-codes, or keep_codes=True."
        )


def _suspects(
    x: np.ndarray, observed: np.ndarray | None, schema: Schema
) -> Iterator[tuple[str, float, int, np.ndarray]]:
    """For each far code: its column's name, itself, its count and the column's other values."""
    codes = CODES.astype(x.dtype), CODES.astype(np.float32)  # a file may have held them with fewer digits
    at_an_end: Any = np.isin(_extremes(x), np.concatenate(codes)).any(axis=0)
    for j, alphabet in enumerate(schema.alphabets):
        symbols = _numeric_symbols(alphabet or ())
        if not (np.isin(symbols, _LONG).any() or np.isin(-symbols, _LONG).any() if alphabet else at_an_end[j]):
            continue
        column = x[:, j] if observed is None else x[observed[:, j], j]
        values, counts = np.unique(symbols[column.astype(int)] if alphabet else column, return_counts=True)
        is_code = np.isin(values, np.concatenate(codes))
        far = _far_codes(values.astype(float), counts, is_code)
        for i in np.flatnonzero(far):
            yield schema.name(j), float(CODES[np.abs(CODES - values[i]).argmin()]), int(counts[i]), values[~far]


def _numeric_symbols(alphabet: Sequence[object]) -> np.ndarray:
    return np.array(() if any(isinstance(symbol, str) for symbol in alphabet) else alphabet, float)


def _extremes(x: np.ndarray) -> np.ndarray:
    """Each column's least and greatest value. NumPy is quick at that only along long rows, so rows are joined."""
    d, joined = x.shape[1], max(1, 512 // x.shape[1])
    whole = len(x) // joined * joined
    wide = x[:whole].reshape(-1, joined * d)
    parts = parallel_map(lambda rows: [wide[rows].min(axis=0), wide[rows].max(axis=0)], list(slabs(*wide.shape, 128)))
    candidates = np.concatenate([np.reshape(parts, (-1, d)).astype(x.dtype), x[whole:]])
    return np.stack([candidates.min(axis=0), candidates.max(axis=0)])


def _far_codes(values: np.ndarray, counts: np.ndarray, is_code: np.ndarray) -> np.ndarray:
    """Which of a column's distinct values, in rising order, are codes beyond a wide gap at either end."""
    ordinary = np.flatnonzero(~is_code)
    if not len(ordinary):
        return np.zeros(len(values), bool)
    # A value such as 9 that adjoins the ordinary ones is one of them, and then so may be the next.
    low, high = int(ordinary[0]), int(ordinary[-1])
    while True:
        rest = slice(low, high + 1)
        if high + 1 < len(values) and not _is_far(values[high + 1], values[rest], counts[rest]):
            high += 1
        elif low > 0 and not _is_far(values[low - 1], values[rest], counts[rest]):
            low -= 1
        else:
            return (values < values[low]) | (values > values[high])


def _is_far(code: float, rest: np.ndarray, counts: np.ndarray) -> bool:
    """The fewer digits a code has, the likelier it is to be a real value, and the clearer its case must be."""
    nearest = -1 if code > rest[-1] else 0
    gap, span = abs(code - rest[nearest]), rest[-1] - rest[0]
    if len(rest) == 1:
        return code < -10 or code > 900  # else the column may simply have two values
    if code < 0 <= rest[0] and gap > np.diff(rest).min() and (len(rest) > 2 or code < -1):
        return True  # no other value is negative
    if abs(code) < 10:
        scale = rest[0] >= 0 and rest[-1] <= 7 and (np.diff(rest) == 1).all()
        return bool(scale and code > 0 and gap >= max(span - 1, 3) and counts[nearest] >= COMMON * counts.sum())
    deviation = np.sqrt(np.cov(rest, fweights=counts, ddof=0))
    return bool(gap >= span or (abs(code) > 900 and gap > 2 * deviation))
