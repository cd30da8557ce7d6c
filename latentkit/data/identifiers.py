"""Recognising, by their values, columns of numbers that are ids or times rather than measurements.

Each function takes the values that are not missing. Some also take `groups`, the group number of each value.
"""

import math
import re

import numpy as np

LEAST_ROWS = 10  # the rows needed before a pattern counts as more than chance
UNIX_SECONDS = (3e8, 2.3e9)  # the years 1979 to 2042
EXPECTED_TIES = 4.6  # when this many ties are expected, the chance of none is exp(-4.6), or 1%
_ROW_NAME = r"(?i:index|row|rownames)|Unnamed: 0|__\w+__"
_ID = r"(?i:id|.*[\W_]id)|.*[a-z](?:ID|Id)"
_KEY = r"(?i)(.*[\W_])?(subject|subj|participant|patient|respondent|case|obs|record|sample|key|no|nr|#)\.?"


def named_like_an_id(name: str) -> bool:
    return bool(re.fullmatch(_ID, name) or re.fullmatch(_ROW_NAME, name))


def is_whole(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return True
    return all((part == np.rint(part)).all() for part in (values[:64], values))


def is_distinct(values: np.ndarray) -> bool:
    return all(np.diff(np.sort(part)).all() for part in (values[:1024], values))


def steps_within(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The change from each row to the next of its group."""
    values = values.astype(np.int64) if values.dtype.kind in "iu" else values
    if groups is None:
        return np.diff(values)
    order = np.argsort(groups, kind="stable")
    return np.diff(values[order])[np.diff(groups[order]) == 0]


def is_id_by_name(name: str, values: np.ndarray) -> bool:
    """Whether the name suggests an id and the values agree. The name is not enough: a price index is a measurement."""
    if name == "Unnamed: 0" or re.fullmatch(r"__\w+__", name):  # a table's index, as programs write it
        return True
    if re.fullmatch(_ID, name):
        return is_whole(values)
    return bool(re.fullmatch(_ROW_NAME, name) or re.fullmatch(_KEY, name)) and is_whole(values) and is_distinct(values)


def counts_rows(values: np.ndarray, groups: np.ndarray | None = None) -> bool:
    """Whether the values go up by one in each row. A short run must start at 0 or 1; a long one may start anywhere."""
    steps = steps_within(values, groups)
    return bool((steps == 1).all() and len(steps) >= (2 if values[0] in (0, 1) else LEAST_ROWS))


def counts_panel(values: np.ndarray) -> bool:
    """Whether the values number the subjects of a balanced panel, or count the rows within each subject."""
    steps = steps_within(values, None)
    if len(steps) < 2 * LEAST_ROWS or not is_whole(values):
        return False
    if (steps >= 0).all():
        runs = np.diff(np.flatnonzero(np.r_[1, steps, 1]))
        return len(runs) >= LEAST_ROWS and bool(runs.min() == runs.max() > 1)
    return bool(((steps == 1) | (steps < 0)).all() and (steps == 1).mean() >= 0.75)


def rises_in_every_row(values: np.ndarray, groups: np.ndarray | None = None) -> bool:
    steps = steps_within(values, groups)
    return len(steps) >= LEAST_ROWS and bool((steps > 0).all()) and is_whole(values)


def is_evenly_spaced(values: np.ndarray, groups: np.ndarray | None = None) -> bool:
    """Whether the values rise in equal steps, up to rounding, as elapsed seconds or fractional years do."""
    steps = steps_within(values, groups)
    return len(steps) >= LEAST_ROWS and bool(steps.min() > 0 and steps.max() < 1.15 * steps.min())


def is_shuffled_id(values: np.ndarray) -> bool:
    """Whether each row has a whole number of its own, and these are too crowded, or too evenly spread, to be measured.

    Measurements that are crowded have ties, as birthdays do.
    """
    n = len(values)
    if n < LEAST_ROWS or not (is_whole(values) and is_distinct(values)):
        return False
    low, high = float(values.min()), float(values.max())
    if n * (n - 1) / 2 / (high - low + 1) >= EXPECTED_TIES or high - low == n - 1:
        return True
    if n < 100 or low < 1e6 or math.floor(math.log10(low)) != math.floor(math.log10(high)):
        return False
    distance = np.abs((np.sort(values) - low) / (high - low) - np.linspace(0, 1, n)).max()
    return bool(distance < 1.5 / math.sqrt(n))  # Kolmogorov's test of uniformity, which long random ids pass


def is_date(values: np.ndarray) -> bool:
    """Whether the values are dates such as 20210301, or Unix times in seconds, milli-, micro- or nanoseconds."""
    low, high = float(values.min()), float(values.max())
    if len(values) < 3 or low == high or low < 1e7:
        return False
    if low > 1900_00_00 and high < 2100_00_00 and is_whole(values):
        month, day = values // 100 % 100, values % 100
        return bool(((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all())
    unit = 1000 ** math.floor(math.log(low / UNIX_SECONDS[0], 1000))
    if not (unit >= 1 and high / unit < UNIX_SECONDS[1]) or len(values) < LEAST_ROWS:
        return False
    # Amounts of that size are told from times by their spread, unless they are in order.
    steps = steps_within(values, None)
    narrow = high - low < 0.1 * high
    return bool((steps >= 0).all() or (is_whole(values) and (narrow or not (values % (3600 * unit)).any())))


def is_time_index(values: np.ndarray, groups: np.ndarray | None) -> bool:
    """Whether, in some order, each group's values are distinct and fill at least half of an even grid."""
    order = np.argsort(values) if groups is None else np.lexsort([values, groups])
    steps = steps_within(values[order], None if groups is None else groups[order])
    if len(steps) < LEAST_ROWS or not steps.min() > 0:
        return False
    multiples = steps / steps.min()
    on_grid = np.abs(multiples - np.rint(multiples)).max() < 0.15
    return bool(on_grid and multiples.mean() < (2 if len(steps) >= 2 * LEAST_ROWS else 1.1))
