"""Weibull components, for lifetimes: p(x) = (shape / x) z exp(-z), with z = (x / scale)^shape.

The shape has no closed-form M-step, so only the log density is given, and the engine takes Newton steps.
"""

import jax.numpy as jnp

import latentkit as lk


class Weibull(lk.Distribution):
    constraints = {"shape": "positive", "scale": "positive"}

    def start(self, x):
        return {"shape": jnp.ones(x.shape[1]), "scale": x.mean(axis=0)}

    def log_prob(self, params, x):
        log_z = params["shape"] * (jnp.log(x) - jnp.log(params["scale"]))
        return jnp.sum(jnp.log(params["shape"]) - jnp.log(x) + log_z - jnp.exp(log_z))

    def sample(self, params, rng):
        return params["scale"] * rng.weibull(params["shape"])
