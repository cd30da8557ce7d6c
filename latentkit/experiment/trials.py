"""The fits of one trial, and their rows of the results."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from latentkit.checks import is_outside_fault, sentences
from latentkit.experiment import baselines, scoring
from latentkit.experiment.parts import cause
from latentkit.experiment.plan import Plan, Trial
from latentkit.experiment.store import Store
from latentkit.progress import Progress
from latentkit.result import Fit
from latentkit.selection.criteria import Score
from latentkit.selection.ranking import Selection
from latentkit.selection.select import fit_candidates
from latentkit.threads import parallel_map

Row = dict[str, Any]


@dataclass
class Work:
    """What `store` holds is not done again. `done` is told of each fit."""

    plan: Plan
    trial: Trial
    store: Store
    done: Callable[[], None] = lambda: None
    seconds: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.supply = self.plan.supplies[self.trial.data]
        self.table = self.supply.table(self.trial.seed)

    def select(self, progress: Progress) -> Selection:
        config, ids, judge = self.plan.config, self.trial.ids, self.plan.judge(self.trial, self.table)
        staged = config.search == "leaders"

        def fit_one(i: int, quick: bool) -> Fit:
            def fresh() -> Fit:
                start = time.perf_counter()
                try:
                    return judge.fit(i, quick, self.store.checkpoint(f"{ids[i]}-{quick}") if judge.streams else None)
                except Exception as error:
                    if is_outside_fault(error):
                        raise
                    raise ValueError(cause(error)) from error
                finally:
                    self.seconds[i] = self.seconds.get(i, 0) + time.perf_counter() - start
                    self.done()

            return self.store.fit(ids[i], judge.models[i], fresh, ("quick" if quick else "full") if staged else None)

        fits, errors = fit_candidates(judge, config.criteria if staged else [], progress, fit_one)
        for number, fit in zip(ids, fits, strict=True):
            if fit and staged:
                self.store.keep(number, fit)

        def held_out(i: int) -> Score:
            """One candidate at a time, since its folds are fits that should not be lost either."""
            alone = [fit if j == i else None for j, fit in enumerate(fits)]
            return Score(*self.store.record(f"cv-{ids[i]}", lambda: judge.scores("cv", alone, progress)[i]))

        scores = {
            name: parallel_map(held_out, range(len(fits))) if name == "cv" else judge.scores(name, fits, progress)
            for name in config.criteria
        }
        return Selection(fits, errors, config.criteria[0], scores, judge)

    def rows(self, choice: Selection | None = None) -> list[Row]:
        """Each also has the seconds that its fit took just now, and its history."""
        plan, trial, labels = self.plan, self.trial, self.supply.truth(self.table)
        rows = self._of_baselines(labels) if trial.settings is None else self._of_models(choice, labels)
        head = {"data": plan.data_names[trial.data], "seed": trial.seed, "settings": None}
        swept, variants = plan.swept["data"][trial.data], plan.swept["model"][len(plan.models) :]
        if trial.settings is not None:
            head["settings"] = plan.settings_names[trial.settings]
            swept, variants = swept | plan.swept["fit"][trial.settings], plan.swept["model"]
        return [
            {"fit": number, **head, **row, **swept, **variants[i], "seconds": self.seconds.get(i)}
            for i, (number, row) in enumerate(zip(trial.ids, rows, strict=True))
        ]

    def _of_models(self, choice: Selection | None, labels: Any) -> list[Row]:
        choice, rows = choice or self.select(Progress(False)), []
        records, simulator = dict(zip(choice.ranking, choice.records(), strict=True)), self.supply.simulator
        for i, fit in enumerate(choice.fits):
            rows.append(row := records[i] | {"model": self.plan.model_names[i]})
            if fit is not None:
                row |= {"objective": fit.objective, "n_passes": fit.n_passes, "history": fit.history.tolist()}
                row["search_passes"] = fit.search and fit.search.n_passes
                row["reason"] = row["reason"] or fit.message.partition(". ")[2]
                try:
                    found = scoring.against_truth(fit, choice.judge.datasets[i], labels, simulator and simulator.truth)
                    row |= found | {"reason": sentences(row["reason"], found.get("reason"))}
                except Exception as error:
                    row["reason"] = f"{row['reason']} Not compared with the truth: {cause(error)}".strip()
        return rows

    def _of_baselines(self, labels: Any) -> list[Row]:
        data, seed, rows = self.plan.points(self.trial, self.table), self.trial.seed, []
        for i, clusterer in enumerate(self.plan.baselines):
            row, start = (
                {"model": self.plan.baseline_names[i], "n_components": getattr(clusterer, "n_clusters", None)},
                time.perf_counter(),
            )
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
            self.done()
        return rows
