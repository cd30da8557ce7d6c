"""The data of an experiment: a file that is read once or streamed, or a simulation for each seed."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latentkit.api.result import Fit
from latentkit.core.model import Model
from latentkit.data.codes import refuse_codes
from latentkit.data.columns import ColumnKind, choose_columns, respelled
from latentkit.data.files.reader import read_table
from latentkit.data.intake import as_dataset
from latentkit.data.moments import Covariance
from latentkit.data.notes import Notes
from latentkit.data.schema import factorise
from latentkit.data.tables import Frame, TableSource
from latentkit.experiment import outputs
from latentkit.experiment.config import Data
from latentkit.experiment.registry import Registry, digest
from latentkit.experiment.simulation import SEQUENCE, TRUTH, Simulator
from latentkit.streams import readers
from latentkit.uncertainty.errors import Bootstrap, StandardErrors


class TableCache:
    """Reads each file once, however many variants of the data use it."""

    def __init__(self) -> None:
        self._read: dict[tuple[Any, ...], tuple[Frame, readers.Files | None]] = {}

    def read(self, path: Path, data: Data) -> tuple[Frame, readers.Files | None]:
        """The whole table and None or, for data that is streamed, its first rows and the stream."""
        key = path.resolve(), repr([sorted(data.reading.items()), data.groups, data.stream])
        if key not in self._read:
            files = readers.scan(path, **data.reading).with_text(data.groups)
            streamed = files.large if data.stream is None else data.stream
            self._read[key] = (files.preview(), files) if streamed else (read_table(path, **files.options), None)
        return self._read[key]


def roles(data: Data) -> dict[Any, str]:
    """The role of each column that is not modelled. Roles that no column has are under the key None."""
    named = {data.weights: "weights", data.groups: "groups", data.truth: "truth", data.labels: "labels"}
    named[data.survey_weights] = "survey weights"
    extras = {column: name for name, column in (data.extras or {}).items()}
    return dict.fromkeys(data.covariates or (), "covariate") | named | extras


class DataSource:
    """One variant of the data. Its `settings` are those of the config, with the defaults filled in."""

    def __init__(self, data: Data, models: Sequence[Model], registry: Registry, cache: TableCache, seed: int) -> None:
        if (data.file is None) == (data.simulate is None):
            raise ValueError("The config needs either data.file or data.simulate, and not both.")
        self.path = None if data.file is None else registry.root / data.file
        self.simulator = None if self.path else Simulator.of(data, registry)
        table: Frame
        table, self.stream = (None, None) if self.path is None else cache.read(self.path, data)
        needs_memory = [name for name in ("standardise", "n_obs", "truth") if getattr(data, name)]
        if self.stream and needs_memory:
            raise ValueError(
                f"data.{needs_memory[0]} needs the data in memory. Leave it out, or set data.stream = false."
            )
        if self.simulator:
            needs_file = [*data.reading, *(name for name in ("standardise", "n_obs", "stream") if getattr(data, name))]
            if needs_file:
                raise ValueError(f"data.{needs_file[0]} applies to a file, and this data is simulated.")
            table, truth = self.simulator.table(seed), self.simulator.truth
            data = replace(
                data,
                columns=data.columns or list(truth.columns or ()),
                covariates=(list(truth.covariates or ()) or None) if data.covariates is None else data.covariates,
                groups=data.groups or (SEQUENCE if SEQUENCE in table and not data.lengths else None),
                truth=data.truth or (TRUTH if TRUTH in table else None),
            )
        named = data.columns or next(filter(None, (model.inputs().columns for model in models)), None)
        table = respelled(table, [*(named or ()), *roles(data)])
        TableSource(table, [name for name in roles(data) if name is not None], ())  # raises an error if one is absent
        columns, self.left_out = choose_columns(table, named, roles(data), ColumnKind.by(models), self.path)
        if data.truth in columns:
            raise ValueError(f"The column {data.truth!r} is both modelled and the truth.")
        self.settings = replace(data, columns=columns)
        self.columns = columns
        self.scales: dict[str, dict[str, float]] = {}  # the mean and sd of each column that was standardised
        self._table = table
        if self.stream:
            self.stream = replace(self.stream, spellings=tuple(table.columns))
        if data.standardise:
            self._standardise()

    def _standardise(self) -> None:
        """Scale each column to mean 0 and sd 1, under a new name, so that a saved model refuses the raw column."""
        source = self.table_source(self._table)
        scaled = {}
        if not self.settings.keep_codes:  # a code for missing values could not be recognised after scaling
            refuse_codes(as_dataset(source, np.dtype(np.float64)))
        weights = source.values(
            "weights", self.settings.weights or self.settings.survey_weights or np.ones(len(self._table))
        )
        for name in self.columns:
            values = source.named(name).astype(float)
            seen = np.isfinite(values) & (weights > 0)
            if not (seen.any() and np.ptp(values[seen])):
                raise ValueError(f"data.standardise needs every column to vary, and {name!r} does not.")
            mean = np.average(values[seen], weights=weights[seen])
            sd = np.average((values[seen] - mean) ** 2, weights=weights[seen]) ** 0.5
            scaled[f"z({name})"] = (values - mean) / sd
            self.scales[name] = {"mean": float(mean), "sd": float(sd)}
        self._table, self.columns = self._table.assign(**scaled), list(scaled)

    def table(self, seed: int) -> Frame:
        if self.simulator is None:
            return self._table
        return self.simulator.table(seed).set_axis(self._table.columns, axis=1)

    def table_source(self, table: Frame) -> TableSource:
        return TableSource(table, self.columns, (), first_row=1)

    def modelled(self, table: Frame) -> readers.Files | TableSource | Covariance:
        """The data in the form that `fit` takes."""
        if self.stream:
            return self.stream
        if self.settings.n_obs is not None:
            return Covariance(self.table_source(table), self.settings.n_obs)
        return self.table_source(table)

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The keywords of `fit` that describe the data."""
        names = ["covariates", "extras", "groups", "lengths", "weights", "survey_weights", "labels"]
        if self.stream:
            names.append("columns")
        return {name: getattr(self.settings, name) or None for name in names}

    @property
    def keeps_codes(self) -> bool:
        """Whether values such as -99 are taken as real. In a simulation they always are."""
        return bool(self.settings.keep_codes or self.simulator)

    def predictions(self, fit: Fit, table: Frame) -> Iterator[Frame]:
        groups = self.settings.groups
        tables = outputs.tables(fit, self.stream, groups, True) if self.stream else [table]
        return outputs.predictions(fit, tables, self.columns, groups)

    def errors(self, fit: Fit, kind: str, seed: int) -> StandardErrors | Bootstrap:
        data, keywords = self.modelled(self.table(seed)), self.keywords
        if kind in ("information", "sandwich"):
            return fit.standard_errors(data, sandwich=True if kind == "sandwich" else None, **keywords)
        return fit.bootstrap(data, kind="weights" if kind == "bootstrap" else kind, seed=seed, **keywords)

    def truth(self, table: Frame) -> np.ndarray | None:
        """A code for each row's known group, and -1 where that is missing."""
        if self.settings.truth is None:
            return None
        cells = self.table_source(table).raw(self.settings.truth)
        return cells if self.settings.truth == TRUTH and self.simulator else factorise(cells)[0]

    def record(self, seeds: Sequence[int]) -> dict[str, Any]:
        """The manifest's entry for this data. The hash of a simulation covers its values for all seeds."""
        record: dict[str, Any] = {"file": self.settings.file, "sha256": self._digest(seeds)}
        record["varies_by_seed"] = self.simulator is not None and self.simulator.settings.seed is None
        record |= {
            "rows": None if self.stream else len(self._table.dropna(subset=self.columns, how="all")),
            "columns": self.columns,
            "left_out": self.left_out,
        }
        if assumed := list(self.stream.assumed if self.stream else Notes.of(self._table).assumed):
            record["assumed"] = assumed
        return record | ({"standardised": self.scales} if self.scales else {})

    def _digest(self, seeds: Sequence[int]) -> str:
        if self.path is not None:
            return digest(self.path)
        values = hashlib.sha256()
        for seed in seeds:
            values.update(pd.util.hash_pandas_object(self.table(seed)).to_numpy().tobytes())  # pyright: ignore
        return values.hexdigest()
