"""Adaptive over-relaxed EM (Salakhutdinov and Roweis, 2003): go `length` times as far as the EM step.

The length grows while that succeeds, and returns to 2 when it fails. The loop keeps a jump only if the objective has
not fallen, so this ascends on every model.
"""

import jax.numpy as jnp

import latentkit as lk


class OverRelaxed(lk.Algorithm):
    growth: float = 1.5

    def init(self, x):
        return 2.0  # the memory: the length

    def propose(self, length, step):
        length = jnp.where(step.rejected, 2, jnp.where(step.plain, length * self.growth, length))
        return length, step.x + length * step.change, step.plain
