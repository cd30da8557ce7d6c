"""Mixtures of experts against flexmix, and factor analysis against scikit-learn."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from measure import duration, header, megabytes, peak_memory, row, timed, times
from sklearn.decomposition import FactorAnalysis

import latentkit as lk

FLEXMIX = """
suppressMessages(library(flexmix))
arguments <- commandArgs(TRUE); table <- read.csv(arguments[1], header = FALSE); set.seed(as.integer(arguments[3]))
inputs <- paste(names(table)[-1], collapse = "+")
gate <- FLXPmultinom(as.formula(paste("~", inputs)))
lines <- as.formula(paste("V1 ~", inputs))
time <- system.time(fit <- flexmix(lines, table, k = as.integer(arguments[2]), concomitant = gate))
cat(time[["elapsed"]], sprintf("%.6f", logLik(fit)))
"""


def flexmix(y: np.ndarray, x: np.ndarray, k: int, seed: int) -> tuple[float, ...] | None:
    """Its own time and log-likelihood, if R and the package are there."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(path := Path(folder, "data.csv"), np.c_[y, x], delimiter=",")
        done = subprocess.run(["Rscript", "-e", FLEXMIX, path, str(k), str(seed)], capture_output=True, text=True)
    return tuple(map(float, done.stdout.split())) if done.returncode == 0 else None


def experts(seed: int) -> None:
    columns = "latentkit", "First call", "Passes", "flexmix", "Faster by", "Log-likelihood gained"
    header("Default fit of gated linear experts", "Data", *columns)
    rng = np.random.default_rng(seed)
    for n, c, k, noise in [(50_000, 5, 4, 0.5), (500, 2, 2, 0.5), (20_000, 10, 3, 1.0)]:
        model, x = lk.MixtureOfExperts(lk.LinearRegression(), k), rng.standard_normal((n, c))
        lines, gate = rng.standard_normal((2, k, c + 1))
        truth = lk.from_estimates(model, {"coefficients": 1.5 * lines, "variances": [noise**2] * k, "gate": gate})
        y = truth.sample(covariates=x, seed=seed)[0]
        work = partial(lk.fit, model, y, covariates=x, seed=seed)
        first, (ours, fit), peer = timed(work, 1)[0], timed(work), flexmix(y, x, k, seed)
        cells = (
            (duration(peer[0]), times(peer[0] / ours), f"{fit.log_likelihood - peer[1]:+,.3f}")
            if peer
            else ("skipped", "", "")
        )
        row(f"{n:,} x {c}, K={k}, noise {noise}", duration(ours), duration(first), fit.n_passes, *cells)


def factor_data(n: int, d: int, q: int, rng: np.random.Generator, noiseless: int = 0) -> np.ndarray:
    spreads = rng.uniform(0.5, 2, d) * (np.arange(d) >= noiseless)
    return rng.standard_normal((n, q)) @ rng.standard_normal((q, d)) + spreads * rng.standard_normal((n, d))


def factors(seed: int) -> None:
    columns = "latentkit", "First call", "Passes", "scikit-learn", "Faster by", "Log-likelihood gained"
    header("Factor analysis", "Data", *columns)
    rng = np.random.default_rng(seed)
    drawn = np.exp(rng.uniform(np.log([2000, 15, 2]), np.log([50_000, 300, 8]), (2, 3))).astype(int).tolist()
    for n, d, q in [(100_000, 100, 10), (200, 10_000, 5), (300, 10, 2), *drawn]:
        x = factor_data(n, d, q, rng)
        work = partial(lk.fit, lk.FactorAnalysis(q), x, seed=seed)
        first, (ours, fit) = timed(work, 1)[0], timed(work)
        theirs, peer = timed(partial(FactorAnalysis(q, random_state=seed).fit, x))
        # Its own score builds a columns x columns matrix.
        estimates = {"means": peer.mean_, "loadings": peer.components_.T, "noise": peer.noise_variance_}
        gained = fit.log_likelihood - lk.from_estimates(fit.model, estimates).log_prob(x).sum()
        cells = duration(theirs), times(theirs / ours), f"{gained:+,.3f}"
        row(f"{n:,} x {d:,}, {q} factors", duration(ours), duration(first), fit.n_passes, *cells)

    header("Heywood cases", "Data", "Ordinary", "Passes", "Some columns without noise", "Passes", "Named", "Slower by")
    for n, d, q in [(300, 10, 2), (2000, 30, 4), (100_000, 100, 10)]:
        datasets = factor_data(n, d, q, rng), factor_data(n, d, q, rng, q)
        (usual, plain), (slow, fit) = (timed(partial(lk.fit, lk.FactorAnalysis(q), x, seed=seed), 4) for x in datasets)
        named = f"{len(fit.diagnostics['heywood'])}, {fit.status}"
        row(
            f"{n:,} x {d}, {q} factors",
            duration(usual),
            plain.n_passes,
            duration(slow),
            fit.n_passes,
            named,
            times(slow / usual),
        )

    setup = f"import numpy as np, latentkit as lk; lk.fit; r = np.random.default_rng({seed}).standard_normal"
    before, after = peak_memory(
        f"{setup}; x = r((200, 5)) @ r((5, 10_000)) + r((200, 10_000))", "lk.fit(lk.FactorAnalysis(5), x)"
    )
    print(
        f"\n200 x 10,000 adds {megabytes(after - before)} to the process; a columns x columns array would take 800 MB."
    )


SECTIONS = [experts, factors]
