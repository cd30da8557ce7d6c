"""Forward-backward (Baum and others, 1970), Viterbi and backward sampling, as two sweeps over the slices of lanes.

The first sweep runs forward and keeps one message for each slice. The second runs backward, works each slice out again
from its message, and hands it to a visitor. So no array grows with the rows times the states.

A lane that begins inside a sequence does not know its first message. There the first sweep runs from every state at
once, which gives the lane's transfer matrix, and a short recursion over those joins the lanes exactly. Nothing assumes
that the chain forgets where it began.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from latentkit._compile.hoist import hoist
from latentkit.core.batch import Batch
from latentkit.core.numerics import NEVER, AnyArray, matmul
from latentkit.core.rules import mode, one_hot
from latentkit.latent.markov.arithmetic import Arithmetic, Logs, Maxima, Scaled, fold
from latentkit.latent.markov.lanes import LanePlan, Lanes, Slice


class Potentials(NamedTuple):
    """The terms of a chain's log joint probability."""

    log_initial: Float[Array, " k"]
    log_transitions: Callable[[Batch], Float[Array, "k k *n"]]  # states by next states, and by rows if they differ
    log_emissions: Callable[[Batch], Float[Array, "k n"]]
    dense: bool = False  # a promise that no transition between possible states is rarer than `Scaled.min_transition`


class ChainMarginals(NamedTuple):
    """What is known of the states in one slice."""

    resp: Float[Array, "k n"]  # each column sums to 1
    starts: Float[Array, " k"]  # the weighted count of first states
    transitions: Float[Array, "k k *n"]  # the same for transitions; per row, if their probabilities differ by row
    value: Float[Array, " n"]  # each row's term of the objective; near NEVER for a row that cannot occur
    filtered: Float[Array, "k n"] | None = None  # given only the rows so far
    predicted: Float[Array, "k n"] | None = None  # given only the rows before
    path: Int[Array, " n"] | None = None


Visit = Callable[[Slice, ChainMarginals], Any]


class Visitor(NamedTuple):
    visit: Visit  # a slice's result
    empty: Callable[[Any], Any]  # the total before any slice, from the shapes of a slice's result
    collect: Callable[[Any, Slice, Any], Any]  # takes a slice's result into the total


def summed(visit: Visit) -> Visitor:
    def empty(shapes: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes)

    return Visitor(visit, empty, lambda total, _, new: jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, new))


def by_row(visit: Visit, n: int) -> Visitor:
    def empty(shapes: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros((n, *leaf.shape[1:]), leaf.dtype), shapes)

    def collect(total: Any, piece: Slice, new: Any) -> Any:
        return jax.tree.map(lambda a, b: a.at[piece.rows].set(b, mode="drop", wrap_negative_indices=False), total, new)

    return Visitor(visit, empty, collect)


def smooth(chain: Potentials, batch: Batch, visitor: Visitor) -> Any:
    """Visit the posterior of the states.

    The scaled pass raises forbidden transitions to a tiny probability. If the posterior then puts no more than rounding
    on those transitions, it is the true posterior; otherwise the pass is done again in logs.
    """
    result, (raised, min_weight) = _Smoother(chain, batch, Scaled()).run(visitor)
    if chain.dense:
        return result
    exact = raised <= np.finfo(raised.dtype).eps * min_weight
    return lax.cond(exact, lambda: result, lambda: _Smoother(chain, batch, Logs()).run(visitor)[0])


def filter_only(chain: Potentials, batch: Batch, visitor: Visitor) -> Any:
    """Visit the filtered probabilities.

    A raised transition may lead for a while and leave no trace in the posterior, so only a dense chain is scaled.
    """
    return _Smoother(chain, batch, Scaled() if chain.dense else Logs()).run(visitor)[0]


def decode(chain: Potentials, batch: Batch, visitor: Visitor, key: PRNGKeyArray | None = None) -> Any:
    """Visit the most probable path or, with a key, a path drawn from the posterior."""
    if key is None:
        arithmetic = Maxima()
    elif chain.dense:
        arithmetic = Scaled()
    else:
        arithmetic = Logs()
    return _Decoder(chain, batch, arithmetic, key).run(visitor)[0]


