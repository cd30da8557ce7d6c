import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_samples
from support import blobs, expected, needs_reference, reference_data

import latentkit as lk
from latentkit.selection.silhouette import mean_silhouettes

X, LABELS = blobs(700, 3, 4, apart=3)


def by_definition(x, labels):
    return silhouette_samples(cdist(x, x), labels, metric="precomputed")


@needs_reference
@pytest.mark.parametrize("name", ["species", "with_singleton"])
def test_against_r(name):
    case = expected("kmeans.json")["silhouette"][name]
    np.testing.assert_allclose(lk.silhouette(reference_data(case), case["labels"]), case["values"], atol=1e-12)


@pytest.mark.parametrize(
    "labels", [LABELS, np.arange(700) % 97, np.array(list("ab"))[LABELS % 2]], ids=["few", "many", "text"]
)
def test_against_the_definition(labels):
    np.testing.assert_allclose(lk.silhouette(X, labels), by_definition(X, labels), atol=1e-12)


def test_unrelated_labellings_give_what_each_gives_alone():
    x, rng = blobs(3000, 3, 4)[0], np.random.default_rng(0)
    labellings = [rng.integers(k, size=3000) for k in (2, 30, 5, 40, 17)]
    together = [mean.value for mean in mean_silhouettes(x, np.ones(3000), labellings, 0)]
    np.testing.assert_allclose(together, [by_definition(x, labels).mean() for labels in labellings], atol=1e-12)


def test_a_row_alone_gets_zero_and_one_cluster_is_an_error():
    np.testing.assert_allclose(lk.silhouette([[0.0], [1], [5]], [0, 0, 1]), [0.8, 0.75, 0])
    with pytest.raises(ValueError, match="every row is in one cluster"):
        lk.silhouette([[0.0], [1], [5]], [0, 0, 0])


def test_offsets_far_groups_and_repeated_rows_lose_nothing():
    z = np.repeat([0, 1], 100)
    x = np.random.RandomState(0).randn(200, 2)[:, :1] + 10 * z[:, None]
    assert lk.silhouette(x + 1.7e9, z).mean() == pytest.approx(0.882857, abs=1e-5)
    for x in (X + 1e9 * (LABELS == 3)[:, None], X.round(), 0.1 * (LABELS[:, None] // 2) + np.zeros(3)):
        np.testing.assert_allclose(lk.silhouette(x, LABELS), by_definition(x, LABELS), atol=1e-12)


def test_a_weight_is_a_repeat():
    weights = np.arange(700) % 3
    repeated = by_definition(X.repeat(weights, axis=0), LABELS.repeat(weights))
    np.testing.assert_allclose(lk.silhouette(X, LABELS, weights=weights).repeat(weights), repeated, atol=1e-12)
    assert lk.mean_silhouette(X, LABELS, weights=weights).value == pytest.approx(repeated.mean())
    np.testing.assert_allclose(
        lk.silhouette(X, LABELS, weights=np.full(700, 1e-3)), by_definition(X, LABELS), atol=1e-12
    )


def test_labels_by_column_name_and_empty_rows():
    table = pd.DataFrame(np.r_[X, [[np.nan] * 3]]).assign(group=[*map(str, LABELS), "0"])
    for labels in ("group", table["group"]):
        np.testing.assert_allclose(lk.silhouette(table, labels), [*by_definition(X, LABELS), np.nan], atol=1e-12)
    with pytest.raises(ValueError, match="label of row 10 is missing"):
        lk.silhouette(np.r_[X[:3] * np.nan, X[3:]], np.where(np.arange(700) == 10, np.nan, LABELS))


def test_the_estimate_is_labelled_and_its_standard_error_is_honest():
    exact = lk.mean_silhouette(X, LABELS)
    estimates = [lk.mean_silhouette(X, LABELS, sample=100, seed=seed) for seed in range(200)]
    scores = np.array([(estimate.value - exact.value) / estimate.standard_error for estimate in estimates])
    assert abs(scores.mean()) < 0.3
    assert 0.85 < scores.std() < 1.2
    assert (exact.exact, estimates[0].exact, "an estimate" in str(estimates[0])) == (True, False, True)


def test_fifty_thousand_rows_take_little_memory():
    x, labels = blobs(50_000, 3, 4)
    tracemalloc.start()
    values = lk.silhouette(x, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    totals = cdist(x[-1:], x)[0] @ np.eye(4)[labels] / (np.bincount(labels) - np.eye(4)[labels[-1]])
    a, b = totals[labels[-1]], np.delete(totals, labels[-1]).min()
    assert values[-1] == pytest.approx((b - a) / max(a, b))
    assert peak < 40e6
