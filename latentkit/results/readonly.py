"""Estimates that cannot be changed, so that those which are shown and saved are those which predict."""

from typing import Any, NoReturn

import jax
import numpy as np


class ReadOnlyEstimates(dict[str, np.ndarray]):
    """A dict that refuses changes. Its copies are plain dicts."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "A fit's estimates cannot be changed. For a model with other values, use "
            'lk.from_estimates(fit.model, fit.estimates | {"means": ...}).'
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse  # pyright: ignore

    def copy(self) -> dict[str, np.ndarray]:
        return {name: values.copy() for name, values in self.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


jax.tree_util.register_pytree_node(
    ReadOnlyEstimates,
    lambda estimates: ([estimates[name] for name in sorted(estimates)], tuple(sorted(estimates))),  # as for a dict
    lambda names, values: dict(zip(names, values, strict=True)),  # pyright: ignore[reportArgumentType]
)


def read_only(values: Any) -> Any:
    """A view of a NumPy array that cannot be written to. Anything else passes through."""
    if not isinstance(values, np.ndarray):
        return values
    view = values.view()
    view.flags.writeable = False
    return view
