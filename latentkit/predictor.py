"""A model with its parameters, and how it reads new data."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict, TypeVar, Unpack, cast

import jax
import numpy as np

from latentkit import report
from latentkit.checks import known_keywords, listed, one_of
from latentkit.data.conditions import covariate_source, refuse_reordered
from latentkit.data.dataset import Dataset
from latentkit.data.intake import Empty, in_range
from latentkit.data.schema import Alphabet, Labels, Schema, factorise
from latentkit.data.tables import Picked, Source, TableSource, as_numbers, as_source, is_table
from latentkit.engine import plain, rows
from latentkit.engine.batch import Batch
from latentkit.engine.contract import Discrete, Estimates, Model, Params, Units, possible
from latentkit.engine.runtime import on_device
from latentkit.engine.trees import Layout, Packed
from latentkit.engine.windows import Cost
from latentkit.reading import Given, read, refuse_unread, refuse_unsuitable
from latentkit.readonly import ReadOnlyEstimates, read_only
from latentkit.streams.parts import is_stream

M = TypeVar("M", bound=Model)
F = TypeVar("F", bound=Callable[..., Any])


class DataKeywords(TypedDict, total=False):
    columns: Any
    covariates: Any
    extras: Mapping[str, Any] | None
    groups: Any
    lengths: Any
    labels: Any


def streaming(method: F) -> F:
    """Lets a method that gives a value a unit take data that is not in memory, a piece at a time."""

    @functools.wraps(method)
    def call(self: Any, data: Any = None, **keywords: Any) -> Any:
        if not is_stream(data):
            return method(self, data, **keywords)
        from latentkit.streams import answers

        return answers.joined(getattr(type(self), method.__name__), self, data, keywords)

    return cast(F, call)


def direct(method: F) -> F:
    """Lets a plain array skip the full reading, which may cost more than the model's method of the same name."""

    @functools.wraps(method)
    def call(self: Any, data: Any = None, **keywords: Any) -> Any:
        found = None if keywords else self._direct(getattr(type(self.model), method.__name__), data)
        return method(self, data, **keywords) if found is None else found

    return cast(F, call)


