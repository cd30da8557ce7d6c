"""`reproduce`: run a stored experiment again and compare."""

import contextlib
import itertools
import numbers
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latentkit.api.fitting import load as load_fit
from latentkit.data.tables import Frame
from latentkit.experiment import manifest
from latentkit.experiment.contents import MODEL, PREDICTIONS, REPORT, RunFolder, fit_name, fit_names
from latentkit.experiment.folder import claimed
from latentkit.experiment.loading import load
from latentkit.experiment.plan import Plan
from latentkit.experiment.registry import digest
from latentkit.experiment.results import Run, open_run
from latentkit.experiment.running import complete
from latentkit.results.saving import facts

# The relative tolerance for likelihoods on another machine. Its square root applies to all other numbers.
TOLERANCES = {"float64": 1e-6, "float32": 1e-4}
LIKELIHOODS = "log_likelihood", "objective", "bic", "aic"
INCIDENTAL = "n_passes", "search_passes", "reason", "rank"  # rounding may change these without changing any answer
MAX_SHOWN = 20  # differences


@dataclass(frozen=True, repr=False)
class Reproduction:
    """The outcome of `reproduce`. It is true if nothing differs.

    Attributes:
        differences: one line for each difference in the inputs or the results.
        tolerance: the relative tolerance that was used, where 0 means identical bits.
        setting: how the versions and the platform differ from those of the stored run.
    """

    differences: list[str]
    tolerance: float  # 0 for identical bits
    setting: list[str]  # how the versions and the platform differ

    def __bool__(self) -> bool:
        return not self.differences

    def __repr__(self) -> str:
        within = f"within a relative tolerance of {self.tolerance:g}" if self.tolerance else "identical"
        lines = [f"Reproduced: the results are {within}." if self else "Not reproduced:"]
        lines += [f"  {each}" for each in self.differences[:MAX_SHOWN]]
        if len(self.differences) > MAX_SHOWN:
            lines.append(f"  ... and {len(self.differences) - MAX_SHOWN:,} more")
        if self.setting:
            lines.append(f"The machine or the software differs: {'; '.join(self.setting)}.")
        return "\n".join(lines)


def reproduce(
    folder: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    progress: bool | None = None,
) -> Reproduction:
    """Run a stored experiment again, and compare its table and every estimate with the stored ones.

    Nothing in `folder` is changed. Any plug-in code that the experiment names is run.

    Args:
        folder: the folder of a finished run.
        root: the folder in which the original config now is, if the data and the plug-ins have moved.
        out: a folder in which to keep the new run. By default it is made in a temporary folder and discarded.
        tolerance: the relative tolerance for likelihoods. Its square root applies to other scores and to estimates.
            By default it is 0 on the same machine with the same versions, and otherwise 1e-6 (1e-4 in float32).
        progress: show a progress bar. By default, only on long work in a terminal or a notebook.

    Returns:
        An outcome that is true if nothing differs, and that prints as a verdict. Its `differences` are a list of
        lines, its `tolerance` is the one used, and its `setting` lists how the versions and the platform differ.

    Example:
        >>> truth = {"name": "Mixture", "family": "Poisson", "n_components": 2}
        >>> estimates = {"proportions": [0.5, 0.5], "rates": [[1], [20]]}
        >>> data = {"simulate": {"model": truth, "estimates": estimates, "n": 100}}
        >>> run = lk.run({"data": data, "models": truth, "fit": {"n_starts": 1}}, "original", report=False)
        >>> lk.reproduce("original")
        Reproduced: the results are identical.
    """
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < 1):
        raise ValueError(f"tolerance must be a number from 0 to 1, got {tolerance!r}.")
    old = open_run(folder)
    stored = {name: value for name, value in old.config.items() if name != "root"}
    if manifest.fingerprint(manifest.settings(stored)) != old.manifest["config_sha256"]:
        return Reproduction([f"{manifest.CONFIG} has been edited since the run."], 0, [])
    config = load(old.config, old.folder) if root is None else load(stored, Path(root))
    if changed := list(_changed_inputs(old.manifest, Path(config.root))):
        return Reproduction(changed, 0, [])
    plan = Plan(config)
    with contextlib.ExitStack() as stack:
        target = Path(stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out)
        if (target / manifest.MANIFEST).exists():
            raise ValueError(f"{target} holds a run already, and nothing would be run again. Choose another --out.")
        with claimed(target, plan, False, [] if out is None else [REPORT]) as run_folder:
            new = complete(plan, run_folder, out is not None, progress)
        setting = manifest.changes_in(old.manifest, new.manifest, "versions", "platform")
        if tolerance is None:
            tolerance = max(TOLERANCES[each.dtype] for each in config.fit) if setting else 0.0
        found = [
            *_compare_tables(old, new, tolerance),
            *_compare_fits(old, new, tolerance),
            *_compare_choice(old, plan),
        ]
        return Reproduction(found, tolerance, setting)


