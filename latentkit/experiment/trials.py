"""The fits of one trial, and their rows of the results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latentkit._util.checks import is_outside_fault, sentences
from latentkit._util.progress import Progress
from latentkit._util.threads import parallel_map
from latentkit.api.selection import Selection, selection_of
from latentkit.data.dataset import Dataset
from latentkit.experiment import baselines, scoring
from latentkit.experiment.plan import Plan, Trial
from latentkit.experiment.registry import cause
from latentkit.experiment.store import Store
from latentkit.results.record import Record
from latentkit.selection.criteria import Score
from latentkit.selection.sweep import fit_candidates

Row = dict[str, Any]


@dataclass
class TrialRunner:
    """Runs the fits of one trial, except those that `store` already holds. `on_fit` is called after each."""

    plan: Plan
    trial: Trial
    store: Store
    on_fit: Callable[[], None] = lambda: None
    seconds: dict[int, float] = field(default_factory=dict)
    datasets: list[Dataset] = field(default_factory=list)  # the rows as each model read them, once they are fitted

    def __post_init__(self) -> None:
        self.source = self.plan.sources[self.trial.data]
        self.table = self.source.table(self.trial.seed)

    def select(self, progress: Progress) -> Selection:
        config, ids = self.plan.config, self.trial.ids
        candidates = self.plan.candidates(self.trial, self.table)
        staged = config.search == "leaders"

        def fit_one(i: int, quick: bool) -> Record:
            def fresh() -> Record:
                start = time.perf_counter()
                try:
                    checkpoint = self.store.checkpoint(f"{ids[i]}-{quick}") if candidates.streams else None
                    return candidates.fit(i, quick, checkpoint)
                except Exception as error:
                    if is_outside_fault(error):
                        raise
                    raise ValueError(cause(error)) from error
                finally:
                    self.seconds[i] = self.seconds.get(i, 0) + time.perf_counter() - start
                    self.on_fit()

            stage = "quick" if quick else "full"
            return self.store.fit(ids[i], candidates.models[i], fresh, stage if staged else None)

        fits, errors = fit_candidates(candidates, config.criteria if staged else [], progress, fit_one)
        for number, fit in zip(ids, fits, strict=True):
            if fit and staged:
                self.store.keep(number, fit)

        def held_out(i: int) -> Score:
            """Cross-validate one candidate and save its score, so that an interruption does not lose its folds."""
            alone = [fit if j == i else None for j, fit in enumerate(fits)]
            return Score(*self.store.record(f"cv-{ids[i]}", lambda: candidates.scores("cv", alone, progress)[i]))

        scores = {
            name: parallel_map(held_out, range(len(fits))) if name == "cv" else candidates.scores(name, fits, progress)
            for name in config.criteria
        }
        self.datasets = candidates.datasets
        return selection_of(fits, errors, config.criteria[0], scores, candidates)

    def rows(self, choice: Selection | None = None) -> list[Row]:
        """One row of results per fit. Each also holds the fit's history, and the seconds it took in this process."""
        plan, trial = self.plan, self.trial
        labels = self.source.truth(self.table)
        rows = self._of_baselines(labels) if trial.settings is None else self._of_models(choice, labels)
        head = {"data": plan.data_names[trial.data], "seed": trial.seed, "settings": None}
        swept = plan.swept["data"][trial.data]
        if trial.settings is None:
            variants = plan.swept["model"][len(plan.models) :]  # the baselines come after the models
        else:
            head["settings"] = plan.settings_names[trial.settings]
            swept = swept | plan.swept["fit"][trial.settings]
            variants = plan.swept["model"]
        return [
            {"fit": number, **head, **row, **swept, **variants[i], "seconds": self.seconds.get(i)}
            for i, (number, row) in enumerate(zip(trial.ids, rows, strict=True))
        ]

    def _of_models(self, choice: Selection | None, labels: np.ndarray | None) -> list[Row]:
        choice = choice or self.select(Progress(False))
        records = dict(zip(choice.ranking, choice.records(), strict=True))
        truth = self.source.simulator.truth if self.source.simulator else None
        rows = []
        for i, fit in enumerate(choice.fits):
            row = records[i] | {"model": self.plan.model_names[i]}
            rows.append(row)
            if fit is not None:
                row |= {"objective": fit.objective, "n_passes": fit.n_passes, "history": fit.history.tolist()}
                row["search_passes"] = fit.search.n_passes if fit.search else None
                row["reason"] = row["reason"] or fit.message.partition(". ")[2]
                try:
                    found = scoring.against_truth(fit, self.datasets[i], labels, truth)
                    row |= found | {"reason": sentences(row["reason"], found.get("reason"))}
                except Exception as error:
                    row["reason"] = f"{row['reason']} Not compared with the truth: {cause(error)}".strip()
        return rows

    def _of_baselines(self, labels: np.ndarray | None) -> list[Row]:
        data = self.plan.points(self.trial, self.table)
        seed = self.trial.seed
        rows = []
        for i, clusterer in enumerate(self.plan.baselines):
            row = {"model": self.plan.baseline_names[i], "n_components": getattr(clusterer, "n_clusters", None)}
            start = time.perf_counter()
            try:
                found = self.store.labels(
                    self.trial.ids[i], lambda each=clusterer: data.restore(baselines.labels(each, data, seed), -1)
                )
            except Exception as error:
                if is_outside_fault(error):
                    raise
                rows.append(row | {"status": "failed", "reason": cause(error)})
            else:
                self.seconds[i] = time.perf_counter() - start
                rows.append(row | {"status": "done", **scoring.of_baseline(data.gather(found), data, labels, seed)})
            self.on_fit()
        return rows
