"""A variational Bayes mixture of Gaussians with diagonal covariances. Surplus components empty themselves.

The prior is Dirichlet(`concentration`) on the proportions, and in each column precision ~ Gamma(1, 1) and mean ~ N(0, 1
/ precision), so standardise the data. The parameters are those of the posterior q, which has the same form:
Dirichlet(concentration + count), Gamma(1 + count / 2, rate) and N(mean, 1 / ((1 + count) precision)). The objective is

    sum log sum_k exp E_q log p(x, k)  -  KL(q || prior),

a lower bound on the log evidence. It is the fit's `objective`, and takes the place of BIC.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma, gammaln

import latentkit as lk


class VariationalMixture(lk.Model):
    n_components: int
    concentration: float = 0.01

    def init(self, key, batch):
        means = jax.random.choice(key, batch.x, (self.n_components,), replace=False, p=batch.weights)
        return {"counts": jnp.full(len(means), 10.0), "means": means, "rates": jnp.ones_like(means)}

    def log_joint(self, params, batch):
        count, alpha = params["counts"][:, None], params["counts"] + self.concentration
        shape, squares = 1 + count / 2, (batch.x[:, None] - params["means"][None]) ** 2
        constant = digamma(shape) - jnp.log(2 * jnp.pi * params["rates"]) - 1 / (1 + count)
        log_prob = (constant[None] - (shape / params["rates"])[None] * squares).sum(axis=2) / 2
        return (digamma(alpha) - digamma(alpha.sum()))[None] + log_prob

    def predict(self, params, batch):
        return self.log_joint(params, batch).argmax(axis=1)

    def e_step(self, params, batch):
        log_joint = self.log_joint(params, batch)
        resp = jax.nn.softmax(log_joint).T * batch.weights[None]
        return (resp.sum(axis=1), resp @ batch.x, resp @ batch.x**2), batch.weights @ jax.nn.logsumexp(log_joint, 1)

    def log_prior(self, params):
        count, rates, prior = params["counts"][:, None], params["rates"], self.concentration
        alpha, shape, strength = params["counts"] + prior, 1 + count / 2, 1 + count
        dirichlet = gammaln(alpha.sum()) - gammaln(prior * len(alpha)) + (gammaln(prior) - gammaln(alpha)).sum()
        dirichlet += params["counts"] @ (digamma(alpha) - digamma(alpha.sum()))
        gamma = (shape - 1) * digamma(shape) - gammaln(shape) + jnp.log(rates) + shape * (1 / rates - 1)
        normal = (jnp.log(strength) + 1 / strength - 1 + shape / rates * params["means"] ** 2) / 2
        return -(dirichlet + (gamma + normal).sum())

    def m_step(self, params, stats):
        counts, totals, squares = stats
        means = totals / (1 + counts[:, None])
        return {"counts": counts, "means": means, "rates": 1 + (squares - totals * means) / 2}
