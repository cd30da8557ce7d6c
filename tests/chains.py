"""Independent answers for hidden Markov models: enumeration, and the textbook recursions in logs."""

import itertools

import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm

import latentkit as lk


def normal_hmm(initial, transitions, means, variances=1.0):
    means = np.asarray(means, float)[:, None]
    covariances = np.broadcast_to(variances, len(means)).reshape(-1, 1, 1)
    estimates = {"initial": initial, "transitions": transitions, "means": means, "covariances": covariances}
    return lk.from_estimates(lk.HMM(lk.Gaussian(), len(means)), estimates)


def logs_of(estimates, x):
    """The log initial, transition and emission probabilities of a chain with one normal column."""
    emissions = norm.logpdf(np.ravel(x)[:, None], estimates["means"][:, 0], estimates["covariances"][:, 0, 0] ** 0.5)
    with np.errstate(divide="ignore"):
        return np.log(estimates["initial"]), np.log(estimates["transitions"]), emissions


def path_log_prob(logs, path):
    initial, transitions, emissions = logs
    return initial[path[0]] + transitions[path[:-1], path[1:]].sum() + emissions[np.arange(len(path)), path].sum()


def all_paths(logs):
    """Every path, and its log probability together with the data."""
    n, k = logs[2].shape
    paths = np.array(list(itertools.product(range(k), repeat=n)))
    return paths, np.array([path_log_prob(logs, path) for path in paths])


def textbook(logs):
    """For one sequence: the log-likelihood, smoothed and filtered posteriors, transition counts and Viterbi's score."""
    initial, transitions, emissions = logs
    alpha, beta, total = np.empty_like(emissions), np.zeros_like(emissions), 0.0
    prediction = best = initial
    for t, row in enumerate(emissions):
        evidence = np.logaddexp.reduce(prediction + row)
        alpha[t], total, viterbi = prediction + row - evidence, total + evidence, (best + row).max()
        prediction = np.logaddexp.reduce(alpha[t][:, None] + transitions)
        best = ((best + row)[:, None] + transitions).max(axis=0)
    counts = np.zeros_like(transitions)
    for t in range(len(emissions) - 2, -1, -1):
        onward = transitions + (emissions[t + 1] + beta[t + 1])[None]
        pairs = alpha[t][:, None] + onward
        scale = np.logaddexp.reduce(pairs.ravel())
        beta[t] = np.logaddexp.reduce(onward, axis=1) - scale
        counts += np.exp(pairs - scale)
    smoothed = np.exp(alpha + beta - logsumexp(alpha + beta, axis=1, keepdims=True))
    return total, smoothed, np.exp(alpha), counts, viterbi


def pattern(kind, k, rng):
    stay, onward = np.eye(k), np.roll(np.eye(k), 1, axis=1)
    weights = {
        "dense": rng.dirichlet(np.ones(k), k),
        "sticky": stay + 1e-7,
        "periodic": onward,
        "left-to-right": stay + 0.01 * np.triu(onward),
        "separate": stay,
    }[kind]
    return weights / weights.sum(axis=1, keepdims=True)
