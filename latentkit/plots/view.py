"""A fit together with the rows that its pictures show."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from latentkit.core.composite import unsupported_cells
from latentkit.core.description import name_with_role
from latentkit.core.latent_model import with_classes
from latentkit.core.parameters import Role
from latentkit.data.dataset import Dataset
from latentkit.data.intake import as_dataset
from latentkit.data.tables import as_source
from latentkit.plots.canvas import colours
from latentkit.reading.rows import Columns
from latentkit.results.new_data import read_data
from latentkit.results.predictor import predictor_of
from latentkit.results.record import Record, in_time, inputs_of, is_conditional, schema_of
from latentkit.results.sampling import sample

N_SIMULATED_ROWS = 500
TINY = 1e-300  # added to denominators that may be zero


class View:
    """A fit and the rows to draw. Without rows, a model that needs no covariates simulates some, and titles say so."""

    def __init__(self, fit: Record, rows: Dataset | None, show: Columns | None = None) -> None:
        self.fit, self.model, self._rows = fit, fit.model, rows
        if isinstance(show, str | int):
            self.show = [show]
        else:
            self.show = [] if show is None else list(show)
        classes = with_classes(fit.model)
        self.k = classes.n_components if classes else 0
        self.schema, self.in_time, self.conditional = schema_of(fit), in_time(fit), is_conditional(fit)
        self.predictor = predictor_of(fit)
        self.names = list(fit.columns or (f"column {j}" for j in range(fit.n_columns)))
        self.colours = colours(self.k)

    @cached_property
    def rows(self) -> Dataset | None:
        if self._rows is not None or self.conditional:
            return self._rows
        try:
            return read_data(self.fit, sample(self.fit, N_SIMULATED_ROWS, 0, None, {})[0], {})
        except NotImplementedError:
            return None

    @property
    def data(self) -> Dataset:
        assert self.rows is not None
        return self.rows

    @property
    def caveat(self) -> str:
        """A note for the end of a title, if the rows are simulated or are only a sample of the data."""
        if self._rows is None:
            return " (rows simulated from the model)"
        n, total = self.data.n, self.data.origin.n - self.data.origin.n_empty
        return f" ({n:,} of {total:,} rows)" if n < total - inputs_of(self.fit).lags * len(self.data.lengths) else ""

    @cached_property
    def posterior(self) -> np.ndarray:
        return np.nan_to_num(self.predictor.map(type(self.model).posterior, self.data))

    @cached_property
    def labels(self) -> np.ndarray:
        return self.predictor.map(type(self.model).predict, self.data)

    def estimate(self, *roles: Role) -> np.ndarray | None:
        """The estimate that has one of these roles, if there is one."""
        name = name_with_role(self.model, *roles)
        return None if name is None else self.fit.estimates[name]

    def columns(self, count: int) -> list[int]:
        """The positions of `count` columns: those in `show`, and then those that best separate the components."""
        asked = [self.schema.position(column) for column in self.show[:count]]
        if len(set(asked)) < len(asked):
            raise ValueError(f"show names the column {self.names[asked[0]]!r} twice.")
        z = (self.data.x - self.data.x.mean(axis=0)) / (self.data.x.std(axis=0) + TINY)
        resp = self.posterior if self.k > 1 else np.ones((len(z), 1))
        chosen = list(asked)
        while len(chosen) < count:
            for j in chosen:  # project out what the chosen columns already show
                z = z - np.outer(z[:, j], z[:, j] @ z) / (z[:, j] @ z[:, j] + TINY)
            between = ((resp.T @ z) ** 2 / (resp.sum(axis=0)[:, None] + TINY)).sum(axis=0)
            chosen.append(int(np.where(np.isin(range(z.shape[1]), chosen), -1, between.round(6)).argmax()))
        return chosen if asked else sorted(chosen)

    @property
    def marginalises(self) -> bool:
        """Whether the model can give marginal densities, which it does by treating other columns as missing."""
        return not unsupported_cells(self.model, np.eye(self.fit.n_columns, dtype=bool)).any()

    def along(self, column: int, values: np.ndarray) -> Dataset:
        """Rows that have these values in one column, and missing cells in the others."""
        x = np.full((len(values), self.fit.n_columns), np.nan)
        x[:, column] = values
        return replace(as_dataset(as_source(x), np.dtype(self.fit.dtype)), schema=self.schema)
