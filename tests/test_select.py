import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.metrics import silhouette_score
from support import blobs

import latentkit as lk

X, _ = blobs(300, 2, 3, apart=8)


def separated(seed):
    """1 to 5 unit Gaussians of equal size, 6 or more apart, with 1 to 5 columns and 100 to 1,000 rows."""
    rng = np.random.default_rng(seed)
    k, d, n = rng.integers(1, 6), rng.integers(1, 6), int(np.exp(rng.uniform(np.log(100), np.log(1000))))
    centres = []
    while len(centres) < k:
        centre = rng.normal(size=d) * 6 * k ** (1 / d)
        if all(np.linalg.norm(centre - other) >= 6 for other in centres):
            centres.append(centre)
    return k, np.array(centres)[np.arange(n) % k] + rng.normal(size=(n, d))


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["bic", "icl", "aic"])
def test_the_table_ranks_every_candidate(criterion):
    models = [lk.GaussianMixture(k, covariance) for k in (1, 2, 3, 4) for covariance in ("full", "EEV")]
    choice = lk.select(models, X, criterion=criterion)
    table = choice.table
    assert sorted(table.index) == list(range(8))
    assert table[criterion].is_monotonic_increasing
    assert table[criterion].tolist() == [getattr(choice.fits[i], criterion) for i in table.index]
    assert choice.best is choice.fits[table.index[0]]
    assert choice.best.log_likelihood >= lk.fit(choice.best.model, X).log_likelihood - 1e-5
    assert choice.best.search.n_starts == 32
    assert criterion == "aic" or choice.best.model.n_components == 3


def test_failed_and_collapsed_candidates_keep_a_row_and_a_reason():
    x = np.repeat([[0.0, 0], [1, 3], [2, 1], [4, 4]], 10, axis=0)
    with pytest.warns(lk.FitWarning, match="every larger candidate collapsed"):
        choice = lk.select([lk.GaussianMixture(k) for k in (5, 4, 1)], x)
    assert choice.table["status"].tolist() == ["converged", "collapsed", "failed"]
    assert choice.fits[1].bic < choice.best.bic
    assert choice.fits[0] is None
    assert "4 distinct rows" in choice.table["reason"][0]
    assert "tied values" in choice.table["reason"][1]
    assert "1 with status failed" in str(choice)


def test_a_wild_row_is_pointed_out():
    x = np.r_[np.random.default_rng(0).standard_normal((300, 2)), [[9999, 9999]]]
    with pytest.warns(lk.FitWarning, match=r"holds 1.0 rows, near \(9999, 9999\)"):
        lk.select([lk.GaussianMixture(k) for k in (1, 2, 3)], x)


def test_bad_requests_are_named():
    model = lk.GaussianMixture(2)
    for call, message in [
        (lambda: lk.select([model], X, weights=np.full(300, 1 / 300)), "sum to 1"),
        (lambda: lk.select([], X), "none"),
        (lambda: lk.select(model, X), "list of models"),
        (lambda: lk.select(iter(lambda: model, None), X), "10,000"),
        (lambda: lk.select([model], X, criterion="BIC"), "Did you mean 'bic'"),
        (lambda: lk.select([model], np.ones((9, 1))), "No candidate could be fitted.*1 distinct"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.study
def test_bic_finds_the_true_number_of_groups():
    models = [lk.GaussianMixture(k) for k in range(1, 10)]
    right = sum(lk.select(models, x).best.model.n_components == k for k, x in map(separated, range(200)))
    print(f"{right} of 200")
    assert right >= 190


def test_silhouette_across_kinds_of_model_marks_one_cluster_and_goes_on():
    models = [kind(k) for kind in (lk.KMeans, lk.GaussianMixture) for k in (1, 2, 3, 5)]
    choice = lk.select(models, X, criterion=["silhouette", "bic"])
    table = choice.table
    assert table["silhouette"].dropna().is_monotonic_decreasing
    assert table["n_components"].tolist()[-2:] == [1, 1]
    assert "one cluster" in table["reason"].iloc[-1]
    for i in table.index[:-2]:
        assert table["silhouette"][i] == pytest.approx(silhouette_score(X, choice.fits[i].predict(X)), abs=1e-9)
    assert "higher is better" in str(choice)


def test_changing_the_criterion_refits_nothing(monkeypatch):
    choice = lk.select([lk.KMeans(k) for k in (2, 3, 6)], X)
    monkeypatch.setattr("latentkit.fitting.fitter.Fitter.fit", None)
    other = choice.by("silhouette")
    assert other.fits is choice.fits
    assert other.table["silhouette"].is_monotonic_decreasing
    assert other.by("bic").best is choice.best


def test_large_data_gets_estimated_silhouettes_that_say_so():
    choice = lk.select([lk.KMeans(2), lk.KMeans(3)], blobs(60_000, 2, 3)[0], criterion="silhouette")
    assert (choice.table["silhouette_standard_error"] < 0.005).all()
    assert "estimates" in str(choice)


def test_cv_is_the_held_out_log_likelihood():
    weights = 1 + np.arange(300) % 2
    choice = lk.select([lk.GaussianMixture(1), lk.GaussianMixture(3), lk.KMeans(3)], X, criterion="cv", weights=weights)
    folds, wanted = np.random.default_rng(0).permutation(300) % 5, 0
    for held in (folds == fold for fold in range(5)):
        train = X[~held].repeat(weights[~held], axis=0)
        wanted += weights[held] @ multivariate_normal(train.mean(axis=0), np.cov(train.T, bias=True)).logpdf(X[held])
    assert choice.table["cv"][0] == pytest.approx(wanted)
    assert choice.table.index.tolist() == [1, 2, 0]


def test_scores_that_cannot_be_compared_are_refused():
    class Counts(lk.Gaussian):
        measure = "discrete"

    class Loss(lk.Model):
        init = e_step = m_step = None

    with pytest.raises(ValueError, match="a density depends on the data's units"):
        lk.select([lk.GaussianMixture(2), lk.Mixture(Counts(), 2)], X)
    with pytest.raises(ValueError, match="Loss has no log_prob"):
        lk.select([lk.GaussianMixture(2), Loss()], X)
    with pytest.raises(ValueError, match="No candidate could be scored.*one cluster"):
        lk.select([lk.KMeans(1)], X, criterion="silhouette")
