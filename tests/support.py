"""Data and independent answers that several test files use."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import latentkit as lk

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT.parent / "shared" / "reference"
PENGUINS = ROOT / "experiments" / "data" / "penguins.csv"
MEASUREMENTS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]

needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="the reference answers are absent")


def expected(name):
    path = REFERENCE / "expected" / name
    return json.loads(path.read_text()) if path.exists() else None


def reference_data(case):
    return pd.read_csv(REFERENCE / "data" / case["data"])[case["columns"]]


def blobs(n=300, d=2, k=3, apart=6.0, seed=0):
    """Stretched groups of unequal size, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(k, n, p=np.arange(k + 1, 1, -1) / np.arange(k + 1, 1, -1).sum())
    stretches = np.eye(d) + 0.5 * rng.standard_normal((k, d, d)) / np.sqrt(d)
    centres = apart * (np.arange(k)[:, None] + 0.3 * rng.standard_normal((k, d))) / np.sqrt(d)
    return np.einsum("nij,nj->ni", stretches[labels], rng.standard_normal((n, d))) + centres[labels], labels


def log_joint(estimates, x):
    """Rows by components, from SciPy."""
    parts = zip(estimates["proportions"], estimates["means"], estimates["covariances"], strict=True)
    return np.stack([np.log(p) + multivariate_normal(np.zeros(len(m)), c).logpdf(x - m) for p, m, c in parts], axis=1)


def log_likelihood(estimates, x):
    return logsumexp(log_joint(estimates, x), axis=1).sum()


def same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def em(model, x, init, passes, **keywords):
    """Exactly that many plain EM passes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lk.FitWarning)
        return lk.fit(model, x, init=init, algorithm=lk.EM(), tol=0, max_passes=passes, **keywords)


def assert_same_estimates(first, second, tolerance):
    assert first.keys() == second.keys()
    for name, values in first.items():
        np.testing.assert_allclose(values, second[name], rtol=tolerance, atol=tolerance * np.abs(values).max())
