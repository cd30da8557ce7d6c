"""Small inputs on which mixture software commonly goes wrong, all with default settings."""

import numpy as np
import pandas as pd
import pytest
from support import same_partition

import latentkit as lk

Z = np.repeat([0, 1], 100)
B = np.random.RandomState(0).randn(200, 2) + np.outer(Z, [10, 0])
X = B[:, :1]
TWO = lk.GaussianMixture(2)


@pytest.fixture
def r():
    return np.random.RandomState(0)


def test_more_components_than_distinct_rows():
    with pytest.raises(ValueError, match="4 components were asked for, but the data has only 3 distinct rows"):
        lk.fit(lk.GaussianMixture(4), np.repeat([1.0, 2, 5], 20)[:, None])


def test_components_on_tied_values_cannot_win(r):
    choice = lk.select([lk.GaussianMixture(k) for k in range(1, 10)], np.round(2 * r.randn(300, 1)))
    assert choice.best.model.n_components == 1
    assert choice.best.bic == pytest.approx(1283.06, abs=0.01)
    assert all(fit.status == "collapsed" for fit in choice.fits if fit.estimates["covariances"].min() < 1 / 12)


def test_a_fit_that_can_only_collapse_says_so():
    with pytest.warns(lk.FitWarning, match="collapsed: component . sits on tied values"):
        fit = lk.fit(lk.GaussianMixture(3), np.repeat([1.0, 2, 5], 20))
    assert fit.status == "collapsed"
    np.testing.assert_allclose(fit.estimates["means"][:, 0], [1, 2, 5])


def test_a_rare_flag_does_not_condemn_one_gaussian():
    flag = np.arange(200) % 50 == 0
    fit = lk.fit(lk.GaussianMixture(1), np.c_[X, flag])
    np.testing.assert_allclose(fit.estimates["covariances"][0], np.cov(np.c_[X, flag].T, bias=True), rtol=1e-10)


@pytest.mark.parametrize("unit", [1, 1e6])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_total_column(unit, dtype):
    with pytest.raises(ValueError, match="columns 0, 1, 2 are linearly dependent"):
        lk.fit(TWO, np.c_[B, B.sum(1)] * unit, dtype=dtype)


def test_a_constant_column():
    with pytest.raises(ValueError, match="column 2 is constant"):
        lk.fit(TWO, np.c_[B, np.full(200, 7.0)])


def test_unequal_groups_for_every_seed(r):
    x = np.r_[r.randn(300), 6 + r.randn(100), 12 + r.randn(50)][:, None]
    for seed in range(20):
        assert lk.fit(lk.GaussianMixture(3), x, seed=seed).log_likelihood == pytest.approx(-1008.743, abs=0.01)


def test_labels_do_not_depend_on_the_seed():
    for seed in range(10):
        np.testing.assert_array_equal(lk.fit(TWO, X, seed=seed).predict(X), Z)


@pytest.mark.parametrize("algorithm", [lk.EM(), lk.Squarem()], ids=["EM", "Squarem"])
def test_slow_convergence_is_not_cut_short(r, algorithm):
    fit = lk.fit(TWO, np.r_[r.randn(1600), 2 + r.randn(400)], algorithm=algorithm)
    assert fit.log_likelihood == pytest.approx(-3270.840, abs=0.005)
    assert fit.estimates["proportions"][0] == pytest.approx(0.793, abs=0.002)


def test_running_out_of_passes_is_not_convergence(r):
    with pytest.warns(lk.FitWarning, match="max_passes=2"):
        fit = lk.fit(TWO, np.r_[r.randn(1600), 2 + r.randn(400)], max_passes=2)
    assert (fit.status, fit.converged, fit.n_passes) == ("max_passes", False, 2)


def test_unequal_units():
    fit = lk.fit(TWO, B * [1, 1000])
    assert same_partition(fit.predict(B * [1, 1000]), Z)
    assert fit.log_likelihood == pytest.approx(-2079.272, abs=0.01)
    assert fit.log_likelihood == pytest.approx(lk.fit(TWO, B).log_likelihood - 200 * np.log(1000), abs=1e-6)


def test_tiny_units():
    fit = lk.fit(TWO, X * 1e-5)
    np.testing.assert_allclose(np.sqrt(fit.estimates["covariances"]).ravel(), [1.02196e-5, 0.96366e-5], rtol=1e-3)
    assert fit.log_likelihood == pytest.approx(1881.697, abs=0.01)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_float32_far_from_zero(dtype):
    fit = lk.fit(lk.GaussianMixture(2, "diag"), (X + 1e4).astype("float32"), dtype=dtype)
    np.testing.assert_allclose(fit.estimates["covariances"].ravel(), [1.0443, 0.9286], rtol=1e-3)


