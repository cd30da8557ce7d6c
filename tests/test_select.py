import numpy as np
import pytest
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
    with pytest.warns(lk.FitWarning, match=r"holds 1.0 rows, near \(9999\)"):
        lk.select([lk.GaussianMixture(k) for k in (1, 2, 3)], np.r_[X[:, 0], 9999])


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
