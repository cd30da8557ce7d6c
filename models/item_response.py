"""Item response models by marginal maximum likelihood (Bock and Aitkin, 1981).

Each respondent has a standard normal ability, which Gauss-Hermite quadrature turns into a latent value among fixed
nodes. In the graded model (Samejima, 1969), the answers to an item are 0, 1, 2, ... and

    p(answer > c | ability) = logistic(discrimination ability - thresholds[c]).

The two-parameter model is the case of two answers. The E-step counts each item's answers at each node, and the M-step
takes one Newton step for each item on those counts. `fit.posterior(answers) @ fit.model.latent.nodes` estimates the
abilities.
"""

import jax
import jax.numpy as jnp
import numpy as np

import latentkit as lk
from latentkit.extend import COLUMN, Axis, Inputs, Ordered, Param, Support, newton_step

ORDERED = Ordered()


class Quadrature(lk.Latent):
    """A standard normal latent value. It has no parameters, and its nodes are no classes for the search to move."""

    classes = False

    @property
    def nodes(self):
        return np.polynomial.hermite_e.hermegauss(self.n_components)[0]

    def proportions(self, params):
        return np.polynomial.hermite_e.hermegauss(self.n_components)[1] / np.sqrt(2 * np.pi)

    def init(self, capacity):
        return ()

    def log_weights(self, params, batch):
        return np.log(self.proportions(params))[:, None]

    def m_step(self, params, stats):
        return params

    def n_params(self, params):
        return 0


class GradedItems(lk.Family):
    latent: Quadrature
    n_answers: int
    measure, missing_cells, exact = "discrete", True, False

    def parameters(self):
        return {
            "discriminations": Param((COLUMN,)),
            "thresholds": Param((COLUMN, Axis(size=self.n_answers - 1)), ORDERED),
        }

    def inputs(self):
        rule = f"An answer must be a whole number from 0 to {self.n_answers - 1}."
        return Inputs(Support(rule, lambda x: np.isin(x, range(self.n_answers))))

    def init(self, batch, n_components):
        n_items, shares = batch.x.shape[1], np.arange(1, self.n_answers) / self.n_answers
        return {"discriminations": np.ones(n_items), "thresholds": np.tile(np.log(shares / (1 - shares)), (n_items, 1))}

    def item_log_prob(self, discrimination, thresholds):
        """Nodes by answers. It is the difference of two logistics, written as a product so that nothing cancels."""
        logits = discrimination * self.latent.nodes[:, None] - thresholds[None]
        at_least = jnp.pad(jax.nn.log_sigmoid(logits), ((0, 0), (1, 0)))
        at_most = jnp.pad(jax.nn.log_sigmoid(-logits), ((0, 0), (0, 1)))
        return at_least + at_most + jnp.pad(jnp.log(-jnp.expm1(-jnp.diff(thresholds))), 1)[None]

    def table(self, params):
        """Items by nodes by answers."""
        return jax.vmap(self.item_log_prob)(params["discriminations"], params["thresholds"])

    def indicators(self, batch):
        """Rows by items by answers, with zeros for an item that was not answered."""
        return jax.nn.one_hot(batch.x.astype(int), self.n_answers) * batch.seen(jnp.ones_like(batch.x))[..., None]

    def log_prob(self, params, batch):
        return jnp.einsum("jkc,njc->kn", self.table(params), self.indicators(batch))

    def statistics(self, params, batch, resp):
        return jnp.einsum("kn,njc->jkc", resp, self.indicators(batch))

    def m_step(self, params, stats):
        def of_item(discrimination, thresholds, counts):
            def expected(free):
                return (counts * self.item_log_prob(free[0], ORDERED.from_free(free[1:], thresholds.shape))).sum()

            free = jnp.append(discrimination, ORDERED.to_free(thresholds))
            free += newton_step(jax.grad(expected)(free), jax.hessian(expected)(free), jnp.ones_like(free))[0]
            return {"discriminations": free[0], "thresholds": ORDERED.from_free(free[1:], thresholds.shape)}

        return jax.vmap(of_item)(params["discriminations"], params["thresholds"], stats)

    def shorten(self, old, new, size):
        return jax.tree.map(lambda before, after: before + size * (after - before), old, new)

    def sample(self, params, rng, labels):
        noise = rng.logistic(size=(len(labels), len(params["discriminations"])))
        propensities = self.latent.nodes[labels, None] * params["discriminations"][None] + noise
        return (propensities[..., None] > params["thresholds"][None]).sum(axis=2).astype(float)


class GradedResponse(lk.LatentVariableModel):
    def __init__(self, n_answers, n_nodes=41):
        super().__init__(Quadrature(n_nodes), GradedItems(Quadrature(n_nodes), n_answers))

    def __repr__(self):
        return f"GradedResponse({self.family.n_answers})"


class TwoParameter(GradedResponse):
    """An item's difficulty is its threshold over its discrimination."""

    def __init__(self, n_nodes=41):
        super().__init__(2, n_nodes)

    def __repr__(self):
        return "TwoParameter()"
