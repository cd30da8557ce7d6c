"""K-means, soft K-means, the EM variants and the named starts."""

import numpy as np
import pandas as pd
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from sklearn.cluster import KMeans
from support import REFERENCE, assert_same_estimates, blobs, em, expected, log_joint, needs_reference, same_partition

import latentkit as lk
from latentkit.partitions import hierarchy

X, LABELS = blobs(300, 2, 3, apart=4)
ANSWERS = expected("kmeans.json") or {"best": []}


def best_case_hits(case, seeds):
    x = pd.read_csv(REFERENCE / "data" / case["data"])[case["columns"]].dropna().to_numpy(float)
    x = (x - x.mean(axis=0)) / x.std(axis=0) if case["standardised"] else x
    return [lk.fit(lk.KMeans(case["k"]), x, seed=seed).inertia < case["inertia"] * (1 + 1e-9) for seed in seeds]


@needs_reference
def test_lloyd_from_rs_start():
    case = ANSWERS["fixed_start"]
    x = pd.read_csv(REFERENCE / "data" / case["data"])[case["columns"]].to_numpy()
    fit = lk.fit(lk.KMeans(3), x, init={"means": x[case["start_rows"]]})
    assert fit.inertia == pytest.approx(case["inertia"], rel=1e-12)
    np.testing.assert_allclose(fit.estimates["means"], case["centres"], rtol=1e-12)
    np.testing.assert_array_equal(fit.predict(x), case["labels"])


@pytest.mark.slow
@needs_reference
@pytest.mark.parametrize("seeds", [4, pytest.param(20, marks=pytest.mark.study)])
def test_the_default_reaches_the_best_known_inertia(seeds):
    share = np.mean([best_case_hits(case, range(seeds)) for case in ANSWERS["best"]])
    print(f"{share:.1%}")
    assert share >= 0.95


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("n", "d", "k"), [(300, 2, 3), (50_001, 5, 40)])
def test_passes_equal_scikit_learns(n, d, k):
    x, weights = blobs(n, d, 3, apart=2)[0], 1 + np.arange(n) % 3
    fit = em(lk.KMeans(k), x, {"means": x[:k]}, 3, weights=weights)
    peer = KMeans(k, init=x[:k], n_init=1, max_iter=3, tol=0).fit(x, sample_weight=weights)
    np.testing.assert_allclose(fit.estimates["means"], peer.cluster_centers_, atol=1e-10)
    np.testing.assert_array_equal(fit.predict(x), peer.labels_)
    np.testing.assert_allclose(fit.distances(x), cdist(x, peer.cluster_centers_), atol=1e-10)
    assert fit.inertia == pytest.approx(peer.inertia_, rel=1e-10)


def test_it_is_scored_as_eii_with_equal_proportions():
    fit = lk.fit(lk.KMeans(3), X)
    covariances = [np.eye(2) * fit.inertia / X.size] * 3
    joint = log_joint({"proportions": [1 / 3] * 3, "means": fit.estimates["means"], "covariances": covariances}, X)
    assert fit.bic == pytest.approx(-2 * logsumexp(joint, axis=1).sum() + 7 * np.log(300))
    np.testing.assert_array_equal(fit.posterior(X), np.eye(3)[fit.predict(X)])
    np.testing.assert_allclose(fit.estimates["shares"], np.bincount(fit.predict(X)) / 300)
    assert (np.diff(fit.estimates["shares"]) <= 0).all()


def test_it_equals_hard_em_on_eii_with_equal_proportions():
    start, eii = np.arange(300) % 4, lk.Mixture(lk.Gaussian("EII"), 4, equal_proportions=True)
    ours, hard = (
        lk.fit(lk.KMeans(4), X, init=start, algorithm=lk.EM()),
        lk.fit(eii, X, init=start, algorithm=lk.HardEM()),
    )
    np.testing.assert_allclose(ours.estimates["means"], hard.estimates["means"], atol=1e-10)
    np.testing.assert_allclose(ours.history, hard.history, rtol=1e-10)
    assert ours.bic == pytest.approx(hard.bic)


