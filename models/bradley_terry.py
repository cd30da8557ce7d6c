"""Paired comparisons: i beats j with probability s[i] / (s[i] + s[j]). A row is (winner, loser), as numbers from 0.

There is no latent variable. Since -log u >= 1 - log u0 - u / u0, the log-likelihood lies above

    sum_i wins[i] log s[i] - s[i] sum over i's games of 1 / (s0[i] + s0[j]),    plus a constant,

and touches it at s0. Its coefficients are the statistics, and its maximum is their ratio (Hunter, 2004).
"""

import jax.numpy as jnp

import latentkit as lk


class BradleyTerry(lk.Model):
    n_teams: int

    def init(self, key, batch):
        return {"log_strengths": jnp.zeros(self.n_teams)}

    def e_step(self, params, batch):
        teams, w, zeros = batch.x.astype(int), batch.weights, jnp.zeros(self.n_teams)
        logs = params["log_strengths"][teams]
        log_total = jnp.logaddexp(logs[:, 0], logs[:, 1])
        stats = zeros.at[teams[:, 0]].add(w), zeros.at[teams].add((w * jnp.exp(-log_total))[:, None])
        return stats, w @ (logs[:, 0] - log_total)

    def m_step(self, params, stats):
        logs = jnp.log(stats[0] / stats[1])
        return {"log_strengths": logs - logs[0]}

    def n_params(self, params):
        return self.n_teams - 1
