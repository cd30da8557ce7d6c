"""Quantile regression: minimise the sum of |r| / 2 + (quantile - 1/2) r over the residuals r.

There is no latent variable. With a = sqrt(r^2 + smoothing^2) in place of |r|, the tangent bound a <= (a^2 + a0^2) / (2
a0) makes each step a weighted least-squares problem (after Hunter and Lange, 2000). The objective is minus the loss, so
there is no likelihood and no BIC. `smoothing` is in the response's units.
"""

import jax.numpy as jnp

import latentkit as lk


def design(batch):
    return jnp.column_stack([jnp.ones(len(batch.x)), batch.covariates])


class QuantileRegression(lk.Model):
    quantile: float = 0.5
    smoothing: float = 1e-4

    def init(self, key, batch):
        return {"coefficients": jnp.linalg.lstsq(design(batch), batch.x[:, 0])[0]}

    def e_step(self, params, batch):
        inputs, w, tilt = design(batch), batch.weights, 2 * self.quantile - 1
        residuals = batch.x[:, 0] - inputs @ params["coefficients"]
        sizes = jnp.hypot(residuals, self.smoothing)
        stats = inputs.T @ ((w / sizes)[:, None] * inputs), (w * (residuals / sizes + tilt)) @ inputs
        return stats, -w @ (sizes + tilt * residuals) / 2

    def m_step(self, params, stats):
        return {"coefficients": params["coefficients"] + jnp.linalg.solve(*stats)}
