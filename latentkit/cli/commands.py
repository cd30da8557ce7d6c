"""The `latentkit` command. Nothing heavy is imported until a command runs."""

import contextlib
import gc
import importlib.util
import io
import itertools
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Annotated, Any, Literal

from cyclopts import App, Parameter

import latentkit as lk
from latentkit._util.typesetting import printable
from latentkit._util.writing import is_special, write_csv

app = App(name="latentkit", help="Fit latent-variable models to tables.", version=lk.__version__)

Names = Annotated[list[str] | None, Parameter(consume_multiple=True, negative="")]
Switch = Annotated[bool, Parameter(negative="")]


@Parameter(name="*", group="Reading the file")
@dataclass(frozen=True)
class Reading:
    delimiter: str | None = None
    "The character between fields. By default a comma, semicolon, tab, bar or spaces, whichever splits the lines."
    decimal: Literal[".", ","] | None = None
    "The decimal mark. Needed only when the numbers could be read either way, as 1,234 can."
    thousands: str | None = None
    "The mark between thousands. Needed only when the numbers could be read either way."
    missing: Names = None
    "Further marks for a missing value, such as ? or -999."
    encoding: str | None = None
    "The file's encoding, such as cp1252. By default it is detected."
    skip: int | None = None
    "Lines above the header. By default any title and comments."
    footer: int | None = None
    "Lines below the rows, such as totals and notes. With 0, rows that look like totals are kept."
    header: bool | None = None
    "Whether the first line names the columns. Needed only when it looks like the other lines."
    header_rows: int | None = None
    "The rows that the header takes, as in a survey's export. The first gives the names."
    quotes: bool | None = None
    "Whether quotation marks enclose cells, or are ordinary characters. Needed only when they seem to join lines."
    sheet: str | None = None
    "The sheet of an xlsx file that has several."
    text: Names = None
    "Columns that stay as they were written, such as ids like 007 or the label NA."
    keep_order: Annotated[bool | None, Parameter(negative="")] = None
    "Take the rows as steps in the order given, whatever their dates say."
    keep_codes: Annotated[bool | None, Parameter(negative="")] = None
    "Treat outlying, repeated values such as -99 as real, and not as codes for missing values."

    def options(self) -> dict[str, Any]:
        """The keywords for `read_table`."""
        return {name: value for name, value in asdict(self).items() if value is not None and name != "keep_codes"}


@Parameter(name="*", group="Output")
@dataclass(frozen=True)
class Output:
    out: Path | None = None
    "A CSV file to write instead of printing."
    overwrite: Switch = False
    "Replace that file if it exists."

    def target(self, *inputs: Path) -> Path | IO[str]:
        if self.out is None:
            if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
                sys.stdout.reconfigure(encoding="utf-8")  # as in a file, whatever the console's encoding lacks
            return sys.stdout
        if self.out.suffix.lower() not in (".csv", ".txt", ""):
            raise ValueError(f"The output is CSV, so --out should end in .csv; got {self.out}.")
        _protect(self.out, inputs, self.overwrite)
        return self.out