def count(chain: Potentials, batch: Batch, visitor: Visitor, assign: Callable[[Batch], Any], smoothing: Array) -> Any:
    """Visit responsibilities that are given row by row, with neighbouring rows taken as independent.

    The `smoothing` of each state is added to the counts, since a start must leave every transition possible.
    """
    lanes, k = Lanes(batch, LanePlan()), len(smoothing)

    def one(piece: Slice, last: Array) -> tuple[Array, Any]:
        resp, value = (values.astype(float) for values in assign(piece.batch))
        before = jnp.concatenate([last, resp[:, :-1]], axis=1)
        starting = piece.batch.weights * piece.first.ravel()
        ones = jnp.ones_like(chain.log_transitions(piece.previous))
        counts = Scaled().pairs(before, ones, resp + 0.1 * smoothing[:, None], piece.batch.weights - starting)
        starts = matmul(resp + smoothing[:, None], starting.astype(float))
        return resp[:, -1:], visitor.visit(piece, ChainMarginals(resp, starts, counts, value))

    per_slice, (_, shapes) = hoist(one, lanes.slice(np.int32(0)), jnp.zeros((k, 1)))

    def body(index: AnyArray, state: tuple[Array, Any]) -> tuple[Array, Any]:
        piece = lanes.slice(index)
        last, result = per_slice(piece, state[0])
        return last, visitor.collect(state[1], piece, result)

    return lanes.loop(body, (jnp.zeros((k, 1)), visitor.empty(shapes)))[1]


