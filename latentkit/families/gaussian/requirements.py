"""What a Gaussian requires of the data, and of covariances that a user supplies."""

import numpy as np

from latentkit.data.summary import Summary
from latentkit.families.gaussian.structures import Structure


def check_data(structure: Structure, summary: Summary, bounded: bool) -> None:
    """Refuse data on which the likelihood has no maximum, or which the dtype cannot hold."""
    n, d = summary.n_rows, summary.n_columns
    check_variation("Gaussian", summary)
    check_scale(summary)
    if structure.aligned or bounded:
        return
    if len(summary.never_together):
        raise ValueError(
            f"No row has values in both {summary.names(summary.never_together)}, so nothing shows their covariance. "
            "Leave one of them out, or use covariance='diag' or prior=True."
        )
    if n <= d:
        raise ValueError(
            f"Covariances between {d} columns need more than {d} rows, got {n}. "
            "Use covariance='diag', prior=True or fewer columns."
        )
    if len(summary.dependent) > 1:
        raise ValueError(
            f"The data's {summary.names(summary.dependent)} are linearly dependent, so every covariance would be "
            "singular. Leave one of them out, or use covariance='diag'."
        )


def check_variation(family: str, summary: Summary) -> None:
    if summary.n_rows < 2:
        raise ValueError(f"A {family} needs at least 2 rows to have a variance, got 1.")
    if len(constant := np.flatnonzero(summary.constant)):
        verb, pronoun = ("is", "it") if len(constant) == 1 else ("are", "them")
        raise ValueError(
            f"A {family} needs every column to vary, but {summary.names(constant)} {verb} constant. "
            f"Leave {pronoun} out."
        )


def check_scale(summary: Summary) -> None:
    dtype, spreads = summary.x.dtype, summary.spreads
    if len(too_small := np.flatnonzero(~summary.constant & (spreads < 1e6 * np.sqrt(np.finfo(dtype).tiny)))):
        raise ValueError(
            f"The spread of {summary.names(too_small)} is too small to square in {dtype}. Change the units."
        )


def variances(covariances: np.ndarray) -> np.ndarray:
    values = np.diagonal(covariances, axis1=1, axis2=2)
    if len(invalid := np.flatnonzero((values <= 0).any(axis=1))):
        k = invalid[0]
        raise ValueError(f"The covariance of component {k} is not positive definite: it has a variance of 0 or less.")
    return values


def roots(covariances: np.ndarray) -> np.ndarray:
    """The Cholesky factors of covariances, which are checked to be symmetric and positive definite."""
    spreads = np.sqrt(variances(covariances))
    result = np.empty_like(covariances)
    for k, covariance in enumerate(covariances):
        if (np.abs(covariance - covariance.T) > 1e-6 * np.outer(spreads[k], spreads[k])).any():
            raise ValueError(f"The covariance of component {k} is not symmetric.")
        try:
            result[k] = np.linalg.cholesky(covariance)
        except np.linalg.LinAlgError:
            raise ValueError(f"The covariance of component {k} is not positive definite.") from None
    return result


def conforms(structure: Structure, covariances: np.ndarray) -> bool:
    """Whether positive definite covariances have the structure, to the accuracy of a printed table."""

    def same(values: np.ndarray, others: np.ndarray, size: np.ndarray | float) -> bool:
        return bool((np.abs(values - others) <= 1e-5 * size).all())

    diagonals, d = variances(covariances), covariances.shape[1]
    if structure.aligned and np.count_nonzero(covariances) > diagonals.size:
        return False
    logs = np.log(diagonals if structure.aligned else np.diagonal(roots(covariances), axis1=1, axis2=2) ** 2)
    volumes = np.exp(logs.mean(axis=1))
    if not structure.own_volume and not same(volumes, volumes[0], volumes[0]):
        return False
    if structure.aligned:
        if structure.own_shape:
            return True
        shapes = diagonals / volumes[:, None]
        return same(shapes, np.ones(d) if structure.spherical else shapes[0], shapes)
    shapes = covariances / volumes[:, None, None]
    if structure.own_axes:
        if structure.own_shape:
            return True
        eigenvalues = np.linalg.eigvalsh(shapes)
        return same(eigenvalues, eigenvalues[0], eigenvalues.max())
    if structure.own_shape:  # matrices with common axes commute
        products = shapes @ shapes.sum(axis=0)
        return same(products, products.mT, np.abs(products).max())
    spreads = np.sqrt(np.diag(shapes[0]))
    return same(shapes, shapes[0], np.outer(spreads, spreads))
