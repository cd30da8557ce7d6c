"""`run`: from a config to a folder of results."""

import itertools
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from latentkit._util.progress import Progress
from latentkit._util.writing import write_csv
from latentkit.api.selection import Selection, with_winner
from latentkit.execution import remote
from latentkit.experiment.contents import HISTORIES, MODEL, PREDICTIONS, REPORT, RESULTS, RunFolder
from latentkit.experiment.folder import claimed
from latentkit.experiment.plan import Plan, Trial
from latentkit.experiment.results import Run, result_tables
from latentkit.experiment.store import Store
from latentkit.experiment.trials import Row, TrialRunner


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    report: bool = True,
    progress: bool | None = None,
) -> Run:
    """Fit every combination of data, settings, model and seed in a config, and write the results to a folder.

    The config and its data are checked before any fit starts. The same call resumes a run that was interrupted, and
    leaves a finished one as it is. A fit that fails is recorded in the table and does not end the run.

    Args:
        config: the path of a TOML file, or the same contents as a dict. It needs `data`, and `models` or `baselines`.
            A list, or a range such as "1:6", stands for each of its values in turn. Paths are relative to the file
            or, in a dict, to the working directory.
        out: the folder for the results. By default `runs/` and the file's name, or `runs/experiment` for a dict.
        overwrite: replace a run that is in that folder, once the new one has ended well.
        report: also write `report.html`.
        progress: show a progress bar. By default, only on long work in a terminal or a notebook.

    Returns:
        The `Run`, whose `table` has one row per fit.

    Raises:
        ValueError: if the config or its data is not valid, or if the folder holds a different run.

    Example:
        >>> truth = {"name": "Mixture", "family": "Poisson", "n_components": 2}
        >>> estimates = {"proportions": [0.5, 0.5], "rates": [[1], [20]]}
        >>> config = {
        ...     "data": {"simulate": {"model": truth, "estimates": estimates, "n": 100}},
        ...     "models": {"name": "Mixture", "family": "Poisson", "n_components": "1:2"},
        ...     "fit": {"n_starts": 1},
        ... }
        >>> run = lk.run(config, "counts", report=False)
        >>> run.table["n_components"].tolist()  # the best by BIC comes first
        [2, 1]
    """
    from latentkit.experiment.loading import load

    file = None if isinstance(config, Mapping) else Path(config)
    plan = Plan(load(config))
    plan.check()
    folder = Path("runs", file.stem if file else "experiment") if out is None else Path(out)
    with claimed(folder, plan, overwrite, [REPORT] if report else [], file) as run_folder:
        done = complete(plan, run_folder, report, progress)
        if overwrite and run_folder.path != folder and (done.table["status"] == "failed").all():
            raise ValueError(f"Every fit failed, so the run in {folder} is kept. {done.table['reason'].iloc[0]}")
    return Run(folder)


def choose(plan: Plan, out: Path | None, overwrite: bool) -> Selection:
    """Fit the plan's only trial and rank its models, for `latentkit fit`.

    With a folder `out`, also write everything that `run` writes, and the chosen model and its predictions.
    """
    (trial,) = plan.trials()
    if out is None:
        with Progress(None) as progress:
            return with_winner(TrialRunner(plan, trial, Store()).select(progress))
    plan.check()
    with claimed(out, plan, overwrite, [REPORT, PREDICTIONS, MODEL]) as run_folder:
        runner = TrialRunner(plan, trial, Store(run_folder))
        with Progress(None) as progress:
            choice = with_winner(runner.select(progress))
        runner.store.record(_trial_key(trial), lambda: runner.rows(choice))
        complete(plan, run_folder, True, False)
        if runner.source.settings.n_obs is None:
            run_folder.add(
                PREDICTIONS, lambda path: write_csv(runner.source.predictions(choice.best, runner.table), path)
            )
        run_folder.add(MODEL, choice.best.save)
    return choice


def complete(plan: Plan, run_folder: RunFolder, report: bool, progress: bool | None) -> Run:
    """Run the fits and write the files that the folder still lacks."""
    if not run_folder.manifest["finished"] or not all(map(run_folder.has, (RESULTS, HISTORIES))):
        for name, table in result_tables(_rows(plan, Store(run_folder), progress), plan.config.criteria[0]).items():
            run_folder.add(name, partial(write_csv, table))
        run_folder.record(finished=True)
    done = Run(run_folder.path)
    if report and not run_folder.has(REPORT):
        from latentkit.experiment.page import write_report

        run_folder.add(REPORT, partial(write_report, done, plan))
    return done


def _trial_key(trial: Trial) -> str:
    return f"trial-{trial.ids[0]}"


def _rows(plan: Plan, store: Store, show: bool | None) -> list[Row]:
    count = itertools.count(1)
    with Progress(show) as progress:

        def done() -> None:
            progress("fitting", min(next(count), plan.size), plan.size)

        def rows(trial: Trial) -> list[Row]:
            return store.record(_trial_key(trial), lambda: TrialRunner(plan, trial, store, done).rows())

        trials, client = list(plan.trials()), remote.current_client()
        # On one machine the threads share the candidates of one trial. A cluster has room for several trials at once.
        found = map(rows, trials) if client is None else remote.spread(rows, trials, client, len(trials[0].ids))
        return list(itertools.chain(*found))
