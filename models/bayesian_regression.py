"""Regression by evidence maximisation: y = x . b + noise, with b ~ N(0, I / alpha) and noise ~ N(0, 1 / beta).

The latent variable b is shared by all rows, so the evidence is no sum over them. The free energy is, but for one term:

    F = sum E_q log p(y | b) - KL(q || prior),    q = N(mean, covariance).

The M-step sets q to the posterior, and then alpha = d / E |b|^2 and beta = n / E |y - X b|^2. At the end F is the log
evidence, and is the fit's `objective`. There is no intercept, so centre the data.
"""

import jax.numpy as jnp

import latentkit as lk


class BayesianRegression(lk.Model):
    def init(self, key, batch):
        d, beta = batch.covariates.shape[1], 1 / batch.x.var()
        alpha = beta * (batch.covariates**2).mean()
        return {"mean": jnp.zeros(d), "covariance": jnp.eye(d) / alpha, "alpha": alpha, "beta": beta}

    def e_step(self, params, batch):
        x, w, beta = batch.covariates, batch.weights, params["beta"]
        residuals = batch.x[:, 0] - x @ params["mean"]
        gram, squares = x.T @ (w[:, None] * x), w @ residuals**2
        expected = w.sum() * jnp.log(beta / (2 * jnp.pi)) - beta * (squares + jnp.vdot(gram, params["covariance"]))
        return (w.sum(), gram, (w * residuals) @ x, squares), expected / 2

    def log_prior(self, params):
        mean, scaled = params["mean"], params["alpha"] * params["covariance"]
        return (jnp.linalg.slogdet(scaled)[1] + len(mean) - jnp.trace(scaled) - params["alpha"] * mean @ mean) / 2

    def m_step(self, params, stats):
        (n, gram, cross, squares), old, alpha, beta = stats, params["mean"], params["alpha"], params["beta"]
        covariance = jnp.linalg.inv(alpha * jnp.eye(len(old)) + beta * gram)
        change = covariance @ (beta * cross - alpha * old)
        mean, squares = old + change, squares - 2 * change @ cross + change @ gram @ change
        alpha, beta = len(mean) / (mean @ mean + jnp.trace(covariance)), n / (squares + jnp.vdot(gram, covariance))
        return {"mean": mean, "covariance": covariance, "alpha": alpha, "beta": beta}
