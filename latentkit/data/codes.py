"""Detecting codes such as -99 and 999, which mean "missing" in many files and would be fitted as a cluster."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentkit._util.checks import listed
from latentkit._util.threads import parallel_map
from latentkit.data.buffers import slabs
from latentkit.data.dataset import Dataset
from latentkit.data.schema import Schema
from latentkit.data.summary import SAMPLE, spread

_NINES = [10**digits - 1 for digits in range(2, 10)]
_LONG = [nines - less for nines in _NINES for less in (0, 1, 2, 3)] + [n // 9 * k for n in _NINES for k in (6, 7, 8)]
_LONG += [9.99, 99.9, 99.99, 999.9, 999.99, 999.25, 9999.9, 9999.99, 99999.9, 32767, 32768, 65535, 2**31 - 1, 2**31]
_LONG += [1e20, 1e30, 9.96921e36, 9.969209968386869e36]  # the fill values of climate models and of NetCDF
CODES = np.array([*_LONG, *(-code for code in _LONG), *range(-9, 0), -9.9, -200, 8, 9], float)
_STORED = np.concatenate([CODES, CODES.astype(np.float32)])  # a file or a fit may hold them with fewer digits
ONE_DIGIT, THREE_DIGITS = 9, 900  # the largest code of one digit, and a bound below the codes of three
LONGEST_SCALE = 7  # the longest rating scale from which a code of one digit can be told apart
MIN_TOP_SHARE = 0.03  # the top of a rating scale has at least this share of the rows; a count's tail has less
MIN_NEARBY_ROWS = 10  # beside an interval with this many rows, an empty one of equal length is not chance
MAX_STRAY_SHARE = 0.1  # the largest share of the rows that may lie near a code or beyond it


class _Suspect(NamedTuple):
    column: str
    code: float
    n_rows: int
    others: np.ndarray  # the column's ordinary values, in rising order


def refuse_codes(data: Dataset) -> None:
    """Raise if a modelled column or a covariate has a recurring code that lies far from its other values."""
    found = list(_suspects(data.x, data.conditions.observed, data.schema))
    if data.conditions.covariates is not None:
        found += _suspects(data.conditions.covariates, None, data.schema.covariate_schema)
    # A code also counts as recurring if it appears once in each of three columns.
    found = [each for each in found if each.n_rows > 1 or sum(other.code == each.code for other in found) > 2]
    if found:
        first = found[0]
        codes = list(dict.fromkeys(f"{each.code:.16g}" for each in found))
        raise ValueError(
            f"Column {first.column} holds {codes[0]} in {first.n_rows:,} of its rows, far from its other values, which "
            f"run from {first.others[0]:g} to {first.others[-1]:g}. That looks like a code for a missing value. "
            f"Declare it: --missing {' '.join(codes[:9])}, or missing=[{listed(codes, 9)}] when reading the file, or "
            "replace it by NaN. If it is a real value, give --keep-codes, or keep_codes=True."
        )


def _suspects(x: np.ndarray, observed: np.ndarray | None, schema: Schema) -> Iterator[_Suspect]:
    """Yield the far codes of each column.

    To save time, a column of numbers is sorted only if its minimum or maximum is a code, or a sample has a long code.
    """
    size = np.clip(2**16 // x.shape[1], 128, SAMPLE)
    sample = x if len(x) <= size else x[spread(len(x), size)]
    likely: Any = np.isin(_extremes(x), _STORED).any(axis=0)
    rows, columns = np.nonzero((sample > THREE_DIGITS) | (sample < -ONE_DIGIT))
    likely[columns[np.isin(sample[rows, columns], _STORED)]] = True
    for j, alphabet in enumerate(schema.alphabets):
        if not (alphabet or likely[j]):
            continue
        symbols = _numeric_symbols(alphabet or ())
        if alphabet and not np.isin(np.abs(symbols), _LONG).any():  # among labels, 9 is an ordinary value
            continue
        column = x[:, j] if observed is None else x[observed[:, j], j]
        values, counts = np.unique(symbols[column.astype(int)] if alphabet else column, return_counts=True)
        values, counts = _without_strays(values.astype(float), counts)
        far = _far_codes(values, counts)
        for i in np.flatnonzero(far):
            yield _Suspect(schema.name(j), float(CODES[np.abs(CODES - values[i]).argmin()]), counts[i], values[~far])


def _without_strays(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the few values that lie nearer to a frequent long code than to the median: they would hide its gap."""
    is_code = np.isin(values, _STORED)
    long = np.flatnonzero(is_code & ((values > THREE_DIGITS) | (values < -ONE_DIGIT)))
    if not len(long):
        return values, counts
    code = long[counts[long].argmax()]
    median = values[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
    strays = ~is_code & (np.abs(values - values[code]) < np.abs(values - median))
    few = counts[strays].sum() < min(counts[code] / 2, MAX_STRAY_SHARE * counts.sum())
    return (values[~strays], counts[~strays]) if few else (values, counts)


def _numeric_symbols(alphabet: Sequence[object]) -> np.ndarray:
    return np.array(() if any(isinstance(symbol, str) for symbol in alphabet) else alphabet, float)


def _extremes(x: np.ndarray) -> np.ndarray:
    """Each column's minimum and maximum. NumPy finds them quickly only in long rows, so several rows are joined."""
    d = x.shape[1]
    joined = max(1, 512 // x.shape[1])
    whole = len(x) // joined * joined
    wide = x[:whole].reshape(-1, joined * d)
    parts = parallel_map(lambda rows: [wide[rows].min(axis=0), wide[rows].max(axis=0)], list(slabs(*wide.shape, 128)))
    candidates = np.concatenate([np.reshape(parts, (-1, d)).astype(x.dtype), x[whole:]])
    return np.stack([candidates.min(axis=0), candidates.max(axis=0)])


def _far_codes(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Mark which of a column's sorted distinct values are codes that lie beyond a wide gap at either end."""
    ordinary = np.flatnonzero(~np.isin(values, _STORED))
    if not len(ordinary) or -ONE_DIGIT <= values[0] == -values[-1]:  # as on a scale from -3 to 3 that has no 0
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
    """Whether `code` is too far from the sorted values `rest` to be one of them.

    The fewer digits a code has, the likelier it is to be a real value, so the more evidence is needed.
    """
    nearest = -1 if code > rest[-1] else 0
    gap = abs(code - rest[nearest])
    span = rest[-1] - rest[0]
    if len(rest) == 1:
        return code < -ONE_DIGIT or code > THREE_DIGITS  # else the column may simply have two values
    if code < 0 <= rest[0] and gap > np.diff(rest).min() and (len(rest) > 2 or code < -1):
        # No other value is negative. But -2 may only be the end of a thin tail, if few rows lie as near above it.
        crowded = counts[rest < rest[0] + gap].sum() >= MIN_NEARBY_ROWS
        return bool(code < -ONE_DIGIT or crowded or gap > 10 * abs(code))
    if abs(code) <= ONE_DIGIT:
        scale = rest[0] >= 0 and rest[-1] <= LONGEST_SCALE and (np.diff(rest) == 1).all()
        return bool(scale and code > 0 and gap >= max(span - 1, 3) and counts[nearest] >= MIN_TOP_SHARE * counts.sum())
    deviation = np.sqrt(np.cov(rest, fweights=counts, ddof=0))
    return bool(gap > span or (abs(code) > THREE_DIGITS and gap > 2 * deviation))
