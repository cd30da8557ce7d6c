"""A linear Gaussian state-space model: z[t] = transition z[t - 1] + N(0, I), x[t] = loadings z[t] + N(0, diag(noise)).

The first state is N(0, I). The E-step is the Kalman filter and the Rauch-Tung-Striebel smoother, which give E z[t]
z[t]' and E z[t] z[t - 1]'. The M-step is two regressions on those moments (Shumway and Stoffer, 1982). Give the
sequences as a list, or by `groups` or `lengths`, and centre the columns.
"""

import jax
import jax.numpy as jnp
from jax.scipy.stats import multivariate_normal

import latentkit as lk


class StateSpace(lk.Model):
    n_states: int
    units = lk.Units.SEQUENCES

    def init(self, key, batch):
        loadings = batch.x.std(axis=0)[:, None] * jax.random.normal(key, (batch.x.shape[1], self.n_states)) / 2
        return {"transition": jnp.eye(self.n_states) / 2, "loadings": loadings, "noise": batch.x.var(axis=0)}

    def e_step(self, params, batch):
        loadings, eye, w = params["loadings"], jnp.eye(self.n_states), batch.weights
        follows = batch.groups != jnp.arange(len(w))
        moves = follows[:, None, None] * params["transition"][None]  # zero into a first row, which restarts the chain

        def forward(state, row):
            (mean, cov), (x, move) = state, row
            ahead, spread = move @ mean, move @ cov @ move.T + eye
            total = loadings @ spread @ loadings.T + jnp.diag(params["noise"])
            gain, back = jnp.linalg.solve(total, loadings @ spread).T, jnp.linalg.solve(spread, move @ cov).T
            new = ahead + gain @ (x - loadings @ ahead), spread - gain @ loadings @ spread
            return new, (multivariate_normal.logpdf(x, loadings @ ahead, total), (mean, cov, ahead, spread, back))

        def backward(state, row):
            (z, v), (mean, cov, ahead, spread, back) = state, row
            z0, v0 = mean + back @ (z - ahead), cov + back @ (v - spread) @ back.T
            return (z0, v0), (z, v + jnp.outer(z, z), v @ back.T + jnp.outer(z, z0), v0 + jnp.outer(z0, z0))

        last, (log_prob, steps) = jax.lax.scan(forward, (0 * eye[0], eye), (batch.x, moves))
        z, now, lagged, before = jax.lax.scan(backward, last, steps, reverse=True)[1]
        chain = jnp.tensordot(w * follows, lagged, 1), jnp.tensordot(w * follows, before, 1)
        return (*chain, w.sum(), jnp.tensordot(w, now, 1), z.T @ (w[:, None] * batch.x), w @ batch.x**2), w @ log_prob

    def m_step(self, params, stats):
        lagged, before, n, now, cross, squares = stats
        transition, loadings = jnp.linalg.solve(before, lagged.T).T, jnp.linalg.solve(now, cross).T
        return {
            "transition": transition,
            "loadings": loadings,
            "noise": (squares - (loadings * cross.T).sum(axis=1)) / n,
        }