def _given(keywords: Mapping[str, Any]) -> Given:
    return Given(**{name: value for name, value in keywords.items() if name != "columns"})


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """The methods that take data accept the keywords of `fit` that describe it.

    A table that has the columns which gave the groups, covariates or extras in the fit gives them again.
    """

    model: Model
    params: Params  # the model's own pytree
    estimates: Estimates  # the same in the data's units, by name. Neither can be changed
    n_columns: int
    columns: tuple[str, ...] | None = None
    alphabets: tuple[Alphabet | None, ...] | None = None  # for each column, if any holds labels
    picked: Picked | None = None  # when `columns` chose some of an array's
    groups: str | None = None  # the column that told the groups apart
    covariates: tuple[str, ...] | None = None  # their names, if they had any
    n_covariates: int = 0
    extras: dict[str, str | None] = field(default_factory=dict)  # the column that each came from
    dtype: str = "float64"
    classes: Alphabet | None = None  # the names of the first components, if the labels were text
    marks: tuple[str, ...] = ()  # such as -999, which stood for a missing value in the file, and will in others

    def __post_init__(self) -> None:
        estimates = ReadOnlyEstimates({name: read_only(values) for name, values in self.estimates.items()})
        vars(self).update(estimates=estimates, params=jax.tree.map(read_only, self.params))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def name(self) -> str:
        return report.model_name(self.model)

    @cached_property
    def schema(self) -> Schema:
        alphabets = self.alphabets or (None,) * self.n_columns
        return Schema(
            self.columns, alphabets, self.covariates, self.n_covariates, tuple(self.extras), self.classes or ()
        )

    @property
    def conditional(self) -> bool:
        """Whether a row's distribution depends on anything that comes with it."""
        return bool(self.model.lags or self.model.reads() or self.n_covariates)

    @property
    def in_time(self) -> bool:
        """Whether a row depends on those before it."""
        return self.model.units is Units.SEQUENCES or self.model.lags > 0

    @direct
    @streaming
    def predict(self, data: Any = None, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Each row's most probable latent value: its component, its state on the most probable path, or its factor
        scores. A row with no values gets -1, or NaN."""
        if data is None:
            raise ValueError(
                "predict gives the latent values of observed rows. For covariates alone, use predict_mean."
            )
        dataset = self.read(data, **keywords)
        values = self.checked(type(self.model).predict, dataset)
        return dataset.restore(values, -1 if values.dtype.kind == "i" else np.nan)

    @direct
    @streaming
    def posterior(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Rows by components: the probability of each. A row with no values gets a plain mixture's proportions."""
        dataset, model = self.read(data, **keywords), self.model
        alike = isinstance(model, Discrete) and model.units is Units.ROWS and not self.conditional
        prior = model.chances_of_empty(self.params) if alike and isinstance(model, Discrete) else np.nan
        return dataset.restore(self.checked(type(model).posterior, dataset), prior)

    @direct
    @streaming
    def log_prob(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """The log density of each independent unit: a row, or for an HMM a sequence. 0 for one with no values."""
        dataset = self.read(data, **keywords)
        values = self.checked(type(self.model).log_prob, dataset)
        if dataset.edges is None or self.model.units is Units.ROWS:
            return dataset.restore(values, 0)
        return dataset.restore_groups(np.add.reduceat(values, dataset.edges[:-1], dtype=np.float64), 0)

    @direct
    @streaming
    def distances(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """For K-means and soft K-means, rows by components: the Euclidean distance to each centre."""
        dataset = self.read(data, **keywords)
        return dataset.restore(self.checked(type(self.model).distances, dataset), np.nan)

    def batches(self, data: Any, method: str = "predict", **keywords: Unpack[DataKeywords]) -> Iterator[Any]:
        """What the `method` gives for each piece of a file, a memory map or a function's batches, in turn."""
        from latentkit.streams import answers

        methods = ["predict", "posterior", "log_prob", "distances", "predict_mean", "predict_variance", "filter"]
        function = getattr(type(self), one_of("method", method, methods))
        return (
            answers.each(function, self, data, keywords)
            if is_stream(data)
            else iter([function(self, data, **keywords)])
        )

    @property
    def inputs(self) -> list[str]:
        """The columns that gave the covariates and the extras."""
        return [*(self.covariates or ()), *filter(None, self.extras.values())]

    def model_as(self, kind: type[M], method: str, needs: str) -> M:
        if not isinstance(self.model, kind):
            raise NotImplementedError(f"{method} needs {needs}, and this model is {self.name}.")
        return self.model

    def read(
        self, data: Any, *, keep_empty: bool = False, weighted: bool = False, **keywords: Unpack[DataKeywords]
    ) -> Dataset:
        """The data, checked against the model. An HMM's steps with no values are always kept."""
        known_keywords(keywords, [*DataKeywords.__annotations__, *["weights"] * weighted])
        source, given = self.source_of(data, **keywords), _given(keywords)
        groups, lengths, *_ = given
        if groups is None and lengths is None and self.groups is not None and source.columns is not None:
            groups = self._remembered_groups(source, self.groups)
        covariates, extras = self._conditions(source, keywords)
        for name in self.extras.keys() - extras.keys():
            raise ValueError(f"The model was fitted with extras[{name!r}], so pass that too.")
        labels = {j: Labels(alphabet) for j, alphabet in enumerate(self.schema.alphabets) if alphabet}
        given = given._replace(groups=groups, extras=extras)
        refuse_reordered(data, given.by_name())
        padded = getattr(data, "ndim", None) == 3  # where steps with no values at the end only fill the array up
        empty = Empty.ALL if (keep_empty or (self.in_time and not padded)) and not self.model.lags else None
        given = given._replace(covariates=covariates)
        dataset = read(self.model, source, self.dtype, labels, given, self.model.lags, self.schema, empty)
        self._refuse_unsuitable(dataset)
        return dataset

    def read_conditions(self, table: Any, n: int | None = None, **keywords: Unpack[DataKeywords]) -> Dataset:
        """Rows that have covariates and extras, and zeros for modelled values and lags. One row stands for all `n`."""
        known_keywords(keywords, DataKeywords.__annotations__.keys() - {"labels"})
        if table is None and is_table(keywords.get("covariates")) and np.ndim(keywords.get("covariates", 0)) == 2:
            table = keywords.get("covariates")
        source = None if table is None else table if isinstance(table, Source) else TableSource(table, [], ())
        covariates, extras = self._conditions(source, keywords)
        extras = {k: as_numbers(v, k) if source is None else source.values(k, v) for k, v in extras.items()}
        sizes = [len(v) for v in extras.values() if v.ndim] + [each.shape[0] for each in (covariates, source) if each]
        blank = as_source(np.zeros((sizes[0] if sizes else 1, self.n_columns)))
        blank.place = source.place if source else blank.place
        given = Given(covariates=covariates, extras=extras)
        dataset = read(self.model, blank, self.dtype, {}, given).ungrouped
        self._refuse_unsuitable(dataset, values=False)
        if n is not None and dataset.n not in (1, n):
            raise ValueError(f"{n:,} rows were asked for, but the covariates and extras have {dataset.n:,}.")
        return dataset.repeated(n or dataset.n, self.model.lags)

    def _remembered_groups(self, source: Source, column: str) -> Any:
        if (lengths := source.place.lengths) is None:
            if not source.column_of(column):
                raise ValueError(
                    f"The model was fitted with groups={column!r}, and this table has no such column. Pass groups=, or "
                    "for one sequence a list that holds it."
                )
            return column
        if source.column_of(column):
            changes = np.flatnonzero(np.diff(factorise(source.raw(column))[0])) + 1
            for row in np.setdiff1d(changes, np.cumsum(lengths))[:1].tolist():
                raise ValueError(
                    f"Each table of a list is one sequence, but {column!r} changes at {source.place(row)}."
                )
        return None

    def _conditions(self, source: Source | None, keywords: DataKeywords) -> tuple[Any, dict[str, Any]]:
        covariates, extras = keywords.get("covariates"), keywords.get("extras")
        refuse_unread([self.model], None if self.n_covariates else covariates, extras)
        if covariates is None and self.n_covariates:
            if source is None or source.columns is None or self.covariates is None:
                raise ValueError(f"The model depends on {self._named_covariates()}. Pass covariates=.")
            covariates = list(self.covariates)
        remembered = {name: column for name, column in self.extras.items() if source and source.column_of(column)}
        if covariates is not None:
            covariates = covariate_source(source, covariates, self.covariates, choose=True)
        return covariates, {**remembered, **(extras or {})}

    def _named_covariates(self) -> str:
        names = f" ({listed(self.covariates)})" if self.covariates else ""
        return f"{self.n_covariates} covariate{'s' * (self.n_covariates != 1)}{names}"

    def _refuse_unsuitable(self, dataset: Dataset, values: bool = True) -> None:
        if dataset.schema.n_covariates != self.n_covariates:
            raise ValueError(
                f"The model has {self._named_covariates()}, but {dataset.schema.n_covariates} were given. "
                f"Pass rows by covariates; one row has shape (1, {self.n_covariates})."
            )
        refuse_unsuitable(self.model, dataset, self.schema if values else None)

    def source_of(self, data: Any, **keywords: Unpack[DataKeywords]) -> Source:
        """The model's columns of `data`: by name from a table, else by position."""
        columns, table = keywords.get("columns"), is_table(data)
        besides = _given(keywords).columns() if table else ()
        source = as_source(data, self.columns if columns is None and table else columns, besides)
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
    def _compiled(self) -> tuple[Model, Params, Cost, dict[Any, Packed]]:
        """What each call would otherwise pack and hand to the device again, which is much of a small call's time."""
        model, cost = self.model.shared().specialise(self.params), Cost.of(self.model, Layout.of(self.params).size)
        return model, on_device(self.params), cost, {}

    def _packed(self, question: Callable[..., Any], *arguments: Any) -> Packed:
        model, *_, kept = self._compiled
        kept = {} if arguments else kept
        if question not in kept:
            kept[question] = on_device(Packed.of((question, model, *arguments)))
        return kept[question]

    @cached_property
    def _plain(self) -> bool:
        """Whether any finite numbers, in the order of the columns, are a whole row."""
        return not (
            self.in_time or self.conditional or self.extras or self.picked or any(self.model.expects(self.schema))
        )

    def _direct(self, question: Callable[..., Any], x: Any) -> np.ndarray | None:
        """None unless all is well. A short pandas table of just the model's columns is as good as its array."""
        if hasattr(x, "iloc") and x.ndim == 2 and not (self.groups or is_stream(x)) and len(x) <= plain.FEW[-1]:
            x = x.to_numpy() if tuple(x.columns.tolist()) == self.columns else None
        if not (type(x) is np.ndarray and x.shape[1:] == (self.n_columns,) and len(x) and self._plain):
            return None
        if not np.can_cast(x.dtype, self.dtype):
            return None
        _, params, cost, _ = self._compiled
        out = plain.answers(self._packed(question), params, x, self.dtype, cost._replace(units=Units.ROWS), self._sound)
        return out if out is not None and self._answered(out.min()) else None

    def _sound(self, x: np.ndarray) -> bool:
        batch = Batch(x, np.ones(len(x)))  # pyright: ignore[reportArgumentType]
        return in_range(x) and not any(invalid.any() for invalid, _ in self.model.invalid_rows(batch))

    def _answered(self, values: Any) -> Any:
        return values >= 0 if values.dtype.kind == "i" and isinstance(self.model, Discrete) else possible(values)

    def answers(self, question: Callable[..., Any], dataset: Dataset, *arguments: Any, by_row: bool = False) -> Any:
        """`question(model, params, batch, *arguments)` for each row. `by_row` says that it looks at no other row."""
        _, params, cost, _ = self._compiled
        cost = cost._replace(units=Units.ROWS) if by_row else cost
        dataset = dataset.ungrouped if cost.units is Units.ROWS else dataset
        return rows.collect(self._packed(question, *arguments), params, dataset, cost.of_data(dataset))

    def checked(self, question: Callable[..., Any], dataset: Dataset, *arguments: Any) -> np.ndarray:
        """The answers, unless a row has none."""
        out = self.answers(question, dataset, *arguments)
        if out.size and not self._answered(out.min()):
            row = int(np.argwhere(~self._answered(out))[0, 0])
            raise ValueError(
                f"The model gives no probability to {dataset.place(row)} ({dataset.shown(row)}): its values are "
                "impossible there, or too far from every component to score."
            )
        return out
