"""A fit as text."""

from typing import Any

import numpy as np

from latentkit._util.checks import counted, listed
from latentkit._util.typesetting import Block, Cells
from latentkit.core.description import described, runs_by_component
from latentkit.core.latent_model import LatentVariableModel, with_classes
from latentkit.core.parameters import Over, Role
from latentkit.core.records import Units
from latentkit.reports.table import column_names, tidy
from latentkit.results.record import Record
from latentkit.uncertainty.errors import Bootstrap, StandardErrors

MOST_SHOWN = 12  # components, and columns, in a summary
MOST_ERRORS = 200
NOT_ALL = "(Not all estimates are shown; table() has all.)"
Errors = StandardErrors | Bootstrap | str  # text says why there are none


def summary(fit: Record, errors: Errors | None = None) -> list[Block]:
    columns = counted(fit.n_columns, "column")
    row, group = ("steps", "sequence") if fit.model.units is Units.SEQUENCES else ("rows", "group")
    groups = f" in {counted(fit.n_groups, group)}" if fit.n_groups else ""
    rows = "" if fit.n_obs is None else f"{fit.n_obs:,.10g} {row}{groups} and "
    lines = [f"{fit.name} on {rows}{columns}" + (f": {listed(fit.columns)}" if fit.columns else "")]
    if fit.n_covariates:
        lines.append(
            f"Given {counted(fit.n_covariates, 'covariate')}"
            + (f": {listed(fit.covariates)}" if fit.covariates else "")
        )
    if fit.n_empty:
        lines.append(f"Left out: {counted(fit.n_empty, 'row')} with no values")
    if fit.n_missing:
        lines.append(
            f"Missing: {fit.n_missing:,.10g} {'cell' if fit.n_missing == 1 else 'cells'}, taken as missing at random"
        )
    if fit.survey:
        lines.append("Survey weights: rescaled to the rows, so this is a pseudo-likelihood")
    if fit.n_labelled:
        names = "; " + listed(f"{k} is {name}" for k, name in enumerate(fit.classes)) if fit.classes else ""
        lines.append(f"Labelled: {counted(fit.n_labelled, 'row')}{names}")
    if fit.fixed:
        parts = (f"{name} ({len(at)} of {fit.estimates[name].size})" for name, at in fit.fixed.items())
        lines.append(f"Fixed: {listed(parts)}")
    if fit.prior is not None:
        lines.append("Prior: the estimates are a posterior mode, and the log-likelihood leaves the prior out")
    lines.append(f"Status: {fit.message}")
    if (search := fit.search) and search.n_starts > 1:
        moves = f"; {counted(search.n_improved, 'improvement')} from {search.n_moves} moves" if search.n_moves else ""
        lines.append(
            f"Search: {search.n_agreed} of {search.n_starts} starts reached this optimum{moves}; "
            f"{counted(search.n_discarded, 'unsound run')} discarded; {search.n_rows:,} rows searched"
        )
    if fit.log_likelihood is not None:
        scores = {"log-likelihood": fit.log_likelihood, "BIC": fit.bic, "ICL": fit.icl, "AIC": fit.aic}
        if not isinstance(fit.model, LatentVariableModel) and fit.n_params is None:  # then it may be a bound, or a loss
            scores = {"objective": fit.objective}
        cells = [] if fit.inertia is None else [f"inertia {fit.inertia:.7g}"]
        cells += [f"{name} {value:.2f}" for name, value in scores.items() if value is not None]
        lines.append("   ".join(cells + ([] if fit.n_params is None else [f"parameters {fit.n_params}"])))
    if numbers := {name: value for name, value in fit.diagnostics.items() if not isinstance(value, list)}:
        lines.append("   ".join(f"{name} {value:.4g}" for name, value in numbers.items()))
    estimates = _by_component(fit) if with_classes(fit.model) else _by_name(fit)
    return [*lines, "", *estimates, *(["", *with_errors(fit, errors)] if errors else [])]


def with_errors(fit: Record, errors: Errors) -> list[Block]:
    """A line for each estimate that is not a constant, or the mirror image of another."""
    if isinstance(errors, str):
        return [errors]
    table: Any = tidy(fit, errors)
    symmetric = [name for name, param in described(fit.model, fit.estimates).items() if param.constraint.symmetric]
    pairs = table.assign(pair=list(map(frozenset, zip(table["row"], table["column"], strict=True))))
    mirrored = pairs.duplicated(["parameter", "component", "pair"]) & table["parameter"].isin(symmetric)
    table = table[(table["standard_error"] != 0) & ~mirrored]
    headings = {"value": "value", "standard_error": "standard error", "low": "2.5%", "high": "97.5%"}
    numbers = [name for name in headings if name in table]
    lines = [["estimate", *(headings[name] for name in numbers), ""]]
    for row in table[:MOST_ERRORS].astype(object).where(table.notna(), None).to_dict("records"):
        where = ", ".join(str(row[name]) for name in ("component", "row", "column") if row[name] is not None)
        cells = ("-" if row[name] is None else f"{row[name]:.5g}" for name in numbers)
        lines.append([f"{row['parameter']}[{where}]" if where else row["parameter"], *cells, row["note"]])
    method = (errors.standard_errors if isinstance(errors, Bootstrap) else errors).method
    return [f"Standard errors: {method}", Cells(lines), *([NOT_ALL] if len(table) > MOST_ERRORS else [])]