class _Sweeps(ABC):
    """The forward half, and the loop of the backward half. Messages between slices are logs, states by lanes."""

    def __init__(self, chain: Potentials, batch: Batch, arithmetic: Any, key: PRNGKeyArray | None = None) -> None:
        self.k, self.arithmetic, self.key = len(chain.log_initial), arithmetic, key
        self.logs: Arithmetic = arithmetic if isinstance(arithmetic, Logs) else Logs()
        self.lanes, self.chain = Lanes(batch, LanePlan.of(batch, self.k, arithmetic)), chain
        self.log_initial = jnp.maximum(jnp.asarray(chain.log_initial, float), NEVER)
        self.initial = arithmetic.lift_transitions(self.log_initial)

    def log_emissions(self, piece: Slice) -> Float[Array, "k n"]:
        return jnp.maximum(self.chain.log_emissions(piece.batch).astype(float), NEVER)

    def log_transitions(self, piece: Slice) -> Float[Array, "k k *n"]:
        return jnp.maximum(jnp.asarray(self.chain.log_transitions(piece.previous), float), NEVER)

    def scan(self, step: Any, carry: Any, piece: Slice, matrix: Array, values: Array, reverse: bool = False) -> Any:
        """`step(carry, matrix, values, first)` over a slice's steps."""
        if matrix.ndim == 2:
            return lax.scan(lambda old, row: step(old, matrix, *row), carry, (values, piece.first), reverse=reverse)
        matrices = jnp.moveaxis(matrix.reshape(self.k, self.k, *piece.first.shape), 2, 0)
        return lax.scan(lambda old, row: step(old, *row), carry, (matrices, values, piece.first), reverse=reverse)

    def run(self, visitor: Visitor) -> tuple[Any, Any]:
        lanes = self.lanes
        messages, transfers = self._forward()
        entries, carry = self.join(transfers)

        def one(piece: Slice, message: Array, carry: Array, index: AnyArray) -> tuple[Array, Any, Any]:
            message = self.logs.total(message.swapaxes(0, 1) + entries[:, None]) if lanes.cut else message[:, 0]
            carry, marginals = self.backward(piece, message - self.logs.total(message)[None], carry, index)
            min_weight = jnp.where(piece.batch.weights > 0, piece.batch.weights, jnp.inf).min()
            log_floor = np.log(Scaled.min_transition(message.dtype))
            raised = (marginals.starts * (self.log_initial < log_floor)).sum()
            raised += (marginals.transitions * (self.log_transitions(piece) < log_floor)).sum()
            return carry, visitor.visit(piece, marginals), (raised, min_weight)

        per_slice, (_, shapes, _) = hoist(one, lanes.slice(np.int32(0)), messages[0], carry, np.int32(0))

        def body(count: AnyArray, state: Any) -> Any:
            carry, total, (raised, min_weight) = state
            index = jnp.int32(lanes.n_slices - 1 - count)
            piece = lanes.slice(index)
            carry, result, new = per_slice(piece, lax.dynamic_index_in_dim(messages, index, 0, False), carry, index)
            counts = raised + new[0], jnp.minimum(min_weight, new[1])
            return carry, visitor.collect(total, piece, result), counts

        counts = jnp.zeros(()), jnp.full((), jnp.inf, float)
        return lanes.loop(body, (carry, visitor.empty(shapes), counts))[1:]

    @abstractmethod
    def join(self, transfers: Float[Array, "l r k"]) -> tuple[Float[Array, "r l"], Array]:
        """The log weight of each state before each lane, and what the backward sweep starts from."""

    @abstractmethod
    def backward(
        self, piece: Slice, message: Float[Array, "k l"], carry: Array, index: AnyArray
    ) -> tuple[Array, ChainMarginals]:
        """From the messages into a slice at both ends, the backward message out of it and its marginals."""

    def emissions(self, piece: Slice) -> tuple[Float[Array, "t k l"], Float[Array, " n"]]:
        """Each row's emissions divided by the largest of them, and the log of that largest one."""
        logs = self.log_emissions(piece)
        top = lax.stop_gradient(fold(jnp.maximum, logs))
        return self.arithmetic.lift(logs - top[None]).reshape(self.k, *piece.first.shape).swapaxes(0, 1), top

    def predict(self, joint: Float[Array, "k ... l"], matrix: Array, first: Array) -> tuple[Array, Array]:
        """The distribution of the next state, and the total of `joint`."""
        arithmetic, axes = self.arithmetic, range(1, joint.ndim)
        # A column of ones gives the total in the same product.
        pushed = arithmetic.push(jnp.concatenate([matrix, jnp.full_like(matrix[:, :1], arithmetic.one)], axis=1), joint)
        first, initial = jnp.expand_dims(first, range(joint.ndim - 1)), jnp.expand_dims(self.initial, axes)
        return jnp.where(first, initial, arithmetic.over(pushed[:-1], pushed[-1:])), pushed[-1]

    def predictions(self, piece: Slice, message: Array, emissions: Array) -> Float[Array, "t k l"]:
        def step(joint: Array, matrix: Array, row: Array, first: Array) -> tuple[Array, Array]:
            prediction = self.predict(joint, matrix, first)[0]
            return self.arithmetic.times(prediction, row), prediction

        matrix = self.arithmetic.lift_transitions(self.log_transitions(piece))
        return self.scan(step, self.arithmetic.lift(message), piece, matrix, emissions)[1]

    def _forward(self) -> tuple[Float[Array, "s k r l"], Float[Array, "l r k"]]:
        """The message into each slice and out of the last, for each state r before the lane if that is unknown."""
        lanes, arithmetic = self.lanes, self.arithmetic
        start = np.where(np.eye(self.k), 0, NEVER) if lanes.cut else np.zeros((self.k, 1))
        start = jnp.broadcast_to(jnp.asarray(start, float)[:, :, None], (*start.shape, lanes.count))

        def one(piece: Slice, message: Array) -> Array:
            def step(joint: Array, matrix: Array, row: Array, first: Array) -> tuple[Array, Array]:
                prediction, total = self.predict(joint, matrix, first)
                return arithmetic.times(prediction, row[:, None]), total

            top = lax.stop_gradient(message.max(axis=0, keepdims=True))
            matrix = arithmetic.lift_transitions(self.log_transitions(piece))
            joint, totals = self.scan(step, arithmetic.lift(message - top), piece, matrix, self.emissions(piece)[0])
            if not lanes.cut:
                return arithmetic.log(joint)
            scale = top + arithmetic.log_product(totals)[None]
            return arithmetic.log(joint) + (scale - lax.stop_gradient(scale.max(axis=1, keepdims=True)))

        per_slice = hoist(one, lanes.slice(np.int32(0)), start)[0]

        def body(index: AnyArray, state: tuple[Array, Array]) -> tuple[Array, Array]:
            messages, message = state
            messages = lax.dynamic_update_index_in_dim(messages, message, index, 0)
            return messages, per_slice(lanes.slice(index), message)

        messages, last = lanes.loop(body, (jnp.zeros((lanes.max_slices, *start.shape)), start))
        return messages, last.T

    def across(self, transfers: Float[Array, "l k k"], reverse: bool = False) -> tuple[Array, Float[Array, "l k"]]:
        """The recursion over lanes: its last message, and the one before each transfer."""

        def step(message: Array, transfer: Array) -> tuple[Array, Array]:
            pushed = self.logs.push(transfer.T if reverse else transfer, message)
            return pushed - lax.stop_gradient(pushed.max()), message

        return lax.scan(step, jnp.zeros(self.k), transfers, reverse=reverse)


