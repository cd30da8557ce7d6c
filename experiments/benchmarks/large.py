"""Data that is not in memory. These sections write up to 7 GB of temporary files."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measure import duration, header, megabytes, peak_memory, row, timed, times
from workloads import Shape, clusters

import latentkit as lk

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def a_pass(start: lk.Fit, data: Any, count: int = 3) -> float:
    """The least time of an E-step over all rows, once the source has been surveyed."""
    from latentkit.fitting.fitter import Fitter
    from latentkit.fitting.options import Options

    options = Options.of({"init": start, "algorithm": lk.EM()}, [start.model])
    fitter = Fitter(start.model, options.datasets([start.model], data)[0], options)
    return timed(lambda: np.asarray(fitter.whole.at(fitter.start.x)[1]), count + 1, 60)[0]


def streams(seed: int) -> None:
    header("A pass from a file", "Data", "In memory", "npy", "Times", "Parquet", "Times")
    for shape in (Shape(4_000_000, 16, 16), Shape(4_000_000, 16, 16, "diag"), Shape(1_000_000, 40, 6)):
        x = clusters(shape, seed)
        start = lk.fit(lk.GaussianMixture(shape.k, shape.covariance), x[:20_000], n_starts=1)
        with tempfile.TemporaryDirectory() as folder:
            np.save(npy := Path(folder, "x.npy"), x)
            pd.DataFrame(x).add_prefix("x").to_parquet(parquet := Path(folder, "x.parquet"))
            memory, *others = (a_pass(start, data) for data in (x, npy, parquet))
        row(shape, duration(memory), *(cell for each in others for cell in (duration(each), times(each / memory))))


def _stretches(truth: lk.Fit, millions: int) -> Iterator[np.ndarray]:
    return (truth.sample(1_000_000, seed=i)[0] for i in range(millions))


def stream_memory(seed: int) -> None:
    header("Peak memory of a default fit from a folder, 16 columns, K=16", "Rows", "Files", "Time", "Peak")
    truth = lk.fit(lk.GaussianMixture(16), clusters(Shape(50_000, 16, 16), seed))
    for kind in ("npy", "parquet"):
        with tempfile.TemporaryDirectory() as folder:
            for i, x in enumerate(_stretches(truth, 50), 1):
                path = Path(folder, f"{i:02}.{kind}")
                np.save(path, x) if kind == "npy" else pd.DataFrame(x).add_prefix("x").to_parquet(path)
                if i in (5, 50):
                    work = f"assert lk.fit(lk.GaussianMixture(16), {folder!r}).converged"
                    seconds, (_, peak) = timed(lambda work=work: peak_memory("import latentkit as lk", work), 1)
                    row(f"{i * 10**6:,}", kind, duration(seconds), megabytes(peak))


def online(seed: int) -> None:
    header("One pass of online EM", "Data", "Order", "Online", "Exact", "Behind by, nats a row")
    for shape in (Shape(10_000_000, 16, 16), Shape(10_000_000, 4, 6, apart=1.5)):
        x, model = clusters(shape, seed), lk.GaussianMixture(shape.k)
        for order in ("random", "sorted"):
            x = x[np.argsort(x[:, 0])] if order == "sorted" else x
            batches = np.array_split(x, 150).__iter__
            ours = timed(lambda b=batches, m=model: lk.fit(m, b, algorithm=lk.OnlineEM(), max_passes=1), 1)
            exact = timed(lambda b=batches, m=model: lk.fit(m, b), 1)
            gap = (exact[1].log_likelihood - ours[1].log_likelihood) / len(x)
            row(shape, order, duration(ours[0]), duration(exact[0]), f"{gap:.2g}")


def _bytes_sent() -> int:
    import psutil

    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def cluster(seed: int) -> None:
    import dask
    import dask.array as da
    from distributed import Client, LocalCluster

    header("Two one-core Dask workers", "Data", "Two threads", "The workers", "Times", "Bytes sent a pass")
    cores = sorted(os.sched_getaffinity(0))
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as workers, Client(workers) as client:
        for address, core in zip(client.nthreads(), cores, strict=False):
            client.run(os.sched_setaffinity, 0, {core}, workers=[address])
        for shape in (Shape(1_000_000, 16, 16), Shape(10_000_000, 16, 16)):
            x = clusters(shape, seed)
            start = lk.fit(lk.GaussianMixture(16), x[:20_000], n_starts=1)
            threads = a_pass(start, x)
            with tempfile.TemporaryDirectory() as folder:
                paths = [Path(folder, f"{i}.npy") for i in range(shape.n // 250_000)]
                for i, path in enumerate(paths):
                    np.save(path, x[250_000 * i : 250_000 * (i + 1)])
                del x
                data = da.concatenate([da.from_delayed(dask.delayed(np.load)(p), (250_000, 16), float) for p in paths])
                sent = []
                for count in (2, 12):
                    before, theirs = _bytes_sent(), a_pass(start, data, count)
                    sent.append(_bytes_sent() - before)
            row(
                shape,
                duration(threads),
                duration(theirs),
                times(theirs / threads),
                f"{(sent[1] - sent[0]) / 1e4:,.0f} kB",
            )


SECTIONS = [streams, stream_memory, online, cluster]
