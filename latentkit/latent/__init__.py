"""Latent structures: how the components of the rows arise."""
