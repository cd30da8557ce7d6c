"""A count that is zero with probability `zeros`, and otherwise Poisson with mean `rate`.

The latent variable z says that a row is one of the extra zeros. Only a zero can be, with posterior probability

    r = zeros / (zeros + (1 - zeros) exp(-rate)).

The M-step is zeros = sum r / n and rate = sum x / sum (1 - r).
"""

import jax
import jax.numpy as jnp
from jax.scipy.stats import poisson

import latentkit as lk


class ZeroInflatedPoisson(lk.Model):
    def init(self, key, batch):
        return {"zeros": jax.random.uniform(key, minval=0.1, maxval=0.9), "rate": batch.x.mean() + 1}

    def log_prob(self, params, batch):
        x = batch.x[:, 0]
        counted = jnp.log1p(-params["zeros"]) + poisson.logpmf(x, params["rate"])
        return jnp.where(x == 0, jnp.logaddexp(jnp.log(params["zeros"]), counted), counted)

    def e_step(self, params, batch):
        x, w, log_prob = batch.x[:, 0], batch.weights, self.log_prob(params, batch)
        extra = jnp.where(x == 0, params["zeros"] * jnp.exp(-log_prob), 0)
        return (w.sum(), w @ extra, w @ x), w @ log_prob

    def m_step(self, params, stats):
        n, extra, total = stats
        return {"zeros": extra / n, "rate": total / (n - extra)}

    def n_params(self, params):
        return 2

    def sample(self, params, rng, n):
        extra = rng.random(n) < params["zeros"]
        return (rng.poisson(params["rate"], n) * ~extra)[:, None], extra
