"""Help for the author of a model: the laws that it must obey, and a fit without compilation."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from latentkit.data.dataset import Drawn
from latentkit.engine import loop
from latentkit.engine.batch import Batch
from latentkit.engine.contract import Discrete, Model, Params, Stats, Units, possible
from latentkit.engine.runtime import compiled
from latentkit.engine.trees import Packed, named_leaves
from latentkit.fitting import require_model
from latentkit.options import Keywords, Options
from latentkit.reading import refuse_unsuitable

MOST_ROWS = 2000
STEPS, MOST_STEPS = 30, 3000  # checked for ascent, and taken in search of a fixed point


class Pass(NamedTuple):
    params: Params
    stats: Stats  # at those parameters
    objective: float


def step_through(model: Model, data: Any, **keywords: Unpack[Keywords]) -> Iterator[Pass]:
    """Plain EM from the model's own `init`, without end or compilation, so that `print` and `breakpoint` work."""
    subject = _Subject(model, data, keywords, None)
    model, params, stats = subject.model, None, None
    while True:
        with jax.enable_x64(True), jax.disable_jit():
            batch = subject.batch().select(jnp.asarray)
            params = _init(model, subject.seed, batch) if stats is None else _m_step(model, params, stats)
            stats, objective = _evaluate(model, params, batch)
        yield Pass(jax.tree.map(np.asarray, params), jax.tree.map(np.asarray, stats), float(np.asarray(objective)))


def check_model(model: Model, data: Any, **keywords: Unpack[Keywords]) -> None:
    """Raise AssertionError if `model` breaks a law on `data`, which is given as to `fit`.

    The message says which law broke, in which statistic or parameter, and the likely cause.
    """
    subject = _Subject(model, data, keywords, MOST_ROWS)
    params = subject.run(_init, subject.seed, subject.batch())
    _check_shapes(subject, params)
    _check_sums(subject, subject.step(params, subject.batch()))
    start, (params, settled) = params, _check_ascent(subject, params)
    directions = [_direction(subject, params, np.random.default_rng(seed)) for seed in range(4)]
    if settled:
        _check_gradient(subject, params, directions + _never_moved(subject, start, params))
    _check_samples(subject, params, directions)


def _init(model: Model, seed: Any, batch: Batch) -> Params:
    return jax.tree.map(jnp.asarray, model.init(jax.random.key(seed), batch))


def _evaluate(model: Model, params: Params, batch: Batch) -> tuple[Stats, Any]:
    stats, objective = loop.e_step(model, params, batch, None)
    return stats, objective + model.log_prior(params)


def _m_step(model: Model, params: Params, stats: Stats) -> Params:
    return jax.tree.map(jnp.asarray, model.m_step(params, stats))


def _shorten(model: Model, old: Params, new: Params, size: Any) -> Params:
    return model.shorten(old, new, size)


def _slope(model: Model, params: Params, direction: Params, batch: Batch) -> Any:
    return jax.jvp(lambda moved: _evaluate(model, moved, batch)[1], (params,), (direction,))[1]


def _scores(model: Model, params: Params, direction: Params, batch: Batch) -> Any:
    return jax.jvp(lambda moved: model.log_prob(moved, batch), (params,), (direction,))[1]


def _apply(packed: Packed, *arguments: Any) -> Any:
    function, model = packed.unpack()
    return function(model, *arguments)


