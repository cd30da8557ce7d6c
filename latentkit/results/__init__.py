"""A fitted model as a plain record, and what can be worked out from it."""
