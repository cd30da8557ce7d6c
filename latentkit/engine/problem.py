"""A model, an algorithm and data, bound to their compiled programs."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from latentkit._compile.runtime import compiled
from latentkit._compile.trees import Layout, Packed, leaves_by_path
from latentkit.core.batch import Batch, Extent
from latentkit.core.description import refuse_unknown_names
from latentkit.core.latent_model import LatentVariableModel, with_classes
from latentkit.core.model import Model, defines
from latentkit.core.module import title
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import Estimates, Params, Stats
from latentkit.core.prior import Prior
from latentkit.core.records import Context, Units
from latentkit.core.rules import Rule
from latentkit.data.buffers import power_of_two
from latentkit.data.dataset import Dataset
from latentkit.data.schema import Schema
from latentkit.engine import loop, scoring
from latentkit.engine.algorithms import Algorithm, refuse_unused_rule
from latentkit.engine.loop import Limits, Setup
from latentkit.engine.preparation import as_fixed, is_built_in, keeping_fixed, prepared
from latentkit.engine.scoring import Likelihoods
from latentkit.execution import rows
from latentkit.execution.executor import Executor, InChunks, InMemory
from latentkit.execution.windows import Cost, Window
from latentkit.streams.stream import Stream

SWEEP_SECONDS = 0.03  # a sweep pads components only if a pass costs less; above it, a program per size is faster


def _log_prior(setup: Packed, x: AnyArray) -> jax.Array:
    model, _, layout = setup.unpack()
    return model.log_prior(layout.unravel(x))


def _imposed(setup: Packed, x: AnyArray) -> jax.Array:
    model, _, layout = setup.unpack()
    return layout.ravel(model.impose(layout.unravel(x)), jax.numpy)


def _shortened(setup: Packed, old: AnyArray, new: AnyArray, size: AnyArray) -> jax.Array:
    model, _, layout = setup.unpack()
    return layout.ravel(model.shorten(layout.unravel(old), layout.unravel(new), size), jax.numpy)


def _init(model: Packed, seed: AnyArray, batch: Batch) -> Params:
    return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf) * 1.0, model.unpack().init(jax.random.key(seed), batch))


def _evaluate(
    window: Window, setup: Packed, x: AnyArray, rule: Packed, passes: AnyArray, limits: AnyArray
) -> tuple[Stats, jax.Array]:
    unpacked, chosen = setup.unpack(), rule.unpack()
    if chosen is None:
        chosen = loop.rule_at(unpacked, passes, Limits(*limits))
    return loop.evaluate(unpacked, x, window, chosen)


_NO_RULE = Packed.of(None)


class Start(NamedTuple):
    """Where a run begins. With a rule, it begins with the M-step for that rule's responsibilities at `x`."""

    x: np.ndarray
    rule: Rule | None = None
    labels: np.ndarray | None = None
    subcomponents: np.ndarray | None = None  # where each component is a mixture
    seed: int | None = None  # only a fresh start has one, and gets the algorithm's warm-up
    outside: bool = False  # whether `x` breaks the model's constraints

    @property
    def needs_a_step(self) -> bool:
        """Whether it has no parameters to show before its first M-step."""
        return self.outside or self.rule is not None


