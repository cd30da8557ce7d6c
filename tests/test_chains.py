"""Inference in a chain with known parameters, on every layout of lanes."""

import jax
import numpy as np
import pytest
from chains import all_paths, logs_of, normal_hmm, path_log_prob, pattern, textbook
from scipy.special import logsumexp
from scipy.stats import chisquare
from support import em

import latentkit as lk

SMALL = normal_hmm([0.5, 0.3, 0.2], [[0.7, 0.3, 0], [0.1, 0.5, 0.4], [0.3, 0.1, 0.6]], [0, 1, 2.5], [1, 0.5, 2])


@pytest.mark.parametrize("n", [1, 2, 6])
def test_tiny_cases_equal_enumeration(n):
    x = np.random.default_rng(n).normal(1, 1.5, n)
    paths, scores = all_paths(logs_of(SMALL.estimates, x))
    chances = np.exp(scores - logsumexp(scores))
    assert SMALL.log_prob(x) == pytest.approx([logsumexp(scores)], rel=1e-13)
    assert SMALL.predict(x).tolist() == paths[scores.argmax()].tolist()
    np.testing.assert_allclose(SMALL.posterior(x), np.einsum("p,ptk->tk", chances, np.eye(3)[paths]), atol=1e-13)
    np.testing.assert_allclose(SMALL.filter(x), [SMALL.posterior(x[: t + 1])[-1] for t in range(n)], atol=1e-13)


@pytest.mark.parametrize("transitions", [[[0.8, 0.2], [0.3, 0.7]], [[0.8, 0.2], [0, 1]]], ids=["dense", "sparse"])
def test_drawn_paths_follow_the_posterior(transitions):
    """3,000 copies of a sequence of five, which the lanes cut at every position."""
    model, x = normal_hmm([0.6, 0.4], transitions, [0, 1]), np.array([0.1, 0.9, 0.3, 1.2, 0.4])
    _, scores = all_paths(logs_of(model.estimates, x))
    drawn = model.sample_paths(np.tile(x, 300), 10, lengths=[5] * 300).reshape(-1, 5)
    counts, chances = np.bincount(drawn @ 2 ** np.arange(4, -1, -1), minlength=32), np.exp(scores - logsumexp(scores))
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], 3000 * chances[chances > 0]).pvalue > 1e-3


LAYOUTS = {
    "short": (3, [1, 700, 2, 1, 333]),
    "few states, long": (3, [9000, 1, 40]),
    "cut": (6, [9000, 1, 40]),
    "whole sequences": (6, [1, 130, 57, 2, 90] * 70),
    "one lane": (18, [500, 1, 300]),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "wild"),
    [
        ("dense", True),
        ("sticky", True),
        ("periodic", False),
        ("left-to-right", False),
        ("periodic", True),
        ("left-to-right", True),
        ("separate", True),
    ],
)
@pytest.mark.matrix(every=5)
def test_every_fast_path_gives_the_answer_in_logs(layout, kind, wild):
    rng, (k, lengths) = np.random.default_rng(1), LAYOUTS[layout]
    initial = np.eye(k)[0] if kind == "left-to-right" else np.full(k, 1 / k)
    model = normal_hmm(initial, pattern(kind, k, rng), 1.5 * np.arange(k))
    x = model.sample(lengths, seed=2)[0][:, 0]
    if wild:
        x[rng.choice(len(x), 12)] = rng.choice([-2000, 900, 3000], 12)
    sequences = np.split(x, np.cumsum(lengths)[:-1])
    logs = [logs_of(model.estimates, sequence) for sequence in sequences]
    total, smoothed, filtered, counts, viterbi = zip(*map(textbook, logs), strict=True)

    np.testing.assert_allclose(model.log_prob(sequences), total, rtol=1e-12)
    np.testing.assert_allclose(model.posterior(sequences), np.vstack(smoothed), atol=2e-8 if wild else 1e-11)
    np.testing.assert_allclose(model.filter(sequences), np.vstack(filtered), atol=2e-8 if wild else 1e-11)
    paths = np.split(model.predict(sequences), np.cumsum(lengths)[:-1])
    np.testing.assert_allclose(list(map(path_log_prob, logs, paths)), viterbi, rtol=1e-12)

    step, counts = em(model.model, sequences, model, 1).estimates, sum(counts)
    seen = counts.sum(axis=1) > 1e-6
    np.testing.assert_allclose(
        step["transitions"][seen], (counts / counts.sum(axis=1)[:, None].clip(1e-9))[seen], atol=1e-7
    )
    np.testing.assert_allclose(step["initial"], np.mean([each[0] for each in smoothed], axis=0), atol=1e-8)
    assert ((step["transitions"] == 0) == (model.estimates["transitions"] == 0)).all()


