"""What a model expects of each column, and the coding of labels as numbers."""

import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from latentkit._util.checks import listed, suggest

MAX_SYMBOLS = 1_000_000
DECLARE = "Correct it or, if it is meant, declare the labels: lk.Categorical(alphabet=...)."

Symbol = str | int | float
Alphabet = tuple[Symbol, ...]


class Support(NamedTuple):
    """The numbers that a column may hold."""

    rule: str  # a sentence for the error
    allows: Callable[[np.ndarray], np.ndarray]


class Labels(NamedTuple):
    """A column of symbols, which a model sees as positions in the alphabet. With no alphabet, the data supplies it."""

    alphabet: Alphabet | None = None


Expected = Support | Labels | None  # None allows any finite number


class Schema(NamedTuple):
    """The modelled columns: their names, if they have any, and the alphabet of each column of labels."""

    names: tuple[str, ...] | None
    alphabets: tuple[Alphabet | None, ...]
    covariates: tuple[str, ...] | None = None  # their names, if they have any
    n_covariates: int = 0
    extras: tuple[str, ...] = ()  # their keys
    classes: Alphabet | None = None  # the names of the first components, from labels that were text

    @classmethod
    def of(cls, names: tuple[str, ...] | None, n_columns: int) -> "Schema":
        return cls(names, (None,) * n_columns)

    @property
    def n_columns(self) -> int:
        return len(self.alphabets)

    @property
    def covariate_schema(self) -> "Schema":
        return Schema.of(self.covariates, self.n_covariates)

    def name(self, column: int) -> str:
        return str(column) if self.names is None else repr(self.names[column])

    def position(self, column: str | int, kind: str = "modelled column") -> int:
        """The position of a column that is given by name or by position."""
        if str(column) in (self.names or ()) and (isinstance(column, str) or not 0 <= column < self.n_columns):
            return (self.names or ()).index(str(column))
        if isinstance(column, int | np.integer) and 0 <= column < self.n_columns:
            return int(column)
        known = listed(map(self.name, range(self.n_columns)))
        raise ValueError(
            f"There is no {kind} {column!r}.{suggest(column, self.names or ())} There are: {known or 'none'}."
        )

    def take(self, columns: Iterable[int]) -> "Schema":
        """The schema of some of the columns. Those of an array are named by their positions in the whole."""
        columns = list(columns)
        names = self.names or tuple(map(str, range(self.n_columns)))
        return self._replace(
            names=tuple(names[j] for j in columns), alphabets=tuple(self.alphabets[j] for j in columns)
        )

    def decode(self, x: np.ndarray) -> np.ndarray:
        """Rows with each code replaced by its symbol."""
        coded = {j: alphabet for j, alphabet in enumerate(self.alphabets) if alphabet}
        if any(isinstance(symbol, str) for alphabet in coded.values() for symbol in alphabet):
            x = x.astype(object)
        for j, alphabet in coded.items():
            x[:, j] = np.array(alphabet, x.dtype)[x[:, j].astype(int)]
        return x


def as_symbol(cell: Any) -> Symbol:
    """The canonical form of a label. Equal numbers are one symbol whatever their type, and text is stripped."""
    if isinstance(cell, numbers.Integral | np.bool_):
        return int(cell)
    if isinstance(cell, numbers.Real):
        return int(float(cell)) if float(cell).is_integer() else float(cell)
    return unicodedata.normalize("NFC", str(cell).strip())


def as_alphabet(symbols: Iterable[Any]) -> Alphabet:
    alphabet = tuple(map(as_symbol, symbols))
    if not 0 < len(alphabet) <= MAX_SYMBOLS or len(set(alphabet)) < len(alphabet):
        raise ValueError(
            f"An alphabet needs 1 to {MAX_SYMBOLS:,} distinct symbols, got ({listed(map(repr, alphabet))})."
        )
    return alphabet


def factorise(cells: np.ndarray) -> tuple[np.ndarray, list[Symbol]]:
    """Return a code for each cell (-1 if it is missing or blank), and the symbols in order of first appearance.

    The text "nan" counts as missing, since that is what NumPy makes of NaN in an array of text.
    """
    import pandas as pd

    codes, found = pd.factorize(cells)
    symbols = [as_symbol(cell) for cell in found.tolist()]
    position = {symbol: i for i, symbol in enumerate(dict.fromkeys(s for s in symbols if s not in ("", "nan")))}
    if len(position) < len(symbols):
        codes = np.array([*(position.get(symbol, -1) for symbol in symbols), -1])[codes]
    return codes, list(position)


def encode(
    cells: np.ndarray, alphabet: Alphabet | None, place: Callable[[int], str], remedy: str = DECLARE
) -> tuple[np.ndarray, Alphabet]:
    """Each cell's position in the alphabet, NaN where it is missing. By default the alphabet is the sorted symbols."""
    codes, symbols = factorise(cells)
    for code, symbol in enumerate(symbols):
        if symbol in (np.inf, -np.inf):
            raise ValueError(f"The value in {place(int((codes == code).argmax()))} is {symbol}. Labels must be finite.")
    if alphabet is None:
        _refuse_garbled_numbers(codes, symbols, place, remedy)
        seen: dict[str, str] = {}
        for code, symbol in enumerate(symbols):
            # Single letters often differ by case on purpose, as alleles do.
            if isinstance(symbol, str) and len(symbol) > 1:
                other = seen.setdefault(unicodedata.normalize("NFKC", symbol).casefold().rstrip("."), symbol)
                if other != symbol:
                    raise ValueError(
                        f"The label {symbol!r} in {place(int((codes == code).argmax()))} looks like {other!r}. {remedy}"
                    )
        alphabet = as_alphabet(sorted(symbols, key=lambda symbol: (isinstance(symbol, str), symbol)) or [0])
    position = {symbol: i for i, symbol in enumerate(alphabet)}
    for code, symbol in enumerate(symbols):
        if symbol not in position:
            raise ValueError(
                f"The symbol {symbol!r} in {place(int((codes == code).argmax()))} is not in the alphabet "
                f"({listed(map(repr, alphabet))}). Correct it, or declare it: lk.Categorical(alphabet=...)."
            )
    return np.array([*(position[symbol] for symbol in symbols), np.nan], np.float32)[codes], alphabet


def _refuse_garbled_numbers(codes: np.ndarray, symbols: list[Symbol], place: Callable[[int], str], remedy: str) -> None:
    """Raise if the labels look like numbers that were read as text because of a stray cell or a decimal comma."""
    texts = {code: symbol for code, symbol in enumerate(symbols) if isinstance(symbol, str)}
    odd = [code for code, text in texts.items() if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text)]
    if not odd:
        return
    commas = all(re.fullmatch(r"[-+]?\d+,\d+", texts[code]) for code in odd)
    if commas or (len(odd) < len(symbols) and np.isin(codes, odd).sum() <= max(1, 0.1 * (codes >= 0).sum())):
        cause = "If that is a decimal comma, read the file with decimal ','." if commas else "The rest are numbers."
        raise ValueError(f"The cell in {place(int((codes == odd[0]).argmax()))} is {texts[odd[0]]!r}. {cause} {remedy}")