@app.command
def fit(
    file: Path,
    /,
    *,
    model: Literal["mixture", "hmm", "experts", "factor", "kmeans", "soft-kmeans"] = "mixture",
    family: Names = None,
    columns: Names = None,
    target: Names = None,
    gate: Names = None,
    lags: int = 0,
    trials: str | None = None,
    offset: str | None = None,
    groups: str | None = None,
    components: Names = None,
    covariance: Names = None,
    df: float | None = None,
    left_to_right: Switch = False,
    stationary: Switch = False,
    noise: Literal["diagonal", "isotropic"] | None = None,
    rotation: Literal["varimax", "promax", "oblimin"] | None = None,
    n_obs: int | None = None,
    stiffness: float | None = None,
    criterion: Names = None,
    labels: str | None = None,
    fixed: str | None = None,
    prior: Switch = False,
    outliers: Switch = False,
    init: str | None = None,
    weights: str | None = None,
    survey_weights: str | None = None,
    errors: Literal["information", "sandwich", "bootstrap", "parametric"] | None = None,
    n_starts: int | None = None,
    max_passes: int = 10_000,
    tol: float | None = None,
    seed: int = 0,
    dtype: Literal["float64", "float32"] = "float64",
    stream: bool | None = None,
    scheduler: str | None = None,
    out: Path | None = None,
    overwrite: Switch = False,
    as_json: Annotated[bool, Parameter(name="--json", negative="")] = False,
    reading: Reading | None = None,
) -> None:
    """Fit mixtures, HMMs, experts, factors or K-means to a table, rank them and describe the best.

    Args:
        file: A CSV, TSV, xlsx, Parquet, npy, Stata, SPSS or SAS file, or a folder of files with the same columns.
        model: The kind of model.
        family: gaussian (the default), student-t, poisson, bernoulli, categorical, gamma or von-mises. For mixed
            columns, pairs such as height+weight=gaussian eyes=categorical.
        columns: The columns to model. By default all columns that suit the family, except ids, row counters and clocks.
            With a target, these are its covariates.
        target: The columns to predict from the others, by a linear, Poisson or logistic regression in each component.
        gate: The covariates of the gate. By default, for experts all of them, and for an HMM none.
        lags: Earlier values of the target to use as covariates.
        trials: A column with the number of trials behind a bernoulli target's counts.
        offset: A column with the log of a poisson target's exposure.
        groups: A column that tells sequences apart. Without it, an HMM takes the file as one sequence.
        components: The numbers to try: 3, a list 2,4,8 or a range. By default 1:9 for plain mixtures and K-means,
            and otherwise 1:5.
        covariance: The structures to try: full, tied, diag, spherical or three-letter codes. By default all 14 for a
            Gaussian mixture, and otherwise full.
        df: The degrees of freedom of student-t. By default they are estimated.
        left_to_right: Forbid an HMM to return to an earlier state.
        stationary: Start an HMM's sequences from its stationary distribution.
        noise: The noise in factor analysis: diagonal (the default), or isotropic for probabilistic PCA.
        rotation: How to rotate the factors.
        n_obs: Says that the file is a covariance or correlation matrix of this many rows.
        stiffness: The stiffness of soft K-means. By default it is estimated.
        criterion: bic (the default), icl, aic, silhouette or cv. With several, all are shown and the first ranks.
        labels: A column with the known class of some rows, and empty cells for the others.
        fixed: Estimates to hold, as JSON, with null for free entries: '{"means": [[0], [null]]}'.
        prior: Use conjugate priors that are scaled to the data.
        outliers: Give a mixture a uniform component for outliers.
        init: One kind of start, such as kmeans++ or ward. By default the kinds vary.
        weights: A column of weights that count repeats.
        survey_weights: A column of sampling weights.
        errors: Show standard errors for the chosen model, by this method. The bootstraps also give intervals.
        n_starts: Starts for each candidate. By default it suits the data's size.
        max_passes: The most passes in a run.
        tol: Stop when the log-likelihood is estimated to be this near its limit.
        seed: The same seed on the same machine gives the same result.
        dtype: The precision of the passes over the data.
        stream: Read the data anew in every pass, to save memory. By default only a folder or a file over 512 MB.
        scheduler: The address or the scheduler file of a Dask cluster to spread the fits over.
        out: A folder for the chosen model, its predictions, the ranking and a report.
        overwrite: Replace a run that is in that folder.
        as_json: Print the chosen model as one JSON object.
        reading: How the file is written.
    """
    from latentkit.cli.grid import Grid
    from latentkit.data.columns import ColumnKind, choose_columns, respelled
    from latentkit.experiment.config import Config, Data, Settings
    from latentkit.experiment.contents import MODEL
    from latentkit.experiment.plan import Plan
    from latentkit.experiment.running import choose
    from latentkit.experiment.sources import TableCache, roles

    _set_up_jax()
    file = file.resolve() if file.is_dir() else file
    extras = {name: column for name, column in (("trials", trials), ("offset", offset)) if column} or None
    data = Data(file=file.name, extras=extras, groups=groups, weights=weights, labels=labels, n_obs=n_obs)
    data = replace(data, stream=stream, survey_weights=survey_weights, **asdict(reading or Reading()))
    cache = TableCache()
    table, _ = cache.read(file, data)
    named, targets, gated = (_split(each, list(table.columns)) for each in (columns, target, gate))
    table = respelled(table, [*named, *targets, *gated, *roles(data)])
    taken = roles(data) | dict.fromkeys(targets, "")
    uses = choose_columns(table, named, taken, ColumnKind.COVARIATES, None)[0] if targets else []
    data = replace(data, columns=targets or named or None, covariates=list(dict.fromkeys([*uses, *gated])) or None)
    grid = Grid(
        model,
        _split(family),
        _split(covariance),
        df=df,
        left_to_right=left_to_right,
        stationary=stationary,
        stiffness=stiffness,
        regression=bool(targets),
        lags=lags,
        gate=tuple(gated),
    )
    grid = replace(
        grid, uses=tuple(uses) if targets and gated else None, noise=noise, rotation=rotation, outliers=outliers
    )
    settings = Settings(
        init=init,
        fixed=_estimates(fixed),
        prior=prior or None,
        n_starts=n_starts,
        max_passes=max_passes,
        tol=tol,
        dtype=dtype,
    )
    config = Config(
        data=[data],
        models=grid.models(",".join(components or ())),
        fit=[settings],
        seeds=[seed],
        criteria=_split(criterion) or ["bic"],
        search="leaders",
        title=file.name,
        errors=errors,
        root=str(file.absolute().parent),
    )
    plan = Plan(config, cache)
    if out is not None:
        _protect(out / MODEL, [], overwrite)
    with _connected(scheduler):
        choice = choose(plan, out, overwrite)
    source = plan.sources[0]
    left_out = {name: why for name, why in source.left_out.items() if why != "covariate"}
    found = plan.errors(0, choice.best)
    if as_json:
        from latentkit.experiment.outputs import record

        print(json.dumps(record(choice, left_out, found), allow_nan=False))
        return
    given = f", given {', '.join(data.covariates)}" if data.covariates else ""
    _say(f"Columns used: {', '.join(source.columns)}{given}")
    if left_out:
        _say("Columns left out: " + ", ".join(f"{name} ({why})" for name, why in left_out.items()))
    summary = choice.best.summary(found)
    _say(f"\n{choice}\n\n{summary}")
    if out:
        _say(f"\nSaved in {out}. Report: {out / 'report.html'}")


