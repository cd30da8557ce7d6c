"""Independent skew-normal columns (Azzalini, 1985), as a family with an exact M-step.

With delta = shape / sqrt(1 + shape^2), a value is

    x = location + slope t + noise,    slope = scale delta,    var(noise) = scale^2 (1 - delta^2),

where t is half-normal. Given x, t is a normal that is cut off at zero, so its first two moments are known. The M-step
is the regression of x on t, with those moments in the place of t and t^2.

A shape of 0 is a fixed point of EM, and EM never crosses it. So the first step from there is by the method of moments,
which gives each component the sign of its own skewness.
"""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import latentkit as lk
from latentkit.extend import COLUMN, COMPONENT, Collapse, Diagnosis, Param, Positive

HALF_MEAN = (2 / np.pi) ** 0.5  # of t


class SkewNormal(lk.Family):
    measure = "continuous"

    def parameters(self):
        axes = (COMPONENT, COLUMN)
        return {"locations": Param(axes), "scales": Param(axes, Positive()), "shapes": Param(axes)}

    def init(self, batch, n_components):
        ones, x = np.ones((n_components, 1)), batch.x
        means, deviations = x.mean(axis=0, keepdims=True), x.std(axis=0, keepdims=True)
        return {"locations": ones * means, "scales": ones * deviations, "shapes": 0 * ones * means}

    def standardised(self, params, batch):
        """Components by columns by rows."""
        return (batch.x.T[None] - params["locations"][..., None]) / params["scales"][..., None]

    def log_prob(self, params, batch):
        z = self.standardised(params, batch)
        terms = norm.logpdf(z) + norm.logcdf(params["shapes"][..., None] * z) + jnp.log(2 / params["scales"])[..., None]
        return terms.sum(axis=1)

    def statistics(self, params, batch, resp):
        z, shapes = self.standardised(params, batch), params["shapes"][..., None]
        cut, deviation = shapes * z, 1 / jnp.sqrt(1 + shapes**2)  # t's mean before the cut is cut * deviation
        t = deviation * (cut + jnp.exp(norm.logpdf(cut) - norm.logcdf(cut)))
        t_squared = deviation * (deviation + cut * t)
        terms = (jnp.ones_like(z), z, z**2, z**3, t, t_squared, z * t)
        return [(resp[:, None] * term).sum(axis=2) for term in terms]

    def m_step(self, params, stats):
        mass = stats[0]
        z, z2, z3, t, t2, zt = (total / jnp.where(mass > 0, mass, 1) for total in stats[1:])
        variance = z2 - z**2
        slope = (zt - z * t) / (t2 - t**2)
        intercept, noise = z - slope * t, variance - slope**2 * (t2 - t**2)

        at_start = params["shapes"] == 0
        if_start = jnp.cbrt(jnp.where(at_start, z3 - 3 * z * z2 + 2 * z**3, 1) / (HALF_MEAN * (4 / np.pi - 1)))
        if_start = jnp.clip(if_start, -1.5 * variance**0.5, 1.5 * variance**0.5)  # the skewness has limits
        slope = jnp.where(at_start, if_start, slope)
        intercept = jnp.where(at_start, z - slope * HALF_MEAN, intercept)
        noise = jnp.where(at_start, variance - slope**2 * (1 - HALF_MEAN**2), noise)

        new = {
            "locations": params["locations"] + params["scales"] * intercept,
            "scales": params["scales"] * jnp.sqrt(noise + slope**2),
            "shapes": slope / jnp.sqrt(noise),
        }
        return {name: jnp.where(mass > 0, new[name], params[name]) for name in new}

    def collapse(self, params, mass, summary):
        thin = (mass < 4) | (params["scales"] < 1e-6 * summary.spreads[None]).any(axis=1)
        return Collapse(int(thin.argmax()), "has too few distinct values") if thin.any() else None

    def diagnose(self, params, evidence=None):
        endless = np.abs(params["shapes"]).max() > 100
        return Diagnosis().with_note("A shape is heading for infinity, a half-normal." if endless else None)

    def sample(self, params, rng, labels):
        locations, scales, shapes = (params[name][labels] for name in ("locations", "scales", "shapes"))
        t, noise = rng.standard_normal((2, *shapes.shape))
        return locations + scales * (shapes * np.abs(t) + noise) / np.sqrt(1 + shapes**2)
