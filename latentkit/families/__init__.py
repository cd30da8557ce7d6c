"""Observation models: the distribution of a row within each component."""