def _say(text: object, file: IO[str] | None = None) -> None:
    """Print text with its control characters made harmless, since it may hold column names from any file."""
    print(printable(str(text)), file=file)


def _estimates(text: str | None) -> dict[str, Any] | None:
    """Parse `--fixed`. Each null that is outside a quoted string becomes NaN."""
    try:
        found = None if text is None else json.loads(re.sub(r'\bnull\b(?=[^"]*(?:"[^"]*"[^"]*)*$)', "NaN", text))
    except ValueError as error:
        raise ValueError(f"--fixed is not JSON: {error}.") from None
    if not isinstance(found, dict | None):
        raise ValueError("""--fixed takes an object, such as '{"means": [[0], [null]]}'.""")
    return found


def _connected(scheduler: str | None) -> contextlib.AbstractContextManager[object]:
    if scheduler is None:
        return contextlib.nullcontext()
    if importlib.util.find_spec("distributed") is None:
        raise ValueError("--scheduler needs Dask. Install this project with its cluster extra.")
    from distributed import Client

    if "://" not in scheduler and not Path(scheduler).is_file():
        raise ValueError(f"--scheduler takes an address, such as tcp://127.0.0.1:8786, or a file; got {scheduler!r}.")
    return Client(scheduler) if "://" in scheduler else Client(scheduler_file=scheduler)


@app.command
def run(
    config: Path,
    /,
    *,
    out: Path | None = None,
    overwrite: Switch = False,
    report: bool = True,
    scheduler: str | None = None,
) -> None:
    """Run the experiment in a TOML config. The same command resumes one that was interrupted.

    Args:
        config: The config.
        out: The folder for the results. By default runs/ and the config's name.
        overwrite: Replace a run that is in that folder.
        report: Write report.html.
        scheduler: The address or the scheduler file of a Dask cluster to spread the fits over.
    """
    _set_up_jax()
    with _connected(scheduler):
        done = lk.run(config, out, overwrite=overwrite, report=report)
    print(done)
    if (done.table["status"] == "failed").all():
        raise ValueError("Every fit failed.")


@app.command
def reproduce(
    folder: Path, /, *, root: Path | None = None, out: Path | None = None, tolerance: float | None = None
) -> None:
    """Run a stored experiment again and compare. The exit status is 1 if anything differs.

    This runs the plug-in code that the experiment names.

    Args:
        folder: The folder of a finished run.
        root: The folder of the original config, if the data and the plug-ins have moved.
        out: A folder in which to keep the new run.
        tolerance: The relative tolerance for likelihoods. By default 0 on the same machine, and elsewhere 1e-6.
    """
    _set_up_jax()
    outcome = lk.reproduce(folder, root=root, out=out, tolerance=tolerance)
    _say(outcome)
    if not outcome:
        sys.exit(1)


