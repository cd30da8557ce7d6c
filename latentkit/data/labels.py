"""Components that are known for some rows."""

from typing import Any

import numpy as np

from latentkit._util.checks import listed, suggest
from latentkit.data.schema import Alphabet, encode, factorise
from latentkit.data.tables import Source


def as_known(source: Source, labels: Any, classes: Alphabet | None) -> tuple[np.ndarray, Alphabet | None]:
    """Return each row's component (-1 if unknown), and the components' names if the labels are text.

    Names are numbered in sorted order, unless `classes` gives their order.
    """
    cells = source.per_row("labels", labels, numeric=False)
    codes, symbols = factorise(cells)
    if any(isinstance(symbol, str) for symbol in symbols):
        cells = np.array([*(None if symbol in (-1, "-1") else symbol for symbol in symbols), None], object)[codes]
        for code, symbol in enumerate(symbols):
            if classes is not None and symbol not in (*classes, -1, "-1"):
                raise ValueError(
                    f"The label {symbol!r} in {source.place(int((codes == code).argmax()))} is not one that the model "
                    f"was fitted with.{suggest(symbol, map(str, classes))} Those are: {listed(classes) or 'numbers'}."
                )
        known, classes = encode(cells, classes, source.place, "Spell them alike, or number the classes from 0.")
        return np.nan_to_num(known, nan=-1).astype(np.int32), classes
    for code, symbol in enumerate(symbols):
        if not (isinstance(symbol, int) and -1 <= symbol < 2**31):
            raise ValueError(
                f"The label in {source.place(int((codes == code).argmax()))} is {symbol}. Labels are text, or "
                "components numbered from 0, with -1 or a missing value for unknown."
            )
    known = np.array([*symbols, -1], np.int32)[codes]
    all_unknown = set(symbols) <= {-1}
    return known, classes if classes and all_unknown else None