class _Smoother(_Sweeps):
    """The backward message is beta: the log probability of the rows to come, given each state."""

    def join(self, transfers: Float[Array, "l r k"]) -> tuple[Array, Array]:
        if not self.lanes.cut:
            return jnp.zeros((1, self.lanes.count)), jnp.zeros((self.k, self.lanes.count))
        return self.across(transfers)[1].T, self.across(transfers, reverse=True)[1].T

    def backward(self, piece: Slice, message: Array, carry: Array, index: AnyArray) -> tuple[Array, ChainMarginals]:
        arithmetic = self.arithmetic
        emissions, top = self.emissions(piece)
        predictions = self.predictions(piece, message, emissions)
        evidence = arithmetic.total(arithmetic.times(predictions, emissions), axis=1)
        ratios = arithmetic.over(emissions, evidence[:, None])
        filtered = arithmetic.times(predictions, ratios)

        def step(beta: Array, matrix: Array, row: Array, first: Array) -> tuple[Array, Array]:
            onward = arithmetic.times(row, beta)
            return jnp.where(first[None], arithmetic.one, arithmetic.push(matrix.swapaxes(0, 1), onward)), onward

        transitions = arithmetic.lift_transitions(self.log_transitions(piece))
        beta = arithmetic.lift(carry - lax.stop_gradient(carry.max(axis=0, keepdims=True)))
        beta = arithmetic.over(beta, arithmetic.total(arithmetic.times(filtered[-1], beta))[None])
        beta, onward = self.scan(step, beta, piece, transitions, ratios, reverse=True)
        before = jnp.concatenate([arithmetic.lift(message)[None], filtered[:-1]])
        resp = arithmetic.plain(_flat(arithmetic.times(predictions, onward)))
        weights = piece.batch.weights
        starting = weights * piece.first.ravel()
        counts = arithmetic.pairs(_flat(before), transitions, _flat(onward), weights - starting)
        value = top + arithmetic.log(evidence).ravel()
        starts = matmul(resp, starting.astype(float))
        forward = (arithmetic.plain(_flat(each)) for each in (filtered, predictions))
        return arithmetic.log(beta), ChainMarginals(resp, starts, counts, value, *forward)


class _Decoder(_Sweeps):
    """The backward message is the state at a slice's last row. A draw is the mode of scores with Gumbel noise."""

    def _noisy(self, scores: Array, stream: AnyArray) -> Array:
        if self.key is None:
            return scores
        return scores + jax.random.gumbel(jax.random.fold_in(self.key, stream), scores.shape, np.float32)

    def join(self, transfers: Float[Array, "l r k"]) -> tuple[Array, Array]:
        if not self.lanes.cut:
            return jnp.zeros((1, self.lanes.count)), mode(self._noisy(transfers[:, 0].T, 0))[1]
        last, entries = self.across(transfers)
        scores = self._noisy(jnp.concatenate([entries, last[None]]), 0)

        def step(state: Array, lane: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            before = jnp.argmax(lane[0] + lane[1][:, state]).astype(np.int32)
            return before, (before, state)

        ends = lax.scan(step, jnp.argmax(scores[-1]).astype(np.int32), (scores[:-1], transfers), reverse=True)[1]
        return jnp.where(one_hot(ends[0], entries.T) > 0, 0, NEVER), ends[1]

    def backward(self, piece: Slice, message: Array, carry: Array, index: AnyArray) -> tuple[Array, ChainMarginals]:
        arithmetic = self.arithmetic
        emissions, _ = self.emissions(piece)
        joint = arithmetic.log(arithmetic.times(self.predictions(piece, message, emissions), emissions))
        scores = self._noisy(jnp.concatenate([message[None], joint[:-1]]), index + 1)

        def step(state: Array, matrix: Array, row: Array, first: Array) -> tuple[Array, tuple[Array, Array]]:
            into = matrix[:, state] if matrix.ndim == 2 else matrix[:, state, np.arange(len(state))]
            before = mode(row + jnp.where(first[None], 0, into))[1]
            return before, (before, state)

        log_transitions, log_emissions = self.log_transitions(piece), self.log_emissions(piece)
        carry, states = self.scan(step, carry, piece, log_transitions, scores, reverse=True)
        before, path = (s.ravel() for s in states)
        first, weights = piece.first.ravel(), piece.batch.weights
        resp = one_hot(path, log_emissions)
        starting = (weights * first).astype(float)
        cells = (before, path, np.arange(len(path)))[: log_transitions.ndim]
        counts = jnp.zeros_like(log_transitions).at[cells].add(weights - starting)
        value = jnp.where(first, self.log_initial[path], log_transitions[cells])
        value = value + jnp.take_along_axis(log_emissions, path[None], axis=0)[0]
        return carry, ChainMarginals(resp, matmul(resp, starting), counts, value, path=path)


def _flat(values: Float[Array, "t k l"]) -> Float[Array, "k n"]:
    return values.swapaxes(0, 1).reshape(values.shape[1], -1)
