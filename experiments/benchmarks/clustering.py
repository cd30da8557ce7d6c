"""K-means and the silhouette against scikit-learn and faiss."""

import statistics
from functools import partial

import numpy as np
import peers
from measure import duration, header, installed, megabytes, peak_memory, per_pass, row, timed, times
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_samples
from workloads import Shape, clusters, photograph

import latentkit as lk

PASSES = [(3, 16), (3, 256), (8, 64), (32, 16), (32, 64), (32, 256), (128, 16), (128, 256)]
FITS = [
    Shape(100_000, 2, 8),
    Shape(100_000, 10, 20, apart=1),
    Shape(262_144, 32, 64),
    Shape(100_000, 100, 50, apart=0.3),
]


def lloyd(seed: int) -> None:
    columns = "latentkit", "scikit-learn", "Faster by", "float32: latentkit", "scikit-learn", "faiss", "Faster by"
    header("A K-means pass on 262,144 rows", "Columns, K", *columns)
    for d, k in PASSES:
        shape, x = Shape(262_144, d, k), np.random.default_rng(seed).standard_normal((262_144, d))
        single = x.astype(np.float32)
        runs = [peer(data, shape) for data in (x, single) for peer in (peers.latentkit_lloyd, peers.sklearn_lloyd)]
        seconds = [per_pass(run, most=40) for run in runs]
        faiss = per_pass(peers.faiss_lloyd(single, shape), most=40) if installed("faiss") else np.inf
        cells = [*map(duration, seconds), "skipped" if faiss == np.inf else duration(faiss)]
        ratios = times(seconds[1] / seconds[0]), times(min(seconds[3], faiss) / seconds[2])
        row(f"{d}, {k}", *cells[:2], ratios[0], *cells[2:], ratios[1])


def kmeans(seed: int) -> None:
    against = "Faster by", "Inertia"
    columns = "latentkit", "First call", "scikit-learn", *against, "With n_init=10", *against
    header("Default K-means fit, and latentkit's inertia against the peer's", "Data", *columns)
    rng = np.random.default_rng(seed)
    drawn = [np.exp(rng.uniform(np.log([100_000, 2, 4]), np.log([600_000, 64, 128]))).astype(int) for _ in range(3)]
    shapes = [*FITS, *(Shape(int(n), int(d), int(k), apart=rng.uniform(2, 8) / d**0.4) for n, d, k in drawn)]
    cases = [(f"{s.n:,} x {s.d}, K={s.k}", s.k, partial(clusters, s, seed)) for s in shapes]
    summary = []
    for name, k, make in [*cases, *((f"A photograph's 273,280 pixels, K={k}", k, photograph) for k in (16, 64, 256))]:
        x = make()
        work = partial(lk.fit, lk.KMeans(k), x, seed=seed)
        first, (ours, fit) = timed(work, 1)[0], timed(work)
        cells, figures = [], []
        for n_init in (1, 10):
            theirs, peer = timed(partial(KMeans(k, n_init=n_init, random_state=seed).fit, x), seconds=2)
            figures += [theirs / ours, fit.inertia / peer.inertia_]
            cells += [duration(theirs), times(figures[-2]), f"{figures[-1] - 1:+.2%}"]
        summary.append(figures)
        row(name, duration(ours), duration(first), *cells)
    means = [statistics.geometric_mean(column) for column in zip(*summary, strict=True)]
    row(
        "Geometric mean",
        "",
        "",
        "",
        times(means[0]),
        f"{means[1] - 1:+.2%}",
        "",
        times(means[2]),
        f"{means[3] - 1:+.2%}",
    )


def silhouettes(seed: int) -> None:
    columns = "latentkit", "First call", "scikit-learn", "Faster by", "Largest difference", "Nine K over one", "Memory"
    header("Exact silhouette", "Data", *columns)
    for n, d in [(16_384, 10), (50_000, 50)]:
        x = clusters(Shape(n, d, 6, apart=1), seed)
        choice = lk.select([lk.KMeans(k) for k in range(2, 11)], x)
        labels = choice.fits[4].predict(x)
        work = partial(lk.silhouette, x, labels)
        first, (ours, values) = timed(work, 1)[0], timed(work)
        theirs, wanted = timed(partial(silhouette_samples, x, labels))
        nine = timed(partial(choice.by, "silhouette"), seconds=15)[0]
        setup = f"import numpy as np, latentkit as lk; lk.silhouette; x = np.random.default_rng(0).random(({n}, {d}))"
        before, after = peak_memory(setup, f"lk.silhouette(x, np.arange({n}) % 6)")
        cells = duration(ours), duration(first), duration(theirs), times(theirs / ours)
        row(
            f"{n:,} x {d}",
            *cells,
            f"{np.abs(values - wanted).max():.0e}",
            times(nine / ours),
            megabytes(after - before),
        )


SECTIONS = [lloyd, kmeans, silhouettes]
