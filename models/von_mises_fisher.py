"""Directions in d dimensions: p(x) = exp(concentration direction . x) / Z(concentration), for rows of length 1.

The M-step takes the direction of the mean row, and the concentration at which d log Z / d concentration equals that
mean's length. Newton's method finds it, from the approximation of Banerjee and others (2005).

JAX has no Bessel function of any order, so Z is integrated over the angle between a row and the direction.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import vonmises_fisher

import latentkit as lk
from latentkit.extend import COLUMN, COMPONENT, Collapse, Constraint, Inputs, Param, Positive

NODES, WEIGHTS = np.polynomial.legendre.leggauss(96)
LONGEST_MEAN = 1 - 1e-9


def log_normaliser(concentration, d):
    """log Z - concentration. The integral stops at an angle past which there is no mass to speak of."""
    widest = jax.lax.stop_gradient(np.pi * jnp.sqrt(jnp.minimum((d + 40) / (2 * concentration), 1)))
    angles = widest * (NODES + 1) / 2
    terms = (d - 2) * jnp.log(jnp.sin(angles)) - 2 * concentration * jnp.sin(angles / 2) ** 2 + np.log(WEIGHTS)
    return jax.nn.logsumexp(terms) + jnp.log(widest) + (d - 1) / 2 * math.log(math.pi) - math.lgamma((d - 1) / 2)


def concentration_for(length, d):
    mean_less_one = jax.value_and_grad(jax.grad(lambda value: log_normaliser(value, d)))

    def newton_step(_, concentration):
        value, slope = mean_less_one(concentration)
        return concentration - (value - (length - 1)) / slope

    return jax.lax.fori_loop(0, 4, newton_step, length * (d - length**2) / (1 - length**2))


def off_the_sphere(vectors):
    return np.abs(np.linalg.norm(vectors, axis=-1) - 1) > 1e-5


class UnitVectors(Constraint):
    def check(self, name, values):
        if off_the_sphere(values).any():
            raise ValueError(f"The {name} must have length 1.")

    def n_free(self, shape, fixed):
        return math.prod(shape[:-1]) * (shape[-1] - 1)


class VonMisesFisher(lk.Family):
    measure = "continuous"

    def parameters(self):
        return {
            "directions": Param((COMPONENT, COLUMN), UnitVectors()),
            "concentrations": Param((COMPONENT,), Positive()),
        }

    def inputs(self):
        return Inputs(invalid_rows=lambda batch: [(off_the_sphere(batch.x), "does not have length 1.")])

    def init(self, batch, n_components):
        first_axis = np.eye(batch.x.shape[1])[:1]
        return {"directions": first_axis.repeat(n_components, axis=0), "concentrations": np.full(n_components, 1e-3)}

    def log_prob(self, params, batch):
        concentrations, d = params["concentrations"], batch.x.shape[1]
        constants = jax.vmap(lambda value: log_normaliser(value, d))(concentrations)
        return concentrations[:, None] * (params["directions"] @ batch.x.T - 1) - constants[:, None]

    def statistics(self, params, batch, resp):
        return resp.sum(axis=1), resp @ batch.x

    def m_step(self, params, stats):
        mass, totals = stats
        used, d = mass > 0, totals.shape[1]
        norms = jnp.linalg.norm(jnp.where(used[:, None], totals, 1), axis=1)
        lengths = jnp.clip(norms / jnp.where(used, mass, 2 * norms), 1e-9, LONGEST_MEAN)
        concentrations = jax.vmap(lambda length: concentration_for(length, d))(lengths)
        return {
            "directions": jnp.where(used[:, None], totals / norms[:, None], params["directions"]),
            "concentrations": jnp.where(used, concentrations, params["concentrations"]),
        }

    def collapse(self, params, mass, summary):
        thin = (mass < 3) | (params["concentrations"] > 1e7)
        return Collapse(int(thin.argmax()), "has too few distinct directions") if thin.any() else None

    def sample(self, params, rng, labels):
        rows = np.empty((len(labels), params["directions"].shape[1]))
        for k in np.unique(labels):
            component = vonmises_fisher(params["directions"][k], params["concentrations"][k])
            rows[labels == k] = component.rvs(np.count_nonzero(labels == k), random_state=rng)
        return rows