class Problem:
    """Everything that the runs of one fit have in common. Parameters are passed around as one vector, `x`.

    Args:
        capacity: the number of components to pad a model of classes to, or None for no padding.
        shared: whether the models of a sweep should share compiled programs.
        schema: by default, the data's.
    """

    def __init__(
        self,
        model: Model,
        algorithm: Algorithm,
        data: Dataset,
        capacity: int | None,
        shared: bool,
        fixed: Mapping[str, Any] | None = None,
        prior: Prior | None = None,
        schema: Schema | None = None,
    ) -> None:
        classes = with_classes(model)
        self.n_components = classes.n_components if classes else 1
        self.capacity = capacity or self.n_components
        self.prior = prior
        self.fixed = {}
        live = 1.0 * (np.arange(self.capacity) < self.n_components)
        self.model = prepared(model, Context(schema or data.schema, data.summary, prior, live))
        self.algorithm = algorithm
        self.hints = self.model.hints()
        self._shared = shared and not fixed
        self.data, self.summary = data, data.summary
        self._init_batches = {}
        refuse_unused_rule(algorithm, model)
        template = self.classes.neutral_params(_sample(data), self.capacity) if self.classes else self._init(0)
        self.layout = Layout.of(template)
        built_in = is_built_in(model)
        if fixed or not built_in:
            params = self.params(self.layout.ravel(template, np))
            estimates = self.model.estimates(params)
            refuse_unknown_names(self.model, estimates)
            self.fixed = as_fixed(fixed or {}, estimates)
            self.model = keeping_fixed(self.model, self.fixed, params)
        self.cost = Cost.of(self.model, self.layout.size, self.capacity).of_data(data)
        self.block = self.cost.block(data)
        self._bind(data)
        self.template = self.imposed(self.layout.ravel(template, np))
        self.begin_at(self.template)
        if not built_in:
            self._refuse_unweighted()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "hints"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The hints hold functions, so they are rebuilt instead of pickled."""
        vars(self).update(state, hints=state["model"].hints())

    @property
    def classes(self) -> LatentVariableModel | None:
        """The model, if its latent values are classes."""
        return with_classes(self.model)

    @property
    def named(self) -> bool:
        """Whether labels or fixed values tell the components apart, so that they cannot be exchanged."""
        return any(values.ndim for values in self.fixed.values()) or self.data.conditions.known is not None

    def imposed(self, x: np.ndarray) -> np.ndarray:
        """`x` with the fixed values put in."""
        if not self.fixed:
            return x
        x = np.asarray(compiled(_imposed, True)(Packed.of(Setup(self.model, self.algorithm, self.layout)), x))
        if (name := self.violated_fixed(self.model.estimates(self.params(x)))) is not None:
            raise ValueError(f"{title(self.model)} has no valid parameters with these fixed {name}.")
        return x

    def violated_fixed(self, reached: Estimates) -> str | None:
        """The name of the first fixed estimate whose values in `reached` are not the fixed ones, or None."""
        for name, values in self.fixed.items():
            tolerance = 1e-3 * np.nanmax(np.abs(values)) + 1e-6 * np.abs(reached[name]).max()
            if (np.abs(reached[name] - values) > tolerance).any():
                return name
        return None

    def _refuse_unweighted(self) -> None:
        """Refuse a model whose sums depend on rows of weight zero, since blocks are padded with such rows."""
        idle, extent = self.windows[0].idle(), self.windows[0].extent
        batch = idle.batch._replace(extent=Extent(extent.first, np.minimum(np.asarray(extent.stop), 256)))
        window = idle._replace(batch=batch._replace(weights=np.zeros(len(batch.x), batch.x.dtype)))
        limits = np.zeros(len(Limits._fields))
        stats, objective = compiled(_evaluate, self.block.fast_compile)(
            window, self.setup, self.base_x, _NO_RULE, np.float64(0), limits
        )
        # What is not finite at the start for other reasons is reported by the loop.
        for name, leaf in {**leaves_by_path(stats, "stats"), "the objective": objective}.items():
            if np.asarray(leaf).any() and (np.isfinite(objective) or np.isfinite(leaf).all()):
                raise ValueError(
                    f"In {title(self.model)}, {name} does not use batch.weights. Blocks are padded with rows of weight "
                    "zero, so every statistic must be a weighted sum. A constant belongs in m_step or log_prior."
                )

    def begin_at(self, x: np.ndarray) -> None:
        """Make `x` the parameters that every start builds on. Whatever they forbid stays forbidden."""
        self.base_x = x
        traced = self.model.specialise(self.params(x), self._shared)
        if classes := with_classes(traced):
            traced = classes.for_any_size()
        self.setup = Packed.of(Setup(traced, self.algorithm, self.layout))
        self._describe = Packed.of((rows.describe, traced))
        # Scoring alone is twice as fast, but on small data is not worth a program of its own.
        self._score = self._describe if self.cost.is_cheap(self.data.n) else Packed.of((rows.score, traced))

    def _bind(self, data: Dataset) -> None:
        in_memory = InMemory(data, self.block, self.cost)
        self.data, self.windows = data, in_memory.windows
        self.executor: Executor = in_memory
        self.stream: Stream | None = None
        self.seconds = self.cost.seconds(data.n)
        # Between passes that run outside the compiled loop, the loop is given a window with no rows.
        idle = self.windows[0].idle()
        self.resident = len(self.windows) == 1 and len(idle.batch.x) == len(self.windows[0].batch.x)
        self.loop_window = self.windows[0] if self.resident else idle

    def on(self, data: Dataset) -> "Problem":
        """The same problem, and the same programs, on other rows."""
        other = copy.copy(self)
        if data.edges is not None and self.block.rows is not None and data.lengths.max() > self.block.rows:
            other.block = self.cost.block(data, self.block.fast_compile)
        other._bind(data)
        return other

    def over(self, stream: Stream) -> "Problem":
        """The same problem with its passes over a stream. The rows in memory must be a sample of that stream."""
        other = copy.copy(self)
        other.executor = InChunks(stream, self.cost, self.block.fast_compile)
        other.stream = stream
        other.resident = False
        return other

    def random_start(self, seed: int) -> Start:
        """A start from the model's own `init`."""
        return Start(self.imposed(self.layout.ravel(self._init(seed), np)))

    def _init(self, seed: int) -> Params:
        if self.data not in self._init_batches:
            self._init_batches[self.data] = _fixed_size_batch(self.data)
        return compiled(_init, True)(Packed.of(self.model), np.uint32(seed), self._init_batches[self.data])

    def params(self, x: np.ndarray) -> Params:
        """The model's own parameters, without padding."""
        params = self.layout.unravel(x)
        return classes.take(params, np.arange(self.n_components)) if (classes := self.classes) else params

    def log_prior(self, x: np.ndarray) -> float:
        if self.prior is None and (is_built_in(self.model) or not defines(self.model, "log_prior")):
            with jax.enable_x64(True):  # it is nearly always a plain zero, which needs no program
                return float(self.model.log_prior(self.layout.unravel(x)))
        return float(np.asarray(compiled(_log_prior, True)(self.setup, x)))

    def joint(self, x: np.ndarray) -> np.ndarray:
        """Rows by components: log p(row, component), with each row taken alone."""
        function = Packed.of((rows.joint, self.setup.unpack().model))
        cost = self.cost._replace(units=Units.ROWS)
        return rows.collect(function, self.layout.unravel(x), self.data.ungrouped, cost)[:, : self.n_components]

    def describe(self, x: np.ndarray) -> rows.RowScores:
        parts = rows.map_rows(
            self._describe, self.layout.unravel(x), self.data, self.block, self.cost, lambda _, found: found
        )
        return rows.RowScores(*map(np.concatenate, zip(*parts, strict=True)))

    def score(self, x: np.ndarray, below: float = -np.inf) -> Likelihoods:
        """The log-likelihood, and the worst of the rows whose log density is under `below`."""
        function = self._score if self.stream is None else Packed.of((rows.score, self.setup.unpack().model))
        return scoring.score(self.executor, function, self.layout.unravel(x), below)

    def evaluate(
        self, x: AnyArray, start: Start | None, passes_done: int, limits: np.ndarray
    ) -> tuple[Stats, AnyArray]:
        """The statistics and the objective from one pass, under the rule and the labels of `start` if it has any."""
        start = start or Start(x)
        executor = self.executor
        if start.labels is not None:
            executor = executor.with_partition(start.labels, start.subcomponents)
        rule = _NO_RULE if start.rule is None else Packed.of(start.rule)
        return executor.sum(_evaluate, self.setup, x, rule, np.float64(passes_done), limits)

    def at(self, x: np.ndarray) -> tuple[Stats, AnyArray]:
        """The statistics and the objective at `x`, under the rule that follows any warm-up."""
        return self.evaluate(x, None, self.algorithm.warm_up, np.zeros(len(Limits._fields)))

    def shortened(self, old: np.ndarray, new: np.ndarray, size: float) -> np.ndarray:
        return np.asarray(compiled(_shortened, True)(self.setup, old, new, np.float64(size)))

    def detached(self, data: Dataset) -> "Problem":
        """The same problem on a few rows, with no reference to the other rows, so that those can be freed."""
        other = self.on(data)
        other.summary, other._init_batches = data.summary, {}
        return other


