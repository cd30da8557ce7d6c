"""Counts and classes whose log rate or log odds is linear in the covariates."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from latentkit._util.checks import listed
from latentkit.core.batch import Batch
from latentkit.core.fixed import count_fixed
from latentkit.core.module import replace
from latentkit.core.numerics import AnyArray, matmul, namespace
from latentkit.core.parameters import COLUMN, Axis, Estimates, Over, Param
from latentkit.core.records import UNIDENTIFIED, Collapse, Context, Diagnosis, Evidence, Hints, Inputs, Moments
from latentkit.core.rules import one_hot
from latentkit.data.schema import Alphabet, Expected, Labels, Schema, as_alphabet
from latentkit.data.summary import Summary
from latentkit.families.poisson import COUNTS, log_factorial
from latentkit.families.regression import newton
from latentkit.families.regression.base import Regression
from latentkit.families.regression.design import Design, squeezed, unsqueezed
from latentkit.families.regression.newton import Coefficients, Curvature

MAX_CLASSES = 200
MAX_LOG_RATE = 60  # far above the log of any count


class _Generalised(Regression):
    """A generalised linear model of one column, fitted by one Newton step per pass."""

    measure, exact = "discrete", False
    extra: ClassVar[str]  # the key of the entry in `extras` that it reads

    def parameters(self) -> dict[str, Param]:
        return {"coefficients": self._coefficients(COLUMN)}

    def inputs(self) -> Inputs:
        return (
            super().inputs()._replace(values=COUNTS, extras=(self.extra,), n_columns=1, invalid_rows=self._invalid_rows)
        )

    def hints(self) -> Hints:
        return Hints(self._coordinates, standardised=self._standardised)

    @abstractmethod
    def _coordinates(self, batch: Batch) -> np.ndarray:
        """The rows on the scale of the linear predictor."""

    def prepare(self, context: Context) -> Self:
        if (schema := context.schema).n_columns != 1:
            raise ValueError(
                f"{type(self).__name__} models one column, got {schema.n_columns}. Name it with columns=, or give "
                "each column its own family in Independent."
            )
        return super().prepare(context)

    def _intercepts_only(self, intercepts: np.ndarray, n_components: int) -> Coefficients:
        values = intercepts[:, None] * np.eye(1, self.design.size)
        return Coefficients(values[None].repeat(n_components, axis=0), np.zeros(n_components))

    def _linear(self, params: Coefficients, batch: Batch) -> Float[Array, "k m n"]:
        k, m, f = params.values.shape
        return matmul(params.values.reshape(k * m, f), self.design.features(batch)).reshape(k, m, -1)

    def _extra(self, batch: Batch, default: float) -> AnyArray:
        return (batch.extras or {}).get(self.extra, np.full(len(batch.x), default, batch.x.dtype))

    def _invalid_rows(self, batch: Batch) -> Iterator[tuple[np.ndarray, str]]:
        if self._extra(batch, 0).ndim != 1:
            raise ValueError(f"extras[{self.extra!r}] must be one number per row.")
        return iter(())

    def m_step(self, params: Coefficients, stats: Curvature) -> Coefficients:
        free = jnp.broadcast_to(self.design.varying, params.values.shape[1:])
        step = jax.vmap(lambda values, sums, fixed: newton.step(values, sums, free, self.design, fixed))
        return step(params.values, stats, self._fixed_coefficients)

    def impose(self, params: Coefficients) -> Coefficients:
        return params._replace(values=self._imposed(params.values))

    def shorten(self, old: Coefficients, new: Coefficients, size: Scalar | float) -> Coefficients:
        return new.shortened(old, size)

    def metric(self, params: Coefficients) -> Coefficients:
        return params.metric()

    def n_params(self, params: Coefficients) -> int:
        return params.values[:, :, 0].size * int(self.design.varying.sum()) - count_fixed(self._fixed_coefficients)

    def _standardised(self, params: Coefficients) -> np.ndarray:
        return params.values.reshape(len(params.values), -1)

    def collapse(self, params: Coefficients, mass: np.ndarray, summary: Summary) -> Collapse | None:
        return self._too_few_rows(mass, 1)

    def diagnose(self, params: Coefficients, evidence: Evidence | None = None) -> Diagnosis:
        undetermined = params.undetermined()
        flagged = np.broadcast_to(self.design.tied, params.values.shape).copy()
        flagged[undetermined] = True
        found = super().diagnose(params)._replace(flags={"coefficients": squeezed(np.where(flagged, UNIDENTIFIED, ""))})
        separation = (
            f"The coefficients of component {listed(undetermined)} are not determined: the covariates separate its "
            "outcomes perfectly or nearly so, and their size means nothing."
        )
        return found.with_note(separation if len(undetermined) else None)

    def estimates(self, params: Coefficients) -> Estimates:
        return {"coefficients": squeezed(self.design.in_units(params.values))}

    def from_estimates(self, estimates: Estimates, like: Coefficients) -> Coefficients:
        return Coefficients(self.design.from_units(unsqueezed(estimates["coefficients"])), np.zeros(len(like.values)))


class PoissonRegression(_Generalised):
    """Counts with log rate = coefficients . (1, covariates) + offset. The offset is `extras["offset"]`, or 0.

    Args:
        uses: the names or positions of the covariates to use. By default all of them.

    Estimates:
        coefficients: components by inputs, with the intercept first.

    Example:
        >>> model = lk.MixtureOfExperts(lk.PoissonRegression(uses=["age"]), 2)
    """

    extra = "offset"

    def __init__(self, uses: Any = None) -> None:
        self.design = Design(uses)

    def _invalid_rows(self, batch: Batch) -> Iterator[tuple[np.ndarray, str]]:
        yield from super()._invalid_rows(batch)
        yield np.abs(self._extra(batch, 0)) > 100, "has an offset past 100. The offset is the log of the exposure."

    def _coordinates(self, batch: Batch) -> np.ndarray:
        return np.log(batch.x + 0.5) - self._extra(batch, 0)[:, None]

    def init(self, batch: Batch, n_components: int) -> Coefficients:
        xp = namespace(batch.x)
        return self._intercepts_only(
            xp.log((batch.x.sum(axis=0) + 0.5) / xp.exp(self._extra(batch, 0).astype(float)).sum()), n_components
        )

    def _log_rates(self, params: Coefficients, batch: Batch) -> Float[Array, "k n"]:
        """The log rates are capped, so that rows far from a component add nothing infinite to its sums."""
        return jnp.minimum(self._linear(params, batch)[:, 0] + self._extra(batch, 0)[None], MAX_LOG_RATE)

    def log_prob(self, params: Coefficients, batch: Batch) -> Float[Array, "k n"]:
        log_rates, counts = self._log_rates(params, batch), jnp.asarray(batch.x, float).T
        return (counts * log_rates - jnp.exp(log_rates) - log_factorial(counts)).astype(jnp.result_type(batch.x))

    def statistics(self, params: Coefficients, batch: Batch, resp: Float[Array, "k n"]) -> Curvature:
        features = self.design.features(batch)
        expected = resp * jnp.exp(self._log_rates(params, batch))
        gradient = matmul(resp * batch.x.T - expected, features.T)[:, None]
        information = matmul((expected[:, None] * features[None]).reshape(-1, len(batch.x)), features.T)
        return Curvature(resp.sum(axis=1), gradient, information.reshape(len(resp), len(features), -1))

    def conditional_params(self, params: Coefficients, batch: Batch) -> Float[Array, "n k 1"]:
        return jnp.exp(self._log_rates(params, batch)).T[:, :, None]

    def moments(self, params: Coefficients, conditions: Any) -> Moments:
        return Moments(conditions, conditions)

    def sample_given(
        self, params: Coefficients, rng: np.random.Generator, labels: np.ndarray, conditions: Any, history: Any
    ) -> np.ndarray:
        return rng.poisson(conditions[np.arange(len(labels)), labels]).astype(float)


class LogisticRegression(_Generalised):
    """Two or more classes, or successes out of `extras["trials"]`. The log odds are against the first class.

    Args:
        uses: the names or positions of the covariates to use. By default all of them.
        classes: the classes, in order. By default the column's distinct values, sorted.

    Estimates:
        coefficients: components by inputs, with the intercept first. With more than two classes there is an axis
            between, for all classes but the first.

    Example:
        >>> model = lk.Mixture(lk.LogisticRegression(classes=["no", "yes"]), 2)
    """

    classes: Alphabet | None = eqx.field(static=True)
    alphabet: Alphabet | None = eqx.field(default=None, init=False, repr=False, static=True)  # None for counts
    extra = "trials"

    def __init__(self, uses: Any = None, classes: Any = None) -> None:
        self.design, self.classes = Design(uses), None if classes is None else as_alphabet(classes)

    def parameters(self) -> dict[str, Param]:
        labels = np.array(list(map(str, (self.alphabet or (0, 1))[1:])), object)
        classes = Axis(Over.LEVELS, len(labels) if self.design.names else None, labels, n_omitted=1)
        return {"coefficients": self._coefficients(classes)}

    def inputs(self) -> Inputs:
        def expected(schema: Schema) -> list[Expected]:
            return [COUNTS if "trials" in schema.extras else Labels(self.classes)] * schema.n_columns

        return super().inputs()._replace(values=expected)

    def prepare(self, context: Context) -> Self:
        prepared = super().prepare(context)
        schema = context.schema
        alphabet = schema.alphabets[0]
        if self.classes is None and any(isinstance(symbol, float) for symbol in alphabet or ()):
            raise ValueError(
                f"Column {schema.name(0)} holds fractions, which are not classes. For proportions, model the counts "
                "of successes, and pass extras={'trials': ...}."
            )
        if alphabet and not 2 <= len(alphabet) <= MAX_CLASSES:
            raise ValueError(
                f"LogisticRegression needs 2 to {MAX_CLASSES} classes, and {schema.name(0)} has {len(alphabet)}. "
                "For counts of successes, pass extras={'trials': ...}."
            )
        return replace(prepared, alphabet=alphabet)

    def _invalid_rows(self, batch: Batch) -> Iterator[tuple[np.ndarray, str]]:
        yield from super()._invalid_rows(batch)
        if self.alphabet is None:
            trials = self._extra(batch, 1)
            yield ~COUNTS.allows(trials), "has a number of trials that is not a whole number, 0 or more."
            observed = True if batch.observed is None else batch.observed[:, 0]
            yield (batch.x[:, 0] > trials) & observed, "has more successes than trials."

    def _counts(self, batch: Batch) -> Float[Array, "m n"]:
        values = jnp.asarray(batch.x, float)[:, 0]
        if self.alphabet is None:
            return jnp.stack([jnp.maximum(self._extra(batch, 1) - values, 0), values])
        return one_hot(values.astype(np.int32), jnp.zeros((len(self.alphabet), len(values))))

    def _coordinates(self, batch: Batch) -> np.ndarray:
        if self.alphabet is None:
            return np.log((batch.x + 0.5) / (np.abs(self._extra(batch, 1)[:, None] - batch.x) + 0.5))
        return np.eye(len(self.alphabet))[batch.x[:, 0].astype(int), 1:]

    def hints(self) -> Hints:
        """A start's partition by class would separate the classes perfectly, unless it is smoothed."""
        return super().hints()._replace(init_smoothing=0.0 if self.alphabet is None else 0.3)

    def init(self, batch: Batch, n_components: int) -> Coefficients:
        return self._intercepts_only(np.zeros(len(self.alphabet or (0, 1)) - 1), n_components)

    def _log_probabilities(self, params: Coefficients, batch: Batch) -> Float[Array, "k m n"]:
        logits = jnp.pad(self._linear(params, batch), ((0, 0), (1, 0), (0, 0)))
        return jax.vmap(lambda each: newton.log_softmax(each, batch))(logits)

    def log_prob(self, params: Coefficients, batch: Batch) -> Float[Array, "k n"]:
        counts = self._counts(batch)
        log_prob = (counts[None] * self._log_probabilities(params, batch)).sum(axis=1)
        if self.alphabet is None:
            log_prob += (log_factorial(counts.sum(axis=0)) - log_factorial(counts).sum(axis=0))[None]
        return log_prob.astype(jnp.result_type(batch.x))

    def statistics(self, params: Coefficients, batch: Batch, resp: Float[Array, "k n"]) -> Curvature:
        probabilities = jnp.exp(self._log_probabilities(params, batch))
        counts = resp[:, None] * self._counts(batch)[None]
        return jax.vmap(newton.softmax_curvature, (0, 0, None))(probabilities, counts, self.design.features(batch))

    def conditional_params(
        self, params: Coefficients, batch: Batch
    ) -> tuple[Float[Array, "n k m"], Float[Array, " n"]]:
        """Each row's probabilities of the classes, and its number of trials."""
        probabilities = jnp.exp(self._log_probabilities(params, batch)).transpose(2, 0, 1)
        return probabilities, jnp.asarray(self._extra(batch, 1), float)

    def moments(self, params: Coefficients, conditions: Any) -> Moments:
        """The moments of the successes, or of the second class's indicator. With more classes, of every indicator."""
        probabilities, trials = conditions[0], conditions[1][:, None, None]
        probabilities = probabilities[:, :, 1:] if probabilities.shape[2] == 2 else probabilities
        return Moments(trials * probabilities, trials * probabilities * (1 - probabilities))

    def sample_given(
        self, params: Coefficients, rng: np.random.Generator, labels: np.ndarray, conditions: Any, history: Any
    ) -> np.ndarray:
        probabilities = conditions[0][np.arange(len(labels)), labels]
        counts = rng.multinomial(conditions[1].astype(int), probabilities / probabilities.sum(axis=1, keepdims=True))
        return (counts[:, 1] if self.alphabet is None else counts.argmax(axis=1))[:, None].astype(float)

    def impute(
        self, params: Coefficients, values: Any, resp: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        if rng is not None or self.alphabet is None:
            return super().impute(params, values, resp, rng)
        return np.einsum("nk,nkm->nm", resp, values[0]).argmax(axis=1)[:, None]
