"""Rules that turn log p(row, component) into responsibilities: the first half of a discrete E-step."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from latentkit.core.batch import Batch
from latentkit.core.numerics import NEVER, narrow_log


class Assignment(NamedTuple):
    resp: Float[Array, "k n"]  # each column sums to 1
    value: Float[Array, " n"]  # each row's term of the objective


class Rule(eqx.Module):
    """A way to share each row out among the components."""

    smooth: ClassVar[bool] = True  # whether responsibilities vary smoothly with the parameters

    @abstractmethod
    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment: ...


class Posterior(Rule):
    """Bayes' rule. The value is log p(row)."""

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        top = lax.stop_gradient(log_joint.max(axis=0))
        odds = jnp.exp(log_joint - top[None])
        total = odds.sum(axis=0)
        return Assignment(odds * (1 / total)[None], top + narrow_log(total))


class Mode(Rule):
    """Each row goes wholly to its most probable component. The value is log p(row, that component)."""

    smooth: ClassVar[bool] = False

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        top, labels = mode(log_joint)
        return Assignment(one_hot(labels, log_joint), top)


class Tempered(Rule):
    """Responsibilities proportional to p(row, component)^beta.

    The value is log K plus the log of the power mean of p(row, component). EM ascends it at a given beta, it rises with
    beta, and at beta = 1 it is log p(row).
    """

    beta: Any

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        beta = jnp.asarray(self.beta, log_joint.dtype)
        resp, value = Posterior()(beta * log_joint, batch)
        log_k = narrow_log(jnp.isfinite(log_joint).sum(axis=0, dtype=log_joint.dtype))
        return Assignment(resp, (value - log_k) / beta + log_k)


class Draw(Rule):
    """Each row goes wholly to a component drawn from its posterior. The value is log p(row)."""

    key: Any

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        resp, value = Posterior()(log_joint, batch)
        key = self.key if batch.start is None else jax.random.fold_in(self.key, batch.start)
        ends = jnp.cumsum(resp, axis=0)
        draws = jax.random.uniform(key, value.shape, value.dtype) * ends[-1]
        return Assignment(one_hot((ends < draws[None]).sum(axis=0, dtype=jnp.int32), log_joint), value)


class Either(Rule):
    """`first` while `condition` holds, and `second` when it does not."""

    condition: Any
    first: Rule
    second: Rule

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        return lax.cond(self.condition, lambda: self.first(log_joint, batch), lambda: self.second(log_joint, batch))


class Edit(Rule):
    """Rows with a label go to that component. The others follow `rule`, as if the `removed` components were gone.

    EM never leaves a probability of zero, so a share `smoothing * shares[k]` of every row goes to component k
    regardless. The value is what M-steps on these responsibilities ascend.
    """

    rule: Rule
    removed: Bool[np.ndarray, " k"]
    shares: Any  # one for each component
    smoothing: float

    def __call__(self, log_joint: Float[Array, "k n"], batch: Batch) -> Assignment:
        assert batch.init_labels is not None
        resp, value = self.rule(jnp.where(self.removed[:, None], -jnp.inf, log_joint), batch)
        labels = (
            batch.init_labels if batch.known is None else jnp.where(batch.known >= 0, batch.known, batch.init_labels)
        )
        given, known, finite = one_hot(labels, log_joint), labels >= 0, jnp.maximum(log_joint, NEVER)
        resp, value = jnp.where(known[None], given, resp), jnp.where(known, (given * finite).sum(axis=0), value)
        if self.smoothing:
            shares = (self.smoothing * self.shares).astype(resp.dtype)[:, None]
            shares = shares if batch.known is None else shares * (batch.known < 0)[None]
            resp = resp * (1 - shares.sum(axis=0, keepdims=True)) + shares
            value = value * (1 - shares.sum(axis=0)) + (shares * finite).sum(axis=0)
        return Assignment(resp, value)


def only_known(scores: Float[Array, "k n"], batch: Batch) -> Float[Array, "k n"]:
    """Log probabilities, with the components that a row's known label rules out made impossible."""
    if batch.known is None:
        return scores
    return jnp.where(
        (batch.known[None] < 0) | (batch.known[None] == jnp.arange(len(scores))[:, None]), scores, -jnp.inf
    )


def mode(scores: Float[Array, "k n"]) -> tuple[Float[Array, " n"], Int[Array, " n"]]:
    """Each column's largest score and its first position. Two plain reductions vectorise; `argmax` does not."""
    top = scores.max(axis=0)
    positions = lax.broadcasted_iota(scores.dtype, scores.shape, 0)
    return top, jnp.where(scores == top[None], positions, len(scores) - 1).min(axis=0).astype(jnp.int32)


def one_hot(labels: Int[Array, " n"], like: Float[Array, "k n"]) -> Float[Array, "k n"]:
    return (lax.broadcasted_iota(labels.dtype, like.shape, 0) == labels[None]).astype(like.dtype)


def add_by_label(
    sums: Float[Array, "k ..."], values: Float[Array, "n ..."], weights: Float[Array, " n"], labels: Int[Array, " n"]
) -> Float[Array, "k ..."]:
    """`sums` plus the weighted values of each label's rows."""
    weighted = values * jnp.expand_dims(weights, range(1, values.ndim))
    return sums.at[labels].add(weighted, mode="promise_in_bounds", wrap_negative_indices=False)
