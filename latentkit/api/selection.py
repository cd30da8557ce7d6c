"""The outcome of a selection."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from latentkit._util.checks import counted, one_of
from latentkit._util.progress import Progress
from latentkit._util.typesetting import Block, Cells, as_html, as_text
from latentkit.api.result import Fit, as_fit
from latentkit.core.model import Model, model_name
from latentkit.engine.loop import Status
from latentkit.fitting.fitter import FitWarning, warn_unless_converged
from latentkit.results.record import Record
from latentkit.selection.criteria import CRITERIA, PENALISED, Candidates, Score, rank_key, title_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `select` returns. Print it for the leading candidates.

    Attributes:
        fits: one for each of `models`, in their order. It is None where the candidate could not be fitted.
        errors: for each of those, why.
        criterion: the one that ranks.
        scores: for each criterion that was asked for, the score of each candidate.

    Example:
        >>> choice = lk.select([lk.Mixture(lk.Poisson(), k) for k in (1, 2)], [0, 1, 0, 2, 1, 9, 12, 8, 11])
        >>> choice.ranking, choice.by("aic").best.model.n_components
        ([1, 0], 2)
    """

    fits: list[Fit | None]
    errors: list[str | None]
    criterion: str
    scores: dict[str, list[Score]]
    _candidates: Candidates

    @property
    def models(self) -> list[Model]:
        """The candidates, as they were given."""
        return self._candidates.models

    @cached_property
    def ranking(self) -> list[int]:
        """Positions in `models`, best first."""
        scores = self.scores[self.criterion]
        return sorted(range(len(self.fits)), key=lambda i: rank_key(self.fits[i], scores[i].value, self.criterion))

    @property
    def best(self) -> Fit:
        """The winning fit."""
        best = self.fits[self.ranking[0]]
        assert best is not None
        return best

    def by(self, criterion: str) -> "Selection":
        """The same fits ranked by another criterion, which joins the table."""
        scores = dict(self.scores)
        if one_of("criterion", criterion, CRITERIA) not in scores:
            self._candidates.check(criterion)
            with Progress(self._candidates.options.progress) as progress:
                scores[criterion] = self._candidates.scores(criterion, self.fits, progress)
        return with_winner(dataclasses.replace(self, criterion=criterion, scores=scores))

    def records(self) -> list[dict[str, Any]]:
        """The rows of `table`, as dicts."""
        shown = ["log_likelihood", "n_params", "n_obs", *PENALISED]
        if any(fit and fit.inertia is not None for fit in self.fits):
            shown.append("inertia")
        estimated = [name for name, scores in self.scores.items() if any(s.standard_error is not None for s in scores)]
        records = []
        for i in self.ranking:
            model, fit = self.models[i], self.fits[i]
            reasons = [
                self.errors[i],
                fit and not fit.converged and fit.message,
                *(s[i].reason for s in self.scores.values()),
            ]
            records.append(
                {
                    "model": model_name(model),
                    "n_components": getattr(model, "n_components", None),
                    "covariance": getattr(getattr(model, "family", None), "covariance", None),
                    **{name: fit and getattr(fit, name) for name in shown},
                    **{name: scores[i].value for name, scores in self.scores.items()},
                    **{f"{name}_standard_error": self.scores[name][i].standard_error for name in estimated},
                    "status": str(fit.status) if fit else "failed",
                    "reason": " ".join(str(reason) for reason in reasons if reason),
                }
            )
        return records

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for every candidate, best first, indexed by its position in `models`."""
        import pandas as pd

        types = {"n_params": "Int64", **dict.fromkeys([*PENALISED, *self.scores], float)}
        return pd.DataFrame(self.records(), index=self.ranking).astype(types)

    def plot(self, kind: str | Sequence[str] | None = None, *, ax: "Axes | None" = None) -> "Figure":
        """Draw each criterion against the number of components. Unsound fits are left out.

        `kind` chooses among the criteria, "log_likelihood" and, for K-means, "distortion".
        """
        from latentkit.plots import canvas, rankings

        names = list(dict.fromkeys([self.criterion, *self.scores]))
        return rankings.plot(self.records(), names, kind, ax, canvas.on_screen)

    def __repr__(self) -> str:
        return as_text(self._summary())

    def _repr_html_(self) -> str:
        return as_html(self._summary())

    def _summary(self) -> list[Block]:
        records, name = self.records(), self.criterion
        others = [other for other in [*self.scores, "log_likelihood"] if other != name]
        lines = [["model", title_of(name), "behind", *map(title_of, others), "parameters", "status"]]
        for row in records[:SHOWN]:
            behind = (
                None if row[name] is None else (row[name] - records[0][name]) * (1 if name in PENALISED else -1) + 0.0
            )
            numbers = [
                _number(name, row[name]),
                _number(name, behind),
                *(_number(other, row[other]) for other in others),
            ]
            lines.append([row["model"], *numbers, str(row["n_params"] or ""), row["status"]])
        direction = "lower" if name in PENALISED else "higher"
        text = [
            f"{counted(len(records), 'candidate')} by {title_of(name)} ({direction} is better)",
            Cells(lines, left=(0, len(lines[0]) - 1)),
        ]
        if len(records) > SHOWN:
            text.append(f"... and {len(records) - SHOWN} more")
        if errors := [s.standard_error for s in self.scores.get("silhouette", ()) if s.standard_error is not None]:
            text.append(
                f"Silhouettes are estimates from a sample of the rows, with standard errors up to {max(errors):.2g}."
            )
        if name != "silhouette" and getattr(self.best.model, "equal_proportions", False):
            text.append(
                "The winner assumes equal proportions, which favours splitting a large group. See the silhouette."
            )
        for status in [*Status, "failed"]:
            if group := [row for row in records if row["status"] == status and row["reason"]]:
                what = "without a score" if status == Status.CONVERGED else f"with status {status}"
                text.append(f"{len(group)} {what}, such as {group[0]['model']}: {group[0]['reason']}")
        return text


def selection_of(
    fits: Sequence[Record | None],
    errors: list[str | None],
    criterion: str,
    scores: dict[str, list[Score]],
    candidates: Candidates,
) -> Selection:
    return Selection([fit and as_fit(fit) for fit in fits], errors, criterion, scores, candidates)


def with_winner(choice: Selection) -> Selection:
    """The selection, after raising if there is no winner and warning if the winner is in doubt."""
    first = choice.records()[0]
    if first[choice.criterion] is None:
        verb = "scored" if any(choice.fits) else "fitted"
        raise ValueError(f"No candidate could be {verb}. {first['model']}: {first['reason']}")
    best, size = choice.best, first["n_components"] or math.inf
    larger = [fit for fit in choice.fits if fit and getattr(fit.model, "n_components", 0) > size]
    warn_unless_converged(best, stacklevel=4)
    if best.converged and larger and all(fit.status == Status.COLLAPSED for fit in larger):
        # One wild row can do that, and it leaves a poor winner that looks sound.
        message = f"{best.name} won, but every larger candidate collapsed. {larger[0].name}: {larger[0].message}"
        warnings.warn(message, FitWarning, stacklevel=3)
    return choice


def _number(name: str, value: float | None) -> str:
    return "" if value is None else f"{value:.{4 if name == 'silhouette' else 2}f}"
