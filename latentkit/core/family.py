"""What a family supplies: the distribution of a row within each component."""

from abc import abstractmethod
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from latentkit.core.batch import Batch
from latentkit.core.model import lacks
from latentkit.core.module import Module, title
from latentkit.core.numerics import matmul
from latentkit.core.parameters import Params, Stats
from latentkit.core.records import Context, Moments


class PseudoRows(NamedTuple):
    """A prior under which each component holds a share of every row, whatever else it holds.

    That is the conjugate prior of any exponential family.
    """

    shares: Any  # one for each component, and 0 for padding

    @classmethod
    def of(cls, context: Context) -> "PseudoRows | None":
        if context.prior is None or context.summary is None:
            return None
        return cls(context.prior.rows / context.summary.total_weight * context.live)

    def added(self, resp: Float[Array, "k n"], batch: Batch) -> Float[Array, "k n"]:
        return resp + (self.shares[:, None] * batch.weights[None]).astype(resp.dtype)

    def log_prob(self, log_prob: Float[Array, "k n"]) -> Float[Array, " n"]:
        return matmul(self.shares, jnp.where(self.shares[:, None] > 0, log_prob, 0))


class Family(Module):
    """The distribution of a row within each component, for all components at once, so that it can tie them.

    Write `init`, `log_prob`, `statistics` and `m_step`. A family sees data and responsibilities, and does not know
    where they came from. Under a latent structure of classes, every parameter has the component as its first axis,
    and a component with no mass must stay finite and enter no pooled sum.

    Example:
        >>> class UnitNormal(lk.Family):
        ...     def parameters(self):
        ...         return {"means": lk.extend.Param((lk.extend.COMPONENT,))}
        ...     def init(self, batch, n_components):
        ...         return {"means": np.zeros(n_components)}
        ...     def log_prob(self, params, batch):
        ...         return jax.scipy.stats.norm.logpdf(batch.x.T, params["means"].reshape(-1, 1))
        ...     def statistics(self, params, batch, resp):
        ...         return resp.sum(axis=1), resp @ batch.x[:, 0]
        ...     def m_step(self, params, stats):
        ...         return {"means": lk.extend.divide(stats[1], stats[0], params["means"])}
    """

    # Set under `prior=`, if the family has no prior of its own.
    _pseudo_rows: PseudoRows | None = eqx.field(default=None, init=False, repr=False)

    @abstractmethod
    def init(self, batch: Batch, n_components: int) -> Params:
        """Parameters under which each component covers all the data. `batch` may hold NumPy arrays."""

    @abstractmethod
    def log_prob(self, params: Params, batch: Batch) -> Float[Array, "k n"]:
        """log p(row | component)."""

    @abstractmethod
    def statistics(self, params: Params, batch: Batch, resp: Float[Array, "k n"]) -> Stats:
        """Sums over the rows. `resp` already includes the rows' weights."""

    @abstractmethod
    def m_step(self, params: Params, stats: Stats) -> Params:
        """The parameters that maximise the expected log-likelihood."""

    def sample(self, params: Params, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        """A row from each of the labelled components, drawn with NumPy."""
        raise lacks(self, "sample")

    def moments(self, params: Params, conditions: Any) -> Moments | None:
        """The columns' means and variances in each component. `conditions` are from `conditional_params`, or None."""
        return None

    def conditional_params(self, params: Params, batch: Batch) -> Any:
        """What each row's distribution takes from its covariates, such as its mean, with the row first. Traced."""
        return None

    def sample_given(
        self, params: Params, rng: np.random.Generator, labels: np.ndarray, conditions: Any, history: Any
    ) -> np.ndarray:
        """`sample`, under `conditional_params` whose lags were zero. `history` holds the rows before the first."""
        return self.sample(params, rng, labels)

    def conditional_values(self, params: Params, batch: Batch, key: PRNGKeyArray | None) -> Any:
        """What `impute` needs to know of each row, with the row first. With a key, it is for a draw. Traced."""
        return self.conditional_params(params, batch)

    def impute(self, params: Params, values: Any, resp: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Rows by columns: the conditional means, given rows by components. With `rng`, a draw from each row's one.

        This default serves wherever the columns are independent within a component.
        """
        if rng is not None:
            return self.sample_given(params, rng, resp.argmax(axis=1), values, None)
        if (moments := self.moments(params, values)) is None:
            raise NotImplementedError(f"{title(self)} defines no moments method. Ask for draws instead.")
        return moments.mixed(resp).means


def as_family(given: Any) -> Family:
    """A family, from one or from anything with an `as_family` method, as a `Distribution` and some models have."""
    if hasattr(given, "as_family") and not isinstance(given, type):
        given = given.as_family()
    if isinstance(given, Family):
        return given
    if isinstance(given, Module):
        raise ValueError(f"{type(given).__name__} cannot serve as a family. Pass one, such as lk.Gaussian().")
    raise ValueError(f"family must be an instance of Family or Distribution, such as lk.Gaussian(); got {given!r}.")
