"""Ids, clocks, codes for missing values and steps out of order are not taken for data."""

import numpy as np
import pandas as pd
import pytest

import latentkit as lk
from latentkit.data.codes import refuse_codes
from latentkit.data.columns import ColumnKind, choose_columns
from latentkit.fitting.options import Options

N = 300
CHAIN = lk.HMM(lk.Poisson(), 2)
KNOWN = lk.from_estimates(CHAIN, {"initial": [0.5, 0.5], "transitions": [[0.9, 0.1], [0.2, 0.8]], "rates": [[1], [9]]})


def checked(model, data, **keywords):
    """The data as a fit would read it."""
    return Options.of(keywords, [model]).datasets([model], data)[0]


def chosen(table, wanted=ColumnKind.MEASUREMENTS):
    return choose_columns(table, None, {}, wanted, None)[0]


def test_ids_and_clocks_are_told_by_their_values(rng):
    days = pd.date_range("2021-03-01", periods=N)
    others = {
        "rising": np.sort(rng.choice(10**6, N, replace=False)),
        "shuffled": 500 + rng.permutation(3 * N)[:N],
        "random": rng.integers(10**8, 10**9, N),
        "unix": 1_614_556_800 + rng.integers(0, 10**7, N),
        "milliseconds": (1_614_556_800_000 + 60_000 * (np.arange(N) // 3))[::-1],
        "packed": rng.permutation(days.strftime("%Y%m%d").astype(int)),
        "elapsed": 0.25 * np.arange(N),
        "fractional year": (2001 + np.arange(N) / 12).round(3),
        "who": 100 + np.arange(N) // 6,
        "wave": 2015 + np.arange(N) % 6,
    }
    measurements = {
        "index": rng.normal(100, 5, N).round(2),
        "lipid_id": rng.normal(size=N),
        "sorted": np.sort(rng.integers(18, 80, N)),
        "income": rng.lognormal(11, 1, N).round(),
        "volume": rng.normal(5e7, 8e6, N).round(),
        "turnover": rng.normal(1.2e9, 2e8, N).round(),
        "rating": np.sort(rng.integers(1, 6, N)),
    }
    assert chosen(pd.DataFrame(others | measurements)) == list(measurements)
    assert chosen(pd.DataFrame(others)[["rising", "unix"]]) == ["rising"]  # such as sorted velocities of galaxies
    assert chosen(pd.DataFrame(others | measurements)[["elapsed", "index"]], ColumnKind.COVARIATES) == [
        "elapsed",
        "index",
    ]


def test_true_and_false_join_counts_but_not_measurements(rng):
    table = pd.DataFrame({"flag": rng.random(N) < 0.5, "x": rng.integers(0, 2, N)})
    assert (chosen(table), chosen(table[["flag"]]), chosen(table, ColumnKind.COUNTS)) == (
        ["x"],
        ["flag"],
        ["flag", "x"],
    )


@pytest.mark.parametrize(
    ("draw", "codes"),
    [
        (lambda rng: rng.integers(1, 6, N), [-99]),
        (lambda rng: rng.integers(1, 6, N), [9]),
        (lambda rng: rng.integers(1, 6, N), [8, 9]),
        (lambda rng: rng.integers(1, 6, N), [-1]),
        (lambda rng: rng.integers(0, 2, N), [9]),
        (lambda rng: rng.integers(1, 6, N), [-9, -8, -2]),
        (lambda rng: rng.integers(0, 11, N), [77, 88, 99]),
        (lambda rng: rng.integers(18, 90, N), [999]),
        (lambda rng: rng.lognormal(10, 1, N), [-9]),
        (lambda rng: rng.normal(3600, 300, N), [9999]),
        (lambda rng: rng.normal(size=N).astype("float32"), [-999.9]),
        (lambda rng: rng.normal(size=200_000), [-9999, 9999]),
    ],
)
def test_a_far_repeated_code_is_refused_by_name(rng, draw, codes):
    x = draw(rng)
    x = np.c_[rng.normal(size=len(x)).astype("float32") * 1e5, x]
    x[1 : 1 + 2 * len(codes), 1], x[0, 1] = codes * 2, np.nan
    with pytest.raises(ValueError, match=f"Column 1 holds {codes[0]} in 2 .*--missing {' '.join(map(str, codes))},"):
        lk.fit(lk.KMeans(2), x)
    assert checked(lk.KMeans(2), x, keep_codes=True).n == len(x)


def test_an_outlier_beyond_a_code_does_not_hide_it(rng):
    with pytest.raises(ValueError, match="holds 999 in 12"):
        lk.fit(lk.KMeans(2), np.r_[rng.integers(30, 70, N), [999] * 12, 995, 1200])


def test_codes_in_covariates_labels_and_streams(rng, tmp_path):
    table = pd.DataFrame({"y": rng.normal(size=N), "q": np.r_[rng.integers(1, 6, N - 4), [-99] * 4]})
    table.to_parquet(tmp_path / "d.parquet")
    for model, data, keywords in [
        (lk.Mixture(lk.LinearRegression(), 2), table, {"covariates": "q"}),
        (lk.Mixture(lk.Categorical(), 2), table[["q"]], {}),
        (lk.KMeans(2), tmp_path / "d.parquet", {}),
    ]:
        with pytest.raises(ValueError, match="'q' holds -99"):
            lk.fit(model, data, **keywords)


def ordinary_columns(rng):
    n = rng.choice([20, 100, 1000])
    return np.c_[
        rng.poisson(rng.uniform(0.2, 100), n),
        rng.negative_binomial(1, rng.uniform(0.02, 0.7), n),
        rng.integers(rng.integers(-9, 2), rng.integers(3, 11), n),
        rng.choice([-1, 1], n),
        np.resize([-3, -2, -1, 1, 2, 3], n),
        rng.normal(rng.uniform(-20, 100), rng.uniform(1, 20), n).round(),
        np.minimum(rng.normal(70, 15, n).round(), 99),
        np.where(rng.random(n) < 0.6, 0, rng.normal(50, 1, n)),
    ]


def test_ordinary_values_are_no_codes(rng):
    for _ in range(60):
        data = checked(lk.KMeans(1), ordinary_columns(rng), keep_codes=True)
        assert refuse_codes(data) is None


def _clocks():
    days = pd.date_range("2021-03-01", periods=60)
    texts = {form: days.strftime(form) for form in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%d %b %Y")}
    texts |= {form: days.strftime(form) for form in ("%d%b%Y", "%d-%b-%y", "%m/%d/%Y %I:%M %p")}
    months = pd.period_range("2001-01", periods=60, freq="M")
    texts |= {form: months.strftime(form) for form in ("%b-%y", "%m/%Y", "%YM%m")}
    texts["quarters"] = pd.period_range("2001-01", periods=60, freq="Q").astype(str)
    numbers = {"count": np.arange(60), "gaps": np.arange(60) * 3 // 2, "seconds": np.arange(60) / 10}
    numbers |= {"unix": 1_614_556_800 + np.arange(60) ** 3, "packed": days.strftime("%Y%m%d").astype(int)}
    return {"dates": days, "zoned": days.tz_localize("UTC"), "periods": days.to_period(), **texts, **numbers}


@pytest.mark.parametrize("kind", _clocks())
def test_steps_out_of_order_are_refused(rng, kind):
    table = pd.DataFrame({"when": _clocks()[kind], "y": rng.poisson(4, 60), "id": rng.permutation(60)})
    assert checked(CHAIN, table, columns="y").n == 60
    for wrong in (table[::-1], table.sample(frac=1, random_state=0), table.iloc[np.r_[:30, 31, 30, 32:60]]):
        wrong = wrong.reset_index(drop=True).reset_index()
        for data in (wrong, wrong.set_index("when")[["y"]], [wrong.set_index("when")[["y"]]]):
            with pytest.raises(ValueError, match="out of order: the .* 'when' goes back"):
                lk.fit(CHAIN, data, columns="y")
        with pytest.raises(ValueError, match="out of order"):
            KNOWN.predict(wrong, columns="y")
        assert checked(lk.Mixture(lk.Poisson(), 2), wrong, columns="y").n == 60


def test_a_time_outranks_a_mere_counter(rng):
    table = pd.DataFrame({"n": np.arange(60), "time": rng.uniform(0, 9, 60), "y": rng.poisson(4, 60)})
    with pytest.raises(ValueError, match="'time' goes back"):
        lk.fit(CHAIN, table, columns="y")
    assert checked(CHAIN, table.sort_values("time"), columns="y").n == 60


def test_order_is_judged_within_sequences_and_can_be_kept(rng, tmp_path):
    days = pd.date_range("2021-03-01", periods=20)
    table = pd.DataFrame({"who": np.repeat(list("abc"), 20), "day": np.tile(days, 3), "y": rng.poisson(4, 60)})
    table["born"] = np.repeat(days[[9, 2, 5]], 20)
    for rows in (table, table.sort_values("day", kind="stable"), table.sample(frac=1).sort_values("day")[["who", "y"]]):
        assert len(checked(CHAIN, rows, columns="y", groups="who").lengths) == 3
    table.to_parquet(path := tmp_path / "d.parquet")
    for data in (table, path):
        with pytest.raises(ValueError, match="out of order.*give the groups"):
            lk.fit(CHAIN, data, columns="y")
    for data in (lk.read_table(path, keep_order=True), lk.scan(path, keep_order=True)):
        assert checked(CHAIN, data, columns="y").n == 60


def test_equal_lists_are_sequences_or_rows_only_when_said(rng):
    lists = rng.poisson(4, (5, 12)).tolist()
    with pytest.raises(ValueError, match=r"sequences of 12 steps.*np.array\(data\)"):
        lk.fit(CHAIN, lists)
    assert checked(CHAIN, list(map(np.array, lists))).x.shape == (60, 1)
    assert checked(CHAIN, lists, lengths=[5]).x.shape == checked(lk.KMeans(2), lists).x.shape == (5, 12)


@pytest.mark.parametrize("function", [lk.silhouette, lk.mean_silhouette])
def test_a_silhouette_refuses_an_index_in_another_order(rng, function):
    table, labels = pd.DataFrame(rng.normal(size=(20, 2))), pd.Series(np.arange(20) % 2)
    for keywords in ({"labels": labels[::-1]}, {"labels": labels, "weights": labels[::-1] + 1}):
        with pytest.raises(ValueError, match="same index in another order"):
            function(table, **keywords)


def test_na_is_a_group_among_words_but_not_among_numbers():
    assert len(checked(CHAIN, [1, 2, 3, 4], groups=["EU", "EU", "NA", "NA"]).lengths) == 2
    with pytest.raises(ValueError, match="group of row 2 is missing"):
        checked(CHAIN, [1, 2, 3, 4], groups=["007", "007", "NA", "NA"])
