"""Hidden Markov models against hmmlearn and dynamax."""

import logging
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hmmlearn.hmm import CategoricalHMM, GaussianHMM, PoissonHMM
from measure import duration, header, installed, megabytes, peak_memory, per_pass, row, timed, times

import latentkit as lk

SIZES = [(2, 1), (8, 4), (32, 8)]  # states, columns
LAYOUTS = {
    "1,024 x 256": lambda rng: [256] * 1024,
    "2,000 of 5 to 2,000": lambda rng: np.exp(rng.uniform(np.log(5), np.log(2001), 2000)).astype(int).tolist(),
    "1 x 262,144": lambda rng: [262_144],
}
logging.getLogger("hmmlearn").setLevel(logging.ERROR)


def chain(family: lk.Family, emissions: dict[str, Any], rng: np.random.Generator, stay: float = 0.9) -> lk.Fit:
    k = len(next(iter(emissions.values())))
    transitions = stay * np.eye(k) + (1 - stay) * rng.dirichlet(np.ones(k), k)
    return lk.from_estimates(lk.HMM(family, k), {"initial": np.full(k, 1 / k), "transitions": transitions, **emissions})


def normal_chain(k: int, d: int, rng: np.random.Generator, apart: float = 1.5, stay: float = 0.9) -> lk.Fit:
    stretches = np.linalg.qr(rng.standard_normal((k, d, d)))[0] * np.exp(rng.uniform(-0.4, 0.4, (k, 1, d)))
    emissions = {"means": apart * rng.standard_normal((k, d)), "covariances": stretches @ stretches.mT}
    return chain(lk.Gaussian(), emissions, rng, stay)


def hmmlearn_at(truth: lk.Fit, implementation: str, passes: int = 1) -> GaussianHMM:
    initial, transitions, means, covariances = truth.estimates.values()
    options = {"n_iter": passes, "tol": -np.inf, "init_params": "", "implementation": implementation}
    peer = GaussianHMM(len(means), "full", **options)
    peer.startprob_, peer.transmat_, peer.means_, peer.n_features = initial, transitions, means, means.shape[1]
    peer.covars_ = covariances
    return peer


def dynamax_times(truth: lk.Fit, x: np.ndarray, lengths: list[int], *jobs: str) -> list[float]:
    """Compiled and in float64. Its pass is the E-step alone. It needs sequences of one length."""
    if not installed("dynamax") or np.ptp(lengths) > 0:
        return [np.inf] * len(jobs)
    from dynamax.hidden_markov_model import GaussianHMM

    with jax.enable_x64(True):
        model = GaussianHMM(*truth.estimates["means"].shape)
        names = "initial_probs", "transition_matrix", "emission_means", "emission_covariances"
        given = dict(zip(names, map(jnp.asarray, truth.estimates.values()), strict=True))
        params, batch = (
            model.initialize(jax.random.key(0), **given)[0],
            jnp.asarray(x.reshape(len(lengths), -1, x.shape[1])),
        )
        methods: dict[str, Callable[..., Any]] = {
            "pass": model.e_step,
            "predict": model.most_likely_states,
            "posterior": lambda *arguments: model.smoother(*arguments).smoothed_probs,
        }
        calls = [partial(jax.jit(jax.vmap(methods[job], (None, 0))), params, batch) for job in jobs]
        return [timed(lambda call=call: jax.block_until_ready(call()), 4, 8)[0] for call in calls]


def _shown(seconds: float) -> str:
    return duration(seconds) if seconds < np.inf else "-"


def _passes(name: str, truth: lk.Fit, lengths: list[int], seed: int, default: bool) -> None:
    x = truth.sample(lengths, seed=seed)[0]
    keywords = {"lengths": lengths, "init": truth, "algorithm": lk.EM(), "tol": 0}
    ours = per_pass(lambda passes: lk.fit(truth.model, x, max_passes=passes, **keywords), most=8)
    scaled = timed(lambda: hmmlearn_at(truth, "scaling").fit(x, lengths), 2, 2)[0]
    (other,) = dynamax_times(truth, x, lengths, "pass")
    cells = [duration(ours), duration(scaled), _shown(other), times(min(scaled, other) / ours)]
    if default:
        logs = timed(lambda: hmmlearn_at(truth, "log").fit(x, lengths), 2, 2)[0]
        cells += [duration(logs), times(logs / ours)]
    row(name, *cells)


PEERS = "latentkit", "hmmlearn, scaled", "dynamax", "Faster by"


