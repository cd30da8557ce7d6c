"""What a model with its parameters says about data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

import jax
import numpy as np

from latentkit import report
from latentkit.checks import known_keywords, listed, whole_number
from latentkit.data.dataset import Dataset
from latentkit.data.schema import Alphabet, Labels, Schema
from latentkit.data.tables import Picked, Source, as_source, is_table
from latentkit.engine import rows
from latentkit.engine.contract import Discrete, Estimates, Model, Params, Units, possible
from latentkit.engine.trees import Layout, Packed
from latentkit.engine.windows import Cost
from latentkit.models.hmm import HMM
from latentkit.reading import read

M = TypeVar("M", bound=Model)


class DataKeywords(TypedDict, total=False):
    columns: Any
    groups: Any
    lengths: Any


class Forecast(NamedTuple):
    """With several sequences, both have the sequence as a further first axis."""

    states: np.ndarray  # steps by states: the probability of each
    means: np.ndarray  # steps by columns; NaN for labels, angles and whatever else has no mean


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """The methods that take data accept `columns`, `groups` and `lengths`, as `fit` does."""

    model: Model
    params: Params  # the model's own pytree
    estimates: Estimates  # the same in the data's units, by name
    n_columns: int
    columns: tuple[str, ...] | None = None
    alphabets: tuple[Alphabet | None, ...] | None = None  # for each column, if any holds labels
    picked: Picked | None = None  # when `columns` chose some of an array's
    groups: str | None = None  # the column that told the groups apart
    dtype: str = "float64"

    @property
    def name(self) -> str:
        return report.model_name(self.model)

    @property
    def schema(self) -> Schema:
        return Schema(self.columns, self.alphabets or (None,) * self.n_columns)

    def predict(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Each row's most probable component, or for an HMM the most probable path; -1 for a row with no values."""
        dataset = self.read(data, **keywords)
        return dataset.restore(self._checked(type(self.model).predict, dataset), -1)

    def posterior(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """Rows by components: the probability of each. A row with no values gets a mixture's proportions."""
        dataset, model = self.read(data, **keywords), self.model
        prior = model.proportions(self.params) if isinstance(model, Discrete) and model.units is Units.ROWS else np.nan
        return dataset.restore(self._checked(type(model).posterior, dataset), prior)

    def log_prob(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """The log density of each independent unit: a row, or a group or sequence. 0 for one with no values."""
        dataset = self.read(data, **keywords)
        values = self._checked(type(self.model).log_prob, dataset)
        if dataset.edges is None:
            return dataset.restore(values, 0)
        return dataset.restore_groups(np.add.reduceat(values, dataset.edges[:-1], dtype=np.float64), 0)

    def distances(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """For K-means and soft K-means, rows by components: the Euclidean distance to each centre."""
        dataset = self.read(data, **keywords)
        return dataset.restore(self._checked(type(self.model).distances, dataset), np.nan)

    def sample(self, n: int | Sequence[int], *, seed: int = 0, after: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """`n` rows, and their latent values.

        For an HMM they are one sequence, or with a list of lengths several, one after another. Each goes on from the
        end of the sequence `after`, if that is given.
        """
        rng = np.random.default_rng(whole_number("seed", seed, 0))
        lengths = [whole_number("n", length, 0) for length in (np.ravel(n).tolist() if np.ndim(n) else [n]) or [0]]
        first = [] if after is None else self.forecast(after, 1).states.reshape(-1, len(self.params.shares))
        if len(first) > 1:
            raise ValueError(f"after must be one sequence, got {len(first)}.")
        x, latent = zip(*(self.model.sample(self.params, rng, length, *first) for length in lengths), strict=True)
        return self.schema.decode(np.concatenate(x)), jax.tree.map(lambda *parts: np.concatenate(parts), *latent)

    def filter(self, data: Any, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """For an HMM, steps by states: the probability of each, given the sequence up to that step only."""
        dataset = self.read(data, **keywords)
        return dataset.restore(self._checked(type(self._as(HMM, "filter")).filtered, dataset), np.nan)

    def sample_paths(self, data: Any, n: int = 1, *, seed: int = 0, **keywords: Unpack[DataKeywords]) -> np.ndarray:
        """For an HMM, `n` by steps: paths of states drawn from their posterior."""
        question, dataset = type(self._as(HMM, "sample_paths")).draw_path, self.read(data, **keywords)
        seeds = np.random.default_rng(whole_number("seed", seed, 0)).integers(2**32, size=whole_number("n", n, 1))
        return np.stack([dataset.restore(self._checked(question, dataset, np.uint32(each)), -1) for each in seeds])

    def forecast(self, data: Any, steps: int, **keywords: Unpack[DataKeywords]) -> Forecast:
        """For an HMM, the `steps` steps that follow each sequence's last values."""
        model, dataset = self._as(HMM, "forecast"), self.read(data, **keywords)
        assert dataset.edges is not None
        last = self._checked(type(model).filtered, dataset)[dataset.edges[1:] - 1]
        states = dataset.restore_groups(model.ahead(self.params, last, whole_number("steps", steps, 1)), np.nan)
        given = any(keywords.get(name) is not None for name in ("groups", "lengths"))
        if len(states) == 1 and not given and dataset.origin.place.lengths is None:
            states = states[0]
        return Forecast(states, states @ model.family.means(self.params.family, self.n_columns))

    def stationary(self) -> np.ndarray:
        """For an HMM, the long-run share of steps in each state."""
        return self._as(HMM, "stationary").stationary(self.params)

    def _as(self, kind: type[M], method: str) -> M:
        if not isinstance(self.model, kind):
            raise NotImplementedError(f"{method} needs an {kind.__name__}, and this model is {self.name}.")
        return self.model

    def read(self, data: Any, **keywords: Unpack[DataKeywords]) -> Dataset:
        """The data, checked against the model. A table that has the column of groups that was fitted is split by it."""
        known_keywords(keywords, DataKeywords.__annotations__)
        groups, lengths = keywords.get("groups"), keywords.get("lengths")
        source = self._source(data, keywords.get("columns"), groups)
        if groups is None and lengths is None and source.place.lengths is None and source.column_of(self.groups):
            groups = self.groups
        labels = {j: Labels(alphabet) for j, alphabet in enumerate(self.schema.alphabets) if alphabet}
        dataset = read(self.model, source, self.dtype, labels, groups, lengths)
        dataset.refuse_outside(self.model.expects(self.schema))
        return dataset

    def _source(self, data: Any, columns: Any, groups: Any) -> Source:
        """The model's columns of `data`: by name from a table, else by position."""
        source = as_source(data, self.columns if columns is None and is_table(data) else columns, [groups])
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
    def _compiled(self) -> tuple[Model, Cost]:
        return self.model.specialise(self.params), Cost.of(self.model, Layout.of(self.params).size)

    def answers(self, question: Callable[..., Any], dataset: Dataset, *arguments: Any) -> np.ndarray:
        """`question(model, params, batch, *arguments)` for each row of a dataset."""
        model, cost = self._compiled
        dataset = dataset.ungrouped if model.units is Units.ROWS else dataset
        return rows.collect(Packed.of((question, model, *arguments)), self.params, dataset, cost)

    def _checked(self, question: Callable[..., Any], dataset: Dataset, *arguments: Any) -> np.ndarray:
        out = self.answers(question, dataset, *arguments)
        labels = out.dtype.kind == "i" and isinstance(self.model, Discrete)
        if out.size and not (out.min() >= 0 if labels else possible(out.min())):
            row = int(np.argwhere(out < 0 if labels else ~possible(out))[0, 0])
            raise ValueError(
                f"The model gives no probability to {dataset.place(row)} "
                f"({listed(map(repr, dataset.schema.decode(dataset.x[[row]])[0].tolist()), 6)}): its values are "
                "impossible there, or too far from every component to score."
            )
        return out