@app.command
def predict(
    model: Path,
    file: Path,
    /,
    *,
    columns: Names = None,
    groups: str | None = None,
    stream: bool | None = None,
    output: Output | None = None,
    reading: Reading | None = None,
) -> None:
    """Print as CSV each row's component or state and its posterior probabilities, or its factor scores.

    A regression also gives each row's mean and variance, and those alone if the file lacks the target.

    Args:
        model: A saved model.
        file: The table.
        columns: The columns to use. By default those that the model was fitted to, matched by name.
        groups: A column that tells sequences apart. By default the one that the model was fitted with.
        stream: Read the file a piece at a time. By default only a folder or a file over 512 MB.
        output: Where to write.
        reading: How the file is written.
    """
    from latentkit.experiment import outputs
    from latentkit.results.record import input_columns

    _set_up_jax()
    target = (output or Output()).target(model, file)
    fitted = lk.load(model)
    reading = reading or Reading()
    files = outputs.scanned(fitted, file, reading.options(), groups, columns or ())
    tables = outputs.tables(fitted, files, groups, files.large if stream is None else stream)
    first = next(tables)
    used = outputs.modelled(fitted, first, _split(columns, list(first.columns)), groups, file)
    others = [name for name in first if name not in (*used, *input_columns(fitted), groups or fitted.groups)]
    if used and others:
        _say(f"Columns used: {', '.join(used)}. Left out: {', '.join(others)}.", sys.stderr)
    if not reading.keep_codes:
        outputs.refuse_codes_in(fitted, first, used)
    write_csv(outputs.predictions(fitted, itertools.chain([first], tables), used, groups), target)


@app.command
def impute(
    model: Path,
    file: Path,
    /,
    *,
    labels: str | None = None,
    draw: Switch = False,
    seed: int | None = None,
    output: Output | None = None,
    reading: Reading | None = None,
) -> None:
    """Print the table as CSV, with each missing cell of the model's columns filled by its conditional mean.

    Args:
        model: A saved model.
        file: The table.
        labels: A column with the known class of some rows.
        draw: Draw the cells from their conditional distribution instead.
        seed: The seed for the draws; 0 by default.
        output: Where to write.
        reading: How the file is written.
    """
    from latentkit.experiment import outputs

    if seed is not None and not draw:
        raise ValueError("--seed is for --draw. Conditional means are not random.")
    _set_up_jax()
    target = (output or Output()).target(model, file)
    fitted = lk.load(model)
    reading = reading or Reading()
    files = outputs.scanned(fitted, file, reading.options(), None, [labels] if labels else ())
    filled, delimiter = outputs.imputed(fitted, files, labels, (seed or 0) if draw else None, bool(reading.keep_codes))
    write_csv(filled, target, delimiter, header=reading.header is not False)


def _split(names: Sequence[str] | None, whole: Sequence[str] = ()) -> list[str]:
    """Split names that are joined by commas. A name that is in `whole` keeps its commas."""
    return [part.strip() for name in names or () for part in ([name] if name in whole else name.split(",")) if part]


def _protect(path: Path, inputs: Sequence[Path], overwrite: bool) -> None:
    if path.is_dir() or path.parent.is_file():
        raise ValueError(f"Cannot write {path}: --out names a folder for fit, and otherwise a file.")
    for given in filter(Path.exists, inputs):
        if path.resolve().is_relative_to(given.resolve()) or (path.exists() and path.samefile(given)):
            raise ValueError(f"{path} is an input, or among them, so it cannot be the output. Choose another --out.")
    if path.exists() and not (overwrite or is_special(path)):
        raise ValueError(f"{path} exists. Choose another --out, or pass --overwrite.")


def _set_up_jax() -> None:
    """Cache compiled programs on disk and run them on the calling thread. The command line owns its process."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "latentkit")
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main() -> None:
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    warnings.formatwarning = lambda message, *_, **__: printable(f"warning: {message}\n")
    try:
        app()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    finally:
        gc.freeze()  # otherwise exiting would spend a fifth of a second collecting garbage
