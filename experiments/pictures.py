"""Draw the pictures in docs/experiments.md from the runs in runs/. `make experiments` does both."""

from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

import latentkit as lk
from latentkit.experiment.figures import Pictures
from latentkit.experiment.loading import load
from latentkit.experiment.plan import Plan
from latentkit.plots import canvas, clusters, fits, rankings, regressions, sequences

HERE = Path(__file__).parent
OUT = HERE.parent / "docs" / "pictures"


def pictures_of(name: str, data: int = 0) -> Pictures:
    return Pictures(lk.open_run(HERE.parent / "runs" / name), Plan(load(HERE / f"{name}.toml")), data)


def by_k(of: Pictures, name: str) -> canvas.DrawPanel:
    return partial(rankings.criterion, records=of.records, name=name)


def best(of: Pictures, *draws: object) -> list[canvas.DrawPanel]:
    view = of.view(of.best)
    return [partial(draw, view=view) for draw in draws]


def penguins() -> Figure:
    of = pictures_of("penguins")
    return canvas.panels([by_k(of, "bic"), by_k(of, "silhouette"), *best(of, clusters.clusters)], widths=[1.2, 1.2, 1])


def shapes() -> Figure:
    return canvas.panels([draw for data in range(3) for draw in pictures_of("shapes", data).labellings()], across=4)


def photograph() -> Figure:
    of, pixels = pictures_of("photograph"), np.asarray(Image.open(HERE / "data" / "pagoda.jpg"))

    def quantised(ax: Axes, bits: int) -> None:
        fit = of.load(bits)
        ax.imshow(fit.estimates["means"][fit.predict(pixels.reshape(-1, 3))].reshape(pixels.shape) / 255)
        ax.set_axis_off()
        canvas.label(ax, f"{2**bits} colours, {bits} bits a pixel")

    return canvas.panels(
        [partial(rankings.distortion, records=of.records), *(partial(quantised, bits=b) for b in (2, 5))]
    )


def density() -> Figure:
    of = pictures_of("density")

    def draw(ax: Axes, k: int) -> None:
        clusters.density(ax, of.view(k - 1))
        grid = np.linspace(0.01, 15, 400)
        truth = ax.plot(grid, np.exp(of.source.simulator.truth.log_prob(grid)), "--", color="tab:red", linewidth=1)
        canvas.legend(ax, [ax.lines[-2], *truth], ["the fit", "the truth"])
        canvas.label(ax, f"{k} Gaussians", "x", "density")

    return canvas.panels([partial(draw, k=k) for k in (2, 3, 6)])


def earthquakes() -> Figure:
    of = pictures_of("earthquakes")
    return canvas.panels([by_k(of, "bic"), *best(of, sequences.states, sequences.transitions)], widths=[1, 1.5, 0.65])


def experts() -> Figure:
    of = pictures_of("experts")
    return canvas.panels([by_k(of, "bic"), *best(of, regressions.experts, regressions.gate)])


def factors() -> Figure:
    of = pictures_of("factors", 1)
    table = of.run.table

    def errors(ax: Axes) -> None:
        right = table[table["n_components"] == 3]
        ax.loglog(right["data.simulate.n"], right["error.loadings"], "o", alpha=0.4)
        ax.set_xticks([100, 400, 1600], ["100", "400", "1,600"])
        ax.set_xticks([], minor=True)
        canvas.label(ax, "Three factors, for each seed", "rows", "root mean squared error of the loadings")

    return canvas.panels([by_k(of, "bic"), *best(of, fits.loadings), errors])


def algorithms() -> Figure:
    return pictures_of("algorithms").convergence()


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    for make in (penguins, shapes, photograph, density, earthquakes, experts, factors, algorithms):
        make().savefig(path := OUT / f"{make.__name__}.png", dpi=80)
        Image.open(path).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(path, optimize=True)
