"""A fit as text and as tables."""
