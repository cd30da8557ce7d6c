"""A run that starts from a partition of the rows."""

from collections.abc import Callable, Sequence

import numpy as np

from latentkit.core.rules import Edit, Posterior
from latentkit.engine.problem import Problem, Start
from latentkit.partitions.starts import Points, subdivided


def from_labels(
    problem: Problem,
    labels: np.ndarray,
    points: Callable[[], Points],
    x: np.ndarray | None = None,
    removed: Sequence[int] = (),
    smoothing: float = 1.0,
) -> Start:
    """A start whose first M-step fits the labels.

    Rows without a label follow their posterior at `x`, with the `removed` components left out. `smoothing` multiplies
    the model's own `init_smoothing`.
    """
    model = problem.classes
    assert model is not None
    components = np.arange(problem.capacity)
    n_subcomponents = problem.hints.n_subcomponents
    shares = smoothing * (components < problem.n_components) / problem.n_components
    usual = Posterior() if x is None else model.rule
    rule = Edit(usual, np.isin(components, removed), shares, problem.hints.init_smoothing)
    subcomponents = subdivided(labels, points(), n_subcomponents) if n_subcomponents > 1 else None
    return Start(problem.base_x if x is None else x, rule, labels, subcomponents)
