"""Giving a model its data's summary, a prior and fixed estimates. A setting that no module uses is an error."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentkit._util.checks import listed, suggest
from latentkit.core.composite import descendants
from latentkit.core.model import Model
from latentkit.core.module import Module, no_prior, supports, with_fixed
from latentkit.core.newton import WithFixedValues, needs_newton
from latentkit.core.parameters import Estimates, Params
from latentkit.core.prior import Prior
from latentkit.core.records import Context


def is_built_in(model: Module) -> bool:
    """Whether all of the model's code comes from this package. Other models have their sums checked before a fit."""
    return all(type(module).__module__.startswith("latentkit.") for module in descendants(model))


def prepared(model: Model, context: Context) -> Model:
    """The model, prepared for the context. A setting of the prior that is given but that no module reads is refused."""
    found = model.prepare(context)
    if context.prior is None:
        return found
    read, defaults = sorted(set(found.inputs().prior)), Prior().record()
    if not (read and supports(found, "prior")):
        raise no_prior(model)
    given = context.prior.record()
    if unread := [name for name in given if name not in read and given[name] != defaults.get(name)]:
        raise ValueError(f"This model's prior has no {listed(unread)}. It takes {listed(read)}.")
    return found


def keeping_fixed(model: Model, fixed: Estimates, params: Params) -> Model:
    """A version of the model whose M-step keeps the fixed estimates. Only the shapes of `params` are used."""
    return WithFixedValues.of(model, fixed, params) if fixed and needs_newton(model) else with_fixed(model, fixed)


def as_fixed(given: Mapping[str, Any], like: Estimates) -> Estimates:
    """The user's `fixed` as arrays shaped like the estimates, with NaN for free entries. A scalar is broadcast."""
    fixed = {}
    for name, values in given.items():
        if name not in like:
            raise ValueError(f"fixed has an unknown key {name!r}.{suggest(name, like)} The keys are {listed(like)}.")
        try:
            values = np.array(values, float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"fixed[{name!r}] is not an array of numbers: {error}") from None
        if values.shape not in ((), like[name].shape) or np.isinf(values).any():
            raise ValueError(
                f"fixed[{name!r}] must have shape {like[name].shape}, with finite values and NaN for those that are "
                f"free; got {values if values.shape in ((), like[name].shape) else f'shape {values.shape}'}."
            )
        if not np.isnan(values).all():
            fixed[name] = np.broadcast_to(values, like[name].shape).copy()
    return fixed