class _Subject:
    """A model as a fit would prepare it, and whole units of its data."""

    def __init__(self, model: Model, data: Any, keywords: Keywords, most_rows: int | None) -> None:
        require_model(model)
        options = Options.of({**keywords, "dtype": "float64", "keep_codes": True}, [model])
        if options.fixed or options.prior:
            raise ValueError("fixed and prior are not supported here. Check the model without them.")
        data, self.seed = options.datasets([model], data)[0], np.uint32(options.seed % 2**32)
        model = model.bind(data.schema)
        refuse_unsuitable(model, data, data.schema)
        data = data.ungrouped if model.units is Units.ROWS else data
        if most_rows and model.units is Units.SEQUENCES:
            data = data.cut(min(data.n // 4 + 1, most_rows // 4))
        self.data = (
            data.take(data.draw(np.random.default_rng(0), most_rows)) if data.n > (most_rows or data.n) else data
        )
        self.model, self.name = model.prepare(data.summary), model.title
        self.units = np.arange(len(self.data.lengths))

    def batch(self, units: np.ndarray | None = None, factors: Any = 1.0) -> Batch:
        """Of these units, with their weights times `factors`."""
        data, units = self.data, self.units if units is None else units
        lengths = data.lengths[units]
        rows = units if data.edges is None else np.concatenate([np.arange(*data.edges[u : u + 2]) for u in units])
        weights = data.weights[rows] * np.repeat(np.broadcast_to(factors, len(units)), lengths)
        part = data.take(Drawn(rows, weights, None if data.edges is None else lengths))
        return Batch.from_rows(part)._replace(groups=None if data.edges is None else part.groups_buffer[: part.n])

    def run(self, function: Any, *arguments: Any) -> Any:
        return jax.tree.map(np.asarray, compiled(_apply, True)(Packed.of((function, self.model)), *arguments))

    def step(self, params: Params, batch: Batch) -> Params:
        """As the engine takes it: a generalised step is shortened until it does no harm."""
        stats, objective = self.run(_evaluate, params, batch)
        new = whole = self.run(_m_step, params, stats)
        for size in () if self.model.exact else (1 / 4, 1 / 16, 1 / 64, 1 / 256, 0.0):
            if self.run(_evaluate, new, batch)[1] >= objective:
                break
            new = self.run(_shorten, params, whole, size)
        return new

    def fail(self, law: str, finding: str, cause: str) -> None:
        raise AssertionError(f"{self.name} breaks the law that {law}: {finding}. {cause}")


def _check_shapes(subject: _Subject, params: Params) -> None:
    stats, objective = subject.run(_evaluate, params, subject.batch())
    for name, values in {"the objective": objective, **named_leaves(stats, "stats")}.items():
        if not np.isfinite(values).all():
            subject.fail(
                "its start is valid", f"{name} is not finite", "Look at init, and for a log of zero in e_step."
            )
    if not possible(objective):
        subject.fail("its start is valid", "some row has no probability", "Leave out the rows that it cannot give.")
    old, new = (
        {n: f"{v.dtype}{list(v.shape)}" for n, v in named_leaves(p, "params").items()}
        for p in (params, subject.run(_m_step, params, stats))
    )
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            finding = f"{name} is {old.get(name, 'absent')} from init and {new.get(name, 'absent')} from m_step"
            subject.fail("shapes and dtypes are stable", finding, "m_step must return what init returns, in floats.")


def _check_sums(subject: _Subject, params: Params) -> None:
    def sums(units: np.ndarray, factors: Any = 1.0, replaced: bool = False) -> dict[str, np.ndarray]:
        batch = subject.batch(units, factors)
        if replaced and batch.observed is not None:
            batch = batch._replace(x=np.where(batch.observed, batch.x, batch.x.max(axis=0)))
        stats, objective = subject.run(loop.e_step, params, batch, None)
        return {**named_leaves(stats, "stats"), "the objective": objective}

    units = subject.units
    head, tail = np.split(units, [max(1, len(units) // 3)])
    doubled, in_head = np.r_[units, head], units < len(head)
    first, whole = sums(head), sums(units)
    rest = sums(tail) if len(tail) else dict.fromkeys(first, np.zeros(()))
    for name in whole:
        if whole[name].shape != first[name].shape:
            subject.fail("blocks add up", f"the shape of {name} depends on the number of rows", "Sum it over the rows.")
    unweighted = "Multiply each row's term by batch.weights, exactly once."
    laws = {
        "blocks add up": (
            {name: first[name] + rest[name] for name in whole},
            whole,
            "It must be a sum over the rows, not a mean, and a row's term must not depend on other rows. Divide in "
            "m_step, and add a prior once, in log_prior.",
        ),
        "rows of weight zero change nothing": (sums(doubled, np.arange(len(doubled)) < len(units)), whole, unweighted),
        "what stands in for a missing cell changes nothing": (sums(units, replaced=True), whole, "Use batch.observed."),
        "a weight of 2 equals a repeated row": (sums(units, 1.0 + in_head), sums(doubled), unweighted),
    }
    for law, (found, wanted, cause) in laws.items():
        for name in wanted:
            size = np.abs(first[name]).max(initial=0) + np.abs(wanted[name]).max(initial=0) + 1e-300
            if not (error := np.abs(found[name] - wanted[name]).max(initial=0)) <= 1e-7 * size + 1e-12:
                subject.fail(law, f"{name} is off by {error / size:.2g} of its size", cause)


def _check_ascent(subject: _Subject, params: Params) -> tuple[Params, bool]:
    """Gives the last parameters, and whether they are a fixed point."""
    batch = subject.batch()
    objective = subject.run(_evaluate, params, batch)[1]
    size = abs(objective) + batch.weights.sum()
    for count in range(1, 1 + (STEPS if subject.model.gain_a_row else MOST_STEPS)):
        new = subject.step(params, batch)
        value = subject.run(_evaluate, new, batch)[1]
        if not value >= objective - 1e-9 * size:
            # Blame the parameter that does best when it is left as it was.
            held = [
                subject.run(_evaluate, _swapped(new, params, i), batch)[1] for i in range(len(jax.tree.leaves(new)))
            ]
            name = list(named_leaves(new, "params"))[int(np.argmax(np.nan_to_num(held, nan=-np.inf)))]
            subject.fail(
                "every step ascends",
                f"step {count} takes the objective from {objective:.8g} to {value:.8g}, most likely through {name}",
                "Check its formula in m_step, and that e_step's objective is the one that m_step raises."
                + ("" if np.isfinite(value) else " Or a component has collapsed: try fewer, or more data."),
            )
        params, gain, objective = new, value - objective, value
        if count >= 3 and abs(gain) < 1e-13 * size:
            return params, True
    return params, False


def _swapped(tree: Any, other: Any, position: int) -> Any:
    """`tree` with one leaf from `other`."""
    leaves, structure = jax.tree.flatten(tree)
    leaves[position] = jax.tree.leaves(other)[position]
    return jax.tree.unflatten(structure, leaves)


def _direction(subject: _Subject, params: Params, rng: np.random.Generator) -> Params:
    """How the M-step moves as the units are reweighted at random: a way that every constraint allows, and about as long
    as a standard error."""
    noise = 1e-4 * rng.standard_normal(len(subject.units))
    ends = (subject.run(_evaluate, params, subject.batch(None, 1 + sign * noise))[0] for sign in (1, -1))
    with np.errstate(invalid="ignore"):
        return jax.tree.map(
            lambda a, b: np.nan_to_num((a - b) / 2e-4), *(subject.run(_m_step, params, s) for s in ends)
        )


def _never_moved(subject: _Subject, start: Params, params: Params) -> list[Params]:
    """A direction in the parameters that no step has changed. A mixture may hold some on purpose."""
    held = jax.tree.map(
        lambda old, new: 0.01 * np.nan_to_num(np.abs(new) + (new == 0)) * (old == new).all(), start, params
    )
    return [] if isinstance(subject.model, Discrete) else [held]


def _by_parameter(direction: Params) -> dict[str, Params]:
    zeros = jax.tree.map(np.zeros_like, direction)
    return {name: _swapped(zeros, direction, i) for i, name in enumerate(named_leaves(direction, "params"))}


def _check_gradient(subject: _Subject, params: Params, directions: list[Params]) -> None:
    """Along a standard error, the log-likelihood's slope is about the distance from the optimum in standard errors."""
    slope = functools.partial(subject.run, _slope, params)
    for direction in directions:
        if abs(total := slope(direction, subject.batch())) > 0.01:
            slopes = {name: abs(slope(part, subject.batch())) for name, part in _by_parameter(direction).items()}
            subject.fail(
                "a fixed point has zero gradient",
                f"EM stops at a slope of {abs(total):.2g}, most of it in {max(slopes, key=slopes.__getitem__)}",
                "m_step does not maximise over that parameter: check its formula and the statistics behind it.",
            )


def _check_samples(subject: _Subject, params: Params, directions: list[Params]) -> None:
    """Under its own samples, the gradient of a log density has mean zero."""
    model, rng = subject.model, np.random.default_rng(0)
    count, length = (1000, 5) if model.units is Units.SEQUENCES else (1, 5000)
    if any(values is not None for values in subject.data.conditions) or (length > 5 and subject.data.edges is not None):
        return
    try:
        x = np.concatenate([np.reshape(model.sample(params, rng, length)[0], (length, -1)) for _ in range(count)])
        batch = Batch.of(x.astype(float), groups=np.arange(len(x)) // length * length if count > 1 else None)
        subject.run(_scores, params, directions[0], batch)
    except NotImplementedError:
        return

    def z_score(direction: Params) -> float:
        scores = subject.run(_scores, params, direction, batch).reshape(count if count > 1 else length, -1).sum(axis=1)
        return abs(scores.mean()) * len(scores) ** 0.5 / (scores.std() + 1e-6 / len(scores) ** 0.5)

    for direction in directions:
        if not z_score(direction) < 6:
            each = {name: np.nan_to_num(z_score(part)) for name, part in _by_parameter(direction).items()}
            subject.fail(
                "samples agree with the density",
                f"they point to another value of {max(each, key=each.__getitem__)}",
                "Check how sample uses that parameter (a rate for a scale, a variance for a deviation), and that "
                "log_prob has every term that depends on it.",
            )
