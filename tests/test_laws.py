"""What must not matter to any model: units, origin, the order of rows and of columns, and weights against repeats.

Each law compares the optima that plain EM reaches from one partition, on seeded data with and without missing cells.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import latentkit as lk

N, LENGTH, NAMES = 240, 12, list("abcd")


class Case(NamedTuple):
    model: lk.Model
    draw: str = "normal"
    units: str | None = "each"  # whether each column may have its own, or all the same
    origin: bool = True
    keywords: dict = {}  # noqa: RUF012


GIVEN = {"covariates": ["u"]}
CASES = [
    *(Case(lk.GaussianMixture(2, c)) for c in ("VVV", "VEE", "EVI")),
    *(Case(lk.GaussianMixture(2, c), units="same") for c in ("VII", "EEV", "VVE")),
    Case(lk.GaussianMixture(2), keywords={"prior": True}),
    Case(lk.GaussianMixture(2), keywords={"labels": "known"}),
    Case(lk.MixtureWithNoise(lk.Gaussian("diag"), 2)),
    Case(lk.KMeans(2), units="same"),
    Case(lk.SoftKMeans(2), units="same"),
    Case(lk.Mixture(lk.StudentT(), 2)),
    Case(lk.Mixture(lk.Gamma(), 2), "positive", origin=False),
    Case(lk.Mixture(lk.VonMises(), 2), "angles", None, False),
    Case(lk.Mixture(lk.Poisson(), 2), "counts", None, False, {"prior": True}),
    Case(lk.Mixture(lk.Bernoulli(), 2), "flags", None, False),
    Case(lk.Mixture(lk.Categorical(), 2), "counts", None),
    Case(lk.Mixture(lk.Independent({("a", "b"): lk.Gaussian(), ("c", "d"): lk.StudentT(4, "diag")}), 2)),
    Case(lk.Mixture(lk.FactorAnalysis(1), 2)),
    Case(lk.FactorAnalysis(1)),
    Case(lk.HMM(lk.Gaussian(), 2), keywords={"groups": "unit"}),
    Case(lk.MixtureOfExperts(lk.LinearRegression(), 2), keywords=GIVEN),
]


def table_for(case, share):
    rng = np.random.default_rng(7)
    z = (rng.random(N) < 0.4).astype(int)
    shift, common = z[:, None] * np.array([3, 2, 1, 2]), rng.normal(size=(N, 1))
    x = {
        "normal": shift + common + rng.standard_t(5, (N, 4)),
        "positive": rng.gamma(2 + 3 * shift),
        "angles": rng.vonmises(shift / 2, 4),
        "counts": rng.binomial(4, 0.2 + shift / 5),
        "flags": rng.binomial(1, 0.2 + shift / 5),
    }[case.draw].astype(float)
    x[:, 1:][rng.random((N, 3)) < share] = np.nan
    known = np.where(rng.random(N) < 0.1, z, -1)
    return pd.DataFrame(x, columns=NAMES).assign(z=z, known=known, u=rng.normal(z), unit=np.arange(N) // LENGTH)


def fitted(case, table, columns=NAMES, **more):
    keywords = {"columns": columns, **case.keywords, **more}
    if isinstance(case.model, lk.FactorAnalysis):
        fit = lk.fit(case.model, table, **keywords)
    else:
        fit = lk.fit(case.model, table, init=table["z"].to_numpy(), tol=1e-11, algorithm=lk.EM(), **keywords)
    return fit.log_likelihood, fit


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.2], ids=["complete", "holes"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.model!r}{list(case.keywords)}")
@pytest.mark.matrix(every=5)
def test_laws(case, share):
    table, rng = table_for(case, share), np.random.default_rng(8)
    value, fit = fitted(case, table)

    def check(law, other, shift=0.0, **more):
        found, again = fitted(case, other, **more)
        assert found + shift == pytest.approx(value, abs=1e-5), law
        answers = (np.abs(each.predict(rows.sort_index())) for each, rows in ((fit, table), (again, other)))
        np.testing.assert_allclose(*answers, atol=2e-3, err_msg=law)

    if case.units:
        factors = np.array([1e-4, 3, 1e5, 0.7]) if case.units == "each" else np.full(4, 1e-3)
        check(
            "units",
            table.assign(**(table[NAMES] * factors), u=table["u"] * 1e3),
            table[NAMES].count() @ np.log(factors),
        )
    if case.origin:
        check("origin", table.assign(**(table[NAMES] + np.array([1e4, -300, 7, 1e5])), u=table["u"] + 1e4))
    order = (
        np.argsort(rng.permutation(N // LENGTH)[table["unit"]], kind="stable")
        if "groups" in case.keywords
        else rng.permutation(N)
    )
    check("order of rows", table.iloc[order])
    check("order of columns", table, columns=NAMES[::-1])

    weights = rng.integers(0, 4, N // LENGTH)[table["unit"]]
    repeated = pd.concat([table[weights > i].assign(unit=table["unit"] + 100 * i) for i in range(3)], ignore_index=True)
    (first, weighted), (second, plain) = fitted(case, table, weights=weights), fitted(case, repeated)
    assert (first, weighted.bic) == pytest.approx((second, plain.bic), abs=1e-5), "weights"


@pytest.mark.parametrize("case", [CASES[0], CASES[9], CASES[19]], ids=lambda case: repr(case.model))
def test_laws_of_the_commonest_models(case):
    test_laws(case, 0)
