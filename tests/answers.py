"""The answers of every row of the support table, and of some further models, in a form that can be stored.

`python tests/answers.py` stores them anew. Do that only for a change that is meant to change an answer.
"""

import gzip
import json
import re
import sys
import warnings
from pathlib import Path

import equinox as eqx
import jax
import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "models"))

from weibull import Weibull  # noqa: E402
from zero_inflated_poisson import ZeroInflatedPoisson  # noqa: E402

import latentkit as lk  # noqa: E402

STORED = ROOT / "tests/saved/answers.json.gz"
PAGE = (ROOT / "docs/constraints.md").read_text().partition("## What supports what")[2].partition("##")[0]
ROWS = re.findall(r"^\| `(.*?)`.*? \| (.*?) \| (.*?) \| (.*?) \| (.*?) \|$", PAGE, re.MULTILINE)
FURTHER = [
    ('Mixture(Independent({(0, 1): Gaussian("diag"), 2: Gamma()}), 2)', "yes", "yes", "`0+1.means`, `2.rates`", "yes"),
    ('HMM(Poisson(), 2, initial="stationary")', "yes", "yes", "`transitions`", "yes"),
    ('HMM(Gaussian("diag"), 3, allowed="left-to-right")', "yes", "untried", "`means`", "yes"),
    ('FactorAnalysis(2, "isotropic", "promax")', "yes", "no", "`noise`", "yes"),
    ("Mixture(LinearRegression(), 2, equal_proportions=True)", "yes", "yes", "`coefficients`", "yes"),
    ("MixtureOfExperts(Categorical(), 3, gate=NetworkGate(network))", "yes", "yes", "`probabilities`", "yes"),
]
CASES = {row[0]: row[1:] for row in [*ROWS, *FURTHER]}
Z = np.arange(120) // 10 % 2
HOLES = np.arange(120) % 7 == 3


def model_for(text):
    names = {name: getattr(lk, name) for name in lk.__all__ if name[0].isupper() and name != "Run"}
    own = {"Weibull": Weibull, "ZeroInflatedPoisson": ZeroInflatedPoisson}
    return eval(text, names | own | {"network": eqx.nn.Linear(1, 3, key=jax.random.key(0))})


def data_for(text):
    rng, d = np.random.default_rng(0), 1 if re.search("(Poisson|Logistic)Regression|Inflated", text) else 3
    x = rng.gamma(8 + 12 * Z[:, None], 0.1, (120, d))
    x = rng.poisson(x**2) if "Poisson" in text else x > 1.4 if re.search("Bernoulli|Categorical|Logistic", text) else x
    return 1.0 * x, {"covariates": rng.normal(Z)} if re.search("Regression|gate", text) else {}


def fit_case(text, data=None, **keywords):
    x, given = data_for(text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lk.FitWarning)
        return lk.fit(model_for(text), x if data is None else data, **given, **keywords)


def short_fit(text, data=None, **keywords):
    return fit_case(text, data, n_starts=1, max_passes=4, **keywords)


def with_gaps(text):
    """The data with as many missing cells as the model supports."""
    (x, _), missing = data_for(text), CASES[text][0]
    return x if missing == "no" else np.where(HOLES[:, None] & (np.arange(x.shape[1]) >= (missing == "yes")), np.nan, x)


def options_for(text, plain):
    """For each option, what the table says of it and a value for it."""
    _, labels, fixed, prior = CASES[text]
    held = {name: plain.estimates[name] for name in re.findall("`(.*?)`", fixed) or plain.estimates}
    return {"labels": (labels, np.where(np.arange(120) % 3, -1, Z)), "prior": (prior, True), "fixed": (fixed, held)}


def constrained_fit(text, plain):
    """With everything that the model supports at once."""
    options = {
        name: value for name, (answer, value) in options_for(text, plain).items() if answer not in ("no", "untried")
    }
    return short_fit(text, with_gaps(text), **options)


def _attempt(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except (ValueError, NotImplementedError) as error:
        return str(error)


def layout_of(summary):
    """Its lines without their numbers, whose last digits differ between processors, as the course of a search may."""
    lines = (line for line in summary.splitlines() if not line.startswith("Search"))
    return sorted(" ".join(re.sub(r"-?\d[\d.e+-]*", "#", line).split()) for line in lines)


def _facts(fit, errors=None):
    table = fit.table(errors)
    return {
        "estimates": dict(fit.estimates),
        "n_params": fit.n_params,
        "scores": [fit.log_likelihood, fit.objective, fit.icl, fit.inertia],
        "labels": sorted(" ".join(map(str, row)) for row in table.select_dtypes(exclude=float).itertuples(index=False)),
        "summary": layout_of(fit.summary(errors)),
    }


def _refusals(text, fit):
    """Whether an estimate is refused that is absent, has another shape, or is out of its range."""
    found, model = {}, model_for(text)

    def made(estimates):
        return lk.from_estimates(model, estimates, columns=fit.n_columns, covariates=fit.n_covariates).n_params

    for name, values in fit.estimates.items():
        found[f"no {name}"] = _attempt(made, {key: v for key, v in fit.estimates.items() if key != name})
        found[f"long {name}"] = _attempt(made, fit.estimates | {name: np.ones((*values.shape, 7, 2))})
        found[f"negative {name}"] = _attempt(made, fit.estimates | {name: -1 - np.abs(values)})
    return {case: isinstance(answer, str) for case, answer in found.items()}


def after_four_passes(text):
    (x, given), plain = data_for(text), short_fit(text)
    constrained = constrained_fit(text, plain)
    return {
        "plain": _facts(plain),
        "constrained": _facts(constrained),
        "refusals": _refusals(text, plain),
        "sample": _attempt(lambda: plain.sample(120, **given)[0][:6]),
        "imputed": _attempt(lambda: constrained.impute(with_gaps(text), draws=1, **given)[0][HOLES][:4]),
        "log_prob": _attempt(lambda: plain.log_prob(x, **given)[:6]),
    }


def after_the_search(text):
    (x, given), fit = data_for(text), fit_case(text)
    errors = _attempt(fit.standard_errors, x, **given)
    return _facts(fit, None if isinstance(errors, str) else errors) | {
        "errors": errors,
        "counts": [fit.search.n_starts, fit.search.n_moves],
    }


def as_json(answers):
    return json.loads(json.dumps(answers, default=lambda array: array.tolist()))


def stored():
    return json.loads(gzip.decompress(STORED.read_bytes()))


if __name__ == "__main__":
    found = {part.__name__: {text: part(text) for text in CASES} for part in (after_four_passes, after_the_search)}
    STORED.write_bytes(gzip.compress(json.dumps(as_json(found)).encode(), mtime=0))
