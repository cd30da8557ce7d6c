"""Figures, colours and labels, with no change to Matplotlib's settings."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

DrawPanel = Callable[[Axes], None]  # draws one panel
PANEL = 4.9, 3.9  # inches
MAX_LEGEND_ENTRIES = 16
MAX_TICK_LABELS = 30  # along one side of a heat map
GOLDEN_STEP = 0.6180339887  # multiples of this, modulo 1, are spread evenly however many are taken
GREY = "#8a8a8a"


class _Inline(Figure):
    """A figure that a notebook shows once. A plain one is shown as the cell's value, and again since it is open."""

    def _ipython_display_(self) -> None:
        import matplotlib.pyplot as plt
        from IPython.core.pylabtools import print_figure  # pyright: ignore[reportMissingImports]
        from IPython.display import display_png  # pyright: ignore[reportMissingImports]

        plt.close(self)
        display_png(print_figure(self), raw=True)


def on_screen(**options: Any) -> Figure:
    """A figure that `plt.show()` shows."""
    import matplotlib.pyplot as plt

    return plt.figure(FigureClass=_Inline if "inline" in plt.get_backend() else Figure, **options)


def panels(
    draws: Sequence[DrawPanel],
    title: str | None = None,
    widths: Sequence[float] | None = None,
    make: Callable[..., Figure] = Figure,
    across: int = 3,
) -> Figure:
    """A figure with one panel for each function in `draws`, and `across` panels per row."""
    widths = list(widths or [1] * len(draws))[:across]
    n_rows = -(-len(draws) // len(widths))
    figure = make(figsize=(PANEL[0] * sum(widths), PANEL[1] * n_rows), layout="constrained")
    grid = figure.add_gridspec(n_rows, len(widths), width_ratios=widths)
    for position, draw in enumerate(draws):
        ax = figure.add_subplot(grid[position])
        ax.spines[["top", "right"]].set_visible(False)
        draw(ax)
    if title:
        figure.suptitle(text(title, int(52 * sum(widths))))
    return figure


def text(value: Any, max_length: int = 40) -> str:
    """A user's text, shortened to fit. Dollar signs are escaped, or Matplotlib would read a formula between them."""
    shown = " ".join(str(value).split())
    return (shown if len(shown) <= max_length else shown[: max_length - 1] + "\N{HORIZONTAL ELLIPSIS}").replace(
        "$", r"\$"
    )


def label(ax: Axes, title: str, x: Any = "", y: Any = "") -> None:
    lines = textwrap.wrap(title, 52, max_lines=2, placeholder="\N{HORIZONTAL ELLIPSIS}")
    ax.set_title("\n".join(text(line, 60) for line in lines), fontsize="medium", loc="left")
    ax.set(xlabel=text(x, 50), ylabel=text(y, 42))


def colours(count: int) -> np.ndarray:
    """`count` colours, as rows of red, green, blue and opacity. Up to 20, the first ten are Matplotlib's defaults."""
    if count <= 20:
        return mpl.colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count])
    return mpl.colormaps["turbo"](np.arange(count) * GOLDEN_STEP % 1)


def legend(ax: Axes, handles: Sequence[Artist], names: Iterable[Any], **options: Any) -> None:
    if 0 < len(handles) <= MAX_LEGEND_ENTRIES:
        n_columns = 2 if len(handles) > 8 else 1
        settings = {"fontsize": "small", "framealpha": 0.7, "edgecolor": "none", "ncols": n_columns}
        ax.legend(handles, [text(name, 60) for name in names], **settings | options)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def heat_map(
    ax: Axes, values: np.ndarray, shades: np.ndarray, rows: Sequence[Any], columns: Sequence[Any], cmap: str
) -> None:
    """Colour the cells by `shades`, from 0 to 1, and write `values` in them. A large matrix gets only colours."""
    image = ax.imshow(shades, cmap=cmap, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    if len(rows) <= MAX_TICK_LABELS:
        ax.set_yticks(range(len(rows)), [text(name, 24) for name in rows], fontsize=10 if len(rows) < 16 else 7)
    if len(columns) <= MAX_TICK_LABELS:
        slanted: Any = {"rotation": 40, "ha": "right"} if sum(len(str(name)) for name in columns) > 36 else {}
        ax.set_xticks(range(len(columns)), [text(name, 24) for name in columns], **slanted)
    if len(rows) <= MAX_TICK_LABELS and len(columns) <= 10:
        dark = image.to_rgba(shades)[..., :3].mean(axis=2) < 0.5
        for (i, j), value in np.ndenumerate(values):
            shown = f"{value:.2f}" if np.abs(values).max() <= 1.5 else f"{value:.4g}"
            colour = "white" if dark[i, j] else "black"
            size = 8 if len(rows) < 16 else 6
            ax.text(j, i, shown, ha="center", va="center", fontsize=size, color=colour)
