"""Data drawn from a model with known parameters."""

import inspect
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from latentkit._util.checks import one_of, whole_number
from latentkit.api.fitting import from_estimates
from latentkit.api.result import Fit
from latentkit.core.description import n_columns_in
from latentkit.core.latent_model import with_classes
from latentkit.core.records import Units
from latentkit.data.tables import Frame
from latentkit.experiment.config import Data, Simulation
from latentkit.experiment.registry import Registry, located

MAX_CELLS = 10**9
SEQUENCE, TRUTH = "sequence", "true_component"  # the columns that a simulation adds
DISTRIBUTIONS = (
    "normal",
    "uniform",
    "lognormal",
    "exponential",
    "gamma",
    "beta",
    "binomial",
    "poisson",
    "integers",
    "choice",
)


class Simulator(NamedTuple):
    settings: Simulation
    truth: Fit
    extras: dict[str, str]

    @classmethod
    def of(cls, data: Data, registry: Registry) -> "Simulator":
        settings = data.simulate
        extras = data.extras or {}
        assert settings is not None
        model = registry.model(settings.model, "data.simulate.model")
        inputs = settings.inputs or {}
        with located("data.simulate"):
            covariates = [name for name in inputs if name not in extras.values()]
            count = n_columns_in(model, settings.estimates) or 1
            columns = settings.columns or model.inputs().columns or [f"x{j}" for j in range(count)]
            if taken := set(columns) & {*inputs, SEQUENCE, TRUTH}:
                name = taken.pop()
                raise ValueError(f"the name {name!r} is taken by an input or by the simulation. Rename that column.")
            rows = whole_number("n", settings.n, 1) * whole_number("sequences", _or_one(settings.sequences), 1)
            whole_number("rows times columns", rows * (len(columns) + len(inputs)), 1, MAX_CELLS)
            whole_number("seed", settings.seed or 0, 0)
            truth = from_estimates(
                model, settings.estimates, columns=columns, covariates=covariates or 0, extras=[*extras]
            )
        return cls(settings, truth, extras)

    def table(self, seed: int) -> Frame:
        """Draw a data set. Its random numbers are independent of those of a fit with the same seed."""
        settings, truth = self.settings, self.truth
        rng = np.random.default_rng([seed if settings.seed is None else settings.seed, 1])
        lengths = [settings.n] * _or_one(settings.sequences)
        inputs = {name: _draw(name, spec, rng, sum(lengths)) for name, spec in (settings.inputs or {}).items()}
        with located("data.simulate"):
            after = None
            if lags := truth.model.inputs().lags:  # an autoregression starts from zeros
                zeros = pd.DataFrame(0.0, range(lags + 1), [*(truth.columns or ()), *inputs])
                after = {"data": zeros, "extras": self.extras or None}
            given: dict[str, Any] = {}
            if inputs and truth.n_covariates:
                given = {"covariates": pd.DataFrame(inputs), "extras": self.extras or None}
            elif inputs:
                given = {"extras": {name: inputs[column] for name, column in self.extras.items()}}
            x, latent = truth.sample(lengths, seed=int(rng.integers(2**63)), after=after, **given)
        table = pd.DataFrame(x, columns=list(truth.columns or ())).infer_objects().assign(**inputs)
        if settings.sequences is not None or truth.model.units is Units.SEQUENCES:
            table[SEQUENCE] = np.repeat(np.arange(len(lengths)), lengths)
        if with_classes(truth.model):
            table[TRUTH] = latent
        return table


def _or_one(count: int | None) -> int:
    return 1 if count is None else count


def _draw(name: str, spec: Any, rng: np.random.Generator, n: int) -> np.ndarray:
    """Draw `n` values of one input. `spec` is a constant, or names a method of NumPy's generator and its arguments."""
    if isinstance(spec, int | float):
        return np.full(n, float(spec))
    with located(f"data.simulate.inputs.{name}"):
        arguments = dict(spec) if isinstance(spec, dict) else {"name": spec}
        method = getattr(rng, one_of("name", arguments.pop("name", None), DISTRIBUTIONS))
        for key in arguments:
            one_of("key", key, inspect.signature(method).parameters.keys() - {"size"})
        return np.asarray(method(**arguments, size=n), float)
