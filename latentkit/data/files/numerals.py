"""The ways in which a number may be written. The patterns suit both Python's engine and Arrow's."""

import re
from collections.abc import Iterable

PLAIN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
OTHER_MARK = {".": ",", ",": "."}
# Characters that are typeset in place of a space, an apostrophe or a hyphen.
TYPESET = {"\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'", "\u2212": "-"}
SIGN = "(?:%|(?:US|[ACR]|NZ|HK)?[$]|[\u00a2-\u00a5\u0e3f\u20a0-\u20bf\uffe5]|USD|EUR|GBP|CHF|JPY|kr|z\u0142|K\u010d)"
# A currency or per cent sign at either end, inside any minus sign or brackets, which are kept by the groups.
SIGN_AT_AN_END = rf"^([-+(]?) *{SIGN} *| *{SIGN}(\)?)$"
IN_BRACKETS = r"^\((.*)\)$"  # a negative amount of money


def number_pattern(decimal: str, thousands: str | None = None) -> str:
    """A regular expression for a number with this decimal mark.

    By default, thousands may be separated by the other mark, by spaces or by apostrophes, or in the Indian way.
    """
    marks = [thousands] if thousands else [OTHER_MARK[decimal], " ", "'"]
    grouped = [rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+" for mark in marks]
    if "," in marks:
        grouped.append(r"[1-9]\d?(?:,\d\d)+,\d{3}")
    whole = "|".join([r"\d+", *grouped])
    return rf"[-+]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


_PATTERNS = {mark: re.compile(number_pattern(mark)) for mark in OTHER_MARK}
_COULD_BE = re.compile(rf"\W|\d|{SIGN}")
_TRANSLATION = str.maketrans(TYPESET)


def decimal_marks(cell: str) -> set[str]:
    """The decimal marks under which the cell is a number: none for a word, and both for 12 or 1,234."""
    bare, n_signs = re.subn(SIGN_AT_AN_END, r"\1\2", cell.strip().translate(_TRANSLATION))
    bare = re.sub(IN_BRACKETS, r"-\1", bare) if n_signs else bare
    return {mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(bare)}


def is_number(cell: str) -> bool:
    return bool(_COULD_BE.match(cell) and (_PATTERNS["."].fullmatch(cell) or decimal_marks(cell)))


def evidence(cells: Iterable[str]) -> set[str]:
    """The decimal mark that the first unambiguous number needs.

    Failing that, both marks if some cell is ambiguous, as 1,234 is, and otherwise none.
    """
    found: set[str] = set()
    for cell in cells:
        marks = decimal_marks(cell) if "." in cell or "," in cell else set()
        if len(marks) == 1:
            return marks
        found |= marks
    return found
