"""A random intercept for each group: y = x . coefficients + u + e, with u ~ N(0, between) and e ~ N(0, within).

For a group of m rows whose residuals sum to s, the latent u is normal with

    variance v = 1 / (m / within + 1 / between)    and mean u = v s / within.

The M-step is between = the mean over groups of u^2 + v, and least squares on y - u, with v added to each squared
residual.
"""

import jax.numpy as jnp

import latentkit as lk


def design(batch):
    return jnp.column_stack([jnp.ones(len(batch.x)), batch.covariates])


class RandomIntercept(lk.Model):
    def init(self, key, batch):
        half = batch.x.var() / 2
        return {"coefficients": jnp.linalg.lstsq(design(batch), batch.x[:, 0])[0], "between": half, "within": half}

    def e_step(self, params, batch):
        inputs, w, between, within = design(batch), batch.weights, params["between"], params["within"]
        residuals = batch.x[:, 0] - inputs @ params["coefficients"]
        m = batch.group_sums(jnp.ones_like(w))  # each row holds its group's value, so a group's term is over m
        v = 1 / (m / within + 1 / between)
        u = v * batch.group_sums(residuals) / within
        e = residuals - u
        log_prob = -(jnp.log(2 * jnp.pi * within) + e**2 / within + (u**2 / between + jnp.log(between / v)) / m) / 2
        rows = w.sum(), inputs.T @ (w[:, None] * inputs), (w * e) @ inputs, w @ (e**2 + v)
        return (*rows, w @ (1 / m), w @ ((u**2 + v) / m)), w @ log_prob

    def m_step(self, params, stats):
        n, gram, cross, squares, n_groups, intercepts = stats
        change = jnp.linalg.solve(gram, cross)
        between, within = intercepts / n_groups, (squares - change @ cross) / n
        return {"coefficients": params["coefficients"] + change, "between": between, "within": within}

    def n_params(self, params):
        return params["coefficients"].size + 2
