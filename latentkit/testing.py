"""Help for the author of a model: the laws that it must obey, and a fit without compilation."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Packed, leaves_by_path
from latentkit.core.batch import Batch
from latentkit.core.latent_model import LatentVariableModel, with_classes
from latentkit.core.model import Model
from latentkit.core.module import title
from latentkit.core.numerics import AnyArray, possible
from latentkit.core.parameters import Params, Stats
from latentkit.core.records import Context, Units
from latentkit.data.dataset import RowSelection
from latentkit.engine import loop
from latentkit.fitting.fitter import require_model
from latentkit.fitting.options import Keywords, Options
from latentkit.reading.rows import refuse_unsuitable

MOST_ROWS = 2000  # larger data is sampled
STEPS = 30  # the number of gradient steps that are checked for ascent
MOST_STEPS = 3000  # the most EM steps that are taken in search of a fixed point


class Pass(NamedTuple):
    """One pass of `step_through`: the parameters, and the statistics and the objective at them."""

    params: Params
    stats: Stats
    objective: float


def step_through(model: Model, data: Any, **keywords: Unpack[Keywords]) -> Iterator[Pass]:
    """Run plain EM from the model's own `init` without compilation, so that `print` and `breakpoint` work in it.

    Args:
        model: the model to debug.
        data: as for `fit`. Its keywords for the data apply too, as does `seed`; `fixed` and `prior` are refused.

    Returns:
        An endless iterator. Each item has the `params` of a pass, and the `stats` and the `objective` at them.

    Example:
        >>> passes = lk.testing.step_through(lk.Mixture(lk.Poisson(), 2), [0, 1, 0, 2, 1, 9, 12, 8, 11])
        >>> first, second = next(passes), next(passes)
        >>> second.objective >= first.objective
        True
    """
    case = _Case(model, data, keywords, None)
    model, params, stats = case.model, None, None
    while True:
        with jax.enable_x64(True), jax.disable_jit():
            batch = case.batch().select(jnp.asarray)
            params = _init(model, case.seed, batch) if stats is None else _m_step(model, params, stats)
            stats, objective = _evaluate(model, params, batch)
        yield Pass(jax.tree.map(np.asarray, params), jax.tree.map(np.asarray, stats), float(np.asarray(objective)))


def check_model(model: Model, data: Any, **keywords: Unpack[Keywords]) -> None:
    """Check that a model obeys the laws that the engine relies on. It returns None if all of them hold.

    The checks are that shapes and dtypes are stable, that statistics add up over blocks and respect weights and missing
    cells, that every step ascends, that a fixed point has zero gradient, and that samples agree with the density.

    Args:
        model: the model to check. To check a `Distribution` or a `Family`, put it in a `Mixture`.
        data: as for `fit`. Its keywords for the data apply too, as does `seed`; `fixed` and `prior` are refused. About
            2,000 rows at most are used.

    Raises:
        AssertionError: if a law is broken. The message names the law, the statistic or parameter, and the likely cause.

    Example:
        >>> lk.testing.check_model(lk.Mixture(lk.Poisson(), 2), [0, 1, 0, 2, 1, 9, 12, 8, 11])
    """
    case = _Case(model, data, keywords, MOST_ROWS)
    params = case.run(_init, case.seed, case.batch())
    _check_shapes(case, params)
    _check_sums(case, case.step(params, case.batch()))
    start = params
    params, converged = _check_ascent(case, params)
    directions = [_direction(case, params, np.random.default_rng(seed)) for seed in range(4)]
    if converged:
        _check_gradient(case, params, directions + _never_moved(case, start, params))
    _check_samples(case, params, directions)


def _init(model: Model, seed: AnyArray, batch: Batch) -> Params:
    return jax.tree.map(jnp.asarray, model.init(jax.random.key(seed), batch))


def _evaluate(model: Model, params: Params, batch: Batch) -> tuple[Stats, jax.Array]:
    stats, objective = loop.e_step(model, params, batch, None)
    return stats, objective + model.log_prior(params)


def _m_step(model: Model, params: Params, stats: Stats) -> Params:
    return jax.tree.map(jnp.asarray, model.m_step(params, stats))


def _shorten(model: Model, old: Params, new: Params, size: AnyArray) -> Params:
    return model.shorten(old, new, size)


def _slope(model: Model, params: Params, direction: Params, batch: Batch) -> jax.Array:
    return jax.jvp(lambda moved: _evaluate(model, moved, batch)[1], (params,), (direction,))[1]


def _scores(model: Model, params: Params, direction: Params, batch: Batch) -> jax.Array:
    return jax.jvp(lambda moved: model.log_prob(moved, batch), (params,), (direction,))[1]


def _apply(packed: Packed, *arguments: Any) -> Any:
    function, model = packed.unpack()
    return function(model, *arguments)


class _Case:
    """A model as a fit would prepare it, and whole units of its data."""

    def __init__(self, model: Model, data: Any, keywords: Keywords, most_rows: int | None) -> None:
        require_model(model)
        options = Options.of({**keywords, "dtype": "float64", "keep_codes": True}, [model])
        if options.fixed or options.prior:
            raise ValueError("fixed and prior are not supported here. Check the model without them.")
        data = options.datasets([model], data)[0]
        self.seed = np.uint32(options.seed % 2**32)
        model = model.prepare(Context(data.schema))
        refuse_unsuitable(model, data, data.schema)
        data = data.ungrouped if model.units is Units.ROWS else data
        if most_rows and model.units is Units.SEQUENCES:
            data = data.cut(min(data.n // 4 + 1, most_rows // 4))
        self.data = data
        if most_rows and data.n > most_rows:
            self.data = data.take(data.draw(np.random.default_rng(0), most_rows))
        classes = with_classes(model)
        live = np.ones(classes.n_components if classes else 1)
        self.model = model.prepare(Context(data.schema, data.summary, live=live))
        self.name = title(model)
        self.units = np.arange(len(self.data.lengths))

    def batch(self, units: np.ndarray | None = None, factors: float | np.ndarray = 1.0) -> Batch:
        """A batch of these units (by default, all), with their weights multiplied by `factors`."""
        data, units = self.data, self.units if units is None else units
        lengths = data.lengths[units]
        rows = units if data.edges is None else np.concatenate([np.arange(*data.edges[u : u + 2]) for u in units])
        weights = data.weights[rows] * np.repeat(np.broadcast_to(factors, len(units)), lengths)
        part = data.take(RowSelection(rows, weights, None if data.edges is None else lengths))
        return Batch.from_rows(part)._replace(groups=None if data.edges is None else part.groups_buffer[: part.n])

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return jax.tree.map(np.asarray, compiled(_apply, True)(Packed.of((function, self.model)), *arguments))

    def step(self, params: Params, batch: Batch) -> Params:
        """One EM step as the engine takes it: a generalised step is shortened until the objective does not fall."""
        stats, objective = self.run(_evaluate, params, batch)
        new = whole = self.run(_m_step, params, stats)
        if self.model.exact:
            return new
        for size in (1 / 4, 1 / 16, 1 / 64, 1 / 256, 0.0):
            if self.run(_evaluate, new, batch)[1] >= objective:
                break
            new = self.run(_shorten, params, whole, size)
        return new

    def fail(self, law: str, finding: str, cause: str) -> None:
        raise AssertionError(f"{self.name} breaks the law that {law}: {finding}. {cause}")


def _check_shapes(case: _Case, params: Params) -> None:
    stats, objective = case.run(_evaluate, params, case.batch())
    for name, values in {"the objective": objective, **leaves_by_path(stats, "stats")}.items():
        if not np.isfinite(values).all():
            case.fail("its start is valid", f"{name} is not finite", "Look at init, and for a log of zero in e_step.")
    if not possible(objective):
        case.fail("its start is valid", "some row has no probability", "Leave out the rows that it cannot give.")
    old, new = (
        {n: f"{v.dtype}{list(v.shape)}" for n, v in leaves_by_path(p, "params").items()}
        for p in (params, case.run(_m_step, params, stats))
    )
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            finding = f"{name} is {old.get(name, 'absent')} from init and {new.get(name, 'absent')} from m_step"
            case.fail("shapes and dtypes are stable", finding, "m_step must return what init returns, in floats.")


def _check_sums(case: _Case, params: Params) -> None:
    def sums(units: np.ndarray, factors: float | np.ndarray = 1.0, replaced: bool = False) -> dict[str, np.ndarray]:
        batch = case.batch(units, factors)
        if replaced and batch.observed is not None:
            batch = batch._replace(x=np.where(batch.observed, batch.x, batch.x.max(axis=0)))
        stats, objective = case.run(loop.e_step, params, batch, None)
        return {**leaves_by_path(stats, "stats"), "the objective": objective}

    units = case.units
    head, tail = np.split(units, [max(1, len(units) // 3)])
    doubled, in_head = np.r_[units, head], units < len(head)
    first, whole = sums(head), sums(units)
    rest = sums(tail) if len(tail) else dict.fromkeys(first, np.zeros(()))
    for name in whole:
        if whole[name].shape != first[name].shape:
            case.fail("blocks add up", f"the shape of {name} depends on the number of rows", "Sum it over the rows.")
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
                case.fail(law, f"{name} is off by {error / size:.2g} of its size", cause)


def _check_ascent(case: _Case, params: Params) -> tuple[Params, bool]:
    """Check that every step ascends. Return the last parameters, and whether they are a fixed point."""
    batch = case.batch()
    objective = case.run(_evaluate, params, batch)[1]
    size = abs(objective) + batch.weights.sum()
    for count in range(1, 1 + (STEPS if case.model.hints().gradient_based else MOST_STEPS)):
        new = case.step(params, batch)
        value = case.run(_evaluate, new, batch)[1]
        if not value >= objective - 1e-9 * size:
            # Blame the parameter that does best when it is left as it was.
            reverted = [
                case.run(_evaluate, _swapped(new, params, i), batch)[1] for i in range(len(jax.tree.leaves(new)))
            ]
            name = list(leaves_by_path(new, "params"))[int(np.argmax(np.nan_to_num(reverted, nan=-np.inf)))]
            case.fail(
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


def _direction(case: _Case, params: Params, rng: np.random.Generator) -> Params:
    """The change in the M-step's result when the units are reweighted at random.

    Every constraint allows this direction, and it is about one standard error long.
    """
    noise = 1e-4 * rng.standard_normal(len(case.units))
    ends = (case.run(_evaluate, params, case.batch(None, 1 + sign * noise))[0] for sign in (1, -1))
    with np.errstate(invalid="ignore"):
        return jax.tree.map(lambda a, b: np.nan_to_num((a - b) / 2e-4), *(case.run(_m_step, params, s) for s in ends))


def _never_moved(case: _Case, start: Params, params: Params) -> list[Params]:
    """A direction in the parameters that no step has changed. A mixture may keep some fixed on purpose."""
    direction = jax.tree.map(
        lambda old, new: 0.01 * np.nan_to_num(np.abs(new) + (new == 0)) * (old == new).all(), start, params
    )
    return [] if isinstance(case.model, LatentVariableModel) else [direction]


def _by_parameter(direction: Params) -> dict[str, Params]:
    zeros = jax.tree.map(np.zeros_like, direction)
    return {name: _swapped(zeros, direction, i) for i, name in enumerate(leaves_by_path(direction, "params"))}


def _check_gradient(case: _Case, params: Params, directions: list[Params]) -> None:
    """Check for a zero gradient. The slope along a standard error is about the distance to the optimum, in errors."""
    slope = functools.partial(case.run, _slope, params)
    for direction in directions:
        if abs(total := slope(direction, case.batch())) > 0.01:
            slopes = {name: abs(slope(part, case.batch())) for name, part in _by_parameter(direction).items()}
            case.fail(
                "a fixed point has zero gradient",
                f"EM stops at a slope of {abs(total):.2g}, most of it in {max(slopes, key=slopes.__getitem__)}",
                "m_step does not maximise over that parameter: check its formula and the statistics behind it.",
            )


def _check_samples(case: _Case, params: Params, directions: list[Params]) -> None:
    """Check that the gradient of the log density has mean zero over the model's own samples."""
    model, rng = case.model, np.random.default_rng(0)
    count, length = (1000, 5) if model.units is Units.SEQUENCES else (1, 5000)
    if any(values is not None for values in case.data.conditions) or (length > 5 and case.data.edges is not None):
        return
    try:
        x = np.concatenate([np.reshape(model.sample(params, rng, length)[0], (length, -1)) for _ in range(count)])
        batch = Batch.of(x.astype(float), groups=np.arange(len(x)) // length * length if count > 1 else None)
        case.run(_scores, params, directions[0], batch)
    except NotImplementedError:
        return

    def z_score(direction: Params) -> float:
        scores = case.run(_scores, params, direction, batch).reshape(count if count > 1 else length, -1).sum(axis=1)
        return abs(scores.mean()) * len(scores) ** 0.5 / (scores.std() + 1e-6 / len(scores) ** 0.5)

    for direction in directions:
        if not z_score(direction) < 6:
            each = {name: np.nan_to_num(z_score(part)) for name, part in _by_parameter(direction).items()}
            case.fail(
                "samples agree with the density",
                f"they point to another value of {max(each, key=each.__getitem__)}",
                "Check how sample uses that parameter (a rate for a scale, a variance for a deviation), and that "
                "log_prob has every term that depends on it.",
            )