def test_unix_times():
    fit = lk.fit(TWO, X + 1.7e9)
    np.testing.assert_array_equal(fit.predict(X + 1.7e9), Z)
    assert fit.log_likelihood == pytest.approx(-420.888, abs=0.01)
    with pytest.raises(ValueError, match="float32 cannot hold column 0"):
        lk.fit(TWO, X + 1.7e9, dtype="float32")


@pytest.mark.parametrize("covariance", ["full", "diag", "tied"])
def test_tight_groups_very_far_apart(r, covariance):
    noise = r.randn(200, 2)
    x = noise + 1e8 * Z[:, None]
    fit = lk.fit(lk.GaussianMixture(2, covariance), x)
    scatters = np.array([np.cov(noise[k == Z].T, bias=True) for k in (0, 1)])
    wanted = {"full": scatters, "diag": scatters * np.eye(2), "tied": [scatters.mean(0)] * 2}[covariance]
    np.testing.assert_allclose(fit.estimates["covariances"], wanted, atol=1e-6)
    np.testing.assert_array_equal(fit.predict(x), Z)


def test_a_thin_group_inside_a_wide_one_is_real(r):
    fit = lk.fit(TWO, np.r_[r.randn(400, 2), 1e-6 * r.randn(100, 2)])
    np.testing.assert_allclose(fit.estimates["proportions"], [0.8, 0.2], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "few"), [(500, 8), (1_000_000, 300)])
def test_a_small_far_group_is_found(r, n, few):
    x = r.randn(n, 2) + np.outer(np.arange(n) % 2, [7, 0])
    far = r.choice(n, few, replace=False)
    x[far] = r.randn(few, 2) + np.array([3, 12])
    np.testing.assert_array_equal(np.flatnonzero(lk.fit(lk.GaussianMixture(3), x).predict(x) == 2), np.sort(far))


def test_columns_are_matched_by_name():
    table = pd.DataFrame(B, columns=["a", "b"])
    fit = lk.fit(TWO, table)
    np.testing.assert_array_equal(fit.predict(table[["b", "a"]]), Z)
    np.testing.assert_array_equal(fit.predict(table, columns=["b", "a"]), Z)
    with pytest.raises(ValueError, match="no column 'b'"):
        fit.predict(table[["a"]])


@pytest.mark.parametrize(("value", "word"), [(np.inf, "inf"), (1e200, "too large")])
def test_a_bad_cell_is_named(value, word):
    x = B.copy()
    x[17, 1] = value
    for call in (lambda: lk.fit(TWO, x), lambda: lk.fit(TWO, B).predict(x)):
        with pytest.raises(ValueError, match=f"row 17, column 1 is .*{word}"):
            call()


def test_samples_are_not_sorted_by_component():
    fit = lk.fit(TWO, X)
    x, labels = fit.sample(1000)
    assert x.shape == (1000, 1)
    assert 430 <= np.count_nonzero(np.diff(labels)) <= 570
    assert not np.array_equal(x, fit.sample(1000, seed=1)[0])


def test_integers_give_what_their_floats_give():
    x = np.round(20 * B).astype(int)
    for data in (x, pd.DataFrame(x).astype("Int64"), pd.DataFrame(x).astype(object), x.tolist()):
        fit = lk.fit(TWO, data)
        assert fit.log_likelihood == pytest.approx(-1896.058, abs=0.01)
        assert fit.log_prob(data).sum() == pytest.approx(fit.log_likelihood, abs=1e-8)


@pytest.mark.parametrize(("covariance", "count"), [("full", 44), ("tied", 24), ("diag", 26), ("spherical", 17)])
def test_parameter_counts(covariance, count):
    estimates = {"proportions": np.ones(3) / 3, "means": np.eye(3, 4), "covariances": np.tile(np.eye(4), (3, 1, 1))}
    assert lk.from_estimates(lk.GaussianMixture(3, covariance), estimates).n_params == count


def test_a_missing_cell_keeps_its_row():
    x = B.copy()
    x[17, 1] = np.nan
    fit = lk.fit(lk.GaussianMixture(2), x)
    assert (fit.n_obs, fit.n_missing) == (200, 1) and same_partition(fit.predict(x), Z)


def test_semicolons_and_decimal_commas(tmp_path):
    (path := tmp_path / "data.csv").write_text("id;h;w\n001;1,5;60\n002;1,8;\n003;1,7;72\n")
    np.testing.assert_array_equal(lk.read_table(path, decimal=",")[["h", "w"]], [[1.5, 60], [1.8, np.nan], [1.7, 72]])
    pd.testing.assert_frame_equal(lk.read_table(path), lk.read_table(path, decimal=","))
