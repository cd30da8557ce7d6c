"""Fit many candidate models and rank them."""

import itertools
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from latentkit import report
from latentkit.checks import counted, one_of
from latentkit.data.dataset import Dataset
from latentkit.engine.contract import Discrete, Model
from latentkit.engine.loop import Status
from latentkit.engine.runtime import parallel_map
from latentkit.fitting import Fitter, FitWarning, check_model, warn_unless_converged
from latentkit.options import Keywords, Options
from latentkit.progress import Progress
from latentkit.result import Fit

if TYPE_CHECKING:
    import pandas as pd

CRITERIA = ("bic", "icl", "aic")
MAX_CANDIDATES = 10_000
# The best few candidates, and those near enough to the best to overtake it, get the full search.
LEADERS, MOST_LEADERS, NEAR = 3, 10, 10.0


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The outcome of `select`. `fits` and `errors` follow the order of `models`."""

    models: list[Model]
    fits: list[Fit | None]  # None where the candidate could not be fitted
    errors: list[str | None]  # and why
    criterion: str

    @cached_property
    def ranking(self) -> list[int]:
        """Positions in `models`, best first. Unsound fits come after all sound ones, and failures last."""
        return sorted(range(len(self.models)), key=lambda i: _standing(self.fits[i], self.criterion))

    @property
    def best(self) -> Fit:
        best = self.fits[self.ranking[0]]
        assert best is not None
        return best

    def records(self) -> list[dict[str, Any]]:
        """The rows of `table`, as dicts."""
        records = []
        for i in self.ranking:
            model, fit = self.models[i], self.fits[i]
            scores = {name: fit and getattr(fit, name) for name in ("log_likelihood", "n_params", *CRITERIA)}
            records.append(
                {
                    "model": report.model_name(model),
                    "n_components": getattr(model, "n_components", None),
                    "covariance": getattr(getattr(model, "family", None), "covariance", None),
                    **scores,
                    "status": str(fit.status) if fit else "failed",
                    "reason": self.errors[i] or ("" if fit is None or fit.converged else fit.message),
                }
            )
        return records

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for every candidate, best first, indexed by its position in `models`."""
        import pandas as pd

        return pd.DataFrame(self.records(), index=self.ranking).astype({"n_params": "Int64"})

    def __repr__(self) -> str:
        records, name = self.records(), self.criterion
        lines = [["model", name.upper(), "behind", "log-likelihood", "parameters", "status"]]
        for row in records[:10]:
            numbers = [""] * 4
            if row[name] is not None:
                behind = f"{row[name] - records[0][name]:.2f}"
                numbers = [f"{row[name]:.2f}", behind, f"{row['log_likelihood']:.2f}", str(row["n_params"])]
            lines.append([row["model"], *numbers, row["status"]])
        text = [
            f"{counted(len(records), 'candidate')} by {name.upper()} (lower is better)",
            report.aligned(lines, left=(0, 5)),
        ]
        if len(records) > 10:
            text.append(f"... and {len(records) - 10} more")
        for status in [*(status for status in Status if status != Status.CONVERGED), "failed"]:
            if group := [row for row in records if row["status"] == status]:
                text.append(f"{len(group)} with status {status}, such as {group[0]['model']}: {group[0]['reason']}")
        return "\n".join(text)


def select(models: Iterable[Model], data: Any, *, criterion: str = "bic", **keywords: Unpack[Keywords]) -> Selection:
    """Fit each of `models` to `data` and rank them by `criterion`: "bic", "icl" or "aic". Takes `fit`'s keywords.

    Every candidate gets a short search, and the leading ones then get the search that `fit` runs. A candidate that
    cannot be fitted, or whose fit is unsound, keeps its row and its reason, and cannot win while a sound one exists.
    """
    options = Options.of(keywords)
    one_of("criterion", criterion, CRITERIA)
    if not isinstance(models, Iterable):
        raise ValueError("select takes a list of models. To fit one, use fit.")
    models = list(itertools.islice(models, MAX_CANDIDATES + 1))
    if not 0 < len(models) <= MAX_CANDIDATES:
        raise ValueError(f"select takes 1 to {MAX_CANDIDATES:,} models, got {'more' if models else 'none'}.")
    for model in models:
        check_model(model)
    dataset = options.dataset(data)
    if dataset.weights_buffer is not None and dataset.total_weight < max(2, dataset.n / 10):
        raise ValueError(
            f"The weights of the {dataset.n:,} rows sum to {dataset.total_weight:.3g}, and the criteria take that as "
            "the number of observations. Scale them to sum to the number of observations."
        )
    with Progress(options.progress) as progress:
        selection = _Sweep(models, dataset, options, criterion, progress).run()
    warn_unless_converged(selection.best)
    _warn_if_hemmed_in(selection)
    return selection


