"""Normal regression in which some responses are only known to be at least their value: `extras["censored"]`.

The latent variable is the true response. With a = (y - mean) / sd and the hazard h = pdf(a) / (1 - cdf(a)), its
residual e has E e = sd h and E e^2 = sd^2 (1 + a h) in a censored row. The M-step is least squares on those moments.
"""

import jax.numpy as jnp
from jax.scipy.stats import norm

import latentkit as lk


def design(batch):
    return jnp.column_stack([jnp.ones(len(batch.x)), batch.covariates])


class CensoredRegression(lk.Model):
    def init(self, key, batch):
        return {"coefficients": jnp.linalg.lstsq(design(batch), batch.x[:, 0])[0], "sd": batch.x.std()}

    def e_step(self, params, batch):
        inputs, w, censored, sd = design(batch), batch.weights, batch.extras["censored"] > 0, params["sd"]
        a = (batch.x[:, 0] - inputs @ params["coefficients"]) / sd
        log_prob = jnp.where(censored, norm.logcdf(-a), norm.logpdf(a) - jnp.log(sd))
        hazard = jnp.exp(norm.logpdf(a) - norm.logcdf(-a))
        first, second = sd * jnp.where(censored, hazard, a), sd**2 * jnp.where(censored, 1 + a * hazard, a**2)
        return (w.sum(), inputs.T @ (w[:, None] * inputs), (w * first) @ inputs, w @ second), w @ log_prob

    def m_step(self, params, stats):
        n, gram, cross, squares = stats
        change = jnp.linalg.solve(gram, cross)
        return {"coefficients": params["coefficients"] + change, "sd": jnp.sqrt((squares - change @ cross) / n)}

    def n_params(self, params):
        return params["coefficients"].size + 1