def baum_welch(seed: int) -> None:
    header("A Baum-Welch pass, full covariances", "Sequences, K, columns", *PEERS, "hmmlearn, default", "Faster by")
    rng = np.random.default_rng(seed)
    for layout, lengths in LAYOUTS.items():
        for k, d in SIZES:
            _passes(f"{layout}, K={k}, {d}", normal_chain(k, d, rng), lengths(rng), seed, True)
    for k, d, n, count in np.exp(rng.uniform(np.log([3, 1, 3e4, 1]), np.log([24, 12, 3e5, 300]), (3, 4))).astype(int):
        _passes(f"{count} x {n // count:,}, K={k}, {d}", normal_chain(k, d, rng), [n // count] * count, seed, True)


def unforgetting(seed: int) -> None:
    header("A pass on a left-to-right chain", "Sequences, K, columns", *PEERS)
    rng = np.random.default_rng(seed)
    for layout in ("1,024 x 256", "1 x 262,144"):
        for k, d in SIZES:
            lengths, estimates = LAYOUTS[layout](rng), normal_chain(k, d, rng).estimates
            transitions = np.eye(k) + np.eye(k, k=1) * 1.5 * k / lengths[0]
            estimates |= {"initial": np.eye(k)[0], "transitions": transitions / transitions.sum(axis=1, keepdims=True)}
            _passes(
                f"{layout}, K={k}, {d}", lk.from_estimates(lk.HMM(lk.Gaussian(), k), estimates), lengths, seed, False
            )


def decoding(seed: int) -> None:
    header("Viterbi, then posteriors", "Sequences, K, columns", *PEERS, *PEERS)
    rng = np.random.default_rng(seed)
    for layout, draw in LAYOUTS.items():
        for k, d in SIZES:
            truth, lengths, cells = normal_chain(k, d, rng), draw(rng), []
            x, peer = truth.sample(lengths, seed=seed)[0], hmmlearn_at(truth, "scaling")
            others = dynamax_times(truth, x, lengths, "predict", "posterior")
            for ours, theirs, other in zip(
                (truth.predict, truth.posterior), (peer.predict, peer.predict_proba), others, strict=True
            ):
                ours, theirs = (
                    timed(partial(ours, x, lengths=lengths), 5)[0],
                    timed(partial(theirs, x, lengths), 2, 2)[0],
                )
                cells += [duration(ours), duration(theirs), _shown(other), times(min(theirs, other) / ours)]
            row(f"{layout}, K={k}, {d}", *cells)


def hmm_fits(seed: int) -> None:
    columns = "latentkit", "First call", "Passes", "hmmlearn, scaled", "Passes", "Faster by", "Log-likelihood gained"
    header("Default fit against hmmlearn run until a pass gains under 0.01, or for 200 passes", "Data", *columns)
    rng, ratios = np.random.default_rng(seed), []
    normal, many = partial(GaussianHMM, covariance_type="full"), [200] * 500
    cases = [
        ("Gaussian", normal_chain(2, 1, rng), normal, [100_000]),
        ("Gaussian", normal_chain(4, 2, rng), normal, many),
        ("Gaussian", normal_chain(3, 1, rng, apart=0.7, stay=0.98), normal, [300_000]),
        ("Gaussian", normal_chain(8, 4, rng), normal, [100_000]),
        ("Gaussian", normal_chain(5, 10, rng, stay=0.5), normal, [1000] * 200),
        ("Poisson", chain(lk.Poisson(), {"rates": rng.gamma(3, 3, (4, 2))}, rng), PoissonHMM, [100_000]),
        (
            "Categorical",
            chain(lk.Categorical(), {"probabilities": rng.dirichlet([0.5] * 8, 3)}, rng),
            CategoricalHMM,
            many,
        ),
    ]
    for name, truth, kind, lengths in cases:
        x, k = truth.sample(lengths, seed=seed)[0], truth.model.n_components
        x = x if name == "Gaussian" else x.astype(int)
        work = partial(lk.fit, truth.model, x, lengths=lengths, seed=seed)
        first, (ours, fit) = timed(work, 1)[0], timed(work)
        theirs, peer = timed(
            partial(kind(k, n_iter=200, random_state=seed, implementation="scaling").fit, x, lengths), 1
        )
        ratios.append(theirs / ours)
        gained = f"{fit.log_likelihood - peer.score(x, lengths):+,.3f}" + ("" if fit.converged else f" ({fit.status})")
        cells = duration(ours), duration(first), fit.n_passes, duration(theirs), peer.monitor_.iter, times(ratios[-1])
        row(f"{name}, {len(lengths)} x {lengths[0]:,} x {x.shape[1]}, K={k}", *cells, gained)
    row("Geometric mean", "", "", "", "", "", times(statistics.geometric_mean(ratios)), "")


def hmm_memory(seed: int) -> None:
    header("Peak memory of the whole process, K=8, 10 million steps", "Sequences, columns", "Before the fit", "After")
    for lengths, d in [("[10**7]", 1), ("[10**7]", 4), ("[1000] * 10**4", 4)]:
        setup = "import numpy as np, latentkit as lk; lk.fit"
        setup += f"; x = np.random.default_rng({seed}).standard_normal((10**7, {d}))"
        setup += "; x.reshape(-1, 8, 50 * x.shape[1])[...] += 4 * np.arange(8)[:, None]"
        peaks = peak_memory(setup, f"lk.fit(lk.HMM(lk.Gaussian(), 8), x, lengths={lengths})")
        row(f"{lengths}, {d}", *map(megabytes, peaks))


SECTIONS = [baum_welch, unforgetting, decoding, hmm_fits, hmm_memory]
