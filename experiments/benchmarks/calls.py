"""Every call that a peer also has, on a fitted model, through Python and through the estimators."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from hmmlearn import hmm
from measure import header, row, timed, times
from sklearn import cluster, decomposition, mixture
from workloads import Shape, clusters

import latentkit as lk
from latentkit import sklearn as estimators
from latentkit._util.checks import counted

SIZES = 1, 100, 10_000, 1_000_000


def _pairs(
    x: np.ndarray, k: int
) -> Iterator[tuple[str, Callable[..., Any], Callable[..., Any] | None, Callable[..., Any]]]:
    """A name, the call on a fit, the same on our estimator, and the peer's."""
    densities = {"predict": "predict", "posterior": "predict_proba", "log_prob": "score_samples", "sample": "sample"}
    kinds = [
        (mixture, "GaussianMixture", {}, densities),
        (mixture, "GaussianMixture", {"covariance_type": "diag"}, densities),
        (cluster, "KMeans", {}, {"predict": "predict", "distances": "transform"}),
        (decomposition, "FactorAnalysis", {}, {"predict": "transform", "log_prob": "score_samples"}),
    ]
    for module, name, options, methods in kinds:
        ours, theirs = (getattr(m, name)(2 if "Factor" in name else k, **options).fit(x) for m in (estimators, module))
        for own, other in methods.items():
            yield f"{ours.fit_.name}: {own}", getattr(ours.fit_, own), getattr(ours, other), getattr(theirs, other)
    fit, theirs = (
        lk.fit(lk.HMM(lk.Gaussian(), k), x, n_starts=1),
        hmm.GaussianHMM(k, "full", implementation="scaling").fit(x),
    )
    for own, other in (densities | {"log_prob": "score"}).items():
        yield f"{fit.name}: {own}", getattr(fit, own), None, getattr(theirs, other)


def _each(call: Callable[[], Any], n: int) -> float:
    call()
    repeats = 30 if n <= 10_000 else 1
    return timed(lambda: [call() for _ in range(repeats)], 9, 1.0)[0] / repeats


def calls(seed: int) -> None:
    """The shape is drawn from the seed. Sampling a million steps is left out, since the peer takes minutes."""
    rng = np.random.default_rng([7, seed])
    x = clusters(shape := Shape(SIZES[-1], int(rng.integers(5, 20)), int(rng.integers(3, 9))), seed)
    header(
        f"Faster than the peer by; {shape.d} columns; in brackets as an estimator",
        "Call",
        *(counted(n, "row") for n in SIZES),
    )
    for name, *functions in _pairs(x[:5000], shape.k):
        cells = []
        for n in SIZES:
            if name.endswith("sample") and "HMM" in name and n > 100:
                ratio = timed(partial(functions[2], n), 1)[0] / _each(partial(functions[0], n), n) if n <= 10_000 else 0
                cells.append(times(ratio) if ratio else "-")
                continue
            ours, wrapped, theirs = (
                f and _each(partial(f, n if name.endswith("sample") else x[:n]), n) for f in functions
            )
            cells.append(times(theirs / ours) + (f" ({times(theirs / wrapped)})" if wrapped else ""))
        row(name, *cells)
    table = pd.DataFrame(x).rename(columns="x{}".format)
    ours, theirs = lk.fit(lk.GaussianMixture(shape.k), table[:5000]), mixture.GaussianMixture(shape.k).fit(table[:5000])
    pairs = ([_each(partial(fit.predict, table[:n]), n) for fit in (theirs, ours)] for n in SIZES)
    row(f"{ours.name}: predict, from pandas", *(times(peer / own) for peer, own in pairs))


SECTIONS = [calls]
