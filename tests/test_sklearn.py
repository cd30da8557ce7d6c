"""The estimators, by scikit-learn's own checks and against its own classes."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import cluster, decomposition, mixture
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import blobs

import latentkit as lk
from latentkit import sklearn as ours

X, Z = blobs(300, 4, 3, apart=9)


@pytest.mark.slow  # the checks use dozens of shapes, and each compiles
@pytest.mark.filterwarnings("ignore::latentkit.FitWarning", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        ours.GaussianMixture(),
        ours.KMeans(),
        ours.SoftKMeans(2),
        ours.FactorAnalysis(),
        ours.MixtureOfExperts(n_init=2),
        ours.LatentModel(lk.GaussianMixture(1, "diag")),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.matrix(every=5)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert not {each["check_name"]: str(each["exception"])[:300] for each in results if each["status"] == "failed"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_a_mixture_script_changes_only_its_import(kind):
    start = mixture.GaussianMixture(3, covariance_type=kind, random_state=0).fit(X)
    given = {f"{name}_init": getattr(start, f"{name}_") for name in ("weights", "means", "precisions")}
    mine, theirs = (
        module.GaussianMixture(3, covariance_type=kind, tol=1e-13, reg_covar=0, max_iter=999, **given).fit(X)
        for module in (ours, mixture)
    )
    for name in ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_", "lower_bound_"):
        np.testing.assert_allclose(getattr(mine, name), getattr(theirs, name), atol=1e-5, strict=True)
    for name in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        np.testing.assert_allclose(getattr(mine, name)(X), getattr(theirs, name)(X), atol=1e-4)


def test_k_means_and_factors_match_too():
    mine, theirs = (module.KMeans(3, init=X[:3], n_init=1).fit(X) for module in (ours, cluster))
    for name in ("cluster_centers_", "labels_", "inertia_"):
        np.testing.assert_allclose(getattr(mine, name), getattr(theirs, name))
    for name in ("transform", "score"):
        np.testing.assert_allclose(getattr(mine, name)(X), getattr(theirs, name)(X))
    mine, theirs = ours.FactorAnalysis(1).fit(X), decomposition.FactorAnalysis(1, tol=1e-9, max_iter=9999).fit(X)
    np.testing.assert_allclose(mine.get_covariance(), theirs.get_covariance(), rtol=1e-3)
    np.testing.assert_allclose(np.abs(mine.transform(X)), np.abs(theirs.transform(X)), atol=1e-2)


def test_more_factors_than_are_identified_still_give_the_covariance():
    with pytest.warns(lk.FitWarning, match="not identified"):
        mine = ours.FactorAnalysis(3, rotation="varimax").fit(X)
    np.testing.assert_allclose(mine.get_covariance(), np.cov(X.T, bias=True), rtol=1e-3)


@pytest.mark.slow
def test_pipelines_searches_clones_and_pickles():
    table = pd.DataFrame(X, columns=list("abcd"))
    for step in (ours.GaussianMixture(n_init=2), ours.LatentModel(lk.GaussianMixture(1), options={"n_starts": 2})):
        step.set_params(random_state=0)
        name = f"{type(step).__name__.lower()}__n_components"
        search = GridSearchCV(make_pipeline(StandardScaler(), step), {name: [1, 2, 3]}, cv=3).fit(table)
        assert search.best_params_ == {name: 3}
        for copy in (pickle.loads(pickle.dumps(search)), clone(search.best_estimator_).fit(table)):
            np.testing.assert_array_equal(copy.predict(table), search.predict(table))
    bend = np.abs(X[:, 0] - 5) + 0.1 * np.random.default_rng(0).normal(size=300)
    assert ours.MixtureOfExperts(n_init=4, random_state=0).fit(X[:, :1], bend).score(X[:, :1], bend) > 0.98


def test_empty_rows_move_no_score():
    x = blobs(100, 4, 2)[0]
    padded = np.r_[x, np.full((20, 4), np.nan)]
    mixture = ours.GaussianMixture(2, n_init=1, random_state=0)
    for each in (mixture, ours.KMeans(2), ours.FactorAnalysis(1), ours.LatentModel(lk.GaussianMixture(1))):
        assert each.fit(padded).score(padded) == pytest.approx(each.score(x))
    assert mixture.bic(padded) == pytest.approx(mixture.fit_.bic)


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_weights_have_no_scale(rng, tol):
    x, weights = rng.normal(size=(3000, 4)), rng.uniform(1, 2, 3000)
    first, *others = (
        (ours.KMeans(3, init=x[:3], tol=tol).fit(x, sample_weight=scale * weights), scale) for scale in (1, 1e-6, 1e6)
    )
    for other, scale in others:
        np.testing.assert_allclose(other.cluster_centers_, first[0].cluster_centers_)
        assert other.inertia_ == pytest.approx(-scale * first[0].score(x, sample_weight=weights))


def test_no_random_state_varies_and_follows_numpys_seed():
    def centres():
        return ours.KMeans(3, n_init=1, max_iter=1, init="random").fit(X).cluster_centers_.tobytes()

    with pytest.warns(lk.FitWarning):
        np.random.seed(0)  # noqa: NPY002
        first, second = centres(), centres()
        np.random.seed(0)  # noqa: NPY002
        assert centres() == first != second


def test_assigned_centres_are_used_and_other_estimates_are_refused():
    nearest = np.linalg.norm(X[:, None] - X[None, :3], axis=2).argmin(axis=1)
    for estimator in (ours.KMeans(3).fit(X), ours.KMeans(3), ours.SoftKMeans(3, stiffness=2)):
        estimator.cluster_centers_ = X[:3]
        np.testing.assert_array_equal(estimator.predict(X), nearest)
        with pytest.raises(ValueError, match="read-only"):
            estimator.cluster_centers_[0] = 0
    with pytest.raises(ValueError, match="from_estimates"):
        ours.GaussianMixture().fit(X).means_ = X[:1]


def test_fewer_distinct_rows_than_clusters_give_a_warning():
    with pytest.warns(lk.FitWarning, match="only 3 distinct rows"):
        found = ours.KMeans(5).fit(x := np.repeat(X[:3], 4, axis=0))
    np.testing.assert_allclose(found.cluster_centers_[found.predict(x)], x)
    assert found.cluster_centers_.shape == (5, 4) and (found.predict(x) == found.labels_).all()


@pytest.mark.parametrize("estimator", [ours.GaussianMixture(), ours.KMeans(3), ours.LatentModel(lk.KMeans(3))])
def test_a_failed_fit_leaves_nothing_fitted(estimator):
    for attempt in (clone(estimator), clone(estimator).fit(X)):
        with pytest.raises(ValueError, match="finite"):
            attempt.fit(np.r_[X, np.full((1, 4), np.inf)])
        with pytest.raises(NotFittedError):
            attempt.predict(X)


@pytest.mark.slow
def test_a_latent_model_keeps_its_sequences():
    options = {"lengths": [100, 200], "n_starts": 1}
    chain = ours.LatentModel(lk.HMM(lk.Gaussian("diag"), 2), options=options, random_state=0).fit(X)
    assert chain.score(X) == pytest.approx(chain.fit_.log_likelihood / 300, rel=1e-12)
    assert len(chain.score_samples(X[:50], lengths=[10, 10, 30])) == 3
    with pytest.raises(ValueError, match="is for 300 rows, and X has 50"):
        chain.score(X[:50])
