"""Random numbers that have nothing to do with those of a user who takes the same seed."""

import numpy as np

from latentkit._util.checks import whole_number


def generator(seed: int, *stream: int) -> np.random.Generator:
    """A generator for `seed` that is independent of `default_rng(seed)`, and of those with another `stream`.

    Otherwise, data that was simulated with the same seed would decide which of its own rows are drawn, or which labels
    they get.
    """
    return np.random.default_rng(np.random.SeedSequence(whole_number("seed", seed, 0), spawn_key=(0x1A7E, *stream)))
