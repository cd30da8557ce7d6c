"""The `latentkit` command. Nothing heavy is imported until a command runs."""

import json
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter

import latentkit as lk

if TYPE_CHECKING:
    import pandas as pd

app = App(name="latentkit", help="Fit latent-variable models to tables.", version=lk.__version__)

Names = Annotated[list[str] | None, Parameter(consume_multiple=True, negative="")]
Switch = Annotated[bool, Parameter(negative="")]


@Parameter(name="*", group="Reading the file")
@dataclass(frozen=True)
class Reading:
    delimiter: str | None = None
    "The character between fields. By default a comma, semicolon, tab or bar, whichever the header uses."
    decimal: Literal[".", ","] = "."
    "The decimal mark."
    encoding: str = "utf-8"
    "The file's encoding, such as cp1252 or utf-16."
    skip: int = 0
    "Lines above the header."
    header: bool | None = None
    "Whether the first line names the columns. Needed only when it is all numbers."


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
    init: str | None = None,
    weights: str | None = None,
    n_starts: int | None = None,
    max_passes: int | None = None,
    tol: float | None = None,
    seed: int = 0,
    dtype: Literal["float64", "float32"] = "float64",
    out: Path | None = None,
    overwrite: Switch = False,
    as_json: Annotated[bool, Parameter(name="--json", negative="")] = False,
    reading: Reading | None = None,
) -> None:
    """Fit mixtures, HMMs, experts, factors or K-means to a CSV or TSV file, rank them and describe the best.

    Args:
        file: The table.
        model: The kind of model.
        family: gaussian (the default), student-t, poisson, bernoulli, categorical, gamma or von-mises. For mixed
            columns, pairs such as height+weight=gaussian eyes=categorical.
        columns: The columns to model. By default all columns that suit the family, except ids and row counters.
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
        noise: Of factor analysis: diagonal (the default), or isotropic for probabilistic PCA.
        rotation: Of the factors.
        n_obs: Says that the file is a covariance or correlation matrix of this many rows.
        stiffness: The stiffness of soft K-means. By default it is estimated.
        criterion: bic (the default), icl, aic, silhouette or cv. Of several, the first ranks and all are shown.
        init: One kind of start, such as kmeans++ or ward. By default the kinds vary.
        weights: A column of weights.
        n_starts: Starts for each candidate. By default it suits the data's size.
        max_passes: The most passes in a run.
        tol: Stop when the log-likelihood is estimated to be this near its limit.
        seed: The same seed on the same machine gives the same result.
        dtype: The precision of the passes over the data.
        out: A folder for model.npz, ranking.csv and predictions.csv.
        overwrite: Replace those files if they exist.
        as_json: Print the chosen model as one JSON object.
        reading: How the file is written.
    """
    from latentkit import outputs
    from latentkit.grid import Grid
    from latentkit.saving import atomic

    _use_compilation_cache()
    paths = [] if out is None else [out / name for name in ("model.npz", "ranking.csv", "predictions.csv")]
    paths = paths[: 3 if n_obs is None else 2]
    _protect(paths, [file], overwrite)
    table = lk.read_table(file, **asdict(reading or Reading()))
    targets, gated = _split(target, list(table.columns)), _split(gate, list(table.columns))
    grid = Grid(
        model,
        _split(family),
        _split(covariance),
        df,
        left_to_right,
        stationary,
        stiffness,
        bool(targets),
        lags,
        tuple(gated),
        None,
        noise,
        rotation,
    )
    extras = {name: column for name, column in (("trials", trials), ("offset", offset)) if column}
    roles = {
        **dict.fromkeys([] if targets else gated, "gate"),
        weights: "weights",
        groups: "groups",
        trials: "trials",
        offset: "offset",
    }
    named = columns or (None if targets else grid.models("1")[0].chosen_columns())
    used, left_out = _columns(table, named, roles | dict.fromkeys(targets, "target"), groups, grid.reads_labels)
    if not (used or targets):
        raise ValueError(_no_columns(file, left_out))
    covariates = list(dict.fromkeys([*(used if targets else ()), *gated]))
    left_out = {name: why for name, why in left_out.items() if name not in (*targets, *covariates)}
    models = replace(grid, uses=tuple(used) if targets and gated else None).models(",".join(components or ()))
    source = outputs.file_source(table, targets or used)
    data = source if n_obs is None else lk.Covariance(source, n_obs)
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    options: dict[str, Any] = {"n_starts": n_starts, "max_passes": max_passes, "tol": tol, "seed": seed, "dtype": dtype}
    options |= {"weights": weights, "groups": groups, "covariates": covariates or None, "extras": extras or None}
    choice = lk.select(models, data, criterion=_split(criterion) or "bic", init=init, **options)
    if paths:
        tables = [choice.table, *([outputs.predictions(choice.best, source, groups)] if n_obs is None else [])]
        choice.best.save(paths[0])
        for path, written in zip(paths[1:], tables, strict=True):
            with atomic(path) as stream:
                written.to_csv(stream, index=False)
    if as_json:
        print(json.dumps(_record(choice, left_out), allow_nan=False))
        return
    print(f"Columns used: {', '.join(source.columns or ())}" + f", given {', '.join(covariates)}" * bool(covariates))
    if left_out:
        print("Columns left out: " + ", ".join(f"{name} ({why})" for name, why in left_out.items()))
    print(f"\n{choice}\n\n{choice.best}" + (f"\n\nSaved {', '.join(map(str, paths))}" if paths else ""))