def _changed_inputs(record: manifest.Manifest, root: Path) -> Iterator[str]:
    """Yield a line for each data file or plug-in that is missing or has changed. No plug-in is loaded."""
    for name, was in manifest.file_hashes(record).items():
        if not (root / name).exists():
            yield f"{root / name} is missing. If the files have moved, give the config's folder as --root."
        elif (now := digest(root / name)) != was:
            yield manifest.file_change(name, was, now)


def _compare_tables(old: Run, new: Run, tolerance: float) -> Iterator[str]:
    before, after = old.table.sort_index(), new.table.sort_index()
    if not before.index.equals(after.index):
        yield f"results.csv had {len(before):,} fits and has {len(after):,}, or other numbers for them"
        return
    for name in before.columns.union(after.columns, sort=False):
        if name not in before or name not in after:
            if not tolerance or name not in after:  # a later release may add columns
                yield f"the column {name!r} is in only one of the two tables"
        elif not (tolerance and name in INCIDENTAL):
            limit = tolerance if name in LIKELIHOODS else tolerance**0.5
            for number, was, now in zip(before.index, before[name], after[name], strict=True):
                if not _close(was, now, limit, before["n_obs"][number] if name in LIKELIHOODS else 1):
                    yield f"fit {number}, {after['model'][number]}: {name} was {was} and is {now}"
    if not tolerance and not old.histories.equals(new.histories):
        yield "histories.csv differs"


def _close(was: Any, now: Any, limit: float, min_scale: float) -> bool:
    if pd.isna(was) or pd.isna(now):
        return pd.isna(was) and pd.isna(now)
    both_floats = isinstance(was, float) and isinstance(now, float)
    return was == now or (both_floats and abs(was - now) <= limit * max(abs(was), min_scale))


def _compare_fits(old: Run, new: Run, tolerance: float) -> Iterator[str]:
    """Yield the differences between saved fits. Each estimate's tolerance is relative to its largest entry."""
    for name in fit_names(new.folder, new.manifest["n_fits"]):
        try:
            before, after = _arrays(old.folder / name), _arrays(new.folder / name)
        except Exception as error:
            yield f"{name} cannot be read: {error}"
            continue
        for key, now in after.items():
            was = before.get(key, np.empty(0))
            if was.shape != now.shape:
                yield f"{name}: {key} had the shape {was.shape} and has {now.shape}"
                continue
            gap = np.abs(was - now).max(initial=0)
            if not gap <= tolerance**0.5 * np.abs(was).max(initial=0):  # a gap of NaN is a difference too
                yield f"{name}: {key} differs by up to {gap:.3g}"


def _compare_choice(run: Run, plan: Plan) -> Iterator[str]:
    """Check that the model and the predictions that `latentkit fit` adds follow from the run's best fit."""
    model, predictions = run.folder / MODEL, run.folder / PREDICTIONS
    source = plan.sources[0]
    if not (RunFolder(run.folder, run.manifest).has(MODEL) and (run.folder / fit_name(run.table.index[0])).exists()):
        return
    try:
        best, chosen = run.fit(run.table.index[0]), load_fit(model)
        if manifest.fingerprint([facts(best), repr(best)]) != manifest.fingerprint([facts(chosen), repr(chosen)]):
            yield f"{MODEL} is not the run's best fit"
        if predictions.exists() and not _agree(predictions, source.predictions(best, source.table(0))):
            yield f"{PREDICTIONS} is not what the run's best fit predicts"
    except ValueError as error:
        yield f"{MODEL} or {PREDICTIONS} cannot be read: {error}"


def _agree(path: Path, tables: Iterator[Frame]) -> bool:
    """Whether the CSV file holds the rows of `tables`, up to rounding, and no further rows."""
    with pd.read_csv(path, iterator=True) as reader:
        for wanted in itertools.chain(tables, [None]):
            try:
                found = reader.get_chunk(1 if wanted is None else len(wanted))
            except StopIteration:
                return wanted is None
            if wanted is None or found.shape != wanted.shape:
                break
            values = (each.drop(columns="class", errors="ignore").astype(float) for each in (found, wanted))
            if not np.allclose(next(values), next(values), rtol=1e-3, atol=1e-5, equal_nan=True):
                break
    return False


def _arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        stored = np.load(file)
        if isinstance(stored, np.ndarray):
            return {"labels": stored}
        return {name.partition("/")[2]: stored[name] for name in stored if name.startswith("estimates/")}