def test_an_empty_cluster_moves_to_where_it_helps():
    x = np.repeat([[0.0, 0], [10, 0], [50, 0]], 50, axis=0) + np.random.default_rng(0).standard_normal((150, 2))
    fit = lk.fit(lk.KMeans(3), x, init={"means": [[5, 0], [50, 0], [1e4, 1e4]]})
    assert same_partition(fit.predict(x), np.arange(150) // 50)
    assert np.diff(fit.history).min() > -1e-9


@pytest.mark.slow
def test_centres_are_relocated_on_a_grid():
    x = np.repeat(6.0 * np.indices((5, 5)).reshape(2, -1).T, 20, 0) + np.random.RandomState(0).randn(500, 2)
    assert (
        sum(lk.fit(lk.KMeans(25), x, seed=seed).inertia == pytest.approx(914.71, rel=1e-3) for seed in range(20)) >= 19
    )


def test_as_many_centres_as_distinct_rows():
    x = np.repeat([1.0, 2, 5], 20)
    fit = lk.fit(lk.KMeans(3), x)
    assert (fit.inertia, fit.status, np.isfinite(fit.bic)) == (0, "converged", True)
    np.testing.assert_allclose(fit.estimates["means"].ravel(), [1, 2, 5])
    with pytest.raises(ValueError, match="4 components .* 3 distinct rows"):
        lk.fit(lk.KMeans(4), x)


@pytest.mark.parametrize("model", [lk.KMeans(2), lk.SoftKMeans(2)], ids=repr)
def test_unix_times_and_seeds(model):
    z = np.repeat([0, 1], 100)
    x = np.random.RandomState(0).randn(200, 2)[:, :1] + 10 * z[:, None] + 1.7e9
    for seed in range(10):
        fit = lk.fit(model, x, seed=seed)
        np.testing.assert_array_equal(fit.predict(x), z)
    assert fit.inertia in (None, pytest.approx(197.304, rel=1e-5))


@pytest.mark.parametrize(("dtype", "far", "unit"), [("float64", 1e9, 1e-20), ("float32", 1e4, 1e-8)])
def test_near_groups_beside_a_very_far_one(dtype, far, unit):
    labels = np.arange(300) % 3
    x = unit * (np.random.default_rng(0).standard_normal((300, 2)) + np.array([0, 8, far])[labels, None])
    fit = lk.fit(lk.KMeans(3), x, dtype=dtype)
    assert same_partition(fit.predict(x), labels)
    assert fit.inertia == pytest.approx(sum(100 * x[labels == k].var(axis=0).sum() for k in range(3)), rel=1e-3, abs=0)


@pytest.mark.slow
def test_a_small_far_group_in_large_data_gets_a_centre():
    x = np.random.default_rng(0).standard_normal((400_000, 2)) + np.outer(np.arange(400_000) % 2, [8, 0])
    x[1000:1040] += 500
    assert np.flatnonzero(lk.fit(lk.KMeans(3), x).predict(x) == 2).tolist() == list(range(1000, 1040))


def test_soft_kmeans_takes_mackays_step():
    means = X[:3]
    fit = em(lk.SoftKMeans(3, 0.7), X, {"means": means, "shares": [1 / 3] * 3, "stiffness": 0.7}, 1)
    resp = softmax(-0.7 * cdist(X, means, "sqeuclidean") / 2, axis=1)
    np.testing.assert_allclose(fit.estimates["means"], resp.T @ X / resp.sum(axis=0)[:, None], rtol=1e-12)
    assert fit.n_params == 6


def test_estimated_stiffness_is_eii_with_equal_proportions():
    soft, eii = lk.fit(lk.SoftKMeans(3), X), lk.fit(lk.Mixture(lk.Gaussian("EII"), 3, equal_proportions=True), X)
    assert soft.bic == pytest.approx(eii.bic, abs=1e-6)
    assert 1 / soft.estimates["stiffness"] == pytest.approx(eii.estimates["covariances"][0, 0, 0], rel=1e-4)


def test_soft_kmeans_tends_to_kmeans_as_the_stiffness_grows():
    hard = lk.fit(lk.KMeans(3), X)
    soft = [lk.fit(lk.SoftKMeans(3, beta), X, init={"means": hard.estimates["means"]}) for beta in (0.5, 5, 1e4, 1e12)]
    gaps = [np.abs(fit.estimates["means"] - hard.estimates["means"]).max() for fit in soft]
    assert gaps[0] > gaps[1] > 1e-6 > max(gaps[2:])
    assert "has 1 distinct component." in lk.fit(lk.SoftKMeans(3, 0.01), X).message


@pytest.mark.parametrize("model", [lk.KMeans(3), lk.SoftKMeans(3), lk.SoftKMeans(3, 2.0)], ids=repr)
def test_saving_and_known_centres(model, tmp_path):
    fit = lk.fit(model, X)
    fit.save(tmp_path / "model")
    loaded = lk.load(tmp_path / "model")
    assert (str(loaded), loaded.inertia) == (str(fit), fit.inertia)
    known = lk.from_estimates(model, {name: value for name, value in fit.estimates.items() if name != "shares"})
    np.testing.assert_array_equal(known.posterior(X), fit.posterior(X))
    assert fit.table()["parameter"].nunique() == 3


def test_hard_em_ascends_the_classification_likelihood():
    fit = lk.fit(lk.GaussianMixture(3), X, init=np.arange(300) % 3, algorithm=lk.HardEM())
    assert fit.objective == pytest.approx(log_joint(fit.estimates, X).max(axis=1).sum())
    assert np.diff(fit.history).min() > -1e-9
    assert_same_estimates(fit.estimates, em(lk.GaussianMixture(3), X, fit.predict(X), 1).estimates, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("n", [300, 100_000])
def test_annealing_ascends_and_ends_at_a_maximum_of_the_likelihood(n):
    x, labels = blobs(n, 2, 3, apart=5)
    model = lk.GaussianMixture(3)
    path = lk.steps(model, x, init=labels, algorithm=lk.AnnealedEM(temperature=4, passes=2))
    first, second = next(path), next(path)
    resp = softmax(log_joint(first.estimates, x) / 2, axis=1)
    np.testing.assert_allclose(second.estimates["means"], resp.T @ x / resp.sum(axis=0)[:, None], rtol=1e-9)
    fit = lk.fit(model, x, init=labels, algorithm=lk.AnnealedEM())
    assert np.diff(fit.history).min() > -1e-6
    assert fit.log_likelihood == pytest.approx(lk.fit(model, x, init=labels).log_likelihood, abs=0.01)


def test_components_that_annealing_merged_are_pointed_out():
    fit = lk.fit(lk.GaussianMixture(3), X, algorithm=lk.AnnealedEM(temperature=50), n_starts=1)
    assert "coincide" in fit.message
    assert "coincide" not in lk.fit(lk.GaussianMixture(3), X).message


def test_a_fit_of_one_model_starts_another():
    hard = lk.fit(lk.KMeans(3), X)
    for model in (lk.SoftKMeans(3), lk.GaussianMixture(3)):
        assert (lk.fit(model, X, init=hard).predict(X) == hard.predict(X)).mean() > 0.9


def test_stochastic_em_draws_from_the_posterior():
    model, (x, labels) = lk.GaussianMixture(3), blobs(300, 2, 3, apart=2)
    start = em(model, x, labels, 1)
    with pytest.warns(lk.FitWarning):
        draws = [lk.fit(model, x, init=start, algorithm=lk.StochasticEM(), max_passes=1, seed=s) for s in range(200)]
    counts, posterior = 300 * np.array([fit.estimates["proportions"] for fit in draws]), start.posterior(x)
    np.testing.assert_allclose(counts, counts.round(), atol=1e-9)
    np.testing.assert_allclose(counts.mean(axis=0), posterior.sum(axis=0), atol=1.5)
    np.testing.assert_allclose(counts.var(axis=0), (posterior * (1 - posterior)).sum(axis=0), rtol=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [lk.HardEM(), lk.AnnealedEM(), lk.StochasticEM()], ids=lambda a: type(a).__name__)
@pytest.mark.parametrize("model", [lk.GaussianMixture(3), lk.KMeans(3)], ids=repr)
def test_every_variant_runs_the_default_search(model, algorithm):
    x, labels = blobs(300, 2, 3, apart=14)
    fit = lk.fit(model, x, algorithm=algorithm)
    assert same_partition(fit.predict(x), labels)
    np.testing.assert_array_equal(fit.history, lk.fit(model, x, algorithm=algorithm).history)


@pytest.mark.parametrize("method", ["ward", "single", "complete", "average"])
def test_agglomerative_starts_are_scipys(method):
    wanted = fcluster(linkage(X, method), 4, "maxclust")
    start = next(lk.steps(lk.KMeans(4), X, init=method, n_starts=1))
    centres = [X[wanted == k].mean(axis=0) for k in range(1, 5)]
    np.testing.assert_allclose(np.sort(start.estimates["means"], axis=0), np.sort(centres, axis=0), atol=1e-12)


def test_diana_splits_off_the_remote_rows_of_the_widest_group():
    z = np.array([[0.0], [1], [2], [10], [11], [16], [40], [43]])
    assert same_partition(hierarchy.cut("diana", z, 2), [0, 0, 0, 0, 0, 0, 1, 1])
    assert same_partition(hierarchy.cut("diana", z, 4), [0, 0, 0, 1, 1, 2, 3, 3])


@pytest.mark.parametrize("method", hierarchy.METHODS)
def test_hierarchical_starts_sample_large_data(method):
    x, labels = blobs(100_000, 2, 3, apart=25)
    assert same_partition(lk.fit(lk.GaussianMixture(3), x, init=method, n_starts=1).predict(x), labels)


def test_bad_settings_are_named():
    for call, message in [
        (lambda: lk.SoftKMeans(2, 0), "stiffness"),
        (lambda: lk.AnnealedEM(temperature=0.5), "temperature"),
        (lambda: lk.StochasticEM(passes=0), "passes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_distances_keep_their_digits_beside_a_centre(dtype):
    x = blobs(2000, 20, 8)[0].astype(dtype)
    fit = em(lk.KMeans(8), x, {"means": x[:8]}, 1, dtype=dtype)
    means, epsilon = fit.estimates["means"], np.finfo(dtype).eps
    for offset in 1, 1e-2, 1e-4, 0:
        x[-8:] = means + offset
        np.testing.assert_allclose(fit.distances(x), cdist(x, means), rtol=4 * epsilon**0.75, atol=100 * epsilon)
