"""Do 95% intervals cover the truth, and does the likelihood-ratio test hold its size? Prints a table."""

import argparse
from typing import Any

import numpy as np

import latentkit as lk

# Components are listed largest first, as a fit reports them.
CASES: dict[str, tuple[lk.Model, dict[str, Any], Any]] = {
    "Gaussian mixture, 500 x 2": (
        lk.GaussianMixture(2),
        {
            "proportions": [0.65, 0.35],
            "means": [[0, 0], [3, 2]],
            "covariances": [[[1, 0.4], [0.4, 1]], [[0.6, 0], [0, 1.5]]],
        },
        500,
    ),
    "Poisson HMM, 60 sequences of 20": (
        lk.HMM(lk.Poisson(), 2),
        {"initial": [0.6, 0.4], "transitions": [[0.9, 0.1], [0.25, 0.75]], "rates": [[2], [7]]},
        [20] * 60,
    ),
    "Gated linear experts, 600 rows": (
        lk.MixtureOfExperts(lk.LinearRegression(), 2),
        {"coefficients": [[0, 1], [3, -1]], "variances": [0.5, 0.25], "gate": [[0, 0], [-1, 1.5]]},
        600,
    ),
}


def flat(arrays: dict[str, Any]) -> np.ndarray:
    return np.concatenate([np.ravel(values) for values in arrays.values()])


def covered(truth: lk.Fit, size: Any, seed: int, n_draws: int) -> list[np.ndarray]:
    """For each estimate, whether each kind of interval holds the truth."""
    given: dict[str, Any] = (
        {"covariates": np.random.default_rng([1, seed]).normal(size=size)} if truth.n_covariates else {}
    )
    x = truth.sample(size, seed=seed, **given)[0]
    given |= {"lengths": size} if truth.model.units is lk.Units.SEQUENCES else {}
    fit, true = lk.fit(truth.model, x, n_starts=2, **given), flat(truth.estimates)
    errors = [flat(fit.standard_errors(x, sandwich=each, **given)) for each in (False, True)]
    hits = [np.abs(flat(fit.estimates) - true) <= 1.96 * each for each in errors]
    ends = fit.bootstrap(x, n_draws, seed=seed, **given).intervals()
    low, high = (flat({name: pair[side] for name, pair in ends.items()}) for side in (0, 1))
    return [each[errors[0] != 0] for each in (*hits, (low <= true) & (true <= high))]


def p_value(seed: int) -> float:
    x = np.random.default_rng([2, seed]).normal(size=(100, 1))
    models = (lk.GaussianMixture(k, "EII") for k in (1, 2))
    return lk.likelihood_ratio_test(*models, x, n_draws=19, n_starts=1, seed=seed).p_value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=400, help="data sets for each model")
    parser.add_argument("--draws", type=int, default=79, help="in each bootstrap")
    arguments = parser.parse_args()
    print("| Data | Observed information | Sandwich | Bootstrap |\n| --- | --- | --- | --- |")
    for name, (model, estimates, size) in CASES.items():
        truth = lk.from_estimates(model, estimates)
        rates = np.mean([covered(truth, size, seed, arguments.draws) for seed in range(arguments.sets)], axis=0)
        cells = (f"{each.mean():.1%} ({each.min():.1%} to {each.max():.1%})" for each in rates)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    p_values = np.array([p_value(seed) for seed in range(arguments.sets)])
    print(f"\nOne Gaussian against two is rejected in {(p_values <= 0.05).mean():.1%} at 5%,", end=" ")
    print(f"and in {(p_values <= 0.1).mean():.1%} at 10%.")


if __name__ == "__main__":
    main()
