"""The algorithms, the fit loop and the search. Nothing here depends on any particular model."""