def _by_name(fit: Record) -> list[Block]:
    """A line for each modelled column, with the results that go by column; then the others."""
    parameters, d, cells, others = described(fit.model, fit.estimates), fit.n_columns, {}, []
    for name, values in fit.estimates.items():
        if parameters[name].positions(Over.COLUMNS, values.ndim) == (0,) and values.ndim <= 2:
            parts = values.reshape(d, -1).T[:MOST_SHOWN]
            cells |= {name if values.ndim == 1 else f"{name} {j}": part for j, part in enumerate(parts)}
        else:
            others.append(f"{name}: {np.array2string(values, precision=5, threshold=50, prefix=name + ': ')}")
    if "communalities" in fit.diagnostics:
        cells["communality"] = fit.diagnostics["communalities"]
    shown = enumerate(column_names(fit)[: 4 * MOST_SHOWN])
    table = [["column", *cells], *([name, *(f"{part[j]:#.4g}" for part in cells.values())] for j, name in shown)]
    cut = ["(Only the first columns are shown; table() has all.)"] if d > 4 * MOST_SHOWN else []
    return [Cells(table), *cut, *others] if cells else others


def _by_component(fit: Record) -> list[Block]:
    """One column for each component. Covariances are shown as standard deviations and, when few, correlations."""
    assert isinstance(fit.model, LatentVariableModel)
    k, names = fit.model.n_components, column_names(fit)
    lines: list[tuple[str, Any]] = []
    others, transitions, cut = [], [], k > MOST_SHOWN
    for name, param in described(fit.model, fit.estimates).items():
        values = fit.estimates[name]
        if param.role is Role.NETWORK:
            cut = True
        elif not runs_by_component(fit.model, param, values):
            others.append(f"{name} {np.array2string(values, precision=4, threshold=50)}")
        elif param.role is Role.TRANSITIONS:
            transitions += ["", _transition_table(name, values[:MOST_SHOWN, :MOST_SHOWN])]
        elif param.role is Role.COVARIANCES and values.ndim == 3:
            lines += _spreads(values, param.labels(values.shape, names)[-1].ravel()[:MOST_SHOWN].tolist())
            cut |= values.shape[1] > MOST_SHOWN
        else:
            # Only the first few along each axis are read, so that a summary of a wide model is quick.
            corner = (slice(None), *[slice(MOST_SHOWN)] * (values.ndim - 1))
            axes = [
                np.broadcast_to(axis, values.shape)[corner][0].ravel() for axis in param.labels(values.shape, names)
            ]
            entries = zip(*axes[1:], values[corner].reshape(k, -1).T, strict=True)
            shown = [(" ".join(map(str, [name, *where])), row) for *where, row in entries if None not in where]
            lines += shown[: 4 * MOST_SHOWN]
            cut |= values[corner].size < values.size or len(shown) > 4 * MOST_SHOWN
    heading = ["state" if fit.model.units is Units.SEQUENCES else "component", *map(str, range(min(k, MOST_SHOWN)))]
    table = Cells([heading, *([label, *_formatted(values[:MOST_SHOWN])] for label, values in lines)])
    return [*others, table, *transitions, *([NOT_ALL] if cut else [])]


def _transition_table(name: str, matrix: np.ndarray) -> Cells:
    lines = [[f"from {i}", *(f"{p:.4f}" if p else "-" for p in row)] for i, row in enumerate(matrix)]
    return Cells([[name, *(f"to {j}" for j in range(len(matrix)))], *lines])


def _spreads(covariances: np.ndarray, names: list[str]) -> list[tuple[str, Any]]:
    spreads = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    lines: list[tuple[str, Any]] = [(f"sd {column}", spreads[:, j]) for j, column in enumerate(names)]
    for i, j in zip(*np.triu_indices(len(names) if len(names) <= 5 else 0, 1), strict=True):
        if covariances[:, i, j].any():
            correlations = covariances[:, i, j] / spreads[:, i] / spreads[:, j]
            lines.append((f"correlation {names[i]}, {names[j]}", [f"{r:.3f}" for r in correlations]))
    return lines


def _formatted(values: Any) -> list[str]:
    """Four significant digits, and more where it takes more to tell the components apart."""
    if isinstance(values[0], str):
        return list(values)
    size, spread = np.abs(values).max(), np.ptp(values)
    digits = 4 + (int(np.clip(np.log10(size / spread) - 1, 0, 8)) if spread > 1e-12 * size else 0)
    return [f"{value:#.{digits}g}".rstrip(".") for value in values]