def _warn_if_hemmed_in(selection: Selection) -> None:
    """One wild row can collapse every larger model, which leaves a poor winner that looks sound."""
    size = getattr(selection.best.model, "n_components", math.inf)
    larger = [fit for fit in selection.fits if fit and getattr(fit.model, "n_components", 0) > size]
    if larger and selection.best.converged and all(fit.status == Status.COLLAPSED for fit in larger):
        message = (
            f"{selection.best.name} won, but every larger candidate collapsed. {larger[0].name}: {larger[0].message}"
        )
        warnings.warn(message, FitWarning, stacklevel=3)


class _Sweep:
    def __init__(
        self, models: list[Model], data: Dataset, options: Options, criterion: str, progress: Progress
    ) -> None:
        self.models, self.data, self.options, self.criterion, self.progress = models, data, options, criterion, progress
        self.fits: list[Fit | None] = [None] * len(models)
        self.errors: list[str | None] = [None] * len(models)
        self.largest = max((model.n_components for model in models if isinstance(model, Discrete)), default=None)

    def run(self) -> Selection:
        everyone = range(len(self.models))
        staged = self.options.searches and self.options.n_starts is None and len(self.models) > LEADERS
        self._fit_all(list(everyone), staged, "fitting candidates")
        searched: set[int] = set()
        while staged and (leaders := [i for i in self._leaders() if i not in searched]):
            self._fit_all(leaders, False, "searching the leaders")
            searched.update(leaders)
        if not any(self.fits):
            raise ValueError(f"No candidate could be fitted. {report.model_name(self.models[0])}: {self.errors[0]}")
        return Selection(self.models, self.fits, self.errors, self.criterion)

    def _leaders(self) -> list[int]:
        ranked = sorted((_standing(fit, self.criterion), i) for i, fit in enumerate(self.fits) if fit)
        near = [i for (tier, score), i in ranked[:MOST_LEADERS] if tier == 0 and score < ranked[0][0][1] + NEAR]
        return near if len(near) > LEADERS else [i for _, i in ranked[:LEADERS]]

    def _fit_all(self, positions: list[int], quick: bool, stage: str) -> None:
        done = itertools.count(1)

        def one(i: int) -> None:
            self._fit(i, quick)
            self.progress(stage, next(done), len(positions))

        self.progress(stage, 0, len(positions))
        parallel_map(one, positions)

    def _fit(self, i: int, quick: bool) -> None:
        """Fit a candidate, and keep the better of that and its earlier fit."""
        model, earlier = self.models[i], self.fits[i]
        try:
            fit = Fitter(model, self.data, self.options, self.largest).fit(quick)
            if getattr(fit, self.criterion) is None:
                needs = "an n_params method" if fit.n_params is None else "components"
                raise ValueError(f"{self.criterion.upper()} needs a model with {needs}.")
        except ValueError as error:
            self.errors[i] = None if earlier else str(error)
        else:
            if earlier is None or _standing(fit, "bic") <= _standing(earlier, "bic", handicap=1e-3):
                self.fits[i] = fit


def _standing(fit: Fit | None, criterion: str, handicap: float = 0) -> tuple[int, float]:
    if fit is None:
        return 2, math.inf
    return int(fit.status not in (Status.CONVERGED, Status.MAX_PASSES)), getattr(fit, criterion) + handicap
