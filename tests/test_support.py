"""The table in the docs of which model supports what is true, and each of its rows gives its stored answers."""

import re

import answers
import numpy as np
import pytest
from answers import CASES, HOLES, PAGE, ROWS, constrained_fit, data_for, options_for, short_fit, with_gaps

STORED = answers.stored()
# Rows whose family and latent structure each appear in other tests that CI runs.
STUDIED = r"gate=|HMM\(Mixture|StudentT|LogisticRegression|PoissonRegression|FactorAnalyser|VonMises"
# One of each latent structure is searched in CI, and the others in the studies.
SEARCHED = ["GaussianMixture(2)", "FactorAnalysis(1)", "MixtureOfExperts(LinearRegression(), 2)", "KMeans(2)"]


def in_ci(text, condition):
    return pytest.param(text, marks=pytest.mark.slow if condition else pytest.mark.study)


def assert_agrees(found, stored, tolerance, where=""):
    """Numbers agree to the tolerance, and all else exactly."""
    if isinstance(stored, dict):
        assert found.keys() == stored.keys(), where
        for key in stored:
            assert_agrees(found[key], stored[key], tolerance, f"{where}/{key}")
    elif np.array(stored).dtype.kind == "f" or where.endswith("scores"):
        wanted = np.array(stored, float)
        size = np.abs(np.nan_to_num(wanted)).max()
        np.testing.assert_allclose(np.array(found, float), wanted, tolerance, tolerance * size, err_msg=where)
    else:
        assert found == stored, where


@pytest.mark.parametrize(
    "text", [in_ci(text, i < len(ROWS) and not re.search(STUDIED, text)) for i, text in enumerate(CASES)]
)
def test_a_row_is_true_and_gives_the_stored_answers(text):
    """All that a row promises works together, in one fit, and the rest is refused."""
    (x, given), plain, missing = data_for(text), short_fit(text), CASES[text][0]
    options = options_for(text, plain)
    for name, (answer, value) in options.items():
        if answer == "no":
            with pytest.raises(ValueError, match=f"does not support {name}="):
                short_fit(text, **{name: value})
    if missing != "yes" and x.shape[1] > 1:
        with pytest.raises(ValueError, match="does not support missing cells"):
            short_fit(text, np.where(HOLES[:, None] & (np.arange(3) == 1), np.nan, x))

    found = constrained_fit(text, plain)
    assert found.sound and (np.diff(found.history) > -1e-8).all() and bool(found.n_missing) == (missing == "yes")
    for name in found.fixed:
        np.testing.assert_allclose(found.estimates[name], plain.estimates[name], rtol=1e-6, atol=1e-9)
    assert found.fixed.keys() == (set() if options["fixed"][0] == "no" else options["fixed"][1].keys())
    if missing != "no":
        assert np.isfinite(found.impute(with_gaps(text), draws=1, **given)).all()
    assert_agrees(answers.as_json(answers.after_four_passes(text)), STORED["after_four_passes"][text], 1e-6)


@pytest.mark.parametrize("text", [in_ci(text, text in SEARCHED) for text in CASES])
def test_the_search_and_the_errors_give_the_stored_answers(text):
    assert_agrees(answers.as_json(answers.after_the_search(text)), STORED["after_the_search"][text], 1e-3)


def test_every_row_was_read():
    assert len(ROWS) == PAGE.count("\n| `") > 20 and set(SEARCHED) < CASES.keys()
