"""The contract, the algorithms, the loop and the search. Nothing here knows any model."""
