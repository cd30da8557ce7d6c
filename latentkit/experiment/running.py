"""`run`: from a config to a folder of results."""

import itertools
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from latentkit import remote
from latentkit.experiment.contents import HISTORIES, MODEL, PREDICTIONS, REPORT, RESULTS, RunFolder
from latentkit.experiment.folder import claimed
from latentkit.experiment.plan import Plan, Trial
from latentkit.experiment.results import Run, result_tables
from latentkit.experiment.store import Store
from latentkit.experiment.trials import Row, Work
from latentkit.progress import Progress
from latentkit.selection.ranking import Selection
from latentkit.writing import write_csv


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    report: bool = True,
    progress: bool | None = None,
) -> Run:
    """Run an experiment, given as a TOML file or as a dict, and write its results to the folder `out`.

    By default that is `runs/` and the file's name. A run that was interrupted there is resumed. A different run is an
    error, unless `overwrite` replaces it.
    """
    from latentkit.experiment.loading import load

    file = None if isinstance(config, Mapping) else Path(config)
    plan = Plan(load(config))
    plan.check()
    folder = Path("runs", file.stem if file else "experiment") if out is None else Path(out)
    with claimed(folder, plan, overwrite, [REPORT] * report, file) as place:
        done = complete(plan, place, report, progress)
        if overwrite and place.path != folder and (done.table["status"] == "failed").all():
            raise ValueError(f"Every fit failed, so the run in {folder} is kept. {done.table['reason'].iloc[0]}")
    return Run(folder)


def choose(plan: Plan, out: Path | None, overwrite: bool) -> Selection:
    """The plan's one trial. With a folder, also all that `run` writes, and the chosen model with its predictions."""
    (trial,) = plan.trials()
    if out is None:
        with Progress(None) as progress:
            return Work(plan, trial, Store()).select(progress).vetted()
    plan.check()
    with claimed(out, plan, overwrite, [REPORT, PREDICTIONS, MODEL]) as place:
        work = Work(plan, trial, Store(place))
        with Progress(None) as progress:
            choice = work.select(progress).vetted()
        work.store.record(_trial_key(trial), lambda: work.rows(choice))
        complete(plan, place, True, False)
        if work.supply.settings.n_obs is None:
            place.add(PREDICTIONS, lambda path: write_csv(work.supply.predictions(choice.best, work.table), path))
        place.add(MODEL, choice.best.save)
    return choice


def complete(plan: Plan, place: RunFolder, report: bool, progress: bool | None) -> Run:
    """Do what the folder lacks."""
    if not place.manifest["finished"] or not all(map(place.has, (RESULTS, HISTORIES))):
        for name, table in result_tables(_rows(plan, Store(place), progress), plan.config.criteria[0]).items():
            place.add(name, partial(write_csv, table))
        place.record(finished=True)
    done = Run(place.path)
    if report and not place.has(REPORT):
        from latentkit.experiment.page import write_report

        place.add(REPORT, partial(write_report, done, plan))
    return done


def _trial_key(trial: Trial) -> str:
    return f"trial-{trial.ids[0]}"


def _rows(plan: Plan, store: Store, show: bool | None) -> list[Row]:
    count = itertools.count(1)
    with Progress(show) as progress:

        def done() -> None:
            progress("fitting", min(next(count), plan.size), plan.size)

        def rows(trial: Trial) -> list[Row]:
            return store.record(_trial_key(trial), lambda: Work(plan, trial, store, done).rows())

        trials, client = list(plan.trials()), remote.current_client()
        # Alone, the threads share the candidates of one trial. A cluster has room for several trials.
        found = map(rows, trials) if client is None else remote.spread(rows, trials, client, len(trials[0].ids))
        return list(itertools.chain(*found))
