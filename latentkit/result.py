"""The result of a fit: estimates, scores and predictions."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from latentkit import report
from latentkit.checks import listed, suggest, whole_number
from latentkit.data.dataset import Dataset, as_dataset
from latentkit.data.tables import Picked, Source, as_source, is_table
from latentkit.engine import rows
from latentkit.engine.batch import Batch
from latentkit.engine.blocks import THREADED_SECONDS, Cost
from latentkit.engine.contract import Discrete, Estimates, Model, Params
from latentkit.engine.loop import Status
from latentkit.engine.search import SearchReport
from latentkit.engine.trees import Layout, Packed

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A model with its parameters. What describes the data or the run is None for one made by `from_estimates`."""

    model: Model
    params: Params  # the model's own pytree
    estimates: Estimates  # the same in the data's units, by name
    n_columns: int
    columns: tuple[str, ...] | None = None
    picked: Picked | None = None  # when `columns` chose some of an array's
    dtype: str = "float64"
    log_likelihood: float | None = None
    hard_log_likelihood: float | None = None  # with each row in its most probable component
    objective: float | None = None  # what the algorithm maximised
    n_obs: float | None = None  # the total weight of the rows fitted
    n_empty: int = 0  # rows with no values, left out
    status: Status | None = None
    message: str = "made from given estimates."
    n_passes: int = 0
    history: np.ndarray = field(default_factory=lambda: np.empty(0))  # the objective after each pass, to `n_passes`
    search: SearchReport | None = None

    @property
    def name(self) -> str:
        return report.model_name(self.model)

    @property
    def converged(self) -> bool:
        return self.status == Status.CONVERGED

    @property
    def sound(self) -> bool:
        """Whether the fit converged, or only ran out of passes."""
        return self.status in (Status.CONVERGED, Status.MAX_PASSES)

    @property
    def n_params(self) -> int | None:
        return self.model.n_params(self.params)

    @property
    def bic(self) -> float | None:
        """-2 L + p log n. Lower is better."""
        return self._penalised(self.log_likelihood, math.log(self.n_obs or 1))

    @property
    def aic(self) -> float | None:
        """-2 L + 2 p."""
        return self._penalised(self.log_likelihood, 2)

    @property
    def icl(self) -> float | None:
        """BIC with each row in its most probable component, which penalises overlap."""
        return self._penalised(self.hard_log_likelihood, math.log(self.n_obs or 1))

    @property
    def inertia(self) -> float | None:
        """For K-means, the weighted sum of squared distances from the rows to their centres."""
        inertia = getattr(self.model, "inertia", None)
        if inertia is None or self.hard_log_likelihood is None:
            return None
        return inertia(self.params, self.hard_log_likelihood, self.n_obs)

    def _penalised(self, log_likelihood: float | None, price: float) -> float | None:
        n_params = self.n_params
        if log_likelihood is None or n_params is None or price < math.log(2):  # as with weights that sum to 1
            return None
        return -2 * log_likelihood + n_params * price

    def predict(self, data: Any, *, columns: Any = None) -> np.ndarray:
        """Each row's most probable component; -1 for a row with no values."""
        self._discrete("predict")
        return self._ask(rows.label, data, columns, np.array(-1))

    def posterior(self, data: Any, *, columns: Any = None) -> np.ndarray:
        """Rows by components: the probability of each. A row with no values gets the proportions."""
        return self._ask(rows.posterior, data, columns, self._discrete("posterior").proportions(self.params))

    def log_prob(self, data: Any, *, columns: Any = None) -> np.ndarray:
        """Each row's log density; 0 for a row with no values."""
        return self._ask(rows.log_prob, data, columns, np.array(0.0))

    def distances(self, data: Any, *, columns: Any = None) -> np.ndarray:
        """For K-means and soft K-means, rows by components: the Euclidean distance to each centre."""
        if not hasattr(self.model, "distances"):
            raise NotImplementedError(f"{self.name} has no centres to measure distances from.")
        return self._ask(rows.distances, data, columns, np.full(self._discrete("distances").n_components, np.nan))

    def sample(self, n: int, *, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """`n` independent rows, and their latent values."""
        rng = np.random.default_rng(whole_number("seed", seed, 0))
        return self.model.sample(self.params, rng, whole_number("n", n, 0))

    def table(self) -> "pd.DataFrame":
        """The estimates as a tidy table, one value a row."""
        return report.tidy(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to `path`, atomically, for `load`."""
        from latentkit.saving import save

        save(self, path)

    def __repr__(self) -> str:
        return report.summary(self)

    def _discrete(self, method: str) -> Discrete:
        if not isinstance(self.model, Discrete):
            raise NotImplementedError(f"{method} needs a model with components, and {self.name} has none.")
        return self.model

    def source(self, data: Any, columns: Any = None) -> Source:
        """The fit's columns of `data`: by name from a table, else by position."""
        source = as_source(data, self.columns if columns is None and is_table(data) else columns)
        if columns is None and self.picked and source.shape[1] == self.picked.out_of and not source.columns:
            source = as_source(data, self.picked.positions)
        if source.columns != self.columns and sorted(source.columns or ()) == sorted(self.columns or ()):
            source = as_source(data, self.columns)
        if source.shape[1] != self.n_columns:
            names = f" ({listed(self.columns)})" if self.columns else ""
            raise ValueError(
                f"The model has {self.n_columns} columns{names}, but the data has {source.shape[1]}. "
                f"Pass rows by columns; one row has shape (1, {self.n_columns})."
            )
        return source

    @cached_property
    def _cost(self) -> Cost:
        return Cost(Layout.of(self.params).size, self.model.n_components if isinstance(self.model, Discrete) else 1)

    def answers(self, question: rows.Question, dataset: Dataset, like: np.ndarray) -> np.ndarray:
        """The answers for checked rows. `like` has one row's shape, and is an integer if they are labels."""
        out = np.empty((dataset.n, *like.shape), int if like.dtype.kind == "i" else self.dtype)
        if dataset.n:
            block = self._cost.block(self.n_columns, small=self._cost.seconds(dataset.n) <= THREADED_SECONDS)
            rows.ask(Packed.of((question, self.model)), self.params, dataset, block, self._cost, out.__setitem__)
        return out

    def _ask(self, question: rows.Question, data: Any, columns: Any, when_empty: np.ndarray) -> np.ndarray:
        source = self.source(data, columns)
        dataset = as_dataset(source, None, np.dtype(self.dtype))
        out, labels = self.answers(question, dataset, when_empty), when_empty.dtype.kind == "i"
        if out.size and (out.min() < 0 if labels else np.isnan(out.max())):
            row = np.argwhere(dataset.restore(out < 0 if labels else np.isnan(out), False))[0, 0]
            raise ValueError(f"The values in {source.place(int(row))} are too far from every component to score.")
        return dataset.restore(out, when_empty)


def from_estimates(model: Model, estimates: Mapping[str, Any], *, columns: Sequence[str] | int | None = None) -> Fit:
    """A model that predicts and samples with known parameters, keyed like `Fit.estimates`.

    `columns` names the data's columns, or counts them. It is needed only if the model cannot tell from the estimates.
    """
    columns = [columns] if isinstance(columns, str) else columns
    names = None if columns is None or isinstance(columns, int) else tuple(map(str, columns))
    n_columns = columns if isinstance(columns, int) else len(names) if names else model.n_columns(estimates)
    if n_columns is None:
        raise ValueError(f"{type(model).__name__} cannot tell the number of columns. Pass columns=.")
    params = params_for(model, estimates, n_columns, "float64")
    known = model.estimates(params)
    for name in estimates.keys() - known.keys():
        raise ValueError(f"{name!r} is not an estimate of this model.{suggest(name, known)} It has {listed(known)}.")
    given = {name: np.array(estimates.get(name, known[name]), float) for name in known}
    if violation := model.violation(given):
        raise ValueError(f"The estimates do not fit {report.model_name(model)}: {violation}.")
    return Fit(model, params, given, n_columns, names)


def params_for(model: Model, estimates: Mapping[str, Any], n_columns: int, dtype: str) -> Params:
    """The model's own parameters for these estimates."""
    batch = Batch.of(np.arange(256, dtype=dtype)[:, None].repeat(n_columns, axis=1))
    if isinstance(model, Discrete):
        return model.from_estimates(estimates, model.blank(batch, model.n_components))
    with jax.enable_x64(True):
        return model.from_estimates(estimates, jax.eval_shape(lambda b: model.init(jax.random.key(0), b), batch))