@pytest.mark.slow
def test_a_state_that_is_lost_in_both_directions_is_still_found():
    """State 1 falls 1e-400 behind, then leads by far more, then falls behind again."""
    model, x = normal_hmm([0.5, 0.5], np.eye(2), [0, 10]), np.r_[np.zeros(20), np.full(60, 10.0), np.zeros(20)]
    assert model.log_prob(x)[0] == pytest.approx(textbook(logs_of(model.estimates, x))[0], rel=1e-13)
    assert (model.predict(x) == 1).all()


@pytest.mark.slow
def test_new_lengths_compile_nothing(compilations):
    def use(lengths):
        x = SMALL.sample(lengths)[0]
        fit = lk.fit(lk.HMM(lk.Gaussian(), 2), x, lengths=lengths, n_starts=2)
        return fit.predict(x, lengths=lengths), fit.posterior(x, lengths=lengths), fit.log_prob(x, lengths=lengths)

    use([50, 1, 120])
    before = len(compilations)
    use([7] * 60)
    use([1, 1, 300, 41])
    assert compilations[before:] == []


@pytest.mark.slow
def test_the_e_step_is_pure_and_its_gradient_vanishes_at_the_fit():
    """On a plain batch, under the user's own jit and grad, in float32."""
    x, groups = SMALL.sample([150, 1, 49], seed=1)[0], np.repeat([0, 150, 151], [150, 1, 49])
    fit = lk.fit(lk.HMM(lk.Gaussian(), 2), x, groups=groups)
    batch = lk.Batch.of(x.astype(np.float32), groups=groups)
    value, gradient = jax.jit(jax.value_and_grad(lambda params: fit.model.e_step(params, batch)[1]))(fit.params)
    assert value == pytest.approx(fit.log_likelihood, rel=1e-5)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 5e-3


def test_forecasts_and_the_long_run():
    x, transitions = np.array([0.3, 2.0, 3.1]), SMALL.estimates["transitions"]
    forecast = SMALL.forecast(x, 200)
    np.testing.assert_allclose(forecast.states[1], SMALL.filter(x)[-1] @ transitions @ transitions)
    np.testing.assert_allclose(forecast.means, forecast.states @ SMALL.estimates["means"])
    np.testing.assert_allclose(forecast.states[-1], SMALL.stationary())
    np.testing.assert_allclose(SMALL.forecast([x[:1], x], 200).states[1], forecast.states)
    _, following = SMALL.sample([1] * 4000, after=x)
    np.testing.assert_allclose(np.bincount(following) / 4000, forecast.states[0], atol=0.03)


@pytest.mark.parametrize(
    ("transitions", "long_run"),
    [
        ([[0, 1], [1, 0]], [0.5, 0.5]),
        ([[1 - 1e-14, 1e-14], [3e-14, 1 - 3e-14]], [0.75, 0.25]),
        ([[0.9, 0.1], [0, 1]], [0, 1]),
    ],
)
def test_the_stationary_distribution(transitions, long_run):
    np.testing.assert_allclose(normal_hmm([1, 0], transitions, [0, 1]).stationary(), long_run, atol=1e-12)


def test_samples_follow_the_chain():
    x, path = SMALL.sample(50_000, seed=3)
    counts = np.bincount(3 * path[:-1] + path[1:], minlength=9).reshape(3, 3)
    np.testing.assert_allclose(counts / counts.sum(axis=1, keepdims=True), SMALL.estimates["transitions"], atol=0.015)
    assert counts[0, 2] == 0
    np.testing.assert_allclose([x[path == k].mean() for k in range(3)], [0, 1, 2.5], atol=0.04)


@pytest.mark.slow
def test_a_step_that_the_chain_cannot_reach_is_named():
    estimates = {"initial": [1, 0], "transitions": [[0.5, 0.5], [0, 1]], "probabilities": np.eye(2)}
    model = lk.from_estimates(lk.HMM(lk.Categorical("ab"), 2), estimates)
    for method in (model.log_prob, model.posterior, model.filter):
        with pytest.raises(ValueError, match=r"no probability to sequence 1, row \d"):
            method([list("aab"), list("abba")])
    with pytest.raises(ValueError, match="no probability to sequence 1"):
        model.predict([list("aab"), list("abba")])
