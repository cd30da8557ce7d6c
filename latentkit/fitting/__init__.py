"""From a model, data and options to a fitted record."""
