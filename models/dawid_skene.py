"""Rater agreement (Dawid and Skene, 1979). Rows are items and columns raters; a cell is a class, or -1 if unrated.

The latent variable is the item's true class k, and rater j reports class c with probability confusion[k, j, c]. That is
a mixture: the M-step is each rater's share of each report, among the items of class k that they rated. Start from the
majority vote, `init=votes`, so that component k is class k.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

import latentkit as lk


class Ratings(lk.Distribution):
    n_classes: int
    measure = "discrete"

    def log_prob(self, params, x):
        return xlogy(self.statistics(x), params["confusion"]).sum()

    def statistics(self, x):
        return jax.nn.one_hot(x.astype(int), self.n_classes)  # all zero for -1

    def from_mean(self, mean):
        mean = jnp.maximum(mean, 1e-30)  # a rater may have seen no item of a class
        return {"confusion": mean / mean.sum(axis=1, keepdims=True)}

    def n_params(self, params):
        return len(params["confusion"]) * (self.n_classes - 1)


def dawid_skene(n_classes):
    return lk.Mixture(Ratings(n_classes), n_classes)