@app.command
def predict(
    model: Path,
    file: Path,
    /,
    *,
    columns: Names = None,
    groups: str | None = None,
    out: Path | None = None,
    overwrite: Switch = False,
    reading: Reading | None = None,
) -> None:
    """Print as CSV each row's component or state and its posterior probabilities, or its factor scores.

    A regression also gives each row's mean and variance, and those alone if the file lacks the target.

    Args:
        model: A saved model.
        file: The table.
        columns: The columns to use. By default those that the model was fitted to, matched by name.
        groups: A column that tells sequences apart. By default the one that the model was fitted with.
        out: A file to write instead of printing.
        overwrite: Replace that file if it exists.
        reading: How the file is written.
    """
    from latentkit import outputs
    from latentkit.saving import atomic

    _use_compilation_cache()
    _protect([] if out is None else [out], [model, file], overwrite)
    fitted = lk.load(model)
    groups = groups or fitted.groups
    given = lk.read_table(file, **asdict(reading or Reading()))
    if fitted.covariates and not columns and not any(name in given for name in fitted.columns or ()):
        table = outputs.means(fitted, outputs.file_source(given, []), groups)
    else:
        used, left_out = _columns(given, columns or fitted.columns, {groups: "groups"}, groups, bool(fitted.alphabets))
        if not used:
            raise ValueError(_no_columns(file, left_out))
        table = outputs.predictions(fitted, outputs.file_source(given, used), groups)
    if out is None:
        table.to_csv(sys.stdout, index=False)
    else:
        with atomic(out) as stream:
            table.to_csv(stream, index=False)


def _split(names: Sequence[str] | None, whole: Sequence[str] = ()) -> list[str]:
    """Names given apart or joined by commas. One that is in `whole` keeps its commas."""
    return [part.strip() for name in names or () for part in ([name] if name in whole else name.split(",")) if part]


def _columns(
    table: "pd.DataFrame", named: Sequence[str] | None, roles: dict[Any, str], groups: str | None, labels: bool
) -> tuple[list[str], dict[str, str]]:
    """The columns to use, and why each other one is left out. Those with `roles` serve otherwise."""
    from latentkit.data.files import default_columns

    others = table.drop(columns=[name for name in roles if name != groups], errors="ignore")
    used, left_out = (_split(named, list(table.columns)), {}) if named else default_columns(others, groups, labels)
    return used, {name: roles.get(name) or left_out.get(name, "not named") for name in table if name not in used}


def _no_columns(file: Path, left_out: dict[str, str]) -> str:
    return (
        f"{file} has no column of numbers; it has {', '.join(map(repr, left_out))}. "
        "For labels, use --family categorical. If that is not how it should split, set --delimiter or --skip."
    )


def _record(choice: "lk.Selection", left_out: dict[str, str]) -> dict[str, Any]:
    from latentkit.saving import facts

    best, ranking = choice.best, choice.records()
    estimates = {name: values.tolist() for name, values in best.estimates.items()}
    chosen = {name: value for name, value in ranking[0].items() if name != "reason"}
    extra = {
        "converged": best.converged,
        "inertia": best.inertia,
        "estimates": estimates,
        "history": best.history.tolist(),
    }
    return {**chosen, **facts(best), **extra, "criterion": choice.criterion, "left_out": left_out, "ranking": ranking}


def _protect(paths: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    for path in paths:
        if path.is_dir() or path.parent.is_file():
            raise ValueError(f"Cannot write {path}: --out names a folder for fit, and a file for predict.")
    for path in filter(Path.exists, paths):
        if any(given.exists() and path.samefile(given) for given in inputs):
            raise ValueError(f"{path} is an input, so it cannot be the output. Choose another --out.")
        if not overwrite:
            raise ValueError(f"{path} exists. Choose another --out, or pass --overwrite.")


def _use_compilation_cache() -> None:
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "latentkit")
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
