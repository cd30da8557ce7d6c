"""How a model, or a family of families, calls a family, so that any family can have empty rows and a prior."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from latentkit.core.batch import Batch
from latentkit.core.composite import Composite
from latentkit.core.family import Family
from latentkit.core.parameters import Params, Stats


def _without_empty_rows(family: Family, batch: Batch) -> tuple[Batch, Any]:
    """Rows with no values pass as complete, since their stand-ins are valid. The second result marks the others."""
    if batch.observed is None:
        return batch, None
    seen = jnp.any(batch.observed, axis=1)
    partial = family.missing_cells and batch.x.shape[1] > 1
    return batch._replace(observed=batch.observed | ~seen[:, None] if partial else None), seen[None]


def log_prob(family: Family, params: Params, batch: Batch) -> Float[Array, "k n"]:
    """`family.log_prob`, and 0 for a row that has none of the family's columns."""
    batch, seen = _without_empty_rows(family, batch)
    values = family.log_prob(params, batch)
    return values if seen is None else jnp.where(seen, values, 0)


def statistics(family: Family, params: Params, batch: Batch, resp: Float[Array, "k n"]) -> Stats:
    """`family.statistics`, with any pseudo-rows and without the rows that have none of the family's columns."""
    batch, seen = _without_empty_rows(family, batch)
    resp = resp if family._pseudo_rows is None else family._pseudo_rows.added(resp, batch)
    return family.statistics(params, batch, resp if seen is None else jnp.where(seen, resp, 0))


def pseudo_row_terms(family: Family, params: Params, batch: Batch) -> list[Float[Array, " n"]]:
    """Each row's term of the log prior, for each family within this one that has pseudo-rows."""
    if family._pseudo_rows is not None:
        return [family._pseudo_rows.log_prob(log_prob(family, params, batch))]
    terms = []
    for child, own in family.each(params) if isinstance(family, Composite) else ():
        if isinstance(child.module, Family):
            terms += pseudo_row_terms(child.module, own, batch.of_columns(child.columns))
    return terms
