"""Rules that turn log p(row, component) into responsibilities: the first half of a discrete E-step."""

from abc import abstractmethod
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from latentkit.engine.batch import Batch


class Assignment(NamedTuple):
    resp: Float[Array, "k n"]  # each column sums to 1
    value: Float[Array, " n"]  # each row's term of the objective


class Rule(eqx.Module):
    @abstractmethod
    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment: ...


class Posterior(Rule):
    """Bayes' rule. The value is log p(row)."""

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        top = lax.stop_gradient(log_joint.max(axis=0))
        odds = jnp.exp(log_joint - top[None])
        total = odds.sum(axis=0)
        return Assignment(odds * (1 / total)[None], top + _log(total))


class Mode(Rule):
    """Each row goes wholly to its most probable component. The value is log p(row, that component)."""

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        top, labels = mode(log_joint)
        return Assignment(one_hot(labels, log_joint), top)


class Edit(Rule):
    """Rows with a label go to that component. The others follow `rule`, as if the `removed` components were gone."""

    rule: Rule
    removed: Bool[np.ndarray, " k"]

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        assert batch.labels is not None
        resp, value = self.rule(jnp.where(self.removed[:, None], -jnp.inf, log_joint), batch)
        return Assignment(jnp.where(batch.labels[None] >= 0, one_hot(batch.labels, log_joint), resp), value)


def mode(scores: Float[Array, "k n"]) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    """Each column's largest score and its first position. Two plain reductions vectorise; `argmax` does not."""
    top = scores.max(axis=0)
    positions = lax.broadcasted_iota(scores.dtype, scores.shape, 0)
    return top, jnp.where(scores == top[None], positions, len(scores) - 1).min(axis=0).astype(jnp.int32)


def one_hot(labels: Int[Array, " n"], like: Float[Array, "k n"]) -> Float[Array, "k n"]:
    return (lax.broadcasted_iota(labels.dtype, like.shape, 0) == labels[None]).astype(like.dtype)


def _log(total: Float[Array, " n"]) -> Float[Array, " n"]:
    """log(total) for totals within float32's range.

    XLA vectorises float32 `log` and float64 `exp`, but not float64 `log`, which would cost more than the rest of a
    small E-step. So take the float32 answer and add the series for what is left, which is exact to rounding.
    """
    if total.dtype != jnp.float64:
        return jnp.log(total)
    rough = lax.stop_gradient(jnp.log(total.astype(jnp.float32)).astype(total.dtype))
    rest = total * jnp.exp(-rough) - 1
    return rough + rest * (1 - rest / 2)
