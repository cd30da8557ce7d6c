"""The starts and the moves that suit a model. The search takes them as they come, and knows no kind of model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentkit.partitions.moves import RandomMove
from latentkit.partitions.starts import (
    Partition,
    Points,
    kmeans,
    kmeans_plus_plus,
    random_labels,
    random_rows,
    whitened,
)

VARIED = (kmeans, whitened, kmeans, kmeans_plus_plus, random_rows, random_labels, whitened, random_rows)


class Strategy(NamedTuple):
    """How to search for the optimum of a model of classes.

    Attributes:
        starts: the search cycles through these. The likeliest come first, since large data gets few starts.
        moves: further kinds of random move, as pairs of the probability of taking one and its function.
        arrange: for components that are not exchangeable. It renumbers the labels of a partition to suit them.
        repartition: if given, it makes new labels from a fit's labels, in place of all other moves.
        longest_stretch: if given, longer sequences may be sampled in stretches of this many rows.
        sample_factor: how many times the usual number of rows a sample needs.
    """

    starts: tuple[Partition, ...] = VARIED
    moves: tuple[tuple[float, RandomMove], ...] = ()
    arrange: Callable[[np.ndarray, Points], np.ndarray] | None = None
    repartition: Callable[[np.ndarray, Points, int, np.random.Generator], np.ndarray] | None = None
    longest_stretch: int | None = None
    sample_factor: int = 1

    @property
    def exchangeable(self) -> bool:
        return self.arrange is None
