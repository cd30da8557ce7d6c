"""What models, families, latent structures and gates have in common.

Methods that take a `Batch` or statistics are traced by JAX and must be pure. The others run once, on NumPy arrays.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Scalar

from latentkit._util.checks import estimate, listed
from latentkit.core.fixed import overwrite
from latentkit.core.numerics import AnyArray
from latentkit.core.parameters import Estimates, Param, Params, Stored
from latentkit.core.records import Collapse, Context, Diagnosis, Evidence, Hints, Inputs
from latentkit.data.summary import Summary

T = TypeVar("T", bound=eqx.Module)

# For each option: the steps that must heed it, and the members by which a class says that its own steps do.
_OPTIONS = {
    "missing cells": ({"e_step", "log_prob", "statistics", "m_step"}, {"missing_cells"}),
    "fixed": ({"m_step"}, {"hold", "parameters"}),
    "prior": ({"e_step", "m_step", "log_prior"}, {"prepare"}),
    "labels": ({"e_step"}, {"known_labels"}),
}


class Node(eqx.Module):
    """An Equinox module whose methods are quick to look up, and whose copies in other processes compare equal."""

    # Equinox wraps each method that is looked up in a new module, which costs more than a pass over small data.
    __getattribute__ = object.__getattribute__

    def __getstate__(self) -> dict[str, Any]:
        """Without Equinox's markers, whose copies differ, so that a worker would compile again for every pass."""
        return {name: value for name, value in vars(self).items() if not name.startswith("__")}


def replace(module: T, **fields: Any) -> T:
    """A copy of a module with some fields changed. `__init__` is not run again."""
    changed = object.__new__(type(module))  # several times faster than `copy.copy`, and a fit makes many
    vars(changed).update(module.__getstate__(), **fields)  # pyright: ignore[reportCallIssue, reportArgumentType]
    return changed


class _NothingFixed(dict[str, np.ndarray]):
    """An empty dict that can be the default of a field, which must have a hash."""

    def __hash__(self) -> int:
        return 0


jax.tree_util.register_pytree_node(_NothingFixed, lambda _: ((), None), lambda *_: _NothingFixed())


class _FixedEstimates:
    """Reads `_fixed` as a property would, but gives way to a field of a subclass that has the same name."""

    def __get__(self, module: "Module | None", owner: type) -> Estimates:
        if module is None:
            raise AttributeError("fixed")  # or that field would take this object for its default
        return module._fixed


def _withdrawn_options(cls: type) -> frozenset[str]:
    """A class that replaces a working step loses each option that the step must heed, unless it opts in again."""
    withdrawn, working = set(), set()
    for base in reversed(cls.__mro__[: cls.__mro__.index(Module)]):
        own = vars(base)
        for option, (steps, claims) in _OPTIONS.items():
            if claims & own.keys():
                withdrawn.discard(option)
            elif steps & working & own.keys():
                withdrawn.add(option)
        working |= {name for name, member in own.items() if not getattr(member, "__isabstractmethod__", False)}
    return frozenset(withdrawn)


