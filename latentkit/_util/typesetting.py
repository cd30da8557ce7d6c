"""Summaries as lines and tables, set as plain text or as HTML."""

import re
import sys
from collections.abc import Sequence
from html import escape
from typing import NamedTuple


class Cells(NamedTuple):
    """A table whose first row is its header. Columns align right, except those in `left`."""

    rows: Sequence[Sequence[str]]
    left: Sequence[int] = (0,)


Block = str | Cells

# Control characters other than the line feed, and those that reverse the direction of writing.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with backslash escapes for control characters, and for those that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def as_text(blocks: Sequence[Block]) -> str:
    return "\n".join(printable(block) if isinstance(block, str) else _aligned(block) for block in blocks)


def _aligned(table: Cells) -> str:
    table = table._replace(rows=[[printable(cell).replace("\n", " ") for cell in row] for row in table.rows])
    widths = [max(map(len, column)) for column in zip(*table.rows, strict=True)]
    pads = [str.ljust if i in table.left else str.rjust for i in range(len(widths))]
    lines = (
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in table.rows
    )
    return "\n".join(line.rstrip() for line in lines)


def as_html(blocks: Sequence[Block]) -> str:
    """The first line is the title. Every piece of text is escaped, and hidden from a notebook's MathJax."""
    title, *rest = filter(None, blocks)
    parts = [f"<div><strong>{escape(str(title))}</strong></div>"]
    parts += [
        f'<div style="white-space: pre-wrap">{escape(block)}</div>' if isinstance(block, str) else _table(block)
        for block in rest
    ]
    return f'<div class="latentkit tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(table: Cells) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        sides = ("left" if i in table.left else "right" for i in range(len(row)))
        cells = (f'<{tag} style="text-align: {s}">{escape(cell)}</{tag}>' for s, cell in zip(sides, row, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in table.rows[1:])
    return f"<table><thead>{line('th', table.rows[0])}</thead><tbody>{body}</tbody></table>"