def capacity_for(model: Model, data: Dataset, largest: int | None = None) -> int | None:
    """The number of components to pad to, so that fits of different sizes share a compiled program.

    It is None if padding would make a pass costly. `largest` is the most components of any model in a sweep.
    """
    if (classes := with_classes(model)) is None:
        return None
    k = classes.n_components
    wanted = largest or k
    capacity = 10 if wanted <= 10 else -(-wanted // 8) * 8
    with np.errstate(all="ignore"):  # only the shapes matter
        size = Layout.of(classes.neutral_params(_sample(data).select(lambda values: values[:2]), k)).size
    cost = Cost.of(model, size * capacity // k, capacity).of_data(data)
    affordable = cost.seconds(data.n) <= SWEEP_SECONDS if largest else cost.is_cheap(data.n)
    return capacity if affordable else None


def _sample(data: Dataset) -> Batch:
    sample = data.summary.sample
    return Batch.from_rows(data, data.summary.sampled)._replace(x=sample, weights=np.ones(len(sample)))


def _fixed_size_batch(data: Dataset) -> Batch:
    """Units from all over the data, padded to one of a few sizes, for a compiled `init`."""
    size = max(256 if data.n <= 256 else 2048, power_of_two(data.lengths.max()))
    sample = data if data.n <= size else data.take(data.draw(np.random.default_rng(0), size))
    n = sample.n if sample.edges is None else int(sample.edges[sample.edges <= size][-1])
    picks, real = np.arange(size) % n, np.arange(size) < n
    groups = (
        None if sample.edges is None else np.where(real, sample.groups_buffer[picks], np.arange(size, dtype=np.int32))
    )
    return Batch.from_rows(sample, picks)._replace(weights=sample.weights[picks] * real, groups=groups)
