"""Mixtures of discrete families: latent classes against StepMix, and acceleration against plain EM."""

from functools import partial

import numpy as np
from measure import duration, header, installed, row, timed, times

import latentkit as lk

# Days on which 0 to 9 women over 80 died in London, 1910 to 1912 (Hasselblad, 1969).
DAYS = [162, 267, 271, 185, 111, 61, 27, 8, 3, 1]
STARTS = [(0.3, 1, 2.5), (0.5, 1, 3), (0.2, 0.5, 4), (0.8, 2, 6), (0.1, 5, 1)]


def latent_classes(seed: int) -> None:
    columns = "latentkit", "First call", "StepMix", "Faster by", "Log-likelihood gained"
    header("Latent classes, 100,000 x 20, K=5; StepMix runs until a pass gains under 0.01", "Items", *columns)
    rng = np.random.default_rng(seed)
    for family, measurement, size, evenness in [
        (lk.Bernoulli(), "binary", 2, 1),
        (lk.Bernoulli(), "binary", 2, 5),
        (lk.Categorical(), "categorical", 4, 1),
        (lk.Categorical(), "categorical", 4, 5),
    ]:
        estimates = {"proportions": rng.dirichlet([4] * 5), "probabilities": rng.dirichlet([evenness] * size, (5, 20))}
        x = lk.from_estimates(lk.Mixture(lk.Categorical(), 5), estimates).sample(100_000, seed=seed)[0].astype(int)
        work = partial(lk.fit, lk.Mixture(family, 5), x, seed=seed)
        first, (ours, fit) = timed(work, 1)[0], timed(work)
        cells = "skipped", "", ""
        if installed("stepmix"):
            from stepmix import StepMix

            options = {"abs_tol": 0.01 / len(x), "random_state": seed, "verbose": 0, "progress_bar": 0}
            theirs, peer = timed(partial(StepMix(5, measurement=measurement, **options).fit, x), 1)
            cells = duration(theirs), times(theirs / ours), f"{fit.log_likelihood - peer.score(x) * len(x):+,.3f}"
        name = f"{size} symbols, {'distinct' if evenness == 1 else 'overlapping'} classes"
        row(name, duration(ours), duration(first), *cells)


def acceleration(seed: int) -> None:
    algorithms = {"EM()": lk.EM(), "Squarem(memory=0)": lk.Squarem(0), "Squarem()": lk.Squarem()}
    header("Passes for Hasselblad's Poisson mixture", "Start", *algorithms, "Fewer by", "Log-likelihood gained")
    for share, *rates in STARTS:
        init = {"proportions": [share, 1 - share], "rates": np.c_[rates]}
        model = lk.Mixture(lk.Poisson(), 2)
        fits = [lk.fit(model, np.arange(10), weights=DAYS, init=init, algorithm=each) for each in algorithms.values()]
        ratio, gained = fits[0].n_passes / fits[-1].n_passes, fits[-1].log_likelihood - fits[0].log_likelihood
        row(f"{share}, {rates[0]}, {rates[1]}", *(fit.n_passes for fit in fits), times(ratio), f"{gained:+.0e}")


SECTIONS = [latent_classes, acceleration]