class Module(Node):
    """The optional members of every model, family, latent structure and gate. A module holds hyperparameters only.

    Describe the estimates in `parameters`. The defaults of `n_params`, `estimates`, `from_estimates`, `hold` and
    `impose` follow from that description.

    Attributes:
        measure: "continuous" for a density, and "discrete" for a probability.
        missing_cells: whether its methods heed `batch.observed`.
        exact: whether `m_step` is sure to ascend. If not, the engine may ask to `shorten` a step.
        fixed: the estimates that `hold` was given, by name, with NaN for the entries that are free.
    """

    measure: ClassVar[str | None] = None
    missing_cells: ClassVar[bool] = False
    exact: ClassVar[bool] = True
    _fixed: Estimates = eqx.field(default=_NothingFixed(), init=False, repr=False)
    fixed = _FixedEstimates()
    _withdrawn: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in inspect.get_annotations(cls):
            if inspect.isfunction(vars(Module).get(name)):
                raise TypeError(f"The field {name!r} of {cls.__name__} hides the method of that name. Rename it.")
        cls._withdrawn = _withdrawn_options(cls)
        if "missing cells" in cls._withdrawn:
            cls.missing_cells = False

    def parameters(self) -> dict[str, Param]:
        """The description of each estimate, by its name."""
        return {}

    def inputs(self) -> Inputs:
        """What it reads, and what it requires of the data."""
        return Inputs(unknown=True)

    def hints(self) -> Hints:
        """Advice for the starts, the stopping rule and the order of the components."""
        return Hints()

    def prepare(self, context: Context) -> Self:
        """Check the data, raising ValueError, and return the module with all that it derives from the data.

        It is called once with the schema alone. For a fit it is then called again, with a summary and any prior.
        """
        return self

    def specialise(self, params: Params, shared: bool) -> Self:
        """The module to compile for these parameters and all that EM makes of them.

        With `shared`, options become arrays where they can, so that a sweep over those options compiles once.
        """
        return self

    def log_prior(self, params: Params) -> Scalar | float:
        """The term of the objective that is no sum over rows: a log prior, a penalty, or minus a divergence."""
        return 0.0

    def shorten(self, old: Params, new: Params, size: Scalar | float) -> Params:
        """`new`, which is the M-step from `old`, with whatever may overshoot taken only `size` of the way. Traced."""
        return new

    def metric(self, params: Params) -> Params:
        """How much a unit change in each parameter matters, so that acceleration is free of units. Traced.

        Give 0 for what does not enter the objective, such as an optimiser's state. That is never extrapolated.
        """
        return jax.tree.map(jnp.ones_like, params)

    def collapse(self, params: Params, mass: np.ndarray, summary: Summary) -> Collapse | None:
        """The first component that is not to be trusted. `mass` counts the rows of each; for a model, all rows."""
        return None

    def diagnose(self, params: Params, evidence: Evidence | None = None) -> Diagnosis:
        """Anything else that a user should know about these parameters."""
        return Diagnosis()

    def n_params(self, params: Params) -> int | None:
        """The number of free parameters. It is None if nothing is described, and then there is no BIC."""
        return count_free(self, params) if self.parameters() else None

    def estimates(self, params: Params) -> Estimates:
        """The parameters as a flat dict in the data's units. By default they are named after their fields or keys."""
        if storage := _storage(self, params):
            return {name: _in_float64(each.to_estimate, each.get(params)) for name, each in storage.items()}
        return {name: np.asarray(leaf) for name, leaf in named_leaves(params)}

    def from_estimates(self, estimates: Estimates, like: Params) -> Params:
        """The inverse of `estimates`. What `parameters` describes has been validated.

        `like` has the structure, shapes and dtypes of the parameters.
        """
        if not (stored := _storage(self, like)):
            values = [estimate(estimates, name, leaf.shape).astype(leaf.dtype) for name, leaf in named_leaves(like)]
            return jax.tree.unflatten(jax.tree.structure(like), values)
        for name in stored.keys() & estimates.keys():
            like = stored[name].put(like, _in_float64(stored[name].from_estimate, estimates[name]))
        return like

    def hold(self, fixed: Estimates) -> Self:
        """The module whose `m_step` and `n_params` take these estimates as given. NaN entries stay free."""
        described = self.parameters()
        fixable = [name for name, each in described.items() if each.fixable]
        if not fixable:
            raise cannot_hold(self, fixed)
        if refused := [name for name in fixed if name not in fixable]:
            raise ValueError(f"{title(self)} cannot hold {refused[0]!r} fixed. It can hold: {listed(fixable)}.")
        return replace(self, _fixed={name: described[name].constraint.check_fixed(name, fixed[name]) for name in fixed})

    def impose(self, params: Params) -> Params:
        """The parameters with the fixed values put in. Traced."""
        if not self._fixed:
            return params
        described, storage = self.parameters(), _storage(self, params)
        if not storage:
            values = [
                described.get(name, Param()).constraint.impose(leaf, self._fixed[name]) if name in self._fixed else leaf
                for name, leaf in named_leaves(params)
            ]
            return jax.tree.unflatten(jax.tree.structure(params), values)
        for name, fixed in self._fixed.items():
            constraint, stored = described[name].constraint, storage[name]
            if constraint.joint:
                values = stored.from_estimate(constraint.impose(stored.to_estimate(stored.get(params)), fixed))
            else:
                values = overwrite(stored.get(params), stored.from_estimate(fixed))
            params = stored.put(params, values)
        return params


def _storage(module: Module, params: Params) -> dict[str, Stored]:
    """Where each described estimate lies in the parameters. It is empty unless some `Param` has `stored`."""
    described = module.parameters()
    if not any(param.stored for param in described.values()):
        return {}
    fields = params if isinstance(params, Mapping) else getattr(params, "_asdict", dict)()
    storage = {}
    for name, param in described.items():
        if param.stored or eqx.is_array(fields.get(name)) or isinstance(fields.get(name), jax.ShapeDtypeStruct):
            stored = param.stored or Stored()
            storage[name] = stored._replace(field=stored.field or name) if fields else stored
    return storage


def _in_float64(function: Callable[[AnyArray], AnyArray], values: AnyArray) -> np.ndarray:
    """Apply a function outside compiled code, where JAX's functions would otherwise round to float32."""
    with jax.enable_x64(True):
        return np.asarray(function(np.asarray(values)))


def named_leaves(params: Params) -> Iterator[tuple[str, Any]]:
    """Each array of a pytree, after its path with dots between the fields or keys."""
    for path, leaf in jax.tree.leaves_with_path(params):
        yield jax.tree_util.keystr(path, simple=True, separator=".") or "params", leaf


def count_free(module: Module, params: Params) -> int:
    """The free parameters by the module's description. An estimate that it leaves out is unconstrained."""
    described, count = module.parameters(), 0
    for name, values in module.estimates(params).items():
        if (param := described.get(name, Param())).free:
            count += param.constraint.n_free(values.shape, module._fixed.get(name))
    return count


def title(module: Node) -> str:
    """What messages and saved files call it. An adapter goes by the name of what it wraps."""
    return type(inspect.unwrap(module)).__name__  # pyright: ignore[reportArgumentType]


def supports(module: Module, option: str) -> bool:
    """False if a subclass has replaced a step that must heed "fixed", "prior" or "labels", and has not opted in."""
    return option not in module._withdrawn


def cannot_hold(module: Module, fixed: Estimates) -> ValueError:
    return ValueError(f"{title(module)} does not support fixed=, so it cannot hold {listed(map(repr, fixed))}.")


def with_fixed(module: T, fixed: Estimates) -> T:
    """`module.hold(fixed)`, if there is anything to hold."""
    assert isinstance(module, Module)
    if fixed and not supports(module, "fixed"):
        raise cannot_hold(module, fixed)
    return module.hold(fixed) if fixed else module


def no_prior(module: Module) -> ValueError:
    return ValueError(f"{title(module)} does not support prior=. A model of your own states its prior in log_prior.")
